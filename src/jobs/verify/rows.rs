//! The first half of `verify`: rows whose documents are missing or differ.
//!
//! A chunk is read as for a copy. Once the queue has drained past it, the document of each key that the stream has not
//! touched meanwhile must equal its row. Touched keys are skipped: they are being written from the log just then.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;

use super::Comparison;
use super::difference::{Difference, Kind, Values, differing_fields};
use crate::backfill::Chunks;
use crate::document::{Change, Key, Owner, Place, Plan, Row};
use crate::engine::{Read, SchemaState, ViewId};
use crate::fault::Side;
use crate::runtime::Pipeline;
use crate::sink::search::{self, Lookup};

const CHUNK_BYTES: usize = 2 << 20;
const FETCHES_AT_ONCE: usize = 2;
/// Stands for an index that does not exist.
const NO_INDEX: &str = "binlog2es-no-such-index";

impl Comparison<'_> {
    /// Returns how many of its rows have a document.
    pub(super) async fn table(&self, view: ViewId) -> Result<u64> {
        let Pipeline { engine, source, throttle, .. } = self.pipeline;
        let (from, to) = self.range();
        let (mut chunks, mut found, mut attempt) =
            (Chunks::new(from, to, CHUNK_BYTES.min(engine.budget().chunk)), 0, 0);
        while !chunks.done {
            let (read, plans) = self.begin_read(&[view], attempt).await?;
            attempt += 1;
            let Some(plan) = plans.get(&view) else {
                let is_gone = engine.view(view, |view| matches!(view.schema(), SchemaState::Missing));
                if is_gone.context("a reindex has replaced the index")? { break } else { continue }
            };
            let turn = throttle.turn().await?;
            let chunk = chunks.read(source, throttle, &read.start, plan, self.scope(plan)?.as_ref()).await;
            let Some((chunk, next)) = chunk.with_context(|| format!("cannot read {}", plan.layout().name))? else {
                continue;
            };
            throttle.pay(chunk.changes.len()).await?;
            drop(turn);
            if let Some(present) = self.chunk(read, view, plan, chunk.changes).await? {
                (chunks, found, attempt) = (next, found + present, 0);
            }
        }
        if self.options.condition.is_some() {
            self.rows_that_left_the_scope(view).await?;
        }
        Ok(found)
    }

    /// Returns how many of the rows have a document, or None if they must be read again.
    pub(super) async fn chunk(
        &self,
        read: Read,
        view: ViewId,
        plan: &Plan,
        mut rows: Vec<Change>,
    ) -> Result<Option<u64>> {
        let Pipeline { engine, source, indices, .. } = self.pipeline;
        rows.retain(|change| change.row.is_some());
        self.settle(view, &rows).await?;
        let pattern = engine.view(view, |view| Key::from(view.index())).unwrap_or_default();
        let place_of =
            |change: &Change| change.places.as_ref().and_then(|places| places.current.clone()).unwrap_or_default();
        let (mut lookups, mut concrete) = (Vec::with_capacity(rows.len()), HashMap::<Option<Key>, Arc<str>>::new());
        for change in &rows {
            let Place { index, routing } = place_of(change);
            if !concrete.contains_key(&index) {
                let find = || indices.find(view, index.as_ref().unwrap_or(&pattern));
                let found = source.monitor.patiently(Side::Index, find).await?;
                concrete.insert(index.clone(), found.map_or(NO_INDEX.into(), |found| found.name.into()));
            }
            lookups.push(Lookup { index: concrete[&index].clone(), id: plan.id(&change.key), routing });
        }
        let parts = lookups.chunks(lookups.len().div_ceil(FETCHES_AT_ONCE).max(100));
        let fetch = |part| source.monitor.patiently(Side::Index, move || search::fetch(&indices.cluster, part));
        let documents = try_join_all(parts.map(fetch)).await?;

        let (count, mut present, mut differences) = (rows.len() as u64, 0, Vec::new());
        for ((change, lookup), document) in rows.into_iter().zip(lookups).zip(documents.into_iter().flatten()) {
            let Some(Row::Rendered(row)) = &change.row else { continue };
            if plan.key_of(&lookup.id) == Owner::Hashed {
                self.hashed.lock().insert(lookup.id.clone());
            }
            present += u64::from(document.source.is_some());
            let stored = document.source.as_ref().map(|source| source.get().as_bytes());
            let (kind, fields) = match stored.map(|stored| differing_fields(row, stored)) {
                Some(fields) if fields.is_empty() => continue,
                Some(fields) => (Kind::Differing, fields),
                None => (Kind::Missing, Vec::new()),
            };
            let (table, index) = (plan.layout().name.to_string(), place_of(&change).index.unwrap_or(pattern.clone()));
            let values = self.values(view, &index, &change.key, || Values::new(row, stored, &fields));
            differences.push((change, Difference { kind, table, index: index.into(), id: lookup.id, fields, values }));
        }
        if !differences.is_empty() {
            // Another process may be the writer, and ahead of this one's stream.
            source.reach_head().await?;
            let Some(touched) = engine.touched(&read) else { return Ok(None) };
            differences.retain(|(change, difference)| !touched.has_key(&difference.index, plan, &change.key));
            let (rows, differences): (Vec<_>, Vec<_>) = differences.into_iter().unzip();
            if self.mends && !engine.admit_rows(read, view, rows, None) {
                return Ok(None);
            }
            for difference in differences {
                self.found(difference).await?;
            }
            engine.until(|engine| engine.has_room_for_rows(view)).await?;
        }
        self.tally.lock().rows += count;
        Ok(Some(present))
    }
}
