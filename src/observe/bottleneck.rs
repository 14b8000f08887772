//! Finds the stage that limits the pipeline's throughput.
//!
//! A slow stage also slows the stages before it (back pressure). So the index is checked first, and MySQL is named only
//! if no later stage is the limit.

use serde::Serialize;

use super::sample::{Interval, Role};

/// A lag below this is normal latency, not a backlog.
const KEEPING_UP_SECONDS: f64 = 1.0;
const SLOW_RESPONSE_SECONDS: f64 = 0.5;
const ADD_CAPACITY_ADVICE: &str =
    "Give the cluster more CPU, shards or nodes. More --memory lets a backlog skip more superseded writes.";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Bottleneck {
    Idle,
    Source,
    Decoding,
    Index,
}

impl Bottleneck {
    pub(super) const ALL: [Self; 4] = [Self::Idle, Self::Source, Self::Decoding, Self::Index];

    pub fn name(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Source => "source",
            Self::Decoding => "decoding",
            Self::Index => "index",
        }
    }
}

pub(super) struct Diagnosis {
    pub bottleneck: Bottleneck,
    pub evidence: String,
    pub next_step: &'static str,
}

fn diagnosis(bottleneck: Bottleneck, evidence: impl Into<String>, next_step: &'static str) -> Diagnosis {
    Diagnosis { bottleneck, evidence: format!("{}.", evidence.into().trim_end_matches('.')), next_step }
}

fn percent_of_time(share: f64) -> String {
    format!("{:.0}% of the time", share * 100.0)
}

pub(super) fn diagnose(interval: Interval) -> Diagnosis {
    let now = interval.later;
    match now.role {
        Role::Stopped => return diagnosis(Bottleneck::Idle, "Nothing is running", "Start `binlog2es run`."),
        Role::Standby => {
            return diagnosis(
                Bottleneck::Idle,
                "Another process holds the lease",
                "None: this one takes over if that stops.",
            );
        }
        Role::Active => {}
    }
    if let Some(problem) = &now.index_problem {
        if let Some(evidence) = overload_evidence(interval) {
            return diagnosis(Bottleneck::Index, evidence, ADD_CAPACITY_ADVICE);
        }
        let evidence = format!("The index is not taking writes: {problem}");
        return diagnosis(
            Bottleneck::Index,
            evidence,
            "Check the cluster's health and load. Writing resumes by itself.",
        );
    }
    if let Some(problem) = &now.source_problem {
        let evidence = format!("MySQL cannot be read: {problem}");
        return diagnosis(
            Bottleneck::Source,
            evidence,
            "Check MySQL and the network to it. Reading resumes by itself.",
        );
    }
    if is_keeping_up(interval) {
        return diagnosis(Bottleneck::Idle, "The index is keeping up with MySQL", "None.");
    }
    diagnose_index(interval).unwrap_or_else(|| diagnose_reader(interval))
}

pub(super) fn is_keeping_up(interval: Interval) -> bool {
    let Interval { earlier, later, length } = interval;
    // A busy source is always a little ahead. That is a backlog only if both samples show over a second of reading.
    let persistent_lag_bytes = if length.is_zero() { 0 } else { earlier.lag_bytes.min(later.lag_bytes) };
    later.lag_seconds < KEEPING_UP_SECONDS
        && persistent_lag_bytes as f64 <= interval.rate(|s| s.counts.bytes_read) * KEEPING_UP_SECONDS
        && later.copies().next().is_none()
}

fn overload_evidence(interval: Interval) -> Option<String> {
    let (refused, requests) = (interval.count(|s| s.counts.refusals), interval.count(|s| s.counts.requests));
    (refused > 0).then(|| format!("The index is overloaded: {refused} of the last {requests} requests met status 429"))
}

fn diagnose_index(interval: Interval) -> Option<Diagnosis> {
    let busy = interval.share(|s| s.index_busy);
    let saturated = interval.share(|s| s.index_saturated);
    let blocked = interval.share(|s| s.reader_blocked);
    // Little's law: response time = requests in flight / responses per second.
    let in_flight = busy * interval.later.in_flight.max(1) as f64;
    let responds_slowly = in_flight >= interval.rate(|s| s.counts.requests) * SLOW_RESPONSE_SECONDS;

    let evidence = if let Some(evidence) = overload_evidence(interval).filter(|_| busy >= 0.5) {
        evidence
    } else if saturated >= 0.5 {
        format!("Changes waited for the index to take another request {}", percent_of_time(saturated))
    } else if blocked >= 0.25 {
        format!("The queue to the index was full {}", percent_of_time(blocked))
    } else if busy >= 0.8 && responds_slowly {
        format!("The index answers slowly, and had a request open {}", percent_of_time(busy))
    } else {
        let next_step = "Run `binlog2es check` and apply its remedy.";
        return interval.later.pause().map(|pause| diagnosis(Bottleneck::Index, pause, next_step));
    };
    Some(diagnosis(Bottleneck::Index, evidence, ADD_CAPACITY_ADVICE))
}

fn diagnose_reader(interval: Interval) -> Diagnosis {
    let working = interval.share(|s| s.reader_working);
    let waiting = interval.share(|s| s.reader_waiting);
    let busy = interval.share(|s| s.index_busy);
    if working > waiting {
        let evidence = format!("The reader was decoding {}, and the index had room", percent_of_time(working));
        let next_step = "Give this process a free or faster core, or split the tables between two processes.";
        diagnosis(Bottleneck::Decoding, evidence, next_step)
    } else if interval.later.copies().next().is_some() {
        let evidence = "The copy is waiting for rows from MySQL, and the index has room";
        diagnosis(Bottleneck::Source, evidence, "Check MySQL's load, and raise --copy-rate if it is set.")
    } else if interval.later.lag_bytes == 0 && busy >= 0.5 {
        let evidence = format!("The binlog is read to its end, and the index was busy {}", percent_of_time(busy));
        diagnosis(Bottleneck::Index, evidence, "Check the cluster's load if the lag does not fall.")
    } else {
        let evidence = format!("The reader waited for MySQL {}, although it is behind", percent_of_time(waiting));
        diagnosis(Bottleneck::Source, evidence, "Check MySQL's load and disk, and the network to it.")
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::sample::{CopyProgress, Counts, Sample, TableSample};
    use super::*;

    /// Diagnoses ten seconds that end with a lag of 30 s and a reader that mostly waited. `change` edits the last sample.
    fn after(change: impl FnOnce(&mut Sample)) -> Bottleneck {
        let earlier = Sample { role: Role::Active, lag_bytes: 50_000, ..Sample::default() };
        let mut later = Sample {
            lag_seconds: 30.0,
            counts: Counts { bytes_read: 1_000_000, requests: 500, ..Counts::default() },
            reader_waiting: Duration::from_secs(9),
            reader_working: Duration::from_secs(1),
            ..earlier.clone()
        };
        change(&mut later);
        diagnose(Interval { earlier: &earlier, later: &later, length: Duration::from_secs(10) }).bottleneck
    }

    const MOSTLY: Duration = Duration::from_secs(9);

    #[test]
    fn keeping_up_is_idle_even_when_busy() {
        assert_eq!(after(|s| (s.lag_seconds, s.index_busy) = (0.1, MOSTLY)), Bottleneck::Idle);
        assert_eq!(after(|s| s.role = Role::Standby), Bottleneck::Idle);
    }

    #[test]
    fn a_waiting_reader_that_is_behind_is_the_source() {
        assert_eq!(after(|_| {}), Bottleneck::Source);
        assert_eq!(after(|s| s.index_busy = MOSTLY), Bottleneck::Source, "many quick requests");
        assert_eq!(after(|s| (s.lag_seconds, s.counts.bytes_read) = (0.0, 1000)), Bottleneck::Source);
        assert_eq!(after(|s| (s.lag_seconds, s.source_problem) = (0.0, Some("down".into()))), Bottleneck::Source);
        let copy = TableSample { copy: Some(CopyProgress::default()), ..TableSample::default() };
        assert_eq!(after(|s| (s.lag_seconds, s.lag_bytes, s.tables) = (0.0, 0, vec![copy])), Bottleneck::Source);
    }

    #[test]
    fn a_working_reader_is_decoding_unless_the_index_is_full() {
        let work = |s: &mut Sample| std::mem::swap(&mut s.reader_waiting, &mut s.reader_working);
        assert_eq!(after(work), Bottleneck::Decoding);
        let saturated = |s: &mut Sample| {
            work(s);
            s.index_saturated = MOSTLY;
        };
        assert_eq!(after(saturated), Bottleneck::Index);
    }

    #[test]
    fn a_slow_refusing_or_absent_index_is_named() {
        assert_eq!(after(|s| s.reader_blocked = MOSTLY), Bottleneck::Index);
        assert_eq!(after(|s| (s.index_busy, s.counts.refusals) = (MOSTLY, 3)), Bottleneck::Index);
        assert_eq!(after(|s| (s.index_busy, s.counts.requests) = (MOSTLY, 0)), Bottleneck::Index, "one stuck request");
        assert_eq!(after(|s| s.index_problem = Some("down".into())), Bottleneck::Index);
    }
}
