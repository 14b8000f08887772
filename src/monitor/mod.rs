//! What the workers report about themselves and the two servers, for the status.

mod retry;
mod source;
mod stopwatch;

use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;

pub use retry::Retry;
pub use source::SourceState;
pub use stopwatch::{ReaderState, WriterState};

#[derive(Clone, Default)]
pub struct Monitor(Arc<Gauges>);

#[derive(Default)]
pub struct Gauges {
    pub reader: stopwatch::Stopwatch,
    pub writer: stopwatch::Stopwatch,
    pub requests: Mutex<Requests>,
    pub source: SourceState,
    problems: Mutex<retry::Problems>,
}

/// The writer's bulk requests.
#[derive(Debug, Clone, Copy, Default)]
pub struct Requests {
    pub sent: u64,
    /// Those that met status 429, as a whole or in some items.
    pub refused: u64,
    pub failed: u64,
    pub in_flight: usize,
    pub concurrency: usize,
    pub bytes_each: usize,
}

impl Deref for Monitor {
    type Target = Gauges;

    fn deref(&self) -> &Gauges {
        &self.0
    }
}
