//! Documents that are out of date, and whose new state only MySQL has.

use foldhash::HashMap;

use super::key_map::KeyMap;
use super::windows::{Debts, Window};
use super::write::{Routing, Write};
use crate::document::Key;

const ROUTING_BYTES: usize = 5 * size_of::<Key>();

#[derive(Default)]
pub struct StaleKeys {
    keys: KeyMap<Mark>,
    /// The routings under which a document must be deleted, unless its row turns out to be there.
    routings: HashMap<Key, Vec<Key>>,
    routing_count: usize,
    debts: Debts,
    /// The round of reads that is under way: the last key handed out, and the newest window that it covers.
    round: Option<(Key, Window)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Mark {
    /// Of the oldest change that the document lacks.
    window: Window,
    /// Whether it must be deleted without a routing, likewise.
    deleted: bool,
    /// Whether the last change that is known of it is a delete.
    ends_deleted: bool,
}

/// What is owed to one stale document.
pub struct Stale {
    pub window: Window,
    pub deletions: Vec<Routing>,
    /// Whether the last change that is known of it is a delete.
    pub ends_deleted: bool,
}

impl StaleKeys {
    pub fn len(&self) -> usize {
        self.debts.count()
    }

    pub fn bytes(&self) -> usize {
        self.keys.bytes() + self.routing_count * ROUTING_BYTES
    }

    pub fn oldest_window(&self) -> Option<Window> {
        self.debts.oldest()
    }

    pub fn contains(&self, key: &str) -> bool {
        self.window_of(key).is_some()
    }

    pub fn window_of(&self, key: &str) -> Option<Window> {
        self.keys.get(key).map(|mark| mark.window)
    }

    /// Returns whether the key was stale already.
    pub fn add(&mut self, key: &str, window: Window, deletions: impl IntoIterator<Item = Routing>) -> bool {
        let known = self.keys.get(key);
        let mut mark = known.unwrap_or(Mark { window, deleted: false, ends_deleted: false });
        mark.window = mark.window.min(window);
        for deletion in deletions {
            let Some(routing) = deletion else {
                mark.deleted = true;
                continue;
            };
            let routings = self.routings.entry(key.into()).or_default();
            if !routings.contains(&routing) {
                routings.push(routing);
                self.routing_count += 1;
            }
        }
        if known != Some(mark) {
            known.into_iter().for_each(|known| self.debts.pay(known.window));
            self.debts.add(mark.window);
            self.keys.insert(key, mark);
        }
        known.is_some()
    }

    /// Adds the key of a waiting write that has been withdrawn.
    pub fn add_write(&mut self, write: &Write, window: Window) {
        // A write that waits beside a stale key was given back, and is the older of the two.
        if !self.add(&write.key, window, write.deletions()) && write.row.is_none() {
            self.note_last(&write.key, true);
        }
    }

    /// Notes the kind of a stale document's last change. Only an archive needs it.
    pub fn note_last(&mut self, key: &str, is_delete: bool) {
        if let Some(mark) = self.keys.get(key) {
            self.keys.insert(key, Mark { ends_deleted: is_delete, ..mark });
        }
    }

    #[inline]
    pub fn remove(&mut self, key: &str) -> Option<Stale> {
        let mark = if self.len() == 0 { None } else { self.keys.get(key) }?;
        self.keys.remove(key);
        self.debts.pay(mark.window);
        let routings = self.routings.remove(key).unwrap_or_default();
        self.routing_count -= routings.len();
        Some(mark.with(routings))
    }

    pub fn for_each(mut self, mut visit: impl FnMut(Key, Vec<Routing>)) {
        for (key, mark) in self.keys.after(None, |_| true) {
            let stale = mark.with(self.routings.remove(&key).unwrap_or_default());
            visit(key, stale.deletions);
        }
    }

    /// The next keys to read. They stay stale until they are removed, so a failed read loses nothing.
    ///
    /// A round covers only the keys that were stale when it began. Otherwise new rows at the end of a table could keep
    /// it from ever going back to the first keys.
    pub fn next(&mut self, most: usize, open_window: Window) -> Vec<Key> {
        loop {
            let (last, newest) = self.round.take().map_or((None, open_window), |(last, newest)| (Some(last), newest));
            let covered = self.keys.after(last.as_deref(), |mark| mark.window <= newest);
            let keys: Vec<Key> = covered.map(|(key, _)| key).take(most).collect();
            self.round = keys.last().map(|last| (last.clone(), newest));
            if !keys.is_empty() || last.is_none() {
                return keys;
            }
        }
    }
}

impl Mark {
    fn with(self, routings: Vec<Key>) -> Stale {
        let deletions = routings.into_iter().map(Some).chain(self.deleted.then_some(None)).collect();
        Stale { window: self.window, deletions, ends_deleted: self.ends_deleted }
    }
}
