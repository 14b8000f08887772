//! Processes that are not each other's standby, and still must not write to one index together.

use std::fs;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::faults::ledger::following;
use crate::scenario::{never_goes_back, numbered_rows, writer};
use crate::support::process::copy_folder;
use crate::support::proxy::{IndexFault, IndexProxy};
use crate::support::{Binlog2es, Case, Running, Signal, meanwhile, until};

/// Long enough for a process to renew its lease twice.
const TWO_RENEWALS: Duration = Duration::from_secs(5);

/// A `run` whose writes are counted.
struct Contender {
    binary: Binlog2es,
    proxy: IndexProxy,
}

impl Contender {
    fn new(case: &Case, binary: Binlog2es) -> Self {
        let proxy = IndexProxy::start(&case.cluster.url);
        Self { binary: binary.set("--es", &proxy.url), proxy }
    }

    fn requests(&self) -> u64 {
        self.proxy.traffic().bulk_requests
    }

    /// `status` may fail, because the process may exit while it answers.
    fn stands_by(&self) -> bool {
        let status = self.binary.run(&["status", "--json"]).stdout;
        serde_json::from_str::<Value>(&status).is_ok_and(|status| status["role"] == "standby")
    }

    /// It stands by or exits 2, and its count of bulk requests stays at `requests`.
    #[track_caller]
    fn assert_gives_way(&self, mut running: Running, requests: u64) {
        let start = Instant::now();
        until("the process to stand by or exit", || {
            let gave_way = !running.is_alive() || (start.elapsed() > TWO_RENEWALS && self.stands_by());
            assert_eq!(self.requests(), requests, "two processes wrote to one index");
            gave_way
        });
        if !running.is_alive() {
            running.finish().exits(2);
        }
    }
}

fn two_tables() -> Case {
    let case = Case::new();
    numbered_rows(&case, 5);
    case.sql("CREATE TABLE u LIKE t; INSERT INTO u SELECT * FROM t");
    case
}

/// Runs `body` while a counter in `t` rises, and a reader checks that its document never goes back.
fn while_counting<T>(case: &Case, body: impl FnOnce() -> T) -> T {
    let index = case.index("t");
    let count = writer(case.session(), || "UPDATE t SET n = n + 1 WHERE id = 1".into());
    meanwhile(vec![count, never_goes_back(case, &index, "1", "n")], body)
}

#[track_caller]
fn assert_frozen_process_gives_way(its_tables: &[&str], successors_tables: &[&str]) {
    let case = two_tables();
    let (first, successor) = (Contender::new(&case, case.follow(its_tables)), case.follow(successors_tables));
    let mut frozen = following(&first.binary);
    frozen.signal(Signal::SIGSTOP);
    let mut active = following(&successor);

    let requests = first.requests();
    while_counting(&case, || {
        frozen.signal(Signal::SIGCONT);
        first.assert_gives_way(frozen, requests);
    });
    active.assert_alive();
    successor.wait();
    case.assert_followed(successors_tables);
}

#[test]
fn a_frozen_process_gives_way_to_one_with_more_tables() {
    assert_frozen_process_gives_way(&["t"], &["t", "u"]);
}

#[test]
fn a_frozen_process_gives_way_to_one_with_fewer_tables() {
    assert_frozen_process_gives_way(&["t", "u"], &["t"]);
}

#[test]
fn of_two_processes_that_start_together_one_writes() {
    let case = two_tables();
    let contenders = [&["t"][..], &["t", "u"]].map(|tables| Contender::new(&case, case.follow(tables)));
    // With slow requests, each looks for the other's lease before the other has written it.
    contenders.iter().for_each(|contender| contender.proxy.set(IndexFault::Delay(Duration::from_millis(400))));
    let mut processes = Vec::from(contenders.each_ref().map(|contender| contender.binary.spawn(&["run"])));
    until("one of them to write", || contenders.iter().any(|contender| contender.requests() > 0));
    contenders.iter().for_each(|contender| contender.proxy.heal());

    let loser = usize::from(contenders[0].requests() > 0);
    while_counting(&case, || contenders[loser].assert_gives_way(processes.remove(loser), 0));
    contenders[1 - loser].binary.wait();
    case.assert_followed(&["t"]);
}

/// The clone has the host name and the path of the original, as a cloned virtual machine has.
#[track_caller]
fn assert_clone_stands_by(start_and_copy: impl FnOnce(&Binlog2es, &dyn Fn()) -> Running) {
    let case = two_tables();
    let binary = case.follow(&["t"]);
    let (state, copy, moved) = (binary.state(), binary.folder().join("copy"), binary.folder().join("moved"));
    binary.catch_up();
    let mut running = start_and_copy(&binary, &|| copy_folder(&state, &copy));
    fs::rename(&state, &moved).unwrap();
    fs::rename(&copy, &state).unwrap();
    let (original, clone) = (binary.clone().set("--state", moved.display()), Contender::new(&case, binary));

    let _standing = while_counting(&case, || {
        let (standing, start) = (clone.binary.start(), Instant::now());
        until("the clone to stand by", || {
            assert_eq!(clone.requests(), 0, "the clone wrote beside the original");
            start.elapsed() > TWO_RENEWALS && clone.stands_by()
        });
        running.assert_alive();
        assert_eq!(original.status()["role"], "active");
        running.kill();
        until("the clone to take over", || clone.requests() > 0);
        standing
    });
    clone.binary.wait();
    case.assert_followed(&["t"]);
}

#[test]
fn a_clone_of_a_running_process_stands_by() {
    assert_clone_stands_by(|binary, copy_state| {
        let mut running = following(binary);
        running.signal(Signal::SIGSTOP);
        copy_state();
        running.signal(Signal::SIGCONT);
        running
    });
}

#[test]
fn a_clone_that_was_made_before_the_start_stands_by() {
    assert_clone_stands_by(|binary, copy_state| {
        copy_state();
        following(binary)
    });
}
