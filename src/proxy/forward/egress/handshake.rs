//! Reads where a SOCKS5 or an HTTP CONNECT client wants to go. It takes no byte beyond that from the socket, which the
//! engine then gets.

use std::io;
use std::net::IpAddr;

use hyper::StatusCode;
use hyper::http::uri::Authority;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const SOCKS: u8 = 5;
const NO_AUTHENTICATION: u8 = 0;
const MAX_HEAD_BYTES: usize = 8 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tunnel {
    Socks,
    Connect,
}

/// Why a client does not get its connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    Malformed,
    Unsupported,
    NotAllowed,
    Unknown,
    Refused,
    Unreachable,
}

impl Failure {
    /// Its code in SOCKS5 (RFC 1928), and in HTTP.
    pub fn codes(self) -> (u8, StatusCode) {
        match self {
            Self::Malformed => (1, StatusCode::BAD_REQUEST),
            Self::Unsupported => (7, StatusCode::NOT_IMPLEMENTED),
            Self::NotAllowed => (2, StatusCode::FORBIDDEN),
            Self::Unknown => (4, StatusCode::BAD_GATEWAY),
            Self::Refused => (5, StatusCode::BAD_GATEWAY),
            Self::Unreachable => (4, StatusCode::GATEWAY_TIMEOUT),
        }
    }
}

impl Tunnel {
    /// None for a client that sends whole requests. No other method of HTTP starts like CONNECT, except WebDAV's COPY.
    pub async fn of(client: &TcpStream) -> io::Result<Option<Self>> {
        let mut start = [0; 3];
        let length = client.peek(&mut start).await?;
        Ok(match &start[..length] {
            [] => return Err(io::ErrorKind::UnexpectedEof.into()),
            // An older version of SOCKS, or TLS.
            [first, ..] if !first.is_ascii_alphabetic() => Some(Self::Socks),
            start => b"CON".starts_with(start).then_some(Self::Connect),
        })
    }

    pub fn success(self) -> &'static [u8] {
        match self {
            Self::Socks => &[SOCKS, 0, 0, 1, 0, 0, 0, 0, 0, 0],
            Self::Connect => b"HTTP/1.1 200 OK\r\n\r\n",
        }
    }

    pub fn failure(self, failure: Failure) -> Vec<u8> {
        let (code, status) = failure.codes();
        match self {
            Self::Socks => vec![SOCKS, code, 0, 1, 0, 0, 0, 0, 0, 0],
            Self::Connect => format!("HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n").into(),
        }
    }

    /// A name or an address, and a port.
    pub async fn read(self, client: &mut TcpStream) -> io::Result<Result<(String, u16), Failure>> {
        match self {
            Self::Socks => read_socks(client).await,
            Self::Connect => Ok(parse_connect(&read_head(client).await?).ok_or(Failure::Malformed)),
        }
    }
}

async fn read_array<const N: usize>(client: &mut TcpStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    client.read_exact(&mut bytes).await.map(|_| bytes)
}

async fn read_counted(client: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await.map(|_| bytes)
}

async fn read_socks(client: &mut TcpStream) -> io::Result<Result<(String, u16), Failure>> {
    if client.read_u8().await? != SOCKS {
        return Ok(Err(Failure::Malformed));
    } else if !read_counted(client).await?.contains(&NO_AUTHENTICATION) {
        client.write_all(&[SOCKS, 0xff]).await?;
        return Err(io::Error::other(
            "the client wants to authenticate; remove the user and the password from its proxy's URL",
        ));
    }
    client.write_all(&[SOCKS, NO_AUTHENTICATION]).await?;
    let [version, command, _, kind] = read_array(client).await?;
    let name = match (version, kind) {
        (SOCKS, 1) => Ok(IpAddr::from(read_array::<4>(client).await?).to_string()),
        (SOCKS, 4) => Ok(IpAddr::from(read_array::<16>(client).await?).to_string()),
        (SOCKS, 3) => String::from_utf8(read_counted(client).await?),
        _ => return Ok(Err(Failure::Malformed)),
    };
    let port = client.read_u16().await?;
    Ok(if command == 1 { name.map(|name| (name, port)).or(Err(Failure::Malformed)) } else { Err(Failure::Unsupported) })
}

/// Stops early at the limit.
async fn read_head(client: &mut TcpStream) -> io::Result<Vec<u8>> {
    let (mut head, mut next) = (Vec::new(), [0; 512]);
    let is_whole = |head: &[u8]| head.ends_with(b"\n\r\n") || head.ends_with(b"\n\n");
    while !is_whole(&head) && head.len() < MAX_HEAD_BYTES {
        let (available, before) = (client.peek(&mut next).await?, head.len());
        head.extend(&next[..available]);
        head.truncate((before..head.len()).find(|end| is_whole(&head[..*end])).unwrap_or(head.len()));
        client.read_exact(&mut next[..(head.len() - before).max(1)]).await?;
    }
    Ok(head)
}

fn parse_connect(head: &[u8]) -> Option<(String, u16)> {
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut request = httparse::Request::new(&mut headers);
    request.parse(head).ok().filter(|status| status.is_complete() && request.method == Some("CONNECT"))?;
    let authority: Authority = request.path?.parse().ok()?;
    Some((authority.host().to_owned(), authority.port_u16()?))
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_handshake_leaves_the_data_that_follows_it() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let long = [&b"CONNECT db:1 HTTP/1.1\r\nX: "[..], &[b'a'; 9000]].concat();
        for (sent, expected) in [
            (&b"\x05\x02\x02\x00\x05\x01\x00\x03\x02db\x00\x16"[..], Ok(("db", 22))),
            (b"\x05\x01\x00\x05\x01\x00\x01\x64\x40\x00\x01\x00\x50", Ok(("100.64.0.1", 80))),
            (b"\x05\x01\x00\x05\x03\x00\x01\x00\x00\x00\x00\x00\x00", Err(Failure::Unsupported)),
            (b"\x04\x01\x00\x50", Err(Failure::Malformed)),
            (b"CONNECT [fd7a::1]:443 HTTP/1.1\r\nHost: x\r\n\r\n", Ok(("[fd7a::1]", 443))),
            (b"CONNECT db:22 HTTP/1.0\n\n", Ok(("db", 22))),
            (b"CONNECT db HTTP/1.1\r\n\r\n", Err(Failure::Malformed)),
            (&long, Err(Failure::Malformed)),
        ] {
            let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            client.write_all(&[sent, b"data"].concat()).await.unwrap();
            client.shutdown().await.unwrap();
            let (mut server, mut rest) = (listener.accept().await.unwrap().0, String::new());
            let read = Tunnel::of(&server).await.unwrap().unwrap().read(&mut server).await.unwrap();
            assert_eq!(read, expected.map(|(name, port)| (name.to_owned(), port)));
            server.read_to_string(&mut rest).await.unwrap();
            assert!(read.is_err() || rest == "data", "{rest}");
        }
    }
}
