//! The SQL queries that we send to MySQL. None of them writes, or takes more locks than a plain SELECT.

use anyhow::{Context, Result, bail, ensure};
use mysql_async::Row;

pub use super::cascade::Cascade;
use super::position::{Point, file_number};
pub use super::rows::Selected;
use super::schema::{self, Charsets};
use super::session::{Pool, Session, binlog_off, error_code};
pub use super::variables::Variables;
use crate::config::MysqlUrl;
use crate::document::Layout;
use crate::table::TableName;

const UNKNOWN_DATABASE: u16 = 1049;
const NO_SUCH_TABLE: u16 = 1146;
const LOCK_WAIT_TIMEOUT: u16 = 1205;

const CLOCK: &str = "CAST(UNIX_TIMESTAMP(NOW(6)) * 1000000 AS UNSIGNED)";

pub struct Server {
    pub(super) pool: Pool,
    charsets: Charsets,
}

#[derive(Default)]
pub struct LogFiles(pub Vec<(String, u64)>);

impl Server {
    pub fn new(url: MysqlUrl) -> Self {
        Self { pool: Pool::new(url), charsets: Charsets::default() }
    }

    pub fn url(&self) -> &MysqlUrl {
        &self.pool.url
    }

    /// Closes the idle connections, so that the next query reaches the server that has the address now.
    pub fn reconnect(&self) {
        self.pool.forget_idle();
    }

    /// The end of the log.
    pub async fn head(&self) -> Result<Point> {
        head(&mut self.pool.session().await?).await
    }

    /// The server's clock, in microseconds since 1970.
    pub async fn now(&self) -> Result<u64> {
        self.pool.session().await?.one(&format!("SELECT {CLOCK}")).await
    }

    /// [`Self::now`], and whether a crash of the server keeps every transaction that it has logged.
    pub async fn pulse(&self) -> Result<(u64, bool)> {
        let is_durable = "@@global.sync_binlog = 1 AND @@global.innodb_flush_log_at_trx_commit = 1";
        self.pool.session().await?.one(&format!("SELECT {CLOCK}, {is_durable}")).await
    }

    pub async fn log_files(&self) -> Result<LogFiles> {
        let rows = self.pool.session().await?.rows("SHOW BINARY LOGS").await?;
        Ok(LogFiles(rows.iter().map(file_and_offset).collect::<Result<_>>()?))
    }

    /// Whether the server replicates from another and leaves those changes out of its own log.
    pub async fn hides_replicated_changes(&self, variables: &Variables) -> Result<bool> {
        if variables.get("log_slave_updates") == "ON" || variables.get("log_replica_updates") == "ON" {
            return Ok(false);
        }
        let running = "SHOW GLOBAL STATUS LIKE 'Slave_running'";
        let mut session = self.pool.session().await?;
        Ok(match session.identity.mariadb {
            // MariaDB keeps the replica's status behind a further grant.
            true => session.query::<(String, String)>(running).await?.iter().any(|(_, value)| value == "ON"),
            false if session.identity.version < (8, 0, 22) => !session.rows("SHOW SLAVE STATUS").await?.is_empty(),
            false => !session.rows("SHOW REPLICA STATUS").await?.is_empty(),
        })
    }

    /// Whether the server's `binlog-do-db` and `binlog-ignore-db` let the database's rows into the log.
    pub async fn logs(&self, database: &str) -> Result<bool> {
        let status = log_status(&mut self.pool.session().await?).await?;
        let [only, never] =
            [2, 3].map(|column| status.get_opt::<String, _>(column).and_then(Result::ok).unwrap_or_default());
        let names_it = |list: &str| list.split(',').any(|name| name == database);
        Ok(if only.is_empty() { !names_it(&never) } else { names_it(&only) })
    }

    pub async fn tables(&self) -> Result<Vec<TableName>> {
        let sql = "SELECT table_schema, table_name FROM information_schema.tables \
                   WHERE table_type IN ('BASE TABLE', 'SYSTEM VERSIONED') ORDER BY 1, 2";
        let names: Vec<(String, String)> = self.pool.session().await?.query(sql).await?;
        Ok(names.into_iter().map(|(database, table)| TableName::new(database, table)).collect())
    }

    /// The table's layout, and a point of the log at which it holds.
    ///
    /// DDL is logged before the dictionary shows it, but keeps its metadata lock until then. So under the lock that
    /// any SELECT takes, the dictionary and the log agree.
    ///
    /// It waits a second for that lock, and then fails with an error for which [`is_lock_timeout`] holds.
    pub async fn layout(&self, table: &TableName) -> Result<(Option<Layout>, Point)> {
        let mut session = self.pool.session().await?;
        session.begin().await?;
        let before = head(&mut session).await?;
        let found = match session.rows(&format!("SELECT * FROM {} LIMIT 0", table.quoted())).await {
            Ok(_) => Ok((schema::load(&mut session, table).await?, head(&mut session).await?)),
            Err(error) if matches!(error_code(&error), Some(UNKNOWN_DATABASE | NO_SUCH_TABLE)) => Ok((None, before)),
            Err(error) if error_code(&error).is_some() => Err(error),
            Err(error) => return Err(error),
        };
        session.commit().await?;
        let (mut layout, point) = found?;
        if let Some(layout) = &mut layout {
            self.charsets.fill(&mut session, layout).await?;
        }
        Ok((layout, point))
    }

    /// The table's present layout, even under LOCK TABLES. It is not tied to a point of the log.
    pub async fn layout_without_lock(&self, table: &TableName) -> Result<Option<Layout>> {
        let mut session = self.pool.session().await?;
        let mut layout = schema::load_without_lock(&mut session, table).await?;
        if let Some(layout) = &mut layout {
            self.charsets.fill(&mut session, layout).await?;
        }
        Ok(layout)
    }

    /// As [`Self::layout`], which also shows a missing grant, but a locked table does not make it fail.
    pub async fn present_layout(&self, table: &TableName) -> Result<Option<Layout>> {
        match self.layout(table).await {
            Err(error) if is_lock_timeout(&error) => self.layout_without_lock(table).await,
            found => Ok(found?.0),
        }
    }

    /// Adds the charsets, which a stored layout leaves out.
    pub async fn revive(&self, layout: &mut Layout) -> Result<()> {
        self.charsets.fill(&mut self.pool.session().await?, layout).await
    }

    /// Fails, and closes the connections, if the session has reached another server than this one.
    pub(super) fn require_server(&self, session: &mut Session<'_>, server: &str) -> Result<()> {
        if *session.identity.server != *server {
            self.reconnect();
            session.take()?;
            bail!("another server has taken MySQL's address");
        }
        Ok(())
    }
}

/// Whether a query gave up because another connection holds a lock on the table.
pub fn is_lock_timeout(error: &anyhow::Error) -> bool {
    error_code(error) == Some(LOCK_WAIT_TIMEOUT)
}

async fn log_status(session: &mut Session<'_>) -> Result<Row> {
    let renamed = !session.identity.mariadb && session.identity.version >= (8, 2, 0);
    let mut rows = session.rows(if renamed { "SHOW BINARY LOG STATUS" } else { "SHOW MASTER STATUS" }).await?;
    Ok(rows.pop().ok_or_else(binlog_off)?)
}

pub(super) async fn head(session: &mut Session<'_>) -> Result<Point> {
    let (file, offset) = file_and_offset(&log_status(session).await?)?;
    Ok(Point { server: session.identity.server.clone(), file: file.into(), offset })
}

fn file_and_offset(row: &Row) -> Result<(String, u64)> {
    let cells = row.get_opt(0).and_then(Result::ok).zip(row.get_opt(1).and_then(Result::ok));
    cells.context("MySQL gave an unexpected description of its binlog")
}

impl LogFiles {
    /// The bytes of log between two points.
    pub fn distance(&self, from: &Point, to: &Point) -> u64 {
        let between = file_number(&from.file)..file_number(&to.file);
        let whole = self.0.iter().filter(|(file, _)| between.contains(&file_number(file)));
        (whole.map(|(_, size)| size).sum::<u64>() + to.offset).saturating_sub(from.offset)
    }

    /// How many files would be purged before the point's own.
    pub fn count_before(&self, point: &Point) -> u64 {
        self.0.iter().filter(|(file, _)| file_number(file) < file_number(&point.file)).count() as u64
    }

    pub fn size_of(&self, file: &str) -> Option<u64> {
        self.0.iter().find(|(name, _)| name == file).map(|&(_, size)| size)
    }

    pub fn oldest(&self) -> Result<&str> {
        ensure!(!self.0.is_empty(), binlog_off());
        Ok(&self.0[0].0)
    }
}
