//! Waits until what was committed before a moment is in the indices.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::Mutex;

use crate::backfill::{Page, Rows, Search, Source, expedite};
use crate::deliver::Indices;
use crate::document::Key;
use crate::engine::{Paused, View, ViewId, Which, Window};
use crate::fault::Side;
use crate::sink::search;

/// The most documents of one table that are written ahead of a backlog, counting those of rows and those found.
const MOST_EXPEDITED: usize = 40_000;
const TABLES_AT_ONCE: usize = 4;

#[derive(Clone)]
pub struct Barrier {
    source: Source,
    indices: Indices,
    /// For each name that was refreshed, the last write to it by then.
    refreshed: Arc<Mutex<HashMap<String, u64>>>,
}

impl Barrier {
    pub fn new(source: Source, indices: Indices) -> Self {
        Self { source, indices, refreshed: Arc::default() }
    }

    /// Returns once all that was committed before the call is acknowledged. Fails if a table is halted.
    pub async fn catch_up(&self, which: impl Which, paused: Paused) -> Result<()> {
        let engine = &self.source.engine;
        self.source.reach_head().await?;
        engine.catch_up(which, paused).await?;
        let halted = engine.views(|view| view.fault().filter(|_| which(view)).cloned());
        halted.into_iter().next().map_or(Ok(()), |fault| Err(fault.into()))
    }

    /// As [`Self::catch_up`], and searchable too. Returns the number of dead letters in those views.
    pub async fn make_searchable(&self, which: impl Which) -> Result<usize> {
        let Source { engine, monitor, .. } = &self.source;
        monitor.patiently(Side::Index, || self.indices.check(which)).await?;
        let caught_up = loop {
            // A write that finds its index gone asks for a backfill, which the first pass does not cover.
            let before = engine.indices_lost();
            let caught_up = self.catch_up(which, Paused::Wait).await;
            if engine.indices_lost() == before {
                break caught_up;
            }
        };
        self.refresh(which).await?;
        caught_up.map(|()| engine.refused_rows(which))
    }

    /// As [`Self::make_searchable`], for some rows of each chosen view. It does not wait for a backlog of other rows.
    pub async fn make_rows_searchable(&self, which: impl Which, rows: &Rows) -> Result<usize> {
        let Source { engine, monitor, .. } = &self.source;
        monitor.patiently(Side::Index, || self.indices.check(which)).await?;
        loop {
            let before = engine.indices_lost();
            self.source.reach_head().await?;
            let (window, views) = (engine.cut(), engine.views(|view| which(view).then(|| view.id())));
            let one = |view| monitor.patiently(Side::Source, move || self.write_rows(view, window, rows));
            let refused: Vec<usize> =
                stream::iter(views.clone()).map(one).buffer_unordered(TABLES_AT_ONCE).try_collect().await?;
            // A swap hands the work on to other views.
            if engine.indices_lost() == before && views.iter().all(|&view| engine.view(view, |_| ()).is_some()) {
                return self.refresh(which).await.map(|()| refused.into_iter().sum());
            }
        }
    }

    /// Returns once the rows' documents have all that was taken in up to `window`, with the number of refused ones.
    async fn write_rows(&self, view: ViewId, window: Window, rows: &Rows) -> Result<usize> {
        let (source, engine, this_view) = (&self.source, &self.source.engine, |other: &View| other.id() == view);
        engine.until(|engine| engine.can_expedite(view, window).then_some(())).await?;
        let Some(plan) = engine.view(view, |view| view.verified_plan().cloned()).flatten() else {
            return self.catch_up(this_view, Paused::Wait).await.map(|()| engine.refused_rows(this_view));
        };
        let mut search = Search::new(source, &self.indices, view, plan, rows)?;
        let is_caught_up = engine.until(|engine| Some(engine.is_caught_up(this_view, window, Paused::Wait))).await?;
        if is_caught_up && engine.refused_rows(this_view) == 0 {
            return Ok(0);
        }

        let mut awaited = engine.await_overtaken(view, window, Paused::Wait);
        source.until_visible(&engine.place()).await?;
        self.refresh(this_view).await?;
        let mut documents = Vec::new();
        let is_known = loop {
            match search.next().await? {
                Some(Page::Documents(page)) if documents.len() <= MOST_EXPEDITED => documents.extend(page),
                None => {
                    engine.await_documents(view, &documents, &mut awaited);
                    expedite(source, awaited).await?;
                    return Ok(HashSet::<Key>::from_iter(engine.refused_among(view, &documents)).len());
                }
                Some(Page::Documents(page)) => {
                    documents.extend(page);
                    break true;
                }
                Some(Page::Unknown) => break false,
            }
        };

        // So many rows are a backlog of their own, and would delay live changes if they went ahead.
        self.catch_up(this_view, Paused::Wait).await?;
        let (all_refused, mut refused) = (engine.refused_rows(this_view), HashSet::new());
        if !is_known || all_refused == 0 {
            return Ok(all_refused);
        }
        loop {
            refused.extend(engine.refused_among(view, &documents));
            match search.next().await? {
                Some(Page::Documents(page)) => documents = page,
                Some(Page::Unknown) => return Ok(all_refused),
                None => return Ok(refused.len()),
            }
        }
    }

    /// Makes all that the views have written searchable.
    async fn refresh(&self, which: impl Which) -> Result<()> {
        let needed = self.last_writes(which);
        // Whoever refreshes while this waits for its turn does so for it too.
        let mut refreshed = self.refreshed.lock().await;
        let mut stale = self.last_writes(which);
        stale.retain(|name, _| refreshed.get(name).is_none_or(|refreshed| Some(refreshed) < needed.get(name)));
        let names: Vec<_> = stale.keys().cloned().collect();
        self.source.monitor.patiently(Side::Index, || search::refresh(&self.indices.cluster, &names)).await?;
        refreshed.extend(stale);
        Ok(())
    }

    /// By each name that the chosen views are searched under. A document of theirs can be written by another view.
    fn last_writes(&self, which: impl Which) -> HashMap<String, u64> {
        let views = self
            .source
            .engine
            .views(|view| Some((view.spec().clone(), view.rebuild(), view.last_write(), which(view))));
        let mut names = HashMap::<_, (u64, bool)>::new();
        for (spec, rebuild, last_write, is_chosen) in &views {
            let (last, wanted) = names.entry((spec.index.as_str(), *rebuild)).or_default();
            (*last, *wanted) = (*last_write.max(last), *wanted || *is_chosen);
        }
        let chosen = names.into_iter().filter(|(_, (_, wanted))| *wanted);
        chosen.map(|((pattern, rebuild), (last, _))| (Indices::search_name(pattern, rebuild), last)).collect()
    }
}
