//! Dates and times, including invalid ones that MySQL can store, such as `2026-00-10`.

use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, TimeZone};

use super::cell::{big_endian, little_endian};
use super::text::{digits, write_integer};

const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);
const MICROS: u64 = 1_000_000;

/// A date and a time with no zone. Any part of the date may be zero.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment {
    pub year: u16,
    pub month: u8,
    pub day: u8,
    pub hour: u8,
    pub minute: u8,
    pub second: u8,
    pub micros: u32,
}

impl Moment {
    pub fn from_logged_date(bytes: &[u8]) -> Self {
        let bits = little_endian(bytes);
        Self { year: (bits >> 9) as u16, month: (bits >> 5 & 15) as u8, day: (bits & 31) as u8, ..Self::default() }
    }

    #[inline]
    pub fn from_logged_datetime(bytes: &[u8]) -> Option<Self> {
        let (whole, fraction) = bytes.split_at_checked(5)?;
        Some(Self::from_packed(big_endian(whole).checked_sub(1 << 39)? << 24 | logged_micros(fraction)?))
    }

    #[inline]
    pub fn from_logged_timestamp(bytes: &[u8]) -> Option<Self> {
        let (seconds, fraction) = bytes.split_at_checked(4)?;
        Self::from_epoch(big_endian(seconds), logged_micros(fraction)?)
    }

    /// Reads seconds since 1970, with six digits after the point.
    pub fn parse_epoch(text: &[u8]) -> Option<Self> {
        let (seconds, micros) = str::from_utf8(text).ok()?.split_once('.').filter(|(_, micros)| micros.len() == 6)?;
        Self::from_epoch(seconds.parse().ok()?, micros.parse().ok()?)
    }

    /// In UTC. MySQL stores `0000-00-00` as 0.
    #[inline]
    fn from_epoch(seconds: u64, micros: u64) -> Option<Self> {
        match (seconds, micros) {
            (0, 0) => Some(Self::default()),
            (seconds, micros) => {
                let instant = jiff::Timestamp::from_second(seconds as i64).ok()?;
                Some(Self::from_civil(jiff::tz::Offset::UTC.to_datetime(instant), micros as u32))
            }
        }
    }

    /// From the 64-bit form that the server computes with, and keeps inside JSON.
    #[inline]
    pub fn from_packed(bits: u64) -> Self {
        let months = bits >> 46 & 0x1FFFF;
        Self {
            year: (months / 13) as u16,
            month: (months % 13) as u8,
            day: (bits >> 41 & 31) as u8,
            hour: (bits >> 36 & 31) as u8,
            minute: (bits >> 30 & 63) as u8,
            second: (bits >> 24 & 63) as u8,
            micros: (bits & 0xFF_FFFF) as u32,
        }
    }

    #[inline]
    fn from_civil(civil: DateTime, micros: u32) -> Self {
        let [month, day, hour, minute, second] =
            [civil.month(), civil.day(), civil.hour(), civil.minute(), civil.second()].map(|part| part as u8);
        Self { year: civil.year() as u16, month, day, hour, minute, second, micros }
    }

    /// Reads `2026-12-01`, with or without a time after a space or a `T`.
    pub fn parse(text: &str) -> Option<Self> {
        let (date, time) = text.split_once([' ', 'T']).unwrap_or((text, "00:00:00"));
        let mut parts = date.splitn(3, '-');
        let (year, month, day) =
            (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
        let time = u64::try_from(parse_time(time)?).ok()?;
        let (seconds, micros) = (time / MICROS, (time % MICROS) as u32);
        let [hour, minute, second] = [seconds / 3600, seconds / 60 % 60, seconds % 60].map(|part| part as u8);
        let valid = year <= 9999 && month <= 12 && day <= 31 && seconds < 86_400;
        valid.then_some(Self { year, month, day, hour, minute, second, micros })
    }

    /// To the second. `None` for a date that does not exist.
    #[inline]
    pub fn civil(self) -> Option<DateTime> {
        let [month, day, hour, minute, second] =
            [self.month, self.day, self.hour, self.minute, self.second].map(|part| part as i8);
        DateTime::new(self.year as i16, month, day, hour, minute, second, 0).ok()
    }

    /// The zone's offset in whole minutes. A time that a clock change skips or repeats takes the offset before it.
    pub fn offset_in(self, zone: &TimeZone) -> Option<i32> {
        let (AmbiguousOffset::Unambiguous { offset }
        | AmbiguousOffset::Gap { before: offset, .. }
        | AmbiguousOffset::Fold { before: offset, .. }) = zone.to_ambiguous_timestamp(self.civil()?).offset();
        Some(offset.seconds() / 60)
    }

    pub fn epoch_seconds(self, offset_minutes: i32) -> Option<i64> {
        Some(self.civil()?.duration_since(EPOCH).as_secs() - i64::from(offset_minutes) * 60)
    }

    /// The same instant in UTC, as far as years of four digits go.
    pub fn in_utc(self, offset_minutes: i32) -> Self {
        let shift = jiff::SignedDuration::from_mins(offset_minutes.into());
        let shifted = self.civil().and_then(|civil| civil.checked_sub(shift).ok()).filter(|civil| civil.year() >= 0);
        shifted.map_or(self, |civil| Self::from_civil(civil, self.micros))
    }

    #[inline]
    pub fn write_date(self, out: &mut Vec<u8>) {
        let mut text = *b"0000-00-00";
        text[..4].copy_from_slice(&digits::<4>(self.year.into()));
        text[5..7].copy_from_slice(&digits::<2>(self.month.into()));
        text[8..].copy_from_slice(&digits::<2>(self.day.into()));
        out.extend_from_slice(&text);
    }

    #[inline]
    pub fn write(self, separator: u8, fraction_digits: u8, out: &mut Vec<u8>) {
        self.write_date(out);
        let [hour, minute, second] = [self.hour, self.minute, self.second].map(|part| digits::<2>(part.into()));
        out.extend_from_slice(&[separator, hour[0], hour[1], b':', minute[0], minute[1], b':', second[0], second[1]]);
        write_fraction(self.micros, fraction_digits, out);
    }
}

#[inline]
fn logged_micros(fraction: &[u8]) -> Option<u64> {
    Some(big_endian(fraction) * [0, 10_000, 100, 1].get(fraction.len())?).filter(|&micros| micros < MICROS)
}

#[inline]
fn write_fraction(micros: u32, count: u8, out: &mut Vec<u8>) {
    if count > 0 {
        out.push(b'.');
        out.extend_from_slice(&digits::<6>(micros));
        out.truncate(out.len() - usize::from(6 - count.min(6)));
    }
}

pub fn write_offset(minutes: i32, out: &mut Vec<u8>) {
    let [hour, minute] = [minutes.unsigned_abs() / 60, minutes.unsigned_abs() % 60].map(digits::<2>);
    out.extend_from_slice(&[if minutes < 0 { b'-' } else { b'+' }, hour[0], hour[1], b':', minute[0], minute[1]]);
}

/// A logged TIME, in microseconds. Its whole part and its fraction are one biased number.
pub fn logged_time(bytes: &[u8]) -> Option<i64> {
    let fraction_bytes = bytes.len().checked_sub(3).filter(|&count| count <= 3)?;
    let fraction_bits = 8 * fraction_bytes;
    let signed = big_endian(bytes) as i64 - (0x80_0000 << fraction_bits);
    let micros = (signed.abs() & ((1 << fraction_bits) - 1)) * [0, 10_000, 100, 1][fraction_bytes];
    Some(packed_time(signed.signum() * ((signed.abs() >> fraction_bits) << 24 | micros)))
}

/// A TIME in the server's 64-bit form, in microseconds.
pub fn packed_time(packed: i64) -> i64 {
    let bits = packed.unsigned_abs();
    let seconds = (bits >> 36 & 0x3FF) * 3600 + (bits >> 30 & 63) * 60 + (bits >> 24 & 63);
    packed.signum() * (seconds * MICROS + (bits & 0xFF_FFFF)) as i64
}

/// Reads `-838:59:59.5` as microseconds.
pub fn parse_time(text: &str) -> Option<i64> {
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let (clock, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let mut parts = clock.splitn(3, ':').map(|part| part.parse::<u16>().ok().map(i64::from));
    let (hours, minutes, seconds) = (parts.next()??, parts.next()??, parts.next().unwrap_or(Some(0))?);
    if hours > 838 || minutes > 59 || seconds > 59 || fraction.len() > 6 {
        return None;
    }
    let mut padded = fraction.chars().chain(std::iter::repeat('0')).take(6);
    let micros = padded.try_fold(0, |sum, digit| Some(sum * 10 + i64::from(digit.to_digit(10)?)))?;
    let total = (hours * 3600 + minutes * 60 + seconds) * MICROS as i64 + micros;
    Some(if text.starts_with('-') { -total } else { total })
}

pub fn write_time(micros: i64, fraction_digits: u8, out: &mut Vec<u8>) {
    if micros < 0 {
        out.push(b'-');
    }
    let seconds = micros.unsigned_abs() / MICROS;
    if seconds < 36_000 {
        out.push(b'0');
    }
    write_integer(seconds / 3600, out);
    let [minute, second] = [seconds / 60 % 60, seconds % 60].map(|part| digits::<2>(part as u32));
    out.extend_from_slice(&[b':', minute[0], minute[1], b':', second[0], second[1]]);
    write_fraction((micros.unsigned_abs() % MICROS) as u32, fraction_digits, out);
}
