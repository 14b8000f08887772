//! `verify`: every row against its document.

mod difference;
mod extras;
mod rows;
mod scope;

use std::collections::{BTreeMap, HashSet};
use std::ops::Bound;
use std::sync::Arc;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Outcome, Report, is_mass_deletion, patterns_of, progress, unless_letters};
use crate::backfill::Rows;
use crate::document::{Key, Plan};
use crate::engine::{Fate, Paused, Read, View, ViewId, Which};
use crate::fault::{Fault, Side};
use crate::runtime::Pipeline;
use crate::sink::search;
use difference::{Difference, Kind, Values};
use extras::Extras;

const MOST_ATTEMPTS: u32 = 20;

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
    pipeline: &'a Pipeline,
    options: &'a VerifyOptions,
    /// Whether it mends what it finds, in place of reporting it.
    mends: bool,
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

    fn has_range(&self) -> bool {
        self.options.from_key.is_some() || self.options.to_key.is_some()
    }

    /// Whether some rows are left out.
    fn is_partial(&self) -> bool {
        self.has_range() || self.options.condition.is_some()
    }

    fn range(&self) -> (Bound<Key>, Bound<Key>) {
        let bound = |key: &Option<String>| key.as_ref().map_or(Bound::Unbounded, |key| Bound::Included(Key::from(key)));
        (bound(&self.options.from_key), bound(&self.options.to_key))
    }

    /// Whether a row that was compared has this id, which is a hash.
    fn has_hashed(&self, id: &str) -> bool {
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
        // An archive's old indices may be closed for good.
        let is_archive = engine.view(first, View::is_archive).unwrap_or_default();
        for index in &listed {
            let closed = Fault::new(format!("{} is closed, so it cannot be verified", index.name), "open the index");
            ensure!(is_archive || !index.index.is_closed(), closed);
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

    /// For `--values`.
    fn values(&self, view: ViewId, index: &str, key: &str, values: impl FnOnce() -> Values) -> Option<Values> {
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
    async fn begin_read(&self, views: &[ViewId], attempt: u32) -> Result<(Read, BTreeMap<ViewId, Arc<Plan>>)> {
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

    async fn found(&self, difference: Difference) -> Result<()> {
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
