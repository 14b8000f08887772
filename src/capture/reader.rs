//! The thread that reads the binlog into the engine, and finds its place again when the link or the history breaks.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use tokio::runtime::Handle as Runtime;

use super::gatherer::Gatherer;
use super::{Checkpoints, Replay};
use crate::engine::{Commit, Handle, Place, Relocation, ViewId};
use crate::fault::{Fault, Policy, Side, policy};
use crate::monitor::{Monitor, ReaderState, Retry};
use crate::schema::Designer;
use crate::source::events::{Damaged, Entry, LostHistory};
use crate::source::gtid::Gtid;
use crate::source::locate::Locator;
use crate::source::log::{Log, effect_on, statements_between};
use crate::source::position::{Point, Position};
use crate::source::statement::{Effect, Statement};
use crate::state::Prepared;
use crate::table::TableName;

/// How much a transaction grows between two looks at the engine's memory.
const LOOK_EVERY: usize = 256 << 10;
/// Damage in transit and a server on its way down both pass, so it takes repeats at one point to be sure.
const REPEATS: u32 = 3;

pub struct Reader {
    engine: Handle,
    designer: Designer,
    /// None if the process writes nothing.
    checkpoints: Option<Checkpoints>,
    monitor: Monitor,
    retry: Retry,
    gatherer: Gatherer,
    /// The transaction's size at the last look at the memory.
    looked_at: usize,
    unreported_bytes: u64,
}

impl Reader {
    pub fn new(
        designer: Designer,
        checkpoints: Option<Checkpoints>,
        monitor: Monitor,
        prepared: BTreeMap<String, Prepared>,
    ) -> Self {
        let (engine, retry) = (designer.engine.clone(), monitor.retry(Side::Source));
        let gatherer = Gatherer::new(engine.clone(), designer.rules.clone(), prepared);
        Self { engine, designer, checkpoints, monitor, retry, gatherer, looked_at: 0, unreported_bytes: 0 }
    }

    /// Returns only when the process stops, or with a [`Fault`].
    pub fn run(mut self) -> Result<()> {
        let (mut repeats, mut failed_at) = (0, Point::default());
        loop {
            let Err(mut error) = self.follow() else { return Ok(()) };
            self.monitor.reader.enter(ReaderState::Waiting as usize);
            self.begin_transaction();
            let point = self.engine.place().position.point;
            let is_final = error.is::<LostHistory>() || error.is::<Damaged>();
            repeats = if is_final && point == failed_at { repeats + 1 } else { u32::from(is_final) };
            failed_at = point;
            if repeats >= REPEATS {
                let remedy =
                    "if the file is damaged on the server, delete the state directory to copy the tables again";
                ensure!(!error.is::<Damaged>(), Fault::new(error.to_string(), remedy));
                match self.relocate(&error) {
                    Ok(()) => repeats = 0,
                    Err(failure) => error = failure,
                }
            }
            if self.engine.stopping().is_cancelled() {
                return Ok(());
            } else if policy(&error) == Policy::Stop {
                return Err(error);
            } else if repeats > 0 || !error.is::<LostHistory>() {
                std::thread::sleep(self.retry.failed(&error));
            }
        }
    }

    fn follow(&mut self) -> Result<()> {
        let Place { position, hold, .. } = self.engine.place();
        if let Some(hold) = hold.filter(|hold| hold.server != position.point.server) {
            bail!(LostHistory(format!("server {} has taken the place of {}", hold.server, position.point.server)));
        }
        let mut log = Log::open(&self.designer.server, &position)?;
        self.advance(&position, false, None)?;
        while !self.engine.stopping().is_cancelled() {
            self.monitor.reader.enter(ReaderState::Waiting as usize);
            let received = log.receive()?;
            self.monitor.reader.enter(ReaderState::Working as usize);
            self.unreported_bytes += received.size() as u64;
            received.decode(&mut |entry: Entry<'_>, position: &Position| self.take(entry, position))?;
        }
        Ok(())
    }

    fn take(&mut self, entry: Entry<'_>, position: &Position) -> Result<()> {
        self.gatherer.gather(&entry, position).map_err(|flaw| Damaged(format!("after {}, {flaw}", position.point)))?;
        self.retry.succeeded();
        match entry {
            Entry::Rows { .. } if self.gatherer.transaction.bytes() > self.looked_at + LOOK_EVERY => self.make_room(),
            Entry::Statement(statement) => {
                self.apply_ddl(&statement, position);
                Ok(())
            }
            Entry::End { gtid, .. } => self.advance(position, true, gtid),
            Entry::Idle | Entry::FileStart => self.advance(position, false, None),
            Entry::Crash => self.after_crash(position),
            _ => Ok(()),
        }
    }

    fn advance(&mut self, position: &Position, ends_transaction: bool, gtid: Option<&Gtid>) -> Result<()> {
        let bytes = std::mem::take(&mut self.unreported_bytes);
        let commit = loop {
            let transaction = ends_transaction.then_some(&mut self.gatherer.transaction);
            match (self.engine.commit(transaction, position, gtid, bytes), &self.checkpoints) {
                (Commit::BeyondHorizon, Some(checkpoints)) => checkpoints.extend_horizon(&position.point)?,
                (commit, _) => break commit,
            }
        };
        self.begin_transaction();
        ensure!(!self.monitor.source.has_moved(), "another server has taken MySQL's address");
        if commit == Commit::Full { self.make_room() } else { Ok(()) }
    }

    fn begin_transaction(&mut self) {
        self.gatherer.clear();
        self.looked_at = 0;
    }

    fn make_room(&mut self) -> Result<()> {
        self.monitor.reader.enter(ReaderState::Blocked as usize);
        let room = Runtime::current().block_on(self.engine.make_room(&self.gatherer.transaction))?;
        self.monitor.reader.enter(ReaderState::Working as usize);
        self.gatherer.fit(room);
        self.looked_at = self.gatherer.transaction.bytes();
        Ok(())
    }

    fn apply_ddl(&mut self, statement: &Statement, position: &Position) {
        let rules = &self.designer.rules;
        if let Statement::Ddl { tables, .. } = statement {
            let tables =
                tables.iter().map(|(table, _)| TableName::new(rules.fold(&table.database), rules.fold(&table.table)));
            tables.filter_map(|table| rules.spec(&table)).for_each(|spec| self.engine.discover(spec));
        }
        let mut modified = self.engine.views(|view| {
            let may_be_unchanged = effect_on(statement, view.table()) == Some(Effect::RedefinesColumns);
            Some((view.id(), view.verified_plan().filter(|_| may_be_unchanged).and(view.design())?.clone()))
        });
        modified.retain(|(view, design)| self.is_unchanged(*view, design, position).unwrap_or(false));
        self.engine.apply_ddl(statement, &Vec::from_iter(modified.into_iter().map(|(view, _)| view)));
    }

    /// Whether the statement after `position` left the design as it was: it is so now, and no later one has touched it.
    fn is_unchanged(&self, view: ViewId, design: &crate::engine::Design, position: &Position) -> Result<bool> {
        let (verdict, at) = Runtime::current().block_on(async { self.designer.look().await?.at_head(view).await })?;
        let mut statements = 0;
        if verdict.fingerprint() == Some(&design.fingerprint) {
            statements_between(&self.designer.server, position, &at, |statement| {
                let effect = effect_on(statement, &design.plan.layout().name);
                statements += u32::from(matches!(effect, Some(Effect::RedefinesColumns | Effect::Rewrites)));
            })?;
        }
        Ok(statements == 1)
    }

    fn after_crash(&mut self, position: &Position) -> Result<()> {
        let Designer { server, rules, .. } = &self.designer;
        let (_, durable) = Runtime::current().block_on(server.pulse())?;
        if !self.engine.source_crashed(durable) {
            return Replay::reread_before_crash(&self.engine, rules, server, position);
        }
        tracing::warn!(
            "MySQL crashed after {} and may have lost commits, since sync_binlog or innodb_flush_log_at_trx_commit is \
             not 1; copying all tables again",
            position.point
        );
        Ok(())
    }

    /// Carries on by GTIDs if they allow it. Otherwise starts at the head, and copies everything again.
    fn relocate(&mut self, why: &anyhow::Error) -> Result<()> {
        let server = &self.designer.server;
        server.reconnect();
        let locator = Locator::new(server)?;
        if let Some(fault) = locator.variables().faults().into_iter().next() {
            bail!(fault);
        }
        let (lost, executed) = (self.engine.place().position, locator.variables().executed_gtids()?);
        match locator.relocate(&lost)? {
            Some(position) => {
                tracing::warn!("{why}; carrying on by GTIDs from {}", position.point);
                if self.engine.relocate(Relocation::Found { position, head: locator.end().clone(), executed }, None) {
                    tracing::warn!(
                        "the indices may have transactions that this server lacks; copying all tables again"
                    );
                }
            }
            None => {
                let head = locator.head()?;
                // The statements that created them may be among what is lost.
                let rules = &self.designer.rules;
                let tables = Runtime::current().block_on(rules.tables(server))?;
                tables.iter().filter_map(|table| rules.spec(table)).for_each(|spec| self.engine.discover(spec));
                tracing::warn!("the history after {} is lost: {why}; copying all tables again", lost.point);
                let same_data = head.point.server != lost.point.server && executed.is_related_to(&lost.gtids);
                self.engine.relocate(Relocation::Lost { head, same_data }, Some(self.gatherer.forget_prepared()));
            }
        }
        self.monitor.source.forget_heads();
        Ok(())
    }
}
