//! A backlog delays only itself. These tests assert the order and the number of writes, never a time.
//!
//! Each has a server of its own, so that the other tests do not have to read its binlog.

mod live;
mod overflow;

use std::ops::RangeInclusive;

use crate::support::{Binlog2es, Case, HostedCase, MySqlOptions, until};

const MEMORY: &str = "16MiB";

fn private_case() -> HostedCase {
    Case::private(MySqlOptions::default().with(["--sync-binlog=0", "--innodb-flush-log-at-trx-commit=2"]))
}

/// One statement for each `batch` of `ids`, given the ids of that batch.
fn in_batches(ids: RangeInclusive<u64>, batch: u64, statement: impl Fn(u64, u64) -> String) -> String {
    let last = *ids.end();
    ids.step_by(batch as usize).map(|first| statement(first, last.min(first + batch - 1)) + ";").collect()
}

fn count(binlog2es: &Binlog2es, name: &str) -> u64 {
    binlog2es.status()[name].as_u64().unwrap()
}

/// The reader must get there while the index takes nothing.
#[track_caller]
fn await_changes(binlog2es: &Binlog2es, changes: u64) {
    until(&format!("{changes} changes to be read"), || count(binlog2es, "changes_read") >= changes);
}
