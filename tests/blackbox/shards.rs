//! Several MySQL servers that feed the same indices, each through its own process.

use std::time::Duration;

use crate::faults::ledger::{Ledger, following, numbers, twin};
use crate::rules::many_tables::qualified_rows;
use crate::rules::{Estate, assert_estate, estate};
use crate::support::{Binlog2es, Case, Documents, MySqlServer, meanwhile};

const PREFIXES: [&str; 2] = ["north-", "south-"];

fn prefixed(prefix: &str, documents: Documents) -> impl Iterator<Item = (String, crate::support::Document)> {
    documents.into_iter().map(move |(id, document)| (format!("{prefix}{id}"), document))
}

fn monthly_union(shards: &[Case; 2]) -> Estate {
    let mut union = Estate::new();
    for (case, prefix) in shards.iter().zip(PREFIXES) {
        let months = estate(qualified_rows(case, "bill_%"), |row| case.index(&row.document["period"].text()));
        for (index, documents) in months {
            union.entry(index).or_default().extend(prefixed(prefix, documents));
        }
    }
    union
}

/// Both servers have the same names and keys, so only the prefix keeps their documents apart.
#[test]
fn two_servers_of_64_tables_end_equal_to_their_union_under_load_and_kills() {
    const TABLES: u32 = 64;
    let server = MySqlServer::with(&[]);
    let north = Case::new();
    let south = twin(&north, &server);
    let shards = [north, south];
    for case in &shards {
        let create = |table| {
            format!(
                "CREATE TABLE bill_{table} (id INT PRIMARY KEY, period CHAR(7) NOT NULL, amount DECIMAL(18,4));
                 INSERT INTO bill_{table} SELECT n, CONCAT('2026-', 10 + n % 3), n FROM {};",
                numbers(1..=10)
            )
        };
        case.sql(&(0..TABLES).map(create).collect::<String>());
    }
    let binaries = [0, 1].map(|at| {
        shards[at].binlog2es().set("--id-prefix", PREFIXES[at]).rule("bill_*", &shards[at].index("{period}"), "")
    });

    let writers = shards.iter().zip(1..).map(|(case, seed)| {
        let (mut session, mut random) = (case.session(), fastrand::Rng::with_seed(seed));
        Box::new(move || {
            let (table, id, month) = (random.u32(..TABLES), random.u32(1..=12), random.u32(10..=12));
            session.sql(&match random.u32(..4) {
                0 => format!("DELETE FROM bill_{table} WHERE id = {id}"),
                1 => format!("REPLACE INTO bill_{table} VALUES ({id}, '2026-{month}', {seed})"),
                2 => format!("UPDATE bill_{table} SET period = '2026-{month}' WHERE id <= {id}"),
                _ => format!("UPDATE bill_{table} SET amount = amount + 0.01"),
            });
            std::thread::sleep(Duration::from_millis(10));
        }) as Box<dyn FnMut() + Send>
    });
    meanwhile(writers.collect(), || {
        for round in 0..5 {
            let running = binaries.each_ref().map(Binlog2es::start);
            // The first kills fall in the copy, and the later ones among live changes.
            if round == 2 {
                binaries.iter().for_each(Binlog2es::wait);
            }
            std::thread::sleep(Duration::from_millis(700));
            drop(running.map(|running| running.kill()));
        }
    });
    let _running = binaries.each_ref().map(following);
    let union = monthly_union(&shards);
    assert_estate(&shards[0], &union);

    // One document of each server goes missing. A repair on one server mends its own alone.
    let (index, documents) = union.first_key_value().unwrap();
    let lost = PREFIXES.map(|prefix| documents.keys().find(|id| id.starts_with(prefix)).unwrap());
    lost.iter().for_each(|id| shards[0].cluster.delete(index, id));
    binaries[0].ok(&["verify", "--repair", "--yes"]);
    let mut mended = union.clone();
    mended.get_mut(index).unwrap().remove(lost[1]);
    assert_estate(&shards[0], &mended);
    binaries[1].ok(&["verify", "--repair", "--yes"]);
    assert_estate(&shards[0], &union);
}

#[test]
fn no_server_cleans_up_or_reindexes_away_anothers_documents() {
    let server = MySqlServer::with(&[]);
    let north = Ledger::new(20);
    let south = Ledger::of(twin(&north, &server), 30);
    let binaries = [(&north, PREFIXES[0]), (&south, PREFIXES[1])].map(|(ledger, prefix)| {
        let binary = ledger.binary().set("--id-prefix", prefix);
        binary.catch_up();
        binary
    });
    let assert_union = || {
        let union =
            prefixed(PREFIXES[0], north.expected("ledger")).chain(prefixed(PREFIXES[1], south.expected("ledger")));
        north.assert_documents(&union.collect(), &north.index);
    };
    assert_union();

    south.change();
    server.purge_binlogs();
    binaries[1].catch_up();
    assert_union();
    south.sql("TRUNCATE ledger; INSERT INTO ledger (id) VALUES (1), (2)");
    binaries[1].catch_up();
    assert_union();

    let _running = binaries.each_ref().map(following);
    binaries[0].run(&["reindex", "--yes"]).refuses(&server.port().to_string());
    assert_union();
    north.change();
    south.change();
    binaries.iter().for_each(Binlog2es::wait);
    assert_union();
}

#[test]
fn a_second_server_without_a_prefix_of_its_own_is_refused() {
    let server = MySqlServer::with(&[]);
    for (first_prefix, second_prefix) in [(None, None), (Some("north-"), Some("north-")), (Some("north-"), None)] {
        let first = Ledger::new(20);
        let second = Ledger::of(twin(&first, &server), 5);
        let binary = |ledger: &Ledger, prefix: Option<&str>| {
            prefix.into_iter().fold(ledger.binary(), |binary, prefix| binary.set("--id-prefix", prefix))
        };
        let _running = following(&binary(&first, first_prefix));
        binary(&second, second_prefix).run(&["run", "--until-caught-up"]).refuses("prefix");
        let expected = prefixed(first_prefix.unwrap_or_default(), first.expected("ledger"));
        first.assert_documents(&expected.collect(), &first.index);
    }
}

#[test]
fn a_table_that_appears_does_not_take_the_index_of_a_stopped_server() {
    let (first, server) = (Ledger::new(20), MySqlServer::with(&[]));
    first.binary().catch_up();
    let second = twin(&first, &server);
    // With no rule, a table's index has its name.
    second.sql(&format!("CREATE TABLE {} (id INT PRIMARY KEY)", second.index("lease")));
    let running = following(&second.binlog2es().set("--table", second.index("le*")));
    second.sql(&format!("CREATE TABLE {0} (id INT PRIMARY KEY); INSERT INTO {0} VALUES (1)", first.index));
    running.await_log("give each server an id_prefix");
    first.assert_indexed();
}
