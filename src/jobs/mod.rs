//! The commands that are carried out by whichever process holds the state, and `check`, which needs none.

pub mod check;
pub mod letters;
mod progress;
mod reindex;
mod replay;
pub mod status;
mod verify;

use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::backfill::Rows;
use crate::engine::{View, Which};
use crate::fault::{Fault, describe};
use crate::observe::Waited;
use crate::runtime::Pipeline;
use crate::schema::GivenRules;
pub use progress::{Progress, Totals};
pub use reindex::ReindexOptions;
pub use verify::VerifyOptions;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Job {
    Replay {
        from: String,
    },
    Wait {
        timeout: Duration,
        #[serde(default)]
        rows: Option<Rows>,
    },
    Verify(VerifyOptions),
    Reindex(ReindexOptions),
    Status {
        json: bool,
    },
    ListLetters {
        json: bool,
    },
    RetryLetters,
    DropLetters,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Order {
    pub job: Job,
    /// `--table` as given. Empty means all.
    pub tables: Vec<String>,
    /// Whether a mass deletion may go ahead.
    pub consent: bool,
    #[serde(default)]
    pub rules: GivenRules,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    /// The index is not known to equal the tables, and why.
    NotEqual(String),
    /// Nothing was changed. The text says what would go.
    NeedsConsent(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    Line(String),
    Progress(Progress),
    End(Result<Outcome, String>),
}

/// Where a job's results go.
#[derive(Clone)]
pub struct Report(pub mpsc::Sender<Message>);

impl Report {
    pub async fn line(&self, line: impl Into<String>) -> Result<()> {
        Ok(self.0.send(Message::Line(line.into())).await?)
    }

    /// Dropped if the listener is behind.
    pub fn progress(&self, progress: Progress) {
        let _ = self.0.try_send(Message::Progress(progress));
    }
}

/// Carries out a job that needs the stream.
pub async fn perform(pipeline: &Pipeline, order: &Order, report: &Report) -> Result<Outcome> {
    let chosen = |view: &View| is_chosen(pipeline, &order.tables, view);
    if let Some(name) = unknown_table(pipeline, &order.tables) {
        bail!(Fault::new(format!("{name} is not followed"), "name a table that `status` lists"));
    }
    match &order.job {
        Job::Replay { from } => replay::replay(pipeline, from.parse()?, chosen, report).await,
        Job::Verify(options) => verify::verify(pipeline, options, order.consent, chosen, report).await,
        Job::Reindex(options) => reindex::reindex(pipeline, options, order.consent, chosen, report).await,
        Job::RetryLetters => letters::retry(pipeline, chosen, report).await,
        Job::DropLetters => letters::drop_live(pipeline, chosen, report).await,
        job => bail!("{job:?} does not use the stream"),
    }
}

/// For `run --until-caught-up`.
pub async fn catch_up(pipeline: &Pipeline, report: &Report) -> Result<Outcome> {
    let totals = Totals::from_zero();
    let letters = progress::of_writes(pipeline, report, pipeline.barrier.make_searchable(View::is_live)).await?;
    report.line(totals.summary(pipeline, "caught up", 0)).await?;
    Ok(unless_letters(letters))
}

pub async fn wait(pipeline: &Pipeline, tables: &[String], rows: Option<&Rows>) -> Waited {
    // A wildcard's newest table may still be on its way through the log.
    let chosen = |view: &View| is_chosen(pipeline, tables, view);
    let searchable = match rows {
        Some(rows) => pipeline.barrier.make_rows_searchable(chosen, rows).await,
        None => pipeline.barrier.make_searchable(chosen).await,
    };
    match (unknown_table(pipeline, tables), searchable) {
        (Some(name), _) => Waited::UnknownTable(name.clone()),
        (None, Ok(0)) => Waited::Searchable,
        (None, Ok(letters)) => Waited::DeadLetters(letters as u64),
        (None, Err(error)) => Waited::Unavailable(describe(&error)),
    }
}

pub fn outcome_of_wait(waited: Waited) -> Result<Outcome> {
    Ok(match waited {
        Waited::Searchable => Outcome::Done,
        Waited::TimedOut => Outcome::NotEqual("timed out; `status` says what is slow".into()),
        Waited::DeadLetters(letters) => unless_letters(letters as usize),
        Waited::UnknownTable(name) => {
            bail!(Fault::new(format!("{name} is not followed"), "name a table that `status` lists"))
        }
        Waited::Unavailable(why) => bail!(why),
    })
}

fn is_chosen(pipeline: &Pipeline, tables: &[String], view: &View) -> bool {
    view.is_live() && (tables.is_empty() || tables.iter().any(|name| pipeline.rules.names(name, view.table())))
}

fn unknown_table<'a>(pipeline: &Pipeline, tables: &'a [String]) -> Option<&'a String> {
    let views_of = |name: &String| pipeline.engine.views(|view| pipeline.rules.names(name, view.table()).then_some(()));
    tables.iter().find(|name| !name.contains('*') && views_of(name).is_empty())
}

fn unless_letters(letters: usize) -> Outcome {
    match letters {
        0 => Outcome::Done,
        _ => Outcome::NotEqual(format!("dead letters remain ({letters}); `dead-letters list` shows them")),
    }
}

/// Whether so many of an index's documents would go that a person should agree first.
fn is_mass_deletion(going: u64, documents: u64) -> bool {
    going * 2 > documents || going > (documents / 10).max(100)
}

/// The index patterns that the chosen views feed.
fn patterns_of(pipeline: &Pipeline, chosen: impl Which) -> std::collections::BTreeSet<String> {
    pipeline.engine.views(|view| chosen(view).then(|| view.index().to_owned())).into_iter().collect()
}
