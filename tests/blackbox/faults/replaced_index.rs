//! An index that is restored, deleted, replaced or rolled over. `wait` must return only when it is right again.

use serde_json::{Value, json};

use super::ledger::{Ledger, following};
use super::spare_cluster::SpareCluster;
use crate::rules::{assert_estate, estate};
use crate::support::{Binlog2es, Case};

/// Fills `bills` with two rows for each of two months, and returns the binary that gives each month an index.
pub fn monthly_bills(case: &Case) -> Binlog2es {
    case.sql(
        "CREATE TABLE bills (id INT PRIMARY KEY, day DATE NOT NULL, n INT NOT NULL DEFAULT 0);
         INSERT INTO bills (id, day) VALUES (1, '2026-11-01'), (2, '2026-11-02'), (3, '2026-12-01'), (4, '2026-12-02')",
    );
    case.binlog2es().rule("bills", &case.index("{day:month}"), "")
}

#[track_caller]
pub fn assert_months(case: &Case) {
    let rows = case.expected_rows("bills", "TRUE");
    assert_estate(case, &estate(rows, |row| case.index(&row.document["day"].text()[..7])));
}

fn delete_index(case: &Case, name: &str) {
    case.cluster.call("DELETE", &format!("/{}", case.cluster.indices(name).remove(0)), Value::Null);
}

#[test]
fn a_restored_snapshot_is_brought_up_to_date() {
    let cluster = SpareCluster::take();
    let ledger = Ledger::of(cluster.case(), 20);
    let binary = ledger.binary();
    let _running = following(&binary);
    let restore = cluster.snapshot(&ledger.index);
    ledger.change();
    binary.wait();
    restore();
    ledger.assert_settles(&binary);
}

#[test]
fn a_month_that_was_restored_while_stopped_is_brought_up_to_date() {
    let cluster = SpareCluster::take();
    let case = cluster.case();
    let binary = monthly_bills(&case);
    binary.catch_up();
    let restore = cluster.snapshot(&case.index("2026-11"));
    case.sql("UPDATE bills SET n = 1; DELETE FROM bills WHERE id = 1");
    binary.catch_up();
    restore();
    binary.catch_up();
    assert_months(&case);
}

#[test]
fn a_deleted_month_is_filled_again_though_only_another_month_changes() {
    let case = Case::new();
    let binary = monthly_bills(&case);
    let _running = following(&binary);
    delete_index(&case, &case.index("2026-11"));
    case.sql("UPDATE bills SET n = 1 WHERE id = 3");
    binary.wait();
    assert_months(&case);
}

#[test]
fn a_month_that_was_deleted_while_stopped_is_filled_again() {
    let case = Case::new();
    let binary = monthly_bills(&case);
    binary.catch_up();
    delete_index(&case, &case.index("2026-11"));
    binary.catch_up();
    assert_months(&case);
}

#[test]
fn a_month_that_is_replaced_by_an_empty_index_is_filled_again() {
    let case = Case::new();
    let (binary, november, empty) = (monthly_bills(&case), case.index("2026-11"), case.index("empty"));
    let _running = following(&binary);
    case.cluster.call("PUT", &format!("/{empty}"), Value::Null);
    let old = case.cluster.indices(&november).remove(0);
    let actions = json!([{"add": {"index": empty, "alias": november}}, {"remove_index": {"index": old}}]);
    case.cluster.call("POST", "/_aliases", json!({ "actions": actions }));
    binary.wait();
    assert_months(&case);
}

#[test]
fn wait_notices_a_deleted_index_though_nothing_changes() {
    let ledger = Ledger::new(20);
    let binary = ledger.binary();
    let _running = following(&binary);
    delete_index(&ledger, &ledger.index);
    ledger.assert_settles(&binary);
}

/// An alias that names its write index stays on both indices after a rollover. Any other alias moves to the new one.
fn behind_an_alias(alias: Value) -> Ledger {
    let ledger = Ledger::new(20);
    ledger.cluster.call("PUT", &format!("/{}-000001", ledger.index), json!({"aliases": {&ledger.index: alias}}));
    ledger
}

fn roll_over(ledger: &Ledger) {
    ledger.cluster.call("POST", &format!("/{}/_rollover", ledger.index), Value::Null);
}

/// Writes, a repair and a clean-up must each reach the index that readers see.
#[track_caller]
fn assert_followed_after_rollover(ledger: &Ledger, binary: &Binlog2es, written: &str) {
    for statements in [
        "UPDATE ledger SET revision = 1 WHERE id < 9; DELETE FROM ledger WHERE id IN (1, 9)",
        "INSERT INTO ledger (id) VALUES (21)",
    ] {
        ledger.sql(statements);
        ledger.assert_settles(binary);
    }
    binary.ok(&["verify"]);
    ledger.sql(
        "SET sql_log_bin = 0; UPDATE ledger SET id = 22 WHERE id = 2; UPDATE ledger SET revision = 2 WHERE id = 3",
    );
    binary.ok(&["verify", "--repair"]);
    ledger.assert_indexed();
    ledger.sql("TRUNCATE ledger; INSERT INTO ledger (id) VALUES (3), (30)");
    ledger.assert_settles(binary);
    ledger.assert_equal("ledger", &format!("{}-{written}", ledger.index));
}

#[test]
fn writes_stay_with_the_first_index_when_a_rollover_leaves_the_alias_on_both() {
    let ledger = behind_an_alias(json!({"is_write_index": true}));
    let binary = ledger.binary();
    let _running = following(&binary);
    roll_over(&ledger);
    assert_followed_after_rollover(&ledger, &binary, "000001");
}

#[test]
fn writes_stay_with_the_first_index_after_a_rollover_while_stopped() {
    let ledger = behind_an_alias(json!({"is_write_index": true}));
    let binary = ledger.binary();
    binary.catch_up();
    roll_over(&ledger);
    let _running = binary.start();
    assert_followed_after_rollover(&ledger, &binary, "000001");
}

#[test]
fn the_new_index_is_filled_when_a_rollover_moves_the_alias() {
    let ledger = behind_an_alias(json!({}));
    let binary = ledger.binary();
    let _running = following(&binary);
    roll_over(&ledger);
    assert_followed_after_rollover(&ledger, &binary, "000002");
}

#[test]
fn verify_does_not_take_a_closed_index_for_an_empty_one() {
    let case = Case::new();
    let binary = monthly_bills(&case);
    binary.catch_up();
    let november = case.cluster.indices(&case.index("2026-11")).remove(0);
    case.cluster.call("POST", &format!("/{november}/_close"), Value::Null);
    case.sql("DELETE FROM bills WHERE day < '2026-12-01'");
    binary.run(&["verify"]).refuses("is closed");
}

#[test]
fn a_truncate_reaches_an_index_that_was_closed_at_the_time() {
    let case = Case::new();
    let binary = monthly_bills(&case);
    let running = following(&binary);
    let november = case.cluster.indices(&case.index("2026-11")).remove(0);
    case.cluster.call("POST", &format!("/{november}/_close"), Value::Null);
    case.sql("TRUNCATE bills; INSERT INTO bills (id, day) VALUES (5, '2026-12-05')");
    running.await_warning(&["is closed", "open the index"]);
    case.cluster.call("POST", &format!("/{november}/_open"), Value::Null);
    binary.wait();
    assert_months(&case);
}
