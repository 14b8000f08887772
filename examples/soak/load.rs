//! A writer whose every change raises a row's revision, and a reader that holds the index to that order.

use std::thread::sleep;
use std::time::Duration;

use serde_json::json;

use test_support::ledger::Ledger;
use test_support::{Cluster, MySql, Session};

pub const ROWS: u64 = 5000;
/// Half of the writes go to the first rows, and the reader watches those.
const HOT_ROWS: u64 = 100;

pub struct Writer {
    mysql: MySql,
    database: String,
    session: Option<Session>,
    random: fastrand::Rng,
    /// One counter for all rows, so that a row that is deleted and inserted again also moves on.
    revision: u64,
    pub commits: u64,
}

impl Writer {
    pub fn new(ledger: &Ledger, random: fastrand::Rng) -> Self {
        let (mysql, database) = (ledger.mysql.clone(), ledger.name.clone());
        Self { mysql, database, session: None, random, revision: 0, commits: 0 }
    }

    /// One transaction. While MySQL is down it only tries to connect.
    pub fn write(&mut self) {
        sleep(Duration::from_millis(20));
        let Some(mut session) = self.session.take().or_else(|| self.mysql.try_session(Some(&self.database)).ok())
        else {
            return;
        };
        let statements: String = (0..self.random.u32(1..=4)).map(|_| self.statement()).collect();
        let is_kept = self.random.u32(..20) > 0;
        match session.try_sql(&format!("BEGIN; {statements} {}", if is_kept { "COMMIT" } else { "ROLLBACK" })) {
            Ok(_) => {
                self.commits += u64::from(is_kept);
                self.session = Some(session);
            }
            Err(error) => assert!(error.is_fatal() || error.to_string().contains("shutdown"), "{error}"),
        }
    }

    fn statement(&mut self) -> String {
        self.revision += 1;
        let (revision, rows) = (self.revision, if self.random.bool() { HOT_ROWS } else { ROWS });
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
}

pub struct Reader {
    cluster: Cluster,
    index: String,
    /// For each hot row: the newest revision seen, and whether it has been seen deleted since.
    newest: Vec<(u64, bool)>,
    pub advances: u64,
}

impl Reader {
    pub fn new(ledger: &Ledger) -> Self {
        let newest = vec![(0, false); HOT_ROWS as usize];
        Self { cluster: ledger.cluster.clone(), index: ledger.index.clone(), newest, advances: 0 }
    }

    pub fn read(&mut self) {
        sleep(Duration::from_millis(100));
        let ids = json!({"ids": (1..=HOT_ROWS).map(|id| id.to_string()).collect::<Vec<_>>()});
        let reply = self.cluster.try_request("POST", &format!("/{}/_mget", self.index), ids.to_string());
        let Some(reply) = reply.ok().filter(|reply| reply.status == 200) else { return };
        for (document, (newest, is_deleted)) in reply.json()["docs"].as_array().unwrap().iter().zip(&mut self.newest) {
            let Some(revision) = document["_source"]["revision"].as_u64() else {
                // A shard that is starting gives an error instead.
                *is_deleted |= document["found"] == false;
                continue;
            };
            let least = *newest + u64::from(*is_deleted);
            assert!(revision >= least, "went back from revision {newest} (deleted since: {is_deleted}): {document}");
            self.advances += u64::from(revision > *newest);
            (*newest, *is_deleted) = (revision, false);
        }
    }
}
