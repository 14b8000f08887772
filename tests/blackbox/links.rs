//! What both replica links must do with a large or a slow event.

use std::time::Duration;

use crate::scenario::series;
use crate::support::ledger::following;
use crate::support::proxy::TcpProxy;
use crate::support::usage::Usage;
use crate::support::{Binlog2es, Case, HostedCase, Link, MySqlOptions, Signal, until};

const COMPRESS: &str = "SET binlog_transaction_compression = ON, block_encryption_mode = 'aes-128-cbc'";

/// SQL for bytes that do not compress, and differ for each `n`. It needs the settings of [`COMPRESS`].
fn noise(bytes: usize) -> String {
    format!("AES_ENCRYPT(REPEAT('x', {bytes}), n, '0123456789abcdef')")
}

/// The server is private, because other tests' events would meet the proxy's faults and add to the peak memory.
fn empty_table() -> HostedCase {
    let case = Case::private(MySqlOptions::default().version("8.4.2"));
    case.sql("CREATE TABLE t (id INT PRIMARY KEY, body MEDIUMBLOB)");
    case
}

fn behind_proxy(case: &Case, link: Link) -> (TcpProxy, Binlog2es) {
    let proxy = TcpProxy::start(&case.mysql.source().url);
    let binlog2es = case.follow(&["t"]).set("--mysql", case.url_at(proxy.port)).link(link);
    (proxy, binlog2es)
}

/// On an idle source, `wait` can succeed before the link is up.
fn await_link(case: &Case, binlog2es: &Binlog2es) {
    case.sql("INSERT INTO t VALUES (0, '')");
    binlog2es.wait();
}

/// The transaction has 64 MB as it is sent, and 112 MB inflated.
fn assert_memory_is_bounded(link: Link) {
    let case = empty_table();
    case.sql("CREATE TABLE ignored LIKE t");
    let binlog2es = case.follow(&["t"]).set("--memory", "16MiB").link(link);
    let running = following(&binlog2es);
    await_link(&case, &binlog2es);
    let peak = || Usage::of(running.pid()).unwrap().peak_mib;
    let (idle, start) = (peak(), case.position());
    case.sql(&format!(
        "{COMPRESS}; BEGIN; INSERT INTO ignored SELECT n, {} FROM {};
         INSERT INTO t SELECT n, REPEAT(SHA2(n, 256), 250) FROM {}; DELETE FROM t WHERE id > 100; COMMIT",
        noise(64_000),
        series(1000),
        series(1500)
    ));
    binlog2es.wait();
    case.assert_followed(&["t"]);
    // Beside the setting there are zstd's window, and freed memory that the allocator keeps.
    assert!(peak() - idle < 32.0, "the stream took the peak from {idle:.0} to {:.0} MiB", peak());
    binlog2es.ok(&["replay", "--from", &start]);
    assert!(peak() - idle < 40.0, "the replay took the peak from {idle:.0} to {:.0} MiB", peak());
    assert_eq!(binlog2es.status()["rows_copied"], 0);
}

#[test]
fn a_large_compressed_transaction_keeps_the_memory_bound() {
    assert_memory_is_bounded(Link::Plain);
}

#[test]
fn a_large_compressed_transaction_keeps_the_memory_bound_over_tls() {
    assert_memory_is_bounded(Link::Tls);
}

/// The event takes 14 seconds, and the limit on silence is 11.
fn assert_slow_event_arrives(link: Link) {
    let case = empty_table();
    let (proxy, binlog2es) = behind_proxy(&case, link);
    let mut running = following(&binlog2es);
    await_link(&case, &binlog2es);
    // A stop and a continuation interrupt the read of the socket, which is no reason to connect again.
    running.signal(Signal::SIGSTOP);
    std::thread::sleep(Duration::from_millis(100));
    running.signal(Signal::SIGCONT);
    proxy.throttle(100_000);
    case.sql("INSERT INTO t VALUES (1, REPEAT('x', 1400000))");
    until("the row", || {
        assert!(!running.stderr().contains("replica link"), "the link was opened again");
        case.cluster.document(&case.index("t"), "1").is_some()
    });
    proxy.heal();
    binlog2es.wait();
    case.assert_followed(&["t"]);
}

#[test]
fn an_event_that_arrives_slowly_is_not_a_silence() {
    assert_slow_event_arrives(Link::Plain);
}

#[test]
fn an_event_that_arrives_slowly_is_not_a_silence_over_tls() {
    assert_slow_event_arrives(Link::Tls);
}

/// Damage that repeats at one point stops the process, and a broken link must not.
#[test]
fn a_link_cut_inside_a_compressed_transaction_is_not_damage() {
    let case = empty_table();
    let (proxy, binlog2es) = behind_proxy(&case, Link::Tls);
    let running = following(&binlog2es);
    await_link(&case, &binlog2es);
    proxy.throttle(500_000);
    case.sql(&format!("{COMPRESS}; INSERT INTO t SELECT n, {} FROM {}", noise(10_000), series(400)));
    std::thread::sleep(Duration::from_millis(500));
    proxy.cut();
    running.await_warning(&["replica link"]);
    proxy.heal();
    binlog2es.wait();
    case.assert_followed(&["t"]);
    assert!(!running.stop().stderr.contains("damaged"));
}

/// Its rows are decoded before its checksum arrives.
#[test]
fn a_damaged_compressed_transaction_never_reaches_the_index() {
    let case = empty_table();
    // The proxy cannot find the text in an encrypted stream. zstd leaves it as it is, because it lies in noise.
    let (proxy, binlog2es) = behind_proxy(&case, Link::Plain);
    let running = following(&binlog2es);
    await_link(&case, &binlog2es);
    proxy.damage("pay to the bearer");
    let body = format!("CONCAT({}, IF(n = 20, 'pay to the bearer', ''))", noise(10_000));
    case.sql(&format!("{COMPRESS}; INSERT INTO t SELECT n, {body} FROM {}", series(50)));
    running.await_warning(&["checksum"]);
    binlog2es.wait();
    case.assert_followed(&["t"]);
    assert_eq!(binlog2es.status()["documents_written"], 51);
}
