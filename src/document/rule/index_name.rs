//! Index names, and the templates that make them from a table and a row.

use compact_str::CompactString;

use crate::document::value::cell::Cell;
use crate::document::value::text::utf8;
use crate::document::{Column, Kind};
use crate::table::TableName;

/// The index allows 255. The rest is for the suffixes of the concrete index and its aliases.
const MAX_NAME_BYTES: usize = 240;

/// Checks a name that readers use. `@` is kept for the indices behind that name.
pub fn check_index_name(name: &str) -> Result<(), String> {
    let is_refused = |c: char| c.is_control() || c.is_whitespace() || c.is_uppercase() || r#"\/*?"<>|,#:@"#.contains(c);
    let problem = if name.is_empty() {
        "it is empty".to_owned()
    } else if name.len() > MAX_NAME_BYTES {
        format!("it is longer than {MAX_NAME_BYTES} bytes")
    } else if let Some(character) = name.chars().find(|&c| is_refused(c)) {
        format!("it holds {character:?}")
    } else if name.starts_with(['_', '-', '+', '.']) {
        format!("it starts with {:?}", &name[..1])
    } else if name == "binlog2es-leases" {
        "binlog2es keeps its leases there".to_owned()
    } else {
        return Ok(());
    };
    Err(format!("{name:?} cannot be an index name: {problem}"))
}

#[derive(Debug, Clone, PartialEq)]
pub enum Part<C> {
    Literal(String),
    Table,
    Database,
    /// A column's value. For `:year`, `:month` and `:day`, also the number of bytes of the date to keep.
    Column(C, Option<usize>),
}

pub fn parse(mut template: &str) -> Result<Vec<Part<&str>>, String> {
    let mut parts = Vec::new();
    while !template.is_empty() {
        let Some(inside) = template.strip_prefix('{') else {
            let (literal, rest) = template.split_at(template.find('{').unwrap_or(template.len()));
            if literal.contains('}') {
                return Err("a } has no {".into());
            }
            parts.push(Part::Literal(literal.to_lowercase()));
            template = rest;
            continue;
        };
        let (name, rest) = inside.split_once('}').ok_or("a { has no }")?;
        parts.push(match (name, name.rsplit_once(':')) {
            ("@table", _) => Part::Table,
            ("@database", _) => Part::Database,
            _ if name.is_empty() || name.starts_with('@') => return Err(format!("{{{name}}} names nothing")),
            (_, None) => Part::Column(name, None),
            (_, Some((column, "year"))) => Part::Column(column, Some("2026".len())),
            (_, Some((column, "month"))) => Part::Column(column, Some("2026-12".len())),
            (_, Some((column, "day"))) => Part::Column(column, Some("2026-12-01".len())),
            (_, Some((_, unit))) => return Err(format!("{unit:?} is not year, month or day")),
        });
        template = rest;
    }
    Ok(parts)
}

/// The name, with `stand_in` in place of each column's value.
pub fn fill<C>(parts: &[Part<C>], table: &TableName, stand_in: &str) -> String {
    let text = |part: &Part<C>| match part {
        Part::Literal(text) => text.clone(),
        Part::Table => table.table.to_lowercase(),
        Part::Database => table.database.to_lowercase(),
        Part::Column(..) => stand_in.to_owned(),
    };
    parts.iter().map(text).collect()
}

/// Appends a column's part of an index name. An unusable value becomes text such as `<null>`, which is invalid.
pub fn push_value(
    column: &Column,
    cell: Cell,
    date_bytes: Option<usize>,
    name: &mut CompactString,
    scratch: &mut Vec<u8>,
) -> Option<()> {
    scratch.clear();
    match cell {
        Cell::Null => scratch.extend_from_slice(b"<null>"),
        Cell::Moment(moment) if moment.civil().is_none() => scratch.extend_from_slice(b"<no date>"),
        _ => {
            cell.write_text(&column.kind, None, scratch)?;
            scratch.truncate(date_bytes.unwrap_or(4 * MAX_NAME_BYTES));
        }
    }
    if scratch.is_empty() {
        scratch.extend_from_slice(b"<empty>");
    }
    scratch.make_ascii_lowercase();
    let text = utf8(scratch);
    if text.is_ascii() {
        name.push_str(&text)
    } else {
        name.push_str(&text.to_lowercase())
    }
    Some(())
}

/// Why a column can never give a part of a name, if it cannot.
pub fn unusable_column(kind: &Kind, date_bytes: Option<usize>) -> Option<&'static str> {
    match kind {
        _ if date_bytes.is_some() => (!kind.is_date()).then_some("only a date has a year, a month and a day"),
        Kind::DateTime { .. } | Kind::Timestamp { .. } => Some("a time needs :year, :month or :day after its name"),
        Kind::Time { .. } | Kind::Inet6 => Some("its values hold colons"),
        _ => None,
    }
}

/// Whether some name matches both patterns, in which `*` is any text.
pub fn overlap(a: &str, b: &str) -> bool {
    let ends = |pattern| Some((str::split_once(pattern, '*')?.0, str::rsplit_once(pattern, '*')?.1));
    match (ends(a), ends(b)) {
        (Some((a_head, a_tail)), Some((b_head, b_tail))) => {
            (a_head.starts_with(b_head) || b_head.starts_with(a_head))
                && (a_tail.ends_with(b_tail) || b_tail.ends_with(a_tail))
        }
        (Some(_), None) => glob(a, b),
        (None, _) => glob(b, a),
    }
}

pub fn glob(pattern: &str, name: &str) -> bool {
    // No name holds NUL, so nothing stands for a single character.
    if pattern.contains('*') {
        wildmatch::WildMatchPattern::<'*', '\0'>::new(pattern).matches(name)
    } else {
        pattern == name
    }
}
