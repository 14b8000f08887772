//! Runs a steady load while faults strike two binlog2es processes, the servers and the links between them.
//!
//! A reader checks throughout that no document goes back or vanishes, and at intervals every index is compared with
//! MySQL's SELECT.
//!
//!     cargo build && cargo run --example soak -- --duration 30m --seed 1

mod databases;
mod faults;
mod reader;
mod report;
mod rig;
mod tables;
mod writer;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use clap::Parser;
use test_support::{meanwhile, retry};

use faults::FAULTS;
use reader::Reader;
use report::Report;
use rig::Rig;
use writer::Writer;

#[derive(Parser)]
struct Arguments {
    /// Fixes the random choices of writes and faults, though not how the two interleave
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[arg(long, default_value = "30m")]
    duration: humantime::Duration,
    /// Use only the faults whose name contains this text. Repeatable
    #[arg(long, value_name = "TEXT")]
    fault: Vec<String>,
    /// Keep each row in its own table
    #[arg(long)]
    no_moves: bool,
}

/// The limit on anything that must happen. It only ends a soak that is stuck, so it allows for a very slow machine.
const PATIENCE: Duration = Duration::from_secs(600);
const COMPARE_EVERY: Duration = Duration::from_secs(90);

/// Set by a panic on any thread, so that a failed check ends the soak at once.
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

fn main() {
    let Arguments { seed, duration, fault: wanted, no_moves } = Arguments::parse();
    let is_wanted = |name: &str| wanted.is_empty() || wanted.iter().any(|text| name.contains(text));
    let candidates = Vec::from_iter(FAULTS.iter().filter(|fault| is_wanted(fault.name)));
    if candidates.is_empty() {
        eprintln!("No fault matches --fault. The faults are:");
        FAULTS.iter().for_each(|fault| eprintln!("  {}", fault.name));
        std::process::exit(2);
    }
    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        HAS_FAILED.store(true, Ordering::Relaxed);
        print_panic(panic);
    }));

    let (mut rig, mut report, mut random) = (Rig::start(), Report::default(), fastrand::Rng::with_seed(seed));
    let mut writer = Writer::new(rig.databases.for_writer.clone(), &rig.case.name, random.fork(), !no_moves);
    let mut reader = Reader::new(&rig.case);
    println!("seed {seed}\n");
    Report::print_heading();
    let (started, mut compared) = (Instant::now(), Instant::now());
    meanwhile(vec![Box::new(|| writer.write()), Box::new(|| reader.read())], || {
        while started.elapsed() < *duration {
            if compared.elapsed() >= COMPARE_EVERY {
                rig.assert_equal();
                report.add_comparison(started.elapsed());
                compared = Instant::now();
            }
            // Both processes live through the whole second half, so that a leak has time to show.
            let fault = faults::choose(&candidates, &mut random, started.elapsed() >= *duration / 2);
            fault.inject(&mut rig, &mut random);
            let seconds = started.elapsed().as_secs();
            assert!(
                !HAS_FAILED.load(Ordering::Relaxed),
                "failed after {seconds} s; the last fault was: {}",
                fault.name
            );
            report.add_fault(fault, &mut rig);
        }
    });

    // The reader also watches the last catch-up, and sees its result.
    meanwhile(vec![Box::new(|| reader.read())], || rig.assert_equal());
    reader.read();
    report.add_comparison(started.elapsed());
    rig.assert_verified();
    assert!(reader.changes_seen > 0, "the reader saw no change");
    report.print_result(&writer.counts, reader.changes_seen);
}

#[track_caller]
fn await_condition(what: &str, mut condition: impl FnMut() -> bool) {
    retry(PATIENCE, || {
        if condition() {
            return Ok(());
        }
        // Some conditions start a process or query a server.
        std::thread::sleep(Duration::from_millis(200));
        Err(format!("still waiting for {what}"))
    });
}
