//! Stops a release of binlog2es at four moments, and keeps each store in `fixtures/stores/RELEASE`.
//!
//!     TEST_BINARY=PATH cargo run --example capture_stores -- RELEASE

use std::process::ExitCode;
use std::thread::sleep;
use std::time::Duration;

use test_support::ledger::{following, narrow_mapping};
use test_support::{Binlog2es, Case, setting, stores, until};

/// Longer than it takes to store a checkpoint and to publish it with the lease.
const SETTLING: Duration = Duration::from_secs(3);
const SLOW_COPY_RATE: u32 = 10;

/// Runs the binary up to a moment, and ends it there.
type Reach = fn(&Case, &Binlog2es);
const MOMENTS: [(&str, Reach); 4] =
    [("idle", idle), ("copying", copying), ("rebuilding", rebuilding), ("dead-letters", dead_letters)];

fn main() -> ExitCode {
    let (Some(release), Some(_)) = (std::env::args().nth(1), setting("TEST_BINARY")) else {
        eprintln!("usage: TEST_BINARY=PATH capture_stores RELEASE");
        return ExitCode::from(2);
    };
    for (name, reach) in MOMENTS {
        let server = stores::mysql_options().start();
        let case = Case::on(&server);
        case.session().script(&stores::script(&case, "tables.sql"));
        server.sql("FLUSH BINARY LOGS");
        let binary = stores::binary(&case);
        reach(&case, &binary);
        stores::capture(&format!("{release}/{name}"), &case, &server, &binary);
        println!("fixtures/stores/{release}/{name}");
    }
    ExitCode::SUCCESS
}

fn change(case: &Case) {
    case.session().script(&stores::script(case, "changes.sql"));
}

fn await_part_of_the_copy(case: &Case, index: &str) {
    until("a part of the copy", || case.cluster.count(index) >= 40);
}

/// The only one that is stopped cleanly, and so releases its lease.
fn idle(case: &Case, binary: &Binlog2es) {
    let running = following(binary);
    change(case);
    binary.wait();
    running.stop();
}

fn copying(case: &Case, binary: &Binlog2es) {
    let running = binary.clone().set("--copy-rate", SLOW_COPY_RATE).start();
    await_part_of_the_copy(case, &case.index("ledger"));
    change(case);
    sleep(SETTLING / 3);
    running.kill();
}

fn rebuilding(case: &Case, binary: &Binlog2es) {
    idle(case, binary);
    let running = following(&binary.clone().set("--copy-rate", SLOW_COPY_RATE));
    let _reindex = binary.spawn(&["reindex", "--table", "ledger"]);
    await_part_of_the_copy(case, &case.index("ledger@2"));
    running.kill();
}

fn dead_letters(case: &Case, binary: &Binlog2es) {
    case.cluster.call("PUT", &format!("/{}", case.index("ledger")), narrow_mapping());
    let running = following(binary);
    change(case);
    binary.run(&["wait"]).has_dead_letters();
    sleep(SETTLING);
    running.kill();
}
