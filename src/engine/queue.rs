//! The waiting writes of one key space, in order for each document.
//!
//! A row image is a whole document, so a document needs only its newest waiting write. At most one write of a document
//! is in flight, and the next is not handed out until that one is settled or given back. So its writes follow the binlog.
//!
//! A write that supersedes another takes on the older window. A write that comes while its document is in flight keeps
//! its own, so a document that changes without pause cannot hold the checkpoint.

use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use slab::Slab;

use super::Write;
use super::windows::{Debts, Window};
use crate::document::Key;

/// Writes wait in three lines, so that none of the three kinds has to wait for all of another.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Line {
    /// From the binlog, made by a connection that changes few rows.
    Live,
    /// The rest of the binlog.
    Backlog,
    /// Read from MySQL.
    Read,
}

#[derive(Default)]
pub struct Queue {
    entries: Slab<Entry>,
    slots: HashTable<u32>,
    hasher: RandomState,
    lines: [Lineup; 3],
    debts: Debts,
    bytes: usize,
    in_flight: usize,
    /// The slots whose write in flight is out of date, each with that write's window.
    overtaken: BTreeMap<u32, Window>,
}

/// The writes of one line that can be handed out.
#[derive(Default)]
struct Lineup {
    /// Oldest first. A slot whose write has left the line is skipped when its turn comes.
    slots: VecDeque<u32>,
    count: usize,
    bytes: usize,
}

struct Entry {
    /// Only its key means anything unless the state says that a write waits.
    write: Write,
    window: Window,
    line: Line,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Ready,
    InFlight,
    /// A newer write waits behind the one in flight.
    Superseded,
}

/// A write in flight. It must come back through [`Queue::settle`] or [`Queue::give_back`].
pub struct Taken {
    pub write: Write,
    pub(super) window: Window,
    line: Line,
    slot: u32,
}

/// Keys that differ only in their last byte get neighbouring buckets. Bulk work goes through a table in key order, and
/// a cache miss for each key would otherwise be the largest cost of a change.
fn hash(hasher: &RandomState, key: &str) -> u64 {
    let (&last, stem) = key.as_bytes().split_last().unwrap_or((&0, &[]));
    // The table takes the bucket from the low bits and a tag from the top seven.
    hasher.hash_one(stem).wrapping_add(u64::from(last) << 57 | u64::from(last))
}

impl Queue {
    /// Writes, waiting or in flight.
    pub fn len(&self) -> usize {
        self.debts.count()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn ready(&self, line: Line) -> usize {
        self.lines[line as usize].count
    }

    pub fn ready_bytes(&self, line: Line) -> usize {
        self.lines[line as usize].bytes
    }

    pub fn oldest_window(&self) -> Option<Window> {
        self.debts.oldest()
    }

    pub fn has_waiting(&self, key: &str) -> bool {
        self.find(key).is_some_and(|slot| self.entries[slot as usize].state != State::InFlight)
    }

    /// The window of the oldest change that the document lacks.
    pub fn window_of(&self, key: &str) -> Option<Window> {
        let slot = self.find(key)?;
        let entry = &self.entries[slot as usize];
        let waiting = (entry.state != State::InFlight).then_some(entry.window);
        Some(self.overtaken.get(&slot).copied().into_iter().chain(waiting).min().unwrap_or(entry.window))
    }

    /// The documents that have changed since their write in flight was taken.
    pub fn overtaken(&self) -> impl Iterator<Item = &Key> {
        self.overtaken.keys().map(|&slot| &self.entries[slot as usize].write.key)
    }

    /// Moves the document's waiting write to the back of the line. False if it has none, or that is its line already.
    pub fn move_to(&mut self, line: Line, key: &str) -> bool {
        let Some(slot) = self.find(key).filter(|&slot| self.entries[slot as usize].line != line) else { return false };
        let is_waiting = self.discount_waiting(slot);
        if is_waiting {
            self.entries[slot as usize].line = line;
            self.count_waiting(slot);
        }
        if self.entries[slot as usize].state == State::Ready {
            self.line_up(slot);
        }
        is_waiting
    }

    /// Returns whether it superseded a waiting write.
    pub fn push(&mut self, mut write: Write, mut window: Window, mut line: Line) -> bool {
        let Some(slot) = self.find(&write.key) else {
            let key_hash = hash(&self.hasher, &write.key);
            let slot = self.entries.insert(Entry { write, window, line, state: State::Ready }) as u32;
            let (entries, hasher) = (&self.entries, &self.hasher);
            self.slots.insert_unique(key_hash, slot, |&other| hash(hasher, &entries[other as usize].write.key));
            self.count_waiting(slot);
            self.line_up(slot);
            return false;
        };
        self.note_change(slot);
        let supersedes = self.discount_waiting(slot);
        let entry = &mut self.entries[slot as usize];
        if supersedes {
            write.supersede(&entry.write);
            window = window.min(entry.window);
            line = if line == Line::Live { line } else { entry.line };
        }
        let changes_line = entry.state == State::Ready && line != entry.line;
        let state = if entry.state == State::Ready { State::Ready } else { State::Superseded };
        *entry = Entry { write, window, line, state };
        self.count_waiting(slot);
        if changes_line {
            self.line_up(slot);
        }
        supersedes
    }

    /// Takes back the document's waiting write.
    pub fn withdraw(&mut self, key: &str) -> Option<(Write, Window)> {
        let slot = self.find(key)?;
        self.note_change(slot);
        self.withdraw_slot(slot)
    }

    pub fn withdraw_all(&mut self, mut visit: impl FnMut(Write, Window)) {
        for slot in Vec::from_iter(self.entries.iter().map(|(slot, _)| slot as u32)) {
            self.withdraw_slot(slot).into_iter().for_each(|(write, window)| visit(write, window));
        }
    }

    /// Hands out the oldest write of the line, or else the newest.
    pub fn take(&mut self, line: Line, newest: bool) -> Option<Taken> {
        let slot = loop {
            let slots = &mut self.lines[line as usize].slots;
            let slot = if newest { slots.pop_back() } else { slots.pop_front() }?;
            if is_in_line(&self.entries, slot, line) {
                break slot;
            }
        };
        let (entry, lineup) = (&mut self.entries[slot as usize], &mut self.lines[line as usize]);
        (lineup.count, lineup.bytes) = (lineup.count - 1, lineup.bytes - entry.write.weight());
        (entry.state, self.in_flight) = (State::InFlight, self.in_flight + 1);
        Some(Taken { write: entry.write.take(), window: entry.window, line, slot })
    }

    /// The write needs no further attempt.
    pub fn settle(&mut self, taken: &Taken) {
        self.debts.pay(taken.window);
        self.overtaken.remove(&taken.slot);
        (self.bytes, self.in_flight) = (self.bytes - taken.write.weight(), self.in_flight - 1);
        if self.discount_waiting(taken.slot) {
            self.entries[taken.slot as usize].state = State::Ready;
            self.count_waiting(taken.slot);
            self.line_up(taken.slot);
        } else {
            self.remove(taken.slot);
        }
    }

    /// The write must be tried again, unless a newer one has come. It goes to the front of its line if `first`.
    pub fn give_back(&mut self, taken: Taken, first: bool) {
        let newer = self.withdraw_slot(taken.slot);
        let newer_line = self.entries[taken.slot as usize].line;
        self.settle(&taken);
        let Taken { write, window, line, .. } = taken;
        self.push(write, window, line);
        self.lines[line as usize].slots.rotate_right(first.into());
        if let Some((write, window)) = newer {
            self.push(write, window, newer_line);
        }
    }

    fn note_change(&mut self, slot: u32) {
        let entry = &self.entries[slot as usize];
        if entry.state == State::InFlight {
            self.overtaken.entry(slot).or_insert(entry.window);
        }
    }

    fn withdraw_slot(&mut self, slot: u32) -> Option<(Write, Window)> {
        self.discount_waiting(slot).then_some(())?;
        let entry = &mut self.entries[slot as usize];
        let withdrawn = (entry.write.take(), entry.window);
        if std::mem::replace(&mut entry.state, State::InFlight) == State::Ready {
            self.remove(slot);
        }
        Some(withdrawn)
    }

    fn count_waiting(&mut self, slot: u32) {
        let entry = &self.entries[slot as usize];
        let (weight, lineup) = (entry.write.weight(), &mut self.lines[entry.line as usize]);
        self.debts.add(entry.window);
        self.bytes += weight;
        if entry.state == State::Ready {
            (lineup.count, lineup.bytes) = (lineup.count + 1, lineup.bytes + weight);
        }
    }

    /// False if no write waits in the slot.
    fn discount_waiting(&mut self, slot: u32) -> bool {
        let entry = &self.entries[slot as usize];
        if entry.state == State::InFlight {
            return false;
        }
        let (weight, lineup) = (entry.write.weight(), &mut self.lines[entry.line as usize]);
        self.debts.pay(entry.window);
        self.bytes -= weight;
        if entry.state == State::Ready {
            (lineup.count, lineup.bytes) = (lineup.count - 1, lineup.bytes - weight);
        }
        true
    }

    fn line_up(&mut self, slot: u32) {
        let line = self.entries[slot as usize].line;
        let lineup = &mut self.lines[line as usize];
        if lineup.slots.len() > 2 * lineup.count + 1024 {
            // While an index is paused, no turn comes that would skip them.
            let mut seen = foldhash::HashSet::default();
            lineup.slots.retain(|&other| is_in_line(&self.entries, other, line) && seen.insert(other));
        }
        lineup.slots.push_back(slot);
    }

    fn find(&self, key: &str) -> Option<u32> {
        self.slots.find(hash(&self.hasher, key), |&slot| self.entries[slot as usize].write.key == key).copied()
    }

    fn remove(&mut self, slot: u32) {
        let key = self.entries.remove(slot as usize).write.key;
        if let Ok(found) = self.slots.find_entry(hash(&self.hasher, &key), |&other| other == slot) {
            found.remove();
        }
        if self.entries.is_empty() && self.entries.capacity() > 256 {
            // A drained backlog gives its memory back.
            (self.entries, self.slots, self.lines) = Default::default();
        }
    }
}

fn is_in_line(entries: &Slab<Entry>, slot: u32, line: Line) -> bool {
    entries.get(slot as usize).is_some_and(|entry| entry.state == State::Ready && entry.line == line)
}
