//! An HTTPS front for an HTTP proxy.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use openssl::ssl::{SslAcceptor, SslFiletype, SslMethod};
use tokio_util::sync::DropGuard;

use crate::Certificates;

/// Ends TLS and passes the bytes on to a loopback port.
pub struct HttpsFront {
    pub port: u16,
    _serving: DropGuard,
}

impl HttpsFront {
    pub fn start(certificates: &Certificates, upstream_port: u16) -> Self {
        let mut acceptor = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls()).unwrap();
        acceptor.set_certificate_chain_file(&certificates.certificate).unwrap();
        acceptor.set_private_key_file(&certificates.key, SslFiletype::PEM).unwrap();
        let acceptor = acceptor.build();
        let (port, _serving) = super::serve(|listener, _| async move {
            while let Ok((client, _)) = listener.accept().await {
                let acceptor = acceptor.clone();
                std::thread::spawn(move || relay(&acceptor, client.into_std()?, upstream_port));
            }
        });
        Self { port, _serving }
    }
}

/// One TLS stream cannot be shared by two threads, so the directions take turns on short read time-outs.
fn relay(acceptor: &SslAcceptor, client: TcpStream, upstream_port: u16) -> anyhow::Result<()> {
    client.set_nonblocking(false)?;
    let mut client = acceptor.accept(client)?;
    let mut server = TcpStream::connect(("127.0.0.1", upstream_port))?;
    for socket in [client.get_ref(), &server] {
        socket.set_read_timeout(Some(Duration::from_millis(5)))?;
    }
    while pass_on(&mut client, &mut server) && pass_on(&mut server, &mut client) {}
    Ok(())
}

/// Copies what has arrived, and tells whether the connection is still open.
fn pass_on(from: &mut impl Read, to: &mut impl Write) -> bool {
    io::copy(from, to).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}
