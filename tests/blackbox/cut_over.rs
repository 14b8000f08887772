//! Taking over the indices of an older pipeline.

use serde_json::{Value, json};

use crate::scenario::numbered_rows;
use crate::support::Case;

fn create_index(case: &Case, properties: Value) -> String {
    let index = case.index("t");
    case.cluster.call("PUT", &format!("/{index}"), json!({"mappings": {"properties": properties}}));
    index
}

#[test]
fn values_take_the_forms_that_the_mapping_wants() {
    let case = Case::new();
    case.sql(
        "CREATE TABLE t (id INT PRIMARY KEY, spaced DATETIME, millis DATETIME(3), paid TINYINT(1));
         INSERT INTO t VALUES (1, '2026-12-01 08:30:00', '2026-12-01 00:00:00.120', 1)",
    );
    let properties = json!({
        "id": {"type": "long"},
        "millis": {"type": "date", "format": "epoch_millis"},
        "paid": {"type": "boolean"},
        "spaced": {"type": "date", "format": "yyyy-MM-dd HH:mm:ss"},
    });
    let index = create_index(&case, properties.clone());
    case.cluster.put(&index, "1", json!({"id": 1, "paid": false}));
    let binlog2es = case.follow(&["t"]);
    binlog2es.catch_up();
    case.sql("INSERT INTO t SELECT 2, spaced, millis, 0 FROM t");
    binlog2es.catch_up();

    for (id, paid) in [(1, true), (2, false)] {
        let expected = json!({"id": id, "spaced": "2026-12-01 08:30:00", "millis": 1_796_083_200_120u64, "paid": paid});
        assert_eq!(case.cluster.document(&index, &id.to_string()), Some(expected));
    }
    assert_eq!(case.cluster.fields(&index), properties);
    binlog2es.ok(&["verify"]);
}

#[test]
fn documents_of_the_older_pipeline_go_only_with_their_row_or_by_repair() {
    let case = Case::new();
    numbered_rows(&case, 200);
    let index = create_index(&case, json!({}));
    for id in [1, 2, 3, 777] {
        case.cluster.put(&index, &id.to_string(), json!({"id": id, "n": 9, "note": "old"}));
    }
    let binlog2es = case.follow(&["t"]);
    binlog2es.catch_up();
    assert_eq!(case.cluster.document(&index, "777").unwrap()["note"], "old");
    binlog2es.ok(&["verify", "--repair"]);
    case.assert_followed(&["t"]);
}

/// Nothing is written, and `reindex` is named, and then works.
fn assert_needs_reindex(case: &Case) {
    let (binlog2es, index) = (case.follow(&["t"]), case.index("t"));
    case.cluster.refresh(&index);
    let before = case.cluster.versions(&index);
    binlog2es.run(&["run", "--until-caught-up"]).refuses("reindex");
    case.cluster.refresh(&index);
    assert_eq!(case.cluster.versions(&index), before);

    binlog2es.ok(&["reindex", "--yes"]);
    case.sql("UPDATE t SET n = 1 WHERE id = 1");
    binlog2es.catch_up();
    case.assert_followed(&["t"]);
}

#[test]
fn other_ids_are_noticed_before_any_write() {
    let case = Case::new();
    numbered_rows(&case, 5);
    let index = create_index(&case, json!({}));
    for id in 1..=5 {
        case.cluster.put(&index, &format!("bill-{id}"), json!({"id": id, "n": 0, "note": format!("row {id}")}));
    }
    assert_needs_reindex(&case);
}

#[test]
fn other_routing_is_noticed_before_any_write() {
    let case = Case::new();
    numbered_rows(&case, 5);
    let index = case.index("t");
    case.cluster.call("PUT", &format!("/{index}"), json!({"settings": {"number_of_shards": 3}}));
    for id in 1..=5 {
        let document = json!({"id": id, "n": 0, "note": format!("row {id}")});
        case.cluster.call("PUT", &format!("/{index}/_doc/{id}?routing=merchant"), document);
    }
    assert_needs_reindex(&case);
}

#[test]
fn a_mapping_that_can_take_no_value_of_a_column_is_named() {
    let case = Case::new();
    case.sql("CREATE TABLE t (id INT PRIMARY KEY, took TIME); INSERT INTO t VALUES (1, '01:02:03')");
    let index = create_index(&case, json!({"took": {"type": "date"}}));
    let binlog2es = case.follow(&["t"]);
    binlog2es.run(&["run", "--until-caught-up"]).refuses("`took`").says("reindex");
    assert_eq!(case.cluster.count(&index), 0);
    binlog2es.ok(&["reindex", "--fresh-mapping"]);
    case.assert_followed(&["t"]);
}
