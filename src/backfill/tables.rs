//! Runs the backfills. Tables that share an index make theirs in one round, so that the index is scanned once.

use std::ops::Bound;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::{StreamExt, stream};

use super::{Chunks, Source, Throttle, cleanup, keep_running};
use crate::deliver::Indices;
use crate::engine::{Engine, View, ViewId};
use crate::fault::Side;
use crate::source::server::is_lock_timeout;
use crate::state::BackfillProgress;

/// An index pattern, and whether readers see its indices.
type Group = (String, bool);

const CHUNK_BYTES: usize = 4 << 20;
const TABLES_AT_ONCE: usize = 2;
/// Between two rounds it rests as long as the first took, within these bounds. Otherwise a stream of statements or
/// cascades would keep MySQL busy with backfills.
const SHORTEST_REST: Duration = Duration::from_millis(200);
const LONGEST_REST: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Backfiller {
    pub source: Source,
    pub throttle: Throttle,
    pub indices: Indices,
}

impl Backfiller {
    pub async fn run(self) -> Result<()> {
        let due =
            |engine: &Engine| engine.backfills_due().map(|view| (view.index().to_owned(), view.is_live())).collect();
        keep_running(&self.source.engine, due, |group| self.clone().rounds(group)).await
    }

    async fn rounds(self, (index, is_live): Group) -> Result<()> {
        let in_group = |view: &View| view.index() == index && view.is_live() == is_live;
        let (engine, mut retry) = (&self.source.engine, self.source.monitor.retry(Side::Source));
        while engine.until(|engine| Some(engine.backfills_due().any(in_group))).await? {
            let started = Instant::now();
            match self.round(in_group).await {
                Ok(finished) => {
                    retry.succeeded();
                    if engine.until(|engine| Some(engine.backfills_due().any(in_group))).await? {
                        let took = if finished { started.elapsed() } else { Duration::ZERO };
                        tokio::time::sleep(took.clamp(SHORTEST_REST, LONGEST_REST)).await;
                    }
                }
                Err(error) => tokio::time::sleep(retry.failed(&error)).await,
            }
        }
        Ok(())
    }

    /// Returns whether a backfill has finished. A table that fails does not keep the others from finishing.
    async fn round(&self, in_group: impl crate::engine::Which) -> Result<bool> {
        let engine = &self.source.engine;
        // A backlog is read first, so that all the requests in it share one backfill.
        self.source.reach_head().await?;
        let running = engine.begin_backfills(in_group, engine.drain(in_group).await?).await?;
        let versions: Vec<_> = running.iter().map(|(view, progress)| (*view, progress.version)).collect();
        let copies = stream::iter(running).map(|(view, progress)| self.copy(view, progress));
        let copies: Vec<Result<()>> = copies.buffer_unordered(TABLES_AT_ONCE).collect().await;

        let written = engine.drain(in_group).await?;
        let copied = engine.ready_for_cleanup(&versions, written);
        let finished = !copied.is_empty() && cleanup::clean_up(&self.source, &self.indices, &copied, written).await?;
        if finished {
            copied.into_iter().for_each(|(view, version)| engine.finish_backfill(view, version));
        }
        copies.into_iter().collect::<Result<()>>().map(|()| finished)
    }

    /// Returns when all rows are queued, or the table cannot be read for now.
    async fn copy(&self, view: ViewId, mut progress: BackfillProgress) -> Result<()> {
        let engine = &self.source.engine;
        let from = progress.cursor.clone().map_or(Bound::Unbounded, Bound::Excluded);
        let mut chunks = Chunks::new(from, Bound::Unbounded, CHUNK_BYTES.min(engine.budget().chunk));
        while !chunks.done && !progress.copied && engine.running_backfill(view, progress.version).is_some() {
            let _turn = self.throttle.turn().await?;
            if !engine.until(|engine| engine.has_room_for_rows(view)).await? {
                break;
            }
            self.source.reach_head().await?;
            let (read, plans) = engine.begin_read(&[view]);
            let Some(plan) = plans.get(&view) else { break };
            let chunk = chunks.read(&self.source, &self.throttle, &read.start, plan, None).await;
            // The usual causes are DDL and a grant that was taken away. A new look at the table says which.
            if chunk.as_ref().is_err_and(|error| !is_lock_timeout(error)) {
                engine.recheck(view);
            }
            let Some((chunk, next)) = chunk? else { continue };
            let rows = chunk.changes.len();
            let after = BackfillProgress {
                cursor: next.cursor(),
                rows: progress.rows + rows as u64,
                copied: next.done,
                ..progress
            };
            if engine.admit_rows(read, view, chunk.changes, Some(after.clone())) {
                (chunks, progress) = (next, after);
            }
            self.throttle.pay(rows).await?;
        }
        Ok(())
    }
}
