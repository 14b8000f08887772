//! Conversion tables for legacy charsets. The server converts every code once, so they always agree with it.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use crate::document::{Charset, CodeTable, Column, Kind, Layout};
use crate::source::session::{Session, literal};
use crate::table::quote_identifier;

const MAX_LENGTH: &str = "SELECT maxlen FROM information_schema.character_sets WHERE character_set_name =";

/// The tables built so far, shared by all layouts.
#[derive(Default)]
pub struct Charsets {
    tables: Mutex<HashMap<String, Arc<CodeTable>>>,
}

impl Charsets {
    /// Gives each text column its charset.
    pub(in crate::source) async fn fill(&self, session: &mut Session<'_>, layout: &mut Layout) -> Result<()> {
        for Column { kind, collation, .. } in &mut layout.columns {
            if let (Kind::Text(charset) | Kind::JsonText(charset), Some((name, _))) = (kind, collation) {
                *charset = self.get(session, name).await?;
            }
        }
        Ok(())
    }

    async fn get(&self, session: &mut Session<'_>, name: &str) -> Result<Charset> {
        Ok(match name {
            "utf8" | "utf8mb3" | "utf8mb4" => Charset::Utf8,
            "ucs2" => Charset::Ucs2,
            "utf16" => Charset::Utf16,
            "utf16le" => Charset::Utf16Le,
            "utf32" => Charset::Utf32,
            _ => {
                if let Some(table) = self.tables.lock().get(name) {
                    return Ok(Charset::Table(table.clone()));
                }
                let table =
                    Arc::new(build(session, name).await.with_context(|| format!("reading the charset {name}"))?);
                self.tables.lock().insert(name.into(), table.clone());
                Charset::Table(table)
            }
        })
    }
}

async fn build(session: &mut Session<'_>, name: &str) -> Result<CodeTable> {
    let max_length: u64 = session.one(&format!("{MAX_LENGTH} {}", literal(name))).await?;
    let shapes = [
        vec![0x00..=0xFF],
        vec![0x80..=0xFF, 0x21..=0xFF],
        // The third plane of EUC-JP.
        vec![0x8F..=0x8F, 0xA1..=0xFE, 0xA1..=0xFE],
        // The four-byte codes of GB 18030 that lie in the Basic Multilingual Plane.
        vec![0x81..=0x84, 0x30..=0x39, 0x81..=0xFE, 0x30..=0x39],
    ];
    let mut table = CodeTable::new(name);
    for shape in shapes.iter().take(max_length as usize) {
        let rows: Vec<(Vec<u8>, Option<Vec<u8>>)> = session.query(&conversions(name, shape)).await?;
        for (code, converted) in rows {
            let text = converted.and_then(|bytes| String::from_utf8(bytes).ok());
            table.insert(&code, text.and_then(|text| text.chars().next()).unwrap_or('?'));
        }
    }
    Ok(table)
}

/// A query for each sequence of bytes in these ranges that is one character, and its UTF-8.
fn conversions(charset: &str, shape: &[RangeInclusive<u8>]) -> String {
    let source = |(at, range): (usize, &RangeInclusive<u8>)| {
        let rows: Vec<_> = range.clone().map(|byte| format!("SELECT {byte} n")).collect();
        format!("({}) b{at}", rows.join(" UNION ALL "))
    };
    let sources: Vec<_> = shape.iter().enumerate().map(source).collect();
    let bytes: Vec<_> = (0..shape.len()).map(|at| format!("b{at}.n")).collect();
    let code = format!("CHAR({})", bytes.join(", "));
    let text = format!("CONVERT({code} USING {})", quote_identifier(charset));
    format!(
        "SELECT {code}, CONVERT({text} USING utf8mb4) FROM {} WHERE CHAR_LENGTH({text}) = 1 AND HEX({text}) = HEX({code})",
        sources.join(", ")
    )
}
