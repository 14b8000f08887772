//! The servers, proxies and process of a soak, and the faults that strike them.

use std::thread::sleep;
use std::time::{Duration, Instant};

use test_support::ledger::{Ledger, following};
use test_support::proxy::{IndexFault, IndexProxy, TcpProxy};
use test_support::{Binlog2es, Case, MySqlServer, OpenSearch, OpenSearchOptions, PATIENCE, Running, Signal};

pub struct Fault {
    pub name: &'static str,
    weight: usize,
    strike: Strike,
}

enum Strike {
    Index(IndexFault),
    /// It is given how long to last. The proxies are healed afterwards.
    Other(fn(&mut Rig, Duration)),
    /// Ends the process, which is then started again.
    End(fn(Running)),
}

const fn fault(name: &'static str, weight: usize, strike: Strike) -> Fault {
    Fault { name, weight, strike }
}

const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

static FAULTS: &[Fault] = &[
    fault("binlog2es killed", 30, Strike::End(|running| drop(running.kill()))),
    fault("binlog2es stopped", 6, Strike::End(|running| drop(running.stop()))),
    fault("binlog2es frozen", 8, Strike::Other(Rig::freeze)),
    fault("binlog2es frozen past its lease", 1, Strike::Other(|rig, _| rig.freeze(Duration::from_secs(12)))),
    fault("MySQL restarted", 2, Strike::Other(|rig, _| rig.mysql.restart())),
    fault(
        "MySQL killed",
        2,
        Strike::Other(|rig, _| {
            rig.mysql.kill();
            rig.mysql.start();
        }),
    ),
    fault("binlog rotated", 3, Strike::Other(|rig, _| rig.mysql.sql("FLUSH BINARY LOGS"))),
    fault("OpenSearch restarted", 1, Strike::Other(|rig, _| rig.opensearch.restart())),
    fault("link cut", 10, Strike::Other(|rig, _| rig.link.cut())),
    fault(
        "link silent",
        2,
        Strike::Other(|rig, lasting| {
            rig.link.drop_traffic();
            sleep(lasting);
        }),
    ),
    fault(
        "link slow",
        5,
        Strike::Other(|rig, lasting| {
            rig.link.throttle(20_000);
            sleep(lasting);
        }),
    ),
    fault("request applied late", 6, Strike::Other(Rig::apply_late)),
    fault("items refused", 8, Strike::Index(IndexFault::RefuseItems(3))),
    fault("requests refused", 8, Strike::Index(IndexFault::RefuseRequests(429))),
    fault("index outage", 6, Strike::Index(IndexFault::Outage)),
    fault("request too large", 4, Strike::Index(IndexFault::SizeLimit(4000))),
    fault("applied, reported failed", 8, Strike::Index(IndexFault::ApplyThenFail)),
    fault("web page with status 200", 4, Strike::Index(IndexFault::HtmlPage)),
    fault("index slow", 4, Strike::Index(IndexFault::Delay(Duration::from_millis(400)))),
];

pub fn choose(random: &mut fastrand::Rng, may_end_the_process: bool) -> &'static Fault {
    let allowed = FAULTS.iter().filter(|fault| may_end_the_process || !matches!(fault.strike, Strike::End(_)));
    random.choice(allowed.flat_map(|fault| std::iter::repeat_n(fault, fault.weight)).collect::<Vec<_>>()).unwrap()
}

/// The fields are in the order in which they must be dropped.
pub struct Rig {
    running: Option<Running>,
    /// When the present process started.
    pub born: Instant,
    pub binary: Binlog2es,
    pub ledger: Ledger,
    link: TcpProxy,
    index: IndexProxy,
    mysql: MySqlServer,
    opensearch: OpenSearch,
}

impl Rig {
    pub fn start(rows: u64) -> Self {
        let (mysql, opensearch) = (MySqlServer::with(&[]), OpenSearchOptions::default().start());
        let ledger = Ledger::of(Case::between(&mysql, &opensearch), rows);
        let (link, (index, binary)) = (TcpProxy::start(&mysql.url), ledger.behind_proxy());
        let binary = binary
            .set("--mysql", ledger.url_at(link.port))
            .set("--request-timeout", humantime::format_duration(REQUEST_TIMEOUT))
            .patience(PATIENCE * 2);
        Self { running: Some(following(&binary)), born: Instant::now(), binary, ledger, link, index, mysql, opensearch }
    }

    pub fn pid(&self) -> u32 {
        self.running.as_ref().unwrap().pid()
    }

    /// Returns soon after the fault has ended, so the next one often meets a process that is still recovering.
    pub fn suffer(&mut self, fault: &Fault, random: &mut fastrand::Rng) {
        let [lasting, calm] = [300..2500, 300..3000].map(|range| Duration::from_millis(random.u64(range)));
        match fault.strike {
            Strike::Index(fault) => {
                self.index.set(fault);
                sleep(lasting);
            }
            Strike::Other(strike) => strike(self, lasting),
            Strike::End(end) => {
                end(self.running.take().unwrap());
                (self.running, self.born) = (Some(self.binary.start()), Instant::now());
            }
        }
        self.link.heal();
        self.index.heal();
        sleep(calm);
        assert!(self.running.as_mut().unwrap().is_alive(), "binlog2es exited after: {}", fault.name);
    }

    fn freeze(&mut self, lasting: Duration) {
        let running = self.running.as_mut().unwrap();
        running.signal(Signal::SIGSTOP);
        sleep(lasting);
        running.signal(Signal::SIGCONT);
    }

    /// The requests arrive after they have timed out and newer ones have been written.
    fn apply_late(&mut self, lasting: Duration) {
        self.index.set(IndexFault::Withhold);
        sleep(Duration::from_millis(300));
        self.index.heal();
        sleep(REQUEST_TIMEOUT + lasting);
        self.index.apply_withheld();
    }
}
