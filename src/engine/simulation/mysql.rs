//! A model of MySQL: a binlog in which each transaction also has the tables as they are after it.

use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use uuid::Uuid;

use crate::document::Key;
use crate::source::gtid::{Gtid, GtidSet};
use crate::source::position::{Point, Position};
use crate::source::statement::Effect;

pub const TABLES: usize = 2;
pub const KEYS: usize = 5;
/// Every transaction is this long.
pub const TRANSACTION_BYTES: u64 = 100;

/// The engine stores consecutive numbers in another way than other keys, so there are some of each.
const KEY_TEXTS: [&str; KEYS] = ["1", "2", "3", "7", "x"];

pub fn key_text(key: usize) -> Key {
    Key::const_new(KEY_TEXTS[key])
}

pub fn key_number(text: &str) -> Option<usize> {
    KEY_TEXTS.iter().position(|known| *known == text)
}

#[derive(Clone, Copy, PartialEq)]
pub struct Row {
    /// Each change of a row gives it a new one.
    pub state: u16,
    pub month: u8,
    pub region: u8,
    pub is_filtered_out: bool,
    /// The index refuses it.
    pub is_bad: bool,
}

impl Row {
    pub fn render(&self) -> Box<[u8]> {
        let [high, low] = self.state.to_be_bytes();
        Box::new([high, low, self.month, self.region, self.is_bad.into()])
    }

    pub fn parse(bytes: &[u8]) -> Self {
        let state = u16::from_be_bytes([bytes[0], bytes[1]]);
        Self { state, month: bytes[2], region: bytes[3], is_filtered_out: false, is_bad: bytes[4] == 1 }
    }
}

impl fmt::Debug for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (filtered, bad) =
            (if self.is_filtered_out { " filtered" } else { "" }, if self.is_bad { " bad" } else { "" });
        write!(f, "#{} m{} r{}{filtered}{bad}", self.state, self.month, self.region)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Default)]
pub enum Form {
    #[default]
    Dropped,
    Narrow,
    Wide,
    /// It has a column that the index cannot take.
    Unusable,
}

impl Form {
    pub fn is_usable(self) -> bool {
        matches!(self, Self::Narrow | Self::Wide)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Table {
    pub form: Form,
    pub rows: [Option<Row>; KEYS],
}

pub type Tables = [Table; TABLES];

#[derive(Debug, Clone, Copy)]
pub struct RowEvent {
    pub table: usize,
    /// Each with its key.
    pub before: Option<(usize, Row)>,
    pub after: Option<(usize, Row)>,
    /// The image after the change lacks columns.
    pub is_partial: bool,
}

/// What the binlog says of a transaction.
#[derive(Debug, Clone, Default)]
pub struct Logged {
    pub rows: Vec<RowEvent>,
    /// Some of `rows` did not take effect.
    pub is_partly_rolled_back: bool,
    /// The tables that it changed without logging the rows.
    pub statement_writes: Vec<usize>,
    pub ddl: Option<(usize, Effect)>,
    /// It comes from a connection that changes many rows.
    pub is_bulk: bool,
}

#[derive(Clone)]
pub struct Commit {
    pub logged: Logged,
    pub gtid: Gtid,
    pub end: Position,
    pub tables: Tables,
    visible_at: u64,
}

#[derive(Default)]
pub struct Mysql {
    /// Rises with each failover.
    server: u32,
    log: Vec<Rc<Commit>>,
}

impl Mysql {
    pub fn last(&self) -> &Rc<Commit> {
        self.log.last().expect("the tables are created first")
    }

    pub fn head(&self) -> Point {
        self.last().end.point.clone()
    }

    pub fn executed(&self) -> &GtidSet {
        &self.last().end.gtids
    }

    pub fn has(&self, point: &Point) -> bool {
        self.last().end.point.server == point.server
    }

    /// The transactions after this offset.
    pub fn after(&self, offset: u64) -> &[Rc<Commit>] {
        &self.log[(offset / TRANSACTION_BYTES) as usize..]
    }

    /// The last transaction that a SELECT sees.
    pub fn visible(&self, now: u64) -> &Commit {
        self.log.iter().rfind(|commit| commit.visible_at <= now).expect("the tables are created first")
    }

    /// Transactions become visible in the order of the binlog.
    pub fn commit(&mut self, logged: Logged, tables: Tables, visible_at: u64) {
        let (last, number) = (self.log.last(), self.log.len() as u64 + 1);
        let gtid = Gtid::Mysql { origin: (Uuid::from_u128(self.server.into()), Key::default()), number };
        let mut end = last.map_or_else(|| self.file_start().into(), |last| last.end.clone());
        end.point.offset = number * TRANSACTION_BYTES;
        end.gtids.insert(&gtid);
        self.log.push(Rc::new(Commit { logged, gtid, end, tables, visible_at: visible_at.max(self.all_visible_at()) }));
    }

    pub fn all_visible_at(&self) -> u64 {
        self.log.last().map_or(0, |last| last.visible_at)
    }

    /// Another server takes over, without the last `lost` transactions. The first is never lost.
    pub fn fail_over(&mut self, lost: usize) {
        self.server += 1;
        self.log.truncate(self.log.len().saturating_sub(lost).max(1));
        let server = self.file_start().server;
        for commit in self.log.iter_mut().map(Rc::make_mut) {
            (commit.end.point.server, commit.visible_at) = (server.clone(), 0);
        }
    }

    fn file_start(&self) -> Point {
        Point { server: Arc::from(format!("server-{}", self.server)), file: "binlog.1".into(), offset: 0 }
    }
}
