//! The writers of strings and numbers that every value goes through.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

const HEX: &[u8; 16] = b"0123456789abcdef";
const BLOCK: usize = 16;

/// Appends the contents of a JSON string, without the quotes.
pub fn write_escaped(text: &str, out: &mut Vec<u8>) {
    escape(text.as_bytes(), out);
}

/// Appends a JSON string. What is not UTF-8 becomes U+FFFD.
#[inline]
pub fn write_string(bytes: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    if bytes.is_ascii() {
        escape(bytes, out)
    } else {
        write_escaped(&utf8(bytes), out)
    }
    out.push(b'"');
}

/// `String::from_utf8_lossy`, but fast on valid text.
#[inline]
pub fn utf8(bytes: &[u8]) -> Cow<'_, str> {
    simdutf8::basic::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
}

/// Turns the text from `start` on into a JSON string, in place if nothing in it needs escaping.
pub fn quote_tail(start: usize, out: &mut Vec<u8>) {
    let tail = &out[start..];
    if clean_prefix(tail) == tail.len() && simdutf8::basic::from_utf8(tail).is_ok() {
        out.insert(start, b'"');
        out.push(b'"');
    } else {
        write_string(&out.split_off(start), out);
    }
}

#[inline]
fn escape(mut bytes: &[u8], out: &mut Vec<u8>) {
    loop {
        let (clean, rest) = bytes.split_at(clean_prefix(bytes));
        out.extend_from_slice(clean);
        let Some((&byte, rest)) = rest.split_first() else { return };
        write_escape(byte, out);
        bytes = rest;
    }
}

/// The length of the run of bytes that stand for themselves in a JSON string.
#[inline]
pub fn clean_prefix(bytes: &[u8]) -> usize {
    let is_special = |byte: &u8| (*byte < 0x20) | (*byte == b'"') | (*byte == b'\\');
    // With no branch inside it, a block takes a few vector instructions.
    let is_clean = |block: &&[u8; BLOCK]| !block.iter().fold(false, |found, byte| found | is_special(byte));
    let whole = bytes.as_chunks().0.iter().take_while(is_clean).count() * BLOCK;
    whole + bytes[whole..].iter().take_while(|byte| !is_special(byte)).count()
}

/// The escapes are those that MySQL prints in a JSON value, so that its text needs no rewriting.
pub fn write_escape(byte: u8, out: &mut Vec<u8>) {
    let short = match byte {
        b'"' | b'\\' => byte,
        0x08 => b'b',
        0x0C => b'f',
        b'\n' => b'n',
        b'\r' => b'r',
        b'\t' => b't',
        _ => {
            out.extend_from_slice(b"\\u00");
            return write_hex(&[byte], out);
        }
    };
    out.extend_from_slice(&[b'\\', short]);
}

pub fn write_hex(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend(bytes.iter().flat_map(|byte| [HEX[usize::from(byte >> 4)], HEX[usize::from(byte & 15)]]));
}

pub fn write_base64(bytes: &[u8], out: &mut Vec<u8>) {
    let start = out.len();
    out.resize(start + bytes.len().div_ceil(3) * 4, 0);
    STANDARD.encode_slice(bytes, &mut out[start..]).expect("the room was just made");
}

#[inline]
pub fn write_integer(number: impl itoa::Integer, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

/// Appends the shortest number that reads back the same, or `null` for what JSON has no number for.
pub fn write_float<F: ryu::Float + Into<f64>>(number: F, out: &mut Vec<u8>) {
    let mut buffer = ryu::Buffer::new();
    out.extend_from_slice(if number.into().is_finite() { buffer.format_finite(number).as_bytes() } else { b"null" });
}

/// The last `N` digits of a number.
#[inline]
pub fn digits<const N: usize>(mut number: u32) -> [u8; N] {
    let mut digits = [0; N];
    for digit in digits.iter_mut().rev() {
        *digit = b'0' + (number % 10) as u8;
        number /= 10;
    }
    digits
}

/// Appends items between brackets, with commas between them.
pub fn write_array<T>(
    items: impl IntoIterator<Item = T>,
    out: &mut Vec<u8>,
    mut write: impl FnMut(T, &mut Vec<u8>) -> Option<()>,
) -> Option<()> {
    out.push(b'[');
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write(item, out)?;
    }
    out.push(b']');
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_become_the_string_that_serde_writes() {
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..20_000 {
            let byte = |_| if random.u8(..8) == 0 { random.u8(..) } else { random.u8(0x20..0x60) };
            let bytes: Vec<u8> = (0..round % 40).map(byte).collect();
            let expected = serde_json::to_vec(&String::from_utf8_lossy(&bytes)).unwrap();
            let (mut direct, mut in_place) = (Vec::new(), bytes.clone());
            write_string(&bytes, &mut direct);
            quote_tail(0, &mut in_place);
            assert_eq!((&direct, &in_place), (&expected, &expected));
        }
    }
}
