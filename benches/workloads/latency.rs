//! How long one change takes to arrive.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::limit;
use crate::report::{Latency, Line};
use crate::throughput::timed;
use crate::trial::Trial;
use test_support::Http;
use test_support::ledger::following;
use test_support::proxy::IndexProxy;
use test_support::usage::Usage;

/// The index's own time to take one document.
pub fn round_trips(trial: &Trial, index: &Http, query: &str) -> Vec<Duration> {
    let hit = trial.case.cluster.hits(&trial.case.index("billing_result")).remove(0);
    (0..100).map(|_| timed(|| limit::bulk(index, &hit.index, query, limit::lines("index", &hit))).0).collect()
}

/// A proxy notes when each write is answered, so its own delay counts against the binary.
pub fn steady(trial: &Trial, per_second: u64, commits: u64) -> Vec<Line> {
    const FIRST_BILL: u64 = 2;
    let bills_a_commit = per_second.div_ceil(1000);
    let interval = Duration::from_secs(2 * bills_a_commit) / per_second as u32;
    let proxy = IndexProxy::start(&trial.index.url);
    let binary = trial.binary.clone().set("--es", &proxy.url);
    let running = following(&binary);
    trial.await_link();
    let mut session = trial.case.session();
    proxy.note_acknowledgements();

    let (started, idle) = (Instant::now(), Usage::of(running.pid()).unwrap_or_default());
    let commit = |number: u64| {
        std::thread::sleep((interval * number as u32).saturating_sub(started.elapsed()));
        let first = FIRST_BILL + number * bills_a_commit;
        session.sql(&format!("BEGIN; CALL add_bills({first}, {}); COMMIT", first + bills_a_commit - 1));
        Instant::now()
    };
    let committed: Vec<_> = (0..commits).map(commit).collect();
    let changes = 2 * bills_a_commit * commits;
    let offered = changes as f64 / started.elapsed().as_secs_f64();
    binary.wait();
    let usage = Usage::of(running.pid()).unwrap_or_default();
    running.stop();

    let delay = |(id, acknowledged): (String, Instant)| {
        let number = (id.parse::<u64>().unwrap() - FIRST_BILL) / bills_a_commit;
        acknowledged.saturating_duration_since(committed[number as usize])
    };
    let samples: Vec<_> = proxy.acknowledgements().into_iter().map(delay).collect();
    assert!(samples.len() as u64 >= changes, "changes were lost");
    let cpu = (usage.cpu - idle.cpu).as_secs_f64() * 1e6 / changes as f64;
    let note = format!("{offered:.0} changes/s offered, {cpu:.1} µs a change, {:.0} MiB", usage.peak_mib);
    let limit = round_trips(trial, &Http::at(&proxy.url), "");
    vec![Line::Latency(Latency { name: trial.workload.name, samples, limit, note })]
}

/// Each sample includes starting the `wait` command.
pub fn wait(trial: &Trial, rounds: u64) -> Vec<Line> {
    let (case, binary) = (&trial.case, &trial.binary);
    let running = following(binary);
    trial.await_link();
    let mut session = case.session();
    let count = format!("/{}/_count", case.index("billing_result"));
    let round = |revision: u64| {
        session.sql(&format!("UPDATE billing_result SET revision = {revision}"));
        let waited = timed(|| binary.wait()).0;
        let found = case.cluster.call("POST", &count, json!({"query": {"term": {"revision": revision}}}));
        assert_eq!(found["count"], 1, "a search after wait was stale");
        waited
    };
    let samples = (2..2 + rounds).map(round).collect();
    running.stop();
    let (limit, note) = (round_trips(trial, &trial.index, "&refresh=true"), format!("{rounds} rounds, none stale"));
    vec![Line::Latency(Latency { name: trial.workload.name, samples, limit, note })]
}
