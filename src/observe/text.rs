//! The status as a terminal shows it.

use std::fmt::{self, Display, Formatter};

use indicatif::{HumanBytes, HumanCount};

use super::sample::{Counts, Sample, TableSample};
use super::status::Status;

impl Display for Status {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let summary_lines =
            self.summary_lines().into_iter().map(|(label, value)| format!("{label:<14}{}", printable(&value)));
        f.write_str(&summary_lines.collect::<Vec<_>>().join("\n"))?;
        let tables = self.sample.tables.iter().map(table_row);
        write_table(f, ["TABLE", "INDEX", "WAITING", "WRITTEN", "DEAD", "STATE"], tables.collect())
    }
}

impl Status {
    fn summary_lines(&self) -> Vec<(&'static str, String)> {
        let now = &self.sample;
        let role = now.role.name();
        let state = match &self.alarm {
            _ if !self.running => role.to_owned(),
            Some(alarm) => format!("{role}, UNHEALTHY: {alarm}"),
            None => format!("{role}, healthy"),
        };
        let mut summary_lines =
            vec![("State", state), ("Checkpoint", now.checkpoint.clone().unwrap_or("none yet".into()))];
        summary_lines
            .extend(now.gtids.iter().filter(|set| !set.is_empty()).map(|set| ("GTIDs", set.replace('\n', ""))));
        if self.running || now.lag_bytes > 0 {
            let drain = match self.drain_seconds {
                Some(seconds) if seconds > 0.0 => format!(", drains in {}", format_seconds(seconds)),
                None if self.running && now.lag_seconds > 0.0 => ", not draining".to_owned(),
                _ => String::new(),
            };
            summary_lines
                .push(("Lag", format!("{}, {}{drain}", format_seconds(now.lag_seconds), HumanBytes(now.lag_bytes))));
        }
        summary_lines.extend(now.live_delay_seconds.map(|delay| ("Live delay", format_seconds(delay))));
        if let Some(margin) = self.purge_margin_seconds {
            let older = now.logs_before_checkpoint.map(|files| format!("; older files on the server: {files}"));
            summary_lines.push(("Purge margin", format!("{}{}", format_seconds(margin), older.unwrap_or_default())));
        }
        summary_lines.push(("Bottleneck", format!("{}. {}", self.bottleneck.name(), self.evidence)));
        summary_lines.push(("Next step", self.next_step.into()));
        if self.running {
            let total_and_rate =
                |total, what, rate: f64| format!("{} {what}, {}/s", HumanCount(total), HumanCount(rate.round() as u64));
            let (queued, limit) = (HumanBytes(now.queue_bytes), HumanBytes(now.memory_limit));
            let (Sample { in_flight, concurrency, counts, .. }, per_second) = (now, self.per_second);
            let Counts { refusals, failed_requests, .. } = counts;
            summary_lines.extend([
                ("Read", total_and_rate(counts.changes_read, "changes", per_second.changes_read)),
                ("Copied", total_and_rate(counts.rows_copied, "rows", per_second.rows_copied)),
                ("Written", total_and_rate(counts.documents_written, "documents", per_second.documents_written)),
                ("Saved", total_and_rate(counts.writes_saved, "superseded writes", per_second.writes_saved)),
                ("Queue", format!("{} changes, {queued} of {limit}", HumanCount(now.waiting))),
                (
                    "Requests",
                    format!("{in_flight} of {concurrency} in flight, {refusals} refused, {failed_requests} failed"),
                ),
            ]);
        }
        let hint = if now.dead_letters > 0 { "; see `binlog2es dead-letters list`" } else { "" };
        summary_lines.push(("Dead letters", format!("{}{hint}", HumanCount(now.dead_letters))));
        summary_lines
    }
}

fn table_row(table: &TableSample) -> [String; 6] {
    let state = match (&table.paused, table.copy) {
        (Some(reason), _) => format!("paused: {reason}"),
        (None, Some(copy)) => {
            format!(
                "copying: {} of about {} rows",
                HumanCount(copy.rows),
                HumanCount(copy.estimated_rows.max(copy.rows))
            )
        }
        (None, None) => "followed".to_owned(),
    };
    let [waiting, written, dead] =
        [table.waiting, table.written, table.dead_letters].map(|n| HumanCount(n).to_string());
    [printable(&table.table), printable(&table.index), waiting, written, dead, printable(&state)]
}

fn write_table(f: &mut Formatter<'_>, heading: [&str; 6], mut rows: Vec<[String; 6]>) -> fmt::Result {
    if rows.is_empty() {
        return Ok(());
    }
    rows.insert(0, heading.map(Into::into));
    let [a, b, c, d, e] = std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    writeln!(f)?;
    rows.iter().try_for_each(|[table, index, waiting, written, dead, state]| {
        write!(f, "\n{table:<a$}  {index:<b$}  {waiting:>c$}  {written:>d$}  {dead:>e$}  {state}")
    })
}

/// Replaces control characters. A table's name may contain a line break or a terminal escape code.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn format_seconds(seconds: f64) -> String {
    match seconds as u64 {
        0..60 => format!("{seconds:.1} s"),
        whole @ 60..3600 => format!("{} min {} s", whole / 60, whole % 60),
        whole @ 3600..86_400 => format!("{} h {} min", whole / 3600, whole % 3600 / 60),
        whole => format!("{} d {} h", whole / 86_400, whole % 86_400 / 3600),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stopped_status_shows_what_the_state_holds() {
        let tables = vec![TableSample {
            table: "db.\u{1b}t".into(),
            index: "t".into(),
            dead_letters: 1200,
            ..Default::default()
        }];
        let sample = Sample { checkpoint: Some("binlog.000042:1337".into()), tables, ..Sample::default() };
        let expected = "\
State         stopped
Checkpoint    binlog.000042:1337
Bottleneck    idle. Nothing is running.
Next step     Start `binlog2es run`.
Dead letters  0

TABLE  INDEX  WAITING  WRITTEN   DEAD  STATE
db. t  t            0        0  1,200  followed";
        assert_eq!(Status::stopped(sample).to_string(), expected);
    }
}
