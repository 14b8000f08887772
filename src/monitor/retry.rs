//! Every retry goes through here, so no error is retried without showing in the status.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use slotmap::{DefaultKey, SlotMap};

use super::Monitor;
use crate::fault::{Policy, Side, describe, policy};

/// The same problem is logged at most this often.
const LOG_EVERY: Duration = Duration::from_secs(60);
const FIRST_DELAY: Duration = Duration::from_millis(20);
/// Jitter can double it.
const LONGEST_DELAY: Duration = Duration::from_millis(1200);
/// A shorter outage ends without a log line.
const FAILURES_WORTH_A_LINE: u32 = 5;

#[derive(Default)]
pub(super) struct Problems {
    present: SlotMap<DefaultKey, (Side, String)>,
    logged: HashMap<String, Instant>,
}

/// Paces the attempts at one task. Its problem is shown until it succeeds or is dropped.
pub struct Retry {
    monitor: Monitor,
    /// Where an error of an unknown kind is shown.
    side: Side,
    state: State,
}

enum State {
    Working,
    Failing { problem: DefaultKey, delays: ExponentialBackoff, failures: u32 },
}

impl Monitor {
    /// One of the problems that are being retried on that side.
    pub fn problem(&self, side: Side) -> Option<String> {
        self.problems.lock().present.values().find(|(other, _)| *other == side).map(|(_, text)| text.clone())
    }

    pub fn retry(&self, side: Side) -> Retry {
        Retry { monitor: self.clone(), side, state: State::Working }
    }

    /// Repeats `attempt` until it succeeds, or fails in a way that waiting will not mend.
    pub async fn patiently<T, F: Future<Output = Result<T>>>(
        &self,
        side: Side,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T> {
        let mut retry = self.retry(side);
        loop {
            match attempt().await {
                Err(error) if policy(&error) != Policy::Stop => tokio::time::sleep(retry.failed(&error)).await,
                result => return result.inspect(|_| retry.succeeded()),
            }
        }
    }
}

impl Retry {
    /// Shows the error, and returns how long to wait before the next attempt.
    pub fn failed(&mut self, error: &anyhow::Error) -> Duration {
        let side = if let Policy::Retry(Some(side)) = policy(error) { side } else { self.side };
        let (text, mut problems) = (describe(error), self.monitor.problems.lock());
        problems.logged.retain(|_, logged| logged.elapsed() < LOG_EVERY);
        problems.logged.entry(text.clone()).or_insert_with(|| {
            tracing::warn!("{text} (trying again)");
            Instant::now()
        });
        let (mut delays, failures) = match std::mem::replace(&mut self.state, State::Working) {
            State::Working => (backoff(), 1),
            State::Failing { problem, delays, failures } => {
                problems.present.remove(problem);
                (delays, failures + 1)
            }
        };
        let delay = delays.next().unwrap_or(LONGEST_DELAY);
        self.state = State::Failing { problem: problems.present.insert((side, text)), delays, failures };
        delay
    }

    /// Some of the work got through, so the next delay is short again.
    pub fn progressed(&mut self) {
        if let State::Failing { delays, .. } = &mut self.state {
            *delays = backoff();
        }
    }

    #[inline]
    pub fn succeeded(&mut self) {
        if self.end() > FAILURES_WORTH_A_LINE {
            tracing::info!("{} answers again", if self.side == Side::Source { "MySQL" } else { "the index" });
        }
    }

    /// Returns how many attempts had failed.
    #[inline]
    fn end(&mut self) -> u32 {
        let State::Failing { problem, failures, .. } = self.state else { return 0 };
        self.monitor.problems.lock().present.remove(problem);
        self.state = State::Working;
        failures
    }
}

impl Drop for Retry {
    fn drop(&mut self) {
        self.end();
    }
}

fn backoff() -> ExponentialBackoff {
    ExponentialBuilder::new()
        .with_min_delay(FIRST_DELAY)
        .with_max_delay(LONGEST_DELAY)
        .with_jitter()
        .without_max_times()
        .build()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fault::Fault;

    #[tokio::test(start_paused = true)]
    async fn an_unknown_error_shows_for_as_long_as_it_is_retried_and_a_fault_is_not_retried() {
        let (monitor, mut shown) = (Monitor::default(), Vec::new());
        let attempt = || {
            shown.push(monitor.problem(Side::Index));
            let error = if shown.len() < 3 { anyhow::anyhow!("odd") } else { Fault::new("cause", "remedy").into() };
            std::future::ready(Err::<(), _>(error))
        };
        assert!(monitor.patiently(Side::Index, attempt).await.is_err());
        assert_eq!(shown, [None, Some("odd".into()), Some("odd".into())]);
        assert_eq!(monitor.problem(Side::Index), None);
    }
}
