//! What an operator sees: status, bottleneck, alarm, metrics and the page.
//!
//! The pipeline only keeps counters, and returns them as a [`Sample`] on request. Everything here is computed from two
//! samples, so monitoring adds no work for each row.

mod bottleneck;
mod connections;
mod http;
mod metrics;
mod observer;
mod sample;
mod status;
mod text;

pub use http::{WaitRequest, Waited, serve};
pub use observer::Observer;
pub use sample::{CopyProgress, Counts, Letter, Role, Sample, TableSample};
pub use status::Status;
