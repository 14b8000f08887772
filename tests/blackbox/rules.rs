//! Each key of `[[rule]]`, through a copy, the binlog, `verify` and `reindex`.

mod dated_mappings;
mod in_force;
mod kept_out;
pub mod many_tables;
mod placement;
mod shaping;

use std::collections::BTreeMap;

use serde_json::Value;

use crate::faults::ledger::{following, numbers};
use crate::support::oracle::{self, ExpectedRow};
use crate::support::{Binlog2es, Case, Documents};

/// The documents that each index must hold.
pub type Estate = BTreeMap<String, Documents>;

/// `place` names a row's index, and may reshape the row.
pub fn estate(rows: Vec<ExpectedRow>, place: impl Fn(&mut ExpectedRow) -> String) -> Estate {
    let mut indices: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for mut row in rows {
        indices.entry(place(&mut row)).or_default().push(row);
    }
    indices.into_iter().map(|(index, rows)| (index, oracle::documents(rows))).collect()
}

/// Each index holds its documents, and no other index of the case shows any.
#[track_caller]
pub fn assert_estate(case: &Case, expected: &Estate) {
    for (index, documents) in expected {
        case.assert_documents(documents, index);
    }
    let everywhere = case.cluster.hits(&format!("{}*", case.name)).len();
    assert_eq!(everywhere, expected.values().map(Documents::len).sum::<usize>(), "a document was left behind");
}

fn create_orders(case: &Case, table: &str) {
    case.sql(&format!(
        "CREATE TABLE {table} (
           id INT PRIMARY KEY, order_no VARCHAR(16) NOT NULL, merchant_id INT NOT NULL, period VARCHAR(64),
           placed_at DATETIME(3) NOT NULL, amount DECIMAL(18,4) NOT NULL, secret VARCHAR(64), attributes JSON,
           deleted_at DATETIME, UNIQUE (merchant_id, order_no));
         INSERT INTO {table}
         SELECT n, CONCAT('NO:', n), n % 7, CONCAT('2026-', 11 + n % 2), '2026-11-30 23:59:59.999' + INTERVAL n % 2 DAY,
                n * 2.5, CONCAT('card-number-', n), JSON_OBJECT('zone', CONCAT('Z', n % 3)),
                IF(n % 10 = 0, '2026-12-02', NULL)
         FROM {}",
        numbers(1..=30)
    ));
}

fn orders() -> Case {
    let case = Case::new();
    create_orders(&case, "orders");
    case
}

/// Changes every column that some rule depends on. Row 4 goes there and back, and row 5 moves and is then deleted.
fn change_orders(case: &Case, table: &str) {
    let statements = "
        UPDATE @ SET amount = amount + 100, secret = 'card-number-new' WHERE id IN (1, 2);
        UPDATE @ SET period = '2027-01', placed_at = '2027-01-01', merchant_id = merchant_id + 1 WHERE id BETWEEN 3 AND 9;
        UPDATE @ SET period = '2026-11', placed_at = '2026-11-05', merchant_id = merchant_id - 1 WHERE id = 4;
        DELETE FROM @ WHERE id IN (5, 11);
        UPDATE @ SET id = 112 WHERE id = 12;
        UPDATE @ SET order_no = 'renumbered' WHERE id = 13;
        UPDATE @ SET deleted_at = IF(id = 14, '2026-12-03', NULL) WHERE id IN (14, 20);
        INSERT INTO @ VALUES (31, 'NO:31', 1, '2026-12', '2026-12-31', 1, 'card-number-31', '{\"zone\": \"Z9\"}', NULL)";
    case.sql(&statements.replace('@', table));
}

/// Holds the indices to `expected` after a copy, after `change` through the binlog, after a repair and a reindex.
#[track_caller]
fn assert_on_every_road(case: &Case, binary: &Binlog2es, change: impl FnOnce(), expected: impl Fn() -> Estate) {
    binary.ok(&["check"]);
    binary.catch_up();
    assert_estate(case, &expected());

    let _running = following(binary);
    change();
    binary.wait();
    let expected = expected();
    assert_estate(case, &expected);
    binary.ok(&["verify"]);

    let victim = case.cluster.hits(expected.keys().next().unwrap()).remove(0);
    let query = serde_json::json!({"query": {"ids": {"values": [victim.id]}}});
    case.cluster.call("POST", &format!("/{}/_delete_by_query?refresh=true", victim.index), query);
    let found = binary.run(&["verify", "--json"]).exits(1).json_lines();
    assert_eq!((found.len(), &found[0]["kind"], &found[0]["id"]), (2, &"missing".into(), &Value::from(victim.id)));
    binary.ok(&["verify", "--repair"]);
    assert_estate(case, &expected);

    binary.ok(&["reindex", "--yes"]);
    assert_estate(case, &expected);
}

/// The same for one rule on `orders`, whose documents are the rows that meet `condition`, as `place` shapes them.
#[track_caller]
fn assert_rule(case: &Case, binary: &Binlog2es, condition: &str, place: impl Fn(&mut ExpectedRow) -> String) {
    let change = || {
        change_orders(case, "orders");
        binary.wait();
        assert_eq!(binary.status()["rows_copied"], 0, "the changes must come from the binlog");
    };
    assert_on_every_road(case, binary, change, || estate(case.expected_rows("orders", condition), &place));
}
