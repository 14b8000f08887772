//! Clients that hold `--http` connections open must not starve replication or other clients.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::process::CommandExt;
use std::time::Duration;

use rlimit::Resource;
use test_support::ledger::Ledger;
use test_support::proxy::{IndexFault, IndexProxy, TcpProxy};
use test_support::usage::Usage;
use test_support::{Binlog2es, Http, PATIENCE, Running, free_port};

struct Service {
    running: Running,
    binary: Binlog2es,
    address: SocketAddr,
    link: TcpProxy,
    index: IndexProxy,
    ledger: Ledger,
}

impl Service {
    /// Runs under `ulimit -n OPEN_FILES`.
    fn start(open_files: u64) -> Self {
        rlimit::increase_nofile_limit(8192).unwrap();
        let (ledger, address) = (Ledger::new(5), SocketAddr::from(([127, 0, 0, 1], free_port())));
        let (link, (index, binary)) = (TcpProxy::start(ledger.url()), ledger.behind_proxy());
        let binary = binary.set("--mysql", ledger.url_at(link.port)).set("--http", address);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        let running = binary.listening(binary.spawn_with(&["run"], |command| unsafe {
            command.pre_exec(move || Resource::NOFILE.set(open_files, open_files));
        }));
        binary.wait();
        Self { running, binary, address, link, index, ledger }
    }

    fn connect(&self, request: &str) -> TcpStream {
        let mut stream = TcpStream::connect_timeout(&self.address, PATIENCE).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    /// Both `/health` and a new link to MySQL need a free descriptor.
    #[track_caller]
    fn assert_works_with(&self, open_files: u64) {
        assert_eq!(Http::at(&format!("http://{}", self.address)).request("GET", "/health", "").status, 200);
        let in_use = Usage::of(self.running.pid()).unwrap().open_files as u64;
        assert!(in_use < open_files * 3 / 4, "{in_use} of {open_files} descriptors are in use");
        self.link.cut();
        self.ledger.change();
        self.ledger.assert_settles(&self.binary);
    }
}

#[track_caller]
fn read_until_closed(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).expect("the connection was not closed");
    text
}

const HEALTH: &str = "GET /health HTTP/1.1\r\nHost: test\r\n\r\n";
const HALF_A_REQUEST: &str = "GET /health HTTP/1.1\r\nHost: te";

#[test]
fn idle_connections_leave_descriptors_for_replication() {
    let service = Service::start(1024);
    let _idle = Vec::from_iter((0..1030).map(|_| service.connect("")));
    service.assert_works_with(1024);
}

#[test]
fn the_limit_follows_a_low_ulimit() {
    let service = Service::start(256);
    let _unfinished = Vec::from_iter((0..150).flat_map(|_| [HALF_A_REQUEST, HEALTH].map(|sent| service.connect(sent))));
    service.assert_works_with(256);
}

#[test]
fn idle_connections_are_closed_but_a_long_wait_is_not() {
    let service = Service::start(256);
    service.index.provoke(IndexFault::RefuseRequests(503), || service.ledger.change());
    let waiting = service.connect("GET /wait?timeout=5m HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n");
    // The request must have been read before the other connections arrive.
    std::thread::sleep(Duration::from_secs(1));
    let _idle = Vec::from_iter((0..200).map(|_| service.connect("")));

    let [silent, slow, kept_alive] = ["", HALF_A_REQUEST, HEALTH].map(|sent| service.connect(sent));
    assert_eq!([silent, slow].map(read_until_closed), ["", ""]);
    assert!(read_until_closed(kept_alive).starts_with("HTTP/1.1 "));

    service.index.heal();
    assert!(read_until_closed(waiting).starts_with("HTTP/1.1 200"));
    service.ledger.assert_indexed();
}
