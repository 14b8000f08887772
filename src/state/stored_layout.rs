//! A table's layout in the store, so that a restart can decode its rows up to DDL that came while it was down.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{LAYOUT, Update, put};
use crate::document::{Layout, Rule};
use crate::source::server::Cascade;
use crate::table::TableName;

/// Text, since a tree of JSON values for each of a thousand tables would take much memory.
#[derive(Serialize, Deserialize)]
pub struct StoredLayout(String);

/// Stands in for the name of an excluded column.
fn mask(name: &str) -> String {
    hex::encode(Sha256::digest(name))
}

impl StoredLayout {
    pub fn name(table: &TableName) -> String {
        format!("{LAYOUT}{}", table.quoted())
    }

    pub fn update(layout: &Layout, cascades: &[Cascade], rule: &Rule) -> Update {
        let mut layout = layout.clone();
        for column in Vec::from_iter(rule.exclude.iter().filter_map(|name| layout.find(name))) {
            layout.columns[column].name = mask(&layout.columns[column].name);
        }
        put(Self::name(&layout.name), Self(serde_json::json!((layout, cascades)).to_string()))
    }

    /// The layout is still without its charsets.
    pub fn open(&self, rule: &Rule) -> Option<(Layout, Vec<Cascade>)> {
        let (mut layout, cascades): (Layout, _) = serde_json::from_str(&self.0).ok()?;
        for name in &rule.exclude {
            layout.find(&mask(name)).into_iter().for_each(|column| layout.columns[column].name.clone_from(name));
        }
        Some((layout, cascades))
    }
}
