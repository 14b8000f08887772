//! `wait --where`, `/wait?id=` and `verify --where`: some rows, without the backlog of the others.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::{Value, json};

use crate::faults::ledger::following;
use crate::operator::with_listener;
use crate::scenario::series;
use crate::support::proxy::{IndexFault, IndexProxy};
use crate::support::{Binlog2es, Case, until};

const BILLS: u32 = 30_000;

/// Each merchant has 30 bills.
fn bills(count: u32) -> Case {
    let case = Case::new();
    case.sql(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, merchant INT NOT NULL, month CHAR(2) NOT NULL, amount INT NOT NULL,
                         note VARCHAR(400), KEY (merchant));
         INSERT INTO t SELECT n, n % {}, 'aa', 0, REPEAT('x', 400) FROM {}",
        count / 30,
        series(count)
    ));
    case
}

/// The ids and amounts that a search finds for the merchant, with no refresh.
fn found(case: &Case, merchant: u32) -> BTreeSet<(String, String)> {
    let query = json!({"size": 1000, "query": {"term": {"merchant": merchant}}});
    let hits = case.cluster.call("POST", &format!("/{}*/_search", case.index("t")), query)["hits"]["hits"].clone();
    let pair = |hit: &Value| (hit["_source"]["id"].to_string(), hit["_source"]["amount"].to_string());
    let pairs: Vec<_> = hits.as_array().unwrap().iter().map(pair).collect();
    assert_eq!(pairs.len(), BTreeSet::from_iter(pairs.iter().map(|(id, _)| id)).len(), "an id is found twice");
    pairs.into_iter().collect()
}

fn selected(case: &Case, merchant: u32) -> BTreeSet<(String, String)> {
    // A write that is not logged is only on the server that binlog2es reads.
    let query = format!("SELECT id, amount FROM {}.t WHERE merchant = {merchant}", case.name);
    let rows = case.mysql.source().session().rows(&query);
    rows.into_iter().map(|row| (row[0].clone(), row[1].clone())).collect()
}

fn wait_where(binary: &Binlog2es, condition: &str) -> crate::support::Output {
    binary.run(&["wait", "--timeout", "90s", "--table", "t", "--where", condition])
}

/// At the end of a backlog, rows of merchant 7 change, go, leave it and join it.
#[track_caller]
fn assert_scope_passes_the_backlog(index: &str, rule: &str, session: &str) {
    let case = bills(BILLS);
    let proxy = IndexProxy::start(&case.cluster.url);
    let binary = case.binlog2es().rule("t", &case.index(index), rule).set("--es", &proxy.url).set("--memory", "16MiB");
    let _running = following(&binary);
    proxy.set(IndexFault::Delay(Duration::from_millis(900)));
    let before = proxy.traffic().writes;
    case.sql(&format!(
        "{session}; BEGIN; UPDATE t SET amount = amount + 1;
         DELETE FROM t WHERE id = 29007; UPDATE t SET merchant = 8 WHERE id = 28007;
         UPDATE t SET merchant = 7, month = 'bb' WHERE id = 29999; UPDATE t SET month = 'bb' WHERE id = 27007; COMMIT"
    ));
    wait_where(&binary, "merchant = 7").exits(0);
    let written = proxy.traffic().writes - before;
    assert_eq!(found(&case, 7), selected(&case, 7));
    assert!(written < u64::from(BILLS) * 3 / 4, "it waited for {written} writes");

    proxy.heal();
    binary.wait();
    binary.ok(&["verify"]);
}

#[test]
fn a_scope_passes_a_backlog() {
    assert_scope_passes_the_backlog("t", "", "DO 0");
}

#[test]
fn a_scope_passes_a_backlog_of_routed_documents_in_dated_indices() {
    assert_scope_passes_the_backlog("t-{month}", "routing = 'merchant'", "DO 0");
}

#[test]
fn a_scope_passes_the_backfill_after_a_statement() {
    assert_scope_passes_the_backlog("t-{month}", "routing = 'merchant'", "SET binlog_format = STATEMENT");
}

#[test]
fn a_scope_passes_a_first_copy_and_reads_only_its_own_rows() {
    let case = bills(3000);
    let (binary, http) = with_listener(case.follow(&["t"]).set("--copy-rate", 20));
    let _running = binary.start();
    wait_where(&binary, "merchant = 7").exits(0);
    assert_eq!(found(&case, 7), selected(&case, 7));
    assert_eq!(http.request("GET", "/wait?table=t&id=2998&id=2999&id=9999", "").status, 200);
    assert!(found(&case, 99).contains(&("2999".into(), "0".into())));
    let status = binary.status();
    assert!(status["rows_reread"].as_u64() <= Some(64) && status["rows_copied"].as_u64() < Some(2000), "{status}");
}

#[test]
fn only_a_dead_letter_in_the_scope_makes_it_fail() {
    let case = bills(300);
    let mapping = json!({"mappings": {"properties": {"amount": {"type": "byte"}}}});
    case.cluster.call("PUT", &format!("/{}", case.index("t")), mapping);
    let (binary, http) = with_listener(case.follow(&["t"]));
    let _running = following(&binary);
    // The row leaves merchant 3 for merchant 4, and its document stays with merchant 3.
    case.sql("UPDATE t SET amount = 1000, merchant = 4 WHERE id = 3");
    wait_where(&binary, "merchant = 7").exits(0);
    wait_where(&binary, "merchant = 3").has_dead_letters();
    wait_where(&binary, "merchant IN (4, 5)").has_dead_letters();
    let statuses =
        ["id=4&id=5", "id=4&id=3"].map(|ids| http.request("GET", &format!("/wait?table=t&{ids}"), "").status);
    assert_eq!(statuses, [200, 409]);

    let shown = binary.run(&["verify", "--table", "t", "--where", "merchant = 3", "--values"]).exits(1).stdout;
    assert!(
        shown.contains("(dead letter)") && shown.contains("amount: the row has 1000, the document has 0"),
        "{shown}"
    );
}

#[test]
fn verify_shows_that_a_row_is_queued() {
    let case = bills(300);
    let binary = case.follow(&["t"]);
    let _running = following(&binary);
    case.cluster.call("PUT", &format!("/{}/_settings", case.index("t")), json!({"index.blocks.write": true}));
    case.sql("UPDATE t SET amount = 5 WHERE id = 7");
    until("the table to pause", || binary.status()["tables"][0]["paused"].is_string());
    let lines =
        binary.run(&["verify", "--table", "t", "--where", "id < 9", "--values", "--json"]).exits(1).json_lines();
    assert_eq!(
        [&lines[0]["row"], &lines[0]["document"], &lines[0]["pending"]],
        [&json!({"amount": 5}), &json!({"amount": 0}), &json!("queued")]
    );
}

#[test]
fn a_repair_mends_one_merchant_and_leaves_the_others() {
    let case = bills(3000);
    let binary = case.follow(&["t"]);
    binary.catch_up();
    case.mysql.source().sql(&format!(
        "USE {}; SET sql_log_bin = 0; UPDATE t SET amount = 1 WHERE id IN (7, 9); DELETE FROM t WHERE id IN (107, 109);
         UPDATE t SET merchant = 8 WHERE id = 207; INSERT INTO t VALUES (5007, 7, 'aa', 0, NULL)",
        case.name
    ));
    let verify = |more: &[&str]| binary.run(&[&["verify", "--json", "--table", "t"], more].concat());
    let totals = |output: crate::support::Output| {
        let last = output.json_lines().pop().unwrap();
        ["rows", "missing", "differing", "extra"].map(|name| last[name].as_u64().unwrap())
    };
    assert_eq!(totals(verify(&["--where", "merchant = 7"]).exits(1)), [30, 1, 2, 1]);
    verify(&["--where", "merchant = 7", "--repair"]).exits(0);
    assert_eq!(found(&case, 7), selected(&case, 7));
    assert_eq!(totals(verify(&[]).exits(1)), [2999, 0, 1, 1]);
}

/// Each row is deleted unseen, so a document is an extra exactly if the scope reaches it.
#[test]
fn every_kind_of_condition_selects_what_mysql_does_and_finds_its_documents() {
    let case = Case::new();
    case.sql(
        "CREATE TABLE t (id INT PRIMARY KEY, big BIGINT UNSIGNED, money DECIMAL(20, 2), ratio DOUBLE, name VARCHAR(20),
           exact VARCHAR(20) COLLATE utf8mb4_bin, state ENUM('NEW', 'VOID'), day DATE, at TIMESTAMP(3) NULL,
           span TIME, bytes VARBINARY(4), flag BOOL, hidden INT, twice INT AS (id * 2));
         SET time_zone = '+00:00';
         INSERT INTO t (id, big, money, ratio, name, exact, state, day, at, span, bytes, flag, hidden) VALUES
           (1, 18446744073709551615, 123456789012345678.91, 0.1, 'Ann', 'Ann', 'NEW', '2026-11-30', '2026-11-30 23:59:59.999', '-01:00', 0x00FF, 1, 1),
           (2, 18446744073709551614, 123456789012345678.92, 0.2, 'ann', 'ann', 'VOID', '2026-12-01', '2026-12-01 00:00:00', '12:01:01', 0x00, 0, 2),
           (3, 0, -0.01, 1e300, 'O''Neil \\\\ ?', 'สยาม', NULL, '2027-06-01', NULL, NULL, '', NULL, 3),
           (4, NULL, NULL, NULL, 'Élan', NULL, 'NEW', NULL, '2027-06-01 00:00:00', '00:00', NULL, 1, NULL);
         CREATE TABLE kept LIKE t; INSERT INTO kept (id, big, money, ratio, name, exact, state, day, at, span, bytes, flag, hidden)
           SELECT id, big, money, ratio, name, exact, state, day, at, span, bytes, flag, hidden FROM t",
    );
    let conditions = [
        "big = 18446744073709551615",
        "money = 123456789012345678.91",
        "money < 0",
        "ratio BETWEEN 0.1 AND 0.2",
        "name = 'ANN'",
        "name = 'élan'",
        r"name = 'O''Neil \\ ?'",
        "exact IN ('ann', 'สยาม')",
        "state <> 'VOID'",
        "NOT (state = 'NEW' OR id > 2)",
        "(state = 'NEW') IS NOT TRUE",
        "day >= '2026-12-01' AND day < '2027-01-01'",
        "at < '2026-12-01 00:00:00'",
        "at IS NULL",
        "span < '00:00:00'",
        "bytes = 0x00FF",
        "flag AND id NOT IN (4, 99999999999)",
        "hidden = 2",
        "twice = 6",
        "hidden < twice",
        "id = NULL",
    ];
    let binary = case.binlog2es().rule("t", &case.index("t"), "exclude = ['hidden']");
    let _running = following(&binary);
    let selected = |condition: &str| {
        let rows = case.session().rows(&format!("SET time_zone = '+00:00'; SELECT id FROM kept WHERE {condition}"));
        BTreeSet::from_iter(rows.into_iter().map(|mut row| row.remove(0)))
    };
    let reported = |condition: &str, kind: &str| {
        let lines = binary.run(&["verify", "--json", "--table", "t", "--where", condition]).json_lines();
        BTreeSet::from_iter(
            lines.iter().filter(|line| line["kind"] == kind).map(|line| line["id"].as_str().unwrap().to_owned()),
        )
    };
    let unlogged = |sql: &str| case.mysql.source().sql(&format!("USE {}; SET sql_log_bin = 0; {sql}", case.name));
    unlogged("RENAME TABLE t TO aside; CREATE TABLE t LIKE aside");
    for condition in conditions {
        assert!(reported(condition, "extra").is_superset(&selected(condition)), "{condition} misses a document");
    }
    for narrow in ["money < 0", "name = 'ANN'", "exact IN ('ann', 'สยาม')", "at IS NULL", "twice = 6"] {
        assert_eq!(reported(narrow, "extra"), selected(narrow), "{narrow} reads more of the index than it needs");
    }
    unlogged("DROP TABLE t; RENAME TABLE aside TO t");
    ["1", "2", "3", "4"].into_iter().for_each(|id| case.cluster.delete(&case.index("t"), id));
    for condition in conditions {
        assert_eq!(reported(condition, "missing"), selected(condition), "{condition}");
    }
}

#[test]
fn a_condition_that_cannot_be_used_is_refused() {
    let case = bills(30);
    let binary = case.follow(&["t"]);
    let _running = following(&binary);
    binary.run(&["wait", "--where", "id = 1"]).refuses("--table");
    for (condition, cause) in
        [("merchnt = 1", "merchnt"), ("id = 1; DROP TABLE t", "follows"), ("SLEEP(5)", "SLEEP"), ("id = 'x'", "type")]
    {
        wait_where(&binary, condition).refuses(cause);
        binary.run(&["verify", "--table", "t", "--where", condition]).refuses(cause);
    }
}
