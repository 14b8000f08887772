//! A table's layout, read from `information_schema`.

mod charsets;
mod column_type;

use std::collections::BTreeMap;

use anyhow::{Result, bail};

pub use self::charsets::Charsets;
use super::server::is_lock_timeout;
use super::session::{Session, about_table};
use crate::document::{Column, KeyPart, Kind, Layout, UniqueKey};
use crate::fault::Fault;
use crate::table::{TableName, quote_identifier};

const COLUMNS: &str = "ordinal_position, column_name, column_type, is_nullable, character_octet_length, \
    character_set_name, collation_name, generation_expression, column_key";
const KEYS: &str = "index_name, seq_in_index, column_name, collation, index_type";

type ColumnRow = (u64, String, Vec<u8>, String, Option<u64>, Option<String>, Option<String>, Option<Vec<u8>>, String);
type KeyRow = (String, u64, Option<String>, Option<String>, String);

/// One table's rows in `information_schema`.
#[derive(PartialEq)]
struct Definition {
    table_type: Option<String>,
    columns: Vec<ColumnRow>,
    unique_keys: Vec<KeyRow>,
}

impl Definition {
    async fn read(session: &mut Session<'_>, table: &TableName) -> Result<Self> {
        let table_type = session.query(&about_table("table_type", "tables", table)).await?.pop();
        let mut columns = session.query(&about_table(COLUMNS, "columns", table)).await?;
        let mut unique_keys = session.query(&(about_table(KEYS, "statistics", table) + " AND non_unique = 0")).await?;
        columns.sort();
        unique_keys.sort();
        Ok(Self { table_type, columns, unique_keys })
    }
}

/// `None` if there is no such table, or it is a view. The caller holds the table's metadata lock, and adds the charsets.
pub async fn load(session: &mut Session<'_>, table: &TableName) -> Result<Option<Layout>> {
    let definition = Definition::read(session, table).await?;
    to_layout(session, table, definition).await
}

/// Like [`load`] for a caller that holds no lock. DDL can then come between two queries, so it reads everything twice.
pub async fn load_without_lock(session: &mut Session<'_>, table: &TableName) -> Result<Option<Layout>> {
    let mut definition = Definition::read(session, table).await?;
    for _ in 0..5 {
        if std::mem::replace(&mut definition, Definition::read(session, table).await?) == definition {
            return to_layout(session, table, definition).await;
        }
    }
    bail!("the definition of {table} keeps changing")
}

/// The number of rows and their average size, or zeros if the server would have to wait for a lock to tell.
async fn estimates(session: &mut Session<'_>, table: &TableName) -> Result<(u64, u64)> {
    let sql = about_table("table_rows, avg_row_length", "tables", table);
    let (rows, row_bytes): (Option<u64>, Option<u64>) = match session.query(&sql).await {
        Err(error) if is_lock_timeout(&error) => (None, None),
        found => found?.pop().unwrap_or_default(),
    };
    Ok((rows.unwrap_or(0), row_bytes.unwrap_or(0)))
}

async fn to_layout(session: &mut Session<'_>, table: &TableName, definition: Definition) -> Result<Option<Layout>> {
    let Definition { table_type, columns: mut listed, unique_keys: mut key_rows } = definition;
    let Some(table_type) = table_type.filter(|name| !name.contains("VIEW")) else { return Ok(None) };
    let (estimated_rows, estimated_row_bytes) = estimates(session, table).await?;
    let mut layout = Layout {
        name: table.clone(),
        columns: Vec::new(),
        keys: Vec::new(),
        versioned: table_type == "SYSTEM VERSIONED",
        estimated_rows,
        estimated_row_bytes,
    };
    if listed.first().is_some_and(|row| row.0 == 2) && !key_rows.iter().any(|row| row.0 == "PRIMARY") {
        // A server may be set to hide the primary key that it generated, which is always the same first column.
        listed.insert(
            0,
            (1, "my_row_id".into(), "bigint unsigned".into(), "NO".into(), None, None, None, None, "PRI".into()),
        );
        key_rows.push(("PRIMARY".into(), 1, Some("my_row_id".into()), None, "BTREE".into()));
    }
    if listed.is_empty() || listed.iter().zip(1..).any(|(row, position)| row.0 != position) {
        let cause = format!("The account cannot see every column of {table}");
        return Err(Fault::new(cause, format!("GRANT SELECT ON {} to it", table.quoted())).into());
    }
    let primary: Vec<bool> = listed.iter().map(|row| row.8 == "PRI").collect();
    for row in listed {
        layout.columns.push(column(row));
    }
    if session.identity.mariadb {
        mark_json(session, &mut layout).await?;
    }
    layout.keys = usable_keys(&layout, key_rows, &primary);
    Ok(Some(layout))
}

fn column(row: ColumnRow) -> Column {
    let (_, name, sql_type, nullable, max_bytes, charset_name, collation, generated, _) = row;
    let sql_type = String::from_utf8_lossy(&sql_type).into_owned();
    Column {
        name,
        kind: column_type::parse(&sql_type, charset_name.as_deref()),
        sql_type,
        nullable: nullable == "YES",
        max_bytes: max_bytes.unwrap_or(0),
        collation: charset_name.zip(collation),
        generated: generated.filter(|text| !text.is_empty()).map(|text| String::from_utf8_lossy(&text).into_owned()),
    }
}

/// MariaDB's JSON is LONGTEXT with a check, and SHOW CREATE TABLE shows checks to an account that can only read.
async fn mark_json(session: &mut Session<'_>, layout: &mut Layout) -> Result<()> {
    let is_candidate = |column: &Column| column.sql_type.starts_with("longtext");
    if !layout.columns.iter().any(is_candidate) {
        return Ok(());
    }
    let shown: Option<(Vec<u8>, Vec<u8>)> =
        session.query(&format!("SHOW CREATE TABLE {}", layout.name.quoted())).await?.pop();
    let definition = shown.map(|(_, text)| String::from_utf8_lossy(&text).into_owned()).unwrap_or_default();
    for column in layout.columns.iter_mut().filter(|column| is_candidate(column)) {
        if let Kind::Text(charset) = &column.kind
            && definition.contains(&format!("CHECK (json_valid({}))", quote_identifier(&column.name)))
        {
            column.kind = Kind::JsonText(charset.clone());
        }
    }
    Ok(())
}

/// The unique keys of NOT NULL columns. The key that the server itself treats as primary comes first, since minimal
/// row images hold only that one; hash keys, which cannot be read in order, come last.
fn usable_keys(layout: &Layout, mut rows: Vec<KeyRow>, primary: &[bool]) -> Vec<UniqueKey> {
    rows.sort();
    let mut keys: BTreeMap<(bool, String), Option<UniqueKey>> = BTreeMap::new();
    for (index, _, name, order, index_type) in rows {
        let ordinal = name.as_deref().and_then(|name| layout.find(name));
        // Current rows all share the end of their period, which system versioning adds to every key.
        let is_period_end = ordinal.is_none_or(|at| layout.columns[at].generated.as_deref() == Some("ROW END"));
        if layout.versioned && is_period_end {
            continue;
        }
        let key = keys.entry((index_type == "HASH", index)).or_insert(Some(Vec::new()));
        match (key.as_mut(), ordinal.filter(|&at| !layout.columns[at].nullable)) {
            (Some(parts), Some(column)) => parts.push(KeyPart { column, descending: order.as_deref() == Some("D") }),
            _ => *key = None,
        }
    }
    let mut keys: Vec<_> = keys.into_iter().filter_map(|((_, name), key)| Some((name, key?))).collect();
    let primary_columns = primary.iter().filter(|&&is_primary| is_primary).count();
    let is_promoted = |key: &UniqueKey| key.len() == primary_columns && key.iter().all(|part| primary[part.column]);
    keys.sort_by_key(|(name, key)| (name != "PRIMARY", !is_promoted(key)));
    keys.into_iter().map(|(_, key)| key).collect()
}
