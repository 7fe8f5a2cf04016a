//! Requests to the engine. Each uses its own connection.

use super::protocol::{ApiEvent, AppSettings, ExecSession, NewConnection};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::protocol::{ActivePeers, DeviceId, DeviceRouting, EngineRequest, Order, Peer, Reach, ReachTarget, Service};
use crate::crd::Router;
use crate::model::Caller;

#[derive(Clone)]
pub struct Requests {
    pub(super) socket: PathBuf,
}

impl Requests {
    pub fn at(socket: PathBuf) -> Self {
        Self { socket }
    }

    /// Resolves names and addresses to peers. Targets that the device cannot reach are left out.
    pub async fn resolve(&self, device: DeviceId, names: &[String]) -> io::Result<HashMap<String, Peer>> {
        self.ask(&EngineRequest::Resolve { device, names }).await
    }

    /// The caller has the capabilities that the tailnet grants on the address that it dialled.
    pub async fn who_is(&self, device: DeviceId, address: SocketAddr, dialed: SocketAddr) -> io::Result<Caller> {
        self.ask(&EngineRequest::WhoIs { device, address, dialed }).await
    }

    /// None if the control server issues no certificates. `account_key` is used only if the device has no ACME account yet.
    pub async fn certificate(
        &self,
        device: DeviceId,
        service: Option<&str>,
        account_key: &str,
        renew: bool,
    ) -> io::Result<Option<Order>> {
        self.ask(&EngineRequest::Certificate { device, service, account_key, renew }).await
    }

    /// When the certificate authority wants this certificate renewed.
    pub async fn renewal_time(&self, device: DeviceId, chain: &str) -> io::Result<Timestamp> {
        self.ask(&EngineRequest::RenewalTime { device, chain }).await
    }

    /// Opens exactly these ports to the internet. The error is about a port that the tailnet does not allow.
    pub async fn set_funnel(&self, device: DeviceId, ports: &[u16]) -> io::Result<()> {
        self.ask(&EngineRequest::Funnel { device, ports }).await
    }

    /// Advertises exactly this router's routes.
    pub async fn set_routes(&self, device: DeviceId, router: Option<&Router>) -> io::Result<DeviceRouting> {
        let all = &router.map(Router::advertised).unwrap_or_default();
        self.ask(&EngineRequest::Routes { device, routes: all, app: AppSettings::of(router) }).await
    }

    /// Makes the device a peer relay until it stops. Returns whether it listens.
    pub async fn set_relay(&self, device: DeviceId, port: u16, endpoints: &BTreeSet<SocketAddr>) -> io::Result<bool> {
        self.ask(&EngineRequest::Relay { device, port, endpoints }).await
    }

    pub async fn record_event(
        &self,
        client: &NewConnection,
        recorders: &[SocketAddr],
        event: &ApiEvent<'_>,
    ) -> io::Result<()> {
        self.ask(&EngineRequest::Event { device: client.device, address: client.client, recorders, event }).await
    }

    /// Returns once a recorder has taken the session.
    pub async fn record_session(
        &self,
        client: &NewConnection,
        recorders: &[SocketAddr],
        session: &ExecSession,
    ) -> io::Result<(Upload, Verdict)> {
        let request = EngineRequest::Session { device: client.device, address: client.client, recorders, session };
        let (reader, writer) = self.send(&request).await?.into_split();
        let mut verdict = Verdict(BufReader::new(reader));
        verdict.wait().await?;
        Ok((Upload(writer), verdict))
    }

    /// Whether the control server issues a certificate for this Tailscale Service.
    pub async fn has_https(&self, device: DeviceId, service: &str) -> io::Result<bool> {
        self.ask(&EngineRequest::HasHttps { device, service }).await
    }

    /// Serves exactly these Tailscale Services. Unless they are `active`, the control server sends clients elsewhere.
    pub async fn set_services(
        &self,
        device: DeviceId,
        services: &BTreeMap<String, Service>,
        active: bool,
    ) -> io::Result<()> {
        self.ask(&EngineRequest::Services { device, services, active }).await
    }

    /// The DNS name of each Tailscale Service that the device may serve.
    pub async fn approved_services(&self, device: DeviceId) -> io::Result<BTreeMap<String, String>> {
        self.ask(&EngineRequest::Approved { device }).await
    }

    /// Returns why the exit node cannot be used.
    pub async fn set_exit_node(&self, device: DeviceId, name: Option<&str>) -> io::Result<Option<String>> {
        self.ask(&EngineRequest::ExitNode { device, names: name.as_slice() }).await
    }

    /// `names` limits the peers, unless it is empty.
    pub async fn who_reaches(&self, targets: &[ReachTarget], names: &[String]) -> io::Result<Reach> {
        self.ask(&EngineRequest::WhoReaches { targets, names }).await
    }

    pub async fn peers(&self, device: DeviceId) -> io::Result<ActivePeers> {
        self.ask(&EngineRequest::Peers { device }).await
    }

    /// Whether the device has a connection to the control server now.
    pub async fn is_connected(&self, device: DeviceId) -> bool {
        matches!(self.ask(&EngineRequest::Connected { device }).await, Ok(true))
    }

    /// Whether a control server answers now. An empty URL is Tailscale's.
    pub async fn reaches(&self, url: &str) -> io::Result<bool> {
        self.ask(&EngineRequest::Reaches { url }).await
    }

    async fn send(&self, request: &EngineRequest<'_>) -> io::Result<UnixStream> {
        let mut stream = UnixStream::connect(&self.socket).await?;
        stream.write_all(&serde_json::to_vec(request)?).await?;
        Ok(stream)
    }

    async fn ask<T: DeserializeOwned>(&self, request: &EngineRequest<'_>) -> io::Result<T> {
        read_reply(&mut BufReader::new(self.send(request).await?)).await
    }
}

async fn read_reply<T: DeserializeOwned>(stream: &mut (impl AsyncBufRead + Unpin)) -> io::Result<T> {
    let mut reply = Vec::new();
    stream.read_until(b'\n', &mut reply).await?;
    // serde's own message could quote a key.
    let reply: Result<T, String> =
        serde_json::from_slice(&reply).map_err(|_| io::Error::other("the engine's reply is unreadable"))?;
    reply.map_err(io::Error::other)
}

/// Takes a copy of a session's bytes. Dropping it ends the recording. Its only buffer is the socket's.
pub struct Upload(OwnedWriteHalf);

impl Upload {
    /// The first piece is empty, and starts the recording.
    pub async fn send(&mut self, is_output: bool, piece: &[u8]) -> io::Result<()> {
        let length = u32::try_from(piece.len()).map_err(io::Error::other)?;
        self.0.write_all(&[&[is_output.into()][..], &length.to_be_bytes(), piece].concat()).await
    }
}

pub struct Verdict(BufReader<OwnedReadHalf>);

impl Verdict {
    /// Resolves when the recording is stored, or has failed.
    pub async fn wait(&mut self) -> io::Result<()> {
        read_reply(&mut self.0).await
    }
}
