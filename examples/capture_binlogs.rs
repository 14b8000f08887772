//! Runs each script of fixtures/scenarios on the servers that understand it, and keeps what they logged.
//!
//! `fixtures/binlogs/SERVER/NAME.binlog` is the whole binlog file. Beside it, `NAME.json` has the documents that
//! MySQL's SELECT gives at the end for the table `fixtures.NAME`, by id.

use std::fs;
use std::path::Path;

use test_support::{Exact, MySqlOptions, oracle};

const EVERYWHERE: [&str; 4] = ["types", "images", "xa", "ddl"];
/// The version, whether it has GTIDs, and the scenarios that only some servers understand.
const SERVERS: [(&str, bool, &[&str]); 4] = [
    ("8.0.33", false, &["compressed", "savepoint"]),
    ("8.4.2", true, &["compressed", "tagged"]),
    ("9.6.0", true, &["compressed", "tagged", "vector"]),
    ("mariadb", true, &["mariadb", "savepoint"]),
];

fn main() -> std::io::Result<()> {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures");
    for (version, gtids, own) in SERVERS {
        let server = MySqlOptions::default().version(version).gtids(gtids).start();
        server.sql("CREATE DATABASE fixtures CHARSET utf8mb4; FLUSH BINARY LOGS");
        let session = || server.try_session(Some("fixtures")).unwrap();
        let folder = fixtures.join("binlogs").join(version);
        fs::create_dir_all(&folder)?;
        for scenario in EVERYWHERE.iter().chain(own) {
            session().script(&fs::read_to_string(fixtures.join(format!("scenarios/{scenario}.sql")))?);
            let position = server.position();
            server.sql("FLUSH BINARY LOGS");
            let binlog = fs::read(server.data().join(position.split_once(':').unwrap().0))?;
            fs::write(folder.join(format!("{scenario}.binlog")), binlog)?;

            let documents = oracle::documents(oracle::rows(session(), scenario, "TRUE"));
            let by_id = documents.into_iter().map(|(id, document)| (id, Exact::Object(document))).collect();
            fs::write(folder.join(format!("{scenario}.json")), format!("{}\n", Exact::Object(by_id)))?;
        }
        println!("{}", folder.display());
    }
    Ok(())
}
