//! Child processes, ports and folders that do not outlive their owner.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{LazyLock, Mutex, Once, mpsc};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use super::install::cache;

/// Killed when dropped and, on Linux, when this process dies.
pub struct Process(Child);

type Order = (Command, mpsc::Sender<std::io::Result<Child>>);

impl Process {
    pub fn spawn(mut command: Command) -> Self {
        // The parent-death signal fires when the spawning *thread* ends, so one lasting thread spawns everything.
        static SPAWNER: LazyLock<mpsc::Sender<Order>> = LazyLock::new(|| {
            let (orders, inbox) = mpsc::channel::<Order>();
            std::thread::spawn(move || inbox.iter().for_each(|(mut command, reply)| drop(reply.send(command.spawn()))));
            orders
        });
        #[cfg(target_os = "linux")]
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe {
            use std::os::unix::process::CommandExt;
            command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?));
        }
        let program = command.get_program().to_owned();
        let (reply, child) = mpsc::channel();
        SPAWNER.send((command, reply)).unwrap();
        Self(child.recv().unwrap().unwrap_or_else(|error| panic!("cannot start {program:?}: {error}")))
    }

    /// Appends all that the command prints to `log`.
    pub fn spawn_logged(mut command: Command, log: &Path) -> Self {
        let log = File::options().create(true).append(true).open(log).unwrap();
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        Self::spawn(command)
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn signal(&mut self, signal: Signal) {
        // Once it has been reaped, its id may belong to a stranger.
        if self.exited().is_none() {
            kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
        }
    }

    pub fn exited(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().unwrap()
    }

    pub fn wait(&mut self) -> ExitStatus {
        self.0.wait().unwrap()
    }

    /// A clean shutdown.
    pub fn stop(mut self) {
        self.signal(Signal::SIGTERM);
        self.wait();
    }

    pub fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        self.wait();
    }

    /// Waits for a server to answer, and fails with its log if it exits first.
    pub fn await_ready(&mut self, log: &Path, mut ready: impl FnMut() -> bool) {
        super::retry(super::PATIENCE * 3, || {
            assert!(self.exited().is_none(), "the server exited:\n{}", tail(&read(log)));
            if ready() { Ok(()) } else { Err(format!("the server does not answer:\n{}", tail(&read(log)))) }
        });
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Runs a set-up command to its end, and fails with what it printed.
pub fn run(command: Command) {
    let (folder, shown) = (scratch(), format!("{command:?}"));
    let log = folder.path().join("log");
    let status = Process::spawn_logged(command, &log).wait();
    assert!(status.success(), "{shown} failed:\n{}", tail(&read(&log)));
}

pub fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// The end of a log, short enough for a failure message.
pub fn tail(text: &str) -> String {
    let lines: Vec<_> = text.lines().map(|line| &line[..line.floor_char_boundary(600)]).collect();
    lines[lines.len().saturating_sub(40)..].join("\n")
}

/// A port below the ephemeral range, so that no outgoing connection takes it while its server restarts.
pub fn free_port() -> u16 {
    static GIVEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    std::iter::repeat_with(|| fastrand::u16(12_000..32_000))
        .find(|&port| GIVEN.lock().unwrap().insert(port) && TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

/// A folder that is removed when dropped or, if this process is killed, by the next run.
pub fn scratch() -> TempDir {
    static SWEEP: Once = Once::new();
    let parent = cache().join("run");
    SWEEP.call_once(|| {
        fs::create_dir_all(&parent).unwrap();
        for entry in fs::read_dir(&parent).unwrap().flatten() {
            let owner = entry.file_name().to_string_lossy().split('-').next().and_then(|pid| pid.parse().ok());
            if owner.is_some_and(|pid| kill(Pid::from_raw(pid), None) == Err(Errno::ESRCH)) {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
    });
    tempfile::Builder::new().prefix(&format!("{}-", std::process::id())).tempdir_in(parent).unwrap()
}

pub fn copy_folder(from: &Path, to: &Path) {
    let mut copy = Command::new("cp");
    copy.arg("-R").args([from, to]);
    run(copy);
}
