//! Only the owner can read the store, and nothing else in the state directory is changed.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use test_support::ledger::{Ledger, files, following};

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o7777
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// The path and everything below it.
fn tree(path: &Path) -> Vec<PathBuf> {
    let below = fs::read_dir(path).into_iter().flatten().flat_map(|entry| tree(&entry.unwrap().path()));
    below.chain([path.into()]).collect()
}

/// The modes that the first release left under the usual umask.
fn make_public(state: &Path) {
    tree(state).iter().for_each(|path| set_mode(path, if path.is_dir() { 0o755 } else { 0o644 }));
}

#[track_caller]
fn assert_private(state: &Path, names: &[&str]) {
    for path in names.iter().flat_map(|name| tree(&state.join(name))) {
        assert_eq!(mode(&path) & 0o077, 0, "{} has mode {:o}", path.display(), mode(&path));
    }
}

#[test]
fn a_new_store_is_private_and_the_group_can_reach_the_socket() {
    let ledger = Ledger::new(5);
    let binary = ledger.binary();
    let _running = following(&binary);
    let state = binary.state();
    assert_private(&state, &["sled", "lock"]);
    // The test's own folder shows what the umask allows.
    let probe = binary.folder().join("umask");
    fs::create_dir(&probe).unwrap();
    assert_eq!((mode(&state), mode(&state.join("control"))), (0o750 & mode(&probe), 0o660));
}

#[test]
fn an_existing_store_becomes_private_and_keeps_its_checkpoint() {
    let ledger = Ledger::new(5);
    let binary = ledger.binary();
    binary.catch_up();
    let (state, checkpoint) = (binary.state(), binary.status()["checkpoint"].clone());
    make_public(&state);
    assert_eq!(binary.status()["checkpoint"], checkpoint);
    assert_private(&state, &["sled", "lock", "has-checkpoint"]);
    assert_eq!(mode(&state), 0o750);

    set_mode(&state, 0o700);
    binary.status();
    assert_eq!(mode(&state), 0o700, "a stricter mode was loosened");
}

#[test]
fn a_damaged_store_is_kept_private() {
    let ledger = Ledger::new(5);
    let binary = ledger.binary();
    binary.catch_up();
    binary.status();
    let state = binary.state();
    make_public(&state);
    let is_snapshot = |file: &PathBuf| file.file_stem().is_some_and(|stem| stem == "snap");
    files(&state).into_iter().filter(is_snapshot).for_each(|file| fs::write(file, "not a snapshot").unwrap());
    binary.catch_up().says("damaged");
    assert_private(&state, &["sled", "sled.damaged"]);
}

#[test]
fn other_files_in_the_directory_are_left_alone() {
    let ledger = Ledger::new(5);
    let binary = ledger.binary();
    let state = binary.state();
    fs::create_dir_all(state.join("reports")).unwrap();
    for name in ["notes", "reports/june", "lock"] {
        fs::write(state.join(name), "not ours").unwrap();
    }
    make_public(&state);
    let before = Vec::from_iter(tree(&state).into_iter().map(|path| (mode(&path), fs::read(&path).ok(), path)));

    binary.catch_up();
    assert_private(&state, &["sled", "has-checkpoint"]);
    symlink(state.join("notes"), state.join("sled/link")).unwrap();
    symlink(state.join("reports"), state.join("sled.damaged")).unwrap();
    binary.status();
    for (mode_before, contents, path) in before {
        assert_eq!((mode(&path), fs::read(&path).ok()), (mode_before, contents), "{}", path.display());
    }
}
