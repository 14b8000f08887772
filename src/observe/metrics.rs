//! One sample as Prometheus metrics.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;

use super::bottleneck::Bottleneck;
use super::sample::{Role, TableSample};
use super::status::Status;

pub(super) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub(super) fn render(status: Status) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("binlog2es");
    registry.register_collector(Box::new(Scrape(status)));
    let mut body = String::new();
    text::encode(&mut body, &registry).map(|()| body)
}

#[derive(Debug)]
struct Scrape(Status);

impl Collector for Scrape {
    #[rustfmt::skip]
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (status, s) = (&self.0, &self.0.sample);
        let mut out = Writer(encoder);

        for (name, help, value) in [
            ("changes_read_total", "Row changes read from the binlog", s.counts.changes_read),
            ("documents_written_total", "Writes that the index acknowledged", s.counts.documents_written),
            ("writes_saved_total", "Changes superseded before they were written", s.counts.writes_saved),
            ("rows_copied_total", "Rows read from the tables themselves", s.counts.rows_copied),
            ("rows_reread_total", "Rows read from the tables by key", s.counts.rows_reread),
            ("read_bytes_total", "Bytes read from the binlog", s.counts.bytes_read),
            ("requests_total", "Bulk requests", s.counts.requests),
            ("refusals_total", "Bulk requests that met status 429, as a whole or in some items", s.counts.refusals),
            ("failed_requests_total", "Bulk requests that failed as a whole", s.counts.failed_requests),
        ] {
            out.single(Counter, name, help, Some(value as f64))?;
        }
        for (name, help, value) in [
            ("healthy", "1 while /health succeeds", Some(status.healthy.into())),
            ("source_failing", "1 while MySQL cannot be read", Some(s.source_problem.is_some().into())),
            ("index_failing", "1 while the last request to the index failed", Some(s.index_problem.is_some().into())),
            ("stale_keys", "Waiting documents whose rows must be read from MySQL", Some(s.stale_keys)),
            ("lag_bytes", "Binlog still to apply", Some(s.lag_bytes)),
            ("logs_before_checkpoint", "Binlog files on the server older than the checkpoint's", s.logs_before_checkpoint),
            ("waiting_changes", "Changes in the queue", Some(s.waiting)),
            ("queue_bytes", "Memory that the queue takes", Some(s.queue_bytes)),
            ("memory_limit_bytes", "Memory that the queue may take", Some(s.memory_limit)),
            ("requests_in_flight", "Bulk requests not answered yet", Some(s.in_flight)),
            ("concurrency", "Bulk requests that may be in flight", Some(s.concurrency)),
            ("request_bytes", "Size of a full bulk request", Some(s.request_bytes)),
            ("dead_letters", "Rows that the index refused", Some(s.dead_letters)),
        ] {
            out.single(Gauge, name, help, value.map(|value: u64| value as f64))?;
        }
        for (name, help, value) in [
            ("lag_seconds", "Age of the oldest commit that is not in the index", Some(s.lag_seconds)),
            ("live_delay_seconds", "The same for changes that are not part of a backlog", s.live_delay_seconds),
            ("lag_alarm_seconds", "The --lag-alarm setting", Some(status.lag_alarm_seconds)),
            ("drain_seconds", "Time to clear the backlog; absent while it is not shrinking", status.drain_seconds),
            ("purge_margin_seconds", "Further lag before the server may purge a needed file", status.purge_margin_seconds),
        ] {
            out.single(Gauge, name, help, value)?;
        }

        let roles = [Role::Active, Role::Standby, Role::Stopped].map(|role| ([("role", role.name())], (role == s.role).into()));
        out.family(Gauge, "role", "1 for the role of this process", roles)?;
        let stages = Bottleneck::ALL.map(|stage| ([("stage", stage.name())], (stage == status.bottleneck).into()));
        out.family(Gauge, "bottleneck", "1 for the stage that limits the pipeline", stages)?;
        let reader = [("waiting", s.reader_waiting), ("working", s.reader_working), ("blocked", s.reader_blocked)];
        let index = [("busy", s.index_busy), ("saturated", s.index_saturated)];
        for (name, help, times) in [
            ("reader_seconds_total", "Time of the binlog reader", reader.as_slice()),
            ("index_seconds_total", "Time with a request open, and with no further request allowed", &index),
        ] {
            out.family(Counter, name, help, times.iter().map(|(state, time)| ([("state", *state)], time.as_secs_f64())))?;
        }

        // During `reindex` a table feeds two indices, and a scraper refuses two series with the same labels.
        let labels = || s.tables.iter().map(|table| [("table", table.table.as_str()), ("index", &table.index)]);
        let mut by_table = |kind, name, help, value: fn(&TableSample) -> Option<u64>| {
            let values = labels().zip(&s.tables).filter_map(|(labels, table)| Some((labels, value(table)? as f64)));
            out.family(kind, name, help, values)
        };
        by_table(Counter, "table_documents_written_total", "Writes that the index acknowledged", |t| Some(t.written))?;
        by_table(Gauge, "table_waiting_changes", "Changes in the queue", |t| Some(t.waiting))?;
        by_table(Gauge, "table_dead_letters", "Rows that the index refused", |t| Some(t.dead_letters))?;
        by_table(Gauge, "table_paused", "1 while the table is paused", |t| Some(t.paused.is_some().into()))?;
        by_table(Gauge, "table_copied_rows", "Rows read by the running copy", |t| Some(t.copy?.rows))?;
        by_table(Gauge, "table_estimated_rows", "Rows that the running copy expects", |t| Some(t.copy?.estimated_rows))
    }
}

/// Writes the classic Prometheus text format, which every scraper and `promtool` read. That format declares a counter
/// with `_total` in its name. So counters use `encode_gauge` too, because `encode_counter` would add a second `_total`.
struct Writer<'a>(DescriptorEncoder<'a>);

impl Writer<'_> {
    /// An unknown value is left out, because 0 would look like a measurement.
    fn single(&mut self, kind: MetricType, name: &str, help: &str, value: Option<f64>) -> fmt::Result {
        let Some(value) = value else { return Ok(()) };
        self.0.encode_descriptor(name, help, None, kind)?.encode_gauge(&value)
    }

    fn family<'v, const N: usize>(
        &mut self,
        kind: MetricType,
        name: &str,
        help: &str,
        values: impl IntoIterator<Item = ([(&'v str, &'v str); N], f64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        values.into_iter().try_for_each(|(labels, value)| family.encode_family(&labels)?.encode_gauge(&value))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::observer::Observer;
    use super::super::sample::{CopyProgress, Counts, Sample};
    use super::*;

    fn scrape() -> String {
        let table = TableSample { table: "db.a\"}\n\\".into(), waiting: 7, ..Default::default() };
        let copying = TableSample { table: "db.b".into(), copy: Some(CopyProgress::default()), ..Default::default() };
        let sample = Sample {
            role: Role::Active,
            counts: Counts { changes_read: 12, ..Counts::default() },
            retention_seconds: Some(3600),
            logs_before_checkpoint: Some(1),
            tables: vec![table, copying],
            ..Sample::default()
        };
        let status = Observer::new(move || sample.clone(), Duration::from_secs(60)).status();
        render(Status { drain_seconds: Some(1.0), ..status }).unwrap()
    }

    #[test]
    fn values_are_reported_and_names_stay_text() {
        let body = scrape();
        for line in [
            "binlog2es_changes_read_total 12.0",
            "binlog2es_role{role=\"active\"} 1.0",
            r#"binlog2es_table_waiting_changes{table="db.a\"}\n\\",index=""} 7.0"#,
        ] {
            assert!(body.lines().any(|found| found == line), "{line} is not in {body}");
        }
    }

    #[test]
    fn a_table_that_is_being_rebuilt_repeats_no_series() {
        let into = |index: &str| TableSample { table: "db.t".into(), index: index.into(), ..Default::default() };
        let sample = Sample { tables: vec![into("t"), into("t (rebuilding)")], ..Sample::default() };
        let body = render(Status::stopped(sample)).unwrap();
        let series: std::collections::BTreeSet<_> = body.lines().collect();
        assert_eq!(series.len(), body.lines().count(), "{body}");
    }

    #[test]
    fn every_metric_in_the_alerts_and_the_dashboard_exists() {
        let body = scrape();
        let exported: Vec<_> = body.lines().filter_map(|line| line.split([' ', '{']).next()).collect();
        for file in [
            include_str!("../../packaging/prometheus-alerts.yml"),
            include_str!("../../packaging/grafana-dashboard.json"),
        ] {
            let words = file.split(|ch: char| !ch.is_ascii_alphanumeric() && ch != '_');
            let named: Vec<_> = words.filter(|word| word.starts_with("binlog2es_")).collect();
            assert!(!named.is_empty());
            named.iter().for_each(|name| assert!(exported.contains(name), "{name} is not exported"));
        }
    }
}
