//! Places in a binlog.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::gtid::GtidSet;
use crate::fault::Fault;

/// The first event of a file follows its four magic bytes.
pub const FILE_START: u64 = 4;

/// A byte of one server's log.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Point {
    /// MySQL's `server_uuid`, or MariaDB's `server_id`.
    pub server: Arc<str>,
    pub file: Arc<str>,
    pub offset: u64,
}

impl Point {
    /// Whether this point is at or after `other`. Always false for points on different servers.
    pub fn reaches(&self, other: &Self) -> bool {
        self.server == other.server
            && if self.file == other.file {
                self.offset >= other.offset
            } else {
                file_number(&self.file) > file_number(&other.file)
            }
    }
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.offset)
    }
}

/// File names do not sort as text: 999999 is followed by 1000000.
pub fn file_number(file: &str) -> Option<u64> {
    file.rsplit_once('.')?.1.parse().ok()
}

/// A point between two transactions, with what is needed to find it again.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub point: Point,
    /// When the file was created. After a reset or a restore, another file can have the same name.
    pub created: Option<u32>,
    /// Every transaction before the point.
    pub gtids: GtidSet,
}

impl From<Point> for Position {
    fn from(point: Point) -> Self {
        Self { point, ..Self::default() }
    }
}

/// A POSITION as a user gives it.
#[derive(Debug, Clone, PartialEq)]
pub enum Start {
    Offset { file: String, offset: u64 },
    After(GtidSet),
    Time(jiff::Timestamp),
}

impl FromStr for Start {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        let text = text.trim();
        let offset = || {
            let (file, offset) = text.rsplit_once(':').filter(|(file, _)| file_number(file).is_some())?;
            Some(Self::Offset { file: file.into(), offset: offset.parse().ok()? })
        };
        let gtids = || text.parse().ok().filter(|set: &GtidSet| !set.is_empty()).map(Self::After);
        text.parse().ok().map(Self::Time).or_else(offset).or_else(gtids).ok_or_else(|| {
            Fault::new(
                format!("{text:?} is not a position"),
                "give a file and an offset (binlog.000042:1337), a GTID set, \
                 or an RFC 3339 time with its zone (2026-12-01T00:00:00+07:00)",
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_compare_by_number_on_one_server() {
        let at = |server: &str, file: &str, offset| Point { server: server.into(), file: file.into(), offset };
        assert!(at("a", "b.1000000", 4).reaches(&at("a", "b.999999", 900)));
        assert!(!at("a", "b.999999", 900).reaches(&at("a", "b.1000000", 4)));
        assert!(!at("a", "b.000002", 4).reaches(&at("other", "b.000001", 4)));
    }

    #[test]
    fn the_three_forms_are_told_apart() {
        assert!(matches!("my.bin.000042:1337".parse(), Ok(Start::Offset { offset: 1337, .. })));
        assert!(matches!("3e11fa47-71ca-11e1-9e33-c80aa9429562:23".parse(), Ok(Start::After(_))));
        assert!(matches!("2026-12-01T00:00:00.5+07:00".parse(), Ok(Start::Time(_))));
        for text in ["", "binlog.000042", "binlog:4", "binlog.000042:-1", "2026-12-01T00:00:00"] {
            assert!(text.parse::<Start>().is_err(), "{text}");
        }
    }
}
