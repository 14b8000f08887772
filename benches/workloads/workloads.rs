//! The workloads. To add one, add a row to [`all`].

use std::time::Duration;

use test_support::case::BILLING;
use test_support::ledger::numbers;

/// What lies between the binary and its servers.
#[derive(Clone, Copy, Default)]
pub struct Route {
    pub mysql_tls: bool,
    pub index_delay: Option<Duration>,
    /// The index is a stand-in that accepts everything at once.
    pub instant_index: bool,
    /// `/metrics` is fetched each second.
    pub scraped: bool,
}

#[derive(Clone, Copy, Default)]
pub enum Measure {
    /// The time to drain `load`, which is committed while the process is frozen.
    #[default]
    Backlog,
    /// The time to copy the rows of `setup`, and then to verify them.
    Copy,
    /// The time from commit to acknowledgement, at a constant rate of changes.
    Steady { per_second: u64, commits: u64 },
    /// The time from commit until `wait` returns.
    Wait { rounds: u64 },
    /// The delay of one edited row, while `load` waits for a slow index.
    EditBehindBacklog,
    /// The time of `wait --where` for a few rows of `load`, likewise.
    WaitBehindBacklog,
}

#[derive(Clone, Default)]
pub struct Workload {
    pub name: &'static str,
    pub about: &'static str,
    /// The workload whose rate this one's is also compared with.
    pub baseline: Option<&'static str>,
    pub measure: Measure,
    pub route: Route,
    /// Each rule's table, the end of its index's name, and its further keys.
    pub rules: Vec<(&'static str, &'static str, &'static str)>,
    /// SQL that runs before the binary starts. The billing tables and procedures are already there.
    pub setup: String,
    pub load: String,
    /// The row changes that `load` makes, or the rows to copy.
    pub changes: u64,
    /// So few documents are written that the index's limit says nothing.
    pub spares_the_index: bool,
}

impl Workload {
    fn named(&self, name: &'static str, about: &'static str) -> Self {
        Self { name, about, ..self.clone() }
    }

    /// The same work under other conditions.
    fn variant(&self, name: &'static str, about: &'static str) -> Self {
        Self { baseline: Some(self.name), ..self.named(name, about) }
    }

    fn over(self, route: Route) -> Self {
        Self { route, ..self }
    }

    fn logged_with(self, setting: &str) -> Self {
        Self { load: format!("SET {setting}; {}", self.load), ..self }
    }
}

fn billing(setup: String, load: String, changes: u64) -> Workload {
    Workload { rules: BILLING.map(|table| (table, table, "")).into(), setup, load, changes, ..Workload::default() }
}

fn generate(bills: u64) -> Workload {
    billing(String::new(), format!("CALL generate({bills})"), 2 * bills)
}

/// `statement` gets the first and last number of each batch.
fn in_batches(rows: u64, batch: u64, statement: impl Fn(u64, u64) -> String) -> String {
    (1..=rows).step_by(batch as usize).map(|first| statement(first, rows.min(first + batch - 1)) + ";").collect()
}

/// Inserts into one new table. `values` is a select list over the row's number, `n`.
fn inserts(columns: &str, values: &str, rows: u64, batch: u64) -> Workload {
    Workload {
        rules: vec![("t", "t", "")],
        setup: format!("CREATE TABLE t ({columns})"),
        load: in_batches(rows, batch, |first, last| {
            format!("INSERT INTO t SELECT {values} FROM {}", numbers(first..=last))
        }),
        changes: rows,
        ..Workload::default()
    }
}

fn wide(rows: u64) -> Workload {
    let kinds = [
        ("INT", "CRC32(n + #) % 100000"),
        ("VARCHAR(24)", "LEFT(SHA2(n + #, 224), 12)"),
        ("DECIMAL(14,2)", "CRC32(n * #) / 100"),
        ("DATETIME", "'2026-01-01' + INTERVAL n * # SECOND"),
    ];
    let columns = (1..200).zip(kinds.iter().cycle());
    let (definitions, values): (String, String) = columns
        .map(|(at, (kind, value))| (format!(", c{at} {kind}"), format!(", {}", value.replace('#', &at.to_string()))))
        .unzip();
    inserts(&format!("id INT PRIMARY KEY{definitions}"), &format!("n{values}"), rows, 200)
}

/// Billing events dealt out over `tables` tables, which one rule merges.
fn spread(tables: u64, rows: u64, index: &'static str, keys: &'static str) -> Workload {
    let create = (0..tables).map(|table| format!("CREATE TABLE part_{table} LIKE billing_event;"));
    let batch = (rows / 1000).max(1);
    let insert = |first, last| {
        let table = (first - 1) / batch % tables;
        format!("INSERT INTO part_{table} SELECT * FROM billing_event WHERE id BETWEEN {first} AND {last}")
    };
    // So that no rule's index is made while the clock runs.
    let first_of_month = "CALL add_bills(0, 0); INSERT INTO part_0 SELECT * FROM billing_event WHERE id = 0";
    let unique = "ALTER TABLE billing_event ADD UNIQUE (event_no);";
    Workload {
        rules: vec![("part_*", index, keys)],
        setup: format!("{unique} CALL generate({rows}); {} {first_of_month}", create.collect::<String>()),
        load: in_batches(rows, batch, insert),
        changes: rows,
        ..Workload::default()
    }
}

const EVERY_OPTION: &str = "
    exclude = ['remark']
    rename = { weight_kg = 'weight' }
    id = ['event_no']
    routing = 'merchant_id'
    time_zone = 'Asia/Bangkok'
    keep_deleted = true
    unique_keys = true
    searchable_json = ['attributes']
    filter = \"quantity > 0 AND country IN ('TH', 'LA')\"";

const PAYMENT: &str =
    "payer VARCHAR(64), amount DECIMAL(18,4), paid_at DATETIME(3), channel ENUM('CARD', 'CASH', 'BANK')";
const PAYMENT_VALUES: &str = "CONCAT('บริษัท สยามโลจิสติกส์ จำกัด สาขา ', n % 977), CRC32(n) / 10000, NOW(3), 1 + n % 3";

pub fn warm_up(size: u64) -> Workload {
    generate(size.min(100_000))
}

pub fn all(size: u64) -> Vec<Workload> {
    // A drain must outlast a few of the index's refreshes, or their timing decides its figure.
    let (half, double) = (size / 2, size * 2);
    let filled = |bills: u64, load: String, changes| billing(format!("CALL generate({bills})"), load, changes);
    let recalculation = |bills| filled(bills, format!("CALL recalculate({bills})"), 5 * bills);
    let payments = |key: &str, key_values: &str, rest: &str| {
        inserts(&format!("{key}, {PAYMENT}{rest}"), &format!("{key_values}, {PAYMENT_VALUES}"), 3 * size, 1000)
    };
    let steady = |per_second: u64, commits_a_second: u64| Workload {
        measure: Measure::Steady { per_second, commits: commits_a_second * (size / 10_000).clamp(1, 10) },
        ..filled(1, String::new(), 0)
    };
    let (direct, instant) = (Route::default(), Route { instant_index: true, ..Route::default() });

    let generate = generate(size).named("generate", "month-start inserts, every key once");
    let ceiling = generate.named("ceiling", "generate, into an index that accepts everything at once").over(instant);
    let one_table = spread(1, size, "all", "").named("one-table", "billing events under a plain rule");
    let revise_all = "UPDATE billing_result SET revision = revision + 1 WHERE id BETWEEN";
    let revision =
        |bills| filled(bills, in_batches(bills, 500, |first, last| format!("{revise_all} {first} AND {last}")), bills);
    let updates = revision(double).named("updates", "every result updated once");
    let behind = |measure| Workload { measure, rules: vec![(BILLING[1], BILLING[1], "")], ..revision(3 * size) };
    let mut legacy = payments("id INT PRIMARY KEY", "n", "").named("legacy-charset", "Thai text in tis620");
    legacy.setup += " CHARSET tis620";
    let ignored = "INSERT INTO ignored SELECT n, SHA2(n, 512), NOW() FROM";
    let other_tables = Workload {
        setup: "CREATE TABLE ignored (id INT PRIMARY KEY, digest CHAR(128), at DATETIME)".into(),
        load: in_batches(half, 250, |first, last| {
            format!("CALL add_bills({first}, {last}); {ignored} {}", numbers(first * 38 - 37..=last * 38))
        }),
        changes: half * 40,
        ..generate.named("other-tables", "95% of the changes are to a table that is not followed")
    };

    vec![
        generate.clone(),
        generate.variant("generate-tls", "generate, with TLS to MySQL").over(Route { mysql_tls: true, ..direct }),
        generate
            .variant("generate-scraped", "generate, with /metrics fetched each second")
            .over(Route { scraped: true, ..direct }),
        generate
            .variant("compressed", "generate, in compressed transactions")
            .logged_with("binlog_transaction_compression = ON"),
        generate
            .variant("distant-index", "generate, into an index 20 ms away")
            .over(Route { index_delay: Some(Duration::from_millis(20)), ..direct }),
        recalculation(size).named("recalculate", "five passes over the month: 2.5 changes a key"),
        recalculation(11 * size)
            .named("recalculate-large", "recalculate, at 11 times the size: more than memory holds"),
        ceiling.clone(),
        ceiling.variant("ceiling-tls", "ceiling, with TLS to MySQL").over(Route { mysql_tls: true, ..instant }),
        filled(half, format!("CALL trickle({half}, {half})"), half).named("single-rows", "one row a transaction"),
        Workload {
            spares_the_index: true,
            ..filled(1, format!("CALL trickle(1, {})", half.min(65_000)), half.min(65_000))
        }
        .named("hot-key", "one row, changed again and again"),
        wide(size / 10).named("wide-rows", "a table of 200 columns"),
        inserts("id INT PRIMARY KEY, body MEDIUMTEXT", "n, REPEAT(SHA2(n, 256), 1600)", size / 25, 10)
            .named("large-rows", "rows of 100 KB"),
        filled(
            size,
            in_batches(size, 500, |_, last| {
                BILLING.map(|table| format!("DELETE FROM {table} WHERE id <= {last}")).join(";")
            }),
            2 * size,
        )
        .named("deletes", "every bill deleted"),
        payments("id VARCHAR(40) PRIMARY KEY", "LEFT(SHA2(n, 224), 36)", "")
            .named("string-keys", "random keys of 36 characters"),
        payments(
            "account INT, reference VARCHAR(24)",
            "CRC32(n) % 5000, CONCAT('INV:', n)",
            ", PRIMARY KEY (account, reference)",
        )
        .named("composite-keys", "keys of a number and a string that needs escaping"),
        other_tables,
        legacy,
        updates.clone(),
        updates
            .variant("minimal-images", "updates, logged without their other columns")
            .logged_with("binlog_row_image = MINIMAL"),
        one_table.clone(),
        Workload { baseline: Some(one_table.name), ..spread(1, size, "{occurred_at:month}", EVERY_OPTION) }
            .named("every-option", "one-table, under a rule that uses every option"),
        Workload { baseline: Some(one_table.name), ..spread((size / 10).min(1000), size, "all", "") }
            .named("many-tables", "one-table, dealt out over 1,000 tables that share an index"),
        Workload { measure: Measure::Copy, ..filled(size, String::new(), 2 * size) }
            .named("copy", "the first copy, one row changed during it, and then verify"),
        steady(700, 350).named("steady-700", "commit to acknowledgement at 700 changes a second"),
        steady(10_000, 500).named("steady-10000", "commit to acknowledgement at 10,000 changes a second"),
        Workload { measure: Measure::Wait { rounds: (size / 100).min(1000) }, ..filled(1, String::new(), 0) }
            .named("wait", "rounds of commit, wait and search, on an idle source"),
        behind(Measure::EditBehindBacklog)
            .named("edit-in-backlog", "one edit, while 3 times the size waits in 64 MiB for 5,000 writes a second"),
        behind(Measure::WaitBehindBacklog)
            .named("where-in-backlog", "wait --where for 500 rows of that backlog, alone and 20 at once"),
    ]
}
