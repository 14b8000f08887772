//! Builds the SELECT statements that read rows from MySQL, and turns their results into documents.
//!
//! Only MySQL compares keys. Each part of a key goes back as a parameter of its column's own type and collation, so
//! that the comparison is the index's own, and can use the index.
//!
//! MySQL computes a virtual column in the time zone of the session that reads it. So a table with generated columns is
//! read in a client's zone, and any other in UTC. In a client's zone one local time can mean two instants, so there
//! TIMESTAMP columns are read and compared as seconds since 1970.

pub mod scope;
mod timestamp_key;
mod unprepared;

use std::ops::Bound;

use anyhow::{Context, Result, ensure};
use mysql_async::Value;

use crate::document::mapping::field::close_document;
use crate::document::plan::id::unescape_part;
use crate::document::value::cell::Cell;
use crate::document::value::decimal::Exact;
use crate::document::value::temporal::{Moment, parse_time};

use crate::document::{Change, Column, Key, Kind, Label, Plan, Row};
use crate::table::quote_identifier;
use scope::Scope;

/// Lists of keys are padded to one of these lengths, so that few statements are prepared.
const LIST_LENGTHS: [usize; 5] = [1, 8, 40, 200, 1000];

impl Plan {
    /// A statement for the first `limit` rows of a scope between two keys, in the order of the key.
    pub fn select_range(
        &self,
        from: Bound<&str>,
        to: Bound<&str>,
        scope: Option<&Scope>,
        limit: usize,
    ) -> Result<(String, Vec<Value>)> {
        let mut parameters = Vec::new();
        let filter = self.between(from, to, scope, &mut parameters)?;
        let order = |(column, reversed): (&Column, bool)| {
            format!("{}{}", quote_identifier(&column.name), if reversed { " DESC" } else { "" })
        };
        let order: Vec<_> = self.key_columns().map(order).collect();
        parameters.push(Value::UInt(limit.min(i64::MAX as usize) as u64));
        Ok((format!("{}{filter} ORDER BY {} LIMIT ?", self.select(), order.join(", ")), parameters))
    }

    /// A statement for the places in `keys` of those that lie between two keys, whether or not they have rows.
    pub fn select_in_range(&self, keys: &[Key], from: Bound<&str>, to: Bound<&str>) -> Result<Option<String>> {
        let (mut rows, mut parameters) = (Vec::new(), Vec::new());
        for (place, values) in keys.iter().enumerate().filter_map(|(place, key)| Some((place, self.parse_key(key)?))) {
            let mut cells = Vec::new();
            for ((column, _), value) in self.key_columns().zip(values) {
                let (cell, value) = match value {
                    Value::Int(micros) if self.reads_as_epoch(column) => {
                        ("FROM_UNIXTIME(? * 0.000001)".into(), micros.into())
                    }
                    value => (placeholder(column), value),
                };
                cells.push(format!("{cell} AS {}", quote_identifier(&column.name)));
                parameters.push(value);
            }
            rows.push(format!("SELECT {place} AS `binlog2es place`, {}", cells.join(", ")));
        }
        let filter = self.between(from, to, None, &mut parameters)?;
        let statement = format!("SELECT `binlog2es place` FROM ({}) AS `keys`{filter}", rows.join(" UNION ALL "));
        Ok((!rows.is_empty()).then(|| unprepared::with_literals(&statement, &parameters)))
    }

    /// A WHERE clause, or nothing.
    fn between(
        &self,
        from: Bound<&str>,
        to: Bound<&str>,
        scope: Option<&Scope>,
        parameters: &mut Vec<Value>,
    ) -> Result<String> {
        let mut conditions = Vec::from_iter(scope.map(|scope| self.sql_of(scope, parameters)));
        for (bound, is_lower) in [(from, true), (to, false)] {
            let (Bound::Included(key) | Bound::Excluded(key)) = bound else { continue };
            let values =
                self.parse_key(key).with_context(|| format!("{key:?} is not a key of {}", self.layout.name))?;
            conditions.push(self.beyond(&values, is_lower, matches!(bound, Bound::Included(_)), parameters));
        }
        Ok(if conditions.is_empty() { String::new() } else { format!(" WHERE {}", conditions.join(" AND ")) })
    }

    /// A statement for the rows with these keys. A collation may also return a row whose key is spelt otherwise.
    pub fn select_keys(&self, keys: &[Key]) -> Option<(String, Vec<Value>)> {
        let mut rows: Vec<_> = keys.iter().filter_map(|key| self.parse_key(key)).collect();
        let length = LIST_LENGTHS.into_iter().find(|&length| length >= rows.len()).unwrap_or(rows.len());
        rows.resize(length, rows.last()?.clone());
        let columns: Vec<_> = self.key_columns().map(|(column, _)| column).collect();
        // MySQL misses rows when IN lists TIME parameters.
        let mut parameters = Vec::new();
        let condition = if let [column] = columns[..]
            && !matches!(column.kind, Kind::Time { .. })
            && !self.reads_as_epoch(column)
        {
            parameters = rows.concat();
            format!("{} IN ({})", operand(column), vec![placeholder(column); length].join(", "))
        } else {
            let one_row = |values: &Vec<Value>| self.equal_parts(values, &mut parameters).join(" AND ");
            rows.iter().map(one_row).collect::<Vec<_>>().join(" OR ")
        };
        Some((format!("{} WHERE ({condition})", self.select()), parameters))
    }

    /// As [`Self::select_keys`], for only those of the rows that are not in the scope.
    pub fn select_keys_outside(&self, keys: &[Key], scope: &Scope) -> Option<(String, Vec<Value>)> {
        let (statement, mut parameters) = self.select_keys(keys)?;
        Some((format!("{statement} AND {} IS NOT TRUE", self.sql_of(scope, &mut parameters)), parameters))
    }

    /// Whether these statements must run in a client's time zone. Otherwise they must run in UTC.
    pub fn reads_in_client_zone(&self) -> bool {
        self.has_generated_columns
    }

    fn reads_as_epoch(&self, column: &Column) -> bool {
        self.has_generated_columns && matches!(column.kind, Kind::Timestamp { .. })
    }

    /// Turns a row of one of those statements into its document, or into a delete if the filter rejects it.
    pub fn read_row(&self, row: mysql_async::Row, scratch: &mut Vec<u8>) -> Result<Change> {
        let Self { layout, needed, .. } = self;
        ensure!(
            row.len() == needed.len(),
            "SELECT gave {} columns of {}, not {}",
            row.len(),
            layout.name,
            needed.len()
        );
        let cell =
            |at: usize| Cell::from_select(&layout.columns[at].kind, row.as_ref(needed.binary_search(&at).ok()?)?);
        let changed = || format!("SELECT gave a value that does not fit the known layout of {}", layout.name);
        let key = self.key_from(&cell, scratch).with_context(changed)?;
        let place = self.place_from(&cell, scratch).with_context(changed)?;
        if !self.passes_filter(&cell, scratch).with_context(changed)? {
            return Ok(Change::delete(key, place));
        }
        let fields = self.fields_for(place.as_ref().and_then(|place| place.index.as_deref()));
        scratch.clear();
        for (position, &at) in needed.iter().enumerate() {
            let Some(field) = &fields[at] else { continue };
            let cell = row.as_ref(position).and_then(|value| Cell::from_select(&field.kind, value));
            let written = cell.and_then(|cell| field.write(cell, scratch));
            written.with_context(|| format!("{}, in `{}`", changed(), layout.columns[at].name))?;
        }
        close_document(0, scratch);
        Ok(Change::write(key, Row::Rendered(scratch[..].into()), place, None))
    }

    fn select(&self) -> String {
        self.select_list(false)
    }

    /// Names its columns, since `*` leaves out invisible ones and would fetch excluded ones.
    fn select_list(&self, as_text: bool) -> String {
        let expression = |column: &Column| match quote_identifier(&column.name) {
            name if self.reads_as_epoch(column) => format!("CAST(UNIX_TIMESTAMP({name}) AS DECIMAL(17, 6))"),
            // MySQL prints a FLOAT with six digits only, and the result of this with all that it has.
            name if as_text && matches!(column.kind, Kind::Float | Kind::Double) => format!("{name} * 1e0"),
            name => name,
        };
        let names: Vec<_> = self.needed.iter().map(|&at| expression(&self.layout.columns[at])).collect();
        format!("SELECT {} FROM {}", names.join(", "), self.layout.name.quoted())
    }

    /// The key's columns, and whether each sorts in the opposite direction to the first. An index gives only that order.
    fn key_columns(&self) -> impl Iterator<Item = (&Column, bool)> {
        self.key.iter().map(|part| (&self.layout.columns[part.column], part.descending != self.key[0].descending))
    }

    /// The rows after or before a key, spelt out part by part: `(a, b) > (?, ?)` would scan the whole index.
    fn beyond(&self, values: &[Value], after: bool, inclusive: bool, parameters: &mut Vec<Value>) -> String {
        let mut alternatives = Vec::new();
        for (index, (column, reversed)) in self.key_columns().enumerate() {
            let (greater, or_equal) = (after != reversed, inclusive && index + 1 == values.len());
            let mut parts = self.equal_parts(&values[..index], parameters);
            let comparison = if let (Kind::Enum(labels), &Value::UInt(bound)) = (&column.kind, &values[index]) {
                // The index of an ENUM serves only equality.
                let passes = |number: &u64| if *number == bound { or_equal } else { (*number > bound) == greater };
                let numbers: Vec<_> = (0..=labels.len() as u64).filter(passes).map(|n| n.to_string()).collect();
                if numbers.is_empty() {
                    "FALSE".into()
                } else {
                    format!("{} IN ({})", operand(column), numbers.join(", "))
                }
            } else if self.reads_as_epoch(column) {
                timestamp_key::beyond(column, &values[index], greater, or_equal, parameters)
            } else {
                parameters.push(values[index].clone());
                let (sign, equal) = (if greater { ">" } else { "<" }, if or_equal { "=" } else { "" });
                format!("{} {sign}{equal} {}", operand(column), placeholder(column))
            };
            parts.push(comparison);
            alternatives.push(parts.join(" AND "));
        }
        format!("({})", alternatives.join(" OR "))
    }

    /// One condition for each of the key's first columns, that it equals its value.
    fn equal_parts(&self, values: &[Value], parameters: &mut Vec<Value>) -> Vec<String> {
        let equals = |((column, _), value): ((&Column, bool), &Value)| {
            if self.reads_as_epoch(column) {
                return timestamp_key::equals(column, value, parameters);
            }
            parameters.push(value.clone());
            format!("{} = {}", operand(column), placeholder(column))
        };
        self.key_columns().zip(values).map(equals).collect()
    }

    fn parse_key(&self, key: &str) -> Option<Vec<Value>> {
        let parts: Vec<String> = if self.key.len() == 1 {
            vec![key.into()]
        } else {
            key.split(':').map(unescape_part).collect::<Option<_>>()?
        };
        let values = self.key_columns().zip(&parts).map(|((column, _), text)| {
            if self.reads_as_epoch(column) { timestamp_key::parse(text) } else { parameter(&column.kind, text) }
        });
        values.collect::<Option<_>>().filter(|_| parts.len() == self.key.len())
    }
}

fn operand(column: &Column) -> String {
    let name = quote_identifier(&column.name);
    // A SET sorts by its bits, but on its own compares as a signed number or as text.
    if matches!(column.kind, Kind::Set(_)) { format!("CAST({name} AS UNSIGNED)") } else { name }
}

fn placeholder(column: &Column) -> String {
    match (&column.kind, &column.collation) {
        // A string would be compared as a double.
        (Kind::Decimal { scale, .. }, _) => format!("CAST(? AS DECIMAL(65, {scale}))"),
        (Kind::Time { .. }, _) => "CAST(? AS TIME(6))".into(),
        (Kind::Binary { .. }, _) => "UNHEX(?)".into(),
        (Kind::Enum(_) | Kind::Set(_) | Kind::Bit { .. }, _) => "CAST(? AS UNSIGNED)".into(),
        (Kind::Text(_), Some((charset, collation))) => {
            format!("CONVERT(? USING {}) COLLATE {}", quote_identifier(charset), quote_identifier(collation))
        }
        _ => "?".into(),
    }
}

/// The value of one part of a key. `None` if no value of the type has that text.
fn parameter(kind: &Kind, text: &str) -> Option<Value> {
    let as_text = |valid: bool| valid.then(|| Value::from(text));
    match kind {
        Kind::Integer { .. } | Kind::Year | Kind::Bit { .. } => {
            let number = text.parse::<i128>().ok().filter(|&number| itoa::Buffer::new().format(number) == text)?;
            u64::try_from(number).map(Value::UInt).or(i64::try_from(number).map(Value::Int)).ok()
        }
        Kind::Decimal { .. } => as_text(Exact::parse(text).is_some()),
        Kind::Float => text.parse::<f32>().ok().filter(|n| n.is_finite()).map(|number| Value::Double(number.into())),
        Kind::Double => text.parse::<f64>().ok().filter(|n| n.is_finite()).map(Value::Double),
        Kind::Binary { .. } => as_text(hex::decode(text).is_ok()),
        Kind::Enum(labels) => {
            let number = label_index(labels, text).map(|index| index + 1);
            number.or(text.is_empty().then_some(0)).map(Value::UInt)
        }
        Kind::Set(labels) => {
            let mut members = text.split(',').filter(|member| !member.is_empty());
            members.try_fold(0, |bits, member| Some(bits | 1 << label_index(labels, member)?)).map(Value::UInt)
        }
        Kind::Date | Kind::DateTime { .. } | Kind::Timestamp { .. } => {
            let zone_at = text.rfind(['Z', '+', '-']).filter(|&at| at > "2026-12-01".len());
            let mut written = Vec::new();
            match Moment::parse(&text[..zone_at.unwrap_or(text.len())])? {
                moment if matches!(kind, Kind::Date) => moment.write_date(&mut written),
                moment => moment.write(b' ', 6, &mut written),
            }
            Some(Value::Bytes(written))
        }
        // As text, MySQL would take `12:01:01.50` for a date.
        Kind::Time { .. } => parse_time(text).map(time_value),
        Kind::Uuid => as_text(uuid::Uuid::try_parse(text).is_ok()),
        Kind::Inet4 | Kind::Inet6 => as_text(text.parse::<std::net::IpAddr>().is_ok()),
        _ => as_text(true),
    }
}

fn time_value(micros: i64) -> Value {
    let (seconds, fraction) = (micros.unsigned_abs() / 1_000_000, micros.unsigned_abs() % 1_000_000);
    let [hour, minute, second] = [seconds / 3600 % 24, seconds / 60 % 60, seconds % 60].map(|part| part as u8);
    Value::Time(micros < 0, (seconds / 86_400) as u32, hour, minute, second, fraction as u32)
}

/// Also finds a label that `information_schema` shows with `?`, unless several look alike.
fn label_index(labels: &[Label], text: &str) -> Option<u64> {
    let exact = labels.iter().position(|label| label.exact && label.text == text);
    let by_looks = || {
        let shown: String = text.chars().map(|c| if c.len_utf8() == 4 { '?' } else { c }).collect();
        let mut alike = (0..labels.len()).filter(|&index| labels[index].text == shown);
        alike.next().filter(|_| alike.next().is_none())
    };
    exact.or_else(by_looks).map(|index| index as u64)
}
