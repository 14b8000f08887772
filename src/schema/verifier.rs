//! Gives a new design to each view whose schema is in doubt, and tries the halted ones again now and then.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};

use super::Designer;
use crate::backfill::Source;
use crate::engine::{Engine, SchemaState, View, ViewId};
use crate::fault::{Policy, Side, policy};

const HALTED_RETRY: Duration = Duration::from_secs(5);
/// A table that is locked is tried again at least this often, since other tables may be waiting for the same round.
const LONGEST_DELAY: Duration = Duration::from_millis(500);
const TABLES_AT_ONCE: usize = 4;

fn is_in_doubt(view: &View) -> bool {
    matches!(view.schema(), SchemaState::Unverified | SchemaState::Rechecking(_))
}

pub async fn keep_verified(designer: Designer, source: Source) -> Result<()> {
    let (engine, mut retry) = (&source.engine, source.monitor.retry(Side::Source));
    let mut halted_due = Instant::now() + HALTED_RETRY;
    loop {
        let doubt = engine.until(|engine: &Engine| engine.views().any(is_in_doubt).then_some(()));
        tokio::time::timeout_at(halted_due.into(), doubt).await.unwrap_or(Ok(()))?;
        let halted_too = Instant::now() >= halted_due;
        if halted_too {
            halted_due = Instant::now() + HALTED_RETRY;
        }
        match verify(&designer, &source, |view| is_in_doubt(view) || (halted_too && view.fault().is_some())).await {
            Ok(()) => retry.succeeded(),
            Err(error) if policy(&error) == Policy::Stop => return Err(error),
            Err(error) => tokio::time::sleep(retry.failed(&error).min(LONGEST_DELAY)).await,
        }
    }
}

/// A layout that was read at some point holds for the stream once it has come there without meeting DDL on the table.
async fn verify(designer: &Designer, source: &Source, wanted: impl Fn(&View) -> bool) -> Result<()> {
    let engine = &source.engine;
    if engine.views(|view| wanted(view).then_some(())).is_empty() {
        return Ok(());
    }
    let history_id = source.reach_head().await?;
    let views = engine.views(|view| wanted(view).then(|| (view.id(), view.schema_version(), view.table().clone())));
    let look = &designer.look().await?;
    let one = |(view, schema_version, table): (ViewId, u64, _)| async move {
        // What was known of its index may be what is in doubt.
        engine
            .view(view, |view| view.index().to_owned())
            .into_iter()
            .for_each(|name| designer.indices.forget_name(&name));
        let found = look.at_head(view).await.with_context(|| format!("cannot prepare {table}"));
        // After a swap, nothing needs the answer.
        if engine.view(view, |_| ()).is_some() {
            let (verdict, at) = found?;
            if engine.reach(&at, history_id).await? {
                engine.install(view, schema_version, verdict);
            }
        }
        Ok(())
    };
    let results: Vec<Result<()>> = stream::iter(views).map(one).buffer_unordered(TABLES_AT_ONCE).collect().await;
    results.into_iter().collect()
}
