//! `run`: following, resuming, and the forms of a position.

use serde_json::json;

use crate::faults::store::holds;
use crate::scenario::{checkpoint_reached, numbered_rows};
use crate::support::case::{BILLING, PASSWORD};
use crate::support::{Case, MySqlOptions, Signal, until};

#[test]
fn a_billing_month_ends_equal() {
    let case = Case::new();
    case.load_billing();
    let start = case.position();
    case.sql("CALL generate(1500)");
    case.mysql.source().sql("FLUSH BINARY LOGS");
    case.sql(
        "CALL recalculate(1500);
         DELETE FROM billing_event WHERE id % 7 = 0;
         UPDATE billing_result SET id = id + 1000000 WHERE id % 5 = 0;
         CALL trickle(1500, 50)",
    );
    let binlog2es = case.follow(&BILLING);
    binlog2es.catch_up_from(&start);
    case.assert_followed(&BILLING);

    let running = binlog2es.start();
    case.mysql.source().sql("FLUSH BINARY LOGS");
    case.sql("CALL add_bills(2001, 2100); DELETE FROM billing_result WHERE id > 1000500");
    binlog2es.wait();
    case.assert_followed(&BILLING);
    running.stop();
}

#[test]
fn a_table_without_a_rule_is_read_under_its_name_in_lower_case() {
    let case = Case::new();
    let (table, index) = (format!("{}_Fees", case.name), case.index("fees"));
    case.sql(&format!("CREATE TABLE {table} (id INT PRIMARY KEY); INSERT INTO {table} VALUES (1)"));
    case.binlog2es().env("BINLOG2ES_TABLE", format!("{}.{table}", case.name)).catch_up();
    case.assert_equal(&table, &index);
    assert_eq!(case.cluster.indices(&index), [format!("{index}@1")]);
}

#[test]
fn a_restart_does_not_write_old_rows_again() {
    let case = Case::new();
    numbered_rows(&case, 200);
    let (binlog2es, index) = (case.follow(&["t"]), case.index("t"));
    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let mut running = binlog2es.start();
        case.sql("UPDATE t SET n = n + 1");
        let end = case.position();
        binlog2es.wait();
        running.signal(signal);
        running.finish().exits(0);
        assert!(checkpoint_reached(&binlog2es, &end));

        let before = case.cluster.versions(&index);
        case.sql("UPDATE t SET n = n + 1 WHERE id = 7");
        binlog2es.catch_up();
        let after = case.cluster.versions(&index);
        assert_eq!(after.keys().filter(|id| after[*id] != before[*id]).collect::<Vec<_>>(), ["7"]);
        case.assert_followed(&["t"]);
    }
}

/// Rows 1 to 3 come before the position that `take` gives, and only row 4 after it.
fn assert_starts_at(case: &Case, take: impl Fn() -> String) {
    let first = case.position();
    numbered_rows(case, 3);
    let position = take();
    case.sql("INSERT INTO t (id) VALUES (4)");
    let (binlog2es, index) = (case.follow(&["t"]), case.index("t"));
    let mut expected = case.expected("t");
    expected.retain(|id, _| id == "4");
    binlog2es.catch_up_from(&position);
    case.assert_documents(&expected, &index);

    // With a checkpoint, --from is ignored.
    binlog2es.catch_up_from(&first);
    case.assert_documents(&expected, &index);
}

#[test]
fn from_a_file_and_offset() {
    let case = Case::new();
    assert_starts_at(&case, || case.position());
}

#[test]
fn from_a_gtid_set() {
    let case = Case::private(MySqlOptions::default().gtids(true));
    assert_starts_at(&case, || case.mysql.gtids());
}

#[test]
fn from_a_time() {
    let case = Case::private(MySqlOptions::default());
    assert_starts_at(&case, || {
        // The binlog's times are whole seconds.
        let now = || case.value("SELECT UNIX_TIMESTAMP()").parse::<i64>().unwrap();
        let next = now() + 1;
        until("the next second", || now() >= next);
        let time = jiff::Timestamp::from_second(next).unwrap();
        time.display_with_offset(jiff::tz::offset(7)).to_string()
    });
}

#[test]
fn an_existing_index_keeps_its_mapping_and_gains_the_missing_columns() {
    let case = Case::new();
    numbered_rows(&case, 3);
    let index = case.index("t");
    let mapping = json!({"dynamic": "strict", "properties": {"id": {"type": "keyword"}, "note": {"type": "text"}}});
    case.cluster.call("PUT", &format!("/{index}"), json!({"mappings": mapping}));
    case.follow(&["t"]).catch_up();
    case.assert_followed(&["t"]);
    let fields = case.cluster.fields(&index);
    assert_eq!(["id", "note"].map(|name| &fields[name]["type"]), ["keyword", "text"]);
    assert!(fields["n"]["type"] == "integer" || fields["n"]["type"] == "long", "{fields}");
}

#[test]
fn the_state_holds_no_password() {
    let case = Case::new();
    numbered_rows(&case, 3);
    let binlog2es = case.follow(&["t"]);
    binlog2es.catch_up();
    assert!(holds(&binlog2es.state(), &case.name), "the search cannot see into the store");
    assert!(!holds(&binlog2es.state(), PASSWORD));
}
