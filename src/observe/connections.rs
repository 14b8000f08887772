//! Accepts HTTP connections, and limits their number and idle time so that replication keeps its file descriptors.
//!
//! At the limit, a new connection replaces the one that has been idle longest. If new connections had to wait
//! instead, idle clients could keep `/health` from answering.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::serve::Listener;
use futures_util::FutureExt;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

const MAX_CONNECTIONS: u64 = 512;
/// For a request's headers to arrive, counted from the start of the connection or from the previous response.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BUFFER_BYTES: usize = 64 << 10;

/// At most half of the file descriptors that the process may open.
pub(super) fn limit() -> usize {
    let open_files = rlimit::Resource::NOFILE.get_soft().unwrap_or(u64::MAX);
    MAX_CONNECTIONS.min(open_files / 2) as usize
}

/// Never returns.
pub(super) async fn serve(mut listener: TcpListener, router: Router) {
    let (limit, mut connections) = (limit(), Vec::<Connection>::new());
    loop {
        // axum's `accept` waits and tries again after an error.
        let (stream, _) = Listener::accept(&mut listener).await;
        connections.retain(|connection| !connection.task.is_finished());
        if connections.len() >= limit {
            let idle = connections.iter().enumerate().filter_map(|(at, open)| Some(((*open.idle_since.lock())?, at)));
            let Some((_, longest_idle)) = idle.min() else { continue };
            connections.swap_remove(longest_idle).close().await;
        }
        connections.push(Connection::spawn(stream, router.clone()));
    }
}

struct Connection {
    task: JoinHandle<hyper::Result<()>>,
    /// None while a request is being handled.
    idle_since: Arc<Mutex<Option<Instant>>>,
}

impl Connection {
    fn spawn(stream: TcpStream, router: Router) -> Self {
        let idle_since = Arc::new(Mutex::new(Some(Instant::now())));
        let (router, shared) = (TowerToHyperService::new(router), idle_since.clone());
        let service = service_fn(move |request| {
            let idle_since = shared.clone();
            *idle_since.lock() = None;
            router.call(request).inspect(move |_| *idle_since.lock() = Some(Instant::now()))
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(MAX_BUFFER_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        Self { task: tokio::spawn(connection), idle_since }
    }

    /// Returns once the file descriptor is free.
    async fn close(self) {
        self.task.abort();
        let _ = self.task.await;
    }
}
