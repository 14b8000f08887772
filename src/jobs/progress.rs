//! How far a job has come.

use std::time::{Duration, Instant};

use indicatif::HumanCount;
use serde::{Deserialize, Serialize};

use super::Report;
use crate::observe::Counts;
use crate::runtime::Pipeline;

const EVERY: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Progress {
    /// What is counted, such as `changes`.
    pub unit: String,
    pub done: u64,
    /// An estimate.
    pub total: u64,
}

/// Reports what `measure` gives until `work` ends.
pub async fn during<T>(
    report: &Report,
    unit: &str,
    measure: impl Fn() -> (u64, u64),
    work: impl Future<Output = T>,
) -> T {
    let mut work = std::pin::pin!(work);
    loop {
        if let Ok(result) = tokio::time::timeout(EVERY, &mut work).await {
            return result;
        }
        let (done, total) = measure();
        report.progress(Progress { unit: unit.into(), done, total: total.max(done) });
    }
}

/// Counts changes: those dealt with, against those queued, still in the log, and in tables that are being copied.
pub async fn of_writes<T>(pipeline: &Pipeline, report: &Report, work: impl Future<Output = T>) -> T {
    let dealt_with = |counts: Counts| counts.documents_written + counts.writes_saved;
    let before = dealt_with(pipeline.engine.counts());
    let measure = || {
        let sample = pipeline.sampler.sample();
        let counts = sample.counts;
        let done = dealt_with(counts) - before;
        let in_log = (sample.unread_bytes as f64 * counts.changes_read as f64 / counts.bytes_read.max(1) as f64) as u64;
        (done, done + sample.waiting + in_log + sample.rows_to_copy())
    };
    during(report, "changes", measure, work).await
}

/// The counters when a job began.
pub struct Totals {
    started: Instant,
    before: [u64; 3],
}

fn counters(pipeline: &Pipeline) -> [u64; 3] {
    let counts = pipeline.engine.counts();
    [counts.changes_read, counts.rows_copied, counts.documents_written]
}

impl Totals {
    pub fn start(pipeline: &Pipeline) -> Self {
        Self { started: Instant::now(), before: counters(pipeline) }
    }

    /// For a job that is all that the pipeline does.
    pub fn from_zero() -> Self {
        Self { started: Instant::now(), before: [0; 3] }
    }

    /// `replayed` counts the changes that the job read itself.
    pub fn summary(&self, pipeline: &Pipeline, what: &str, replayed: u64) -> String {
        let (now, seconds) = (counters(pipeline), self.started.elapsed().as_secs_f64());
        let [read, copied, written] = std::array::from_fn(|counter| now[counter] - self.before[counter]);
        let rate = ((read + replayed + copied) as f64 / seconds) as u64;
        let [read, copied, written, rate] = [read + replayed, copied, written, rate].map(HumanCount);
        format!(
            "{what} in {seconds:.1} s: {read} changes, {copied} rows copied, {written} documents written, {rate} a second"
        )
    }
}
