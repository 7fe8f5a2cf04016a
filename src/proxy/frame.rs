//! Frames on a connection from the engine: a 4-byte big-endian length, then that many bytes.
//!
//! For TCP an empty frame is a FIN, and a socket that closes without one is a reset. For UDP a frame is a datagram.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub const HEADER: usize = 4;
pub const LARGEST: usize = 64 << 10;

pub async fn read_length(from: &mut (impl AsyncRead + Unpin)) -> io::Result<usize> {
    let length = usize::try_from(from.read_u32().await?).ok().filter(|length| *length <= LARGEST);
    length.ok_or_else(|| io::ErrorKind::InvalidData.into())
}

pub async fn read(from: &mut (impl AsyncRead + Unpin), payload: &mut Vec<u8>) -> io::Result<()> {
    payload.resize(read_length(from).await?, 0);
    from.read_exact(payload).await.map(drop)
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

    pub async fn send(&mut self, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        if let Some((header, payload)) = self.0.split_first_chunk_mut::<HEADER>() {
            *header = u32::try_from(payload.len()).map_err(io::Error::other)?.to_be_bytes();
        }
        to.write_all(&self.0).await
    }
}
