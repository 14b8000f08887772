//! The rules that the documents were written under. No command may write under other rules by accident.

use std::fs;

use serde_json::json;

use crate::faults::ledger::following;
use crate::support::{Binlog2es, Case, Output};

const NO_PHONE: &str = "exclude = ['phone']";

/// A table whose own name is a safe index name, so that a command with no rule would write to the rule's index.
struct Customers {
    case: Case,
    table: String,
    /// Before the rows were inserted.
    start: String,
    /// Has no configuration file.
    bare: Binlog2es,
}

impl Customers {
    fn new() -> Self {
        let case = Case::new();
        let table = case.index("t");
        case.sql(&format!("CREATE TABLE {table} (id INT PRIMARY KEY, n INT, name TEXT, phone TEXT)"));
        let start = case.position();
        case.sql(&format!("INSERT INTO {table} VALUES (1, 0, 'Ann', '555-0101'), (2, 0, 'Bo', '555-0102')"));
        Self { bare: case.binlog2es().set("--table", &table), case, table, start }
    }

    fn indexed_without_phones() -> Self {
        let customers = Self::new();
        customers.with(NO_PHONE).catch_up();
        customers
    }

    /// On the same state, with a file that holds one rule.
    fn with(&self, keys: &str) -> Binlog2es {
        self.bare.clone().rule(&self.table, &self.table, keys)
    }

    /// The index equals the table without these columns.
    #[track_caller]
    fn assert_lacks(&self, columns: &[&str]) {
        let mut expected = self.case.expected(&self.table);
        expected.values_mut().for_each(|document| document.retain(|name, _| !columns.contains(&name.as_str())));
        self.case.cluster.refresh(&self.table);
        self.case.assert_documents(&expected, &self.table);
    }

    #[track_caller]
    fn assert_refused(&self, binary: &Binlog2es, command: &[&str]) {
        let output = binary.run(command);
        self.assert_lacks(&["phone"]);
        assert_rules_differ(output);
    }
}

#[track_caller]
fn assert_rules_differ(output: Output) {
    output.exits(2).says("rules").says("differ");
}

#[test]
fn a_repair_with_no_file_is_refused() {
    let customers = Customers::indexed_without_phones();
    customers.assert_refused(&customers.bare, &["verify", "--repair"]);
}

#[test]
fn a_repair_under_another_file_is_refused() {
    let customers = Customers::indexed_without_phones();
    customers.assert_refused(&customers.with("exclude = ['name']"), &["verify", "--repair"]);
}

#[test]
fn a_replay_under_other_rules_is_refused() {
    let customers = Customers::indexed_without_phones();
    for binary in [&customers.bare, &customers.with("")] {
        customers.assert_refused(binary, &["replay", "--from", &customers.start]);
    }
}

#[test]
fn a_retry_of_dead_letters_under_other_rules_is_refused() {
    let customers = Customers::new();
    let Customers { case, table, .. } = &customers;
    case.cluster.call("PUT", &format!("/{table}"), json!({"mappings": {"properties": {"n": {"type": "byte"}}}}));
    case.sql(&format!("UPDATE {table} SET n = 1000 WHERE id = 1"));
    customers.with(NO_PHONE).run(&["run", "--until-caught-up"]).exits(1);
    case.sql(&format!("SET sql_log_bin = 0; UPDATE {table} SET n = 1 WHERE id = 1"));
    for binary in [&customers.bare, &customers.with("")] {
        let output = binary.run(&["dead-letters", "retry"]);
        assert_eq!(case.cluster.document(table, "1"), None);
        assert_rules_differ(output);
    }
    customers.with(NO_PHONE).ok(&["dead-letters", "retry"]);
    customers.assert_lacks(&["phone"]);
}

#[test]
fn a_run_with_no_file_is_refused() {
    let customers = Customers::indexed_without_phones();
    customers.assert_refused(&customers.bare, &["run", "--until-caught-up"]);
    customers.with(NO_PHONE).catch_up();
}

#[test]
fn a_reindex_with_no_file_is_refused() {
    let customers = Customers::indexed_without_phones();
    customers.assert_refused(&customers.bare, &["reindex", "--yes"]);
}

#[test]
fn a_new_state_with_no_file_is_refused() {
    let customers = Customers::indexed_without_phones();
    for command in [["run", "--until-caught-up"], ["reindex", "--yes"]] {
        customers.assert_refused(&customers.case.binlog2es().set("--table", &customers.table), &command);
    }
}

#[test]
fn run_and_reindex_with_a_file_change_the_rules() {
    let customers = Customers::indexed_without_phones();
    let steps = [
        (["run", "--until-caught-up"], NO_PHONE, "exclude = ['name']", &["name"][..]),
        (["reindex", "--yes"], "exclude = ['name']", "", &[]),
    ];
    for (command, old, new, excluded) in steps {
        customers.with(new).ok(&command);
        customers.assert_lacks(excluded);
        customers.with(new).ok(&["verify", "--repair"]);
        assert_rules_differ(customers.with(old).run(&["verify", "--repair"]));
    }
}

#[test]
fn a_file_that_is_edited_while_running_is_refused() {
    let customers = Customers::new();
    let file = customers.bare.folder().join("rules.toml");
    let write = |keys: &str| fs::write(&file, format!("[[rule]]\ntable = '{}'\n{keys}", customers.table)).unwrap();
    let binary = customers.bare.clone().set("--config", file.display());
    write(NO_PHONE);
    let _running = following(&binary);

    write("# The same rule, written in another way.\nexclude = [\n  \"phone\",\n]");
    binary.ok(&["verify"]);
    write("exclude = ['phone', 'name']");
    for command in [&["verify"][..], &["reindex", "--yes"], &["replay", "--from", &customers.start]] {
        customers.assert_refused(&binary, command);
    }
}

#[test]
fn a_command_with_no_file_works_under_the_rules_of_the_running_process() {
    let customers = Customers::new();
    let _running = following(&customers.with(NO_PHONE));
    for command in [&["verify", "--repair"][..], &["replay", "--from", &customers.start], &["reindex", "--yes"]] {
        customers.case.cluster.delete(&customers.table, "1");
        customers.bare.ok(command);
        customers.assert_lacks(&["phone"]);
    }
}
