//! Foreign keys that change a child's rows when the parent changes. MySQL before 9.6 does not log those rows.

use std::collections::HashMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::server::Server;
use super::session::{Session, about_table};
use crate::document::{RowsKind, TableMap};
use crate::table::TableName;

/// In `on_update`, a column that the account cannot see. Every update is then taken to change it.
const UNKNOWN_COLUMN: usize = usize::MAX;

/// A rule that the account cannot see counts as a cascade.
const FOREIGN_KEYS: &str = "SELECT k.referenced_table_schema, k.referenced_table_name, k.referenced_column_name, \
      k.table_schema, k.table_name, \
      COALESCE(r.delete_rule, '') NOT IN ('RESTRICT', 'NO ACTION'), \
      COALESCE(r.update_rule, '') NOT IN ('RESTRICT', 'NO ACTION') \
    FROM information_schema.key_column_usage k LEFT JOIN information_schema.referential_constraints r \
      ON r.constraint_schema = k.constraint_schema AND r.constraint_name = k.constraint_name \
    WHERE k.referenced_table_name IS NOT NULL";

/// One column of a foreign key with CASCADE, SET NULL or SET DEFAULT.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cascade {
    pub parent: TableName,
    pub child: TableName,
    pub on_delete: bool,
    /// The parent's columns whose update reaches the child, counted from 0.
    pub on_update: Vec<usize>,
    /// `None` in a store of release 0.1.0, so it must stay out of fingerprints.
    #[serde(default)]
    pub logging: Option<ParentLogging>,
}

/// How the parent's rows appear in the binlog.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ParentLogging {
    listed_columns: usize,
    /// These follow the listed ones. Whether a functional index's are logged depends on the server's version.
    hidden_columns: usize,
    is_key_generated: bool,
    /// MariaDB logs a DELETE from a system-versioned table as an update.
    is_versioned: bool,
}

impl Cascade {
    /// Whether this row event of the parent may have changed the child. `map` is `None` if it could not be parsed.
    pub fn is_fired_by(&self, map: Option<&TableMap>, kind: RowsKind, rows: &[u8]) -> bool {
        match kind {
            RowsKind::Write => false,
            RowsKind::Delete => self.on_delete,
            _ if self.on_delete && self.logging.is_some_and(|logging| logging.is_versioned) => true,
            _ if self.on_update.is_empty() => false,
            _ => map.is_none_or(|map| self.may_change_key(map, kind, rows).unwrap_or(true)),
        }
    }

    fn may_change_key(&self, map: &TableMap, kind: RowsKind, rows: &[u8]) -> Result<bool> {
        match self.logging {
            // The table has other columns than we know of, so the key may be at another position.
            Some(logging) if !logging.explains(map.column_count()) => Ok(true),
            Some(logging) if !logging.is_key_generated => map.changes_columns(kind, rows, &self.on_update),
            _ => map.changes_generated_columns(kind, rows, &self.on_update),
        }
    }
}

impl ParentLogging {
    fn explains(&self, logged_columns: usize) -> bool {
        [self.listed_columns, self.listed_columns + self.hidden_columns].contains(&logged_columns)
    }
}

/// The foreign keys through which a change can reach the table, directly or through other tables.
pub fn cascades_into(table: &TableName, all: &[Cascade]) -> Vec<Cascade> {
    let mut found: Vec<Cascade> = Vec::new();
    let reaches =
        |key: &Cascade, found: &[Cascade]| key.child == *table || found.iter().any(|near| near.parent == key.child);
    while let Some(key) = all.iter().find(|key| reaches(key, &found) && !found.contains(key)) {
        found.push(key.clone());
    }
    found.sort();
    found
}

impl Server {
    /// Every cascade on the server. It reads only `information_schema`, which LOCK TABLES does not block.
    pub async fn cascades(&self) -> Result<Vec<Cascade>> {
        type Key = (String, String, String, String, String, bool, bool);
        let mut session = self.pool.session().await?;
        let keys: Vec<Key> = session.query(FOREIGN_KEYS).await?;
        let (mut cascades, mut parents) = (Vec::new(), HashMap::new());
        for (parent_database, parent, column, database, child, on_delete, updates) in keys {
            if !on_delete && !updates {
                continue;
            }
            let (parent, child) = (TableName::new(parent_database, parent), TableName::new(database, child));
            if !parents.contains_key(&parent) {
                parents.insert(parent.clone(), Parent::read(&mut session, &parent).await?);
            }
            let Parent { ref columns, hidden_columns, is_versioned } = parents[&parent];
            let listed_columns = columns.iter().map(|(position, ..)| *position).max().unwrap_or(0);
            let key = columns.iter().find(|(_, name, _)| name.to_lowercase() == column.to_lowercase());
            let ordinal = key.and_then(|(position, ..)| position.checked_sub(1)).unwrap_or(UNKNOWN_COLUMN);
            let is_key_generated = key.is_none_or(|(.., expression)| !expression.is_empty());
            let logging = ParentLogging { listed_columns, hidden_columns, is_key_generated, is_versioned };
            let on_update = Vec::from_iter(updates.then_some(ordinal));
            cascades.push(Cascade { parent, child, on_delete, on_update, logging: Some(logging) });
        }
        Ok(cascades)
    }
}

struct Parent {
    /// The position from 1, the name and the generating expression. Positions also count columns that are not listed,
    /// such as a hidden generated primary key.
    columns: Vec<(usize, String, Vec<u8>)>,
    hidden_columns: usize,
    is_versioned: bool,
}

impl Parent {
    async fn read(session: &mut Session<'_>, table: &TableName) -> Result<Self> {
        let listed = "ordinal_position, column_name, COALESCE(generation_expression, '')";
        let columns: Vec<(usize, String, Vec<u8>)> = session.query(&about_table(listed, "columns", table)).await?;
        let (hidden_for_indexes, is_versioned) = if session.identity.mariadb {
            let hashes = "COUNT(DISTINCT IF(index_type = 'HASH', index_name, NULL))";
            let versioned = about_table("table_type = 'SYSTEM VERSIONED'", "tables", table);
            (hashes, session.query::<bool>(&versioned).await?.contains(&true))
        } else {
            // Each part of a functional index has a hidden column.
            ("COUNT(*) - COUNT(column_name)", false)
        };
        let hidden_for_indexes: usize = session.one(&about_table(hidden_for_indexes, "statistics", table)).await?;
        let has_hidden_period = is_versioned && !columns.iter().any(|(.., expression)| expression == b"ROW END");
        let hidden_columns = hidden_for_indexes + if has_hidden_period { 2 } else { 0 };
        Ok(Self { columns, hidden_columns, is_versioned })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three TINYINT columns.
    const MAP: &[u8] = b"\x07\0\0\0\0\0\0\0\x01d\0\x01p\0\x03\x01\x01\x01\0\0";
    /// A minimal image: the row whose first column is 1 gets 9 in its third.
    const SETS_THIRD: &[u8] = &[3, 0b001, 0b100, 0, 1, 0, 9];

    fn released() -> Cascade {
        let stored = r#"{"parent":{"database":"d","table":"p"},"child":{"database":"d","table":"c"},
            "on_delete":true,"on_update":[1]}"#;
        serde_json::from_str(stored).unwrap()
    }

    #[test]
    fn an_update_of_another_column_fires_only_in_doubt() {
        let map = TableMap::parse(MAP).unwrap();
        let fires = |logging| Cascade { logging, ..released() }.is_fired_by(Some(&map), RowsKind::Update, SETS_THIRD);
        let plain =
            ParentLogging { listed_columns: 3, hidden_columns: 0, is_key_generated: false, is_versioned: false };
        assert!(!fires(Some(plain)));
        assert!(fires(Some(ParentLogging { listed_columns: 2, ..plain })));
        assert!(fires(Some(ParentLogging { is_key_generated: true, ..plain })));
        assert!(fires(Some(ParentLogging { is_versioned: true, ..plain })));
        assert!(fires(None));
    }
}
