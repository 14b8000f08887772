//! The counters at one moment. No text in them holds a row's values.

use std::time::Duration;

use serde::Serialize;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Active,
    Standby,
    #[default]
    Stopped,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Standby => "standby",
            Self::Stopped => "stopped",
        }
    }
}

/// Since the start of the process.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Counts {
    pub changes_read: u64,
    pub documents_written: u64,
    pub writes_saved: u64,
    /// Rows read from MySQL by backfills, and by key.
    pub rows_copied: u64,
    pub rows_reread: u64,
    pub requests: u64,
    /// Bulk requests that met status 429, as a whole or in some items.
    pub refusals: u64,
    pub failed_requests: u64,
    pub bytes_read: u64,
}

/// Times run from the start of the process. A time includes a wait that is still going on.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Sample {
    pub role: Role,
    pub checkpoint: Option<String>,
    pub gtids: Option<String>,
    /// The age of the oldest commit that is not in the index yet.
    pub lag_seconds: f64,
    /// The same for changes that are not part of a backlog. None unless the process is active.
    pub live_delay_seconds: Option<f64>,
    /// The binlog that is not in the index yet, and the part of it that has not been read.
    pub lag_bytes: u64,
    pub unread_bytes: u64,
    /// How long the server keeps a binlog file.
    pub retention_seconds: Option<u64>,
    /// Binlog files older than the checkpoint's that the server still has.
    pub logs_before_checkpoint: Option<u64>,
    #[serde(flatten)]
    pub counts: Counts,
    /// Documents that are to be written, and those of them whose rows must first be read from MySQL.
    pub waiting: u64,
    pub stale_keys: u64,
    pub queue_bytes: u64,
    pub memory_limit: u64,
    pub in_flight: u64,
    /// How many requests may be in flight.
    pub concurrency: u64,
    pub request_bytes: u64,
    /// For MySQL.
    #[serde(skip)]
    pub reader_waiting: Duration,
    #[serde(skip)]
    pub reader_working: Duration,
    /// By a full queue.
    #[serde(skip)]
    pub reader_blocked: Duration,
    /// At least one request was in flight or backing off.
    #[serde(skip)]
    pub index_busy: Duration,
    /// Changes waited because no further request was allowed.
    #[serde(skip)]
    pub index_saturated: Duration,
    pub source_problem: Option<String>,
    pub index_problem: Option<String>,
    pub dead_letters: u64,
    /// At most 50 of them.
    pub letters: Vec<Letter>,
    pub tables: Vec<TableSample>,
}

impl Sample {
    pub(super) fn copies(&self) -> impl Iterator<Item = &CopyProgress> {
        self.tables.iter().filter_map(|table| table.copy.as_ref())
    }

    /// An estimate.
    pub fn rows_to_copy(&self) -> u64 {
        self.copies().map(|copy| copy.estimated_rows.saturating_sub(copy.rows)).sum()
    }

    /// The first paused table, and why.
    pub(super) fn pause(&self) -> Option<String> {
        self.tables.iter().find_map(|table| Some(format!("{} is paused: {}", table.table, table.paused.as_ref()?)))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct TableSample {
    pub table: String,
    pub index: String,
    pub waiting: u64,
    pub written: u64,
    pub dead_letters: u64,
    pub copy: Option<CopyProgress>,
    pub paused: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct CopyProgress {
    pub rows: u64,
    /// MySQL's guess, which `rows` may pass.
    pub estimated_rows: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Letter {
    pub table: String,
    pub key: String,
    pub error: String,
}

/// What happened between two samples.
#[derive(Clone, Copy)]
pub(super) struct Interval<'a> {
    pub earlier: &'a Sample,
    pub later: &'a Sample,
    pub length: Duration,
}

impl Interval<'_> {
    pub fn count(&self, counter: fn(&Sample) -> u64) -> u64 {
        counter(self.later).saturating_sub(counter(self.earlier))
    }

    /// A second.
    pub fn rate(&self, counter: fn(&Sample) -> u64) -> f64 {
        self.per_second(self.count(counter) as f64)
    }

    /// From 0 to 1.
    pub fn share(&self, clock: fn(&Sample) -> Duration) -> f64 {
        self.per_second(clock(self.later).saturating_sub(clock(self.earlier)).as_secs_f64()).min(1.0)
    }

    /// When `level` reaches zero at this pace, if it is falling.
    pub fn seconds_to_empty(&self, level: fn(&Sample) -> u64) -> Option<f64> {
        let fall = self.per_second(level(self.earlier).saturating_sub(level(self.later)) as f64);
        (fall > 0.0).then(|| level(self.later) as f64 / fall)
    }

    fn per_second(&self, amount: f64) -> f64 {
        if self.length.is_zero() { 0.0 } else { amount / self.length.as_secs_f64() }
    }
}
