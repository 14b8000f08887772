//! Writes chosen documents ahead of the backlog, for somebody who waits for those alone.

use super::queue::Line;
use super::reads::Touch;
use super::write::Routing;
use super::{Engine, KeyRead, Paused, SchemaState, SpaceId, ViewId, Window};
use crate::document::Key;

const KEYS_IN_A_READ: usize = 2000;

/// A document of one view.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Document {
    /// None unless rows name the index.
    pub index: Option<Key>,
    pub key: Key,
    /// Set if the index was seen to have it, written by us.
    pub found_under: Option<Routing>,
}

/// Documents that still lack a change from a window or before.
pub struct Awaited {
    documents: Vec<(SpaceId, Key)>,
    window: Window,
    paused: Paused,
}

pub enum Step {
    /// The caller must read these stale keys.
    Read(Box<KeyRead>),
    Done,
}

impl Engine {
    /// Whether the view's design is settled up to that window, and nothing that it has queued predates a statement.
    ///
    /// Until then, a document that is in no scope now could still be given a state that puts it in one.
    pub fn can_expedite(&self, id: ViewId, window: Window) -> bool {
        let Some(view) = self.views.get(id) else { return true };
        let is_settled = match view.schema {
            SchemaState::Unverified => false,
            SchemaState::Rechecking(cause) => cause > window,
            _ => true,
        };
        let statement = view.backfill.newest_request().map(|last| last.min(window));
        is_settled
            && self.stream.hold.is_none()
            && statement.is_none_or(|last| self.is_drained(|view| view.id() == id, last))
    }

    /// Begins to wait for the view's documents that are in flight in an outdated state. No search can find those.
    pub fn await_overtaken(&self, id: ViewId, window: Window, paused: Paused) -> Awaited {
        let spaces = self.views.get(id).into_iter().flat_map(|view| view.spaces.values().copied());
        let documents =
            spaces.flat_map(|space| self.spaces[space].queue.overtaken().map(move |key| (space, key.clone())));
        Awaited { documents: documents.collect(), window, paused }
    }

    /// Adds documents to wait for. While a backfill is owed to them, their rows are read at once.
    pub fn await_documents(&mut self, id: ViewId, documents: &[Document], awaited: &mut Awaited) {
        let Some(view) = self.views.get(id) else { return };
        let (is_owed, is_archive) =
            (view.backfill.oldest_window().is_some_and(|first| first <= awaited.window), view.is_archive());
        for Document { index, key, found_under } in documents {
            let space = self.space_of(id, index.as_deref());
            if is_owed {
                self.touch(id, space, key, Touch::Stale);
                let deletion = found_under.clone().filter(|_| !is_archive);
                self.spaces.update(space, |space| space.stale.add(key, awaited.window, deletion));
            }
            awaited.documents.push((space, key.clone()));
        }
    }

    /// Moves the awaited documents to the live line. None while there is nothing to do but wait for the index.
    pub fn expedite(&mut self, awaited: &mut Awaited) -> Option<Step> {
        let Awaited { window, paused, .. } = *awaited;
        let is_due = |debt: Option<Window>| debt.is_some_and(|debt| debt <= window);
        awaited.documents.retain(|(id, key)| {
            let Some(space) = self.spaces.get(*id).filter(|space| !paused.gives_up_on(space)) else { return false };
            let (is_queued, is_stale) = (is_due(space.queue.window_of(key)), is_due(space.stale.window_of(key)));
            if is_queued {
                self.wake.writer |= self.spaces.update(*id, |space| space.queue.move_to(Line::Live, key));
            }
            is_queued || is_stale
        });
        if awaited.documents.is_empty() {
            return Some(Step::Done);
        }
        let is_stale = |(space, key): &&(SpaceId, Key)| is_due(self.spaces[*space].stale.window_of(key));
        let mut stale = awaited.documents.iter().filter(is_stale).peekable();
        let space = stale.peek()?.0;
        let keys =
            stale.filter(|(other, _)| *other == space).map(|(_, key)| key.clone()).take(KEYS_IN_A_READ).collect();
        self.read_keys(space, |_| keys).map(|read| Step::Read(Box::new(read)))
    }

    /// Those of the documents that are dead letters, or are held up by an index that refuses too many rows.
    pub fn refused_among(&self, id: ViewId, documents: &[Document]) -> Vec<Key> {
        let is_refused =
            |document: &&Document| matches!(self.fate(id, document.index.as_deref(), &document.key), Fate::Refused);
        documents.iter().filter(is_refused).map(|document| document.key.clone()).collect()
    }

    /// Why a document may differ from its row.
    pub fn fate(&self, id: ViewId, index: Option<&str>, key: &str) -> Fate {
        let Some(view) = self.views.get(id) else { return Fate::Settled };
        // Letters of earlier releases do not name their dated index, and are kept under the pattern.
        let names = [index, Some(view.index())].into_iter().flatten();
        let spaces = Vec::from_iter(names.filter_map(|name| Some(&self.spaces[*view.spaces.get(name)?])));
        let waiting = spaces.iter().find(|space| space.queue.window_of(key).is_some() || space.stale.contains(key));
        match waiting {
            _ if spaces.iter().any(|space| space.letters.contains_key(key)) => Fate::Refused,
            Some(space) if space.is_refusing() => Fate::Refused,
            Some(_) => Fate::Queued,
            None => Fate::Settled,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fate {
    Settled,
    Queued,
    Refused,
}
