//! A month of bills from a real MySQL into a real OpenSearch, both on loopback and gone at the end.
//!
//!     make demo [ARGS=BILLS]

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use serde_json::json;
use test_support::case::BILLING;
use test_support::{Binlog2es, Case, Cluster, MySqlServer, OpenSearchOptions, free_port};

fn main() {
    let bills: u32 = std::env::args().nth(1).map_or(100_000, |bills| bills.parse().expect("a number of bills"));

    println!("Starting MySQL and OpenSearch. The first time, they are installed from conda-forge.");
    let opensearch = std::thread::spawn(|| OpenSearchOptions::default().full_speed().start());
    let mysql = MySqlServer::with(&["--innodb-buffer-pool-size=512M"]);
    let opensearch = opensearch.join().expect("OpenSearch did not start");
    let case = Case::between(&mysql, &opensearch);
    case.load_billing();

    println!("Generating {bills} bills and recalculating them five times: {} row changes.", 7 * u64::from(bills));
    let month_start = case.position();
    case.sql(&format!("CALL generate({bills}); CALL recalculate({bills})"));

    let page = format!("127.0.0.1:{}", free_port());
    println!("\n$ binlog2es run --from {month_start} --http {page}\nThe status page is at http://{page}/\n");
    let binlog2es = case.binlog2es().set("--http", &page).patience(Duration::from_secs(3600));
    let running = binlog2es.start_from(&month_start);
    show_backlog(&binlog2es);

    show_search(&opensearch);
    let (in_mysql, in_index) = (case.value("SELECT SUM(amount) FROM billing_result"), exact_total(&opensearch));
    println!("\nThe month's total\n  in MySQL:      {in_mysql} THB\n  in OpenSearch: {in_index} THB");
    assert_eq!(in_mysql, in_index, "the totals differ");
    for table in BILLING {
        assert_eq!(opensearch.count(table), u64::from(bills), "{table} has the wrong number of documents");
    }

    if std::io::stdin().is_terminal() {
        println!("\nThe page is still at http://{page}/. Press Enter to stop the servers.");
        let _ = std::io::stdin().read_line(&mut String::new());
    }
    running.stop();
}

fn show_backlog(binlog2es: &Binlog2es) {
    let start = Instant::now();
    let mut barrier = binlog2es.spawn(&["wait", "--timeout", "1h"]);
    println!("{:>8} {:>12} {:>14} {:>12}  bottleneck", "seconds", "backlog MB", "changes read", "written");
    loop {
        let drained = !barrier.is_alive();
        let status = binlog2es.status();
        let number = |name| status[name].as_f64().unwrap_or_default();
        println!(
            "{:8.1} {:12.1} {:14} {:12}  {}",
            start.elapsed().as_secs_f64(),
            number("lag_bytes") / 1e6,
            number("changes_read"),
            number("documents_written"),
            status["bottleneck"].as_str().unwrap_or_default(),
        );
        if drained {
            barrier.finish().exits(0);
            return println!(
                "Drained. {} writes were saved because a later change replaced them.",
                number("writes_saved")
            );
        }
        std::thread::sleep(Duration::from_millis(500));
    }
}

fn show_search(cluster: &Cluster) {
    let search = json!({"size": 3, "query": {"term": {"fee_name": "ค่าขนส่ง"}}, "sort": {"amount": "desc"}});
    println!("\nPOST /billing_result/_search {search}");
    for hit in cluster.call("POST", "/billing_result/_search", search)["hits"]["hits"].as_array().unwrap() {
        let fields = ["bill_no", "fee_name", "amount", "status"].map(|name| hit["_source"][name].as_str().unwrap());
        println!("  {}", fields.join("  "));
    }
}

/// The `sum` aggregation adds in floating point, so money is added as BigDecimal.
fn exact_total(cluster: &Cluster) -> String {
    let total = json!({"scripted_metric": {
        "init_script": "state.sum = BigDecimal.ZERO",
        "map_script": "state.sum = state.sum.add(new BigDecimal(params._source.amount))",
        "combine_script": "state.sum.toPlainString()",
        "reduce_script": "def sum = BigDecimal.ZERO; for (part in states) { sum = sum.add(new BigDecimal(part)) } \
                          return sum.toPlainString()",
    }});
    let reply = cluster.call("POST", "/billing_result/_search", json!({"size": 0, "aggs": {"total": total}}));
    reply["aggregations"]["total"]["value"].as_str().unwrap().into()
}
