//! Schema changes, and changes that log no rows, while running and while stopped.

use crate::scenario::Step::{Copies, Decodes};
use crate::scenario::{assert_follows, numbered_rows};
use crate::support::{Case, MySqlOptions, meanwhile};

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, middle VARCHAR(9), tax DECIMAL(9,2), total DECIMAL(9,2));
    INSERT INTO t VALUES (1, 'ก', 7, 107), (2, 'b', 14, 214)";

#[test]
fn old_rows_and_a_new_schema() {
    let steps = [
        Copies(
            4,
            "INSERT INTO t VALUES (3, 'c', 21, 321); ALTER TABLE t DROP middle; INSERT INTO t VALUES (4, 28, 428)",
        ),
        Copies(5, "ALTER TABLE t ADD country CHAR(2) DEFAULT 'TH' FIRST; INSERT INTO t VALUES ('CN', 5, 35, 535)"),
        Copies(5, "ALTER TABLE t RENAME COLUMN tax TO vat; UPDATE t SET vat = 0 WHERE id = 1"),
    ];
    let case = Case::new();
    assert_follows(&case, TABLE, &steps);
    assert_eq!(case.cluster.fields(&case.index("t"))["country"]["type"], "keyword");
}

#[test]
fn tax_and_total_never_trade_places() {
    let case = Case::new();
    let reader = || {
        for (index, id) in ["t", "late"].into_iter().flat_map(|index| [(index, "3"), (index, "4")]) {
            if let Some(bill) = case.cluster.document(&case.index(index), id) {
                assert_eq!([&bill["tax"], &bill["total"]], ["21.00", "321.00"]);
            }
        }
    };
    let swap = "INSERT INTO t VALUES (3, '', 21, 321); ALTER TABLE t MODIFY tax DECIMAL(9,2) AFTER total;
                INSERT INTO t VALUES (4, '', 321, 21)";
    meanwhile(vec![Box::new(reader)], || assert_follows(&case, TABLE, &[Copies(4, swap)]));
}

#[test]
fn changes_that_leave_the_table_map_as_it_was() {
    let setup = "CREATE TABLE t (id INT PRIMARY KEY, e ENUM('a', 'b'), n TINYINT, word VARCHAR(9) CHARSET latin1);
                 INSERT INTO t VALUES (1, 'a', 1, 'x')";
    let steps = [
        Copies(
            3,
            "INSERT INTO t VALUES (2, 'b', 2, 'é'); ALTER TABLE t MODIFY e ENUM('c', 'b', 'a'); INSERT INTO t VALUES (3, 'c', 3, '')",
        ),
        Copies(3, "ALTER TABLE t MODIFY n TINYINT UNSIGNED; UPDATE t SET n = 100, word = 'x' WHERE id = 2"),
        Copies(3, "ALTER TABLE t MODIFY word VARCHAR(9) CHARSET tis620; UPDATE t SET word = 'ค่า' WHERE id = 1"),
    ];
    assert_follows(&Case::new(), setup, &steps);
}

#[test]
fn changes_that_rewrite_values_or_ids() {
    let steps = [
        Copies(2, "ALTER TABLE t MODIFY tax DECIMAL(12,4), CONVERT TO CHARACTER SET tis620"),
        Copies(2, "ALTER TABLE t DROP PRIMARY KEY, ADD PRIMARY KEY (middle, id); DELETE FROM t WHERE id = 2"),
    ];
    assert_follows(&Case::new(), TABLE, &steps);
}

#[test]
fn statements_in_unusual_dress() {
    let case = Case::new();
    let elsewhere = format!("USE mysql; ALTER TABLE `{0}` . `t` ADD c INT DEFAULT 3; USE {0}", case.name);
    let steps = [
        Copies(2, "/* a tool's note */ alter\ttable /*!50100 t */ add a INT DEFAULT 1, ALGORITHM = COPY"),
        Copies(2, "SET sql_mode = 'ANSI_QUOTES'; ALTER TABLE \"t\" ADD \"b\" INT DEFAULT 2; SET sql_mode = DEFAULT"),
        Copies(2, &elsewhere),
        Copies(2, "PREPARE change_it FROM 'ALTER TABLE t DROP a'; EXECUTE change_it"),
    ];
    assert_follows(&case, TABLE, &steps);
}

#[test]
fn an_online_schema_change_under_a_wildcard() {
    let case = Case::new();
    case.sql(TABLE);
    let binlog2es = case.binlog2es().rule("*", &case.index("{@table}"), "unique_keys = true");
    let running = binlog2es.start();
    binlog2es.wait();
    for (round, (shadow, old)) in [("_t_gho", "_t_del"), ("_t_new", "_t_old")].into_iter().enumerate() {
        case.sql(&format!(
            "CREATE TABLE {shadow} LIKE t; INSERT INTO {shadow} SELECT * FROM t; ALTER TABLE {shadow} ADD c{round} INT DEFAULT 1;
             CREATE VIEW view{round} AS SELECT * FROM t"
        ));
        binlog2es.wait();
        case.sql(&format!("RENAME TABLE t TO {old}, {shadow} TO t; UPDATE t SET total = total + 1 WHERE id = 1"));
        binlog2es.wait();
        case.sql(&format!("DROP TABLE {old}"));
        binlog2es.wait();
        case.assert_followed(&["t"]);
    }
    assert_eq!(case.cluster.indices(&format!("{}*", case.name)), [case.index("t@1")]);
    running.stop();
}

#[test]
fn a_swap_makes_the_index_equal_to_the_new_table() {
    let swap = "CREATE TABLE _t_gho (id INT PRIMARY KEY, total DECIMAL(9,2), tax DECIMAL(9,2));
                INSERT INTO _t_gho VALUES (2, 214, 14), (3, 321, 21); INSERT INTO t VALUES (9, '', 0, 0);
                RENAME TABLE t TO _t_del, _t_gho TO t; DROP TABLE _t_del; INSERT INTO t VALUES (4, 428, 28)";
    assert_follows(&Case::new(), TABLE, &[Copies(3, swap)]);
}

#[test]
fn a_table_that_is_gone_keeps_its_documents_until_its_name_is_taken() {
    let case = Case::new();
    numbered_rows(&case, 5);
    let (binlog2es, index) = (case.follow(&["t"]), case.index("t"));
    let running = binlog2es.start();
    for (round, removal) in ["DROP TABLE t", "RENAME TABLE t TO archive; DELETE FROM archive"].into_iter().enumerate() {
        binlog2es.wait();
        let last = case.expected("t");
        case.sql(removal);
        binlog2es.wait();
        case.assert_documents(&last, &index);
        case.sql(&format!("CREATE TABLE t (id INT PRIMARY KEY, note TEXT); INSERT INTO t VALUES ({round}, 'new')"));
        binlog2es.wait();
        case.assert_followed(&["t"]);
    }
    running.stop();
}

#[test]
fn truncate() {
    let steps = [
        Copies(1, "INSERT INTO t (id) VALUES (3); TRUNCATE t; INSERT INTO t (id) VALUES (1)"),
        Copies(0, "TRUNCATE TABLE t"),
        Decodes("INSERT INTO t (id) VALUES (5)"),
    ];
    assert_follows(&Case::new(), TABLE, &steps);
}

#[test]
fn partitions() {
    let setup = "CREATE TABLE t (id INT PRIMARY KEY) PARTITION BY RANGE (id) (PARTITION a VALUES LESS THAN (10),
                   PARTITION b VALUES LESS THAN (20), PARTITION c VALUES LESS THAN (30), PARTITION d VALUES LESS THAN (40));
                 CREATE TABLE spare (id INT PRIMARY KEY);
                 INSERT INTO t VALUES (1), (11), (21), (31); INSERT INTO spare VALUES (22)";
    let steps = [
        Copies(4, "INSERT INTO t VALUES (2), (32); ALTER TABLE t DROP PARTITION a"),
        Copies(3, "ALTER TABLE t TRUNCATE PARTITION b"),
        Copies(3, "ALTER TABLE t EXCHANGE PARTITION c WITH TABLE spare"),
    ];
    assert_follows(&Case::new(), setup, &steps);
}

#[test]
fn cascades() {
    let setup = "CREATE TABLE country (id INT PRIMARY KEY);
        CREATE TABLE merchant (id INT PRIMARY KEY, country INT, FOREIGN KEY (country) REFERENCES country (id) ON DELETE CASCADE);
        CREATE TABLE agent (id INT PRIMARY KEY);
        CREATE TABLE t (id INT PRIMARY KEY, merchant INT, agent INT,
                        FOREIGN KEY (merchant) REFERENCES merchant (id) ON DELETE CASCADE ON UPDATE CASCADE,
                        FOREIGN KEY (agent) REFERENCES agent (id) ON DELETE SET NULL);
        INSERT INTO country VALUES (1), (2); INSERT INTO merchant VALUES (1, 1), (2, 1), (3, 2); INSERT INTO agent VALUES (1);
        INSERT INTO t VALUES (1, 1, 1), (2, 2, 1), (3, 3, 1)";
    let steps = [
        Copies(2, "DELETE FROM merchant WHERE id = 1"),
        Copies(2, "DELETE FROM agent"),
        Copies(2, "UPDATE merchant SET id = 9 WHERE id = 2"),
        Copies(1, "DELETE FROM country WHERE id = 2"),
    ];
    assert_follows(&Case::new(), setup, &steps);
}

#[test]
fn a_cascade_within_the_table_that_is_added_later() {
    let setup =
        "CREATE TABLE t (id INT PRIMARY KEY, parent INT); INSERT INTO t VALUES (1, NULL), (2, 1), (3, 2), (4, NULL)";
    let steps = [
        Copies(4, "ALTER TABLE t ADD FOREIGN KEY (parent) REFERENCES t (id) ON DELETE CASCADE"),
        Copies(1, "DELETE FROM t WHERE id = 1"),
    ];
    assert_follows(&Case::new(), setup, &steps);
}

#[test]
fn a_table_number_reused_after_a_restart_is_not_mistaken() {
    let mut case = Case::private(MySqlOptions::default());
    numbered_rows(&case, 2);
    case.sql("CREATE TABLE twin LIKE t");
    let binlog2es = case.follow(&["t"]);
    let running = binlog2es.start();
    binlog2es.wait();
    // The first table opened after each start gets the same number.
    for (id, table) in [(3, "t"), (4, "twin")] {
        case.server().kill();
        case.server().start();
        case.sql(&format!("INSERT INTO {table} (id) VALUES ({id})"));
    }
    case.sql("INSERT INTO t (id) VALUES (5)");
    binlog2es.wait();
    case.assert_followed(&["t"]);
    running.stop();
}

#[test]
fn ddl_that_changes_no_document_costs_no_copy() {
    let case = Case::new();
    numbered_rows(&case, 20);
    let (binlog2es, index) = (case.follow(&["t"]), case.index("t"));
    binlog2es.catch_up();
    let running = binlog2es.start();
    for statement in [
        "CREATE INDEX by_n ON t (n)",
        "ALTER TABLE t ADD INDEX by_note (note(5)), COMMENT 'bills'",
        "DROP INDEX by_n ON t",
        "ANALYZE TABLE t",
        "CREATE TABLE IF NOT EXISTS t (other INT)",
        "ALTER TABLE t MODIFY id INT COMMENT 'the key'",
        "CREATE TABLE twin LIKE t",
        "ALTER TABLE twin ADD t INT",
    ] {
        case.sql(&format!("{statement}; UPDATE t SET n = n + 1 WHERE id = 1"));
        binlog2es.wait();
        assert_eq!(binlog2es.status()["rows_copied"], 0, "after {statement}");
    }
    case.assert_equal("t", &index);
    running.stop();
}

#[test]
fn a_change_that_the_mapping_cannot_take_names_reindex() {
    let case = Case::new();
    numbered_rows(&case, 3);
    let binlog2es = case.follow(&["t"]);
    binlog2es.catch_up();
    case.sql("ALTER TABLE t DROP n, ADD n POINT; UPDATE t SET n = POINT(1, 2)");
    binlog2es.run(&["run", "--until-caught-up"]).refuses("`n`").says("reindex");
    binlog2es.ok(&["reindex", "--fresh-mapping"]);
    case.sql("DELETE FROM t WHERE id = 1");
    binlog2es.catch_up();
    case.assert_followed(&["t"]);
}

#[test]
fn a_table_that_is_dropped_while_stopped_keeps_its_last_documents() {
    let case = Case::new();
    case.sql("CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(9) CHARSET tis620, card_number INT)");
    let index = case.index("t");
    let binlog2es = case.binlog2es().rule("t*", &index, "unique_keys = true\nexclude = ['card_number']");
    binlog2es.catch_up();
    assert!(!crate::faults::store::holds(&binlog2es.state(), "card_number"));
    case.sql("INSERT INTO t VALUES (1, 'ค่าขนส่ง', 4111); DROP TABLE t");
    binlog2es.catch_up();
    assert_eq!(case.cluster.document(&index, "1"), Some(serde_json::json!({"id": 1, "name": "ค่าขนส่ง"})));
}
