//! Stored text to UTF-8, as `CONVERT(c USING utf8mb4)` gives it.

use std::fmt;
use std::sync::Arc;

use foldhash::HashMap;

#[derive(Debug, Clone, Default)]
pub enum Charset {
    #[default]
    Utf8,
    Ucs2,
    Utf16,
    Utf16Le,
    Utf32,
    Table(Arc<CodeTable>),
}

impl Charset {
    pub(in crate::document) fn decode(&self, bytes: &[u8], out: &mut Vec<u8>) {
        let pairs = bytes.as_chunks::<2>().0.iter().copied();
        match self {
            Self::Utf8 => out.extend_from_slice(bytes),
            Self::Ucs2 => pairs.for_each(|pair| push_code_point(u16::from_be_bytes(pair).into(), out)),
            Self::Utf16 => decode_utf16(pairs.map(u16::from_be_bytes), out),
            Self::Utf16Le => decode_utf16(pairs.map(u16::from_le_bytes), out),
            Self::Utf32 => bytes.as_chunks().0.iter().for_each(|unit| push_code_point(u32::from_be_bytes(*unit), out)),
            Self::Table(table) => table.decode(bytes, out),
        }
    }
}

fn decode_utf16(units: impl Iterator<Item = u16>, out: &mut Vec<u8>) {
    char::decode_utf16(units).for_each(|character| push(character.unwrap_or('?'), out));
}

fn push(character: char, out: &mut Vec<u8>) {
    if character.is_ascii() {
        out.push(character as u8);
    } else {
        out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
    }
}

fn push_code_point(code: u32, out: &mut Vec<u8>) {
    match char::from_u32(code) {
        Some(character) => push(character, out),
        // The server encodes a lone surrogate like any other code point. The same bytes get the same repair later.
        None if code < 0xE000 => out.extend([0xED, 0x80 | (code >> 6 & 0x3F) as u8, 0x80 | (code & 0x3F) as u8]),
        None => out.push(b'?'),
    }
}

/// The characters of a legacy charset, as the server itself converts them.
pub struct CodeTable {
    singles: [char; 256],
    /// Whether a byte starts a longer code.
    leads: [bool; 256],
    /// By code, with NUL for no character. Empty for a single-byte charset.
    doubles: Vec<char>,
    longer: HashMap<u32, char>,
    is_gb18030: bool,
}

impl CodeTable {
    pub fn new(charset: &str) -> Self {
        let is_gb18030 = charset == "gb18030";
        Self { singles: ['?'; 256], leads: [false; 256], doubles: Vec::new(), longer: HashMap::default(), is_gb18030 }
    }

    pub fn insert(&mut self, code: &[u8], character: char) {
        match *code {
            [] => return,
            [byte] => return self.singles[usize::from(byte)] = character,
            [_, _] => {
                self.doubles.resize(1 << 16, '\0');
                self.doubles[number(code) as usize] = character;
            }
            _ => drop(self.longer.insert(number(code), character)),
        }
        self.leads[usize::from(code[0])] = true;
    }

    fn decode(&self, mut bytes: &[u8], out: &mut Vec<u8>) {
        while let Some(&first) = bytes.first() {
            let long = if self.leads[usize::from(first)] { self.long_code(bytes) } else { None };
            let (character, length) = long.unwrap_or((self.singles[usize::from(first)], 1));
            push(character, out);
            bytes = &bytes[length..];
        }
    }

    fn long_code(&self, bytes: &[u8]) -> Option<(char, usize)> {
        let double = *self.doubles.get(number(bytes.get(..2)?) as usize)?;
        if double != '\0' {
            return Some((double, 2));
        }
        let listed = (3..=4).find_map(|length| Some((*self.longer.get(&number(bytes.get(..length)?))?, length)));
        listed.or_else(|| self.is_gb18030.then(|| gb18030_beyond_table(bytes)).flatten())
    }
}

/// The million four-byte codes past the Basic Multilingual Plane follow Unicode's order, so they need no table.
fn gb18030_beyond_table(bytes: &[u8]) -> Option<(char, usize)> {
    let [a @ 0x81..=0xFE, b @ 0x30..=0x39, c @ 0x81..=0xFE, d @ 0x30..=0x39] = bytes.first_chunk::<4>()?.map(u32::from)
    else {
        return None;
    };
    let code = a.checked_sub(0x90).map(|a| 0x10000 + ((a * 10 + b - 0x30) * 126 + c - 0x81) * 10 + d - 0x30);
    Some((code.and_then(char::from_u32).unwrap_or('?'), 4))
}

fn number(code: &[u8]) -> u32 {
    super::cell::big_endian(code) as u32
}

impl fmt::Debug for CodeTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CodeTable").finish_non_exhaustive()
    }
}
