//! Tells live changes from bulk work, by a token bucket for each MySQL connection.
//!
//! The size of a transaction cannot tell them apart, since many jobs commit one row at a time. The buckets run on the
//! source's commit times, so an old binlog is judged as it would have been at the time.

use std::collections::BTreeMap;

use foldhash::HashMap;

const CHANGES_A_SECOND: f64 = 50.0;
const BURST: f64 = 200.0;
/// A larger row counts as several changes.
const BYTES_A_CHANGE: usize = 2 << 10;
/// A connection that overdraws its bucket has to pause for a moment before it counts as live again.
const OVERDRAFT: f64 = CHANGES_A_SECOND / 4.0;
/// Past this, all are forgotten. That costs each job one more burst.
const MOST_CONNECTIONS: usize = 10_000;

#[derive(Default)]
pub struct Flows {
    /// Tokens, and when they were counted, in microseconds.
    buckets: HashMap<u32, (f64, u64)>,
}

impl Flows {
    pub fn is_live(&mut self, connection: u32, changes: usize, bytes: usize, committed_at: u64) -> bool {
        // One row can be live whatever its size.
        let changes = changes.max((bytes / BYTES_A_CHANGE).min(changes * BURST as usize));
        if changes as f64 > BURST {
            return false;
        }
        if self.buckets.len() > MOST_CONNECTIONS {
            self.buckets.clear();
        }
        let (tokens, counted_at) = self.buckets.entry(connection).or_insert((BURST, committed_at));
        let earned = committed_at.saturating_sub(*counted_at) as f64 / 1e6 * CHANGES_A_SECOND;
        let left = (*tokens + earned).min(BURST) - changes as f64;
        (*tokens, *counted_at) = (left.max(-OVERDRAFT), committed_at);
        left >= 0.0
    }
}

/// When the live changes that are not yet acknowledged were committed, by the source's clock.
#[derive(Default)]
pub struct LiveChanges {
    /// The oldest of those that wait.
    waiting: Option<u64>,
    /// What that was when each request in flight was taken, by the request's version.
    in_flight: BTreeMap<u64, u64>,
}

impl LiveChanges {
    pub fn oldest(&self) -> Option<u64> {
        self.in_flight.values().copied().chain(self.waiting).min()
    }

    pub fn queued(&mut self, committed_at: u64) {
        self.waiting = self.waiting.into_iter().chain([committed_at]).min();
    }

    pub fn taken(&mut self, version: u64) {
        self.in_flight.extend(self.waiting.map(|oldest| (version, oldest)));
    }

    pub fn settled(&mut self, version: u64, all_done: bool) {
        self.in_flight.remove(&version).filter(|_| !all_done).into_iter().for_each(|oldest| self.queued(oldest));
    }

    /// None is left in the live line.
    pub fn none_waiting(&mut self) {
        self.waiting = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_of_single_rows_is_bulk_work_and_an_edit_beside_it_or_after_it_is_live() {
        let mut flows = Flows::default();
        let live = (0..100_000).filter(|&row| flows.is_live(1, 1, 500, row * 500)).count();
        assert!(live < 250, "{live} changes of the job were live");
        assert!(flows.is_live(2, 1, 500, 50_000_000));
        assert!(flows.is_live(1, 1, 500, 50_400_000));
        assert!(!flows.is_live(3, 1000, 500_000, 50_400_000));
        assert!(!flows.is_live(4, 100, 1_000_000, 50_400_000) && flows.is_live(5, 1, 1_000_000, 50_400_000));
    }
}
