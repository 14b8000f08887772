//! The changes of one transaction, or of a span of the binlog, gathered so that they enter the engine in one step.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::stale::StaleKeys;
use super::{ViewId, Write};
use crate::document::{Decoded, Key, Plan};
use crate::state::Update;

/// An index that a row names, or None for the view's one index.
type IndexName = Option<Key>;

#[derive(Default)]
pub struct Transaction {
    /// In microseconds by the source's clock.
    pub committed_at: u64,
    pub connection: u32,
    /// Row events' rows, and the updates among them.
    pub rows: u64,
    pub updates: u64,
    /// Stored with the checkpoint that passes the transaction.
    pub record: Option<Update>,
    /// The views whose rows were skipped, because they have no design.
    pub skipped: BTreeSet<ViewId>,
    pub(super) writes: Vec<(IndexName, Write)>,
    /// They enter after `writes`, since reading a row again is right whatever came before.
    pub(super) stale: BTreeMap<(ViewId, IndexName), StaleKeys>,
    /// Views whose table changed in ways that the binlog does not spell out.
    pub(super) backfills: BTreeSet<ViewId>,
    /// Views whose design does not fit the logged rows, and why.
    pub(super) misfits: BTreeMap<ViewId, String>,
    archives: BTreeSet<ViewId>,
    /// Views whose changes did not fit in memory even as keys.
    dropped: BTreeSet<ViewId>,
    row_bytes: usize,
    archived_bytes: usize,
    /// Whether only keys are kept from now on.
    is_full: bool,
    /// How many writes there were when they were last reduced to one for each document.
    squashed: usize,
}

impl Transaction {
    pub fn bytes(&self) -> usize {
        self.row_bytes + self.key_bytes()
    }

    /// The bytes of rows that cannot be read again, because an archive needs them after they are deleted.
    pub(super) fn archived_bytes(&self) -> usize {
        self.archived_bytes
    }

    fn key_bytes(&self) -> usize {
        self.stale.values().map(StaleKeys::bytes).sum()
    }

    #[inline]
    pub fn push(&mut self, view: ViewId, plan: &Plan, decoded: Decoded) {
        match decoded {
            _ if self.dropped.contains(&view) => {}
            Decoded::Change(change) => {
                if plan.keeps_deleted() {
                    self.archives.insert(view);
                }
                Write::split(view, change, |index, write| self.push_write(index, write));
            }
            // A key alone does not say where a document that can move is now.
            Decoded::Reread(key) if !plan.moves() => drop(self.stale.entry((view, None)).or_default().add(&key, 0, [])),
            Decoded::Reread(_) | Decoded::RereadTable => self.needs_backfill(view),
        }
    }

    pub fn needs_backfill(&mut self, view: ViewId) {
        self.backfills.insert(view);
    }

    pub fn misfit(&mut self, view: ViewId, why: String) {
        self.misfits.insert(view, why);
    }

    /// Call after its last change. Of rows that may not be in their committed state, only the keys are kept.
    ///
    /// That is all of them if part of the transaction was `rolled_back`, and those that a statement or a cascade in it
    /// may have changed again.
    pub fn seal(&mut self, rolled_back: bool) {
        if !rolled_back && self.backfills.is_empty() && self.misfits.is_empty() {
            return;
        }
        self.stale.retain(|(view, _), _| !self.misfits.contains_key(view));
        for (index, write) in self.take_writes() {
            let view = write.view;
            if self.misfits.contains_key(&view) {
                continue;
            } else if !rolled_back && !self.backfills.contains(&view) {
                self.push_write(index, write);
            } else if !self.archives.contains(&view) {
                // The write may have superseded a delete under its own routing, and may not have happened itself.
                let own = write.routing().map(|routing| Some(routing.into()));
                self.stale.entry((view, index)).or_default().add(&write.key, 0, write.deletions().chain(own));
            } else if index.is_some() || write.routing().is_some() || !write.vacated().is_empty() {
                self.needs_backfill(view);
            } else {
                // An archive must not act on a delete that may not have happened.
                self.stale.entry((view, None)).or_default().add(&write.key, 0, []);
            }
        }
    }

    /// Takes its changes out. Returns each view that they affect, with the keys if they are known and at most `most`.
    pub fn take_keys(&mut self, most: usize) -> BTreeMap<ViewId, Option<Vec<Key>>> {
        self.seal(true);
        let mut views = BTreeMap::new();
        for ((view, index), stale) in std::mem::take(&mut self.stale) {
            let mut keys = (index.is_none() && stale.len() <= most).then(Vec::new);
            keys.iter_mut().zip([stale]).for_each(|(keys, stale)| stale.for_each(|key, _| keys.push(key)));
            views.insert(view, keys);
        }
        views.extend(
            std::mem::take(&mut self.backfills)
                .into_iter()
                .chain(self.misfits.keys().copied())
                .map(|view| (view, None)),
        );
        views
    }

    /// Moves in the changes that a later, sealed transaction made to the `wanted` views.
    pub fn append(&mut self, later: &mut Self, wanted: impl Fn(ViewId) -> bool) {
        self.rows += later.rows;
        self.archives.append(&mut later.archives);
        let unknown = later.backfills.iter().chain(&later.skipped).chain(later.misfits.keys());
        self.backfills.extend(unknown.filter(|&&view| wanted(view)));
        for (index, mut write) in later.take_writes() {
            if wanted(write.view) && !self.backfills.contains(&write.view) {
                // A whole image makes it needless to read the row, which an archive could not do once it is deleted.
                let stale = self.stale.get_mut(&(write.view, index.clone())).and_then(|keys| keys.remove(&write.key));
                stale.into_iter().flat_map(|stale| stale.deletions).for_each(|routing| write.vacate(routing));
                self.push_write(index, write);
            }
        }
        for (space, keys) in std::mem::take(&mut later.stale).into_iter().filter(|((view, _), _)| wanted(*view)) {
            let stale = self.stale.entry(space).or_default();
            keys.for_each(|key, deletions| _ = stale.add(&key, 0, deletions));
        }
    }

    /// Keeps it within the two limits. First it keeps one write for each document, then only keys, and last it leaves
    /// the largest tables to a backfill. Returns those.
    pub fn fit(&mut self, most_row_bytes: usize, most_key_bytes: usize) -> Vec<ViewId> {
        if self.row_bytes > most_row_bytes && self.writes.len() > 2 * self.squashed {
            self.squash();
        }
        self.is_full |= self.row_bytes > most_row_bytes;
        let mut dropped = Vec::new();
        // One row always fits.
        while self.key_bytes() > most_key_bytes || (self.archived_bytes > most_row_bytes && self.writes.len() > 1) {
            let mut bytes = BTreeMap::<ViewId, usize>::new();
            if self.key_bytes() > most_key_bytes {
                self.stale.iter().for_each(|((view, _), keys)| *bytes.entry(*view).or_default() += keys.bytes());
            } else {
                let archived = self.writes.iter().filter(|(_, write)| self.archives.contains(&write.view));
                archived.for_each(|(_, write)| *bytes.entry(write.view).or_default() += write.weight());
            }
            let Some((largest, _)) = bytes.into_iter().max_by_key(|&(_, bytes)| bytes) else { break };
            self.drop_view(largest);
            dropped.push(largest);
        }
        dropped
    }

    /// Splits off the changes of some views.
    pub fn split_off(&mut self, views: &[ViewId]) -> Self {
        Self {
            writes: self.writes.extract_if(.., |(_, write)| views.contains(&write.view)).collect(),
            stale: self.stale.extract_if(.., |(view, _), _| views.contains(view)).collect(),
            backfills: self.backfills.extract_if(.., |view| views.contains(view)).collect(),
            ..Self::default()
        }
    }

    /// Keeps a buffer for the next transaction.
    pub fn clear(&mut self) {
        let mut writes = std::mem::take(&mut self.writes);
        writes.clear();
        writes.shrink_to(4096);
        *self = Self { writes, ..Self::default() };
    }

    #[inline]
    fn push_write(&mut self, index: IndexName, write: Write) {
        if self.is_full && !self.archives.contains(&write.view) {
            self.push_key(index, &write);
        } else {
            self.keep(index, write);
        }
    }

    #[inline]
    fn keep(&mut self, index: IndexName, write: Write) {
        let weight = size_of::<(IndexName, Write)>() + write.weight();
        self.row_bytes += weight;
        self.archived_bytes += if self.archives.contains(&write.view) { weight } else { 0 };
        self.writes.push((index, write));
    }

    fn push_key(&mut self, index: IndexName, write: &Write) {
        self.stale.entry((write.view, index)).or_default().add(&write.key, 0, write.deletions());
    }

    fn take_writes(&mut self) -> Vec<(IndexName, Write)> {
        (self.row_bytes, self.archived_bytes) = (0, 0);
        std::mem::take(&mut self.writes)
    }

    /// Keeps each document's last write, in its place.
    fn squash(&mut self) {
        let (mut newest, mut kept) = (HashMap::<_, usize>::default(), Vec::<(IndexName, Write)>::new());
        for (index, write) in self.take_writes().into_iter().rev() {
            let place = *newest.entry((write.view, index.clone(), write.key.clone())).or_insert(kept.len());
            match kept.get_mut(place) {
                Some((_, newer)) => newer.supersede(&write),
                None => kept.push((index, write)),
            }
        }
        kept.into_iter().rev().for_each(|(index, write)| self.keep(index, write));
        self.squashed = self.writes.len();
    }

    fn drop_view(&mut self, view: ViewId) {
        let others = self.take_writes().into_iter().filter(|(_, write)| write.view != view);
        others.for_each(|(index, write)| self.keep(index, write));
        self.stale.retain(|(other, _), _| *other != view);
        self.dropped.insert(view);
        self.needs_backfill(view);
    }
}
