//! `kill -9` at random moments under load: nothing is lost, and a reader never sees a step back.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::json;

use crate::scenario::{Chore, never_goes_back, series, writer};
use crate::support::case::BILLING;
use crate::support::{Binlog2es, Case, Certificates, Link, MySqlOptions, meanwhile, until};

const KILLS: u32 = 25;
const BILLS: u32 = 2000;
const TABLES: [&str; 3] = [BILLING[0], BILLING[1], "ticket"];

fn load(case: &Case) -> Binlog2es {
    case.load_billing();
    case.sql(&format!("CALL generate({BILLS}); CREATE TABLE ticket (id INT PRIMARY KEY, scan MEDIUMTEXT)"));
    case.follow(&TABLES)
}

/// Each ticket is inserted once and deleted once, so one that a reader saw go must never return.
fn never_revived(case: &Case) -> Chore<'_> {
    let (mut present, mut gone) = (BTreeSet::new(), BTreeSet::new());
    let mut session = case.session();
    Box::new(move || {
        let newest: u32 = session.value("SELECT COALESCE(MAX(id), 0) FROM ticket WHERE id > 0").parse().unwrap();
        let ids: Vec<_> = (newest.saturating_sub(300)..=newest).collect();
        let reply =
            case.cluster.call("POST", &format!("/{}/_mget?_source=false", case.index("ticket")), json!({"ids": ids}));
        for (id, document) in ids.into_iter().zip(reply["docs"].as_array().unwrap()) {
            if document["found"] == true {
                assert!(!gone.contains(&id), "ticket {id} came back");
                present.insert(id);
            } else if present.contains(&id) {
                gone.insert(id);
            }
        }
        std::thread::sleep(Duration::from_millis(50));
    })
}

fn assert_survives_kills(case: &Case, binlog2es: &Binlog2es) {
    let events = case.index("billing_event");
    let hot = || case.cluster.document(&events, "1").unwrap()["quantity"].clone();
    let mut ticket = 0;
    let chores = vec![
        writer(case.session(), move || {
            ticket += 1;
            format!(
                "UPDATE billing_event SET quantity = quantity + 1 WHERE id = 1;
                 BEGIN; INSERT INTO ticket (id) VALUES ({ticket}); DELETE FROM ticket WHERE id = {ticket} - 40; COMMIT"
            )
        }),
        // Each write adds a row that is never touched again, so no later change can hide its loss.
        writer(case.session(), {
            let mut bill = BILLS;
            move || {
                bill += 1;
                let first = fastrand::u32(2..BILLS);
                format!(
                    "BEGIN; CALL add_bills({bill}, {bill});
                     UPDATE billing_result SET tax = tax + 0.01 WHERE id BETWEEN {first} AND LEAST({first} + 10, {BILLS});
                     DELETE FROM billing_event WHERE id = {first}; COMMIT"
                )
            }
        }),
        never_goes_back(case, &events, "1", "quantity"),
        never_revived(case),
    ];
    meanwhile(chores, || {
        for kill in 0..KILLS {
            let before = hot();
            let mut running = binlog2es.spawn(&["run"]);
            // Some kills fall in start-up. The rest wait for the first write, however slow the machine is.
            if kill % 3 != 0 {
                until("the hot row to move", || {
                    running.assert_alive();
                    hot() != before
                });
            }
            std::thread::sleep(Duration::from_millis(fastrand::u64(..300)));
            let log = running.kill().stderr;
            assert!(!log.contains("more than --memory allows"), "a table was read again as a whole");
        }
    });
    binlog2es.catch_up();
    case.assert_followed(&TABLES);
}

#[test]
fn under_load() {
    let case = Case::new();
    // `over_tls` is the same test on the other link.
    let binlog2es = load(&case).link(Link::Plain);
    binlog2es.catch_up();
    assert_survives_kills(&case, &binlog2es);
}

/// The backlog has `parts` transactions of 2 MB. Between them are old states of the row that the reader watches.
fn assert_survives_kills_with_a_backlog(parts: u32) {
    let case = Case::private(MySqlOptions::default());
    let binlog2es = load(&case).set("--memory", "16MiB");
    binlog2es.catch_up();
    let (mut session, rows) = (case.session(), series(63));
    for part in 1..=parts {
        session.sql(&format!(
            "INSERT INTO ticket SELECT -{part}000 - n, REPEAT(SHA2(n, 256), 500) FROM {rows};
             UPDATE billing_event SET quantity = quantity + 1 WHERE id = 1"
        ));
    }
    case.sql(&format!("CALL recalculate({BILLS})"));
    assert_survives_kills(&case, &binlog2es);
}

#[test]
fn with_a_backlog_larger_than_memory() {
    assert_survives_kills_with_a_backlog(20);
}

#[test]
#[ignore = "reads a backlog of 340 MB again after each kill"]
fn with_a_backlog_twenty_times_the_memory() {
    assert_survives_kills_with_a_backlog(170);
}

#[test]
fn over_tls() {
    let certificates = Certificates::issue("127.0.0.1");
    let case = Case::private(MySqlOptions::default().gtids(true).with(certificates.mysqld_options()));
    case.sql(&format!("ALTER USER {} REQUIRE SSL", case.name));
    let url = format!("{}?ssl-mode=VERIFY_IDENTITY&ssl-ca={}", case.url(), certificates.ca.display());
    let binlog2es = load(&case).set("--mysql", url);
    binlog2es.catch_up();
    assert_survives_kills(&case, &binlog2es);
}
