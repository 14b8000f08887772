//! SQL connections: how they are opened, timed and reused.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use mysql_async::prelude::{FromRow, Queryable};
use mysql_async::{Conn, DriverError, Error, IoError, OptsBuilder, Row, SslOpts, Value};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::config::{MysqlUrl, SslMode};
use crate::fault::{Fault, Side};
use crate::table::{TableName, quote_identifier};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const QUERY_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_SESSIONS: usize = 8;
/// The largest packet that MySQL sends.
pub const MAX_PACKET: usize = 1 << 30;

/// A session inherits the global variables and whatever `init_connect` sets. This replaces each setting that could
/// refuse one of our queries, cut its result short, change its values or keep a lock. The SQL modes that stay decide
/// the values of virtual columns.
const SETUP: &str = "SET NAMES utf8mb4; \
    SET @binlog2es_zone = NULLIF(@@session.time_zone, @@global.time_zone); \
    SET SESSION time_zone = '+00:00', \
      sql_mode = CONCAT_WS(',', \
        IF(FIND_IN_SET('NO_UNSIGNED_SUBTRACTION', @@sql_mode), 'NO_UNSIGNED_SUBTRACTION', NULL), \
        IF(FIND_IN_SET('TIME_TRUNCATE_FRACTIONAL', @@sql_mode), 'TIME_TRUNCATE_FRACTIONAL', NULL), \
        IF(FIND_IN_SET('TIME_ROUND_FRACTIONAL', @@sql_mode), 'TIME_ROUND_FRACTIONAL', NULL)), \
      completion_type = 'NO_CHAIN', sql_auto_is_null = 0, sql_quote_show_create = 1, sql_buffer_result = 0, \
      sql_safe_updates = 0, sql_select_limit = 18446744073709551615, \
      max_join_size = 18446744073709551615, sql_big_selects = 1, \
      max_sort_length = 32768, sort_buffer_size = 4194304, \
      lock_wait_timeout = 1, net_write_timeout = 5, net_read_timeout = 30, wait_timeout = 28800 \
      /*!50709 , max_execution_time = 0, range_optimizer_max_mem_size = 0, timestamp = DEFAULT */ \
      /*M! , max_statement_time = 0, max_session_mem_used = 9223372036854775807, system_versioning_asof = DEFAULT, \
        idle_transaction_timeout = 0, idle_readonly_transaction_timeout = 0 */; \
    ROLLBACK; SET SESSION autocommit = 1; \
    SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED, READ ONLY";

/// The time zone that an ordinary client has: the one that `init_connect` set, or else the global one.
pub const CLIENT_ZONE: &str = "COALESCE(@binlog2es_zone, @@global.time_zone)";

/// The server that one connection reached. After a failover, older connections may still reach another server.
#[derive(Debug, Clone)]
pub struct Identity {
    pub server: Arc<str>,
    pub mariadb: bool,
    pub version: (u16, u16, u16),
    pub encrypted: bool,
    pub max_packet_bytes: u64,
    /// As a GRANT names it.
    pub account: Arc<str>,
}

/// A connection with a query under way. If it is dropped, its socket is closed at once. A bare [`Conn`] would first
/// read the rest of the result, and MySQL would keep the table's metadata lock until then.
pub struct BusyConn(Option<Conn>);

impl Drop for BusyConn {
    fn drop(&mut self) {
        // The library reads on only if it is dropped inside a runtime.
        if let Some(conn) = self.0.take() {
            let _ = std::thread::Builder::new().spawn(move || drop(conn));
        }
    }
}

impl Deref for BusyConn {
    type Target = Conn;

    fn deref(&self) -> &Conn {
        self.0.as_ref().expect("it is taken only when the wrapper goes")
    }
}

impl DerefMut for BusyConn {
    fn deref_mut(&mut self) -> &mut Conn {
        self.0.as_mut().expect("it is taken only when the wrapper goes")
    }
}

pub struct Pool {
    pub url: MysqlUrl,
    idle: Mutex<Vec<(Conn, Identity)>>,
    permits: Semaphore,
}

/// A borrowed connection. It goes back to the pool only if it is intact and outside a transaction.
pub struct Session<'a> {
    pool: &'a Pool,
    conn: Option<Conn>,
    pub identity: Identity,
    in_transaction: bool,
    _permit: SemaphorePermit<'a>,
}

impl Pool {
    pub fn new(url: MysqlUrl) -> Self {
        Self { url, idle: Mutex::default(), permits: Semaphore::new(MAX_SESSIONS) }
    }

    pub async fn session(&self) -> Result<Session<'_>> {
        let _permit = self.permits.acquire().await?;
        let idle = self.idle.lock().pop();
        let (conn, identity) = match idle {
            Some(idle) => idle,
            None => self.connect().await?,
        };
        Ok(Session { pool: self, conn: Some(conn), identity, in_transaction: false, _permit })
    }

    pub fn forget_idle(&self) {
        self.idle.lock().clear();
    }

    pub async fn connect(&self) -> Result<(Conn, Identity)> {
        let silent = || Error::Io(IoError::Io(std::io::ErrorKind::TimedOut.into()));
        let opened = timeout(CONNECT_TIMEOUT, self.open()).await.unwrap_or_else(|_| Err(silent()));
        opened.map_err(|error| self.explain(error))
    }

    async fn open(&self) -> Result<(Conn, Identity), Error> {
        let mut encrypted = !matches!(self.url.ssl_mode, SslMode::Disabled | SslMode::IfDemanded);
        let mut conn = match Conn::new(self.options(encrypted)).await {
            Err(Error::Driver(DriverError::NoClientSslFlagFromServer)) if self.url.ssl_mode == SslMode::Preferred => {
                encrypted = false;
                Conn::new(self.options(false)).await?
            }
            // An account with REQUIRE SSL is refused as if its password were wrong.
            Err(Error::Server(refusal))
                if self.url.ssl_mode == SslMode::IfDemanded && [1045, 3159].contains(&refusal.code) =>
            {
                encrypted = true;
                Conn::new(self.options(true)).await.map_err(|error| match error {
                    Error::Server(_) => error,
                    _ => Error::Server(refusal),
                })?
            }
            conn => conn?,
        };
        conn.query_drop(SETUP).await?;
        let about: Option<(String, String, u64)> =
            conn.query_first("SELECT VERSION(), CURRENT_USER(), @@max_allowed_packet").await?;
        let (version, account, max_packet_bytes) = about.unwrap_or_default();
        let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
        let account = format!("{}@{}", quote_identifier(user), quote_identifier(host)).into();
        let mariadb = version.contains("MariaDB");
        let server: String = conn.query_first(server_id_query(mariadb)).await?.unwrap_or_default();
        let identity = Identity {
            server: server.into(),
            mariadb,
            version: conn.server_version(),
            encrypted,
            max_packet_bytes,
            account,
        };
        Ok((conn, identity))
    }

    fn options(&self, encrypted: bool) -> OptsBuilder {
        let url = &self.url;
        let tls = SslOpts::default()
            .with_root_certs(url.ssl_ca.iter().map(|path| path.clone().into()).collect())
            .with_disable_built_in_roots(url.ssl_ca.is_some())
            .with_danger_accept_invalid_certs(!url.ssl_mode.verifies_authority())
            .with_danger_skip_domain_validation(!url.ssl_mode.verifies_host());
        OptsBuilder::default()
            .ip_or_hostname(&url.host)
            .tcp_port(url.port)
            .user(Some(&url.user))
            .pass(Some(url.password.expose()))
            .prefer_socket(false)
            .max_allowed_packet(Some(MAX_PACKET))
            // Only so that the library does not query it, before the session's limits are lifted.
            .wait_timeout(Some(28_800))
            .ssl_opts(encrypted.then_some(tls))
    }

    fn explain(&self, error: Error) -> anyhow::Error {
        let url = &self.url;
        let fault = |remedy: &str| Fault::new(format!("cannot connect to MySQL at {url}: {error}"), remedy);
        match &error {
            Error::Server(refusal) if refusal.code == 3159 => fault("add ?ssl-mode=REQUIRED to --mysql").into(),
            Error::Server(refusal) if [1045, 1130, 1698, 1862, 3118].contains(&refusal.code) => {
                fault("check the user and the password in --mysql, that the account may log in from this host, and whether it needs ssl-mode=REQUIRED")
                    .into()
            }
            Error::Driver(DriverError::NoClientSslFlagFromServer) => {
                fault("turn TLS on in the server, or lower ssl-mode in --mysql").into()
            }
            // A handshake that was cut may mention the certificate too, even if the mode does not verify it.
            Error::Io(IoError::Tls(tls)) if tls.to_string().contains("certificate verify failed") => {
                fault("give the CA that signed the server's certificate as ssl-ca, and a host that it names").into()
            }
            _ => fault("check the host and the port in --mysql, and that the server is running").outage(Side::Source).into(),
        }
    }
}

impl Session<'_> {
    /// Takes the connection out. Call [`Self::put_back`] if it can be used again.
    pub fn take(&mut self) -> Result<BusyConn> {
        Ok(BusyConn(Some(self.conn.take().context("the connection to MySQL was lost")?)))
    }

    pub fn put_back(&mut self, mut conn: BusyConn) {
        self.conn = conn.0.take();
    }

    /// A transaction holds metadata locks, and the user's DDL waits for those. So the server is told to close the
    /// connection if it stays silent for a few seconds. `net_write_timeout` does the same during a SELECT.
    pub async fn begin(&mut self) -> Result<()> {
        self.in_transaction = true;
        self.rows("SET wait_timeout = 5").await?;
        self.rows("BEGIN").await.map(drop)
    }

    pub async fn commit(&mut self) -> Result<()> {
        self.rows("COMMIT").await?;
        self.rows("SET wait_timeout = 28800").await?;
        self.in_transaction = false;
        Ok(())
    }

    pub async fn rows(&mut self, sql: &str) -> Result<Vec<Row>> {
        let mut conn = self.take()?;
        let answer = timeout(QUERY_TIMEOUT, conn.query(sql)).await;
        match answer {
            Ok(Ok(_) | Err(Error::Server(_))) => self.put_back(conn),
            // Whatever broke this connection has probably broken the idle ones too.
            _ => self.pool.forget_idle(),
        }
        answer.context("MySQL does not answer")?.map_err(|error| self.explain(error))
    }

    pub async fn query<T: FromRow>(&mut self, sql: &str) -> Result<Vec<T>> {
        let rows = self.rows(sql).await?.into_iter().map(T::from_row_opt);
        rows.collect::<Result<_, _>>().ok().with_context(|| format!("MySQL gave an unexpected answer to {sql}"))
    }

    pub async fn one<T: FromRow>(&mut self, sql: &str) -> Result<T> {
        self.query(sql).await?.pop().with_context(|| format!("MySQL gave no answer to {sql}"))
    }

    pub fn explain(&self, error: Error) -> anyhow::Error {
        match &error {
            Error::Server(refusal) if [1044, 1142, 1143, 1227].contains(&refusal.code) => {
                missing_grant(&self.identity.account, &refusal.message).into()
            }
            Error::Server(refusal) if refusal.code == 1381 => binlog_off().into(),
            _ => anyhow::Error::new(error).context("a query to MySQL failed"),
        }
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if let Some(conn) = self.conn.take().filter(|_| !self.in_transaction) {
            self.pool.idle.lock().push((conn, self.identity.clone()));
        }
    }
}

/// Gives [`Identity::server`]. The limit overrides an inherited `sql_select_limit`.
pub fn server_id_query(mariadb: bool) -> &'static str {
    if mariadb { "SELECT CONCAT(@@server_id) LIMIT 1" } else { "SELECT @@server_uuid LIMIT 1" }
}

/// The number of the error, if the server refused the query.
pub fn error_code(error: &anyhow::Error) -> Option<u16> {
    if let Some(Error::Server(refusal)) = error.downcast_ref() { Some(refusal.code) } else { None }
}

pub fn literal(text: &str) -> String {
    Value::from(text).as_sql(false)
}

/// A query for one table's rows in a view of `information_schema`.
pub fn about_table(select_list: &str, view: &str, table: &TableName) -> String {
    let (database, table) = (literal(&table.database), literal(&table.table));
    format!(
        "SELECT {select_list} FROM information_schema.{view} WHERE table_schema = {database} AND table_name = {table}"
    )
}

pub fn missing_grant(account: &str, refusal: &str) -> Fault {
    Fault::new(
        format!("the account lacks a grant: {refusal}"),
        format!("GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {account}"),
    )
}

pub fn binlog_off() -> Fault {
    Fault::new("the server's binlog is off", "start it with log_bin on and binlog_format=ROW")
}
