//! The right to write.
//!
//! A lease is one document, changed only by compare-and-set. Its holder renews it every two seconds, and builds
//! requests only within [`VALID`] of sending its last renewal. Another process takes it after seeing it unchanged for
//! [`EXPIRY`], which is longer. Each measures time on its own clock, so the clocks need not agree.
//!
//! The lease also holds a ceiling on its holder's versions, and the next holder starts above that.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wildmatch::WildMatch;

use super::cluster::{Cluster, Refusal};
use crate::fault::Fault;
use crate::source::gtid::GtidSet;
use crate::state::Horizon;

const INDEX: &str = "binlog2es-leases";
pub const RENEWAL: Duration = Duration::from_secs(2);
const VALID: Duration = Duration::from_secs(8);
pub const EXPIRY: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Terms {
    /// The store, which outlives the process.
    pub holder: String,
    pub process: u64,
    /// For people: the host and the state directory.
    pub description: String,
    pub address: String,
    pub server: String,
    pub gtids: GtidSet,
    pub id_prefix: String,
    pub indices: Vec<String>,
    pub ceiling: u64,
    pub released: bool,
    /// The holder's checkpoint and what it still owes.
    pub state: Option<String>,
    /// The lock that the holder has on its store. A copy of the store has another, and so has the same after a reboot.
    #[serde(default)]
    pub lock: Option<String>,
    /// The revision at which this process took the lease. None in that revision itself.
    #[serde(default)]
    pub taken_at: Option<Revision>,
    /// How far the indices are, if the holder stopped cleanly.
    #[serde(default)]
    pub horizon: Option<Horizon>,
}

impl Terms {
    pub fn shares_an_index_with(&self, other: &Self) -> bool {
        let overlap = |ours: &str, theirs: &str| WildMatch::new(ours).matches(theirs);
        self.indices
            .iter()
            .any(|ours| other.indices.iter().any(|theirs| overlap(ours, theirs) || overlap(theirs, ours)))
    }

    /// Whether the other's documents could be taken for ours.
    pub fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.id_prefix, &other.id_prefix);
        (ours.starts_with(theirs) || theirs.starts_with(ours)) && self.shares_an_index_with(other)
    }

    /// What to tell a process that wants the indices of this live one.
    pub fn conflict(&self) -> Fault {
        let cause = format!("{} is writing to {}", self.description, self.indices.join(", "));
        Fault::new(cause, "stop it, or give its --state to have it do this")
    }

    pub fn has_source_of(&self, other: &Self) -> bool {
        self.server == other.server || self.address == other.address || self.gtids.is_related_to(&other.gtids)
    }
}

/// A lease as it was read.
#[derive(Debug, Clone)]
pub struct Seen {
    pub name: String,
    pub terms: Terms,
    pub revision: Revision,
}

impl Seen {
    /// Another server's documents would be overwritten and deleted, whether its process is running or not.
    pub fn refuse_other_source(&self, ours: &Terms, is_same_source: bool) -> Result<(), Fault> {
        let Terms { holder, description, indices, address, id_prefix, .. } = &self.terms;
        if *holder == ours.holder || (*id_prefix == ours.id_prefix && is_same_source) {
            return Ok(());
        }
        let (indices, removal) = (indices.join(", "), removal(&self.name));
        Err(Fault::new(
            format!("{description} feeds {indices} from the server at {address}, with the id_prefix {id_prefix:?}"),
            format!(
                "give each server an id_prefix that does not start another's; or, if that one is gone for good, {removal}"
            ),
        ))
    }
}

/// The primary term and the sequence number. The index has one shard, so these order all changes of all leases.
pub type Revision = (u64, u64);

fn revision(document: &Value) -> Option<Revision> {
    document["_primary_term"].as_u64().zip(document["_seq_no"].as_u64())
}

fn seen(document: &Value) -> Option<Seen> {
    let terms = serde_json::from_str(document["_source"]["terms"].as_str()?).ok()?;
    Some(Seen { name: document["_id"].as_str()?.into(), terms, revision: revision(document)? })
}

pub async fn read(cluster: &Cluster, name: &str) -> Result<Option<Seen>> {
    let found = cluster.get(&format!("{INDEX}/_doc/{name}")).await?;
    found.map(|document| seen(&document).context("the lease cannot be read")).transpose()
}

pub async fn read_all(cluster: &Cluster) -> Result<Vec<Seen>> {
    super::search::refresh(cluster, &[INDEX.into()]).await?;
    let found = cluster.get(&format!("{INDEX}/_search?size=10000&seq_no_primary_term=true")).await?.unwrap_or_default();
    Ok(found["hits"]["hits"].as_array().into_iter().flatten().filter_map(seen).collect())
}

/// The request that forgets a lease, for a remedy.
pub fn removal(name: &str) -> String {
    format!("DELETE /{INDEX}/_doc/{name}")
}

/// Another process has taken the lease.
#[derive(Debug)]
pub struct Lost;

pub struct Lease {
    name: String,
    /// Locked for the whole of a renewal.
    written: tokio::sync::Mutex<(Terms, Option<Revision>)>,
}

impl Lease {
    /// Holds nothing until [`Self::renew`] succeeds. `over` is the revision to replace, if there is one.
    pub fn new(name: String, terms: Terms, over: Option<Revision>) -> Self {
        Self { name, written: (terms, over).into() }
    }

    pub async fn terms(&self) -> Terms {
        self.written.lock().await.0.clone()
    }

    /// Returns until when it is in force. Fails with [`Lost`] if another process has it.
    pub async fn renew(&self, cluster: &Cluster, amend: impl FnOnce(&mut Terms)) -> Result<Instant> {
        let mut written = self.written.lock().await;
        let (terms, known) = &mut *written;
        amend(terms);
        loop {
            let sent = Instant::now();
            if let Some(revision) = write(cluster, &self.name, terms, *known).await? {
                *known = Some(revision);
                terms.taken_at.get_or_insert(revision);
                return Ok(sent + VALID);
            }
            // Ours from a renewal whose answer was lost, or gone with its index; otherwise somebody else's.
            *known = match read(cluster, &self.name).await? {
                Some(seen) if seen.terms.process != terms.process => bail!(Lost),
                seen => seen.map(|seen| seen.revision),
            };
        }
    }

    /// The leases of other names under which our documents could be written.
    pub async fn rivals(&self, cluster: &Cluster) -> Result<Vec<Seen>> {
        let (ours, mut all) = (self.terms().await, read_all(cluster).await?);
        all.retain(|seen| seen.name != self.name && !seen.terms.released && ours.overlaps(&seen.terms));
        Ok(all)
    }

    /// Extends the lease to the index of a table that has appeared. Fails if it is a live process's, or another server's.
    pub async fn extend_to(&self, cluster: &Cluster, index: &str) -> Result<()> {
        if self.written.lock().await.0.indices.iter().any(|known| known == index) {
            return Ok(());
        }
        // Written first and checked second, so that of two processes at least one sees the other.
        let checked = async {
            self.renew(cluster, |terms| terms.indices.push(index.into())).await?;
            let wanted = Terms { indices: vec![index.into()], ..self.terms().await };
            for seen in read_all(cluster).await?.iter().filter(|seen| wanted.overlaps(&seen.terms)) {
                seen.refuse_other_source(&wanted, wanted.has_source_of(&seen.terms))?;
            }
            for rival in self.rivals(cluster).await? {
                let is_gone = rival.terms.ceiling < wall_clock() && revoke(cluster, &rival).await?;
                ensure!(is_gone, rival.terms.conflict());
            }
            Ok(())
        };
        let checked = checked.await;
        if checked.is_err() {
            self.written.lock().await.0.indices.retain(|known| known != index);
        }
        checked
    }
}

/// Ends a lease whose holder seems dead, so that it finds out if it is only frozen. False if it has been renewed.
pub async fn revoke(cluster: &Cluster, seen: &Seen) -> Result<bool> {
    let terms = Terms { process: 0, released: true, ..seen.terms.clone() };
    Ok(write(cluster, &seen.name, &terms, Some(seen.revision)).await?.is_some())
}

/// None if the lease is not at that revision.
async fn write(cluster: &Cluster, name: &str, terms: &Terms, over: Option<Revision>) -> Result<Option<Revision>> {
    let condition = match over {
        Some((term, number)) => format!("if_seq_no={number}&if_primary_term={term}"),
        None => create_index(cluster).await.map(|()| "op_type=create".into())?,
    };
    // One string, so that the document takes the same mapping in any index.
    let body = json!({ "terms": serde_json::to_string(terms)? });
    match cluster.call_within(VALID / 2, Method::PUT, &format!("{INDEX}/_doc/{name}?{condition}"), &body).await {
        Ok(reply) => Ok(Some(revision(&reply).context("the cluster did not confirm the lease")?)),
        Err(error) if Refusal::of(&error).is_some_and(|refusal| refusal.status == 409) => Ok(None),
        Err(error) => Err(error),
    }
}

/// A ceiling that lasts until the renewal after the next, for a writer whose next version is this.
pub fn ceiling_above(version: u64) -> u64 {
    version.max(wall_clock()) + 2 * VALID.as_micros() as u64
}

fn wall_clock() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64)
}

async fn create_index(cluster: &Cluster) -> Result<()> {
    let settings = json!({ "hidden": true, "number_of_shards": 1, "auto_expand_replicas": "0-1" });
    match cluster.call(Method::PUT, INDEX, &json!({ "settings": settings, "mappings": { "enabled": false } })).await {
        Err(error) if !Refusal::is(&error, "resource_already_exists_exception") => Err(error),
        _ => Ok(()),
    }
}

impl std::fmt::Display for Lost {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("another process has taken over these indices")
    }
}

impl std::error::Error for Lost {}
