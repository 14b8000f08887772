//! Two things that are each handled, happening at once.

use serde_json::json;

use super::dead_letters::keys;
use super::ledger::{Ledger, following};
use crate::scenario::writer;
use crate::support::{meanwhile, until};

#[test]
fn a_truncate_removes_the_older_document_of_a_refused_row() {
    let ledger = Ledger::new(5).with_narrow_mapping();
    let binary = ledger.binary();
    let _running = following(&binary);
    ledger.sql("UPDATE ledger SET revision = 1000 WHERE id = 3");
    binary.run(&["wait"]).has_dead_letters();
    ledger.sql("TRUNCATE ledger");
    ledger.assert_settles(&binary);
    assert!(keys(&binary).is_empty());
}

#[test]
fn a_blocked_table_that_outgrows_the_memory_makes_way_and_is_read_again_by_key() {
    let ledger = Ledger::new(1);
    ledger.sql("CREATE TABLE other (id INT PRIMARY KEY)");
    let binary = ledger.follow(&["ledger", "other"]).set("--memory", "16MiB");
    let _running = following(&binary);
    let copied = binary.status()["rows_copied"].clone();
    let block =
        |on| ledger.cluster.call("PUT", &format!("/{}/_settings", ledger.index), json!({"index.blocks.write": on}));
    block(true);
    (0..12).for_each(|batch| ledger.add(2 + batch * 100..=101 + batch * 100, "REPEAT('x', 10000)"));
    ledger.sql("INSERT INTO other VALUES (1)");
    binary.ok(&["wait", "--timeout", "90s", "--table", "other"]);
    let status = binary.status();
    assert!(status["stale_keys"].as_u64() > Some(0) && status["queue_bytes"].as_u64() < Some(10 << 20), "{status}");
    block(false);
    ledger.assert_settles(&binary);
    assert_eq!(binary.status()["rows_copied"], copied, "the whole table was read");
}

#[test]
fn retrying_the_letter_of_a_dropped_table_does_not_hold_the_checkpoint() {
    let ledger = Ledger::new(5).with_narrow_mapping();
    let binary = ledger.binary();
    let _running = following(&binary);
    ledger.sql("UPDATE ledger SET revision = 1000 WHERE id = 3");
    binary.run(&["wait"]).has_dead_letters();
    ledger.sql("DROP TABLE ledger");
    binary.run(&["wait"]).has_dead_letters();
    binary.run(&["dead-letters", "retry"]).exits(1);
    let checkpoint = binary.status()["checkpoint"].clone();
    ledger.sql("CREATE TABLE other (id INT PRIMARY KEY)");
    until("the checkpoint to move", || binary.status()["checkpoint"] != checkpoint);
}

#[test]
fn a_table_that_appears_while_a_rebuild_is_stopped_is_in_the_new_index() {
    let ledger = Ledger::new(400);
    let binary = ledger.binlog2es().rule("ledger*", &ledger.index, "");
    binary.catch_up();
    let rebuilding = binary.clone().set("--copy-rate", 50).spawn(&["reindex"]);
    until("the new index to fill", || ledger.cluster.count(&format!("{}@2", ledger.index)) > 0);
    rebuilding.kill();
    ledger.sql("CREATE TABLE ledger_2 LIKE ledger; INSERT INTO ledger_2 (id) VALUES (1)");
    let _running = following(&binary);
    binary.ok(&["reindex"]);
    ledger.sql("INSERT INTO ledger_2 (id) VALUES (2)");
    binary.wait();
    assert_eq!(ledger.cluster.count(&ledger.index), 402);
}

#[test]
fn a_lone_reindex_does_not_drop_the_tables_that_it_is_not_told_of() {
    let ledger = Ledger::new(5);
    ledger.sql("CREATE TABLE other (id INT PRIMARY KEY)");
    let both = ledger.follow(&["ledger", "other"]);
    both.catch_up();
    ledger.binary().set("--state", both.state().display()).run(&["reindex"]).refuses(&format!("{}.other", ledger.name));
}

#[test]
fn an_archive_gets_the_rows_that_were_truncated_while_it_was_down() {
    let ledger = Ledger::new(5);
    let binary = ledger.binlog2es().rule("ledger", &ledger.index, "keep_deleted = true");
    let running = following(&binary);
    until("the copy to be stored", || binary.status()["checkpoint"].is_string());
    std::thread::sleep(std::time::Duration::from_secs(1));
    running.kill();
    ledger.add(6..=9, "NULL");
    let expected = ledger.expected("ledger");
    ledger.sql("TRUNCATE ledger");
    binary.catch_up();
    ledger.assert_documents(&expected, &ledger.index);
}

#[test]
fn verify_finishes_while_cascades_keep_asking_for_passes() {
    let ledger = Ledger::new(500);
    ledger.sql(
        "CREATE TABLE payer (id INT PRIMARY KEY);
         ALTER TABLE ledger ADD payer INT, ADD FOREIGN KEY (payer) REFERENCES payer (id) ON DELETE CASCADE",
    );
    let binary = ledger.binary();
    let _running = following(&binary);
    let churn = writer(ledger.session(), || "INSERT INTO payer VALUES (1); DELETE FROM payer".into());
    meanwhile(vec![churn], || binary.ok(&["verify"]));
}

#[test]
fn an_archive_loses_what_a_statement_moved_or_filtered_out_and_keeps_what_it_deleted() {
    let ledger = Ledger::new(3);
    let rule = "keep_deleted = true\nfilter = 'amount > 0'";
    let binary = ledger.binlog2es().rule("ledger", &format!("{}-{{revision}}", ledger.index), rule);
    let _running = following(&binary);
    ledger.sql(
        "SET binlog_format = STATEMENT; UPDATE ledger SET revision = 1 WHERE id = 1;
         UPDATE ledger SET amount = 0 WHERE id = 2; DELETE FROM ledger WHERE id = 3",
    );
    binary.wait();
    let ids =
        |revision: u8| Vec::from_iter(ledger.cluster.versions(&format!("{}-{revision}", ledger.index)).into_keys());
    assert_eq!([ids(0), ids(1)], [["3"], ["1"]]);
    binary.ok(&["verify"]);
}

#[test]
fn going_back_keeps_the_last_state_of_a_row_that_was_archived_meanwhile() {
    let ledger = Ledger::new(3);
    let binary = ledger.binlog2es().rule("ledger", &ledger.index, "keep_deleted = true");
    let _running = following(&binary);
    binary.ok(&["reindex"]);
    ledger.sql("UPDATE ledger SET amount = 120 WHERE id = 1");
    let expected = ledger.expected("ledger");
    ledger.sql("DELETE FROM ledger WHERE id = 1");
    binary.ok(&["reindex", "--rollback"]);
    ledger.assert_documents(&expected, &ledger.index);
}

#[test]
fn a_row_whose_routing_keeps_changing_is_no_extra() {
    let ledger = Ledger::new(50);
    let binary = ledger.binlog2es().rule("ledger", &ledger.index, "routing = 'revision'");
    let _running = following(&binary);
    let churn = writer(ledger.session(), || {
        format!("UPDATE ledger SET revision = revision + 1 WHERE id = {}", fastrand::u8(1..=50))
    });
    meanwhile(vec![churn], || (0..10).for_each(|_| drop(binary.ok(&["verify"]))));
}
