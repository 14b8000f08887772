//! Whether a SELECT sees a transaction yet. MySQL writes a transaction to the binlog before it commits it.
//!
//! MariaDB reports the position that a SELECT sees, and with GTIDs MySQL reports the committed set. Without GTIDs,
//! MySQL only counts the transactions that are under way. They commit in the order of the binlog, so the logged but
//! invisible ones are always the last in it. If all that are counted are known to follow a position, then everything
//! before that position is visible.

use anyhow::{Context, Result};

use super::position::{Point, Position};
use super::server::Server;
use super::session::{Session, error_code};

const UNDER_WAY: &str = "SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'";

/// A replica counts a transaction from its first event, long before it logs it. This finds the applier threads, and
/// their transactions, that are in a state which comes before the logging. An unknown state is not in the answer.
const UNLOGGED_APPLIERS: &str = "SELECT t.thread_id, x.event_id \
    FROM performance_schema.replication_applier_status_by_worker w \
      JOIN performance_schema.threads t ON t.thread_id = w.thread_id \
      LEFT JOIN performance_schema.events_transactions_current x ON x.thread_id = w.thread_id \
    WHERE (@@global.gtid_mode = 'OFF' OR x.state = 'ACTIVE' AND x.gtid = 'ANONYMOUS') \
      AND (t.processlist_state LIKE 'Waiting for % lock' OR t.processlist_state LIKE 'Applying batch of row changes%' \
        OR t.processlist_state IN ('Waiting for preceding transaction to commit', 'Waiting for table flush', \
          'System lock', 'update', 'updating', 'altering table', 'copy to tmp table', 'User sleep') \
        OR t.processlist_state = 'Waiting for an event from Coordinator' AND x.state = 'ACTIVE')";

impl Server {
    /// Whether a SELECT now sees every transaction before `position`.
    ///
    /// `commits_since` is the number of transactions that the caller has already read from the binlog after it.
    pub async fn shows(&self, position: &Position, commits_since: u64) -> Result<bool> {
        let mut session = self.pool.session().await?;
        self.require_server(&mut session, &position.point.server)?;
        if session.identity.mariadb {
            let status: Vec<(String, String)> = session.query("SHOW STATUS LIKE 'binlog_snapshot_%'").await?;
            let [(_, file), (_, offset)] = status.try_into().ok().context("MariaDB gave no snapshot position")?;
            let shown = Point { file: file.into(), offset: offset.parse()?, ..position.point.clone() };
            return Ok(shown.reaches(&position.point));
        }
        if under_way(&mut session).await? > commits_since && may_be_logged(&mut session).await? > commits_since {
            return Ok(false);
        }
        let executed = format!("SELECT GTID_SUBSET('{}', @@global.gtid_executed)", position.gtids);
        Ok(position.gtids.is_empty() || session.one(&executed).await?)
    }
}

async fn under_way(session: &mut Session<'_>) -> Result<u64> {
    Ok(session.one::<(String, u64)>(UNDER_WAY).await?.1)
}

/// The transactions under way, less those that an applier had not logged both before and after they were counted.
async fn may_be_logged(session: &mut Session<'_>) -> Result<u64> {
    let before = unlogged_appliers(session).await?;
    let count = under_way(session).await?;
    let after = if before.is_empty() { Vec::new() } else { unlogged_appliers(session).await? };
    Ok(count.saturating_sub(after.iter().filter(|applier| before.contains(applier)).count() as u64))
}

/// Empty if the account may not read `performance_schema`.
async fn unlogged_appliers(session: &mut Session<'_>) -> Result<Vec<(u64, Option<u64>)>> {
    match session.query(UNLOGGED_APPLIERS).await {
        Err(error) if error_code(&error).is_some() || crate::fault::Fault::of(&error).is_some() => Ok(Vec::new()),
        appliers => appliers,
    }
}
