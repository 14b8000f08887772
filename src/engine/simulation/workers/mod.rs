//! Models of the workers. Each names the real code whose commands it gives, and must change when that does.

mod backfill;
mod cleanup;
pub mod jobs;
mod reader;
mod schema;
mod select;
mod writer;

use std::rc::Rc;

use super::process::Process;
pub use reader::mark_bulk_connection;
pub use schema::design_views;

pub fn spawn_all(process: &Rc<Process>) {
    process.spawn(reader::follow);
    (0..process.world.pick(1..4)).for_each(|_| process.spawn(writer::keep_written));
    process.spawn(writer::keep_indices_checked);
    process.spawn(schema::keep_verified);
    process.spawn(backfill::keep_read);
    process.spawn(jobs::keep_waiting);
    process.spawn(jobs::run_some);
}
