//! A state folder that is damaged or gone. It must never mean a silent start from the head.

use std::fs::{self, File};
use std::path::Path;

use super::ledger::{Ledger, files};
use crate::support::cluster::LEASES;

/// Whether any file in the folder holds the text.
pub fn holds(folder: &Path, text: &str) -> bool {
    let files = files(folder);
    assert!(!files.is_empty(), "{folder:?} has no file to search");
    files.iter().any(|file| memchr::memmem::find(&fs::read(file).unwrap(), text.as_bytes()).is_some())
}

/// Rows change while the process is stopped and its state is harmed. The next start must mend the index.
fn assert_survives(harm: impl Fn(&Ledger, &Path)) {
    let ledger = Ledger::new(20);
    let binary = ledger.binary();
    binary.catch_up();
    ledger.change();
    harm(&ledger, &binary.state());
    ledger.assert_catches_up(&binary);

    ledger.change();
    ledger.assert_catches_up(&binary);
}

#[test]
fn files_cut_short_lose_nothing() {
    assert_survives(|_, state| {
        for path in files(state) {
            let file = File::options().write(true).open(path).unwrap();
            file.set_len((file.metadata().unwrap().len() / 2).min(300)).unwrap();
        }
    });
}

#[test]
fn files_full_of_noise_lose_nothing() {
    assert_survives(|_, state| {
        for path in files(state) {
            let mut bytes = fs::read(&path).unwrap();
            fastrand::Rng::with_seed(1).fill(&mut bytes);
            fs::write(path, bytes).unwrap();
        }
    });
}

#[test]
fn a_deleted_store_loses_nothing() {
    assert_survives(|_, state| fs::remove_dir_all(state).unwrap());
}

#[test]
fn with_the_published_checkpoint_gone_too_it_copies_and_sweeps() {
    assert_survives(|ledger, state| {
        fs::remove_dir_all(state).unwrap();
        let leases = ledger.leases();
        assert!(!leases.is_empty(), "no lease names the index");
        leases.iter().for_each(|lease| ledger.cluster.delete(LEASES, &lease.id));
    });
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_stops_it_and_loses_nothing() {
    let ledger = Ledger::new(20);
    let binary = ledger.binary();
    binary.catch_up();
    ledger.change();
    // Every write to /dev/full fails as it does on a full disk.
    let data = files(&binary.state()).into_iter().find(|file| file.ends_with("db")).expect("sled's data file");
    fs::remove_file(&data).unwrap();
    std::os::unix::fs::symlink("/dev/full", &data).unwrap();

    binary.run(&["run", "--until-caught-up"]).refuses("state").says("No space left");
    fs::remove_file(&data).unwrap();
    binary.catch_up().warns(&["lost its checkpoint"]);
    ledger.assert_indexed();
}
