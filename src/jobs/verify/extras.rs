//! The second half of `verify`: documents that have no row.
//!
//! A scan shows the past, so a document without a row is only a suspect. It is an extra if, during one read, the row is
//! still absent, the queue has drained, the document is still there, and the stream has not touched it.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use super::Comparison;
use super::difference::{Difference, Kind, Values};
use crate::backfill::find_rows;
use crate::deliver::{Edit, ViewIndex};
use crate::document::Key;
use crate::engine::{Owner, Owners, SchemaState, Touched, ViewId};
use crate::fault::{Fault, Side};
use crate::sink::policy::HIGHEST_VERSION;
use crate::sink::search::{self, Hit};

/// The search for extras in one index.
pub struct Extras<'a> {
    pub comparison: &'a Comparison<'a>,
    pub index: &'a ViewIndex,
    pub is_live: bool,
    /// The views that are being compared.
    pub views: &'a [ViewId],
    /// About the version that writes had when the comparison began.
    pub began: u64,
}

impl Extras<'_> {
    /// Returns the number of extras, and of all documents that these views may own.
    pub async fn find(&self) -> Result<(u64, u64)> {
        let (mut scan, mut extra, mut ours) = (self.comparison.scan(self.index, self.views).await?, 0, 0);
        while let Some(mut hits) = scan.next().await? {
            let owners = self.owners();
            // The documents of a table that is gone are everybody's business, so they count when no table is left out.
            let covers_all = owners.all().all(|owner| self.views.contains(&owner.view) && !owner.is_archive);
            let is_judged = |of: &[Owner]| of.iter().any(|owner| self.judges(owner)) || (of.is_empty() && covers_all);
            hits.retain(|hit| owners.of(&hit.id).is_some_and(is_judged));
            ours += hits.len() as u64;
            // A hash does not give its key, so only the rows that were compared can say that it has one.
            let has_row = |hit: &Hit| hit.version >= self.began || self.comparison.has_hashed(&hit.id);
            let is_unknowable = |hit: &Hit| {
                self.comparison.is_partial()
                    || owners.of(&hit.id).into_iter().flatten().any(|owner| !self.views.contains(&owner.view))
            };
            hits.retain(|hit| {
                !self.index.is_written || !owners.is_hashed(&hit.id) || !(has_row(hit) || is_unknowable(hit))
            });
            self.keep_rowless(&owners, &mut hits).await?;
            self.keep_in_range(&owners, &mut hits).await?;
            for attempt in (0..).take_while(|_| !hits.is_empty()) {
                if let Some(confirmed) = self.confirm(hits.clone(), attempt).await? {
                    extra += confirmed;
                    break;
                }
            }
        }
        Ok((extra, ours))
    }

    fn owners(&self) -> Owners {
        self.comparison.pipeline.engine.owners(&self.index.name, self.is_live, &[])
    }

    fn judges(&self, owner: &Owner) -> bool {
        let can_leave_documents = || owner.plan.as_ref().is_some_and(|plan| plan.can_leave_documents());
        self.views.contains(&owner.view) && (!owner.is_archive || can_leave_documents())
    }

    /// No row belongs in an index that a rollover has put beside ours.
    async fn keep_rowless(&self, owners: &Owners, hits: &mut Vec<Hit>) -> Result<()> {
        if self.index.is_written {
            let rows = find_rows(&self.comparison.pipeline.source, owners, hits.iter()).await?;
            hits.retain(|hit| rows.disown(hit, &self.index.name, owners.of(&hit.id).unwrap_or_default()));
        }
        Ok(())
    }

    /// Only MySQL compares keys, since their order depends on a collation.
    async fn keep_in_range(&self, owners: &Owners, hits: &mut Vec<Hit>) -> Result<()> {
        if !self.comparison.has_range() {
            return Ok(());
        }
        let mut in_range = HashSet::new();
        for owner in owners.all().filter(|owner| self.judges(owner)) {
            let Some(plan) = &owner.plan else { continue };
            let owned =
                hits.iter().filter(|hit| owners.of(&hit.id).into_iter().flatten().any(|of| of.view == owner.view));
            let keys: Vec<_> = owned.filter_map(|hit| key_of(owner, hit)).collect();
            let (from, to) = self.comparison.range();
            let server = &self.comparison.pipeline.source.server;
            let (from, to) = (from.as_ref().map(|key| key.as_str()), to.as_ref().map(|key| key.as_str()));
            in_range.extend(server.keys_in_range(plan, &keys, from, to).await?.iter().map(|key| plan.id(key)));
        }
        hits.retain(|hit| in_range.contains(&hit.id));
        Ok(())
    }

    /// Reports or deletes the suspects that are extras. None if it must be done again.
    async fn confirm(&self, mut suspects: Vec<Hit>, attempt: u32) -> Result<Option<u64>> {
        let (comparison, pipeline) = (self.comparison, self.comparison.pipeline);
        let views = Vec::from_iter(self.owners().all().map(|owner| owner.view));
        let (read, _) = comparison.begin_read(&views, attempt).await?;
        let owners = self.owners();
        let is_unverified = |owner: &Owner| matches!(owner.schema, SchemaState::Unverified);
        if owners.all().any(is_unverified) {
            return Ok(None);
        }
        for owner in suspects.iter().flat_map(|hit| owners.of(&hit.id).unwrap_or_default()) {
            let cause = format!("{} is stopped, so it cannot be asked which documents are its own", owner.table);
            let can_be_asked = owner.plan.is_some() || matches!(owner.schema, SchemaState::Missing);
            ensure!(can_be_asked, Fault::new(cause, "do what `status` says for that table"));
        }
        pipeline.source.until_visible(&read.start).await?;
        self.keep_rowless(&owners, &mut suspects).await?;
        pipeline.source.reach_head().await?;
        pipeline.engine.drain(|view| views.contains(&view.id())).await?;
        let lookups: Vec<_> = suspects.iter().map(Hit::lookup).collect();
        let fetch = || search::fetch_versions(&pipeline.indices.cluster, &lookups);
        let versions = pipeline.source.monitor.patiently(Side::Index, fetch).await?;
        let mut extras: Vec<Hit> = suspects
            .into_iter()
            .zip(versions)
            .filter_map(|(hit, version)| Some(Hit { version: version?, ..hit }))
            .collect();
        // Taken before the last look at what was touched, so that any later write of the row outranks the delete.
        let highest = extras.iter().map(|hit| hit.version.min(HIGHEST_VERSION)).max().unwrap_or(0);
        let version = if comparison.mends { Some(pipeline.engine.next_version(highest).await?) } else { None };
        let Some(touched) = pipeline.engine.touched(&read) else { return Ok(None) };
        self.keep_untouched(&owners, &touched, &mut extras);

        for hit in &extras {
            let of = owners.of(&hit.id).unwrap_or_default();
            let owner = of.iter().find(|owner| self.judges(owner));
            let table = owner.map_or("-".into(), |owner| owner.table.to_string());
            let key = owner.and_then(|owner| Some((owner.view, key_of(owner, hit)?)));
            let values = key.and_then(|(view, key)| comparison.values(view, &self.index.name, &key, Values::default));
            let (index, id) = (self.index.name.clone(), hit.id.clone());
            comparison.found(Difference { kind: Kind::Extra, table, index, id, fields: Vec::new(), values }).await?;
        }
        let count = extras.len() as u64;
        if let Some(version) = version {
            let edits: Vec<_> = extras.into_iter().map(|hit| Edit { hit, version, source: None }).collect();
            pipeline.source.monitor.patiently(Side::Index, || pipeline.indices.edit(self.index, &edits)).await?;
            pipeline.engine.note_written(self.views[0]);
        }
        Ok(Some(count))
    }

    fn keep_untouched(&self, owners: &Owners, touched: &Touched, hits: &mut Vec<Hit>) {
        let (name, plans) = (&self.index.name, owners.all().filter_map(|owner| owner.plan.as_ref()));
        let any_hashed = hits.iter().any(|hit| owners.is_hashed(&hit.id));
        let ids: HashSet<_> = plans.filter(|_| any_hashed).flat_map(|plan| touched.text_ids(name, plan)).collect();
        let is_touched = |hit: &Hit, owner: &Owner| {
            owner.plan.as_ref().zip(key_of(owner, hit)).is_some_and(|(plan, key)| touched.has_key(name, plan, &key))
        };
        hits.retain(|hit| {
            !ids.contains(&hit.id) && !owners.of(&hit.id).into_iter().flatten().any(|owner| is_touched(hit, owner))
        });
    }
}

fn key_of(owner: &Owner, hit: &Hit) -> Option<Key> {
    owner.plan.as_ref()?.key_of(&hit.id).into_key()
}
