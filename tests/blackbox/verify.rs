//! `verify`: exactly the differences, no false alarm, and no mass deletion unasked.

use serde_json::{Value, json};

use crate::scenario::{numbered_rows, writer};
use crate::support::{Binlog2es, Case, Output, meanwhile};

fn followed(case: &Case, rows: u32) -> Binlog2es {
    numbered_rows(case, rows);
    let binlog2es = case.follow(&["t"]);
    binlog2es.catch_up();
    binlog2es
}

fn tamper(case: &Case) {
    let index = case.index("t");
    case.cluster.delete(&index, "10");
    case.cluster.put(&index, "20", json!({"id": 20, "n": 0, "note": "edited"}));
    case.cluster.put(&index, "999999", json!({"id": 999999, "n": 0, "note": "planted"}));
}

/// The sorted differences, and the totals.
fn report(output: Output) -> (Vec<String>, Value) {
    let mut lines = output.json_lines();
    let totals = lines.pop().unwrap();
    let mut found: Vec<_> =
        lines.iter().map(|line| format!("{} {}", line["kind"], line["id"]).replace('"', "")).collect();
    found.sort();
    if let Some(line) = lines.iter().find(|line| line["kind"] == "differing") {
        assert_eq!(line["fields"], json!(["note"]));
    }
    (found, totals)
}

const TAMPERED: [&str; 3] = ["differing 20", "extra 999999", "missing 10"];

#[test]
fn under_load_it_finds_exactly_what_is_wrong() {
    let case = Case::new();
    let binlog2es = followed(&case, 3000);
    let running = binlog2es.start();
    let write = || {
        let id = fastrand::u32(100..3100);
        match fastrand::u8(..3) {
            0 => format!("UPDATE t SET n = n + 1 WHERE id BETWEEN {id} AND {id} + 30 OR id = 100"),
            1 => format!("DELETE FROM t WHERE id = {id}"),
            _ => format!("REPLACE INTO t VALUES ({id}, 0, 'again')"),
        }
    };
    meanwhile(vec![writer(case.session(), write), writer(case.session(), write)], || {
        assert_eq!(report(binlog2es.ok(&["verify", "--json"])).0, [""; 0]);
        tamper(&case);
        let (found, totals) = report(binlog2es.run(&["verify", "--json"]).exits(1));
        assert_eq!(found, TAMPERED);
        assert_eq!(["missing", "differing", "extra", "mended"].map(|name| &totals[name]), [1, 1, 1, 0]);

        assert_eq!(report(binlog2es.ok(&["verify", "--repair", "--json"])).1["mended"], 3);
        assert_eq!(report(binlog2es.ok(&["verify", "--json"])).0, [""; 0]);
    });
    binlog2es.wait();
    case.assert_followed(&["t"]);
    running.stop();
}

#[test]
fn alone_it_lists_takes_a_range_and_repairs() {
    let case = Case::new();
    let binlog2es = followed(&case, 300);
    tamper(&case);
    let text = binlog2es.run(&["verify"]).exits(1).stdout;
    for (kind, id) in TAMPERED.map(|difference| difference.split_once(' ').unwrap()) {
        assert!(text.lines().any(|line| line.starts_with(kind) && line.split(' ').nth(2) == Some(id)), "{text}");
    }
    let (found, totals) = report(binlog2es.run(&["verify", "--json", "--from-key", "15", "--to-key", "120"]).exits(1));
    assert_eq!(found, ["differing 20"]);
    assert!(totals["rows"].as_u64().unwrap() <= 106);

    binlog2es.ok(&["verify", "--repair"]);
    case.assert_followed(&["t"]);
}

#[test]
fn it_finds_changes_that_left_no_trace_in_the_log() {
    let case = Case::new();
    let binlog2es = followed(&case, 300);
    let running = binlog2es.start();
    case.sql("SET sql_log_bin = 0; UPDATE t SET note = 'unlogged' WHERE id = 1; UPDATE t SET id = 301 WHERE id = 2");
    let (found, _) = report(binlog2es.ok(&["verify", "--repair", "--json"]));
    assert_eq!(found, ["differing 1", "extra 2", "missing 301"]);
    case.assert_followed(&["t"]);
    running.stop();
}

#[test]
fn an_empty_table_does_not_empty_the_index_unasked() {
    let case = Case::new();
    let binlog2es = followed(&case, 300);
    case.sql("SET sql_log_bin = 0; DELETE FROM t");
    binlog2es.run(&["verify", "--repair"]).exits(1).says("--yes");
    assert_eq!(case.cluster.count(&case.index("t")), 300);
    binlog2es.ok(&["verify", "--repair", "--yes"]);
    case.assert_followed(&["t"]);
}

#[test]
fn a_wrong_database_does_not_empty_the_index_unasked() {
    let (case, wrong) = (Case::new(), Case::new());
    followed(&case, 300);
    numbered_rows(&wrong, 2);
    wrong.sql("UPDATE t SET note = 'wrong'");
    wrong.binlog2es().rule("t", &case.index("t"), "").run(&["verify", "--repair"]).exits(1).says("--yes");
    case.cluster.refresh(&case.index("t"));
    case.assert_followed(&["t"]);
}
