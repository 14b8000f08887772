//! What a soak prints: samples of each process's resources during the run, and tables at the end.

use std::collections::BTreeMap;
use std::time::Duration;

use indicatif::HumanCount;
use test_support::ledger::files;
use test_support::usage::Usage;

use crate::faults::{FAULTS, Fault};
use crate::rig::{Instance, Rig};
use crate::writer::Counts;

struct Sample {
    uptime: Duration,
    memory_mib: f64,
    open_files: usize,
    store_mib: f64,
}

impl Sample {
    fn of(instance: &mut Instance) -> Self {
        let usage = Usage::of(instance.process().pid()).expect("binlog2es has exited");
        let store_bytes: u64 =
            files(&instance.binary.state()).iter().flat_map(|file| file.metadata()).map(|file| file.len()).sum();
        Self {
            uptime: instance.started.elapsed(),
            memory_mib: usage.resident_mib,
            open_files: usage.open_files,
            store_mib: store_bytes as f64 / f64::from(1 << 20),
        }
    }
}

#[derive(Default)]
pub struct Report {
    faults: BTreeMap<&'static str, u64>,
    /// Two after each fault: one for each process.
    samples: Vec<Sample>,
    comparisons: u64,
}

impl Report {
    pub fn print_heading() {
        let columns = "   uptime  memory MiB  open files  store MiB";
        println!("{:18}{:>45}{:>45}\n  seconds   faults{columns}{columns}", "", "first process", "second process");
    }

    pub fn add_fault(&mut self, fault: &Fault, rig: &mut Rig) {
        *self.faults.entry(fault.name).or_default() += 1;
        self.samples.extend(rig.instances.iter_mut().map(Sample::of));
    }

    /// Prints one line of progress.
    pub fn add_comparison(&mut self, elapsed: Duration) {
        self.comparisons += 1;
        print!("{:9}{:9}", elapsed.as_secs(), self.fault_count());
        for Sample { uptime, memory_mib, open_files, store_mib } in self.samples.rchunks(2).take(1).flatten() {
            print!("{:9}{memory_mib:12.1}{open_files:12}{store_mib:11.1}", uptime.as_secs());
        }
        println!();
    }

    /// Markdown, for docs/reliability.md.
    pub fn print_result(&self, counts: &Counts, changes_seen: u64) {
        println!("\n| Fault | Count |\n|---|---|");
        FAULTS.iter().for_each(|fault| println!("| {} | {} |", fault.name, self.faults.get(fault.name).unwrap_or(&0)));
        println!("| **All** | **{}** |\n\n| Figure | Value |\n|---|---|", self.fault_count());
        for (name, count) in [
            ("Commits", counts.commits),
            ("Rows moved between tables", counts.moves),
            ("Cascades", counts.cascades),
            ("Changes that the reader saw", changes_seen),
            ("Comparisons of every index with SELECT", self.comparisons),
        ] {
            println!("| {name} | {} |", HumanCount(count));
        }
        self.print_range("Memory of a process, MiB", 0, |sample| sample.memory_mib);
        self.print_range("Open files", 0, |sample| sample.open_files as f64);
        self.print_range("Store, MiB", 1, |sample| sample.store_mib);
        println!(
            "\nNo commit that MySQL kept was lost, and no document went back or was missing while its row existed."
        );
    }

    fn print_range(&self, name: &str, digits: usize, value: fn(&Sample) -> f64) {
        let [least, most] = [f64::min, f64::max].map(|pick| self.samples.iter().map(value).reduce(pick).unwrap_or(0.0));
        println!("| {name} | {least:.digits$} to {most:.digits$} |");
    }

    fn fault_count(&self) -> u64 {
        self.faults.values().sum()
    }
}
