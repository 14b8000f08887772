//! Merges rows that were read from MySQL, without locks, into the stream.
//!
//! 1. With the stream at P, start noting the documents that it touches.
//! 2. Wait until a SELECT sees P. The binlog is written before a commit shows, so "position, then SELECT" is not enough.
//! 3. Read the rows, then the head of the binlog, H. The rows are from some moment between P and H.
//! 4. When the stream reaches H, a document that it has not touched is the same at H as when it was read, so its row is
//!    queued as if it came from the binlog there. A touched one already has a state that is at least as new.
//!
//! The engine does steps 1 and 4. The caller does steps 2 and 3, and waits for H.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use slotmap::SlotMap;

use super::key_map::KeyMap;
use super::queue::Line;
use super::space::Space;
use super::stale::StaleKeys;
use super::{Engine, Owner, Place, SchemaState, SpaceId, Transaction, ViewId, Window, Write};
use crate::document::{Change, Key, Plan};
use crate::state::{BackfillProgress, Cleanup};

slotmap::new_key_type! { pub struct WatchId; }

pub type Watches = SlotMap<WatchId, Watch>;

/// What happened to a document during a read. The greatest counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Touch {
    /// It changed, and will be read again. Nothing newer has been queued, so what was read is still a step forward.
    Stale,
    /// Another read has queued it, and which of the two is newer is not known.
    Read,
    Streamed,
}

/// A read that is under way. Dropping it abandons it.
pub struct Read {
    /// The point P.
    pub start: Place,
    watch: WatchId,
    _alive: Arc<()>,
}

/// A read of stale keys, from every table that can have them.
pub struct KeyRead {
    pub read: Read,
    pub keys: Vec<Key>,
    pub tables: Vec<Owner>,
    space: SpaceId,
}

pub struct Watch {
    alive: Weak<()>,
    views: Vec<ViewId>,
    /// The window that was open at P.
    window: Window,
    state: WatchState,
    /// Whether rows have changed since P in ways that the binlog does not spell out.
    has_unlogged_change: bool,
    touched: BTreeMap<SpaceId, KeyMap<Touch>>,
    bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum WatchState {
    /// A document that is untouched and written equals its row.
    Exact,
    /// Rows can be admitted, but some may differ from their documents until a backfill has run.
    AwaitsBackfill,
    /// The read must be made again.
    Invalid,
}

/// The documents that have changed since a read began.
pub struct Touched(Vec<(Key, Arc<str>, KeyMap<Touch>)>);

impl Touched {
    pub fn has_key(&self, index: &str, plan: &Plan, key: &str) -> bool {
        self.of(index, plan).any(|keys| keys.get(key).is_some())
    }

    /// The ids of keys that are not numbers. Only such a key can have a hash as its id.
    pub fn text_ids<'a>(&'a self, index: &'a str, plan: &'a Plan) -> impl Iterator<Item = String> {
        self.of(index, plan).flat_map(KeyMap::texts).map(|key| plan.id(key))
    }

    fn of<'a>(&'a self, index: &'a str, plan: &'a Plan) -> impl Iterator<Item = &'a KeyMap<Touch>> {
        self.0.iter().filter(move |(name, head, _)| name == index && **head == *plan.id_head()).map(|(.., keys)| keys)
    }
}

impl Engine {
    /// Step 1, for the documents that these views can write. Returns the plan of each that has a verified one.
    pub fn begin_read(&mut self, views: &[ViewId]) -> (Read, BTreeMap<ViewId, Arc<Plan>>) {
        let chosen = Vec::from_iter(views.iter().filter_map(|&id| self.views.get(id)));
        let plans = chosen.iter().filter_map(|view| Some((view.id(), view.verified_plan()?.clone()))).collect();
        // A paused view cannot finish its backfill, and `verify` is to show what it lacks.
        let awaits = chosen.iter().any(|view| view.backfill.oldest_window().is_some() && self.can_be_read(view));
        let state = if awaits { WatchState::AwaitsBackfill } else { WatchState::Exact };
        let watched = self.ids(|other| chosen.iter().any(|view| view.shares_documents_with(other)));
        let (alive, window) = (Arc::new(()), self.windows.open());
        let (views, touched) = (watched.clone(), BTreeMap::new());
        let watch = self.watches.insert(Watch {
            alive: Arc::downgrade(&alive),
            views,
            window,
            state,
            has_unlogged_change: false,
            touched,
            bytes: 0,
        });
        watched.into_iter().for_each(|view| self.views[view].watches.push(watch));
        (Read { start: self.place(), watch, _alive: alive }, plans)
    }

    /// Step 4, for rows of one view. Returns false, having queued nothing, if the read must be made again.
    ///
    /// With `progress`, they are a chunk of that backfill.
    pub fn admit_rows(
        &mut self,
        read: Read,
        view: ViewId,
        rows: Vec<Change>,
        progress: Option<BackfillProgress>,
    ) -> bool {
        let is_current = progress.as_ref().is_none_or(|to| self.running_backfill(view, to.version).is_some());
        let Some(watch) = self.end_watch(read.watch).filter(|_| is_current) else { return false };
        if let Some(progress) = progress {
            self.counts.rows_copied += rows.len() as u64;
            self.views[view].backfill.advance(progress);
            self.save_view(view);
        }
        // A row that the filter rejects is left to the clean-up, which deletes only what we wrote.
        for change in rows.into_iter().filter(|change| change.row.is_some()) {
            Write::split(view, change, |index, write| {
                let space = self.space_of(view, index.as_deref());
                self.admit(&watch, space, write, self.windows.open());
            });
        }
        self.wake.writer = true;
        true
    }

    /// Step 4, for the changes that these views had in a span of the binlog that ends where the read began.
    pub fn admit_replay(&mut self, read: Read, views: &[ViewId], mut span: Transaction) {
        let Some(watch) = self.end_watch(read.watch) else {
            return views.iter().for_each(|&view| self.request_backfill(view, Cleanup::All));
        };
        span.backfills.iter().for_each(|&view| self.request_backfill(view, Cleanup::All));
        let (window, has_room) = (self.windows.open(), self.has_room_in(Line::Backlog));
        span.stale.retain(|(view, _), _| !span.backfills.contains(view));
        // An archive's keys go first, so that its images of the same rows, which are older, are left out.
        for ((view, index), keys) in
            Vec::from_iter(span.stale.extract_if(.., |(view, _), _| self.views[*view].is_archive()))
        {
            let space = self.space_of(view, index.as_deref());
            keys.for_each(|key, deletions| {
                if !self.is_newer_in_archive(&watch, space, &key) {
                    self.mark_stale(space, view, &key, window, deletions);
                }
            });
        }
        span.writes.retain(|(index, write)| {
            let space = self.space_of(write.view, index.as_deref());
            !span.backfills.contains(&write.view) && !self.is_newer_in_archive(&watch, space, &write.key)
        });
        for (index, write) in span.writes.drain(..) {
            let space = self.space_of(write.view, index.as_deref());
            // Outside the span, a table that shares the id may have taken the document over or given it up. An archive
            // needs the images of deleted rows, so it takes them if the span has the changes of all those tables.
            let is_in_span = |view: &ViewId| views.contains(view) && !span.backfills.contains(view);
            let Space { views: sharing, is_archive, .. } = &self.spaces[space];
            let may_be_anothers = sharing.len() > 1 && !(*is_archive && sharing.iter().all(is_in_span));

            if !may_be_anothers && self.can_queue(space, &write, has_room) {
                self.admit(&watch, space, write, window);
            } else {
                self.mark_stale(space, write.view, &write.key, window, write.deletions());
            }
        }
        self.take_in_keys(&mut span);
        self.wake.writer = true;
    }

    /// None if a difference between an untouched document and its row would prove nothing.
    pub fn touched(&self, read: &Read) -> Option<Touched> {
        let watch = self.watches.get(read.watch).filter(|watch| watch.state == WatchState::Exact)?;
        let spaces = watch.touched.iter().filter_map(|(&space, keys)| Some((self.spaces.get(space)?, keys)));
        Some(Touched(spaces.map(|(space, keys)| (space.index.clone(), space.id_head.clone(), keys.clone())).collect()))
    }

    /// The key spaces whose stale keys can be read now.
    pub fn key_reads_due(&self) -> impl Iterator<Item = SpaceId> {
        self.spaces.iter().filter(|(_, space)| self.can_read_keys(space)).map(|(id, _)| id)
    }

    /// Step 1, for up to `most` stale keys. None if there is nothing to read now.
    pub fn begin_key_read(&mut self, space: SpaceId, most: usize) -> Option<KeyRead> {
        let open_window = self.windows.open();
        self.read_keys(space, |stale| stale.next(most, open_window))
    }

    pub(super) fn read_keys(
        &mut self,
        space: SpaceId,
        choose: impl FnOnce(&mut StaleKeys) -> Vec<Key>,
    ) -> Option<KeyRead> {
        let views = self.spaces.get(space).filter(|space| self.can_read_keys(space))?.views.clone();
        if views.iter().all(|&view| self.views[view].verified_plan().is_none()) {
            // Each of them has asked for a backfill, for when it can be read again.
            self.discard(space);
            return None;
        }
        let keys = self.spaces.update(space, |space| choose(&mut space.stale));
        let tables = views.iter().map(|&view| Owner::new(&self.views[view])).collect();
        Some(KeyRead { read: self.begin_read(&views[..1]).0, keys, tables, space })
    }

    /// Step 4, for stale keys. Unless the read is `complete`, a key with no row in `found` may still have one.
    pub fn admit_keys(&mut self, read: KeyRead, found: Vec<(ViewId, Change)>, complete: bool) {
        let KeyRead { read, keys, space, .. } = read;
        self.counts.rows_reread += found.len() as u64;
        let Some(watch) = self.end_watch(read.watch) else { return };
        let can_write = |view: &ViewId| self.views[*view].verified_plan().is_some();
        let Some(writer) = self.spaces[space].views.iter().copied().find(can_write) else { return };
        // None stands for a row of a halted table, whose document is left as it is.
        let mut rows = HashMap::<Key, Option<Write>>::default();
        for (view, change) in found {
            Write::split(view, change, |index, write| {
                let rank = |row: &Option<Write>| row.as_ref().map_or(1, |write| 2 * u8::from(write.row.is_some()));
                let is_here = index.is_none_or(|index| index == self.spaces[space].index);
                let (key, row) = (write.key.clone(), can_write(&view).then_some(write));
                if is_here && rows.get(&key).is_none_or(|known| rank(known) < rank(&row)) {
                    rows.insert(key, row);
                }
            });
        }
        for key in keys {
            let row = rows.remove(&key);
            if complete || matches!(&row, Some(Some(write)) if write.row.is_some()) {
                self.admit_key(&watch, space, writer, key, row);
            }
        }
        (self.wake.writer, self.wake.waiters) = (true, true);
    }

    fn admit_key(&mut self, watch: &Watch, id: SpaceId, writer: ViewId, key: Key, found: Option<Option<Write>>) {
        let has_row = matches!(&found, Some(Some(write)) if write.row.is_some());
        // "No row" is not a step forward if the row may have moved between two tables while they were asked in turn.
        let changed_again = match watch.touch_of(id, &key) {
            None if !has_row && watch.has_unlogged_change && self.spaces[id].is_shared() => return,
            None => false,
            Some(Touch::Stale) if has_row => true,
            Some(_) => return,
        };
        let Some(stale) = self.spaces.update(id, |space| space.stale.remove(&key)) else { return };
        let space = &self.spaces[id];
        let is_routed = space.views.iter().all(|&view| self.views[view].spec.rule.routing.is_some());
        let write = found.unwrap_or_else(|| {
            // Without a logged delete, an archive keeps the document, and a routed one cannot be addressed.
            let unlogged = (!space.is_archive && !is_routed).then_some(None);
            // An archive may already have a state from after an earlier delete, on the same shard.
            let logged = stale.deletions.first().filter(|_| !space.is_archive || stale.ends_deleted).cloned();
            logged.or(unlogged).map(|routing| Write::new(writer, key.clone(), None, routing))
        });
        match write {
            Some(mut write) => {
                stale.deletions.iter().for_each(|routing| write.vacate(routing.clone()));
                self.enqueue(id, write, stale.window, Line::Read);
            }
            None => {
                self.clear_letter(id, &key);
                // Only the backfill for whatever removed the row can find its document.
                for &view in self.spaces[id].views.iter().filter(|_| !self.spaces[id].is_archive) {
                    self.views[view].backfill.cover(Some(stale.window));
                }
            }
        }
        if changed_again {
            // In a newer window, so that a row which changes without pause does not hold the checkpoint.
            self.spaces.update(id, |space| {
                space.stale.add(&key, watch.window.max(stale.window), stale.deletions);
                space.stale.note_last(&key, stale.ends_deleted);
            });
        }
    }

    fn admit(&mut self, watch: &Watch, space: SpaceId, write: Write, window: Window) {
        match watch.touch_of(space, &write.key) {
            None => self.enqueue(space, write, window, Line::Read),
            Some(Touch::Streamed) if write.vacated().is_empty() && write.row.is_some() => {}
            Some(_) if self.spaces[space].is_archive => {}
            Some(_) => self.mark_stale(space, write.view, &write.key, window, write.deletions()),
        }
    }

    /// Reading such a row again would withdraw its waiting write, which is all that is left of it if it has been deleted.
    fn is_newer_in_archive(&self, watch: &Watch, space: SpaceId, key: &str) -> bool {
        let Space { is_archive, queue, stale, .. } = &self.spaces[space];
        *is_archive && (watch.touch_of(space, key).is_some() || queue.has_waiting(key) || stale.contains(key))
    }

    /// Whether rows of the view can be read now. None while it has too many queued, and false if it cannot be read.
    pub fn has_room_for_rows(&self, view: ViewId) -> Option<bool> {
        let Some(view) = self.views.get(view).filter(|view| self.can_be_read(view)) else { return Some(false) };
        self.has_room_for(self.spaces.of(view)).then_some(true)
    }

    /// The same for the stale keys of a key space.
    pub fn has_room_for_keys_of(&self, space: SpaceId) -> Option<bool> {
        let Some(space) = self.spaces.get(space).filter(|space| self.can_read_keys(space)) else { return Some(false) };
        self.has_room_for([space]).then_some(true)
    }

    /// Reads stay a little ahead of the index, and no more.
    fn has_room_for<'a>(&self, spaces: impl IntoIterator<Item = &'a Space>) -> bool {
        let (mut read, mut queued) = (0, 0);
        for Space { queue, .. } in spaces {
            (read, queued) = (read + queue.ready_bytes(Line::Read), queued + queue.bytes());
        }
        // The memory may be full of rows for an index that is paused.
        read <= self.requests.bytes && (self.spaces.usage().rows <= self.budget.rows || queued == 0)
    }

    fn can_read_keys(&self, space: &Space) -> bool {
        space.stale.len() > 0
            && space.pause.is_none()
            && self.stream.hold.is_none()
            && space.views.iter().all(|&view| !matches!(self.views[view].schema, SchemaState::Unverified))
    }

    #[inline]
    pub(super) fn touch(&mut self, view: ViewId, space: SpaceId, key: &str, touch: Touch) {
        for &id in &self.views[view].watches {
            let watch = &mut self.watches[id];
            if watch.state != WatchState::Invalid {
                let keys = watch.touched.entry(space).or_default();
                if keys.get(key) < Some(touch) {
                    let before = keys.bytes();
                    keys.insert(key, touch);
                    watch.bytes = watch.bytes + keys.bytes() - before;
                }
                if watch.bytes > self.budget.chunk {
                    watch.invalidate();
                }
            }
        }
    }

    pub(super) fn invalidate_reads(&mut self, view: ViewId) {
        self.views[view].watches.iter().for_each(|&watch| self.watches[watch].invalidate());
    }

    /// The view's table has changed, and the binlog does not say which rows.
    pub(super) fn note_unlogged_change(&mut self, view: ViewId) {
        for &watch in &self.views[view].watches {
            let Watch { state, has_unlogged_change, .. } = &mut self.watches[watch];
            *has_unlogged_change = true;
            *state = if *state == WatchState::Exact { WatchState::AwaitsBackfill } else { *state };
        }
    }

    pub(super) fn forget_abandoned_reads(&mut self) {
        let abandoned = self.watches.iter().filter(|(_, watch)| watch.alive.strong_count() == 0);
        for watch in Vec::from_iter(abandoned.map(|(id, _)| id)) {
            self.end_watch(watch);
        }
    }

    /// None if the read can no longer be trusted.
    fn end_watch(&mut self, id: WatchId) -> Option<Watch> {
        let watch = self.watches.remove(id)?;
        for &view in &watch.views {
            self.views.get_mut(view).into_iter().for_each(|view| view.watches.retain(|&other| other != id));
        }
        Some(watch).filter(|watch| watch.state != WatchState::Invalid && !watch.views.is_empty())
    }
}

impl Watch {
    fn touch_of(&self, space: SpaceId, key: &str) -> Option<Touch> {
        self.touched.get(&space)?.get(key)
    }

    fn invalidate(&mut self) {
        (self.state, self.touched) = (WatchState::Invalid, BTreeMap::new());
    }
}
