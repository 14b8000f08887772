//! Random tables under random writes and schema changes, with restarts between, end equal.
//!
//! A seed fixes one table's whole story, whichever seeds share its process. `TEST_SEEDS` gives their number and
//! `TEST_FIRST_SEED` the first. Odd seeds use the TLS link.

mod column;
mod story;

use std::sync::Mutex;

use story::Story;

use crate::support::{Case, Link, setting};

const TABLES_PER_PROCESS: usize = 20;

#[test]
fn tables_end_equal() {
    let number = |name, default| setting(name).map_or(default, |number| number.parse::<u64>().expect(name));
    let first = number("TEST_FIRST_SEED", 0);
    let seeds = first..first + number("TEST_SEEDS", 40);
    let (plain, tls): (Vec<_>, Vec<_>) = seeds.partition(|&seed| Link::for_seed(seed) == Link::Plain);
    let batches = plain.chunks(TABLES_PER_PROCESS).chain(tls.chunks(TABLES_PER_PROCESS));
    let (batches, failures) = (Mutex::new(batches), Mutex::new(Vec::new()));
    let next = || batches.lock().unwrap().next();
    std::thread::scope(|scope| {
        // Two at a time, since a batch spends much of its time waiting for one server or the other.
        for _ in 0..2 {
            scope.spawn(|| {
                while let Some(batch) = next() {
                    let failed = std::panic::catch_unwind(|| run(batch));
                    failures.lock().unwrap().extend(failed.unwrap_or_else(|_| vec![format!("one of {batch:?}")]));
                }
            });
        }
    });
    assert_eq!(failures.into_inner().unwrap(), [""; 0], "run one alone with TEST_FIRST_SEED=seed TEST_SEEDS=1");
}

/// The seeds must share a link. Returns those that failed.
fn run(seeds: &[u64]) -> Vec<String> {
    let case = Case::new();
    let mariadb = case.mysql.is_mariadb();
    let mut stories: Vec<_> = seeds.iter().map(|&seed| Story::new(seed, mariadb)).collect();
    let mut failed = Vec::new();
    let advance = |stories: &mut Vec<Story>| {
        let mut session = case.session();
        stories.iter_mut().for_each(|story| session.sql(&story.next_chapter()));
    };
    // A later copy would hide a wrong value, so the tables are compared at each stage.
    let mut compare = |stories: &mut Vec<Story>| {
        stories.retain(|story| {
            let Err(faults) = case.compare(&case.expected(&story.table), &case.index(&story.table)) else {
                return true;
            };
            eprintln!("--- seed {}: {faults}\n{}", story.seed, story.told);
            failed.push(story.seed.to_string());
            false
        })
    };

    advance(&mut stories);
    let binlog2es = case.follow(&stories.iter().map(|story| story.table.as_str()).collect::<Vec<_>>());
    let binlog2es = binlog2es.link(Link::for_seed(seeds[0]));
    let running = binlog2es.start();
    binlog2es.wait();
    advance(&mut stories);
    binlog2es.wait();
    compare(&mut stories);

    advance(&mut stories);
    running.kill();
    advance(&mut stories);
    binlog2es.catch_up();
    compare(&mut stories);

    advance(&mut stories);
    binlog2es.catch_up();
    compare(&mut stories);
    failed
}
