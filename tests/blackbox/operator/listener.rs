//! `/wait`, `/metrics`, and what the listener must not show.

use std::fs::{self, File};
use std::process::Command;

use serde_json::json;

use super::{tool, with_listener};
use crate::faults::ledger::{Ledger, following};
use crate::support::case::PASSWORD;
use crate::support::proxy::{IndexFault, IndexProxy, TcpProxy};
use crate::support::{scratch, until};

#[test]
fn wait_answers_200_504_and_409() {
    let ledger = Ledger::new(5).with_narrow_mapping();
    ledger.sql("CREATE TABLE other (id INT PRIMARY KEY)");
    let proxy = IndexProxy::start(&ledger.cluster.url);
    let (binary, http) = with_listener(ledger.follow(&["ledger", "other"]).set("--es", &proxy.url));
    let _running = following(&binary);
    let wait = |query: &str| http.request("GET", &format!("/wait?{query}"), "").status;

    proxy.provoke(IndexFault::RefuseRequests(503), || ledger.change());
    assert_eq!(wait("timeout=500ms&table="), 504);
    proxy.heal();
    assert_eq!(wait("timeout=90s&table="), 200);
    ledger.assert_indexed();

    ledger.sql("UPDATE ledger SET revision = 1000 WHERE id = 3");
    assert_eq!(wait("timeout=90s"), 409);
    assert_eq!(wait("timeout=90s&table=other"), 200);
    assert_eq!(wait("timeout=90s&table=unheard_of"), 404);
}

#[test]
fn it_shows_no_row_value_and_no_password() {
    const VALUE: &str = "a-private-value";
    let ledger = Ledger::new(5);
    let mappings = json!({"mappings": {"properties": {"note": {"type": "long"}}}});
    ledger.cluster.call("PUT", &format!("/{}", ledger.index), mappings);
    let (link, index) = (TcpProxy::start(ledger.url()), TcpProxy::start(&ledger.cluster.url));
    let binary = ledger.binary().set("--mysql", ledger.url_at(link.port));
    let (binary, http) = with_listener(binary.set("--es", format!("http://user:{PASSWORD}@127.0.0.1:{}", index.port)));
    let _running = following(&binary);
    let assert_discreet = || {
        for path in ["/", "/status.json", "/history.json", "/metrics", "/health", "/wait?timeout=300ms"] {
            let text = http.request("GET", path, "").text;
            assert!(!text.is_empty() && !text.contains(VALUE) && !text.contains(PASSWORD), "{path}: {text}");
        }
    };

    ledger.sql(&format!("UPDATE ledger SET note = '{VALUE}' WHERE id = 3"));
    binary.run(&["wait", "--timeout", "90s"]).has_dead_letters();
    assert!(binary.ok(&["dead-letters", "list"]).stdout.contains(VALUE), "the index's own error quotes the value");
    assert_eq!(http.get("/status.json")["letters"][0]["key"], "3");
    assert_discreet();

    // Errors about the servers are where an address, and so a password, would show.
    index.play_dead();
    ledger.change();
    until("the index to be missed", || http.get("/status.json")["index_problem"].is_string());
    link.play_dead();
    until("MySQL to be missed", || http.get("/status.json")["source_problem"].is_string());
    assert_discreet();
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

#[test]
fn promtool_accepts_the_metrics_and_the_rules() {
    assert_promtool_accepts(
        &["check", "rules", concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/prometheus-alerts.yml")],
        "",
    );

    let ledger = Ledger::new(7);
    let awkward = "a\"b\\c}";
    ledger.sql(&format!("CREATE TABLE `{awkward}` (id INT PRIMARY KEY)"));
    let (binary, http) = with_listener(ledger.binary().rule(awkward, &ledger.index("awkward"), ""));
    let _running = following(&binary);
    let metrics = http.request("GET", "/metrics", "").text;
    assert_promtool_accepts(&["check", "metrics"], &metrics);
    let labels = format!(r#"{{table="{}.ledger",index="{}"}}"#, ledger.name, ledger.index);
    let written = format!("binlog2es_table_documents_written_total{labels} 7.0");
    assert!(metrics.lines().any(|line| line == written), "{metrics}");
}
