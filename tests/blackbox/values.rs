//! Every type at its limits, through the binlog and through a copy.

use serde_json::json;

use crate::scenario::{assert_decoded, assert_decoded_by};
use crate::support::{Case, MySqlOptions};

/// One row for each value, in a column between two others, so that a wrong length shows too.
fn assert_values(case: &Case, columns: &[(&str, &[&str])]) {
    let definitions: String =
        columns.iter().enumerate().map(|(at, (kind, _))| format!("c{at} {kind} NULL, ")).collect();
    let create = format!("CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY, {definitions} fence INT DEFAULT 7)");
    let mut writes = String::from("SET sql_mode = 'ALLOW_INVALID_DATES', time_zone = '+00:00'; BEGIN;");
    for (at, (_, values)) in columns.iter().enumerate() {
        writes += &format!("INSERT INTO t (c{at}) VALUES ({});", values.join("), ("));
    }
    // An update carries each value in both of its images.
    assert_decoded(case, &create, &(writes + "COMMIT; UPDATE t SET fence = 8 WHERE id % 2 = 0"));
}

#[test]
fn every_type_in_one_row() {
    let (create, writes) = include_str!("../../fixtures/scenarios/types.sql").split_once("CHARSET utf8mb4;").unwrap();
    let rename = |sql: &str| sql.replace(" types ", " t ");
    assert_decoded(
        &Case::new(),
        &rename(create),
        &format!("SET sql_mode = '', time_zone = '+00:00'; {}", rename(writes.trim())),
    );
}

#[test]
fn money_keeps_every_digit() {
    let nines = |whole: usize, fraction: usize| format!("{}.{}", "9".repeat(whole), "9".repeat(fraction));
    let (widest, longest) = (nines(35, 30), "9".repeat(65));
    assert_values(
        &Case::new(),
        &[
            ("DECIMAL(20,2)", &["123456789012345678.91", "-0.01", "0", "-1000000000.00", "1000000000.10"]),
            ("DECIMAL(65,30)", &[&widest, &format!("-{widest}"), "0.000000000000000000000000000001", "-12.5"]),
            ("DECIMAL(65,0)", &[&longest, &format!("-{longest}"), "0", "1000000000000000000"]),
            ("DECIMAL(9,9)", &["0.999999999", "-0.000000001", "0"]),
            ("DECIMAL(1,0)", &["9", "-9", "0"]),
            ("DECIMAL(18,4) UNSIGNED", &["99999999999999.9999", "0.0001"]),
        ],
    );
}

#[test]
fn the_first_row_does_not_decide_the_mapping() {
    let case = Case::new();
    case.sql("CREATE TABLE t (id INT PRIMARY KEY, amount DECIMAL(9,2)); INSERT INTO t VALUES (1, 5.00)");
    let binlog2es = case.follow(&["t"]);
    binlog2es.catch_up();
    case.sql("INSERT INTO t VALUES (2, 5.75)");
    binlog2es.catch_up();
    let sum = json!({"aggs": {"total": {"sum": {"field": "amount"}}}});
    assert_eq!(
        case.cluster.call("POST", &format!("/{}/_search", case.index("t")), sum)["aggregations"]["total"]["value"],
        10.75
    );
}

#[test]
fn integers_keep_their_sign() {
    assert_values(
        &Case::new(),
        &[
            // YEAR takes a place in the table map's list of signs on some servers and not on others.
            ("YEAR", &["0", "1901", "2155"]),
            ("INT", &["-2147483648", "-1", "2147483647"]),
            ("INT UNSIGNED", &["0", "4294967295"]),
            ("TINYINT", &["-128", "-1", "127"]),
            ("TINYINT UNSIGNED", &["0", "255"]),
            ("BOOLEAN", &["0", "1", "-7"]),
            ("SMALLINT", &["-32768", "-1", "32767"]),
            ("SMALLINT UNSIGNED", &["0", "65535"]),
            ("MEDIUMINT", &["-8388608", "-5", "-1", "8388607"]),
            ("MEDIUMINT UNSIGNED", &["0", "16777215"]),
            ("BIGINT", &["-9223372036854775808", "-1", "9223372036854775807"]),
            ("BIGINT UNSIGNED", &["0", "9223372036854775808", "18446744073709551615"]),
            ("INT(8) ZEROFILL", &["42", "4294967295"]),
            ("BIT(1)", &["0", "1"]),
            ("BIT(9)", &["256", "511"]),
            ("BIT(64)", &["0", "1", "18446744073709551615"]),
        ],
    );
}

#[test]
fn floats_are_the_shortest_that_read_back() {
    assert_values(
        &Case::new(),
        &[
            ("FLOAT", &["0.1", "16777217", "1.2345678", "3.402823466e38", "-3.402823466e38", "1e-45", "0", "-0e0"]),
            ("FLOAT(7,2)", &["12345.67", "-0.01"]),
            (
                "DOUBLE",
                &["0.1", "0.30000000000000004", "1.7976931348623157e308", "-5e-324", "1e21", "9007199254740993"],
            ),
        ],
    );
}

#[test]
fn labels() {
    let list = |count| (1..=count).map(|n| format!("'l{n}'")).collect::<Vec<_>>().join(",");
    assert_values(
        &Case::new(),
        &[
            (&format!("ENUM({})", list(300)), &["'l1'", "'l255'", "'l256'", "'l299'"]),
            (&format!("SET({})", list(64)), &["''", "'l1,l9,l64'", "'l64'", "18446744073709551615"]),
            (&format!("SET({})", list(17)), &["'l17'", "'l2,l16'"]),
            (
                r#"ENUM('ใหม่', 'it''s', 'a,b', '"q"', 'back\\slash', 'x'',''y', ')', 'line\nbreak')"#,
                &["1", "2", "3", "4", "5", "6", "7", "8"],
            ),
            (r#"SET('ค่าขนส่ง', 'it''s', '"q"')"#, &["7", "2"]),
            ("ENUM('3', '2', '')", &["1", "2", "3"]),
            ("ENUM('a')", &["'not a label'"]),
        ],
    );
}

#[test]
fn text_and_bytes() {
    let controls = "CONVERT(0x00010208090A0C0D1F227F5C2F USING utf8mb4)";
    assert_values(
        &Case::new(),
        &[
            ("CHAR(255)", &["''", "'padded  '", "REPEAT('😀', 255)", "' a'"]),
            ("CHAR(0)", &["''"]),
            ("VARCHAR(63)", &["'kept  '", controls, "REPEAT('😀', 63)"]),
            ("VARCHAR(64)", &["REPEAT('😀', 64)", "'\u{2028}\u{feff}\u{ffff}'"]),
            ("TINYTEXT", &["REPEAT('x', 255)"]),
            ("MEDIUMTEXT", &["REPEAT('ก', 30000)"]),
            ("BINARY(5)", &["''", "0x0020", "0x2020202020", "0xFF00FF0000"]),
            ("VARBINARY(300)", &["''", "0x00", "0xFF2000", "REPEAT(0xFB, 300)"]),
            ("TINYBLOB", &["0x00FF"]),
            ("LONGBLOB", &["REPEAT(0x80, 70000)"]),
        ],
    );
}

#[test]
fn json_of_every_shape() {
    let inside = "JSON_OBJECT('d', 123456789012345678.910, 'at', TIMESTAMP '2026-12-01 00:00:00.12', \
                  'day', DATE '2026-12-01', 'took', TIME '-01:02:03.5', 'small', -0.01)";
    let values = [
        "'{\"zone\": \"Z1\"}'",
        "'7'",
        "'\"text\"'",
        "'null'",
        "'false'",
        "'[]'",
        "'{}'",
        "'{\"\": 1, \".a\": 2, \"a..b\": 3, \"a\": {\"b\": [1, \"x\", {}]}, \"a.b\": 4}'",
        "'[-32768, 32767, 65536, -2147483649, 4294967295, 9223372036854775807, 18446744073709551615, 0.1, 1e300, 2.0]'",
        "JSON_OBJECT('k\"\\\\\n😀', 'v\"\\\\\n😀')",
        "JSON_OBJECT('large', REPEAT('x', 100000), 'after', JSON_ARRAY(1, 70000, TRUE, NULL))",
        "CONCAT(REPEAT('[', 30), REPEAT(']', 30))",
        "CONCAT('{\n  \"spread\":\r\n\t1\n}')",
        inside,
    ];
    assert_values(&Case::new(), &[("JSON", &values)]);
}

#[test]
fn json_that_was_changed_in_place() {
    assert_decoded(
        &Case::new(),
        "CREATE TABLE t (id INT PRIMARY KEY, j JSON)",
        r#"INSERT INTO t VALUES (1, '{"a": "a rather long string", "b": [1, 2, 3], "c": "last"}');
           UPDATE t SET j = JSON_SET(j, '$.a', 'short');
           UPDATE t SET j = JSON_REMOVE(j, '$.b[0]')"#,
    );
}

#[test]
fn dates_and_times_of_every_precision() {
    let datetimes = [
        "'0000-00-00'",
        "'2026-00-10 01:02:03'",
        "'2026-02-30'",
        "'2026-12-01'",
        "'0001-01-01 00:00:00.000001'",
        "'9999-12-31 23:59:59.499999'",
    ];
    let timestamps = ["'0000-00-00'", "'1970-01-01 00:00:01'", "'2024-02-29 23:59:59.120034'", "'2038-01-19 03:14:07'"];
    let times = [
        "'00:00:00'",
        "'-00:00:01.5'",
        "'-00:00:00.000001'",
        "'-00:00:00.1'",
        "'-12:34:56.789012'",
        "'-838:59:59'",
        "'838:59:59'",
        "'100:00:00.05'",
    ];
    let kinds = [("DATETIME", &datetimes[..]), ("TIMESTAMP", &timestamps), ("TIME", &times)];
    let named: Vec<_> =
        (0..=6).flat_map(|digits| kinds.map(|(kind, values)| (format!("{kind}({digits})"), values))).collect();
    let mut columns: Vec<_> = named.iter().map(|(kind, values)| (kind.as_str(), *values)).collect();
    columns.push((
        "DATE",
        &["'0000-00-00'", "'2026-12-00'", "'2026-02-30'", "'2024-02-29'", "'0000-01-01'", "'9999-12-31'"],
    ));
    assert_values(&Case::new(), &columns);
}

#[test]
fn no_zone_of_the_server_or_the_process_shows() {
    let case = Case::private(MySqlOptions::default().with(["--default-time-zone=+07:00"]));
    assert_decoded_by(
        &case,
        case.binlog2es().env("TZ", "PST8").set("--time-zone", "none"),
        "CREATE TABLE t (id INT PRIMARY KEY, local DATETIME(3), instant TIMESTAMP(6) NULL)",
        "INSERT INTO t VALUES (1, '2026-12-01 00:00:00.12', '2026-12-01 00:00:00')",
    );
    let expected = json!({"id": 1, "local": "2026-12-01T00:00:00.120", "instant": "2026-11-30T17:00:00.000000Z"});
    assert_eq!(case.cluster.document(&case.index("t"), "1"), Some(expected));
}

#[test]
fn a_row_of_17_mb_and_a_varchar_past_the_longest_term() {
    assert_decoded(
        &Case::private(MySqlOptions::default().with(["--max-allowed-packet=64M"])),
        "CREATE TABLE t (id INT PRIMARY KEY, scan LONGTEXT, thai VARCHAR(12000))",
        "INSERT INTO t VALUES (1, REPEAT('0123456789abcdefg', 1048576), NULL), (2, '', REPEAT('ก', 12000))",
    );
}

#[test]
fn spatial_types_are_geojson() {
    let shapes = [
        "POINT(100.5018 13.7563)",
        "POINT(500000 4000000)",
        "LINESTRING(0 0, 0.1 -1e-7)",
        "POLYGON((0 0, 9 0, 9 9, 0 0), (5 1, 8 1, 8 4, 5 1))",
        "POLYGON((0 0, 2 2, 2 0, 0 2, 0 0))",
        "MULTIPOINT(1 2, 3 4)",
        "MULTILINESTRING((0 0, 1 1), (2 2, 3 3))",
        "MULTIPOLYGON(((0 0, 1 0, 1 1, 0 0)), ((5 5, 6 5, 6 6, 5 5)))",
        "GEOMETRYCOLLECTION(POINT(1 2), LINESTRING(0 0, 1 1))",
        "GEOMETRYCOLLECTION EMPTY",
    ]
    .map(|shape| format!("ST_GeomFromText('{shape}')"));
    let on_earth = "ST_GeomFromText('POINT(13.75 80.5)', 4326)";
    assert_values(&Case::new(), &[("GEOMETRY", &shapes.each_ref().map(String::as_str)), ("POINT", &[on_earth])]);
}

#[test]
fn vectors() {
    let case = Case::needing(|mysql| mysql.version().0 == 9, "9.6.0");
    assert_values(&case, &[("VECTOR(3)", &["TO_VECTOR('[0.1, -2.5, 3e38]')", "TO_VECTOR('[1]')"])]);
}

#[test]
fn generated_and_invisible_columns() {
    assert_decoded(
        &Case::new(),
        "CREATE TABLE t (id INT PRIMARY KEY, net DECIMAL(9,2), tax DECIMAL(9,2) AS (net * 0.07) VIRTUAL,
                         total DECIMAL(9,2) AS (net * 1.07) STORED, unseen INT INVISIBLE DEFAULT 5, last INT)",
        "INSERT INTO t (id, net, last) VALUES (1, 100, 1), (2, 200, 2); UPDATE t SET net = 300 WHERE id = 2",
    );
}

#[test]
fn the_hidden_column_of_a_functional_index_is_no_field() {
    assert_decoded(
        &Case::needing(|mysql| !mysql.is_mariadb(), "8.4.2"),
        "CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(9), j JSON, KEY ((LOWER(name))), KEY ((CAST(j AS UNSIGNED ARRAY))));
         ALTER TABLE t ADD later INT",
        "INSERT INTO t VALUES (1, 'A', '[1, 2]', 5), (2, 'B', '[]', 6); UPDATE t SET name = 'C' WHERE id = 1",
    );
}

#[test]
fn odd_column_names_stay_text() {
    assert_decoded(
        &Case::new(),
        "CREATE TABLE t (`order` INT PRIMARY KEY, `a b` INT, `ยอด` INT, `q\"``\\` INT, `x.y` INT, `_foo` INT, `?` INT)",
        "INSERT INTO t VALUES (1, 2, 3, 4, 5, 6, 7)",
    );
}

#[test]
fn names_that_the_index_reserves_are_refused_at_start() {
    let case = Case::new();
    for (columns, name) in
        [("_id INT", "_id"), ("_source INT", "_source"), ("a INT, `a.b` INT", "a.b"), ("`a..b` INT", "a..b")]
    {
        case.sql(&format!("DROP TABLE IF EXISTS t; CREATE TABLE t (id INT PRIMARY KEY, {columns})"));
        case.follow(&["t"]).run(&["run", "--until-caught-up"]).refuses(name);
    }
}
