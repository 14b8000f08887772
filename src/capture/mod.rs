//! From the binlog's events to committed transactions, for `run` and `replay` alike.

mod checkpoints;
mod gatherer;
mod reader;
mod routes;
mod span;

pub use checkpoints::Checkpoints;
pub use reader::Reader;
pub use span::Replay;
