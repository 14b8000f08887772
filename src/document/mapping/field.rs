//! A cell as a field of a document.

use jiff::tz::TimeZone;
use serde::Serialize;

use super::date_format::DateFormat;
use crate::document::Kind;
use crate::document::value::cell::{Cell, members, zero_filled};
use crate::document::value::json;
use crate::document::value::spatial;
use crate::document::value::text::{quote_tail, write_array, write_base64, write_float, write_string};

/// How the index's mapping wants a value.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub enum Form {
    Plain,
    /// 0 and 1 as `false` and `true`.
    Boolean,
    /// The JSON inside a string.
    Quoted,
    /// `[longitude,latitude]`.
    Point,
    Date(DateFormat),
}

#[derive(Clone)]
pub struct Field {
    pub name: Box<str>,
    /// `,"name":`
    prefix: Box<[u8]>,
    pub kind: Kind,
    pub form: Form,
    zone: Option<TimeZone>,
}

impl Field {
    pub fn new(name: &str, kind: &Kind, form: Form, zone: Option<&TimeZone>) -> Self {
        let mut prefix = vec![b','];
        write_string(name.as_bytes(), &mut prefix);
        prefix.push(b':');
        let zone = zone.filter(|_| matches!(kind, Kind::DateTime { .. })).cloned();
        Self { name: name.into(), prefix: prefix.into(), kind: kind.clone(), form, zone }
    }

    /// Appends a comma, the name and the value. `None` if the value is damaged.
    #[inline(always)]
    pub fn write(&self, cell: Cell, out: &mut Vec<u8>) -> Option<()> {
        out.extend_from_slice(&self.prefix);
        if matches!(self.form, Form::Plain) { self.write_plain(cell, out) } else { self.write_in_form(cell, out) }
    }

    #[inline(always)]
    fn write_plain(&self, cell: Cell, out: &mut Vec<u8>) -> Option<()> {
        match (cell, &self.kind) {
            (Cell::Null, _) => out.extend_from_slice(b"null"),
            (Cell::Signed(_) | Cell::Unsigned(_) | Cell::Float(_) | Cell::Double(_), kind) => {
                cell.write_text(kind, None, out)?;
            }
            (Cell::Text(text), Kind::Text(_) | Kind::Enum(_)) => write_string(text, out),
            (Cell::Moment(moment), _) if moment.civil().is_none() => out.extend_from_slice(b"null"),
            (Cell::Moment(_) | Cell::Time(_), kind) | (Cell::Stored(_), kind @ Kind::Decimal { .. }) => {
                out.push(b'"');
                cell.write_text(kind, self.zone.as_ref(), out)?;
                out.push(b'"');
            }
            (Cell::Text(text), _) => self.write_text(text, out)?,
            (Cell::Stored(bytes), _) => self.write_stored(bytes, out)?,
        }
        Some(())
    }

    fn write_text(&self, text: &[u8], out: &mut Vec<u8>) -> Option<()> {
        match self.kind {
            Kind::Json => json::write_printed(text, out)?,
            Kind::JsonText(_) => json::write_stored(text, out)?,
            Kind::Set(_) => write_labels(text.split(|&byte| byte == b',').filter(|label| !label.is_empty()), out)?,
            _ => write_string(text, out),
        }
        Some(())
    }

    fn write_stored(&self, bytes: &[u8], out: &mut Vec<u8>) -> Option<()> {
        let start = out.len();
        match &self.kind {
            Kind::Json => json::write_binary(bytes, out)?,
            Kind::JsonText(charset) => {
                charset.decode(bytes, out);
                json::write_stored(&out.split_off(start), out)?;
            }
            Kind::Set(labels) => write_labels(members(labels, bytes).map(|label| label.text.as_bytes()), out)?,
            &Kind::Binary { width } => {
                out.push(b'"');
                match usize::from(width) {
                    width if bytes.len() < width => write_base64(&zero_filled::<255>(bytes)?[..width], out),
                    _ => write_base64(bytes, out),
                }
                out.push(b'"');
            }
            // A NOT NULL column that was given no value.
            Kind::Spatial if bytes.is_empty() => out.extend_from_slice(b"null"),
            Kind::Spatial => spatial::write_geojson(bytes, out)?,
            Kind::Vector => write_array(bytes.as_chunks().0, out, |number, out| {
                write_float(f32::from_le_bytes(*number), out);
                Some(())
            })?,
            kind => {
                Cell::Stored(bytes).write_text(kind, None, out)?;
                quote_tail(start, out);
            }
        }
        Some(())
    }

    fn write_in_form(&self, cell: Cell, out: &mut Vec<u8>) -> Option<()> {
        match (&self.form, cell) {
            (Form::Boolean, Cell::Signed(0) | Cell::Unsigned(0)) => out.extend_from_slice(b"false"),
            (Form::Boolean, Cell::Signed(1) | Cell::Unsigned(1)) => out.extend_from_slice(b"true"),
            (Form::Point, Cell::Stored(bytes)) if !bytes.is_empty() => spatial::write_point(bytes, out)?,
            (Form::Date(format), Cell::Moment(moment)) if moment.civil().is_some() => {
                let offset = self.zone.as_ref().and_then(|zone| moment.offset_in(zone));
                format.write(moment, offset.unwrap_or(0), out)?;
            }
            (form, _) => {
                let start = out.len();
                self.write_plain(cell, out)?;
                if *form == Form::Quoted && out[start..] != *b"null" {
                    quote_tail(start, out);
                }
            }
        }
        Some(())
    }
}

fn write_labels<'a>(labels: impl Iterator<Item = &'a [u8]>, out: &mut Vec<u8>) -> Option<()> {
    write_array(labels, out, |label, out| {
        write_string(label, out);
        Some(())
    })
}

/// Makes an object of the fields written since `start`, of which there is at least one.
pub fn close_document(start: usize, out: &mut Vec<u8>) {
    out[start] = b'{';
    out.push(b'}');
}
