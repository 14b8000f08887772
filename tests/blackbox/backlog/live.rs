//! What must pass a backlog: a live change, and a first copy.

use super::{MEMORY, await_changes, count, in_batches, private_case};
use crate::scenario::{series, writer};
use crate::support::ledger::following;
use crate::support::proxy::{IndexFault, IndexProxy};
use crate::support::{meanwhile, until};

/// Of 1 KB each, which is about three times what the queue holds.
const ROWS: u64 = 16_000;

fn assert_edits_pass(rows_a_transaction: u64, connections: u64) {
    let case = private_case();
    case.sql(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, revision INT NOT NULL DEFAULT 0, note TEXT); INSERT INTO t (id) VALUES (0);
         CREATE TABLE draft LIKE t; INSERT INTO draft SELECT n, 0, REPEAT(SHA2(n, 256), 16) FROM {}",
        series(ROWS as u32)
    ));
    let proxy = IndexProxy::start(&case.cluster.url);
    let binlog2es = case.follow(&["t"]).set("--es", &proxy.url).set("--memory", MEMORY);
    let _running = following(&binlog2es);
    proxy.note_acknowledgements();

    proxy.set(IndexFault::Throttle(0));
    let share = ROWS / connections;
    std::thread::scope(|scope| {
        for first in (1..=ROWS).step_by(share as usize) {
            let job = in_batches(first..=first + share - 1, rows_a_transaction, |first, last| {
                format!("INSERT INTO t SELECT * FROM draft WHERE id BETWEEN {first} AND {last}")
            });
            let mut session = case.session();
            scope.spawn(move || session.sql(&job));
        }
    });
    // A row outside the backlog, one from its early part and one from its end.
    let edited = [0, share / 4, ROWS].map(|id| id.to_string());
    let mut editor = case.session();
    edited.iter().for_each(|id| editor.sql(&format!("UPDATE t SET revision = 1 WHERE id = {id}")));
    await_changes(&binlog2es, ROWS + edited.len() as u64);
    assert!(count(&binlog2es, "stale_keys") > 0, "the backlog fits in memory");

    proxy.set(IndexFault::Throttle(4000));
    let has_arrived = |id: &String| case.cluster.document(&case.index("t"), id).is_some_and(|row| row["revision"] == 1);
    until("the edits", || edited.iter().all(has_arrived));
    proxy.heal();
    binlog2es.wait();
    case.assert_followed(&["t"]);

    let written = proxy.acknowledgements();
    for id in &edited {
        let place = written.iter().rposition(|(written, _)| written == id).unwrap() as u64;
        assert!(place < ROWS / 3, "row {id} was written after {place} others, of {}", written.len());
    }
    assert!(written.len() as u64 <= ROWS + ROWS / 10, "{} writes for {ROWS} rows", written.len());
}

#[test]
fn an_edit_passes_a_job_of_large_transactions() {
    assert_edits_pass(1000, 1);
}

#[test]
fn an_edit_passes_a_job_of_large_transactions_on_eight_connections() {
    assert_edits_pass(1000, 8);
}

#[test]
fn an_edit_passes_a_job_of_single_rows() {
    assert_edits_pass(1, 1);
}

#[test]
fn an_edit_passes_a_job_of_single_rows_on_eight_connections() {
    assert_edits_pass(1, 8);
}

/// The flood is faster than the index, and never touches the second half of the table. Only the copy can write that.
#[test]
fn a_first_copy_advances_under_a_flood_of_updates() {
    let case = private_case();
    case.sql(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, revision INT); INSERT INTO t SELECT n, 0 FROM {}",
        series(ROWS as u32)
    ));
    let proxy = IndexProxy::start(&case.cluster.url);
    let binlog2es = case.follow(&["t"]).set("--es", &proxy.url).set("--memory", MEMORY);
    proxy.set(IndexFault::Throttle(8000));
    let mut batches = (1..ROWS / 2).step_by(1000).cycle();
    let flood = writer(case.session(), move || {
        format!("UPDATE t SET revision = revision + 1 WHERE id >= {} ORDER BY id LIMIT 1000", batches.next().unwrap())
    });
    let (_running, writes, changes) = meanwhile(vec![flood], || {
        let running = binlog2es.start();
        until("the copy to end", || case.cluster.count(&case.index("t")) == ROWS);
        (running, proxy.traffic().writes, count(&binlog2es, "changes_read"))
    });
    assert!(changes > ROWS / 2, "{changes} changes are no flood");
    assert!(writes < 4 * ROWS, "the copy of {ROWS} rows ended only after {writes} writes");
    proxy.heal();
    binlog2es.wait();
    case.assert_followed(&["t"]);
    assert!(count(&binlog2es, "rows_copied") <= ROWS + ROWS / 10);
}
