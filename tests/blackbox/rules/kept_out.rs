//! What a rule keeps out must also leave the documents that no row will rewrite, and must not get in by a typing error.

use std::collections::BTreeMap;

use serde_json::json;
use serde_json::value::RawValue;

use crate::faults::ledger::following;
use crate::support::{Binlog2es, Case};

/// The bytes of each field, by concrete index and id.
type Stored = BTreeMap<(String, String), BTreeMap<String, String>>;

/// All the documents of the case, those of hidden indices too.
fn stored(case: &Case) -> Stored {
    let indices = case.cluster.indices(&format!("{}*", case.name));
    let documents = indices.iter().flat_map(|index| case.cluster.hits(index)).map(|hit| {
        let fields: BTreeMap<String, &RawValue> = serde_json::from_str(hit.source.get()).unwrap();
        let fields = fields.into_iter().map(|(name, value)| (name, value.get().to_owned())).collect();
        ((hit.index, hit.id), fields)
    });
    documents.collect()
}

/// Rows 1 to 4. A parser that goes through floats or maps would change the bytes of `big`, `ratio` and `extra`.
fn customers() -> (Case, Binlog2es) {
    let case = Case::new();
    case.sql(
        r#"CREATE TABLE t (id INT PRIMARY KEY, n INT DEFAULT 0, phone VARCHAR(16), name VARCHAR(32) DEFAULT 'สมชาย "phone"',
             big BIGINT UNSIGNED DEFAULT 18446744073709551615, ratio DOUBLE DEFAULT 1e100, extra JSON);
           INSERT INTO t (id, phone) VALUES (1, '555-0101'), (2, '555-0102'), (3, '555-0103'), (4, '555-0104');
           UPDATE t SET extra = JSON_OBJECT('z', 1.10, 'phone', 'is not the column', 'aa', 1e-7)"#,
    );
    let binary = case.binlog2es();
    (case, binary)
}

fn under(case: &Case, binary: &Binlog2es, keys: &str) -> Binlog2es {
    binary.clone().rule("t", &case.index("t"), keys)
}

/// After `change_rule`, each of the `count` documents has lost `field`, and is otherwise the same.
#[track_caller]
fn assert_field_leaves<T>(case: &Case, field: &str, count: usize, change_rule: impl FnOnce() -> T) {
    let mut expected = stored(case);
    assert_eq!(expected.values_mut().filter_map(|fields| fields.remove(field)).count(), count);
    let _running = change_rule();
    let found = stored(case);
    let leaks: Vec<_> = found.iter().filter(|(_, fields)| fields.contains_key(field)).map(|(place, _)| place).collect();
    assert!(leaks.is_empty(), "{field} is still in {leaks:?}");
    assert_eq!(found, expected);
}

#[track_caller]
fn assert_leaves_the_archive(old_keys: &str, new_keys: &str, field: &str) {
    let (case, binary) = customers();
    let archive = |keys: &str| under(&case, &binary, &format!("keep_deleted = true\n{keys}"));
    archive(old_keys).catch_up();
    case.sql("DELETE FROM t WHERE id <= 2");
    archive(old_keys).catch_up();
    assert_field_leaves(&case, field, 4, || archive(new_keys).catch_up());
}

#[test]
fn a_column_that_is_excluded_later_leaves_the_documents_of_deleted_rows() {
    assert_leaves_the_archive("", "exclude = ['phone']", "phone");
}

#[test]
fn a_column_that_is_left_out_of_include_leaves_the_documents_of_deleted_rows() {
    assert_leaves_the_archive("", "include = ['id', 'n', 'name', 'big', 'ratio', 'extra']", "phone");
}

#[test]
fn a_misspelt_include_takes_no_column_from_an_archive() {
    let (case, binary) = customers();
    case.sql("CREATE TABLE t_old LIKE t; INSERT INTO t_old SELECT * FROM t");
    let archive =
        |keys: &str| binary.clone().rule("t*", &case.index("{@table}"), &format!("keep_deleted = true\n{keys}"));
    archive("").catch_up();
    case.sql("DELETE FROM t WHERE id <= 2; DROP TABLE t_old");
    archive("").catch_up();
    let including = |name: &str| archive(&format!("include = ['id', 'n', '{name}', 'big', 'ratio', 'extra']"));
    assert_field_leaves(&case, "phone", 8, || {
        let running = including("nmae").start();
        including("nmae").run(&["wait"]).refuses("`nmae`");
        running.stop();
        including("name").catch_up()
    });
}

#[test]
fn a_column_that_was_renamed_leaves_the_documents_of_deleted_rows() {
    assert_leaves_the_archive("rename = { phone = 'mobile' }", "exclude = ['phone']", "mobile");
}

#[test]
fn a_column_that_is_excluded_later_leaves_hidden_generations() {
    let (case, binary) = customers();
    for command in [&["run", "--until-caught-up"][..], &["reindex"], &["reindex"]] {
        under(&case, &binary, "").ok(command);
    }
    assert_field_leaves(&case, "phone", 12, || following(&under(&case, &binary, "exclude = ['phone']")));
}

#[test]
fn a_column_that_is_excluded_later_leaves_the_generation_of_a_deleted_dated_index() {
    let (case, binary) = customers();
    case.sql("UPDATE t SET n = 1 WHERE id = 1");
    let dated = |keys: &str| binary.clone().rule("t", &case.index("t-{n}"), keys);
    dated("").catch_up();
    dated("").ok(&["reindex"]);
    case.sql("DELETE FROM t WHERE id = 1");
    dated("").catch_up();
    case.cluster.call("DELETE", &format!("/{}@2", case.index("t-1")), json!(null));
    assert_field_leaves(&case, "phone", 7, || dated("exclude = ['phone']").catch_up());
}

#[test]
fn a_column_that_is_excluded_later_leaves_a_hidden_index_that_somebody_else_has_named() {
    let (case, binary) = customers();
    case.cluster.call("PUT", &format!("/{}", case.index("t_v1")), json!({"aliases": {case.index("t"): {}}}));
    under(&case, &binary, "").catch_up();
    under(&case, &binary, "").ok(&["reindex"]);
    assert_field_leaves(&case, "phone", 8, || under(&case, &binary, "exclude = ['phone']").catch_up());
}

#[test]
fn a_column_that_a_reindex_excludes_leaves_the_generation_that_it_replaces() {
    let (case, binary) = customers();
    under(&case, &binary, "").catch_up();
    let excluding = under(&case, &binary, "exclude = ['phone']");
    excluding.ok(&["reindex"]);
    excluding.catch_up();
    let found = stored(&case);
    assert_eq!(found.len(), 8);
    assert!(found.values().all(|fields| !fields.contains_key("phone")), "{found:?}");
}

#[test]
fn an_excluded_column_leaves_an_archive_whose_fresh_mapping_lacks_it() {
    let (case, binary) = customers();
    let archive = |keys: &str| under(&case, &binary, &format!("keep_deleted = true\n{keys}"));
    archive("").catch_up();
    case.sql("DELETE FROM t WHERE id <= 2; ALTER TABLE t DROP phone");
    archive("").ok(&["reindex", "--fresh-mapping"]);
    case.sql("ALTER TABLE t ADD phone VARCHAR(16)");
    archive("exclude = ['phone']").catch_up();
    assert_eq!(case.cluster.fields(&case.index("t")).get("phone"), None);
    let found = stored(&case);
    assert_eq!(found.len(), 8);
    assert!(found.values().all(|fields| !fields.contains_key("phone")), "{found:?}");
}

#[test]
fn a_column_that_is_excluded_later_leaves_the_older_document_of_a_dead_letter() {
    let (case, binary) = customers();
    let narrow = json!({"mappings": {"properties": {"n": {"type": "byte"}}}});
    case.cluster.call("PUT", &format!("/{}", case.index("t")), narrow);
    under(&case, &binary, "").catch_up();
    case.sql("UPDATE t SET n = 1000 WHERE id = 1");
    let run = |keys: &str| under(&case, &binary, keys).run(&["run", "--until-caught-up"]).exits(1);
    run("");
    assert_field_leaves(&case, "phone", 4, || run("exclude = ['phone']"));
}

#[test]
fn rows_that_a_new_filter_rejects_leave_hidden_generations() {
    let (case, binary) = customers();
    under(&case, &binary, "").catch_up();
    under(&case, &binary, "").ok(&["reindex"]);
    let mut expected = stored(&case);
    expected.retain(|(_, id), _| id != "1");
    assert_eq!(expected.len(), 6);
    under(&case, &binary, "filter = 'id > 1'").catch_up();
    assert_eq!(stored(&case), expected);
}

/// Makes the table `card_1`. Returns a file's first line, which follows `card_*`, and a rule for `cards_*`.
fn misspelt_rule(case: &Case, keys: &str) -> (String, String) {
    let table = case.index("card_1");
    case.sql(&format!("CREATE TABLE {table} (id INT PRIMARY KEY, pan TEXT); INSERT INTO {table} VALUES (1, '4111')"));
    let [followed, misspelt] = ["card_*", "cards_*"].map(|pattern| case.index(pattern));
    (format!("table = ['{followed}']\n"), format!("[[rule]]\ntable = '{misspelt}'\n{keys}\n"))
}

#[track_caller]
fn assert_misspelt_rule_is_a_fault(keys: &str) {
    let case = Case::new();
    let (tables, rule) = misspelt_rule(&case, keys);
    let binary = case.binlog2es().config(&(tables + &rule));
    let run = binary.run(&["run", "--until-caught-up"]);
    assert_eq!(stored(&case), Stored::new());
    run.exits(2).says(&case.index("cards_*"));
    let check = binary.run(&["check"]).exits(2);
    assert!((check.stdout + &check.stderr).contains(&case.index("cards_*")), "check did not name the rule");
}

#[test]
fn an_exclude_that_matches_no_table_is_a_fault_beside_a_table_with_no_rule() {
    assert_misspelt_rule_is_a_fault("exclude = ['pan']");
}

#[test]
fn an_include_or_a_filter_that_matches_no_table_is_a_fault_too() {
    assert_misspelt_rule_is_a_fault("include = ['id']");
    assert_misspelt_rule_is_a_fault("filter = 'pan IS NULL'");
}

#[test]
fn a_rule_that_matches_no_table_is_no_fault_when_nothing_can_leak() {
    for (keys, every_table_has_a_rule) in [("routing = 'id'", false), ("exclude = ['pan']", true)] {
        let case = Case::new();
        let ((tables, rule), table) = (misspelt_rule(&case, keys), case.index("card_1"));
        let binary = match every_table_has_a_rule {
            true => case.binlog2es().config(&rule).rule(&table, &table, ""),
            false => case.binlog2es().config(&(tables + &rule)),
        };
        binary.ok(&["check"]);
        binary.catch_up();
        case.assert_equal(&table, &table);
    }
}
