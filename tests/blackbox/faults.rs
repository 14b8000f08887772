//! Crashes, outages, refusals and lost history: nothing is lost, and nothing goes back.

mod crash;
pub mod dead_letters;
mod history;
mod index;
mod link;
mod login;
mod meetings;
pub mod store;

pub use crate::support::ledger;
