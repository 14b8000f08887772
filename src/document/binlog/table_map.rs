//! Parses table map events, and uses them to split row images into cells.

use anyhow::{Context, Result, bail, ensure};

use crate::document::value::cell::little_endian;
use crate::document::value::decimal;

/// The column types of the log.
pub mod code {
    pub const TINY: u8 = 1;
    pub const SHORT: u8 = 2;
    pub const LONG: u8 = 3;
    pub const FLOAT: u8 = 4;
    pub const DOUBLE: u8 = 5;
    pub const NULL: u8 = 6;
    pub const OLD_TIMESTAMP: u8 = 7;
    pub const LONG_LONG: u8 = 8;
    pub const MEDIUM: u8 = 9;
    pub const DATE: u8 = 10;
    pub const OLD_TIME: u8 = 11;
    pub const OLD_DATETIME: u8 = 12;
    pub const YEAR: u8 = 13;
    pub const NEW_DATE: u8 = 14;
    pub const VARCHAR: u8 = 15;
    pub const BIT: u8 = 16;
    pub const TIMESTAMP: u8 = 17;
    pub const DATETIME: u8 = 18;
    pub const TIME: u8 = 19;
    /// The hidden column of a multi-valued index.
    pub const TYPED_ARRAY: u8 = 20;
    pub const COMPRESSED_BLOB: u8 = 140;
    pub const COMPRESSED_VARCHAR: u8 = 141;
    pub const VECTOR: u8 = 242;
    pub const JSON: u8 = 245;
    pub const DECIMAL: u8 = 246;
    pub const ENUM: u8 = 247;
    pub const SET: u8 = 248;
    pub const BLOB: u8 = 252;
    pub const CHAR: u8 = 254;
    pub const GEOMETRY: u8 = 255;
}

/// The bit of a partial update's value options that says that JSON cells may be diffs.
const PARTIAL_JSON: u64 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RowsKind {
    Write,
    Update,
    PartialUpdate,
    Delete,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TableMap {
    pub(in crate::document) columns: Vec<LoggedColumn>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LoggedColumn {
    pub code: u8,
    /// The most bytes of a string, the bits of a BIT, the digits of a time, or a DECIMAL's precision and scale.
    pub size: u16,
    pub width: Width,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Width {
    Fixed(u8),
    /// The value follows its length, which takes this many bytes.
    Counted(u8),
}

impl Width {
    /// Takes one cell off `rest`, and returns it without its length.
    #[inline(always)]
    pub fn take<'a>(self, rest: &mut &'a [u8]) -> Option<&'a [u8]> {
        let length = match self {
            Self::Fixed(length) => length.into(),
            Self::Counted(1) => (*rest.split_off_first()?).into(),
            Self::Counted(bytes) => little_endian(rest.split_off(..usize::from(bytes))?) as usize,
        };
        rest.split_off(..length)
    }
}

/// The table id, the database and the table of a table map.
pub fn table_of(mut body: &[u8]) -> Result<(u64, &[u8], &[u8])> {
    take_names(&mut body).context("the table map is cut short")
}

fn take_names<'a>(rest: &mut &'a [u8]) -> Option<(u64, &'a [u8], &'a [u8])> {
    let id = little_endian(&rest.split_off(..8)?[..6]);
    let mut name = || {
        let length = usize::from(*rest.split_off_first()?);
        Some(&rest.split_off(..=length)?[..length])
    };
    Some((id, name()?, name()?))
}

fn take_number(rest: &mut &[u8]) -> Option<u64> {
    let bytes = match *rest.split_off_first()? {
        small @ ..=250 => return Some(small.into()),
        252 => 2,
        253 => 3,
        254 => 8,
        _ => return None,
    };
    rest.split_off(..bytes).map(little_endian)
}

fn take_counted<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(take_number(rest)?).ok()?;
    rest.split_off(..length)
}

impl TableMap {
    /// `body` is the event without its header and its checksum.
    pub fn parse(mut body: &[u8]) -> Result<TableMap> {
        let sections = take_names(&mut body).and_then(|_| Some((take_counted(&mut body)?, take_counted(&mut body)?)));
        let (codes, mut metadata) = sections.context("the table map is cut short")?;
        let column = |&code: &u8| {
            logged_column(code, &mut metadata)
                .with_context(|| format!("the table map has an unreadable column of type {code}"))
        };
        Ok(TableMap { columns: codes.iter().map(column).collect::<Result<_>>()? })
    }

    /// The number of logged columns, hidden ones included.
    pub fn column_count(&self) -> usize {
        self.columns.len()
    }

    /// Whether an update changes, or may change, any of these columns.
    pub fn changes_columns(&self, kind: RowsKind, rows: &[u8], ordinals: &[usize]) -> Result<bool> {
        self.any_updated(kind, rows, ordinals, |images, at| images.may_change(at))
    }

    /// The same for generated columns, which can change although a partial image leaves them out.
    pub fn changes_generated_columns(&self, kind: RowsKind, rows: &[u8], ordinals: &[usize]) -> Result<bool> {
        self.any_updated(kind, rows, ordinals, |images, at| {
            images.may_change(at) || images.after.slots[at] == Slot::Absent
        })
    }

    fn any_updated(
        &self,
        kind: RowsKind,
        rows: &[u8],
        ordinals: &[usize],
        may_change: impl Fn(&Images, usize) -> bool,
    ) -> Result<bool> {
        if matches!(kind, RowsKind::Write | RowsKind::Delete) {
            return Ok(false);
        }
        // The map does not give the widths of MariaDB's old times.
        if self.columns.iter().any(LoggedColumn::is_old_time) || ordinals.iter().any(|&at| at >= self.columns.len()) {
            return Ok(true);
        }
        let mut images = Images::open(&self.columns, kind, rows)?;
        while images.advance()? {
            if ordinals.iter().any(|&at| may_change(&images, at)) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl LoggedColumn {
    pub fn is_old_time(&self) -> bool {
        matches!(self.code, code::OLD_TIMESTAMP | code::OLD_TIME | code::OLD_DATETIME)
    }
}

fn logged_column(mut code: u8, metadata: &mut &[u8]) -> Option<LoggedColumn> {
    use code::*;
    let mut byte = || metadata.split_off_first().copied();
    let string = |size: u16| (size, Width::Counted(if size > 255 { 2 } else { 1 }));
    let (size, width) = match code {
        NULL => (0, Width::Fixed(0)),
        TINY | YEAR => (0, Width::Fixed(1)),
        SHORT => (0, Width::Fixed(2)),
        MEDIUM | DATE | NEW_DATE | OLD_TIME => (0, Width::Fixed(3)),
        LONG | OLD_TIMESTAMP => (0, Width::Fixed(4)),
        LONG_LONG | OLD_DATETIME => (0, Width::Fixed(8)),
        FLOAT | DOUBLE => (0, Width::Fixed(byte()?)),
        TIME | TIMESTAMP | DATETIME => {
            let digits = byte().filter(|&digits| digits <= 6)?;
            let whole = [(TIME, 3), (TIMESTAMP, 4), (DATETIME, 5)].into_iter().find(|pair| pair.0 == code)?.1;
            (digits.into(), Width::Fixed(whole + digits.div_ceil(2)))
        }
        DECIMAL => {
            let (precision, scale) = (byte()?, byte()?);
            (u16::from_be_bytes([precision, scale]), Width::Fixed(decimal::packed_size(precision, scale)? as u8))
        }
        BIT => {
            let bits = u16::from(byte()?) + 8 * u16::from(byte()?);
            (bits, Width::Fixed(u8::try_from(bits.div_ceil(8)).ok()?))
        }
        VARCHAR | COMPRESSED_VARCHAR => string(u16::from_le_bytes([byte()?, byte()?])),
        BLOB | COMPRESSED_BLOB | JSON | GEOMETRY | VECTOR => {
            (0, Width::Counted(byte().filter(|n| (1..=4).contains(n))?))
        }
        CHAR | ENUM | SET => {
            // The real type, with the two high bits of the length folded into it.
            let (real, low) = (byte()?, byte()?);
            code = real | 0x30;
            match code {
                ENUM | SET => (0, Width::Fixed(low)),
                _ => string(u16::from(!real & 0x30) << 4 | u16::from(low)),
            }
        }
        TYPED_ARRAY => {
            let element_metadata = match byte()? {
                VARCHAR => 3,
                DECIMAL => 2,
                TIME | TIMESTAMP | DATETIME => 1,
                _ => 0,
            };
            metadata.split_off(..element_metadata)?;
            (0, Width::Counted(4))
        }
        _ => return None,
    };
    Some(LoggedColumn { code, size, width })
}

/// One column of a row image.
#[derive(Clone, Copy, PartialEq)]
pub enum Slot<'a> {
    Absent,
    Null,
    Value(&'a [u8]),
    /// Changes to a JSON value, in place of the value.
    Diff,
}

#[inline(always)]
pub fn bit(bitmap: &[u8], at: usize) -> bool {
    bitmap.get(at / 8).is_some_and(|byte| byte >> (at % 8) & 1 == 1)
}

/// The row before or after a change.
#[derive(Default)]
pub struct Image<'a> {
    present: &'a [u8],
    present_count: usize,
    /// Empty if the event has no such side.
    pub slots: Vec<Slot<'a>>,
    /// The bitmap of NULLs, then the cells.
    pub bytes: &'a [u8],
}

impl<'a> Image<'a> {
    fn open(columns: usize, rest: &mut &'a [u8]) -> Option<Self> {
        let present = rest.split_off(..columns.div_ceil(8))?;
        let present_count = (0..columns).filter(|&at| bit(present, at)).count();
        Some(Self { present, present_count, slots: vec![Slot::Absent; columns], bytes: &[] })
    }

    #[inline]
    fn read(&mut self, columns: &[LoggedColumn], input: &mut &'a [u8]) -> Option<()> {
        let mut rest = *input;
        let nulls = rest.split_off(..self.null_bytes())?;
        let is_full = self.present_count == columns.len();
        let mut position = 0;
        for (at, (slot, column)) in self.slots.iter_mut().zip(columns).enumerate() {
            if is_full || bit(self.present, at) {
                *slot = if bit(nulls, position) { Slot::Null } else { Slot::Value(column.width.take(&mut rest)?) };
                position += 1;
            }
        }
        self.bytes = &input[..input.len() - rest.len()];
        *input = rest;
        Some(())
    }

    pub fn null_bytes(&self) -> usize {
        self.present_count.div_ceil(8)
    }

    /// Whether each row of the event has the first `count` columns.
    pub fn has_first(&self, count: usize) -> bool {
        self.present_count == self.slots.len() || (0..count).all(|at| bit(self.present, at))
    }
}

/// A cursor over the row changes of one event.
pub struct Images<'a> {
    columns: &'a [LoggedColumn],
    kind: RowsKind,
    rest: &'a [u8],
    pub before: Image<'a>,
    pub after: Image<'a>,
}

impl<'a> Images<'a> {
    pub fn open(columns: &'a [LoggedColumn], kind: RowsKind, mut rest: &'a [u8]) -> Result<Self> {
        let count = take_number(&mut rest).context("the row event is cut short")?;
        ensure!(
            count == columns.len() as u64,
            "the row event has {count} columns, and its table map {}",
            columns.len()
        );
        let mut side = |absent_from| {
            if kind == absent_from { Some(Image::default()) } else { Image::open(columns.len(), &mut rest) }
        };
        let (Some(before), Some(after)) = (side(RowsKind::Write), side(RowsKind::Delete)) else {
            bail!("the row event is cut short");
        };
        Ok(Self { columns, kind, rest, before, after })
    }

    /// Whether the rows take no bytes, as when a minimal image leaves out every default.
    pub fn has_no_columns(&self) -> bool {
        self.before.present_count + self.after.present_count == 0
    }

    /// Moves to the next row. False at the end.
    #[inline]
    pub fn advance(&mut self) -> Result<bool> {
        if self.rest.is_empty() || self.has_no_columns() {
            return Ok(false);
        }
        self.read_row().context("a row of the event is cut short")?;
        Ok(true)
    }

    #[inline]
    fn read_row(&mut self) -> Option<()> {
        if self.kind != RowsKind::Write {
            self.before.read(self.columns, &mut self.rest)?;
        }
        if self.kind == RowsKind::PartialUpdate && take_number(&mut self.rest)? & PARTIAL_JSON != 0 {
            let json_columns = || (0..self.columns.len()).filter(|&at| self.columns[at].code == code::JSON);
            let diffs = self.rest.split_off(..json_columns().count().div_ceil(8))?;
            self.after.read(self.columns, &mut self.rest)?;
            for (_, at) in json_columns().enumerate().filter(|&(index, _)| bit(diffs, index)) {
                if let slot @ Slot::Value(_) = &mut self.after.slots[at] {
                    *slot = Slot::Diff;
                }
            }
        } else if self.kind != RowsKind::Delete {
            self.after.read(self.columns, &mut self.rest)?;
        }
        Some(())
    }

    /// Whether the current update may change a column. One that it did not set is left out of a partial image.
    #[inline]
    pub fn may_change(&self, at: usize) -> bool {
        !matches!(self.after.slots[at], Slot::Absent) && self.after.slots[at] != self.before.slots[at]
    }
}
