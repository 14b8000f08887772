//! Virtual columns depend on the session's time zone. TIMESTAMP values and keys must not.

use crate::support::{Case, Documents, Exact, MySqlOptions, oracle};

/// The oracle reads in UTC, so `column` is taken from an ordinary client instead. `n` numbers the rows.
fn as_a_client_sees(case: &Case, column: &str) -> Documents {
    let mut rows = case.expected_rows("t", "TRUE");
    for row in &mut rows {
        let value = case.value(&format!("SELECT {column} FROM t WHERE n = {}", row.document["n"].text()));
        row.document.insert(column.into(), if value == "NULL" { Exact::Null } else { Exact::Text(value) });
    }
    oracle::documents(rows)
}

/// Checks the binlog, a copy in chunks of one row, and rows that are read again by key.
fn assert_every_read(case: &Case, create: &str, insert: &str, column: &str) {
    case.sql(create);
    let start = case.position();
    case.sql(insert);
    let follow = |index| case.binlog2es().rule("t", &case.index(index), "");
    let (streamed, copied) = (follow("streamed"), follow("copied").set("--copy-rate", 9));
    streamed.catch_up_from(&start);
    case.assert_documents(&as_a_client_sees(case, column), &case.index("streamed"));
    copied.catch_up();
    case.assert_documents(&as_a_client_sees(case, column), &case.index("copied"));

    case.sql("SET binlog_row_image = MINIMAL; UPDATE t SET n = n + 100 WHERE n % 2 = 0");
    streamed.catch_up();
    case.assert_documents(&as_a_client_sees(case, column), &case.index("streamed"));
    streamed.ok(&["verify"]);
}

#[test]
fn a_generated_date_is_that_of_the_servers_zone() {
    assert_every_read(
        &Case::private(MySqlOptions::default().with(["--default-time-zone=+07:00"])),
        "CREATE TABLE t (id INT PRIMARY KEY, n INT, at TIMESTAMP(3) NULL, day DATE AS (DATE(at)))",
        "SET sql_mode = ''; INSERT INTO t (id, n, at) VALUES
           (1, 1, '2026-12-01 03:00'), (2, 2, '2026-12-01 06:59:59.999'), (3, 3, NULL), (4, 4, '1970-01-01 07:00:01')",
        "day",
    );
}

#[test]
fn timestamp_keys_stay_exact_when_the_clocks_go_back() {
    // 2026-10-25 01:00 UTC, when Central Europe goes from 03:00 back to 02:00.
    const FOLD: i64 = 1_792_890_000;
    for options in [MySqlOptions::default(), MySqlOptions::default().version("mariadb")] {
        let case = Case::private(options);
        case.sql(&format!(
            "USE mysql; INSERT INTO time_zone VALUES (1, 'N'); INSERT INTO time_zone_name VALUES ('Folding', 1);
             INSERT INTO time_zone_transition_type VALUES (1, 0, 3600, 0, 'W'), (1, 1, 7200, 1, 'S');
             INSERT INTO time_zone_transition VALUES (1, 1774746000, 1), (1, {FOLD}, 0);
             SET GLOBAL time_zone = 'Folding'"
        ));
        let instants =
            [1, FOLD - 7200, FOLD - 1800, FOLD - 1, FOLD, FOLD + 1800, FOLD + 3599, FOLD + 3600, 0x7FFF_FFFF];
        // NOW() is the only way to store the second of two equal local times from this zone.
        let row = |(n, seconds)| {
            format!("SET timestamp = {seconds}; INSERT INTO t (n, part) VALUES ({n}, 1), ({n} + 11, 2);")
        };
        assert_every_read(
            &case,
            "CREATE TABLE t (at TIMESTAMP NOT NULL DEFAULT NOW(), part INT, n INT, clock TIME AS (TIME(at)), PRIMARY KEY (at, part))",
            &instants.into_iter().enumerate().map(row).collect::<String>(),
            "clock",
        );
        assert_eq!(case.cluster.count(&case.index("copied")), 18);
    }
}

#[test]
fn a_virtual_column_follows_the_servers_sql_mode() {
    let options = MySqlOptions::default().version("8.4.2").with(["--sql-mode=TIME_TRUNCATE_FRACTIONAL"]);
    assert_every_read(
        &Case::private(options),
        "CREATE TABLE t (id INT PRIMARY KEY, n INT, exact TIME(3), whole TIME AS (exact))",
        "INSERT INTO t (id, n, exact) VALUES (1, 1, '10:00:00.9'), (2, 2, '23:59:59.5')",
        "whole",
    );
}
