//! The replica connection. It logs in, asks for the log from a file and an offset, and hands over raw events.

use std::io::{self, BufReader, Read};
use std::net::TcpStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::StreamExt;
use mysql_async::prelude::Queryable;
use mysql_async::{BinlogStream, BinlogStreamRequest, Conn};
use mysql_cdc::binlog_client::BinlogClient;
use mysql_cdc::binlog_events::BinlogEvents;
use mysql_cdc::binlog_options::BinlogOptions;
use mysql_cdc::errors::Error as CdcError;
use mysql_cdc::replica_options::ReplicaOptions;
use mysql_common::binlog::events::Event;
use mysql_common::proto::MySerialize;
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::events::LostHistory;
use super::position::Point;
use super::server::Server;
use super::session::{CONNECT_TIMEOUT, missing_grant};
use super::wire::FORMAT_DESCRIPTION;
use crate::config::MysqlUrl;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// The same as mysql_cdc's own limit.
const READ_TIMEOUT: Duration = Duration::from_secs(11);
const FULL_PACKET: usize = 0xFF_FFFF;
const READ_BYTES: usize = 32 << 10;

/// Blocks, so it belongs on a thread of its own.
pub struct Link {
    transport: Transport,
    packet: Vec<u8>,
    account: Arc<str>,
}

enum Transport {
    Cdc(BufReader<TcpStream>),
    /// For what mysql_cdc cannot do: TLS, an empty password, other authentication plugins.
    Async(Box<BinlogStream>, Handle),
}

/// How much of the log is wanted.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Stream,
    /// Only the first few events. These do not use mysql_cdc, which takes a quarter of a second to log in.
    FileHeader,
}

impl Link {
    /// Fails with [`LostHistory`] if another server has the address.
    pub fn open(server: &Server, from: &Point, extent: Extent) -> Result<Self> {
        let runtime = Handle::current();
        // This also gives mysql_cdc the connect time-out and the clear refusals that it lacks.
        let (conn, identity) = runtime.block_on(server.pool.connect())?;
        if identity.server != from.server {
            server.reconnect();
            bail!(LostHistory(format!("server {} has taken the place of {}", identity.server, from.server)));
        }
        // MySQL disconnects a replica when another uses its id. Configured ids are rarely above 2^31.
        let replica_id = fastrand::u32(1 << 31..);
        let offset = u32::try_from(from.offset)?;
        let suits_cdc = !identity.encrypted && extent == Extent::Stream;
        let plain = if suits_cdc { open_cdc(server.url(), replica_id, &from.file, offset)? } else { None };
        let transport = match plain {
            Some(events) => Transport::Cdc(BufReader::with_capacity(READ_BYTES, socket_of(events))),
            None => {
                let request = BinlogStreamRequest::new(replica_id).with_filename(from.file.as_bytes());
                let stream = runtime.block_on(open_async(conn, request.with_pos(from.offset), &identity.account))?;
                Transport::Async(Box::new(stream), runtime)
            }
        };
        Ok(Self { transport, packet: Vec::new(), account: identity.account })
    }

    /// The next event, with its header and checksum. A heartbeat comes each second.
    pub fn next(&mut self) -> Result<&[u8]> {
        self.packet.clear();
        self.packet.shrink_to(FULL_PACKET / 16);
        match &mut self.transport {
            Transport::Cdc(socket) => {
                read_packet(socket, &mut self.packet).context("the replica link broke")?;
                match self.packet.as_slice() {
                    [0, event @ ..] => Ok(event),
                    [0xFF, low, high, text @ ..] => {
                        let message = String::from_utf8_lossy(text.get(6..).unwrap_or(text));
                        Err(refusal(&self.account, u16::from_le_bytes([*low, *high]), &message))
                    }
                    _ => bail!("MySQL ended the replica link"),
                }
            }
            Transport::Async(stream, runtime) => loop {
                let read = || runtime.block_on(async { timeout(READ_TIMEOUT, stream.next()).await });
                let next = catch_unwind(AssertUnwindSafe(read)).map_err(|_| anyhow!("the replica link was garbled"))?;
                let event = next.context("the replica link went silent")?.context("MySQL ended the replica link")?;
                let event = event.map_err(|error| async_refusal(&self.account, error))?;
                // The library follows a compressed transaction with its contents. Those are read from the original.
                if event.footer().get_checksum_enabled() {
                    reassemble(&event, &mut self.packet);
                    return Ok(&self.packet);
                }
            },
        }
    }
}

/// None if mysql_cdc cannot log in to this account.
fn open_cdc(url: &MysqlUrl, server_id: u32, file: &str, offset: u32) -> Result<Option<BinlogEvents>> {
    let mut client = BinlogClient::new(ReplicaOptions {
        hostname: if url.host.contains(':') { format!("[{}]", url.host) } else { url.host.clone() },
        port: url.port,
        username: url.user.clone(),
        password: url.password.expose().into(),
        server_id,
        heartbeat_interval: HEARTBEAT,
        binlog: BinlogOptions::from_position(file.into(), offset),
        ..ReplicaOptions::default()
    });
    match catch_unwind(AssertUnwindSafe(|| client.replicate())) {
        Ok(Ok(events)) => Ok(Some(events)),
        Ok(Err(CdcError::IoError(error))) => Err(error).context("cannot open the replica link"),
        _ => Ok(None),
    }
}

/// mysql_cdc would make two system calls for each event, which is most of the cost of a small transaction.
fn socket_of(events: BinlogEvents) -> TcpStream {
    // SAFETY: in the version that Cargo.toml pins, the socket is the channel's only field, and the channel has no
    // destructor of its own. `transmute` compiles only if the sizes are equal, which leaves the field no other place.
    #[allow(clippy::missing_transmute_annotations, reason = "the channel's type cannot be named")]
    unsafe {
        std::mem::transmute(events.channel)
    }
}

/// Appends the next packet, joining the parts of one that is 16 MB or more.
fn read_packet(socket: &mut impl Read, packet: &mut Vec<u8>) -> io::Result<()> {
    loop {
        let mut header = [0; 4];
        socket.read_exact(&mut header)?;
        let (start, length) = (packet.len(), u32::from_le_bytes(header) as usize & FULL_PACKET);
        packet.resize(start + length, 0);
        socket.read_exact(&mut packet[start..])?;
        if length < FULL_PACKET {
            return Ok(());
        }
    }
}

async fn open_async(mut conn: Conn, request: BinlogStreamRequest<'_>, account: &str) -> Result<BinlogStream> {
    let open = async {
        let period = HEARTBEAT.as_nanos();
        // The link holds no lock, so the server may wait longer for it than for our other connections.
        let write_timeout = "net_write_timeout = CAST(GREATEST(@@global.net_write_timeout, 60) AS UNSIGNED)";
        conn.query_drop(format!(
            "SET @master_heartbeat_period = {period}, @mariadb_slave_capability = 4, {write_timeout}"
        ))
        .await?;
        conn.get_binlog_stream(request).await
    };
    timeout(CONNECT_TIMEOUT, open).await.context("cannot open the replica link")?.map_err(|e| async_refusal(account, e))
}

/// The event's bytes as they came, so that the checksum is verified in one place for both transports.
fn reassemble(event: &Event, raw: &mut Vec<u8>) {
    event.header().serialize(raw);
    raw.extend_from_slice(event.data());
    if event.header().event_type_raw() == FORMAT_DESCRIPTION {
        raw.extend(event.footer().get_checksum_alg().ok().flatten().map(|algorithm| algorithm as u8));
    }
    raw.extend(event.checksum().into_iter().flatten());
}

fn async_refusal(account: &str, error: mysql_async::Error) -> anyhow::Error {
    match error {
        mysql_async::Error::Server(refused) => refusal(account, refused.code, &refused.message),
        error => anyhow::Error::new(error).context("the replica link broke"),
    }
}

fn refusal(account: &str, code: u16, message: &str) -> anyhow::Error {
    match code {
        1045 | 1227 => missing_grant(account, message).into(),
        // A network failure on the server has this code too, but that error never reaches us.
        1236 => LostHistory(format!("MySQL cannot send its log from there ({message})")).into(),
        _ => anyhow!("MySQL ended the replica link: {message} ({code})"),
    }
}
