//! Gets a job done: by the process that is running on the state directory, or else by this one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tokio::net::UnixStream;

use super::run::{interrupted, show_status};
use super::{control, terminal};
use crate::config::Settings;
use crate::fault::Fault;
use crate::jobs::{self, Job, Order, Outcome, letters, status};
use crate::monitor::Monitor;
use crate::observe::{Status, Waited};
use crate::runtime::{Mode, Running};
use crate::state::Store;

/// A short command may have the directory for a moment, and a process that is starting listens a moment later.
const PATIENCE: Duration = Duration::from_secs(5);
const LOOK_EVERY: Duration = Duration::from_millis(20);

pub enum Holder {
    Us(Arc<Store>),
    Running(UnixStream),
}

pub async fn find_holder(settings: &Settings) -> Result<Holder> {
    let started = Instant::now();
    loop {
        if let Some(stream) = control::connect(&settings.state).await? {
            return Ok(Holder::Running(stream));
        } else if let Some(store) = Store::open(&settings.state)? {
            return Ok(Holder::Us(Arc::new(store)));
        } else if started.elapsed() > PATIENCE {
            bail!(in_use(settings));
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

/// Leaves the directory alone, so as not to get in the way of a process that is just starting.
async fn running_process(settings: &Settings) -> Result<UnixStream> {
    let started = Instant::now();
    while started.elapsed() < PATIENCE / 2 {
        if let Some(stream) = control::connect(&settings.state).await? {
            return Ok(stream);
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
    let cause = format!("no binlog2es is running on the state directory {}", settings.state.display());
    bail!(Fault::new(cause, "start `binlog2es run`, or give its --state"))
}

pub fn in_use(settings: &Settings) -> Fault {
    let cause = format!("another binlog2es is using the state directory {}", settings.state.display());
    Fault::new(cause, "let it finish or stop it, or give another --state")
}

pub async fn submit(settings: &Arc<Settings>, order: &Order) -> Result<Outcome> {
    if let Job::Wait { timeout, .. } = order.job {
        // The process answers in time itself, unless it is frozen.
        let answer = control::order(running_process(settings).await?, order);
        let answer = tokio::time::timeout(timeout.saturating_add(Duration::from_secs(1)), answer).await;
        return answer.unwrap_or_else(|_| jobs::outcome_of_wait(Waited::TimedOut));
    }
    // An empty answer would be taken for an all-clear.
    let reads_the_store =
        matches!(order.job, Job::Status { .. } | Job::ListLetters { .. } | Job::RetryLetters | Job::DropLetters);
    if reads_the_store && !Store::exists(&settings.state) {
        let cause = format!("there is no store in {}", settings.state.display());
        bail!(Fault::new(cause, "give the --state of `binlog2es run`"));
    }
    match find_holder(settings).await? {
        Holder::Running(stream) => control::order(stream, order).await,
        Holder::Us(store) => alone(settings, &store, order).await,
    }
}

async fn alone(settings: &Arc<Settings>, store: &Arc<Store>, order: &Order) -> Result<Outcome> {
    let tables = &order.tables;
    let mode = match order.job {
        Job::Status { json } => {
            let status = Status::stopped(status::stopped_sample(settings, store).await?);
            return terminal::showing(|report| async move { show_status(&status, json, &report).await }).await;
        }
        Job::ListLetters { json } => {
            return terminal::showing(|report| async move {
                letters::list(letters::stored(store)?, tables, json, &report).await
            })
            .await;
        }
        Job::DropLetters => {
            return terminal::showing(|report| async move { letters::drop_stored(store, tables, &report).await }).await;
        }
        Job::Verify(ref options) if !options.repair => Mode::Inspect,
        Job::Reindex(_) => Mode::Rebuild,
        _ => Mode::Repair,
    };
    let mut running = Running::start(settings, store, &mode, &Monitor::default(), &|| {}).await?;
    let pipeline = running.pipeline.clone();
    let outcome = tokio::select! {
        outcome = terminal::showing(|report| async move { jobs::perform(&pipeline, order, &report).await }) => outcome,
        failure = running.failure() => Err(failure),
        signal = interrupted() => signal.and(Err(Fault::new("interrupted", "give the command again").into())),
    };
    let stopped = running.stop().await;
    outcome.and_then(|outcome| stopped.map(|()| outcome))
}
