//! Samples the pipeline, keeps five minutes of history, and logs the lag alarm.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::{Instant, MissedTickBehavior};

use super::sample::{Interval, Sample};
use super::status::{Rates, Status};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// Rates are averaged over this many samples: enough to cover several requests, and few enough to show changes soon.
const RATE_SAMPLES: usize = 5;
const CHART_POINTS: usize = 300;
/// A lag just below the threshold clears the alarm only after this many samples in a row.
const RECOVERY_SAMPLES: u32 = 10;
/// No alarm is logged this soon after a start. The reader has mostly been connecting, so it would wrongly name MySQL.
const WARM_UP: Duration = Duration::from_secs(4);

pub struct Observer {
    sample: Box<dyn Fn() -> Sample + Send + Sync>,
    lag_alarm: Duration,
    recent: Mutex<VecDeque<(Instant, Arc<Sample>)>>,
    chart: Mutex<VecDeque<ChartPoint>>,
}

/// One second of the page's charts.
#[derive(Clone, Copy, Serialize)]
pub(super) struct ChartPoint {
    lag_seconds: f64,
    read: f64,
    written: f64,
}

impl Observer {
    /// `sample` is called once a second and for each request, on the runtime's threads, so it must not block.
    pub fn new(sample: impl Fn() -> Sample + Send + Sync + 'static, lag_alarm: Duration) -> Arc<Self> {
        Arc::new(Self { sample: Box::new(sample), lag_alarm, recent: Mutex::default(), chart: Mutex::default() })
    }

    /// Takes a sample each second, and logs when the alarm is raised or cleared. Never returns.
    pub async fn watch(self: Arc<Self>) {
        let mut ticks = tokio::time::interval(SAMPLE_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut alarm = Alarm::default();
        loop {
            ticks.tick().await;
            let status = self.status();
            push_bounded(&mut self.recent.lock(), (Instant::now(), Arc::new(status.sample.clone())), RATE_SAMPLES);
            let Rates { changes_read, rows_copied, documents_written, .. } = status.per_second;
            let lag_seconds = status.sample.lag_seconds;
            let point = ChartPoint { lag_seconds, read: changes_read + rows_copied, written: documents_written };
            push_bounded(&mut self.chart.lock(), point, CHART_POINTS);

            let limit = humantime::format_duration(self.lag_alarm);
            match alarm.update(&status.sample, self.lag_alarm.as_secs_f64()) {
                Some(AlarmChange::Raised) => tracing::warn!(
                    lag_seconds,
                    bottleneck = status.bottleneck.name(),
                    "The lag is past the alarm of {limit}. {} {}",
                    status.evidence,
                    status.next_step
                ),
                Some(AlarmChange::Cleared) => tracing::info!(lag_seconds, "The lag has recovered to under {limit}"),
                None => {}
            }
        }
    }

    /// The status from a new sample, with rates over the last few seconds.
    pub fn status(&self) -> Status {
        let later = &(self.sample)();
        let oldest = self.recent.lock().front().cloned();
        let (length, earlier) = oldest.as_ref().map_or((Duration::ZERO, later), |(at, sample)| (at.elapsed(), sample));
        Status::over(Interval { earlier, later, length }, self.lag_alarm)
    }

    pub(super) fn chart(&self) -> VecDeque<ChartPoint> {
        self.chart.lock().clone()
    }
}

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, capacity: usize) {
    if queue.len() == capacity {
        queue.pop_front();
    }
    queue.push_back(item);
}

#[derive(Debug, PartialEq)]
enum AlarmChange {
    Raised,
    Cleared,
}

/// Has hysteresis, so a lag that keeps crossing the threshold is logged as one incident.
#[derive(Default)]
struct Alarm {
    is_raised: bool,
    samples_below_threshold: u32,
}

impl Alarm {
    fn update(&mut self, now: &Sample, threshold: f64) -> Option<AlarmChange> {
        if now.reader_waiting + now.reader_working + now.reader_blocked < WARM_UP {
            return None;
        }
        let lag = now.lag_seconds;
        if lag > threshold {
            self.samples_below_threshold = 0;
            return (!std::mem::replace(&mut self.is_raised, true)).then_some(AlarmChange::Raised);
        }
        self.samples_below_threshold = self.samples_below_threshold.saturating_add(1);
        let has_recovered = lag <= threshold / 2.0 || self.samples_below_threshold >= RECOVERY_SAMPLES;
        (has_recovered && std::mem::take(&mut self.is_raised)).then_some(AlarmChange::Cleared)
    }
}

#[cfg(test)]
mod tests {
    use super::super::sample::{Counts, Role};
    use super::*;

    #[test]
    fn one_incident_is_one_warning_and_one_recovery() {
        let changes = |lags: &[f64]| {
            let mut alarm = Alarm::default();
            let sample = |&lag_seconds| Sample { lag_seconds, reader_waiting: WARM_UP, ..Sample::default() };
            lags.iter().filter_map(|lag| alarm.update(&sample(lag), 60.0)).collect::<Vec<_>>()
        };
        assert_eq!(
            changes(&[0.0, 61.0, 59.0, 62.0, 58.0, 90.0, 10.0, 0.0]),
            [AlarmChange::Raised, AlarmChange::Cleared]
        );
        assert_eq!(changes(&[[61.0].as_slice(), &[50.0; 20]].concat()), [AlarmChange::Raised, AlarmChange::Cleared]);
    }

    #[test]
    fn the_alarm_waits_for_the_warm_up() {
        let (mut alarm, behind) = (Alarm::default(), Sample { lag_seconds: 600.0, ..Sample::default() });
        assert_eq!(alarm.update(&Sample { reader_waiting: SAMPLE_INTERVAL, ..behind.clone() }, 60.0), None);
        assert_eq!(alarm.update(&Sample { reader_blocked: WARM_UP, ..behind }, 60.0), Some(AlarmChange::Raised));
    }

    #[tokio::test(start_paused = true)]
    async fn rates_use_only_recent_samples_and_history_is_bounded() {
        let start = Instant::now();
        let changes = move || start.elapsed().as_secs().saturating_sub(390) * 100;
        let counts = move || Counts { changes_read: changes(), ..Counts::default() };
        let sample = move || Sample { role: Role::Active, counts: counts(), ..Sample::default() };
        let observer = Observer::new(sample, Duration::from_secs(60));
        assert_eq!(observer.status().per_second.changes_read, 0.0);
        tokio::spawn(observer.clone().watch());
        tokio::time::sleep(Duration::from_secs(400)).await;
        assert_eq!(observer.status().per_second.changes_read, 100.0);
        assert_eq!(observer.chart().len(), CHART_POINTS);
    }
}
