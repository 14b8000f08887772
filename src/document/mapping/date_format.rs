//! Dates in the `format` of an existing mapping.

use serde::Serialize;

use super::date_shape::{misread_lengths, misreads};
use crate::document::Kind;
use crate::document::value::temporal::{Moment, write_offset};
use crate::document::value::text::{digits, write_escaped, write_integer};

/// The precision of a format. Each digit of a fraction adds 1 to `SECOND`.
pub const DAY: u8 = 3;
pub const SECOND: u8 = 6;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub enum DateFormat {
    /// Holds the lengths, as a set of bits, at which an earlier alternative would take the number for a date.
    EpochMillis(#[serde(skip)] u32),
    EpochSeconds(#[serde(skip)] u32),
    /// For milliseconds where `epoch_second` comes before `epoch_millis`, and would read them as seconds.
    EpochSecondsWithMillis,
    Pattern(Vec<Token>),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub enum Token {
    Literal(char),
    Year,
    /// Month, day, hour, minute or second, numbered from 2.
    Part(u8),
    Fraction(u8),
    Offset {
        colon: bool,
        z_for_utc: bool,
    },
}

impl DateFormat {
    /// Whether one alternative of a `format` takes every date in its default form.
    pub fn takes_default(format: &str) -> bool {
        matches!(format.trim_start_matches("strict_"), "date_optional_time" | "date_optional_time_nanos" | "iso8601")
    }

    /// Reads one alternative of a `format`. `None` if dates cannot be written in it.
    fn parse(format: &str) -> Option<Self> {
        match format.trim_start_matches("strict_") {
            "epoch_millis" => Some(Self::EpochMillis(0)),
            "epoch_second" => Some(Self::EpochSeconds(0)),
            name => tokens(named_pattern(name)).filter(|tokens| tokens.contains(&Token::Year)).map(Self::Pattern),
        }
    }

    /// The form to write for one alternative of a `format`. `None` if one of those before it would misread that.
    pub fn after(earlier: &[&str], alternative: &str) -> Option<Self> {
        let lengths = earlier.iter().fold(0, |bits, earlier| bits | misread_lengths(earlier));
        let first_epoch = earlier.iter().find(|earlier| earlier.starts_with("epoch_"));
        let format = match Self::parse(alternative)? {
            Self::EpochMillis(_) if first_epoch == Some(&"epoch_second") => return Some(Self::EpochSecondsWithMillis),
            Self::EpochMillis(_) => Self::EpochMillis(lengths),
            Self::EpochSeconds(_) => Self::EpochSeconds(lengths),
            format => format,
        };
        (!earlier.iter().any(|earlier| misreads(earlier, &format))).then_some(format)
    }

    /// Whether one of these alternatives would misread a column's default form.
    pub fn is_default_misread(earlier: &[&str], kind: &Kind) -> bool {
        let fraction =
            if kind.digits() == 0 { String::new() } else { format!(".{}", "S".repeat(kind.digits().into())) };
        let time = format!("yyyy-MM-dd'T'HH:mm:ss{fraction}");
        let patterns = match kind {
            Kind::Date => vec!["yyyy-MM-dd".to_owned()],
            _ => vec![format!("{time}XXX"), time],
        };
        let mut forms = patterns.iter().filter_map(|pattern| Self::parse(pattern));
        forms.any(|form| earlier.iter().any(|earlier| misreads(earlier, &form)))
    }

    pub fn is_epoch(&self) -> bool {
        !matches!(self, Self::Pattern(_))
    }

    pub fn resolution(&self) -> u8 {
        let of_token = |token: &Token| match *token {
            Token::Part(part) => part,
            Token::Fraction(digits) => SECOND + digits,
            _ => 1,
        };
        match self {
            Self::EpochMillis(_) | Self::EpochSecondsWithMillis => SECOND + 3,
            Self::EpochSeconds(_) => SECOND,
            Self::Pattern(tokens) => tokens.iter().map(of_token).max().unwrap_or(0),
        }
    }

    /// Appends a valid date. Its local time is `offset` minutes ahead of UTC.
    pub fn write(&self, moment: Moment, offset: i32, out: &mut Vec<u8>) -> Option<()> {
        let millis = || Some(moment.epoch_seconds(offset)? * 1000 + i64::from(moment.micros / 1000));
        match self {
            Self::EpochMillis(misread_lengths) => write_epoch(millis()?, *misread_lengths, out),
            Self::EpochSeconds(misread_lengths) => write_epoch(moment.epoch_seconds(offset)?, *misread_lengths, out),
            Self::EpochSecondsWithMillis => {
                // OpenSearch misreads the fraction of a negative number.
                let (seconds, millis) = (moment.epoch_seconds(offset)?, moment.micros / 1000);
                out.extend(format!("\"{seconds}.{:03}\"", if seconds < 0 { 0 } else { millis }).bytes());
            }
            Self::Pattern(tokens) => {
                // The index reads a time with no offset as UTC. A date with no time keeps the stored day.
                let has_offset = tokens.iter().any(|token| matches!(token, Token::Offset { .. }));
                let is_bare_time = offset != 0 && !has_offset && self.resolution() > DAY;
                let moment = if is_bare_time { moment.in_utc(offset) } else { moment };
                out.push(b'"');
                tokens.iter().for_each(|token| token.write(moment, offset, out));
                out.push(b'"');
            }
        }
        Some(())
    }
}

/// A fraction keeps a pattern such as `yyyyMMdd` from parsing the number.
fn write_epoch(number: i64, misread_lengths: u32, out: &mut Vec<u8>) {
    let length = number.unsigned_abs().checked_ilog10().unwrap_or(0) + 1;
    if misread_lengths >> length & 1 == 0 {
        write_integer(number, out);
    } else {
        out.extend(format!("\"{number}.0\"").bytes());
    }
}

/// The pattern that a built-in format stands for, or else the text itself.
pub fn named_pattern(name: &str) -> &str {
    match name {
        "date" | "year_month_day" => "yyyy-MM-dd",
        "year_month" => "yyyy-MM",
        "basic_date" => "yyyyMMdd",
        "basic_date_time" => "yyyyMMdd'T'HHmmss.SSSXX",
        "basic_date_time_no_millis" => "yyyyMMdd'T'HHmmssXX",
        "date_time" => "yyyy-MM-dd'T'HH:mm:ss.SSSXXX",
        "date_time_no_millis" => "yyyy-MM-dd'T'HH:mm:ssXXX",
        "date_hour_minute" => "yyyy-MM-dd'T'HH:mm",
        "date_hour_minute_second" => "yyyy-MM-dd'T'HH:mm:ss",
        "date_hour_minute_second_millis" | "date_hour_minute_second_fraction" => "yyyy-MM-dd'T'HH:mm:ss.SSS",
        pattern => pattern.trim_start_matches('8'),
    }
}

impl Token {
    fn write(self, moment: Moment, offset: i32, out: &mut Vec<u8>) {
        match self {
            Self::Literal(character) => write_escaped(character.encode_utf8(&mut [0; 4]), out),
            Self::Year => out.extend_from_slice(&digits::<4>(moment.year.into())),
            Self::Part(part) => {
                let parts = [moment.month, moment.day, moment.hour, moment.minute, moment.second];
                out.extend_from_slice(&digits::<2>(parts[usize::from(part - 2)].into()));
            }
            Self::Fraction(count) => out.extend(digits::<6>(moment.micros).iter().chain(b"000").take(count.into())),
            Self::Offset { z_for_utc: true, .. } if offset == 0 => out.push(b'Z'),
            Self::Offset { colon, .. } => {
                write_offset(offset, out);
                if !colon {
                    out.remove(out.len() - 3);
                }
            }
        }
    }
}

/// Reads a pattern of Java's `DateTimeFormatter`. Optional sections are always written.
fn tokens(pattern: &str) -> Option<Vec<Token>> {
    let mut tokens = Vec::new();
    let mut characters = pattern.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '\'' => tokens.extend(characters.by_ref().take_while(|&next| next != '\'').map(Token::Literal)),
            '[' | ']' => {}
            _ if character.is_ascii_alphabetic() => {
                let count = 1 + std::iter::from_fn(|| characters.next_if_eq(&character)).count();
                tokens.push(match (character, count) {
                    ('y' | 'u', 1 | 4) => Token::Year,
                    ('S', 1..=9) => Token::Fraction(count as u8),
                    ('X' | 'x', 1..=3) => Token::Offset { colon: count == 3, z_for_utc: character == 'X' },
                    ('Z', 1..=3 | 5) => Token::Offset { colon: count == 5, z_for_utc: count == 5 },
                    (_, 1 | 2) => Token::Part(2 + "MdHms".find(character)? as u8),
                    _ => return None,
                });
            }
            _ => tokens.push(Token::Literal(character)),
        }
    }
    Some(tokens)
}
