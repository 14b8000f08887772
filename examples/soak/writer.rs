//! The steady load. Every change gives a row a higher revision, so a reader can tell an older state from a newer one.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use parking_lot::Mutex;
use test_support::{MySql, Session};

use crate::tables::*;

/// The server that takes writes. The writer locks it for each transaction, so holding the lock pauses the load.
pub type Primary = Arc<Mutex<MySql>>;

/// Of transactions whose commit MySQL confirmed.
#[derive(Default)]
pub struct Counts {
    pub commits: u64,
    pub moves: u64,
    pub cascades: u64,
}

#[derive(PartialEq)]
enum Kind {
    Plain,
    Move,
    Cascade,
}

pub struct Writer {
    primary: Primary,
    database: String,
    /// With the port of its server.
    session: Option<(u16, Session)>,
    random: fastrand::Rng,
    with_moves: bool,
    /// One counter for all rows, so that a row that is deleted and inserted again also gets a higher one.
    revision: u64,
    pub counts: Counts,
}

impl Writer {
    pub fn new(primary: Primary, database: &str, random: fastrand::Rng, with_moves: bool) -> Self {
        let database = database.into();
        Self { primary, database, session: None, random, with_moves, revision: 0, counts: Counts::default() }
    }

    /// One transaction. While MySQL is down it only tries to connect.
    pub fn write(&mut self) {
        sleep(Duration::from_millis(25));
        let primary = self.primary.clone();
        let primary = primary.lock();
        let open = self.session.take().filter(|(port, _)| *port == primary.port()).map(|(_, session)| session);
        let Some(mut session) = open.or_else(|| primary.try_session(Some(&self.database)).ok()) else { return };
        match self.transaction(&mut session) {
            Ok(()) => self.session = Some((primary.port(), session)),
            Err(error) => assert!(is_outage(&error), "{error}"),
        }
    }

    fn transaction(&mut self, session: &mut Session) -> mysql_async::Result<()> {
        let (kind, statements) = match self.random.u32(..100) {
            0..20 => self.change_part(session)?,
            20..30 => self.change_shard(),
            30..45 => self.change_parent_or_child(),
            _ => (Kind::Plain, (0..self.random.u32(1..=4)).map(|_| self.change_ledger()).collect()),
        };
        let commits = self.random.u32(..20) > 0;
        session.try_sql(&format!("BEGIN; {statements} {}", if commits { "COMMIT" } else { "ROLLBACK" }))?;
        if commits {
            self.counts.commits += 1;
            self.counts.moves += u64::from(kind == Kind::Move);
            self.counts.cascades += u64::from(kind == Kind::Cascade);
        }
        Ok(())
    }

    fn next_revision(&mut self) -> u64 {
        self.revision += 1;
        self.revision
    }

    fn change_ledger(&mut self) -> String {
        let (revision, rows) = (self.next_revision(), if self.random.bool() { HOT_ROWS } else { LEDGER_ROWS });
        let (id, other) = (self.random.u64(1..=rows), self.random.u64(1..=rows));
        let update = format!("ledger SET revision = {revision}, amount = amount + 0.01");
        match self.random.u32(..100) {
            0 => format!("UPDATE {update} WHERE id BETWEEN {id} AND {id} + 300;"),
            1..5 => format!("UPDATE IGNORE {update}, id = {other} WHERE id = {id};"),
            5..15 => format!("DELETE FROM ledger WHERE id = {id};"),
            15..45 => format!("REPLACE INTO ledger VALUES ({id}, {revision}, 1.5, REPEAT('x', {other} % 500));"),
            _ => format!("UPDATE {update} WHERE id = {id};"),
        }
    }

    /// It asks MySQL where the row is, because a commit that an outage interrupted may or may not have happened.
    fn change_part(&mut self, session: &mut Session) -> mysql_async::Result<(Kind, String)> {
        let (id, revision) = (self.random.u64(1..=PART_ROWS), self.next_revision());
        let lookups = PARTS.map(|table| format!("EXISTS (SELECT 1 FROM {table} WHERE id = {id})"));
        let found = session.try_sql(&format!("SELECT {}", lookups.join(", ")))?.remove(0);
        let has_row = |at: usize| found[at % PARTS.len()] == "1";
        let insert = |at: usize| format!("INSERT INTO {} VALUES ({id}, {revision});", PARTS[at % PARTS.len()]);
        let delete = |at: usize| format!("DELETE FROM {} WHERE id = {id};", PARTS[at]);

        if let Some(source) = (0..PARTS.len()).find(|&at| has_row(at) && has_row(at + 1)) {
            // The second half of a move across two transactions.
            return Ok((Kind::Move, delete(source)));
        }
        let Some(source) = (0..PARTS.len()).find(|&at| has_row(at)) else {
            let own_table = id as usize;
            return Ok((
                Kind::Plain,
                insert(if self.with_moves { self.random.usize(..PARTS.len()) } else { own_table }),
            ));
        };
        let (from, to) = (PARTS[source], PARTS[(source + 1) % PARTS.len()]);
        Ok(match self.random.u32(..6) {
            0 if self.with_moves => (Kind::Move, insert(source + 1) + &delete(source)),
            1 if self.with_moves => (Kind::Move, delete(source) + &insert(source + 1)),
            // The revision stays, so the document is the same whichever of the two rows it shows.
            2 if self.with_moves => (Kind::Plain, format!("INSERT INTO {to} SELECT * FROM {from} WHERE id = {id};")),
            3 if id > PERMANENT_PART_ROWS => (Kind::Plain, delete(source)),
            _ => (Kind::Plain, format!("UPDATE {from} SET revision = {revision} WHERE id = {id};")),
        })
    }

    fn change_shard(&mut self) -> (Kind, String) {
        let (id, revision, at) = (self.random.u64(1..=SHARD_ROWS), self.next_revision(), self.random.usize(..2));
        let write = format!("REPLACE INTO {} VALUES ({id}, {revision});", SHARDS[at]);
        let delete = format!("DELETE FROM {} WHERE id = {id};", SHARDS[1 - at]);
        match self.random.u32(..6) {
            0 if self.with_moves => (Kind::Move, write + &delete),
            1 if self.with_moves => (Kind::Move, delete + &write),
            2 => (Kind::Plain, delete),
            _ => (Kind::Plain, write),
        }
    }

    /// Cascades are rare, because each one makes binlog2es read `child` again.
    fn change_parent_or_child(&mut self) -> (Kind, String) {
        let (parent, child) = (self.random.u64(1..=PARENT_ROWS), self.random.u64(1..=CHILD_ROWS));
        let revision = self.next_revision();
        let write_parent =
            format!("INSERT INTO parent VALUES ({parent}, {revision}) ON DUPLICATE KEY UPDATE revision = {revision};");
        // Written first, so that the cascade always has a row to change.
        let write_both = format!("{write_parent} REPLACE INTO child VALUES ({child}, {revision}, {parent});");
        let spare = parent + PARENT_ROWS;
        let delete = |id| format!("DELETE FROM parent WHERE id = {id};");
        match self.random.u32(..30) {
            0 => (Kind::Cascade, write_both + &delete(parent)),
            1 => {
                let change_key = format!("UPDATE parent SET id = {spare} WHERE id = {parent};");
                (Kind::Cascade, delete(spare) + &write_both + &change_key)
            }
            _ => (Kind::Plain, write_both),
        }
    }
}

/// The connection was lost, or a shutdown ended the statement.
fn is_outage(error: &mysql_async::Error) -> bool {
    const QUERY_INTERRUPTED: u16 = 1317;
    let was_interrupted = matches!(error, mysql_async::Error::Server(error) if error.code == QUERY_INTERRUPTED);
    error.is_fatal() || was_interrupted || error.to_string().contains("shutdown")
}
