//! Bulk requests, and replies in which every item is accounted for.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use reqwest::Method;
use serde::Deserialize;

use super::cluster::{Cluster, Refusal, segment};
use super::policy::{self, Action, Decision, Failure};
use crate::document::write_escaped;
use crate::fault::{Fault, cause_of};

/// With `require_alias`, a deleted index is not made again with a guessed mapping. The filter keeps each item's place.
const QUERY: &str = "require_alias=true&filter_path=items.*.status,items.*.error";

/// Where a document is, and the version that fences the write.
pub struct Address<'a> {
    pub index: &'a Arc<str>,
    /// As it stands inside JSON quotes.
    pub id: &'a [u8],
    pub routing: Option<&'a str>,
    pub version: u64,
}

/// The lines of one request.
#[derive(Default)]
pub struct Body {
    pub lines: Vec<u8>,
    /// The first action's. It goes in the path, so that the cluster need not read it from every line.
    index: Option<Arc<str>>,
}

impl Body {
    pub fn clear(&mut self) {
        self.lines.clear();
        self.index = None;
    }

    pub fn delete(&mut self, address: &Address<'_>) {
        self.action(br#"{"delete":{"_id":""#, address);
    }

    /// The document and a newline must follow.
    pub fn index(&mut self, address: &Address<'_>) {
        self.action(br#"{"index":{"_id":""#, address);
    }

    fn action(&mut self, start: &[u8], address: &Address<'_>) {
        let lines = &mut self.lines;
        lines.extend_from_slice(start);
        lines.extend_from_slice(address.id);
        if self.index.get_or_insert_with(|| address.index.clone()) != address.index {
            lines.extend_from_slice(br#"","_index":""#);
            write_escaped(address.index, lines);
        }
        if let Some(routing) = address.routing {
            lines.extend_from_slice(br#"","routing":""#);
            write_escaped(routing, lines);
        }
        lines.extend_from_slice(br#"","version":"#);
        lines.extend_from_slice(itoa::Buffer::new().format(address.version).as_bytes());
        lines.extend_from_slice(b",\"version_type\":\"external\"}}\n");
    }
}

/// Why an action, or a whole request, did not succeed.
#[derive(Debug, Clone)]
pub struct Rejection {
    pub action: Action,
    /// It never holds a value of a row, so it is safe for logs and pages.
    pub fault: Fault,
    pub reason: String,
}

impl Rejection {
    pub fn new(failure: Failure<'_>, kind: impl Into<String>, reason: impl Into<String>) -> Self {
        let Decision { action, remedy } = policy::decide(failure);
        Self { action, fault: Fault::new(kind, remedy), reason: reason.into() }
    }
}

pub struct Answer {
    /// By their place in the request. All other actions are acknowledged.
    pub failed: Vec<(usize, Rejection)>,
    /// Whether some delete found no document.
    pub missed: bool,
}

pub async fn post(cluster: &Cluster, body: &mut Body, actions: usize, rows: usize) -> Result<Answer, Rejection> {
    let whole = |status, kind: String, reason| Rejection::new(Failure::Request { status, rows }, kind, reason);
    let path = format!("{}/_bulk?{QUERY}", segment(body.index.as_deref().unwrap_or_default()));
    let lines = Bytes::from(std::mem::take(&mut body.lines));
    let sent = cluster.send(Method::POST, &path, lines.clone(), cluster.request_timeout()).await;
    body.lines = lines.into();
    let reply = sent.map_err(|error| whole(0, cause_of(&error), String::new()))?;
    if reply.status != 200 {
        let Refusal { status, kind, reason } = reply.refusal();
        if status >= 500 {
            cluster.distrust(&reply);
        }
        return Err(whole(status, format!("the index answered status {status} {kind}").trim_end().into(), reason));
    }
    read_reply(&reply.body, actions).ok_or_else(|| {
        cluster.distrust(&reply);
        whole(200, "the index's answer is not a complete bulk reply".into(), String::new())
    })
}

#[derive(Deserialize)]
struct BulkReply<'a> {
    #[serde(borrow)]
    items: Vec<Item<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Item<'a> {
    Index(#[serde(borrow)] Outcome<'a>),
    Delete(#[serde(borrow)] Outcome<'a>),
}

#[derive(Deserialize)]
struct Outcome<'a> {
    status: u16,
    #[serde(borrow)]
    error: Option<Box<ItemError<'a>>>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct ItemError<'a> {
    #[serde(borrow, rename = "type")]
    kind: Cow<'a, str>,
    reason: Option<String>,
    caused_by: Option<Box<ItemError<'a>>>,
}

fn read_reply(body: &[u8], actions: usize) -> Option<Answer> {
    let reply: BulkReply<'_> =
        serde_json::from_slice(body).ok().filter(|r: &BulkReply<'_>| r.items.len() == actions)?;
    let missed = reply.items.iter().any(|item| matches!(item, Item::Delete(Outcome { status: 404, error: None })));
    let failed = reply.items.into_iter().enumerate().filter_map(|(place, item)| {
        let Outcome { status, error } = match item {
            Item::Index(Outcome { status: 200 | 201, error: None }) => return None,
            Item::Delete(Outcome { status: 200 | 404, error: None }) => return None,
            Item::Index(outcome) | Item::Delete(outcome) => outcome,
        };
        let ItemError { kind, reason, caused_by } = *error.unwrap_or_default();
        let reasons: Vec<_> = reason.into_iter().chain(caused_by.and_then(|cause| cause.reason)).collect();
        let reason = reasons.join(": ");
        let name = if kind.is_empty() { format!("status {status}") } else { kind.to_string() };
        let mut rejection =
            Rejection::new(Failure::Item { status, kind: &kind, reason: &reason }, name, reason.as_str());
        rejection.reason.truncate(rejection.reason.floor_char_boundary(500));
        Some((place, rejection))
    });
    Some(Answer { failed: failed.collect(), missed })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_keep_their_place() {
        let reply = br#"{"items":[{"index":{"status":201}},{"delete":{"status":404}},{"index":{"status":429}},
            {"delete":{"status":404,"error":{"type":"index_not_found_exception","reason":null}}}]}"#;
        let actions: Vec<_> = read_reply(reply, 4).unwrap().failed.iter().map(|(at, s)| (*at, s.action)).collect();
        assert_eq!(actions, [(2, Action::SlowDown), (3, Action::Reopen)]);
    }

    #[test]
    fn an_incomplete_reply_acknowledges_nothing() {
        let one = r#"{"items":[{"index":{"status":201}}]}"#;
        for reply in ["<html>Welcome</html>", "{}", r#"{"errors":false}"#, one, r#"{"items":[{"index":{}},{}]}"#] {
            assert!(read_reply(reply.as_bytes(), 2).is_none(), "{reply}");
        }
    }
}
