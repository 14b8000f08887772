//! MySQL, read in step with the stream. `engine/reads.rs` has the four steps of a read.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::document::Plan;
use crate::engine::{Handle, Place};
use crate::fault::{Fault, Side};
use crate::monitor::Monitor;
use crate::source::server::{Selected, Server};

/// A longer wait for a commit to show is reported in the status.
const SLOW_COMMIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Source {
    pub server: Arc<Server>,
    pub engine: Handle,
    pub monitor: Monitor,
}

impl Source {
    /// Returns, with the stream's history id, once the stream has taken in all that was logged before the call.
    pub async fn reach_head(&self) -> Result<u64> {
        loop {
            let Place { position, history_id, .. } = self.engine.place();
            let head = self.monitor.patiently(Side::Source, || self.server.head()).await?;
            // A head that is before the stream belongs to another binlog, which the reader is about to find.
            if head.reaches(&position.point) && self.engine.reach(&head, history_id).await? {
                return Ok(history_id);
            }
            self.server.reconnect();
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// Returns once a SELECT sees all that the stream had taken in at `place`.
    pub async fn until_visible(&self, place: &Place) -> Result<()> {
        let (started, mut retry) = (Instant::now(), self.monitor.retry(Side::Source));
        loop {
            let now = self.engine.place();
            // After a jump to another binlog the read is made again anyway.
            if now.history_id != place.history_id
                || self.server.shows(&place.position, now.commits - place.commits).await?
            {
                return Ok(());
            }
            if started.elapsed() > SLOW_COMMIT {
                let cause = "a transaction is in the binlog but not yet visible, so no rows can be read";
                retry.failed(
                    &Fault::new(cause, "look for a commit that waits for a semi-sync replica")
                        .outage(Side::Source)
                        .into(),
                );
            }
            tokio::time::sleep(started.elapsed().clamp(Duration::from_millis(1), Duration::from_millis(100))).await;
        }
    }

    /// Runs a statement of the plan, for a read that began at `start`, and waits until the stream has passed its rows.
    ///
    /// None if the read must be made again.
    pub async fn select(
        &self,
        start: &Place,
        plan: &Plan,
        query: (String, Vec<mysql_async::Value>),
        most_bytes: usize,
    ) -> Result<Option<Selected>> {
        let selected = self.server.select(plan, query, most_bytes).await?;
        Ok(self.engine.reach(&selected.head, start.history_id).await?.then_some(selected))
    }
}
