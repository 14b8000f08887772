//! The name of a MySQL table.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TableName {
    pub database: String,
    pub table: String,
}

impl TableName {
    pub fn new(database: impl Into<String>, table: impl Into<String>) -> Self {
        Self { database: database.into(), table: table.into() }
    }

    /// The name as it stands in a statement.
    pub fn quoted(&self) -> String {
        format!("{}.{}", quote_identifier(&self.database), quote_identifier(&self.table))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.database, self.table)
    }
}

/// Splits `database.table` or `table` as a user typed it. Only the name of the default database may hold a dot.
pub fn split_name<'a>(name: &'a str, default_database: &str) -> (Option<&'a str>, &'a str) {
    let in_default = name.strip_prefix(default_database).and_then(|rest| rest.strip_prefix('.'));
    let parts = in_default.map(|table| (&name[..default_database.len()], table)).or_else(|| name.split_once('.'));
    parts.map_or((None, name), |(database, table)| (Some(database), table))
}

pub fn quote_identifier(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}
