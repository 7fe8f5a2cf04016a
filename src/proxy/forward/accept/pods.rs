//! Connections from the cluster's pods. They get a host's routes as a client of the tailnet does, but no identity.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::io::{InspectReader, InspectWriter};

use super::{Traffic, stream};
use crate::model::port::FirstMessage;
use crate::model::subnet::TAILNET;
use crate::model::{Listener, Protocol};
use crate::proxy::engine::NewConnection;
use crate::proxy::forward::access::{ClientConnection, Denial};
use crate::proxy::forward::host_traffic::HostTraffic;
use crate::proxy::forward::pods::Pods;
use crate::proxy::forward::stats::ConnectionStats;
use crate::proxy::forward::tcp;
use crate::runtime::Backoff;

impl Traffic {
    /// `port` is the host's. It never ends.
    pub async fn accept_pods(
        self: Arc<Self>,
        listener: TcpListener,
        host: Arc<HostTraffic>,
        port: u16,
        pods: Arc<Pods>,
    ) {
        let (mut connections, mut backoff) = (JoinSet::new(), Backoff::quick());
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                Some(()) = async { connections.join_next().await.map(drop) } => continue,
            };
            let Ok((socket, pod)) = accepted else {
                backoff.wait().await;
                continue;
            };
            let (traffic, host, pods) = (Arc::clone(&self), Arc::clone(&host), Arc::clone(&pods));
            connections.spawn(async move {
                let new = as_connection(pod, port);
                let outcome = match pods.namespace_at(pod.ip()).await {
                    Some(namespace) => traffic.serve_pod(&host, new, namespace, socket).await,
                    None => Err(io::Error::other("no known pod has the caller's address, or it is a proxy")),
                };
                if let Err(error) = outcome {
                    host.log_refusal(&new, None, &error);
                }
            });
        }
    }

    async fn serve_pod(
        &self,
        host: &Arc<HostTraffic>,
        new: NewConnection,
        namespace: String,
        mut socket: TcpStream,
    ) -> io::Result<()> {
        let changes = host.routes.get(Listener::new(new.dialed.port(), Protocol::Tcp)).ok_or(Denial::NoRoute)?;
        let client = ClientConnection::new(new, Arc::clone(host), changes, Arc::clone(&self.who_is)).of_pod(namespace);
        let (port, identity, client) = (client.current_port(), client.identify().await, Arc::new(client));
        if !client.may_connect(&port, identity.as_ref().map(|identity| &identity.caller)) {
            port.metrics.series().refused.inc();
            return Err(Denial::NotAllowed.into());
        }
        let (first_message, _slot) = (port.first_message(), self.take_slot(host, Protocol::Tcp, &port.metrics)?);
        let mut stats = ConnectionStats::open(&port.metrics, new.client, client.trail.clone());
        stats.identity = identity;
        let stats = Arc::new(stats);
        drop(port);
        let serve = async {
            if first_message != FirstMessage::Anything {
                tcp::detect_dead_peer(&socket, self.limits.keepalive)?;
                return self.terminate(&client, Box::new(counted(socket, stats))).await;
            }
            tcp::prepare(&socket, self.limits.keepalive)?;
            let admission = stream::admit(&client, "").await?;
            let backend = TcpStream::from_std(self.dial_tcp(&client, &admission).await?)?;
            // A reset is no refusal. The other side gets it too.
            if tcp::copy(&mut counted(&mut socket, stats), backend).await.is_ok() {
                SockRef::from(&socket).set_linger(None)?;
            }
            Ok(())
        };
        tokio::select! {
            outcome = Box::pin(serve) => outcome,
            () = client.lost_access(first_message) => Ok(()),
        }
    }
}

/// Some clusters give pods addresses in the tailnet's range. Rules and backends would take those for devices.
fn as_connection(pod: SocketAddr, port: u16) -> NewConnection {
    let any: IpAddr = if pod.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let shown = if TAILNET.iter().any(|range| range.contains(&pod.ip())) { any } else { pod.ip() };
    let (client, dialed) = (SocketAddr::new(shown, pod.port()), SocketAddr::new(any, port));
    NewConnection {
        id: 0,
        device: 0,
        protocol: Protocol::Tcp,
        client,
        dialed,
        funnel: false,
        routed: false,
        ping: false,
    }
}

fn counted<S: AsyncRead + AsyncWrite + Unpin>(
    socket: S,
    stats: Arc<ConnectionStats>,
) -> impl AsyncRead + AsyncWrite + Unpin {
    let of_reader = Arc::clone(&stats);
    let reader = InspectReader::new(socket, move |data: &[u8]| of_reader.add(data.len(), 0));
    InspectWriter::new(reader, move |data: &[u8]| stats.add(0, data.len()))
}
