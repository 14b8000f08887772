//! What runs on a timer: renewing the lease, and looking at MySQL.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{sleep, timeout};

use crate::backfill::Source;
use crate::engine::Handle;
use crate::fault::Side;
use crate::monitor::Monitor;
use crate::sink::cluster::Cluster;
use crate::sink::lease::{Lease, Lost, RENEWAL, Terms, ceiling_above};
use crate::state::{CHECKPOINT, Store};

/// In seconds.
const THOROUGH_LOOK_EVERY: u64 = 60;

#[derive(Clone)]
pub struct LeaseKeeper {
    pub lease: Arc<Lease>,
    pub cluster: Arc<Cluster>,
    pub engine: Handle,
    /// The store to publish for a standby. A job that leaves the checkpoint alone leaves the published one too.
    pub published: Option<Arc<Store>>,
}

impl LeaseKeeper {
    /// Fails with [`Lost`] once another process has the lease.
    pub async fn keep_renewed(self, monitor: Monitor) -> Result<()> {
        let mut retry = monitor.retry(Side::Index);
        loop {
            let ceiling = ceiling_above(self.engine.present_version());
            match self.renew(|terms| terms.ceiling = ceiling).await.context("the lease cannot be renewed") {
                Ok(until) => {
                    retry.succeeded();
                    self.engine.lease_renewed(ceiling, until);
                    let _ = timeout(RENEWAL, self.engine.lease_wanted()).await;
                }
                Err(error) if error.is::<Lost>() => {
                    self.engine.lease_ended();
                    return Err(Lost.into());
                }
                Err(error) => sleep(retry.failed(&error).min(RENEWAL / 2)).await,
            }
        }
    }

    /// `last_version` is the highest that may have been used. A lease that is not released expires by itself.
    pub async fn release(&self, last_version: u64, has_started: bool) {
        let horizon = self.engine.exact_horizon().filter(|_| has_started);
        let release =
            self.renew(|terms| (terms.released, terms.ceiling, terms.horizon) = (true, last_version, horizon));
        match timeout(RENEWAL, release).await {
            Ok(Err(error)) if !error.is::<Lost>() => tracing::debug!("the lease was not released: {error}"),
            _ => {}
        }
    }

    async fn renew(&self, amend: impl FnOnce(&mut Terms)) -> Result<std::time::Instant> {
        let source = self.engine.place().position;
        let state = self.published.as_ref().filter(|store| store.has(CHECKPOINT)).map(|store| store.export());
        let amend = |terms: &mut Terms| {
            (terms.server, terms.gtids) = (source.point.server.to_string(), source.gtids);
            terms.state = state.unwrap_or_else(|| terms.state.take());
            amend(terms);
        };
        self.lease.renew(&self.cluster, amend).await
    }
}

/// Samples the head of the binlog, the server's clock, and whether its commits are durable.
pub async fn keep_source_in_view(source: Source) -> Result<()> {
    let mut retry = source.monitor.retry(Side::Source);
    for second in 0_u64.. {
        match look_at(&source, second % THOROUGH_LOOK_EVERY == 0).await {
            Ok(()) => retry.succeeded(),
            Err(error) => drop(retry.failed(&error)),
        }
        sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}

async fn look_at(Source { server, engine, monitor }: &Source, thoroughly: bool) -> Result<()> {
    if thoroughly {
        // Connections that stay open would never show that the address has gone to another server.
        server.reconnect();
        monitor.source.saw_retention(server.variables().await?.retention_seconds());
    }
    // The settings first: if the server restarts in between, the head is then past the crash.
    let ((now, durable), head) = (server.pulse().await?, server.head().await?);
    if thoroughly || engine.snapshot().acknowledged.file != head.file {
        monitor.source.saw_files(server.log_files().await?);
    }
    let place = engine.place();
    if head.server != place.position.point.server {
        server.reconnect();
    }
    engine.source_seen(durable, &head);
    monitor.source.saw_head(head, now, &place.position.point, place.commits);
    Ok(())
}
