//! Starts the workers, watches them, and stops them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow, bail};
use tokio::task::{JoinHandle, JoinSet};

use super::opening::{self, Beginning};
use super::takeover::{Acquired, Candidate, lease_name};
use super::upkeep::{LeaseKeeper, keep_source_in_view};
use super::{Barrier, Mode, Pipeline, Sampler};
use crate::backfill::{Backfiller, Source, Throttle, keep_keys_read, keep_redacted};
use crate::capture::{Checkpoints, Reader};
use crate::config::Settings;
use crate::deliver::{Indices, Writer};
use crate::engine::{Access, Budget, Handle};
use crate::fault::{Policy, Side, policy};
use crate::monitor::Monitor;
use crate::schema::{Designer, TableRules, keep_verified, log_faults};
use crate::sink::cluster::Cluster;
use crate::sink::lease::Terms;
use crate::source::locate::Locator;
use crate::source::position::Position;
use crate::source::server::{Server, Variables};
use crate::state::{CHECKPOINT, HOLDER, Horizon, Prepared, RULES, RulesRecord, Store, put};
use crate::table::TableName;

pub struct Running {
    pub pipeline: Pipeline,
    /// None if the process writes nothing.
    lease: Option<LeaseKeeper>,
    tasks: JoinSet<Result<()>>,
    stage: Stage,
}

enum Stage {
    /// There is no checkpoint worth storing yet.
    Opening,
    /// The writer is None if there is none, or it has ended.
    Started { writer: Option<JoinHandle<Result<()>>> },
}

/// One attempt to start.
struct Starter<'a> {
    settings: &'a Settings,
    store: &'a Arc<Store>,
    mode: &'a Mode,
    monitor: &'a Monitor,
    server: Arc<Server>,
    cluster: Arc<Cluster>,
    rules: Arc<TableRules>,
    variables: Variables,
}

impl Running {
    /// With a checkpoint to carry on, it waits for servers that are down. Otherwise any failure is returned.
    pub async fn start(
        settings: &Settings,
        store: &Arc<Store>,
        mode: &Mode,
        monitor: &Monitor,
        on_standby: &(dyn Fn() + Sync),
    ) -> Result<Self> {
        // A standby must outlast the outage that may have ended the process before it.
        let has_stood_by = AtomicBool::new(false);
        let on_standby = &|| {
            has_stood_by.store(true, Ordering::Relaxed);
            on_standby();
        };
        let attempt = || async {
            let (server, cluster) =
                (Arc::new(Server::new(settings.mysql()?.clone())), Cluster::new(settings.cluster()?)?);
            let variables = server.variables().await?;
            let rules = Arc::new(TableRules::new(settings, &variables)?);
            Starter { settings, store, mode, monitor, server, cluster: cluster.into(), rules, variables }
                .start(on_standby)
                .await
        };
        let waits =
            || matches!(mode, Mode::Follow { .. }) && (store.has(CHECKPOINT) || has_stood_by.load(Ordering::Relaxed));
        if !waits() {
            match attempt().await {
                Err(error) if waits() && policy(&error) != Policy::Stop => {}
                started => return started,
            }
        }
        monitor.patiently(Side::Source, attempt).await
    }

    /// Returns what ends the process, if anything does.
    pub async fn failure(&mut self) -> anyhow::Error {
        let Stage::Started { writer } = &mut self.stage else { return anyhow!("the process has not started") };
        let ended = tokio::select! {
            Some(ended) = self.tasks.join_next() => ended,
            Some(ended) = futures_util::future::OptionFuture::from(writer.as_mut()) => {
                *writer = None;
                ended
            }
        };
        ended.map_err(Into::into).and_then(|ended| ended).err().unwrap_or_else(|| anyhow!("a worker has ended"))
    }

    /// Finishes what is in flight, stores the checkpoint, and gives up the lease.
    pub async fn stop(mut self) -> Result<()> {
        self.tasks.abort_all();
        self.pipeline.engine.stopping().cancel();
        let Some(lease) = &self.lease else { return Ok(()) };
        if let Stage::Started { writer: Some(writer) } = &mut self.stage {
            writer.await??;
        }
        let last_version = self.pipeline.engine.lease_ended();
        if let Stage::Started { .. } = self.stage {
            self.pipeline.checkpoints.store_last().await?;
        }
        lease.release(last_version, matches!(self.stage, Stage::Started { .. })).await;
        Ok(())
    }

    async fn launch(&mut self, designer: Designer, prepared: BTreeMap<String, Prepared>) -> Result<()> {
        let Pipeline { engine, source, throttle, indices, checkpoints, .. } = self.pipeline.clone();
        let (writes, monitor) = (self.lease.is_some(), source.monitor.clone());
        let tables = BTreeSet::from_iter(engine.views(|view| Some(view.table().clone())));
        tracing::info!("following {} tables from {}", tables.len(), engine.place().position.point);
        if writes {
            checkpoints.store_now().await?;
            self.tasks.spawn(keep_keys_read(source.clone()));
            self.tasks.spawn(keep_redacted(source.clone(), indices.clone()));
            self.tasks.spawn(Backfiller { source: source.clone(), throttle, indices: indices.clone() }.run());
            self.tasks.spawn(indices.clone().keep_checked());
        }
        let writer = writes.then(|| tokio::spawn(Writer::new(engine, indices, monitor.clone()).run()));
        self.stage = Stage::Started { writer };
        self.tasks.spawn(checkpoints.clone().keep_stored());
        self.tasks.spawn(keep_verified(designer.clone(), source.clone()));
        self.tasks.spawn(keep_source_in_view(source));
        let reader = Reader::new(designer, writes.then_some(checkpoints), monitor, prepared);
        self.tasks.spawn_blocking(move || reader.run());
        Ok(())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.pipeline.engine.stopping().cancel();
    }
}

impl Starter<'_> {
    async fn start(self, on_standby: &(dyn Fn() + Sync)) -> Result<Running> {
        let Self { server, rules, store, mode, .. } = &self;
        let tables = rules.tables(server).await?;
        if let Some(fault) = log_faults(server, &self.variables, &tables).await?.into_iter().next() {
            bail!(fault);
        }
        tables.iter().try_for_each(|table| rules.check_spelling(table, &tables))?;
        let mut first_position = None;
        if !(mode.access() == Access::Follow && store.has(CHECKPOINT)) {
            rules.require_named(server).await?;
            let locate =
                || Locator::new(server).and_then(|log| mode.from().map_or_else(|| log.head(), |start| log.find(start)));
            first_position = Some(tokio::task::block_in_place(locate)?);
        }
        let has_unsigned_long = self.cluster.has_unsigned_long().await?;
        let acquired = if **mode == Mode::Inspect { None } else { Some(self.acquire(&tables, on_standby).await?) };
        let beginning = opening::beginning(mode, store, acquired.as_ref())?;
        let position = if beginning == Beginning::Checkpoint { store.get(CHECKPOINT)? } else { first_position };
        self.open(position.context("there is no position to start from")?, beginning, acquired, has_unsigned_long).await
    }

    async fn acquire(&self, tables: &[TableName], on_standby: &(dyn Fn() + Sync)) -> Result<Acquired> {
        let Self { store, rules, monitor, .. } = self;
        let indices: BTreeSet<_> = tables.iter().filter_map(|table| Some(rules.spec(table)?.index)).collect();
        let directory = store.directory().canonicalize().unwrap_or_default();
        let terms = Terms {
            holder: store.get(HOLDER)?.unwrap_or_default(),
            process: fastrand::u64(1..),
            description: format!(
                "binlog2es on {} with the state {}",
                gethostname::gethostname().display(),
                directory.display()
            ),
            address: self.server.url().to_string(),
            server: self.server.head().await?.server.to_string(),
            gtids: self.variables.executed_gtids()?,
            id_prefix: rules.id_prefix().into(),
            indices: indices.into_iter().collect(),
            lock: store.lock_identity(),
            ..Terms::default()
        };
        let stands_by = matches!(self.mode, Mode::Follow { stand_by: true, .. });
        let candidate =
            Candidate { name: lease_name(rules), terms, cluster: &self.cluster, store, monitor, stands_by, on_standby };
        if let Some(in_force) = candidate.rules_in_force().await? {
            self.check_rules(&in_force, tables)?;
        }
        candidate.acquire().await
    }

    fn check_rules(&self, in_force: &RulesRecord, tables: &[TableName]) -> Result<()> {
        Ok(match self.mode.access() {
            Access::Follow => TableRules::require_file(self.settings, in_force),
            Access::Repair => self.rules.require_same(in_force, tables),
            Access::Inspect => Ok(()),
        }?)
    }

    async fn open(
        &self,
        position: Position,
        beginning: Beginning,
        acquired: Option<Acquired>,
        has_unsigned_long: bool,
    ) -> Result<Running> {
        let Self { settings, store, mode, monitor, server, cluster, rules, .. } = self;
        // A standby may have waited for long, and has now taken over another process's store.
        let (tables, head) = (rules.tables(server).await?, server.head().await?);
        let stored_rules: Option<RulesRecord> = store.get(RULES)?;
        let assumes_utc = stored_rules.as_ref().map_or(store.has(CHECKPOINT), |record| record.assumes_utc);
        let (mut opening, prepared) = opening::load(store, rules, &tables, mode, beginning)?;
        opening.records.push(put(RULES, rules.record(assumes_utc)));
        opening.hold = Some(match acquired.as_ref().and_then(|acquired| acquired.horizon.clone()) {
            Some(horizon) if beginning != Beginning::Checkpoint => Horizon { point: head, ..horizon },
            Some(horizon) if head.reaches(&horizon.point) || position.point.reaches(&horizon.point) => horizon,
            known => Horizon { point: head, gtids: known.and_then(|horizon| horizon.gtids) },
        });
        opening.last_version = acquired.as_ref().map_or(0, |acquired| acquired.last_version);
        (opening.position, opening.id_prefix) = (position, rules.id_prefix().into());

        let engine = Handle::new(opening, mode.access(), Budget::new(settings.memory));
        let source = Source { server: server.clone(), engine: engine.clone(), monitor: Monitor::clone(monitor) };
        let (indices, lease) =
            (Indices::new(cluster.clone(), engine.clone()), acquired.map(|acquired| Arc::new(acquired.lease)));
        let designer = Designer {
            server: server.clone(),
            indices: indices.clone(),
            engine: engine.clone(),
            store: Arc::clone(store),
            rules: rules.clone(),
            lease: lease.clone(),
            has_unsigned_long,
            asks_time_zone: lease.is_some() && !assumes_utc && !self.variables.is_at_utc(),
        };
        let published = (mode.access() == Access::Follow).then(|| Arc::clone(store));
        let keeper = lease.clone().map(|lease| LeaseKeeper {
            lease,
            cluster: cluster.clone(),
            engine: engine.clone(),
            published,
        });
        let pipeline = Pipeline {
            rules: rules.clone(),
            throttle: Throttle::new(settings.copy_rate),
            barrier: Barrier::new(source.clone(), indices.clone()),
            checkpoints: Checkpoints::new(engine.clone(), Arc::clone(store)),
            sampler: Sampler {
                engine: engine.clone(),
                monitor: Monitor::clone(monitor),
                store: Arc::clone(store),
                memory: settings.memory,
            },
            reindexing: Arc::default(),
            engine,
            source,
            indices,
            lease,
        };
        let mut running = Running { pipeline, lease: keeper.clone(), tasks: JoinSet::new(), stage: Stage::Opening };
        keeper.into_iter().for_each(|keeper| drop(running.tasks.spawn(keeper.keep_renewed(Monitor::clone(monitor)))));
        let launched = async {
            self.design_views(&designer, beginning, stored_rules.as_ref()).await?;
            running.launch(designer, prepared).await
        };
        match launched.await {
            Ok(()) => Ok(running),
            Err(error) => running.stop().await.and(Err(error)),
        }
    }

    async fn design_views(
        &self,
        designer: &Designer,
        beginning: Beginning,
        stored_rules: Option<&RulesRecord>,
    ) -> Result<()> {
        let look = designer.look().await?;
        match (stored_rules, self.mode.access()) {
            (Some(in_force), Access::Follow) => TableRules::require_file(self.settings, in_force)?,
            (None, Access::Follow) if !self.settings.has_file && self.settings.time_zone.is_none() => {
                opening::require_stored_rules(designer, &look).await?;
            }
            (None, Access::Repair) => opening::require_stored_rules(designer, &look).await?,
            _ => {}
        }
        if beginning == Beginning::Checkpoint {
            opening::resume_views(designer, &look).await
        } else {
            // Nothing in an empty index can be ahead of the stream.
            opening::begin_views(designer, &look, self.mode, beginning).await?.then(|| designer.engine.lift_hold());
            Ok(())
        }
    }
}
