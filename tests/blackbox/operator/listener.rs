//! `/wait`, and what the listener must not show.

use serde_json::json;

use super::with_listener;
use crate::faults::ledger::{Ledger, following};
use crate::support::case::PASSWORD;
use crate::support::proxy::{IndexFault, IndexProxy, TcpProxy};
use crate::support::until;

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
