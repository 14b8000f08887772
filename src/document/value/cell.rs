//! One column's value, from the binlog or from a SELECT. All code after this step is the same for both.

use std::net::Ipv4Addr;

use jiff::tz::TimeZone;
use mysql_async::Value;

use super::decimal;
use super::temporal::{self, Moment};
use super::text::{write_float, write_hex, write_integer};
use crate::document::{Charset, Kind, Label};

#[derive(Clone, Copy)]
pub enum Cell<'a> {
    Null,
    Signed(i64),
    Unsigned(u64),
    Float(f32),
    Double(f64),
    Moment(Moment),
    /// In microseconds.
    Time(i64),
    /// UTF-8: a string, a label, or what the server printed for a value.
    Text(&'a [u8]),
    /// The column's stored form.
    Stored(&'a [u8]),
}

#[inline]
pub fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

#[inline]
pub fn little_endian(bytes: &[u8]) -> u64 {
    match *bytes {
        [a] => a.into(),
        [a, b] => u16::from_le_bytes([a, b]).into(),
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        [a, b, c, d, e, f, g, h] => u64::from_le_bytes([a, b, c, d, e, f, g, h]),
        _ => bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)),
    }
}

/// The labels of a stored SET. An empty label shows in no SELECT.
pub fn members<'a>(labels: &'a [Label], stored: &[u8]) -> impl Iterator<Item = &'a Label> {
    let bits = little_endian(stored);
    let chosen = labels.iter().take(64).enumerate().filter(move |(index, _)| bits >> index & 1 == 1);
    chosen.map(|(_, label)| label).filter(|label| !label.text.is_empty())
}

impl<'a> Cell<'a> {
    /// From a cell of a row image, without its length. `None` if it is damaged.
    #[inline(always)]
    pub fn from_log(kind: &'a Kind, bytes: &'a [u8]) -> Option<Self> {
        Some(match kind {
            Kind::Integer { unsigned: true, .. } => Self::Unsigned(little_endian(bytes)),
            Kind::Integer { bytes: size, .. } => {
                let unused = 64 - 8 * size;
                Self::Signed((little_endian(bytes) << unused) as i64 >> unused)
            }
            Kind::Year => Self::Unsigned(if bytes == [0] { 0 } else { 1900 + u64::from(*bytes.first()?) }),
            Kind::Bit { .. } => Self::Unsigned(big_endian(bytes)),
            Kind::Float => Self::Float(f32::from_le_bytes(*bytes.first_chunk()?)),
            Kind::Double => Self::Double(f64::from_le_bytes(*bytes.first_chunk()?)),
            Kind::Text(Charset::Utf8) | Kind::JsonText(Charset::Utf8) => Self::Text(bytes),
            Kind::Enum(labels) => match little_endian(bytes).checked_sub(1) {
                Some(index) => Self::Text(labels.get(index as usize)?.text.as_bytes()),
                None => Self::Text(b""),
            },
            Kind::Date => Self::Moment(Moment::from_logged_date(bytes)),
            Kind::DateTime { .. } => Self::Moment(Moment::from_logged_datetime(bytes)?),
            Kind::Timestamp { .. } => Self::Moment(Moment::from_logged_timestamp(bytes)?),
            Kind::Time { .. } => Self::Time(temporal::logged_time(bytes)?),
            _ => Self::Stored(bytes),
        })
    }

    /// From a prepared statement's result. `None` if the value is not of the column's type.
    #[inline]
    pub fn from_select(kind: &Kind, value: &'a Value) -> Option<Self> {
        Some(match (kind, value) {
            (_, Value::NULL) => Self::Null,
            (Kind::Integer { .. } | Kind::Year | Kind::Bit { .. }, &Value::Int(number)) => Self::Signed(number),
            (Kind::Integer { .. } | Kind::Year | Kind::Bit { .. }, &Value::UInt(number)) => Self::Unsigned(number),
            (Kind::Float, &Value::Float(number)) => Self::Float(number),
            (Kind::Double, &Value::Double(number)) => Self::Double(number),
            (_, &Value::Date(year, month, day, hour, minute, second, micros)) if kind.is_date() => {
                Self::Moment(Moment { year, month, day, hour, minute, second, micros })
            }
            (Kind::Time { .. }, &Value::Time(negative, days, hours, minutes, seconds, micros)) => {
                let hours = i64::from(u16::try_from(days).ok()?) * 24 + i64::from(hours);
                let total =
                    ((hours * 60 + i64::from(minutes)) * 60 + i64::from(seconds)) * 1_000_000 + i64::from(micros);
                Self::Time(if negative { -total } else { total })
            }
            (Kind::Timestamp { .. }, Value::Bytes(text)) => Self::Moment(Moment::parse_epoch(text)?),
            (Kind::Bit { .. }, Value::Bytes(bytes)) => Self::Unsigned(big_endian(bytes)),
            (Kind::Decimal { .. }, Value::Bytes(text)) => Self::Text(decimal::without_zerofill(text)),
            (Kind::Binary { .. } | Kind::Spatial | Kind::Vector, Value::Bytes(bytes)) => Self::Stored(bytes),
            (Kind::Integer { .. } | Kind::Year | Kind::Float | Kind::Double | Kind::Time { .. }, _) => return None,
            (_, Value::Bytes(text)) if !kind.is_date() => Self::Text(text),
            _ => return None,
        })
    }

    /// Appends a scalar as it stands in an id: unquoted, unescaped, and binary as hex. `zone` is that of DATETIME.
    #[inline(always)]
    pub fn write_text(self, kind: &Kind, zone: Option<&TimeZone>, out: &mut Vec<u8>) -> Option<()> {
        match self {
            Self::Null => {}
            Self::Signed(number) => write_integer(number, out),
            Self::Unsigned(number) => write_integer(number, out),
            Self::Float(number) => write_float(number, out),
            Self::Double(number) => write_float(number, out),
            Self::Moment(moment) => write_moment(moment, kind, zone, out),
            Self::Time(micros) => temporal::write_time(micros, kind.digits(), out),
            Self::Text(text) => out.extend_from_slice(text),
            Self::Stored(bytes) => write_stored(bytes, kind, out)?,
        }
        Some(())
    }
}

#[inline]
fn write_moment(moment: Moment, kind: &Kind, zone: Option<&TimeZone>, out: &mut Vec<u8>) {
    if matches!(kind, Kind::Date) {
        return moment.write_date(out);
    }
    moment.write(b'T', kind.digits(), out);
    if matches!(kind, Kind::Timestamp { .. }) {
        out.push(b'Z');
    } else if let Some(offset) = zone.and_then(|zone| moment.offset_in(zone)) {
        temporal::write_offset(offset, out);
    }
}

fn write_stored(bytes: &[u8], kind: &Kind, out: &mut Vec<u8>) -> Option<()> {
    match kind {
        &Kind::Decimal { precision, scale } => decimal::write_packed(bytes, precision, scale, out)?,
        Kind::Text(charset) | Kind::JsonText(charset) => charset.decode(bytes, out),
        &Kind::Binary { width } => {
            write_hex(bytes, out);
            out.resize(out.len() + 2 * usize::from(width).saturating_sub(bytes.len()), b'0');
        }
        Kind::Set(labels) => {
            for (index, label) in members(labels, bytes).enumerate() {
                out.extend((index > 0).then_some(b',').into_iter().chain(label.text.bytes()));
            }
        }
        Kind::Uuid => {
            let uuid = uuid::Uuid::from_bytes(zero_filled(bytes)?);
            out.extend_from_slice(uuid.hyphenated().encode_lower(&mut uuid::Uuid::encode_buffer()).as_bytes());
        }
        Kind::Inet4 => write_ipv4(zero_filled(bytes)?, out)?,
        Kind::Inet6 => write_ipv6(zero_filled(bytes)?, out)?,
        _ => return None,
    }
    Some(())
}

pub fn zero_filled<const N: usize>(bytes: &[u8]) -> Option<[u8; N]> {
    let mut filled = [0; N];
    filled.get_mut(..bytes.len())?.copy_from_slice(bytes);
    Some(filled)
}

fn write_ipv4(address: [u8; 4], out: &mut Vec<u8>) -> Option<()> {
    std::io::Write::write_fmt(out, format_args!("{}", Ipv4Addr::from(address))).ok()
}

/// As MariaDB prints it, which unlike the standard library shortens a lone zero and keeps `::1.2.3.4`.
fn write_ipv6(address: [u8; 16], out: &mut Vec<u8>) -> Option<()> {
    let words: [u16; 8] = std::array::from_fn(|at| u16::from_be_bytes([address[2 * at], address[2 * at + 1]]));
    let zeros_from = |at: usize| words[at..].iter().take_while(|&&word| word == 0).count();
    let gap_start = (0..8).rev().max_by_key(|&at| zeros_from(at))?;
    let gap = gap_start..gap_start + zeros_from(gap_start);
    if gap == (0..6) || (gap == (0..5) && words[5] == 0xFFFF) {
        out.extend_from_slice(if gap.end == 6 { b"::" } else { b"::ffff:" });
        return write_ipv4(*address.last_chunk()?, out);
    }
    for (at, word) in words.iter().enumerate() {
        if !gap.contains(&at) {
            let separator = if at == 0 || at == gap.end { "" } else { ":" };
            std::io::Write::write_fmt(out, format_args!("{separator}{word:x}")).ok()?;
        } else if at == gap.start {
            out.extend_from_slice(b"::");
        }
    }
    Some(())
}
