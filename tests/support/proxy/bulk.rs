//! Just enough of the bulk format to take a request apart and to answer it.

use serde_json::Value;

/// One action of a bulk request.
pub struct Item<'a> {
    /// The action line, and the document's line unless it is a delete.
    pub lines: &'a [u8],
    pub operation: &'static str,
}

impl Item<'_> {
    pub fn id(&self) -> String {
        let action: Value = serde_json::Deserializer::from_slice(self.lines).into_iter().next().unwrap().unwrap();
        action[self.operation]["_id"].as_str().expect("an action with an id").into()
    }
}

pub fn items(body: &[u8]) -> impl Iterator<Item = Item<'_>> {
    let mut line_ends = memchr::memchr_iter(b'\n', body);
    let mut start = 0;
    std::iter::from_fn(move || {
        let deletes = body[start..].starts_with(br#"{"delete""#);
        let end = line_ends.nth(usize::from(!deletes))? + 1;
        let lines = &body[std::mem::replace(&mut start, end)..end];
        Some(Item { lines, operation: if deletes { "delete" } else { "index" } })
    })
}

/// The reply of an index that took every item.
pub fn all_accepted(body: &[u8]) -> String {
    let mut reply = String::from(r#"{"errors":false,"items":["#);
    for item in items(body) {
        reply.extend([r#"{""#, item.operation, r#"":{"status":200}},"#]);
    }
    reply.truncate(reply.trim_end_matches(',').len());
    reply + "]}"
}

/// The items of a reply, each of the form `{operation: {status, error}}`.
pub fn outcomes(reply: &[u8]) -> Vec<Value> {
    let mut reply: Value = serde_json::from_slice(reply).unwrap_or_default();
    reply.get_mut("items").and_then(Value::as_array_mut).map(std::mem::take).unwrap_or_default()
}

pub fn status(outcome: &Value) -> u64 {
    outcome.as_object().and_then(|item| item.values().next()?["status"].as_u64()).expect("an item with a status")
}
