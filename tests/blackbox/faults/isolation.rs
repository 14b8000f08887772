//! A fault of some rows or of one table must not stop the rest, nor hide its own correction.

use serde_json::json;

use super::ledger::{Ledger, following, numbers};
use super::replaced_index::{assert_months, monthly_bills};
use super::spare_cluster::SpareCluster;
use crate::support::{Binlog2es, Case, MySqlServer, until};

fn await_refusals(binary: &Binlog2es) {
    until("a dead letter or a paused table", || {
        let status = binary.status();
        status["dead_letters"] != 0 || status["tables"].as_array().unwrap().iter().any(|t| t["paused"].is_string())
    });
}

/// The index refuses every row, and `correction` comes after them in the binlog.
#[track_caller]
fn assert_correction_arrives(ledger: Ledger, correction: &str) {
    let ledger = ledger.with_narrow_mapping();
    let binary = ledger.binary().set("--memory", "16MiB");
    let _running = binary.start_from(&ledger.position());
    binary.wait();
    ledger.sql("UPDATE ledger SET revision = 1000");
    await_refusals(&binary);
    ledger.sql(correction);
    ledger.assert_settles(&binary);
    let status = binary.status();
    assert_eq!([&status["dead_letters"], &status["rows_copied"]], [0, 0]);
}

#[test]
fn the_correction_of_more_refused_rows_than_fit_in_memory_arrives() {
    assert_correction_arrives(Ledger::new(100_000), "UPDATE ledger SET revision = 1");
}

#[test]
fn wait_does_not_report_the_dead_letters_of_a_paused_table_that_has_been_corrected() {
    assert_correction_arrives(Ledger::new(3000), "UPDATE ledger SET revision = 1");
}

#[test]
fn the_deletion_of_more_refused_rows_than_fit_in_memory_arrives() {
    let ledger = Ledger::new(0);
    ledger.add(1..=6000, "REPEAT('x', 3000)");
    assert_correction_arrives(ledger, "DELETE FROM ledger WHERE id > 10; UPDATE ledger SET revision = 1");
}

#[track_caller]
fn assert_recovers_at_the_shard_limit(correction: &str) {
    let cluster = SpareCluster::take();
    let case = cluster.case();
    let binary = monthly_bills(&case);
    let _running = following(&binary);
    cluster.leave_room_for_shards(4);
    case.sql(&format!(
        "INSERT INTO bills (id, day) SELECT n, '1900-01-01' + INTERVAL n YEAR FROM {}",
        numbers(11..=20)
    ));
    await_refusals(&binary);
    case.sql(&format!("{correction}; UPDATE bills SET n = 1"));
    binary.wait();
    assert_months(&case);
}

#[test]
fn a_table_flows_again_once_the_dates_that_filled_the_shard_limit_are_corrected() {
    assert_recovers_at_the_shard_limit("UPDATE bills SET day = '2026-12-31' WHERE id > 10");
}

#[test]
fn a_table_flows_again_once_the_rows_that_filled_the_shard_limit_are_deleted() {
    assert_recovers_at_the_shard_limit("DELETE FROM bills WHERE id > 10");
}

#[test]
fn a_delete_creates_no_index() {
    let case = Case::new();
    let (binary, start) = (monthly_bills(&case), case.position());
    case.sql("DELETE FROM bills WHERE id = 1; UPDATE bills SET day = '2026-12-31' WHERE id = 2");
    binary.catch_up_from(&start);
    assert_eq!(case.cluster.count(&case.index("2026-12")), 1);
    assert_eq!(case.cluster.indices(&case.index("2026-11*")), [""; 0]);
}

fn two_tables(rows_of_a: u64) -> (Case, Binlog2es) {
    let case = Case::new();
    case.sql(&format!(
        "CREATE TABLE a (id INT PRIMARY KEY, n INT NOT NULL DEFAULT 0); CREATE TABLE b LIKE a;
         INSERT INTO a (id) SELECT n FROM {}; INSERT INTO b (id) VALUES (1), (2)",
        numbers(1..=rows_of_a)
    ));
    let binary = case.follow(&["a", "b"]);
    (case, binary)
}

/// Locks `a` and calls `once_locked`. Changes of `b` must arrive meanwhile, also one that makes it read `b` again.
#[track_caller]
fn assert_b_flows_while_a_is_locked<T>(case: &Case, binary: &Binlog2es, once_locked: impl FnOnce() -> T) {
    let mut locker = case.session();
    locker.sql("LOCK TABLES a WRITE; UPDATE a SET n = 1 WHERE id = 1");
    let _running = once_locked();
    for statement in ["UPDATE b SET n = 1", "ALTER TABLE b ADD m INT DEFAULT 2"] {
        case.sql(statement);
        binary.wait_for("b");
        case.assert_followed(&["b"]);
    }
    locker.sql("DELETE FROM a WHERE id = 2; UNLOCK TABLES");
    binary.wait();
    case.assert_followed(&["a", "b"]);
}

#[test]
fn a_table_that_is_locked_during_a_restart_stalls_no_other() {
    let (case, binary) = two_tables(5);
    binary.catch_up();
    assert_b_flows_while_a_is_locked(&case, &binary, || binary.start());
}

#[test]
fn a_table_that_is_locked_during_its_copy_stalls_no_other() {
    const ROWS: u64 = 3000;
    let (case, binary) = two_tables(ROWS);
    let _running = binary.clone().set("--copy-rate", 400).start();
    let copied = || case.cluster.count(&case.index("a"));
    until("the copy to begin", || copied() > 0);
    assert_b_flows_while_a_is_locked(&case, &binary, || assert!(copied() < ROWS, "the copy was already done"));
}

/// One update of wide rows is logged without their text, so that each row must be read by its key.
#[track_caller]
fn assert_rows_are_read_about_once(row_image: &str) {
    const ROWS: u64 = 400;
    const ROW_BYTES: u64 = 100_000;
    let server = MySqlServer::with(&[]);
    let ledger = Ledger::on(&server, 0);
    ledger.add(1..=ROWS, &format!("REPEAT('x', {ROW_BYTES})"));
    let binary = ledger.binary().set("--memory", "16MiB");
    let _running = binary.start_from(&ledger.position());
    binary.wait();

    let bytes_sent = || server.session().rows("SHOW GLOBAL STATUS LIKE 'Bytes_sent'")[0][1].parse::<u64>().unwrap();
    let before = bytes_sent();
    ledger.sql(&format!("SET binlog_row_image = {row_image}; UPDATE ledger SET revision = 1"));
    binary.wait();
    let sent = bytes_sent() - before;
    assert!(sent < 3 * ROWS * ROW_BYTES, "MySQL sent {sent} bytes for rows of {}", ROWS * ROW_BYTES);
    ledger.assert_indexed();
    let status = binary.status();
    assert!(status["rows_reread"].as_u64().is_some_and(|rows| (ROWS..3 * ROWS).contains(&rows)), "{status}");
    assert_eq!(status["rows_copied"], 0);
}

#[test]
fn rows_that_are_logged_without_blobs_are_read_about_once() {
    assert_rows_are_read_about_once("NOBLOB");
}

#[test]
fn rows_that_are_logged_minimally_are_read_about_once() {
    assert_rows_are_read_about_once("MINIMAL");
}

#[test]
fn a_redaction_that_fails_stalls_no_other_table() {
    let (case, binary) = two_tables(5);
    binary.catch_up();
    let (alias, others) = (case.index("a"), ["a-x", "a-y"].map(|name| case.index(name)));
    case.cluster.call("DELETE", &format!("/{alias}@1/_alias/{alias}"), json!(null));
    for index in &others {
        case.cluster.call("PUT", &format!("/{index}"), json!({"aliases": {&alias: {}}}));
    }
    let binary = binary.config("").rule("a", &alias, "exclude = ['n']").rule("b", &case.index("b"), "");
    let running = binary.start();
    running.await_warning(&["stands for 2 indices", "trying again"]);
    case.sql("UPDATE b SET n = 1");
    binary.wait_for("b");
    case.assert_followed(&["b"]);

    case.cluster.call("DELETE", &format!("/{}", others[0]), json!(null));
    until("the column to leave", || case.cluster.document(&format!("{alias}@1"), "1").unwrap().get("n").is_none());
}

#[test]
fn a_clean_up_that_keeps_failing_leaves_no_scrolls_open() {
    // More than one page of a scan.
    let (case, binary) = two_tables(5100);
    let (_running, index) = (following(&binary), case.index("a"));
    let block = |blocked| case.cluster.call("PUT", &format!("/{index}/_settings"), json!({"blocks.write": blocked}));
    let scrolls = |counter: &str| {
        case.cluster.get(&format!("/{index}/_stats/search"))["_all"]["total"]["search"][counter].as_u64().unwrap()
    };
    block(true);
    case.sql("TRUNCATE a");
    until("several attempts", || scrolls("scroll_total") + scrolls("scroll_current") >= 6);
    block(false);
    binary.wait();
    case.assert_followed(&["a"]);
    assert_eq!(scrolls("scroll_current"), 0);
}
