//! `verify`: every row against its document.
//!
//! A chunk is read as for a copy. Once the queue has drained past it, the document of each key that the stream has not
//! touched meanwhile must equal its row. Touched keys are passed over: they are being written from the log just then.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Bound;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::difference::{Difference, Kind, Values, differing_fields};
use super::extras::Extras;
use super::{Outcome, Report, is_mass_deletion, patterns_of, progress, unless_letters};
use crate::backfill::{Chunks, KEYS_IN_A_STATEMENT, Rows, document_of, expedite};
use crate::deliver::ViewIndex;
use crate::document::{Change, Key, Owner, Place, Plan, Row, Scope};
use crate::engine::{Fate, Paused, Read, SchemaState, View, ViewId, Which};
use crate::fault::{Fault, Side};
use crate::runtime::Pipeline;
use crate::sink::search::{self, Lookup, Scan};

const CHUNK_BYTES: usize = 2 << 20;
const FETCHES_AT_ONCE: usize = 2;
const MOST_ATTEMPTS: u32 = 20;
/// Stands for an index that does not exist.
const NO_INDEX: &str = "binlog2es-no-such-index";

#[derive(Debug, Clone, Default, clap::Args, Serialize, Deserialize)]
pub struct VerifyOptions {
    /// Mend what differs
    #[arg(long)]
    pub repair: bool,
    /// Print one JSON object a line
    #[arg(long)]
    pub json: bool,
    /// Start at this key, written as in an id
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    pub from_key: Option<String>,
    /// End with this key
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    pub to_key: Option<String>,
    /// Compare only the rows and documents that meet this SQL condition. It needs one --table
    #[arg(long = "where", value_name = "CONDITION")]
    #[serde(default)]
    pub condition: Option<String>,
    /// Show both sides of each difference, and whether the row is queued or a dead letter
    #[arg(long)]
    #[serde(default)]
    pub values: bool,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Tally {
    pub rows: u64,
    pub missing: u64,
    pub differing: u64,
    pub extra: u64,
    pub mended: u64,
    /// Set if one index would lose much of what it holds.
    #[serde(skip)]
    pub mass_deletion: Option<String>,
}

impl Tally {
    pub fn differences(&self) -> u64 {
        self.missing + self.differing + self.extra
    }
}

/// One comparison of some views with their indices.
pub struct Comparison<'a> {
    pub pipeline: &'a Pipeline,
    options: &'a VerifyOptions,
    /// Whether it mends what it finds, in place of reporting it.
    pub mends: bool,
    report: &'a Report,
    tally: Mutex<Tally>,
    /// The rows' ids that do not give their key away.
    hashed: Mutex<HashSet<String>>,
}

pub async fn verify(
    pipeline: &Pipeline,
    options: &VerifyOptions,
    consent: bool,
    chosen: impl Which,
    report: &Report,
) -> Result<Outcome> {
    // All is looked at before anything is mended, so that the wrong database changes nothing.
    let mut tally = Comparison::new(pipeline, options, false, report).run(chosen).await?;
    let outcome = match &tally.mass_deletion {
        _ if tally.differences() == 0 => Outcome::Done,
        _ if !options.repair => {
            Outcome::NotEqual("the index differs from the tables; `verify --repair` mends it".into())
        }
        Some(what) if !consent => Outcome::NeedsConsent(format!("{what}, so nothing was mended")),
        _ => {
            tally.mended = Comparison::new(pipeline, options, true, report).run(chosen).await?.differences();
            unless_letters(match options.condition.clone() {
                Some(condition) => pipeline.barrier.make_rows_searchable(chosen, &Rows::Where(condition)).await?,
                None => pipeline.barrier.make_searchable(chosen).await?,
            })
        }
    };
    let Tally { rows, missing, differing, extra, mended, .. } = tally;
    let text = format!("{rows} rows: {missing} missing, {differing} differing, {extra} extra, {mended} mended");
    report.line(if options.json { serde_json::to_string(&tally)? } else { text }).await?;
    Ok(outcome)
}

impl<'a> Comparison<'a> {
    pub fn new(pipeline: &'a Pipeline, options: &'a VerifyOptions, mends: bool, report: &'a Report) -> Self {
        Self { pipeline, options, mends, report, tally: Mutex::default(), hashed: Mutex::default() }
    }

    pub async fn run(self, chosen: impl Which) -> Result<Tally> {
        let (pipeline, engine) = (self.pipeline, &self.pipeline.engine);
        // A scope does not wait for a backlog of other rows.
        let is_waited_for =
            |view: &View| chosen(view) && (self.options.condition.is_none() || view.verified_plan().is_none());
        progress::of_writes(pipeline, self.report, pipeline.barrier.catch_up(is_waited_for, Paused::Skip)).await?;
        let estimate =
            |view: &View| view.verified_plan().filter(|_| chosen(view)).map(|plan| plan.layout().estimated_rows);
        let total = engine.views(estimate).into_iter().sum();
        let groups = stream::iter(patterns_of(pipeline, chosen)).map(Ok).try_for_each_concurrent(2, |pattern| {
            let views = engine.views(|view| (chosen(view) && view.index() == pattern).then(|| view.id()));
            self.group(pattern, views)
        });
        progress::during(self.report, "rows", || (self.tally.lock().rows, total), groups).await?;
        Ok(self.tally.into_inner())
    }

    pub fn has_range(&self) -> bool {
        self.options.from_key.is_some() || self.options.to_key.is_some()
    }

    /// Whether some rows are left out.
    pub fn is_partial(&self) -> bool {
        self.has_range() || self.options.condition.is_some()
    }

    fn scope(&self, plan: &Plan) -> Result<Option<Scope>, Fault> {
        self.options.condition.as_deref().map(|condition| plan.scope(condition)).transpose()
    }

    /// The documents of the index that the comparison covers, and maybe more.
    pub async fn scan(&self, index: &ViewIndex, views: &[ViewId]) -> Result<Scan<'a>> {
        let Pipeline { engine, indices, .. } = self.pipeline;
        let mut queries = Vec::new();
        for plan in
            engine.views(|view| view.design().filter(|_| views.contains(&view.id())).map(|design| design.plan.clone()))
        {
            let query = self.scope(&plan)?.map(|scope| plan.query_for(&scope, &index.name, &index.index.mappings));
            queries.extend(query.filter(|query| !queries.contains(query)));
        }
        search::refresh(&indices.cluster, std::slice::from_ref(&index.index.name)).await?;
        Ok(Scan::matching(&indices.cluster, &index.index.name, serde_json::json!({ "bool": { "should": queries } })))
    }

    pub fn range(&self) -> (Bound<Key>, Bound<Key>) {
        let bound = |key: &Option<String>| key.as_ref().map_or(Bound::Unbounded, |key| Bound::Included(Key::from(key)));
        (bound(&self.options.from_key), bound(&self.options.to_key))
    }

    /// Whether a row that was compared has this id, which is a hash.
    pub fn has_hashed(&self, id: &str) -> bool {
        self.hashed.lock().contains(id)
    }

    /// Compares views that share their indices.
    async fn group(&self, pattern: String, views: Vec<ViewId>) -> Result<()> {
        let Pipeline { engine, indices, source, .. } = self.pipeline;
        let Some(&first) = views.first() else { return Ok(()) };
        let activity = || Some(engine.counts()).map(|counts| (counts.changes_read, counts.documents_written));
        let (before, began) = (activity(), engine.present_version());
        let found: Vec<u64> =
            stream::iter(views.clone()).map(|view| self.table(view)).buffered(2).try_collect().await?;
        let listed = source.monitor.patiently(Side::Index, || indices.list(first)).await?;
        let mut documents = 0;
        for index in &listed {
            documents +=
                source.monitor.patiently(Side::Index, || search::count(&indices.cluster, &index.index.name)).await?;
        }
        // Tables whose ids do not name them can both have a row for one document, which would then be counted twice.
        let shares_ids =
            engine.views(|view| (views.contains(&view.id()) && !view.spec().merged).then_some(())).len() > 1;
        // If nothing has changed and every document is some row's, there is none to look for.
        if documents == found.iter().sum::<u64>()
            && activity() == before
            && !shares_ids
            && self.options.condition.is_none()
        {
            return Ok(());
        }
        let (is_live, mut extra, mut ours) = (engine.view(first, View::is_live).unwrap_or_default(), 0, 0);
        for index in &listed {
            let found = Extras { comparison: self, index, is_live, views: &views, began }.find().await?;
            (extra, ours) = (extra + found.0, ours + found.1);
        }
        // A few rows can well be all of a scope.
        let ours = if self.is_partial() { documents } else { ours };
        if is_mass_deletion(extra, ours) {
            self.tally.lock().mass_deletion =
                Some(format!("{extra} of the {ours} documents in {pattern} would be deleted"));
        }
        Ok(())
    }

    /// Returns how many of its rows have a document.
    async fn table(&self, view: ViewId) -> Result<u64> {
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

    /// Compares the rows that do not meet the condition while their documents do.
    async fn rows_that_left_the_scope(&self, view: ViewId) -> Result<()> {
        let Pipeline { source, engine, indices, .. } = self.pipeline;
        let (from, to) = self.range();
        let (from, to) = (from.as_ref().map(Key::as_str), to.as_ref().map(Key::as_str));
        for index in indices.list(view).await? {
            let mut scan = self.scan(&index, &[view]).await?;
            while let Some(hits) = scan.next().await? {
                let (mut rest, mut at_once, mut attempt) = (hits.as_slice(), KEYS_IN_A_STATEMENT, 0);
                while !rest.is_empty() {
                    let (read, plans) = self.begin_read(&[view], attempt).await?;
                    let Some((plan, scope)) =
                        plans.get(&view).and_then(|plan| Some((plan, self.scope(plan).transpose()?)))
                    else {
                        return Ok(());
                    };
                    let (some, later) = rest.split_at(at_once.min(rest.len()));
                    let mut keys: Vec<Key> = some.iter().filter_map(|hit| plan.key_of(&hit.id).into_key()).collect();
                    if self.has_range() {
                        keys = source.server.keys_in_range(plan, &keys, from, to).await?;
                    }
                    let Some(query) = plan.select_keys_outside(&keys, &scope?) else {
                        rest = later;
                        continue;
                    };
                    source.until_visible(&read.start).await?;
                    match source.select(&read.start, plan, query, engine.budget().chunk).await? {
                        Some(rows) if !rows.whole && some.len() > 1 => at_once = some.len() / 2,
                        Some(rows) => match self.chunk(read, view, plan, rows.changes).await? {
                            Some(_) => (rest, attempt) = (later, 0),
                            None => attempt += 1,
                        },
                        None => attempt += 1,
                    }
                }
            }
        }
        Ok(())
    }

    /// Waits until the rows' documents have all that the stream has taken in, unless their index is paused.
    async fn settle(&self, view: ViewId, rows: &[Change]) -> Result<()> {
        let Pipeline { engine, source, .. } = self.pipeline;
        if self.options.condition.is_none() {
            return engine.drain(|other| other.id() == view).await.map(drop);
        }
        let mut awaited = engine.await_overtaken(view, engine.cut(), Paused::Skip);
        engine.await_documents(view, &Vec::from_iter(rows.iter().map(document_of)), &mut awaited);
        expedite(source, awaited).await
    }

    /// For `--values`.
    pub fn values(&self, view: ViewId, index: &str, key: &str, values: impl FnOnce() -> Values) -> Option<Values> {
        let pending = || match self.pipeline.engine.fate(view, Some(index), key) {
            Fate::Settled => None,
            Fate::Queued => Some("queued"),
            Fate::Refused => Some("dead letter"),
        };
        self.options.values.then(values).map(|mut values| {
            values.pending = pending();
            values
        })
    }

    /// After a failed attempt, it first lets the backfills finish that made that one doubtful.
    pub async fn begin_read(&self, views: &[ViewId], attempt: u32) -> Result<(Read, BTreeMap<ViewId, Arc<Plan>>)> {
        let Pipeline { engine, source, .. } = self.pipeline;
        let table =
            views.first().and_then(|&view| engine.view(view, |view| view.table().to_string())).unwrap_or_default();
        let cause = format!("{table} keeps changing through statements, cascades or DDL, so it cannot be compared");
        ensure!(attempt < MOST_ATTEMPTS, Fault::new(cause, "try again at a quieter time"));
        source.reach_head().await?;
        if attempt > 0 {
            engine.catch_up(|view| views.contains(&view.id()), Paused::Skip).await?;
        }
        Ok(engine.begin_read(views))
    }

    /// Returns how many of the rows have a document, or None if they must be read again.
    async fn chunk(&self, read: Read, view: ViewId, plan: &Plan, mut rows: Vec<Change>) -> Result<Option<u64>> {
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

    pub async fn found(&self, difference: Difference) -> Result<()> {
        {
            let mut tally = self.tally.lock();
            *match difference.kind {
                Kind::Missing => &mut tally.missing,
                Kind::Differing => &mut tally.differing,
                Kind::Extra => &mut tally.extra,
            } += 1;
        }
        match (self.mends, self.options.json) {
            (true, _) => Ok(()),
            (false, true) => self.report.line(serde_json::to_string(&difference)?).await,
            (false, false) => self.report.line(difference.to_string()).await,
        }
    }
}
