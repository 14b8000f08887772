//! A key space is a set of documents in which a key names one document: those of one index whose ids start alike.
//!
//! Order is kept by key space and not by table, because the index orders writes by document. With `unique_keys`, ids do
//! not include the table name, so several tables share one key space.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Index;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slotmap::SlotMap;

use super::letters::Letter;
use super::queue::{Line, Queue};
use super::stale::StaleKeys;
use super::{Engine, View, ViewId, Window};
use crate::document::Key;

slotmap::new_key_type! { pub struct SpaceId; }

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub struct Space {
    /// As readers name it.
    pub index: Key,
    pub id_head: Arc<str>,
    /// The views that can write to it. Never empty.
    pub views: Vec<ViewId>,
    pub is_archive: bool,
    pub queue: Queue,
    pub stale: StaleKeys,
    pub letters: BTreeMap<Key, Letter>,
    pub pause: Option<Pause>,
    /// The line that the last request took from first.
    pub last_line: Line,
    has_turn: bool,
}

/// Ends with a request that gets through.
pub struct Pause {
    pub cause: PauseCause,
    pub reason: String,
    pub retry_at: Instant,
    delay: Duration,
}

#[derive(Clone, Copy, PartialEq)]
pub enum PauseCause {
    /// The index is blocked, closed or missing, which can pass.
    Index,
    /// The index refuses nearly every row, which waiting will not change.
    Refusals,
}

impl Space {
    pub fn is_shared(&self) -> bool {
        self.views.len() > 1
    }

    pub fn is_refusing(&self) -> bool {
        self.pause.as_ref().is_some_and(|pause| pause.cause == PauseCause::Refusals)
    }

    pub fn oldest_window(&self) -> Option<Window> {
        self.queue.oldest_window().into_iter().chain(self.stale.oldest_window()).min()
    }

    /// The delay doubles for as long as no write gets through.
    pub fn pause(&mut self, cause: PauseCause, reason: String, some_written: bool, now: Instant) {
        let earlier = self.pause.as_ref().filter(|_| !some_written);
        let delay = earlier.map_or(SHORTEST_PAUSE, |pause| (pause.delay * 2).min(LONGEST_PAUSE));
        if self.pause.as_ref().is_none_or(|pause| pause.reason != reason) {
            tracing::warn!("writing to {} is paused: {reason}", self.index.escape_debug());
        }
        self.pause = Some(Pause { cause, reason, retry_at: now + delay, delay });
    }

    /// The refused rows may have been corrected, so the next request decides anew.
    pub fn try_again(&mut self, now: Instant) {
        if let Some(pause) = self.pause.as_mut().filter(|pause| pause.cause == PauseCause::Refusals) {
            (pause.cause, pause.retry_at) = (PauseCause::Index, now);
        }
    }

    #[inline]
    fn usage(&self) -> Usage {
        let (rows, live) = (self.queue.bytes(), self.queue.ready(Line::Live));
        let ready = live + self.queue.ready(Line::Backlog) + self.queue.ready(Line::Read);
        Usage { rows, archived: if self.is_archive { rows } else { 0 }, keys: self.stale.bytes(), ready, live }
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    /// Bytes of all queues, and of the queues of archives.
    pub rows: usize,
    pub archived: usize,
    /// Bytes of stale keys.
    pub keys: usize,
    /// Writes that could be handed out if nothing were paused, and the live ones among them.
    pub ready: usize,
    pub live: usize,
}

impl Usage {
    #[inline]
    fn replace(&mut self, before: Self, after: Self) {
        self.rows = self.rows + after.rows - before.rows;
        self.archived = self.archived + after.archived - before.archived;
        self.keys = self.keys + after.keys - before.keys;
        self.ready = self.ready + after.ready - before.ready;
        self.live = self.live + after.live - before.live;
    }
}

#[derive(Default)]
pub struct Spaces {
    all: SlotMap<SpaceId, Space>,
    /// The spaces that may have something to hand out, each once.
    turns: VecDeque<SpaceId>,
    usage: Usage,
}

impl Spaces {
    pub fn usage(&self) -> Usage {
        self.usage
    }

    pub fn get(&self, id: SpaceId) -> Option<&Space> {
        self.all.get(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (SpaceId, &Space)> {
        self.all.iter()
    }

    pub fn ids(&self, wanted: impl Fn(&Space) -> bool) -> Vec<SpaceId> {
        self.iter().filter(|(_, space)| wanted(space)).map(|(id, _)| id).collect()
    }

    pub fn of<'a>(&'a self, view: &'a View) -> impl Iterator<Item = &'a Space> {
        view.spaces.values().map(|&id| &self.all[id])
    }

    /// The only way to change a space, so that the totals stay right.
    #[inline]
    pub fn update<T>(&mut self, id: SpaceId, change: impl FnOnce(&mut Space) -> T) -> T {
        let space = &mut self.all[id];
        let before = space.usage();
        let result = change(space);
        let after = space.usage();
        self.usage.replace(before, after);
        if after.ready > 0 && !std::mem::replace(&mut space.has_turn, true) {
            self.turns.push_back(id);
        }
        result
    }

    /// Offers each space that has writes its turn, until `serve` returns false. Those served go to the back.
    pub fn serve(&mut self, mut serve: impl FnMut(SpaceId, &mut Space) -> bool) {
        for _ in 0..self.turns.len() {
            let Some(id) = self.turns.pop_front().filter(|&id| self.all.contains_key(id)) else { continue };
            let goes_on = self.update(id, |space| {
                space.has_turn = false;
                serve(id, space)
            });
            if !goes_on {
                break;
            }
        }
    }

    fn remove(&mut self, id: SpaceId) -> Option<Space> {
        self.all.remove(id).inspect(|space| self.usage.replace(space.usage(), Usage::default()))
    }
}

impl Index<SpaceId> for Spaces {
    type Output = Space;

    fn index(&self, id: SpaceId) -> &Space {
        &self.all[id]
    }
}

impl Engine {
    /// The key space of the view's documents in `index`, which is None unless rows name the index.
    #[inline]
    pub(super) fn space_of(&mut self, id: ViewId, index: Option<&str>) -> SpaceId {
        let view = &self.views[id];
        match (index, view.space) {
            (None, Some(space)) => space,
            _ => {
                let index = index.unwrap_or(view.index());
                view.spaces
                    .get(index)
                    .copied()
                    .ok_or_else(|| Key::from(index))
                    .unwrap_or_else(|index| self.add_space(id, index))
            }
        }
    }

    fn add_space(&mut self, id: ViewId, index: Key) -> SpaceId {
        let view = &self.views[id];
        let (id_head, live) = (view.spec.id_head.clone(), view.is_live());
        let views = self.ids(|other| other.id() == id || (other.spec.id_head == id_head && other.feeds(&index, live)));
        let space = self.spaces.all.insert(Space {
            index: index.clone(),
            id_head,
            views: views.clone(),
            is_archive: view.is_archive(),
            queue: Queue::default(),
            stale: StaleKeys::default(),
            letters: BTreeMap::new(),
            pause: None,
            last_line: Line::Read,
            has_turn: false,
        });
        for view in views {
            self.views[view].spaces.insert(index.clone(), space);
        }
        space
    }

    /// Adds a new view to the key spaces that it shares with others.
    pub(super) fn join_spaces(&mut self, id: ViewId) {
        let view = &self.views[id];
        let shared = self.spaces.ids(|space| {
            space.id_head == view.spec.id_head && view.feeds(&space.index, self.views[space.views[0]].is_live())
        });
        for space in shared {
            self.spaces.update(space, |space| space.views.push(id));
            self.views[id].spaces.insert(self.spaces[space].index.clone(), space);
        }
        if !self.views[id].index().contains('*') {
            self.views[id].space = Some(self.space_of(id, None));
        }
    }

    /// Takes a view out of its key spaces. One that no view is left in goes, with all that it holds.
    pub(super) fn leave_spaces(&mut self, id: ViewId) {
        for space in std::mem::take(&mut self.views[id].spaces).into_values() {
            if self.spaces[space].is_shared() {
                self.spaces.update(space, |space| {
                    space.views.retain(|&view| view != id);
                    space.withdraw_to_stale();
                });
            } else {
                self.spaces.remove(space);
            }
        }
    }

    /// Rows can name any number of indices, so the key spaces of dated indices are kept only while they are in use.
    pub(super) fn forget_idle_spaces(&mut self) {
        let is_idle = |space: &Space| {
            space.oldest_window().is_none()
                && space.letters.is_empty()
                && space
                    .views
                    .iter()
                    .all(|&view| self.views[view].space.is_none() && self.views[view].watches.is_empty())
        };
        for id in self.spaces.ids(is_idle) {
            let Some(space) = self.spaces.remove(id) else { continue };
            for view in space.views {
                self.views[view].spaces.remove(&space.index);
            }
        }
    }

    /// The views that can write the same documents as this one, itself included.
    pub(super) fn siblings(&self, id: ViewId) -> Vec<ViewId> {
        self.ids(|other| other.shares_documents_with(&self.views[id]))
    }
}

impl Space {
    /// Keeps only the keys of the waiting writes.
    pub fn withdraw_to_stale(&mut self) {
        self.queue.withdraw_all(|write, window| {
            self.stale.add_write(&write, window);
        });
    }
}
