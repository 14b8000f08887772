//! Decides what is written, in which order, and how far the checkpoint may move. It has no I/O and no clock.
//!
//! Every committed change that the index does not have yet is in exactly one of four places:
//!
//! 1. a document's queue, as a row image;
//! 2. the stale keys, whose rows are to be read from MySQL;
//! 3. a view's backfill, which reads the whole table;
//! 4. a dead letter.
//!
//! The first two hold the checkpoint back. The other two are stored no later than the checkpoint that passes them. So a
//! restart finds every such change again, in the binlog or in the store.
//!
//! Workers give commands through a [`Handle`], which has the lock and the clock. The simulation gives them directly.

mod backfill;
mod checkpoint;
mod delivery;
mod expedite;
mod flows;
mod handle;
mod key_map;
mod letters;
mod memory;
mod ownership;
mod progress;
mod queue;
mod reads;
mod rebuild;
mod schema;
#[cfg(test)]
mod simulation;
mod space;
mod stale;
mod stream;
mod transaction;
mod versions;
mod view;
mod windows;
mod write;

use std::collections::BTreeMap;
use std::time::Instant;

use slotmap::SlotMap;

use crate::observe::Counts;
use crate::source::position::Position;
use crate::state::{DeadLetter, Horizon, Update, ViewRecord};
pub use delivery::{Batch, Group, Lines, Outcome, Outcomes, Ready};
pub use expedite::{Awaited, Document, Fate, Step};
pub use handle::Handle;
pub use memory::Budget;
pub use ownership::{Judgement, Owner, Owners};
pub use progress::{Paused, Snapshot};
pub use reads::{KeyRead, Read, Touched};
pub use schema::Verdict;
pub use space::SpaceId;
pub use stream::{Commit, Place, Relocation};
pub use transaction::Transaction;
pub use versions::LEAST_VERSION;
pub use view::{Design, SchemaState, View, ViewId, ViewSpec, Which};
pub use windows::Window;
pub use write::Write;

pub struct Engine {
    access: Access,
    budget: Budget,
    id_prefix: String,
    now: Now,
    views: SlotMap<ViewId, View>,
    spaces: space::Spaces,
    stream: stream::Stream,
    windows: windows::Windows,
    watches: reads::Watches,
    flows: flows::Flows,
    live: flows::LiveChanges,
    versions: versions::Versions,
    /// The identity of each index that has been written, by the name that it is written under.
    indices: BTreeMap<String, String>,
    indices_lost: u64,
    /// Records for the next checkpoint, however far it moves.
    unsaved: windows::Records,
    requests: delivery::RequestSize,
    counts: Counts,
    wake: Wake,
}

/// What this process may change.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Access {
    /// The indices and the checkpoint.
    Follow,
    /// The indices, for one job that starts at the head of the binlog.
    Repair,
    /// Nothing. It reads the binlog only to know which rows are changing.
    Inspect,
}

#[derive(Debug, Clone, Copy)]
pub struct Now {
    pub instant: Instant,
    /// Microseconds since 1970. It may jump in either direction.
    pub wall_clock: u64,
}

/// What an engine starts from.
#[derive(Default)]
pub struct Opening {
    pub position: Position,
    /// How far the indices may be ahead of `position`.
    pub hold: Option<Horizon>,
    /// No earlier write has a higher version.
    pub last_version: u64,
    pub id_prefix: String,
    /// Each starts with an unverified schema. Its record is None if the store has none.
    pub views: Vec<(ViewSpec, Option<ViewRecord>)>,
    pub letters: Vec<DeadLetter>,
    pub indices: BTreeMap<String, String>,
    /// Whether the source was last seen with settings under which a crash loses commits.
    pub unsafe_commits: bool,
    /// To store with the first checkpoint.
    pub records: Vec<Update>,
}

/// Who has something new to look at, since [`Engine::wake_ups`] was last called.
#[derive(Debug, Clone, Copy, Default)]
pub struct Wake {
    pub writer: bool,
    /// Those who wait for a point of the binlog.
    pub position: bool,
    /// Those who wait for anything else.
    pub waiters: bool,
    /// The reader must look again at which views take which tables.
    pub routes: bool,
    /// A version was wanted while the lease was not in force.
    pub lease: bool,
}

impl Engine {
    pub fn new(opening: Opening, access: Access, budget: Budget, now: Now) -> Self {
        let mut engine = Self {
            access,
            budget,
            id_prefix: opening.id_prefix,
            now,
            views: SlotMap::with_key(),
            spaces: Default::default(),
            stream: stream::Stream::new(opening.position, opening.hold, opening.unsafe_commits, now.instant),
            windows: Default::default(),
            watches: Default::default(),
            flows: Default::default(),
            live: Default::default(),
            versions: versions::Versions::new(opening.last_version),
            indices: opening.indices,
            indices_lost: 0,
            unsaved: Default::default(),
            requests: Default::default(),
            counts: Counts::default(),
            wake: Wake::default(),
        };
        opening.records.into_iter().for_each(|record| engine.windows.record(record));
        for (spec, record) in opening.views {
            engine.add_view(View::new(spec, record, engine.windows.open()));
        }
        // A table that appeared after the checkpoint has no second view in the store.
        let rebuilds = engine.views().filter_map(|view| Some((view.index().to_owned(), view.rebuild()?)));
        for (index, rebuild) in BTreeMap::from_iter(rebuilds) {
            engine.begin_rebuild(&index, rebuild);
        }
        engine.load_letters(opening.letters);
        engine
    }

    /// Sets the time at which the next commands are given.
    pub fn set_time(&mut self, now: Now) {
        self.now = now;
    }

    pub fn wake_ups(&mut self) -> Wake {
        std::mem::take(&mut self.wake)
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        self.views.values()
    }

    /// None once a rebuild has replaced it.
    pub fn view(&self, id: ViewId) -> Option<&View> {
        self.views.get(id)
    }

    fn ids(&self, which: impl Fn(&View) -> bool) -> Vec<ViewId> {
        self.views().filter(|view| which(view)).map(View::id).collect()
    }

    fn add_view(&mut self, view: View) -> ViewId {
        let id = self.views.insert_with_key(|id| view.with_id(id));
        self.join_spaces(id);
        // A read that began earlier does not watch this table, which may have the same documents.
        self.siblings(id).into_iter().for_each(|sibling| self.invalidate_reads(sibling));
        (self.wake.routes, self.wake.waiters) = (true, true);
        id
    }

    /// The view's record is stored with the checkpoint that reaches the present position.
    fn save_view(&mut self, id: ViewId) {
        self.windows.record(self.views[id].record().update());
        self.wake.waiters = true;
    }
}
