//! The engine as the workers share it. The lock is taken here and nowhere else, and is never held across I/O.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Instant, SystemTime};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::*;
use crate::document::{Change, Key, Plan};
use crate::fault::Fault;
use crate::source::gtid::Gtid;
use crate::source::position::Point;
use crate::source::statement::Statement;
use crate::state::{BackfillProgress, Cleanup, Rebuild, Update};

#[derive(Clone)]
pub struct Handle(Arc<Shared>);

struct Shared {
    engine: Mutex<Engine>,
    budget: Budget,
    writer: Notify,
    position: Notify,
    waiters: Notify,
    lease: Notify,
    routes: AtomicU64,
    stopping: CancellationToken,
}

impl Now {
    fn read() -> Self {
        let wall_clock = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64);
        Self { instant: Instant::now(), wall_clock }
    }
}

/// Each gives the engine's command of the same name.
macro_rules! commands {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        $(pub fn $name(&self, $($argument: $type),*) $(-> $result)? {
            self.apply(|engine| engine.$name($($argument),*))
        })*
    };
}

impl Handle {
    // The reader
    commands! {
        fn commit(transaction: Option<&mut Transaction>, position: &Position, gtid: Option<&Gtid>, bytes: u64) -> Commit;
        fn apply_ddl(statement: &Statement, unchanged: &[ViewId]);
        fn discover(spec: ViewSpec);
        fn relocate(relocation: Relocation, record: Option<Update>) -> bool;
        fn source_seen(durable: bool, head: &Point);
        fn source_crashed(durable_now: bool) -> bool;
        fn place() -> Place;
    }

    // Designs and indices
    commands! {
        fn resume(view: ViewId, verdict: Verdict);
        fn install(view: ViewId, schema_version: u64, verdict: Verdict);
        fn lift_hold();
        fn indices_lost() -> u64;
        fn recheck(view: ViewId);
        fn invalidate_schema(view: ViewId, cleanup: Cleanup);
        fn index_seen(name: &str, identity: Option<&str>);
        fn known_indices(which: impl Which) -> Vec<(String, String)>;
    }

    // The writer
    commands! {
        fn ready() -> Ready;
        fn take(lines: Lines, bytes: usize, full_bytes: usize) -> Option<Batch>;
        fn settle(batch: &mut Batch, outcomes: &Outcomes);
        fn note_written(view: ViewId);
    }

    // Reads from MySQL
    commands! {
        fn begin_read(views: &[ViewId]) -> (Read, BTreeMap<ViewId, Arc<Plan>>);
        fn admit_rows(read: Read, view: ViewId, rows: Vec<Change>, progress: Option<BackfillProgress>) -> bool;
        fn admit_replay(read: Read, views: &[ViewId], span: Transaction);
        fn touched(read: &Read) -> Option<Touched>;
        fn begin_key_read(space: SpaceId, most: usize) -> Option<KeyRead>;
        fn admit_keys(read: KeyRead, found: Vec<(ViewId, Change)>, complete: bool);
    }

    // Scopes
    commands! {
        fn cut() -> Window;
        fn await_overtaken(view: ViewId, window: Window, paused: Paused) -> Awaited;
        fn await_documents(view: ViewId, documents: &[Document], awaited: &mut Awaited);
        fn refused_among(view: ViewId, documents: &[Document]) -> Vec<Key>;
        fn fate(view: ViewId, index: Option<&str>, key: &str) -> Fate;
    }

    // Backfills
    commands! {
        fn request_backfill(view: ViewId, cleanup: Cleanup);
        fn ready_for_cleanup(backfills: &[(ViewId, u64)], written: Window) -> Vec<(ViewId, u64)>;
        fn owners(index: &str, live: bool, backfills: &[(ViewId, u64)]) -> Owners;
        fn backfill_together(owners: &[Owner]);
        fn finish_backfill(view: ViewId, version: u64);
        fn finish_redaction(view: ViewId, schema_version: u64);
    }

    // The store and the lease
    commands! {
        fn checkpoint(always: bool) -> Vec<Update>;
        fn horizon_for(point: &Point) -> Horizon;
        fn horizon_stored(horizon: Point);
        fn pull_back_horizon() -> Option<Update>;
        fn exact_horizon() -> Option<Horizon>;
        fn present_version() -> u64;
        fn lease_renewed(ceiling: u64, until: Instant);
        fn lease_ended() -> u64;
    }

    // Jobs
    commands! {
        fn retry_letters(which: impl Which) -> usize;
        fn drop_letters(which: impl Which) -> usize;
        fn refused_rows(which: impl Which) -> usize;
        fn needs_attention(which: impl Which) -> bool;
        fn begin_rebuild(index: &str, rebuild: Rebuild);
        fn set_frozen(which: impl Which, frozen: bool);
        fn abandon_rebuild(which: impl Which);
        fn finish_rebuild(which: impl Which, swapped: &[(String, String, String)]);
        fn forget_index(name: &str);
        fn counts() -> Counts;
        fn snapshot() -> Snapshot;
    }

    pub fn new(opening: Opening, access: Access, budget: Budget) -> Self {
        let engine = Mutex::new(Engine::new(opening, access, budget, Now::read()));
        let (writer, position, waiters, lease, routes, stopping) = Default::default();
        Self(Arc::new(Shared { engine, budget, writer, position, waiters, lease, routes, stopping }))
    }

    pub fn budget(&self) -> &Budget {
        &self.0.budget
    }

    /// Once it is cancelled, every wait fails.
    pub fn stopping(&self) -> &CancellationToken {
        &self.0.stopping
    }

    /// Rises when views come, go or change their designs.
    pub fn routes_version(&self) -> u64 {
        self.0.routes.load(Ordering::Acquire)
    }

    /// What `pick` gives for each view.
    pub fn views<T>(&self, pick: impl FnMut(&View) -> Option<T>) -> Vec<T> {
        self.apply(|engine| engine.views().filter_map(pick).collect())
    }

    /// None once a rebuild has replaced the view.
    pub fn view<T>(&self, id: ViewId, pick: impl FnOnce(&View) -> T) -> Option<T> {
        self.apply(|engine| engine.view(id).map(pick))
    }

    pub fn dead_letters(&self, most: usize) -> (usize, Vec<DeadLetter>) {
        self.apply(|engine| (engine.dead_letters().count(), engine.dead_letters().take(most).cloned().collect()))
    }

    pub fn running_backfill(&self, view: ViewId, version: u64) -> Option<BackfillProgress> {
        self.apply(|engine| engine.running_backfill(view, version).cloned())
    }

    /// Waits until `found` gives a value.
    pub async fn until<T>(&self, mut found: impl FnMut(&Engine) -> Option<T>) -> Result<T> {
        self.retry_on(&self.0.waiters, |engine| found(engine)).await
    }

    /// False if the point is not in the binlog that the stream follows.
    pub async fn reach(&self, point: &Point, history_id: u64) -> Result<bool> {
        self.retry_on(&self.0.position, |engine| engine.has_reached(point, history_id)).await
    }

    pub async fn make_room(&self, gathering: &Transaction) -> Result<usize> {
        self.retry_on(&self.0.waiters, |engine| engine.make_room(gathering)).await
    }

    /// Waits until the views have written all that has been taken in, unless they are paused. Returns its window.
    pub async fn drain(&self, which: impl Which) -> Result<Window> {
        let window = self.cut();
        self.until(|engine| engine.is_drained(which, window).then_some(window)).await
    }

    /// As [`Self::drain`], and also for the backfills that were asked for so far.
    pub async fn catch_up(&self, which: impl Which, paused: Paused) -> Result<()> {
        let window = self.cut();
        self.until(|engine| engine.is_caught_up(which, window, paused).then_some(())).await
    }

    pub async fn expedite(&self, awaited: &mut Awaited) -> Result<Step> {
        self.retry_on(&self.0.waiters, |engine| engine.expedite(awaited)).await
    }

    /// Stops the views' writes, and waits for those in flight.
    pub async fn freeze(&self, which: impl Which) -> Result<()> {
        self.set_frozen(which, true);
        self.until(|engine| (!engine.has_writes_in_flight(which)).then_some(())).await
    }

    pub async fn begin_backfills(&self, which: impl Which, written: Window) -> Result<Vec<(ViewId, BackfillProgress)>> {
        self.retry_on(&self.0.waiters, |engine| engine.begin_backfills(which, written)).await
    }

    /// Waits until the lease is in force.
    pub async fn next_version(&self, above: u64) -> Result<u64> {
        self.retry_on(&self.0.waiters, |engine| engine.next_version(above)).await
    }

    /// Returns when the writer may have something to do.
    pub async fn work_for_writer(&self) {
        self.0.writer.notified().await;
    }

    /// Returns when the lease should be renewed before its time.
    pub async fn lease_wanted(&self) {
        self.0.lease.notified().await;
    }

    async fn retry_on<T>(&self, signal: &Notify, mut command: impl FnMut(&mut Engine) -> Option<T>) -> Result<T> {
        loop {
            let raised = signal.notified();
            if let Some(value) = self.apply(&mut command) {
                return Ok(value);
            }
            let raised = self.0.stopping.run_until_cancelled(raised).await;
            raised.ok_or_else(|| Fault::new("the process is stopping", "start it again"))?;
        }
    }

    fn apply<T>(&self, command: impl FnOnce(&mut Engine) -> T) -> T {
        let mut engine = self.0.engine.lock();
        engine.set_time(Now::read());
        let result = command(&mut engine);
        let wake = engine.wake_ups();
        if wake.routes {
            self.0.routes.fetch_add(1, Ordering::Release);
        }
        drop(engine);
        if wake.writer {
            self.0.writer.notify_one();
        }
        if wake.lease {
            self.0.lease.notify_one();
        }
        if wake.position {
            self.0.position.notify_waiters();
        }
        if wake.waiters {
            self.0.waiters.notify_waiters();
        }
        result
    }
}
