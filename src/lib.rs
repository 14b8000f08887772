//! Keeps search indices equal to MySQL tables. `docs/architecture.md` has the data flow and why it is right.

mod backfill;
mod capture;
pub mod cli;
mod config;
mod deliver;
pub mod document;
mod engine;
mod fault;
mod jobs;
mod monitor;
mod observe;
mod runtime;
mod schema;
mod sink;
pub mod source;
mod state;
pub mod table;
