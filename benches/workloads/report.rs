//! The printed table.

use std::collections::HashMap;
use std::time::Duration;

use test_support::usage::Usage;

pub enum Line {
    Rate(Rate),
    Latency(Latency),
}

pub struct Rate {
    pub name: &'static str,
    pub changes: u64,
    pub elapsed: Duration,
    /// The index's own time for the same result.
    pub limit: Option<Duration>,
    pub writes_a_key: Option<f64>,
    pub usage: Usage,
    pub mysql_cpu: Option<Duration>,
    pub note: String,
}

pub struct Latency {
    pub name: &'static str,
    pub samples: Vec<Duration>,
    /// The index's own times for one document.
    pub limit: Vec<Duration>,
    pub note: String,
}

/// Of each line, the median round's. A rate is ranked by its share of the limit that was timed beside it.
pub fn middle(rounds: Vec<Vec<Line>>) -> Vec<Line> {
    let cost = |line: &Line| match line {
        Line::Rate(rate) => rate.elapsed.div_duration_f64(rate.limit.unwrap_or(Duration::from_secs(1))),
        Line::Latency(latency) => latency.samples.iter().sum::<Duration>().as_secs_f64(),
    };
    let mut rounds: Vec<_> = rounds.into_iter().map(Vec::into_iter).collect();
    std::iter::from_fn(|| {
        let mut lines: Vec<_> = rounds.iter_mut().map(Iterator::next).collect::<Option<_>>()?;
        lines.sort_by(|a, b| cost(a).total_cmp(&cost(b)));
        Some(lines.swap_remove(lines.len() / 2))
    })
    .collect()
}

#[derive(Default)]
pub struct Report {
    rates: HashMap<&'static str, f64>,
    heading: Option<[&'static str; 8]>,
}

const RATES: [&str; 8] =
    ["changes", "changes/s", "index limit", "of limit", "writes/key", "CPU µs", "MySQL µs", "peak MiB"];
const LATENCIES: [&str; 8] = ["samples", "median ms", "99% ms", "worst ms", "index median", "index 99%", "", ""];

impl Report {
    pub fn start(size: u64) -> Self {
        println!("{size} bills, {} cores", std::thread::available_parallelism().unwrap());
        Self::default()
    }

    pub fn print(&mut self, line: Line, baseline: Option<&str>) {
        match line {
            Line::Rate(rate) => self.print_rate(rate, baseline),
            Line::Latency(Latency { name, mut samples, mut limit, note }) => {
                samples.sort();
                limit.sort();
                let ms = |sorted: &[Duration], percent: usize| {
                    format!("{:.1}", sorted[(sorted.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e3)
                };
                let ([median, high, worst], count) = ([50, 99, 100].map(|at| ms(&samples, at)), samples.len());
                let cells = [
                    count.to_string(),
                    median,
                    high,
                    worst,
                    ms(&limit, 50),
                    ms(&limit, 99),
                    String::new(),
                    String::new(),
                ];
                self.print_under(LATENCIES, name, cells, &note);
            }
        }
    }

    fn print_rate(&mut self, line: Rate, baseline: Option<&str>) {
        let per_second = |elapsed: Duration| line.changes as f64 / elapsed.as_secs_f64();
        let micros_a_change = |cpu: Duration| format!("{:.2}", cpu.as_secs_f64() * 1e6 / line.changes as f64);
        let (rate, limit) = (per_second(line.elapsed), line.limit.map(per_second));
        let cells = [
            Some(line.changes.to_string()),
            Some(format!("{rate:.0}")),
            limit.map(|limit| format!("{limit:.0}")),
            limit.map(|limit| format!("{:.0}%", 100.0 * rate / limit)),
            line.writes_a_key.map(|writes| format!("{writes:.2}")),
            Some(micros_a_change(line.usage.cpu)),
            line.mysql_cpu.map(micros_a_change),
            Some(format!("{:.0}", line.usage.peak_mib)),
        ];
        let share = baseline.and_then(|name| Some(format!("{:.0}% of {name}", 100.0 * rate / self.rates.get(name)?)));
        let notes: Vec<_> = share.into_iter().chain([line.note]).filter(|note| !note.is_empty()).collect();
        self.rates.insert(line.name, rate);
        self.print_under(RATES, line.name, cells.map(|cell| cell.unwrap_or("-".into())), &notes.join("; "));
    }

    fn print_under(&mut self, heading: [&'static str; 8], name: &str, cells: [String; 8], note: &str) {
        let row = |name: &str, cells: [String; 8], note: &str| {
            // Two spaces always part the columns, even where a cell is wider than its heading.
            let pad = |(cell, title): (&String, &str)| format!("  {cell:>0$}", title.chars().count().max(9));
            let cells: String = cells.iter().zip(heading).map(pad).collect();
            println!("{}", format!("{name:18}{}  {note}", cells.trim_end()).trim_end());
        };
        if self.heading.replace(heading) != Some(heading) {
            println!();
            row("workload", heading.map(String::from), "");
        }
        row(name, cells, note);
    }
}
