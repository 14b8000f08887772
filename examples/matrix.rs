//! Runs the tests that depend on a server's version against each supported server. `make test-matrix` calls it.
//!
//! Arguments name the tests to run in place of those, and `TEST_SETUP` keeps the setups whose name holds it.

use std::process::{Command, ExitCode};
use std::time::Instant;

use test_support::process::Process;
use test_support::shared::{ES_URL, MYSQL_URL, REPLICA_URL};
use test_support::{MySqlOptions, OpenSearch, OpenSearchOptions, setting};

struct Setup {
    mysql: &'static str,
    gtids: bool,
    replica: bool,
    opensearch: &'static str,
    tests: &'static [&'static [&'static str]],
}

/// How positions are kept and when a commit is visible: these differ with GTIDs and without.
const POSITIONS: &[&str] =
    &["following::", "replay::", "transactions::", "scopes::", "wait::an_idle", "verify::under_load"];
/// How values and schema changes are logged: these differ between versions only.
const FORMATS: &[&str] = &["values::", "keys::", "charsets::", "schema::", "random::"];
const LOGIN: &[&str] = &["tls::", "refusals::"];
const INDEX: &[&str] = &["reindex::", "cut_over::", "verify::"];

const SETUPS: [Setup; 8] = [
    Setup { mysql: "8.0.33", gtids: false, replica: false, opensearch: "2.19.1", tests: &[POSITIONS, FORMATS, INDEX] },
    Setup { mysql: "8.0.33", gtids: true, replica: false, opensearch: "2.19.1", tests: &[POSITIONS, LOGIN] },
    Setup { mysql: "8.4.2", gtids: false, replica: false, opensearch: "3.5.0", tests: &[POSITIONS] },
    Setup { mysql: "8.4.2", gtids: true, replica: false, opensearch: "3.5.0", tests: &[POSITIONS, LOGIN] },
    Setup { mysql: "8.4.2", gtids: true, replica: true, opensearch: "3.5.0", tests: &[POSITIONS, FORMATS] },
    Setup { mysql: "9.6.0", gtids: false, replica: false, opensearch: "3.5.0", tests: &[POSITIONS, LOGIN] },
    Setup { mysql: "9.6.0", gtids: true, replica: false, opensearch: "3.5.0", tests: &[POSITIONS, FORMATS] },
    Setup { mysql: "mariadb", gtids: true, replica: false, opensearch: "3.5.0", tests: &[POSITIONS, FORMATS, LOGIN] },
];

impl Setup {
    fn name(&self) -> String {
        let gtids = if self.gtids { "gtids" } else { "offsets" };
        let replica = if self.replica { " replica" } else { "" };
        format!("{} {gtids}{replica} opensearch-{}", self.mysql, self.opensearch)
    }

    fn passes(&self, cluster: &OpenSearch, filters: &[String]) -> bool {
        let mysql = MySqlOptions::default().version(self.mysql).gtids(self.gtids).start();
        let replica = self.replica.then(|| mysql.start_replica(&[]));
        let mut tests = Command::new(setting("CARGO").unwrap_or("cargo".into()));
        tests.args(["test", "--locked", "--test", "blackbox", "--"]);
        match filters {
            [] => tests.args(self.tests.concat()),
            _ => tests.args(filters),
        };
        tests.env(MYSQL_URL, mysql.url.as_str()).env(ES_URL, &cluster.url);
        tests.env(REPLICA_URL, replica.as_ref().map_or("", |replica| replica.url.as_str()));
        tests.env("TEST_MYSQL_VERSION", self.mysql).env("TEST_GTIDS", if self.gtids { "1" } else { "" });
        tests.env("TEST_OPENSEARCH_VERSION", self.opensearch);
        Process::spawn(tests).wait().success()
    }
}

fn main() -> ExitCode {
    let filters: Vec<_> = std::env::args().skip(1).collect();
    let wanted = setting("TEST_SETUP").unwrap_or_default();
    let setups: Vec<_> = SETUPS.iter().filter(|setup| setup.name().contains(&wanted)).collect();
    if setups.is_empty() {
        eprintln!("TEST_SETUP matches none of: {}", SETUPS.map(|setup| setup.name()).join(", "));
        return ExitCode::from(2);
    }
    let mut results = Vec::new();
    for group in setups.chunk_by(|a, b| a.opensearch == b.opensearch) {
        let cluster = OpenSearchOptions { version: group[0].opensearch.into(), ..Default::default() }.start();
        for setup in group {
            println!("== {}", setup.name());
            let start = Instant::now();
            results.push((setup.name(), setup.passes(&cluster, &filters), start.elapsed()));
        }
    }
    for (name, passed, time) in &results {
        println!("{name:45} {:6} {:4} s", if *passed { "ok" } else { "FAILED" }, time.as_secs());
    }
    if results.iter().all(|result| result.1) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
