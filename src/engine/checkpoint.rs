//! What to store, so that a restart finds every change that the index does not have.

use std::time::Duration;

use super::{Access, Engine, Window};
use crate::state::{CHECKPOINT, HORIZON, Horizon, Update, VERSION, put};

/// After this long without a transaction, the horizon is pulled back to the stream.
const IDLE: Duration = Duration::from_secs(2);

impl Engine {
    /// The records to store in one step. Call it several times a second, and store the answers in their order.
    ///
    /// Without `always`, it is empty if nothing has changed.
    pub fn checkpoint(&mut self, always: bool) -> Vec<Update> {
        self.forget_abandoned_reads();
        self.make_way_for_open_indices();
        self.forget_live_if_none();
        self.end_idle_pauses();
        self.forget_idle_spaces();
        self.cut();
        let mut records = Vec::new();
        if let Some((position, passed)) = self.windows.retire(self.oldest_window()) {
            if self.access == Access::Follow && (always || position != self.stream.checkpoint || !passed.is_empty()) {
                records.extend(passed.into_iter().chain([put(CHECKPOINT, &position)]));
            }
            self.stream.checkpoint = position;
        }
        records.extend(std::mem::take(&mut self.unsaved));
        if self.now.instant >= self.stream.moved_at + IDLE {
            records.extend(self.pull_back_horizon());
        }
        if always || !records.is_empty() {
            records.push(put(VERSION, self.versions.last()));
        }
        if self.access == Access::Inspect { Vec::new() } else { records }
    }

    /// Puts the horizon exactly at the stream, unless it is there or writing is held. Returns the record to store.
    ///
    /// An exact horizon names the transactions that may have been written. So after a failover, a restart can tell
    /// whether the new server has them all.
    pub fn pull_back_horizon(&mut self) -> Option<Update> {
        let exact = self.exact_horizon()?;
        let stored = self.stream.horizon.as_mut().filter(|stored| **stored != exact.point)?;
        stored.clone_from(&exact.point);
        Some(put(HORIZON, exact))
    }

    /// How far the indices can be now. None during a hold, when that is not known.
    pub fn exact_horizon(&self) -> Option<Horizon> {
        let position = &self.stream.position;
        // A job that starts at the head does not know what an earlier process wrote from another server.
        // Lost transactions are not in the position, so only a stored backfill makes up for them.
        let is_known =
            self.access == Access::Follow && self.stream.loss.is_none_or(|loss| self.windows.is_retired(loss));
        let gtids = is_known.then(|| position.gtids.clone());
        self.stream.hold.is_none().then(|| Horizon { point: position.point.clone(), gtids })
    }

    pub(super) fn oldest_window(&self) -> Option<Window> {
        self.spaces.iter().filter_map(|(_, space)| space.oldest_window()).min()
    }
}
