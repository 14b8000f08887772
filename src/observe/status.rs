//! The report that `status` prints and the page shows. Its field names are the public JSON keys.

use std::time::Duration;

use serde::Serialize;

use super::bottleneck::{self, Bottleneck, Diagnosis};
use super::sample::{Interval, Role, Sample};

/// A sample and the values computed from it. Rates and time shares cover the last few seconds.
#[derive(Debug, Clone, Serialize)]
pub struct Status {
    pub running: bool,
    pub healthy: bool,
    /// Why it is not healthy.
    pub alarm: Option<String>,
    pub lag_alarm_seconds: f64,
    /// None while the backlog is not shrinking.
    pub drain_seconds: Option<f64>,
    /// How much more the lag can grow before MySQL may purge a binlog file that is still needed.
    pub purge_margin_seconds: Option<f64>,
    pub bottleneck: Bottleneck,
    pub evidence: String,
    pub next_step: &'static str,
    pub per_second: Rates,
    pub time_shares: TimeShares,
    #[serde(flatten)]
    pub sample: Sample,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Rates {
    pub changes_read: f64,
    pub documents_written: f64,
    pub writes_saved: f64,
    pub rows_copied: f64,
    pub bytes_read: f64,
}

/// The fraction of the time spent in each state, from 0 to 1.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct TimeShares {
    pub reader_waiting: f64,
    pub reader_working: f64,
    pub reader_blocked: f64,
    pub index_busy: f64,
    pub index_saturated: f64,
}

impl Rates {
    pub(super) fn over(interval: Interval) -> Self {
        Self {
            changes_read: interval.rate(|s| s.counts.changes_read),
            documents_written: interval.rate(|s| s.counts.documents_written),
            writes_saved: interval.rate(|s| s.counts.writes_saved),
            rows_copied: interval.rate(|s| s.counts.rows_copied),
            bytes_read: interval.rate(|s| s.counts.bytes_read),
        }
    }
}

impl Status {
    /// The status when no process is running. The sample comes from the store.
    pub fn stopped(sample: Sample) -> Self {
        let sample = Sample { role: Role::Stopped, ..sample };
        Self::over(Interval { earlier: &sample, later: &sample, length: Duration::ZERO }, Duration::ZERO)
    }

    pub(super) fn over(interval: Interval, lag_alarm: Duration) -> Self {
        let now = interval.later;
        let Diagnosis { bottleneck, evidence, next_step } = bottleneck::diagnose(interval);
        let alarm = alarm(now, lag_alarm);
        Self {
            running: now.role != Role::Stopped,
            healthy: alarm.is_none(),
            alarm,
            lag_alarm_seconds: lag_alarm.as_secs_f64(),
            drain_seconds: drain_seconds(interval),
            // The server reports 0 when it never purges.
            purge_margin_seconds: (now.retention_seconds.filter(|seconds| *seconds > 0))
                .map(|seconds| (seconds as f64 - now.lag_seconds).max(0.0)),
            bottleneck,
            evidence,
            next_step,
            per_second: Rates::over(interval),
            time_shares: TimeShares {
                reader_waiting: interval.share(|s| s.reader_waiting),
                reader_working: interval.share(|s| s.reader_working),
                reader_blocked: interval.share(|s| s.reader_blocked),
                index_busy: interval.share(|s| s.index_busy),
                index_saturated: interval.share(|s| s.index_saturated),
            },
            sample: now.clone(),
        }
    }
}

/// Why the process is unhealthy, if it is. An index problem counts only when it causes lag. A MySQL problem counts at
/// once, because the lag cannot be measured without MySQL.
fn alarm(now: &Sample, lag_alarm: Duration) -> Option<String> {
    if now.role == Role::Stopped {
        Some("not running".to_owned())
    } else if now.lag_seconds > lag_alarm.as_secs_f64() {
        Some(format!("the lag is past the alarm of {}", humantime::format_duration(lag_alarm)))
    } else if now.source_problem.is_some() {
        Some("MySQL cannot be read".to_owned())
    } else {
        now.pause()
    }
}

/// Estimates when the backlog will be gone, from the documents that are left and the rate at which they are written.
///
/// While much of the binlog is unread, its documents cannot be counted, and its bytes stand in for them.
fn drain_seconds(interval: Interval) -> Option<f64> {
    if interval.later.role != Role::Active {
        return None;
    }
    if bottleneck::is_keeping_up(interval) {
        return Some(0.0);
    }
    let is_read = |sample: &Sample| sample.unread_bytes <= sample.lag_bytes / 100;
    if !is_read(interval.later) {
        return interval.seconds_to_empty(|s| s.lag_bytes);
    }
    let (documents, rate) = (|s: &Sample| s.waiting + s.rows_to_copy(), interval.rate(|s| s.counts.documents_written));
    if is_read(interval.earlier) && documents(interval.earlier) > 0 {
        // New changes keep coming, so only the net fall counts.
        interval.seconds_to_empty(documents)
    } else {
        (rate > 0.0).then(|| documents(interval.later) as f64 / rate)
    }
}

#[cfg(test)]
mod tests {
    use super::super::sample::TableSample;
    use super::*;

    fn status(earlier: &Sample, later: &Sample) -> Status {
        Status::over(Interval { earlier, later, length: Duration::from_secs(5) }, Duration::from_secs(60))
    }

    fn behind(lag_seconds: f64, lag_bytes: u64) -> Sample {
        Sample {
            role: Role::Active,
            lag_seconds,
            lag_bytes,
            unread_bytes: lag_bytes,
            retention_seconds: Some(100),
            ..Sample::default()
        }
    }

    #[test]
    fn time_to_drain_follows_the_net_fall_of_the_backlog() {
        assert_eq!(status(&behind(30.0, 1500), &behind(20.0, 1000)).drain_seconds, Some(10.0));
        assert_eq!(status(&Sample { waiting: 9, ..behind(20.0, 1000) }, &behind(25.0, 1500)).drain_seconds, None);
        assert_eq!(status(&behind(0.0, 0), &behind(0.0, 0)).drain_seconds, Some(0.0));
    }

    #[test]
    fn time_to_drain_follows_the_queue_once_the_log_is_read() {
        let read = |waiting| Sample { waiting, unread_bytes: 0, ..behind(28.0, 990) };
        assert_eq!(status(&read(300), &read(200)).drain_seconds, Some(10.0));
        assert_eq!(status(&read(200), &read(300)).drain_seconds, None);
        // The queue has only grown because the binlog was being read.
        let mut later = read(200);
        later.counts.documents_written = 500;
        assert_eq!(status(&behind(24.0, 1000), &later).drain_seconds, Some(2.0));
    }

    #[test]
    fn health_and_the_purge_margin_follow_the_lag() {
        let at = |lag| status(&behind(0.0, 0), &behind(lag, 1));
        assert_eq!((at(59.0).healthy, at(59.0).purge_margin_seconds), (true, Some(41.0)));
        assert_eq!((at(200.0).healthy, at(200.0).purge_margin_seconds), (false, Some(0.0)));
    }

    #[test]
    fn the_json_has_the_promised_fields() {
        let tables = vec![TableSample { table: "db.t".into(), ..TableSample::default() }];
        let status = Status::stopped(Sample { dead_letters: 2, tables, ..Sample::default() });
        let json = serde_json::to_value(&status).unwrap();
        let promised = serde_json::json!({
            "running": false, "role": "stopped", "checkpoint": null, "lag_seconds": 0.0, "dead_letters": 2,
            "bottleneck": "idle", "healthy": false,
        });
        promised.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(json.get(key), Some(value), "{key}"));
        assert_eq!((&json["tables"][0]["table"], json["tables"][0].get("copy")), (&"db.t".into(), Some(&().into())));
    }
}
