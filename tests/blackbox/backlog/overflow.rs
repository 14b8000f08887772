//! Backlogs of three times the memory. No table is copied again, and each document is written about once.

use serde_json::json;

use super::{MEMORY, await_changes, count, in_batches, private_case};
use crate::rules::{assert_estate, estate};
use crate::scenario::series;
use crate::support::ledger::following;
use crate::support::proxy::{IndexFault, IndexProxy};
use crate::support::{Binlog2es, HostedCase, until};

const ROWS: u64 = 5000;
/// The job gives each row 10 KB, and changes it once more. Of every ten rows, it moves one and deletes one.
const JOB: [&str; 3] = [
    "UPDATE t SET note = REPEAT(SHA2(id, 256), 160) WHERE TRUE",
    "UPDATE t SET revision = 1, merchant_id = merchant_id + (id % 10 = 1), period = IF(id % 10 = 1, 'c', period) \
     WHERE TRUE",
    "DELETE FROM t WHERE id % 10 = 2",
];
const CHANGES: u64 = 2 * ROWS + ROWS / 10;

/// Which columns decide where a document goes.
#[derive(Clone, Copy, PartialEq)]
struct Placement {
    routed: bool,
    dated: bool,
}

const PLAIN: Placement = Placement { routed: false, dated: false };
const ROUTED: Placement = Placement { routed: true, dated: false };
const DATED: Placement = Placement { routed: false, dated: true };
const ROUTED_AND_DATED: Placement = Placement { routed: true, dated: true };

struct Backlog {
    case: HostedCase,
    proxy: IndexProxy,
    binlog2es: Binlog2es,
    placement: Placement,
}

impl Backlog {
    /// The rows are in the index as they are before the job, and no process is running.
    fn prepare(placement: Placement) -> Self {
        let case = private_case();
        case.sql(&format!(
            "CREATE TABLE t (id INT PRIMARY KEY, revision INT, merchant_id INT NOT NULL, period CHAR(1) NOT NULL, note TEXT);
             INSERT INTO t SELECT n, 0, n % 7, IF(n % 3, 'a', 'b'), NULL FROM {};
             CREATE TABLE other (id INT PRIMARY KEY)",
            series(ROWS as u32)
        ));
        // With one shard, a document under a wrong routing would be the same document.
        let indices = if placement.dated { &["t-a", "t-b", "t-c"][..] } else { &["t"] };
        for index in indices.iter().filter(|_| placement.routed) {
            case.cluster.call("PUT", &format!("/{}", case.index(index)), json!({"settings": {"number_of_shards": 3}}));
        }
        let proxy = IndexProxy::start(&case.cluster.url);
        let binlog2es = Self::installation(&case, &proxy, placement);
        binlog2es.catch_up();
        Self { case, proxy, binlog2es, placement }
    }

    fn installation(case: &HostedCase, proxy: &IndexProxy, placement: Placement) -> Binlog2es {
        let index = case.index(if placement.dated { "t-{period}" } else { "t" });
        let keys = if placement.routed { "routing = 'merchant_id'" } else { "" };
        case.follow(&["other"]).rule("t", &index, keys).set("--es", &proxy.url).set("--memory", MEMORY)
    }

    fn job() -> String {
        let pass = |pass| in_batches(1..=ROWS, 250, |first, last| format!("{pass} AND id BETWEEN {first} AND {last}"));
        JOB.map(pass).concat()
    }

    /// The index takes nothing until all the changes are read, so the number of writes does not depend on its speed.
    fn assert_drains<T>(&self, build_up: impl FnOnce() -> T) {
        let before = self.proxy.traffic().writes;
        self.proxy.set(IndexFault::Throttle(0));
        let _running = build_up();
        await_changes(&self.binlog2es, CHANGES);
        self.proxy.heal();
        self.assert_settles(before);
    }

    #[track_caller]
    fn assert_settles(&self, writes_before: u64) {
        let Self { case, binlog2es, placement, .. } = self;
        binlog2es.wait();
        let index = |period: String| case.index(&if placement.dated { format!("t-{period}") } else { "t".into() });
        assert_estate(case, &estate(case.expected_rows("t", "TRUE"), |row| index(row.document["period"].text())));

        let (writes, reread) = (self.proxy.traffic().writes - writes_before, count(binlog2es, "rows_reread"));
        assert_eq!(count(binlog2es, "rows_copied"), 0);
        assert!((1..=ROWS + ROWS / 10).contains(&reread), "{reread} of {ROWS} rows were read by key");
        // A row that moves is also deleted from its old place.
        let needed = if *placement == PLAIN { ROWS } else { ROWS + ROWS / 10 };
        assert!(writes <= needed + needed / 10, "{writes} writes, where {needed} are needed");
    }
}

fn recalculation(placement: Placement) {
    let backlog = Backlog::prepare(placement);
    let _running = following(&backlog.binlog2es);
    backlog.assert_drains(|| backlog.case.sql(&Backlog::job()));
}

fn huge_transaction(placement: Placement) {
    let backlog = Backlog::prepare(placement);
    let _running = following(&backlog.binlog2es);
    backlog.assert_drains(|| backlog.case.sql(&format!("BEGIN; {} COMMIT", Backlog::job())));
}

fn restart(placement: Placement) {
    let backlog = Backlog::prepare(placement);
    following(&backlog.binlog2es).kill();
    backlog.case.sql(&Backlog::job());
    backlog.assert_drains(|| backlog.binlog2es.start());
}

/// A new store starts after the job, so only the replay can bring its changes.
fn replay(placement: Placement) {
    let mut backlog = Backlog::prepare(placement);
    let start = backlog.case.position();
    backlog.case.sql(&Backlog::job());
    backlog.binlog2es = Backlog::installation(&backlog.case, &backlog.proxy, placement);
    let _running = backlog.binlog2es.start_from(&backlog.case.position());
    backlog.binlog2es.wait();
    let before = backlog.proxy.traffic().writes;
    backlog.binlog2es.ok(&["replay", "--from", &start]);
    backlog.assert_settles(before);
}

fn paused_table(placement: Placement) {
    let backlog = Backlog::prepare(placement);
    let Backlog { case, binlog2es, proxy, .. } = &backlog;
    let _running = following(binlog2es);
    let block = |on| case.cluster.call("PUT", &format!("/{}/_settings", case.index("t*")), json!({"blocks.write": on}));
    block(true);
    case.sql(&Backlog::job());
    until("t to be paused", || {
        binlog2es.status()["tables"].as_array().unwrap().iter().any(|t| t["paused"].is_string())
    });
    case.sql("INSERT INTO other VALUES (1)");
    binlog2es.wait_for("other");
    case.assert_followed(&["other"]);
    case.sql("DELETE FROM other");
    binlog2es.wait_for("other");

    let before = proxy.traffic().writes;
    block(false);
    backlog.assert_settles(before);
}

#[test]
fn a_recalculation() {
    recalculation(PLAIN);
}

#[test]
fn a_recalculation_under_routing() {
    recalculation(ROUTED);
}

#[test]
fn a_recalculation_in_dated_indices() {
    recalculation(DATED);
}

#[test]
fn a_huge_transaction() {
    huge_transaction(PLAIN);
}

#[test]
fn a_huge_transaction_in_routed_and_dated_indices() {
    huge_transaction(ROUTED_AND_DATED);
}

#[test]
fn a_restart() {
    restart(PLAIN);
}

#[test]
fn a_restart_in_routed_and_dated_indices() {
    restart(ROUTED_AND_DATED);
}

#[test]
fn a_replay() {
    replay(PLAIN);
}

#[test]
fn a_replay_in_routed_and_dated_indices() {
    replay(ROUTED_AND_DATED);
}

#[test]
fn a_paused_table() {
    paused_table(PLAIN);
}

#[test]
fn a_paused_table_in_routed_and_dated_indices() {
    paused_table(ROUTED_AND_DATED);
}
