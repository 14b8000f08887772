//! A TCP relay that can lose, slow, cut, redirect and damage what passes through it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio_util::sync::{CancellationToken, DropGuard};

pub struct TcpProxy {
    pub port: u16,
    link: Arc<Mutex<Link>>,
    _serving: DropGuard,
}

#[derive(Default)]
struct Link {
    /// None while the server is to look dead.
    upstream: Option<String>,
    /// Cancelled to close the connections that were opened under it.
    cut: CancellationToken,
    /// Cancelled to make the connections that were opened under it silent for good.
    silenced: CancellationToken,
    bytes_per_second: Option<usize>,
    most_bytes: Option<usize>,
    damage: Option<Vec<u8>>,
}

impl TcpProxy {
    /// Only the host and port of `upstream`, a URL, matter.
    pub fn start(upstream: impl AsRef<str>) -> Self {
        let link = Arc::new(Mutex::new(Link { upstream: Some(address(upstream)), ..Link::default() }));
        let shared = link.clone();
        let (port, _serving) = super::serve(|listener, stopped| async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(stopped.clone().run_until_cancelled_owned(connect(client, shared.clone())));
            }
        });
        Self { port, link, _serving }
    }

    /// Drops all traffic and closes nothing, as a lost route does. Connections that met it never speak again.
    pub fn drop_traffic(&self) {
        self.link.lock().silenced.cancel();
    }

    /// Lets new connections through, at full speed.
    pub fn heal(&self) {
        let mut link = self.link.lock();
        if link.silenced.is_cancelled() {
            link.silenced = CancellationToken::new();
        }
        link.bytes_per_second = None;
    }

    /// Closes every open connection.
    pub fn cut(&self) {
        std::mem::take(&mut self.link.lock().cut).cancel();
    }

    /// Closes each new connection once the server has sent this much on it.
    pub fn cut_after(&self, bytes: usize) {
        self.link.lock().most_bytes = Some(bytes);
    }

    /// Limits what the server sends on each connection.
    pub fn throttle(&self, bytes_per_second: usize) {
        self.link.lock().bytes_per_second = Some(bytes_per_second);
    }

    /// Another server takes over the address.
    pub fn switch_to(&self, upstream: impl AsRef<str>) {
        self.link.lock().upstream = Some(address(upstream));
        self.cut();
    }

    /// Closes every connection, and each new one at once, until [`Self::switch_to`].
    pub fn play_dead(&self) {
        self.link.lock().upstream = None;
        self.cut();
    }

    /// Flips one bit of `marker`, the next time that the server sends it.
    pub fn damage(&self, marker: &str) {
        self.link.lock().damage = Some(marker.into());
    }

    pub fn damage_is_pending(&self) -> bool {
        self.link.lock().damage.is_some()
    }
}

fn address(url: impl AsRef<str>) -> String {
    let url = url::Url::parse(url.as_ref()).unwrap();
    format!("{}:{}", url.host_str().unwrap(), url.port_or_known_default().unwrap_or(3306))
}

async fn connect(mut client: TcpStream, link: Arc<Mutex<Link>>) -> std::io::Result<()> {
    let (upstream, cut, silenced) = {
        let link = link.lock();
        (link.upstream.clone(), link.cut.clone(), link.silenced.clone())
    };
    let Some(upstream) = upstream else { return Ok(()) };
    let mut server = TcpStream::connect(upstream).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((mut from_client, mut to_client), (from_server, mut to_server)) = (client.split(), server.split());
    tokio::select! {
        biased;
        () = cut.cancelled() => return Ok(()),
        () = silenced.cancelled() => {}
        ended = tokio::io::copy(&mut from_client, &mut to_server) => return ended.map(drop),
        ended = answer(from_server, &mut to_client, &link) => return ended,
    }
    let mut nowhere = tokio::io::sink();
    cut.run_until_cancelled(tokio::io::copy(&mut from_client, &mut nowhere)).await;
    Ok(())
}

async fn answer(server: ReadHalf<'_>, client: &mut WriteHalf<'_>, link: &Mutex<Link>) -> std::io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    let mut server = server.take(link.lock().most_bytes.map_or(u64::MAX, |bytes| bytes as u64));
    loop {
        let length = server.read(&mut buffer).await?;
        if length == 0 {
            return Ok(());
        }
        let bytes = &mut buffer[..length];
        let bytes_per_second = {
            let mut link = link.lock();
            if let Some(at) = link.damage.as_ref().and_then(|marker| memchr::memmem::find(bytes, marker)) {
                bytes[at] ^= 1;
                link.damage = None;
            }
            link.bytes_per_second
        };
        let Some(rate) = bytes_per_second else {
            client.write_all(bytes).await?;
            continue;
        };
        for piece in bytes.chunks(rate.div_ceil(50)) {
            client.write_all(piece).await?;
            tokio::time::sleep(Duration::from_secs_f64(piece.len() as f64 / rate as f64)).await;
        }
    }
}
