//! Indices of one rule whose mappings differ. Each takes its values in its own form.

use serde_json::{Value, json};

use crate::faults::ledger::following;
use crate::support::Case;

/// Each month has a mapping of the column `v`, and the form that `value` must take under it.
#[track_caller]
fn assert_forms(column_type: &str, value: &str, months: &[(&str, Value, Value)]) {
    let case = Case::new();
    case.sql(&format!("CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY, period CHAR(7), v {column_type})"));
    for (month, mapping, _) in months {
        let mappings = json!({"properties": {"v": mapping}});
        case.cluster.call("PUT", &format!("/{}", case.index(month)), json!({ "mappings": mappings }));
    }
    let add_rows = || {
        for (month, ..) in months {
            case.sql(&format!("INSERT INTO t (period, v) VALUES ('{month}', {value})"));
        }
    };
    let binary = case.binlog2es().rule("t", &case.index("{period}"), "");
    add_rows();
    binary.catch_up();
    let _running = following(&binary);
    add_rows();
    // The first and the last month exchange their copied rows.
    let (first, last) = (months[0].0, months[months.len() - 1].0);
    case.sql(&format!("UPDATE t SET period = IF(id = 1, '{last}', '{first}') WHERE id IN (1, {})", months.len()));
    binary.wait();

    for (month, _, form) in months {
        let hits = case.cluster.hits(&case.index(month));
        let values = hits.iter().map(|hit| serde_json::from_str::<Value>(hit.source.get()).unwrap()["v"].take());
        assert_eq!(values.collect::<Vec<_>>(), [form.clone(), form.clone()], "in {month}");
    }
    binary.ok(&["verify"]);
}

#[test]
fn each_month_gets_its_own_date_format() {
    let date = |format: &str| json!({"type": "date", "format": format});
    let months = [
        ("2026-10", date("yyyy-MM-dd HH:mm:ss"), json!("2026-12-01 03:00:00")),
        ("2026-11", date("epoch_millis"), json!(1_796_094_000_000_u64)),
        ("2026-12", date("strict_date_optional_time"), json!("2026-12-01T03:00:00")),
    ];
    assert_forms("DATETIME", "'2026-12-01 03:00:00'", &months);
}

#[test]
fn a_flag_is_a_boolean_only_in_the_months_that_map_it_so() {
    let months = [("2026-11", json!({"type": "boolean"}), json!(true)), ("2026-12", json!({"type": "byte"}), json!(1))];
    assert_forms("TINYINT(1)", "1", &months);
}
