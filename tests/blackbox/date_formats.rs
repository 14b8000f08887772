//! The index reads a date with the first alternative of its `format` that parses it.

use serde_json::{Value, json};

use crate::support::Case;

/// The index must hold the instant that MySQL has, through the binlog and through a copy.
fn assert_instants(columns: &[(&str, &str)], values: &[&str]) {
    let case = Case::new();
    let names: Vec<_> = (0..columns.len()).map(|at| format!("c{at}")).collect();
    let definitions: Vec<_> = names.iter().zip(columns).map(|(name, (kind, _))| format!("{name} {kind}")).collect();
    case.sql(&format!("CREATE TABLE t (id INT PRIMARY KEY, {})", definitions.join(", ")));
    let start = case.position();
    for (id, value) in values.iter().enumerate() {
        case.sql(&format!("INSERT INTO t VALUES ({id}{})", format!(", '{value}'").repeat(columns.len())));
    }
    let mapped = |(name, (_, format)): (&String, &(_, &str))| (name.clone(), json!({"type": "date", "format": format}));
    let properties: Value = names.iter().zip(columns).map(mapped).collect();
    for (index, from) in [(case.index("streamed"), vec!["--from", &start]), (case.index("copied"), vec![])] {
        case.cluster.call("PUT", &format!("/{index}"), json!({"mappings": {"properties": properties}}));
        let binlog2es = case.binlog2es().rule("t", &index, "time_zone = '+00:00'");
        binlog2es.ok(&[vec!["run", "--until-caught-up"], from].concat());
        binlog2es.ok(&["verify"]);
        for (name, (_, format)) in names.iter().zip(columns) {
            let search = json!({"sort": "id", "docvalue_fields": [{"field": name, "format": "epoch_millis"}]});
            let found = case.cluster.call("POST", &format!("/{index}/_search"), search);
            let hits = found["hits"]["hits"].as_array().unwrap().iter();
            let indexed: Vec<_> = hits.map(|hit| hit["fields"][name][0].as_str().unwrap()).collect();
            let millis = format!("SELECT TIMESTAMPDIFF(MICROSECOND, '1970-01-01', {name}) DIV 1000 FROM t ORDER BY id");
            assert_eq!(indexed, case.session().rows(&millis).concat(), "{format} in {index}");
        }
    }
}

#[test]
fn milliseconds_are_not_read_as_seconds() {
    assert_instants(
        &[("DATETIME(3)", "epoch_second||epoch_millis"), ("DATETIME(3)", "epoch_millis||epoch_second")],
        &["2026-12-01 00:00:00.120", "1970-01-01 00:00:00.001", "1950-06-01 10:00:00"],
    );
}

#[test]
fn digits_are_not_read_by_an_earlier_format() {
    assert_instants(
        &[
            ("DATETIME(3)", "epoch_second||yyyyMMddHHmmss.SSS||yyyy-MM-dd HH:mm:ss.SSS"),
            ("DATETIME", "yyyyMMddHH||epoch_second"),
            ("DATETIME(3)", "yyyyMMdd||epoch_millis"),
            ("DATE", "yyyy-dd-MM||strict_date_optional_time"),
            ("DATE", "yyyy-DDD||yyyy-MM||dd/MM/yyyy||MM/dd/yyyy"),
        ],
        // The second is 1801010110 in seconds, and the last two are ±20260101 in milliseconds.
        &["2026-12-01 08:30:00", "2027-01-27 00:35:10", "1970-01-01 05:37:40.101", "1969-12-31 18:22:19.899"],
    );
}
