//! Spatial values to GeoJSON.
//!
//! The log and SELECT both give the stored form: an SRID, then well-known binary with the longitude first, whatever
//! the axis order of the SRID. That is GeoJSON's order too.

use super::text::{write_array, write_float};

const MAX_DEPTH: usize = 100;
const TYPES: [&str; 7] =
    ["Point", "LineString", "Polygon", "MultiPoint", "MultiLineString", "MultiPolygon", "GeometryCollection"];

/// `None` if the value is damaged.
pub fn write_geojson(stored: &[u8], out: &mut Vec<u8>) -> Option<()> {
    Reader { rest: stored.get(4..)?, big_endian: false }.geometry(0, out)
}

/// Appends a point as `[longitude,latitude]`, and any other shape as GeoJSON.
pub fn write_point(stored: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let mut reader = Reader { rest: stored.get(4..)?, big_endian: false };
    if reader.header()? == 1 { reader.coordinates(1, out) } else { write_geojson(stored, out) }
}

struct Reader<'a> {
    rest: &'a [u8],
    big_endian: bool,
}

impl Reader<'_> {
    /// The next number's bytes, the least significant first.
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let mut bytes = *self.rest.split_off(..N)?.first_chunk::<N>()?;
        if self.big_endian {
            bytes.reverse();
        }
        Some(bytes)
    }

    fn count(&mut self) -> Option<usize> {
        Some(u32::from_le_bytes(self.take()?) as usize)
    }

    fn header(&mut self) -> Option<usize> {
        self.big_endian = self.take()? == [0];
        self.count().filter(|shape| (1..=TYPES.len()).contains(shape))
    }

    fn geometry(&mut self, depth: usize, out: &mut Vec<u8>) -> Option<()> {
        let shape = self.header().filter(|_| depth < MAX_DEPTH)?;
        out.extend_from_slice(b"{\"type\":\"");
        out.extend_from_slice(TYPES[shape - 1].as_bytes());
        if shape == 7 {
            out.extend_from_slice(b"\",\"geometries\":");
            write_array(0..self.count()?, out, |_, out| self.geometry(depth + 1, out))?;
        } else {
            out.extend_from_slice(b"\",\"coordinates\":");
            self.coordinates(shape, out)?;
        }
        out.push(b'}');
        Some(())
    }

    fn coordinates(&mut self, shape: usize, out: &mut Vec<u8>) -> Option<()> {
        match shape {
            1 => write_array(0..2, out, |_, out| self.take().map(|bytes| write_float(f64::from_le_bytes(bytes), out))),
            2 | 3 => write_array(0..self.count()?, out, |_, out| self.coordinates(shape - 1, out)),
            _ => write_array(0..self.count()?, out, |_, out| {
                let member = self.header().filter(|&member| member == shape - 3)?;
                self.coordinates(member, out)
            }),
        }
    }
}
