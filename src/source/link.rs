//! The replica connection. It logs in, asks for the log from a file and an offset, and hands over raw events.
//!
//! mysql_cdc opens it where it can, and [`login`] does elsewhere. From then on, [`packets`] reads it in both cases.

mod login;
mod packets;

use std::fmt;
use std::io::BufRead;
use std::net::TcpStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mysql_cdc::binlog_client::BinlogClient;
use mysql_cdc::binlog_events::BinlogEvents;
use mysql_cdc::binlog_options::BinlogOptions;
use mysql_cdc::errors::Error as CdcError;
use mysql_cdc::replica_options::ReplicaOptions;
use mysql_common::constants::Command;
use mysql_common::io::ParseBuf;
use mysql_common::packets::ComBinlogDump;
use mysql_common::proto::MySerialize;
use tokio::runtime::Handle;

use self::packets::Packets;
pub use self::packets::is_broken_link;
use super::events::LostHistory;
use super::position::Point;
use super::server::Server;
use super::session::{Identity, missing_grant, server_id_query};
use super::wire::{HEADER, TRANSACTION_PAYLOAD};
use crate::config::MysqlUrl;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// The memory that stays reserved after a large event.
const KEPT_BYTES: usize = 1 << 20;

/// The first byte of a packet from the server.
const OK: u8 = 0;
const ERROR: u8 = 0xFF;

/// Blocks, so it belongs on a thread of its own.
pub struct Link {
    packets: Packets,
    packet: Vec<u8>,
    account: Arc<str>,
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
        // An SQL connection goes first. It finds out whether to use TLS, and gives the remedy for a refused login.
        let (_, identity) = Handle::current().block_on(server.pool.connect())?;
        if identity.server != from.server {
            server.reconnect();
            bail!(LostHistory(format!("server {} has taken the place of {}", identity.server, from.server)));
        }
        // MySQL disconnects a replica when another uses its id. Configured ids are rarely above 2^31.
        let replica_id = fastrand::u32(1 << 31..);
        let offset = u32::try_from(from.offset)?;
        let suits_cdc = !identity.encrypted && extent == Extent::Stream;
        let plain = if suits_cdc { open_cdc(server.url(), replica_id, &from.file, offset)? } else { None };
        let packets = match plain {
            Some(events) => Packets::over(socket_of(events))?,
            None => {
                let request = ComBinlogDump::new(replica_id).with_filename(from.file.as_bytes()).with_pos(offset);
                request_log(server.url(), &identity, &request).context("cannot open the replica link")?
            }
        };
        Ok(Self { packets, packet: Vec::new(), account: identity.account })
    }

    /// The next event, with its header and checksum. A heartbeat comes each second.
    ///
    /// A compressed transaction is one event of any size, so only its header is returned. The reader has the rest.
    pub fn next(&mut self) -> Result<(&[u8], &mut dyn BufRead)> {
        self.packet.clear();
        self.packet.shrink_to(KEPT_BYTES);
        self.packets.begin()?;
        self.packets.read_up_to(1 + HEADER, &mut self.packet)?;
        if !matches!(self.packet[..], [OK, _, _, _, _, TRANSACTION_PAYLOAD, ..]) {
            self.packets.read_up_to(usize::MAX, &mut self.packet)?;
        }
        if let [OK, event @ ..] = self.packet.as_slice() {
            return Ok((event, &mut self.packets));
        }
        let refusal = Refusal::parse(&self.packet).context("MySQL ended the replica link")?;
        match refusal.code {
            1045 | 1227 => bail!(missing_grant(&self.account, &refusal.message)),
            // A network failure on the server has this code too, but that error never reaches us.
            1236 => bail!(LostHistory(format!("MySQL cannot send its log from there ({})", refusal.message))),
            _ => bail!("MySQL ended the replica link: {refusal}"),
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

/// For what mysql_cdc cannot do: TLS, an empty password, and some changes of authentication plugin.
fn request_log(url: &MysqlUrl, identity: &Identity, request: &ComBinlogDump<'_>) -> Result<Packets> {
    let mut packets = login::log_in(url, identity.encrypted)?;
    // The link holds no lock, so the server may wait longer for it than for our other connections.
    let settings = format!(
        "SET NAMES utf8mb4, @master_heartbeat_period = {}, @master_binlog_checksum = @@global.binlog_checksum, \
         @mariadb_slave_capability = 4, net_write_timeout = CAST(GREATEST(@@global.net_write_timeout, 60) AS UNSIGNED)",
        HEARTBEAT.as_nanos()
    );
    query(&mut packets, &settings)?;
    // Behind a load balancer, this connection may have reached another server than the SQL connection did.
    let server = query(&mut packets, server_id_query(identity.mariadb))?;
    ensure!(server == identity.server.as_bytes(), "another server has taken MySQL's address");
    packets.command(&serialized(request))?;
    Ok(packets)
}

/// Runs a statement that returns one value or none.
fn query(packets: &mut Packets, sql: &str) -> Result<Vec<u8>> {
    packets.command(&[&[Command::COM_QUERY as u8], sql.as_bytes()].concat())?;
    let mut receive = || accepted(packets.receive()?);
    if receive()?.starts_with(&[OK]) {
        return Ok(Vec::new());
    }
    let (_column, _end_of_columns, row, _end_of_rows) = (receive()?, receive()?, receive()?, receive()?);
    let value = ParseBuf(&row).checked_eat_lenenc_str();
    Ok(value.with_context(|| format!("MySQL gave an unexpected answer to {sql}"))?.to_vec())
}

fn serialized(packet: &impl MySerialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.serialize(&mut bytes);
    bytes
}

/// Fails if the packet is an error.
fn accepted(packet: Vec<u8>) -> Result<Vec<u8>> {
    match Refusal::parse(&packet) {
        Some(refusal) => bail!("{refusal}"),
        None => Ok(packet),
    }
}

struct Refusal {
    code: u16,
    message: String,
}

impl Refusal {
    fn parse(packet: &[u8]) -> Option<Self> {
        let [ERROR, low, high, text @ ..] = packet else { return None };
        // An error before the login has no SQL state.
        let message = if let [b'#', _, _, _, _, _, message @ ..] = text { message } else { text };
        Some(Self { code: u16::from_le_bytes([*low, *high]), message: String::from_utf8_lossy(message).into() })
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.message, self.code)
    }
}
