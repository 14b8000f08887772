//! From the engine's queues to the indices: finding and creating them, bulk requests, and their pace.

mod batch;
mod edits;
mod indices;
mod pace;
mod request;
mod writer;

pub use edits::Edit;
pub use indices::{Indices, ViewIndex};
pub use writer::Writer;
