//! Gathers one transaction's changes to followed tables, until it is known whether and how it ends.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use foldhash::HashMap;

use super::lane::Standing;
use super::{Ledger, Pipeline};
use crate::document::{Decoded, Decoder, RowsKind, TableMap, table_of};
use crate::queue::{LaneId, weight};
use crate::source::events::Entry;
use crate::source::position::Position;
use crate::source::statement::{Mentions, Statement};
use crate::state::Sweep;
use crate::table::TableName;

/// Table ids are never reused while the server runs, so the routes of old ones would pile up.
const MOST_ROUTES: usize = 1 << 16;

#[derive(Default)]
pub struct Staged {
    pub changes: Vec<(LaneId, Decoded)>,
    pub bytes: usize,
    pub rows: u64,
    pub updates: u64,
    pub committed_at: u64,
    /// Lanes whose table changed in ways that the log does not spell out.
    pub tables: BTreeSet<LaneId>,
    /// Lanes whose rows were passed over because a pass is owed anyway.
    pub passed_over: BTreeSet<LaneId>,
    /// Lanes whose plan does not fit the rows, and how.
    pub misfits: BTreeMap<LaneId, String>,
    /// Whether some of `changes` may have been rolled back.
    pub undone: bool,
}

impl Staged {
    /// The changes that can be trusted. Those that may not be the row's committed state become keys to read again.
    pub fn drain(&mut self) -> impl Iterator<Item = (LaneId, Decoded)> {
        let (undone, tables, misfits) = (self.undone, &self.tables, &self.misfits);
        self.changes.drain(..).filter(|(lane, _)| !misfits.contains_key(lane)).map(move |(lane, decoded)| match decoded
        {
            Decoded::Change(change) if undone || tables.contains(&lane) => (lane, Decoded::Reread(change.key)),
            decoded => (lane, decoded),
        })
    }

    pub fn clear(&mut self) {
        let mut changes = std::mem::take(&mut self.changes);
        changes.clear();
        changes.shrink_to(4096);
        *self = Self { changes, ..Self::default() };
    }
}

/// What the rows of one table map are wanted for.
#[derive(Default)]
struct Route {
    /// The map's bytes. An id can mean another table after the server restarts.
    body: Box<[u8]>,
    revision: u64,
    decoders: Vec<(LaneId, Arc<Decoder>)>,
    passed_over: Vec<LaneId>,
    misfits: Vec<(LaneId, String)>,
    /// The lanes that a cascade from this table reaches: whether on delete, and on an update of which columns.
    children: Vec<(LaneId, crate::source::server::Cascade)>,
    map: Option<TableMap>,
}

pub struct Stager<'a> {
    pipeline: &'a Pipeline,
    routes: HashMap<u64, Route>,
    /// Lanes whose changes in this transaction outgrew the memory.
    dropped: BTreeSet<LaneId>,
    most_bytes: usize,
    pub staged: Staged,
}

impl<'a> Stager<'a> {
    pub fn new(pipeline: &'a Pipeline, most_bytes: usize) -> Self {
        Self { pipeline, routes: HashMap::default(), dropped: BTreeSet::new(), most_bytes, staged: Staged::default() }
    }

    /// Takes note of all that is inside a transaction, except what DDL does to layouts.
    pub fn stage(&mut self, entry: &Entry<'_>, position: &Position) -> Result<()> {
        match *entry {
            Entry::Begin { committed_at, .. } => self.staged.committed_at = committed_at,
            Entry::TableMap(body) => self.table_map(body)?,
            Entry::Rows { table_id, kind, rows } => self.rows(table_id, kind, rows)?,
            Entry::Statement(Statement::Write(ref mentions)) => self.statement_write(mentions),
            Entry::Undo => self.staged.undone = true,
            Entry::Unknown(kind) => {
                tracing::warn!(
                    "an event of type {kind} after {} is not understood; all tables are read again",
                    position.point
                );
                self.staged.tables.extend(0..self.pipeline.ledger.lock().lanes.len());
            }
            _ => {}
        }
        Ok(())
    }

    pub fn clear(&mut self) {
        self.staged.clear();
        self.dropped.clear();
        if self.routes.len() > MOST_ROUTES {
            self.routes.clear();
        }
    }

    fn table_map(&mut self, body: &[u8]) -> Result<()> {
        let (id, database, table) = table_of(body)?;
        let revision = self.pipeline.signals.routes.load(Ordering::Acquire);
        if self.routes.get(&id).is_none_or(|route| route.revision != revision || *route.body != *body) {
            let name = TableName::new(String::from_utf8_lossy(database), String::from_utf8_lossy(table));
            let route = self.route(&name, body);
            self.routes.insert(id, Route { body: body.into(), revision, ..route });
        }
        Ok(())
    }

    fn route(&self, table: &TableName, body: &[u8]) -> Route {
        let mut ledger = self.pipeline.ledger.lock();
        self.pipeline.discover(&mut ledger, table);
        let mut route = Route::default();
        for (id, lane) in ledger.lanes.iter().enumerate() {
            let cascades = lane.design.iter().flat_map(|design| &design.cascades).filter(|key| key.parent == *table);
            route.children.extend(cascades.map(|key| (id, key.clone())));
        }
        let lanes = ledger.by_table.get(table).cloned().unwrap_or_default();
        if lanes.is_empty() && route.children.is_empty() {
            return route;
        }
        let map = TableMap::parse(body);
        for id in lanes {
            let lane = &ledger.lanes[id];
            match (lane.proved_plan().filter(|_| !lane.deaf), &map) {
                (Some(plan), Ok(map)) => match plan.decoder(map) {
                    Ok(decoder) => route.decoders.push((id, Arc::new(decoder))),
                    Err(misfit) => route.misfits.push((id, misfit.to_string())),
                },
                (Some(_), Err(misfit)) => route.misfits.push((id, misfit.to_string())),
                // Made without a trace in the log.
                (None, _) if lane.standing == Standing::Absent => route.misfits.push((id, "the table is back".into())),
                (None, _) if lane.standing == Standing::Retired => {}
                (None, _) => route.passed_over.push(id),
            }
        }
        Route { map: map.ok(), ..route }
    }

    fn rows(&mut self, table_id: u64, kind: RowsKind, rows: &[u8]) -> Result<()> {
        let route = self.routes.get(&table_id).context("rows come without their table map")?;
        let staged = &mut self.staged;
        let mut seen = 0;
        for (lane, decoder) in route.decoders.iter().filter(|(lane, _)| !self.dropped.contains(lane)) {
            let decoded = decoder.rows(kind, rows, &mut |decoded| {
                staged.bytes += staged_weight(&decoded);
                match decoded {
                    Decoded::RereadTable => drop(staged.tables.insert(*lane)),
                    decoded => staged.changes.push((*lane, decoded)),
                }
            });
            match decoded {
                Ok(rows) => seen = rows,
                Err(misfit) => drop(staged.misfits.insert(*lane, misfit.to_string())),
            }
        }
        staged.rows += seen;
        staged.updates += if matches!(kind, RowsKind::Update | RowsKind::PartialUpdate) { seen } else { 0 };
        staged.passed_over.extend(&route.passed_over);
        staged.misfits.extend(route.misfits.iter().cloned());
        for (lane, cascade) in &route.children {
            staged.tables.extend(cascade.is_fired_by(route.map.as_ref(), kind, rows).then_some(*lane));
        }
        if staged.bytes > self.most_bytes {
            self.drop_largest();
        }
        Ok(())
    }

    fn drop_largest(&mut self) {
        let mut bytes = HashMap::<LaneId, usize>::default();
        self.staged
            .changes
            .iter()
            .for_each(|(lane, decoded)| *bytes.entry(*lane).or_default() += staged_weight(decoded));
        self.staged.bytes = bytes.values().sum();
        let largest = bytes.into_iter().max_by_key(|&(_, bytes)| bytes);
        // One row always fits.
        if let Some((lane, bytes)) =
            largest.filter(|_| self.staged.changes.len() > 1 && self.staged.bytes > self.most_bytes)
        {
            let table = self.pipeline.ledger.lock().lanes[lane].record.table.clone();
            tracing::warn!("{table}: one transaction is more than --memory allows, so it is read again");
            self.staged.changes.retain(|(other, _)| *other != lane);
            self.staged.bytes -= bytes;
            self.staged.tables.insert(lane);
            self.dropped.insert(lane);
        }
    }

    /// The account cannot see triggers, so a write logged as a statement may have changed any table of its database.
    fn statement_write(&mut self, mentions: &Mentions) {
        let reaches = |table: &TableName| mentions.database(&table.database) || mentions.table(table);
        self.staged.tables.extend(self.pipeline.ledger.lock().lanes_where(|lane| {
            let mut parents = lane.design.iter().flat_map(|design| &design.cascades);
            reaches(&lane.record.table) || parents.any(|key| reaches(&key.parent))
        }));
    }
}

fn staged_weight(decoded: &Decoded) -> usize {
    size_of::<(LaneId, Decoded)>()
        + match decoded {
            Decoded::Change(change) => weight(change),
            Decoded::Reread(key) => key.len(),
            Decoded::RereadTable => 0,
        }
}

impl Pipeline {
    /// Gives a lane to a table that a wildcard matches and that has none yet.
    pub(super) fn discover(&self, ledger: &mut Ledger, table: &TableName) {
        if !ledger.by_table.contains_key(table) && self.estate.rule_for(table).is_some() {
            let lane = self.add_lane(ledger, table, None);
            let index = ledger.lanes[lane].record.index.clone();
            let rebuilding = ledger.lanes.iter().find(|other| other.is_rebuilding() && other.record.index == index);
            let twin =
                rebuilding.map(|other| other.record.rebuild).map(|rebuild| self.add_lane(ledger, table, rebuild));
            [Some(lane), twin].into_iter().flatten().for_each(|lane| ledger.unprove(lane, Sweep::All));
        }
    }
}
