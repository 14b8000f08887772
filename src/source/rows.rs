//! Reads a table's rows with SELECT, as documents.

use std::ops::Bound;
use std::time::Duration;

use anyhow::{Result, ensure};
use mysql_async::prelude::{Protocol, Queryable};
use mysql_async::{QueryResult, Value};
use tokio::time::timeout;

use super::position::Point;
use super::server::{Server, head};
use super::session::{BusyConn, CLIENT_ZONE};
use crate::document::{Change, Key, Plan};
use crate::fault::Fault;

const ROW_TIMEOUT: Duration = Duration::from_secs(60);
/// How much of an unwanted result is read to keep its connection. Past this, a new connection costs less.
const MAX_DISCARDED_BYTES: usize = 256 << 10;
const KEYS_IN_A_UNION: usize = 200;
const TOO_MANY_PREPARED_STATEMENTS: u16 = 1461;

/// Rows as documents, in the order in which MySQL gave them.
pub struct Selected {
    pub changes: Vec<Change>,
    pub bytes: usize,
    /// False if rows were left out to stay within the byte limit.
    pub whole: bool,
    /// The end of the log after the read: nothing later is in the rows.
    pub head: Point,
}

impl Server {
    /// Runs one of the plan's statements. It waits a second for the table's metadata lock, as [`Self::layout`] does.
    pub async fn select(&self, plan: &Plan, query: (String, Vec<Value>), most_bytes: usize) -> Result<Selected> {
        let mut session = self.pool.session().await?;
        check_packet_size(plan, &query, session.identity.max_packet_bytes)?;
        if plan.reads_in_client_zone() {
            session.rows(&format!("SET time_zone = {CLIENT_ZONE}")).await?;
        }
        let mut conn = session.take()?;
        let mut reader = RowReader { plan, most_bytes, changes: Vec::new(), bytes: 0, whole: true };
        let is_drained = reader.run(&mut conn, query).await.map_err(|error| match error.downcast() {
            Ok(error) => session.explain(error),
            Err(error) => error,
        })?;
        if is_drained {
            session.put_back(conn);
            if plan.reads_in_client_zone() {
                session.rows("SET time_zone = '+00:00'").await?;
            }
        } else {
            let server = session.identity.server.clone();
            drop((conn, session));
            session = self.pool.session().await?;
            self.require_server(&mut session, &server)?;
        }
        let RowReader { changes, bytes, whole, .. } = reader;
        Ok(Selected { changes, bytes, whole, head: head(&mut session).await? })
    }

    /// Those of the keys that lie between the two bounds in the table's order, whether or not they have rows.
    pub async fn keys_in_range(
        &self,
        plan: &Plan,
        keys: &[Key],
        from: Bound<&str>,
        to: Bound<&str>,
    ) -> Result<Vec<Key>> {
        let mut inside = Vec::new();
        for keys in keys.chunks(KEYS_IN_A_UNION) {
            let Some(statement) = plan.select_in_range(keys, from, to)? else { continue };
            let places: Vec<usize> = self.pool.session().await?.query(&statement).await?;
            inside.extend(places.into_iter().filter_map(|place| keys.get(place).cloned()));
        }
        Ok(inside)
    }
}

/// No session can raise this limit, and MySQL answers a larger packet by closing the connection.
fn check_packet_size(plan: &Plan, (sql, parameters): &(String, Vec<Value>), limit: u64) -> Result<()> {
    // Each parameter also has its type and a NULL flag.
    let bytes = parameters.iter().map(|value| value.bin_len() + 3).sum::<u64>().max(sql.len() as u64);
    ensure!(
        bytes < limit,
        Fault::new(
            format!(
                "a query for rows of {} takes {bytes} bytes, and max_allowed_packet is {limit}",
                plan.layout().name
            ),
            "SET GLOBAL max_allowed_packet = 67108864, then restart binlog2es",
        )
    );
    Ok(())
}

/// Turns the rows of one SELECT into documents, up to a limit of bytes.
struct RowReader<'a> {
    plan: &'a Plan,
    most_bytes: usize,
    changes: Vec<Change>,
    bytes: usize,
    whole: bool,
}

impl RowReader<'_> {
    /// Returns whether the result was read to its end. If not, the connection cannot be used again.
    async fn run(&mut self, conn: &mut BusyConn, (sql, parameters): (String, Vec<Value>)) -> Result<bool> {
        match timeout(ROW_TIMEOUT, conn.prep(sql.as_str())).await? {
            // The limit is for the whole server, and no session can raise it.
            Err(mysql_async::Error::Server(refusal)) if refusal.code == TOO_MANY_PREPARED_STATEMENTS => {
                let text = self.plan.unprepared(&sql, &parameters);
                self.read(timeout(ROW_TIMEOUT, conn.query_iter(text)).await??, true).await
            }
            statement => self.read(timeout(ROW_TIMEOUT, conn.exec_iter(statement?, parameters)).await??, false).await,
        }
    }

    async fn read(&mut self, mut rows: QueryResult<'_, '_, impl Protocol>, is_text: bool) -> Result<bool> {
        let (mut discarded_bytes, mut scratch) = (0, Vec::new());
        while let Some(mut row) = timeout(ROW_TIMEOUT, rows.next()).await?? {
            self.whole &= self.bytes < self.most_bytes;
            if self.whole {
                if is_text {
                    self.plan.parse_text_row(&mut row);
                }
                let change = self.plan.read_row(row, &mut scratch)?;
                self.bytes += size_of::<Change>() + change.row.as_ref().map_or(0, |row| row.size());
                self.changes.push(change);
            } else {
                discarded_bytes += row.unwrap().iter().map(Value::bin_len).sum::<u64>() as usize;
                if discarded_bytes > MAX_DISCARDED_BYTES {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}
