//! An HTTP proxy in front of the index that injects faults into bulk requests and counts what passes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::response::{Html, IntoResponse, Response};
use axum::serve::ListenerExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::DropGuard;

use super::bulk;
use crate::{block_on, until};

/// What happens to a bulk request. Other requests, the lease's among them, pass unless a variant says otherwise.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum IndexFault {
    #[default]
    None,
    /// Every nth item, counted across requests, is not applied and gets a 429 inside a 200.
    RefuseItems(usize),
    /// The whole request is refused with this status.
    RefuseRequests(u16),
    /// Every request, bulk or not, gets a 503.
    Outage,
    /// A body of more bytes gets a 413.
    SizeLimit(usize),
    /// Never answered, and applied only by [`IndexProxy::apply_withheld`].
    Withhold,
    /// Applied, and answered with a 502.
    ApplyThenFail,
    /// Not applied, and answered with a web page and status 200.
    HtmlPage,
    /// Not applied, and answered with a well-formed reply that lists no item.
    EmptyReply,
    /// Every request, bulk or not, waits this long first.
    Delay(Duration),
    /// The index takes this many items a second, one request after another in the order of their arrival. At 0, requests
    /// wait until another fault is set.
    Throttle(u32),
    /// Not applied, and acknowledged at once: an index of unlimited speed.
    AcceptAll,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Traffic {
    pub bulk_requests: u64,
    /// Bulk requests that met the fault in force.
    pub faulted: u64,
    /// Items of the requests that were passed on whole, or accepted in the index's place.
    pub writes: u64,
    pub last_write: Option<Instant>,
}

pub struct IndexProxy {
    pub port: u16,
    pub url: String,
    shared: Arc<Shared>,
    _serving: DropGuard,
}

struct Shared {
    upstream: String,
    client: reqwest::Client,
    fault: Mutex<IndexFault>,
    authorization: Mutex<Option<String>>,
    traffic: Mutex<Traffic>,
    items_seen: AtomicUsize,
    withheld: Mutex<Vec<Request>>,
    /// Held by the request that a throttled index is working on. This lock is fair.
    turn: tokio::sync::Mutex<()>,
    /// Kept unparsed, so that noting them does not delay the reply.
    acknowledged: Mutex<Option<Vec<(Bytes, Instant)>>>,
}

#[derive(Clone)]
struct Request {
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
}

type Reply = (StatusCode, Bytes);

impl IndexProxy {
    /// `upstream` is the cluster's URL.
    pub fn start(upstream: &str) -> Self {
        let shared = Arc::new(Shared {
            upstream: upstream.trim_end_matches('/').into(),
            client: reqwest::Client::builder().no_proxy().build().unwrap(),
            fault: Mutex::default(),
            authorization: Mutex::default(),
            traffic: Mutex::default(),
            items_seen: AtomicUsize::default(),
            withheld: Mutex::default(),
            turn: tokio::sync::Mutex::default(),
            acknowledged: Mutex::default(),
        });
        let router = Router::new().fallback(handle).layer(DefaultBodyLimit::disable()).with_state(shared.clone());
        let (port, _serving) = super::serve(|listener, stopped| async move {
            let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
            axum::serve(listener, router).with_graceful_shutdown(stopped.cancelled_owned()).await
        });
        Self { port, url: format!("http://127.0.0.1:{port}"), shared, _serving }
    }

    pub fn set(&self, fault: IndexFault) {
        *self.shared.fault.lock() = fault;
    }

    pub fn heal(&self) {
        self.set(IndexFault::None);
    }

    /// Answers 401 to any request without this `Authorization` header.
    pub fn demand(&self, authorization: &str) {
        *self.shared.authorization.lock() = Some(authorization.into());
    }

    pub fn traffic(&self) -> Traffic {
        *self.shared.traffic.lock()
    }

    /// Sets the fault, runs `cause`, and returns once a bulk request has met the fault.
    #[track_caller]
    pub fn provoke(&self, fault: IndexFault, cause: impl FnOnce()) {
        let before = self.traffic().faulted;
        self.set(fault);
        cause();
        until(&format!("a request to meet {fault:?}"), || self.traffic().faulted > before);
    }

    /// Delivers the withheld requests at last, and returns the status of each of their items.
    pub fn apply_withheld(&self) -> Vec<u64> {
        let late = std::mem::take(&mut *self.shared.withheld.lock());
        let outcomes = late.into_iter().flat_map(|request| bulk::outcomes(&block_on(self.shared.forward(request)).1));
        outcomes.map(|outcome| bulk::status(&outcome)).collect()
    }

    pub fn note_acknowledgements(&self) {
        *self.shared.acknowledged.lock() = Some(Vec::new());
    }

    /// The id of each write since [`Self::note_acknowledgements`], and when it was answered.
    pub fn acknowledgements(&self) -> Vec<(String, Instant)> {
        let requests = self.shared.acknowledged.lock().clone().unwrap_or_default();
        requests.iter().flat_map(|(body, at)| bulk::items(body).map(|item| (item.id(), *at))).collect()
    }
}

async fn handle(
    State(shared): State<Arc<Shared>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let given = headers.get(header::AUTHORIZATION);
    if shared.authorization.lock().as_ref().is_some_and(|wanted| given.is_none_or(|given| given != wanted)) {
        return respond(refusal(401, "security_exception"));
    }
    let fault = *shared.fault.lock();
    if let IndexFault::Delay(delay) = fault {
        tokio::time::sleep(delay).await;
    }
    let request = Request { method, uri, headers, body };
    if request.uri.path().ends_with("/_bulk") {
        shared.bulk(request, fault).await
    } else if fault == IndexFault::Outage {
        respond(refusal(503, "cluster_block_exception"))
    } else {
        respond(shared.forward(request).await)
    }
}

impl Shared {
    async fn bulk(&self, request: Request, fault: IndexFault) -> Response {
        let fault = match fault {
            IndexFault::SizeLimit(most) if request.body.len() <= most => IndexFault::None,
            IndexFault::Delay(_) => IndexFault::None,
            other => other,
        };
        if fault == IndexFault::Withhold {
            self.withheld.lock().push(request.clone());
        }
        {
            let mut traffic = self.traffic.lock();
            traffic.bulk_requests += 1;
            traffic.faulted += u64::from(fault != IndexFault::None);
        }
        let body = request.body.clone();
        respond(match fault {
            IndexFault::None | IndexFault::Delay(_) => self.count(body, self.forward(request).await),
            IndexFault::Throttle(_) => {
                self.take_turn(bulk::items(&body).count()).await;
                self.count(body, self.forward(request).await)
            }
            IndexFault::AcceptAll => self.count(body.clone(), (StatusCode::OK, bulk::all_accepted(&body).into())),
            IndexFault::RefuseItems(every) => self.refuse_items(request, every).await,
            IndexFault::RefuseRequests(status) => refusal(status, "circuit_breaking_exception"),
            IndexFault::Outage => refusal(503, "cluster_block_exception"),
            IndexFault::SizeLimit(_) => (StatusCode::PAYLOAD_TOO_LARGE, Bytes::new()),
            IndexFault::Withhold => std::future::pending().await,
            IndexFault::ApplyThenFail => {
                self.forward(request).await;
                (StatusCode::BAD_GATEWAY, Bytes::new())
            }
            IndexFault::HtmlPage => return Html("<html><body>Down for maintenance</body></html>").into_response(),
            IndexFault::EmptyReply => (StatusCode::OK, bulk::all_accepted(b"").into()),
        })
    }

    async fn take_turn(&self, items: usize) {
        let _turn = self.turn.lock().await;
        let fault = || *self.fault.lock();
        while fault() == IndexFault::Throttle(0) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        if let IndexFault::Throttle(per_second @ 1..) = fault() {
            tokio::time::sleep(Duration::from_secs(items as u64) / per_second).await;
        }
    }

    fn count(&self, body: Bytes, reply: Reply) -> Reply {
        if reply.0.is_success() {
            let (now, writes) = (Instant::now(), bulk::items(&body).count() as u64);
            let mut traffic = self.traffic.lock();
            traffic.writes += writes;
            traffic.last_write = Some(now);
            if let Some(acknowledged) = &mut *self.acknowledged.lock() {
                acknowledged.push((body, now));
            }
        }
        reply
    }

    async fn refuse_items(&self, request: Request, every: usize) -> Reply {
        let refused = error_body(429, "es_rejected_execution_exception");
        let is_next_refused = || self.items_seen.fetch_add(1, Ordering::Relaxed).is_multiple_of(every);
        let body = request.body.clone();
        let items: Vec<_> = bulk::items(&body).map(|item| (is_next_refused(), item)).collect();
        let passed: Vec<_> = items.iter().filter(|(refuse, _)| !refuse).map(|(_, item)| item.lines).collect();
        let mut outcomes = Vec::new().into_iter();
        if !passed.is_empty() {
            let reply = self.forward(Request { body: passed.concat().into(), ..request }).await;
            if !reply.0.is_success() {
                return reply;
            }
            outcomes = bulk::outcomes(&reply.1).into_iter();
        }
        let merged: Vec<_> = items
            .iter()
            .map(|(refuse, item)| if *refuse { Some(json!({ item.operation: refused })) } else { outcomes.next() })
            .collect();
        (StatusCode::OK, json!({ "errors": true, "items": merged }).to_string().into())
    }

    async fn forward(&self, request: Request) -> Reply {
        let mut outgoing = self.client.request(request.method, format!("{}{}", self.upstream, request.uri));
        if let Some(content_type) = request.headers.get(header::CONTENT_TYPE) {
            outgoing = outgoing.header(header::CONTENT_TYPE, content_type);
        }
        let exchange = async {
            let response = outgoing.body(request.body).send().await?;
            reqwest::Result::Ok((response.status(), response.bytes().await?))
        };
        exchange.await.unwrap_or((StatusCode::BAD_GATEWAY, Bytes::new()))
    }
}

fn error_body(status: u16, error: &str) -> Value {
    json!({ "status": status, "error": { "type": error, "reason": "injected by the fault proxy" } })
}

fn refusal(status: u16, error: &str) -> Reply {
    (StatusCode::from_u16(status).unwrap(), error_body(status, error).to_string().into())
}

fn respond((status, body): Reply) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], body).into_response()
}
