//! The packets of MySQL's protocol, over a plain or an encrypted socket.

use std::fmt;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

/// How long no byte may arrive. A packet may take any time, as long as its bytes keep coming.
const SILENCE: Duration = Duration::from_secs(11);
/// A longer packet is sent in parts of this length, followed by a shorter part.
const FULL_PART: usize = 0xFF_FFFF;
const READ_BYTES: usize = 32 << 10;

pub trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

/// As a reader, it gives the rest of the packet that was begun last.
pub struct Packets {
    stream: BufReader<Box<dyn Stream>>,
    /// The unread bytes of the current part.
    left: usize,
    has_another_part: bool,
    next_sequence: u8,
}

impl Packets {
    pub fn over(socket: TcpStream) -> io::Result<Self> {
        socket.set_read_timeout(Some(SILENCE))?;
        socket.set_write_timeout(Some(SILENCE))?;
        socket.set_nodelay(true)?;
        Ok(Self::new(Box::new(Socket(socket)), 0))
    }

    fn new(stream: Box<dyn Stream>, next_sequence: u8) -> Self {
        Self { stream: BufReader::with_capacity(READ_BYTES, stream), left: 0, has_another_part: false, next_sequence }
    }

    /// Puts a layer, such as TLS, around the stream. Bytes that arrived before it are dropped.
    pub fn wrap<E>(self, layer: impl FnOnce(Box<dyn Stream>) -> Result<Box<dyn Stream>, E>) -> Result<Self, E> {
        Ok(Self::new(layer(self.stream.into_inner())?, self.next_sequence))
    }

    /// Waits for the next packet. What is left of the previous one is skipped.
    pub fn begin(&mut self) -> io::Result<()> {
        while let unread @ 1.. = self.fill_buf()?.len() {
            self.consume(unread);
        }
        self.has_another_part = true;
        Ok(())
    }

    /// Appends bytes of the packet until it ends, or `bytes` has the length `most`.
    pub fn read_up_to(&mut self, most: usize, bytes: &mut Vec<u8>) -> io::Result<()> {
        while bytes.len() < most {
            let arrived = self.fill_buf()?;
            let length = arrived.len().min(most - bytes.len());
            if length == 0 {
                break;
            }
            bytes.extend_from_slice(&arrived[..length]);
            self.consume(length);
        }
        Ok(())
    }

    /// The next packet, which must be a short one.
    pub fn receive(&mut self) -> io::Result<Vec<u8>> {
        let mut packet = Vec::new();
        self.begin()?;
        self.read_up_to(FULL_PART, &mut packet)?;
        Ok(packet)
    }

    /// Answers the last packet with a short one.
    pub fn reply(&mut self, packet: &[u8]) -> io::Result<()> {
        let [low, middle, high, ..] = packet.len().to_le_bytes();
        let framed = [&[low, middle, high, self.next_sequence], packet].concat();
        self.next_sequence = self.next_sequence.wrapping_add(1);
        self.stream.get_mut().write_all(&framed).map_err(broken)
    }

    /// Starts a new exchange.
    pub fn command(&mut self, packet: &[u8]) -> io::Result<()> {
        self.next_sequence = 0;
        self.reply(packet)
    }
}

impl BufRead for Packets {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.left == 0 && self.has_another_part {
            let mut header = [0; 4];
            self.stream.read_exact(&mut header).map_err(broken)?;
            self.left = u32::from_le_bytes(header) as usize & FULL_PART;
            self.has_another_part = self.left == FULL_PART;
            self.next_sequence = header[3].wrapping_add(1);
        }
        if self.left == 0 {
            return Ok(&[]);
        }
        match self.stream.fill_buf().map_err(broken)? {
            [] => Err(broken(ErrorKind::UnexpectedEof.into())),
            arrived => Ok(&arrived[..arrived.len().min(self.left)]),
        }
    }

    fn consume(&mut self, length: usize) {
        self.left -= length;
        self.stream.consume(length);
    }
}

impl Read for Packets {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

/// A signal such as SIGCONT interrupts a call on a socket that has a time-out. The call is repeated here, below the TLS
/// layer, which would treat the interruption as a broken connection.
struct Socket(TcpStream);

fn uninterrupted(mut call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        uninterrupted(|| self.0.read(buffer))
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        uninterrupted(|| self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// A failure of the connection. It has a type so that a decoder does not mistake it for damage in an event.
#[derive(Debug)]
struct Broken(io::Error);

fn broken(error: io::Error) -> io::Error {
    io::Error::other(Broken(error))
}

pub fn is_broken_link(error: &anyhow::Error) -> bool {
    error.downcast_ref().and_then(io::Error::get_ref).is_some_and(|cause| cause.is::<Broken>())
}

impl fmt::Display for Broken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => f.write_str("the replica link went silent"),
            ErrorKind::UnexpectedEof => f.write_str("the replica link was closed"),
            _ => write!(f, "the replica link broke: {}", self.0),
        }
    }
}

impl std::error::Error for Broken {}

#[cfg(test)]
mod tests {
    use super::*;

    fn arriving(parts: &[&[u8]], cut: usize) -> Packets {
        let framed = |part: &&[u8]| [&(part.len() as u32).to_le_bytes()[..], part].concat();
        let mut bytes = parts.iter().map(framed).collect::<Vec<_>>().concat();
        bytes.truncate(bytes.len() - cut);
        Packets::new(Box::new(io::Cursor::new(bytes)), 0)
    }

    #[test]
    fn parts_are_joined_and_an_unread_rest_is_skipped() {
        let full = vec![7; FULL_PART];
        let mut packets = arriving(&[&full, b"", &full, b"end", &full, b"skipped", b"last"], 0);
        for (most, length) in [(usize::MAX, FULL_PART), (usize::MAX, FULL_PART + 3), (5, 5)] {
            let mut packet = Vec::new();
            packets.begin().unwrap();
            packets.read_up_to(most, &mut packet).unwrap();
            assert_eq!(packet.len(), length);
        }
        assert_eq!(packets.receive().unwrap(), b"last");
    }

    #[test]
    fn a_packet_that_is_cut_short_is_a_broken_link() {
        for cut in 1..=8 {
            assert!(is_broken_link(&arriving(&[b"four"], cut).receive().unwrap_err().into()));
        }
    }
}
