//! Decodes row events into changes. It finds only each row's key and place. The JSON is rendered later, and not at all
//! if a newer change replaces the row first.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::table_map::{Image, Images, LoggedColumn, Slot, Width, bit, code};
use crate::document::mapping::field::close_document;
use crate::document::value::cell::{Cell, little_endian, members};
use crate::document::{Change, Column, Decoded, Key, Kind, Place, Plan, Row, RowsKind, TableMap};

/// Decodes the row events of one table map with one plan.
pub struct Decoder {
    plan: Arc<Plan>,
    /// The layout's columns, then the hidden ones.
    columns: Vec<LoggedColumn>,
    /// For each column of the layout.
    decodable: Vec<Decodable>,
    /// The needed columns whose value the binlog may not give.
    not_always_decodable: Vec<usize>,
}

/// Whether a column's value can be decoded from the binlog.
#[derive(Clone, Copy, PartialEq)]
enum Decodable {
    Always,
    /// Unless the value has an ENUM or SET label whose exact text is unknown.
    ByLabel,
    Never,
}

impl Plan {
    /// Fails if the table map is not that of this plan's layout.
    pub fn decoder(self: &Arc<Self>, map: &TableMap) -> Result<Decoder> {
        let (table, known) = (&self.layout.name, &self.layout.columns);
        let mut columns = map.columns.clone();
        ensure!(columns.len() >= known.len(), "{table} has {} columns, but {} were logged", known.len(), columns.len());
        let mut decodable = Vec::new();
        for (column, logged) in known.iter().zip(&mut columns) {
            let Some(verdict) = match_column(column, logged) else {
                bail!("column `{}` of {table} is {}, but was logged as another type", column.name, column.sql_type);
            };
            decodable.push(verdict);
        }
        let not_always_decodable =
            self.needed.iter().copied().filter(|&at| decodable[at] != Decodable::Always).collect();
        Ok(Decoder { plan: self.clone(), columns, decodable, not_always_decodable })
    }
}

/// `None` if the logged type is not the column's. Fills in the widths that the table map leaves out.
fn match_column(column: &Column, logged: &mut LoggedColumn) -> Option<Decodable> {
    use code::*;
    let LoggedColumn { code, size, width } = *logged;
    let digits = column.kind.digits();
    let old_width = |by_digits: [u8; 7]| by_digits.get(usize::from(digits)).copied().map(Width::Fixed);
    let agrees = match (&column.kind, code) {
        (&Kind::Integer { bytes, .. }, TINY | SHORT | MEDIUM | LONG | LONG_LONG) => width == Width::Fixed(bytes),
        (&Kind::Bit { bits }, BIT) => size == u16::from(bits),
        (&Kind::Decimal { precision, scale }, DECIMAL) => size.to_be_bytes() == [precision, scale],
        (Kind::DateTime { .. }, DATETIME) | (Kind::Timestamp { .. }, TIMESTAMP) | (Kind::Time { .. }, TIME) => {
            size == u16::from(digits)
        }
        (Kind::Text(_) | Kind::Binary { .. } | Kind::Vector, CHAR | VARCHAR) => u64::from(size) == column.max_bytes,
        (Kind::Text(_) | Kind::JsonText(_) | Kind::Binary { width: 0 }, BLOB) => {
            width == Width::Counted((column.max_bytes.max(1).ilog2() / 8 + 1) as u8)
        }
        (Kind::Uuid | Kind::Inet6, CHAR) => size == 16,
        (Kind::Inet4, CHAR) => size == 4,
        (Kind::Year, YEAR) | (Kind::Float, FLOAT) | (Kind::Double, DOUBLE) | (Kind::Date, DATE | NEW_DATE) => true,
        (Kind::Json, JSON) | (Kind::Spatial, GEOMETRY) | (Kind::Vector, VECTOR) => true,
        (Kind::Enum(labels), ENUM) | (Kind::Set(labels), SET) if labels.iter().any(|label| !label.exact) => {
            return Some(Decodable::ByLabel);
        }
        (Kind::Enum(_), ENUM) | (Kind::Set(_), SET) => true,
        (kind, _) => {
            logged.width = match (kind, code) {
                (Kind::DateTime { .. }, OLD_DATETIME) => old_width([8, 6, 6, 7, 7, 7, 8])?,
                (Kind::Timestamp { .. }, OLD_TIMESTAMP) => old_width([4, 5, 5, 6, 6, 7, 7])?,
                (Kind::Time { .. }, OLD_TIME) => old_width([3, 4, 4, 5, 5, 5, 6])?,
                (Kind::Text(_) | Kind::JsonText(_) | Kind::Binary { .. }, COMPRESSED_BLOB | COMPRESSED_VARCHAR) => {
                    width
                }
                (Kind::Other, _) => width,
                _ => return None,
            };
            return Some(Decodable::Never);
        }
    };
    agrees.then_some(Decodable::Always)
}

/// The row before or after a change. A part is `None` if the row image lacks a column that it needs.
struct Side {
    key: Option<Key>,
    place: Option<Option<Place>>,
    passes_filter: Option<bool>,
}

impl Decoder {
    /// Emits the changes of one event and returns how many rows it had. `rows` starts at the column count.
    pub fn rows(self: &Arc<Self>, kind: RowsKind, rows: &[u8], emit: &mut impl FnMut(Decoded)) -> Result<u64> {
        let mut images = Images::open(&self.columns, kind, rows)?;
        if images.has_no_columns() {
            emit(Decoded::RereadTable);
            return Ok(1);
        }
        let is_whole = images.after.has_first(self.decodable.len());
        let is_projected = self.plan.needed.len() < self.decodable.len() && !self.plan.layout.versioned;
        let scratch = &mut Vec::new();
        let mut count = 0;
        while images.advance()? {
            count += 1;
            let Images { before, after, .. } = &images;
            let (old, new) = match kind {
                RowsKind::Write => (None, Some(self.side(|at| after.slots[at], scratch))),
                RowsKind::Delete if self.plan.keeps_deleted() => continue,
                RowsKind::Delete => (Some(self.side(|at| before.slots[at], scratch)), None),
                _ if is_projected && !self.touches(&images, &self.plan.needed) => continue,
                _ => {
                    let latest = |at: usize| {
                        if matches!(after.slots[at], Slot::Absent) { before.slots[at] } else { after.slots[at] }
                    };
                    // Most updates leave the document where it is, and then the old side adds nothing.
                    let may_leave = self.plan.layout.versioned || self.touches(&images, &self.plan.placement_columns);
                    (may_leave.then(|| self.side(|at| before.slots[at], scratch)), Some(self.side(latest, scratch)))
                }
            };
            let row = || (is_whole && self.can_render(after, kind)).then(|| self.keep(after));
            let resolved =
                if self.plan.layout.versioned { self.reread(old, new, emit) } else { resolve(old, new, row, emit) };
            if resolved.is_none() {
                emit(Decoded::RereadTable);
            }
        }
        Ok(count)
    }

    #[inline]
    fn side<'a>(&'a self, slot: impl Fn(usize) -> Slot<'a>, scratch: &mut Vec<u8>) -> Side {
        let plan = &self.plan;
        let cell = |at: usize| match slot(at) {
            Slot::Null => Some(Cell::Null),
            Slot::Value(bytes) if self.can_decode(at, bytes) => Cell::from_log(&plan.layout.columns[at].kind, bytes),
            _ => None,
        };
        Side {
            key: plan.key_from(&cell, scratch),
            place: plan.place_from(&cell, scratch),
            passes_filter: plan.passes_filter(&cell, scratch),
        }
    }

    #[inline]
    fn can_decode(&self, at: usize, bytes: &[u8]) -> bool {
        match (self.decodable[at], &self.plan.layout.columns[at].kind) {
            (Decodable::Always, _) => true,
            (Decodable::ByLabel, Kind::Set(labels)) => members(labels, bytes).all(|label| label.exact),
            (Decodable::ByLabel, Kind::Enum(labels)) => (little_endian(bytes) as usize)
                .checked_sub(1)
                .and_then(|at| labels.get(at))
                .is_none_or(|label| label.exact),
            _ => false,
        }
    }

    /// A generated column that is left out of the image may still have changed with the columns that it reads.
    #[inline]
    fn touches(&self, images: &Images, columns: &[usize]) -> bool {
        let is_absent_generated = |at: usize| {
            matches!(images.after.slots[at], Slot::Absent) && self.plan.layout.columns[at].generated.is_some()
        };
        columns.iter().any(|&at| images.may_change(at) || is_absent_generated(at))
    }

    #[inline]
    fn can_render(&self, image: &Image, kind: RowsKind) -> bool {
        let has_diff =
            kind == RowsKind::PartialUpdate && self.plan.needed.iter().any(|&at| image.slots[at] == Slot::Diff);
        let cannot_decode = |&at: &usize| matches!(image.slots[at], Slot::Value(bytes) if !self.can_decode(at, bytes));
        !has_diff && !self.not_always_decodable.iter().any(cannot_decode)
    }

    /// Copies a row image. Its NULL bitmap is cut to the layout's columns, because hidden columns can make it longer.
    #[inline]
    fn keep(self: &Arc<Self>, image: &Image) -> Row {
        let null_bytes = self.decodable.len().div_ceil(8);
        let bytes = if null_bytes == image.null_bytes() {
            image.bytes.into()
        } else {
            [&image.bytes[..null_bytes], &image.bytes[image.null_bytes()..]].concat().into()
        };
        Row::Image(self.clone(), bytes)
    }

    /// In a system-versioned table an image may be a history row. So only its key is used, to read the row again.
    fn reread(&self, old: Option<Side>, new: Option<Side>, emit: &mut impl FnMut(Decoded)) -> Option<()> {
        if self.plan.moves() && old.is_some() {
            return None;
        }
        let mut keys = old.into_iter().chain(new).map(|side| side.key).collect::<Option<Vec<_>>>()?;
        keys.dedup();
        keys.into_iter().for_each(|key| emit(Decoded::Reread(key)));
        Some(())
    }

    pub(in crate::document) fn render(&self, image: &[u8], index: Option<&str>, out: &mut Vec<u8>) -> Result<()> {
        let (fields, layout) = (self.plan.fields_for(index), &self.plan.layout);
        let (nulls, mut rest) = image.split_at_checked(fields.len().div_ceil(8)).context("the row is cut short")?;
        let start = out.len();
        for (at, (field, logged)) in fields.iter().zip(&self.columns).enumerate() {
            let damaged =
                || format!("a logged value of column `{}` of {} is damaged", layout.columns[at].name, layout.name);
            let bytes = if bit(nulls, at) { None } else { Some(logged.width.take(&mut rest).with_context(damaged)?) };
            let Some(field) = field else { continue };
            let cell = bytes.map_or(Some(Cell::Null), |bytes| Cell::from_log(&field.kind, bytes));
            let Some(cell) = cell else { bail!(damaged()) };
            field.write(cell, out).with_context(damaged)?;
        }
        close_document(start, out);
        Ok(())
    }
}

/// Emits the deletes and the write for one row change. `None` if a key or a place is not known.
#[inline]
fn resolve(
    old: Option<Side>,
    new: Option<Side>,
    row: impl FnOnce() -> Option<Row>,
    emit: &mut impl FnMut(Decoded),
) -> Option<()> {
    // A row that the filter rejects has no document. If the filter cannot be evaluated, it may have one.
    let may_have_document = |side: &Side| side.passes_filter != Some(false);
    let old = match old.filter(may_have_document) {
        Some(side) => Some((side.key?, side.place?)),
        None => None,
    };
    let Some(new) = new.filter(may_have_document) else {
        if let Some((key, place)) = old {
            emit(Decoded::Change(Change::delete(key, place)));
        }
        return Some(());
    };
    let key = new.key?;
    let mut vacated = None;
    if let Some((old_key, old_place)) = old {
        if old_key != key {
            emit(Decoded::Change(Change::delete(old_key, old_place)));
        } else if old_place != *new.place.as_ref()? {
            vacated = old_place;
        }
    }
    match (new.passes_filter.and_then(|_| row()), new.place) {
        (Some(row), Some(place)) => emit(Decoded::Change(Change::write(key, row, place, vacated))),
        _ => {
            if vacated.is_some() {
                emit(Decoded::Change(Change::delete(key.clone(), vacated)));
            }
            emit(Decoded::Reread(key));
        }
    }
    Some(())
}
