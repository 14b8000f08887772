//! How fast a backlog drains, and how fast a table is copied and verified.

use std::time::{Duration, Instant};

use crate::limit::{self, Requests};
use crate::report::{Line, Rate};
use crate::trial::Trial;
use test_support::cluster::Hit;
use test_support::ledger::following;
use test_support::usage::Usage;
use test_support::{Running, Signal, until};

fn documents(trial: &Trial) -> Vec<Hit> {
    trial.case.cluster.hits(&trial.pattern())
}

/// A figure counts only if the indices have one document for each row.
fn checked_documents(trial: &Trial) -> Vec<Hit> {
    let mut session = trial.case.session();
    let like = |pattern: &str| format!("SHOW TABLES LIKE '{}';", pattern.replace('*', "%"));
    let tables = session.rows(&trial.workload.rules.iter().map(|rule| like(rule.0)).collect::<String>());
    let count = |table: &Vec<String>| session.value(&format!("SELECT COUNT(*) FROM {}", table[0])).parse::<usize>();
    let documents = documents(trial);
    assert_eq!(Ok(documents.len()), tables.iter().map(count).sum(), "the documents are not as many as the rows");
    documents
}

/// A JVM reaches its full speed only after about a million documents.
pub fn warm_up(trial: &Trial) {
    trial.case.sql(&trial.workload.load);
    trial.binary.catch_up();
    let documents = documents(trial);
    for _ in 0..3 {
        limit::empty_indices(trial);
        for _insert_then_update in 0..2 {
            Requests::between(&[], &documents).post(&trial.index);
        }
    }
}

pub fn backlog(trial: &Trial) -> Vec<Line> {
    let (workload, binary) = (trial.workload, &trial.binary);
    let first_start = timed(|| drop(binary.catch_up())).0;
    // A new process, so that the peak memory is the backlog's and not the copy's.
    let (restart, mut running) = timed(|| following(binary));
    trial.await_link();
    let before = documents(trial);
    running.signal(Signal::SIGSTOP);
    trial.case.sql(&workload.load);

    let idle = Usage::of(running.pid()).unwrap_or_default();
    let timing = trial.time(|| {
        running.signal(Signal::SIGCONT);
        binary.wait();
    });
    let usage = Usage::of(running.pid()).unwrap_or_default();
    running.stop();

    let (limit, keys) = if workload.route.instant_index {
        assert!(timing.writes >= workload.changes, "changes were lost");
        (None, workload.changes)
    } else {
        let after = checked_documents(trial);
        let (limit, keys) = limit::measure(trial, &before, &after);
        (Some(limit).filter(|_| !workload.spares_the_index), keys)
    };
    let has_wildcard = workload.rules.iter().any(|rule| rule.0.contains('*'));
    let note = format!("first start {first_start:.1?}, restart {restart:.1?}");
    vec![Line::Rate(Rate {
        name: workload.name,
        changes: workload.changes,
        elapsed: timing.elapsed,
        limit,
        writes_a_key: Some(timing.writes as f64 / keys as f64),
        usage: Usage { cpu: usage.cpu - idle.cpu, ..usage },
        mysql_cpu: Some(timing.mysql_cpu),
        note: if has_wildcard { note } else { String::new() },
    })]
}

pub fn copy_and_verify(trial: &Trial) -> Vec<Line> {
    let (case, binary, rows) = (&trial.case, &trial.binary, trial.workload.changes);
    let mut session = case.session();

    let (mut running, mut live_change) = (None, Duration::ZERO);
    let copy = trial.time(|| {
        running = Some(binary.start());
        until("the copy to get under way", || trial.writes() >= rows / 10);
        session.sql("UPDATE billing_result SET revision = 999 WHERE id = 1");
        let has_arrived = || {
            case.cluster.document(&case.index("billing_result"), "1").is_some_and(|source| source["revision"] == 999)
        };
        live_change = timed(|| until("the changed row", has_arrived)).0;
        binary.wait();
    });
    let running = running.unwrap();
    let copy_usage = Usage::of(running.pid()).unwrap_or_default();
    running.stop();

    let (verify, verify_usage) = timed(|| usage_at_exit(binary.spawn(&["verify"])));
    let (limit, keys) = limit::measure_from_nothing(trial, &checked_documents(trial));
    let copied = Rate {
        name: trial.workload.name,
        changes: rows,
        elapsed: copy.elapsed,
        limit: Some(limit),
        writes_a_key: Some(copy.writes as f64 / keys as f64),
        usage: copy_usage,
        mysql_cpu: Some(copy.mysql_cpu),
        note: format!("a row changed meanwhile arrived in {} ms", live_change.as_millis()),
    };
    let note = String::new();
    let verified = Rate {
        name: "verify",
        elapsed: verify,
        writes_a_key: None,
        usage: verify_usage,
        mysql_cpu: None,
        note,
        ..copied
    };
    vec![Line::Rate(copied), Line::Rate(verified)]
}

/// The last reading before the command succeeds.
fn usage_at_exit(mut command: Running) -> Usage {
    let mut usage = Usage::default();
    while command.is_alive() {
        usage = Usage::of(command.pid()).unwrap_or(usage);
        std::thread::sleep(Duration::from_millis(10));
    }
    command.finish().exits(0);
    usage
}

pub fn timed<T>(work: impl FnOnce() -> T) -> (Duration, T) {
    let started = Instant::now();
    let result = work();
    (started.elapsed(), result)
}
