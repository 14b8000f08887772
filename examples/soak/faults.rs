//! The faults of a soak, and how often each one is chosen.

use std::thread::sleep;
use std::time::Duration;

use test_support::proxy::IndexFault;
use test_support::{MySqlServer, Running, Signal};

use crate::await_condition;
use crate::rig::{REQUEST_TIMEOUT, Rig};
use crate::tables::LEDGER_ROWS;

pub struct Fault {
    pub name: &'static str,
    weight: usize,
    action: Action,
}

enum Action {
    Index(IndexFault),
    /// It is given how long to last. The proxies are healed afterwards.
    Other(fn(&mut Rig, Duration)),
    /// Ends a process, and starts it again.
    Restart(fn(&mut Rig)),
}

use Action::{Index, Other, Restart};

const fn fault(name: &'static str, weight: usize, action: Action) -> Fault {
    Fault { name, weight, action }
}

/// The lease lasts 10 s, and a standby needs a moment to notice its end.
const PAST_THE_LEASE: Duration = Duration::from_secs(14);

#[rustfmt::skip]
pub static FAULTS: &[Fault] = &[
    fault("binlog2es killed", 24, Restart(|rig| restart(rig, ACTIVE, |running| drop(running.kill())))),
    fault("binlog2es stopped", 6, Restart(|rig| restart(rig, ACTIVE, |running| drop(running.stop())))),
    fault("binlog2es killed, and the standby takes over", 4, Restart(kill_until_takeover)),
    fault("standby killed", 3, Restart(|rig| restart(rig, STANDBY, |running| drop(running.kill())))),
    fault("binlog2es frozen", 8, Other(freeze)),
    fault("binlog2es frozen past its lease", 2, Other(|rig, _| freeze(rig, PAST_THE_LEASE))),
    fault("MySQL restarted", 1, Other(|rig, _| rig.databases.restart_primary(MySqlServer::stop))),
    fault("MySQL killed", 2, Other(|rig, _| rig.databases.restart_primary(MySqlServer::kill))),
    fault("binlog rotated", 3, Other(|rig, _| rig.databases.primary.sql("FLUSH BINARY LOGS"))),
    fault("failover, planned", 3, Other(|rig, lasting| rig.databases.fail_over_and_rejoin(lasting, false))),
    fault("failover, the killed primary rejoins", 2, Other(|rig, lasting| rig.databases.fail_over_and_rejoin(lasting, true))),
    fault("failover, a commit is lost and the primary replaced", 1, Other(|rig, _| lose_a_commit(rig))),
    fault("link cut", 10, Other(|rig, _| rig.databases.link.cut())),
    fault("link silent", 2, Other(|rig, lasting| { rig.databases.link.drop_traffic(); sleep(lasting) })),
    fault("link slow", 5, Other(|rig, lasting| { rig.databases.link.throttle(20_000); sleep(lasting) })),
    fault("OpenSearch restarted", 1, Other(|rig, _| rig.opensearch.restart())),
    fault("index outage", 6, Index(IndexFault::Outage)),
    fault("index slow", 4, Index(IndexFault::Delay(Duration::from_millis(400)))),
    fault("items refused", 8, Index(IndexFault::RefuseItems(3))),
    fault("requests refused", 8, Index(IndexFault::RefuseRequests(429))),
    fault("request too large", 4, Index(IndexFault::SizeLimit(4000))),
    fault("web page with status 200", 4, Index(IndexFault::HtmlPage)),
    fault("request applied late", 6, Other(apply_late)),
    fault("request applied, reported failed", 8, Index(IndexFault::ApplyThenFail)),
];

/// Places in [`Rig::by_role`].
const ACTIVE: usize = 0;
const STANDBY: usize = 1;

/// By weight. If every candidate restarts a process, `avoid_restarts` has no effect.
pub fn choose(candidates: &[&'static Fault], random: &mut fastrand::Rng, avoid_restarts: bool) -> &'static Fault {
    let allowed = candidates.iter().filter(|fault| !(avoid_restarts && matches!(fault.action, Restart(_))));
    let weighted = Vec::from_iter(allowed.flat_map(|fault| std::iter::repeat_n(fault, fault.weight)));
    random.choice(weighted).or_else(|| random.choice(candidates)).expect("no fault to choose from")
}

impl Fault {
    /// Returns soon after the fault has ended, so the next one often meets a process that is still recovering.
    pub fn inject(&self, rig: &mut Rig, random: &mut fastrand::Rng) {
        let [lasting, pause] = [300..2500, 300..3000].map(|range| Duration::from_millis(random.u64(range)));
        match self.action {
            Index(fault) => {
                rig.index.set(fault);
                sleep(lasting);
            }
            Other(action) => action(rig, lasting),
            Restart(action) => action(rig),
        }
        rig.databases.link.heal();
        rig.index.heal();
        sleep(pause);
        for instance in &mut rig.instances {
            assert!(instance.process().is_alive(), "binlog2es exited after: {}", self.name);
        }
    }
}

fn restart(rig: &mut Rig, role: usize, end: fn(Running)) {
    let instance = &mut rig.by_role()[role];
    end(instance.take_process());
    instance.start_process();
}

fn kill_until_takeover(rig: &mut Rig) {
    let [active, standby] = rig.by_role();
    active.take_process().kill();
    await_condition("the standby to take over", || standby.is_replicating());
    active.start_process();
}

fn freeze(rig: &mut Rig, lasting: Duration) {
    let [active, _] = rig.by_role();
    active.process().signal(Signal::SIGSTOP);
    sleep(lasting);
    active.process().signal(Signal::SIGCONT);
}

/// The requests arrive after they have timed out and newer ones have been written.
fn apply_late(rig: &mut Rig, lasting: Duration) {
    rig.index.set(IndexFault::Withhold);
    sleep(Duration::from_millis(300));
    rig.index.heal();
    sleep(REQUEST_TIMEOUT + lasting);
    rig.index.apply_withheld();
}

/// A row reaches the index but not the replica, so its document must go after the failover. The reader does not watch
/// that row, because here going back is right.
fn lose_a_commit(rig: &mut Rig) {
    let Rig { databases, case, .. } = rig;
    case.mysql = (*databases.primary).clone();
    let id = LEDGER_ROWS + 1000 + fastrand::u64(..1 << 30);
    databases.fail_over_and_replace(|| {
        case.sql(&format!("INSERT INTO ledger (id) VALUES ({id})"));
        await_condition("the row to be indexed", || {
            case.cluster.document(&case.index("ledger"), &id.to_string()).is_some()
        });
    });
}
