//! The binlog, cut between transactions into windows. The end of a window becomes the checkpoint once no change in it,
//! or in an earlier one, is still owed to the index.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};

use crate::source::position::Position;
use crate::state::Update;

/// Windows are numbered in the order of the log.
pub type Window = u64;

/// Records to store, or with None to delete, in one step with the checkpoint that passes their cause.
pub type Records = BTreeMap<String, Option<serde_json::Value>>;

/// Past this many closed windows, neighbours merge. That only makes the checkpoint move in longer steps.
const MOST_CLOSED: usize = 2048;

#[derive(Default)]
pub struct Windows {
    closed: VecDeque<(Window, Position, Contents)>,
    open: Window,
    /// The windows before this one are behind the checkpoint.
    retired: Window,
    contents: Contents,
}

#[derive(Default)]
struct Contents {
    records: Records,
    /// In microseconds by the source's clock.
    first_commit: Option<u64>,
}

impl Contents {
    fn append(&mut self, later: Self) {
        self.records.extend(later.records);
        self.first_commit = self.first_commit.or(later.first_commit);
    }
}

impl Windows {
    pub fn open(&self) -> Window {
        self.open
    }

    pub fn committed(&mut self, at: u64) {
        self.contents.first_commit.get_or_insert(at);
    }

    pub fn record(&mut self, (name, value): Update) {
        self.contents.records.insert(name, value);
    }

    /// Closes the open window at `end`, and returns its number.
    pub fn cut(&mut self, end: &Position) -> Window {
        self.closed.push_back((self.open, end.clone(), std::mem::take(&mut self.contents)));
        if self.closed.len() > MOST_CLOSED {
            let mut all = std::mem::take(&mut self.closed).into_iter();
            while let Some((number, end, mut contents)) = all.next() {
                let (number, end, later) = all.next().unwrap_or((number, end, Contents::default()));
                contents.append(later);
                self.closed.push_back((number, end, contents));
            }
        }
        self.open += 1;
        self.open - 1
    }

    /// Makes that window and all after it part of the open one, so that no checkpoint falls between them.
    pub fn merge_from(&mut self, window: Window) {
        while let Some((.., mut earlier)) = self.closed.pop_back_if(|(number, ..)| *number >= window) {
            earlier.append(std::mem::take(&mut self.contents));
            self.contents = earlier;
        }
    }

    /// Removes the windows before the oldest one that is owed, and returns the checkpoint that they make.
    pub fn retire(&mut self, oldest_debt: Option<Window>) -> Option<(Position, Records)> {
        let clear = self.closed.partition_point(|(number, ..)| oldest_debt.is_none_or(|owed| *number < owed));
        let mut all = Contents::default();
        let ends = self.closed.drain(..clear).map(|(number, end, contents)| {
            self.retired = number + 1;
            all.append(contents);
            end
        });
        let end = ends.fold(None, |_, end| Some(end))?;
        Some((end, all.records))
    }

    /// Whether a record of this name waits for the checkpoint.
    pub fn has_record(&self, name: &str) -> bool {
        self.closed
            .iter()
            .map(|(.., contents)| contents)
            .chain([&self.contents])
            .any(|contents| contents.records.contains_key(name))
    }

    pub fn is_retired(&self, window: Window) -> bool {
        window < self.retired
    }

    /// None while the window is open.
    pub fn end_of(&self, window: Window) -> Option<&Position> {
        self.closed_from(window).next().map(|(_, end, _)| end)
    }

    /// Where the window before it ends, unless the checkpoint has passed that one.
    pub fn end_before(&self, window: Window) -> Option<&Position> {
        self.closed.iter().take_while(|(number, ..)| *number < window).last().map(|(_, end, _)| end)
    }

    /// When the first transaction from that window on was committed.
    pub fn first_commit_from(&self, window: Window) -> Option<u64> {
        self.closed_from(window).find_map(|(.., contents)| contents.first_commit).or(self.contents.first_commit)
    }

    fn closed_from(&self, window: Window) -> impl Iterator<Item = &(Window, Position, Contents)> {
        self.closed.range(self.closed.partition_point(|(number, ..)| *number < window)..)
    }
}

/// How many changes are owed in each window.
#[derive(Default)]
pub struct Debts {
    by_window: BTreeMap<Window, usize>,
    count: usize,
}

impl Debts {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn oldest(&self) -> Option<Window> {
        self.by_window.keys().next().copied()
    }

    pub fn add(&mut self, window: Window) {
        *self.by_window.entry(window).or_default() += 1;
        self.count += 1;
    }

    pub fn pay(&mut self, window: Window) {
        if let Entry::Occupied(mut debt) = self.by_window.entry(window) {
            (*debt.get_mut(), self.count) = (debt.get() - 1, self.count - 1);
            if *debt.get() == 0 {
                debt.remove();
            }
        }
    }
}
