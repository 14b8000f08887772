//! A second process for the same source and index.

use std::time::{Duration, Instant};

use crate::faults::dead_letters;
use crate::faults::ledger::{Ledger, following};
use crate::support::proxy::IndexFault;
use crate::support::{Binlog2es, Running, Signal, until};

const LEASE: Duration = Duration::from_secs(10);

#[track_caller]
pub fn await_role(binary: &Binlog2es, role: &str) {
    until(&format!("the role {role}"), || binary.status()["role"] == role);
}

#[track_caller]
pub fn stand_by(binary: &Binlog2es) -> Running {
    let running = binary.start();
    await_role(binary, "standby");
    running
}

/// Lets the holder renew its lease, which publishes its checkpoint.
pub fn await_publication() {
    std::thread::sleep(Duration::from_secs(3));
}

#[test]
fn a_second_run_on_the_same_state_is_refused() {
    let ledger = Ledger::new(5);
    let binary = ledger.binary();
    let _running = following(&binary);
    binary.run(&["run"]).refuses(&binary.state().display().to_string());
    ledger.change();
    ledger.assert_settles(&binary);
}

#[test]
fn a_standby_takes_over_from_a_dead_holder_without_a_copy() {
    let ledger = Ledger::new(200);
    let ((holder_proxy, holder), (standby_proxy, standby)) = (ledger.behind_proxy(), ledger.behind_proxy());
    let holding = following(&holder);
    let _standing = stand_by(&standby);
    ledger.change();
    ledger.assert_settles(&holder);
    await_publication();
    holder_proxy.provoke(IndexFault::Withhold, || ledger.sql("DELETE FROM ledger WHERE id = 50"));
    await_publication();
    assert_eq!(standby_proxy.traffic().bulk_requests, 0, "the standby wrote");

    holding.kill();
    let died = Instant::now();
    ledger.sql("UPDATE ledger SET revision = 9 WHERE id = 60");
    until("the standby to write", || standby_proxy.traffic().writes > 0);
    assert!(died.elapsed() < Duration::from_secs(15), "the take-over took {:?}", died.elapsed());
    ledger.assert_settles(&standby);
    let status = standby.status();
    assert!(status["role"] == "active" && status["rows_copied"] == 0, "{status}");
}

#[test]
fn neither_a_restart_nor_a_clean_hand_over_waits_for_the_lease() {
    let ledger = Ledger::new(5);
    let (first, second) = (ledger.binary(), ledger.binary());
    following(&first).kill();
    let died = Instant::now();
    let restarted = first.start();
    await_role(&first, "active");
    assert!(died.elapsed() < LEASE * 4 / 5, "the restart waited {:?}", died.elapsed());

    let _standing = stand_by(&second);
    restarted.stop();
    let stopped = Instant::now();
    await_role(&second, "active");
    assert!(stopped.elapsed() < LEASE * 4 / 5, "the hand-over waited {:?}", stopped.elapsed());
    ledger.change();
    ledger.assert_settles(&second);
}

#[test]
fn a_standby_inherits_dead_letters_and_an_unfinished_copy() {
    const ROWS: u64 = 8000;
    let ledger = Ledger::new(ROWS).with_narrow_mapping();
    ledger.sql("UPDATE ledger SET revision = 1000 WHERE id = 3");
    let (holder, standby) = (ledger.binary().set("--copy-rate", 500), ledger.binary());
    let holding = holder.start();
    until("a dead letter", || holder.status()["dead_letters"] == 1);
    let _standing = stand_by(&standby);
    await_publication();
    holding.kill();
    assert!(ledger.cluster.count(&ledger.index) < ROWS - 1, "the copy was already done");

    await_role(&standby, "active");
    standby.run(&["wait", "--timeout", "90s"]).has_dead_letters();
    assert_eq!(dead_letters::keys(&standby), ["3"]);
    ledger.sql("UPDATE ledger SET revision = 1 WHERE id = 3");
    ledger.assert_settles(&standby);
}

#[test]
fn a_frozen_holder_wakes_to_write_nothing_and_can_take_over_later() {
    let ledger = Ledger::new(20);
    let ((proxy, holder), standby) = (ledger.behind_proxy(), ledger.binary());
    let mut holding = following(&holder);
    let standing = stand_by(&standby);
    // It freezes with a change in hand that it will want to send again.
    proxy.provoke(IndexFault::RefuseRequests(429), || ledger.change());
    holding.signal(Signal::SIGSTOP);
    await_role(&standby, "active");
    ledger.change();
    ledger.assert_settles(&standby);

    proxy.heal();
    let writes = proxy.traffic().writes;
    holding.signal(Signal::SIGCONT);
    await_role(&holder, "standby");
    assert_eq!(proxy.traffic().writes, writes, "it wrote without the lease");

    standing.stop();
    await_role(&holder, "active");
    ledger.assert_settles(&holder);
}
