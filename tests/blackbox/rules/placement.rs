//! Rules that decide which index and which shard a document goes to.

use serde_json::json;

use super::{assert_estate, assert_rule, change_orders, estate, orders};
use crate::faults::dead_letters;
use crate::faults::ledger::following;
use crate::support::mysql::literal;
use crate::support::oracle::ExpectedRow;
use crate::support::{Binlog2es, Case};

fn by_period(case: &Case) -> (Binlog2es, impl Fn(&mut ExpectedRow) -> String) {
    let binary = case.binlog2es().rule("orders", &case.index("{period}"), "");
    (binary, |row| case.index(&row.document["period"].text()))
}

#[test]
fn a_row_moves_to_the_index_that_its_column_names() {
    let case = orders();
    let (binary, place) = by_period(&case);
    assert_rule(&case, &binary, "TRUE", place);
}

#[test]
fn a_row_moves_to_the_index_of_its_month() {
    let case = orders();
    let binary = case.binlog2es().rule("orders", &case.index("{placed_at:month}"), "");
    assert_rule(&case, &binary, "TRUE", |row| case.index(&row.document["placed_at"].text()[..7]));
}

#[test]
fn a_row_moves_with_its_routing() {
    let case = orders();
    let index = case.index("orders");
    case.cluster.call("PUT", &format!("/{index}"), json!({"settings": {"number_of_shards": 3}}));
    let binary = case.binlog2es().rule("orders", &index, "routing = 'merchant_id'");
    assert_rule(&case, &binary, "TRUE", |_| index.clone());
    let expected = case.expected("orders");
    for hit in case.cluster.hits(&index) {
        assert_eq!(hit.routing, Some(expected[&hit.id]["merchant_id"].text()));
    }
}

/// With one shard the old and the new place are the same document, so the delete must not win.
#[test]
fn a_change_of_routing_within_one_shard_keeps_the_document() {
    let case = orders();
    let binary = case.binlog2es().rule("orders", &case.index("orders"), "routing = 'merchant_id'");
    let _running = following(&binary);
    for step in ["+ 10", "- 10"] {
        case.sql(&format!("UPDATE orders SET merchant_id = merchant_id {step}"));
        binary.wait();
        case.assert_followed(&["orders"]);
    }
}

/// Such a log does not say where the row was before.
#[test]
fn a_move_logged_without_the_old_value_leaves_nothing_behind() {
    let case = orders();
    let (binary, place) = by_period(&case);
    let _running = following(&binary);
    for (setting, id) in [("binlog_row_image = MINIMAL", 1), ("binlog_format = STATEMENT", 3)] {
        case.sql(&format!(
            "SET {setting}; UPDATE orders SET period = '2027-02' WHERE id = {id};
             DELETE FROM orders WHERE id = {id} + 1"
        ));
        binary.wait();
        assert_estate(&case, &estate(case.expected_rows("orders", "TRUE"), &place));
    }
}

#[test]
fn moves_made_while_stopped_leave_nothing_behind() {
    let case = orders();
    let (binary, place) = by_period(&case);
    binary.catch_up();
    change_orders(&case, "orders");
    binary.catch_up();
    assert_estate(&case, &estate(case.expected_rows("orders", "TRUE"), place));
}

#[test]
fn a_value_that_cannot_name_an_index_is_a_dead_letter() {
    let case = orders();
    let (binary, place) = by_period(&case);
    let _running = following(&binary);
    let other = case.index("other");
    let unfit = ["a b", "a#b", "*", "../x", &format!("x,{other}"), &format!("x\",\"_index\":\"{other}"), "2026-11@1"];
    let mut ids = Vec::new();
    for (id, value) in (1..).zip(unfit.map(literal).into_iter().chain(["NULL".into()])) {
        case.sql(&format!("UPDATE orders SET period = {value} WHERE id = {id}"));
        ids.push(id.to_string());
    }
    binary.run(&["wait", "--timeout", "90s"]).has_dead_letters();
    assert_eq!(dead_letters::keys(&binary), ids);
    assert_eq!(case.cluster.indices(&format!("{}*", case.name)).len(), 2);

    case.sql("UPDATE orders SET period = '2026-12' WHERE id < 10");
    binary.wait();
    assert_estate(&case, &estate(case.expected_rows("orders", "TRUE"), place));
}
