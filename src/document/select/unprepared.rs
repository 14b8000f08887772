//! The same statements as plain text, for a server that has reached `max_prepared_stmt_count`.

use mysql_async::Value;

use super::time_value;
use crate::document::value::temporal::{Moment, parse_time};
use crate::document::{Kind, Plan};

impl Plan {
    /// A statement of [`Self::select_range`] or [`Self::select_keys`], with its parameters written in.
    pub fn unprepared(&self, sql: &str, parameters: &[Value]) -> String {
        self.select_list(true) + &with_literals(sql.strip_prefix(&self.select()).unwrap_or(sql), parameters)
    }

    /// Gives a row of [`Self::unprepared`], which is all text, the types that a prepared statement returns.
    pub fn parse_text_row(&self, row: &mut mysql_async::Row) {
        for (position, &at) in self.needed.iter().enumerate() {
            let Some(Value::Bytes(bytes)) = row.as_ref(position) else { continue };
            let typed = str::from_utf8(bytes).ok().and_then(|text| match self.layout.columns[at].kind {
                Kind::Integer { .. } | Kind::Year => {
                    text.parse().map(Value::Int).or(text.parse().map(Value::UInt)).ok()
                }
                Kind::Float => text.parse().ok().map(|number: f64| Value::Float(number as f32)),
                Kind::Double => text.parse().ok().map(Value::Double),
                Kind::Time { .. } => parse_time(text).map(time_value),
                Kind::Date | Kind::DateTime { .. } | Kind::Timestamp { .. } => Moment::parse(text)
                    .map(|at| Value::Date(at.year, at.month, at.day, at.hour, at.minute, at.second, at.micros)),
                _ => None,
            });
            typed.into_iter().for_each(|value| row.place(position, value));
        }
    }
}

/// Puts each parameter in the place of its `?`.
pub(super) fn with_literals(sql: &str, parameters: &[Value]) -> String {
    let (mut text, mut parameters, mut is_in_name) = (String::new(), parameters.iter(), false);
    for character in sql.chars() {
        is_in_name ^= character == '`';
        match (character == '?' && !is_in_name).then(|| parameters.next()).flatten() {
            // Without an exponent it would be a DECIMAL.
            Some(Value::Double(number)) => text += &format!("{number:e}"),
            Some(value) => text += &value.as_sql(false),
            None => text.push(character),
        }
    }
    text
}
