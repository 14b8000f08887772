//! What the SQL of a Query event does to tables.
//!
//! The server has already accepted the statement, so nothing here validates it. An unrecognised form gets the most
//! severe effect. Too severe an effect costs only a re-read, while too mild a one leaves the index wrong.
//! The same text can mean different things under different SQL modes, so it is read under each, and the most severe
//! reading wins.

mod alter;
mod grammar;
mod mentions;
#[cfg(test)]
mod tests;
mod tokens;

pub use mentions::Mentions;

use crate::table::TableName;
use grammar::Verdict;
use tokens::Readings;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Statement {
    Begin,
    /// Also `XA COMMIT .. ONE PHASE`.
    Commit,
    Rollback,
    Savepoint,
    RollbackToSavepoint,
    /// The xid is spelled as [`xid`] spells it, here and below.
    XaStart(String),
    XaEnd(String),
    XaCommit(String),
    XaRollback(String),
    /// Changes no row and no column of any lasting table.
    Harmless,
    Ddl {
        /// Every table affected, once each, in the case that was typed.
        tables: Vec<(TableName, Effect)>,
        /// `CREATE TABLE .. START TRANSACTION`: rows and a commit follow.
        opens_transaction: bool,
        /// It may add a foreign key with CASCADE, SET NULL or SET DEFAULT.
        adds_cascade: bool,
        /// It may drop a foreign key of a table that stays. Dropping a whole table shows in `tables` only.
        drops_constraint: bool,
    },
    DropDatabase(String),
    /// Changes rows without logging them.
    Write(Mentions),
    Unknown(Mentions),
}

/// From the mildest to the most severe.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// No column and no row changes. Keys may, and with them the hidden column of a long UNIQUE key in MariaDB.
    KeepsColumns,
    /// Columns keep their names and places: harmless if the layout turns out equal.
    RedefinesColumns,
    /// May change rows or the layout; also CREATE, DROP and RENAME.
    Rewrites,
    /// Rows are removed on purpose.
    Empties,
}

pub fn classify(sql: &[u8], default_database: &str) -> Statement {
    match sql {
        b"BEGIN" => Statement::Begin,
        b"COMMIT" => Statement::Commit,
        _ => read(sql, default_database),
    }
}

/// The one spelling of an XA transaction's id.
fn xid(gtrid: &[u8], bqual: &[u8], format: u64) -> String {
    format!("X'{}',X'{}',{format}", hex::encode(gtrid), hex::encode(bqual))
}

fn read(sql: &[u8], default_database: &str) -> Statement {
    let readings = Readings::of(sql);
    let verdicts = readings.each.iter().map(|tokens| grammar::classify(tokens, readings.are_whole, default_database));
    match verdicts.reduce(more_severe).unwrap_or(Verdict::Unknown) {
        Verdict::Known(Statement::Ddl { tables, opens_transaction, adds_cascade, drops_constraint }) => {
            Statement::Ddl { tables: once_each(tables), opens_transaction, adds_cascade, drops_constraint }
        }
        Verdict::Known(statement) => statement,
        Verdict::Write => Statement::Write(Mentions::new(sql, &readings, default_database)),
        Verdict::Unknown => Statement::Unknown(Mentions::new(sql, &readings, default_database)),
    }
}

fn more_severe(one: Verdict, other: Verdict) -> Verdict {
    use Statement::{Ddl, Harmless};
    use Verdict::Known;
    match (one, other) {
        (one, other) if one == other => one,
        (Known(Harmless), severe) | (severe, Known(Harmless)) => severe,
        (
            Known(Ddl { tables, opens_transaction, adds_cascade, drops_constraint }),
            Known(Ddl { tables: more, opens_transaction: opens, adds_cascade: adds, drops_constraint: drops }),
        ) if opens_transaction == opens => Known(Ddl {
            tables: [tables, more].concat(),
            opens_transaction,
            adds_cascade: adds_cascade || adds,
            drops_constraint: drops_constraint || drops,
        }),
        _ => Verdict::Unknown,
    }
}

/// Keeps the order of first appearance, and each table's most severe effect.
fn once_each(tables: Vec<(TableName, Effect)>) -> Vec<(TableName, Effect)> {
    let mut places = std::collections::HashMap::new();
    let mut distinct: Vec<(TableName, Effect)> = Vec::new();
    for (table, effect) in tables {
        let place = *places.entry(table.clone()).or_insert(distinct.len());
        match distinct.get_mut(place) {
            Some((_, known)) => *known = effect.max(*known),
            None => distinct.push((table, effect)),
        }
    }
    distinct
}
