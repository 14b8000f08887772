//! A cluster that is slow, full, blocked, partly dead or not what it seems.

use std::time::Duration;

use serde_json::{Value, json};

use super::ledger::{Ledger, assert_behind, following};
use crate::support::proxy::{IndexFault, IndexProxy, TcpProxy};
use crate::support::until;

/// Only the version fence passes this.
#[test]
fn a_late_request_changes_nothing() {
    let ledger = Ledger::new(5);
    let (proxy, binary) = ledger.behind_proxy();
    let binary = binary.set("--request-timeout", "2s");
    let _running = following(&binary);
    proxy.provoke(IndexFault::Withhold, || ledger.change());
    assert_behind(&binary);
    proxy.heal();
    // Updates what the late request updates, deletes a row that it writes, and revives the row that it deletes.
    ledger.change();
    ledger.add(1..=1, "'back again'");
    ledger.assert_settles(&binary);

    let statuses = proxy.apply_withheld();
    ledger.cluster.refresh(&ledger.index);
    ledger.assert_indexed();
    assert!(!statuses.is_empty() && statuses.iter().all(|&status| status == 409), "{statuses:?}");
}

#[test]
fn a_request_that_is_applied_but_reported_failed_is_safe_to_repeat() {
    let ledger = Ledger::new(50);
    let (proxy, binary) = ledger.behind_proxy();
    let _running = following(&binary);
    proxy.provoke(IndexFault::ApplyThenFail, || ledger.change());
    assert_behind(&binary);
    proxy.heal();
    ledger.assert_settles(&binary);
}

#[test]
fn items_refused_inside_a_200_are_sent_again() {
    let ledger = Ledger::new(300);
    let (proxy, binary) = ledger.behind_proxy();
    let _running = following(&binary);
    proxy.provoke(IndexFault::RefuseItems(3), || ledger.change());
    ledger.assert_settles(&binary);
}

/// A checkpoint that moves before the acknowledgement fails this: the restart would skip the change.
fn assert_acknowledges_nothing(fault: IndexFault) {
    let ledger = Ledger::new(20);
    let (proxy, binary) = ledger.behind_proxy();
    let running = following(&binary);
    proxy.provoke(fault, || ledger.change());
    binary.run(&["wait", "--timeout", "3s"]).exits(1);
    assert_eq!(binary.status()["dead_letters"], 0);
    running.kill();
    let attempts = proxy.traffic().faulted;
    assert!(attempts < 60, "{attempts} requests in about three seconds is no back-off");

    proxy.heal();
    let _running = following(&binary);
    ledger.assert_indexed();
    assert_eq!(binary.status()["rows_copied"], 0, "the change must come from the binlog");
}

#[test]
fn the_checkpoint_waits_for_refused_items() {
    assert_acknowledges_nothing(IndexFault::RefuseItems(1));
}

#[test]
fn the_checkpoint_waits_for_refused_requests() {
    assert_acknowledges_nothing(IndexFault::RefuseRequests(429));
}

#[test]
fn the_checkpoint_waits_for_an_answer() {
    assert_acknowledges_nothing(IndexFault::Withhold);
}

#[test]
fn a_web_page_with_status_200_acknowledges_nothing() {
    assert_acknowledges_nothing(IndexFault::HtmlPage);
}

#[test]
fn a_reply_that_lacks_items_acknowledges_nothing() {
    assert_acknowledges_nothing(IndexFault::EmptyReply);
}

#[test]
fn an_outage_longer_than_the_lease_is_waited_out_quietly() {
    let ledger = Ledger::new(20);
    let (proxy, binary) = ledger.behind_proxy();
    let running = following(&binary);
    let lines_before = running.stderr().lines().count();
    proxy.provoke(IndexFault::Outage, || ledger.change());
    std::thread::sleep(Duration::from_secs(12));
    let lines = running.stderr().lines().count() - lines_before;
    assert!((1..=12).contains(&lines), "{lines} log lines for one outage");
    proxy.heal();
    ledger.assert_settles(&binary);
}

#[test]
fn requests_split_to_fit_and_only_the_oversized_row_is_a_dead_letter() {
    let ledger = Ledger::new(1);
    let (proxy, binary) = ledger.behind_proxy();
    let _running = following(&binary);
    proxy.set(IndexFault::SizeLimit(1 << 20));
    ledger.add(2..=60, "REPEAT('x', IF(n = 30, 2000000, 100000))");
    binary.run(&["wait", "--timeout", "90s"]).has_dead_letters();

    let letters = binary.ok(&["dead-letters", "list", "--json"]).json_lines();
    assert_eq!(letters.iter().map(|letter| &letter["key"]).collect::<Vec<_>>(), ["30"]);
    let mut expected = ledger.expected("ledger");
    expected.remove("30");
    ledger.assert_documents(&expected, &ledger.index);
}

#[test]
fn a_blocked_or_closed_index_pauses_and_resumes() {
    let ledger = Ledger::new(20);
    let (proxy, binary) = ledger.behind_proxy();
    let _running = following(&binary);
    let index = ledger.cluster.indices(&ledger.index).remove(0);
    let block = |name: &str, on: bool| ("PUT", "_settings", json!({ format!("index.blocks.{name}"): on }));
    let obstacles = [
        (block("write", true), block("write", false)),
        (block("read_only_allow_delete", true), block("read_only_allow_delete", false)),
        (("POST", "_close", Value::Null), ("POST", "_open", Value::Null)),
    ];
    let apply = |(method, path, body)| ledger.cluster.call(method, &format!("/{index}/{path}"), body);
    for (raise, lift) in obstacles {
        apply(raise);
        let before = proxy.traffic().writes;
        ledger.change();
        until("the index to refuse", || proxy.traffic().writes > before);
        assert_behind(&binary);
        assert_eq!(binary.status()["dead_letters"], 0);
        apply(lift);
        ledger.assert_settles(&binary);
    }
}

/// The cluster makes an index with a guessed mapping even for a request of deletes alone.
#[test]
fn a_deleted_index_is_rebuilt_with_its_mapping() {
    let ledger = Ledger::new(20);
    let binary = ledger.binary();
    let _running = following(&binary);
    let fields = ledger.cluster.fields(&ledger.index);
    for change in ["UPDATE ledger SET revision = 1 WHERE id = 2", "DELETE FROM ledger WHERE id = 1"] {
        let index = ledger.cluster.indices(&ledger.index).remove(0);
        ledger.cluster.call("DELETE", &format!("/{index}"), Value::Null);
        ledger.sql(change);
        ledger.assert_settles(&binary);
        assert_eq!(ledger.cluster.fields(&ledger.index), fields);
        assert_eq!(ledger.cluster.indices(&format!("{}*", ledger.name)).len(), 1);
    }
}

#[test]
fn requests_spread_over_the_nodes_and_pass_a_dead_one_by() {
    let ledger = Ledger::new(20);
    let flaky = TcpProxy::start(&ledger.cluster.url);
    flaky.play_dead();
    let nodes = [(); 2].map(|()| IndexProxy::start(&ledger.cluster.url));
    let binary = ledger.binary().set("--es", format!("http://127.0.0.1:{}", flaky.port));
    let binary = binary.also("--es", &nodes[0].url).also("--es", &nodes[1].url).set("--request-timeout", "2s");
    let _running = following(&binary);
    until("both live nodes to take writes", || {
        ledger.change();
        binary.wait();
        nodes.iter().all(|node| node.traffic().writes > 0)
    });
    ledger.assert_indexed();

    // Now one node is silent and one answers 503.
    flaky.drop_traffic();
    flaky.switch_to(&ledger.cluster.url);
    nodes[0].set(IndexFault::Outage);
    for _ in 0..3 {
        ledger.change();
        ledger.assert_settles(&binary);
    }
}

#[test]
fn changes_land_on_documents_from_a_writer_whose_clock_was_ahead() {
    let ledger = Ledger::new(5);
    ledger.binary().catch_up();
    let now = jiff::Timestamp::now().as_second() as u64;
    for hit in ledger.cluster.hits(&ledger.index) {
        let an_hour_on = hit.version + hit.version / now * 3600;
        let path = format!("/{}/_doc/{}?version_type=external&version={an_hour_on}", hit.index, hit.id);
        assert_eq!(ledger.cluster.request("PUT", &path, hit.source.get()).status, 200);
    }
    let fresh = ledger.binary();
    let _running = following(&fresh);
    ledger.change();
    ledger.assert_settles(&fresh);
}
