//! A replica link that dies, stalls, lies or is shared.

use std::time::Duration;

use super::ledger::{Ledger, following};
use crate::support::proxy::{IndexFault, TcpProxy};
use crate::support::{Binlog2es, Http, Link, MySqlOptions, MySqlServer, free_port, meanwhile, until};

pub fn behind_proxy(ledger: &Ledger) -> (TcpProxy, Binlog2es) {
    let proxy = TcpProxy::start(&ledger.mysql.source().url);
    let binary = ledger.binary().set("--mysql", ledger.url_at(proxy.port));
    (proxy, binary)
}

/// Starts the binlog afresh at this file number, and forgets all GTIDs.
pub fn reset_binlog(server: &MySqlServer, number: u32) {
    let is_renamed = !server.is_mariadb() && server.version() >= (8, 2);
    server.sql(&format!("RESET {} TO {number}", if is_renamed { "BINARY LOGS AND GTIDS" } else { "MASTER" }));
}

#[test]
fn a_silent_link_fails_health_and_is_replaced() {
    let ledger = Ledger::new(20);
    let (proxy, binary) = behind_proxy(&ledger);
    let address = format!("127.0.0.1:{}", free_port());
    let _running = following(&binary.clone().set("--http", &address).set("--lag-alarm", "2s"));
    let http = Http::at(&format!("http://{address}"));
    let is_healthy = || http.request("GET", "/health", "").status == 200;
    until("health", is_healthy);

    proxy.drop_traffic();
    ledger.change();
    until("health to show the stall", || !is_healthy());
    proxy.heal();
    ledger.assert_settles(&binary);
    until("health to recover", is_healthy);
}

#[test]
fn a_link_cut_inside_transactions_loses_nothing() {
    let ledger = Ledger::new(2000);
    let (proxy, binary) = behind_proxy(&ledger);
    let _running = following(&binary);
    proxy.throttle(100_000);
    for _ in 0..4 {
        ledger.change();
        std::thread::sleep(Duration::from_millis(400));
        proxy.cut();
    }
    proxy.heal();
    ledger.assert_settles(&binary);
}

#[test]
fn a_damaged_event_never_reaches_the_index() {
    let ledger = Ledger::new(5);
    let (proxy, binary) = behind_proxy(&ledger);
    // The proxy cannot find the text in an encrypted stream.
    let binary = binary.link(Link::Plain);
    let mut running = following(&binary);
    proxy.damage("pay to the bearer");
    ledger.sql("UPDATE ledger SET note = 'pay to the bearer' WHERE id = 1");
    running.await_log("checksum");
    assert!(!proxy.damage_is_pending());
    ledger.assert_settles(&binary);
    running.assert_alive();
}

#[test]
fn a_server_that_hangs_up_on_a_stalled_reader_is_dialled_again() {
    let server = MySqlServer::with(&["--net-write-timeout=1"]);
    let ledger = Ledger::on(&server, 1);
    let (proxy, binary) = ledger.behind_proxy();
    let binary = binary.set("--memory", "16MiB");
    let _running = following(&binary);
    // More than the memory setting and the sockets hold together.
    proxy.provoke(IndexFault::RefuseRequests(503), || {
        (1..=40).for_each(|batch| ledger.add(batch * 100..=batch * 100 + 9, "REPEAT('x', 100000)"));
    });
    std::thread::sleep(Duration::from_secs(4));
    proxy.heal();
    ledger.assert_settles(&binary);
}

#[test]
fn the_checkpoint_passes_file_999999_and_a_change_of_checksum() {
    let server = MySqlServer::with(&[]);
    reset_binlog(&server, 999_999);
    let ledger = Ledger::on(&server, 20);
    let binary = ledger.binary();
    binary.catch_up();
    // Each of these starts a new file.
    for statement in ["FLUSH BINARY LOGS", "SET GLOBAL binlog_checksum = NONE", "SET GLOBAL binlog_checksum = CRC32"] {
        let running = following(&binary);
        ledger.change();
        server.sql(statement);
        ledger.change();
        ledger.assert_settles(&binary);
        assert_eq!(binary.status()["rows_copied"], 0);
        running.stop();
        assert_eq!(binary.status()["checkpoint"], server.position());
    }
    assert!(server.position().contains(".1000002:"), "{}", server.position());
}

#[test]
fn gtids_with_holes_and_tags_all_arrive() {
    const ORIGIN: &str = "aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee";
    let server = MySqlOptions::default().version("8.4.2").gtids(true).start();
    let ledger = Ledger::on(&server, 1);
    let binary = ledger.binary();
    binary.catch_up();
    let mut id = 1;
    for gtids in [&["1", "3"][..], &["2"], &["audit:1", "audit:3"], &["audit:2", "4"]] {
        for gtid in gtids {
            id += 1;
            ledger.sql(&format!("SET gtid_next = '{ORIGIN}:{gtid}'; INSERT INTO ledger (id) VALUES ({id})"));
        }
        let running = following(&binary);
        ledger.assert_indexed();
        assert_eq!(binary.status()["rows_copied"], 0);
        running.stop();
    }
}

#[test]
fn two_runs_and_a_replay_share_one_server() {
    let server = MySqlServer::with(&[]);
    let ledger = Ledger::on(&server, 20);
    let start = server.position();
    let indices = ["first", "second", "third"].map(|name| ledger.index(name));
    let [first, second, third] = indices.each_ref().map(|index| ledger.binlog2es().rule("ledger", index, ""));
    let _running = [following(&first), following(&second)];
    let links = || server.session().rows("SELECT id FROM information_schema.processlist WHERE command LIKE 'Binlog%'");
    // The link by which a start finds its place stays listed until a heartbeat fails.
    std::thread::sleep(Duration::from_millis(3500));
    let before = links();
    assert_eq!(before.len(), 2);

    ledger.change();
    let write = || {
        ledger.change();
        std::thread::sleep(Duration::from_millis(20));
    };
    meanwhile(vec![Box::new(write)], || third.ok(&["replay", "--from", &start]));
    third.ok(&["replay", "--from", &start]);
    first.wait();
    second.wait();
    indices.iter().for_each(|index| ledger.assert_equal("ledger", index));
    let after = links();
    assert!(before.iter().all(|link| after.contains(link)), "a reader was thrown off");
}
