//! HTTP to the cluster: its nodes, TLS and credentials.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE};
use reqwest::{Certificate, Client, Method, redirect};
use serde_json::Value;

use super::policy::{self, Action, Failure};
use crate::config::{Auth, ClusterSettings};
use crate::fault::{Fault, Side};

/// How long a node that did not answer is skipped.
const SKIP_FOR: Duration = Duration::from_secs(5);
const KEPT_IN_PATHS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub struct Cluster {
    client: Client,
    settings: ClusterSettings,
    /// When each node last failed.
    failures: Mutex<Vec<Option<Instant>>>,
    turn: AtomicUsize,
}

pub struct Reply {
    pub status: u16,
    pub body: Bytes,
    node: usize,
}

/// The cluster's own word that it will not do what was asked.
#[derive(Debug)]
pub struct Refusal {
    pub status: u16,
    pub kind: String,
    pub reason: String,
}

/// A name as one segment of a path.
pub fn segment(name: &str) -> String {
    utf8_percent_encode(name, KEPT_IN_PATHS).to_string()
}

impl Cluster {
    pub fn new(settings: &ClusterSettings) -> Result<Self> {
        // A redirect or a proxy from the environment would take rows and credentials where nobody pointed them.
        let mut client = Client::builder().no_proxy().redirect(redirect::Policy::none());
        client = client.connect_timeout(Duration::from_secs(3)).pool_idle_timeout(Duration::from_secs(30));
        if let Some(path) = &settings.ca {
            let certificates = std::fs::read(path).ok().and_then(|pem| Certificate::from_pem_bundle(&pem).ok());
            let cause = format!("{} cannot be read as certificates", path.display());
            let certificates = certificates.filter(|found| !found.is_empty());
            client = client.tls_certs_only(certificates.ok_or(Fault::new(cause, "give --es-ca a PEM file"))?);
        }
        let failures = Mutex::new(vec![None; settings.nodes.len()]);
        Ok(Self { client: client.build()?, settings: settings.clone(), failures, turn: AtomicUsize::new(0) })
    }

    pub fn request_timeout(&self) -> Duration {
        self.settings.request_timeout
    }

    /// One request, to the next node that has not just failed, and on to others where it is safe to repeat.
    pub async fn send(&self, method: Method, path: &str, body: Bytes, timeout: Duration) -> Result<Reply> {
        let is_bulk = path.contains("/_bulk?");
        let repeatable = !(is_bulk || ["_search/scroll", "_reindex"].iter().any(|once| path.starts_with(once)));
        let mut attempts = self.settings.nodes.len();
        loop {
            let node = self.next_node();
            let url = &self.settings.nodes[node];
            let mut request = self.client.request(method.clone(), format!("{url}{path}")).timeout(timeout);
            if !body.is_empty() {
                let kind = if is_bulk { "application/x-ndjson" } else { "application/json" };
                request = request.header(CONTENT_TYPE, kind).body(body.clone());
            }
            request = match &self.settings.auth {
                Some(Auth::Basic { user, password }) => request.basic_auth(user, Some(password.expose())),
                Some(Auth::ApiKey(key)) => request.header(AUTHORIZATION, format!("ApiKey {}", key.expose())),
                None => request,
            };
            let exchange = async {
                let response = request.send().await?;
                Ok::<_, reqwest::Error>(Reply {
                    status: response.status().as_u16(),
                    body: response.bytes().await?,
                    node,
                })
            };
            attempts -= 1;
            let error = match exchange.await {
                Ok(reply) if reply.status >= 502 && repeatable && attempts > 0 => {
                    self.distrust(&reply);
                    continue;
                }
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            self.failures.lock()[node] = Some(Instant::now());
            if attempts == 0 || !(repeatable || error.is_connect()) {
                let cause = format!("no answer from the index at {url}: {:#}", anyhow!(error.without_url()));
                return Err(match cause.contains("certificate verify failed") {
                    true => Fault::new(cause, "give the CA that signed its certificate as --es-ca").into(),
                    false => {
                        Fault::new(cause, "check --es, and that the cluster is running").outage(Side::Index).into()
                    }
                });
            }
        }
    }

    /// Skips the node whose answer was not the cluster's.
    pub fn distrust(&self, reply: &Reply) {
        self.failures.lock()[reply.node] = Some(Instant::now());
    }

    /// A JSON request; `Value::Null` is no body. An error that the cluster itself gave holds a [`Refusal`].
    pub async fn call(&self, method: Method, path: &str, body: &Value) -> Result<Value> {
        self.call_within(self.request_timeout(), method, path, body).await
    }

    pub async fn call_within(&self, timeout: Duration, method: Method, path: &str, body: &Value) -> Result<Value> {
        let reply = self.checked(timeout, method, path, body).await?;
        serde_json::from_slice(&reply.body)
            .inspect_err(|_| self.distrust(&reply))
            .context("the index's answer is not JSON")
    }

    /// As [`Self::call`], leaving the answer's bytes as they are.
    pub async fn checked(&self, timeout: Duration, method: Method, path: &str, body: &Value) -> Result<Reply> {
        let body = if body.is_null() { Bytes::new() } else { body.to_string().into() };
        let reply = self.send(method.clone(), path, body, timeout).await?;
        if (200..300).contains(&reply.status) {
            return Ok(reply);
        }
        let refusal = reply.refusal();
        let cause = format!("the index refused {method} /{}: {refusal}", path.split('?').next().unwrap_or(path));
        let decision = policy::decide(Failure::Call { status: refusal.status, kind: &refusal.kind });
        let fault = Fault::new(cause, decision.remedy);
        if refusal.kind.is_empty() && refusal.status >= 500 {
            self.distrust(&reply);
        }
        let error = anyhow::Error::new(refusal);
        bail!(if decision.action == Action::Stop {
            error.context(fault)
        } else {
            error.context(fault.outage(Side::Index))
        })
    }

    /// None if there is no such thing.
    pub async fn get(&self, path: &str) -> Result<Option<Value>> {
        match self.call(Method::GET, path, &Value::Null).await {
            Err(error) if Refusal::of(&error).is_some_and(|refusal| refusal.status == 404) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Whether the cluster has the `unsigned_long` type, which only Elasticsearch's OSS build and early OpenSearch lack.
    pub async fn has_unsigned_long(&self) -> Result<bool> {
        let about = self.get("").await?.unwrap_or_default();
        let version = &about["version"];
        let Some(number) = version["number"].as_str() else {
            bail!(
                Fault::new("what answers at --es is neither Elasticsearch nor OpenSearch", "check --es")
                    .outage(Side::Index)
            );
        };
        let number: Vec<u32> = number.split('.').map_while(|part| part.parse().ok()).collect();
        let opensearch = version["distribution"] == "opensearch";
        if !opensearch && number < vec![7, 10] {
            bail!(Fault::new(format!("Elasticsearch {} is too old", version["number"]), "use 7.10 or later"));
        }
        Ok(if opensearch { number >= vec![2, 8] } else { version["build_flavor"] != "oss" })
    }

    fn next_node(&self) -> usize {
        let failures = self.failures.lock();
        let first = self.turn.fetch_add(1, Ordering::Relaxed);
        let in_turn = (0..failures.len()).map(|step| (first + step) % failures.len());
        let failed_at = |&node: &usize| failures[node].filter(|failed| failed.elapsed() < SKIP_FOR);
        in_turn.min_by_key(failed_at).unwrap_or(0)
    }
}

impl Reply {
    pub fn refusal(&self) -> Refusal {
        let body: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        Refusal { status: self.status, kind: text(&body["error"]["type"]), reason: text(&body["error"]["reason"]) }
    }
}

impl Refusal {
    pub fn of(error: &anyhow::Error) -> Option<&Self> {
        error.downcast_ref()
    }

    pub fn is(error: &anyhow::Error, kind: &str) -> bool {
        Self::of(error).is_some_and(|refusal| refusal.kind == kind)
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", format!("status {} {} {}", self.status, self.kind, self.reason).trim_end())
    }
}

impl std::error::Error for Refusal {}
