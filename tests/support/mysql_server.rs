//! A private MySQL or MariaDB server on loopback.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use tempfile::TempDir;

use super::process::{self, Process};
use super::{Certificates, MySql, free_port, install, scratch, setting};

#[derive(Clone)]
pub struct MySqlOptions {
    /// A version of conda-forge's `mysql-server`, or `mariadb` for the system's.
    pub version: String,
    /// MariaDB always has them.
    pub gtids: bool,
    /// For mysqld's command line, where they override the harness's own.
    pub extra: Vec<String>,
    pub port: u16,
}

impl Default for MySqlOptions {
    fn default() -> Self {
        let version = setting("TEST_MYSQL_VERSION").unwrap_or("8.4.2".into());
        Self { version, gtids: setting("TEST_GTIDS").is_some(), extra: Vec::new(), port: free_port() }
    }
}

impl MySqlOptions {
    pub fn version(self, version: &str) -> Self {
        Self { version: version.into(), ..self }
    }

    pub fn gtids(self, gtids: bool) -> Self {
        Self { gtids, ..self }
    }

    pub fn port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    pub fn with(mut self, extra: impl IntoIterator<Item = impl ToString>) -> Self {
        self.extra.extend(extra.into_iter().map(|option| option.to_string()));
        self
    }

    pub fn start(self) -> MySqlServer {
        let folder = scratch();
        process::copy_folder(&self.template(), &folder.path().join("data"));
        let certificates = self.is_mariadb().then(|| Certificates::issue("127.0.0.1"));
        let mut server = MySqlServer { client: self.client(), options: self, certificates, process: None, folder };
        server.start();
        server
    }

    pub fn is_mariadb(&self) -> bool {
        self.version == "mariadb"
    }

    fn client(&self) -> MySql {
        MySql::at(&format!("mysql://root@127.0.0.1:{}", self.port))
    }

    /// Only InnoDB's file sizes and syncing differ from stock here, and binlog2es can see neither.
    fn command(&self, mariadb_program: &str, data: &Path) -> Command {
        let (program, redo) = if self.is_mariadb() {
            let missing =
                "MariaDB is not installed. On Debian: apt-get install mariadb-server-core mariadb-client-core";
            (install::program(mariadb_program).expect(missing), "--innodb-log-file-size=32M")
        } else {
            (install::conda("mysql-server", &self.version, &[]).join("bin/mysqld"), "--innodb-redo-log-capacity=32M")
        };
        let mut command = Command::new(program);
        command
            .args(["--no-defaults", redo, "--innodb-flush-method=nosync"])
            .arg(format!("--datadir={}", data.display()));
        command.args(nix::unistd::geteuid().is_root().then_some("--user=root"));
        command
    }

    fn template(&self) -> PathBuf {
        install::cached(&format!("data-{}", self.version), |data| {
            let mut initialize = self.command("mariadb-install-db", data);
            if self.is_mariadb() {
                initialize.args(["--auth-root-authentication-method=normal", "--skip-test-db", "--skip-name-resolve"]);
            } else {
                initialize.arg("--initialize-insecure");
            }
            process::run(initialize);
            // Each copy then makes its own server_uuid.
            let _ = fs::remove_file(data.join("auto.cnf"));
        })
    }
}

/// Killed and removed when dropped.
pub struct MySqlServer {
    /// A change takes effect at the next start.
    pub options: MySqlOptions,
    client: MySql,
    /// For MariaDB. MySQL makes its own.
    certificates: Option<Certificates>,
    process: Option<Process>,
    folder: TempDir,
}

impl MySqlServer {
    /// The version and GTID mode that the environment names, with these options added.
    pub fn with(extra: &[&str]) -> Self {
        MySqlOptions::default().with(extra).start()
    }

    /// A new server of the same kind that replicates this one.
    pub fn start_replica(&self, extra: &[&str]) -> Self {
        let replica = self.options.clone().port(free_port()).with(extra).start();
        replica.replicate_from(self);
        replica
    }

    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    /// Starts again after `stop` or `kill`.
    pub fn start(&mut self) {
        let (options, folder) = (&self.options, self.folder.path());
        let mut command = options.command("mariadbd", &self.data());
        command.args([format!("--port={}", options.port), format!("--server-id={}", options.port)]);
        command.args([format!("--socket={}/socket", folder.display()), format!("--tmpdir={}", folder.display())]);
        command.arg("--bind-address=127.0.0.1");
        if options.is_mariadb() {
            command.args(["--log-bin=binlog", "--binlog-format=ROW", "--log-slave-updates"]);
        } else {
            command.arg("--mysqlx=OFF");
            // Both are on by default from 9.5.
            let switch = if options.gtids { "ON" } else { "OFF" };
            command.args(["gtid-mode", "enforce-gtid-consistency"].map(|name| format!("--{name}={switch}")));
        }
        command.args(self.certificates.iter().flat_map(Certificates::mysqld_options)).args(&options.extra);
        self.client = options.client();
        let log = folder.join("log");
        let process = self.process.insert(Process::spawn_logged(command, &log));
        process.await_ready(&log, || self.client.try_session(None).is_ok());
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("the server is stopped").pid()
    }

    pub fn signal(&mut self, signal: Signal) {
        self.process.as_mut().expect("the server is stopped").signal(signal);
    }

    /// A clean shutdown.
    pub fn stop(&mut self) {
        self.process.take().expect("the server is stopped").stop();
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn restart(&mut self) {
        self.stop();
        self.start();
    }
}

impl Deref for MySqlServer {
    type Target = MySql;

    fn deref(&self) -> &MySql {
        &self.client
    }
}
