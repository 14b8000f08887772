//! Waits until what was committed before a moment is in the indices.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::Mutex;

use crate::backfill::Source;
use crate::deliver::Indices;
use crate::engine::{Paused, Which};
use crate::fault::Side;
use crate::sink::search;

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
        let needed = self.last_writes(which);
        // Whoever refreshes while this waits for its turn does so for it too.
        let mut refreshed = self.refreshed.lock().await;
        let mut stale = self.last_writes(which);
        stale.retain(|name, _| refreshed.get(name).is_none_or(|refreshed| Some(refreshed) < needed.get(name)));
        let names: Vec<_> = stale.keys().cloned().collect();
        monitor.patiently(Side::Index, || search::refresh(&self.indices.cluster, &names)).await?;
        refreshed.extend(stale);
        caught_up.map(|()| engine.refused_rows(which))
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
