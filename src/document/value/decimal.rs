//! DECIMAL, which never passes through a float.

use std::cmp::Ordering;

use super::cell::big_endian;
use super::text::{digits, write_integer};

/// The bytes that a group takes, by its number of digits. A full group has nine.
const GROUP_BYTES: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];
const POWERS: [u32; 10] = [1, 10, 100, 1_000, 10_000, 100_000, 1_000_000, 10_000_000, 100_000_000, 1_000_000_000];

pub fn packed_size(precision: u8, scale: u8) -> Option<usize> {
    let size = |digits: u8| usize::from(digits / 9) * 4 + GROUP_BYTES[usize::from(digits % 9)];
    Some(size(precision.checked_sub(scale)?) + size(scale))
}

/// Appends the digits of a stored DECIMAL. `None` if it is damaged.
pub fn write_packed(packed: &[u8], precision: u8, scale: u8, out: &mut Vec<u8>) -> Option<()> {
    let negative = packed.first()? & 0x80 == 0;
    let mut at = 0;
    // The first bit is flipped, and a negative number has all its bits flipped too.
    let mut group = |digits: usize| {
        let size = GROUP_BYTES[digits];
        let sign_bit = if at == 0 { 0x80 << (8 * (size - 1)) } else { 0 };
        let flips = if negative { u32::MAX >> (32 - 8 * size) } else { 0 };
        let value = big_endian(packed.get(at..at + size)?) as u32 ^ sign_bit ^ flips;
        at += size;
        (value < POWERS[digits]).then_some(value)
    };
    if negative {
        out.push(b'-');
    }
    let start = out.len();
    let mut left = usize::from(precision.checked_sub(scale)?);
    while left > 0 {
        let count = (left - 1) % 9 + 1;
        match group(count)? {
            value if out.len() > start => out.extend_from_slice(&digits::<9>(value)),
            0 => {}
            value => write_integer(value, out),
        }
        left -= count;
    }
    if out.len() == start {
        out.push(b'0');
    }
    if scale > 0 {
        out.push(b'.');
    }
    left = usize::from(scale);
    while left > 0 {
        let count = left.min(9);
        out.extend_from_slice(&digits::<9>(group(count)?)[9 - count..]);
        left -= count;
    }
    Some(())
}

/// Drops the zeros that SELECT puts before a ZEROFILL column.
pub fn without_zerofill(mut text: &[u8]) -> &[u8] {
    while let [b'0', b'0'..=b'9', ..] = text {
        text = &text[1..];
    }
    text
}

/// A decimal number of any length, with no zeros that carry no value.
#[derive(PartialEq, Eq)]
pub struct Exact<'a> {
    negative: bool,
    whole: &'a str,
    fraction: &'a str,
}

impl<'a> Exact<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let unsigned = text.strip_prefix('-').unwrap_or(text);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        if whole.len() + fraction.len() == 0 || !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit())
        {
            return None;
        }
        let (whole, fraction) = (whole.trim_start_matches('0'), fraction.trim_end_matches('0'));
        Some(Self { negative: text.starts_with('-') && whole.len() + fraction.len() > 0, whole, fraction })
    }

    pub fn compare(&self, other: &Self) -> Ordering {
        let size = (self.whole.len(), self.whole, self.fraction).cmp(&(other.whole.len(), other.whole, other.fraction));
        other.negative.cmp(&self.negative).then(if self.negative { size.reverse() } else { size })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packed_digits_come_out_as_stored() {
        let text = |packed: &[u8], precision, scale| {
            let mut out = Vec::new();
            write_packed(packed, precision, scale, &mut out).map(|()| String::from_utf8(out).unwrap())
        };
        assert_eq!(text(&[0x81, 0x0D, 0xFB, 0x38, 0xD2, 0x04, 0xD2], 14, 4).unwrap(), "1234567890.1234");
        assert_eq!(text(&[0x7E, 0xF2, 0x04, 0xC7, 0x2D, 0xFB, 0x2D], 14, 4).unwrap(), "-1234567890.1234");
        assert_eq!(text(&[0x7E], 2, 2).unwrap(), "-0.01");
        assert_eq!(text(&[0xFF], 2, 2), None);
    }

    #[test]
    fn comparison_is_exact() {
        let rising = ["-10", "-9.99", "-.1", "-0.0", "0.01", "99999999999999999999.9998", "99999999999999999999.9999"];
        for (i, a) in rising.iter().enumerate() {
            for (j, b) in rising.iter().enumerate() {
                assert_eq!(Exact::parse(a).unwrap().compare(&Exact::parse(b).unwrap()), i.cmp(&j), "{a} and {b}");
            }
        }
    }
}
