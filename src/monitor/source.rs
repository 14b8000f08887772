//! What is known of MySQL beyond the stream, from which the lag is worked out.
//!
//! Lag is the age of the oldest commit that is not in the index. Commit times and the present both come from MySQL's
//! clock, so this host's clock does not have to agree with it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::engine::Snapshot;
use crate::source::position::Point;
use crate::source::server::LogFiles;

const MOST_HEADS: usize = 3600;

#[derive(Default)]
pub struct SourceState {
    seen: Mutex<Seen>,
    /// Tells the reader that its link may be to a server which no longer has the address.
    moved: AtomicBool,
}

#[derive(Default)]
struct Seen {
    head: Point,
    /// Heads that the stream has not reached, each with when it was seen and how many commits had been read by then.
    unread: VecDeque<(Point, Instant, u64)>,
    /// MySQL's clock in microseconds, and ours at that moment.
    clock: Option<(u64, Instant)>,
    files: LogFiles,
    retention_seconds: Option<u64>,
}

impl SourceState {
    /// `now` is MySQL's clock. The stream is at `position`, after `commits` transactions.
    pub fn saw_head(&self, head: Point, now: u64, position: &Point, commits: u64) {
        let mut seen = self.seen.lock();
        self.moved.store(head.server != position.server, Ordering::Relaxed);
        if head != seen.head && seen.unread.len() < MOST_HEADS {
            seen.unread.push_back((head.clone(), Instant::now(), commits));
        }
        (seen.head, seen.clock) = (head, Some((now, Instant::now())));
        seen.forget_heads_up_to(position);
    }

    pub fn saw_files(&self, files: LogFiles) {
        self.seen.lock().files = files;
    }

    pub fn saw_retention(&self, seconds: Option<u64>) {
        self.seen.lock().retention_seconds = seconds;
    }

    /// Whether another server has been seen at the address since the last call.
    #[inline]
    pub fn has_moved(&self) -> bool {
        self.moved.load(Ordering::Relaxed) && self.moved.swap(false, Ordering::Relaxed)
    }

    /// The stream has gone to another binlog.
    pub fn forget_heads(&self) {
        self.seen.lock().unread.clear();
        self.moved.store(false, Ordering::Relaxed);
    }

    pub fn retention_seconds(&self) -> Option<u64> {
        self.seen.lock().retention_seconds
    }

    /// How many binlog files would be purged before the point's own.
    pub fn files_before(&self, point: &Point) -> Option<u64> {
        let seen = self.seen.lock();
        seen.clock.map(|_| seen.files.count_before(point))
    }

    /// The bytes of binlog from a point to the head, or to `position` if that is further.
    pub fn bytes_after(&self, from: &Point, position: &Point) -> u64 {
        let seen = self.seen.lock();
        let end = if seen.head.reaches(position) { &seen.head } else { position };
        if end.reaches(from) { seen.files.distance(from, end) } else { 0 }
    }

    /// How long ago MySQL's clock showed that many microseconds.
    pub fn age_of(&self, commit: u64) -> Duration {
        self.seen.lock().age_of(commit)
    }

    /// The age of the oldest commit that is not in the index, and of the oldest that is not part of a backlog.
    ///
    /// A commit that has not been read yet may be either.
    pub fn lags(&self, engine: &Snapshot) -> (Duration, Duration) {
        let mut seen = self.seen.lock();
        seen.forget_heads_up_to(&engine.position);
        let unread = seen.unread.front().map(|(_, at, commits)| {
            // The last commit read dates the next only while the stream moves: before a stall it may have been idle.
            let is_moving = engine.commits > *commits;
            at.elapsed().max(if is_moving { seen.age_of(engine.last_commit_at) } else { Duration::ZERO })
        });
        let [queued, live] = [engine.oldest_queued_at, engine.oldest_live_at].map(|at| at.map(|at| seen.age_of(at)));
        let backfill = engine.backfill_lag_since.map(|since| since.elapsed());
        (unread.max(queued).max(backfill).unwrap_or_default(), unread.max(live).unwrap_or_default())
    }
}

impl Seen {
    fn forget_heads_up_to(&mut self, point: &Point) {
        while self.unread.pop_front_if(|(head, ..)| point.reaches(head)).is_some() {}
    }

    fn age_of(&self, commit: u64) -> Duration {
        self.clock.map_or(Duration::ZERO, |(then, at)| {
            (Duration::from_micros(then) + at.elapsed()).saturating_sub(Duration::from_micros(commit))
        })
    }
}
