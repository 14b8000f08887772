//! Tables that feed one index. A change of one table must not cost another table its documents.

use crate::faults::ledger::{following, numbers};
use crate::rules::many_tables::qualified_rows;
use crate::rules::{assert_estate, estate};
use crate::support::oracle::{self, ExpectedRow};
use crate::support::{Binlog2es, Case, until};

const UNIQUE: &str = "unique_keys = true";

/// `t_a` has the rows 1 to 20, and `t_b` has 101 to 120.
fn two_tables() -> Case {
    let case = Case::new();
    case.sql(&format!(
        "CREATE TABLE t_a (id INT PRIMARY KEY, n INT NOT NULL, period CHAR(7) NOT NULL);
         CREATE TABLE t_b LIKE t_a;
         INSERT INTO t_a SELECT n, 0, '2026-11' FROM {};
         INSERT INTO t_b SELECT id + 100, n, period FROM t_a",
        numbers(1..=20)
    ));
    case
}

fn merging(case: &Case) -> Binlog2es {
    case.binlog2es().rule("t_*", &case.index("merged"), UNIQUE)
}

fn all_rows(case: &Case) -> Vec<ExpectedRow> {
    ["t_a", "t_b"].into_iter().flat_map(|table| case.expected_rows(table, "TRUE")).collect()
}

#[track_caller]
fn assert_merged(case: &Case) {
    case.assert_documents(&oracle::documents(all_rows(case)), &case.index("merged"));
}

/// The insert and the delete that move a row, for five rows in each direction. The insert changes every value.
fn moves() -> impl Iterator<Item = (String, String)> {
    let rows = (1..=5).flat_map(|id| [(id, "t_a", "t_b"), (id + 100, "t_b", "t_a")]);
    rows.map(|(id, from, to)| {
        (format!("INSERT INTO {to} VALUES ({id}, {id}, '2026-12')"), format!("DELETE FROM {from} WHERE id = {id}"))
    })
}

/// Makes each move by `script`, in which `INSERT` and `DELETE` stand for its two statements.
fn move_rows(case: &Case, script: &str) {
    let mut session = case.session();
    for (insert, delete) in moves() {
        session.sql(&script.replace("INSERT", &insert).replace("DELETE", &delete));
    }
}

#[track_caller]
fn assert_moved_rows_survive(script: &str) {
    let case = two_tables();
    let binary = merging(&case);
    binary.catch_up();
    let _running = following(&binary);
    move_rows(&case, script);
    binary.wait();
    assert_merged(&case);
    assert_eq!(binary.status()["rows_copied"], 0);
}

#[test]
fn a_row_survives_an_insert_and_then_a_delete_in_one_transaction() {
    assert_moved_rows_survive("BEGIN; INSERT; DELETE; COMMIT");
}

#[test]
fn a_row_survives_a_delete_and_then_an_insert_in_one_transaction() {
    assert_moved_rows_survive("BEGIN; DELETE; INSERT; COMMIT");
}

#[test]
fn a_row_survives_a_delete_and_then_an_insert_in_two_transactions() {
    assert_moved_rows_survive("DELETE; INSERT");
}

#[test]
fn a_row_survives_a_delete_that_comes_after_its_insert_was_written() {
    let case = two_tables();
    let binary = merging(&case);
    let _running = following(&binary);
    for script in ["INSERT", "DELETE"] {
        move_rows(&case, script);
        binary.wait();
    }
    assert_merged(&case);
}

#[test]
fn a_row_survives_a_move_while_stopped_and_its_replay() {
    let case = two_tables();
    let (binary, start) = (merging(&case), case.position());
    binary.catch_up();
    move_rows(&case, "INSERT; DELETE");
    binary.catch_up();
    assert_merged(&case);
    binary.ok(&["replay", "--from", &start]);
    assert_merged(&case);
}

#[test]
fn a_document_goes_only_with_the_last_row_that_has_its_key() {
    let case = two_tables();
    let binary = merging(&case);
    let _running = following(&binary);
    case.sql("INSERT INTO t_b VALUES (1, 9, '2026-12')");
    binary.wait();
    for table in ["t_b", "t_a"] {
        case.sql(&format!("DELETE FROM {table} WHERE id = 1"));
        binary.wait();
        assert_merged(&case);
    }
}

/// The first five rows of each table also change their index or their shard. The next five do not.
fn move_rows_with_and_without_a_new_place(case: &Case) {
    move_rows(case, "BEGIN; INSERT; DELETE; COMMIT");
    case.sql(
        "BEGIN; INSERT INTO t_b SELECT * FROM t_a WHERE id BETWEEN 6 AND 10;
         DELETE FROM t_a WHERE id BETWEEN 6 AND 10; COMMIT;
         BEGIN; INSERT INTO t_a SELECT * FROM t_b WHERE id BETWEEN 106 AND 110;
         DELETE FROM t_b WHERE id BETWEEN 106 AND 110; COMMIT",
    );
}

#[test]
fn a_moved_row_is_in_exactly_one_dated_index() {
    let case = two_tables();
    let binary = case.binlog2es().rule("t_*", &case.index("{period}"), UNIQUE);
    let _running = following(&binary);
    move_rows_with_and_without_a_new_place(&case);
    binary.wait();
    assert_estate(&case, &estate(all_rows(&case), |row| case.index(&row.document["period"].text())));
}

#[test]
fn a_moved_row_is_on_exactly_one_shard() {
    let case = two_tables();
    let index = case.index("merged");
    case.cluster.call("PUT", &format!("/{index}"), serde_json::json!({"settings": {"number_of_shards": 3}}));
    let binary = case.binlog2es().rule("t_*", &index, &format!("{UNIQUE}\nrouting = 'n'"));
    let _running = following(&binary);
    move_rows_with_and_without_a_new_place(&case);
    binary.wait();
    assert_merged(&case);
    let expected = oracle::documents(all_rows(&case));
    for hit in case.cluster.hits(&index) {
        assert_eq!(hit.routing, Some(expected[&hit.id]["n"].text()));
    }
}

#[test]
fn rows_survive_a_truncate_of_the_table_that_they_were_copied_from() {
    let case = two_tables();
    let binary = merging(&case);
    let _running = following(&binary);
    case.sql("INSERT INTO t_b SELECT * FROM t_a WHERE id <= 10");
    binary.wait();
    case.sql("TRUNCATE t_a");
    binary.wait();
    assert_merged(&case);
}

/// Only the ids of `t_b` include their table's name.
fn with_unique_keys_on_one_table(case: &Case) -> Binlog2es {
    case.binlog2es().rule("t_a", &case.index("merged"), UNIQUE).rule("t_b", &case.index("merged"), "")
}

#[track_caller]
fn assert_both_forms_of_id(case: &Case) {
    let rows = case.expected_rows("t_a", "TRUE").into_iter().chain(qualified_rows(case, "t_b"));
    case.assert_documents(&oracle::documents(rows.collect()), &case.index("merged"));
}

#[test]
fn a_truncate_spares_the_documents_whose_ids_name_another_table() {
    let case = two_tables();
    let binary = with_unique_keys_on_one_table(&case);
    let _running = following(&binary);
    for statements in ["TRUNCATE t_a", "INSERT INTO t_a VALUES (1, 1, '2026-11'); TRUNCATE t_b"] {
        case.sql(statements);
        binary.wait();
        assert_both_forms_of_id(&case);
    }
}

#[test]
fn a_repair_spares_the_documents_whose_ids_name_another_table() {
    let case = two_tables();
    let binary = with_unique_keys_on_one_table(&case);
    binary.catch_up();
    assert_both_forms_of_id(&case);
    case.sql("SET sql_log_bin = 0; DELETE FROM t_a WHERE id = 1");
    let totals = binary.ok(&["verify", "--repair", "--yes", "--json", "--table", "t_a"]).json_lines().pop().unwrap();
    assert_eq!([&totals["extra"], &totals["mended"]], [1, 1]);
    assert_both_forms_of_id(&case);
}

#[track_caller]
fn assert_flows_beside_a_stopped_table(statement: &str) {
    let case = two_tables();
    let binary = merging(&case);
    let _running = following(&binary);
    let mut expected = case.expected("t_b");
    case.sql("ALTER TABLE t_b DROP n, ADD n POINT");
    until("t_b to stop", || binary.status()["tables"].as_array().unwrap().iter().any(|t| t["paused"].is_string()));

    case.sql(statement);
    binary.wait_for("t_a");
    expected.extend(case.expected("t_a"));
    case.assert_documents(&expected, &case.index("merged"));
}

#[test]
fn a_stopped_table_does_not_hold_up_a_truncate_of_another() {
    assert_flows_beside_a_stopped_table("TRUNCATE t_a");
}

#[test]
fn a_stopped_table_does_not_hold_up_a_delete_from_another() {
    assert_flows_beside_a_stopped_table("DELETE FROM t_a WHERE id <= 5");
}

#[test]
fn a_replay_of_one_table_does_not_take_back_a_row_that_moved_within_an_archive() {
    let case = two_tables();
    let binary = case.binlog2es().rule("t_*", &case.index("merged"), &format!("{UNIQUE}\nkeep_deleted = true"));
    let (_running, before) = (following(&binary), case.position());
    case.sql("UPDATE t_a SET n = -1");
    move_rows(&case, "DELETE; INSERT");
    let expected = oracle::documents(all_rows(&case));
    case.sql("DELETE FROM t_b WHERE id = 1");
    binary.wait();
    binary.ok(&["replay", "--from", &before, "--table", "t_a"]);
    case.assert_documents(&expected, &case.index("merged"));
}

#[test]
fn a_row_larger_than_a_read_leaves_its_earlier_dated_index() {
    let case = two_tables();
    case.sql("ALTER TABLE t_a ADD note LONGTEXT; UPDATE t_a SET note = REPEAT('x', 3000000) WHERE id = 1");
    let binary = case.binlog2es().rule("t_*", &case.index("{period}"), UNIQUE).set("--memory", "16MiB");
    binary.catch_up();
    case.sql("UPDATE t_a SET period = '2026-12' WHERE id <= 3");
    binary.catch_up();
    assert_estate(&case, &estate(all_rows(&case), |row| case.index(&row.document["period"].text())));
}
