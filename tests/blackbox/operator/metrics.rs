//! `/metrics` and the packaged alerts, as Prometheus takes them.

use std::fs::{self, File};
use std::process::Command;

use serde_json::json;

use super::{tool, with_listener};
use crate::support::ledger::{Ledger, following};
use crate::support::process::Process;
use crate::support::{Http, PATIENCE, Running, free_port, install, retry, scratch};

const ALERTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/prometheus-alerts.yml");
/// A table name that must be escaped in a label.
const AWKWARD: &str = "a\"b\\c}";
const WRITTEN: &str = "binlog2es_table_documents_written_total";

/// A process that has written seven documents of `ledger`, and a client for its listener.
fn serving_metrics(ledger: &Ledger) -> (Running, Http) {
    ledger.add(1..=7, "NULL");
    ledger.sql(&format!("CREATE TABLE `{AWKWARD}` (id INT PRIMARY KEY)"));
    let (binary, http) = with_listener(ledger.binary().rule(AWKWARD, &ledger.index("awkward"), ""));
    (following(&binary), http)
}

#[test]
fn prometheus_scrapes_the_metrics_and_evaluates_the_alerts() {
    let ledger = Ledger::new(0);
    let (_running, http) = serving_metrics(&ledger);
    let (folder, address) = (scratch(), format!("127.0.0.1:{}", free_port()));
    let target = json!({"targets": [http.url.trim_start_matches("http://")]});
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [ALERTS],
        "scrape_configs": [{"job_name": "binlog2es", "static_configs": [target]}],
    });
    fs::write(folder.path().join("prometheus.yml"), config.to_string()).unwrap();
    let mut command = Command::new(install::conda("prometheus", "2.34.0", &[]).join("bin/prometheus"));
    command.arg(format!("--web.listen-address={address}")).current_dir(folder.path());
    let (log, prometheus) = (folder.path().join("log"), Http::at(&format!("http://{address}")));
    let mut server = Process::spawn_logged(command, &log);
    server.await_ready(&log, || prometheus.try_request("GET", "/-/ready", "").is_ok_and(|reply| reply.status == 200));

    let expected =
        [(AWKWARD, "0"), ("ledger", "7")].map(|(table, value)| json!([format!("{}.{table}", ledger.name), value]));
    retry(PATIENCE, || {
        let reply = prometheus.get(&format!("/api/v1/query?query=sort({WRITTEN})"));
        let series = reply["data"]["result"].as_array().unwrap().iter();
        let found = Vec::from_iter(series.map(|series| json!([series["metric"]["table"], series["value"][1]])));
        if found == expected { Ok(()) } else { Err(format!("{reply}\n{}", prometheus.get("/api/v1/targets"))) }
    });
    retry(PATIENCE, || {
        let reply = prometheus.get("/api/v1/rules");
        let groups = reply["data"]["groups"].as_array().unwrap().iter();
        let rules = Vec::from_iter(groups.flat_map(|group| group["rules"].as_array().unwrap()));
        assert_eq!(rules.len(), fs::read_to_string(ALERTS).unwrap().matches("expr:").count());
        if rules.iter().all(|rule| rule["health"] == "ok") { Ok(()) } else { Err(reply.to_string()) }
    });
}

#[track_caller]
fn assert_promtool_accepts(arguments: &[&str], input: &str) {
    let file = scratch();
    fs::write(file.path().join("input"), input).unwrap();
    let mut command = Command::new(tool("promtool", "prometheus"));
    let output = command.args(arguments).stdin(File::open(file.path().join("input")).unwrap()).output().unwrap();
    let said = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "promtool {arguments:?}: {}\n{input}", String::from_utf8_lossy(&said));
}

/// It also checks the naming conventions, which the server does not. conda-forge's package lacks it.
#[test]
fn promtool_accepts_the_metrics_and_the_rules() {
    assert_promtool_accepts(&["check", "rules", ALERTS], "");
    let ledger = Ledger::new(0);
    let (_running, http) = serving_metrics(&ledger);
    let metrics = http.request("GET", "/metrics", "").text;
    assert_promtool_accepts(&["check", "metrics"], &metrics);
    let written = format!(r#"{WRITTEN}{{table="{}.ledger",index="{}"}} 7.0"#, ledger.name, ledger.index);
    assert!(metrics.lines().any(|line| line == written), "{metrics}");
}
