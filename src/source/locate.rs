//! Finds an offset, a GTID set or a time in the server's log, by reading it. Every call here blocks.
//!
//! The answer is always a transaction boundary with its GTIDs, so the stream itself needs only files and offsets.

use anyhow::{Result, bail, ensure};
use tokio::runtime::Handle;

use super::events::Entry;
use super::gtid::{Gtid, GtidSet};
use super::log::Log;
use super::position::{FILE_START, Point, Position, Start, file_number};
use super::server::{LogFiles, Server, Variables};
use crate::fault::Fault;

const WITHOUT_FROM: &str = "or run without --from to copy the tables";

pub struct Locator<'a> {
    server: &'a Server,
    head: Point,
    files: LogFiles,
    variables: Variables,
}

impl<'a> Locator<'a> {
    pub fn new(server: &'a Server) -> Result<Self> {
        Handle::current().block_on(async {
            let variables = server.variables().await?;
            Ok(Self { server, head: server.head().await?, files: server.log_files().await?, variables })
        })
    }

    pub fn variables(&self) -> &Variables {
        &self.variables
    }

    pub fn files(&self) -> &LogFiles {
        &self.files
    }

    /// Fails unless the account may read the log.
    pub fn try_link(&self) -> Result<()> {
        self.after_header(&self.head.file).map(drop)
    }

    /// Where the log ended when this was made.
    pub fn end(&self) -> &Point {
        &self.head
    }

    /// [`Self::end`], with all that is needed to resume from it.
    pub fn head(&self) -> Result<Position> {
        if self.variables.has_gtids() {
            self.offset(&self.head.file, self.head.offset)
        } else {
            let created = self.after_header(&self.head.file)?.created;
            Ok(Position { created, ..self.head.clone().into() })
        }
    }

    /// A start that the log does not have is a [`Fault`].
    pub fn find(&self, start: &Start) -> Result<Position> {
        match start {
            Start::Offset { file, offset } => self.offset(file, *offset),
            Start::After(gtids) => self.after(gtids),
            Start::Time(time) => self.time(*time),
        }
    }

    /// Uses its GTIDs to find a position again after a failover or a purge. `None` if they cannot be used.
    pub fn relocate(&self, lost: &Position) -> Result<Option<Position>> {
        // On the same server, a lost file that was not purged means a reset, after which GTIDs are used again.
        let purged = file_number(&lost.point.file) < file_number(self.files.oldest()?);
        if lost.gtids.is_empty() || (lost.point.server == self.head.server && !purged) {
            return Ok(None);
        }
        match self.after(&lost.gtids) {
            Err(error) if Fault::of(&error).is_some() => Ok(None),
            found => found.map(Some),
        }
    }

    fn offset(&self, file: &str, offset: u64) -> Result<Position> {
        let Some(size) = self.files.size_of(file) else {
            let (oldest, newest) = (self.files.oldest()?, &self.head.file);
            bail!(Fault::new(
                format!("{file} is purged or never existed: the server has {oldest} to {newest}"),
                format!("give a position in one of those, {WITHOUT_FROM}"),
            ));
        };
        ensure!(
            offset <= size,
            Fault::new(format!("{file}:{offset} is past the end of that file, at {size}"), "give an earlier position")
        );
        let mut log = Log::open(self.server, &self.start_of(file)?)?;
        let mut before = FILE_START;
        while *log.position().point.file == *file && log.position().point.offset < offset {
            before = log.position().point.offset;
            log.receive()?.decode(&mut |_: Entry<'_>, _: &Position| Ok(()))?;
        }
        let found = log.position();
        ensure!(
            *found.point.file != *file || found.point.offset == offset.max(FILE_START),
            Fault::new(
                format!("{file}:{offset} is inside an event or a transaction"),
                format!("start between transactions: at {file}:{before} or {}", found.point),
            )
        );
        Ok(found.clone())
    }

    fn after(&self, gtids: &GtidSet) -> Result<Position> {
        let fault = |cause: String| Fault::new(cause, format!("give another position, {WITHOUT_FROM}"));
        ensure!(self.variables.has_gtids(), fault("the position is a GTID set, but gtid_mode is not ON".into()));
        let executed = self.variables.executed_gtids()?;
        let foreign = || fault(format!("the server has not executed all of {gtids}: it has {executed}"));
        ensure!(executed.includes(gtids), foreign());
        let from = self.last_file_where(|start| gtids.includes(&start.gtids))?;
        let from = from.ok_or_else(|| fault(format!("the transactions after {gtids} are purged")))?;
        let found = self.first_transaction(&from, |gtid, _| gtid.is_none_or(|gtid| !gtids.contains(gtid)))?;
        ensure!(found.gtids.is_related_to(gtids) || found.gtids.is_empty(), foreign());
        Ok(found)
    }

    fn time(&self, time: jiff::Timestamp) -> Result<Position> {
        let now = Handle::current().block_on(self.server.now())?;
        let micros = u64::try_from(time.as_microsecond()).unwrap_or(0);
        ensure!(
            micros <= now + 60_000_000,
            Fault::new(format!("{time} is in the future by MySQL's clock"), "check the time and its zone")
        );
        let created = |start: &Position| i64::from(start.created.unwrap_or(0));
        let from = match self.last_file_where(|start| created(start) < time.as_second())? {
            Some(from) => from,
            None => {
                let oldest = self.files.oldest()?;
                let from = self.after_header(oldest)?;
                let begins = jiff::Timestamp::from_second(created(&from))?;
                ensure!(
                    file_number(oldest) == Some(1) || begins <= time,
                    Fault::new(
                        format!("the log of {time} is purged: it now begins at {begins}"),
                        format!("give a later time, {WITHOUT_FROM}")
                    )
                );
                from
            }
        };
        self.first_transaction(&from, |_, committed_at| committed_at >= micros)
    }

    fn start_of(&self, file: &str) -> Result<Position> {
        let point = Point { file: file.into(), offset: FILE_START, ..self.head.clone() };
        // A server restored from a backup has executed transactions that none of its files list.
        Ok(Position { point, created: None, gtids: self.variables.purged_gtids()? })
    }

    fn after_header(&self, file: &str) -> Result<Position> {
        Log::skip_header(self.server, self.start_of(file)?)
    }

    /// A binary search. `is_early` must be true for the files up to some file, and false for all after it.
    fn last_file_where(&self, is_early: impl Fn(&Position) -> bool) -> Result<Option<Position>> {
        let (mut candidates, mut found) = (self.files.0.as_slice(), None);
        while !candidates.is_empty() {
            let middle = candidates.len() / 2;
            let start = self.after_header(&candidates[middle].0)?;
            if is_early(&start) {
                (candidates, found) = (&candidates[middle + 1..], Some(start));
            } else {
                candidates = &candidates[..middle];
            }
        }
        Ok(found)
    }

    /// The position before the first transaction that is `wanted`, or the head.
    fn first_transaction(&self, from: &Position, wanted: impl Fn(Option<&Gtid>, u64) -> bool) -> Result<Position> {
        let (mut log, mut found) = (Log::open(self.server, from)?, false);
        while !found && !log.position().point.reaches(&self.head) {
            log.receive()?.decode(&mut |entry: Entry<'_>, _: &Position| {
                found |= matches!(entry, Entry::Begin { gtid, committed_at } if wanted(gtid, committed_at));
                Ok(())
            })?;
        }
        Ok(log.position().clone())
    }

    /// When the first transaction after `position` was committed, in microseconds by the server's clock.
    pub fn next_commit(&self, position: &Position) -> Result<Option<u64>> {
        let time = std::cell::Cell::new(None);
        self.first_transaction(position, |_, at| time.replace(Some(at)).is_none())?;
        Ok(time.get())
    }
}
