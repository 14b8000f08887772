//! Removes what a rule keeps out from the documents that no backfill writes again.
//!
//! Those are the documents of deleted rows in an archive, of dropped tables, of dead letters, and all those in the
//! generations that `reindex` has put aside.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::{Source, find_rows, keep_running};
use crate::deliver::{Edit, Indices, ViewIndex};
use crate::engine::{Engine, LEAST_VERSION, Owners, View, ViewId};
use crate::fault::Side;
use crate::sink::indices::find_all;
use crate::sink::search::{self, Hit, Scan};

const DOCUMENTS_AT_ONCE: usize = 250;

/// What one view keeps out.
struct Restriction {
    schema_version: u64,
    /// The fields that columns which are left out have had, in lower case.
    fields: BTreeSet<String>,
    /// With `include`, all fields but these go if the table's columns cannot be listed.
    only: Option<BTreeSet<String>>,
    has_filter: bool,
    is_archive: bool,
}

impl Restriction {
    fn of(view: &View) -> Self {
        let (rule, renamed, plan) = (&view.spec().rule, view.record().renamed, view.verified_plan());
        let fields_of = |columns: BTreeSet<String>| {
            let earlier = renamed.iter().filter(|(column, _)| columns.contains(column));
            Vec::from_iter(earlier.map(|(_, field)| field.to_lowercase()))
                .into_iter()
                .chain(columns)
                .collect::<BTreeSet<_>>()
        };
        let omitted =
            plan.iter().flat_map(|plan| plan.omitted_columns()).chain(rule.exclude.iter().map(String::as_str));
        let mut fields = fields_of(omitted.map(str::to_lowercase).collect());
        // Another column may have been given the name.
        plan.iter()
            .flat_map(|plan| plan.written_fields())
            .for_each(|(_, field)| _ = fields.remove(&field.to_lowercase()));
        let included = rule.include.as_ref().filter(|_| plan.is_none());
        let only = included.map(|columns| fields_of(columns.iter().map(|column| column.to_lowercase()).collect()));
        Self {
            schema_version: view.schema_version(),
            fields,
            only,
            has_filter: rule.filter.is_some(),
            is_archive: view.is_archive(),
        }
    }

    fn removes(&self, field: &str) -> bool {
        let field = field.to_lowercase();
        self.fields.contains(&field) || self.only.as_ref().is_some_and(|only| !only.contains(&field))
    }

    /// Every field that was written is mapped, so an index that maps none of them need not be read. The exception is
    /// an archive, whose documents `reindex` carries over as they are, even into a fresh mapping.
    fn may_be_in(&self, mappings: &serde_json::Value) -> bool {
        (self.is_archive && (!self.fields.is_empty() || self.only.is_some())) || self.is_mapped_in(mappings, "")
    }

    fn is_mapped_in(&self, mappings: &serde_json::Value, path: &str) -> bool {
        mappings["properties"].as_object().into_iter().flatten().any(|(name, field)| {
            self.removes(&format!("{path}{name}")) || self.is_mapped_in(field, &format!("{path}{name}."))
        })
    }
}

pub async fn keep_redacted(source: Source, indices: Indices) -> Result<()> {
    let due = |engine: &Engine| engine.redactions_due().map(|view| (view.index().to_owned(), view.is_live())).collect();
    let task = |(pattern, is_live)| {
        let redactor = Redactor { source: source.clone(), indices: indices.clone(), pattern, is_live };
        async move {
            // A fault is retried too. It is one index's, and must not end the process.
            let mut retry = redactor.source.monitor.retry(Side::Index);
            while let Err(error) = redactor.run().await {
                tokio::time::sleep(retry.failed(&error)).await;
            }
            Ok(())
        }
    };
    keep_running(&source.engine, due, task).await
}

/// Redacts the indices of one pattern.
struct Redactor {
    source: Source,
    indices: Indices,
    pattern: String,
    is_live: bool,
}

impl Redactor {
    async fn run(&self) -> Result<()> {
        let engine = &self.source.engine;
        let due = |engine: &Engine| {
            let due =
                engine.redactions_due().filter(|view| view.index() == self.pattern && view.is_live() == self.is_live);
            Some(due.map(|view| (view.id(), Restriction::of(view))).collect::<HashMap<_, _>>())
        };
        let due = engine.until(due).await?;
        let Some(&first) = due.keys().next() else { return Ok(()) };
        let mut in_use = self.indices.list(first).await?;
        in_use.retain(|index| index.is_written);
        // By the pattern, since a generation stays when the index that replaced it is deleted.
        let mut put_aside = match self.is_live {
            true => find_all(&self.indices.cluster, &format!("{}@*", self.pattern), true).await?,
            false => Vec::new(),
        };
        put_aside.retain(|index| !index.aliases.contains_key(index.public_name()));
        for index in put_aside {
            self.index(&ViewIndex { name: index.public_name().into(), index, is_written: true }, &due, true).await?;
        }
        for index in &in_use {
            self.index(index, &due, false).await?;
        }
        due.into_iter().for_each(|(view, restriction)| engine.finish_redaction(view, restriction.schema_version));
        Ok(())
    }

    /// In the index that is in use, the backfill has already deleted what a filter rejects.
    async fn index(&self, index: &ViewIndex, due: &HashMap<ViewId, Restriction>, is_put_aside: bool) -> Result<()> {
        let filters = is_put_aside && due.values().any(|restriction| restriction.has_filter);
        if !filters && !due.values().any(|restriction| restriction.may_be_in(&index.index.mappings)) {
            return Ok(());
        }
        let owners = self.source.engine.owners(&index.name, self.is_live, &[]);
        let (mut scan, mut edited) = (Scan::new(&self.indices.cluster, &index.index.name), 0);
        while let Some(mut hits) = scan.next().await? {
            let is_due =
                |hit: &Hit| owners.of(&hit.id).unwrap_or_default().iter().any(|owner| due.contains_key(&owner.view));
            hits.retain(|hit| hit.version >= LEAST_VERSION && is_due(hit));
            for hits in hits.chunks(DOCUMENTS_AT_ONCE) {
                let edits = self.edits(hits, &owners, due, filters).await?;
                edited += edits.len();
                self.indices.edit(index, &edits).await?;
            }
        }
        if scan.found_no_shards {
            tracing::warn!("{} is closed, and may still hold what the rules keep out", index.index.name);
        }
        if edited > 0 {
            search::refresh(&self.indices.cluster, std::slice::from_ref(&index.index.name)).await?;
            tracing::info!("removed what the rules keep out from {edited} documents of {}", index.index.name);
        }
        Ok(())
    }

    async fn edits(
        &self,
        hits: &[Hit],
        owners: &Owners,
        due: &HashMap<ViewId, Restriction>,
        filters: bool,
    ) -> Result<Vec<Edit>> {
        let owners_of = |hit: &Hit| owners.of(&hit.id).unwrap_or_default();
        // Where ids do not name their table, the document may be of a table whose rule lets the field in.
        let must_ask = |hit: &&Hit| filters || owners_of(hit).len() > 1;
        let rows = find_rows(&self.source, owners, hits.iter().filter(must_ask)).await?;
        let documents = search::fetch(&self.indices.cluster, &Vec::from_iter(hits.iter().map(Hit::lookup))).await?;
        let mut edits = Vec::new();
        for (hit, document) in hits.iter().zip(documents) {
            let Some((source, version)) = document.source.zip(document.version) else { continue };
            let has_row = owners_of(hit).iter().any(|owner| rows.is_in(&hit.id, owner.view));
            let holders = owners_of(hit).iter().filter(|owner| !has_row || rows.is_in(&hit.id, owner.view));
            let restrictions: Vec<_> = holders.filter_map(|owner| due.get(&owner.view)).collect();
            let mut members = serde_json::Deserializer::from_str(source.get()).deserialize_map(Members)?;
            let count = members.len();
            members.retain(|(field, _)| !restrictions.iter().any(|restriction| restriction.removes(field)));
            let is_rejected = filters && rows.are_filtered_out(&hit.id);
            if is_rejected || members.len() < count {
                let members =
                    members.iter().map(|(field, value)| format!("{}:{value}", serde_json::Value::from(&**field)));
                let source = (!is_rejected).then(|| format!("{{{}}}", Vec::from_iter(members).join(",")).into_bytes());
                edits.push(Edit { hit: hit.clone(), version: version + 1, source });
            }
        }
        Ok(edits)
    }
}

/// Reads an object's members in their order, with each value as it was written.
struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a document")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}
