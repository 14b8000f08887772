//! This build carries on from the stores and the leases of commit 787009d, with no new copy.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use crate::faults::dead_letters;
use crate::rules::{assert_estate, estate};
use crate::standby::{await_publication, await_role, stand_by};
use crate::support::ledger::{following, narrow_mapping};
use crate::support::oracle::ExpectedRow;
use crate::support::stores::{self, Restored};
use crate::support::{Binlog2es, Case, Exact, install, meanwhile, process, setting};

const RELEASE: &str = "787009d";

fn restore(moment: &str) -> Restored {
    Restored::new(&format!("{RELEASE}/{moment}"))
}

/// Changes each table. In `ledger`, rows 1 and 2 lie before the cursor of an unfinished copy, and row 99 after it.
fn change(case: &Case) {
    case.sql(&format!(
        "UPDATE ledger SET amount = amount + 1 WHERE id IN (1, 99); DELETE FROM ledger WHERE id = 2;
         UPDATE {} SET big = 8 WHERE zone = 'north'; UPDATE orders_a SET period = '2026-11' WHERE id = 3",
        case.index("fees")
    ));
}

/// Every index equals its table, as `fixtures/stores/binlog2es.toml` shapes it.
#[track_caller]
fn assert_equal(case: &Case, binary: &Binlog2es) {
    let place_order = |row: &mut ExpectedRow| {
        let document = &mut row.document;
        row.key = vec![format!("{}.orders_a", case.name), document["order_no"].text()];
        document.remove("secret");
        let amount = document.remove("amount").unwrap();
        document.insert("total".into(), amount);
        document.insert("placed_at".into(), Exact::Text(format!("{}+07:00", document["placed_at"].text())));
        case.index(&format!("orders-{}", document["period"].text()))
    };
    let mut expected = estate(case.expected_rows("orders_a", "amount > 0"), place_order);
    expected.insert(case.index("ledger"), case.expected("ledger"));
    expected.insert(case.index("fees"), case.expected(&case.index("fees")));
    assert_estate(case, &expected);
    binary.ok(&["verify"]);
}

fn rows_copied(binary: &Binlog2es) -> u64 {
    binary.status()["rows_copied"].as_u64().unwrap()
}

/// The rows of `ledger` after the cursor of the store's one unfinished copy.
fn rows_left(restored: &Restored) -> u64 {
    let cursors = Vec::from_iter(restored.records.values().filter_map(|record| record["pass"]["cursor"].as_str()));
    let [cursor] = cursors[..] else { panic!("the store has the cursors {cursors:?}") };
    let left = restored.case.value(&format!("SELECT COUNT(*) FROM ledger WHERE id > {cursor}")).parse().unwrap();
    assert!((20..80).contains(&left), "with {left} rows left, the store is not in the middle of a copy");
    left
}

#[test]
fn an_idle_store_writes_only_what_has_changed() {
    let Restored { case, binary, .. } = &restore("idle");
    let everything = format!("{}*", case.name);
    let versions = || BTreeSet::from_iter(case.cluster.versions(&everything));
    let (indices, before) = (case.cluster.indices(&everything).len(), versions());
    change(case);
    let running = following(binary);
    assert_eq!(rows_copied(binary), 0);
    assert_equal(case, binary);
    let written = Vec::from_iter(versions().difference(&before).map(|(id, _)| id.clone()));
    assert_eq!(written, ["1", "99", &format!("{}.orders_a:NO-3", case.name), "north:0100"]);
    assert_eq!(case.cluster.indices(&everything).len(), indices);

    // The store that this build has now written to opens as well.
    running.stop();
    change(case);
    let _running = following(binary);
    assert_eq!(rows_copied(binary), 0);
    assert_equal(case, binary);
}

#[test]
fn a_stored_layout_decodes_the_last_rows_of_a_dropped_table() {
    let Restored { case, binary, .. } = &restore("idle");
    let fees = case.index("fees");
    change(case);
    let last = case.expected(&fees);
    case.sql(&format!("DROP TABLE {fees}"));
    let _running = following(binary);
    case.assert_documents(&last, &fees);
    assert_eq!(rows_copied(binary), 0);
}

#[test]
fn an_unfinished_copy_reads_only_the_rest() {
    let restored = restore("copying");
    let Restored { case, binary, .. } = &restored;
    change(case);
    let _running = following(binary);
    assert_eq!(rows_copied(binary), rows_left(&restored));
    assert_equal(case, binary);
}

#[test]
fn an_unfinished_rebuild_reads_only_the_rest_and_is_swapped_in() {
    let restored = restore("rebuilding");
    let (Restored { case, binary, .. }, index) = (&restored, restored.case.index("ledger"));
    change(case);
    let _running = following(binary);
    binary.ok(&["reindex", "--table", "ledger"]);
    assert_eq!(case.cluster.indices(&index), [format!("{index}@2")]);
    assert_eq!(rows_copied(binary), rows_left(&restored));
    assert_equal(case, binary);
}

/// The process has the two letters of `fixtures/stores/changes.sql`, can retry and clear them, and has copied nothing.
#[track_caller]
fn assert_has_the_letters(case: &Case, binary: &Binlog2es) {
    binary.run(&["wait", "--timeout", "90s"]).has_dead_letters();
    assert_eq!(dead_letters::keys(binary), ["3", "4"]);
    // Unlogged, so that only reading the row again can find the new value.
    case.sql("SET sql_log_bin = 0; UPDATE ledger SET revision = 5 WHERE id = 3");
    binary.run(&["dead-letters", "retry"]).has_dead_letters();
    assert_eq!(dead_letters::keys(binary), ["4"]);
    case.sql("UPDATE ledger SET revision = 6 WHERE id = 4");
    binary.wait();
    assert_eq!(rows_copied(binary), 0);
    assert_equal(case, binary);
}

#[test]
fn dead_letters_are_kept() {
    let Restored { case, binary, .. } = &restore("dead-letters");
    assert_eq!(dead_letters::keys(binary), ["3", "4"]);
    change(case);
    let _running = binary.start();
    await_role(binary, "active");
    assert_has_the_letters(case, binary);
}

#[test]
fn a_standby_takes_over_a_captured_lease() {
    let Restored { case, lease, .. } = &restore("dead-letters");
    let standby = stores::binary(case);
    let renew = || {
        lease.renew(&case.cluster);
        std::thread::sleep(Duration::from_millis(500));
    };
    let _standing = meanwhile(vec![Box::new(renew)], || {
        let standing = stand_by(&standby);
        await_publication();
        standing
    });
    change(case);
    await_role(&standby, "active");
    assert_has_the_letters(case, &standby);
}

/// `TEST_RELEASED_BINARY`, or a build from the repository's history.
fn released_binary() -> PathBuf {
    let build = |folder: &std::path::Path| {
        let archive = folder.join("source.tar");
        std::fs::create_dir_all(folder).unwrap();
        let mut export = Command::new("git");
        export.args(["-C", env!("CARGO_MANIFEST_DIR"), "archive", RELEASE, "--output"]).arg(&archive);
        let (mut unpack, mut cargo) = (Command::new("tar"), Command::new(env!("CARGO")));
        unpack.arg("-xf").arg(&archive).current_dir(folder);
        cargo.args(["build", "--locked", "--bin", "binlog2es", "--target-dir", "target"]).current_dir(folder);
        [export, unpack, cargo].into_iter().for_each(process::run);
    };
    match setting("TEST_RELEASED_BINARY") {
        Some(path) => std::path::absolute(path).unwrap(),
        None => install::cached(&format!("binlog2es-{RELEASE}"), build).join("target/debug/binlog2es"),
    }
}

#[test]
#[ignore = "builds the released binary"]
fn a_standby_takes_over_from_the_released_binary() {
    let executable = released_binary();
    for is_killed in [true, false] {
        let case = Case::private(stores::mysql_options());
        case.session().script(&stores::script(&case, "tables.sql"));
        case.cluster.call("PUT", &format!("/{}", case.index("ledger")), narrow_mapping());
        let (released, standby) = (stores::binary(&case).executable(executable.clone()), stores::binary(&case));
        let holding = following(&released);
        let _standing = stand_by(&standby);
        case.session().script(&stores::script(&case, "changes.sql"));
        released.run(&["wait", "--timeout", "90s"]).has_dead_letters();
        await_publication();

        let _ended = if is_killed { holding.kill() } else { holding.stop() };
        change(&case);
        await_role(&standby, "active");
        assert_has_the_letters(&case, &standby);
    }
}
