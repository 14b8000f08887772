//! A small table for tests in which the fault matters and the data does not.

use std::ops::{Deref, RangeInclusive};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::proxy::IndexProxy;
use crate::{Binlog2es, Case, MySql, Running};

/// A derived table with the column `n`. It crosses two short series because servers stop a recursion at 1,000.
pub fn numbers(range: RangeInclusive<u64>) -> String {
    let (first, span) = (range.start(), range.end() - range.start());
    let series = |last: u64| {
        format!("(WITH RECURSIVE s(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM s WHERE n < {last}) SELECT n FROM s)")
    };
    let (thousands, units) = (series(span / 1000), series(span.min(999)));
    format!(
        "(SELECT {first} + a.n * 1000 + b.n AS n FROM {thousands} a, {units} b HAVING n <= {first} + {span}) numbers"
    )
}

/// The same database name and account on another server, with no tables.
pub fn twin(case: &Case, mysql: &MySql) -> Case {
    Case::named(&case.name, mysql, &case.cluster)
}

/// The definition of an index that refuses a revision over 127.
pub fn narrow_mapping() -> Value {
    json!({"mappings": {"properties": {"revision": {"type": "byte"}}}})
}

/// Starts `run`, and returns once the index has caught up.
#[track_caller]
pub fn following(binary: &Binlog2es) -> Running {
    let running = binary.start();
    binary.wait();
    running
}

/// `wait` must give up, because something is not in the index.
#[track_caller]
pub fn assert_behind(binary: &Binlog2es) {
    binary.run(&["wait", "--timeout", "1s"]).exits(1);
}

/// The regular files in a folder and below it.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_file() { vec![path] } else { files(&path) }).collect()
}

pub struct Ledger {
    case: Case,
    pub index: String,
}

impl Ledger {
    pub fn new(rows: u64) -> Self {
        Self::of(Case::new(), rows)
    }

    pub fn on(mysql: &MySql, rows: u64) -> Self {
        Self::of(Case::on(mysql), rows)
    }

    pub fn of(case: Case, rows: u64) -> Self {
        case.sql(
            "CREATE TABLE ledger
             (id INT PRIMARY KEY, revision INT NOT NULL DEFAULT 0, amount DECIMAL(18,4), note LONGTEXT)",
        );
        let ledger = Self { index: case.index("ledger"), case };
        if rows > 0 {
            ledger.add(1..=rows, "NULL");
        }
        ledger
    }

    /// The same table on a replica that has taken over.
    pub fn moved_to(&self, mysql: &MySql) -> Self {
        let case = Case { name: self.name.clone(), mysql: mysql.clone(), cluster: self.cluster.clone() };
        Self { case, index: self.index.clone() }
    }

    /// `note` is SQL, and may use the id as `n`.
    pub fn add(&self, ids: RangeInclusive<u64>, note: &str) {
        self.sql(&format!("INSERT INTO ledger (id, amount, note) SELECT n, n * 1.25, {note} FROM {}", numbers(ids)));
    }

    /// One transaction that updates every row, deletes the first and inserts a last.
    pub fn change(&self) {
        self.sql(
            "BEGIN; UPDATE ledger SET revision = revision + 1; DELETE FROM ledger ORDER BY id LIMIT 1;
             INSERT INTO ledger (id, amount) SELECT MAX(id) + 1, 0.5 FROM ledger; COMMIT",
        );
    }

    /// Creates the index beforehand, with [`narrow_mapping`].
    pub fn with_narrow_mapping(self) -> Self {
        self.cluster.call("PUT", &format!("/{}", self.index), narrow_mapping());
        self
    }

    /// The binary with a new state folder.
    pub fn binary(&self) -> Binlog2es {
        self.follow(&["ledger"])
    }

    pub fn behind_proxy(&self) -> (IndexProxy, Binlog2es) {
        let proxy = IndexProxy::start(&self.cluster.url);
        let binary = self.binary().set("--es", &proxy.url);
        (proxy, binary)
    }

    #[track_caller]
    pub fn assert_indexed(&self) {
        self.assert_equal("ledger", &self.index);
    }

    /// `run --until-caught-up` succeeds, and the index then equals the table.
    #[track_caller]
    pub fn assert_catches_up(&self, binary: &Binlog2es) {
        binary.catch_up();
        self.assert_indexed();
    }

    /// `wait` succeeds, and the index then equals the table.
    #[track_caller]
    pub fn assert_settles(&self, binary: &Binlog2es) {
        binary.wait();
        self.assert_indexed();
    }
}

impl Deref for Ledger {
    type Target = Case;

    fn deref(&self) -> &Case {
        &self.case
    }
}
