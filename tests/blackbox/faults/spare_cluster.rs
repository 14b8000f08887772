//! A second cluster, for tests that need snapshots or change a cluster's settings. It starts once, and they take turns.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Case, OpenSearch, OpenSearchOptions, scratch, shared};

pub struct SpareCluster {
    node: OpenSearch,
    _snapshots: TempDir,
}

impl SpareCluster {
    /// Waits until no other test uses it.
    pub fn take() -> MutexGuard<'static, Self> {
        static CLUSTER: LazyLock<Mutex<SpareCluster>> = LazyLock::new(|| SpareCluster::start().into());
        let cluster = CLUSTER.lock().unwrap_or_else(PoisonError::into_inner);
        cluster.set_shard_limit(Value::Null);
        cluster
    }

    fn start() -> Self {
        let snapshots = scratch();
        // The node may run as another user.
        fs::set_permissions(snapshots.path(), Permissions::from_mode(0o777)).unwrap();
        let node = OpenSearchOptions::default().with(&format!("path.repo={}", snapshots.path().display())).start();
        node.call("PUT", "/_snapshot/backups", json!({"type": "fs", "settings": {"location": snapshots.path()}}));
        Self { node, _snapshots: snapshots }
    }

    pub fn case(&self) -> Case {
        Case::between(&shared::mysql(), &self.node)
    }

    /// Takes a snapshot of the index behind `name`. The result closes the index and restores the snapshot over it.
    pub fn snapshot(&self, name: &str) -> impl Fn() + use<'_> {
        let index = self.node.indices(name).remove(0);
        let (path, body) = (format!("/_snapshot/backups/{name}"), json!({"indices": index}));
        self.node.call("PUT", &format!("{path}?wait_for_completion=true"), body.clone());
        move || {
            self.node.call("POST", &format!("/{index}/_close"), Value::Null);
            self.node.call("POST", &format!("{path}/_restore?wait_for_completion=true"), body.clone());
        }
    }

    /// Lets the cluster open only this many more shards.
    pub fn leave_room_for_shards(&self, room: usize) {
        let open = self.node.get("/_cat/shards?format=json").as_array().unwrap().len();
        self.set_shard_limit(json!(open + room));
    }

    fn set_shard_limit(&self, limit: Value) {
        self.node.call("PUT", "/_cluster/settings", json!({"persistent": {"cluster.max_shards_per_node": limit}}));
    }
}
