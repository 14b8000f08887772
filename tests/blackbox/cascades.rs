//! A cascade logs no rows, so it must be judged by the foreign keys of its own time, and not by today's.

use crate::support::{Binlog2es, Case};

const TABLES: &str = "CREATE TABLE country (id INT PRIMARY KEY);
    CREATE TABLE merchant (id INT PRIMARY KEY, country INT, tier INT);
    CREATE TABLE t (id INT PRIMARY KEY, merchant INT);
    INSERT INTO country VALUES (1), (2); INSERT INTO merchant VALUES (1, 1, 0), (2, 2, 0), (3, 2, 0);
    INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)";

const DROP_KEY: &str = "ALTER TABLE t DROP FOREIGN KEY to_merchant";

fn add_key(actions: &str) -> String {
    format!("ALTER TABLE t ADD CONSTRAINT to_merchant FOREIGN KEY (merchant) REFERENCES merchant (id) {actions}")
}

fn followed(case: &Case, setup: &str) -> Binlog2es {
    case.sql(&format!("{TABLES}; {setup}"));
    let binary = case.follow(&["t"]);
    binary.catch_up();
    binary
}

#[track_caller]
fn assert_catches_up(setup: &str, while_stopped: &str) {
    let case = Case::new();
    let binary = followed(&case, setup);
    let before = case.expected("t");
    case.sql(while_stopped);
    assert_ne!(case.expected("t"), before, "nothing cascaded");
    binary.catch_up();
    case.assert_followed(&["t"]);
}

/// Row 4 of merchant 1 is inserted and written. Then come `cascade`, `afterwards`, and a replay of all three.
#[track_caller]
fn assert_replay_keeps_the_cascade(actions: &str, cascade: &str, afterwards: &str) {
    let case = Case::new();
    let (binary, start) = (followed(&case, &add_key(actions)), case.position());
    for statements in ["INSERT INTO t VALUES (4, 1)", cascade, afterwards] {
        case.sql(statements);
        binary.catch_up();
    }
    case.assert_followed(&["t"]);
    binary.ok(&["replay", "--from", &start]);
    case.assert_followed(&["t"]);
}

#[test]
fn a_key_that_is_added_and_dropped_while_stopped() {
    let key = add_key("ON DELETE CASCADE");
    assert_catches_up("DO 0", &format!("{key}; DELETE FROM merchant WHERE id = 1; {DROP_KEY}"));
}

#[test]
fn a_key_that_sets_null_and_is_dropped_while_stopped() {
    assert_catches_up(&add_key("ON DELETE SET NULL"), &format!("DELETE FROM merchant WHERE id = 1; {DROP_KEY}"));
}

#[test]
fn a_key_of_the_parent_that_is_added_and_dropped_while_stopped() {
    assert_catches_up(
        &add_key("ON DELETE CASCADE"),
        "ALTER TABLE merchant ADD CONSTRAINT to_country FOREIGN KEY (country) REFERENCES country (id) ON DELETE CASCADE;
         DELETE FROM country WHERE id = 1; ALTER TABLE merchant DROP FOREIGN KEY to_country",
    );
}

#[test]
fn a_parent_that_is_renamed_after_the_cascade() {
    let statements = "DELETE FROM merchant WHERE id = 1; RENAME TABLE merchant TO seller";
    assert_catches_up(&add_key("ON DELETE CASCADE"), statements);
}

#[test]
fn a_parent_that_has_another_name_only_during_the_cascade() {
    let statements =
        "RENAME TABLE merchant TO seller; DELETE FROM seller WHERE id = 1; RENAME TABLE seller TO merchant";
    assert_catches_up(&add_key("ON DELETE CASCADE"), statements);
}

#[test]
fn a_parent_that_is_dropped_after_the_cascade() {
    let statements = format!("DELETE FROM merchant WHERE id = 1; {DROP_KEY}; DROP TABLE merchant");
    assert_catches_up(&add_key("ON DELETE CASCADE"), &statements);
}

/// In the logged row, the key's present place holds a value that did not change.
#[test]
fn a_parent_whose_columns_change_places_after_the_cascade() {
    let statements = "UPDATE merchant SET id = 9 WHERE id = 1; ALTER TABLE merchant MODIFY tier INT FIRST";
    assert_catches_up(&add_key("ON UPDATE CASCADE"), statements);
}

#[test]
fn a_replay_does_not_revive_a_child_whose_key_has_been_dropped() {
    assert_replay_keeps_the_cascade("ON DELETE CASCADE", "DELETE FROM merchant WHERE id = 1", DROP_KEY);
}

#[test]
fn a_replay_does_not_revive_a_child_whose_parent_has_been_renamed() {
    let rename = "RENAME TABLE merchant TO seller";
    assert_replay_keeps_the_cascade("ON DELETE CASCADE", "DELETE FROM merchant WHERE id = 1", rename);
}

#[test]
fn a_replay_does_not_undo_a_cascaded_update_whose_key_has_been_dropped() {
    assert_replay_keeps_the_cascade("ON UPDATE CASCADE", "UPDATE merchant SET id = 9 WHERE id = 1", DROP_KEY);
}
