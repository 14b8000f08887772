//! Hands out writes for a request, and takes back what became of each.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use slotmap::SlotMap;

use super::queue::{Line, Taken};
use super::space::{PauseCause, Space, Usage};
use super::view::Delivery;
use super::{Design, Engine, SpaceId, View, ViewId, Write};
use crate::document::Key;
use crate::fault::Fault;

/// About the length of an action line.
const ACTION_BYTES: usize = 100;

pub struct RequestSize {
    pub bytes: usize,
    /// What a write has lately come to in a request.
    write_bytes: usize,
    /// How many requests have been settled.
    settled: u64,
}

impl Default for RequestSize {
    fn default() -> Self {
        Self { bytes: 1 << 20, write_bytes: 512, settled: 0 }
    }
}

/// What waits to be written.
#[derive(Debug, Clone, Copy)]
pub struct Ready {
    pub writes: usize,
    pub live: usize,
    pub write_bytes: usize,
    pub is_held: bool,
    /// Whether more is on its way from MySQL.
    pub is_reading_rows: bool,
    /// Whether the reader would have to wait if the queues grew further.
    pub is_nearly_full: bool,
    /// How many updates the stream has read, and when its last transaction was committed by the source's clock.
    pub updates: u64,
    pub last_commit_at: u64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Lines {
    Live,
    All,
}

/// The writes of one request. It must come back through [`Engine::settle`].
pub struct Batch {
    /// For deletes under a routing that a document has left. The writes themselves have the next version, since both
    /// can meet on one shard.
    pub version: u64,
    pub groups: Vec<Group>,
}

/// Writes of one view to one index.
pub struct Group {
    pub view: ViewId,
    pub design: Arc<Design>,
    /// As readers name it.
    pub index: Key,
    /// Set by the sender: what a document came to in the request.
    pub document_bytes: Option<usize>,
    space: SpaceId,
    taken: Vec<Taken>,
}

impl Group {
    pub fn writes(&self) -> impl ExactSizeIterator<Item = &Write> {
        self.taken.iter().map(|taken| &taken.write)
    }
}

/// What became of one write.
#[derive(Debug, Clone, PartialEq)]
pub enum Outcome {
    Written,
    /// It was not sent, or may not have arrived.
    Retry,
    /// The document has this version, which is not below ours. That is never a success.
    VersionConflict(u64),
    /// Its index takes no writes for now.
    Blocked(Fault),
    /// The index will never take this row. Only `reason` can quote a value.
    Refused {
        fault: Fault,
        reason: String,
    },
    /// Its image could not be turned into a document.
    Unreadable,
}

/// The outcomes of a batch, by the place of each write in it.
pub struct Outcomes {
    pub own: BTreeMap<usize, Outcome>,
    /// For each write that has none of its own.
    pub others: Outcome,
}

/// How one key space fared in a request.
#[derive(Default)]
struct Fared {
    some_written: bool,
    was_tried: bool,
    pause: Option<(PauseCause, String)>,
}

impl Engine {
    pub fn ready(&self) -> Ready {
        let usage = self.spaces.usage();
        Ready {
            writes: usage.ready,
            live: usage.live,
            write_bytes: self.requests.write_bytes,
            is_held: self.stream.hold.is_some(),
            is_reading_rows: usage.keys > 0 || !self.watches.is_empty(),
            is_nearly_full: self.must_make_room(self.budget.backlog / 10) && (usage.archived > 0 || usage.keys > 0),
            updates: self.stream.updates,
            last_commit_at: self.stream.last_commit_at,
        }
    }

    /// Hands out about `bytes` of the oldest writes. A full request has `full_bytes`.
    ///
    /// The version is taken in the same step, so versions rise in the order in which states were queued.
    pub fn take(&mut self, lines: Lines, bytes: usize, full_bytes: usize) -> Option<Batch> {
        self.requests.bytes = full_bytes;
        if self.stream.hold.is_some() || self.spaces.usage().ready == 0 {
            return None;
        }
        let (version, live) = (self.next_version(0)?, self.spaces.usage().live);
        let (views, now, mut groups, mut room) = (&self.views, self.now.instant, Vec::<Group>::new(), bytes as isize);
        // The first rows of a job count as live too, and an edit must not wait for those.
        let newest = lines == Lines::Live;
        self.spaces.serve(|id, space| {
            if is_open(space, views, now) {
                // Live changes go first, but a flood of them leaves half of the request to the other lines.
                let turns = turn_order(space, lines).iter().map(|&line| (line, 0));
                for (line, reserved) in [(Line::Live, bytes as isize / 2)].into_iter().chain(turns) {
                    while let Some(taken) = (room > reserved).then(|| space.queue.take(line, newest)).flatten() {
                        let view = &views[taken.write.view];
                        let row = taken.write.row.as_ref();
                        room -= row.map_or(ACTION_BYTES, |row| view.tally.document_bytes.max(row.size() + ACTION_BYTES))
                            as isize;
                        match groups.last_mut().filter(|group| group.space == id && group.view == view.id()) {
                            Some(group) => group.taken.push(taken),
                            None => groups.push(Group {
                                view: view.id(),
                                design: view.design.clone().expect("only a design makes writes"),
                                index: space.index.clone(),
                                document_bytes: None,
                                space: id,
                                taken: vec![taken],
                            }),
                        }
                    }
                }
            }
            room > 0
        });
        if self.spaces.usage().live < live {
            self.live.taken(version);
            self.forget_live_if_none();
        }
        // Reads wait for room in their line.
        self.wake.waiters |= !groups.is_empty();
        (!groups.is_empty()).then_some(Batch { version, groups })
    }

    /// Accounts for every write of a batch. Those that are done with stay in it, to be freed outside the lock.
    pub fn settle(&mut self, batch: &mut Batch, outcomes: &Outcomes) {
        let (mut place, mut fared) = (0, BTreeMap::<SpaceId, Fared>::new());
        let (mut bytes, mut documents) = (0, 0);
        let live = self.spaces.usage().live;
        self.requests.settled += 1;
        for group in &mut batch.groups {
            let first = place;
            place += group.taken.len();
            if self.spaces.get(group.space).is_none() {
                continue;
            }
            if let Some((view, size)) = self.views.get_mut(group.view).zip(group.document_bytes) {
                view.tally.document_bytes = size;
            }
            bytes += group.document_bytes.unwrap_or(ACTION_BYTES) * group.taken.len();
            documents += group.taken.len();
            let outcome = |at: usize| outcomes.own.get(&(first + at)).unwrap_or(&outcomes.others);
            self.settle_group(group, batch.version, outcome, fared.entry(group.space).or_default());
        }
        self.requests.write_bytes = bytes.checked_div(documents).unwrap_or(self.requests.write_bytes);
        let all_done =
            self.spaces.usage().live == live || (outcomes.own.is_empty() && outcomes.others == Outcome::Written);
        self.live.settled(batch.version, all_done);
        for (space, Fared { some_written, was_tried, pause }) in fared {
            self.spaces.update(space, |space| match pause {
                Some((cause, reason)) => space.pause(cause, reason, some_written, self.now.instant),
                None if was_tried => space.pause = None,
                None => {}
            });
        }
        self.wake.waiters = true;
    }

    fn settle_group<'a>(
        &mut self,
        group: &mut Group,
        version: u64,
        outcome: impl Fn(usize) -> &'a Outcome,
        fared: &mut Fared,
    ) {
        let (id, mut again, mut written) = (group.space, Vec::new(), 0);
        let all = std::mem::take(&mut group.taken);
        group.taken.reserve(all.len());
        for (at, taken) in all.into_iter().enumerate() {
            let (space, key) = (&self.spaces[id], &taken.write.key);
            match outcome(at) {
                Outcome::Written => {
                    written += 1;
                    self.clear_letter_of(id, &taken.write);
                }
                Outcome::Unreadable => self.spaces.update(id, |space| {
                    space.stale.add(key, taken.window, taken.write.deletions());
                }),
                Outcome::VersionConflict(higher) => {
                    self.versions.pass(*higher);
                    again.push((taken, true));
                    continue;
                }
                Outcome::Retry => {
                    again.push((taken, true));
                    continue;
                }
                // The row has changed since, so the refusal says nothing about its present state.
                Outcome::Refused { .. } if space.queue.has_waiting(key) || space.stale.contains(key) => {
                    fared.was_tried = true;
                    let (window, deletions) = (taken.window, Vec::from_iter(taken.write.deletions()));
                    if space.stale.contains(key) {
                        self.spaces.update(id, |space| space.stale.add(key, window, deletions));
                    } else {
                        again.push((taken, true));
                        continue;
                    }
                }
                Outcome::Refused { fault, reason } if self.file_letter(id, &taken, fault, reason, version) => {
                    fared.was_tried = true;
                }
                Outcome::Refused { fault, .. } => {
                    fared.pause = Some((PauseCause::Refusals, format!("the index refuses too many rows: {fault}")));
                    // To the back, so that the rows which can be written get their turn.
                    again.push((taken, false));
                    continue;
                }
                Outcome::Blocked(fault) => {
                    fared.pause.get_or_insert_with(|| (PauseCause::Index, fault.to_string()));
                    again.push((taken, false));
                    continue;
                }
            }
            group.taken.push(taken);
        }
        self.spaces.update(id, |space| {
            group.taken.iter().for_each(|taken| space.queue.settle(taken));
            again.into_iter().rev().for_each(|(taken, first)| space.queue.give_back(taken, first));
        });
        if let Some(view) = self.views.get_mut(group.view).filter(|_| written > 0) {
            view.tally.written += u64::from(written);
            view.tally.refusals = view.tally.refusals.saturating_sub(10 * written);
            view.tally.last_write = self.requests.settled;
            self.counts.documents_written += u64::from(written);
            (fared.some_written, fared.was_tried) = (true, true);
        }
    }

    /// The view's index was changed outside the queues, so it needs a refresh.
    pub fn note_written(&mut self, id: ViewId) {
        self.requests.settled += 1;
        self.views.get_mut(id).into_iter().for_each(|view| view.tally.last_write = self.requests.settled);
    }

    /// Waking the writer costs more than a small transaction does. While writes wait, it looks again by itself.
    pub(super) fn wake_writer_if_needed(&mut self, before: Usage) {
        let (after, full) = (self.spaces.usage(), (self.requests.bytes / self.requests.write_bytes).max(1));
        self.wake.writer |= (before.ready == 0 && after.ready > 0)
            || (before.live == 0 && after.live > 0)
            || after.ready / full > before.ready / full;
    }

    pub(super) fn forget_live_if_none(&mut self) {
        if self.spaces.usage().live == 0 {
            self.live.none_waiting();
        }
    }

    /// A pause ends with a request that gets through, so a key space with nothing to send needs another way out.
    pub(super) fn end_idle_pauses(&mut self) {
        let now = self.now.instant;
        let is_over =
            |space: &Space| space.queue.len() == 0 && space.pause.as_ref().is_some_and(|pause| pause.retry_at <= now);
        for space in self.spaces.ids(is_over) {
            self.spaces.update(space, |space| space.pause = None);
            self.wake.waiters = true;
        }
    }

    pub(super) fn is_frozen(&self, space: &Space) -> bool {
        is_frozen(space, &self.views)
    }
}

fn is_frozen(space: &Space, views: &SlotMap<ViewId, View>) -> bool {
    space.views.iter().any(|&view| views[view].delivery == Delivery::Frozen)
}

fn is_open(space: &Space, views: &SlotMap<ViewId, View>, now: Instant) -> bool {
    space.pause.as_ref().is_none_or(|pause| pause.retry_at <= now) && !is_frozen(space, views)
}

/// The backlog and the rows read from MySQL go first in turn, so that neither starves.
fn turn_order(space: &mut Space, lines: Lines) -> &'static [Line] {
    let order: &[Line] = match (lines, space.last_line) {
        (Lines::Live, _) => return &[Line::Live],
        (Lines::All, Line::Backlog) => &[Line::Read, Line::Backlog, Line::Live],
        (Lines::All, _) => &[Line::Backlog, Line::Read, Line::Live],
    };
    space.last_line = order[0];
    order
}
