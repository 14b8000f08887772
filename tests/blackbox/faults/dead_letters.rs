//! Rows that the index refuses.

use super::ledger::{Ledger, assert_behind, following};
use crate::support::{Binlog2es, until};

pub fn keys(binary: &Binlog2es) -> Vec<String> {
    let letters = binary.ok(&["dead-letters", "list", "--json"]).json_lines();
    let mut keys: Vec<_> = letters.iter().map(|letter| letter["key"].as_str().unwrap().to_owned()).collect();
    keys.sort();
    keys
}

#[test]
fn a_refused_row_is_a_durable_letter_and_the_rest_flows() {
    let ledger = Ledger::new(20).with_narrow_mapping();
    let binary = ledger.binary();
    let running = following(&binary);
    let before = ledger.expected("ledger");
    ledger.sql("UPDATE ledger SET revision = IF(id = 7, 1000, 1)");
    binary.run(&["wait", "--timeout", "90s"]).has_dead_letters();
    let mut expected = ledger.expected("ledger");
    expected.insert("7".into(), before["7"].clone());
    ledger.assert_documents(&expected, &ledger.index);
    running.kill();

    binary.run(&["run", "--until-caught-up"]).exits(1);
    assert_eq!(binary.status()["dead_letters"], 1);
    let letter = binary.ok(&["dead-letters", "list", "--json"]).json_lines().remove(0);
    assert_eq!(letter["key"], "7");
    for (field, part) in [("table", "ledger"), ("index", &ledger.index), ("reason", "revision"), ("position", ":")] {
        assert!(letter[field].as_str().unwrap().contains(part), "{letter}");
    }
    assert!(binary.ok(&["dead-letters", "list"]).stdout.contains("revision"));
}

#[test]
fn a_later_change_or_deletion_clears_the_letter() {
    let ledger = Ledger::new(20).with_narrow_mapping();
    ledger.sql("UPDATE ledger SET revision = 1000 WHERE id IN (3, 4)");
    let binary = ledger.binary();
    binary.run(&["run", "--until-caught-up"]).exits(1);
    assert_eq!(keys(&binary), ["3", "4"]);
    ledger.sql("UPDATE ledger SET revision = 1 WHERE id = 3; DELETE FROM ledger WHERE id = 4");
    binary.catch_up();
    assert!(keys(&binary).is_empty());
    ledger.assert_indexed();
}

fn assert_retries_and_drops(while_running: bool) {
    let ledger = Ledger::new(20).with_narrow_mapping();
    ledger.sql("UPDATE ledger SET revision = 1000 WHERE id IN (3, 4)");
    let binary = ledger.binary();
    binary.run(&["run", "--until-caught-up"]).exits(1);
    let _running = while_running.then(|| binary.start());

    // Unlogged, so that only reading the row again can find the new value.
    let source = ledger.mysql.source();
    source.sql(&format!("SET sql_log_bin = 0; UPDATE {}.ledger SET revision = 5 WHERE id = 3", ledger.name));
    binary.run(&["dead-letters", "retry"]).exits(1);
    assert_eq!(keys(&binary), ["4"]);
    assert_eq!(ledger.cluster.document(&ledger.index, "3").unwrap()["revision"], 5);

    binary.ok(&["dead-letters", "drop"]);
    assert!(keys(&binary).is_empty());
    binary.ok(if while_running { &["wait"] } else { &["run", "--until-caught-up"] });
    assert_eq!(ledger.cluster.document(&ledger.index, "4"), None);
}

#[test]
fn retry_and_drop_work_through_a_running_process() {
    assert_retries_and_drops(true);
}

#[test]
fn retry_and_drop_work_alone() {
    assert_retries_and_drops(false);
}

#[test]
fn a_table_whose_rows_are_all_refused_pauses_while_the_others_flow() {
    const ROWS: u64 = 6000;
    let ledger = Ledger::new(ROWS).with_narrow_mapping();
    ledger.sql("CREATE TABLE other (id INT PRIMARY KEY)");
    let binary = ledger.follow(&["ledger", "other"]);
    let running = following(&binary);
    ledger.sql("UPDATE ledger SET revision = 1000");
    let pauses = || -> Vec<_> {
        let tables = binary.status()["tables"].as_array().unwrap().clone();
        tables.into_iter().filter(|table| table["paused"].is_string()).collect()
    };
    until("the table to pause", || !pauses().is_empty());

    ledger.sql("INSERT INTO other VALUES (1)");
    binary.ok(&["wait", "--table", "other", "--timeout", "90s"]);
    ledger.assert_followed(&["other"]);
    assert_behind(&binary);
    let letters = binary.status()["dead_letters"].as_u64().unwrap();
    assert!(letters < ROWS / 2, "{letters} dead letters fill the store");
    assert!(pauses().iter().all(|table| table["index"] == *ledger.index), "{:?}", pauses());

    // What the pause held back is still owed after a crash.
    running.kill();
    ledger.sql("UPDATE ledger SET revision = 2");
    ledger.assert_catches_up(&binary);
}
