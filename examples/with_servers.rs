//! Runs a command with the shared test servers up and their URLs in its environment, then stops them.
//!
//!     cargo run --example with_servers -- cargo test
//!
//! A server whose URL is already set is not started.

use std::process::{Command, ExitCode};

use test_support::process::Process;
use test_support::shared::{ES_URL, MYSQL_URL, REPLICA_URL};
use test_support::{MySqlServer, OpenSearchOptions, setting};

fn main() -> ExitCode {
    let mut arguments = std::env::args_os().skip(1);
    let Some(program) = arguments.next() else {
        eprintln!("usage: with_servers COMMAND [ARGUMENT]...");
        return ExitCode::from(2);
    };
    let opensearch = std::thread::spawn(|| setting(ES_URL).is_none().then(|| OpenSearchOptions::default().start()));
    let mysql = setting(MYSQL_URL).is_none().then(|| MySqlServer::with(&[]));
    let replica = mysql.as_ref().filter(|_| setting("TEST_REPLICA").is_some()).map(|mysql| mysql.start_replica(&[]));
    let Ok(opensearch) = opensearch.join() else { return ExitCode::FAILURE };

    let mut command = Command::new(program);
    command.args(arguments);
    command.envs(mysql.iter().map(|server| (MYSQL_URL, server.url.as_str())));
    command.envs(replica.iter().map(|server| (REPLICA_URL, server.url.as_str())));
    command.envs(opensearch.iter().map(|server| (ES_URL, &server.url)));
    if Process::spawn(command).wait().success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
