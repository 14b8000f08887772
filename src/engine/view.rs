//! A view is one rule's way from a table into an index, or into a set of dated indices.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::Value;

use super::backfill::Backfill;
use super::reads::WatchId;
use super::{SpaceId, Window};
use crate::document::{Key, Plan, Rule, glob, overlap};
use crate::fault::Fault;
use crate::source::server::Cascade;
use crate::state::{Rebuild, ViewRecord};
use crate::table::TableName;

slotmap::new_key_type! { pub struct ViewId; }

/// Chooses views. It is asked again each time, so it also covers views that appear later.
pub trait Which: Fn(&View) -> bool + Copy {}
impl<F: Fn(&View) -> bool + Copy> Which for F {}

/// What the rules say of a table, before its columns are known.
#[derive(Clone)]
pub struct ViewSpec {
    pub table: TableName,
    pub rule: Arc<Rule>,
    /// With `*` for each part that depends on the row.
    pub index: String,
    /// Whether ids include the table's name.
    pub merged: bool,
    /// What stands before the key in every id.
    pub id_head: Arc<str>,
    /// The settings that decide ids and routing, as they are stored.
    pub addressing: String,
}

/// What was worked out from a layout, a rule and a mapping.
pub struct Design {
    pub plan: Arc<Plan>,
    /// The mappings for an index that has to be created.
    pub mappings: Value,
    /// The foreign keys through which a change of another table can reach this one.
    pub cascades: Vec<Cascade>,
    pub fingerprint: String,
}

#[derive(Clone)]
pub enum SchemaState {
    /// The layout has to be read again. Until then the table's rows are skipped, and a backfill makes up for them.
    Unverified,
    /// The design fits the table at the stream's position.
    Verified,
    /// As `Verified`, but DDL in this window may have changed a key, so the layout has to be compared.
    Rechecking(Window),
    /// There is no such table.
    Missing,
    /// The table cannot be indexed. `keys` can still ask which rows it has.
    Halted { fault: Fault, keys: Option<Arc<Plan>> },
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Delivery {
    Open,
    /// Nothing is written while its index is being replaced.
    Frozen,
}

pub struct View {
    id: ViewId,
    pub(super) spec: Arc<ViewSpec>,
    /// Set while it fills an index that readers do not see yet.
    pub(super) rebuild: Option<Rebuild>,
    pub(super) schema: SchemaState,
    /// Rises with each statement that may change the layout.
    pub(super) schema_version: u64,
    /// The latest. Queued writes still need it after the schema has become unverified.
    pub(super) design: Option<Arc<Design>>,
    pub(super) backfill: Backfill,
    /// The window in which it became known that stored documents may hold what the rule keeps out.
    pub(super) redaction: Option<Window>,
    pub(super) delivery: Delivery,
    pub(super) history: History,
    /// The key space of its index, unless rows name the index.
    pub(super) space: Option<SpaceId>,
    /// All key spaces that it writes to, by index.
    pub(super) spaces: BTreeMap<Key, SpaceId>,
    pub(super) watches: Vec<WatchId>,
    pub(super) tally: Tally,
}

/// What the store remembers of how the view's documents were made.
#[derive(Default)]
pub(super) struct History {
    /// Of the design that fits the table at the stream's position.
    pub fingerprint: Option<String>,
    /// None until the view has had a design, and so has written nothing.
    pub addressing: Option<String>,
    pub rule_digest: Option<String>,
    /// Every other name that a column's field has had.
    pub renamed: BTreeSet<(String, String)>,
    /// A cascade's parent may have other columns than the design says.
    pub parent_redefined: bool,
}

pub(super) struct Tally {
    pub written: u64,
    /// Rises with each write to any view, so that a refresh can tell whether it is needed.
    pub last_write: u64,
    pub letters: usize,
    /// Rises with each refused row, and falls faster with each accepted one.
    pub refusals: u32,
    /// What a document has lately come to in a request.
    pub document_bytes: usize,
}

impl View {
    pub(super) fn new(spec: ViewSpec, record: Option<ViewRecord>, window: Window) -> Self {
        let record = record.unwrap_or_else(|| ViewRecord::new(spec.table.clone(), spec.index.clone(), None));
        let ViewRecord { fingerprint, addressing, rule_digest, renamed, parent_redefined, .. } = record;
        Self {
            id: ViewId::default(),
            spec: Arc::new(spec),
            rebuild: record.rebuild,
            schema: SchemaState::Unverified,
            schema_version: 0,
            design: None,
            backfill: Backfill::restore(record.backfill, record.requested, window),
            redaction: record.needs_redaction.then_some(window),
            delivery: Delivery::Open,
            history: History { fingerprint, addressing, rule_digest, renamed, parent_redefined },
            space: None,
            spaces: BTreeMap::new(),
            watches: Vec::new(),
            tally: Tally { written: 0, last_write: 0, letters: 0, refusals: 0, document_bytes: 512 },
        }
    }

    pub(super) fn with_id(self, id: ViewId) -> Self {
        Self { id, ..self }
    }

    pub fn record(&self) -> ViewRecord {
        let History { fingerprint, addressing, rule_digest, renamed, parent_redefined } = &self.history;
        ViewRecord {
            fingerprint: fingerprint.clone(),
            addressing: addressing.clone(),
            backfill: self.backfill.progress().cloned(),
            requested: self.backfill.requested(),
            rule_digest: rule_digest.clone(),
            renamed: renamed.clone(),
            needs_redaction: self.redaction.is_some(),
            parent_redefined: *parent_redefined,
            ..ViewRecord::new(self.table().clone(), self.index().into(), self.rebuild)
        }
    }

    pub fn id(&self) -> ViewId {
        self.id
    }

    pub fn spec(&self) -> &Arc<ViewSpec> {
        &self.spec
    }

    pub fn table(&self) -> &TableName {
        &self.spec.table
    }

    /// With `*` for each part that depends on the row.
    pub fn index(&self) -> &str {
        &self.spec.index
    }

    pub fn rebuild(&self) -> Option<Rebuild> {
        self.rebuild
    }

    /// Whether readers see its index.
    pub fn is_live(&self) -> bool {
        self.rebuild.is_none()
    }

    /// Whether its index keeps the documents of deleted rows.
    pub fn is_archive(&self) -> bool {
        self.spec.rule.keep_deleted
    }

    pub fn schema(&self) -> &SchemaState {
        &self.schema
    }

    pub fn schema_version(&self) -> u64 {
        self.schema_version
    }

    pub fn design(&self) -> Option<&Arc<Design>> {
        self.design.as_ref()
    }

    /// The plan, if it fits the table at the stream's position.
    pub fn verified_plan(&self) -> Option<&Arc<Plan>> {
        let fits = matches!(self.schema, SchemaState::Verified | SchemaState::Rechecking(_));
        self.design.as_ref().filter(|_| fits).map(|design| &design.plan)
    }

    pub fn fault(&self) -> Option<&Fault> {
        if let SchemaState::Halted { fault, .. } = &self.schema { Some(fault) } else { None }
    }

    pub fn cascades(&self) -> &[Cascade] {
        self.design.as_ref().map_or(&[], |design| &design.cascades)
    }

    /// Whether any update of a cascade's parent must be taken for one of the referenced key.
    pub fn has_redefined_parent(&self) -> bool {
        self.history.parent_redefined
    }

    pub fn dead_letters(&self) -> usize {
        self.tally.letters
    }

    pub fn last_write(&self) -> u64 {
        self.tally.last_write
    }

    /// Whether it can write to this index of the readers, or to the rebuilt one.
    pub fn feeds(&self, index: &str, live: bool) -> bool {
        self.is_live() == live && glob(self.index(), index)
    }

    /// Whether both can write the same document.
    pub fn shares_documents_with(&self, other: &Self) -> bool {
        self.spec.id_head == other.spec.id_head
            && self.is_live() == other.is_live()
            && overlap(self.index(), other.index())
    }
}
