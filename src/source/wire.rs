//! The bytes of single events, for MySQL and MariaDB alike.

use super::compressed;
use super::gtid::{Gtid, GtidSet};
use super::statement::{Statement, classify};
use crate::document::RowsKind;
use anyhow::{Context, Result, ensure};
use mysql_common::binlog::BinlogCtx;
use mysql_common::binlog::consts::BinlogVersion;
use mysql_common::binlog::events::{FormatDescriptionEvent, GtidEvent};
use mysql_common::io::ParseBuf;
use std::borrow::Cow;
use uuid::Uuid;

pub const HEADER: usize = 19;
pub const CHECKSUM: usize = 4;
pub const ARTIFICIAL: u16 = 0x20;
pub const IGNORABLE: u16 = 0x80;

pub const QUERY: u8 = 2;
pub const STOP: u8 = 3;
pub const ROTATE: u8 = 4;
pub const FORMAT_DESCRIPTION: u8 = 15;
pub const XID: u8 = 16;
pub const EXECUTE_LOAD_QUERY: u8 = 18;
pub const TABLE_MAP: u8 = 19;
pub const HEARTBEATS: [u8; 2] = [27, 41];
pub const GTID: u8 = 33;
pub const ANONYMOUS_GTID: u8 = 34;
pub const PREVIOUS_GTIDS: u8 = 35;
pub const XA_PREPARE: u8 = 38;
pub const TRANSACTION_PAYLOAD: u8 = 40;
pub const TAGGED_GTID: u8 = 42;
pub const MARIA_GTID: u8 = 162;
pub const MARIA_GTID_LIST: u8 = 163;
pub const MARIA_COMPRESSED_QUERY: u8 = 165;
/// A statement's variables and files, comments on rows, group membership and MariaDB's bookkeeping.
pub const WITHOUT_EFFECT: [u8; 14] = [STOP, 5, 9, 11, 13, 14, 17, 28, 29, 36, 37, 160, 161, 164];

pub struct Header {
    pub seconds: u32,
    pub kind: u8,
    server: u32,
    pub end: u32,
    pub flags: u16,
}

impl Header {
    pub fn parse(raw: &[u8]) -> Result<Self> {
        let mut bytes = ParseBuf(raw.get(..HEADER).context("cut short")?);
        let (seconds, kind, server) = (bytes.eat_u32_le(), bytes.eat_u8(), bytes.eat_u32_le());
        // A transaction payload is read while it arrives, so its size is checked at its end.
        ensure!(bytes.eat_u32_le() as usize == raw.len() || kind == TRANSACTION_PAYLOAD, "its size is wrong");
        Ok(Self { seconds, kind, server, end: bytes.eat_u32_le(), flags: bytes.eat_u16_le() })
    }
}

/// The size that an event's header gives, or 0 if the header is cut short.
pub fn event_size(raw: &[u8]) -> usize {
    raw.get(9..).and_then(|rest| rest.first_chunk()).map_or(0, |size| u32::from_le_bytes(*size) as usize)
}

/// The GTID, whether the transaction lasts until a commit, and the time of that commit.
pub fn begin(header: &Header, body: &[u8]) -> Option<(Option<Gtid>, bool, u64)> {
    let mut bytes = ParseBuf(body);
    Some(match header.kind {
        MARIA_GTID => {
            const STANDALONE: u8 = 1;
            let (sequence, domain) = (bytes.checked_eat_u64_le()?, bytes.checked_eat_u32_le()?);
            let gtid = Gtid::Maria { domain, server: header.server, sequence };
            // The end of its second, so that a start at a time within that second does not miss it.
            (Some(gtid), bytes.checked_eat_u8()? & STANDALONE == 0, u64::from(header.seconds) * 1_000_000 + 999_999)
        }
        TAGGED_GTID => {
            let description = FormatDescriptionEvent::new(BinlogVersion::Version4);
            let event: GtidEvent = bytes.parse(BinlogCtx::new(HEADER + body.len(), &description, TAGGED_GTID)).ok()?;
            let origin = (Uuid::from_bytes(event.sid()), event.tag().map_or("", |tag| tag.as_str()).into());
            (Some(Gtid::Mysql { origin, number: event.gno() }), false, event.immediate_commit_timestamp())
        }
        kind => {
            let origin = (Uuid::from_slice(&bytes.checked_eat(17)?[1..]).ok()?, "".into());
            let number = bytes.checked_eat_u64_le()?;
            let precise = bytes.checked_eat(17).and_then(|_| bytes.checked_eat_u56_le());
            let committed_at = precise.map_or(u64::from(header.seconds) * 1_000_000, |micros| micros & !(1 << 55));
            ((kind == GTID).then_some(Gtid::Mysql { origin, number }), false, committed_at)
        }
    })
}

/// The id of the connection that ran the statement, and the statement.
pub fn query(kind: u8, body: &[u8]) -> Result<(u32, Statement)> {
    let [a, b, c, d, .., name_length, _, _, low, high] = *body.first_chunk::<13>().context("cut short")?;
    let name_start = if kind == EXECUTE_LOAD_QUERY { 26 } else { 13 } + usize::from(u16::from_le_bytes([low, high]));
    let sql_start = name_start + usize::from(name_length) + 1;
    ensure!(sql_start <= body.len(), "cut short");
    let body = match kind {
        MARIA_COMPRESSED_QUERY => Cow::Owned(compressed::inflate_after(body, sql_start)?),
        _ => Cow::Borrowed(body),
    };
    let database = String::from_utf8_lossy(&body[name_start..sql_start - 1]);
    Ok((u32::from_le_bytes([a, b, c, d]), classify(&body[sql_start..], &database)))
}

pub type Rows<'a> = (u64, RowsKind, Cow<'a, [u8]>);

/// None for an event that holds no rows.
pub fn rows(event: u8, body: &[u8]) -> Result<Option<Rows<'_>>> {
    let kind = match event {
        23 | 30 | 166 | 169 => RowsKind::Write,
        24 | 31 | 167 | 170 => RowsKind::Update,
        25 | 32 | 168 | 171 => RowsKind::Delete,
        39 => RowsKind::PartialUpdate,
        _ => return Ok(None),
    };
    let mut bytes = ParseBuf(body);
    let table_id = bytes.checked_eat_u64_le().context("cut short")? & 0xFFFF_FFFF_FFFF;
    if matches!(event, 30..=39 | 169..) {
        let extra = bytes.checked_eat_u16_le().and_then(|length| length.checked_sub(2));
        extra.and_then(|length| bytes.checked_eat(length.into())).context("cut short")?;
    }
    let rows = bytes.0;
    if event < 166 {
        return Ok(Some((table_id, kind, Cow::Borrowed(rows))));
    }
    let bitmap = bytes.checked_eat_lenenc_int().context("cut short")?.div_ceil(8) as usize;
    let plain = rows.len() - bytes.len() + if kind == RowsKind::Update { 2 * bitmap } else { bitmap };
    Ok(Some((table_id, kind, Cow::Owned(compressed::inflate_after(rows, plain)?))))
}

/// mysql_common's reader allocates whatever the counts say, so it is not used on these.
pub fn earlier_gtids(kind: u8, body: &[u8], gtids: &mut GtidSet) -> Option<()> {
    let mut body = ParseBuf(body);
    if kind == MARIA_GTID_LIST {
        for _ in 0..body.checked_eat_u32_le()? & 0x0FFF_FFFF {
            let (domain, server) = (body.checked_eat_u32_le()?, body.checked_eat_u32_le()?);
            gtids.insert(&Gtid::Maria { domain, server, sequence: body.checked_eat_u64_le()? });
        }
        return Some(());
    }
    let count = body.checked_eat_u64_le()?;
    let tagged = count >> 56 != 0;
    for _ in 0..if tagged { count << 8 >> 16 } else { count } {
        let uuid = Uuid::from_slice(body.checked_eat(16)?).ok()?;
        let length = if tagged { body.checked_eat_u8()? >> 1 } else { 0 };
        let tag = body.checked_eat(length.into())?;
        tag.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_').then_some(())?;
        let origin = (uuid, str::from_utf8(tag).ok()?.into());
        for _ in 0..body.checked_eat_u64_le()? {
            gtids.insert_range(&origin, body.checked_eat_u64_le()?..body.checked_eat_u64_le()?);
        }
    }
    Some(())
}
