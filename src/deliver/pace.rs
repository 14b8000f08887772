//! How large and how many the bulk requests are. No I/O and no clock of its own.
//!
//! Size follows the time that a full request takes, since that is what a live change waits behind. Concurrency is
//! found by trial: it is raised for a round, and stays only if the round's throughput rose with it.

use std::time::{Duration, Instant};

const LEAST_BYTES: usize = 32 << 10;
/// Small enough that a slow index has answered the first requests within a second.
const FIRST_BYTES: usize = 512 << 10;
const MOST_BYTES: usize = 4 << 20;
const FIRST_CONCURRENCY: usize = 4;
const MOST_CONCURRENCY: usize = 64;
const QUICK: Duration = Duration::from_millis(300);
const SLOW: Duration = Duration::from_millis(550);
const OVERLOADED: Duration = Duration::from_secs(8);
/// Shorter rounds measure noise.
const ROUND: Duration = Duration::from_millis(500);
/// About what two cores of an index take in a second.
const FIRST_THROUGHPUT: f64 = 50e6;
const WORTHWHILE: f64 = 1.15;
/// After a trial that did not pay, or a refusal.
const ROUNDS_OF_REST: u32 = 10;

pub struct Pace {
    bytes: usize,
    concurrency: usize,
    /// Lowered when the cluster calls a request too large.
    most_bytes: usize,
    /// For all requests in flight together.
    memory: usize,
    round: Option<Round>,
    throughput: f64,
    /// The concurrency and the throughput before the trial that is under way.
    before_trial: Option<(usize, f64)>,
    rest: u32,
    slowed_at: Option<Instant>,
}

struct Round {
    started: Instant,
    bytes: usize,
    replies: usize,
}

impl Pace {
    pub fn new(memory: usize) -> Self {
        let most_bytes = (memory / FIRST_CONCURRENCY).clamp(LEAST_BYTES, MOST_BYTES);
        let (bytes, concurrency) = (most_bytes.min(FIRST_BYTES), FIRST_CONCURRENCY);
        Self {
            bytes,
            concurrency,
            most_bytes,
            memory,
            round: None,
            throughput: FIRST_THROUGHPUT,
            before_trial: None,
            rest: 0,
            slowed_at: None,
        }
    }

    pub fn request_bytes(&self) -> usize {
        self.bytes.min(self.most_bytes).min(self.memory / self.concurrency)
    }

    pub fn concurrency(&self) -> usize {
        self.concurrency
    }

    /// The bytes a second that the index took when it was last kept busy.
    pub fn throughput(&self) -> f64 {
        self.throughput
    }

    /// A request was acknowledged. `saturated` is whether changes were waiting for a free request.
    pub fn succeeded(&mut self, bytes: usize, sent: Instant, now: Instant, saturated: bool) {
        let (took, full) = (now - sent, bytes >= self.request_bytes() * 3 / 4);
        if took > SLOW && full && bytes <= 2 * self.request_bytes() {
            self.bytes = (self.request_bytes() * 3 / 4).max(self.most_bytes / 8).max(LEAST_BYTES);
        } else if took < QUICK && full {
            self.bytes = (self.request_bytes() * 3 / 2).min(self.most_bytes);
        }
        if took > OVERLOADED {
            return self.slow_down(sent, now);
        }
        if !saturated {
            self.round = None;
            return;
        }
        let Some(round) = &mut self.round else {
            self.round = Some(Round { started: now, bytes: 0, replies: 0 });
            return;
        };
        (round.bytes, round.replies) = (round.bytes + bytes, round.replies + 1);
        if round.replies >= 3 * self.concurrency && now - round.started >= ROUND {
            self.throughput = round.bytes as f64 / (now - round.started).as_secs_f64();
            self.round = None;
            self.end_round();
        }
    }

    fn end_round(&mut self) {
        match self.before_trial.take() {
            Some((concurrency, before)) if self.throughput < before * WORTHWHILE => {
                (self.concurrency, self.rest) = (concurrency, ROUNDS_OF_REST);
            }
            _ if self.rest > 0 => self.rest -= 1,
            _ => {
                self.before_trial = Some((self.concurrency, self.throughput));
                self.concurrency = (self.concurrency * 3).div_ceil(2).min(MOST_CONCURRENCY);
            }
        }
    }

    /// The cluster is over its capacity. Requests that were sent before the last cut say nothing new.
    pub fn slow_down(&mut self, sent: Instant, now: Instant) {
        if self.slowed_at.is_none_or(|slowed| sent >= slowed) {
            self.bytes = (self.request_bytes() * 3 / 4).max(LEAST_BYTES);
            self.concurrency = self.concurrency.div_ceil(2);
            (self.slowed_at, self.round, self.before_trial, self.rest) = (Some(now), None, None, 1);
        }
    }

    pub fn too_large(&mut self, bytes: usize) {
        self.most_bytes = self.most_bytes.min(bytes / 2).max(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs against a cluster of `workers` that each take 10 MB a second, `away` from here. Returns its use, 0 to 1.
    fn drive(pace: &mut Pace, workers: usize, away: Duration) -> f64 {
        let (mut now, mut rate) = (Instant::now(), 0.0);
        for _ in 0..3000 {
            let (bytes, concurrency) = (pace.request_bytes() as f64, pace.concurrency() as f64);
            rate = (concurrency * bytes / (away.as_secs_f64() + bytes / 1e7)).min(workers as f64 * 1e7);
            now += Duration::from_secs_f64(bytes / rate) + Duration::from_nanos(1);
            let sent = now - Duration::from_secs_f64(concurrency * bytes / rate).min(now.elapsed() + OVERLOADED);
            pace.succeeded(bytes as usize, sent, now, true);
        }
        rate / (workers as f64 * 1e7)
    }

    #[test]
    fn grows_until_throughput_stops_rising() {
        for (workers, most) in [(2, 6), (16, 48)] {
            let mut pace = Pace::new(64 << 20);
            assert!(drive(&mut pace, workers, Duration::from_millis(20)) > 0.85, "{workers} workers are not kept busy");
            assert!(pace.concurrency() <= most, "{} requests for {workers} workers", pace.concurrency());
            assert!(pace.concurrency() * pace.request_bytes() <= 64 << 20);
        }
    }

    #[test]
    fn a_burst_of_refusals_halves_once_and_is_recovered_from() {
        let mut pace = Pace::new(64 << 20);
        let sent = Instant::now();
        (1..5).for_each(|later| pace.slow_down(sent, sent + Duration::from_millis(later)));
        assert_eq!(pace.concurrency(), FIRST_CONCURRENCY / 2);
        assert!(drive(&mut pace, 8, Duration::ZERO) > 0.85);
    }

    #[test]
    fn a_size_that_was_too_large_is_not_tried_again() {
        let mut pace = Pace::new(64 << 20);
        pace.too_large(300_000);
        drive(&mut pace, 8, Duration::ZERO);
        assert_eq!(pace.request_bytes(), 150_000);
    }
}
