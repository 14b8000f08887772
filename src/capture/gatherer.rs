//! Gathers one transaction's changes to followed tables, until it is known whether and how it ends.
//!
//! The rows of an XA transaction are logged when it is prepared, so its keys are kept until it commits.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;

use super::routes::{Routes, Use};
use crate::document::{Decoded, RowsKind};
use crate::engine::{Handle, Transaction, View};
use crate::schema::TableRules;
use crate::source::events::{Ending, Entry};
use crate::source::position::Position;
use crate::source::statement::{Mentions, Statement};
use crate::state::{Prepared, Update, XA, put};
use crate::table::TableName;

const MOST_PREPARED_KEYS: usize = 1000;

pub struct Gatherer {
    engine: Handle,
    rules: Arc<TableRules>,
    routes: Routes,
    prepared: BTreeMap<String, Prepared>,
    /// It is complete once an [`Entry::End`] has been gathered.
    pub transaction: Transaction,

    is_partly_rolled_back: bool,
}

impl Gatherer {
    pub fn new(engine: Handle, rules: Arc<TableRules>, prepared: BTreeMap<String, Prepared>) -> Self {
        let (routes, transaction) = Default::default();
        Self { engine, rules, routes, prepared, transaction, is_partly_rolled_back: false }
    }

    /// Takes note of all that is inside a transaction, except what DDL does to layouts.
    pub fn gather(&mut self, entry: &Entry<'_>, position: &Position) -> Result<()> {
        match entry {
            Entry::Begin { committed_at, .. } => self.transaction.committed_at = *committed_at,
            Entry::Connection(connection) => self.transaction.connection = *connection,
            Entry::TableMap(body) => self.routes.learn(body, &self.engine, &self.rules)?,
            Entry::Rows { table_id, kind, rows } => self.rows(*table_id, *kind, rows)?,
            Entry::Statement(Statement::Write(mentions)) => self.backfill(|view| may_write(mentions, view)),
            Entry::Undo => self.is_partly_rolled_back = true,
            Entry::Unknown(kind) => {
                let after = &position.point;
                tracing::warn!("an event of type {kind} after {after} is not understood; all tables are read again");
                self.backfill(|_| true);
            }
            Entry::End { ending, .. } => self.end(ending),
            _ => {}
        }
        Ok(())
    }

    /// Keeps the transaction within its memory.
    pub fn fit(&mut self, most_row_bytes: usize) {
        for view in self.transaction.fit(most_row_bytes, self.engine.budget().keys) {
            let Some(table) = self.engine.view(view, |view| view.table().clone()) else { continue };
            tracing::warn!("{table}: one transaction is more than --memory allows, so it is read again");
        }
    }

    /// Prepares for the next transaction.
    pub fn clear(&mut self) {
        self.transaction.clear();
        self.is_partly_rolled_back = false;
        self.routes.trim();
    }

    /// Returns the record to store.
    pub fn forget_prepared(&mut self) -> Update {
        self.prepared.clear();
        put(XA, &self.prepared)
    }

    fn rows(&mut self, table_id: u64, kind: RowsKind, rows: &[u8]) -> Result<()> {
        let (route, transaction, mut count) = (self.routes.get(table_id)?, &mut self.transaction, 0);
        for (view, what) in &route.uses {
            match what {
                Use::Decode(plan, decoder) => {
                    match decoder.rows(kind, rows, &mut |decoded| transaction.push(*view, plan, decoded)) {
                        Ok(decoded) => count = decoded,
                        Err(misfit) => transaction.misfit(*view, misfit.to_string()),
                    }
                }
                Use::Skip => drop(transaction.skipped.insert(*view)),
                Use::Misfit(why) => transaction.misfit(*view, why.clone()),
                Use::Cascade { cascade, knows_columns } if route.fires(cascade, *knows_columns, kind, rows) => {
                    transaction.needs_backfill(*view);
                }
                Use::Cascade { .. } => {}
            }
        }
        transaction.rows += count;
        transaction.updates += if matches!(kind, RowsKind::Update | RowsKind::PartialUpdate) { count } else { 0 };
        Ok(())
    }

    fn backfill(&mut self, which: impl Fn(&View) -> bool) {
        let views = self.engine.views(|view| which(view).then(|| view.id()));
        views.into_iter().for_each(|view| self.transaction.needs_backfill(view));
    }

    fn end(&mut self, ending: &Ending) {
        match ending {
            Ending::Commit => return self.transaction.seal(self.is_partly_rolled_back),
            Ending::XaPrepare(xid) => {
                let keys = self.keys_by_table();
                self.prepared.insert(xid.clone(), keys);
            }
            Ending::XaRollback(xid) => drop(self.prepared.remove(xid)),
            Ending::XaCommit(xid) => {
                let prepared = self.prepared.remove(xid);
                self.commit_prepared(prepared);
            }
        }
        self.transaction.record = Some(put(XA, &self.prepared));
    }

    /// Takes the changes out of the transaction.
    fn keys_by_table(&mut self) -> Prepared {
        let mut keys = self.transaction.take_keys(MOST_PREPARED_KEYS);
        keys.extend(std::mem::take(&mut self.transaction.skipped).into_iter().map(|view| (view, None)));
        let mut tables = Prepared::new();
        for (table, keys) in self.engine.views(|view| Some((view.table().to_string(), keys.remove(&view.id())?))) {
            // During a rebuild a table has two views, whose keys may be of different columns.
            let is_same = tables.get(&table).is_none_or(|known| *known == keys);
            tables.insert(table, keys.filter(|_| is_same));
        }
        tables
    }

    /// A transaction that was prepared before the stream began may have changed anything.
    fn commit_prepared(&mut self, prepared: Option<Prepared>) {
        let views =
            self.engine.views(|view| Some((view.id(), view.table().to_string(), view.verified_plan().cloned())));
        for (view, table, plan) in views {
            match (prepared.as_ref().map(|tables| tables.get(&table)), plan) {
                (Some(None), _) => {}
                (Some(Some(Some(keys))), Some(plan)) => {
                    keys.iter().for_each(|key| self.transaction.push(view, &plan, Decoded::Reread(key.clone())));
                }
                _ => self.transaction.needs_backfill(view),
            }
        }
    }
}

/// The account cannot see triggers, so a write that is logged as a statement may change any table of its database.
fn may_write(mentions: &Mentions, view: &View) -> bool {
    let reaches = |table: &TableName| mentions.database(&table.database) || mentions.table(table);
    reaches(view.table()) || view.cascades().iter().any(|cascade| reaches(&cascade.parent))
}
