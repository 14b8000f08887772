//! As `jobs` and `runtime/barrier.rs`: `wait`, `replay`, `reindex` and `dead-letters retry`.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::reader::{gather, seal, statement};
use super::writer::{check_indices, open};
use crate::engine::simulation::checks::check_caught_up;
use crate::engine::simulation::cluster::Index;
use crate::engine::simulation::mysql::{TABLES, TRANSACTION_BYTES};
use crate::engine::simulation::process::Process;
use crate::engine::simulation::scheduler::MILLISECOND;
use crate::engine::simulation::world::{Event, trace};
use crate::engine::{Engine, Paused, Transaction, View, ViewId, Which};
use crate::source::statement::Effect;
use crate::state::Rebuild;

const LONGEST_FREEZE: u64 = 5000 * MILLISECOND;

pub async fn keep_waiting(process: Rc<Process>) {
    while !process.world.is_calm.get() {
        process.world.scheduler.sleep(process.world.pick(..800) as u64 * MILLISECOND).await;
        wait_and_check(&process).await;
    }
}

/// Once `wait` returns, the readers' indices must have all that was committed before the call.
///
/// False if it fails, because a table is halted.
pub async fn wait_and_check(process: &Process) -> bool {
    let world = &process.world;
    let (moment, deletions) = (world.history.borrow().moment, world.cluster.borrow().deletions);
    trace!(world, "a wait for moment {moment} begins");
    let is_usable = catch_up(process, View::is_live).await;
    if is_usable && process.has_lease() && world.cluster.borrow().deletions == deletions {
        process.apply(|engine| check_caught_up(world, engine, moment));
    }
    is_usable
}

/// False if one of the views is halted.
async fn catch_up(process: &Process, which: impl Which) -> bool {
    check_indices(process);
    loop {
        let lost = process.apply(|engine| engine.indices_lost());
        process.reach_head().await;
        let window = process.ask(Engine::cut).await;
        process.until(|engine| engine.is_caught_up(which, window, Paused::Wait).then_some(())).await;
        if process.apply(|engine| engine.indices_lost()) == lost {
            return !process.apply(|engine| engine.needs_attention(which));
        }
    }
}

pub async fn run_some(process: Rc<Process>) {
    let world = &process.world;
    while !world.is_calm.get() {
        world.scheduler.sleep(world.pick(..600) as u64 * MILLISECOND).await;
        process.has_job.set(true);
        if world.happens(Event::Replay, 40) {
            replay(&process).await;
        } else if !world.rules.shape.is_archive && world.happens(Event::Rebuild, 30) {
            // The rebuild of an archive also copies documents from index to index, which the engine has no part in.
            let patterns = process.views(|view| Some(view.index().to_owned()));
            if let Some(pattern) = patterns.get(world.pick(..TABLES)) {
                reindex(&process, pattern).await;
            }
        } else if world.happens(Event::RetryLetters, 30) {
            process.apply(|engine| engine.retry_letters(|_| true));
        }
        process.has_job.set(false);
    }
}

async fn replay(process: &Process) {
    let (world, rules) = (&process.world, process.world.rules);
    process.reach_head().await;
    let mut groups = BTreeMap::<_, Vec<ViewId>>::new();
    let left_out = world.chance(30).then(|| world.pick(..TABLES));
    let is_chosen = |view: &View| Some(rules.table_of(view)) != left_out;
    for (group, view) in
        process.views(|view| is_chosen(view).then(|| ((view.index().to_owned(), view.is_live()), view.id())))
    {
        groups.entry(group).or_default().push(view);
    }
    let reads =
        Vec::from_iter(groups.into_values().map(|views| (process.apply(|engine| engine.begin_read(&views).0), views)));
    let designs = process.views(|view| {
        is_chosen(view).then(|| (view.id(), rules.table_of(view), view.verified_plan().and(view.design()).cloned()))
    });
    let end = process.apply(|engine| engine.place().position.point);
    let from = end.offset.saturating_sub(world.pick(1..12) as u64 * TRANSACTION_BYTES).max(TRANSACTION_BYTES);
    trace!(world, "a replay from {from} to {} begins", end.offset);
    let mut span = Transaction::default();
    for offset in (from..end.offset).step_by(TRANSACTION_BYTES as usize) {
        world.pause(100 * MILLISECOND).await;
        let mysql = world.mysql.borrow();
        if !mysql.has(&end) {
            return;
        }
        let (commit, mut transaction) = (&mysql.after(offset)[0], Transaction::default());
        for event in &commit.logged.rows {
            let misfits = gather(process, commit, event, &mut transaction);
            misfits.into_iter().for_each(|view| transaction.misfit(view, String::new()));
        }
        if let Some((table, effect)) = commit.logged.ddl {
            for (view, _, design) in designs.iter().filter(|(_, own, _)| *own == table) {
                if effect == Effect::Empties
                    || design.as_ref().is_some_and(|it| it.begins_with(&statement(rules, table, effect)))
                {
                    span.needs_backfill(*view);
                }
            }
        }
        seal(process, commit, &mut transaction);
        span.append(&mut transaction, |view| designs.iter().any(|(known, ..)| *known == view));
        if world.chance(20) {
            span.fit(world.budget.backlog, world.budget.keys);
        }
    }
    designs.iter().filter(|(.., design)| design.is_none()).for_each(|(view, ..)| span.needs_backfill(*view));
    for (read, views) in reads {
        process.ask(|engine| engine.admit_replay(read, &views, span.split_off(&views))).await;
        trace!(world, "the replay is admitted for {views:?}");
    }
}

async fn reindex(process: &Rc<Process>, pattern: &str) {
    let world = &process.world;
    let is_new = |view: &View| view.index() == pattern && !view.is_live();
    let is_old = |view: &View| view.index() == pattern && view.is_live();
    let rebuild = process.views(|view| view.rebuild().filter(|_| is_new(view))).pop().unwrap_or_else(|| {
        drop_unfinished(process, pattern);
        let mut cluster = world.cluster.borrow_mut();
        cluster.generations += 1;
        Rebuild::Next { generation: cluster.generations, fresh_mapping: false }
    });
    process.ask(|engine| engine.begin_rebuild(pattern, rebuild)).await;
    if !catch_up(process, is_new).await || world.chance(15) {
        freeze(process, is_new).await;
        process.ask(|engine| engine.abandon_rebuild(is_new)).await;
        drop_unfinished(process, pattern);
        return world.count(Event::RebuildAbandoned);
    }
    freeze(process, is_old).await;
    let frozen_at = world.history.borrow().moment;
    if catches_up_in_time(process, pattern).await {
        // A dated index that no row goes to any more gets an empty replacement.
        if let Some(view) =
            process.views(|view| (is_new(view) && view.verified_plan().is_some()).then(|| view.id())).pop()
        {
            let old = world.cluster.borrow().list(pattern, true);
            for index in old {
                let name = world.cluster.borrow().indices[index].name.clone();
                let _ = open(process, view, &name, true);
            }
        }
        world.round_trip().await;
        process.until(|engine| engine.next_version(0)).await;
        if !process.views(|view| is_new(view).then_some(())).is_empty() {
            swap(process, pattern, rebuild, frozen_at);
        }
    }
    process.ask(|engine| engine.set_frozen(is_old, false)).await;
    process.store_checkpoint(true);
}

/// The frozen views may fill the memory, so the wait for the new ones has a limit.
async fn catches_up_in_time(process: &Rc<Process>, pattern: &str) -> bool {
    let answer = Rc::new(Cell::new(None));
    let (pattern, caught_up, timed_out) = (pattern.to_owned(), answer.clone(), answer.clone());
    process.spawn(|process| async move {
        caught_up.set(Some(catch_up(&process, |view: &View| view.index() == pattern && !view.is_live()).await));
        process.world.scheduler.raise(&process.waiters);
    });
    process.spawn(|process| async move {
        process.world.scheduler.sleep(LONGEST_FREEZE).await;
        timed_out.set(Some(false));
        process.world.scheduler.raise(&process.waiters);
    });
    process.until(|_| answer.get()).await
}

async fn freeze(process: &Process, which: impl Which) {
    process.ask(|engine| engine.set_frozen(which, true)).await;
    process.until(|engine| (!engine.has_writes_in_flight(which)).then_some(())).await;
}

fn swap(process: &Process, pattern: &str, rebuild: Rebuild, frozen_at: usize) {
    let (world, mut swapped) = (&process.world, Vec::new());
    world.count(Event::Swap);
    let mut cluster = world.cluster.borrow_mut();
    for index in cluster.list_of(pattern, Some(rebuild)) {
        cluster.swap(world, index, frozen_at);
        let Index { name, own_name, .. } = &cluster.indices[index];
        swapped.push((name.clone(), own_name.clone(), index.to_string()));
    }
    process.apply(|engine| engine.finish_rebuild(|view| view.index() == pattern, &swapped));
}

fn drop_unfinished(process: &Process, pattern: &str) {
    let mut cluster = process.world.cluster.borrow_mut();
    for index in cluster.list(pattern, false).into_iter().filter(|_| process.has_lease()) {
        let name = cluster.indices[index].own_name.clone();
        if cluster.find(&cluster.indices[index].name) == Some(index) {
            cluster.indices[index].is_rebuilding = false;
        } else {
            cluster.delete(index);
        }
        process.apply(|engine| engine.forget_index(&name));
    }
}
