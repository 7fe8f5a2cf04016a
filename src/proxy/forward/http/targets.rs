//! Escapes what clients such as `curl -g` leave unescaped in a request's target, and hyper refuses.
//!
//! hyper still decides the framing alone. It reads the result, and the backend gets each request framed anew.

mod http1;
mod http2;

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use hyper::body::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

pub use self::http2::SavedTargets;
use crate::proxy::forward::backend_tls::Socket;

pub struct EscapingSocket {
    socket: Box<dyn Socket>,
    scanner: Scanner,
    unread: Bytes,
}

struct Scanner {
    /// How many bytes pass as they are, before `protocol` gets the next.
    skip: u64,
    protocol: Protocol,
    saved: Arc<SavedTargets>,
}

enum Protocol {
    Http1(http1::Lines),
    Http2(http2::Frames),
}

impl EscapingSocket {
    pub fn new(socket: Box<dyn Socket>, saved: Arc<SavedTargets>) -> Self {
        let scanner = Scanner { skip: 0, protocol: Protocol::Http1(http1::Lines::default()), saved };
        Self { socket, scanner, unread: Bytes::new() }
    }
}

impl Scanner {
    fn scan(&mut self, mut input: &[u8]) -> Vec<u8> {
        let mut output = Vec::with_capacity(input.len());
        while !input.is_empty() {
            let skipped = input.len().min(self.skip.try_into().unwrap_or(usize::MAX));
            output.extend_from_slice(input.split_off(..skipped).unwrap_or_default());
            self.skip -= skipped as u64;
            self.skip += match &mut self.protocol {
                Protocol::Http2(frames) => frames.scan(&mut input, &mut output, &self.saved),
                Protocol::Http1(lines) => lines.scan(&mut input, &mut output).unwrap_or_else(|| {
                    self.protocol = Protocol::Http2(http2::Frames::default());
                    http2::REST_OF_PREFACE
                }),
            };
        }
        output
    }
}

impl AsyncRead for EscapingSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        while self.unread.is_empty() {
            ready!(Pin::new(&mut self.socket).poll_read(context, buffer))?;
            let read = buffer.filled().get(start..).unwrap_or_default();
            if let Some(left) = self.scanner.skip.checked_sub(read.len() as u64) {
                self.scanner.skip = left;
                return Poll::Ready(Ok(()));
            }
            self.unread = self.scanner.scan(read).into();
            buffer.set_filled(start);
        }
        let length = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.copy_to_bytes(length));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for EscapingSocket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, data)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_request_lines_change_however_the_bytes_arrive() {
        let request = |target: &str, rest: &str| format!("POST {target} HTTP/1.1\r\nEtag: \"<>\"\r\n{rest}");
        let all = |target: &str| {
            let body = "GET /?\" HTTP/1.1\r\n\r\n";
            let chunked = format!(
                "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n14;a=\"\r\n{body}\r\n0\r\nT: \"\r\n\r\n"
            );
            let rests = [
                "\r\n\r\n",
                &format!("content-length:  20 \n\n{body}"),
                &chunked,
                &format!("Upgrade: a\r\n\r\n{body}"),
            ];
            rests.map(|rest| request(target, rest)).concat()
        };
        for size in [1, 7, 1000] {
            let mut scanner = EscapingSocket::new(Box::new(tokio::io::empty()), Arc::default()).scanner;
            let output: Vec<_> =
                all("/\"`<?\"`>").as_bytes().chunks(size).flat_map(|chunk| scanner.scan(chunk)).collect();
            assert_eq!(String::from_utf8(output).unwrap(), all("/\"%60%3C?%22`%3E"));
        }
    }
}
