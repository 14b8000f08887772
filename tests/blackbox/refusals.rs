//! A first start or a replay that cannot work exits 2 at once, with the cause and the remedy.

use std::time::Duration;

use crate::scenario::numbered_rows;
use crate::support::case::PASSWORD;
use crate::support::{Binlog2es, Case, MySqlOptions};

/// Far less than any retry loop would need to give up.
const PROMPTLY: Duration = Duration::from_secs(30);

#[track_caller]
fn assert_refused(binlog2es: Binlog2es, position: &str, cause: &str) {
    let binlog2es = binlog2es.patience(PROMPTLY);
    for command in ["run", "replay"] {
        binlog2es.run(&[command, "--from", position]).refuses(cause);
    }
}

#[test]
fn a_wrong_password() {
    let case = Case::new();
    numbered_rows(&case, 3);
    let url = case.url().replace(PASSWORD, &format!("{PASSWORD}-but-wrong"));
    assert_refused(case.follow(&["t"]).set("--mysql", url), &case.position(), "password");
}

#[test]
fn an_unreachable_mysql() {
    let mut case = Case::private(MySqlOptions::default());
    numbered_rows(&case, 3);
    let position = case.position();
    case.server().kill();
    assert_refused(case.follow(&["t"]), &position, &case.mysql.port().to_string());
}

#[test]
fn an_unreachable_cluster() {
    let case = Case::new();
    numbered_rows(&case, 3);
    let address = format!("127.0.0.1:{}", crate::support::free_port());
    let url = format!("http://elastic:{PASSWORD}@{address}");
    assert_refused(case.follow(&["t"]).set("--es", url), &case.position(), &address);
}

#[test]
fn a_missing_table() {
    let case = Case::new();
    assert_refused(case.follow(&["no_such_table"]), &case.position(), "no_such_table");
}

#[test]
fn a_missing_grant() {
    let case = Case::new();
    numbered_rows(&case, 3);
    for grant in ["SELECT", "REPLICATION SLAVE", "REPLICATION CLIENT"] {
        case.sql(&format!("REVOKE {grant} ON *.* FROM {}", case.name));
        assert_refused(case.follow(&["t"]), &case.position(), grant);
        case.sql(&format!("GRANT {grant} ON *.* TO {}", case.name));
    }
}

#[test]
fn a_binlog_that_is_off() {
    let case = Case::private(MySqlOptions::default().gtids(false).with(["--skip-log-bin"]));
    numbered_rows(&case, 3);
    assert_refused(case.follow(&["t"]), "binlog.000001:4", "log_bin");
}

#[test]
fn a_binlog_that_is_not_row() {
    let case = Case::private(MySqlOptions::default().with(["--binlog-format=MIXED"]));
    numbered_rows(&case, 3);
    assert_refused(case.follow(&["t"]), &case.position(), "binlog_format");
}

#[test]
fn a_malformed_position() {
    let case = Case::new();
    numbered_rows(&case, 3);
    for position in ["yesterday", "binlog.000001:", "binlog.000001:-4", "2026-13-01T00:00:00Z"] {
        assert_refused(case.follow(&["t"]), position, position);
    }
}

#[test]
fn a_position_that_is_purged_inside_an_event_or_past_the_end() {
    let case = Case::private(MySqlOptions::default().gtids(true));
    numbered_rows(&case, 3);
    let (purged, purged_gtids) = (case.position(), case.mysql.gtids());
    case.sql("DELETE FROM t WHERE id = 1");
    case.mysql.purge_binlogs();
    assert_refused(case.follow(&["t"]), &purged, "purged");
    assert_refused(case.follow(&["t"]), &purged_gtids, "purged");

    let position = case.position();
    case.sql("UPDATE t SET n = 1");
    let (file, offset) = position.split_once(':').unwrap();
    for beyond in [7, 1_000_000] {
        let position = format!("{file}:{}", offset.parse::<u64>().unwrap() + beyond);
        assert_refused(case.follow(&["t"]), &position, &position);
    }
}

#[test]
fn a_run_with_a_checkpoint_waits_for_mysql() {
    let mut case = Case::private(MySqlOptions::default());
    numbered_rows(&case, 3);
    let binlog2es = case.follow(&["t"]);
    binlog2es.catch_up();
    case.sql("UPDATE t SET n = 1");
    case.server().kill();
    let mut running = binlog2es.spawn(&["run", "--until-caught-up"]);
    running.await_warning(&["cannot connect to MySQL", &case.mysql.port().to_string()]);
    running.assert_alive();
    case.server().start();
    running.finish().exits(0);
    case.assert_followed(&["t"]);
}
