//! The proxy's end of the connections socket. It keeps message boundaries, so that each passed socket arrives together
//! with its command.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::unix::pipe;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Mutex;
use tokio::time::sleep;

const FULL_RETRY: Duration = Duration::from_millis(1);

pub fn listen(path: &Path) -> io::Result<UnixListener> {
    let socket = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
    socket.bind(&SockAddr::unix(path)?)?;
    socket.listen(8)?;
    UnixListener::from_std(OwnedFd::from(socket).into())
}

/// tokio's sockets always wait to be writable too, which would wake the proxy each time that the engine reads a message.
/// So this one is registered as a pipe's reading end, and polled while it is full.
pub struct EngineSocket {
    socket: pipe::Receiver,
    /// Lets only one sender poll.
    sending: Mutex<()>,
}

impl EngineSocket {
    pub fn new(engine: UnixStream) -> io::Result<Self> {
        let socket = pipe::Receiver::from_owned_fd_unchecked(engine.into_std()?.into())?;
        Ok(Self { socket, sending: Mutex::default() })
    }

    /// Returns the message's length, which is 0 once the engine has exited.
    pub async fn receive(&self, message: &mut [u8]) -> io::Result<usize> {
        // `AsyncRead` assumes that a short read has emptied the socket. That is true only for a byte stream.
        loop {
            self.socket.readable().await?;
            match self.socket.try_read(message) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
        }
    }

    pub async fn send(&self, message: &[u8], socket: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let try_send = || {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut attachment = SendAncillaryBuffer::new(&mut space);
            if socket.is_some() {
                attachment.push(SendAncillaryMessage::ScmRights(socket.as_slice()));
            }
            sendmsg(&self.socket, &[IoSlice::new(message)], &mut attachment, SendFlags::NOSIGNAL)
        };
        let _turn = self.sending.lock().await;
        loop {
            match try_send() {
                // Boxed, so that an open connection does not keep a timer's memory.
                Err(Errno::AGAIN) => Box::pin(sleep(FULL_RETRY)).await,
                outcome => return Ok(outcome.map(drop)?),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::future::try_join_all;
    use futures::poll;

    use super::*;

    #[tokio::test]
    async fn senders_wait_while_the_socket_is_full_and_no_message_is_lost() {
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::SEQPACKET.nonblocking(), None).unwrap();
        ours.set_send_buffer_size(0).unwrap();
        let [ours, theirs] =
            [ours, theirs].map(|end| EngineSocket::new(UnixStream::from_std(end.into()).unwrap()).unwrap());
        let messages = (0..30).map(|number| [number]).collect::<Vec<_>>();
        let mut sending = try_join_all(messages.iter().map(|message| ours.send(message, None)));
        assert!(poll!(&mut sending).is_pending());
        let receiving = async {
            let mut received = vec![[0]; messages.len()];
            for message in &mut received {
                theirs.receive(message).await?;
            }
            Ok(received)
        };
        let (_, received) = tokio::try_join!(sending, receiving).unwrap();
        assert_eq!(received, messages);
    }
}
