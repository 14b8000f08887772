//! Our connections to MySQL: the settings that they inherit, the locks that they hold, and what they wait for.

use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::scenario::{numbered_rows, series};
use crate::support::{Case, MySqlOptions, block_on, runtime, until};

/// Sets global variables, and leaves them for binlog2es alone: the test's own queries need the defaults.
fn assert_copies_under(case: &Case, label: &str, settings: &[&str]) {
    let (mut admin, index) = (case.session(), case.index(label));
    let binlog2es = case.binlog2es().rule("t", &index, "").set("--memory", "16MiB");
    let assign = |value: fn(&str) -> String| settings.iter().map(|&setting| value(setting)).collect::<String>();
    let set = assign(|setting| format!("SET GLOBAL {setting};"));
    let reset = assign(|setting| format!("SET GLOBAL {} = DEFAULT;", setting.split(' ').next().unwrap()));
    admin.sql(&set);
    binlog2es.catch_up();
    admin.sql("SET binlog_row_image = MINIMAL; UPDATE t SET n = n + 1");
    binlog2es.catch_up();
    binlog2es.ok(&["verify"]);
    admin.sql(&reset);
    case.assert_equal("t", &index);
}

#[test]
fn a_small_max_join_size_refuses_nothing() {
    let case = Case::private(MySqlOptions::default());
    case.sql("CREATE TABLE t (id INT PRIMARY KEY, n INT, name TEXT CHARSET gbk); INSERT INTO t VALUES (1, 0, '运费')");
    assert_copies_under(&case, "t", &["max_join_size = 10000"]);
}

#[test]
fn inherited_limits_and_modes_change_nothing() {
    for options in [MySqlOptions::default(), MySqlOptions::default().version("mariadb")] {
        let case = Case::private(options);
        // A key on a prefix is sorted without its index, and these keys differ only after 1,100 bytes.
        case.sql(&format!(
            "CREATE TABLE t (id TEXT CHARSET latin1, n INT, name TEXT CHARSET gbk, j JSON, PRIMARY KEY (id(1200)));
             INSERT INTO t SELECT CONCAT(REPEAT('k', 1100), REVERSE(n)), n, '运费', '[1]' FROM {}",
            series(1500)
        ));
        let mut settings = vec![
            "max_join_size = 1",
            "sql_select_limit = 1",
            "sql_safe_updates = 1",
            "sql_auto_is_null = 1",
            "sql_quote_show_create = 0",
            "max_sort_length = 64",
            "sort_buffer_size = 32768",
            "wait_timeout = 1",
            "net_write_timeout = 1",
            "net_read_timeout = 1",
            "autocommit = 0",
            "completion_type = 'RELEASE'",
            "sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES,PAD_CHAR_TO_FULL_LENGTH'",
            "init_connect = 'SET NAMES latin1; SET character_set_results = utf16; START TRANSACTION'",
        ];
        settings.extend(match case.mysql.is_mariadb() {
            true => ["max_statement_time = 0.01", "max_session_mem_used = 1000000"],
            false => ["max_execution_time = 10", "range_optimizer_max_mem_size = 1"],
        });
        assert_copies_under(&case, "t", &settings);
    }
}

#[test]
fn values_are_exact_when_no_statement_can_be_prepared() {
    let case = Case::private(MySqlOptions::default());
    let types = include_str!("../../fixtures/scenarios/types.sql").replace(" types ", " t ");
    case.sql(&format!("{types} ALTER TABLE t ADD n INT NOT NULL DEFAULT 0"));
    assert_copies_under(&case, "types", &["max_prepared_stmt_count = 0"]);

    case.sql(
        r"DROP TABLE t;
          CREATE TABLE t (`a?` VARCHAR(9), f FLOAT, t TIME(1), b VARBINARY(4), n INT, PRIMARY KEY (`a?`, f, t, b));
          INSERT INTO t VALUES ('it''s\?', 1.2345678, '-100:00:01.5', 0x00FF, 0), ('', 0.1, '12:01:01.5', '', 0)",
    );
    assert_copies_under(&case, "keys", &["max_prepared_stmt_count = 0"]);
}

/// A relay to MySQL. The first connection that carries `marker` goes silent after it, and stays open.
struct LostRoute {
    port: u16,
    lost: CancellationToken,
    _task: JoinSet<()>,
}

impl LostRoute {
    fn start(case: &Case, marker: &str) -> Self {
        let listener = block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let (port, lost, mut task) = (listener.local_addr().unwrap().port(), CancellationToken::new(), JoinSet::new());
        let (upstream, marker, signal) = (case.mysql.port(), Arc::<str>::from(marker), lost.clone());
        let accept = async move {
            let mut relays = JoinSet::new();
            while let Ok((mut client, _)) = listener.accept().await {
                let (marker, lost) = (marker.clone(), signal.clone());
                relays.spawn(async move {
                    let mut server = TcpStream::connect(("127.0.0.1", upstream)).await.unwrap();
                    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
                    let is_lost = tokio::select! {
                        is_lost = relay(from_client, to_server, &marker, &lost) => is_lost,
                        is_lost = relay(from_server, to_client, &marker, &lost) => is_lost,
                    };
                    if is_lost {
                        lost.cancel();
                        std::future::pending::<()>().await;
                    }
                });
            }
        };
        task.spawn_on(accept, runtime().handle());
        Self { port, lost, _task: task }
    }
}

/// True if it stopped at the marker, and false if the connection was closed.
async fn relay(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    marker: &str,
    lost: &CancellationToken,
) -> bool {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer).await
        && to.write_all(&buffer[..length]).await.is_ok()
    {
        if !lost.is_cancelled() && memchr::memmem::find(&buffer[..length], marker.as_bytes()).is_some() {
            return true;
        }
    }
    false
}

fn assert_lock_is_released(case: &Case, marker: &str) {
    let route = LostRoute::start(case, marker);
    let binlog2es = case.follow(&["t"]).set("--mysql", case.url_at(route.port));
    let _running = binlog2es.spawn(&["run"]);
    until("the route to be lost", || route.lost.is_cancelled());
    let alter =
        |seconds| case.session().try_sql(&format!("SET lock_wait_timeout = {seconds}; ALTER TABLE t COMMENT 'x'"));
    assert!(alter(1).is_err(), "the silent connection holds no lock");
    alter(25).expect("the server did not end the silent connection");
}

#[test]
fn a_silent_connection_loses_the_lock_of_a_layout() {
    let case = Case::private(MySqlOptions::default());
    numbered_rows(&case, 3);
    assert_lock_is_released(&case, "LIMIT 0");
}

#[test]
fn a_silent_connection_loses_the_lock_of_a_select() {
    let case = Case::private(MySqlOptions::default());
    numbered_rows(&case, 1);
    // One row that is larger than the sockets' buffers, so that the server cannot finish sending it.
    case.sql(
        "ALTER TABLE t MODIFY note LONGTEXT; SET sql_log_bin = 0; UPDATE t SET note = REPEAT('in a row', 4000000)",
    );
    assert_lock_is_released(&case, "in a row");
}

#[test]
fn a_blocked_applier_does_not_stall_a_copy() {
    let primary = MySqlOptions::default().version("8.4.2").gtids(false).start();
    let replica = primary.start_replica(&[]);
    let mut mysql = primary.clone();
    mysql.replica = Some(Box::new(replica.clone()));
    let case = Case::on(&mysql);
    numbered_rows(&case, 20);
    case.sql("CREATE TABLE busy (id INT PRIMARY KEY, n INT); INSERT INTO busy VALUES (1, 0), (2, 0)");
    let url = case.url();
    // Unlike `case`, this one does not wait for the replica before each command.
    let follow =
        |index| crate::support::Binlog2es::new(&replica, &url, &case.cluster.url).rule("t", &case.index(index), "");

    for (index, lock) in
        [("table", "LOCK TABLES busy READ"), ("row", "BEGIN; SELECT * FROM busy WHERE id = 1 FOR UPDATE")]
    {
        let mut locker = mysql.source().try_session(Some(&case.name)).unwrap();
        locker.sql(lock);
        case.sql("UPDATE busy SET n = n + 1 WHERE id = 1; UPDATE busy SET n = n + 1 WHERE id = 2");
        let under_way = "SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'";
        until("the applier to block", || replica.session().rows(under_way)[0][1] != "0");
        follow(index).patience(std::time::Duration::from_secs(40)).catch_up();
        case.assert_equal("t", &case.index(index));
    }
}

#[test]
fn a_copy_waits_for_an_applier_that_has_logged_but_not_committed() {
    let primary = MySqlOptions::default().version("8.4.2").gtids(false).start();
    let replica = primary.start_replica(&[]);
    let case = Case::on(&primary);
    numbered_rows(&case, 5);
    replica.await_replication(&primary);
    replica.sql(
        "INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so';
         SET GLOBAL rpl_semi_sync_source_timeout = 100000, GLOBAL rpl_semi_sync_source_enabled = ON",
    );
    let before = replica.position();
    case.sql("UPDATE t SET n = 1");
    until("the replica to log the update", || replica.position() != before);

    let binlog2es = case.follow(&["t"]).set("--mysql", case.url_at(replica.port()));
    let running = binlog2es.start();
    binlog2es.run(&["wait", "--timeout", "3s"]).exits(1);
    replica.sql("SET GLOBAL rpl_semi_sync_source_enabled = OFF");
    binlog2es.wait();
    case.assert_followed(&["t"]);
    running.stop();
}

#[test]
fn the_database_of_the_url_may_hold_a_dot() {
    let case = Case::private(MySqlOptions::default());
    numbered_rows(&case, 3);
    case.sql("CREATE DATABASE `shop.example`; CREATE TABLE `shop.example`.t LIKE t; INSERT INTO `shop.example`.t SELECT * FROM t");
    let url = format!("{}/shop.example", case.url().rsplit_once('/').unwrap().0);
    for (index, table) in [("plain", "t"), ("whole", "shop.example.t"), ("wildcard", "t*")] {
        let binlog2es = case.binlog2es().set("--mysql", &url).rule(table, &case.index(index), "unique_keys = true");
        binlog2es.catch_up();
        case.sql("UPDATE t SET n = n + 1; UPDATE `shop.example`.t SET n = n + 1");
        binlog2es.catch_up();
        case.assert_equal("t", &case.index(index));
        binlog2es.ok(&["verify", "--table", "t"]);
    }
}

#[test]
fn a_long_gtid_set_is_a_position() {
    let case = Case::private(MySqlOptions::default().version("8.4.2").gtids(true));
    numbered_rows(&case, 2);
    for origin in 1..=40 {
        case.sql(&format!("SET gtid_next = '{}:1'; BEGIN; COMMIT", uuid::Uuid::from_u128(origin)));
    }
    let position = case.mysql.gtids();
    case.sql("INSERT INTO t (id) VALUES (3)");
    case.follow(&["t"]).catch_up_from(&position);
    assert_eq!(Vec::from_iter(case.cluster.versions(&case.index("t")).into_keys()), ["3"]);
}
