//! Plans and decoders on a small table, with events built by hand.

use std::sync::Arc;

use serde_json::{Value, json};

use super::binlog::table_map::code;
use super::*;
use crate::fault::Fault;
use crate::table::TableName;

/// `bill (id VARCHAR(200) PRIMARY KEY, period VARCHAR(200), deleted TINYINT)`
fn layout() -> Arc<Layout> {
    let column = |name: &str, kind, sql_type: &str| Column {
        name: name.into(),
        kind,
        sql_type: sql_type.into(),
        nullable: name != "id",
        max_bytes: 200,
        collation: None,
        generated: None,
    };
    Arc::new(Layout {
        name: TableName::new("shop", "bill"),
        columns: vec![
            column("id", Kind::Text(Charset::Utf8), "varchar(200)"),
            column("period", Kind::Text(Charset::Utf8), "varchar(200)"),
            column("deleted", Kind::Integer { bytes: 1, unsigned: false }, "tinyint"),
        ],
        keys: vec![vec![KeyPart { column: 0, descending: false }]],
        versioned: false,
        estimated_rows: 0,
        estimated_row_bytes: 0,
    })
}

fn compile(settings: &str, target: Target) -> Result<Arc<Plan>, Fault> {
    let rule: Rule = toml::from_str(&format!("table = 'bill'\n{settings}")).unwrap();
    Plan::compile(layout(), &rule, target).map(Arc::new)
}

fn table_map(last_type: u8) -> Vec<u8> {
    let columns = [3, code::VARCHAR, code::VARCHAR, last_type, 4, 200, 0, 200, 0, 0b110];
    [&[7, 0, 0, 0, 0, 0, 0, 0], &b"\x04shop\0\x04bill\0"[..], &columns].concat()
}

fn event(kind: RowsKind, images: &[(&str, &str, u8)]) -> Vec<u8> {
    let mut event = if kind == RowsKind::Update { vec![3, 0b111, 0b111] } else { vec![3, 0b111] };
    for (id, period, deleted) in images {
        event.extend(
            [&[0, id.len() as u8], id.as_bytes(), &[period.len() as u8], period.as_bytes(), &[*deleted]].concat(),
        );
    }
    event
}

/// Each change as `+key`, `-key`, `?key` or `?`, with `>index` for where it goes and `<index` for what it leaves.
fn changes(settings: &str, kind: RowsKind, rows: &[u8]) -> Vec<String> {
    let map = TableMap::parse(&table_map(code::TINY)).unwrap();
    let decoder = Arc::new(compile(settings, Target::default()).unwrap().decoder(&map).unwrap());
    let describe = |Change { key, row, places }| {
        let Places { current, vacated } = *places.unwrap_or_default();
        let marked = current.iter().map(|place| ('>', place)).chain(vacated.iter().map(|place| ('<', place)));
        let places: String = marked.map(|(mark, place)| format!("{mark}{}", place.index.as_ref().unwrap())).collect();
        format!("{}{key}{places}", if row.is_some() { '+' } else { '-' })
    };
    let mut seen = Vec::new();
    let mut emit = |decoded| {
        seen.push(match decoded {
            Decoded::Change(change) => describe(change),
            Decoded::Reread(key) => format!("?{key}"),
            Decoded::RereadTable => "?".into(),
        });
    };
    decoder.rows(kind, rows, &mut emit).unwrap();
    seen
}

fn update(settings: &str, before: (&str, &str, u8), after: (&str, &str, u8)) -> Vec<String> {
    changes(settings, RowsKind::Update, &event(RowsKind::Update, &[before, after]))
}

#[test]
fn a_row_that_changes_key_or_place_leaves_nothing_behind() {
    let monthly = "index = 'b-{period}'\nkeep_deleted = true";
    assert_eq!(update("", ("a", "x", 0), ("A", "x", 0)), ["-a", "+A"]);
    assert_eq!(update(monthly, ("a", "x", 0), ("a", "x", 1)), ["+a>b-x"]);
    assert_eq!(update(monthly, ("a", "x", 0), ("a", "Y", 0)), ["+a>b-y<b-x"]);
    assert_eq!(update(monthly, ("a", "x", 0), ("b", "y", 0)), ["-a<b-x", "+b>b-y"]);
    assert!(changes(monthly, RowsKind::Delete, &event(RowsKind::Delete, &[("a", "x", 0)])).is_empty());
}

#[test]
fn only_changes_that_reach_a_document_are_emitted() {
    let live = "filter = 'NOT deleted'\ninclude = ['id']";
    assert_eq!(update(live, ("a", "x", 0), ("a", "x", 1)), ["-a"]);
    assert_eq!(update(live, ("a", "x", 1), ("a", "x", 0)), ["+a"]);
    assert!(update(live, ("a", "x", 1), ("b", "x", 2)).is_empty());
    assert!(update(live, ("a", "x", 0), ("a", "y", 0)).is_empty());
}

#[test]
fn minimal_images_are_read_again() {
    let sets_period = [3, 0b001, 0b010, 0, 1, b'a', 0, 1, b'y'];
    let sets_deleted = [3, 0b001, 0b100, 0, 1, b'a', 0, 1];
    let deletes = [3, 0b001, 0, 1, b'a'];
    let monthly = "index = 'b-{period}'";
    assert_eq!(changes("", RowsKind::Update, &sets_period), ["?a"]);
    assert_eq!(changes("", RowsKind::Delete, &deletes), ["-a"]);
    assert_eq!(changes("", RowsKind::Write, &[3, 0]), ["?"]);
    assert_eq!(changes(monthly, RowsKind::Update, &sets_deleted), ["?a"]);
    assert_eq!(changes(monthly, RowsKind::Update, &sets_period), ["?"]);
    assert_eq!(changes(monthly, RowsKind::Delete, &deletes), ["?"]);
}

#[test]
fn a_table_map_of_other_types_is_refused() {
    let map = TableMap::parse(&table_map(code::LONG)).unwrap();
    let error = compile("", Target::default()).unwrap().decoder(&map).err().unwrap();
    assert!(error.to_string().contains("`deleted`"), "{error}");
}

#[test]
fn a_parent_changes_only_the_columns_that_differ() {
    let map = TableMap::parse(&table_map(code::TINY)).unwrap();
    let rows = event(RowsKind::Update, &[("a", "x", 0), ("a", "y", 0)]);
    let changed = [0, 1, 2].map(|ordinal| map.changes_columns(RowsKind::Update, &rows, &[ordinal]).unwrap());
    assert_eq!(changed, [false, true, false]);
}

#[test]
fn a_damaged_event_is_an_error_or_still_json() {
    let plan = compile("", Target::default()).unwrap();
    let decoder = Arc::new(plan.decoder(&TableMap::parse(&table_map(code::TINY)).unwrap()).unwrap());
    let mut random = fastrand::Rng::with_seed(3);
    let (mut errors, mut documents) = (0, 0);
    for _ in 0..5_000 {
        let mut rows = event(RowsKind::Update, &[("a", "ค่า", 0), ("b", "x\"", 1)]);
        let at = random.usize(..rows.len());
        rows[at] = random.u8(..);
        let outcome = decoder.rows(RowsKind::Update, &rows, &mut |decoded| {
            let Decoded::Change(Change { row: Some(row), .. }) = decoded else { return };
            let mut document = Vec::new();
            row.write(None, &mut document).unwrap();
            assert!(serde_json::from_slice::<Value>(&document).is_ok() && !document.contains(&b'\n'));
            documents += 1;
        });
        errors += usize::from(outcome.is_err());
    }
    assert!(errors > 0 && documents > 0);
}

#[test]
fn ids_show_their_owner() {
    let plain = compile("", Target::default()).unwrap();
    assert_eq!(plain.id("x:y%"), "x:y%");
    assert_eq!(plain.id(""), "sha256-e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
    assert_eq!((plain.id(&"k".repeat(512)).len(), plain.id(&"k".repeat(513)).len()), (512, 71));

    let merged = compile("", Target { id_prefix: "eu-", merged: true, ..Target::default() }).unwrap();
    assert_eq!(merged.id("x:y%3A"), "eu-shop.bill:x%3Ay%253A");
    assert_eq!(merged.key_of("eu-shop.bill:x%3Ay%253A"), Owner::Key("x:y%3A".into()));
    assert_eq!(merged.key_of(&merged.id(&"k".repeat(600))), Owner::Hashed);
    assert_eq!([merged.key_of("us-shop.bill:1"), merged.key_of("eu-shop.bill2:1")], [Owner::Other, Owner::Other]);
}

#[test]
fn unusable_rules_are_refused_by_name() {
    for (settings, cause) in [
        ("exclude = ['nothing']", "`nothing`"),
        ("exclude = ['id']", "still show in the id"),
        ("exclude = ['period']\nrouting = 'PERIOD'", "still show in the routing"),
        ("exclude = ['period']\nindex = 'b-{period}'", "still show in the index"),
        ("id = ['period']", "not a unique key"),
        ("rename = { period = '_id' }", "reserves"),
        ("rename = { period = 'id.period' }", "inside the field `id`"),
        ("rename = { period = 'id' }", "has that name"),
        ("index = 'b-{period:month}'", "only a date"),
        ("searchable_json = ['period']", "varchar"),
        ("time_zone = 'Mars/Olympus'", "Mars/Olympus"),
        ("filter = 'period = 5'", "another type"),
        ("filter = 'length(period) > 1'", "length(period)"),
        ("filter = 'deleted; DROP TABLE bill'", "follows the condition"),
    ] {
        let fault = compile(settings, Target::default()).err().expect(settings);
        assert!(fault.cause.contains(cause), "{fault}");
    }
}

#[test]
fn an_existing_mapping_decides_forms_warnings_and_refusals() {
    let with = |properties: Value| {
        compile("", Target { existing: Some(&json!({"properties": properties})), ..Target::default() })
    };
    let fresh = compile("", Target::default()).unwrap();
    let own = with(fresh.missing_properties().clone().into()).unwrap();
    assert!(
        own.fingerprint() == fresh.fingerprint() && own.missing_properties().is_empty() && own.warnings().is_empty()
    );

    let boolean = with(json!({"deleted": {"type": "boolean"}})).unwrap();
    assert_eq!((boolean.warnings().len(), boolean.missing_properties().len()), (1, 2));
    assert_ne!(boolean.fingerprint(), fresh.fingerprint());

    assert!(with(json!({"period": {"properties": {}}})).err().unwrap().remedy.contains("reindex"));
}

/// `bill (id INT PRIMARY KEY, period DATE NOT NULL, deleted TINYINT, at DATETIME(3), j JSON, UNIQUE (period, id))`
fn dated_plan(settings: &str, target: Target) -> Plan {
    let columns = [
        ("id", Kind::Integer { bytes: 4, unsigned: false }, "int", false),
        ("period", Kind::Date, "date", false),
        ("deleted", Kind::Integer { bytes: 1, unsigned: false }, "tinyint", true),
        ("at", Kind::DateTime { digits: 3 }, "datetime(3)", true),
        ("j", Kind::Json, "json", true),
    ];
    let columns = columns.map(|(name, kind, sql_type, nullable)| Column {
        name: name.into(),
        kind,
        sql_type: sql_type.into(),
        nullable,
        ..layout().columns[0].clone()
    });
    let [id, period] = [0, 1].map(|column| KeyPart { column, descending: false });
    let layout = Layout { columns: columns.into(), keys: vec![vec![id], vec![period, id]], ..Layout::clone(&layout()) };
    let rule: Rule = toml::from_str(&format!("table = 'bill'\n{settings}")).unwrap();
    Plan::compile(Arc::new(layout), &rule, target).unwrap()
}

/// The values are from stores that release 0.1.0 wrote.
#[test]
fn fingerprints_are_those_of_the_first_release() {
    for settings in ["index = 'srcpin1'", "index = 'srcpin1'\ntime_zone = 'none'"] {
        assert_eq!(dated_plan(settings, Target::default()).fingerprint(), "78ee6fb004df2a3e0e1a3317a4f43711");
    }

    let every_key = "index = 'srcpin2-{period:month}'\ninclude = ['id', 'at', 'j']\nexclude = ['deleted']
        rename = { at = 'when' }\nid = ['period', 'id']\nrouting = 'id'\ntime_zone = 'Asia/Bangkok'
        keep_deleted = true\nunique_keys = true\nsearchable_json = ['j']\nfilter = 'id > 0'";
    let plan = dated_plan(every_key, Target { id_prefix: "eu-", ..Target::default() });
    assert_eq!(plan.fingerprint(), "165a70c34b3c2bbc347a1c6e6a7d8db3");
    assert_eq!(plan.written_fields(), [("id", "id"), ("at", "when"), ("j", "j")]);
    assert_eq!(plan.omitted_columns(), ["period", "deleted"]);

    let mappings = json!({"properties": {
        "deleted": {"type": "boolean"},
        "at": {"type": "date", "format": "yyyyMMdd||epoch_millis"},
        "period": {"type": "date", "format": "dd/MM/yyyy"},
        "j": {"type": "keyword"},
    }});
    let plan = dated_plan("index = 'srcpin3'", Target { existing: Some(&mappings), ..Target::default() });
    assert_eq!(plan.fingerprint(), "55cda79bdc5436def9db1ff7c4df3ba4");
}

#[test]
fn a_digest_covers_every_key_but_the_table() {
    let digest = |text: &str| toml::from_str::<Rule>(text).unwrap().digest();
    assert_eq!(digest("table = 'a'"), "be843369bfc5013d365d68f5d95ad649");
    assert_eq!(digest("table = 'b'\ntime_zone = 'none'"), digest("table = 'a'"));
    assert_ne!(digest("table = 'a'\nexclude = ['phone']"), digest("table = 'a'"));
}

#[test]
fn only_a_written_datetime_needs_a_zone() {
    let needs = |settings| dated_plan(settings, Target::default()).has_zoneless_datetime().map(str::to_owned);
    assert_eq!(["", "time_zone = 'none'", "exclude = ['at']"].map(needs), [Some("at".into()), None, None]);
}

#[test]
fn each_dated_index_gets_its_own_forms() {
    let deleted_as = |mapped: Value| json!({"properties": {"deleted": mapped}});
    let (long, boolean) = (deleted_as(json!({"type": "long"})), deleted_as(json!({"type": "boolean"})));
    let with = |siblings: &[(String, Value)]| {
        compile("index = 'b-{period}'", Target { existing: Some(&long), siblings, ..Target::default() }).unwrap()
    };
    let alike = with(&[("b-x".into(), long.clone()), ("b-z".into(), deleted_as(json!({"type": "ip"})))]);
    assert_eq!((alike.fingerprint(), alike.warnings().len()), (with(&[]).fingerprint(), 1));
    assert!(alike.fits("b-y", &long) && !alike.fits("b-y", &boolean));

    let plan = with(&[("b-x".into(), long.clone()), ("b-y".into(), boolean.clone())]);
    assert!(plan.fingerprint() != alike.fingerprint() && plan.fits("b-y", &boolean) && !plan.fits("b-y", &long));
    let decoder = Arc::new(plan.decoder(&TableMap::parse(&table_map(code::TINY)).unwrap()).unwrap());
    let mut written = Vec::new();
    let mut emit = |decoded| {
        let Decoded::Change(Change { row: Some(row), places: Some(places), .. }) = decoded else { panic!() };
        row.write(places.current.unwrap().index.as_deref(), &mut written).unwrap();
    };
    decoder.rows(RowsKind::Write, &event(RowsKind::Write, &[("a", "x", 1), ("b", "y", 1)]), &mut emit).unwrap();
    assert_eq!(written, br#"{"id":"a","period":"x","deleted":1}{"id":"b","period":"y","deleted":true}"#);
}
