//! Dead letters: rows that the index refused. A letter is stored no later than the checkpoint that passes its row.

use std::collections::HashMap;

use super::queue::Taken;
use super::{Engine, SpaceId, View, ViewId, Write};
use crate::fault::Fault;
use crate::state::{Cleanup, DeadLetter, put};

/// An index pauses rather than refuse more rows than this beyond those it accepts, or the store hold more letters.
const MOST_REFUSALS: u32 = 1000;
const MOST_LETTERS: usize = 10_000;
const LETTERS_LOGGED: usize = 5;

pub struct Letter {
    pub view: ViewId,
    pub record: DeadLetter,
}

impl Engine {
    pub fn dead_letters(&self) -> impl Iterator<Item = &DeadLetter> {
        self.spaces.iter().flat_map(|(_, space)| space.letters.values().map(|letter| &letter.record))
    }

    /// Has the rows of the views' letters read again. Returns their number.
    pub fn retry_letters(&mut self, which: impl Fn(&View) -> bool) -> usize {
        let mut count = 0;
        for view in self.forgive(which) {
            for (space, key) in self.letters_of(view, |_| true) {
                count += 1;
                if self.spaces[space].index.contains('*') {
                    // It does not say which dated index refused the row.
                    self.request_backfill(view, Cleanup::All);
                } else {
                    self.mark_stale(space, view, &key, self.windows.open(), []);
                }
            }
        }
        count
    }

    /// Returns their number.
    pub fn drop_letters(&mut self, which: impl Fn(&View) -> bool) -> usize {
        self.forgive(which).into_iter().map(|view| self.clear_letters(view, |_| true)).sum()
    }

    /// Gives views that were paused for refusals a new chance, and returns all the chosen ones.
    fn forgive(&mut self, which: impl Fn(&View) -> bool) -> Vec<ViewId> {
        let views = self.ids(which);
        for &view in &views {
            self.views[view].tally.refusals = 0;
            for &space in self.views[view].spaces.values() {
                self.spaces.update(space, |space| space.try_again(self.now.instant));
            }
        }
        (self.wake.writer, self.wake.waiters) = (true, true);
        views
    }

    pub(super) fn load_letters(&mut self, letters: Vec<DeadLetter>) {
        let views: HashMap<String, ViewId> = self.views().map(|view| (view.record().name(), view.id())).collect();
        for record in letters {
            match views.get(&record.view) {
                Some(&view) => {
                    let space = self.space_of(view, record.dated_index.as_deref());
                    self.keep_letter(space, Letter { view, record });
                }
                None => self.windows.record((record.name(), None)),
            }
        }
        self.unsaved.retain(|_, record| record.is_none());
    }

    /// False if there are too many, and the index must pause instead.
    pub(super) fn file_letter(
        &mut self,
        space: SpaceId,
        taken: &Taken,
        fault: &Fault,
        reason: &str,
        version: u64,
    ) -> bool {
        let Write { view: id, key, .. } = &taken.write;
        let Some(view) = self.views.get(*id) else { return true };
        let is_new = !self.spaces[space].letters.contains_key(key);
        if is_new
            && (view.tally.refusals >= MOST_REFUSALS
                || self.views().map(View::dead_letters).sum::<usize>() >= MOST_LETTERS)
        {
            return false;
        }
        if is_new && view.tally.letters < LETTERS_LOGGED {
            tracing::warn!("{}: the index refused the row {key:?}: {fault}", view.table());
        }
        let record = DeadLetter {
            view: view.record().name(),
            table: view.table().to_string(),
            index: view.index().into(),
            dated_index: view.space.is_none().then(|| self.spaces[space].index.clone()),
            key: key.clone(),
            error: fault.cause.clone(),
            reason: reason.into(),
            position: self.windows.end_of(taken.window).unwrap_or(&self.stream.position).point.to_string(),
            version,
        };
        self.views[*id].tally.refusals += u32::from(is_new);
        self.keep_letter(space, Letter { view: *id, record });
        true
    }

    /// A later write of the document was accepted.
    #[inline]
    pub(super) fn clear_letter_of(&mut self, space: SpaceId, write: &Write) {
        if !self.spaces[space].letters.is_empty() {
            self.clear_letter(space, &write.key);
        }
        // Letters of earlier releases do not name their dated index, and are kept under the pattern.
        let dated = self.views.get(write.view).filter(|view| view.tally.letters > 0 && view.space.is_none());
        if let Some(&unnamed) = dated.and_then(|view| view.spaces.get(view.index())) {
            self.clear_letter(unnamed, &write.key);
        }
    }

    pub(super) fn clear_letter(&mut self, space: SpaceId, key: &str) {
        if let Some(letter) = self.spaces.update(space, |space| space.letters.remove(key)) {
            self.views[letter.view].tally.letters -= 1;
            self.unsaved.insert(letter.record.name(), None);
        }
    }

    /// Returns their number.
    pub(super) fn clear_letters(&mut self, view: ViewId, which: impl Fn(&DeadLetter) -> bool) -> usize {
        let letters = self.letters_of(view, which);
        letters.iter().for_each(|(space, key)| self.clear_letter(*space, key));
        letters.len()
    }

    /// Call after the view has got another name in the store.
    pub(super) fn rename_letters(&mut self, view: ViewId) {
        let name = self.views[view].record().name();
        for (space, key) in self.letters_of(view, |_| true) {
            let record = DeadLetter { view: name.clone(), ..self.spaces[space].letters[&key].record.clone() };
            self.keep_letter(space, Letter { view, record });
        }
    }

    fn keep_letter(&mut self, space: SpaceId, letter: Letter) {
        self.clear_letter(space, &letter.record.key);
        self.views[letter.view].tally.letters += 1;
        self.unsaved.extend([put(letter.record.name(), &letter.record)]);
        self.spaces.update(space, |space| space.letters.insert(letter.record.key.clone(), letter));
    }

    pub(super) fn letters_of(
        &self,
        view: ViewId,
        which: impl Fn(&DeadLetter) -> bool,
    ) -> Vec<(SpaceId, crate::document::Key)> {
        let spaces = self.views[view].spaces.values();
        let letters = spaces.flat_map(|&space| self.spaces[space].letters.values().map(move |letter| (space, letter)));
        let chosen = letters.filter(|(_, letter)| letter.view == view && which(&letter.record));
        chosen.map(|(space, letter)| (space, letter.record.key.clone())).collect()
    }
}
