//! A source whose past is gone, or is no longer the one that the checkpoint belongs to.

use std::fs;

use serde_json::json;

use super::ledger::{Ledger, following, twin};
use super::link::{behind_proxy, reset_binlog};
use crate::support::process::copy_folder;
use crate::support::{Binlog2es, MySqlOptions, MySqlServer, Running, scratch};

const LOST: &[&str] = &["is lost", "copying all tables again"];

/// It says what happened, and ends equal by a copy and a clean-up.
#[track_caller]
fn assert_copies_again(ledger: &Ledger, binary: &Binlog2es, running: &Running) {
    ledger.assert_settles(binary);
    assert!(binary.status()["rows_copied"].as_u64().unwrap() >= ledger.cluster.count(&ledger.index));
    running.await_warning(LOST);
}

#[test]
fn after_a_purge_it_copies_again_and_sweeps_only_its_own() {
    let server = MySqlServer::with(&[]);
    let ledger = Ledger::on(&server, 20);
    ledger.sql("CREATE TABLE archive (PRIMARY KEY (id)) SELECT * FROM ledger");
    let binary = ledger.binary().rule("archive", &ledger.index("archive"), "keep_deleted = true");
    binary.catch_up();
    let archived = ledger.expected("archive");
    ledger.cluster.put(&ledger.index, "900", json!({"note": "written by someone else"}));

    ledger.change();
    ledger.sql("DELETE FROM archive WHERE id < 5");
    server.purge_binlogs();
    binary.catch_up().warns(LOST);
    assert!(ledger.cluster.document(&ledger.index, "900").is_some(), "a foreign document was deleted");
    ledger.cluster.delete(&ledger.index, "900");
    ledger.assert_indexed();
    ledger.assert_documents(&archived, &ledger.index("archive"));
}

/// The new log grows past the old checkpoint, with events at the same offsets, so the position alone looks valid.
fn assert_survives_a_reset(gtids: bool) {
    let server = MySqlOptions::default().gtids(gtids).start();
    let ledger = Ledger::on(&server, 20);
    let update = |id: u32| ledger.sql(&format!("UPDATE ledger SET revision = revision + 1 WHERE id = {id}"));
    reset_binlog(&server, 1);
    update(1);
    let binary = ledger.binary();
    binary.catch_up();

    ledger.change();
    // A binlog file's only mark of identity is the second in which it was made.
    std::thread::sleep(std::time::Duration::from_secs(1));
    reset_binlog(&server, 1);
    (2..5).for_each(update);
    assert_copies_again(&ledger, &binary, &binary.start());
}

#[test]
fn a_reset_binlog_is_noticed_by_position() {
    assert_survives_a_reset(false);
}

#[test]
fn a_reset_binlog_is_noticed_with_gtids() {
    assert_survives_a_reset(true);
}

#[test]
fn a_restored_backup_takes_the_index_back_with_it() {
    let mut server = MySqlServer::with(&[]);
    let ledger = Ledger::on(&server, 20);
    let backup = scratch();
    server.kill();
    copy_folder(&server.data(), &backup.path().join("data"));
    server.start();
    let binary = ledger.binary();
    let running = following(&binary);
    ledger.change();
    ledger.add(100..=110, "'after the backup'");
    binary.wait();

    server.kill();
    fs::remove_dir_all(server.data()).unwrap();
    fs::rename(backup.path().join("data"), server.data()).unwrap();
    server.start();
    assert_copies_again(&ledger, &binary, &running);
}

#[test]
fn another_server_at_the_address_is_copied_but_an_empty_one_empties_nothing() {
    let stranger = MySqlServer::with(&[]);
    let ledger = Ledger::new(200);
    let (proxy, binary) = behind_proxy(&ledger);
    binary.catch_up();

    let other = Ledger::of(twin(&ledger, &stranger), 0);
    proxy.switch_to(&stranger.url);
    binary.catch_up().warns(LOST).warns(&["empty", "verify --repair"]);
    ledger.cluster.refresh(&ledger.index);
    ledger.assert_indexed();

    let stranger = MySqlServer::with(&[]);
    let filled = Ledger::of(twin(&other, &stranger), 190);
    filled.change();
    proxy.switch_to(&stranger.url);
    assert_copies_again(&filled, &binary, &binary.start());
}

/// Returns how many rows were copied after the replica took over.
fn fail_over(gtids: bool) -> u64 {
    let mut primary = MySqlOptions::default().gtids(gtids).start();
    let replica = primary.options.clone().port(crate::support::free_port()).start();
    reset_binlog(&replica, 40);
    replica.replicate_from(&primary);
    let ledger = Ledger::on(&primary, 20);
    let (proxy, binary) = behind_proxy(&ledger);
    binary.catch_up();
    let _running = following(&binary);
    ledger.change();
    binary.wait();

    proxy.play_dead();
    ledger.change();
    replica.await_replication(&primary);
    primary.kill();
    replica.sql("STOP REPLICA");
    let promoted = ledger.moved_to(&replica);
    promoted.change();
    proxy.switch_to(&replica.url);
    promoted.assert_settles(&binary);
    binary.status()["rows_copied"].as_u64().unwrap()
}

#[test]
fn with_gtids_a_failover_just_carries_on() {
    assert_eq!(fail_over(true), 0);
}

#[test]
fn without_gtids_a_failover_copies_again() {
    // MariaDB cannot turn its GTIDs off.
    assert_eq!(fail_over(false) > 0, !MySqlOptions::default().is_mariadb());
}
