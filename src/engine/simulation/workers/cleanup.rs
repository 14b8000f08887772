//! As `backfill/cleanup.rs`: deletes the documents whose rows a backfill did not find.

use super::select::{select, until_visible};
use super::writer::check_indices;
use crate::engine::simulation::cluster::{self, Action, Item};
use crate::engine::simulation::mysql::{KEYS, TABLES};
use crate::engine::simulation::process::Process;
use crate::engine::simulation::rules::OUR_IDS;
use crate::engine::simulation::world::{Event, trace};
use crate::engine::{Judgement, Outcome, Owners, SchemaState, View, ViewId, Window};
use crate::state::Cleanup;

/// None if it cannot be finished just now.
pub async fn clean_up(
    process: &Process,
    pattern: &str,
    is_live: bool,
    backfills: &[(ViewId, u64)],
    written: Window,
) -> Option<()> {
    let world = &process.world;
    let is_wanted = |&(view, version): &(ViewId, u64)| {
        process.apply(|engine| engine.running_backfill(view, version).is_some_and(|it| it.cleanup != Cleanup::Needless))
    };
    let indices = world.cluster.borrow().list_of(pattern, process.view(backfills[0].0, View::rebuild)?);
    check_indices(process);
    for index in indices {
        let name = world.cluster.borrow_mut().begin_cleanup(index, process.apply(|engine| engine.present_version()));
        if !backfills.iter().any(is_wanted)
            || !process.ask(|engine| engine.owners(&name, is_live, backfills).needs_cleanup()).await
        {
            continue;
        }
        let hits = world.cluster.borrow().scan(index);
        trace!(world, "a clean-up scans index {index}");
        for page in hits.chunks(world.pick(2..12)) {
            world.round_trip().await;
            let owners = process.apply(|engine| engine.owners(&name, is_live, backfills));
            let (mut deletes, mut doubtful) = (Vec::new(), Vec::new());
            for &(id, routing, version) in page {
                let delete = |version| Item { index, id, actions: vec![Action { routing, version, row: None }] };
                match owners.judge(&world.rules.ids[id], version) {
                    Judgement::Delete(version) => deletes.push(delete(version)),
                    Judgement::Ask(version) => doubtful.push(delete(version)),
                    Judgement::Keep => world.count_if(id >= OUR_IDS, Event::ForeignDocumentKept),
                }
            }
            if !doubtful.is_empty() {
                keep_rowless(process, &owners, &name, &mut doubtful).await?;
                process.reach_head().await;
                process.drain(|view| view.feeds(&name, is_live)).await;
            }
            let ready = process.ask(|engine| engine.ready_for_cleanup(backfills, written)).await;
            (ready.len() == backfills.len()).then_some(())?;
            deletes.append(&mut doubtful);
            if !deletes.is_empty() {
                process.until(|engine| engine.next_version(0)).await;
                let outcomes = cluster::send(world, deletes).await?;
                world.count_if(outcomes.contains(&Outcome::Written), Event::CleanupDeleted);
                outcomes.iter().all(|it| matches!(it, Outcome::Written | Outcome::VersionConflict(_))).then_some(())?;
            }
        }
    }
    Some(())
}

/// Keeps the deletes of documents that no table has a row for. None if a table cannot be asked just now.
async fn keep_rowless(process: &Process, owners: &Owners, index: &str, deletes: &mut Vec<Item>) -> Option<()> {
    let (world, rules) = (&process.world, process.world.rules);
    let owners_of = |id: usize| owners.of(&rules.ids[id]).unwrap_or_default();
    let mut all = deletes.iter().flat_map(|delete| owners_of(delete.id));
    all.all(|owner| !matches!(owner.schema, SchemaState::Unverified)).then_some(())?;
    world.count(Event::CleanupAsked);
    until_visible(process, &process.apply(|engine| engine.place())).await?;
    let mut with_rows = Vec::new();
    for table in 0..TABLES {
        let owner_of = |id| owners_of(id).iter().find(|it| it.plan.is_some() && rules.table_named(&it.table) == table);
        let Some(owner) = deletes.iter().find_map(|delete| owner_of(delete.id)) else { continue };
        for (key, row) in select(world, table, 0..KEYS).await?.0 {
            let id = rules.id(table, key);
            let is_here = !row.is_filtered_out && rules.index(table, row.month) == index;
            let is_halted = matches!(owner.schema, SchemaState::Halted { .. });
            deletes
                .retain(|it| it.id != id || !(is_halted || (is_here && rules.routing(&row) == it.actions[0].routing)));
            with_rows.push(id);
        }
    }
    // An archive loses only what a row that still exists has left behind.
    deletes.retain(|delete| !rules.shape.is_archive || with_rows.contains(&delete.id));
    Some(())
}
