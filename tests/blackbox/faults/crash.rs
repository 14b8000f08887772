//! Processes that die in the middle of their work.

use serde_json::json;

use super::ledger::{Ledger, following};
use crate::support::case::BILLING;
use crate::support::proxy::IndexFault;
use crate::support::{Case, MySqlServer, OpenSearchOptions, PATIENCE, shared, until};

#[test]
fn a_kill_inside_a_large_update_loses_nothing() {
    const ROWS: u64 = 200_000;
    let ledger = Ledger::new(ROWS);
    let (proxy, binary) = ledger.behind_proxy();
    binary.catch_up_from(&ledger.position());
    let running = binary.start();
    ledger.sql("UPDATE ledger SET revision = 1");
    until("a part of the update", || proxy.traffic().writes > 0);
    proxy.provoke(IndexFault::Withhold, || ());
    running.kill();
    assert!((1..ROWS).contains(&ledger.cluster.count(&ledger.index)), "the kill missed the update");

    binary.set("--es", &ledger.cluster.url).catch_up();
    ledger.assert_indexed();
}

#[test]
fn a_kill_inside_a_copy_resumes_mid_table() {
    const ROWS: u64 = 12_000;
    let ledger = Ledger::new(ROWS);
    let (proxy, binary) = ledger.behind_proxy();
    let running = binary.clone().set("--copy-rate", 2000).start();
    until("half of the copy", || proxy.traffic().writes >= ROWS / 2);
    proxy.provoke(IndexFault::Withhold, || ());
    running.kill();
    ledger.sql("DELETE FROM ledger WHERE id % 1000 = 1; UPDATE ledger SET revision = 1 WHERE id % 1000 = 2");

    proxy.heal();
    let _running = following(&binary);
    ledger.assert_indexed();
    let copied = binary.status()["rows_copied"].as_u64().unwrap();
    assert!((1..ROWS - 1000).contains(&copied), "{copied} rows were copied after the restart");
}

#[test]
#[ignore = "writes a binlog of over 4 GiB"]
fn a_transaction_past_4_gib_skips_nothing() {
    let server = MySqlServer::with(&["--innodb-buffer-pool-size=1G"]);
    let ledger = Ledger::on(&server, 10);
    ledger.sql("CREATE TABLE ballast (bytes LONGBLOB)");
    let binary = ledger.binary().patience(PATIENCE * 10);
    binary.catch_up();

    let mut session = ledger.session();
    session.sql("BEGIN; INSERT INTO ballast VALUES (REPEAT('a', 4 << 20))");
    for step in 0..540 {
        // Each update logs the row twice, so a step is 8 MiB.
        session.sql(&format!("UPDATE ballast SET bytes = REPEAT('{}', 4 << 20)", step % 10));
        session.sql(&format!("INSERT INTO ledger (id) VALUES (100 + {step})"));
    }
    session.sql("COMMIT");
    let sizes = session.rows("SHOW BINARY LOGS").into_iter().map(|file| file[1].parse::<u64>().unwrap());
    assert!(sizes.max().unwrap() > 1 << 32, "the transaction is too small");
    ledger.assert_catches_up(&binary);

    ledger.change();
    ledger.assert_catches_up(&binary);
}

#[test]
#[ignore = "starts three OpenSearch nodes"]
fn losing_one_of_three_nodes_loses_nothing() {
    let mut nodes = OpenSearchOptions::default().start_cluster(3);
    let case = Case::between(&shared::mysql(), &nodes[0]);
    case.load_billing();
    for table in BILLING {
        let settings = json!({"settings": {"number_of_shards": 3, "number_of_replicas": 1}});
        case.cluster.call("PUT", &format!("/{}", case.index(table)), settings);
    }
    let binary = nodes[1..].iter().fold(case.follow(&BILLING), |binary, node| binary.also("--es", &node.url));
    let binary = binary.patience(PATIENCE * 3);
    case.sql("CALL generate(20000)");
    let mut running = following(&binary);
    case.cluster.get("/_cluster/health?wait_for_status=green&timeout=100s");

    let written = || binary.status()["documents_written"].as_u64().unwrap();
    let before = written();
    std::thread::scope(|scope| {
        scope.spawn(|| case.sql("CALL recalculate(20000)"));
        until("the recalculation to reach the index", || written() > before);
        nodes[2].kill();
    });
    binary.wait();
    running.assert_alive();
    case.assert_followed(&BILLING);
}
