//! MySQL's compressed transactions and MariaDB's compressed events. Memory grows only with bytes really inflated.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Context, Result, bail, ensure};
use flate2::CrcReader;
use mysql_common::io::ReadMysqlExt;

use super::wire::{CHECKSUM, HEADER, event_size};

/// Calls `visit` with each event inside a transaction payload, while that arrives. Only one of them is held at a time.
///
/// `payload` is the whole event, of `size` bytes. Its checksum comes last, so the second argument of `visit` says whether
/// the payload is known to be intact. That is true only for the last event, which is the commit.
pub fn each_event(
    mut payload: impl BufRead,
    size: usize,
    checksummed: bool,
    mut visit: impl FnMut(&[u8], bool) -> Result<()>,
) -> Result<()> {
    let size = size.saturating_sub(if checksummed { CHECKSUM } else { 0 });
    let mut summed = CrcReader::new(payload.by_ref().take(size as u64));
    summed.read_exact(&mut [0; HEADER])?;
    let (mut events, mut event) = (inflating(&mut summed)?, Vec::new());
    loop {
        event.resize(HEADER, 0);
        events.read_exact(&mut event)?;
        let size = event_size(&event);
        ensure!((HEADER..=1 << 30).contains(&size), "an inner event has an impossible size");
        events.by_ref().take((size - HEADER) as u64).read_to_end(&mut event)?;
        ensure!(event.len() == size, "an inner event is cut short");
        if events.fill_buf()?.is_empty() {
            break;
        }
        visit(&event, false)?;
    }
    drop(events);

    let (sum, unread, mut trailer) = (summed.crc().sum().to_le_bytes(), summed.get_ref().limit(), Vec::new());
    payload.take(CHECKSUM as u64 + 1).read_to_end(&mut trailer)?;
    ensure!(unread == 0 && trailer.len() == if checksummed { CHECKSUM } else { 0 }, "its size is wrong");
    ensure!(!checksummed || trailer == sum, "its checksum is wrong");
    visit(&event, true)
}

/// Reads the fields at the start of a payload's body, and returns a reader of the events after them.
fn inflating<'a>(body: &'a mut impl BufRead) -> Result<Box<dyn BufRead + 'a>> {
    const END: u64 = 0;
    const ALGORITHM: u64 = 2;
    let mut algorithm = None;
    loop {
        let field = body.read_lenenc_int()?;
        if field == END {
            break;
        }
        let length = body.read_lenenc_int()?;
        let mut value = body.by_ref().take(length);
        if field == ALGORITHM {
            algorithm = Some(value.read_lenenc_int()?);
        }
        io::copy(&mut value, &mut io::sink())?;
    }
    Ok(match algorithm {
        Some(0) => Box::new(BufReader::new(zstd::Decoder::with_buffer(body)?)),
        Some(255) => Box::new(body),
        _ => bail!("unknown compression"),
    })
}

/// A MariaDB event whose first `plain` bytes are not compressed.
pub fn inflate_after(body: &[u8], plain: usize) -> Result<Vec<u8>> {
    let (start, packed) = body.split_at_checked(plain).context("cut short")?;
    let (flags, packed) = packed.split_first().context("cut short")?;
    let (length, packed) = packed.split_at_checked(usize::from(flags & 7).min(4)).context("cut short")?;
    let length = length.iter().fold(0, |length, &byte| length << 8 | u64::from(byte));
    let mut inflated = start.to_vec();
    let read = flate2::bufread::ZlibDecoder::new(packed).take(length).read_to_end(&mut inflated)?;
    ensure!(read as u64 == length, "compressed data is cut short");
    Ok(inflated)
}
