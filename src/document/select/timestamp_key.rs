//! Comparisons with a TIMESTAMP key in a session that is not at UTC.
//!
//! MySQL compares a TIMESTAMP by its local time, and when the clocks go back one local time means two instants.
//! `UNIX_TIMESTAMP(column)` is exact, but cannot use an index. So each comparison has both: a bound in local time for
//! the index, and the exact test. The bound is exact too, except within a day of such a clock change.

use mysql_async::Value;

use crate::document::Column;
use crate::document::value::temporal::Moment;
use crate::table::quote_identifier;

const MICROS: i64 = 1_000_000;
const DAY: i64 = 86_400;
const EPOCH: &str = "CAST(? AS DECIMAL(17, 6))";

/// A part of a key as microseconds since 1970, which the other functions here take. `0000-00-00` is 0.
pub fn parse(text: &str) -> Option<Value> {
    let moment = Moment::parse(text.strip_suffix('Z').unwrap_or(text))?;
    let seconds = if moment == Moment::default() { 0 } else { moment.epoch_seconds(0)? };
    Some(Value::Int(seconds * MICROS + i64::from(moment.micros)))
}

pub fn equals(column: &Column, value: &Value, parameters: &mut Vec<Value>) -> String {
    [true, false].map(|greater| beyond(column, value, greater, true, parameters)).join(" AND ")
}

/// The condition that the column is greater or less than the value.
pub fn beyond(column: &Column, value: &Value, greater: bool, or_equal: bool, parameters: &mut Vec<Value>) -> String {
    let name = quote_identifier(&column.name);
    let (sign, direction, widest) = if greater { (">=", 1, "LEAST") } else { ("<=", -1, "GREATEST") };
    // The bound moves to the next value that the column can hold, so that the index skips the rows that equal it.
    let step = if or_equal { 0 } else { direction * 10i64.pow(6 - u32::from(column.kind.digits().min(6))) };
    let micros = step + if let Value::Int(micros) = value { *micros } else { 0 };
    let seconds = |micros: i64| Value::from(format!("{}.{:06}", micros / MICROS, micros % MICROS));
    if micros < 0 {
        return if greater { "TRUE" } else { "FALSE" }.into();
    }
    parameters.push(seconds(micros));
    let exact = format!("UNIX_TIMESTAMP({name}) {sign} {EPOCH}");
    // Near the ends of the type's range FROM_UNIXTIME can give NULL, so there the bound is wider, or left out.
    let safe = 2 * DAY * MICROS..=(i64::from(i32::MAX) - 2 * DAY) * MICROS;
    let micros = if greater { micros.min(*safe.end()) } else { micros.max(*safe.start()) };
    if !safe.contains(&micros) {
        return exact;
    }
    // The local time by the present offset, or by the offset of a day later (or earlier) if that admits more rows.
    let shift = direction * DAY;
    parameters.extend([seconds(micros), seconds(micros + shift * MICROS)]);
    let local = format!("{widest}(FROM_UNIXTIME({EPOCH}), FROM_UNIXTIME({EPOCH}) - INTERVAL {shift} SECOND)");
    format!("{exact} AND {name} {sign} {local}")
}
