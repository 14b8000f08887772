//! A private OpenSearch node or cluster on loopback.

use std::fs;
use std::ops::Deref;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use nix::unistd::{User, geteuid};
use tempfile::TempDir;

use super::process::{self, Process};
use super::{Cluster, free_port, install, scratch, setting};

#[derive(Clone)]
pub struct OpenSearchOptions {
    pub version: String,
    /// The default starts fast and runs slower. Measurements need [`Self::full_speed`].
    pub java: String,
    /// Each as `name=value`.
    pub settings: Vec<String>,
}

impl Default for OpenSearchOptions {
    fn default() -> Self {
        Self {
            version: setting("TEST_OPENSEARCH_VERSION").unwrap_or("3.5.0".into()),
            java: "-Xms1g -Xmx1g -XX:TieredStopAtLevel=1 -XX:-AlwaysPreTouch".into(),
            settings: Vec::new(),
        }
    }
}

impl OpenSearchOptions {
    pub fn full_speed(self) -> Self {
        Self { java: "-Xms3g -Xmx3g".into(), ..self }
    }

    pub fn with(mut self, setting: &str) -> Self {
        self.settings.push(setting.into());
        self
    }

    pub fn start(self) -> OpenSearch {
        let mut node = OpenSearch::prepare(self.with("discovery.type=single-node"), free_port());
        node.start();
        node
    }

    /// Returns once all the nodes have joined.
    pub fn start_cluster(self, size: usize) -> Vec<OpenSearch> {
        let ports: Vec<_> = (0..size).map(|_| free_port()).collect();
        let list = |prefix| ports.iter().map(|port| format!("{prefix}{port}")).collect::<Vec<_>>().join(",");
        let options = self
            .with(&format!("discovery.seed_hosts={}", list("127.0.0.1:")))
            .with(&format!("cluster.initial_cluster_manager_nodes={}", list("node-")));
        let mut nodes: Vec<_> = ports.iter().map(|&port| OpenSearch::prepare(options.clone(), port)).collect();
        nodes.iter_mut().for_each(OpenSearch::launch);
        nodes.iter_mut().for_each(|node| node.await_nodes(size));
        nodes
    }
}

/// One node, killed and removed when dropped.
pub struct OpenSearch {
    options: OpenSearchOptions,
    client: Cluster,
    prefix: PathBuf,
    process: Option<Process>,
    folder: TempDir,
}

/// OpenSearch refuses to run as root.
fn stand_in() -> Option<User> {
    geteuid().is_root().then(|| User::from_name("nobody").unwrap().expect("a user named nobody"))
}

impl OpenSearch {
    fn prepare(mut options: OpenSearchOptions, transport_port: u16) -> Self {
        // OpenSearch 2 needs the security manager, which Java 24 removed.
        let java: &[_] = if options.version.starts_with("2.") { &["openjdk=21"] } else { &[] };
        let (prefix, folder, port) = (install::conda("opensearch", &options.version, java), scratch(), free_port());
        let (home, config) = (prefix.join("libexec/opensearch"), folder.path().join("config"));
        fs::create_dir_all(home.join("plugins")).unwrap();
        process::copy_folder(&home.join("config"), &config);
        // The stock options write logs into the installation, which all nodes share.
        let stock = process::read(&config.join("jvm.options"));
        let kept: Vec<_> = stock.lines().filter(|line| !line.contains("logs/") && !line.contains("HeapDump")).collect();
        fs::write(config.join("jvm.options"), kept.join("\n")).unwrap();
        if let Some(user) = stand_in() {
            let mut chown = Command::new("chown");
            chown.args(["-R", &user.name]).arg(folder.path());
            process::run(chown);
        }
        options.settings.extend([
            format!("node.name=node-{transport_port}"),
            "network.host=127.0.0.1".into(),
            format!("http.port={port}"),
            format!("transport.port={transport_port}"),
            format!("path.data={}/data", folder.path().display()),
            format!("path.logs={}/logs", folder.path().display()),
            "cluster.routing.allocation.disk.threshold_enabled=false".into(),
        ]);
        Self { options, client: Cluster::at(&format!("http://127.0.0.1:{port}")), prefix, process: None, folder }
    }

    fn launch(&mut self) {
        let folder = self.folder.path();
        let mut command = Command::new(self.prefix.join("libexec/opensearch/bin/opensearch"));
        command.args(self.options.settings.iter().map(|setting| format!("-E{setting}"))).current_dir(folder);
        command.env_clear().env("PATH", "/usr/bin:/bin").env("OPENSEARCH_JAVA_OPTS", &self.options.java);
        command.env("OPENSEARCH_JAVA_HOME", self.prefix.join("lib/jvm"));
        command.env("OPENSEARCH_PATH_CONF", folder.join("config")).env("OPENSEARCH_TMPDIR", folder);
        if let Some(user) = stand_in() {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        self.process = Some(Process::spawn_logged(command, &folder.join("log")));
    }

    fn await_nodes(&mut self, count: usize) {
        let health = format!("/_cluster/health?wait_for_status=yellow&wait_for_nodes=ge({count})&timeout=1s");
        let ready = || self.client.try_request("GET", &health, "").is_ok_and(|reply| reply.status == 200);
        self.process.as_mut().unwrap().await_ready(&self.folder.path().join("log"), ready);
    }

    /// Starts again after `kill`, on the same port and data.
    pub fn start(&mut self) {
        self.launch();
        self.await_nodes(1);
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn restart(&mut self) {
        self.process.take().expect("the node is stopped").stop();
        self.start();
    }
}

impl Deref for OpenSearch {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.client
    }
}
