//! The records of format 1. A field may be added if it has a default. Any other change needs a new format number and a
//! migration.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::document::Key;
use crate::source::gtid::GtidSet;
use crate::source::position::Point;
use crate::table::TableName;

/// A random name for this store, by which it knows its own lease.
pub const HOLDER: &str = "holder";
/// A `Position`: every transaction before it is in the index, or is owed in one of the records below.
pub const CHECKPOINT: &str = "checkpoint";
/// A [`Horizon`].
pub const HORIZON: &str = "horizon";
/// A number that no version written so far exceeds.
pub const VERSION: &str = "version";
/// A [`ViewRecord`] for each table and index, as of the checkpoint.
pub const VIEW: &str = "lane/";
/// Each table's layout at the checkpoint. One that does not give the view's fingerprint is ignored.
pub const LAYOUT: &str = "layout/";
/// The identity of each index that has been written, which tells it from a replacement.
pub const INDEX: &str = "index/";
/// A map from the id of each XA transaction that is prepared at the checkpoint to its [`Prepared`].
pub const XA: &str = "xa";
/// A [`DeadLetter`] for each refused document.
pub const LETTER: &str = "letter/";
/// A [`RulesRecord`].
pub const RULES: &str = "rules";
/// True if MySQL was last seen with settings under which a crash loses commits.
pub const UNSAFE_COMMITS: &str = "unsafe-commits";

/// A record's name, with its new value or None to delete it.
pub type Update = (String, Option<Value>);

pub fn put(name: impl Into<String>, value: impl Serialize) -> Update {
    (name.into(), Some(serde_json::json!(value)))
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Nothing from beyond this point of the binlog has been written.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Horizon {
    #[serde(flatten)]
    pub point: Point,
    /// The transactions that may have been written, if they are known exactly.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gtids: Option<GtidSet>,
}

impl From<Point> for Horizon {
    fn from(point: Point) -> Self {
        Self { point, gtids: None }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ViewRecord {
    pub table: TableName,
    /// With `*` for each part that depends on the row.
    pub index: String,
    /// Set while the view fills an index that readers do not see yet.
    pub rebuild: Option<Rebuild>,
    /// Of the design that is known to fit the table here.
    pub fingerprint: Option<String>,
    /// The settings that gave the documents their ids and routing.
    pub addressing: Option<String>,
    /// A backfill that is under way.
    #[serde(rename = "pass")]
    pub backfill: Option<BackfillProgress>,
    /// A backfill that has yet to begin.
    #[serde(rename = "owed")]
    pub requested: Option<Cleanup>,
    #[serde(default)]
    pub rule_digest: Option<String>,
    /// Columns, each with another name that its field has had.
    #[serde(default, skip_serializing_if = "is_default")]
    pub renamed: BTreeSet<(String, String)>,
    /// Stored documents may still hold what the rule keeps out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub needs_redaction: bool,
    /// The parent of a cascade has been altered since its columns were read.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parent_redefined: bool,
}

impl ViewRecord {
    pub fn new(table: TableName, index: String, rebuild: Option<Rebuild>) -> Self {
        let (fingerprint, addressing, backfill, requested, rule_digest, renamed) = Default::default();
        let (needs_redaction, parent_redefined) = (false, false);
        Self {
            table,
            index,
            rebuild,
            fingerprint,
            addressing,
            backfill,
            requested,
            rule_digest,
            renamed,
            needs_redaction,
            parent_redefined,
        }
    }

    /// Without the prefix [`VIEW`].
    pub fn name(&self) -> String {
        serde_json::json!([self.table.database, self.table.table, self.index, self.rebuild.is_some()]).to_string()
    }

    pub fn update(&self) -> Update {
        put(format!("{VIEW}{}", self.name()), self)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Rebuild {
    Next { generation: u32, fresh_mapping: bool },
    Previous,
}

impl Rebuild {
    /// The alias of a rebuild can also be on an index of an earlier one, which a process that lost its lease had opened.
    pub fn can_fill(self, generation: Option<u32>) -> bool {
        match self {
            Self::Next { generation: own, .. } => generation == Some(own),
            Self::Previous => true,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BackfillProgress {
    /// Once all rows are written, our documents with a lower version have no row.
    pub version: u64,
    #[serde(rename = "sweep")]
    pub cleanup: Cleanup,
    /// The last key that was read.
    pub cursor: Option<Key>,
    pub rows: u64,
    pub copied: bool,
}

impl BackfillProgress {
    pub fn allows_cleanup(&self) -> bool {
        self.cleanup == Cleanup::All || (self.cleanup == Cleanup::Guarded && self.rows > 0)
    }
}

/// What to do after a backfill about our documents that it did not write. When requests merge, the greatest wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Cleanup {
    /// The index was empty.
    Needless,
    /// Delete them, unless the table is empty: this may be the wrong server.
    Guarded,
    /// Delete them: the binlog says that rows went.
    All,
}

/// The keys that a prepared transaction changes, by table. None where they are too many or not known.
pub type Prepared = BTreeMap<String, Option<Vec<Key>>>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeadLetter {
    /// The name of its [`ViewRecord`].
    #[serde(rename = "lane")]
    pub view: String,
    pub table: String,
    pub index: String,
    /// The index that the row names, if `index` is a pattern.
    #[serde(default, skip_serializing_if = "is_default")]
    pub dated_index: Option<Key>,
    pub key: Key,
    /// The kind of refusal. Unlike the reason, it never holds a value of the row.
    pub error: String,
    pub reason: String,
    /// At or soon after the change.
    pub position: String,
    /// Of the write that was refused.
    pub version: u64,
}

impl DeadLetter {
    pub fn name(&self) -> String {
        match &self.dated_index {
            Some(index) => format!("{LETTER}{}{}", serde_json::json!({ "lane": self.view, "index": index }), self.key),
            None => format!("{LETTER}{}{}", self.view, self.key),
        }
    }
}

/// The rules that documents are written under. Digests keep the names of excluded columns out of the store.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RulesRecord {
    /// Each rule's tables and digest, in order.
    pub rules: Vec<(String, String)>,
    /// Whether some of them came from a configuration file.
    pub from_file: bool,
    /// Whether a DATETIME with no time zone is accepted on any server, as it is for a store that had no such record.
    pub assumes_utc: bool,
}
