//! A full disk may stop binlog2es, but the checkpoint and the dead letters must survive it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use test_support::ledger::{Ledger, following};
use test_support::process::Process;
use test_support::{Binlog2es, until};

const DISK_BYTES: u64 = 16 << 20;

/// A small tmpfs under the state directory. It is mounted in a user namespace, which needs no root.
struct Disk {
    filler: PathBuf,
    _namespace: Process,
}

impl Disk {
    fn under(binary: &Binlog2es) -> Self {
        let mount_point = binary.folder().join("disk");
        fs::create_dir(&mount_point).unwrap();
        let script = format!(r#"mount -t tmpfs -o size={DISK_BYTES} none "$0" && mkdir "$0/state" && exec sleep 3600"#);
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", &script]).arg(&mount_point);
        let mut namespace = Process::spawn(command);
        // This path leads into the other process's mounts.
        let root = PathBuf::from(format!("/proc/{}/root{}", namespace.pid(), mount_point.display()));
        until("the disk to be mounted", || {
            assert_eq!(namespace.exited(), None, "this test needs user namespaces: try `unshare -rm true`");
            root.join("state").exists()
        });
        symlink(root.join("state"), binary.state()).unwrap();
        Self { filler: root.join("filler"), _namespace: namespace }
    }

    fn fill(&self, free_kib: u64) {
        let mut file = File::create(&self.filler).unwrap();
        let error = io::copy(&mut io::repeat(0).take(DISK_BYTES + 1), &mut file).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::StorageFull);
        file.set_len(file.metadata().unwrap().len() - free_kib * 1024).unwrap();
    }

    fn free(&self) {
        fs::remove_file(&self.filler).unwrap();
    }
}

/// The store has this checkpoint, and a run carries on from it with no copy.
#[track_caller]
fn assert_resumes(ledger: &Ledger, binary: &Binlog2es, checkpoint: &Value) {
    assert!(checkpoint.is_string());
    assert_eq!(&binary.status()["checkpoint"], checkpoint);
    assert!(!binary.state().join("sled.damaged").exists(), "the store was taken for damaged");
    let running = following(binary);
    ledger.assert_indexed();
    assert_eq!(binary.status()["rows_copied"], 0);
    running.stop();
}

#[test]
fn a_start_on_a_full_disk_keeps_the_checkpoint() {
    let ledger = Ledger::new(20);
    let binary = ledger.binary();
    let disk = Disk::under(&binary);
    binary.catch_up();
    let checkpoint = binary.status()["checkpoint"].clone();
    // A replay writes to the store and keeps the checkpoint, so the next start has a snapshot to write.
    binary.ok(&["replay", "--from", &ledger.position()]);
    ledger.change();

    disk.fill(0);
    for _ in 0..3 {
        binary.run(&["run", "--until-caught-up"]).refuses("No space left");
    }
    disk.free();
    assert_resumes(&ledger, &binary, &checkpoint);
}

#[test]
fn status_and_dead_letters_can_be_read_on_a_full_disk() {
    // With some space left, sled fails in the middle of a write.
    for free_kib in [0, 200] {
        let ledger = Ledger::new(5).with_narrow_mapping();
        let binary = ledger.binary();
        let disk = Disk::under(&binary);
        ledger.sql("UPDATE ledger SET revision = 1000 WHERE id = 3");
        binary.run(&["run", "--until-caught-up"]).exits(1);

        disk.fill(free_kib);
        let checkpoint = binary.status()["checkpoint"].clone();
        assert_eq!(binary.ok(&["dead-letters", "list", "--json"]).json_lines().len(), 1);
        disk.fill(0);
        binary.run(&["dead-letters", "drop"]).refuses("No space left");

        disk.free();
        let status = binary.status();
        assert!(checkpoint.is_string() && status["checkpoint"] == checkpoint, "{status}");
        assert_eq!(status["dead_letters"], 1);
    }
}

#[test]
fn a_disk_that_fills_in_mid_run_loses_nothing() {
    let ledger = Ledger::new(20);
    let binary = ledger.binary();
    let disk = Disk::under(&binary);
    let mut running = following(&binary);
    ledger.change();
    let after_the_copy = ledger.position();
    until("the copy to be stored", || crate::scenario::checkpoint_reached(&binary, &after_the_copy));
    disk.fill(0);
    until("binlog2es to find the disk full", || {
        ledger.change();
        !running.is_alive()
    });
    running.finish().refuses("No space left");
    // A service manager would start it again at once.
    binary.run(&["run"]).refuses("No space left");
    let checkpoint = binary.status()["checkpoint"].clone();

    disk.free();
    assert_resumes(&ledger, &binary, &checkpoint);
}

#[test]
fn a_first_start_on_a_full_disk_can_be_repeated() {
    for free_kib in [0, 4] {
        let ledger = Ledger::new(5);
        let binary = ledger.binary();
        let disk = Disk::under(&binary);
        disk.fill(free_kib);
        binary.run(&["run", "--until-caught-up"]).refuses("No space left");
        disk.free();
        binary.catch_up();
        ledger.assert_indexed();
        assert!(!binary.state().join("sled.damaged").exists());
    }
}

/// sled puts a record of over 128 KiB in a file of its own. If that write fails, its next flush never returns.
#[test]
fn a_large_record_that_does_not_fit_ends_the_process() {
    let ledger = Ledger::new(5);
    let labels = Vec::from_iter((0..3000).map(|number| format!("'{number:0>100}'")));
    // The store keeps each table's layout, with its labels.
    ledger.sql(&format!("ALTER TABLE ledger ADD kind ENUM({}) CHARSET ascii", labels.join(",")));
    let binary = ledger.binary();
    let disk = Disk::under(&binary);
    disk.fill(100);
    binary.run(&["run", "--until-caught-up"]).refuses("No space left");
    disk.free();
    binary.catch_up();
    ledger.assert_indexed();
}

#[test]
fn a_kill_while_sled_writes_its_snapshot_keeps_the_checkpoint() {
    let ledger = Ledger::new(20);
    let binary = ledger.binary();
    binary.catch_up();
    let checkpoint = binary.status()["checkpoint"].clone();
    ledger.change();
    fs::write(binary.state().join("sled/snap.00000000FFFFFFFF.generating"), "half").unwrap();
    assert_resumes(&ledger, &binary, &checkpoint);
}
