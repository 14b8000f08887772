//! Stores that an earlier release wrote, each with the binlog, the indices and the lease that belong to it.
//!
//! A restored store keeps its names, fingerprints, layouts and checkpoint. Only two things cannot be made again, and
//! are replaced: the uuids of the indices, and the host and the folder that the lease names.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::cluster::{Hit, LEASES};
use super::ledger::files;
use super::{Binlog2es, Case, Cluster, MySqlOptions, MySqlServer, install, shared};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/stores");
/// The tables are made while the binlog is in its first file, so this one holds only what binlog2es follows.
const BINLOG: &str = "binlog.000002";
/// A captured lease has this in place of the host and the folder of its process.
pub const ANOTHER_HOST: &str = "binlog2es on another-host with the state /var/lib/binlog2es";

/// The version is fixed, because it decides the column types that a store records.
pub fn mysql_options() -> MySqlOptions {
    MySqlOptions::default().version("8.4.2").gtids(true)
}

/// One of the files at the top of `fixtures/stores`.
pub fn script(case: &Case, file: &str) -> String {
    fs::read_to_string(Path::new(FOLDER).join(file)).unwrap().replace("$name", &case.name)
}

/// The binary with a new state folder and the configuration of the captured stores.
pub fn binary(case: &Case) -> Binlog2es {
    case.binlog2es().config(&script(case, "binlog2es.toml"))
}

/// What the servers held, apart from the tables and the binlog.
#[derive(Serialize, Deserialize)]
struct Servers {
    case: String,
    server_uuid: String,
    lease: Lease,
    indices: BTreeMap<String, Index>,
}

#[derive(Serialize, Deserialize)]
struct Index {
    uuid: String,
    /// The body of a request that creates it.
    definition: Value,
    documents: Vec<Hit>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Lease {
    id: String,
    /// The document holds this as one string.
    terms: Value,
}

impl Lease {
    /// Writes the document, which is all that a renewal shows to a standby.
    pub fn renew(&self, cluster: &Cluster) {
        cluster.put(LEASES, &self.id, json!({"terms": self.terms.to_string()}));
    }
}

/// Saves the state folder of a process that has ended, and the servers' side of it.
pub fn capture(name: &str, case: &Case, server: &MySqlServer, binary: &Binlog2es) {
    let folder = Path::new(FOLDER).join(name);
    let _ = fs::remove_dir_all(&folder);
    // sled's files are mostly zeros.
    for file in files(&binary.state()) {
        let packed = folder.join("state").join(file.strip_prefix(binary.state()).unwrap()).with_added_extension("zst");
        write(&packed, &zstd::encode_all(File::open(file).unwrap(), 19).unwrap());
    }
    server.sql("FLUSH BINARY LOGS");
    fs::copy(server.data().join(BINLOG), folder.join(BINLOG)).unwrap();

    let [lease] = &case.leases()[..] else { panic!("the case must have one lease") };
    let document: Value = serde_json::from_str(lease.source.get()).unwrap();
    let mut terms: Value = serde_json::from_str(document["terms"].as_str().unwrap()).unwrap();
    terms["description"] = ANOTHER_HOST.into();
    let names = case.cluster.indices(&format!("{}*", case.name));
    let servers = Servers {
        case: case.name.clone(),
        server_uuid: server.value("SELECT @@server_uuid"),
        lease: Lease { id: lease.id.clone(), terms },
        indices: names.into_iter().map(|name| (name.clone(), Index::read(&case.cluster, &name))).collect(),
    };
    write(&folder.join("servers.json"), format!("{}\n", serde_json::to_string(&servers).unwrap()).as_bytes());
}

impl Index {
    fn read(cluster: &Cluster, name: &str) -> Self {
        let mut definition = cluster.get(&format!("/{name}"))[name].take();
        let settings = definition["settings"]["index"].as_object_mut().unwrap();
        let uuid = settings["uuid"].as_str().unwrap().to_owned();
        let set_by_the_cluster = ["uuid", "creation_date", "provided_name", "version", "replication"];
        settings.retain(|setting, _| !set_by_the_cluster.contains(&setting.as_str()));
        cluster.refresh(name);
        Self { uuid, definition, documents: cluster.hits(name) }
    }

    /// Returns the new uuid.
    fn create(&self, cluster: &Cluster, name: &str) -> String {
        cluster.call("PUT", &format!("/{name}"), self.definition.clone());
        let lines = self.documents.iter().map(|Hit { id, version, routing, source, .. }| {
            let action = json!({"_id": id, "version": version, "version_type": "external", "routing": routing});
            format!("{}\n{source}\n", json!({"index": action}))
        });
        if !self.documents.is_empty() {
            let reply = cluster.request("POST", &format!("/{name}/_bulk?refresh=true"), lines.collect::<String>());
            assert_eq!(reply.json()["errors"], false, "{reply:?}");
        }
        cluster.get(&format!("/{name}/_settings"))[name]["settings"]["index"]["uuid"].as_str().unwrap().into()
    }
}

/// A captured store in a state folder, with servers that match it.
pub struct Restored {
    /// Killed first, which saves dropping the database.
    _server: MySqlServer,
    pub case: Case,
    /// Its state folder holds the store.
    pub binary: Binlog2es,
    /// The store's records, by name.
    pub records: BTreeMap<String, Value>,
    pub lease: Lease,
    /// The indices' names are fixed, so tests of one store take turns.
    _turn: File,
}

impl Restored {
    pub fn new(name: &str) -> Self {
        let folder = Path::new(FOLDER).join(name);
        let servers: Servers = serde_json::from_slice(&fs::read(folder.join("servers.json")).unwrap()).unwrap();
        let _turn = install::lock(&servers.case);
        let (_server, case) = restore_mysql(&folder, &servers);

        // An earlier run may have been killed before it cleaned up.
        case.delete_indices();
        case.cluster.request("PUT", &format!("/{LEASES}"), lease_index().to_string());
        let create = |(name, index): (&String, &Index)| (index.uuid.clone(), index.create(&case.cluster, name));
        let uuids: Vec<_> = servers.indices.iter().map(create).collect();
        let with_new_uuids = |json: &[u8]| {
            uuids.iter().fold(String::from_utf8(json.into()).unwrap(), |json, (old, new)| json.replace(old, new))
        };

        let binary = binary(&case);
        let records = restore_store(&folder.join("state"), &binary.state(), with_new_uuids);
        let mut lease = servers.lease;
        if let Value::String(published) = &mut lease.terms["state"] {
            let records = zstd::decode_all(&BASE64_STANDARD.decode(&published).unwrap()[..]).unwrap();
            *published = BASE64_STANDARD.encode(zstd::encode_all(with_new_uuids(&records).as_bytes(), 1).unwrap());
        }
        let (host, state) = (gethostname::gethostname(), binary.state().canonicalize().unwrap());
        let mut own = lease.clone();
        own.terms["description"] = format!("binlog2es on {} with the state {}", host.display(), state.display()).into();
        own.renew(&case.cluster);
        Self { _server, case, binary, records, lease, _turn }
    }
}

fn lease_index() -> Value {
    let settings = json!({"hidden": true, "number_of_shards": 1, "auto_expand_replicas": "0-1"});
    json!({"settings": settings, "mappings": {"enabled": false}})
}

/// Makes the tables without logging them, then gives the server the captured identity and binlog.
fn restore_mysql(folder: &Path, servers: &Servers) -> (MySqlServer, Case) {
    let mut server = mysql_options().with(["--skip-log-bin"]).start();
    let case = Case::named(&servers.case, &server, &shared::cluster());
    for file in ["tables.sql", "changes.sql"] {
        case.session().script(&script(&case, file));
    }
    server.kill();
    let data = server.data();
    fs::copy(folder.join(BINLOG), data.join(BINLOG)).unwrap();
    fs::write(data.join("binlog.index"), format!("./{BINLOG}\n")).unwrap();
    fs::write(data.join("auto.cnf"), format!("[auto]\nserver-uuid={}\n", servers.server_uuid)).unwrap();
    server.options.extra.clear();
    server.start();
    (server, case)
}

/// Writes only the records that `rewrite` changes, and returns them all.
fn restore_store(from: &Path, state: &Path, rewrite: impl Fn(&[u8]) -> String) -> BTreeMap<String, Value> {
    for packed in files(from) {
        let file: PathBuf = state.join(packed.strip_prefix(from).unwrap()).with_extension("");
        write(&file, &zstd::decode_all(File::open(packed).unwrap()).unwrap());
    }
    let store = sled::Config::new().path(state.join("sled")).flush_every_ms(None).open().unwrap();
    let mut records = BTreeMap::new();
    for (name, captured) in store.iter().collect::<sled::Result<Vec<_>>>().unwrap() {
        let record = rewrite(&captured);
        if captured != record {
            store.insert(&name, record.as_bytes()).unwrap();
        }
        records.insert(String::from_utf8(name.to_vec()).unwrap(), record.parse().unwrap());
    }
    store.flush().unwrap();
    drop(store);
    // sled's own threads can hold its lock a moment longer.
    File::open(state.join("sled/db")).unwrap().lock().unwrap();
    records
}

fn write(file: &Path, bytes: &[u8]) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, bytes).unwrap();
}
