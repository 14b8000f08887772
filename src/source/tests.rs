//! The stream and the queries against real servers, for what the binary does not show.

use std::ops::Bound::Unbounded;
use std::sync::Arc;

use test_support::{Case, MySql, MySqlOptions, block_on, runtime};

use super::events::Entry;
use super::log::Log;
use super::position::{Point, Position};
use super::server::{Server, is_lock_timeout};
use crate::config::{MysqlUrl, SslMode};
use crate::document::{Plan, RowsKind, Rule, TableMap, Target};
use crate::table::TableName;

fn connect(mysql: &MySql) -> Server {
    let mut url = MysqlUrl {
        host: mysql.url.host_str().unwrap().into(),
        port: mysql.port(),
        user: mysql.url.username().into(),
        password: Default::default(),
        database: String::new(),
        ssl_mode: SslMode::IfDemanded,
        ssl_ca: None,
    };
    mysql.url.password().into_iter().for_each(|password| url.password = crate::config::Secret::new(password));
    Server::new(url)
}

fn head(mysql: &MySql) -> Point {
    block_on(connect(mysql).head()).unwrap()
}

/// Visits the entries from a point to the present end of the log.
fn read_from(mysql: &MySql, from: &Point, mut visit: impl FnMut(Entry<'_>, &Position)) {
    let (server, end, _context) = (connect(mysql), head(mysql), runtime().enter());
    let mut visit = |entry: Entry<'_>, position: &Position| {
        visit(entry, position);
        Ok(())
    };
    Log::open(&server, &from.clone().into()).unwrap().read_to(&end, &mut visit).unwrap();
}

#[test]
fn only_a_crash_is_reported_wherever_the_stream_resumes() {
    for options in [MySqlOptions::default(), MySqlOptions::default().version("mariadb")] {
        let mut server = options.start();
        let first = head(&server);
        server.sql("CREATE DATABASE rotated; FLUSH BINARY LOGS; CREATE DATABASE stopped");
        server.restart();
        server.sql("CREATE DATABASE crashed");
        let crashed = head(&server).file;
        server.kill();
        server.start();
        server.sql("CREATE DATABASE last");

        let mut files = block_on(connect(&server).log_files()).unwrap().0;
        files.pop();
        let ends = files.into_iter().map(|(file, offset)| Point { file: file.into(), offset, ..first.clone() });
        let starts: Vec<_> = ends.filter(|end| end.reaches(&first)).chain([first.clone()]).collect();
        assert_eq!(starts.len(), 4);
        for start in starts {
            let mut crashes = Vec::new();
            read_from(&server, &start, |entry, position| {
                crashes.extend(matches!(entry, Entry::Crash).then(|| position.point.file.clone()));
            });
            assert_eq!(crashes, std::slice::from_ref(&crashed), "from {start}");
        }
    }
}

#[test]
fn a_transaction_names_its_connection() {
    let case = Case::needing(|mysql| !mysql.is_mariadb(), "8.4.2");
    let (start, mut session, mut connections) = (head(&case.mysql), case.session(), Vec::new());
    session.sql("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    read_from(&case.mysql, &start, |entry, _| {
        if let Entry::Connection(id) = entry {
            connections.push(id.to_string());
        }
    });
    let own = session.value("SELECT CONNECTION_ID()");
    assert_eq!(connections.iter().filter(|&id| *id == own).count(), 1);
}

/// Whether each statement on the table `parent` fires the cascade into `child`.
fn fired(case: &Case, statements: &[&str]) -> Vec<bool> {
    let mut cascades = block_on(connect(&case.mysql).cascades()).unwrap();
    cascades.retain(|cascade| cascade.child == TableName::new(&case.name, "child"));
    let [cascade] = &cascades[..] else { panic!("{cascades:?}") };
    let fires = |statement: &&str| {
        let (start, mut map, mut fired) = (head(&case.mysql), None, false);
        case.sql(statement);
        read_from(&case.mysql, &start, |entry, _| match entry {
            Entry::TableMap(body) if crate::document::table_of(body).unwrap().2 == b"parent" => {
                map = TableMap::parse(body).ok();
            }
            Entry::Rows { kind, rows, .. } if kind != RowsKind::Write => {
                fired |= cascade.is_fired_by(map.as_ref(), kind, rows);
            }
            _ => {}
        });
        fired
    };
    let answers = statements.iter().map(fires).collect();
    case.sql("DROP TABLE child, parent");
    answers
}

const CHILD: &str = "CREATE TABLE child (id INT PRIMARY KEY, code INT,
    FOREIGN KEY (code) REFERENCES parent (code) ON UPDATE CASCADE ON DELETE CASCADE)";
const UPDATES: [&str; 2] = ["UPDATE parent SET other = 7", "UPDATE parent SET code = 7"];

#[test]
fn a_cascade_finds_its_column_among_hidden_ones() {
    let hidden_key = ["--show-gipk-in-create-table-and-information-schema=OFF"];
    let case = Case::private(MySqlOptions::default().version("8.4.2").with(hidden_key));
    let fill = "INSERT INTO parent (other, code) VALUES (1, 1)";
    for parent in [
        "SET sql_generate_invisible_primary_key = ON; CREATE TABLE parent (other INT, code INT UNIQUE)",
        "CREATE TABLE parent (a INT INVISIBLE, other INT, b INT AS (other + 1), code INT UNIQUE)",
        "CREATE TABLE parent (other INT, KEY ((other + 1), (other + 2))); ALTER TABLE parent ADD code INT UNIQUE",
    ] {
        case.sql(&format!("{parent}; {CHILD}; {fill}"));
        assert_eq!(fired(&case, &UPDATES), [false, true], "{parent}");
    }
    case.sql(&format!(
        "CREATE TABLE parent (id INT PRIMARY KEY, other INT, code INT AS (other + 1) STORED UNIQUE); {CHILD};
         INSERT INTO parent (id, other) VALUES (1, 1)"
    ));
    let minimal = "SET binlog_row_image = MINIMAL; UPDATE parent SET other = 7";
    assert_eq!(fired(&case, &["UPDATE parent SET id = 2", minimal]), [false, true]);

    let case = Case::needing(MySql::is_mariadb, "mariadb");
    let parent = "CREATE TABLE parent (other INT, note TEXT UNIQUE); ALTER TABLE parent ADD code INT UNIQUE";
    case.sql(&format!("{parent}; {CHILD}; {fill}"));
    assert_eq!(fired(&case, &UPDATES), [false, true]);
    case.sql(&format!("CREATE TABLE parent (other INT, code INT UNIQUE) WITH SYSTEM VERSIONING; {CHILD}; {fill}"));
    assert_eq!(fired(&case, &["DELETE FROM parent"]), [true]);
}

fn plan_of(server: &Server, table: &TableName) -> Plan {
    let layout = block_on(server.layout_without_lock(table)).unwrap().unwrap();
    Plan::compile(Arc::new(layout), &Rule { table: table.table.clone(), ..Rule::default() }, Target::default()).unwrap()
}

#[test]
fn the_dictionary_is_read_under_lock_tables() {
    for case in [Case::needing(|_| true, ""), Case::needing(MySql::is_mariadb, "mariadb")] {
        let (server, parent, mut locker) = (connect(&case.mysql), TableName::new(&case.name, "parent"), case.session());
        locker.sql(&format!(
            "CREATE TABLE parent (code INT PRIMARY KEY, note LONGTEXT); {CHILD}; LOCK TABLES parent WRITE, child WRITE"
        ));
        let cascades = block_on(server.cascades()).unwrap();
        assert!(cascades.iter().any(|cascade| cascade.parent == parent && cascade.on_update == [0]));
        let plan = plan_of(&server, &parent);
        assert_eq!(plan.written_fields(), [("code", "code"), ("note", "note")]);
        assert!(block_on(server.layout_without_lock(&TableName::new(&case.name, "none"))).unwrap().is_none());

        assert!(is_lock_timeout(&block_on(server.layout(&parent)).unwrap_err()));
        let query = plan.select_range(Unbounded, Unbounded, None, 1).unwrap();
        assert!(is_lock_timeout(&block_on(server.select(&plan, query, 1)).err().unwrap()));
    }
}

#[test]
fn a_select_stops_the_server_soon_after_its_limit() {
    let case = Case::private(MySqlOptions::default().version("8.4.2").with(["--performance-schema=ON"]));
    case.sql("CREATE TABLE t (id INT AUTO_INCREMENT PRIMARY KEY, body LONGTEXT)");
    case.sql("INSERT INTO t (body) VALUES (REPEAT('x', 100000))");
    case.sql(&"INSERT INTO t (body) SELECT body FROM t;".repeat(9));
    let server = connect(&case.mysql);
    let plan = plan_of(&server, &TableName::new(&case.name, "t"));
    let query = plan.select_range(Unbounded, Unbounded, None, 1000).unwrap();
    let fetched = "SELECT count_fetch FROM performance_schema.table_io_waits_summary_by_table WHERE object_name = 't'";
    let rows_read = || case.value(fetched).parse::<u64>().unwrap();
    let before = rows_read();
    let selected = block_on(server.select(&plan, query, 250_000)).unwrap();
    assert_eq!((selected.changes.len(), selected.whole, selected.head), (3, false, head(&case.mysql)));

    // The lock waits for the SELECT to end on the server. Of the 512 rows, the sockets' buffers take a few dozen.
    case.sql("LOCK TABLES t WRITE");
    let read = rows_read() - before;
    assert!((3..160).contains(&read), "MySQL read {read} rows");
}

#[test]
fn a_query_over_the_packet_limit_is_a_fault_with_a_remedy() {
    let case = Case::private(MySqlOptions::default().with(["--max-allowed-packet=64K"]));
    case.sql("CREATE TABLE t (id VARCHAR(500) PRIMARY KEY)");
    let server = connect(&case.mysql);
    let plan = plan_of(&server, &TableName::new(&case.name, "t"));
    let select = |count| {
        let keys = vec!["k".repeat(500).into(); count];
        block_on(server.select(&plan, plan.select_keys(&keys).unwrap(), 1))
    };
    assert!(select(40).unwrap().whole);
    assert!(select(200).err().unwrap().to_string().contains("SET GLOBAL max_allowed_packet"));
}

#[test]
fn variables_give_whole_gtid_sets_the_zone_and_durability() {
    let server = MySqlOptions::default().version("8.4.2").gtids(true).start();
    for origin in 1..=40 {
        server.sql(&format!("SET gtid_next = '{}:1'; BEGIN; COMMIT", uuid::Uuid::from_u128(origin)));
    }
    let variables = || block_on(connect(&server).variables()).unwrap();
    assert!(server.gtids().len() > 1024);
    assert_eq!(variables().executed_gtids().unwrap(), server.gtids().parse().unwrap());

    // UTC from November to March, and an hour ahead for the rest of each year.
    let transitions = (2020..2037).flat_map(|year| [(year, "04", 1), (year, "11", 0)]);
    let transitions: Vec<_> =
        transitions.map(|(year, month, kind)| format!("(1, UNIX_TIMESTAMP('{year}-{month}-01'), {kind})")).collect();
    server.sql(&format!(
        "USE mysql; INSERT INTO time_zone VALUES (1, 'N'); INSERT INTO time_zone_name VALUES ('Summer', 1);
         INSERT INTO time_zone_transition_type VALUES (1, 0, 0, 0, 'W'), (1, 1, 3600, 1, 'S');
         INSERT INTO time_zone_transition VALUES {}",
        transitions.join(", ")
    ));
    let system_is_at_utc = server.value("SELECT @@system_time_zone") == "UTC";
    assert!(variables().is_at_utc() || !system_is_at_utc);
    for (zone, is_at_utc) in [("+00:00", true), ("+07:00", false), ("Summer", false)] {
        server.sql(&format!("SET GLOBAL time_zone = '{zone}'"));
        assert_eq!(variables().is_at_utc(), is_at_utc, "{zone}");
    }

    for (sync, flush, is_durable) in [(1, 1, true), (0, 1, false), (1, 2, false)] {
        server.sql(&format!("SET GLOBAL sync_binlog = {sync}, GLOBAL innodb_flush_log_at_trx_commit = {flush}"));
        assert_eq!(block_on(connect(&server).pulse()).unwrap().1, is_durable);
    }
}
