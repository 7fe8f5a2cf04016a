//! Questions to the engine, each on a connection of its own.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use super::protocol::{ActivePeers, Caller, Certificate, DeviceId, Peer, Request};
use crate::model::Protocol;
use crate::proxy::frame::Outgoing;

#[derive(Clone)]
pub struct Requests {
    pub(super) socket: PathBuf,
}

impl Requests {
    pub fn at(socket: PathBuf) -> Self {
        Self { socket }
    }

    /// A connection through the tailnet, in frames.
    pub async fn dial(&self, device: DeviceId, protocol: Protocol, address: SocketAddr) -> io::Result<UnixStream> {
        self.ask(&Request::Dial { device, protocol, address }).await.map(|((), stream)| stream)
    }

    /// Those of the names and addresses that the device can reach.
    pub async fn resolve(&self, device: DeviceId, names: &[&str]) -> io::Result<HashMap<String, Peer>> {
        Ok(self.ask(&Request::Resolve { device, names }).await?.0)
    }

    pub async fn who_is(&self, device: DeviceId, address: SocketAddr) -> io::Result<Caller> {
        Ok(self.ask(&Request::WhoIs { device, address }).await?.0)
    }

    pub async fn certificate(&self, device: DeviceId) -> io::Result<Certificate> {
        Ok(self.ask(&Request::Certificate { device }).await?.0)
    }

    pub async fn peers(&self, device: DeviceId) -> io::Result<ActivePeers> {
        Ok(self.ask(&Request::Peers { device }).await?.0)
    }

    /// Whether the device has a connection to the control server now.
    pub async fn is_connected(&self, device: DeviceId) -> bool {
        matches!(self.ask(&Request::Connected { device }).await, Ok((true, _)))
    }

    async fn ask<T: DeserializeOwned>(&self, request: &Request<'_>) -> io::Result<(T, UnixStream)> {
        let mut stream = UnixStream::connect(&self.socket).await?;
        let mut frame = Outgoing::with_capacity(0);
        serde_json::to_writer(frame.begin(), request)?;
        frame.send(&mut stream).await?;
        let (length, mut reply) = (stream.read_u32().await?, Vec::new());
        (&mut stream).take(length.into()).read_to_end(&mut reply).await?;
        // serde's own message could quote a key.
        let reply: Result<T, String> =
            serde_json::from_slice(&reply).map_err(|_| io::Error::other("the engine's reply is unreadable"))?;
        Ok((reply.map_err(io::Error::other)?, stream))
    }
}
