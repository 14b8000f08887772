//! The end of a backfill: deleting our documents whose rows are gone.

use anyhow::{Result, ensure};

use super::{Source, find_rows};
use crate::deliver::{Edit, Indices, ViewIndex};
use crate::engine::{Judgement, LEAST_VERSION, Owner, Owners, SchemaState, ViewId, Window};
use crate::fault::{Fault, Side};
use crate::sink::search::{self, Hit, Scan};
use crate::state::Cleanup;

/// `backfills` are of views that share their indices, and have written the window `written`.
///
/// False if it cannot be finished just now.
pub async fn clean_up(
    source: &Source,
    indices: &Indices,
    backfills: &[(ViewId, u64)],
    written: Window,
) -> Result<bool> {
    let engine = &source.engine;
    let progress = |&(view, version): &(ViewId, u64)| Some((view, engine.running_backfill(view, version)?));
    let mut wanted: Vec<_> = backfills.iter().filter_map(progress).collect();
    wanted.retain(|(_, progress)| progress.cleanup != Cleanup::Needless);
    let Some(&(first, _)) = wanted.first() else { return Ok(true) };
    let is_guarded = |view: ViewId| wanted.iter().any(|(other, progress)| *other == view && !progress.allows_cleanup());
    let mut guarded =
        engine.views(|view| (is_guarded(view.id()) && !view.is_archive()).then(|| view.table().to_string()));

    let is_live = engine.view(first, |view| view.is_live()).unwrap_or_default();
    let listed = indices.list(first).await?;
    // A backfill proves nothing about an index that has replaced the one it wrote to.
    indices.check(|view| view.id() == first).await?;
    for index in listed.iter().filter(|index| index.is_written) {
        if !guarded.is_empty() && search::count(&indices.cluster, &index.index.name).await? > 0 {
            let tables = std::mem::take(&mut guarded).join(", ");
            tracing::warn!(
                "{tables} has turned up empty, so its documents are kept. If that is right, run `verify --repair`"
            );
        }
        let cleaner = Cleaner { source, indices, index, is_live, backfills, written };
        if engine.owners(&index.name, is_live, backfills).needs_cleanup() && !cleaner.run().await? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The clean-up of one index.
struct Cleaner<'a> {
    source: &'a Source,
    indices: &'a Indices,
    index: &'a ViewIndex,
    is_live: bool,
    backfills: &'a [(ViewId, u64)],
    written: Window,
}

impl Cleaner<'_> {
    async fn run(&self) -> Result<bool> {
        let (engine, name) = (&self.source.engine, &self.index.name);
        let (mut scan, mut deleted, mut foreign) = (Scan::new(&self.indices.cluster, &self.index.index.name), 0, 0);
        while let Some(hits) = scan.next().await? {
            let owners = engine.owners(name, self.is_live, self.backfills);
            let (mut edits, mut doubtful) = (Vec::new(), Vec::new());
            for hit in hits {
                match owners.judge(&hit.id, hit.version) {
                    Judgement::Delete(version) => edits.push(Edit { hit, version, source: None }),
                    Judgement::Ask(version) => doubtful.push(Edit { hit, version, source: None }),
                    Judgement::Keep if hit.version < LEAST_VERSION => {
                        foreign +=
                            usize::from(owners.of(&hit.id).unwrap_or_default().iter().any(|owner| !owner.is_archive));
                    }
                    Judgement::Keep => {}
                }
            }
            // A backfill that was restarted proves nothing, and after a swap the scan may be of another index.
            if !self.keep_rowless(&owners, &mut doubtful).await?
                || engine.ready_for_cleanup(self.backfills, self.written).len() < self.backfills.len()
            {
                return Ok(false);
            }
            edits.append(&mut doubtful);
            deleted += edits.len();
            self.indices.edit(self.index, &edits).await?;
        }
        if scan.found_no_shards {
            let closed = Fault::new(format!("{name} is closed, so it cannot be cleaned up"), "open the index");
            // An archive's old indices may be closed for good, and it loses no document with its row.
            let owners = engine.owners(name, self.is_live, self.backfills);
            ensure!(owners.all().all(|owner| owner.is_archive), closed.outage(Side::Index));
        }
        if foreign > 0 {
            tracing::warn!(
                "{name} has {foreign} documents that something else wrote; `verify --repair` deletes those with no row"
            );
        }
        if deleted > 0 {
            tracing::info!("deleted {deleted} documents of {name} whose rows are gone");
        }
        Ok(true)
    }

    /// Keeps the deletes of documents that no table has a row for. False if a table cannot be asked just now.
    async fn keep_rowless(&self, owners: &Owners, edits: &mut Vec<Edit>) -> Result<bool> {
        let (source, engine) = (self.source, &self.source.engine);
        let owners_of = |hit: &Hit| owners.of(&hit.id).unwrap_or_default();
        let is_unverified = |owner: &Owner| matches!(owner.schema, SchemaState::Unverified);
        if edits.is_empty() || edits.iter().any(|edit| owners_of(&edit.hit).iter().any(is_unverified)) {
            return Ok(edits.is_empty());
        }
        let hashed = Vec::from_iter(edits.extract_if(.., |edit| owners.is_hashed(&edit.hit.id)));
        if let Some(owners) = hashed.first().map(|edit| owners_of(&edit.hit)).filter(|owners| !owners[0].is_archive) {
            engine.backfill_together(owners);
        }
        source.until_visible(&engine.place()).await?;
        let rows = find_rows(source, owners, edits.iter().map(|edit| &edit.hit)).await?;
        edits.retain(|edit| rows.disown(&edit.hit, &self.index.name, owners_of(&edit.hit)));
        // A row may have moved between two tables while they were asked in turn. Once that change is written, its
        // document has a version that the delete cannot remove.
        source.reach_head().await?;
        engine.drain(|view| view.feeds(&self.index.name, self.is_live)).await?;
        Ok(true)
    }
}
