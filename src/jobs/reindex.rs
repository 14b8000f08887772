//! `reindex`: a second view of each table fills a hidden index, and takes the first one's place when it is complete.
//!
//! Going back is the same with the previous index as the target, which therefore comes back up to date.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::verify::{Comparison, VerifyOptions};
use super::{Outcome, Report, is_mass_deletion, patterns_of, progress};
use crate::deliver::{Edit, Indices, ViewIndex};
use crate::engine::{LEAST_VERSION, Paused, View, Which};
use crate::fault::{Fault, Side};
use crate::runtime::Pipeline;
use crate::sink::cluster::{Cluster, segment};
use crate::sink::indices::{self, Index, rebuild_alias, set_alias};
use crate::sink::lease;
use crate::sink::search::{self, Hit, Scan};
use crate::sink::swap::{self, Swap};
use crate::state::Rebuild;

/// How long the readers' index may stand still for a swap.
const LONGEST_FREEZE: std::time::Duration = std::time::Duration::from_secs(60);
const IDS_AT_ONCE: usize = 250;

#[derive(Debug, Clone, clap::Args, Serialize, Deserialize)]
pub struct ReindexOptions {
    /// Take the mapping from the column types, not from the present index
    #[arg(long)]
    pub fresh_mapping: bool,
    /// Bring the previous index up to date and swap it back in, or give up a rebuild that is under way
    #[arg(long, conflicts_with = "fresh_mapping")]
    pub rollback: bool,
}

/// The indices that are rebuilt together.
#[derive(Clone)]
struct Rebuilding {
    pipeline: Pipeline,
    patterns: BTreeSet<String>,
}

pub async fn reindex(
    pipeline: &Pipeline,
    options: &ReindexOptions,
    consent: bool,
    chosen: impl Which,
    report: &Report,
) -> Result<Outcome> {
    let Ok(_only) = pipeline.reindexing.try_lock() else { bail!(Fault::new("a reindex is under way", "wait for it")) };
    let job = Rebuilding { pipeline: pipeline.clone(), patterns: patterns_of(pipeline, chosen) };
    job.refuse_shared_indices().await?;
    if job.give_up_other_rebuild(options).await? && options.rollback {
        report.line("gave up the rebuild that was under way").await?;
        return Ok(Outcome::Done);
    }
    job.begin(options).await?;
    let is_new = |view: &View| job.is_new(view);
    let is_stuck = || pipeline.engine.needs_attention(is_new);
    if let Err(error) = progress::of_writes(pipeline, report, pipeline.barrier.catch_up(is_new, Paused::Wait)).await {
        if is_stuck() {
            job.give_up().await?;
        }
        return Err(error);
    }
    if job.carry_over_archives(report).await? && !consent {
        let loss = "the documents that keep_deleted has kept have other ids and cannot be carried over";
        return Ok(Outcome::NeedsConsent(format!("{loss}, so the new index was not swapped in")));
    }

    let refused = pipeline.barrier.make_searchable(is_new).await?;
    // The previous index may hold documents that we did not write, and so did not clean up.
    let mends = options.rollback && consent;
    let tally = Comparison::new(pipeline, &VerifyOptions::default(), mends, report).run(is_new).await?;
    if options.rollback && !consent && tally.extra > 0 {
        let extra = tally.extra;
        return Ok(Outcome::NeedsConsent(format!(
            "{extra} documents of the previous index have no row and would be deleted, so it was not swapped in"
        )));
    }
    if is_stuck() || (!mends && tally.differences() > refused as u64) {
        return Ok(Outcome::NotEqual("the new index differs from the tables, so it was not swapped in".into()));
    }
    if let Some(loss) = job.loss(refused, report).await?.filter(|_| !consent) {
        return Ok(Outcome::NeedsConsent(format!("{loss}, so it was not swapped in")));
    }
    // In a task of its own, since it must not be left half done if the caller goes away.
    for line in tokio::spawn(job.clone().swap()).await?? {
        report.line(line).await?;
    }
    // What the rules keep out must also leave the index that is put aside.
    pipeline.engine.catch_up(|view| job.is_old(view), Paused::Skip).await?;
    Ok(Outcome::Done)
}

impl Rebuilding {
    fn is_new(&self, view: &View) -> bool {
        !view.is_live() && self.patterns.contains(view.index())
    }

    fn is_old(&self, view: &View) -> bool {
        view.is_live() && self.patterns.contains(view.index())
    }

    async fn refuse_shared_indices(&self) -> Result<()> {
        let Some(lease) = &self.pipeline.lease else { return Ok(()) };
        let ours = lease::Terms { indices: self.patterns.iter().cloned().collect(), ..lease.terms().await };
        for other in lease::read_all(&self.pipeline.indices.cluster).await? {
            let terms = &other.terms;
            ensure!(
                terms.id_prefix == ours.id_prefix || !terms.shares_an_index_with(&ours),
                Fault::new(
                    format!(
                        "the server at {} feeds the same index, and a rebuilt one would lack its rows",
                        terms.address
                    ),
                    format!(
                        "give every server's rule a new `index`, and move the readers when all have copied; \
                         or, if that server is gone for good, {}",
                        lease::removal(&other.name)
                    )
                )
            );
        }
        Ok(())
    }

    /// A rebuild of another kind than is asked for now is dropped. Returns whether there was one.
    async fn give_up_other_rebuild(&self, options: &ReindexOptions) -> Result<bool> {
        let differs = |view: &View| match view.rebuild() {
            Some(Rebuild::Next { fresh_mapping, .. }) => options.rollback || (options.fresh_mapping && !fresh_mapping),
            _ => !options.rollback,
        };
        let other = !self.pipeline.engine.views(|view| (self.is_new(view) && differs(view)).then_some(())).is_empty();
        if other {
            self.give_up().await?;
        }
        Ok(other)
    }

    async fn give_up(&self) -> Result<()> {
        let engine = self.pipeline.engine.clone();
        // In a task of its own, since views must not be left frozen if the caller goes away.
        let job = self.clone();
        let abandon = async move {
            engine.freeze(|view| job.is_new(view)).await.map(|()| engine.abandon_rebuild(|view| job.is_new(view)))
        };
        tokio::spawn(abandon).await??;
        for pattern in &self.patterns {
            self.drop_unfinished(pattern).await?;
        }
        Ok(())
    }

    /// Deletes what a rebuild has made, and lets go of what it has only borrowed.
    async fn drop_unfinished(&self, pattern: &str) -> Result<()> {
        let (cluster, set) = (&self.pipeline.indices.cluster, rebuild_alias(pattern));
        let _alone = self.pipeline.indices.lock().await;
        for index in indices::find_all(cluster, &set, true).await? {
            let current = indices::find(cluster, index.public_name()).await?.and_then(|current| current.generation());
            let is_borrowed = index.generation() <= current.or(Some(0)) || index.generation_name() != index.name;
            let path =
                if is_borrowed { format!("{}/_alias/{set}", segment(&index.name)) } else { segment(&index.name) };
            cluster.call(Method::DELETE, &path, &serde_json::Value::Null).await?;
            self.pipeline.engine.forget_index(index.generation_name());
        }
        Ok(())
    }

    async fn begin(&self, options: &ReindexOptions) -> Result<()> {
        let engine = &self.pipeline.engine;
        for pattern in &self.patterns {
            let rebuild = match engine.views(|view| view.rebuild().filter(|_| view.index() == pattern)).pop() {
                Some(under_way) => under_way,
                None => {
                    // A rebuild that was killed before a checkpoint stored it has left its indices.
                    self.drop_unfinished(pattern).await?;
                    self.make_generations(pattern).await?;
                    self.target_of(pattern, options).await?
                }
            };
            // Also for a table that has appeared since the rebuild began.
            engine.begin_rebuild(pattern, rebuild);
        }
        Ok(())
    }

    async fn make_generations(&self, pattern: &str) -> Result<()> {
        let Pipeline { engine, indices, .. } = &self.pipeline;
        let old = engine.views(|view| (view.is_live() && view.index() == pattern).then(|| view.id())).pop();
        let Some(old) = old else { return Ok(()) };
        for index in indices.list(old).await?.into_iter().filter(|index| index.is_written) {
            swap::make_generation(&indices.cluster, &index.name, &index.index).await?;
        }
        Ok(())
    }

    async fn target_of(&self, pattern: &str, options: &ReindexOptions) -> Result<Rebuild> {
        let kept = indices::find_all(&self.pipeline.indices.cluster, &format!("{pattern}@*"), true).await?;
        if !options.rollback {
            let generation = kept.iter().filter_map(Index::generation).max().unwrap_or(0) + 1;
            return Ok(Rebuild::Next { generation, fresh_mapping: options.fresh_mapping });
        }
        let has_earlier = |index: &Index| {
            let is_earlier =
                |other: &Index| other.public_name() == index.public_name() && other.generation() < index.generation();
            index.aliases.contains_key(index.public_name()) && kept.iter().any(is_earlier)
        };
        ensure!(
            kept.iter().any(has_earlier),
            Fault::new(format!("{pattern} has no previous index"), "run `reindex` without --rollback")
        );
        Ok(Rebuild::Previous)
    }

    /// Gives an empty replacement to each dated index that no row goes to any more.
    async fn open_all(&self) -> Result<()> {
        let Pipeline { engine, indices, .. } = &self.pipeline;
        for pattern in self.patterns.iter().filter(|pattern| pattern.contains('*')) {
            let of_pattern = |view: &View| view.index() == pattern;
            let old = engine.views(|view| (of_pattern(view) && view.is_live()).then(|| view.id())).pop();
            let usable = |view: &View| of_pattern(view) && !view.is_live() && view.verified_plan().is_some();
            let new = engine.views(|view| Some((view.id(), view.design().filter(|_| usable(view))?.clone()))).pop();
            let Some((old, (new, design))) = old.zip(new) else { continue };
            for index in indices.list(old).await? {
                indices.open(new, &index.name, &design, true).await?;
            }
        }
        Ok(())
    }

    /// Each index that readers know, with its replacement.
    async fn swaps(&self) -> Result<Vec<Swap>> {
        let (cluster, mut swaps) = (&self.pipeline.indices.cluster, Vec::new());
        for pattern in &self.patterns {
            let rebuild = self.pipeline.engine.views(|view| view.rebuild().filter(|_| view.index() == pattern)).pop();
            let mut members = indices::find_all(cluster, &rebuild_alias(pattern), true).await?;
            members.retain(|index| rebuild.is_some_and(|rebuild| rebuild.can_fill(index.generation())));
            for new in members {
                let name = new.public_name().to_owned();
                swaps.push(Swap { old: indices::find(cluster, &name).await?, name, new });
            }
        }
        Ok(swaps)
    }

    /// Rows that `keep_deleted` has kept are not in MySQL to be copied.
    /// Returns whether some were left out, because their ids are of another form and would stand beside the new ones.
    async fn carry_over_archives(&self, report: &Report) -> Result<bool> {
        let is_archive = |view: &View| self.is_old(view) && view.is_archive();
        let has_other_ids =
            |view: &View| view.fault().is_some() && view.record().addressing.as_ref() != Some(&view.spec().addressing);
        let left_out = patterns_of(&self.pipeline, |view| is_archive(view) && has_other_ids(view));
        let archives = Self { patterns: &patterns_of(&self.pipeline, is_archive) - &left_out, ..self.clone() };
        archives.open_all().await?;
        for Swap { old, new, .. } in archives.swaps().await? {
            if let Some(old) = old.filter(|old| old.name != new.name) {
                swap::carry_over(&self.pipeline.indices.cluster, &old.name, &new.name).await?;
            }
        }
        archives.drop_moved_documents().await?;
        // That may have brought along the old form of a live row, or a place that it has left since.
        Comparison::new(&self.pipeline, &VerifyOptions::default(), true, report)
            .run(|view| archives.is_new(view))
            .await?;
        Ok(!left_out.is_empty())
    }

    /// While the previous index was put aside, a row may have moved to another index or routing, and then been deleted.
    /// MySQL cannot tell of it any more, so the readers' indices say where its document belongs.
    async fn drop_moved_documents(&self) -> Result<()> {
        let Pipeline { engine, indices, barrier, .. } = &self.pipeline;
        let goes_back = |view: &View| view.rebuild() == Some(Rebuild::Previous);
        let moves =
            |view: &View| self.is_new(view) && goes_back(view) && view.verified_plan().is_some_and(|plan| plan.moves());
        for pattern in patterns_of(&self.pipeline, moves) {
            let views = Self { patterns: [pattern.clone()].into(), ..self.clone() };
            for Swap { name, old, new } in views.swaps().await? {
                let index = ViewIndex { name, index: new, is_written: true };
                let mut scan = Scan::new(&indices.cluster, &index.index.name);
                while let Some(hits) = scan.next().await? {
                    // The readers' indices must not be behind what the scan shows.
                    barrier.make_searchable(|view| views.is_old(view)).await?;
                    let moved = moved(&indices.cluster, &pattern, old.as_ref(), hits).await?;
                    let delete = |hit: Hit| Edit { version: hit.version + 1, hit, source: None };
                    indices.edit(&index, &Vec::from_iter(moved.into_iter().map(delete))).await?;
                }
            }
            engine
                .views(|view| views.is_new(view).then(|| view.id()))
                .into_iter()
                .for_each(|view| engine.note_written(view));
        }
        Ok(())
    }

    /// What readers would lose, if that is more than they can be assumed to accept.
    async fn loss(&self, refused: usize, report: &Report) -> Result<Option<String>> {
        let known = self.pipeline.engine.views(|view| self.is_old(view).then(|| view.dead_letters()));
        if refused > known.into_iter().sum() {
            return Ok(Some(format!("the new index refuses {refused} rows (see `dead-letters list`)")));
        }
        self.open_all().await?;
        for Swap { name, new, .. } in self.swaps().await? {
            let cluster = &self.pipeline.indices.cluster;
            let (before, after) = (search::count(cluster, &name).await?, search::count(cluster, &new.name).await?);
            report.line(format!("{name} has {before} documents, and {} has {after}", new.name)).await?;
            if is_mass_deletion(before.saturating_sub(after), before) {
                return Ok(Some(format!("{name} has {before} documents, and the new index only {after}")));
            }
        }
        Ok(None)
    }

    async fn swap(self) -> Result<Vec<String>> {
        let swapped = self.freeze_and_swap().await;
        self.pipeline.engine.set_frozen(|view| self.is_old(view), false);
        self.pipeline.checkpoints.store_now().await?;
        swapped
    }

    /// With the old index at rest and the new one past it, no reader sees a row go back or go missing.
    async fn freeze_and_swap(&self) -> Result<Vec<String>> {
        let Pipeline { engine, indices, barrier, source, .. } = &self.pipeline;
        engine.freeze(|view| self.is_old(view)).await?;
        let behind =
            || Fault::new("the new index does not keep up, so it was not swapped in", "give the command again");
        timeout(LONGEST_FREEZE, barrier.make_searchable(|view| self.is_new(view))).await.map_err(|_| behind())??;
        // Only now are the new views sure to have a design.
        self.open_all().await?;
        let _alone = indices.lock().await;
        let swaps = source.monitor.patiently(Side::Index, || self.swaps()).await?;
        let set_of = |pattern: &String| (pattern.contains('*').then(|| set_alias(pattern)), rebuild_alias(pattern));
        // Only the holder of the lease may swap.
        engine.next_version(0).await?;
        let kept = swap::swap(&indices.cluster, &swaps, &Vec::from_iter(self.patterns.iter().map(set_of))).await;
        if kept.is_err() {
            // Opening an index again lifts the block that its clone needed.
            engine.views(|view| self.is_old(view).then(|| view.id())).into_iter().for_each(|view| engine.recheck(view));
        }
        let kept = kept?;
        let swapped: Vec<_> = swaps
            .iter()
            .map(|swap| (swap.name.clone(), swap.new.generation_name().into(), swap.new.identity()))
            .collect();
        engine.finish_rebuild(|view| self.patterns.contains(view.index()), &swapped);
        let swapped = swaps.iter().map(|swap| format!("{} now reads from {}", swap.name, swap.new.name));
        Ok(swapped.chain(kept.iter().map(|name| format!("{name} is kept, hidden, for `reindex --rollback`"))).collect())
    }
}

/// Those of our documents whose ids the readers' indices have only elsewhere: outside `old`, or under another routing.
async fn moved(cluster: &Cluster, pattern: &str, old: Option<&Index>, hits: Vec<Hit>) -> Result<Vec<Hit>> {
    let mut moved = Vec::new();
    for hits in hits.chunks(IDS_AT_ONCE) {
        let ids = Vec::from_iter(hits.iter().map(|hit| hit.id.as_str()));
        let found = search::with_ids(cluster, &Indices::search_name(pattern, None), &ids).await?;
        let has_moved = |hit: &&Hit| {
            let mut same_id = found.iter().filter(|other| other.id == hit.id).peekable();
            let is_here = |other: &Hit| old.is_some_and(|old| old.name == other.index) && other.routing == hit.routing;
            hit.version >= LEAST_VERSION && same_id.peek().is_some() && !same_id.any(is_here)
        };
        moved.extend(hits.iter().filter(has_moved).cloned());
    }
    Ok(moved)
}
