//! Loopback proxies that put faults between the binary and its servers. Each stops when it is dropped.

mod bulk;
mod http;
mod tcp;
mod tls;

use tokio::net::TcpListener;
use tokio_util::sync::{CancellationToken, DropGuard};

pub use self::http::{IndexFault, IndexProxy};
pub use self::tcp::TcpProxy;
pub use self::tls::HttpsFront;
use super::{free_port, runtime};

/// Runs `server` on a free loopback port until the guard is dropped, which cancels the token that it is given.
fn serve<F>(server: impl FnOnce(TcpListener, CancellationToken) -> F) -> (u16, DropGuard)
where
    F: Future<Output: Send> + Send + 'static,
{
    let port = free_port();
    let listener = std::net::TcpListener::bind(("127.0.0.1", port)).unwrap();
    listener.set_nonblocking(true).unwrap();
    let _inside = runtime().enter();
    let stopped = CancellationToken::new();
    let serving = server(TcpListener::from_std(listener).unwrap(), stopped.clone());
    runtime().spawn(stopped.clone().run_until_cancelled_owned(serving));
    (port, stopped.drop_guard())
}
