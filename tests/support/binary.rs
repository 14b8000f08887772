//! Runs the real binary. When a test fails, all that it printed is shown.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::case::PASSWORD;
use super::process::{Process, read, tail};
use super::{Link, MySql, PATIENCE, retry, scratch, setting, until};

/// `TEST_BINARY`, or the one that cargo built with the same profile as this program.
pub fn executable() -> PathBuf {
    let beside = || std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("binlog2es");
    let named = setting("TEST_BINARY").or_else(|| setting("CARGO_BIN_EXE_binlog2es"));
    std::path::absolute(named.map_or_else(beside, PathBuf::from)).unwrap()
}

/// Holds the state, the configuration and each command's output.
struct Home {
    folder: TempDir,
    commands: Mutex<Vec<String>>,
}

impl Home {
    fn file(&self, command: usize, extension: &str) -> PathBuf {
        self.folder.path().join(format!("{command}.{extension}"))
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let commands = self.commands.lock().unwrap();
            for (number, command) in commands.iter().enumerate().skip(commands.len().saturating_sub(6)) {
                let [stdout, stderr] = ["stdout", "stderr"].map(|stream| tail(&read(&self.file(number, stream))));
                eprintln!("--- binlog2es {command}\n{}", format!("{stdout}\n{stderr}").trim());
            }
        }
    }
}

/// One installation: its flags, configuration and state folder. A clone shares the state folder.
#[derive(Clone)]
pub struct Binlog2es {
    executable: PathBuf,
    link: Link,
    flags: Vec<(String, String)>,
    config: String,
    environment: BTreeMap<String, String>,
    patience: Duration,
    mysql: MySql,
    home: Arc<Home>,
}

impl Binlog2es {
    pub fn new(mysql: &MySql, mysql_url: &str, es_url: &str) -> Self {
        let binary = Self {
            executable: executable(),
            link: Link::for_this_test(),
            flags: Vec::new(),
            config: String::new(),
            environment: BTreeMap::new(),
            patience: PATIENCE,
            mysql: mysql.clone(),
            home: Arc::new(Home { folder: scratch(), commands: Mutex::default() }),
        };
        let state = binary.state();
        binary.set("--mysql", mysql_url).set("--es", es_url).set("--state", state.display())
    }

    /// Gives a global flag to every command, in place of its earlier values.
    pub fn set(self, flag: &str, value: impl ToString) -> Self {
        self.unset(flag).also(flag, value)
    }

    /// Repeats a flag.
    pub fn also(mut self, flag: &str, value: impl ToString) -> Self {
        self.flags.push((flag.into(), value.to_string()));
        self
    }

    pub fn unset(mut self, flag: &str) -> Self {
        self.flags.retain(|(name, _)| name != flag);
        self
    }

    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.environment.insert(name.into(), value.to_string());
        self
    }

    /// Replaces the text of the configuration file.
    pub fn config(self, toml: &str) -> Self {
        Self { config: toml.into(), ..self }
    }

    /// Appends a rule; `more` holds its further keys, as TOML.
    pub fn rule(mut self, table: &str, index: &str, more: &str) -> Self {
        self.config += &format!("[[rule]]\ntable = {}\nindex = {}\n{more}\n", Value::from(table), Value::from(index));
        self
    }

    pub fn link(self, link: Link) -> Self {
        Self { link, ..self }
    }

    /// Another build of binlog2es, for this installation only.
    pub fn executable(self, executable: PathBuf) -> Self {
        Self { executable, ..self }
    }

    /// How long a command may take before the test fails.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// The working directory of every command.
    pub fn folder(&self) -> &Path {
        self.home.folder.path()
    }

    pub fn state(&self) -> PathBuf {
        self.folder().join("state")
    }

    pub fn spawn(&self, arguments: &[&str]) -> Running {
        self.spawn_with(arguments, |_| {})
    }

    /// `adjust` may change the command before it starts, such as where its output goes.
    pub fn spawn_with(&self, arguments: &[&str], adjust: impl FnOnce(&mut Command)) -> Running {
        self.mysql.source();
        let number = {
            let mut commands = self.home.commands.lock().unwrap();
            commands.push(format!("{} ({:?} link)", arguments.join(" "), self.link));
            commands.len() - 1
        };
        let mut command = Command::new(&self.executable);
        command.current_dir(self.folder());
        for (flag, value) in &self.flags {
            command.arg(flag).arg(if flag == "--mysql" { self.link.apply(value) } else { value.clone() });
        }
        if !self.config.is_empty() {
            fs::write(self.home.file(number, "toml"), &self.config).unwrap();
            command.arg("--config").arg(self.home.file(number, "toml"));
        }
        command.args(arguments).env_clear().envs(setting("BINLOG2ES_LOG").map(|filter| ("BINLOG2ES_LOG", filter)));
        let output = |stream| File::create(self.home.file(number, stream)).unwrap();
        command.envs(&self.environment).stdin(Stdio::null()).stdout(output("stdout")).stderr(output("stderr"));
        adjust(&mut command);
        Running { process: Process::spawn(command), number, patience: self.patience, home: self.home.clone() }
    }

    /// Runs a command to its end, whatever its exit status.
    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Output {
        self.spawn(arguments).finish()
    }

    /// Runs a command that must exit 0.
    #[track_caller]
    pub fn ok(&self, arguments: &[&str]) -> Output {
        self.run(arguments).exits(0)
    }

    #[track_caller]
    pub fn catch_up(&self) -> Output {
        self.ok(&["run", "--until-caught-up"])
    }

    #[track_caller]
    pub fn catch_up_from(&self, position: &str) -> Output {
        self.ok(&["run", "--until-caught-up", "--from", position])
    }

    /// Spawns `run`, and returns once it takes commands.
    #[track_caller]
    pub fn start(&self) -> Running {
        self.listening(self.spawn(&["run"]))
    }

    #[track_caller]
    pub fn start_from(&self, position: &str) -> Running {
        self.listening(self.spawn(&["run", "--from", position]))
    }

    /// Returns once a spawned `run` takes commands.
    #[track_caller]
    pub fn listening(&self, mut running: Running) -> Running {
        // `status` would take the state's lock itself if it came first.
        until("run to listen in its state folder", || {
            running.assert_alive();
            self.is_listening()
        });
        running
    }

    fn is_listening(&self) -> bool {
        let mut entries = fs::read_dir(self.state()).into_iter().flatten().flatten();
        entries.any(|entry| std::os::unix::net::UnixStream::connect(entry.path()).is_ok())
    }

    /// The `wait` command, which must succeed.
    #[track_caller]
    pub fn wait(&self) {
        self.ok(&["wait", "--timeout", &self.wait_timeout()]);
    }

    /// The same for one table.
    #[track_caller]
    pub fn wait_for(&self, table: &str) {
        self.ok(&["wait", "--timeout", &self.wait_timeout(), "--table", table]);
    }

    fn wait_timeout(&self) -> String {
        format!("{}s", self.patience.as_secs() * 3 / 4)
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.ok(&["status", "--json"]).stdout).expect("status is not JSON")
    }
}

/// Killed when dropped.
pub struct Running {
    process: Process,
    number: usize,
    patience: Duration,
    home: Arc<Home>,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn signal(&mut self, signal: Signal) {
        self.process.signal(signal);
    }

    pub fn is_alive(&mut self) -> bool {
        self.process.exited().is_none()
    }

    #[track_caller]
    pub fn assert_alive(&mut self) {
        assert_eq!(self.process.exited(), None, "binlog2es ended early");
    }

    /// What it has logged so far.
    pub fn stderr(&self) -> String {
        read(&self.home.file(self.number, "stderr"))
    }

    /// Waits for a log line that holds `text`, in any case.
    #[track_caller]
    pub fn await_log(&self, text: &str) {
        until(&format!("{text:?} in the log"), || self.stderr().to_lowercase().contains(&text.to_lowercase()));
    }

    /// Waits for a warning that holds all of `parts`.
    #[track_caller]
    pub fn await_warning(&self, parts: &[&str]) {
        until(&format!("a warning with {parts:?}"), || has_warning(&self.stderr(), parts));
    }

    /// Waits for it to exit. No command may ever panic or print the password.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        let status = retry(self.patience, || self.process.exited().ok_or_else(|| "binlog2es has not exited".into()));
        let stdout = read(&self.home.file(self.number, "stdout"));
        let output = Output { code: status.code(), stdout, stderr: self.stderr() };
        assert!(!output.stderr.contains("panicked at"), "binlog2es panicked");
        assert!(!output.stdout.contains(PASSWORD) && !output.stderr.contains(PASSWORD), "the password was printed");
        output
    }

    /// SIGTERM, which must end it with status 0.
    #[track_caller]
    pub fn stop(mut self) -> Output {
        self.signal(Signal::SIGTERM);
        self.finish().exits(0)
    }

    /// `kill -9` of a process that must still be running.
    #[track_caller]
    pub fn kill(mut self) -> Output {
        self.assert_alive();
        self.process.kill();
        self.finish()
    }
}

#[derive(Debug)]
pub struct Output {
    /// None after a signal.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "wrong exit status");
        self
    }

    /// Standard error holds `text`, in any case.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.to_lowercase().contains(&text.to_lowercase()), "binlog2es did not say {text:?}");
        self
    }

    /// One line of standard error is a warning that holds all of `parts`.
    #[track_caller]
    pub fn warns(self, parts: &[&str]) -> Self {
        assert!(has_warning(&self.stderr, parts), "binlog2es gave no warning with {parts:?}");
        self
    }

    /// Exit status 1 because of dead letters. A time-out gives the same status.
    #[track_caller]
    pub fn has_dead_letters(self) -> Self {
        self.exits(1).says("dead letters remain")
    }

    /// Exit status 2, with this in the cause, and a remedy.
    #[track_caller]
    pub fn refuses(self, cause: &str) -> Self {
        self.exits(2).says(cause).says("Remedy:")
    }

    /// Standard output as one JSON value a line.
    #[track_caller]
    pub fn json_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).expect("a line is not JSON")).collect()
    }
}

fn has_warning(log: &str, parts: &[&str]) -> bool {
    log.lines().any(|line| line.contains("WARN") && parts.iter().all(|part| line.contains(part)))
}
