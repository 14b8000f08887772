//! Reads a binlog file with the product's decoders and no server. The fuzzer uses it too.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use binlog2es::document::{
    Charset, CodeTable, Column, Decoded, KeyPart, Kind, Label, Layout, Plan, Rule, TableMap, Target, table_of,
};
use binlog2es::source::events::{Ending, Entry, Events};
use binlog2es::source::position::{FILE_START, Point, Position};
use binlog2es::table::TableName;

const HEADER: usize = 19;

#[derive(Default)]
pub struct Reading {
    /// Of the table `types`.
    pub documents: BTreeMap<String, Vec<u8>>,
    /// A letter for each row event (`r`), undo (`u`), commit (`C`), and XA prepare, commit and rollback (`P`, `X`, `B`).
    pub story: String,
    pub end: Position,
}

/// The events of a file. One whose size is impossible takes the rest.
pub fn split(file: &[u8]) -> Vec<Vec<u8>> {
    let (mut rest, mut events) = (file.get(FILE_START as usize..).unwrap_or_default(), Vec::new());
    while rest.len() >= HEADER {
        let size = u32::from_le_bytes(rest[9..13].try_into().unwrap()) as usize;
        events.push(
            rest.split_off(..if (HEADER..=rest.len()).contains(&size) { size } else { rest.len() }).unwrap().to_vec(),
        );
    }
    events
}

/// Makes a changed event's size and checksum right again, so that the change reaches the decoders.
pub fn reseal(event: &mut [u8]) {
    let size = event.len() as u32;
    event[9..13].copy_from_slice(&size.to_le_bytes());
    let (bytes, checksum) = event.split_last_chunk_mut().unwrap();
    *checksum = crc32fast::hash(bytes).to_le_bytes();
}

pub fn read(events: &[Vec<u8>], mariadb: bool) -> Result<Reading> {
    static PLANS: LazyLock<[Arc<Plan>; 2]> = LazyLock::new(|| [false, true].map(types_plan));
    let mut stream = Events::new(Point { file: "log.000001".into(), offset: FILE_START, ..Point::default() }.into());
    let (mut reading, mut table) = (Reading::default(), None);
    let mut visit = |entry: Entry<'_>, _: &Position| {
        match entry {
            Entry::TableMap(body) => {
                let map = TableMap::parse(body)?;
                let is_types = table_of(body)?.2 == b"types";
                let decoder = is_types.then(|| PLANS[usize::from(mariadb)].decoder(&map)).transpose()?;
                table = Some((map, decoder.map(Arc::new)));
            }
            Entry::Rows { kind, rows, .. } => {
                reading.story.push('r');
                let mut changes = Vec::new();
                match &table {
                    Some((_, Some(decoder))) => drop(decoder.rows(kind, rows, &mut |decoded| changes.push(decoded))?),
                    Some((map, None)) => drop(map.changes_columns(kind, rows, &[0])?),
                    None => {}
                }
                for decoded in changes {
                    let Decoded::Change(change) = decoded else { continue };
                    reading.documents.remove(change.key.as_str());
                    if let Some(row) = change.row {
                        row.write(None, reading.documents.entry(change.key.into()).or_default())?;
                    }
                }
            }
            Entry::Undo => reading.story.push('u'),
            Entry::End { ending, .. } => reading.story.push(match ending {
                Ending::Commit => 'C',
                Ending::XaPrepare(_) => 'P',
                Ending::XaCommit(_) => 'X',
                Ending::XaRollback(_) => 'B',
            }),
            _ => {}
        }
        Ok(())
    };
    events.iter().try_for_each(|event| stream.read(event, &mut visit))?;
    Ok(Reading { end: stream.position().clone(), ..reading })
}

/// The table of `fixtures/scenarios/types.sql`.
fn types_plan(mariadb: bool) -> Arc<Plan> {
    let mut tis620 = CodeTable::new("tis620");
    (0xA1..=0xFB).for_each(|code| tis620.insert(&[code], char::from_u32(0x0D60 + u32::from(code)).unwrap()));
    let integer = |bytes, unsigned| Kind::Integer { bytes, unsigned };
    let labels = |texts: [&str; 3]| texts.map(|text| Label { text: text.into(), exact: true }).into();
    let (utf8, bytes) = (Kind::Text(Charset::Utf8), Kind::Binary { width: 0 });
    let mut kinds = vec![("id", integer(4, false), 0), ("y", Kind::Year, 0)];
    for (signed, unsigned, bytes) in
        [("i8", "u8", 1), ("i16", "u16", 2), ("i24", "u24", 3), ("i32", "u32", 4), ("i64", "u64", 8)]
    {
        kinds.extend([(signed, integer(bytes, false), 0), (unsigned, integer(bytes, true), 0)]);
    }
    kinds.extend([("b1", 1), ("b13", 13), ("b64", 64)].map(|(name, bits)| (name, Kind::Bit { bits }, 0)));
    kinds.extend([
        ("money", Kind::Decimal { precision: 20, scale: 2 }, 0),
        ("widest", Kind::Decimal { precision: 65, scale: 30 }, 0),
        ("f", Kind::Float, 0),
        ("d", Kind::Double, 0),
        ("c", utf8.clone(), 400),
        ("v", utf8.clone(), 1200),
        ("thai", Kind::Text(Charset::Table(Arc::new(tis620))), 20),
        ("wide", Kind::Text(Charset::Utf16), 16),
        ("tt", utf8.clone(), 0xFF),
        ("lt", utf8, 0xFFFF_FFFF),
        ("bin", Kind::Binary { width: 4 }, 4),
        ("vbin", bytes.clone(), 9),
        ("bl", bytes.clone(), 0xFFFF),
        ("mbl", bytes, 0xFF_FFFF),
        ("e", Kind::Enum(labels(["NEW", "ใหม่", "a\"b"])), 0),
        ("s", Kind::Set(labels(["a", "b", "c"])), 0),
        ("day", Kind::Date, 0),
    ]);
    kinds.extend([("dt", 0), ("dt3", 3)].map(|(name, digits)| (name, Kind::DateTime { digits }, 0)));
    kinds.extend([("ts", 0), ("ts6", 6)].map(|(name, digits)| (name, Kind::Timestamp { digits }, 0)));
    kinds.extend([("t", 0), ("t1", 1), ("t6", 6)].map(|(name, digits)| (name, Kind::Time { digits }, 0)));
    kinds.push(("j", if mariadb { Kind::JsonText(Charset::Utf8) } else { Kind::Json }, 0xFFFF_FFFF));
    kinds.push(("g", Kind::Spatial, 0));
    let column = |(name, kind, max_bytes): (&str, Kind, u64)| Column {
        name: name.into(),
        kind,
        sql_type: String::new(),
        nullable: name != "id",
        max_bytes,
        collation: None,
        generated: None,
    };
    let layout = Layout {
        name: TableName::new("fixture", "types"),
        columns: kinds.into_iter().map(column).collect(),
        keys: vec![vec![KeyPart { column: 0, descending: false }]],
        versioned: false,
        estimated_rows: 0,
        estimated_row_bytes: 0,
    };
    let rule = Rule { table: "types".into(), ..Rule::default() };
    Arc::new(Plan::compile(Arc::new(layout), &rule, Target::default()).unwrap())
}
