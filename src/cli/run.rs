//! `run`: the long-lived process, which also answers the other commands and `--http`.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::FutureExt;
use tokio::net::{TcpListener, UnixListener};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use super::client::{Holder, find_holder, in_use};
use super::{control, terminal};
use crate::backfill::Rows;
use crate::config::Settings;
use crate::fault::{Fault, Side};
use crate::jobs::{self, Job, Order, Outcome, Report, letters};
use crate::monitor::Monitor;
use crate::observe::{self, Observer, Role, Sample, Status, WaitRequest, Waited};
use crate::runtime::{Mode, Pipeline, Running, stored_sample};
use crate::schema::GivenRules;
use crate::sink::lease::Lost;
use crate::source::position::Start;
use crate::state::Store;

#[derive(Clone)]
enum Phase {
    Starting,
    Standby,
    Active(Arc<Pipeline>),
}

/// What answers for the process, whichever phase it is in.
#[derive(Clone)]
struct Front {
    store: Arc<Store>,
    phase: watch::Receiver<Phase>,
    observer: Arc<Observer>,
    rules: GivenRules,
}

pub async fn run(settings: Arc<Settings>, from: Option<Start>, until_caught_up: bool) -> Result<Outcome> {
    settings.mysql().and(settings.cluster())?;
    let mut stop = interrupted().boxed();
    // The first poll installs the handlers.
    if let Some(signal) = (&mut stop).now_or_never() {
        return signal.map(|()| Outcome::Done);
    }
    let Holder::Us(store) = find_holder(&settings).await? else { bail!(in_use(&settings)) };
    // On a full disk the store opens read-only. Fail now, before taking the lease.
    store.write([])?;
    let phase = watch::Sender::new(Phase::Starting);
    let monitor = Monitor::default();
    Front::open(&settings, &store, phase.subscribe(), monitor.clone()).await?;
    let stopped =
        || if until_caught_up { Outcome::NotEqual("stopped before catching up".into()) } else { Outcome::Done };
    let (mode, on_standby) =
        (Mode::Follow { from, stand_by: !until_caught_up }, || drop(phase.send_replace(Phase::Standby)));
    loop {
        let mut running = tokio::select! {
            running = Running::start(&settings, &store, &mode, &monitor, &on_standby) => running?,
            signal = &mut stop => return signal.map(|()| stopped()),
        };
        let pipeline = Arc::new(running.pipeline.clone());
        phase.send_replace(Phase::Active(pipeline.clone()));
        let catch_up = |report| async move { jobs::catch_up(&pipeline, &report).await };
        let outcome = tokio::select! {
            outcome = terminal::showing(catch_up), if until_caught_up => outcome,
            failure = running.failure() => Err(failure),
            signal = &mut stop => signal.map(|()| stopped()),
        };
        let finished = tokio::select! {
            finished = running.stop() => finished,
            // Safe at any moment, like kill -9.
            signal = interrupted() => signal,
        };
        match outcome {
            Err(lost) if lost.is::<Lost>() && !until_caught_up => tracing::warn!("{lost}"),
            outcome => return outcome.and_then(|outcome| finished.map(|()| outcome)),
        }
        phase.send_replace(Phase::Standby);
    }
}

pub async fn interrupted() -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    Ok(())
}

pub async fn show_status(status: &Status, json: bool, report: &Report) -> Result<Outcome> {
    report.line(if json { serde_json::to_string(status)? } else { status.to_string() }).await.map(|()| Outcome::Done)
}

impl Front {
    async fn open(
        settings: &Settings,
        store: &Arc<Store>,
        phase: watch::Receiver<Phase>,
        monitor: Monitor,
    ) -> Result<()> {
        let (sampled_store, sampled_phase) = (store.clone(), phase.clone());
        let sample = move || {
            let phase = sampled_phase.borrow().clone();
            match phase {
                Phase::Active(pipeline) => pipeline.sampler.sample(),
                Phase::Standby => Sample { role: Role::Standby, ..stored_sample(&sampled_store) },
                Phase::Starting => {
                    let (index_problem, starting) =
                        (monitor.problem(Side::Index), "starting: waiting for MySQL and the index to answer");
                    let source_problem = monitor.problem(Side::Source).or(Some(starting.into()));
                    Sample { role: Role::Active, source_problem, index_problem, ..stored_sample(&sampled_store) }
                }
            }
        };
        let front = Self {
            store: store.clone(),
            phase,
            observer: Observer::new(sample, settings.lag_alarm),
            rules: GivenRules::of(settings),
        };
        if let Some(address) = settings.http {
            let listener = TcpListener::bind(address).await;
            let listener = listener
                .map_err(|error| Fault::new(format!("cannot listen on {address}: {error}"), "give another --http"))?;
            tracing::info!("the status page is at http://{}/", listener.local_addr()?);
            let waiting = front.clone();
            let waiter = move |WaitRequest { tables, ids, timeout }| {
                let rows = (!ids.is_empty()).then_some(Rows::Ids(ids));
                waiting.clone().wait(tables, rows, timeout).boxed()
            };
            tokio::spawn(observe::serve(listener, front.observer.clone(), Arc::new(waiter)));
        }
        tokio::spawn(front.observer.clone().watch());
        tokio::spawn(front.listen(control::listen(store.directory())?));
        Ok(())
    }

    async fn listen(self, listener: UnixListener) {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let front = self.clone();
                    tokio::spawn(control::serve(stream, |order, report| front.perform(order, report)));
                }
                // Out of file descriptors, which passes.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn perform(mut self, order: Order, report: Report) -> Result<Outcome> {
        match order.job {
            Job::Status { json } => show_status(&self.observer.status(), json, &report).await,
            Job::ListLetters { json } => {
                let phase = self.phase.borrow().clone();
                let all = match phase {
                    Phase::Active(pipeline) => pipeline.engine.dead_letters(usize::MAX).1,
                    _ => letters::stored(&self.store)?,
                };
                letters::list(all, &order.tables, json, &report).await
            }
            Job::Wait { timeout, rows } => jobs::outcome_of_wait(self.wait(order.tables, rows, timeout).await),
            _ => {
                if !matches!(order.job, Job::DropLetters) {
                    order.rules.require_same(&self.rules)?;
                }
                match self.phase.wait_for(|phase| !matches!(phase, Phase::Starting)).await.map(|phase| phase.clone())? {
                    Phase::Active(pipeline) => jobs::perform(&pipeline, &order, &report).await,
                    _ => bail!(Fault::new(
                        "the process on this state is standing by",
                        "give the command to the active one"
                    )),
                }
            }
        }
    }

    /// A standby may take over within the time.
    async fn wait(mut self, tables: Vec<String>, rows: Option<Rows>, timeout: Duration) -> Waited {
        let searchable = async {
            match self.phase.wait_for(|phase| matches!(phase, Phase::Active(_))).await.map(|phase| phase.clone()) {
                Ok(Phase::Active(pipeline)) => jobs::wait(&pipeline, &tables, rows.as_ref()).await,
                _ => Waited::Unavailable("the process is stopping".into()),
            }
        };
        tokio::time::timeout(timeout, searchable).await.unwrap_or(Waited::TimedOut)
    }
}
