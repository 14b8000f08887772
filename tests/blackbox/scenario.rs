//! The shapes that many tests share. Each is about a table named `t`.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::support::ledger::{following, numbers};
use crate::support::{Binlog2es, Case, Session};

pub type Chore<'a> = Box<dyn FnMut() + Send + 'a>;

/// Rows 1 to `count` of `t (id, n, note)`.
pub fn numbered_rows(case: &Case, count: u32) {
    case.sql(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT NOT NULL DEFAULT 0, note TEXT);
         INSERT INTO t SELECT n, 0, CONCAT('row ', n) FROM {}",
        series(count)
    ));
}

/// A derived table whose column `n` runs from 1 to `count`.
pub fn series(count: u32) -> String {
    numbers(1..=count.into())
}

/// Runs `statement` again and again, leaving the processor some time for the rest.
pub fn writer<'a>(mut session: Session, mut statement: impl FnMut() -> String + Send + 'a) -> Chore<'a> {
    const DEADLOCK: u16 = 1213;
    Box::new(move || {
        match session.try_sql(&statement()) {
            Err(mysql_async::Error::Server(error)) if error.code == DEADLOCK => {}
            other => drop(other.unwrap()),
        }
        std::thread::sleep(Duration::from_millis(10));
    })
}

/// Polls one document, and fails if it goes away or its `field` goes down.
pub fn never_goes_back<'a>(case: &'a Case, index: &'a str, id: &'a str, field: &'a str) -> Chore<'a> {
    let mut highest = None;
    Box::new(move || {
        let seen = case.cluster.document(index, id).map(|document| document[field].as_i64().unwrap());
        assert!(seen >= highest, "{field} of {id} went from {highest:?} back to {seen:?}");
        highest = seen;
        std::thread::sleep(Duration::from_millis(5));
    })
}

/// Runs `writes` and checks that they are decoded from the binlog, with no help from a re-read, into the same bytes
/// as a copy gives, and that `verify` agrees.
pub fn assert_decoded(case: &Case, create: &str, writes: &str) {
    assert_decoded_by(case, case.binlog2es(), create, writes);
}

pub fn assert_decoded_by(case: &Case, binlog2es: Binlog2es, create: &str, writes: &str) {
    assert_arrives(case, binlog2es, create, Step::Decodes(writes));
}

/// As `assert_decoded`, but the step says what may be read from the table.
pub fn assert_arrives(case: &Case, binlog2es: Binlog2es, create: &str, step: Step) {
    let (writes, allowed) = step.parts();
    case.sql(create);
    let start = case.position();
    case.sql(writes);
    let binlog2es = binlog2es.rule("t", &case.index("t"), "");
    let running = binlog2es.start_from(&start);
    binlog2es.wait();
    case.assert_followed(&["t"]);
    Reads::of(&binlog2es).assert_within(allowed, "after the writes");
    binlog2es.ok(&["verify"]);
    running.stop();
    assert_copy_has_same_bytes(case, &[&case.index("t")]);
}

/// Some statements, and the most that binlog2es may read from the table to follow them.
#[derive(Clone, Copy)]
pub enum Step<'a> {
    /// Nothing: the binlog has all that is needed.
    Decodes(&'a str),
    /// This many rows, each by its key.
    Rereads(u64, &'a str),
    /// This many rows by reading the whole table. As many again by key, for changes that meet that read.
    Copies(u64, &'a str),
}

impl<'a> Step<'a> {
    fn parts(self) -> (&'a str, Reads) {
        match self {
            Self::Decodes(sql) => (sql, Reads::default()),
            Self::Rereads(rows, sql) => (sql, Reads { copied: 0, by_key: rows }),
            Self::Copies(rows, sql) => (sql, Reads { copied: rows, by_key: rows }),
        }
    }
}

/// Rows read from the table.
#[derive(Debug, Clone, Copy, Default)]
struct Reads {
    copied: u64,
    by_key: u64,
}

impl Reads {
    /// Since the running process started.
    fn of(binlog2es: &Binlog2es) -> Self {
        let status = binlog2es.status();
        // An older `TEST_BINARY` does not count the rows that it reads by key.
        Self { copied: status["rows_copied"].as_u64().unwrap(), by_key: status["rows_reread"].as_u64().unwrap() }
    }

    fn plus(self, more: Self) -> Self {
        Self { copied: self.copied + more.copied, by_key: self.by_key + more.by_key }
    }

    #[track_caller]
    fn assert_within(self, limit: Self, when: &str) {
        assert!(self.copied <= limit.copied && self.by_key <= limit.by_key, "{self:?} exceeds {limit:?} {when}");
    }
}

/// Runs `steps` on one connection. One process follows each as it happens, and another is stopped through them all.
pub fn assert_follows(case: &Case, setup: &str, steps: &[Step]) {
    case.sql(setup);
    let (live_index, late_index) = (case.index("t"), case.index("late"));
    let (live, late) = (case.follow(&["t"]), case.binlog2es().rule("t", &late_index, ""));
    let running = live.start();
    late.catch_up();
    live.wait();
    let mut session = case.session();
    let mut allowed_in_all = Reads::default();
    for (sql, allowed) in steps.iter().map(|step| step.parts()) {
        let before = Reads::of(&live);
        session.sql(sql);
        live.wait();
        if let Err(faults) = case.compare(&case.expected("t"), &live_index) {
            panic!("after {sql}\n{faults}");
        }
        Reads::of(&live).assert_within(before.plus(allowed), &format!("after {sql}"));
        allowed_in_all = allowed_in_all.plus(allowed);
    }
    running.stop();

    let running = following(&late);
    case.assert_equal("t", &late_index);
    // It reads the table as it is now, which can be larger than it was at a step.
    let final_rows = case.expected("t").len() as u64;
    let copies = steps.iter().filter(|step| matches!(step, Step::Copies(..))).count() as u64;
    let allowed = Reads { copied: allowed_in_all.copied.max(copies * final_rows), ..allowed_in_all };
    Reads::of(&late).assert_within(allowed, "in the process that was stopped");
    running.stop();
    assert_copy_has_same_bytes(case, &[&live_index, &late_index]);
}

fn assert_copy_has_same_bytes(case: &Case, indices: &[&str]) {
    let copy = case.index("copy");
    case.binlog2es().set("--time-zone", "none").rule("t", &copy, "").catch_up();
    case.assert_equal("t", &copy);
    let sources = |index| case.cluster.hits(index).into_iter().map(|hit| (hit.id, hit.source));
    let copied: BTreeMap<_, _> = sources(&copy).collect();
    assert!(!copied.is_empty(), "the table is empty, so nothing was compared");
    for (id, source) in indices.iter().flat_map(|index| sources(index)) {
        let (followed, copied) = (source.get(), copied[&id].get());
        assert!(followed == copied, "{id} differs in its bytes:\nbinlog {followed:.900}\ncopy   {copied:.900}");
    }
}

/// Whether the stored checkpoint has reached `position`.
pub fn checkpoint_reached(binlog2es: &Binlog2es, position: &str) -> bool {
    let order = |position: &str| {
        let (file, offset) = position.split_once(':').unwrap();
        (file.to_owned(), offset.parse::<u64>().unwrap())
    };
    binlog2es.status()["checkpoint"].as_str().is_some_and(|checkpoint| order(checkpoint) >= order(position))
}
