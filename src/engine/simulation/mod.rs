//! Drives the real engine through random commits, DDL, refusals, late requests, crashes and takeovers.
//!
//! MySQL, the index, the store and the clock are models. The workers give the same commands in the same order as the
//! real ones, and a seed decides how their steps interleave. Only the engine decides what is written or stored.
//!
//! | Module | Job |
//! |---|---|
//! | `rules` | The tables' rules and plans, and where a row's document belongs |
//! | `mysql`, `workload` | The tables with their binlog, and the transactions that change them |
//! | `cluster` | The indices, and what can happen to a request |
//! | `process` | One run of binlog2es: its engine, store and lease |
//! | `workers` | The reader, the writer, the backfills and the jobs |
//! | `faults` | The course of one seed, from the first start to the calm at the end |
//! | `checks` | The promises |
//! | `world`, `scheduler` | All of the above together, and the clock |
//!
//! `TEST_SEEDS` is the number of seeds, and `TEST_FIRST_SEED` the first.

mod checks;
mod cluster;
mod faults;
mod mysql;
mod process;
mod rules;
mod scheduler;
mod workers;
mod workload;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use world::{Event, World};

const USUAL_SEEDS: u64 = 1000;
const TRACE_LINES: usize = 80;

struct Report {
    failure: Option<String>,
    counts: Vec<u64>,
    /// Empty unless it was asked for.
    trace: Vec<String>,
}

fn run(seed: u64, traces: bool) -> Report {
    let world = World::new(seed, traces);
    let failure = catch_unwind(AssertUnwindSafe(|| faults::play(&world))).err().map(|panic| {
        let text = panic.downcast_ref::<&str>().map(|text| text.to_string());
        let cause = text.or(panic.downcast_ref::<String>().cloned()).unwrap_or_default();
        format!("{cause}\n{:?}\n{:?}", world.rules.shape, world.budget)
    });
    world.scheduler.clear();
    Report { failure, counts: world.counts.take(), trace: world.trace.take().unwrap_or_default() }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |number| number.parse().expect(name))
}

#[test]
fn every_seed_keeps_the_promises() {
    let (first, seeds) = (setting("TEST_FIRST_SEED", 0), setting("TEST_SEEDS", USUAL_SEEDS));
    let (next, failed, counts) = (AtomicU64::new(first), AtomicU64::new(u64::MAX), Mutex::new([0; Event::ALL.len()]));
    let take_seed = || {
        let seed = next.fetch_add(1, Ordering::Relaxed);
        (seed < first + seeds && seed < failed.load(Ordering::Relaxed)).then_some(seed)
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(seed) = take_seed() {
                    let report = run(seed, false);
                    failed.fetch_min(report.failure.map_or(u64::MAX, |_| seed), Ordering::Relaxed);
                    counts.lock().iter_mut().zip(report.counts).for_each(|(sum, count)| *sum += count);
                }
            });
        }
    });
    let seed = failed.into_inner();
    if seed < u64::MAX {
        let Report { failure, trace, .. } = run(seed, true);
        // A seed that is run alone shows all of its trace.
        let skipped = if seeds == 1 { 0 } else { trace.len().saturating_sub(TRACE_LINES) };
        let (trace, failure) = (trace[skipped..].join("\n"), failure.expect("the seed fails the second time too"));
        panic!("{trace}\nseed {seed}: {failure}\nrun it alone with TEST_FIRST_SEED={seed} TEST_SEEDS=1");
    }
    for (event, count) in Event::ALL.iter().zip(counts.into_inner()) {
        println!("{count:>10} {event:?}");
        assert!(count > 0 || seeds < USUAL_SEEDS, "{event:?} never happened");
    }
}

#[test]
fn a_seed_takes_the_same_course_each_time() {
    for seed in 0..20 {
        let (first, second) = (run(seed, true).trace, run(seed, true).trace);
        assert!(first.len() > 20 && first == second, "seed {seed}");
    }
}
