//! Real servers on loopback, a runner for the real binary, and MySQL's SELECT as the oracle.
//!
//! The tests, the benchmarks and the examples share this crate. Every call blocks, and panics with the cause when it
//! fails. Start at [`Case`].

pub mod binary;
pub mod case;
pub mod cluster;
pub mod exact;
pub mod install;
pub mod ledger;
pub mod link;
pub mod mysql;
pub mod mysql_server;
pub mod opensearch;
pub mod oracle;
pub mod process;
pub mod proxy;
pub mod shared;
pub mod stores;
pub mod tls;
pub mod usage;

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub use binary::{Binlog2es, Output, Running};
pub use case::{Case, HostedCase};
pub use cluster::{Cluster, Http, Reply};
pub use exact::Exact;
pub use link::Link;
pub use mysql::{MySql, Session};
pub use mysql_server::{MySqlOptions, MySqlServer};
pub use nix::sys::signal::Signal;
pub use opensearch::{OpenSearch, OpenSearchOptions};
pub use oracle::{Document, Documents};
pub use process::{free_port, scratch};
pub use tls::Certificates;

/// How long to wait for something that must happen. It only ends a test that has already failed, so it is generous.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub fn runtime() -> &'static tokio::runtime::Runtime {
    static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());
    &RUNTIME
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    runtime().block_on(future)
}

/// An environment variable that is set and not empty.
pub fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Polls until `attempt` succeeds, or panics with its last error.
#[track_caller]
pub fn retry<T>(limit: Duration, mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) if start.elapsed() > limit => panic!("after {limit:?}: {error}"),
            Err(_) => std::thread::sleep((start.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_secs(1))),
        }
    }
}

#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    retry(PATIENCE, || if condition() { Ok(()) } else { Err(format!("still waiting for {what}")) });
}

/// Repeats each of `chores` on a thread of its own while `body` runs. A panic on either side ends both.
pub fn meanwhile<'a, T>(chores: Vec<Box<dyn FnMut() + Send + 'a>>, body: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let stopped = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = Stop(stopped);
        for mut chore in chores {
            scope.spawn(move || {
                while !stopped.load(Ordering::Relaxed) {
                    chore();
                }
            });
        }
        body()
    })
}
