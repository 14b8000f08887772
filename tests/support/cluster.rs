//! An HTTP client, and on top of it a reader's view of a search cluster.

use std::collections::BTreeMap;
use std::ops::Deref;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{PATIENCE, block_on};

/// The index that holds the lease of every pipeline.
pub const LEASES: &str = "binlog2es-leases";

#[derive(Clone)]
pub struct Http {
    /// With no slash at its end.
    pub url: String,
    client: reqwest::Client,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub text: String,
}

impl Reply {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }
}

impl Http {
    pub fn at(url: &str) -> Self {
        let client = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
        Self { url: url.trim_end_matches('/').into(), client }
    }

    pub fn try_request(&self, method: &str, path: &str, body: impl Into<Vec<u8>>) -> reqwest::Result<Reply> {
        let request = self.client.request(method.parse().unwrap(), format!("{}{path}", self.url));
        block_on(async {
            let reply = request.header("content-type", "application/json").body(body.into()).send().await?;
            Ok(Reply { status: reply.status().as_u16(), text: reply.text().await? })
        })
    }

    /// Takes any status.
    #[track_caller]
    pub fn request(&self, method: &str, path: &str, body: impl Into<Vec<u8>>) -> Reply {
        self.try_request(method, path, body).expect("no HTTP reply")
    }

    /// Requires success. `Value::Null` sends no body.
    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: Value) -> Value {
        let reply = self.request(method, path, if body.is_null() { String::new() } else { body.to_string() });
        assert!(reply.status < 300, "{method} {path}: {reply:?}");
        reply.json()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.call("GET", path, Value::Null)
    }
}

#[derive(Clone)]
pub struct Cluster(Http);

#[derive(Serialize, Deserialize)]
pub struct Hit {
    #[serde(rename = "_index")]
    pub index: String,
    #[serde(rename = "_id")]
    pub id: String,
    #[serde(rename = "_version")]
    pub version: u64,
    #[serde(rename = "_routing")]
    pub routing: Option<String>,
    /// The bytes as they were written.
    #[serde(rename = "_source")]
    pub source: Box<RawValue>,
}

impl Cluster {
    pub fn at(url: &str) -> Self {
        Self(Http::at(url))
    }

    pub fn refresh(&self, index: &str) {
        self.call("POST", &format!("/{index}/_refresh?ignore_unavailable=true"), Value::Null);
    }

    /// The number of documents after a refresh, and 0 while the index is missing.
    pub fn count(&self, index: &str) -> u64 {
        self.request("POST", &format!("/{index}/_refresh"), "");
        self.request("GET", &format!("/{index}/_count"), "").json()["count"].as_u64().unwrap_or(0)
    }

    /// The newest source, refreshed or not.
    pub fn document(&self, index: &str, id: &str) -> Option<Value> {
        self.request("GET", &document_path(index, id), "").json().get("_source").cloned()
    }

    /// Writes a document as a person would: with no version.
    pub fn put(&self, index: &str, id: &str, source: Value) {
        self.call("PUT", &format!("{}?refresh=true", document_path(index, id)), source);
    }

    pub fn delete(&self, index: &str, id: &str) {
        self.call("DELETE", &format!("{}?refresh=true", document_path(index, id)), Value::Null);
    }

    /// The mapping's `properties`.
    pub fn fields(&self, index: &str) -> Value {
        let mappings = self.get(&format!("/{index}/_mapping"));
        mappings.as_object().unwrap().values().next().unwrap()["mappings"]["properties"].clone()
    }

    /// The concrete indices that a name, an alias or a pattern stands for, hidden and closed ones too.
    pub fn indices(&self, name: &str) -> Vec<String> {
        self.try_indices(name).expect("cannot list indices")
    }

    pub fn try_indices(&self, name: &str) -> Option<Vec<String>> {
        let path = format!("/{name}/_settings/index.uuid?expand_wildcards=all&ignore_unavailable=true");
        let reply = self.try_request("GET", &path, "").ok().filter(|reply| reply.status == 200)?;
        Some(reply.json().as_object()?.keys().cloned().collect())
    }

    /// Every document that a search sees now. It asks for no refresh.
    pub fn try_hits(&self, index: &str) -> Result<Vec<Hit>, String> {
        #[derive(Deserialize)]
        struct Page {
            _scroll_id: Option<String>,
            hits: Hits,
        }
        #[derive(Deserialize)]
        struct Hits {
            hits: Vec<Hit>,
        }
        const SIZE: usize = 5000;
        let fetch = |path: &str, body: Value| {
            let reply = self.try_request("POST", path, body.to_string()).map_err(|error| error.to_string())?;
            serde_json::from_str::<Page>(&reply.text).map_err(|_| format!("cannot search {index}: {reply:?}"))
        };
        let mut page =
            fetch(&format!("/{index}/_search?scroll=2m"), json!({"size": SIZE, "sort": "_doc", "version": true}))?;
        let mut hits = Vec::new();
        while page.hits.hits.len() == SIZE {
            hits.append(&mut page.hits.hits);
            page = fetch("/_search/scroll", json!({"scroll": "2m", "scroll_id": page._scroll_id}))?;
        }
        hits.append(&mut page.hits.hits);
        let _ = self.try_request("DELETE", "/_search/scroll", json!({"scroll_id": page._scroll_id}).to_string());
        Ok(hits)
    }

    #[track_caller]
    pub fn hits(&self, index: &str) -> Vec<Hit> {
        self.try_hits(index).unwrap()
    }

    /// Id to version, to tell whether documents were written again.
    pub fn versions(&self, index: &str) -> BTreeMap<String, u64> {
        self.hits(index).into_iter().map(|hit| (hit.id, hit.version)).collect()
    }
}

impl Deref for Cluster {
    type Target = Http;

    fn deref(&self) -> &Http {
        &self.0
    }
}

fn document_path(index: &str, id: &str) -> String {
    format!("/{index}/_doc/{}", utf8_percent_encode(id, NON_ALPHANUMERIC))
}
