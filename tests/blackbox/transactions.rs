//! Whatever a connection may log, only committed states appear.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use crate::scenario::Step::{Copies, Decodes, Rereads};
use crate::scenario::{Step, assert_decoded, assert_follows, checkpoint_reached, numbered_rows, series};
use crate::support::{Case, HostedCase, MySqlOptions, meanwhile, until};

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, n INT DEFAULT 7, note TEXT, j JSON);
    INSERT INTO t VALUES (1, 1, 'one', '{\"a\": \"a long string\", \"b\": [1, 2]}'), (2, 2, 'two', '{}'), (3, 3, '', NULL)";

/// Inserts, updates, key changes and deletes, under some settings of the connection.
///
/// The three steps write four rows, one and two. `step` and `most_rows` say what may be read for each.
fn assert_follows_with(case: &Case, settings: &str, step: fn(u64, &str) -> Step, most_rows: [u64; 3]) {
    let first = format!("SET {settings}; INSERT INTO t (id) VALUES (4), (5); UPDATE t SET n = n + 10 WHERE id < 3");
    let steps = [
        &first,
        "UPDATE t SET j = JSON_REMOVE(JSON_SET(j, '$.a', 'short', '$.b[1]', 9), '$.b[0]') WHERE id = 1",
        "BEGIN; UPDATE t SET id = 6 WHERE id = 2; DELETE FROM t WHERE id = 3; UPDATE t SET note = REPEAT('x', 999) WHERE id = 4; COMMIT",
    ];
    assert_follows(case, TABLE, &[0, 1, 2].map(|at| step(most_rows[at], steps[at])));
}

fn on_mysql() -> HostedCase {
    Case::needing(|mysql| !mysql.is_mariadb(), "8.4.2")
}

#[test]
fn compressed() {
    assert_decoded(
        &on_mysql(),
        "CREATE TABLE t (id INT PRIMARY KEY, note TEXT)",
        &format!(
            "SET binlog_transaction_compression = ON;
             BEGIN; INSERT INTO t SELECT n, REPEAT(n, 200) FROM {}; DELETE FROM t WHERE id % 3 = 0; COMMIT;
             UPDATE t SET id = -id WHERE id < 9",
            series(900)
        ),
    );
}

#[test]
fn partial_json() {
    assert_follows_with(
        &on_mysql(),
        "binlog_row_value_options = PARTIAL_JSON",
        |rows, sql| Rereads(rows, sql),
        [2, 1, 2],
    );
}

#[test]
fn partial_json_in_compressed_minimal_images() {
    let settings =
        "binlog_row_value_options = PARTIAL_JSON, binlog_row_image = MINIMAL, binlog_transaction_compression = ON";
    assert_follows_with(&on_mysql(), settings, |rows, sql| Rereads(rows, sql), [4, 1, 2]);
}

#[test]
fn minimal_images() {
    assert_follows_with(&Case::new(), "binlog_row_image = MINIMAL", |rows, sql| Rereads(rows, sql), [4, 1, 2]);
}

#[test]
fn images_without_blobs() {
    assert_follows_with(&Case::new(), "binlog_row_image = NOBLOB", |rows, sql| Rereads(rows, sql), [4, 1, 2]);
}

#[test]
fn statement_format() {
    // The first step is two transactions, and each may start a read of the five rows.
    assert_follows_with(&Case::new(), "binlog_format = STATEMENT", |rows, sql| Copies(rows, sql), [10, 5, 4]);
}

#[test]
fn a_statement_that_reaches_the_table_through_a_trigger_or_a_view() {
    assert_follows(
        &Case::new(),
        &format!(
            "{TABLE}; CREATE TABLE other (id INT PRIMARY KEY); CREATE VIEW seen AS SELECT id, n FROM t;
             CREATE TRIGGER bump AFTER INSERT ON other FOR EACH ROW UPDATE t SET n = n + NEW.id"
        ),
        &[
            Copies(3, "SET binlog_format = STATEMENT; INSERT INTO other VALUES (100)"),
            Copies(2, "DELETE FROM seen WHERE id = 1"),
        ],
    );
}

#[test]
fn a_key_changes_and_is_used_again() {
    let steps = [
        Decodes("UPDATE t SET id = 9 WHERE id = 1; INSERT INTO t (id, note) VALUES (1, 'new')"),
        Decodes("UPDATE t SET id = id + 1 ORDER BY id DESC"),
        Decodes("REPLACE INTO t (id, n) VALUES (2, 0); INSERT INTO t (id) VALUES (3) ON DUPLICATE KEY UPDATE id = 1"),
    ];
    assert_follows(&Case::new(), TABLE, &steps);
}

#[test]
fn the_third_key_of_a_swap_never_shows() {
    let case = Case::new();
    numbered_rows(&case, 2);
    let (binlog2es, index) = (case.follow(&["t"]), case.index("t"));
    let running = binlog2es.start();
    binlog2es.wait();
    let reader = || assert_eq!(case.cluster.document(&index, "0"), None);
    meanwhile(vec![Box::new(reader)], || {
        let mut session = case.session();
        for _ in 0..101 {
            session.sql("BEGIN; UPDATE t SET id = 0 WHERE id = 1; UPDATE t SET id = 1 WHERE id = 2; UPDATE t SET id = 2 WHERE id = 0; COMMIT");
        }
        binlog2es.wait();
    });
    case.assert_followed(&["t"]);
    running.stop();
}

#[test]
fn prepared_transactions_show_only_once_committed() {
    let mut case = Case::private(MySqlOptions::default());
    numbered_rows(&case, 4);
    let binlog2es = case.follow(&["t"]);
    let running = binlog2es.start();
    binlog2es.wait();
    for (name, id) in [("kept", 1), ("undone", 2)] {
        case.sql(&format!(
            "XA START '{name}'; UPDATE t SET note = '{name}' WHERE id = {id}; DELETE FROM t WHERE id = {id} + 2;
             INSERT INTO t (id) VALUES (1{id}); XA END '{name}'; XA PREPARE '{name}'"
        ));
    }
    case.sql("XA START 'quick'; INSERT INTO t (id) VALUES (20); XA END 'quick'; XA COMMIT 'quick' ONE PHASE");
    binlog2es.wait();
    case.assert_followed(&["t"]);

    running.stop();
    // A clean one: after a kill, MariaDB can come back without the one-phase commit that it logged.
    case.server().restart();
    binlog2es.catch_up();
    case.assert_followed(&["t"]);
    case.sql("XA ROLLBACK 'undone'; XA COMMIT 'kept'");
    binlog2es.catch_up();
    case.assert_followed(&["t"]);
}

#[test]
fn a_transaction_prepared_before_the_first_start_is_not_lost() {
    let case = Case::private(MySqlOptions::default());
    numbered_rows(&case, 2);
    let mut session = case.session();
    session.sql("XA START 'early'; UPDATE t SET n = 1 WHERE id = 1; DELETE FROM t WHERE id = 2; XA END 'early'; XA PREPARE 'early'");
    let binlog2es = case.follow(&["t"]);
    binlog2es.catch_up();
    case.assert_followed(&["t"]);
    session.sql("XA COMMIT 'early'");
    binlog2es.catch_up();
    case.assert_followed(&["t"]);
}

#[test]
fn rows_rolled_back_to_a_savepoint_never_show() {
    // MySQL allows the MyISAM write only without GTIDs.
    let case = Case::private(MySqlOptions::default().gtids(false));
    // That write makes MariaDB keep the undone rows in its log, so each row of the transaction is read again.
    let undone = if case.mysql.is_mariadb() { 5 } else { 0 };
    assert_follows(
&case,
        &format!("{TABLE}; CREATE TABLE audit (n INT) ENGINE MyISAM"),
        &[
            Rereads(undone, "BEGIN; UPDATE t SET n = 10 WHERE id = 1; SAVEPOINT a; UPDATE t SET n = 20; INSERT INTO t (id) VALUES (8);
             INSERT INTO audit VALUES (1); SAVEPOINT b; DELETE FROM t WHERE id = 2; ROLLBACK TO A;
             INSERT INTO t (id) VALUES (9); COMMIT"),
            Rereads(undone, "BEGIN; DELETE FROM t; INSERT INTO audit VALUES (2); ROLLBACK"),
        ],
    );
}

#[test]
fn a_table_without_transactions() {
    let setup = "CREATE TABLE t (id INT PRIMARY KEY, n INT) ENGINE MyISAM";
    assert_follows(
        &Case::new(),
        setup,
        &[Decodes("INSERT INTO t VALUES (1, 1), (2, 2)"), Decodes("UPDATE t SET n = 3; DELETE FROM t WHERE id = 1")],
    );
}

#[test]
fn one_transaction_far_larger_than_memory() {
    let case = Case::private(MySqlOptions::default());
    numbered_rows(&case, 2);
    let (binlog2es, index) = (case.follow(&["t"]).set("--memory", "16MiB"), case.index("t"));
    let running = binlog2es.start();
    binlog2es.wait();
    case.sql(&format!(
        "BEGIN; UPDATE t SET note = 'in between' WHERE id = 1;
         INSERT INTO t SELECT 10 + n, 0, REPEAT(SHA2(n, 256), 900) FROM {};
         UPDATE t SET note = 'committed' WHERE id = 1; DELETE FROM t WHERE id = 2 OR id > 200; COMMIT",
        series(900)
    ));
    let reader = || assert_ne!(case.cluster.document(&index, "1").unwrap()["note"], "in between");
    meanwhile(vec![Box::new(reader)], || binlog2es.wait());
    case.assert_followed(&["t"]);
    running.stop();
}

/// Runs `body` while `statements` are in the binlog and not yet visible, then lets them commit.
fn while_logged_but_invisible<T>(case: &Case, statements: &str, body: impl FnOnce() -> T) -> T {
    let plugin = if case.mysql.is_mariadb() { "rpl_semi_sync_master" } else { "rpl_semi_sync_source" };
    case.sql(&format!(
        "SET GLOBAL {plugin}_wait_point = AFTER_SYNC, GLOBAL {plugin}_timeout = 100000, GLOBAL {plugin}_enabled = ON"
    ));
    let before = case.position();
    std::thread::scope(|scope| {
        let commit = scope.spawn(|| case.sql(statements));
        until("the transaction to be logged", || case.position() != before);
        let result = catch_unwind(AssertUnwindSafe(body));
        // Time for a careless reader to take the old rows. A careful one gives no sign that it is waiting.
        std::thread::sleep(Duration::from_millis(1500));
        assert!(!commit.is_finished(), "the commit did not wait for a replica");
        case.sql(&format!("SET GLOBAL {plugin}_enabled = OFF"));
        result.unwrap_or_else(|panic| resume_unwind(panic))
    })
}

#[test]
fn a_copy_or_a_verify_waits_for_what_is_logged_to_be_visible() {
    let case = Case::private(MySqlOptions::default());
    if !case.mysql.is_mariadb() {
        case.sql("INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so'");
    }
    numbered_rows(&case, 9);
    let binlog2es = case.follow(&["t"]);
    let change = |id| format!("BEGIN; UPDATE t SET n = n + 1; DELETE FROM t WHERE id = {id}; COMMIT");
    let running = while_logged_but_invisible(&case, &change(1), || binlog2es.start());
    binlog2es.wait();
    case.assert_followed(&["t"]);

    let verify = while_logged_but_invisible(&case, &change(2), || binlog2es.spawn(&["verify", "--repair", "--json"]));
    assert_eq!(verify.finish().exits(0).json_lines().len(), 1, "verify raised a false alarm");
    binlog2es.wait();
    case.assert_followed(&["t"]);
    running.stop();
}

#[test]
fn other_tables_are_skipped_and_still_move_the_checkpoint() {
    let case = Case::new();
    numbered_rows(&case, 3);
    let binlog2es = case.follow(&["t"]);
    binlog2es.catch_up();
    let before = case.cluster.versions(&case.index("t"));
    let odd = include_str!("../../fixtures/scenarios/types.sql").replace(" t TIME,", " t0 TIME,");
    case.sql(&format!("{odd} DROP TABLE types"));
    let end = case.position();
    binlog2es.catch_up();
    assert!(checkpoint_reached(&binlog2es, &end));
    assert_eq!(case.cluster.versions(&case.index("t")), before);
}
