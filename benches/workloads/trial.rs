//! One workload's database, indices and binary, and the stopwatch that times writes to those indices.

use std::time::{Duration, Instant};

use crate::workloads::Workload;
use test_support::proxy::{IndexFault, IndexProxy};
use test_support::usage::Usage;
use test_support::{Binlog2es, Case, Cluster, Http, MySqlServer, free_port, meanwhile};

pub struct Trial<'a> {
    pub workload: &'a Workload,
    pub case: Case,
    pub binary: Binlog2es,
    /// The index as the binary reaches it.
    pub index: Http,
    proxy: Option<IndexProxy>,
    metrics: Option<Http>,
    mysql_pid: u32,
}

pub struct Timing {
    /// From the start to the last write, so a closing refresh or check does not count.
    pub elapsed: Duration,
    pub writes: u64,
    /// What MySQL spent meanwhile.
    pub mysql_cpu: Duration,
}

impl<'a> Trial<'a> {
    pub fn prepare(workload: &'a Workload, mysql: &MySqlServer, cluster: &Cluster) -> Self {
        let (case, route) = (Case::between(mysql, cluster), workload.route);
        case.load_billing();
        if !workload.setup.is_empty() {
            case.sql(&workload.setup);
        }
        let fault = route.index_delay.map(IndexFault::Delay).or(route.instant_index.then_some(IndexFault::AcceptAll));
        let proxy = fault.map(|fault| {
            let proxy = IndexProxy::start(&cluster.url);
            proxy.set(fault);
            proxy
        });
        let index = Http::at(proxy.as_ref().map_or(&cluster.url, |proxy| &proxy.url));
        let mut binary = case.binlog2es().set("--es", &index.url).patience(Duration::from_secs(3600));
        for (table, index, keys) in &workload.rules {
            binary = binary.rule(table, &case.index(index), keys);
        }
        if route.mysql_tls {
            binary = binary.set("--mysql", case.url() + "?ssl-mode=REQUIRED");
        }
        let address = route.scraped.then(|| format!("127.0.0.1:{}", free_port()));
        let binary = address.iter().fold(binary, |binary, address| binary.set("--http", address));
        let metrics = address.map(|address| Http::at(&format!("http://{address}")));
        Self { workload, case, binary, index, proxy, metrics, mysql_pid: mysql.pid() }
    }

    /// Returns once the replica link is up. On an idle source `wait` can succeed before that.
    pub fn await_link(&self) {
        self.case.sql("CREATE TABLE IF NOT EXISTS nudge (id SERIAL); INSERT INTO nudge VALUES ()");
        self.binary.wait();
    }

    /// Matches all of this trial's indices.
    pub fn pattern(&self) -> String {
        format!("{}*", self.case.name)
    }

    pub fn writes(&self) -> u64 {
        if let Some(proxy) = &self.proxy {
            return proxy.traffic().writes;
        }
        let totals = self.case.cluster.get(&format!("/{}/_stats/indexing?filter_path=_all.primaries", self.pattern()));
        let indexing = &totals["_all"]["primaries"]["indexing"];
        ["index_total", "delete_total"].iter().filter_map(|name| indexing[name].as_u64()).sum()
    }

    /// Times the writes that `work` causes. The binary and the index's limit are both timed by this.
    pub fn time(&self, work: impl FnOnce()) -> Timing {
        // What loading left to write would otherwise compete with the index for the disk.
        nix::unistd::sync();
        let mysql_cpu = || Usage::of(self.mysql_pid).unwrap_or_default().cpu;
        let (before, cpu_before) = (self.writes(), mysql_cpu());
        let started = Instant::now();
        let (mut seen, mut last_write, mut scrapes) = (before, started, 0);
        let mut look = || {
            let writes = self.writes();
            if std::mem::replace(&mut seen, writes) != writes {
                last_write = Instant::now();
            }
        };
        let watch = || {
            std::thread::sleep(Duration::from_millis(25));
            look();
        };
        let scrape = || {
            std::thread::sleep(Duration::from_millis(25));
            if let Some(metrics) = self.metrics.as_ref().filter(|_| started.elapsed().as_secs() >= scrapes) {
                // Nothing listens while the index's limit is timed.
                let _ = metrics.try_request("GET", "/metrics", "");
                scrapes += 1;
            }
        };
        meanwhile(vec![Box::new(watch), Box::new(scrape)], work);
        look();
        let last_write = self.proxy.as_ref().and_then(|proxy| proxy.traffic().last_write).unwrap_or(last_write);
        assert!(seen > before, "nothing was written");
        Timing { elapsed: last_write - started, writes: seen - before, mysql_cpu: mysql_cpu() - cpu_before }
    }
}
