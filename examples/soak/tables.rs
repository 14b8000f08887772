//! The tables of the soak, their rules, and the comparison of each index with MySQL's SELECT.

use test_support::ledger::numbers;
use test_support::{Binlog2es, Case, Documents, oracle};

pub const LEDGER_ROWS: u64 = 5000;
/// Half of the writes to `ledger` go to its first rows, and the reader watches those.
pub const HOT_ROWS: u64 = 60;

/// They share the index `parts`, with `unique_keys`. A row moves from each table to the next.
pub const PARTS: [&str; 3] = ["part_a", "part_b", "part_c"];
pub const PART_ROWS: u64 = 40;
/// At every commit, some table of [`PARTS`] has each row up to this id. The other rows may be deleted.
pub const PERMANENT_PART_ROWS: u64 = 30;

/// They share the index `shards` without `unique_keys`, and use the same keys.
pub const SHARDS: [&str; 2] = ["shard_a", "shard_b"];
pub const SHARD_ROWS: u64 = 10;

pub const PARENT_ROWS: u64 = 10;
pub const CHILD_ROWS: u64 = 40;

const WITH_OWN_INDEX: [&str; 3] = ["ledger", "parent", "child"];

pub fn create(case: &Case) {
    let create = |table: &str, more_columns: &str, rows: u64| {
        case.sql(&format!("CREATE TABLE {table} (id INT PRIMARY KEY, revision INT NOT NULL DEFAULT 0 {more_columns})"));
        if rows > 0 {
            case.sql(&format!("INSERT INTO {table} (id) SELECT n FROM {}", numbers(1..=rows)));
        }
    };
    create("ledger", ", amount DECIMAL(18,4) DEFAULT 1.25, note LONGTEXT", LEDGER_ROWS);
    PARTS.iter().for_each(|table| create(table, "", 0));
    for (remainder, table) in PARTS.iter().enumerate() {
        let condition = format!("n % {} = {remainder}", PARTS.len());
        case.sql(&format!("INSERT INTO {table} (id) SELECT n FROM {} WHERE {condition}", numbers(1..=PART_ROWS)));
    }
    SHARDS.iter().for_each(|table| create(table, "", SHARD_ROWS));
    create("parent", "", PARENT_ROWS);
    let foreign_key = "FOREIGN KEY (parent_id) REFERENCES parent (id) ON DELETE CASCADE ON UPDATE CASCADE";
    create("child", &format!(", parent_id INT DEFAULT 1, {foreign_key}"), CHILD_ROWS);
}

/// The binary with a new state directory and a rule for every table.
pub fn follow(case: &Case) -> Binlog2es {
    let binary = case.follow(&WITH_OWN_INDEX);
    binary.rule("part_*", &case.index("parts"), "unique_keys = true").rule("shard_*", &case.index("shards"), "")
}

pub fn shard_document_id(case: &Case, table: &str, key: impl ToString) -> String {
    oracle::id(&[format!("{}.{table}", case.name), key.to_string()])
}

pub fn assert_indexed(case: &Case) {
    case.assert_followed(&WITH_OWN_INDEX);
    // In the middle of a move two tables have the row, with the same values.
    let parts: Documents = PARTS.iter().flat_map(|table| case.expected(table)).collect();
    case.assert_documents(&parts, &case.index("parts"));
    let shard =
        |table| case.expected(table).into_iter().map(move |(key, row)| (shard_document_id(case, table, key), row));
    case.assert_documents(&SHARDS.into_iter().flat_map(shard).collect(), &case.index("shards"));
}
