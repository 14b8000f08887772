//! MySQL loses transactions in a failover or a crash, and its binlog still seems to continue from the checkpoint.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use super::ledger::{Ledger, files, following};
use super::link::behind_proxy;
use crate::support::process::copy_folder;
use crate::support::proxy::{IndexFault, IndexProxy, TcpProxy};
use crate::support::{Binlog2es, MySqlOptions, MySqlServer, Signal, scratch, until};

/// An update, a delete, and the insert of row 900.
const DOOMED: &str = "BEGIN; UPDATE ledger SET revision = 99 WHERE id = 5; DELETE FROM ledger WHERE id = 6;
    INSERT INTO ledger (id) VALUES (900); COMMIT";

fn await_doomed_document(ledger: &Ledger) {
    until("the doomed row's document", || ledger.cluster.document(&ledger.index, "900").is_some());
}

/// A primary with GTIDs, a replica that has the table and has then stopped replicating, and one address for both.
struct Pair {
    primary: MySqlServer,
    replica: MySqlServer,
    address: TcpProxy,
    ledger: Ledger,
}

impl Pair {
    fn new() -> (Self, Binlog2es) {
        let primary = MySqlOptions::default().gtids(true).start();
        let replica = primary.start_replica(&[]);
        let ledger = Ledger::on(&primary, 20);
        let (address, binary) = behind_proxy(&ledger);
        binary.catch_up();
        (Self { primary, replica, address, ledger }, binary)
    }

    fn stop_replication(&self) {
        self.replica.await_replication(&self.primary);
        self.replica.sql("STOP REPLICA");
    }

    /// Returns the table on the new primary, which has committed a transaction of its own.
    fn fail_over(&mut self) -> Ledger {
        self.primary.kill();
        let promoted = self.ledger.moved_to(&self.replica);
        promoted.sql("UPDATE ledger SET revision = 7 WHERE id = 7");
        self.address.switch_to(&self.replica.url);
        promoted
    }
}

#[test]
fn a_transaction_that_the_new_primary_lacks_leaves_the_index() {
    let (mut pair, binary) = Pair::new();
    pair.stop_replication();
    // With no acknowledgement, the kill is sure to come before the checkpoint passes the transaction.
    let index = IndexProxy::start(&pair.ledger.cluster.url);
    let running = following(&binary.clone().set("--es", &index.url));
    index.provoke(IndexFault::ApplyThenFail, || pair.ledger.sql(DOOMED));
    await_doomed_document(&pair.ledger);
    running.kill();

    let promoted = pair.fail_over();
    binary.catch_up();
    promoted.assert_indexed();
}

#[test]
fn a_successor_with_a_new_state_removes_a_transaction_that_the_new_primary_lacks() {
    let (mut pair, binary) = Pair::new();
    pair.stop_replication();
    let running = following(&binary);
    pair.ledger.sql(DOOMED);
    await_doomed_document(&pair.ledger);
    running.kill();

    let promoted = pair.fail_over();
    promoted.binary().set("--mysql", promoted.url_at(pair.address.port)).catch_up();
    promoted.assert_indexed();
}

#[test]
fn a_failover_after_a_clean_stop_copies_nothing() {
    let (mut pair, binary) = Pair::new();
    let running = following(&binary);
    pair.ledger.change();
    binary.wait();
    running.stop();
    pair.stop_replication();
    pair.ledger.sql(DOOMED);

    let promoted = pair.fail_over();
    let _running = following(&binary);
    promoted.assert_indexed();
    assert_eq!(binary.status()["rows_copied"], 0);
}

/// Runs `commit`, then crashes the server so that the binlog has those commits and InnoDB does not.
///
/// A real crash loses only the last moment, by chance. Putting back InnoDB's earlier files gives that result each time.
fn crash_and_lose_redo(server: &mut MySqlServer, commit: impl FnOnce()) {
    let folder = scratch();
    let on_disk = folder.path().join("data");
    server.sql("FLUSH ENGINE LOGS");
    server.signal(Signal::SIGSTOP);
    copy_folder(&server.data(), &on_disk);
    server.signal(Signal::SIGCONT);
    commit();
    server.kill();
    let is_binlog = |file: &Path| file.file_stem().is_some_and(|stem| stem == "binlog");
    for file in files(&server.data()).into_iter().filter(|file| is_binlog(file)) {
        fs::copy(&file, on_disk.join(file.file_name().unwrap())).unwrap();
    }
    fs::remove_dir_all(server.data()).unwrap();
    fs::rename(on_disk, server.data()).unwrap();
    server.start();
}

#[track_caller]
fn assert_lost_rows_leave(mut server: MySqlServer, once_running: impl FnOnce(&MySqlServer)) {
    let ledger = Ledger::on(&server, 20);
    let binary = ledger.binary();
    let _running = following(&binary);
    once_running(&server);
    crash_and_lose_redo(&mut server, || {
        ledger.sql(DOOMED);
        ledger.assert_settles(&binary);
    });
    assert_eq!(ledger.value("SELECT COUNT(*) FROM ledger WHERE id = 900"), "0", "the crash lost nothing");
    ledger.assert_settles(&binary);
}

#[test]
fn rows_that_a_crash_took_from_innodb_leave_the_index() {
    assert_lost_rows_leave(MySqlServer::with(&["--innodb-flush-log-at-trx-commit=0"]), |_| ());
}

/// After its restart, the server shows only durable settings.
#[test]
fn durability_that_was_lowered_by_set_global_is_remembered() {
    assert_lost_rows_leave(MySqlServer::with(&[]), |server| {
        server.sql("SET GLOBAL innodb_flush_log_at_trx_commit = 2");
        // The binlog does not show the change, so binlog2es needs time to ask for it.
        std::thread::sleep(Duration::from_secs(3));
    });
}

#[test]
fn rows_that_a_crash_took_from_the_binlog_reach_the_index() {
    let mut server = MySqlServer::with(&[]);
    server.sql("SET GLOBAL sync_binlog = 0");
    let ledger = Ledger::on(&server, 20);
    let binary = ledger.binary();
    binary.catch_up();

    let on_disk = server.position();
    ledger.sql(DOOMED);
    server.sql("FLUSH ENGINE LOGS");
    server.kill();
    let (file, length) = on_disk.split_once(':').unwrap();
    File::options().write(true).open(server.data().join(file)).unwrap().set_len(length.parse().unwrap()).unwrap();
    server.start();
    assert_eq!(ledger.value("SELECT COUNT(*) FROM ledger WHERE id = 900"), "1", "InnoDB lost the row too");
    binary.catch_up();
    ledger.assert_indexed();
}

#[test]
fn a_crash_under_durable_settings_copies_nothing() {
    let mut server = MySqlServer::with(&["--innodb-flush-log-at-trx-commit=1", "--sync-binlog=1"]);
    let ledger = Ledger::on(&server, 20);
    let binary = ledger.binary();
    binary.catch_up();
    let _running = following(&binary);
    ledger.change();
    server.kill();
    server.start();
    ledger.change();
    ledger.assert_settles(&binary);
    assert_eq!(binary.status()["rows_copied"], 0);
}
