//! A rebuild is a second view of each table, which fills a hidden index and then takes the first one's place.
//!
//! Both views get every change, and the second is stored like any other, so a rebuild outlives a restart.

use super::view::Delivery;
use super::{Engine, View, ViewId, ViewSpec};
use crate::state::Rebuild;

impl Engine {
    /// Gives each table of the index a second view, unless it has one.
    pub fn begin_rebuild(&mut self, index: &str, rebuild: Rebuild) {
        let has_second = |table| self.views().any(|other| !other.is_live() && other.table() == table);
        let lacking = self.views().filter(|view| view.is_live() && view.index() == index && !has_second(view.table()));
        for spec in Vec::from_iter(lacking.map(|view| ViewSpec::clone(&view.spec))) {
            self.add_new_view(spec, Some(rebuild));
        }
    }

    /// Stops or resumes the views' writes.
    pub fn set_frozen(&mut self, which: impl Fn(&View) -> bool, frozen: bool) {
        let delivery = if frozen { Delivery::Frozen } else { Delivery::Open };
        self.views.values_mut().filter(|view| which(view)).for_each(|view| view.delivery = delivery);
        (self.wake.writer, self.wake.waiters) = (true, true);
    }

    pub fn has_writes_in_flight(&self, which: impl Fn(&View) -> bool) -> bool {
        self.views()
            .filter(|view| which(view))
            .any(|view| self.spaces.of(view).any(|space| space.queue.in_flight() > 0))
    }

    /// Forgets the second views of the chosen indices. They must have no writes in flight.
    pub fn abandon_rebuild(&mut self, which: impl Fn(&View) -> bool) {
        self.ids(|view| which(view) && !view.is_live()).into_iter().for_each(|view| self.remove_view(view));
    }

    /// An index that a rebuild had written to is deleted on purpose, or is no longer part of it.
    pub fn forget_index(&mut self, name: &str) {
        self.set_index(name, None);
    }

    /// The readers' aliases have moved. `swapped` has each readers' name, with the new index's name and identity.
    pub fn finish_rebuild(&mut self, which: impl Fn(&View) -> bool, swapped: &[(String, String, String)]) {
        let second = self.ids(|view| which(view) && !view.is_live());
        let is_replaced = |view: &View| second.iter().any(|&other| self.views[other].index() == view.index());
        for first in self.ids(|view| which(view) && view.is_live() && is_replaced(view)) {
            let (table, renamed) = (self.views[first].table().clone(), self.views[first].history.renamed.clone());
            let heirs = self.views.values_mut().filter(|view| *view.table() == table);
            heirs.for_each(|view| view.history.renamed.extend(renamed.iter().cloned()));
            self.remove_view(first);
        }
        for &view in &second {
            self.windows.record((self.views[view].record().update().0, None));
            self.views[view].rebuild = None;
            self.views[view].schema_version += 1;
        }
        for view in second {
            self.rename_letters(view);
            self.restart_backfill(view);
            // Archived documents were carried over as they were, and the old index is kept.
            self.request_redaction(view);
            self.note_written(view);
            self.save_view(view);
        }
        for (name, generation, identity) in swapped {
            self.set_index(generation, None);
            self.set_index(name, Some(identity));
        }
    }

    /// A restart from before a swap has two views that write to the same index, each in its own order. The first ones
    /// fill it again, so the second ones can go.
    pub(super) fn drop_swapped_rebuild(&mut self, index: &str) {
        let Some(identity) = self.indices.get(index) else { return };
        let is_swapped = |view: &&View| match view.rebuild {
            Some(Rebuild::Next { generation, .. }) => {
                view.feeds(index, false) && self.indices.get(&format!("{index}@{generation}")) == Some(identity)
            }
            _ => false,
        };
        let pattern = self.views().find(is_swapped).map(|view| view.index().to_owned());
        pattern.into_iter().for_each(|pattern| self.abandon_rebuild(|view| view.index() == pattern));
    }

    fn remove_view(&mut self, id: ViewId) {
        self.clear_letters(id, |_| true);
        self.invalidate_reads(id);
        let oldest = self.spaces.of(&self.views[id]).filter_map(|space| space.oldest_window()).min();
        // Until its removal is stored, a restart brings the view back, and must find the changes that it had not written.
        oldest.into_iter().for_each(|oldest| self.windows.merge_from(oldest));
        self.leave_spaces(id);
        self.views.remove(id).into_iter().for_each(|view| self.windows.record((view.record().update().0, None)));
        (self.wake.routes, self.wake.waiters) = (true, true);
    }
}
