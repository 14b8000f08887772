//! The bottleneck, the lag and the alarm.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::with_listener;
use crate::faults::ledger::{Ledger, following};
use crate::support::proxy::{IndexFault, TcpProxy};
use crate::support::{Binlog2es, PATIENCE, meanwhile, retry, until};

const STEADY: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_millis(100);

fn lag(status: &Value) -> f64 {
    status["lag_seconds"].as_f64().unwrap()
}

/// Waits until `status` has named the stage at every look for a while, since a name that flickers is no answer.
#[track_caller]
fn await_steady(binary: &Binlog2es, stage: &str) -> Value {
    retry(PATIENCE, || {
        let since = Instant::now();
        loop {
            match binary.status() {
                status if status["bottleneck"] != stage => return Err(format!("not {stage}: {status}")),
                status if since.elapsed() > STEADY => return Ok(status),
                _ => sleep(LOOK_EVERY),
            }
        }
    })
}

/// Runs `body` under a light and steady load.
fn under_load<T>(ledger: &Ledger, body: impl FnOnce() -> T) -> T {
    let change = || {
        ledger.change();
        sleep(LOOK_EVERY);
    };
    meanwhile(vec![Box::new(change)], body)
}

#[test]
fn an_idle_source_is_idle_and_has_no_lag() {
    let ledger = Ledger::new(50);
    let binary = ledger.binary();
    let _running = following(&binary);
    ledger.change();
    ledger.assert_settles(&binary);
    await_steady(&binary, "idle");
    // The last commit is seconds old by now. Other tests write to this server, so the log may be a moment ahead.
    until("no lag at all", || {
        let status = binary.status();
        lag(&status) == 0.0 && status["lag_bytes"] == 0 && status["drain_seconds"] == 0.0
    });
    assert!(binary.ok(&["status"]).stdout.contains("active, healthy"));
}

#[test]
fn a_slow_source_is_named() {
    let ledger = Ledger::new(0);
    let link = TcpProxy::start(ledger.url());
    let binary = ledger.binary().set("--mysql", ledger.url_at(link.port));
    let _running = following(&binary);
    link.throttle(50_000);
    for batch in 0..100 {
        ledger.add(batch * 10..=batch * 10 + 9, "REPEAT('x', 2000)");
    }
    let status = await_steady(&binary, "source");
    assert!(status["source_problem"].is_null(), "MySQL is slow, not away: {status}");
    assert!(lag(&status) > 1.0 && status["lag_bytes"].as_u64() > Some(0), "{status}");
    link.heal();
    ledger.assert_settles(&binary);
    await_steady(&binary, "idle");
}

#[test]
fn a_slow_index_is_named() {
    let ledger = Ledger::new(50);
    let (proxy, binary) = ledger.behind_proxy();
    let _running = following(&binary);
    proxy.set(IndexFault::Delay(Duration::from_millis(1500)));
    let status = under_load(&ledger, || await_steady(&binary, "index"));
    assert!(status["refusals"] == 0 && status["index_problem"].is_null(), "it is slow, not failing: {status}");
    proxy.heal();
    ledger.assert_settles(&binary);
}

#[test]
fn a_refusing_index_is_named() {
    let ledger = Ledger::new(50);
    let (proxy, binary) = ledger.behind_proxy();
    let _running = following(&binary);
    for fault in [IndexFault::RefuseItems(2), IndexFault::RefuseRequests(429)] {
        let status = under_load(&ledger, || {
            proxy.provoke(fault, || {});
            await_steady(&binary, "index")
        });
        assert!(status["refusals"].as_u64() > Some(0), "{status}");
        assert!(status["evidence"].as_str().unwrap().contains("429"), "{status}");
    }
    proxy.heal();
    ledger.assert_settles(&binary);
}

#[test]
fn a_stall_is_growing_lag_one_warning_bad_health_and_one_recovery() {
    let ledger = Ledger::new(5);
    let (proxy, binary) = ledger.behind_proxy();
    let (binary, http) = with_listener(binary.set("--lag-alarm", "3s").set("--log-format", "json"));
    binary.catch_up();
    let running = following(&binary);
    let logged = |level: &str, text: &str| {
        let log = running.stderr();
        let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).expect("a log line is not JSON"));
        lines.filter(|line| line["level"] == level && line["message"].as_str().unwrap().contains(text)).count()
    };
    assert_eq!(http.request("GET", "/health", "").status, 200);

    let before = Instant::now();
    proxy.provoke(IndexFault::RefuseRequests(503), || ledger.change());
    let after = Instant::now();
    while after.elapsed() < Duration::from_secs(6) {
        let (least, lag, most) = (after.elapsed().as_secs_f64(), lag(&binary.status()), before.elapsed().as_secs_f64());
        // MariaDB dates a commit to the second.
        assert!((least - 1.0..most + 1.0).contains(&lag), "a commit {least} to {most} s old shows as {lag} s of lag");
        sleep(5 * LOOK_EVERY);
    }
    let health = http.request("GET", "/health", "");
    assert!(health.status == 503 && health.text.contains("past the alarm of 3s"), "{health:?}");
    assert_eq!((logged("WARN", "past the alarm"), logged("INFO", "lag has recovered")), (1, 0));

    proxy.heal();
    ledger.assert_settles(&binary);
    running.await_log("lag has recovered");
    assert_eq!(http.request("GET", "/health", "").status, 200);
    assert_eq!((logged("WARN", "past the alarm"), logged("INFO", "lag has recovered")), (1, 1));
}

#[test]
fn the_lag_of_a_stopped_process_is_the_age_of_the_first_commit_since() {
    let ledger = Ledger::new(5);
    let binary = ledger.binary();
    binary.catch_up();
    ledger.change();
    sleep(Duration::from_secs(1));
    let status = binary.status();
    assert!(status["role"] == "stopped" && lag(&status) >= 1.0 && status["lag_bytes"].as_u64() > Some(0), "{status}");
}

#[test]
fn the_live_delay_is_told_from_the_age_of_a_backlog() {
    let ledger = Ledger::new(5);
    let (proxy, binary) = ledger.behind_proxy();
    let _running = following(&binary);
    let live_delay = |status: &Value| status["live_delay_seconds"].as_f64().unwrap();
    proxy.provoke(IndexFault::RefuseRequests(503), || ledger.add(100..=2000, "NULL"));
    until("a backlog with no live change", || {
        let status = binary.status();
        lag(&status) > 2.0 && live_delay(&status) == 0.0
    });
    ledger.sql("UPDATE ledger SET revision = 7 WHERE id = 3");
    until("the live change to be late too", || {
        let status = binary.status();
        (1.0..lag(&status)).contains(&live_delay(&status))
    });
    proxy.heal();
    ledger.assert_settles(&binary);
    until("no delay", || live_delay(&binary.status()) == 0.0);
}
