//! Reads the rows of stale keys.

use anyhow::Result;

use super::{Source, keep_running};
use crate::engine::{Engine, KeyRead, SpaceId};
use crate::fault::Side;
use crate::source::server::is_lock_timeout;

pub const KEYS_IN_A_STATEMENT: usize = 1000;
const MOST_KEYS: usize = 8 * KEYS_IN_A_STATEMENT;
/// Before the size of a row is known.
const FIRST_KEYS: usize = 40;
const READ_BYTES: usize = 4 << 20;

pub async fn keep_keys_read(source: Source) -> Result<()> {
    let due = |engine: &Engine| engine.key_reads_due().collect();
    // Each read may hold a chunk's worth of rows.
    let turns = std::sync::Arc::new(tokio::sync::Semaphore::new(2));
    keep_running(&source.engine, due, |space| read_space(source.clone(), turns.clone(), space)).await
}

async fn read_space(source: Source, turns: std::sync::Arc<tokio::sync::Semaphore>, space: SpaceId) -> Result<()> {
    let (engine, mut retry, mut most) = (&source.engine, source.monitor.retry(Side::Source), FIRST_KEYS);
    while engine.until(|engine| engine.has_room_for_keys_of(space)).await? {
        // Keys pile up while the stream catches up, and each is then read once for all its changes.
        source.reach_head().await?;
        let turn = turns.acquire().await?;
        let Some(read) = engine.begin_key_read(space, most) else { break };
        let views: Vec<_> = read.tables.iter().map(|table| table.view).collect();
        match read_keys(&source, read).await {
            Ok(next) => {
                most = next.unwrap_or(most);
                retry.succeeded();
            }
            Err(error) => {
                drop(turn);
                // The usual causes are DDL and a grant that was taken away. A new look at the tables says which.
                views.into_iter().filter(|_| !is_lock_timeout(&error)).for_each(|view| engine.recheck(view));
                tokio::time::sleep(retry.failed(&error)).await;
            }
        }
    }
    Ok(())
}

/// Returns how many keys the next read should have.
pub(super) async fn read_keys(source: &Source, read: KeyRead) -> Result<Option<usize>> {
    let (start, most_bytes) = (&read.read.start, READ_BYTES.min(source.engine.budget().chunk));
    source.until_visible(start).await?;
    let (mut found, mut bytes, mut complete, mut head) = (Vec::new(), 0, true, None);
    'tables: for (view, plan) in read.tables.iter().filter_map(|table| Some((table.view, table.plan.as_ref()?))) {
        for query in read.keys.chunks(KEYS_IN_A_STATEMENT).filter_map(|keys| plan.select_keys(keys)) {
            let selected = source.server.select(plan, query, 2 * most_bytes).await?;
            found.extend(selected.changes.into_iter().map(|change| (view, change)));
            (bytes, head) = (bytes + selected.bytes, Some(selected.head));
            // One key is always read to the end, however large its row.
            if read.keys.len() > 1 && (!selected.whole || bytes > 4 * most_bytes) {
                complete = false;
                break 'tables;
            }
        }
    }
    if let Some(head) = head
        && !source.engine.reach(&head, start.history_id).await?
    {
        return Ok(None);
    }
    let by_size = (found.len() * most_bytes).checked_div(bytes).unwrap_or(MOST_KEYS);
    source.engine.admit_keys(read, found, complete);
    Ok(Some(by_size.clamp(1, MOST_KEYS)))
}
