//! The running whole: starting, the lease, the workers, waiting for them, and stopping.

mod barrier;
mod opening;
mod start;
mod status;
mod takeover;
mod upkeep;

use std::sync::Arc;

use crate::backfill::{Source, Throttle};
use crate::capture::Checkpoints;
use crate::deliver::Indices;
use crate::engine::{Access, Handle};
use crate::schema::TableRules;
use crate::sink::lease::Lease;
use crate::source::position::Start;
pub use barrier::Barrier;
pub use start::Running;
pub use status::{Sampler, stored_sample};

#[derive(Debug, Clone, PartialEq)]
pub enum Mode {
    /// Carries the checkpoint on. With none, it starts at `from`, or else copies.
    Follow { from: Option<Start>, stand_by: bool },
    /// As `Follow`, but it also starts with tables that their present indices cannot take.
    Rebuild,
    /// Writes from the present on, for one job, and leaves the checkpoint alone.
    Repair,
    /// Writes nothing.
    Inspect,
}

impl Mode {
    fn access(&self) -> Access {
        match self {
            Self::Follow { .. } | Self::Rebuild => Access::Follow,
            Self::Repair => Access::Repair,
            Self::Inspect => Access::Inspect,
        }
    }

    fn from(&self) -> Option<&Start> {
        if let Self::Follow { from, .. } = self { from.as_ref() } else { None }
    }
}

/// What jobs use of a running process.
#[derive(Clone)]
pub struct Pipeline {
    pub engine: Handle,
    pub rules: Arc<TableRules>,
    pub source: Source,
    pub throttle: Throttle,
    pub indices: Indices,
    pub barrier: Barrier,
    pub checkpoints: Checkpoints,
    pub sampler: Sampler,
    /// None if the process writes nothing.
    pub lease: Option<Arc<Lease>>,
    /// Held by the one `reindex` that may run.
    pub reindexing: Arc<tokio::sync::Mutex<()>>,
}
