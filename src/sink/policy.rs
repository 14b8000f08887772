//! The one place that decides what a failure at the index means.

#[derive(Debug, Clone, Copy)]
pub enum Failure<'a> {
    /// One item of a bulk reply.
    Item { status: u16, kind: &'a str, reason: &'a str },
    /// A whole bulk request of that many rows.
    Request { status: u16, rows: usize },
    /// Any other request.
    Call { status: u16, kind: &'a str },
    /// A row's value cannot be in the name of an index.
    IndexName,
    /// The row's index could not be found, made or mapped.
    Opening,
    /// The row's image in the log could not be turned into a document.
    Rendering,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Retry,
    /// Retry, with less at a time.
    SlowDown,
    /// Retry in smaller requests.
    Split,
    /// The document has this version, which is not below ours. Retry above it.
    VersionConflict(u64),
    /// Look the index up again, then retry.
    Reopen,
    /// Take the row from MySQL instead.
    Reread,
    /// Writes to this index wait, and the others go on.
    Pause,
    DeadLetter,
    Stop,
}

#[derive(Debug, Clone, Copy)]
pub struct Decision {
    pub action: Action,
    pub remedy: &'static str,
}

/// Leaves room above for a writer that has jumped to it.
pub const HIGHEST_VERSION: u64 = i64::MAX as u64 - (1 << 56);

const WAIT: &str = "none if it passes; otherwise see to the cluster's health";
const CAPACITY: &str = "none if it passes; otherwise give the cluster more capacity or disk";
const CREDENTIALS: &str = "check the credentials for --es, and that they may manage, read and write these indices";
const BAD_VALUE: &str = "mend the row, or the mapping with `reindex --fresh-mapping`; then `dead-letters retry`";

pub fn decide(failure: Failure<'_>) -> Decision {
    let (action, remedy) = match failure {
        Failure::Item { status, kind, reason } => item(status, kind, reason),
        Failure::Request { status: 413, rows: 1 } => {
            (Action::DeadLetter, "raise http.max_content_length, or exclude the large column with a rule")
        }
        Failure::Request { status: 413, .. } => (Action::Split, "none"),
        Failure::Request { status: 429, .. } => (Action::SlowDown, CAPACITY),
        // Credentials worked at the start, so they are being rotated or the security index is away.
        Failure::Request { status: 401 | 403, .. } => (Action::Retry, CREDENTIALS),
        Failure::Request { .. } => (Action::Retry, WAIT),
        Failure::Call { kind: "cluster_block_exception", .. } => (Action::Retry, "lift the block"),
        Failure::Call { kind: "index_closed_exception", .. } => (Action::Retry, "open the index"),
        Failure::Call { status: 401 | 403, .. } => (Action::Stop, CREDENTIALS),
        Failure::Call { status: 400, kind } if !kind.is_empty() => (Action::Stop, "mend what the cluster names"),
        Failure::Call { .. } => (Action::Retry, WAIT),
        Failure::IndexName => (Action::DeadLetter, "give the row a value that can be in an index name"),
        Failure::Opening => (Action::Pause, "none if it passes; otherwise mend what the cluster names"),
        Failure::Rendering => (Action::Reread, "none"),
    };
    Decision { action, remedy }
}

/// Status 400 alone does not mean a bad row: a closed index and a broken alias give it too.
fn item(status: u16, kind: &str, reason: &str) -> (Action, &'static str) {
    match (status, kind) {
        (_, "version_conflict_engine_exception") => match current_version(reason) {
            Some(version) if version > HIGHEST_VERSION => {
                (Action::DeadLetter, "another writer gave the document a version too high to pass: `reindex`")
            }
            Some(version) => (Action::VersionConflict(version), "none"),
            None => (Action::Pause, "find the other writer of this index"),
        },
        (_, "index_not_found_exception") => (Action::Reopen, "none: the index is made again"),
        (_, "cluster_block_exception") => (Action::Pause, "lift the index's block, or free disk space"),
        (_, "index_closed_exception") => (Action::Pause, "open the index"),
        (_, "routing_missing_exception") => (Action::Pause, "give the table a rule with `routing`, or `reindex`"),
        (_, "strict_dynamic_mapping_exception") => (Action::DeadLetter, BAD_VALUE),
        (401 | 403, _) => (Action::Pause, CREDENTIALS),
        (429, _) => (Action::SlowDown, CAPACITY),
        (400, "illegal_argument_exception") if reason.contains("write index") || reason.contains("data stream") => {
            (Action::Pause, "point the alias at one index")
        }
        (400, _) if kind.ends_with("parsing_exception") || kind.ends_with("parse_exception") => {
            (Action::DeadLetter, BAD_VALUE)
        }
        (400, "illegal_argument_exception" | "not_x_content_exception") => (Action::DeadLetter, BAD_VALUE),
        _ => (Action::Pause, WAIT),
    }
}

fn current_version(reason: &str) -> Option<u64> {
    // The id comes first in the reason, and can hold any text.
    reason.rsplit_once("current version [")?.1.split_once(']')?.0.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn action(status: u16, kind: &str, reason: &str) -> Action {
        decide(Failure::Item { status, kind, reason }).action
    }

    #[test]
    fn only_a_bad_value_is_a_dead_letter() {
        assert_eq!(action(400, "mapper_parsing_exception", ""), Action::DeadLetter);
        assert_eq!(action(400, "document_parsing_exception", ""), Action::DeadLetter);
        assert_eq!(action(400, "illegal_argument_exception", "one immense term"), Action::DeadLetter);
        assert_eq!(action(400, "illegal_argument_exception", "no write index is defined for alias"), Action::Pause);
        assert_eq!(action(400, "index_closed_exception", ""), Action::Pause);
        assert_eq!(action(400, "a_kind_from_the_future", ""), Action::Pause);
        assert_eq!(action(429, "cluster_block_exception", ""), Action::Pause);
        assert_eq!(action(429, "es_rejected_execution_exception", ""), Action::SlowDown);
    }

    #[test]
    fn a_conflict_is_never_a_success() {
        let conflict = |reason| action(409, "version_conflict_engine_exception", reason);
        let reason = "[current version [1]]: version conflict, current version [90] is higher or equal to [80]";
        assert_eq!(conflict(reason), Action::VersionConflict(90));
        assert_eq!(conflict("current version [9223372036854775807] is higher"), Action::DeadLetter);
        assert_eq!(conflict("in other words"), Action::Pause);
    }
}
