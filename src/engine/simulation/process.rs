//! One run of binlog2es: how it starts from a store, shares its engine among workers, and keeps the store and the lease.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::mysql::{Form, TABLES};
use super::rules::ID_PREFIX;
use super::scheduler::{Group, MILLISECOND, SECOND, Signal};
use super::workers;
use super::world::{Event, World, trace};
use crate::document::glob;
use crate::engine::{Access, Engine, Now, Opening, View, ViewId, Which, Window};
use crate::source::position::{Point, Position};
use crate::state::{self, CHECKPOINT, Cleanup, HORIZON, Horizon, Rebuild, Update, VERSION, ViewRecord, put};

/// The lease's times are shorter than the real ones, in the same proportions.
const RENEWAL: u64 = 400 * MILLISECOND;
const VALID: u64 = 4 * RENEWAL;
const EXPIRY: u64 = 5 * RENEWAL;
/// A day in 2027.
const WALL_CLOCK: u64 = 1_800_000_000 * SECOND;

/// A clone is a copy that later writes do not change.
#[derive(Clone, Default)]
pub struct Store(Rc<BTreeMap<Rc<str>, Rc<Value>>>);

impl Store {
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        self.0.get(name).map(|value| T::deserialize(&**value).expect(name))
    }

    fn all<T: DeserializeOwned>(&self, prefix: &str) -> impl Iterator<Item = (String, T)> {
        self.0.keys().filter_map(move |name| Some((name.strip_prefix(prefix)?.into(), self.get(name)?)))
    }

    fn write(&mut self, records: impl IntoIterator<Item = Update>) {
        for (name, value) in records {
            match value {
                Some(value) => Rc::make_mut(&mut self.0).insert(name.into(), value.into()),
                None => Rc::make_mut(&mut self.0).remove(&*name),
            };
        }
    }
}

#[derive(Default)]
pub struct Lease {
    /// The number of the process that has it.
    holder: u32,
    ceiling: u64,
    renewed_at: u64,
    published: Store,
    /// Set by a clean stop, with how far the indices are if that is known.
    released: Option<Option<Horizon>>,
}

impl Lease {
    pub fn is_over(&self, now: u64) -> bool {
        self.released.is_some() || now >= self.renewed_at + EXPIRY
    }

    /// The store that a standby carries on from.
    pub fn import(&self) -> Store {
        let mut store = self.published.clone();
        Rc::make_mut(&mut store.0).retain(|name, _| **name != *HORIZON && !name.starts_with(state::LAYOUT));
        store.write(self.released.iter().flatten().map(|horizon| put(HORIZON, horizon)));
        store
    }
}

pub struct Process {
    pub world: Rc<World>,
    pub group: Rc<Group>,
    pub store: RefCell<Store>,
    pub has_job: Cell<bool>,
    pub writer: Signal,
    pub waiters: Signal,
    position: Signal,
    engine: RefCell<Engine>,
    number: u32,
    /// Its wall clock when the seed began.
    clock: u64,
}

impl Process {
    /// Takes the lease, and starts from the store as `runtime` does.
    pub fn start(world: &Rc<World>, store: Store) -> Rc<Self> {
        let (mut opening, mut lease) = (opening(world, &store), world.lease.borrow_mut());
        opening.last_version = lease.ceiling.max(store.get(VERSION).unwrap_or(0));
        (lease.holder, lease.released) = (lease.holder + 1, None);
        trace!(world, "process {} starts at {}, held to {:?}", lease.holder, opening.position.point, opening.hold);
        let (number, clock) = (lease.holder, WALL_CLOCK + world.pick(..20) as u64 * SECOND);
        drop(lease);
        let mut engine = Engine::new(opening, Access::Follow, world.budget, now(world, clock));
        workers::mark_bulk_connection(&mut engine);
        world.count_if(engine.place().hold.is_some(), Event::Hold);
        let (group, has_job, writer, waiters, position) = Default::default();
        let (world, store, engine) = (world.clone(), RefCell::new(store), RefCell::new(engine));
        let process = Rc::new(Self { world, group, store, has_job, writer, waiters, position, engine, number, clock });
        workers::design_views(&process);
        process.store_checkpoint(true);
        process.renew_lease();
        process.spawn(Self::keep_lease);
        process.spawn(Self::keep_stored);
        workers::spawn_all(&process);
        process
    }

    pub fn kill(&self) {
        self.group.is_killed.set(true);
    }

    /// Requests that are in flight are left to themselves, as they are after the grace period.
    pub fn stop(&self) {
        self.kill();
        let last_version = self.apply(Engine::lease_ended);
        self.store_checkpoint(true);
        self.store.borrow_mut().write(self.apply(Engine::pull_back_horizon));
        let mut lease = self.world.lease.borrow_mut();
        (lease.ceiling, lease.published) = (last_version, self.store.borrow().clone());
        lease.released = Some(self.apply(|engine| engine.exact_horizon()));
    }

    pub fn has_lease(&self) -> bool {
        self.world.lease.borrow().holder == self.number
    }

    pub fn spawn<F: Future<Output = ()> + 'static>(self: &Rc<Self>, worker: impl FnOnce(Rc<Self>) -> F) {
        self.world.scheduler.spawn(&self.group, worker(self.clone()));
    }

    /// Gives the command at once.
    pub fn apply<T>(&self, command: impl FnOnce(&mut Engine) -> T) -> T {
        let mut engine = self.engine.borrow_mut();
        engine.set_time(now(&self.world, self.clock));
        let result = command(&mut engine);
        let wake = engine.wake_ups();
        if self.world.rules.shape.is_archive && (engine.views().any(relies_on_backfill) || has_held_keys(&engine)) {
            self.world.history.borrow_mut().archive_may_lack_rows = true;
        }
        for (is_raised, signal) in
            [(wake.writer, &self.writer), (wake.waiters, &self.waiters), (wake.position, &self.position)]
        {
            if is_raised {
                self.world.scheduler.raise(signal);
            }
        }
        result
    }

    /// Gives the command, though other workers may get the lock first.
    pub async fn ask<T>(&self, command: impl FnOnce(&mut Engine) -> T) -> T {
        if self.world.chance(25) {
            self.world.pause(100 * MILLISECOND).await;
        }
        self.apply(command)
    }

    pub async fn until<T>(&self, command: impl FnMut(&mut Engine) -> Option<T>) -> T {
        self.retry_on(&self.waiters, command).await
    }

    pub async fn reach(&self, point: &Point, history_id: u64) -> bool {
        self.retry_on(&self.position, |engine| engine.has_reached(point, history_id)).await
    }

    /// Returns the stream's history id.
    pub async fn reach_head(&self) -> u64 {
        loop {
            let history_id = self.apply(|engine| engine.place().history_id);
            self.world.round_trip().await;
            let head = self.world.mysql.borrow().head();
            if self.reach(&head, history_id).await {
                return history_id;
            }
            self.world.scheduler.sleep(100 * MILLISECOND).await;
        }
    }

    pub async fn drain(&self, which: impl Which) -> Window {
        let window = self.ask(Engine::cut).await;
        self.until(|engine| engine.is_drained(which, window).then_some(window)).await
    }

    pub fn views<T>(&self, pick: impl FnMut(&View) -> Option<T>) -> Vec<T> {
        self.engine.borrow().views().filter_map(pick).collect()
    }

    /// None once a rebuild has replaced the view.
    pub fn view<T>(&self, id: ViewId, pick: impl FnOnce(&View) -> T) -> Option<T> {
        self.engine.borrow().view(id).map(pick)
    }

    pub fn store_checkpoint(&self, always: bool) {
        self.write(self.apply(|engine| engine.checkpoint(always)));
    }

    pub fn extend_horizon(&self, point: &Point) {
        let horizon = self.apply(|engine| engine.horizon_for(point));
        self.write(vec![put(HORIZON, &horizon)]);
        self.apply(|engine| engine.horizon_stored(horizon.point));
    }

    fn write(&self, records: Vec<Update>) {
        for (name, value) in records.iter().filter(|(name, _)| name != VERSION && !name.starts_with(state::LAYOUT)) {
            trace!(self.world, "process {} stores {name} = {}", self.number, value.as_ref().unwrap_or(&Value::Null));
        }
        self.store.borrow_mut().write(records);
    }

    async fn retry_on<T>(&self, signal: &Signal, mut command: impl FnMut(&mut Engine) -> Option<T>) -> T {
        loop {
            match self.apply(&mut command) {
                Some(value) => return value,
                None => self.world.scheduler.wait(signal).await,
            }
        }
    }

    async fn keep_stored(self: Rc<Self>) {
        let longest = [100, 400, 1500][self.world.pick(..3)] * MILLISECOND;
        loop {
            let longest = if self.world.is_calm.get() { SECOND } else { longest };
            self.world.scheduler.sleep(self.world.pick(..longest as usize) as u64).await;
            self.store_checkpoint(false);
        }
    }

    async fn keep_lease(self: Rc<Self>) {
        while self.has_lease() {
            self.renew_lease();
            self.world.scheduler.sleep(RENEWAL).await;
        }
        self.world.count(Event::FormerHolderWoke);
        // Its other workers go on until the refused renewal comes back.
        self.world.pause(SECOND).await;
        self.kill();
    }

    fn renew_lease(&self) {
        let mut lease = self.world.lease.borrow_mut();
        lease.ceiling = self.apply(|engine| engine.present_version()) + 2 * VALID;
        (lease.renewed_at, lease.published) = (self.world.now(), self.store.borrow().clone());
        let until = self.world.began + Duration::from_micros(lease.renewed_at + VALID);
        self.apply(|engine| engine.lease_renewed(lease.ceiling, until));
    }
}

/// Whether a backfill other than the first copy is to make up for changes.
fn relies_on_backfill(view: &View) -> bool {
    view.backfill.lag_since().is_some()
        || view.backfill.requested() == Some(Cleanup::All)
        || (view.schema_version() > 0 && view.verified_plan().is_none())
}

/// During a hold, a stale key withdraws its document's waiting write.
fn has_held_keys(engine: &Engine) -> bool {
    engine.stream.hold.is_some() && engine.spaces.usage().keys > 0
}

fn now(world: &World, clock: u64) -> Now {
    Now { instant: world.began + Duration::from_micros(world.now()), wall_clock: clock + world.now() }
}

fn opening(world: &World, store: &Store) -> Opening {
    let last = world.mysql.borrow().last().clone();
    let position: Position = store.get(CHECKPOINT).unwrap_or_else(|| last.end.clone());
    let head = last.end.point.clone();
    let hold = match store.get::<Horizon>(HORIZON) {
        Some(horizon) if head.reaches(&horizon.point) || position.point.reaches(&horizon.point) => horizon,
        known => Horizon { point: head, gtids: known.and_then(|horizon| horizon.gtids) },
    };
    let mut opening = Opening { position, hold: Some(hold), id_prefix: ID_PREFIX.into(), ..Opening::default() };
    opening.indices = store.all(state::INDEX).collect();
    let mut stored: BTreeMap<String, ViewRecord> = store.all(state::VIEW).collect();
    for table in 0..TABLES {
        let spec = &world.rules.specs[table];
        let is_needed = |record: &ViewRecord| {
            let has_documents =
                record.addressing.is_some() && opening.indices.keys().any(|name| glob(&record.index, name));
            record.table == spec.table && (record.fingerprint.is_some() || has_documents)
        };
        if last.tables[table].form != Form::Dropped || stored.values().any(is_needed) {
            let mut take =
                |rebuild| stored.remove(&ViewRecord::new(spec.table.clone(), spec.index.clone(), rebuild).name());
            let records = [take(None)].into_iter().chain(take(Some(Rebuild::Previous)).map(Some));
            opening.views.extend(records.map(|record| (spec.clone(), record)));
        }
    }
    let left_over = stored.into_values().flat_map(|it| [it.update().0, state::StoredLayout::name(&it.table)]);
    opening.records = left_over.map(|name| (name, None)).collect();
    opening.letters = store.all(state::LETTER).map(|(_, letter)| letter).collect();

    opening
}
