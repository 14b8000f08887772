//! The running whole: one reader, the queue, one writer, and the re-reads that cover what the log does not say.
//!
//! ```text
//! log -> reader -> transaction -> ledger (queue, windows) -> writer -> request -> index
//!                                   ^            |
//!        MySQL -> reread, copy -----+            +-> upkeep -> checkpoint
//! ```
//!
//! All shared state is in the [`Ledger`], under one lock that is never held across I/O to a server.

mod barrier;
mod copy;
mod cutover;
mod destination;
mod estate;
mod lane;
mod ledger;
mod letters;
mod opening;
mod prepare;
mod reader;
mod request;
mod reread;
mod sample;
mod start;
mod stopwatch;
mod stored_layout;
mod sweep;
mod takeover;
mod transaction;
mod upkeep;
mod writer;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use anyhow::{Result, bail};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;

use crate::config::Settings;
use crate::sink::cluster::Cluster;
use crate::sink::lease::Lease;
pub use crate::source::cascade::cascades_into;
use crate::source::position::Start;
use crate::source::server::Server;
use crate::state::Store;
pub use barrier::Which;
pub use cutover::check as check_cutover;
pub use estate::{Estate, missing_table};
pub use lane::{Lane, Standing};
pub use ledger::Ledger;
pub use reread::{Chunks, Watch};
pub use sample::stored_letters;
pub use start::Running;
pub use transaction::{Staged, Stager};

#[derive(Debug, Clone, PartialEq)]
pub enum Mode {
    /// Carries the checkpoint on. With none, it starts at `from`, or else copies.
    Follow { from: Option<Start>, stand_by: bool },
    /// As `Follow`, but it also starts with tables that their present indices cannot take.
    Rebuild,
    /// Writes from the present on, for one job, and leaves the checkpoint alone.
    Mend,
    /// Writes nothing. It reads the log only to know which rows are changing.
    Inspect,
}

impl Mode {
    pub fn follows(&self) -> bool {
        matches!(self, Self::Follow { .. } | Self::Rebuild)
    }

    fn from(&self) -> Option<&Start> {
        if let Self::Follow { from, .. } = self { from.as_ref() } else { None }
    }
}

pub struct Pipeline {
    pub settings: Arc<Settings>,
    pub mode: Mode,
    pub estate: Estate,
    pub budget: Budget,
    pub server: Server,
    pub cluster: Cluster,
    pub store: Arc<Store>,
    pub lease: Lease,
    pub ledger: Mutex<Ledger>,
    pub signals: Arc<Signals>,
    pub stopping: CancellationToken,
    /// Held while an index is looked up, made or swapped.
    pub indices: tokio::sync::Mutex<()>,
    pub reindexing: tokio::sync::Mutex<()>,
    unsigned_long: bool,
    refreshing: tokio::sync::Mutex<()>,
    /// Held from retiring windows to storing them, so that checkpoints are stored in order.
    storing: Mutex<()>,
    /// Chunks that may be read at once.
    chunks: Semaphore,
    /// When `--copy-rate` allows the next chunk.
    next_chunk: Mutex<Instant>,
    meters: stopwatch::Meters,
}

#[derive(Default)]
pub struct Signals {
    /// The stream's position has moved.
    pub advanced: Notify,
    /// Anything else that somebody may be waiting for has happened.
    pub changed: Notify,
    /// The writer may have something to do.
    pub work: Notify,
    /// Rises when the reader must look again at which lanes take which tables.
    pub routes: AtomicU64,
}

/// The shares of `--memory`.
pub struct Budget {
    /// The queue, while it can be drained.
    pub read_ahead: usize,
    /// The queue while it must be held, and one transaction. It exceeds `read_ahead` so that what was queued before a
    /// crash fits after it.
    pub held: usize,
    pub requests: usize,
    /// Each of: keys to read again, keys touched during a read, and a chunk of rows.
    pub small: usize,
    /// Bytes of log between two stores of the horizon, and between two windows.
    pub stride: u64,
}

impl Budget {
    fn new(memory: usize) -> Self {
        let share = |percent: usize| memory / 100 * percent;
        Self { read_ahead: share(35), held: share(55), requests: share(12), small: share(3), stride: share(3) as u64 }
    }
}

impl Pipeline {
    /// Waits until `ready` gives a value. It is asked again each time that `signal` is raised.
    pub async fn until<T>(&self, signal: &Notify, mut ready: impl FnMut(&mut Ledger) -> Option<T>) -> Result<T> {
        loop {
            let raised = signal.notified();
            if let Some(value) = ready(&mut self.ledger.lock()) {
                return Ok(value);
            }
            if self.stopping.run_until_cancelled(raised).await.is_none() {
                bail!(crate::fault::Fault::new("the process is stopping", "start it again"));
            }
        }
    }

    pub async fn until_true(&self, mut holds: impl FnMut(&mut Ledger) -> bool) -> Result<()> {
        self.until(&self.signals.changed, |ledger| holds(ledger).then_some(())).await
    }

    /// Runs what blocks on a replica link.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let pipeline = self.clone();
        tokio::task::spawn_blocking(move || work(&pipeline)).await?
    }
}
