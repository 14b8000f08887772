//! Reads a span of the binlog that the stream has passed, on a second link. Every call here blocks.
//!
//! Each document's last state in the span is merged like rows from a SELECT. So no old state is written, live changes
//! keep flowing, and the checkpoint is not involved.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use anyhow::Result;

use super::gatherer::Gatherer;
use crate::engine::{Design, Handle, Read, Transaction, ViewId, Which};
use crate::schema::TableRules;
use crate::source::events::Entry;
use crate::source::log::{Log, effect_on};
use crate::source::position::{FILE_START, Point, Position};
use crate::source::server::Server;
use crate::source::statement::{Effect, Statement};

/// InnoDB flushes its log every second by default, whatever its other settings.
const CRASH_LOSES_AT_MOST_MICROS: u64 = 10_000_000;
/// How much is gathered between two looks at its size.
const LOOK_EVERY: usize = 256 << 10;

pub struct Replay {
    engine: Handle,
    gatherer: Gatherer,
    /// One read for the views of each index.
    reads: Vec<(Vec<ViewId>, Read)>,
    /// None for a view that has no design.
    designs: BTreeMap<ViewId, Option<Arc<Design>>>,
    span: Transaction,
}

impl Replay {
    /// The span ends where the stream is now.
    pub fn begin(engine: &Handle, rules: &Arc<TableRules>, which: impl Which) -> Self {
        let mut groups = BTreeMap::<_, Vec<ViewId>>::new();
        for (group, view) in
            engine.views(|view| which(view).then(|| ((view.index().to_owned(), view.is_live()), view.id())))
        {
            groups.entry(group).or_default().push(view);
        }
        let reads: Vec<_> =
            groups.into_values().map(|views| (engine.begin_read(&views).0, views)).map(|(a, b)| (b, a)).collect();
        let designs =
            engine.views(|view| which(view).then(|| (view.id(), view.verified_plan().and(view.design()).cloned())));
        let gatherer = Gatherer::new(engine.clone(), rules.clone(), BTreeMap::new());
        Self {
            engine: engine.clone(),
            gatherer,
            reads,
            designs: designs.into_iter().collect(),
            span: Transaction::default(),
        }
    }

    /// Reads from `from` up to `end`, which must not be before where the stream was at the beginning.
    ///
    /// `progress` is told the bytes of each event, and ends the reading by failing.
    pub fn read(
        &mut self,
        server: &Server,
        from: &Position,
        end: &Point,
        mut progress: impl FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let (mut log, mut unchecked) = (Log::open(server, from)?, 0);
        while !log.position().point.reaches(end) {
            let received = log.receive()?;
            progress(received.size())?;
            received.decode(&mut |entry: Entry<'_>, position: &Position| {
                // Counted by entries, because one compressed event can hold any number of rows.
                unchecked += if let Entry::Rows { rows, .. } = entry { rows.len() } else { 0 };
                self.take(entry, position)?;
                if unchecked > LOOK_EVERY {
                    unchecked = 0;
                    self.fit();
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Queues what was read. Returns the number of changes in the span.
    pub fn admit(mut self) -> u64 {
        for (view, _) in self.designs.iter().filter(|(_, design)| design.is_none()) {
            self.span.needs_backfill(*view);
        }
        for (views, read) in self.reads {
            self.engine.admit_replay(read, &views, self.span.split_off(&views));
        }
        self.span.rows
    }

    /// Has the rows read again that were changed just before the source crashed, at the end of `crash`'s file.
    ///
    /// InnoDB may have lost those transactions, under settings that were changed at run time and are gone with the crash.
    pub fn reread_before_crash(
        engine: &Handle,
        rules: &Arc<TableRules>,
        server: &Server,
        crash: &Position,
    ) -> Result<()> {
        let start = Position { point: Point { offset: FILE_START, ..crash.point.clone() }, ..crash.clone() };
        // The position before the first transaction of each of the last seconds.
        let mut recent = VecDeque::<(u64, Position)>::new();
        Log::open(server, &start)?.read_to(&crash.point, &mut |entry: Entry<'_>, position: &Position| {
            match entry {
                Entry::Begin { committed_at, .. }
                    if recent.back().is_none_or(|(at, _)| committed_at > at + 1_000_000) =>
                {
                    recent.push_back((committed_at, position.clone()));
                    recent.retain(|(at, _)| at + CRASH_LOSES_AT_MOST_MICROS > committed_at);
                }
                // DDL flushes InnoDB's log.
                Entry::Statement(Statement::Ddl { .. }) => recent.clear(),
                _ => {}
            }
            Ok(())
        })?;
        if let Some((_, from)) = recent.front() {
            let mut replay = Self::begin(engine, rules, |view| view.verified_plan().is_some());
            replay.read(server, from, &crash.point, |_| Ok(()))?;
            replay.span.seal(true);
            replay.admit();
        }
        Ok(())
    }

    fn take(&mut self, entry: Entry<'_>, position: &Position) -> Result<()> {
        self.gatherer.gather(&entry, position)?;
        match entry {
            Entry::Statement(statement) => {
                let empties =
                    |design: &Design| effect_on(&statement, &design.plan.layout().name) == Some(Effect::Empties);
                for (&view, design) in &self.designs {
                    // The present designs fit only back to the last statement that changed their tables.
                    if design.as_ref().is_some_and(|design| design.begins_with(&statement) || empties(design)) {
                        self.span.needs_backfill(view);
                    }
                }
            }
            Entry::End { .. } => {
                let transaction = &mut self.gatherer.transaction;
                self.span.append(transaction, |view| self.designs.contains_key(&view));
                self.gatherer.clear();
            }
            _ => {}
        }
        Ok(())
    }

    fn fit(&mut self) {
        let budget = *self.engine.budget();
        self.gatherer.fit(budget.rows - budget.backlog);
        for view in self.span.fit(budget.backlog, budget.keys) {
            let Some(table) = self.engine.view(view, |view| view.table().clone()) else { continue };
            tracing::warn!("{table}: the binlog to replay is more than --memory allows, so it is read again");
        }
    }
}
