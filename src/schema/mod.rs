//! Which tables are followed by which rule, and the design by which each view makes its documents.

mod cutover;
mod designer;
mod in_force;
mod rules;
mod verifier;

pub use cutover::check as check_cutover;
pub use designer::{Designer, Look};
pub use in_force::GivenRules;
pub use rules::{TableRules, log_faults, missing_table, missing_time_zone};
pub use verifier::keep_verified;
