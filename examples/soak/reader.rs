//! Watches documents while the faults strike. None may go back to an older state, or vanish while its row exists.
//!
//! Neither check depends on time, so a slow machine cannot fail them.

use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};
use test_support::{Case, Cluster};

use crate::tables::*;

struct Watched {
    /// Its row is in some table at every commit.
    is_permanent: bool,
    newest_revision: u64,
    /// Seen missing since `newest_revision` was seen.
    was_deleted: bool,
}

pub struct Reader {
    cluster: Cluster,
    /// The body of a `_mget` request, with the documents in the order of `watched`.
    request: String,
    watched: Vec<Watched>,
    /// How often a document was seen with a new revision.
    pub changes_seen: u64,
}

impl Reader {
    /// The indices must be filled already.
    pub fn new(case: &Case) -> Self {
        let (mut addresses, mut watched) = (Vec::new(), Vec::new());
        let mut watch = |index: &str, id: String, is_permanent| {
            addresses.push(json!({"_index": case.index(index), "_id": id}));
            watched.push(Watched { is_permanent, newest_revision: 0, was_deleted: false });
        };
        (1..=HOT_ROWS).for_each(|id| watch("ledger", id.to_string(), false));
        (1..=CHILD_ROWS).for_each(|id| watch("child", id.to_string(), false));
        (1..=PART_ROWS).for_each(|id| watch("parts", id.to_string(), id <= PERMANENT_PART_ROWS));
        for table in SHARDS {
            (1..=SHARD_ROWS).for_each(|id| watch("shards", shard_document_id(case, table, id), false));
        }
        Self {
            cluster: case.cluster.clone(),
            request: json!({"docs": addresses}).to_string(),
            watched,
            changes_seen: 0,
        }
    }

    pub fn read(&mut self) {
        sleep(Duration::from_millis(150));
        let reply = self.cluster.try_request("POST", "/_mget", self.request.clone());
        let Some(reply) = reply.ok().filter(|reply| reply.status == 200) else { return };
        for (document, watched) in reply.json()["docs"].as_array().unwrap().iter().zip(&mut self.watched) {
            self.changes_seen += u64::from(watched.check(document));
        }
    }
}

impl Watched {
    /// Returns whether the document has a new revision.
    fn check(&mut self, document: &Value) -> bool {
        let Self { is_permanent, newest_revision, was_deleted } = *self;
        let Some(revision) = document["_source"]["revision"].as_u64() else {
            // A shard that is starting gives an error, with no `found`.
            self.was_deleted |= document["found"] == false;
            assert!(!(self.was_deleted && is_permanent), "a document is missing, but its row exists: {document}");
            return false;
        };
        assert!(
            revision >= newest_revision + u64::from(was_deleted),
            "a document went back from revision {newest_revision} (deleted since: {was_deleted}): {document}"
        );
        (self.newest_revision, self.was_deleted) = (revision, false);
        revision > newest_revision
    }
}
