//! The servers and proxies of a soak, and its two binlog2es processes: one active and one standby.

use std::time::{Duration, Instant};

use serde_json::Value;
use test_support::process::tail;
use test_support::proxy::IndexProxy;
use test_support::{Binlog2es, Case, Http, OpenSearch, OpenSearchOptions, Running, free_port};

use crate::databases::Databases;
use crate::{PATIENCE, await_condition, tables};

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

/// One installation of binlog2es, with its own state directory.
pub struct Instance {
    running: Option<Running>,
    pub started: Instant,
    pub binary: Binlog2es,
    http: Http,
}

impl Instance {
    fn start(binary: Binlog2es) -> Self {
        let address = format!("127.0.0.1:{}", free_port());
        let (binary, http) = (binary.set("--http", &address), Http::at(&format!("http://{address}")));
        let mut instance = Self { running: None, started: Instant::now(), binary, http };
        instance.start_process();
        instance
    }

    pub fn process(&mut self) -> &mut Running {
        self.running.as_mut().expect("the process was ended")
    }

    /// For a fault that ends the process. [`Self::start_process`] must follow.
    pub fn take_process(&mut self) -> Running {
        self.running.take().expect("the process was ended")
    }

    pub fn start_process(&mut self) {
        (self.running, self.started) = (Some(self.binary.start()), Instant::now());
        // A first start is meant to exit if a server is down, so no fault may strike before it is over.
        await_condition("a checkpoint or the standby role", || {
            self.status().is_some_and(|status| status["checkpoint"].is_string() || status["role"] == "standby")
        });
    }

    fn status(&mut self) -> Option<Value> {
        self.process().assert_alive();
        self.http.try_request("GET", "/status.json", "").ok().map(|reply| reply.json())
    }

    /// A process that is starting also calls itself active, but it reports a problem with the source.
    pub fn is_replicating(&mut self) -> bool {
        self.status().is_some_and(|status| status["role"] == "active" && status["source_problem"].is_null())
    }
}

impl Drop for Instance {
    /// The test support shows only the last few commands, which may not include `run`.
    fn drop(&mut self) {
        if let Some(running) = self.running.as_ref().filter(|_| std::thread::panicking()) {
            eprintln!("--- the log of process {}\n{}", running.pid(), tail(&running.stderr()));
        }
    }
}

/// The fields are in the order in which they must be dropped.
pub struct Rig {
    pub instances: [Instance; 2],
    pub case: Case,
    pub index: IndexProxy,
    pub databases: Databases,
    pub opensearch: OpenSearch,
}

impl Rig {
    /// Returns once the indices are filled and the standby is running.
    pub fn start() -> Self {
        let (databases, opensearch) = (Databases::start(), OpenSearchOptions::default().start());
        let (case, index) = (Case::between(&databases.primary, &opensearch), IndexProxy::start(&opensearch.url));
        tables::create(&case);
        let [first, second] = [(); 2].map(|()| {
            tables::follow(&case)
                .set("--mysql", case.url_at(databases.link.port))
                .set("--es", &index.url)
                .set("--request-timeout", humantime::format_duration(REQUEST_TIMEOUT))
                .patience(PATIENCE)
        });
        let first = Instance::start(first);
        first.binary.wait();
        Self { instances: [first, Instance::start(second)], case, index, databases, opensearch }
    }

    /// The active instance and then the standby. During a takeover the order is arbitrary.
    pub fn by_role(&mut self) -> [&mut Instance; 2] {
        let [first, second] = &mut self.instances;
        if second.is_replicating() { [second, first] } else { [first, second] }
    }

    /// Pauses the writer and compares every index with SELECT. A later write could hide a lost one, so this is also
    /// done during the run.
    pub fn assert_equal(&mut self) {
        let for_writer = self.databases.for_writer.clone();
        let primary = for_writer.lock();
        self.case.mysql = primary.clone();
        // On a slow machine the lease can change hands at any time, so each attempt looks for the active process.
        await_condition("`wait` to succeed", || {
            self.by_role()[0].binary.run(&["wait", "--timeout", "20s"]).code == Some(0)
        });
        tables::assert_indexed(&self.case);
    }

    pub fn assert_verified(&mut self) {
        await_condition("`verify` to finish", || {
            let output = self.by_role()[0].binary.run(&["verify"]);
            assert_ne!(output.code, Some(1), "verify found differences: {}", output.stdout);
            output.code == Some(0)
        });
    }
}
