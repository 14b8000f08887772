//! Becoming the one writer of these indices: at once after a restart, otherwise when the holder is gone.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::fault::Side;
use crate::monitor::Monitor;
use crate::schema::TableRules;
use crate::sink::cluster::Cluster;
use crate::sink::lease::{self, EXPIRY, Lease, Lost, Seen, Terms, ceiling_above};
use crate::state::{CHECKPOINT, HORIZON, Horizon, RULES, RulesRecord, Store, VERSION, published_rules};

const LOOK_EVERY: Duration = Duration::from_millis(250);

pub struct Acquired {
    pub lease: Lease,
    /// The terms that it replaced.
    pub previous: Option<Terms>,
    /// Whether it saw that process alive, and so carries on its work.
    pub stood_by: bool,
    /// No earlier write has a higher version.
    pub last_version: u64,
    /// How far the indices are, if that is known.
    pub horizon: Option<Horizon>,
}

pub struct Candidate<'a> {
    pub name: String,
    pub terms: Terms,
    pub cluster: &'a Cluster,
    pub store: &'a Store,
    pub monitor: &'a Monitor,
    /// Whether it waits for a live holder of the same lease, or fails.
    pub stands_by: bool,
    pub on_standby: &'a (dyn Fn() + Sync),
}

/// The same for every process that is told to fill the same indices from the same tables.
pub fn lease_name(rules: &TableRules) -> String {
    let mut routes: Vec<_> = rules.routes().collect();
    routes.sort();
    hex::encode(&Sha256::digest(json!([rules.id_prefix(), routes]).to_string())[..12])
}

impl Candidate<'_> {
    /// The rules of whichever process wrote to these indices last.
    pub async fn rules_in_force(&self) -> Result<Option<RulesRecord>> {
        let (mut leases, version) = (self.leases().await?, self.stored_version()?);
        leases.retain(|seen| seen.terms.ceiling > version && seen.terms.id_prefix == self.terms.id_prefix);
        leases.retain(|seen| seen.terms.holder != self.terms.holder || !self.store.has(RULES));
        leases.sort_by_key(|seen| std::cmp::Reverse(seen.terms.ceiling));
        let published = leases.iter().find_map(|seen| published_rules(seen.terms.state.as_ref()?));
        Ok(published.or(self.store.get(RULES)?))
    }

    pub async fn acquire(&self) -> Result<Acquired> {
        let mut stood_by = false;
        loop {
            let Some(mut ended) = self.end_leases(&mut stood_by).await? else { continue };
            let horizon = self.horizon(&ended)?;
            if horizon.is_none() {
                // The lease that says so is about to be replaced.
                self.store.write([(HORIZON.into(), None)])?;
            } else {
                self.store.write([crate::state::put(HORIZON, &horizon)])?;
            }
            let last_version = ended.iter().map(|seen| seen.terms.ceiling).fold(self.stored_version()?, u64::max);
            let previous = ended.extract_if(.., |seen| seen.name == self.name).next();
            let (over, previous) = previous.map(|seen| (seen.revision, seen.terms)).unzip();
            let state = previous.as_ref().and_then(|terms| terms.state.clone());
            let terms = Terms { state, ceiling: ceiling_above(last_version), ..self.terms.clone() };
            let lease = Lease::new(self.name.clone(), terms, over);
            match lease.renew(self.cluster, |_| {}).await {
                Ok(_) if self.came_first(&lease).await? => {
                    return Ok(Acquired { lease, previous, stood_by, last_version, horizon });
                }
                Ok(_) => drop(
                    lease.renew(self.cluster, |terms| (terms.released, terms.ceiling) = (true, last_version)).await?,
                ),
                Err(error) if error.is::<Lost>() => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Our own lease, and those of other names under which the same documents are written.
    async fn leases(&self) -> Result<Vec<Seen>> {
        let mut leases = lease::read_all(self.cluster).await?;
        leases.retain(|seen| seen.name == self.name || self.terms.overlaps(&seen.terms));
        Ok(leases)
    }

    /// Waits until none of those is in force, and returns them. None if they must be looked at again.
    async fn end_leases(&self, stood_by: &mut bool) -> Result<Option<Vec<Seen>>> {
        let mut ended = Vec::new();
        for seen in self.leases().await? {
            self.refuse_other_source(&seen)?;
            let Some(seen) = self.outlast(seen, stood_by).await? else { continue };
            // We will not replace a lease of another name, so its holder would not notice us if it is only frozen.
            if seen.name != self.name && !seen.terms.released && !lease::revoke(self.cluster, &seen).await? {
                return Ok(None);
            }
            ended.push(seen);
        }
        Ok(Some(ended))
    }

    /// Two processes with leases of different names can both find the indices free. The one that wrote first goes on.
    async fn came_first(&self, lease: &Lease) -> Result<bool> {
        let ours = lease.terms().await.taken_at;
        let is_later =
            |rival: &Seen| rival.terms.lock.is_some() && rival.terms.taken_at.or(Some(rival.revision)) > ours;
        Ok(lease.rivals(self.cluster).await?.iter().all(is_later))
    }

    /// The stored horizon holds only if this very store was the last to write.
    fn horizon(&self, ended: &[Seen]) -> Result<Option<Horizon>> {
        let version = self.stored_version()?;
        let wrote_later = |seen: &&Seen| {
            let published = seen.terms.state.as_deref().filter(|_| seen.name == self.name);
            // A store that was put back from a backup has the lock, but has lost its last writes.
            (!self.is_ours(&seen.terms) && seen.terms.ceiling > version)
                || (self.is_ours(&seen.terms) && published.is_some_and(|state| self.store.is_behind(state)))
        };
        let mut later = ended.iter().filter(wrote_later);
        Ok(match (later.next(), later.next()) {
            (None, _) => self.store.get(HORIZON)?,
            (Some(only), None) => only.terms.horizon.clone(),
            _ => None,
        })
    }

    /// Whether its holder had the lock that we have now, and so must be dead.
    fn is_ours(&self, terms: &Terms) -> bool {
        terms.holder == self.terms.holder && terms.lock.is_some() && terms.lock == self.terms.lock
    }

    fn stored_version(&self) -> Result<u64> {
        Ok(self.store.get(VERSION)?.unwrap_or(0))
    }

    fn refuse_other_source(&self, seen: &Seen) -> Result<()> {
        // With a checkpoint of its own, this is no newcomer: its server has moved.
        let is_same_source = self.store.has(CHECKPOINT) || self.terms.has_source_of(&seen.terms);
        Ok(seen.refuse_other_source(&self.terms, is_same_source)?)
    }

    /// Waits until the lease is released, or has stood still for its term. None if it has gone.
    async fn outlast(&self, mut seen: Seen, stood_by: &mut bool) -> Result<Option<Seen>> {
        let is_over = |seen: &Seen| seen.terms.released || self.is_ours(&seen.terms);
        if !is_over(&seen) {
            tracing::info!("{} holds the lease on these indices; standing by", seen.terms.description);
            (self.on_standby)();
        }
        let mut still_since = Instant::now();
        while !is_over(&seen) && still_since.elapsed() < EXPIRY {
            tokio::time::sleep(LOOK_EVERY).await;
            let asked = Instant::now();
            let now = self.monitor.patiently(Side::Index, || lease::read(self.cluster, &seen.name)).await?;
            let Some(now) = now else { return Ok(None) };
            if now.revision != seen.revision && !now.terms.released {
                *stood_by = true;
                ensure!(self.stands_by && seen.name == self.name, now.terms.conflict());
            }
            // While the cluster did not answer, the holder could not renew either.
            if now.revision != seen.revision || asked.elapsed() > lease::RENEWAL {
                still_since = Instant::now();
            }
            seen = now;
        }
        Ok(Some(seen))
    }
}
