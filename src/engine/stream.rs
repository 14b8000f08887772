//! The stream's position, and how committed transactions enter the queues.
//!
//! After a restart the indices may be ahead of the checkpoint, and writing what is read then would take documents back.
//! So the store has a *horizon*: a point of the binlog beyond which nothing has been written. The stream never passes
//! the stored horizon, and after a restart writing is *held* until the stream is back at it. By then each document's
//! queued state is at least as new as the one in the index.

use std::time::Instant;

use super::queue::Line;
use super::reads::Touch;
use super::space::Space;
use super::write::Routing;
use super::{Access, Engine, SpaceId, Transaction, ViewId, Window, Write};
use crate::source::gtid::{Gtid, GtidSet};
use crate::source::position::{Point, Position};
use crate::state::{Cleanup, Horizon, UNSAFE_COMMITS, Update, put};

pub struct Stream {
    /// Everything before it has been taken in.
    pub position: Position,
    pub moved_at: Instant,
    /// The last position that was given to the store.
    pub checkpoint: Position,
    pub horizon: Option<Point>,
    pub hold: Option<Horizon>,
    /// The window that asks for a backfill because the indices may have transactions that the source has lost.
    pub loss: Option<Window>,
    /// Rises when the position jumps to a binlog that earlier points do not belong to.
    history_id: u64,
    commits: u64,
    /// The nearest point that somebody waits for. Those who wait for a later one say so again when they wake.
    awaited: Option<Point>,
    window_bytes: u64,
    /// The updates among the changes read.
    pub updates: u64,
    pub last_commit_at: u64,
    unsafe_commits: bool,
}

impl Stream {
    pub fn new(position: Position, hold: Option<Horizon>, unsafe_commits: bool, now: Instant) -> Self {
        Self {
            checkpoint: position.clone(),
            hold: hold.filter(|hold| !position.point.reaches(&hold.point)),
            position,
            moved_at: now,
            horizon: None,
            loss: None,
            history_id: 0,
            commits: 0,
            awaited: None,
            window_bytes: 0,
            updates: 0,
            last_commit_at: 0,
            unsafe_commits,
        }
    }

    pub fn is_within_horizon(&self, point: &Point) -> bool {
        self.horizon.as_ref().is_some_and(|horizon| horizon.reaches(point))
    }
}

/// Where the stream is.
#[derive(Debug, Clone)]
pub struct Place {
    pub position: Position,
    pub history_id: u64,
    /// How many transactions it has passed.
    pub commits: u64,
    /// Nothing is written until it is here.
    pub hold: Option<Point>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Commit {
    Done,
    /// Done, but the reader must now wait for [`Engine::make_room`].
    Full,
    /// Nothing was done. The horizon must be stored first.
    BeyondHorizon,
}

/// Where the stream goes on, after its position was lost.
pub enum Relocation {
    /// GTIDs have found the same place in another binlog, which ends at `head` and has the transactions `executed`.
    Found { position: Position, head: Point, executed: GtidSet },
    /// The stream starts again at the head. `same_data` is false if this may be the wrong server.
    Lost { head: Position, same_data: bool },
}

impl Engine {
    pub fn place(&self) -> Place {
        let Stream { position, history_id, commits, hold, .. } = &self.stream;
        let hold = hold.as_ref().map(|hold| hold.point.clone());
        Place { position: position.clone(), history_id: *history_id, commits: *commits, hold }
    }

    /// Moves the stream to `position`, `bytes` further on, and takes in the transaction that ends there, if one does.
    ///
    /// A transaction enters in one step, so that no state from inside it can be written. If `gtid` is given, the position
    /// differs from the last only by that and by its offset.
    pub fn commit(
        &mut self,
        transaction: Option<&mut Transaction>,
        position: &Position,
        gtid: Option<&Gtid>,
        bytes: u64,
    ) -> Commit {
        if !self.stream.is_within_horizon(&position.point) && self.access != Access::Inspect {
            return Commit::BeyondHorizon;
        }
        if let Some(transaction) = transaction {
            self.take_in(transaction, &position.point);
            self.doubt_held_writes(transaction);
        }
        let stream = &mut self.stream;
        if stream.position.point.offset != position.point.offset {
            stream.moved_at = self.now.instant;
        }
        match gtid {
            // Copying a whole set of GTIDs for each transaction would cost more than its rows.
            Some(gtid) => {
                stream.position.point.offset = position.point.offset;
                stream.position.gtids.insert(gtid);
            }
            None => stream.position.clone_from(position),
        }
        (self.counts.bytes_read, stream.window_bytes) = (self.counts.bytes_read + bytes, stream.window_bytes + bytes);
        if stream.window_bytes > self.budget.stride / 4 {
            self.cut();
        }
        self.position_moved();
        if self.must_make_room(0) { Commit::Full } else { Commit::Done }
    }

    /// The indices have no documents that could be ahead of the stream.
    pub fn lift_hold(&mut self) {
        self.stream.hold = None;
    }

    /// Closes the open window, and returns it. All that has been taken in so far is in it or in an earlier one.
    pub fn cut(&mut self) -> Window {
        self.stream.window_bytes = 0;
        self.windows.cut(&self.stream.position)
    }

    /// The horizon to store so that the stream can pass `point`.
    pub fn horizon_for(&self, point: &Point) -> Horizon {
        let ahead = || Point { offset: point.offset + self.budget.stride, ..point.clone() }.into();
        self.stream.hold.as_ref().filter(|hold| hold.point.reaches(point)).cloned().unwrap_or_else(ahead)
    }

    pub fn horizon_stored(&mut self, horizon: Point) {
        if self.stream.horizon.replace(horizon).is_none() {
            Vec::from_iter(self.indices.keys().cloned()).iter().for_each(|index| self.drop_swapped_rebuild(index));
        }
        (self.wake.writer, self.wake.waiters) = (true, true);
    }

    /// Whether the stream has come to the point. False if it never will, and None if it has yet to.
    pub fn has_reached(&mut self, point: &Point, history_id: u64) -> Option<bool> {
        let stream = &mut self.stream;
        if stream.history_id != history_id || stream.position.point.server != point.server {
            return Some(false);
        }
        let has_reached = stream.position.point.reaches(point);
        if !has_reached && stream.awaited.as_ref().is_none_or(|awaited| awaited.reaches(point)) {
            stream.awaited = Some(point.clone());
        }
        has_reached.then_some(true)
    }

    /// Returns whether the tables are read again. Nothing is written until a new horizon is stored.
    pub fn relocate(&mut self, relocation: Relocation, record: Option<Update>) -> bool {
        let lost = std::mem::take(&mut self.stream.position).gtids;
        // The transactions that the indices may have. During a hold, those are not the ones that were read.
        let written = self.stream.hold.as_ref().map_or(Some(lost.clone()), |hold| hold.gtids.clone());
        let views = self.ids(|_| true);
        let reads_again = match relocation {
            Relocation::Found { position, head, executed } => {
                // Another server may have logged the same transactions in another order, so that some come again.
                let repeats = self.stream.hold.is_some() || !position.gtids.includes(&lost);
                let survived = written.as_ref().is_some_and(|written| executed.includes(written));
                self.stream.hold = repeats.then_some(Horizon { point: head, gtids: written });
                self.stream.position = position;
                if !survived {
                    views.iter().for_each(|&view| self.backfill_for_commit(view, Cleanup::All));
                }
                !survived
            }
            Relocation::Lost { head, same_data } => {
                (self.stream.position, self.stream.hold) = (head, None);
                for &view in &views {
                    self.views[view].backfill.limit_cleanup(Cleanup::Guarded);
                    self.invalidate_schema(view, if same_data { Cleanup::All } else { Cleanup::Guarded });
                }
                self.spaces.ids(|_| true).into_iter().for_each(|space| self.discard(space));
                true
            }
        };
        self.stream.horizon = None;
        self.stream.loss = reads_again.then(|| self.windows.open()).or(self.stream.loss);
        record.into_iter().for_each(|record| self.windows.record(record));
        views.into_iter().for_each(|view| self.invalidate_reads(view));
        (self.stream.history_id, self.stream.awaited, self.wake.position) = (self.stream.history_id + 1, None, true);
        self.position_moved();
        reads_again
    }

    /// Notes whether a crash of the source would now lose commits. `head` is the end of its binlog.
    pub fn source_seen(&mut self, durable: bool, head: &Point) {
        // A crash under the earlier settings may still lie ahead of the stream.
        if durable == self.stream.unsafe_commits && (!durable || self.stream.position.point.reaches(head)) {
            self.stream.unsafe_commits = !durable;
            self.windows.record(put(UNSAFE_COMMITS, !durable));
            self.unsaved.extend((!durable).then(|| put(UNSAFE_COMMITS, true)));
        }
    }

    /// The binlog shows that the source crashed. Returns whether it may have lost commits, and the tables are read again.
    pub fn source_crashed(&mut self, durable_now: bool) -> bool {
        let reads_again = self.stream.unsafe_commits || !durable_now;
        for view in self.ids(|_| reads_again) {
            self.recheck(view);
            self.backfill_for_commit(view, Cleanup::All);
        }
        reads_again
    }

    fn position_moved(&mut self) {
        let Stream { position, hold, awaited, .. } = &mut self.stream;
        if hold.take_if(|hold| position.point.reaches(&hold.point)).is_some() {
            (self.wake.writer, self.wake.waiters) = (true, true);
        }
        self.wake.position |= awaited.take_if(|awaited| position.point.reaches(awaited)).is_some();
    }

    fn take_in(&mut self, transaction: &mut Transaction, end: &Point) {
        let (window, before) = (self.windows.open(), self.spaces.usage());
        let Transaction { committed_at, connection, rows, updates, .. } = *transaction;
        self.counts.changes_read += rows;
        let stream = &mut self.stream;
        (stream.commits, stream.updates, stream.last_commit_at) =
            (stream.commits + 1, stream.updates + updates, committed_at);
        transaction.record.take().into_iter().for_each(|record| self.windows.record(record));
        for (&view, misfit) in &transaction.misfits {
            let Some(table) = self.views.get(view).map(|view| view.table()) else { continue };
            tracing::warn!("{table}: the rows before {end} do not fit its layout ({misfit}), so it is read again");
            self.invalidate_schema(view, Cleanup::All);
        }
        transaction.backfills.iter().for_each(|&view| self.backfill_for_commit(view, Cleanup::All));
        if transaction.writes.is_empty() && transaction.stale.is_empty() {
            return;
        }

        self.windows.committed(committed_at);
        let is_live = self.flows.is_live(connection, transaction.writes.len(), transaction.bytes(), committed_at);
        let line = if is_live { Line::Live } else { Line::Backlog };
        let has_room = self.has_room_in(line);
        for (index, write) in transaction.writes.drain(..) {
            if self.views.contains_key(write.view) {
                let space = self.space_of(write.view, index.as_deref());
                if self.can_queue(space, &write, has_room) {
                    self.enqueue(space, write, window, line);
                } else {
                    self.mark_stale(space, write.view, &write.key, window, write.deletions());
                    self.note_last_change(space, &write.key, write.row.is_none());
                }
            }
        }
        if is_live {
            self.live.queued(committed_at);
        }
        self.take_in_keys(transaction);
        self.forget_live_if_none();
        self.wake_writer_if_needed(before);
    }

    /// A skipped row may have moved in from a table that shares its id, and an archive gets no delete from that table.
    /// During a hold, that table's waiting write may then be older than the document.
    fn doubt_held_writes(&mut self, transaction: &Transaction) {
        if self.stream.hold.is_none() {
            return;
        }
        for view in transaction.skipped.iter().filter_map(|&view| self.views.get(view)).filter(|view| view.is_archive())
        {
            for &space in view.spaces.values() {
                if self.spaces[space].is_shared() {
                    self.spaces.update(space, Space::withdraw_to_stale);
                }
            }
        }
    }

    pub(super) fn take_in_keys(&mut self, transaction: &mut Transaction) {
        for ((view, index), keys) in std::mem::take(&mut transaction.stale) {
            if self.views.contains_key(view) {
                let (space, window) = (self.space_of(view, index.as_deref()), self.windows.open());
                keys.for_each(|key, deletions| {
                    self.mark_stale(space, view, &key, window, deletions);
                    self.note_last_change(space, &key, false);
                });
            }
        }
        self.limit_stale_keys();
    }

    fn note_last_change(&mut self, space: SpaceId, key: &str, is_delete: bool) {
        if self.spaces[space].is_archive {
            self.spaces.update(space, |space| space.stale.note_last(key, is_delete));
        }
    }

    /// Whether a write from the binlog can be queued as it is. If not, its row is read from MySQL.
    #[inline]
    pub(super) fn can_queue(&self, space: SpaceId, write: &Write, has_room: bool) -> bool {
        let space = &self.spaces[space];
        // The row may have moved to another table that shares its id, and only MySQL knows.
        let needs_asking = write.row.is_none() && space.is_shared();
        !needs_asking && (has_room || space.is_archive || space.queue.has_waiting(&write.key))
    }

    /// Queues the document's state as of the stream's position.
    #[inline]
    pub(super) fn enqueue(&mut self, space: SpaceId, mut write: Write, window: Window, line: Line) {
        let touch = if line == Line::Read { Touch::Read } else { Touch::Streamed };
        self.touch(write.view, space, &write.key, touch);
        if self.access == Access::Inspect {
            return;
        }
        let now = self.now.instant;
        let saves_a_write = self.spaces.update(space, |space| {
            if line != Line::Read {
                space.try_again(now);
            }
            let Some(stale) = space.stale.remove(&write.key) else { return space.queue.push(write, window, line) };
            stale.deletions.into_iter().for_each(|routing| write.vacate(routing));
            space.queue.push(write, window.min(stale.window), line) || line != Line::Read
        });
        self.counts.writes_saved += u64::from(saves_a_write);
    }

    /// The document has changed, and its new state is to be read from MySQL.
    pub(super) fn mark_stale(
        &mut self,
        space: SpaceId,
        view: ViewId,
        key: &str,
        window: Window,
        deletions: impl IntoIterator<Item = Routing>,
    ) {
        self.touch(view, space, key, Touch::Stale);
        if self.access == Access::Inspect {
            return;
        }
        let now = self.now.instant;
        self.wake.waiters |= self.spaces[space].stale.len() == 0;
        let saves_a_write = self.spaces.update(space, |space| {
            space.try_again(now);
            // A waiting write is out of date now. During a hold it may even be older than the document in the index.
            if let Some((older, window)) = space.queue.withdraw(key) {
                space.stale.add_write(&older, window);
            }
            space.stale.add(key, window, deletions)
        });
        self.counts.writes_saved += u64::from(saves_a_write);
    }
}
