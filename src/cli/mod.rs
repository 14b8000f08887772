//! The command line. Results go to standard output, logs and progress to standard error.

mod client;
mod control;
mod run;
mod terminal;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::backfill::Rows;
use crate::config::{Options, Settings, without_secrets};
use crate::document::Scope;
use crate::fault::{Fault, describe};
use crate::jobs::{self, Job, Order, Outcome, ReindexOptions, VerifyOptions};
use crate::schema::GivenRules;
use crate::source::position::Start;

const EXAMPLES: &str = "\
Examples:
  export BINLOG2ES_MYSQL=mysql://binlog2es:PASSWORD@db:3306/billing BINLOG2ES_ES=http://search:9200
  binlog2es check                               find what would stop it, with the remedies
  binlog2es run --http 127.0.0.1:9630           copy the tables, then follow them
  binlog2es wait --timeout 10s                  return once all that is committed is searchable
  binlog2es replay --from 2026-12-01T00:00:00Z  apply the log again from then
  binlog2es verify --repair                     compare every row with its document, and mend

A POSITION is binlog.000042:1337, a GTID set, or an RFC 3339 time.
Exit status: 0 success; 1 the index is not known to equal the tables; 2 any other failure.";

#[derive(Parser)]
#[command(version, about, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Command {
    /// Follow the binlog and keep the indices equal to the tables
    Run {
        /// Start here instead of copying the existing rows. Ignored once there is a checkpoint
        #[arg(long, value_name = "POSITION")]
        from: Option<String>,
        /// Exit once all that was committed before the start is searchable
        #[arg(long)]
        until_caught_up: bool,
    },
    /// Apply the binlog again from a position up to the present
    Replay {
        /// Where to start
        #[arg(long, value_name = "POSITION")]
        from: String,
    },
    /// Return once all that is committed is searchable
    Wait {
        /// Exit 1 after this long
        #[arg(long, default_value = "30s", value_parser = humantime::parse_duration)]
        timeout: Duration,
        /// Wait only for the rows and documents that meet this SQL condition. It needs one --table
        #[arg(long = "where", value_name = "CONDITION")]
        condition: Option<String>,
    },
    /// List missing, differing and extra documents
    Verify {
        #[command(flatten)]
        options: VerifyOptions,
        /// Do not ask before deleting many documents
        #[arg(long)]
        yes: bool,
    },
    /// Rebuild into a new index and swap it in
    Reindex {
        #[command(flatten)]
        options: ReindexOptions,
        /// Do not ask if the new index has far fewer documents
        #[arg(long)]
        yes: bool,
    },
    /// Show the checkpoint, the lag and the bottleneck
    Status {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Test settings, grants, tables and mappings, and print the remedy for each fault
    Check,
    /// Rows that the index refused
    #[command(subcommand)]
    DeadLetters(Letters),
    #[command(hide = true)]
    Completions { shell: clap_complete::Shell },
    #[command(hide = true)]
    Man,
}

#[derive(Subcommand)]
enum Letters {
    /// Show each with its key, reason and position
    List {
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Read the rows from MySQL again and write them
    Retry,
    /// Forget them, leaving their documents as they are
    Drop,
}

pub fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| without_secrets(error).exit());
    let status = match execute(cli) {
        Ok(Outcome::Done) => ExitCode::SUCCESS,
        Ok(Outcome::NotEqual(why)) => terminal::fail(1, &why),
        Ok(Outcome::NeedsConsent(why)) => terminal::fail(1, &format!("{why}. If that is right, repeat with --yes")),
        Err(error) => terminal::fail(2, &describe(&error)),
    };
    terminal::flush_logs();
    status
}

fn execute(Cli { command, options }: Cli) -> Result<Outcome> {
    let mut text = Vec::new();
    match command {
        Command::Completions { shell } => clap_complete::generate(shell, &mut Cli::command(), "binlog2es", &mut text),
        Command::Man => clap_mangen::Man::new(Cli::command()).render(&mut text)?,
        command => {
            let settings = Arc::new(options.resolve()?);
            terminal::start_logging(settings.log_format);
            let runtime = tokio::runtime::Runtime::new()?;
            let outcome = runtime.block_on(async { tokio::spawn(dispatch(command, settings)).await? });
            // The reader's thread may be waiting for a heartbeat, and has nothing to finish. Shutting the runtime down
            // would either wait for it or make its timer panic.
            std::mem::forget(runtime);
            return outcome;
        }
    }
    Ok(std::io::stdout().write_all(&text).map(|()| Outcome::Done)?)
}

async fn dispatch(command: Command, settings: Arc<Settings>) -> Result<Outcome> {
    let (job, consent) = match command {
        Command::Run { from, until_caught_up } => {
            return run::run(settings, from.map(|from| from.parse()).transpose()?, until_caught_up).await;
        }
        Command::Check | Command::Completions { .. } | Command::Man => return check(&settings).await,
        Command::Replay { from } => (from.parse::<Start>().map(|_| Job::Replay { from })?, false),
        Command::Wait { timeout, condition } => {
            check_condition(condition.as_deref(), &settings)?;
            (Job::Wait { timeout, rows: condition.map(Rows::Where) }, false)
        }
        Command::Verify { options, yes } => {
            check_condition(options.condition.as_deref(), &settings)?;
            (Job::Verify(options), yes)
        }
        Command::Reindex { options, yes } => (Job::Reindex(options), yes),
        Command::Status { json } => (Job::Status { json }, false),
        Command::DeadLetters(Letters::List { json }) => (Job::ListLetters { json }, false),
        Command::DeadLetters(Letters::Retry) => (Job::RetryLetters, false),
        Command::DeadLetters(Letters::Drop) => (Job::DropLetters, false),
    };
    let mut order = Order { job, tables: settings.tables.clone(), consent, rules: GivenRules::of(&settings) };
    loop {
        match client::submit(&settings, &order).await? {
            Outcome::NeedsConsent(what) if terminal::agrees(&what) => order.consent = true,
            outcome => return Ok(outcome),
        }
    }
}

fn check_condition(condition: Option<&str>, settings: &Settings) -> Result<(), Fault> {
    if condition.is_some() && settings.tables.len() != 1 {
        return Err(Fault::new("--where is about the rows of one table", "name that table with one --table"));
    }
    condition.map_or(Ok(()), Scope::check)
}

async fn check(settings: &Settings) -> Result<Outcome> {
    let jobs::check::Findings { faults, warnings, tables } = jobs::check::check(settings).await;
    let mut out = std::io::stdout().lock();
    faults.iter().try_for_each(|fault| writeln!(out, "fault: {fault}"))?;
    warnings.iter().try_for_each(|warning| writeln!(out, "warning: {warning}"))?;
    let summary = format!("tables {tables}, faults {}, warnings {}", faults.len(), warnings.len());
    anyhow::ensure!(faults.is_empty(), "not ready: {summary}");
    writeln!(out, "ready: {summary}")?;
    Ok(Outcome::Done)
}
