//! How far the views have come: for those who wait, and for the status.

use std::time::Instant;

use super::space::Space;
use super::{Engine, SchemaState, View, Window};
use crate::observe::{CopyProgress, Counts, TableSample};
use crate::source::position::Point;

/// What a wait does about an index that is paused.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Paused {
    /// It waits, unless the index refuses too many rows, which waiting will not change.
    Wait,
    Skip,
}

impl Paused {
    pub(super) fn gives_up_on(self, space: &Space) -> bool {
        space.is_refusing() || (self == Self::Skip && space.pause.is_some())
    }
}

/// The engine's figures at one moment.
pub struct Snapshot {
    pub counts: Counts,
    pub position: Point,
    /// The end of all that is acknowledged, which the checkpoint follows within a moment.
    pub acknowledged: Point,
    /// How many transactions the stream has passed, and when the last was committed by the source's clock.
    pub commits: u64,
    pub last_commit_at: u64,
    /// When the oldest transaction that is queued was committed, likewise.
    pub oldest_queued_at: Option<u64>,
    /// The same for live changes alone.
    pub oldest_live_at: Option<u64>,
    /// Since when a commit has waited for a backfill.
    pub backfill_lag_since: Option<Instant>,
    pub queue_bytes: usize,
    pub waiting: usize,
    pub stale_keys: usize,
    pub tables: Vec<TableSample>,
}

impl Engine {
    /// Whether the queues and the stale keys of the chosen views hold nothing from that window or before.
    pub fn is_drained(&self, which: impl Fn(&View) -> bool, window: Window) -> bool {
        let is_done = |space: &Space| space.pause.is_some() || !owes(space, window);
        self.views().filter(|view| which(view)).all(|view| self.spaces.of(view).all(is_done))
    }

    /// Whether the chosen views' indices have all that was taken in up to that window, as far as they can take it.
    pub fn is_caught_up(&self, which: impl Fn(&View) -> bool, window: Window, paused: Paused) -> bool {
        let gives_up = |space: &Space| paused.gives_up_on(space);
        let is_due = |cause: Option<Window>| cause.is_some_and(|cause| cause <= window);
        let is_done = |view: &View| {
            let is_stuck = self.spaces.of(view).any(gives_up);
            let has_work = match view.schema {
                SchemaState::Halted { .. } => return true,
                SchemaState::Missing => false,
                SchemaState::Rechecking(cause) if cause <= window => true,
                SchemaState::Unverified => view.backfill.oldest_window().is_none_or(|cause| cause <= window),
                _ => !is_stuck && is_due(view.backfill.oldest_window()),
            };
            let redaction_is_put_off = || {
                view.verified_plan().is_none()
                    && self.shares_include_with(view, |schema| matches!(schema, SchemaState::Halted { .. }))
            };
            !has_work
                && (is_stuck || !is_due(view.redaction) || redaction_is_put_off())
                && self.spaces.of(view).all(|space| gives_up(space) || !owes(space, window))
        };
        self.stream.hold.is_none() && self.views().filter(|view| which(view)).all(is_done)
    }

    /// The dead letters of the chosen views. An index that refuses too many rows counts as at least one.
    pub fn refused_rows(&self, which: impl Fn(&View) -> bool) -> usize {
        let refused = |view: &View| view.tally.letters.max(self.spaces.of(view).any(Space::is_refusing).into());
        self.views().filter(|view| which(view)).map(refused).sum()
    }

    /// Whether one of the chosen views writes nothing more until a person acts.
    pub fn needs_attention(&self, which: impl Fn(&View) -> bool) -> bool {
        self.views().any(|view| which(view) && (view.fault().is_some() || self.spaces.of(view).any(Space::is_refusing)))
    }

    pub(super) fn has_written(&self, view: &View, window: Window) -> bool {
        !self.spaces.of(view).any(|space| owes(space, window))
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn snapshot(&self) -> Snapshot {
        let (oldest, usage, stream) = (self.oldest_window(), self.spaces.usage(), &self.stream);
        let acknowledged =
            oldest.map_or(&stream.position, |oldest| self.windows.end_before(oldest).unwrap_or(&stream.checkpoint));
        let is_shown = |view: &&View| !matches!(view.schema, SchemaState::Missing) || !view.spec.rule.has_wildcard();
        let is_followed =
            |view: &&View| view.is_live() && !matches!(view.schema, SchemaState::Missing | SchemaState::Halted { .. });
        let stale_keys = self.spaces.iter().map(|(_, space)| space.stale.len()).sum();
        Snapshot {
            counts: self.counts,
            position: stream.position.point.clone(),
            acknowledged: acknowledged.point.clone(),
            commits: self.place().commits,
            last_commit_at: stream.last_commit_at,
            oldest_queued_at: oldest.and_then(|oldest| self.windows.first_commit_from(oldest)),
            oldest_live_at: self.live.oldest(),
            backfill_lag_since: self.views().filter(is_followed).filter_map(|view| view.backfill.lag_since()).min(),
            queue_bytes: usage.rows + usage.keys,
            waiting: stale_keys + self.spaces.iter().map(|(_, space)| space.queue.len()).sum::<usize>(),
            stale_keys,
            tables: self.views().filter(is_shown).map(|view| self.table_sample(view)).collect(),
        }
    }

    fn table_sample(&self, view: &View) -> TableSample {
        let is_copying = view.backfill.oldest_window().is_some() && !matches!(view.schema, SchemaState::Missing);
        let estimated_rows = view.design.as_ref().map_or(0, |design| design.plan.layout().estimated_rows);
        let rows = view.backfill.progress().map_or(0, |progress| progress.rows);
        // What waits in a shared key space is shown once, under its first table.
        let own_spaces = self.spaces.of(view).filter(|space| space.views[0] == view.id());
        TableSample {
            table: view.table().to_string(),
            index: if view.is_live() { view.index().into() } else { format!("{} (rebuilding)", view.index()) },
            waiting: own_spaces.map(|space| (space.queue.len() + space.stale.len()) as u64).sum(),
            written: view.tally.written,
            dead_letters: view.tally.letters as u64,
            copy: is_copying.then_some(CopyProgress { rows, estimated_rows }),
            paused: match &view.schema {
                SchemaState::Halted { fault, .. } => Some(fault.to_string()),
                SchemaState::Missing => Some("there is no such table".into()),
                _ => self.spaces.of(view).find_map(|space| Some(space.pause.as_ref()?.reason.clone())),
            },
        }
    }
}

fn owes(space: &Space, window: Window) -> bool {
    space.oldest_window().is_some_and(|oldest| oldest <= window)
}
