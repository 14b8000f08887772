//! Raw events to transactions, for MySQL and MariaDB alike. No I/O.
//!
//! The position moves only between transactions, so a reader that drops what it has seen since the last
//! [`Entry::End`] can always resume from it.

use std::fmt;
use std::io::{self, BufRead, Read};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::compressed;
use super::gtid::Gtid;
use super::link::is_broken_link;
use super::position::{FILE_START, Position, file_number};
use super::statement::Statement;
use super::wire::*;
use crate::document::RowsKind;

/// The server no longer has the binlog of a position: it was purged or reset, or this is another server.
#[derive(Debug)]
pub struct LostHistory(pub String);

/// An event that cannot be read.
#[derive(Debug)]
pub struct Damaged(pub String);

pub enum Entry<'a> {
    /// The position has moved, or time has passed, outside a transaction.
    Idle,
    /// The file's header has been read, so the position now has the file's time and GTIDs.
    FileStart,
    /// The position's file ended with neither a Rotate nor a Stop event, so the server crashed. It may have lost
    /// transactions that it had logged. The position moves to the next file after this.
    Crash,
    /// The time is that of the commit, in microseconds by the server's clock.
    Begin {
        gtid: Option<&'a Gtid>,
        committed_at: u64,
    },
    /// The id of the MySQL connection that made the open transaction. MariaDB logs none.
    Connection(u32),
    TableMap(&'a [u8]),
    Rows {
        table_id: u64,
        kind: RowsKind,
        rows: &'a [u8],
    },
    /// A statement that may change tables.
    Statement(Statement),
    /// Some of the transaction's rows may have been rolled back.
    Undo,
    /// An incident, or a kind of event from a later server. Any table may have changed.
    Unknown(u8),
    End {
        ending: Ending,
        gtid: Option<&'a Gtid>,
    },
}

pub enum Ending {
    Commit,
    XaPrepare(String),
    XaCommit(String),
    XaRollback(String),
}

pub trait Visit: FnMut(Entry<'_>, &Position) -> Result<()> {}
impl<F: FnMut(Entry<'_>, &Position) -> Result<()>> Visit for F {}

#[derive(Default)]
struct Transaction {
    gtid: Option<Gtid>,
    /// Whether it lasts until a commit, or ends with its one statement.
    explicit: bool,
    xid: String,
}

pub struct Events {
    position: Position,
    /// Where the last event ended.
    offset: u64,
    next_file: Option<Arc<str>>,
    /// Whether the last event was a Rotate or a Stop, with which a server closes a file.
    is_file_closed: bool,
    checksummed: bool,
    transaction: Option<Transaction>,
}

impl Events {
    pub fn new(position: Position) -> Self {
        Self {
            offset: position.point.offset,
            position,
            next_file: None,
            is_file_closed: false,
            checksummed: false,
            transaction: None,
        }
    }

    pub fn position(&self) -> &Position {
        &self.position
    }

    /// Errors of `visit` pass through unchanged. A fault in the event is [`Damaged`].
    pub fn read(&mut self, raw: &[u8], visit: &mut impl Visit) -> Result<()> {
        self.read_arriving(raw, &mut io::empty(), visit)
    }

    /// As [`Self::read`], but of a compressed transaction `raw` may be only the header, with the other bytes in `rest`.
    pub fn read_arriving(&mut self, raw: &[u8], rest: &mut dyn BufRead, visit: &mut impl Visit) -> Result<()> {
        let (start, mut visit_failed) = (self.offset, false);
        let result = self.frame(raw, rest, &mut |entry: Entry<'_>, position: &Position| {
            visit(entry, position).inspect_err(|_| visit_failed = true)
        });
        result.map_err(|error| match visit_failed || error.is::<LostHistory>() || is_broken_link(&error) {
            true => error,
            false => Damaged(format!("the event at {}:{start} is damaged: {error}", self.position.point.file)).into(),
        })
    }

    fn frame(&mut self, raw: &[u8], rest: &mut dyn BufRead, visit: &mut impl Visit) -> Result<()> {
        let header = Header::parse(raw)?;
        if header.kind == TRANSACTION_PAYLOAD {
            self.pass(&header);
            return self.compressed_transaction(raw.chain(rest), event_size(raw), visit);
        }
        if HEARTBEATS.contains(&header.kind) {
            return if self.transaction.is_none() { visit(Entry::Idle, &self.position) } else { Ok(()) };
        }
        let intact = || raw.split_last_chunk().is_some_and(|(bytes, sum)| crc32fast::hash(bytes).to_le_bytes() == *sum);
        let artificial = header.flags & ARTIFICIAL != 0 || header.end == 0;
        let checksummed = match header.kind {
            FORMAT_DESCRIPTION => raw[raw.len() - CHECKSUM - 1] != 0,
            // An artificial Rotate comes before the format description, which says whether events have checksums.
            ROTATE if artificial => intact(),
            _ => self.checksummed,
        };
        ensure!(!checksummed || intact(), "its checksum is wrong");
        let body = raw.get(HEADER..raw.len() - if checksummed { CHECKSUM } else { 0 }).context("cut short")?;
        match header.kind {
            ROTATE => {
                let file = str::from_utf8(body.get(8..).context("cut short")?)?;
                ensure!(file_number(file).is_some(), "it names no file");
                self.next_file = Some(file.into()).filter(|file| *file != self.position.point.file);
                if artificial {
                    return Ok(());
                }
            }
            FORMAT_DESCRIPTION => {
                self.checksummed = checksummed;
                self.enter_file(header.seconds, visit)?;
            }
            _ => {}
        }
        if !artificial {
            self.pass(&header);
        }
        self.event(&header, body, visit)
    }

    fn pass(&mut self, header: &Header) {
        self.is_file_closed = matches!(header.kind, ROTATE | STOP);
        // Headers hold only the low 32 bits, and one transaction can carry a file past 4 GiB.
        self.offset += u64::from(header.end.wrapping_sub(self.offset as u32));
    }

    /// Its rows are visited before its checksum has arrived. The position moves only after that.
    fn compressed_transaction(&mut self, payload: impl BufRead, size: usize, visit: &mut impl Visit) -> Result<()> {
        compressed::each_event(payload, size, self.checksummed, |inner, is_intact| {
            let mut ends_early = false;
            self.event(&Header::parse(inner)?, &inner[HEADER..], &mut |entry: Entry<'_>, position: &Position| {
                ends_early |= !is_intact && matches!(entry, Entry::End { .. } | Entry::Idle | Entry::FileStart);
                if ends_early { Ok(()) } else { visit(entry, position) }
            })?;
            ensure!(!ends_early, "a compressed transaction goes on after its end");
            Ok(())
        })?;
        ensure!(self.transaction.is_none(), "a compressed transaction has no end");
        Ok(())
    }

    fn enter_file(&mut self, created: u32, visit: &mut impl Visit) -> Result<()> {
        if let Some(file) = self.next_file.take() {
            self.abandon_transaction(visit)?;
            if !std::mem::take(&mut self.is_file_closed) {
                visit(Entry::Crash, &self.position)?;
            }
            self.offset = FILE_START;
            self.position.point.file = file;
        } else if self.position.created.is_some_and(|known| known != created) {
            bail!(LostHistory(format!("{} is not the file that it was: the log was reset", self.position.point.file)));
        }
        self.position.created = Some(created);
        Ok(())
    }

    fn event(&mut self, header: &Header, body: &[u8], visit: &mut impl Visit) -> Result<()> {
        match header.kind {
            GTID | ANONYMOUS_GTID | TAGGED_GTID | MARIA_GTID => {
                self.abandon_transaction(visit)?;
                let (gtid, explicit, committed_at) = begin(header, body).context("not a GTID")?;
                let transaction = Transaction { gtid, explicit, xid: String::new() };
                let gtid = self.transaction.insert(transaction).gtid.as_ref();
                visit(Entry::Begin { gtid, committed_at }, &self.position)
            }
            QUERY | EXECUTE_LOAD_QUERY | MARIA_COMPRESSED_QUERY => {
                let (connection, statement) = query(header.kind, body)?;
                if matches!(statement, Statement::Begin | Statement::XaStart(_)) {
                    visit(Entry::Connection(connection), &self.position)?;
                }
                self.statement(statement, visit)
            }
            TABLE_MAP => visit(Entry::TableMap(body), &self.position),
            XID => self.end(Ending::Commit, visit),
            XA_PREPARE if body.first() == Some(&1) => self.end(Ending::Commit, visit),
            XA_PREPARE => {
                let xid = std::mem::take(&mut self.transaction.get_or_insert_default().xid);
                self.end(Ending::XaPrepare(xid), visit)
            }
            PREVIOUS_GTIDS | MARIA_GTID_LIST => {
                earlier_gtids(header.kind, body, &mut self.position.gtids).context("not a set of GTIDs")?;
                self.between_transactions(Entry::FileStart, visit)
            }
            kind => {
                if let Some((table_id, kind, rows)) = rows(kind, body)? {
                    self.transaction.get_or_insert_default();
                    return visit(Entry::Rows { table_id, kind, rows: &rows }, &self.position);
                }
                let known = matches!(kind, ROTATE | FORMAT_DESCRIPTION) || WITHOUT_EFFECT.contains(&kind);
                if known || header.flags & IGNORABLE != 0 {
                    return self.between_transactions(Entry::Idle, visit);
                }
                visit(Entry::Unknown(kind), &self.position)?;
                self.end_unless_explicit(visit)
            }
        }
    }

    fn statement(&mut self, statement: Statement, visit: &mut impl Visit) -> Result<()> {
        let transaction = self.transaction.get_or_insert_default();
        match statement {
            Statement::Begin | Statement::XaStart(_) => transaction.explicit = true,
            Statement::XaEnd(xid) => transaction.xid = xid,
            Statement::Savepoint | Statement::Harmless => {}
            Statement::RollbackToSavepoint => visit(Entry::Undo, &self.position)?,
            Statement::Rollback => return self.abandon_transaction(visit),
            Statement::Commit => return self.end(Ending::Commit, visit),
            Statement::XaCommit(xid) => return self.end(Ending::XaCommit(xid), visit),
            Statement::XaRollback(xid) => return self.end(Ending::XaRollback(xid), visit),
            statement => {
                transaction.explicit |= matches!(statement, Statement::Ddl { opens_transaction: true, .. });
                visit(Entry::Statement(statement), &self.position)?;
            }
        }
        self.end_unless_explicit(visit)
    }

    /// A transaction that is logged without a commit may still have changed tables that cannot roll back.
    fn abandon_transaction(&mut self, visit: &mut impl Visit) -> Result<()> {
        if self.transaction.is_some() {
            visit(Entry::Undo, &self.position)?;
            self.end(Ending::Commit, visit)?;
        }
        Ok(())
    }

    fn end_unless_explicit(&mut self, visit: &mut impl Visit) -> Result<()> {
        if self.transaction.as_ref().is_some_and(|open| open.explicit) {
            Ok(())
        } else {
            self.end(Ending::Commit, visit)
        }
    }

    fn end(&mut self, ending: Ending, visit: &mut impl Visit) -> Result<()> {
        let gtid = self.transaction.take().and_then(|transaction| transaction.gtid);
        gtid.iter().for_each(|gtid| self.position.gtids.insert(gtid));
        self.between_transactions(Entry::End { ending, gtid: gtid.as_ref() }, visit)
    }

    fn between_transactions(&mut self, entry: Entry<'_>, visit: &mut impl Visit) -> Result<()> {
        if self.transaction.is_some() {
            return Ok(());
        }
        self.position.point.offset = self.offset;
        visit(entry, &self.position)
    }
}

impl fmt::Display for LostHistory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Damaged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for LostHistory {}
impl std::error::Error for Damaged {}
