//! ALTER TABLE, clause by clause. A clause that is not known to be mild rewrites the table.

use sqlparser::tokenizer::Token;

use super::Effect::{self, Empties, KeepsColumns, RedefinesColumns, Rewrites};
use super::tokens::Cursor;
use crate::table::TableName;

const KEYS: &[&str] =
    &["INDEX", "KEY", "UNIQUE", "FULLTEXT", "SPATIAL", "VECTOR INDEX", "FOREIGN", "CHECK", "CONSTRAINT"];

/// These end the statement, and may be followed by a list of partitions.
const KEEPING_PARTITION_COMMANDS: &[&str] = &[
    "ADD PARTITION",
    "COALESCE PARTITION",
    "REBUILD PARTITION",
    "OPTIMIZE PARTITION",
    "ANALYZE PARTITION",
    "CHECK PARTITION",
];

/// Table options that take one value.
const KEEPING_OPTIONS: &[&str] = &[
    "ALGORITHM",
    "LOCK",
    "COMMENT",
    "AUTO_INCREMENT",
    "CHARACTER SET",
    "CHARSET",
    "COLLATE",
    "ROW_FORMAT",
    "KEY_BLOCK_SIZE",
    "COMPRESSION",
    "PAGE_COMPRESSED",
    "ENCRYPTION",
    "TABLESPACE",
    "AUTOEXTEND_SIZE",
    "STATS_PERSISTENT",
    "STATS_AUTO_RECALC",
    "STATS_SAMPLE_PAGES",
    "AVG_ROW_LENGTH",
    "MAX_ROWS",
    "MIN_ROWS",
    "CHECKSUM",
    "PACK_KEYS",
];

const KEEPING_PHRASES: &[&str] =
    &["FORCE", "ENABLE KEYS", "DISABLE KEYS", "WITH VALIDATION", "WITHOUT VALIDATION", "REMOVE PARTITIONING"];

/// `sql` stands after ALTER.
pub fn tables(mut sql: Cursor) -> Option<Vec<(TableName, Effect)>> {
    sql.eat("ONLINE");
    // IGNORE deletes the rows that break a new key or fit no partition.
    let mut effect = if sql.eat("IGNORE") { Rewrites } else { KeepsColumns };
    sql.eat("TABLE").then_some(())?;
    sql.eat("IF EXISTS");
    let table = sql.table()?;
    let mut other_tables = Vec::new();
    while !sql.is_done() {
        if let Some(last) = partition_command(sql) {
            effect = effect.max(last);
            break;
        }
        let mut clause = sql.clause();
        if reaches_other_table(&mut clause) {
            other_tables.push((clause.table()?, Rewrites));
            effect = effect.max(Rewrites);
        } else {
            effect = effect.max(effect_of(clause));
        }
    }
    other_tables.insert(0, (table, effect));
    Some(other_tables)
}

fn partition_command(mut sql: Cursor) -> Option<Effect> {
    if sql.eat_any(&["DROP PARTITION", "TRUNCATE PARTITION"]) {
        Some(Empties)
    } else if sql.eat("REORGANIZE PARTITION") {
        // MySQL silently drops the rows whose value is not in the new lists.
        Some(if sql.holds("VALUES IN") { Rewrites } else { KeepsColumns })
    } else {
        sql.eat_any(KEEPING_PARTITION_COMMANDS).then_some(KeepsColumns)
    }
}

/// Moves to the name of a second table, if the clause has one.
fn reaches_other_table(clause: &mut Cursor) -> bool {
    let mut ahead = *clause;
    let has_one = if ahead.eat_any(&["RENAME COLUMN", "RENAME INDEX", "RENAME KEY"]) {
        false
    } else if ahead.eat("RENAME") {
        let _ = ahead.eat_any(&["TO", "AS"]) || ahead.eat_token(&Token::Eq);
        true
    } else {
        ahead.eat_any(&["EXCHANGE PARTITION", "CONVERT"]) && ahead.seek(&["TABLE"])
    };
    if has_one {
        *clause = ahead;
    }
    has_one
}

fn effect_of(mut clause: Cursor) -> Effect {
    if clause.eat_any(&["RENAME INDEX", "RENAME KEY", "ALTER INDEX", "ALTER KEY", "ALTER CHECK", "ALTER CONSTRAINT"]) {
        KeepsColumns
    } else if clause.eat_any(&["ADD", "DROP"]) {
        if clause.eat_any(KEYS) { effect_on_key(clause) } else { Rewrites }
    } else if clause.eat("ALTER") {
        if clause.seek(&["SET DEFAULT", "DROP DEFAULT"]) { KeepsColumns } else { RedefinesColumns }
    } else if clause.eat_any(&["MODIFY COLUMN", "MODIFY"]) {
        clause.eat("IF EXISTS");
        clause.take();
        effect_of_definition(clause)
    } else if clause.eat_any(&["CHANGE COLUMN", "CHANGE"]) {
        clause.eat("IF EXISTS");
        let (old, new) = (clause.name(), clause.name());
        if old.is_some() && old == new { effect_of_definition(clause) } else { Rewrites }
    } else {
        effect_of_options(clause)
    }
}

/// The primary key is what ids are made from. `key` stands before the key's name.
pub fn effect_on_key(mut key: Cursor) -> Effect {
    key.eat("IF EXISTS");
    let is_named_primary = { key }.name().is_some_and(|name| name.eq_ignore_ascii_case("PRIMARY"));
    if is_named_primary || key.seek(&["PRIMARY"]) { Rewrites } else { KeepsColumns }
}

/// A generated or numbered column can get new values under an equal layout.
fn effect_of_definition(mut definition: Cursor) -> Effect {
    if definition.seek(&["FIRST", "AFTER", "AS", "AUTO_INCREMENT", "SERIAL", "KEY"]) {
        Rewrites
    } else {
        RedefinesColumns
    }
}

/// Options need no comma between them.
fn effect_of_options(mut clause: Cursor) -> Effect {
    // Repartitioning fails rather than lose a row.
    while !clause.is_done() && !clause.eat("PARTITION BY") {
        clause.eat("DEFAULT");
        if clause.eat_any(KEEPING_OPTIONS) {
            clause.eat_token(&Token::Eq);
            clause.take();
        } else if clause.eat("ENGINE") {
            clause.eat_token(&Token::Eq);
            // Another engine may keep no rows at all, as BLACKHOLE does.
            if !clause.name().is_some_and(|engine| engine.eq_ignore_ascii_case("InnoDB")) {
                return Rewrites;
            }
        } else if !clause.eat_any(KEEPING_PHRASES) {
            return Rewrites;
        }
    }
    KeepsColumns
}
