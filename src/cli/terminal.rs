//! Logs, the progress bar and the confirmation prompt.

mod log_writer;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::sync::{LazyLock, OnceLock};

use anyhow::{Result, anyhow};
use indicatif::{MultiProgress, ProgressBar, ProgressState, ProgressStyle};
use tokio::sync::mpsc;
use tracing_subscriber::EnvFilter;

use crate::config::LogFormat;
use crate::jobs::{Message, Outcome, Progress, Report};
use log_writer::LogWriter;
pub use log_writer::flush_logs;

/// Draws only on a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
static FORMAT: OnceLock<LogFormat> = OnceLock::new();

pub fn start_logging(format: LogFormat) {
    let filter = EnvFilter::try_from_env("BINLOG2ES_LOG").unwrap_or_else(|_| "binlog2es=info".into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(|| LogWriter);
    match FORMAT.get_or_init(|| format) {
        LogFormat::Text => logs.with_ansi(io::stderr().is_terminal()).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
}

pub fn fail(status: u8, why: &str) -> ExitCode {
    match FORMAT.get() {
        Some(LogFormat::Json) => tracing::error!("{why}"),
        _ => drop(LogWriter.write_all(format!("binlog2es: {why}\n").as_bytes())),
    }
    status.into()
}

/// Asks the user to confirm. Returns false without asking if standard input is not a terminal.
pub fn agrees(what: &str) -> bool {
    let mut answer = String::new();
    io::stdin().is_terminal()
        && write!(io::stderr(), "{what}. Go ahead? [y/N] ").is_ok()
        && io::stdin().read_line(&mut answer).is_ok()
        && ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())
}

/// Shows a job's messages.
#[derive(Default)]
pub struct Screen {
    bar: Option<ProgressBar>,
}

impl Screen {
    /// Returns the outcome with the last message.
    pub fn show(&mut self, message: Message) -> Result<Option<Outcome>> {
        match message {
            Message::Line(line) => {
                self.clear();
                writeln!(io::stdout(), "{line}")?;
            }
            Message::Progress(progress) => self.draw(progress)?,
            Message::End(outcome) => return outcome.map(Some).map_err(|error| anyhow!(error)),
        }
        Ok(None)
    }

    fn draw(&mut self, Progress { unit, done, total }: Progress) -> Result<()> {
        if self.bar.as_ref().is_none_or(|bar| bar.prefix() != unit) {
            self.clear();
            let rate = |state: &ProgressState, out: &mut dyn std::fmt::Write| {
                let _ = write!(out, "{}", indicatif::HumanCount(state.per_sec() as u64));
            };
            let style =
                ProgressStyle::with_template("{wide_bar} {human_pos} of {human_len} {prefix}, {rate}/s, {eta} left")?;
            self.bar =
                Some(BARS.add(ProgressBar::new(total).with_style(style.with_key("rate", rate)).with_prefix(unit)));
        }
        self.bar.iter().for_each(|bar| bar.update(|state| (state.set_len(total), state.set_pos(done)).1));
        Ok(())
    }

    fn clear(&mut self) {
        if let Some(bar) = self.bar.take() {
            bar.finish_and_clear();
            BARS.remove(&bar);
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        self.clear();
    }
}

/// Runs a job in this process, showing what it reports.
pub async fn showing<F: Future<Output = Result<Outcome>>>(job: impl FnOnce(Report) -> F) -> Result<Outcome> {
    let (sender, mut messages) = mpsc::channel(256);
    let show = async move {
        let mut screen = Screen::default();
        while let Some(message) = messages.recv().await {
            screen.show(message)?;
        }
        anyhow::Ok(())
    };
    let (outcome, shown) = tokio::join!(job(Report(sender)), show);
    shown.and(outcome)
}
