//! What only MariaDB has.

use crate::scenario::Step::{Copies, Decodes, Rereads};
use crate::scenario::{assert_arrives, assert_decoded, assert_follows};
use crate::support::{Case, HostedCase, MySql, MySqlOptions};

fn mariadb() -> HostedCase {
    Case::needing(MySql::is_mariadb, "mariadb")
}

#[test]
fn uuid_keys_and_addresses_keep_their_trailing_zeros() {
    assert_decoded(
        &mariadb(),
        "CREATE TABLE t (id UUID PRIMARY KEY, v4 INET4, v6 INET6)",
        "INSERT INTO t VALUES ('123e4567-e89b-12d3-a456-426614174000', '10.0.0.0', '2001:db8::'),
                              ('00000000-0000-0000-0000-000000000000', '0.0.0.0', '::'),
                              ('123e4567-e89b-72d3-a456-426614170020', '255.255.255.32', '::ffff:1.2.3.4'),
                              ('ffffffff-e89b-42d3-a456-000000000000', NULL, '1:0:0:2:0:0:0:3'),
                              ('00000000-e89b-42d3-a456-000000000001', NULL, '::1.2.3.4'),
                              ('00000000-e89b-42d3-a456-000000000002', NULL, '1:0:2:3:4:5:6:7'),
                              ('00000000-e89b-42d3-a456-000000000003', NULL, '::1')",
    );
}

#[test]
fn the_hidden_column_of_a_unique_text_is_no_field() {
    assert_decoded(
        &mariadb(),
        "CREATE TABLE t (id INT PRIMARY KEY, note TEXT UNIQUE, last INT)",
        "INSERT INTO t VALUES (1, 'a', 1), (2, 'b', 2); UPDATE t SET note = 'c' WHERE id = 1",
    );
}

#[test]
fn compressed_columns() {
    let case = mariadb();
    assert_arrives(
        &case,
        case.binlog2es(),
        "CREATE TABLE t (id INT PRIMARY KEY, note TEXT COMPRESSED, code VARCHAR(500) COMPRESSED, scan BLOB COMPRESSED)",
        Rereads(
            2,
            "INSERT INTO t VALUES (1, REPEAT('ก', 900), REPEAT('x', 500), REPEAT(0xFF, 900)), (2, 'short', '', '')",
        ),
    );
}

#[test]
fn history_rows_never_show() {
    assert_follows(
        &mariadb(),
        "CREATE TABLE t (id INT PRIMARY KEY, n INT) WITH SYSTEM VERSIONING;
         INSERT INTO t VALUES (1, 1), (2, 2), (3, 3); UPDATE t SET n = 0 WHERE id = 3",
        &[
            Rereads(3, "UPDATE t SET n = n + 10"),
            Rereads(3, "DELETE FROM t WHERE id = 2; UPDATE t SET id = 4 WHERE id = 1"),
            Rereads(4, "INSERT INTO t VALUES (2, 22); DELETE HISTORY FROM t"),
        ],
    );
}

#[test]
fn compressed_events() {
    assert_follows(
        &Case::private(
            MySqlOptions::default().version("mariadb").with(["--log-bin-compress", "--log-bin-compress-min-len=10"]),
        ),
        "CREATE TABLE t (id INT PRIMARY KEY, note TEXT)",
        &[
            Decodes("INSERT INTO t VALUES (1, REPEAT('a', 900)), (2, REPEAT('b', 900)), (3, REPEAT('c', 900))"),
            Decodes("UPDATE t SET note = REPEAT('d', 900) WHERE id = 1; DELETE FROM t WHERE id = 2"),
            Copies(2, "ALTER TABLE t ADD n INT DEFAULT 5 FIRST"),
        ],
    );
}

#[test]
fn gtids_of_several_domains() {
    let case = mariadb();
    case.sql("CREATE TABLE t (id INT PRIMARY KEY)");
    let binlog2es = case.follow(&["t"]);
    for (id, domain) in [0, 7, 0, 9, 7].into_iter().enumerate() {
        case.sql(&format!("SET gtid_domain_id = {domain}; INSERT INTO t VALUES ({id})"));
        binlog2es.catch_up();
        case.assert_followed(&["t"]);
    }
}
