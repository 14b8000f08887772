//! `dead-letters`: the rows that the index refused.

use anyhow::Result;
use serde_json::json;
use wildmatch::WildMatchPattern;

use super::{Outcome, Report, unless_letters};
use crate::engine::Which;
use crate::runtime::Pipeline;
use crate::state::{DeadLetter, LETTER, Store};

pub fn stored(store: &Store) -> Result<Vec<DeadLetter>> {
    Ok(store.all(LETTER)?.into_iter().map(|(_, letter)| letter).collect())
}

/// The letters of the named tables, or of all.
fn of_tables(mut letters: Vec<DeadLetter>, tables: &[String]) -> Vec<DeadLetter> {
    let names = |name: &String, letter: &DeadLetter| {
        let pattern = if name.contains('.') { name.clone() } else { format!("*.{name}") };
        WildMatchPattern::<'*', '\0'>::new(&pattern).matches(&letter.table)
    };
    letters.retain(|letter| tables.is_empty() || tables.iter().any(|name| names(name, letter)));
    letters
}

pub async fn list(letters: Vec<DeadLetter>, tables: &[String], as_json: bool, report: &Report) -> Result<Outcome> {
    for DeadLetter { table, index, key, error, reason, position, .. } in of_tables(letters, tables) {
        let line = match as_json {
            true => json!({ "table": table, "index": index, "key": key, "error": error, "reason": reason, "position": position })
                .to_string(),
            false => format!("{table} {key:?} at {position}: {error}: {}", reason.replace(char::is_control, " ")),
        };
        report.line(line).await?;
    }
    Ok(Outcome::Done)
}

/// For when no process is running.
pub async fn drop_stored(store: &Store, tables: &[String], report: &Report) -> Result<Outcome> {
    let letters = of_tables(stored(store)?, tables);
    store.write(letters.iter().map(|letter| (letter.name(), None)))?;
    dropped(letters.len(), report).await
}

pub async fn drop_live(pipeline: &Pipeline, chosen: impl Which, report: &Report) -> Result<Outcome> {
    let count = pipeline.engine.drop_letters(chosen);
    pipeline.checkpoints.store_now().await?;
    dropped(count, report).await
}

async fn dropped(count: usize, report: &Report) -> Result<Outcome> {
    report.line(format!("dead letters dropped: {count}")).await.map(|()| Outcome::Done)
}

/// Reads each row from MySQL again. One that is accepted, or is gone, clears its letter.
pub async fn retry(pipeline: &Pipeline, chosen: impl Which, report: &Report) -> Result<Outcome> {
    let count = pipeline.engine.retry_letters(chosen);
    let left = pipeline.barrier.make_searchable(chosen).await?;
    report.line(format!("rows tried again: {count}, still refused: {left}")).await?;
    Ok(unless_letters(left))
}
