//! A backfill writes every row of a table again, and then deletes the documents that it did not write.
//!
//! It takes a version once all earlier changes of the table are written. So when its own rows are written, a document of
//! ours with a lower version has no row. Each delete carries that version, so it cannot remove a row written since.

use std::time::Instant;

use super::view::Delivery;
use super::{Access, Engine, SchemaState, View, ViewId, Window};
use crate::state::{BackfillProgress, Cleanup};

pub enum Backfill {
    Idle,
    Requested(Request),
    /// `next` is for what was asked after it began.
    Running {
        progress: BackfillProgress,
        request: Request,
        next: Option<Request>,
    },
}

/// One request, or several merged.
#[derive(Clone, Copy)]
pub struct Request {
    cleanup: Cleanup,
    /// The windows of the oldest and the newest cause.
    first: Window,
    last: Window,
    /// Since when a commit has waited for it. A first copy is not lag.
    lag_since: Option<Instant>,
}

impl Request {
    fn new(cleanup: Cleanup, window: Window) -> Self {
        Self { cleanup, first: window, last: window, lag_since: None }
    }

    fn merge(self, other: Option<Self>) -> Self {
        other.map_or(self, |other| Self {
            cleanup: self.cleanup.max(other.cleanup),
            first: self.first.min(other.first),
            last: self.last.max(other.last),
            lag_since: self.lag_since.into_iter().chain(other.lag_since).min(),
        })
    }
}

impl Backfill {
    pub fn restore(progress: Option<BackfillProgress>, requested: Option<Cleanup>, window: Window) -> Self {
        let next = requested.map(|cleanup| Request::new(cleanup, window));
        match progress {
            Some(progress) => Self::Running { request: Request::new(progress.cleanup, window), progress, next },
            None => next.map_or(Self::Idle, Self::Requested),
        }
    }

    pub fn progress(&self) -> Option<&BackfillProgress> {
        if let Self::Running { progress, .. } = self { Some(progress) } else { None }
    }

    /// The clean-up of the backfill that has yet to begin.
    pub fn requested(&self) -> Option<Cleanup> {
        self.pending().map(|request| request.cleanup)
    }

    /// The window of the oldest change that waits for a backfill.
    pub fn oldest_window(&self) -> Option<Window> {
        self.merged().map(|request| request.first)
    }

    /// The window of the newest cause of the backfill that has yet to begin.
    pub fn newest_request(&self) -> Option<Window> {
        self.pending().map(|request| request.last)
    }

    pub fn lag_since(&self) -> Option<Instant> {
        self.merged()?.lag_since
    }

    pub fn count_in_lag(&mut self, now: Instant) {
        self.pending_mut().into_iter().for_each(|request| _ = request.lag_since.get_or_insert(now));
    }

    /// The requested backfill also stands for changes from this earlier window.
    pub fn cover(&mut self, window: Option<Window>) {
        self.pending_mut()
            .zip(window)
            .into_iter()
            .for_each(|(request, window)| request.first = request.first.min(window));
    }

    pub fn limit_cleanup(&mut self, most: Cleanup) {
        self.restart();
        self.pending_mut().into_iter().for_each(|request| request.cleanup = request.cleanup.min(most));
    }

    fn request(&mut self, new: Request) {
        match self {
            Self::Running { next, .. } => *next = Some(new.merge(*next)),
            _ => *self = Self::Requested(new.merge(self.pending())),
        }
    }

    /// Returns whether one was running.
    fn restart(&mut self) -> bool {
        let was_running = self.progress().is_some();
        *self = self.merged().map_or(Self::Idle, Self::Requested);
        was_running
    }

    /// Only requests up to the `written` window are covered. A later one may follow a change that is still queued.
    fn begin(&mut self, version: u64, written: Window) {
        if let Self::Requested(request) = *self {
            let progress = BackfillProgress { version, cleanup: request.cleanup, cursor: None, rows: 0, copied: false };
            let next = (request.last > written).then_some(Request { first: written + 1, ..request });
            *self = Self::Running { progress, request, next };
        }
    }

    pub(super) fn advance(&mut self, to: BackfillProgress) {
        if let Self::Running { progress, .. } = self {
            *progress = to;
        }
    }

    fn finish(&mut self) {
        *self = self.pending().map_or(Self::Idle, Self::Requested);
    }

    fn merged(&self) -> Option<Request> {
        if let Self::Running { request, next, .. } = self { Some(request.merge(*next)) } else { self.pending() }
    }

    fn pending(&self) -> Option<Request> {
        match *self {
            Self::Idle => None,
            Self::Requested(request) => Some(request),
            Self::Running { next, .. } => next,
        }
    }

    fn pending_mut(&mut self) -> Option<&mut Request> {
        match self {
            Self::Idle => None,
            Self::Requested(request) => Some(request),
            Self::Running { next, .. } => next.as_mut(),
        }
    }
}

impl Engine {
    /// Asks for a backfill that begins after now. Requests merge until one begins.
    pub fn request_backfill(&mut self, id: ViewId, cleanup: Cleanup) {
        if !self.views.contains_key(id) {
            return;
        }
        self.note_unlogged_change(id);
        if self.access == Access::Inspect {
            return;
        }
        let backfill = &mut self.views[id].backfill;
        let before = backfill.requested();
        backfill.request(Request::new(cleanup, self.windows.open()));
        if backfill.requested() != before {
            self.save_view(id);
        }
        if self.stream.hold.is_some() {
            // Before the restart, a backfill may have written newer rows than those held. No event will supersede them.
            for space in Vec::from_iter(self.views[id].spaces.values().copied()) {
                if self.spaces[space].is_shared() {
                    self.spaces.update(space, |space| space.withdraw_to_stale());
                } else if self.spaces[space].oldest_window().is_some() {
                    self.discard(space);
                }
            }
        }
    }

    /// As [`Self::request_backfill`], counted in the lag.
    pub(super) fn backfill_for_commit(&mut self, id: ViewId, cleanup: Cleanup) {
        self.request_backfill(id, cleanup);
        self.views.get_mut(id).into_iter().for_each(|view| view.backfill.count_in_lag(self.now.instant));
    }

    /// Leaves the work of a running backfill to the next one.
    pub(super) fn restart_backfill(&mut self, id: ViewId) {
        self.invalidate_reads(id);
        if self.views[id].backfill.restart() {
            self.save_view(id);
        }
    }

    /// The views that have a backfill to begin or to go on with, and can do so now.
    pub fn backfills_due(&self) -> impl Iterator<Item = &View> {
        self.views().filter(|view| view.backfill.oldest_window().is_some() && self.can_be_read(view))
    }

    /// Begins the chosen views' requested backfills, and returns all that are running. None until the lease allows it.
    ///
    /// The stream must have reached the head since they were requested, and `written` is a window that was cut then. A
    /// view that has not written that window yet is left out.
    pub fn begin_backfills(
        &mut self,
        which: impl Fn(&View) -> bool,
        written: Window,
    ) -> Option<Vec<(ViewId, BackfillProgress)>> {
        let version = self.next_version(0)?;
        let mut running = Vec::new();
        for id in self.ids(|view| which(view) && self.can_be_read(view) && self.has_written(view, written)) {
            let backfill = &mut self.views[id].backfill;
            if backfill.progress().is_none() && backfill.oldest_window().is_some_and(|first| first <= written) {
                backfill.begin(version, written);
                // A row that was read before now could bring back a document that the clean-up deletes.
                self.invalidate_reads(id);
                self.save_view(id);
            }
            running.extend(self.views[id].backfill.progress().map(|progress| (id, progress.clone())));
        }
        Some(running)
    }

    /// Of the backfills with these versions, those whose rows are all read, and written by the window `written`.
    pub fn ready_for_cleanup(&self, backfills: &[(ViewId, u64)], written: Window) -> Vec<(ViewId, u64)> {
        let is_ready = |&(id, version): &(ViewId, u64)| {
            self.running_backfill(id, version).is_some_and(|progress| progress.copied)
                && self.views[id].delivery == Delivery::Open
                && self.has_written(&self.views[id], written)
        };
        backfills.iter().copied().filter(is_ready).collect()
    }

    /// Call after its clean-up.
    pub fn finish_backfill(&mut self, id: ViewId, version: u64) {
        let Some(&BackfillProgress { rows, cleanup, .. }) = self.running_backfill(id, version) else { return };
        if cleanup != Cleanup::All || rows > 100_000 {
            tracing::info!("copied {rows} rows of {}", self.views[id].table());
        }
        let window = self.views[id].backfill.oldest_window().unwrap_or(self.windows.open());
        self.views[id].backfill.finish();
        // It has tried every row again, so an older letter is of a row that is gone, or is in a table that shares its id.
        for (space, key) in self.letters_of(id, |letter| letter.version < version) {
            if !self.spaces[space].is_shared() || self.spaces[space].index.contains('*') {
                self.clear_letter(space, &key);
            } else if !self.spaces[space].queue.has_waiting(&key) {
                self.mark_stale(space, id, &key, window, []);
            }
        }
        self.note_written(id);
        self.save_view(id);
    }

    pub fn running_backfill(&self, id: ViewId, version: u64) -> Option<&BackfillProgress> {
        self.views.get(id)?.backfill.progress().filter(|progress| progress.version == version)
    }

    pub(super) fn can_be_read(&self, view: &View) -> bool {
        view.verified_plan().is_some()
            && self.stream.hold.is_none()
            && self.spaces.of(view).all(|space| space.pause.is_none())
    }

    /// Documents that a backfill does not reach may hold what the rule keeps out.
    pub(super) fn request_redaction(&mut self, id: ViewId) {
        let view = &mut self.views[id];
        if view.spec.rule.restricts() && self.access == Access::Follow {
            // Whoever waits for the backfill that the new rule has caused must wait for this too.
            view.redaction.get_or_insert(view.backfill.oldest_window().unwrap_or(self.windows.open()));
            self.save_view(id);
        }
    }

    /// The views whose documents can be redacted now. A backfill goes first, since it leaves less to do.
    pub fn redactions_due(&self) -> impl Iterator<Item = &View> {
        let can_begin = |view: &View| match view.schema {
            SchemaState::Verified => view.backfill.oldest_window().is_none_or(|first| Some(first) > view.redaction),
            SchemaState::Missing | SchemaState::Halted { .. } => !self.shares_include_with(view, |schema| {
                matches!(schema, SchemaState::Unverified | SchemaState::Halted { .. })
            }),
            SchemaState::Unverified | SchemaState::Rechecking(_) => false,
        };
        self.views().filter(move |view| view.redaction.is_some() && view.delivery == Delivery::Open && can_begin(view))
    }

    /// Whether the view's rule has an `include`, and a table whose schema is in such a state.
    ///
    /// A name in it may then be misspelt, and a redaction would remove the column that was meant, for good.
    pub(super) fn shares_include_with(&self, view: &View, is_such: impl Fn(&SchemaState) -> bool) -> bool {
        let rule = &view.spec.rule;
        rule.include.is_some()
            && self.views().any(|other| other.spec.rule.table == rule.table && is_such(&other.schema))
    }

    /// Does nothing if the view's index may have been replaced since `schema_version`.
    pub fn finish_redaction(&mut self, id: ViewId, schema_version: u64) {
        if let Some(view) = self.views.get_mut(id).filter(|view| view.schema_version == schema_version) {
            view.redaction = None;
            self.note_written(id);
            self.save_view(id);
        }
    }
}
