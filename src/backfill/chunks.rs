//! A walk over a table in key order, in chunks of about equal size, and the limit on the load that walks put on MySQL.

use std::num::NonZeroU32;
use std::ops::Bound;
use std::sync::Arc;

use anyhow::Result;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::Source;
use crate::document::{Key, Plan, Scope};
use crate::engine::Place;
use crate::source::server::Selected;

const CHUNKS_AT_ONCE: usize = 2;
const MOST_ROWS: u32 = 20_000;
/// Under `--copy-rate`.
const CHUNKS_A_SECOND: u32 = 5;

#[derive(Clone)]
pub struct Throttle {
    turns: Arc<Semaphore>,
    rate: Option<Arc<DefaultDirectRateLimiter>>,
    most_rows: NonZeroU32,
}

impl Throttle {
    pub fn new(rows_a_second: Option<u64>) -> Self {
        let rate = rows_a_second.and_then(|rate| NonZeroU32::new(rate.min(1_000_000_000) as u32));
        let most_rows = rate.map_or(MOST_ROWS, |rate| MOST_ROWS.min(rate.get() / CHUNKS_A_SECOND));
        let most_rows = NonZeroU32::new(most_rows).unwrap_or(NonZeroU32::MIN);
        let rate = rate.map(|rate| Arc::new(RateLimiter::direct(Quota::per_second(rate).allow_burst(most_rows))));
        Self { turns: Arc::new(Semaphore::new(CHUNKS_AT_ONCE)), rate, most_rows }
    }

    /// Waits for a turn to read a chunk.
    pub async fn turn(&self) -> Result<SemaphorePermit<'_>> {
        Ok(self.turns.acquire().await?)
    }

    /// Waits until the rate allows for rows that were read. Keep the turn meanwhile.
    pub async fn pay(&self, rows: usize) -> Result<()> {
        if let Some((rate, rows)) = self.rate.as_ref().zip(NonZeroU32::new(rows as u32)) {
            rate.until_n_ready(rows).await?;
        }
        Ok(())
    }
}

#[derive(Clone)]
pub struct Chunks {
    from: Bound<Key>,
    to: Bound<Key>,
    /// How many rows the last chunk suggests, and how many bytes a chunk should have.
    rows: Option<usize>,
    bytes: usize,
    pub done: bool,
}

impl Chunks {
    pub fn new(from: Bound<Key>, to: Bound<Key>, bytes: usize) -> Self {
        Self { from, to, rows: None, bytes, done: false }
    }

    /// The last key that has been read.
    pub fn cursor(&self) -> Option<Key> {
        if let Bound::Excluded(last) = &self.from { Some(last.clone()) } else { None }
    }

    /// The next chunk, and the walk as it stands after it. None if it must be read again.
    pub async fn read(
        &self,
        source: &Source,
        throttle: &Throttle,
        start: &Place,
        plan: &Plan,
        scope: Option<&Scope>,
    ) -> Result<Option<(Selected, Self)>> {
        let guess = self.bytes / (plan.layout().estimated_row_bytes as usize + 1024);
        let rows = self.rows.unwrap_or(guess).clamp(1, throttle.most_rows.get() as usize);
        let [from, to] = [&self.from, &self.to].map(|bound| bound.as_ref().map(Key::as_str));
        source.until_visible(start).await?;
        let Some(chunk) = source.select(start, plan, plan.select_range(from, to, scope, rows)?, 2 * self.bytes).await?
        else {
            return Ok(None);
        };
        let next = Self {
            from: chunk.changes.last().map_or_else(|| self.from.clone(), |last| Bound::Excluded(last.key.clone())),
            rows: Some(chunk.changes.len() * self.bytes / chunk.bytes.max(1)),
            done: chunk.whole && chunk.changes.len() < rows,
            ..self.clone()
        };
        Ok(Some((chunk, next)))
    }
}
