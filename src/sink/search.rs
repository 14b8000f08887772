//! Reading indices back: counts, scans and documents by id.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use reqwest::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::cluster::{Cluster, Refusal, segment};

const PAGE: usize = 5000;

/// A document as a scan finds it.
#[derive(Debug, Clone, Deserialize)]
pub struct Hit {
    #[serde(rename = "_index")]
    pub index: String,
    #[serde(rename = "_id")]
    pub id: String,
    #[serde(rename = "_routing")]
    pub routing: Option<String>,
    #[serde(rename = "_version")]
    pub version: u64,
    #[serde(rename = "_source")]
    pub source: Option<Box<Value>>,
}

impl Hit {
    pub fn lookup(&self) -> Lookup {
        Lookup {
            index: self.index.as_str().into(),
            id: self.id.clone(),
            routing: self.routing.as_deref().map(Into::into),
        }
    }
}

#[derive(Deserialize)]
struct Page {
    #[serde(rename = "_scroll_id")]
    scroll: Option<String>,
    #[serde(rename = "_shards")]
    shards: Shards,
    #[serde(default)]
    timed_out: bool,
    hits: Hits,
}

/// Elasticsearch 7.10 does not count a shard that is away as failed.
#[derive(Deserialize)]
struct Shards {
    total: u64,
    successful: u64,
}

#[derive(Deserialize)]
struct Hits {
    hits: Vec<Hit>,
}

async fn ask<T: DeserializeOwned>(cluster: &Cluster, path: &str, body: &Value) -> Result<T> {
    let reply = cluster.checked(cluster.request_timeout(), Method::POST, path, body).await?;
    serde_json::from_slice(&reply.body).ok().context("the index's answer is incomplete")
}

/// Makes all that is acknowledged searchable.
pub async fn refresh(cluster: &Cluster, names: &[String]) -> Result<()> {
    // A request line may have 4 KB.
    for names in names.chunks(12) {
        let names: Vec<_> = names.iter().map(|name| segment(name)).collect();
        let reply: Value =
            ask(cluster, &format!("{}/_refresh?ignore_unavailable=true", names.join(",")), &Value::Null).await?;
        ensure!(reply["_shards"]["failed"] == 0, "some shards could not be refreshed");
    }
    Ok(())
}

/// Counts what is acknowledged, searchable before or not. A missing index has none.
pub async fn count(cluster: &Cluster, name: &str) -> Result<u64> {
    refresh(cluster, &[name.into()]).await?;
    let reply: Value = ask(cluster, &format!("{}/_count?ignore_unavailable=true", segment(name)), &Value::Null).await?;
    reply["count"]
        .as_u64()
        .filter(|_| reply["_shards"]["successful"] == reply["_shards"]["total"])
        .context("some shards could not be counted")
}

/// A few documents, with their source.
pub async fn sample(cluster: &Cluster, name: &str, fields: &[&str]) -> Result<Vec<Hit>> {
    let body = json!({ "size": 200, "version": true, "_source": fields, "sort": ["_doc"] });
    Ok(ask::<Page>(cluster, &format!("{}/_search?ignore_unavailable=true", segment(name)), &body).await?.hits.hits)
}

/// The searchable documents that have these ids, in any of the indices of `name` and under any routing.
pub async fn with_ids(cluster: &Cluster, name: &str, ids: &[&str]) -> Result<Vec<Hit>> {
    let body = json!({ "size": 10_000, "version": true, "_source": false, "query": { "ids": { "values": ids } } });
    let page: Page = ask(cluster, &format!("{}/_search?ignore_unavailable=true", segment(name)), &body).await?;
    ensure!(page.shards.successful == page.shards.total && !page.timed_out, "some shards could not be searched");
    Ok(page.hits.hits)
}

/// Every document that was acknowledged when the scan began, without its source.
pub struct Scan<'a> {
    cluster: &'a Arc<Cluster>,
    name: String,
    stage: Stage,
    /// Set if the index turned out to be closed or gone, so that its documents are not known.
    pub found_no_shards: bool,
}

enum Stage {
    /// Without a query, it refreshes the index and finds all documents.
    Start(Option<Value>),
    Scroll(String),
    End,
}

impl<'a> Scan<'a> {
    pub fn new(cluster: &'a Arc<Cluster>, name: &str) -> Self {
        Self { cluster, name: name.into(), stage: Stage::Start(None), found_no_shards: false }
    }

    /// At least the documents that match, of those that are searchable now.
    pub fn matching(cluster: &'a Arc<Cluster>, name: &str, query: Value) -> Self {
        Self { cluster, name: name.into(), stage: Stage::Start(Some(query)), found_no_shards: false }
    }

    pub async fn next(&mut self) -> Result<Option<Vec<Hit>>> {
        let all = json!({ "match_all": {} });
        let page: Page = match &self.stage {
            Stage::Start(None) => {
                refresh(self.cluster, std::slice::from_ref(&self.name)).await?;
                self.first_page(&all).await?
            }
            Stage::Start(Some(query)) => match self.first_page(query).await {
                // It may have too many clauses, or a number that is out of its field's range.
                Err(error) if Refusal::of(&error).is_some() => self.first_page(&all).await?,
                page => page?,
            },
            Stage::Scroll(scroll) => {
                ask(self.cluster, "_search/scroll", &json!({ "scroll": "5m", "scroll_id": scroll })).await?
            }
            Stage::End => return Ok(None),
        };
        self.found_no_shards = page.shards.total == 0;
        self.stage = match page.scroll {
            Some(scroll) if page.hits.hits.len() == PAGE => Stage::Scroll(scroll),
            Some(scroll) => {
                clear_scroll(self.cluster.clone(), scroll).await;
                Stage::End
            }
            None => Stage::End,
        };
        ensure!(page.shards.successful == page.shards.total && !page.timed_out, "some shards could not be scanned");
        Ok(Some(page.hits.hits).filter(|hits| !hits.is_empty()))
    }

    async fn first_page(&self, query: &Value) -> Result<Page> {
        let body = json!({ "query": query, "size": PAGE, "version": true, "_source": false, "sort": ["_doc"] });
        ask(self.cluster, &format!("{}/_search?scroll=5m&ignore_unavailable=true", segment(&self.name)), &body).await
    }
}

/// A node allows 500 open scrolls for all its clients, which a scan that keeps failing would use up.
impl Drop for Scan<'_> {
    fn drop(&mut self) {
        if let Stage::Scroll(scroll) = &self.stage {
            tokio::spawn(clear_scroll(self.cluster.clone(), scroll.clone()));
        }
    }
}

/// If this fails, the scroll expires by itself.
async fn clear_scroll(cluster: Arc<Cluster>, scroll: String) {
    let _ = cluster.call(Method::DELETE, "_search/scroll", &json!({ "scroll_id": scroll })).await;
}

/// The document to fetch.
#[derive(serde::Serialize)]
pub struct Lookup {
    #[serde(rename = "_index")]
    pub index: Arc<str>,
    #[serde(rename = "_id")]
    pub id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub routing: Option<compact_str::CompactString>,
}

#[derive(Deserialize)]
struct Fetched {
    docs: Vec<Document>,
}

#[derive(Deserialize)]
pub struct Document {
    /// Byte for byte as it was written.
    #[serde(rename = "_source")]
    pub source: Option<Box<RawValue>>,
    #[serde(rename = "_version")]
    pub version: Option<u64>,
    #[serde(rename = "_routing")]
    pub routing: Option<compact_str::CompactString>,
    error: Option<Box<Value>>,
}

/// The documents as last acknowledged, in the order asked. No filter is used, since that would rewrite their numbers.
pub async fn fetch(cluster: &Cluster, lookups: &[Lookup]) -> Result<Vec<Document>> {
    get_many(cluster, "_mget", lookups).await
}

/// The version of each document that exists with that routing. Another routing can lead to the same shard.
pub async fn fetch_versions(cluster: &Cluster, lookups: &[Lookup]) -> Result<Vec<Option<u64>>> {
    let documents = get_many(cluster, "_mget?_source=false", lookups).await?.into_iter().zip(lookups);
    Ok(documents.map(|(found, lookup)| found.version.filter(|_| found.routing == lookup.routing)).collect())
}

async fn get_many(cluster: &Cluster, path: &str, lookups: &[Lookup]) -> Result<Vec<Document>> {
    if lookups.is_empty() {
        return Ok(Vec::new());
    }
    #[derive(serde::Serialize)]
    struct Request<'a> {
        docs: &'a [Lookup],
    }
    let body = serde_json::to_vec(&Request { docs: lookups })?;
    let reply = cluster.send(Method::POST, path, body.into(), cluster.request_timeout()).await?;
    let fetched = serde_json::from_slice::<Fetched>(&reply.body).ok().filter(|found| found.docs.len() == lookups.len());
    let documents = fetched.with_context(|| format!("the index did not give the documents: {}", reply.refusal()))?.docs;
    let mut errors = documents.iter().filter_map(|document| document.error.as_ref());
    match errors.find(|error| error["type"] != "index_not_found_exception") {
        Some(error) => anyhow::bail!("the index did not give a document: {}", error["type"]),
        None => Ok(documents),
    }
}
