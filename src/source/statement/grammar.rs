//! The kinds of statement that a server logs.

use sqlparser::tokenizer::Token;

use super::tokens::Cursor;
use super::{Effect, Statement, alter, xid};
use crate::table::TableName;

#[derive(PartialEq)]
pub enum Verdict {
    Known(Statement),
    Write,
    Unknown,
}

/// A stored function that writes is logged as a SELECT or a DO.
const WRITES: &[&str] = &["INSERT", "UPDATE", "DELETE", "REPLACE", "LOAD", "DO", "SELECT", "WITH", "CALL"];

const HARMLESS: &[&str] = &[
    "GRANT",
    "REVOKE",
    "RENAME USER",
    "SET PASSWORD",
    "SET DEFAULT ROLE",
    "FLUSH",
    "OPTIMIZE",
    "ANALYZE TABLE",
    "ANALYZE TABLES",
    "RELEASE SAVEPOINT",
    "INSTALL",
    "UNINSTALL",
    "CREATE DATABASE",
    "CREATE SCHEMA",
    "ALTER DATABASE",
    "ALTER SCHEMA",
    "ALTER SEQUENCE",
    "DROP SEQUENCE",
];

/// What may follow CREATE, ALTER or DROP and holds no lasting rows. The last three start a view or a stored program.
const HARMLESS_OBJECTS: &[&str] = &[
    "TEMPORARY",
    "USER",
    "ROLE",
    "VIEW",
    "JSON",
    "TRIGGER",
    "PROCEDURE",
    "FUNCTION",
    "AGGREGATE",
    "PACKAGE",
    "LIBRARY",
    "EVENT",
    "SERVER",
    "INSTANCE",
    "TABLESPACE",
    "UNDO",
    "LOGFILE",
    "RESOURCE",
    "SPATIAL REFERENCE",
    "DEFINER",
    "ALGORITHM",
    "SQL SECURITY",
];

pub fn classify(tokens: &[Token], is_whole: bool, default_database: &str) -> Verdict {
    let tokens = tokens.strip_suffix(&[Token::SemiColon]).unwrap_or(tokens);
    let mut sql = Cursor::new(tokens, default_database);
    while sql.eat("SET STATEMENT") {
        if !sql.seek(&["FOR"]) {
            return Verdict::Unknown;
        }
    }
    if is_harmless(sql) {
        Verdict::Known(Statement::Harmless)
    } else if is_write(sql) {
        Verdict::Write
    } else if is_whole && !tokens.contains(&Token::SemiColon) {
        control(sql).or_else(|| definition(sql)).map_or(Verdict::Unknown, Verdict::Known)
    } else {
        Verdict::Unknown
    }
}

fn is_harmless(mut sql: Cursor) -> bool {
    sql.eat_any(HARMLESS)
        || (sql.eat_any(&["CREATE OR REPLACE", "CREATE", "ALTER", "DROP"]) && sql.eat_any(HARMLESS_OBJECTS))
}

fn is_write(mut sql: Cursor) -> bool {
    // MariaDB's ANALYZE runs the statement that it explains.
    if sql.eat("ANALYZE") { sql.seek(WRITES) } else { sql.eat_any(WRITES) }
}

fn control(mut sql: Cursor) -> Option<Statement> {
    // MariaDB logs a bare comment in place of an event that a replica did not ask for.
    if sql.is_done() {
        Some(Statement::Harmless)
    } else if sql.eat("START TRANSACTION") {
        Some(Statement::Begin)
    } else if sql.eat_any(&["BEGIN WORK", "BEGIN"]) {
        sql.is_done().then_some(Statement::Begin)
    } else if sql.eat("COMMIT") {
        Some(Statement::Commit)
    } else if sql.eat_any(&["ROLLBACK WORK", "ROLLBACK"]) {
        Some(if sql.eat("TO") { Statement::RollbackToSavepoint } else { Statement::Rollback })
    } else if sql.eat("SAVEPOINT") {
        Some(Statement::Savepoint)
    } else if sql.eat_any(&["XA START", "XA BEGIN"]) {
        read_xid(&mut sql).map(Statement::XaStart)
    } else if sql.eat("XA END") {
        read_xid(&mut sql).map(Statement::XaEnd)
    } else if sql.eat("XA ROLLBACK") {
        read_xid(&mut sql).map(Statement::XaRollback)
    } else if sql.eat("XA COMMIT") {
        let xid = read_xid(&mut sql)?;
        Some(if sql.eat("ONE PHASE") { Statement::Commit } else { Statement::XaCommit(xid) })
    } else {
        None
    }
}

fn read_xid(sql: &mut Cursor) -> Option<String> {
    let bytes = |token: &Token| match token {
        Token::HexStringLiteral(digits) => hex::decode(digits).ok(),
        Token::SingleQuotedString(text) => Some(text.clone().into_bytes()),
        _ => None,
    };
    let gtrid = bytes(sql.take()?)?;
    let bqual = if sql.eat_token(&Token::Comma) { bytes(sql.take()?)? } else { Vec::new() };
    let format = if sql.eat_token(&Token::Comma) { sql.take()?.to_string().parse().ok()? } else { 1 };
    Some(xid(&gtrid, &bqual, format))
}

fn definition(mut sql: Cursor) -> Option<Statement> {
    let holds_any = |phrases: &[&str]| phrases.iter().any(|phrase| sql.holds(phrase));
    let adds_cascade = holds_any(&["ON DELETE CASCADE", "ON DELETE SET", "ON UPDATE CASCADE", "ON UPDATE SET"]);
    let drops_constraint = holds_any(&["DROP FOREIGN KEY", "DROP CONSTRAINT"]);
    let mut opens_transaction = false;
    let tables =
        if sql.eat_any(&["DROP DATABASE", "DROP SCHEMA", "CREATE OR REPLACE DATABASE", "CREATE OR REPLACE SCHEMA"]) {
            sql.eat("IF EXISTS");
            return Some(Statement::DropDatabase(sql.name()?.to_owned()));
        } else if sql.eat_any(&["CREATE OR REPLACE", "CREATE"]) {
            if sql.eat_any(&["TABLE", "SEQUENCE"]) {
                // It is logged even when the table exists, and many applications run it at each start.
                let effect = if sql.eat("IF NOT EXISTS") { Effect::KeepsColumns } else { Effect::Rewrites };
                let table = sql.table()?;
                opens_transaction = sql.seek(&["START TRANSACTION"]);
                vec![(table, effect)]
            } else {
                sql.eat_any(&["UNIQUE", "FULLTEXT", "SPATIAL", "VECTOR"]);
                index(sql)?
            }
        } else if sql.eat("ALTER") {
            alter::tables(sql)?
        } else if sql.eat_any(&[
            "DROP TABLE",
            "DROP TABLES",
            "RENAME TABLE",
            "RENAME TABLES",
            "REPAIR TABLE",
            "REPAIR TABLES",
        ]) {
            sql.eat("IF EXISTS");
            list(sql, Effect::Rewrites)?
        } else if sql.eat("DROP") {
            index(sql)?
        } else if sql.eat_any(&["TRUNCATE TABLE", "TRUNCATE"]) {
            list(sql, Effect::Empties)?
        } else {
            return None;
        };
    Some(Statement::Ddl { tables, opens_transaction, adds_cascade, drops_constraint })
}

/// `INDEX name .. ON table`
fn index(mut sql: Cursor) -> Option<Vec<(TableName, Effect)>> {
    sql.eat("INDEX").then_some(())?;
    let effect = alter::effect_on_key(sql);
    sql.seek(&["ON"]);
    Some(vec![(sql.table()?, effect)])
}

/// `a, b` or `a TO b, c TO d`
fn list(mut sql: Cursor, effect: Effect) -> Option<Vec<(TableName, Effect)>> {
    let mut tables = vec![(sql.table()?, effect)];
    while sql.eat_token(&Token::Comma) || sql.eat("TO") {
        tables.push((sql.table()?, effect));
    }
    while sql.eat_any(&["RESTRICT", "CASCADE", "QUICK", "EXTENDED", "USE_FRM"]) {}
    sql.is_done().then_some(tables)
}
