//! `reindex`: a new index swapped in with no gap, and a way back.

use std::time::Duration;

use serde_json::json;

use crate::scenario::{Chore, never_goes_back, numbered_rows, writer};
use crate::support::{Case, meanwhile, until};

const ROWS: u32 = 2000;

/// No row is ever added or removed, so any other count is a gap or a duplicate.
fn busy<'a>(case: &'a Case, index: &'a str) -> Vec<Chore<'a>> {
    let update = || format!("UPDATE t SET n = n + 1 WHERE id IN (1, {})", fastrand::u32(2..=ROWS));
    let count = move || {
        let reply = case.cluster.get(&format!("/{index}/_count"));
        assert_eq!((&reply["count"], &reply["_shards"]["failed"]), (&json!(ROWS), &json!(0)));
        std::thread::sleep(Duration::from_millis(5));
    };
    vec![writer(case.session(), update), Box::new(count), never_goes_back(case, index, "1", "n")]
}

#[test]
fn a_reader_sees_no_gap_through_a_swap_and_back() {
    let case = Case::new();
    numbered_rows(&case, ROWS);
    let (binlog2es, index) = (case.follow(&["t"]), case.index("t"));
    let running = binlog2es.start();
    binlog2es.wait();
    for (command, serving) in [(&["reindex"][..], 2), (&["reindex", "--rollback"], 1)] {
        meanwhile(busy(&case, &index), || binlog2es.ok(command));
        assert_eq!(case.cluster.indices(&index), [format!("{index}@{serving}")]);
        case.sql("UPDATE t SET note = CONCAT(note, '!') WHERE id < 9");
        binlog2es.wait();
        case.assert_followed(&["t"]);
    }
    running.stop();
}

#[test]
fn a_concrete_index_is_kept_and_its_settings_and_mapping_carry_over() {
    let case = Case::new();
    numbered_rows(&case, ROWS);
    let (binlog2es, index) = (case.follow(&["t"]), case.index("t"));
    let note = json!({"type": "text", "analyzer": "ours"});
    let settings = json!({"number_of_shards": 2, "analysis": {"analyzer": {"ours": {"type": "whitespace"}}}});
    case.cluster.call(
        "PUT",
        &format!("/{index}"),
        json!({"settings": settings, "mappings": {"properties": {"note": note}}}),
    );
    let running = binlog2es.start();
    binlog2es.wait();
    // An alias can take an index's name only as the cluster deletes that index, which fails the reads that are in it.
    // Those say that they failed, and all fall in that one moment.
    let failures = std::sync::Mutex::new(Vec::new());
    let count = || {
        let reply = case.cluster.request("GET", &format!("/{index}/_count"), "").json();
        match reply["_shards"]["successful"] == 2 {
            true => assert_eq!(reply["count"], ROWS),
            false => failures.lock().unwrap().push(std::time::Instant::now()),
        }
    };
    meanwhile(vec![busy(&case, &index).remove(0), Box::new(count)], || binlog2es.ok(&["reindex"]));
    let failures = failures.into_inner().unwrap();
    assert!(failures.iter().all(|failed| *failed - failures[0] < Duration::from_secs(5)), "{failures:?}");
    binlog2es.wait();
    case.assert_followed(&["t"]);

    let serving = case.cluster.indices(&index).remove(0);
    assert_ne!(serving, index);
    assert_eq!(case.cluster.fields(&index)["note"], note);
    assert_eq!(
        case.cluster.get(&format!("/{index}/_settings"))[&serving]["settings"]["index"]["number_of_shards"],
        "2"
    );
    let kept: Vec<_> = case.cluster.indices(&format!("{index}*")).into_iter().filter(|name| *name != serving).collect();
    assert_eq!(kept.iter().map(|name| case.cluster.count(name)).collect::<Vec<_>>(), [u64::from(ROWS)]);

    meanwhile(busy(&case, &index), || binlog2es.ok(&["reindex", "--fresh-mapping"]));
    binlog2es.wait();
    assert_eq!(case.cluster.fields(&index)["note"]["type"], "keyword");
    case.assert_followed(&["t"]);
    running.stop();
}

#[test]
fn alone_it_resumes_after_a_kill() {
    let case = Case::new();
    numbered_rows(&case, ROWS);
    let (binlog2es, index) = (case.follow(&["t"]), case.index("t"));
    binlog2es.catch_up();
    let rebuilding = binlog2es.clone().set("--copy-rate", 200).spawn(&["reindex"]);
    until("the new index to fill", || case.cluster.count(&format!("{index}@2")) > 0);
    rebuilding.kill();
    assert_eq!(case.cluster.indices(&index), [format!("{index}@1")]);

    case.sql("UPDATE t SET n = 1 WHERE id % 10 = 1; DELETE FROM t WHERE id % 100 = 2");
    binlog2es.ok(&["reindex"]);
    assert_eq!(case.cluster.indices(&index), [format!("{index}@2")]);
    case.assert_followed(&["t"]);
}

#[test]
fn a_kill_between_the_swap_and_its_record_loses_nothing() {
    let case = Case::new();
    numbered_rows(&case, ROWS + 300);
    let (binlog2es, index) = (case.follow(&["t"]), case.index("t"));
    binlog2es.catch_up();
    // Refused for the rows that went unlogged, it leaves a whole rebuild stored. Then the cluster alone is moved on.
    case.sql(&format!("SET sql_log_bin = 0; DELETE FROM t WHERE id > {ROWS}"));
    binlog2es.run(&["reindex"]).exits(1).says("--yes");
    let [old, new] = [1, 2].map(|generation| json!({"index": format!("{index}@{generation}"), "alias": index}));
    case.cluster.call("POST", "/_aliases", json!({"actions": [{"remove": old}, {"add": new}]}));

    let running = binlog2es.start();
    meanwhile(busy(&case, &index), || {
        binlog2es.wait();
        binlog2es.ok(&["reindex"]);
    });
    case.sql("DELETE FROM t WHERE id % 100 = 2");
    binlog2es.wait();
    // The start has seen that the second generation is in use, so that `reindex` was a new one.
    assert_eq!(case.cluster.indices(&index), [format!("{index}@3")]);
    case.assert_followed(&["t"]);
    running.stop();
}

#[test]
fn it_asks_before_it_leaves_most_documents_behind() {
    let case = Case::new();
    numbered_rows(&case, 300);
    let (binlog2es, index) = (case.follow(&["t"]), case.index("t"));
    binlog2es.catch_up();
    case.sql("SET sql_log_bin = 0; DELETE FROM t WHERE id > 1");
    binlog2es.run(&["reindex"]).exits(1).says("--yes");
    assert_eq!(case.cluster.count(&index), 300);
    binlog2es.ok(&["reindex", "--yes"]);
    case.assert_followed(&["t"]);
}

#[test]
fn going_back_asks_before_it_deletes_a_stranger_from_the_previous_index() {
    let case = Case::new();
    numbered_rows(&case, 30);
    let (binlog2es, index) = (case.follow(&["t"]), case.index("t"));
    binlog2es.catch_up();
    case.cluster.put(&index, "900", json!({"id": 900}));
    binlog2es.ok(&["reindex"]);
    binlog2es.run(&["reindex", "--rollback"]).exits(1).says("--yes");
    assert_eq!(case.cluster.indices(&index), [format!("{index}@2")]);
    binlog2es.ok(&["reindex", "--rollback", "--yes"]);
    assert_eq!(case.cluster.indices(&index), [format!("{index}@1")]);
    case.assert_followed(&["t"]);
}

#[test]
fn it_goes_back_to_an_index_that_somebody_else_has_named() {
    let case = Case::new();
    numbered_rows(&case, 5);
    let (binlog2es, alias, theirs) = (case.follow(&["t"]), case.index("t"), case.index("t_v1"));
    case.cluster.call("PUT", &format!("/{theirs}"), json!({"aliases": {&alias: {}}}));
    let _running = binlog2es.start();
    for round in 1..=2 {
        binlog2es.ok(&["reindex"]);
        case.sql(&format!("UPDATE t SET n = n + 1; DELETE FROM t WHERE id = {round}"));
        if round == 1 {
            binlog2es.ok(&["reindex", "--rollback"]);
            assert_eq!(case.cluster.indices(&alias), [&*theirs]);
        }
        binlog2es.wait();
        case.assert_followed(&["t"]);
    }
    assert_eq!(case.cluster.indices(&alias), [format!("{alias}@2")]);
    assert_eq!(case.cluster.indices(&format!("{alias}@0")), [theirs]);
}

#[test]
fn going_back_does_not_double_an_archived_row_that_moved_meanwhile() {
    for (index, keys) in [("t-{n}", ""), ("t-0", "routing = 'n'")] {
        let case = Case::new();
        numbered_rows(&case, 8);
        if !keys.is_empty() {
            case.cluster.call("PUT", &format!("/{}", case.index(index)), json!({"settings": {"number_of_shards": 3}}));
        }
        let binlog2es = case.binlog2es().rule("t", &case.index(index), &format!("keep_deleted = true\n{keys}"));
        let _running = binlog2es.start();
        binlog2es.wait();
        binlog2es.ok(&["reindex"]);
        case.sql("UPDATE t SET n = id WHERE id <= 5");
        let expected = case.expected("t");
        case.sql("DELETE FROM t WHERE id <= 6");
        binlog2es.wait();
        binlog2es.ok(&["reindex", "--rollback"]);
        case.assert_documents(&expected, &case.index("t-*"));
    }
}

#[test]
fn it_says_so_if_the_previous_index_refuses_an_archived_row() {
    let case = Case::new();
    numbered_rows(&case, 5);
    let index = case.index("t");
    case.cluster.call("PUT", &format!("/{index}"), json!({"mappings": {"properties": {"n": {"type": "byte"}}}}));
    let binlog2es = case.binlog2es().rule("t", &index, "keep_deleted = true");
    binlog2es.catch_up();
    binlog2es.ok(&["reindex", "--fresh-mapping"]);
    case.sql("UPDATE t SET n = 1000 WHERE id = 1");
    let expected = case.expected("t");
    case.sql("DELETE FROM t WHERE id = 1");
    binlog2es.catch_up();
    binlog2es.run(&["reindex", "--rollback", "--yes"]).refuses("documents that keep_deleted has kept");
    case.assert_documents(&expected, &index);
}
