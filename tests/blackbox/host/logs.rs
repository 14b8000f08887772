//! Standard error that fails, or that nobody reads.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::process::Stdio;

use nix::fcntl::{FcntlArg, fcntl};
use test_support::ledger::Ledger;
use test_support::{Binlog2es, Running, Signal, free_port, until};

fn spawn(binary: &Binlog2es, arguments: &[&str], stderr: impl Into<Stdio>) -> Running {
    binary.spawn_with(arguments, |command| {
        command.stderr(stderr);
    })
}

/// A pipe in which the next write blocks.
fn full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = io::pipe().unwrap();
    let capacity = fcntl(&writer, FcntlArg::F_GETPIPE_SZ).unwrap();
    writer.write_all(&vec![b'\n'; capacity as usize]).unwrap();
    (reader, writer)
}

/// With `--http`, a start always logs the page's address.
fn logging_binary(ledger: &Ledger) -> Binlog2es {
    ledger.binary().set("--http", format!("127.0.0.1:{}", free_port()))
}

#[track_caller]
fn assert_replicates(ledger: &Ledger, binary: &Binlog2es, stderr: impl Into<Stdio>) -> Running {
    let running = binary.listening(spawn(binary, &["run"], stderr));
    binary.wait();
    ledger.change();
    ledger.assert_settles(binary);
    running
}

#[test]
fn a_closed_pipe_does_not_stop_replication() {
    let ledger = Ledger::new(5);
    let (_, writer) = io::pipe().unwrap();
    assert_replicates(&ledger, &logging_binary(&ledger), writer).stop();
}

#[test]
fn a_full_log_disk_changes_no_exit_status() {
    let ledger = Ledger::new(5);
    let full = || File::options().write(true).open("/dev/full").unwrap();
    for format in ["text", "json"] {
        let binary = logging_binary(&ledger).set("--log-format", format);
        assert_replicates(&ledger, &binary, full()).stop();
        spawn(&binary, &["replay", "--from", "nowhere"], full()).finish().exits(2);
    }
}

#[test]
fn a_reader_that_never_reads_stops_neither_replication_nor_the_exit() {
    let ledger = Ledger::new(5);
    let (_reader, writer) = full_pipe();
    let binary = logging_binary(&ledger);
    assert_replicates(&ledger, &binary, writer.try_clone().unwrap()).stop();
    ledger.change();
    spawn(&binary, &["run", "--until-caught-up"], writer).finish().exits(0);
    ledger.assert_indexed();
}

#[test]
fn a_reader_that_comes_back_at_the_exit_gets_every_line() {
    let ledger = Ledger::new(5000);
    let (mut reader, writer) = full_pipe();
    let binary = logging_binary(&ledger).set("--copy-rate", 100);
    let mut running = spawn(&binary, &["run", "--until-caught-up"], writer);
    until("the copy to start", || ledger.cluster.count(&ledger.index) > 0);
    running.signal(Signal::SIGTERM);
    // Long enough for a process that does not wait for its reader to be gone.
    std::thread::sleep(std::time::Duration::from_secs(2));

    let mut log = String::new();
    reader.read_to_string(&mut log).unwrap();
    running.finish().exits(1);
    let log = log.trim();
    assert!(log.contains("the status page is at") && log.ends_with("stopped before catching up"), "{log}");
}
