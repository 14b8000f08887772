//! `replay`: applies the binlog again from a position up to the present.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, ensure};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use super::{Outcome, Report, Totals, progress, unless_letters};
use crate::capture::Replay;
use crate::engine::{Engine, View, ViewId, Which};
use crate::runtime::Pipeline;
use crate::source::locate::Locator;
use crate::source::position::Start;

pub async fn replay(pipeline: &Pipeline, start: Start, chosen: impl Which, report: &Report) -> Result<Outcome> {
    let (totals, server) = (Totals::start(pipeline), pipeline.source.server.clone());
    let from = tokio::task::block_in_place(|| Locator::new(&server)?.find(&start))?;
    pipeline.source.reach_head().await?;
    let siblings = pipeline.engine.until(|engine| Some(archive_siblings(engine, chosen))).await?;
    let chosen = |view: &View| chosen(view) || siblings.contains(&view.id());
    let mut replay = Replay::begin(&pipeline.engine, &pipeline.rules, chosen);
    let end = pipeline.engine.place().position.point;

    let total = server.log_files().await?.distance(&from.point, &end);
    let (read, abandoned) = (Arc::new(AtomicU64::new(0)), CancellationToken::new());
    let (_guard, counter) = (abandoned.clone().drop_guard(), read.clone());
    let count = move |bytes: usize| {
        ensure!(!abandoned.is_cancelled(), "the replay was abandoned");
        counter.fetch_add(bytes as u64, Ordering::Relaxed);
        Ok(())
    };
    let reading = spawn_blocking(move || replay.read(&server, &from, &end, count).map(|()| replay.admit()));
    let changes = progress::during(report, "bytes of log", || (read.load(Ordering::Relaxed), total), reading).await??;

    let letters = progress::of_writes(pipeline, report, pipeline.barrier.make_searchable(chosen)).await?;
    report.line(totals.summary(pipeline, "replayed", changes)).await?;
    Ok(unless_letters(letters))
}

/// The views that share an archive's ids with a chosen one. A row may have moved to one of them and then been deleted,
/// so only their part of the binlog has the document's last state.
fn archive_siblings(engine: &Engine, chosen: impl Which) -> Vec<ViewId> {
    let archives = Vec::from_iter(engine.views().filter(|view| chosen(view) && view.is_archive()));
    let is_sibling = |view: &&View| archives.iter().any(|archive| archive.shares_documents_with(view));
    engine.views().filter(is_sibling).map(View::id).collect()
}
