//! All that exists in one seed, apart from the processes.

use std::cell::{Cell, RefCell};
use std::ops::RangeBounds;
use std::rc::Rc;
use std::time::Instant;

use super::checks::History;
use super::cluster::Cluster;
use super::mysql::Mysql;
use super::process::Lease;
use super::rules::{Rules, Shape};
use super::scheduler::{Group, MILLISECOND, Scheduler, Signal};
use crate::engine::Budget;

macro_rules! events {
    ($($name:ident,)*) => {
        /// Each must happen in a full run, so that the simulation cannot pass by doing nothing.
        #[derive(Debug, Clone, Copy, PartialEq)]
        pub enum Event { $($name,)* }

        impl Event {
            pub const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

events! {
    // What a seed may do
    KeyChange, MoveBetweenTables, PartialImage, PartialRollback, StatementWrite, BadRow,
    Truncate, Alter, HarmlessAlter, UnusableAlter, DropTable,
    Crash, CleanStop, Takeover, Freeze, Failover, LossyFailover,
    BlockedIndex, DeletedIndex, LostRequest, LostAnswer, LateRequest, BusyShard, UnreadableRow,
    Rebuild, Replay, RetryLetters,
    // What comes of it
    DocumentWritten, DocumentDeleted, OldVersionRefused, RowRefused, LiveBatch, BacklogWaited,
    Hold, ReaderBlocked, TransactionTooLarge, KeysForLackOfRoom, BackfillForLackOfRoom, WaitForVisibility,
    KeysRead, ChunkAdmitted, ChunkReadAgain, BackfillResumed, BackfillFinished, CleanupDeleted, CleanupAsked,
    ForeignDocumentKept, TableDiscovered, FoundByGtids, HistoryLost, FormerHolderWoke, Swap, RebuildAbandoned,
    CaughtUp, DeadLetterExcused, ArchivedRowChecked, CheckpointAtHead,
}

/// Adds a line to the trace, if there is one.
macro_rules! trace {
    ($world:expr, $($text:tt)*) => {
        if $world.traces {
            $world.add_to_trace(format!($($text)*));
        }
    };
}
pub(super) use trace;

pub struct World {
    pub rules: &'static Rules,
    pub budget: Budget,
    pub scheduler: Scheduler,
    pub began: Instant,
    pub mysql: RefCell<Mysql>,
    /// Raised when the binlog grows or the server is replaced.
    pub logged: Signal,
    pub cluster: RefCell<Cluster>,
    pub history: RefCell<History>,
    pub lease: RefCell<Lease>,
    /// Once it is set, nothing more goes wrong.
    pub is_calm: Cell<bool>,
    pub counts: RefCell<Vec<u64>>,
    pub traces: bool,
    pub trace: RefCell<Option<Vec<String>>>,
    random: RefCell<fastrand::Rng>,
    /// By event. Each seed has only some kinds of trouble, since one kind often repairs what another has damaged.
    allowed: Vec<bool>,
    group: Rc<Group>,
}

impl World {
    pub fn new(seed: u64, traces: bool) -> Rc<Self> {
        let mut random = fastrand::Rng::with_seed(seed);
        let (rules, share) = (Rules::of(Shape::choose(&mut random)), random.u8(15..70));
        let allowed = Event::ALL.iter().map(|_| random.u8(..100) < share).collect();
        let mut budget = Budget { stride: random.u64(50..2000), ..Budget::new(1 << 20) };
        if random.u8(..3) == 0 {
            // A write weighs about 200 bytes, and a stale key 72.
            (budget.backlog, budget.keys) = (random.usize(100..1000), random.usize(50..400));
            (budget.rows, budget.chunk) = (budget.backlog * 3 / 2, random.usize(80..500));
        }
        Rc::new(Self {
            rules,
            budget,
            scheduler: Scheduler::default(),
            began: Instant::now(),
            mysql: RefCell::default(),
            logged: Signal::default(),
            cluster: RefCell::default(),
            history: RefCell::default(),
            lease: RefCell::default(),
            is_calm: Cell::new(false),
            counts: RefCell::new(vec![0; Event::ALL.len()]),
            traces,
            trace: RefCell::default(),
            random: RefCell::new(random),
            allowed,
            group: Rc::default(),
        })
    }

    pub fn now(&self) -> u64 {
        self.scheduler.now()
    }

    /// For what outlives the processes.
    pub fn spawn(&self, work: impl Future<Output = ()> + 'static) {
        self.scheduler.spawn(&self.group, work);
    }

    pub fn pick(&self, range: impl RangeBounds<usize>) -> usize {
        self.random.borrow_mut().usize(range)
    }

    pub fn chance(&self, percent: usize) -> bool {
        self.pick(..100) < percent
    }

    /// Mostly far below `longest`, and now and then near it.
    pub fn delay(&self, longest: u64) -> u64 {
        let mut random = self.random.borrow_mut();
        let longest = if random.u8(..8) == 0 { longest } else { longest / 20 };
        random.u64(..=longest)
    }

    pub async fn pause(&self, longest: u64) {
        self.scheduler.sleep(self.delay(longest)).await;
    }

    /// A request to a server.
    pub async fn round_trip(&self) {
        self.pause(150 * MILLISECOND).await;
    }

    pub fn allows(&self, event: Event) -> bool {
        self.allowed[event as usize] && !self.is_calm.get()
    }

    /// Decides whether the event happens now, and counts it.
    pub fn happens(&self, event: Event, percent: usize) -> bool {
        let happens = self.allows(event) && self.chance(percent);
        self.count_if(happens, event);
        happens
    }

    pub fn count(&self, event: Event) {
        self.counts.borrow_mut()[event as usize] += 1;
        trace!(self, "{event:?}");
    }

    pub fn count_if(&self, has_happened: bool, event: Event) {
        if has_happened {
            self.count(event);
        }
    }

    pub fn add_to_trace(&self, line: String) {
        self.trace.borrow_mut().get_or_insert_default().push(format!("{:>6} ms  {line}", self.now() / MILLISECOND));
    }
}
