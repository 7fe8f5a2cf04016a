//! Frames on a connection from the engine: a 4-byte big-endian length, then that many bytes.
//!
//! For TCP an empty frame is a FIN, and a socket that closes without one is a reset. For UDP a frame is a datagram.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const HEADER: usize = 4;
pub const SMALL: usize = 2 << 10;
pub const LARGEST: usize = 64 << 10;

pub async fn read_length(from: &mut (impl AsyncRead + Unpin)) -> io::Result<usize> {
    let length = usize::try_from(from.read_u32().await?).ok().filter(|length| *length <= LARGEST);
    length.ok_or_else(|| io::ErrorKind::InvalidData.into())
}

pub async fn read(from: &mut (impl AsyncRead + Unpin), payload: &mut Vec<u8>) -> io::Result<()> {
    payload.resize(read_length(from).await?, 0);
    from.read_exact(payload).await.map(drop)
}

/// Empties a stream's buffer, and leaves it large only while much is flowing. Most connections are mostly idle.
pub fn refit(buffer: &mut Vec<u8>) {
    let wanted = if buffer.len() < SMALL { SMALL } else { LARGEST };
    if buffer.capacity() != wanted {
        *buffer = Vec::with_capacity(wanted);
    }
    buffer.clear();
}

/// Takes the payloads out of a stream of frames, however it is cut up.
#[derive(Default)]
pub struct Incoming {
    header: Vec<u8>,
    left: usize,
}

impl Incoming {
    /// The next piece of payload in `bytes`, which is empty for a FIN.
    pub fn next<'a>(&mut self, bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
        if self.left == 0 {
            self.header.extend(bytes.split_off(..bytes.len().min(HEADER - self.header.len()))?);
            self.left = u32::from_be_bytes(*self.header.first_chunk()?) as usize;
            self.header.clear();
            if self.left == 0 {
                return Some(&[]);
            }
        }
        let payload = bytes.split_off(..bytes.len().min(self.left)).filter(|payload| !payload.is_empty())?;
        self.left -= payload.len();
        Some(payload)
    }
}

/// A buffer with room for a header, so that a frame goes out in one write. Pages that no payload reaches stay untouched.
pub struct Outgoing(Vec<u8>);

impl Outgoing {
    pub fn with_capacity(payload: usize) -> Self {
        Self(Vec::with_capacity(HEADER + payload))
    }

    /// The buffer to append the next payload to.
    pub fn begin(&mut self) -> &mut Vec<u8> {
        self.0.clear();
        self.0.extend([0; HEADER]);
        &mut self.0
    }

    /// The same for a stream, with the size that its last payload calls for.
    pub fn refit(&mut self) -> &mut Vec<u8> {
        refit(&mut self.0);
        self.begin()
    }

    pub async fn send(&mut self, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        if let Some((header, payload)) = self.0.split_first_chunk_mut::<HEADER>() {
            *header = u32::try_from(payload.len()).map_err(io::Error::other)?.to_be_bytes();
        }
        to.write_all(&self.0).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn payloads_come_out_whole_however_the_stream_is_cut() {
        let wire = b"\0\0\0\x02ab\0\0\0\x05\0\0\0\0c\0\0\0\0";
        for size in 1..=wire.len() {
            let (mut frames, mut text) = (Incoming::default(), Vec::<u8>::new());
            for mut bytes in wire.chunks(size) {
                while let Some(payload) = frames.next(&mut bytes) {
                    text.extend(if payload.is_empty() { b"FIN" } else { payload });
                }
            }
            assert_eq!(text, b"ab\0\0\0\0cFIN");
        }
    }
}
