//! As `capture`: reads the binlog into the engine, and finds its place again after a failover.

use std::rc::Rc;

use crate::document::Decoded;
use crate::engine::simulation::mysql::{self, Form, RowEvent, TABLES, TRANSACTION_BYTES, key_text};
use crate::engine::simulation::process::Process;
use crate::engine::simulation::rules::Rules;
use crate::engine::simulation::scheduler::{MILLISECOND, SECOND};
use crate::engine::simulation::world::{Event, trace};
use crate::engine::{Commit, Engine, Relocation, SchemaState, Transaction, ViewId};
use crate::source::gtid::Gtid;
use crate::source::position::Position;
use crate::source::statement::{Effect, Statement};

const BULK_CONNECTION: u32 = 1;

/// A seed has too few rows to make a connection count as bulk work, so it starts as if that one had just made many.
pub fn mark_bulk_connection(engine: &mut Engine) {
    while engine.flows.is_live(BULK_CONNECTION, 100, 0, 0) {}
}

pub async fn follow(process: Rc<Process>) {
    let world = &process.world;
    let longest_delay = [10, 100, 600][world.pick(..3)] * MILLISECOND;
    loop {
        let mut position = process.apply(|engine| engine.place().position);
        let hold = process.apply(|engine| engine.place().hold);
        if !hold.iter().chain([&position.point]).all(|point| world.mysql.borrow().has(point)) {
            world.pause(SECOND).await;
            relocate(&process, position).await;
            continue;
        }
        advance(&process, None, &position, None).await;
        while world.mysql.borrow().has(&position.point) {
            let next = world.mysql.borrow().after(position.point.offset).first().cloned();
            let Some(commit) = next else {
                world.scheduler.wait(&world.logged).await;
                continue;
            };
            world.pause(longest_delay).await;
            take(&process, &commit).await;
            position.point = commit.end.point.clone();
        }
    }
}

async fn take(process: &Process, commit: &mysql::Commit) {
    let mut transaction = Transaction::default();
    if let Some((table, effect)) = commit.logged.ddl {
        discover(process, table);
        process.ask(|engine| engine.apply_ddl(&statement(process.world.rules, table, effect), &[])).await;
    }
    for event in &commit.logged.rows {
        discover(process, event.table);
        let misfits = gather(process, commit, event, &mut transaction);
        assert!(misfits.is_empty(), "promise 4: rows are decoded with a design that is not their table's");
        if process.world.chance(15) {
            make_room(process, &mut transaction).await;
        }
    }
    seal(process, commit, &mut transaction);
    advance(process, Some(&mut transaction), &commit.end, Some(&commit.gtid)).await;
}

pub fn statement(rules: &Rules, table: usize, effect: Effect) -> Statement {
    let tables = vec![(rules.specs[table].table.clone(), effect)];
    Statement::Ddl { tables, opens_transaction: false, adds_cascade: false, drops_constraint: false }
}

fn discover(process: &Process, table: usize) {
    let rules = process.world.rules;
    if process.views(|view| (rules.table_of(view) == table).then_some(())).is_empty() {
        process.world.count(Event::TableDiscovered);
        process.apply(|engine| engine.discover(rules.specs[table].clone()));
    }
}

/// Returns the views whose design is of another form of the table.
pub fn gather(
    process: &Process,
    commit: &mysql::Commit,
    event: &RowEvent,
    transaction: &mut Transaction,
) -> Vec<ViewId> {
    let (rules, form, mut misfits) = (process.world.rules, commit.tables[event.table].form, Vec::new());
    process.apply(|engine| {
        for view in engine.views().filter(|view| rules.table_of(view) == event.table) {
            match view.verified_plan() {
                Some(plan)
                    if form.is_usable() && std::sync::Arc::ptr_eq(plan, &rules.design(event.table, form).plan) =>
                {
                    decode(rules, event, |decoded| transaction.push(view.id(), plan, decoded));
                }
                Some(_) => misfits.push(view.id()),
                None if matches!(view.schema(), SchemaState::Missing) => transaction.misfit(view.id(), String::new()),
                None => drop(transaction.skipped.insert(view.id())),
            }
        }
    });
    misfits
}

pub fn seal(process: &Process, commit: &mysql::Commit, transaction: &mut Transaction) {
    let logged = &commit.logged;
    let written =
        process.views(|view| logged.statement_writes.contains(&process.world.rules.table_of(view)).then(|| view.id()));
    written.into_iter().for_each(|view| transaction.needs_backfill(view));
    transaction.connection = if logged.is_bulk { BULK_CONNECTION } else { BULK_CONNECTION + 1 };
    transaction.seal(logged.is_partly_rolled_back);
}

/// As `document::Decoder`.
fn decode(rules: &Rules, &RowEvent { table, before, after, is_partial }: &RowEvent, mut emit: impl FnMut(Decoded)) {
    let old = before.filter(|(_, row)| !row.is_filtered_out && (after.is_some() || !rules.shape.is_archive));
    let new = after.filter(|(_, row)| !row.is_filtered_out);
    let mut vacated = None;
    if let Some((key, row)) = old {
        let same_key = new.filter(|(new_key, _)| *new_key == key);
        vacated = same_key
            .and_then(|(_, new)| rules.place(table, &row).filter(|old| Some(old) != rules.place(table, &new).as_ref()));
        if same_key.is_none() || (is_partial && vacated.is_some()) {
            emit(Decoded::Change(rules.delete(table, key, &row)));
        }
    }
    match new {
        Some((key, _)) if is_partial => emit(Decoded::Reread(key_text(key))),
        Some((key, row)) => emit(Decoded::Change(rules.write(table, key, &row, vacated))),
        None => {}
    }
}

async fn advance(
    process: &Process,
    mut transaction: Option<&mut Transaction>,
    position: &Position,
    gtid: Option<&Gtid>,
) {
    let world = &process.world;
    // With whole rows of tables that share no ids, only a lack of room can make a key stale.
    let has_only_rows = transaction.as_ref().is_some_and(|it| it.stale.is_empty()) && !world.rules.has_unique_keys();
    let mut commit = |engine: &mut Engine| {
        let keys = engine.spaces.usage().keys;
        let outcome = engine.commit(transaction.as_deref_mut(), position, gtid, TRANSACTION_BYTES);
        world.count_if(has_only_rows && engine.spaces.usage().keys > keys, Event::KeysForLackOfRoom);
        outcome
    };
    let outcome = loop {
        match process.ask(&mut commit).await {
            Commit::BeyondHorizon => process.extend_horizon(&position.point),
            outcome => break outcome,
        }
    };
    trace!(world, "the stream is at {}", position.point.offset);
    if outcome == Commit::Full {
        make_room(process, &mut Transaction::default()).await;
    }
}

async fn make_room(process: &Process, transaction: &mut Transaction) {
    let world = &process.world;
    let requests = |engine: &Engine| engine.views().filter(|view| view.backfill.requested().is_some()).count();
    let room = process.until(|engine| {
        let before = requests(engine);
        let room = engine.make_room(transaction);
        world.count_if(requests(engine) > before, Event::BackfillForLackOfRoom);
        world.count_if(room.is_none(), Event::ReaderBlocked);
        room
    });
    let room = room.await;
    world.count_if(!transaction.fit(room, world.budget.keys).is_empty(), Event::TransactionTooLarge);
}

async fn relocate(process: &Process, lost: Position) {
    let world = &process.world;
    let last = world.mysql.borrow().last().clone();
    // Now and then the new server has purged the file.
    let relocation = if world.mysql.borrow().executed().includes(&lost.gtids) && world.chance(85) {
        world.count(Event::FoundByGtids);
        let mut position = lost;
        position.point.server = last.end.point.server.clone();
        Relocation::Found { position, head: last.end.point.clone(), executed: last.end.gtids.clone() }
    } else {
        world.count(Event::HistoryLost);
        (0..TABLES)
            .filter(|&table| last.tables[table].form != Form::Dropped)
            .for_each(|table| discover(process, table));
        Relocation::Lost { head: last.end.clone(), same_data: true }
    };
    process.ask(|engine| engine.relocate(relocation, None)).await;
}
