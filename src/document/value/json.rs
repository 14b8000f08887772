//! JSON columns. The log's binary form and SELECT's text both become MySQL's text without its spaces.

use serde::de::IgnoredAny;

use super::cell::little_endian;
use super::decimal;
use super::temporal::{Moment, packed_time, write_time};
use super::text::{clean_prefix, utf8, write_base64, write_escape, write_integer, write_string};
use crate::document::binlog::table_map::code;

/// MySQL allows 100.
const MAX_DEPTH: usize = 128;
/// No intact value grows more than this. Damaged offsets can point at the same bytes any number of times.
const MAX_GROWTH: usize = 16;
/// The bytes on each line of the server's base64.
const BASE64_LINE: usize = 57;

/// Appends a value in MySQL's binary form. `None` if it is damaged.
pub fn write_binary(bytes: &[u8], out: &mut Vec<u8>) -> Option<()> {
    // A NOT NULL column that was given no value is empty, and reads as null.
    let (&tag, data) = bytes.split_first().unwrap_or((&4, &[0]));
    let limit = out.len().saturating_add(bytes.len().saturating_mul(MAX_GROWTH)) + 64;
    Binary { out, limit }.value(tag, data, 0)
}

struct Binary<'a> {
    out: &'a mut Vec<u8>,
    limit: usize,
}

impl Binary<'_> {
    fn value(&mut self, tag: u8, data: &[u8], depth: usize) -> Option<()> {
        let out = &mut *self.out;
        match tag {
            0..=3 if depth < MAX_DEPTH => self.container(tag < 2, if tag & 1 == 0 { 2 } else { 4 }, data, depth)?,
            4 => out.extend_from_slice(["null", "true", "false"].get(usize::from(*data.first()?))?.as_bytes()),
            5 => write_integer(i16::from_le_bytes(*data.first_chunk()?), out),
            6 => write_integer(u16::from_le_bytes(*data.first_chunk()?), out),
            7 => write_integer(i32::from_le_bytes(*data.first_chunk()?), out),
            8 => write_integer(u32::from_le_bytes(*data.first_chunk()?), out),
            9 => write_integer(i64::from_le_bytes(*data.first_chunk()?), out),
            10 => write_integer(u64::from_le_bytes(*data.first_chunk()?), out),
            11 => write_double(f64::from_le_bytes(*data.first_chunk()?), out)?,
            12 => write_string(counted(data)?, out),
            15 => write_opaque(*data.first()?, counted(&data[1..])?, out)?,
            _ => return None,
        }
        (self.out.len() <= self.limit).then_some(())
    }

    /// A count and a size, the entries of the keys, the entries of the values, then what the entries point at.
    fn container(&mut self, is_object: bool, word: usize, data: &[u8], depth: usize) -> Option<()> {
        let number = |at: usize, size: usize| Some(little_endian(data.get(at..at + size)?) as usize);
        let count = number(0, word)?;
        let values = 2 * word + if is_object { count * (word + 2) } else { 0 };
        self.out.push(if is_object { b'{' } else { b'[' });
        for index in 0..count {
            if index > 0 {
                self.out.push(b',');
            }
            if is_object {
                let entry = 2 * word + index * (word + 2);
                write_string(data.get(number(entry, word)?..)?.get(..number(entry + word, 2)?)?, self.out);
                self.out.push(b':');
            }
            let entry = values + index * (word + 1);
            let tag = *data.get(entry)?;
            let is_inline = matches!(tag, 4..=6) || (word == 4 && matches!(tag, 7 | 8));
            let at = if is_inline { entry + 1 } else { number(entry + 1, word)? };
            self.value(tag, data.get(at..)?, depth + 1)?;
        }
        self.out.push(if is_object { b'}' } else { b']' });
        Some(())
    }
}

/// The bytes after a length written seven bits at a time.
fn counted(data: &[u8]) -> Option<&[u8]> {
    let last = data.iter().take(5).position(|byte| byte & 0x80 == 0)?;
    let length = data[..=last].iter().rev().fold(0, |length, byte| length << 7 | usize::from(byte & 0x7F));
    data[last + 1..].get(..length)
}

/// A SQL value that JSON has no type for.
fn write_opaque(sql_type: u8, data: &[u8], out: &mut Vec<u8>) -> Option<()> {
    if sql_type == code::DECIMAL {
        let (&[precision, scale], packed) = data.split_first_chunk()?;
        return decimal::write_packed(packed, precision, scale, out);
    }
    let packed = || data.first_chunk().map(|bytes| i64::from_le_bytes(*bytes));
    out.push(b'"');
    match sql_type {
        code::DATE => Moment::from_packed(packed()? as u64).write_date(out),
        code::OLD_DATETIME | code::OLD_TIMESTAMP => Moment::from_packed(packed()? as u64).write(b' ', 6, out),
        code::OLD_TIME => write_time(packed_time(packed()?), 6, out),
        _ => {
            out.extend_from_slice(b"base64:type");
            write_integer(sql_type, out);
            out.push(b':');
            for (index, line) in data.chunks(BASE64_LINE).enumerate() {
                if index > 0 {
                    write_escape(b'\n', out);
                }
                write_base64(line, out);
            }
        }
    }
    out.push(b'"');
    Some(())
}

/// Formats a double as MySQL does. SELECT's text cannot be reformatted, because a DECIMAL in it looks like a double.
fn write_double(number: f64, out: &mut Vec<u8>) -> Option<()> {
    let mut buffer = ryu::Buffer::new();
    let shortest = number.is_finite().then(|| buffer.format_finite(number.abs()))?;
    if number.is_sign_negative() {
        out.push(b'-');
    }
    let zeros = |count: usize| std::iter::repeat_n(b'0', count);
    match shortest.split_once('e') {
        Some((mantissa, exponent)) => match exponent.parse::<i32>().ok()? {
            exponent @ -15..0 => {
                out.extend_from_slice(b"0.");
                out.extend(zeros(exponent.unsigned_abs() as usize - 1).chain(mantissa.bytes().filter(|&b| b != b'.')));
            }
            _ => out.extend_from_slice(shortest.as_bytes()),
        },
        // The one magnitude at which MySQL writes whole numbers with an exponent and ryu does not.
        None if number.abs() >= 1e15 && shortest.ends_with(".0") => {
            let (first, rest) = shortest[..16].trim_end_matches('0').split_at(1);
            out.extend([first, if rest.is_empty() { "" } else { "." }, rest, "e15"].iter().flat_map(|s| s.bytes()));
        }
        None => out.extend_from_slice(shortest.as_bytes()),
    }
    Some(())
}

/// Appends the text that MySQL printed for a binary value.
pub fn write_printed(text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    compact(utf8(text).as_bytes(), true, out)
}

/// Appends text that a user stored. MariaDB's check is lax and can be off, so what is not JSON becomes a string.
pub fn write_stored(text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let text = utf8(text);
    if serde_json::from_str::<IgnoredAny>(&text).is_ok() {
        return compact(text.as_bytes(), false, out);
    }
    write_string(text.as_bytes(), out);
    Some(())
}

fn compact(mut text: &[u8], rewrite_doubles: bool, out: &mut Vec<u8>) -> Option<()> {
    while let Some((&byte, rest)) = text.split_first() {
        text = match byte {
            b' ' | b'\t' | b'\n' | b'\r' => rest,
            b'"' => copy_string(rest, out)?,
            b'-' | b'0'..=b'9' if rewrite_doubles => {
                let length = text.iter().take_while(|byte| matches!(byte, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e'));
                let (number, rest) = text.split_at(length.count());
                // For a few large doubles the server's digits are not the shortest.
                if number.contains(&b'e') {
                    write_double(str::from_utf8(number).ok()?.parse().ok()?, out)?;
                } else {
                    out.extend_from_slice(number);
                }
                rest
            }
            _ => {
                out.push(byte);
                rest
            }
        };
    }
    Some(())
}

/// Copies a string whose opening quote has been read, and returns what follows it.
fn copy_string<'a>(mut text: &'a [u8], out: &mut Vec<u8>) -> Option<&'a [u8]> {
    out.push(b'"');
    loop {
        let (clean, rest) = text.split_at(clean_prefix(text));
        out.extend_from_slice(clean);
        let (&byte, rest) = rest.split_first()?;
        text = rest;
        match byte {
            b'"' => {
                out.push(b'"');
                return Some(text);
            }
            b'\\' => out.extend_from_slice(&[b'\\', *text.split_off_first()?]),
            // MySQL prints the line breaks of its base64 raw.
            _ => write_escape(byte, out),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_text_stays_on_one_line_and_is_always_json() {
        for (stored, written) in
            [("{ \"a b\" :\n[1.10, \"\\\" \"] }", r#"{"a b":[1.10,"\" "]}"#), ("1.\n", r#""1.\n""#)]
        {
            let mut out = Vec::new();
            write_stored(stored.as_bytes(), &mut out).unwrap();
            assert_eq!(str::from_utf8(&out).unwrap(), written);
        }
    }

    #[test]
    fn an_array_that_holds_itself_is_damage() {
        assert_eq!(write_binary(&[2, 2, 0, 10, 0, 2, 0, 0, 2, 0, 0], &mut Vec::new()), None);
    }

    #[test]
    fn doubles_keep_their_value() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..20_000 {
            let number = (random.f64() - 0.5) * 10f64.powi(random.i32(-20..20));
            let mut out = Vec::new();
            write_double(number, &mut out).unwrap();
            assert_eq!(serde_json::from_slice::<f64>(&out).unwrap(), number);
        }
    }
}
