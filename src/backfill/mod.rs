//! Everything that the binlog cannot give is read from MySQL: whole tables, stale keys, and whether a document has a row.

mod chunks;
mod cleanup;
mod keys;
mod lookup;
mod redaction;
mod scope;
mod source;
mod tables;

pub use chunks::{Chunks, Throttle};
pub use keys::{KEYS_IN_A_STATEMENT, keep_keys_read};
pub use lookup::find_rows;
pub use redaction::keep_redacted;
pub use scope::{Page, Rows, Search, document_of, expedite};
pub use source::Source;
pub use tables::Backfiller;

use std::collections::HashSet;
use std::hash::Hash;

use anyhow::Result;
use tokio::task::JoinSet;

use crate::engine::{Engine, Handle};

/// Runs one task for each thing that is `due`, so that a task which has to wait delays no other.
async fn keep_running<K, F>(engine: &Handle, due: impl Fn(&Engine) -> Vec<K>, task: impl Fn(K) -> F) -> Result<()>
where
    K: Clone + Eq + Hash + Send + 'static,
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (mut tasks, mut running) = (JoinSet::new(), HashSet::new());
    loop {
        let new = engine.until(|engine| {
            Some(HashSet::<K>::from_iter(due(engine).into_iter().filter(|key| !running.contains(key))))
                .filter(|new| !new.is_empty())
        });
        tokio::select! {
            new = new => for key in new? {
                running.insert(key.clone());
                let work = task(key.clone());
                tasks.spawn(async move { work.await.map(|()| key) });
            },
            Some(ended) = tasks.join_next() => drop(running.remove(&ended??)),
        }
    }
}
