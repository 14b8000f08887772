//! A command that reports nothing wrong must have looked.

use std::fs;

use crate::faults::ledger::{following, numbers};
use crate::rules::many_tables::qualified_rows;
use crate::scenario::numbered_rows;
use crate::support::{Binlog2es, Case, oracle};

/// `t_a` has the rows 1 to 101, and `t_b` has 200 others.
fn two_tables() -> Case {
    let case = Case::new();
    for (table, ids) in [("t_a", 1..=101), ("t_b", 1001..=1200)] {
        case.sql(&format!("CREATE TABLE {table} (id INT PRIMARY KEY) SELECT n AS id FROM {}", numbers(ids)));
    }
    case
}

/// The ids that `verify` lists, in order. They must all be extra, and there must be some.
#[track_caller]
fn extras(binary: &Binlog2es, arguments: &[&str]) -> Vec<String> {
    let mut lines = binary.run(&[&["verify", "--json"], arguments].concat()).exits(1).json_lines();
    assert_eq!(lines.pop().unwrap()["extra"], lines.len());
    let mut ids: Vec<_> = lines.iter().map(|line| line["id"].as_str().unwrap().to_owned()).collect();
    ids.sort();
    ids
}

/// The documents of `t_b` are extras, and go only with `--yes`.
#[track_caller]
fn assert_dropped_table_is_found(case: &Case, binary: &Binlog2es) {
    let documents = || case.cluster.count(&format!("{}*", case.name));
    assert_eq!(extras(binary, &[]).len(), 200);
    binary.run(&["verify", "--repair"]).exits(1).says("--yes");
    assert_eq!(documents(), 301);
    binary.ok(&["verify", "--repair", "--yes"]);
    assert_eq!(documents(), 101);
    binary.ok(&["verify"]);
}

fn drop_while_stopped(case: &Case, binary: &Binlog2es) {
    binary.catch_up();
    case.sql("DROP TABLE t_b");
    binary.catch_up();
}

#[test]
fn the_documents_of_a_dropped_table_are_extras_in_a_shared_index() {
    let case = two_tables();
    let binary = case.binlog2es().rule("t_*", &case.index("all"), "");
    drop_while_stopped(&case, &binary);
    assert_dropped_table_is_found(&case, &binary);
    case.assert_documents(&oracle::documents(qualified_rows(&case, "t_a")), &case.index("all"));
}

#[test]
fn a_dropped_table_leaves_extras_under_unique_keys() {
    let case = two_tables();
    let binary = case.binlog2es().rule("t_*", &case.index("all"), "unique_keys = true");
    drop_while_stopped(&case, &binary);
    assert_dropped_table_is_found(&case, &binary);
    case.assert_equal("t_a", &case.index("all"));
}

#[test]
fn a_dropped_table_leaves_extras_in_an_index_that_a_wildcard_gave_the_table() {
    let case = two_tables();
    let binary = case.binlog2es().rule("t_*", &case.index("{@table}"), "");
    drop_while_stopped(&case, &binary);
    assert_dropped_table_is_found(&case, &binary);
    case.assert_followed(&["t_a"]);
}

#[test]
fn a_dropped_table_leaves_extras_when_a_running_process_follows_the_table_by_name() {
    let case = two_tables();
    let binary = case.follow(&["t_a", "t_b"]);
    let _running = following(&binary);
    case.sql("DROP TABLE t_b");
    binary.wait();
    assert_dropped_table_is_found(&case, &binary);
    case.assert_followed(&["t_a"]);
}

#[test]
fn a_dropped_table_leaves_no_extras_in_an_archive() {
    let case = two_tables();
    let binary = case.binlog2es().rule("t_*", &case.index("all"), "keep_deleted = true");
    drop_while_stopped(&case, &binary);
    binary.ok(&["verify", "--repair", "--yes"]);
    assert_eq!(case.cluster.count(&case.index("all")), 301);
}

/// The rows 8, 12, 100 and 120 are gone, and their documents are not.
fn with_unlogged_deletes(case: &Case) -> Binlog2es {
    numbered_rows(case, 120);
    let binary = case.follow(&["t"]);
    binary.catch_up();
    case.sql("SET sql_log_bin = 0; DELETE FROM t WHERE id IN (8, 12, 100, 120)");
    binary
}

#[test]
fn a_range_of_one_key_finds_the_document_of_a_deleted_row() {
    let case = Case::new();
    assert_eq!(extras(&with_unlogged_deletes(&case), &["--from-key", "12", "--to-key", "12"]), ["12"]);
}

#[test]
fn a_range_follows_the_order_of_the_keys_and_not_of_their_text() {
    let case = Case::new();
    let binary = with_unlogged_deletes(&case);
    assert_eq!(extras(&binary, &["--from-key", "9", "--to-key", "100"]), ["100", "12"]);
    assert_eq!(extras(&binary, &["--to-key", "11"]), ["8"]);
    binary.ok(&["verify", "--from-key", "13", "--to-key", "99"]);
    binary.ok(&["verify", "--repair", "--from-key", "13"]);
    assert_eq!(extras(&binary, &[]), ["12", "8"]);
}

#[track_caller]
fn assert_no_store(binary: &Binlog2es, state: &str) {
    for command in [&["dead-letters", "list"][..], &["status"], &["status", "--json"]] {
        binary.run(command).exits(2).says(state);
    }
}

#[test]
fn in_a_directory_with_no_store_status_and_dead_letters_say_so() {
    let case = Case::new();
    numbered_rows(&case, 1);
    let binary = case.follow(&["t"]);
    binary.catch_up();
    assert_no_store(&binary.clone().unset("--state"), "binlog2es-state");
    assert!(!binary.folder().join("binlog2es-state").exists());
}

#[test]
fn an_empty_state_directory_is_no_store() {
    let case = Case::new();
    numbered_rows(&case, 1);
    let binary = case.follow(&["t"]);
    fs::create_dir(binary.state()).unwrap();
    assert_no_store(&binary, &binary.state().display().to_string());
    assert_eq!(fs::read_dir(binary.state()).unwrap().count(), 0);
}
