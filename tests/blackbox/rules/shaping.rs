//! Rules that decide what a document holds, and whether there is one.

use serde_json::json;

use super::{Estate, assert_estate, assert_rule, change_orders, estate, orders};
use crate::faults::ledger::following;
use crate::faults::store::holds;
use crate::support::oracle::ExpectedRow;
use crate::support::{Binlog2es, Case, Exact};

const BY_ORDER_NUMBER: &str = "id = ['merchant_id', 'order_no']";

fn key_by_order_number(row: &mut ExpectedRow) {
    row.key = ["merchant_id", "order_no"].map(|column| row.document[column].text()).into();
}

fn with_rule(case: &Case, keys: &str) -> Binlog2es {
    case.binlog2es().rule("orders", &case.index("orders"), keys)
}

#[track_caller]
fn assert_shape(keys: &str, condition: &str, reshape: impl Fn(&mut ExpectedRow)) -> Case {
    let case = orders();
    assert_rule(&case, &with_rule(&case, keys), condition, |row| {
        reshape(row);
        case.index("orders")
    });
    case
}

#[test]
fn include_keeps_only_the_named_columns() {
    assert_shape("include = ['order_no', 'amount']", "TRUE", |row| {
        row.document.retain(|name, _| name == "order_no" || name == "amount");
    });
}

#[test]
fn exclude_and_rename_shape_the_document_and_the_mapping() {
    let case = assert_shape("exclude = ['secret']\nrename = { amount = 'total' }", "TRUE", |row| {
        row.document.remove("secret");
        let amount = row.document.remove("amount").unwrap();
        row.document.insert("total".into(), amount);
    });
    let fields = case.cluster.fields(&case.index("orders"));
    assert!(fields["secret"].is_null() && fields["amount"].is_null() && fields["total"].is_object(), "{fields}");
}

#[test]
fn an_id_comes_from_the_chosen_unique_columns() {
    assert_shape(BY_ORDER_NUMBER, "TRUE", key_by_order_number);
}

#[test]
fn a_time_zone_gives_datetimes_their_offset() {
    assert_shape("time_zone = 'Asia/Bangkok'", "TRUE", |row| {
        for column in ["placed_at", "deleted_at"] {
            if let Some(Exact::Text(time)) = row.document.get_mut(column) {
                time.push_str("+07:00");
            }
        }
    });
}

#[test]
fn a_json_column_can_be_made_searchable() {
    let case = assert_shape("searchable_json = ['attributes']", "TRUE", |_| ());
    let query = json!({"query": {"match": {"attributes.zone": "Z9"}}});
    assert_eq!(case.cluster.call("POST", &format!("/{}/_count", case.index("orders")), query)["count"], 1);
}

#[test]
fn a_row_has_a_document_only_while_it_meets_the_filter() {
    let condition = "deleted_at IS NULL AND (amount < 100 OR merchant_id IN (2, 3))";
    assert_shape(&format!("filter = '{condition}'"), condition, |_| ());
}

#[test]
fn keep_deleted_makes_the_index_an_archive() {
    let case = orders();
    let (binary, index) = (with_rule(&case, "keep_deleted = true"), case.index("orders"));
    let _running = following(&binary);
    // The last state of a row must arrive even when its deletion is right behind it.
    case.sql(
        "CREATE TABLE kept LIKE orders;
         BEGIN; UPDATE orders SET amount = 0 WHERE id < 9; INSERT INTO kept SELECT * FROM orders;
         DELETE FROM orders WHERE id < 5; COMMIT",
    );
    binary.wait();
    case.assert_equal("kept", &index);

    case.sql("TRUNCATE orders");
    for command in [&["wait"][..], &["verify"], &["verify", "--repair", "--yes"]] {
        binary.ok(command);
        case.assert_equal("kept", &index);
    }
    // MySQL no longer has the rows, so the new index must get them from the old one.
    binary.ok(&["reindex"]);
    assert_eq!(case.cluster.indices(&index), [format!("{index}@2")]);
    case.assert_equal("kept", &index);
}

#[test]
fn an_excluded_column_is_in_no_log_and_no_store() {
    let case = orders();
    let index = case.index("orders");
    let narrow = json!({"mappings": {"properties": {"merchant_id": {"type": "byte"}}}});
    case.cluster.call("PUT", &format!("/{index}"), narrow);
    let binary = with_rule(&case, "exclude = ['secret']").env("BINLOG2ES_LOG", "binlog2es=trace");
    let running = following(&binary);
    change_orders(&case, "orders");
    case.sql("UPDATE orders SET merchant_id = 1000 WHERE id = 1");
    for command in [&["wait", "--timeout", "90s"][..], &["verify"]] {
        binary.run(command).exits(1);
    }
    assert_eq!(binary.ok(&["dead-letters", "list", "--json"]).json_lines().len(), 1);
    running.stop();
    // The folder holds the state, and all that each command printed.
    assert!(!holds(binary.folder(), "card-number"));
    assert!(case.cluster.hits(&index).iter().all(|hit| !hit.source.get().contains("card-number")));
}

#[test]
fn an_update_of_excluded_columns_alone_writes_nothing() {
    let case = orders();
    let (binary, index) = (with_rule(&case, "exclude = ['secret']"), case.index("orders"));
    let _running = following(&binary);
    let before = case.cluster.versions(&index);
    case.sql("UPDATE orders SET secret = 'longer than it was before', amount = IF(id = 2, 0, amount)");
    binary.wait();
    let rewritten = case.cluster.versions(&index).into_iter().filter(|(id, version)| before[id] != *version);
    assert_eq!(rewritten.map(|(id, _)| id).collect::<Vec<_>>(), ["2"]);
}

#[test]
fn a_changed_rule_brings_the_documents_in_line() {
    let case = orders();
    let (binary, index) = (with_rule(&case, ""), case.index("orders"));
    binary.catch_up();
    let assert_after = |keys: &str, condition: &str, reshape: fn(&mut ExpectedRow)| {
        let changed = binary.clone().config("").rule("orders", &index, keys);
        // Only new ids need a new index.
        if keys == BY_ORDER_NUMBER {
            changed.run(&["run", "--until-caught-up"]).refuses("reindex");
            changed.ok(&["reindex", "--yes"]);
        } else {
            changed.catch_up();
        }
        let place = |row: &mut ExpectedRow| {
            reshape(row);
            index.clone()
        };
        assert_estate(&case, &estate(case.expected_rows("orders", condition), place));
    };
    assert_after("exclude = ['secret']", "TRUE", |row| drop(row.document.remove("secret")));
    assert_after("filter = 'deleted_at IS NULL'", "deleted_at IS NULL", |_| ());
    assert_after(BY_ORDER_NUMBER, "TRUE", key_by_order_number);
}

#[test]
fn a_rule_that_cannot_work_is_refused_by_name() {
    let case = orders();
    let mistakes = [
        ("exclude = ['secrett']", "secrett"),
        ("id = ['period']", "period"),
        ("routing = 'nobody'", "nobody"),
        ("rename = { amount = 'period' }", "period"),
        ("time_zone = 'Asia/Atlantis'", "Asia/Atlantis"),
        ("filter = 'gone IS NULL'", "gone"),
    ];
    for (keys, name) in mistakes {
        with_rule(&case, keys).run(&["run", "--until-caught-up"]).refuses(name);
    }
    assert_estate(&case, &Estate::new());
}
