//! Crashes, outages, refusals and lost history: nothing is lost, and nothing goes back.

mod crash;
pub mod dead_letters;
mod history;
mod index;
mod isolation;
mod link;
mod login;
mod lost_history;
mod meetings;
mod replaced_index;
mod spare_cluster;
pub mod store;

pub use crate::support::ledger;
