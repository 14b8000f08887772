//! As `backfill`: reads stale keys and whole tables.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::cleanup::clean_up;
use super::select::{select, until_visible};
use crate::document::Change;
use crate::engine::simulation::mysql::{KEYS, key_number, key_text};
use crate::engine::simulation::process::Process;
use crate::engine::simulation::scheduler::MILLISECOND;
use crate::engine::simulation::world::{Event, trace};
use crate::engine::{Engine, KeyRead, SchemaState, SpaceId, View, ViewId};
use crate::state::BackfillProgress;

const REST: u64 = 100 * MILLISECOND;

#[derive(Clone, PartialEq)]
enum Work {
    Keys(SpaceId),
    /// For the views of an index pattern that readers see, or else for those that are being rebuilt.
    Backfills(String, bool),
    Redaction(ViewId, u64),
}

/// Runs one task for each piece of work that is due.
pub async fn keep_read(process: Rc<Process>) {
    let running = Rc::new(RefCell::new(Vec::new()));
    loop {
        let due = |engine: &mut Engine| {
            let backfills = engine.backfills_due().map(|view| Work::Backfills(view.index().into(), view.is_live()));
            let redactions = engine.redactions_due().map(|view| Work::Redaction(view.id(), view.schema_version()));
            let mut all = engine.key_reads_due().map(Work::Keys).chain(backfills).chain(redactions);
            all.find(|work| !running.borrow().contains(work))
        };
        let (work, running) = (process.until(due).await, running.clone());
        running.borrow_mut().push(work.clone());
        process.spawn(|process| async move {
            match &work {
                Work::Keys(space) => read_space(&process, *space).await,
                Work::Backfills(index, is_live) => round(&process, index, *is_live).await,
                // The model's rules never change, so there is nothing to redact.
                Work::Redaction(view, version) => process.ask(|engine| engine.finish_redaction(*view, *version)).await,
            }
            running.borrow_mut().retain(|other| *other != work);
            process.world.scheduler.raise(&process.waiters);
        });
    }
}

async fn read_space(process: &Process, space: SpaceId) {
    while process.until(|engine| engine.has_room_for_keys_of(space)).await {
        process.reach_head().await;
        let most = process.world.pick(1..=KEYS);
        let Some(read) = process.ask(|engine| engine.begin_key_read(space, most)).await else { break };
        let views = Vec::from_iter(read.tables.iter().map(|owner| owner.view));
        if read_keys(process, read).await.is_none() {
            views.into_iter().for_each(|view| process.apply(|engine| engine.recheck(view)));
            process.world.scheduler.sleep(REST).await;
        }
    }
}

async fn read_keys(process: &Process, read: KeyRead) -> Option<()> {
    let (world, rules) = (&process.world, process.world.rules);
    trace!(world, "a read of the keys {:?} begins", read.keys);
    until_visible(process, &read.read.start).await?;
    let (mut found, mut is_complete, mut head) = (Vec::new(), true, None);
    for owner in read.tables.iter().filter(|owner| owner.plan.is_some()) {
        let table = rules.table_named(&owner.table);
        let (mut rows, after) = select(world, table, read.keys.iter().filter_map(|key| key_number(key))).await?;
        trace!(world, "table {table} has {rows:?}");
        // The answer is too large, and is cut short.
        is_complete = rows.is_empty() || world.chance(90);
        rows.truncate(if is_complete { KEYS } else { 1 });
        found.extend(rows.iter().map(|(key, row)| match owner.schema {
            // The plan of a halted table has no filter, index name or routing.
            SchemaState::Halted { .. } => (owner.view, Change { places: None, ..rules.write(table, *key, row, None) }),
            _ => (owner.view, rules.selected(table, *key, row)),
        }));
        head = Some(after);
        if !is_complete {
            break;
        }
    }
    if let Some(head) = head
        && !process.reach(&head, read.read.start.history_id).await
    {
        return Some(());
    }
    process.ask(|engine| engine.admit_keys(read, found, is_complete)).await;
    world.count(Event::KeysRead);
    Some(())
}

async fn round(process: &Rc<Process>, index: &str, is_live: bool) {
    let (world, in_group) = (&process.world, |view: &View| view.index() == index && view.is_live() == is_live);
    process.reach_head().await;
    let written = process.drain(in_group).await;
    world.round_trip().await;
    let running = process.until(|engine| engine.begin_backfills(in_group, written)).await;
    trace!(world, "backfills run: {running:?}");
    let versions = Vec::from_iter(running.iter().map(|(view, progress)| (*view, progress.version)));
    let copies = Rc::new(Cell::new(running.len()));
    for (view, progress) in running {
        let copies = copies.clone();
        process.spawn(|process| async move {
            if copy(&process, view, progress).await.is_none() {
                process.apply(|engine| engine.recheck(view));
            }
            copies.set(copies.get() - 1);
            process.world.scheduler.raise(&process.waiters);
        });
    }
    process.until(|_| (copies.get() == 0).then_some(())).await;

    let written = process.drain(in_group).await;
    let copied = process.ask(|engine| engine.ready_for_cleanup(&versions, written)).await;
    if !copied.is_empty() && clean_up(process, index, is_live, &copied, written).await.is_some() {
        for (view, version) in copied {
            process.ask(|engine| engine.finish_backfill(view, version)).await;
            world.count(Event::BackfillFinished);
        }
    }
    world.scheduler.sleep(REST).await;
}

/// None if a query failed.
async fn copy(process: &Process, view: ViewId, mut progress: BackfillProgress) -> Option<()> {
    let (world, rules) = (&process.world, process.world.rules);
    let table = process.view(view, |view| rules.table_of(view))?;
    while !progress.copied && process.apply(|engine| engine.running_backfill(view, progress.version).is_some()) {
        if !process.until(|engine| engine.has_room_for_rows(view)).await {
            break;
        }
        process.reach_head().await;
        let (read, plans) = process.ask(|engine| engine.begin_read(&[view])).await;
        if plans.is_empty() {
            break;
        }
        until_visible(process, &read.start).await?;
        let (first, most) =
            (progress.cursor.as_deref().and_then(key_number).map_or(0, |last| last + 1), world.pick(2..8));
        let (mut rows, head) = select(world, table, first..KEYS).await?;
        rows.truncate(most);
        if !process.reach(&head, read.start.history_id).await {
            continue;
        }
        let cursor = rows.last().map(|(key, _)| key_text(*key)).or(progress.cursor.clone());
        let after =
            BackfillProgress { cursor, rows: progress.rows + rows.len() as u64, copied: rows.len() < most, ..progress };
        let changes = rows.iter().map(|(key, row)| rules.selected(table, *key, row)).collect();
        let is_admitted = process.ask(|engine| engine.admit_rows(read, view, changes, Some(after.clone()))).await;
        trace!(world, "a chunk of {view:?} has {rows:?}");
        world.count(if is_admitted { Event::ChunkAdmitted } else { Event::ChunkReadAgain });
        if is_admitted {
            progress = after;
        }
    }
    Some(())
}
