//! How long a change, or a `wait --where`, takes while a backlog waits for a slow index.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::latency::round_trips;
use crate::report::{Latency, Line};
use crate::throughput::timed;
use crate::trial::Trial;
use test_support::PATIENCE;
use test_support::ledger::following;
use test_support::proxy::{IndexFault, IndexProxy};

const WRITES_A_SECOND: u32 = 5000;
const TABLE: &str = "billing_result";
/// As `add_bills` deals them out.
const MERCHANTS: u64 = 5000;

struct Samples {
    name: &'static str,
    times: Vec<Duration>,
    about: String,
}

/// Commits the load, and then takes each set of samples in turn. Its note says how much was still waiting after it.
fn behind_backlog(trial: &Trial, measures: &[&dyn Fn() -> Samples]) -> Vec<Line> {
    let proxy = IndexProxy::start(&trial.index.url);
    let binary = trial.binary.clone().set("--es", &proxy.url).set("--memory", "64MiB");
    let running = following(&binary);
    trial.await_link();
    let copied = proxy.traffic().writes;
    proxy.set(IndexFault::Throttle(WRITES_A_SECOND));
    trial.case.sql(&trial.workload.load);
    let unwritten = || (copied + trial.workload.changes).saturating_sub(proxy.traffic().writes);
    let measured: Vec<_> = measures.iter().map(|measure| (unwritten(), measure(), unwritten())).collect();
    proxy.heal();
    binary.wait();
    running.stop();

    let limit = round_trips(trial, &trial.index, "");
    let line = |(before, Samples { name, times, about }, after)| {
        let note = format!("{about}; the backlog went from {before} to {after}");
        Line::Latency(Latency { name, samples: times, limit: limit.clone(), note })
    };
    measured.into_iter().map(line).collect()
}

/// From the commit until the document shows the edit. The rows are spread over the backlog, from its end backwards.
pub fn edit(trial: &Trial) -> Vec<Line> {
    const EDITS: u64 = 20;
    let (case, rows) = (&trial.case, trial.workload.changes);
    // The edits are spread over a third of the time that the backlog takes.
    let pause = Duration::from_secs(rows) / WRITES_A_SECOND / (3 * EDITS as u32);
    let edit = |number: u64| {
        let id = rows - number * (rows / EDITS);
        case.sql(&format!("UPDATE {TABLE} SET revision = 999 WHERE id = {id}"));
        let committed = Instant::now();
        while case.cluster.document(&case.index(TABLE), &id.to_string()).is_none_or(|row| row["revision"] != 999) {
            assert!(committed.elapsed() < PATIENCE, "the edit did not arrive");
            std::thread::sleep(Duration::from_millis(5));
        }
        let delay = committed.elapsed();
        std::thread::sleep(pause.saturating_sub(delay));
        delay
    };
    let edits =
        || Samples { name: trial.workload.name, times: (0..EDITS).map(edit).collect(), about: "one row".into() };
    behind_backlog(trial, &[&edits])
}

/// Each sample includes starting the `wait` command. Each scope is a range of merchants that no earlier one had.
pub fn wait_where(trial: &Trial) -> Vec<Line> {
    const WAITERS: u64 = 20;
    let (case, rows) = (&trial.case, trial.workload.changes);
    let merchants = (500 * MERCHANTS / rows).clamp(1, MERCHANTS / 100);
    let wait = |scope: u64| {
        let (first, end) = (scope * merchants, (scope + 1) * merchants);
        let condition = format!("merchant_id >= {first} AND merchant_id < {end}");
        let waited =
            timed(|| trial.binary.ok(&["wait", "--timeout", "10m", "--table", TABLE, "--where", &condition])).0;
        let revised = [json!({"range": {"merchant_id": {"gte": first, "lt": end}}}), json!({"term": {"revision": 2}})];
        let search = json!({"query": {"bool": {"filter": revised}}});
        let found = case.cluster.call("POST", &format!("/{}/_count", case.index(TABLE)), search)["count"].to_string();
        (waited, condition, found)
    };
    // MySQL is asked afterwards, so that the check does not delay the waiters that are still running.
    let checked = |name, about: &str, waits: Vec<(Duration, String, String)>| {
        for (_, condition, found) in &waits {
            let rows = case.value(&format!("SELECT COUNT(*) FROM {TABLE} WHERE {condition}"));
            assert_eq!(*found, rows, "a search after wait was stale");
        }
        let about = format!("{about} {} rows or so", rows * merchants / MERCHANTS);
        Samples { name, times: waits.into_iter().map(|(waited, ..)| waited).collect(), about }
    };
    let at_once = |scope: fn(u64) -> u64| {
        std::thread::scope(|threads| {
            let waiters: Vec<_> = (0..WAITERS).map(|waiter| threads.spawn(move || wait(scope(waiter)))).collect();
            waiters.into_iter().map(|waiter| waiter.join().unwrap()).collect()
        })
    };
    let alone = || checked(trial.workload.name, "alone, for", (0..10).map(wait).collect());
    let same = || checked("where-20-same", "20 at once, all for the same", at_once(|_| 10));
    let apart = || checked("where-20-apart", "20 at once, each for its own", at_once(|waiter| 11 + waiter));
    behind_backlog(trial, &[&alone, &same, &apart])
}
