//! The binlog as a stream of entries from a position. Every call here blocks.

use std::io::BufRead;

use anyhow::Result;
use tokio::runtime::Handle;

use super::events::{Entry, Events, Visit};
use super::link::{Extent, Link};
use super::position::{FILE_START, Point, Position};
use super::server::Server;
use super::statement::{Effect, Statement};
use super::wire::event_size;
use crate::table::TableName;

pub struct Log {
    link: Link,
    events: Events,
}

impl Log {
    pub fn open(server: &Server, from: &Position) -> Result<Self> {
        // Two kinds of position are reached by reading their file from its start. A dump request holds only 32 bits
        // of offset. And at the end of an old file, only the event before the position shows whether MySQL crashed.
        let mut start = from.clone();
        if from.point.offset > u32::MAX.into() || ends_old_file(server, &from.point)? {
            start.point.offset = FILE_START;
        }
        let mut log = Self { link: Link::open(server, &start.point, Extent::Stream)?, events: Events::new(start) };
        log.read_to(&from.point, &mut |_: Entry<'_>, _: &Position| Ok(()))?;
        Ok(log)
    }

    /// From the start of a file to the position before its first transaction, which has the file's time and GTIDs.
    pub fn skip_header(server: &Server, start: Position) -> Result<Position> {
        let mut log = Self { link: Link::open(server, &start.point, Extent::FileHeader)?, events: Events::new(start) };
        let mut started = false;
        while !started {
            log.receive()?.decode(&mut |entry: Entry<'_>, _: &Position| {
                started |= matches!(entry, Entry::FileStart | Entry::Begin { .. });
                Ok(())
            })?;
        }
        Ok(log.position().clone())
    }

    pub fn position(&self) -> &Position {
        self.events.position()
    }

    /// Waits for one event, at most until the next heartbeat.
    pub fn receive(&mut self) -> Result<Received<'_>> {
        let (raw, rest) = self.link.next()?;
        Ok(Received { raw, rest, events: &mut self.events })
    }

    pub fn read_to(&mut self, end: &Point, visit: &mut impl Visit) -> Result<()> {
        while !self.position().point.reaches(end) {
            self.receive()?.decode(visit)?;
        }
        Ok(())
    }
}

fn ends_old_file(server: &Server, point: &Point) -> Result<bool> {
    let mut files = Handle::current().block_on(server.log_files())?;
    files.0.pop();
    Ok(files.size_of(&point.file) == Some(point.offset))
}

/// An event that has arrived. Waiting and decoding are separate calls, so that each can be timed.
pub struct Received<'a> {
    raw: &'a [u8],
    /// The body of a compressed transaction, which arrives while it is decoded.
    rest: &'a mut dyn BufRead,
    events: &'a mut Events,
}

impl Received<'_> {
    /// Its bytes in the binlog.
    pub fn size(&self) -> usize {
        event_size(self.raw)
    }

    pub fn decode(self, visit: &mut impl Visit) -> Result<()> {
        self.events.read_arriving(self.raw, self.rest, visit)
    }
}

/// What a statement does to the table's definition, or the most severe effect if that is unknown.
pub fn effect_on(statement: &Statement, table: &TableName) -> Option<Effect> {
    // Servers differ on whether case matters in names.
    let same = |ours: &str, theirs: &str| ours.eq_ignore_ascii_case(theirs) || ours == theirs.to_lowercase();
    match statement {
        Statement::Ddl { tables, .. } => tables
            .iter()
            .filter(|(named, _)| same(&table.table, &named.table) && same(&table.database, &named.database))
            .map(|&(_, effect)| effect)
            .max(),
        Statement::DropDatabase(database) => same(&table.database, database).then_some(Effect::Rewrites),
        Statement::Unknown(mentions) => mentions.table(table).then_some(Effect::Rewrites),
        _ => None,
    }
}

/// Visits the statements between two points that may change tables.
pub fn statements_between(
    server: &Server,
    from: &Position,
    to: &Point,
    mut visit: impl FnMut(&Statement),
) -> Result<()> {
    if from.point.reaches(to) {
        return Ok(());
    }
    Log::open(server, from)?.read_to(to, &mut |entry: Entry<'_>, _: &Position| {
        if let Entry::Statement(statement) = entry {
            visit(&statement);
        }
        Ok(())
    })
}
