//! What an operator sees: `status`, the alarm, the listener, the page and `check`.

mod browser;
mod check;
mod listener;
mod metrics;
mod page;
mod settings;
mod status;

use std::path::PathBuf;

use crate::support::{Binlog2es, Http, free_port, install};

/// The binary with `--http`, and a client for it.
pub fn with_listener(binary: Binlog2es) -> (Binlog2es, Http) {
    let address = format!("127.0.0.1:{}", free_port());
    (binary.set("--http", &address), Http::at(&format!("http://{address}")))
}

#[track_caller]
fn tool(name: &str, package: &str) -> PathBuf {
    let missing = || panic!("{name} is not on PATH. On Debian: apt-get install --no-install-recommends {package}");
    install::program(name).unwrap_or_else(missing)
}
