//! Stores the engine's checkpoints and horizons, in the order in which the engine gave them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;

use crate::engine::Handle;
use crate::source::position::Point;
use crate::state::{HORIZON, Store, put};

/// At most this much is read again after a crash, and the disk is synced no more often.
const CHECKPOINT_EVERY: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Checkpoints {
    engine: Handle,
    /// Locked from asking the engine to storing its answer.
    store: Arc<Mutex<Arc<Store>>>,
}

impl Checkpoints {
    pub fn new(engine: Handle, store: Arc<Store>) -> Self {
        Self { engine, store: Arc::new(Mutex::new(store)) }
    }

    pub async fn keep_stored(self) -> Result<()> {
        loop {
            tokio::time::sleep(CHECKPOINT_EVERY).await;
            self.write(|engine| engine.checkpoint(false)).await?;
        }
    }

    pub async fn store_now(&self) -> Result<()> {
        self.write(|engine| engine.checkpoint(true)).await
    }

    /// For when nothing more can be written. The next start then need not hold for the rest of the stride.
    pub async fn store_last(&self) -> Result<()> {
        self.write(|engine| engine.checkpoint(true).into_iter().chain(engine.pull_back_horizon()).collect()).await
    }

    /// Lets the stream pass the point, and a stride beyond. It blocks.
    pub fn extend_horizon(&self, point: &Point) -> Result<()> {
        let store = self.store.lock();
        ensure!(!self.engine.stopping().is_cancelled(), "the process is stopping");
        let horizon = self.engine.horizon_for(point);
        store.write([put(HORIZON, &horizon)])?;
        self.engine.horizon_stored(horizon.point);
        Ok(())
    }

    async fn write(&self, records: fn(&Handle) -> Vec<crate::state::Update>) -> Result<()> {
        let Self { engine, store } = self.clone();
        let write = move || {
            let store = store.lock();
            Some(records(&engine)).filter(|records| !records.is_empty()).map_or(Ok(()), |records| store.write(records))
        };
        tokio::task::spawn_blocking(write).await?
    }
}
