//! Runs a steady load while faults strike the binary, both servers and the links between them.
//!
//! A reader checks throughout that no document goes back, and the end state is compared with MySQL's SELECT.
//!
//!     cargo build && cargo run --example soak -- --duration 30m --seed 1

mod faults;
mod load;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use clap::Parser;

use faults::Rig;
use load::{ROWS, Reader, Writer};
use test_support::meanwhile;
use test_support::usage::Usage;

#[derive(Parser)]
struct Arguments {
    /// Fixes the order of the writes and of the faults, though not how the two interleave
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[arg(long, default_value = "30m")]
    duration: humantime::Duration,
}

const SAMPLES: u32 = 20;

fn main() {
    let Arguments { seed, duration } = Arguments::parse();
    let duration = Duration::from(duration);
    let mut random = fastrand::Rng::with_seed(seed);
    let mut rig = Rig::start(ROWS);
    let (mut writer, mut reader) = (Writer::new(&rig.ledger, random.fork()), Reader::new(&rig.ledger));
    let mut struck: BTreeMap<&str, u32> = BTreeMap::new();

    println!("seed {seed}\n\n  seconds   faults   uptime  memory MiB  open files  store KiB");
    meanwhile(vec![Box::new(|| writer.write()), Box::new(|| reader.read())], || {
        let (started, mut next_sample) = (Instant::now(), Duration::ZERO);
        while started.elapsed() < duration {
            if started.elapsed() >= next_sample {
                print_sample(&rig, started, struck.values().sum());
                next_sample = started.elapsed() + duration / SAMPLES;
            }
            // One process lives through the whole second half, so that a leak has time to show.
            let fault = faults::choose(&mut random, started.elapsed() < duration / 2);
            rig.suffer(fault, &mut random);
            *struck.entry(fault.name).or_default() += 1;
        }
        print_sample(&rig, started, struck.values().sum());
    });

    println!();
    struck.iter().for_each(|(name, count)| println!("{count:9}  {name}"));
    rig.ledger.assert_settles(&rig.binary);
    rig.binary.ok(&["verify"]);
    assert!(reader.advances > 0, "the reader saw no change");
    println!(
        "\n{} faults, {} commits. The reader saw documents move on {} times and never go back. The index equals the table.",
        struck.values().sum::<u32>(),
        writer.commits,
        reader.advances,
    );
}

fn print_sample(rig: &Rig, started: Instant, faults: u32) {
    let Usage { resident_mib, open_files, .. } = Usage::of(rig.pid()).unwrap_or_default();
    let files = test_support::ledger::files(&rig.binary.state());
    let store_kib = files.iter().filter_map(|file| Some(file.metadata().ok()?.len())).sum::<u64>() / 1024;
    let (seconds, uptime) = (started.elapsed().as_secs(), rig.born.elapsed().as_secs());
    println!("{seconds:9}{faults:9}{uptime:9}{resident_mib:12.1}{open_files:12}{store_kib:11}");
}
