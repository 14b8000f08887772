//! Times the real binary on real servers, and prints each figure beside the index's own limit.
//!
//!     cargo bench --bench workloads -- [NAME]... [--size BILLS] [--rounds N]

mod behind;
mod latency;
mod limit;
mod report;
mod throughput;
mod trial;
mod workloads;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;

use clap::Parser;
use wildmatch::WildMatch;

use report::Report;
use test_support::{Cluster, MySqlServer, OpenSearchOptions, setting};
use trial::Trial;
use workloads::Measure;

#[derive(Parser)]
struct Arguments {
    /// Run only the workloads with these names; `*` is a wildcard
    names: Vec<String>,
    /// Bills in the billing workloads, which is the rows in each of two tables. The others scale with it
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u64).range(200..))]
    size: u64,
    /// Each line is that of the middle round. The first on a new kind of work also pays for the JVM's compiling
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Print the workloads, and run none
    #[arg(long)]
    list: bool,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    let Arguments { names, size, rounds, list, .. } = Arguments::parse();
    let mut chosen = workloads::all(size);
    chosen.retain(|workload| names.is_empty() || names.iter().any(|name| WildMatch::new(name).matches(workload.name)));
    if chosen.is_empty() {
        eprintln!("No workload has such a name. Remedy: see --list");
        return ExitCode::from(2);
    }
    if list {
        chosen.iter().for_each(|workload| println!("{:20}{}", workload.name, workload.about));
        return ExitCode::SUCCESS;
    }

    // Loading a workload is not what is measured, so it need not be durable.
    let mysql = MySqlServer::with(&[
        "--sync-binlog=0",
        "--innodb-flush-log-at-trx-commit=2",
        "--innodb-buffer-pool-size=1G",
        "--innodb-redo-log-capacity=1G",
        "--net-write-timeout=3600",
    ]);
    let given = setting(test_support::shared::ES_URL).map(|url| Cluster::at(&url));
    let node = given.is_none().then(|| OpenSearchOptions::default().full_speed().start());
    let cluster = given.as_ref().or(node.as_deref()).unwrap();
    eprintln!("Warming up the index");
    throughput::warm_up(&Trial::prepare(&workloads::warm_up(size), &mysql, cluster));

    let mut report = Report::start(size);
    let mut exit = ExitCode::SUCCESS;
    for workload in &chosen {
        let round = |_| {
            mysql.purge_binlogs();
            let trial = Trial::prepare(workload, &mysql, cluster);
            match workload.measure {
                Measure::Backlog => throughput::backlog(&trial),
                Measure::Copy => throughput::copy_and_verify(&trial),
                Measure::Steady { per_second, commits } => latency::steady(&trial, per_second, commits),
                Measure::Wait { rounds } => latency::wait(&trial, rounds),
                Measure::EditBehindBacklog => behind::edit(&trial),
                Measure::WaitBehindBacklog => behind::wait_where(&trial),
            }
        };
        match catch_unwind(AssertUnwindSafe(|| report::middle((0..rounds).map(round).collect()))) {
            Ok(lines) => lines.into_iter().for_each(|line| report.print(line, workload.baseline)),
            Err(_) => {
                println!("{:20}FAILED", workload.name);
                exit = ExitCode::FAILURE;
            }
        }
    }
    exit
}
