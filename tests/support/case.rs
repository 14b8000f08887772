//! One test's own database, account and indices, all under one random name and removed at the end.

use super::cluster::{Hit, LEASES};
use super::oracle::{self, ExpectedRow};
use super::{Binlog2es, Cluster, Documents, MySql, MySqlOptions, MySqlServer, Session, shared};

pub const BILLING: [&str; 2] = ["billing_event", "billing_result"];

/// In the account's URL, so that a test can look for it where it must not be.
pub const PASSWORD: &str = "Never-print-th1s";

pub struct Case {
    /// Of the database and the account, and the start of every index's name.
    pub name: String,
    pub mysql: MySql,
    pub cluster: Cluster,
}

impl Default for Case {
    fn default() -> Self {
        Self::new()
    }
}

impl Case {
    /// On the shared servers.
    pub fn new() -> Self {
        Self::on(&shared::mysql())
    }

    /// On a private MySQL and the shared cluster.
    pub fn on(mysql: &MySql) -> Self {
        Self::between(mysql, &shared::cluster())
    }

    /// On a MySQL of its own.
    pub fn private(options: MySqlOptions) -> HostedCase {
        let server = options.start();
        HostedCase { case: Self::on(&server), server: Some(server) }
    }

    /// For a feature that some servers lack: on the shared one if it is `able`, else on one of this version.
    pub fn needing(able: impl Fn(&MySql) -> bool, version: &str) -> HostedCase {
        if able(&shared::mysql()) {
            HostedCase { case: Self::new(), server: None }
        } else {
            Self::private(MySqlOptions::default().version(version))
        }
    }

    pub fn between(mysql: &MySql, cluster: &Cluster) -> Self {
        Self::named(&format!("b2e{:010x}", fastrand::u64(..1 << 40)), mysql, cluster)
    }

    pub fn named(name: &str, mysql: &MySql, cluster: &Cluster) -> Self {
        mysql.sql(&format!("CREATE DATABASE {name} CHARSET utf8mb4"));
        let case = Self { name: name.into(), mysql: mysql.clone(), cluster: cluster.clone() };
        case.create_account(mysql);
        case
    }

    pub fn create_account(&self, mysql: &MySql) {
        let migration = include_str!("../../migrations/003_account.sql");
        mysql
            .session()
            .script(&migration.replace("'binlog2es'", &format!("'{}'", self.name)).replace("change-me", PASSWORD));
    }

    /// The two billing tables, empty, and the procedures `generate`, `recalculate` and `trickle`.
    pub fn load_billing(&self) {
        let mut session = self.session();
        session.script(include_str!("../../migrations/001_billing_event.sql"));
        session.script(include_str!("../../migrations/002_billing_result.sql"));
        session.script(include_str!("../../fixtures/workloads.sql"));
    }

    #[track_caller]
    pub fn session(&self) -> Session {
        self.mysql.try_session(Some(&self.name)).expect("cannot connect to MySQL")
    }

    /// Runs statements on a connection of their own.
    #[track_caller]
    pub fn sql(&self, statements: &str) {
        self.session().sql(statements);
    }

    #[track_caller]
    pub fn value(&self, query: &str) -> String {
        self.session().value(query)
    }

    /// The end of the binlog that binlog2es reads.
    pub fn position(&self) -> String {
        self.mysql.source().position()
    }

    /// The least-privilege account's URL.
    pub fn url(&self) -> String {
        let source = self.mysql.source();
        format!("mysql://{0}:{PASSWORD}@{1}:{2}/{0}", self.name, source.url.host_str().unwrap(), source.port())
    }

    /// The same through another port of loopback, such as a proxy's.
    pub fn url_at(&self, port: u16) -> String {
        format!("mysql://{0}:{PASSWORD}@127.0.0.1:{port}/{0}", self.name)
    }

    /// A name that no other test uses, for an index or for a table that is followed without a rule.
    pub fn index(&self, table: &str) -> String {
        format!("{}_{}", self.name, table.to_lowercase())
    }

    /// The binary with a new state folder and no table named yet.
    pub fn binlog2es(&self) -> Binlog2es {
        Binlog2es::new(&self.mysql, &self.url(), &self.cluster.url)
    }

    /// The binary with a new state folder and a rule that sends each table to `self.index(table)`.
    pub fn follow(&self, tables: &[&str]) -> Binlog2es {
        tables.iter().fold(self.binlog2es(), |binary, table| binary.rule(table, &self.index(table), ""))
    }

    /// For a test that reshapes the rows as a rule would.
    pub fn expected_rows(&self, table: &str, condition: &str) -> Vec<ExpectedRow> {
        oracle::rows(self.session(), table, condition)
    }

    pub fn expected(&self, table: &str) -> Documents {
        oracle::documents(self.expected_rows(table, "TRUE"))
    }

    pub fn compare(&self, expected: &Documents, index: &str) -> Result<(), String> {
        oracle::compare(expected, &self.cluster.try_hits(index)?).map_err(|faults| format!("{index}: {faults}"))
    }

    #[track_caller]
    pub fn assert_documents(&self, expected: &Documents, index: &str) {
        if let Err(faults) = self.compare(expected, index) {
            panic!("{faults}");
        }
    }

    /// A search finds exactly the table's rows. There is no refresh: being searchable is part of the promise.
    #[track_caller]
    pub fn assert_equal(&self, table: &str, index: &str) {
        self.assert_documents(&self.expected(table), index);
    }

    /// `assert_equal` for tables given to `follow`.
    #[track_caller]
    pub fn assert_followed(&self, tables: &[&str]) {
        for table in tables {
            self.assert_equal(table, &self.index(table));
        }
    }

    /// The lease documents that name one of the case's indices.
    pub fn leases(&self) -> Vec<Hit> {
        self.cluster.refresh(LEASES);
        self.cluster.hits(LEASES).into_iter().filter(|lease| lease.source.get().contains(&self.name)).collect()
    }

    /// Does nothing if the cluster is gone.
    pub fn delete_indices(&self) {
        for indices in self.cluster.try_indices(&format!("{}*", self.name)).unwrap_or_default().chunks(50) {
            let _ = self.cluster.try_request("DELETE", &format!("/{}", indices.join(",")), "");
        }
    }
}

impl Drop for Case {
    /// Either server may be a private one that is already gone.
    fn drop(&mut self) {
        let name = &self.name;
        self.delete_indices();
        if let Ok(mut session) = self.mysql.try_session(None) {
            // A failed test can leave a prepared transaction that holds its tables.
            let patience = "SET lock_wait_timeout = 5, innodb_lock_wait_timeout = 5";
            let _ = session.try_sql(&format!("{patience}; DROP USER IF EXISTS {name}; DROP DATABASE {name}"));
        }
    }
}

/// A case together with the server that was started for it.
pub struct HostedCase {
    // Killed first, which saves dropping the database.
    server: Option<MySqlServer>,
    case: Case,
}

impl HostedCase {
    pub fn server(&mut self) -> &mut MySqlServer {
        self.server.as_mut().expect("the case is on the shared server")
    }
}

impl std::ops::Deref for HostedCase {
    type Target = Case;

    fn deref(&self) -> &Case {
        &self.case
    }
}
