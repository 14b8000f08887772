//! A server that is not at UTC. Its data does not say which zone a DATETIME is in, so the user must.

use crate::faults::ledger::following;
use crate::support::{Case, MySqlOptions};

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, at DATETIME); INSERT INTO t VALUES (1, '2026-12-01 03:00:00')";

#[test]
fn a_first_start_asks_for_the_zone_of_datetimes() {
    let case = Case::private(MySqlOptions::default().with(["--default-time-zone=+07:00"]));
    case.sql(TABLE);
    let binary = case.follow(&["t"]);
    // A refused start must not leave a store that makes the next one pass.
    for _ in 0..2 {
        binary.run(&["run", "--until-caught-up"]).exits(2).says("--time-zone");
    }
    assert_eq!(case.cluster.count(&case.index("t")), 0);

    let rule = |index: &str, keys: &str| case.binlog2es().rule("t", &case.index(index), keys);
    let answers = [
        ("t", binary.set("--time-zone", "Asia/Bangkok"), "+07:00"),
        ("none", rule("none", "").set("--time-zone", "none"), ""),
        ("rule", rule("rule", "time_zone = 'Asia/Bangkok'"), "+07:00"),
        ("both", rule("both", "time_zone = 'Asia/Tokyo'").set("--time-zone", "Asia/Bangkok"), "+09:00"),
    ];
    for (index, binary, offset) in answers {
        binary.catch_up();
        assert_eq!(
            case.cluster.document(&case.index(index), "1").unwrap()["at"],
            format!("2026-12-01T03:00:00{offset}")
        );
    }
}

#[test]
fn neither_an_existing_store_nor_a_table_without_datetimes_is_asked() {
    let case = Case::private(MySqlOptions::default().with(["--default-time-zone=+00:00"]));
    case.sql(TABLE);
    let binary = case.follow(&["t"]);
    binary.catch_up();
    case.sql("SET GLOBAL time_zone = '+07:00'; INSERT INTO t VALUES (2, '2026-12-02 03:00:00')");
    let _running = following(&binary);
    case.assert_followed(&["t"]);
    assert_eq!(binary.status()["rows_copied"], 0);

    case.sql(
        "CREATE TABLE u (id INT PRIMARY KEY, day DATE, at TIMESTAMP); INSERT INTO u VALUES (1, '2026-12-01', NOW())",
    );
    case.follow(&["u"]).catch_up();
    case.assert_followed(&["u"]);
}
