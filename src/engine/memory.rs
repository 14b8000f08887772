//! The shares of `--memory`, and what gives way when one is full.
//!
//! 1. A full queue takes no further documents. Only their keys are kept, and their rows are read from MySQL later.
//! 2. Where that is not possible, the reader waits for the index. An archive needs rows that MySQL may no longer have,
//!    and keys that are not consecutive numbers can fill their own share.
//! 3. Where waiting would not help, the largest key space is left to a backfill.

use super::queue::Line;
use super::space::Space;
use super::{Engine, SchemaState, SpaceId, Transaction, View};
use crate::state::Cleanup;

#[derive(Debug, Clone, Copy)]
pub struct Budget {
    /// The queues, for a backlog.
    pub backlog: usize,
    /// The queues with live changes and rows read from MySQL, together with the transaction that is being gathered.
    pub rows: usize,
    /// Stale keys. They may reach twice this where only keys are known.
    pub keys: usize,
    pub requests: usize,
    /// Each of: a chunk of rows, and the keys that change during reads.
    pub chunk: usize,
    /// Bytes of binlog between two stores of the horizon.
    pub stride: u64,
}

impl Budget {
    pub fn new(memory: usize) -> Self {
        let share = |percent: usize| memory / 100 * percent;
        let stride = share(3) as u64;
        Self { backlog: share(35), rows: share(55), keys: share(6), requests: share(12), chunk: share(3), stride }
    }
}

impl Engine {
    /// Returns the bytes of rows that the transaction being gathered may take. None if the reader must wait.
    pub fn make_room(&mut self, gathering: &Transaction) -> Option<usize> {
        while self.must_make_room(gathering.archived_bytes()) {
            let stuck = self.spaces.ids(|space| self.is_stuck(space));
            let stuck_bytes: usize = stuck.iter().map(|&space| self.spaces[space].queue.bytes()).sum();
            let all_stuck = stuck_bytes == self.spaces.usage().rows;
            if all_stuck && stuck_bytes <= self.budget.chunk {
                break;
            }
            let largest = stuck.into_iter().max_by_key(|&space| self.spaces[space].queue.bytes())?;
            let is_in_the_way = all_stuck || stuck_bytes > self.budget.backlog / 4 * 3;
            let queue = &self.spaces[largest].queue;
            if !is_in_the_way || !self.must_keep_reading() || queue.len() == queue.in_flight() {
                return None;
            }
            if self.spaces[largest].is_archive || !self.has_room_for_keys() {
                self.leave_to_backfill(largest);
            } else {
                self.spaces.update(largest, Space::withdraw_to_stale);
            }
        }
        Some(self.budget.rows.saturating_sub(self.spaces.usage().rows).max(self.budget.chunk))
    }

    /// Whether the next transaction's rows can be queued, or only their keys.
    pub(super) fn has_room_in(&self, line: Line) -> bool {
        let limit = if line == Line::Backlog { self.queue_limit() } else { self.budget.rows };
        self.spaces.usage().rows <= limit || !self.has_room_for_keys()
    }

    #[inline]
    pub(super) fn must_make_room(&self, archived_bytes: usize) -> bool {
        let usage = self.spaces.usage();
        let keys_would_do = self.has_room_for_keys() && usage.archived + archived_bytes <= self.budget.chunk;
        !keys_would_do && usage.rows + archived_bytes > self.queue_limit()
    }

    /// Keeps only the keys of what waits for a blocked index, if its rows take the memory that others need.
    pub(super) fn make_way_for_open_indices(&mut self) {
        let is_in_the_way = |space: &Space| {
            space.pause.is_some()
                && !space.is_refusing()
                && !space.is_archive
                && space.queue.bytes() > self.budget.backlog / 2
        };
        if self.spaces.usage().rows > self.budget.backlog && self.has_room_for_keys() {
            for space in self.spaces.ids(is_in_the_way) {
                self.spaces.update(space, Space::withdraw_to_stale);
                self.wake.waiters = true;
            }
        }
    }

    pub(super) fn limit_stale_keys(&mut self) {
        while self.spaces.usage().keys > 2 * self.budget.keys {
            let Some((largest, _)) = self.spaces.iter().max_by_key(|(_, space)| space.stale.bytes()) else { break };
            self.leave_to_backfill(largest);
        }
    }

    /// Drops all that waits in a key space. Its views must have asked for a backfill.
    pub(super) fn discard(&mut self, id: SpaceId) {
        let oldest = self.spaces[id].oldest_window();
        self.spaces.update(id, |space| {
            space.queue.withdraw_all(|_, _| {});
            space.stale = Default::default();
        });
        for view in self.spaces[id].views.clone() {
            // Its chunks may be among what was dropped, so its clean-up would delete live documents.
            self.restart_backfill(view);
            self.views[view].backfill.cover(oldest);
        }
        // The backfill is recorded in the open window, and no checkpoint may fall between the dropped changes and that.
        oldest.into_iter().for_each(|oldest| self.windows.merge_from(oldest));
        self.wake.waiters = true;
    }

    fn leave_to_backfill(&mut self, space: SpaceId) {
        for view in self.spaces[space].views.clone() {
            tracing::warn!(
                "{}: what waits is more than --memory allows, so it is read again",
                self.views[view].table()
            );
            self.backfill_for_commit(view, Cleanup::All);
        }
        self.discard(space);
    }

    /// It is higher during a hold, so that what was queued before a crash fits after it.
    fn queue_limit(&self) -> usize {
        if self.stream.hold.is_some() { self.budget.rows } else { self.budget.backlog }
    }

    fn has_room_for_keys(&self) -> bool {
        self.spaces.usage().keys <= self.budget.keys
    }

    fn is_stuck(&self, space: &Space) -> bool {
        self.stream.hold.is_some() || space.pause.is_some() || self.is_frozen(space)
    }

    /// False while all tables wait for their indices. Then waiting delays nothing, and saves a backfill.
    fn must_keep_reading(&self) -> bool {
        let can_be_written = |view: &View| {
            !matches!(view.schema, SchemaState::Missing | SchemaState::Halted { .. })
                && (view.space.is_none() || self.spaces.of(view).all(|space| space.pause.is_none()))
        };
        // The correction of refused rows is further on in the binlog.
        self.stream.hold.is_some()
            || self.spaces.iter().any(|(_, space)| space.is_refusing())
            || self.views().any(can_be_written)
    }
}
