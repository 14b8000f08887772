//! Decides when a request goes out, and how large it is.
//!
//! With nothing in flight a write goes at once. Otherwise a request waits until it is full, or for a moment, so that
//! requests grow with the load by themselves. One further small request is kept for live changes, so that they never
//! wait for a backlog's requests.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::task::JoinSet;

use super::batch::{self, Delivery};
use super::indices::Indices;
use super::pace::Pace;
use super::request::Request;
use crate::engine::{Handle, Lines, Ready};
use crate::fault::Side;
use crate::monitor::{Monitor, Retry, WriterState};
use crate::sink::policy::Action;

/// The longest that a write waits behind a slow request while a further one is allowed.
const LINGER: Duration = Duration::from_millis(20);
/// The reader is far ahead of the index once it reads updates this many times as fast as the index can write them.
const READ_AHEAD_RATIO: f64 = 5.0;
/// Between two requests while the reader is far ahead, so that the checkpoint keeps moving.
const READ_AHEAD_INTERVAL: Duration = Duration::from_millis(250);
const SHUTDOWN_GRACE: Duration = Duration::from_secs(15);

pub struct Writer {
    engine: Handle,
    indices: Indices,
    monitor: Monitor,
    pace: Pace,
    in_flight: JoinSet<(Lines, Delivery)>,
    has_live_request: bool,
    last_sent: Option<Instant>,
    /// No request is built before this.
    back_off: Option<Instant>,
    retry: Retry,
    /// How many writes were left waiting last time.
    left: usize,
    /// Buffers to use again.
    spare: Vec<Request>,
    read_ahead: ReadAhead,
}

/// Bulk work tends to change a row several times. So while the reader goes through a backlog of updates much faster than
/// the index could write them, few requests go out, and most rows are written only in their last state.
#[derive(Default)]
struct ReadAhead {
    /// When the present measurement began, and the updates read by then.
    since: Option<(Instant, u64)>,
    is_far_ahead: bool,
}

impl ReadAhead {
    fn measure(&mut self, ready: &Ready, throughput: f64, now: Instant) -> bool {
        let (then, before) = *self.since.get_or_insert((now, ready.updates));
        let read = (ready.updates - before) as f64 * ready.write_bytes as f64;
        let writable = throughput * (now - then).max(LINGER / 4).as_secs_f64();
        self.is_far_ahead |= read > READ_AHEAD_RATIO * writable;
        if now - then >= LINGER {
            self.is_far_ahead &= read > writable;
            self.since = Some((now, ready.updates));
        }
        self.is_far_ahead && !ready.is_nearly_full
    }
}

impl Writer {
    pub fn new(engine: Handle, indices: Indices, monitor: Monitor) -> Self {
        Self {
            pace: Pace::new(engine.budget().requests),
            retry: monitor.retry(Side::Index),
            engine,
            indices,
            monitor,
            in_flight: JoinSet::new(),
            has_live_request: false,
            last_sent: None,
            back_off: None,
            left: 0,
            spare: Vec::new(),
            read_ahead: ReadAhead::default(),
        }
    }

    /// Returns once the process stops and what was in flight is accounted for.
    pub async fn run(mut self) -> Result<()> {
        loop {
            self.send_what_may_go();
            tokio::select! {
                Some(ended) = self.in_flight.join_next() => self.settle(ended?),
                () = self.engine.work_for_writer() => {}
                () = tokio::time::sleep(LINGER), if self.left > 0 => {}
                () = self.engine.stopping().cancelled() => break,
            }
        }
        let deadline = tokio::time::Instant::now() + SHUTDOWN_GRACE;
        while let Ok(Some(ended)) = tokio::time::timeout_at(deadline, self.in_flight.join_next()).await {
            self.settle(ended?);
        }
        Ok(())
    }

    fn send_what_may_go(&mut self) {
        let (now, mut ready) = (Instant::now(), self.engine.ready());
        self.back_off.take_if(|until| *until <= now);
        // What is read as soon as it is committed is no backlog.
        let is_far_ahead = self.read_ahead.measure(&ready, self.pace.throughput(), now)
            && self.monitor.source.age_of(ready.last_commit_at) > READ_AHEAD_INTERVAL;
        let has_waited = |last_sent: Option<Instant>, time| last_sent.is_none_or(|sent| now - sent >= time);
        let allowed = match is_far_ahead {
            true => usize::from(has_waited(self.last_sent, READ_AHEAD_INTERVAL)),
            false => self.pace.concurrency(),
        };
        let most = self.pace.request_bytes();
        if self.back_off.is_none() && ready.live > 0 && !self.has_live_request && self.send(Lines::Live, most / 8) {
            (self.has_live_request, ready) = (true, self.engine.ready());
            if ready.writes == 0 {
                self.last_sent = Some(now);
            }
        }
        while self.back_off.is_none() && ready.writes > 0 && self.busy() < allowed {
            let bytes = ready.writes * ready.write_bytes;
            let is_idle = self.busy() == 0 && ready.writes > ready.live;
            // The end of a backlog is dealt out evenly, or its last request would keep one of the index's threads alone.
            let share = if ready.writes <= self.left && !ready.is_reading_rows { bytes / 2 } else { most };
            let is_due = bytes >= most || is_idle || has_waited(self.last_sent, LINGER);
            if !is_due || !self.send(Lines::All, share.clamp(most / 8, most)) {
                break;
            }
            (self.last_sent, ready) = (Some(now), self.engine.ready());
        }
        self.left = ready.writes;
        self.report(&ready, is_far_ahead);
    }

    /// False if the engine had nothing that may go.
    fn send(&mut self, lines: Lines, bytes: usize) -> bool {
        let most = self.pace.request_bytes();
        let Some(batch) = self.engine.take(lines, bytes.max(1), most) else { return false };
        let sending = batch::send(self.indices.clone(), batch, self.spare.pop().unwrap_or_default(), most);
        self.in_flight.spawn(async move { (lines, sending.await) });
        true
    }

    /// The requests in flight, without the one for live changes.
    fn busy(&self) -> usize {
        self.in_flight.len() - usize::from(self.has_live_request)
    }

    fn settle(&mut self, (lines, mut delivery): (Lines, Delivery)) {
        self.has_live_request &= lines != Lines::Live;
        self.engine.settle(&mut delivery.batch, &delivery.outcomes);
        let Delivery { request, sent_at, pressure, failed_as_a_whole, some_written, .. } = delivery;
        let (now, bytes) = (Instant::now(), request.bytes());
        tracing::debug!(bytes, took = ?now - sent_at, "a bulk request has ended");
        let action = pressure.as_ref().map(|rejection| rejection.action);
        match pressure {
            None => {
                if lines == Lines::All {
                    let saturated = self.left > 0 && self.busy() + 1 >= self.pace.concurrency();
                    self.pace.succeeded(bytes, sent_at, now, saturated);
                }
                self.retry.succeeded();
            }
            Some(rejection) if rejection.action == Action::Split => self.pace.too_large(bytes),
            Some(rejection) if rejection.action == Action::DeadLetter => {}
            Some(rejection) => {
                self.pace.slow_down(sent_at, now);
                if some_written {
                    self.retry.progressed();
                }
                self.back_off = Some(now + self.retry.failed(&rejection.fault.outage(Side::Index).into()));
            }
        }
        let mut requests = self.monitor.requests.lock();
        requests.sent += u64::from(bytes > 0);
        requests.failed += u64::from(failed_as_a_whole);
        requests.refused += u64::from(action == Some(Action::SlowDown));
        self.spare.extend(Some(request).filter(|request| request.capacity() <= 2 * self.pace.request_bytes()));
        self.spare.truncate(self.in_flight.len() + 1);
    }

    fn report(&self, ready: &Ready, is_far_ahead: bool) {
        let (in_flight, concurrency) = (self.in_flight.len(), self.pace.concurrency());
        let is_held_up = self.busy() >= concurrency || (in_flight == 0 && !is_far_ahead);
        let state = match in_flight {
            _ if ready.writes > 0 && !ready.is_held && is_held_up => WriterState::Saturated,
            0 => WriterState::Idle,
            _ => WriterState::Busy,
        };
        self.monitor.writer.enter(state as usize);
        let mut requests = self.monitor.requests.lock();
        (requests.in_flight, requests.concurrency, requests.bytes_each) =
            (in_flight, concurrency, self.pace.request_bytes());
    }
}
