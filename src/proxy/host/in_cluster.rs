//! Listens for the pods that may use a host, and reports where.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::Replica;
use crate::crd::{InClusterPort, ProxyReport, TailnetHost};
use crate::proxy::forward::host_traffic::HostTraffic;
use crate::runtime::Backoff;

/// Above those of egress routes, and below NodePorts. A random choice keeps an old endpoint from leading to another host.
const LISTEN_PORTS: Range<u16> = 19_000..29_000;

/// It never ends. Dropping it ends the pods' connections.
pub async fn keep(
    replica: &Replica,
    mut object: watch::Receiver<Arc<TailnetHost>>,
    host: &Arc<HostTraffic>,
    report: &watch::Sender<ProxyReport>,
) {
    let (mut open, mut backoff) = (BTreeMap::<u16, (u16, JoinSet<()>)>::new(), Backoff::quick());
    loop {
        let wanted = object.borrow_and_update().spec.in_cluster_ports();
        open.retain(|port, _| wanted.contains(port));
        for &port in &wanted {
            if !open.contains_key(&port) {
                let listening = listen(replica, host, port).await;
                open.extend(
                    listening.inspect_err(|error| tracing::info!(%error, "listening for pods")).map(|it| (port, it)),
                );
            }
        }
        let ports = open.iter().map(|(&port, &(listen_port, _))| InClusterPort { port, listen_port }).collect();
        report.send_if_modified(|report| std::mem::replace(&mut report.in_cluster, ports) != report.in_cluster);
        if open.len() < wanted.len() {
            backoff.wait().await;
        } else if object.changed().await.is_err() {
            return std::future::pending().await;
        }
    }
}

async fn listen(replica: &Replica, host: &Arc<HostTraffic>, port: u16) -> io::Result<(u16, JoinSet<()>)> {
    let (listen_port, mut tasks) = (fastrand::u16(LISTEN_PORTS), JoinSet::new());
    for address in &replica.settings.pod_ips {
        let listener = TcpListener::bind((*address, listen_port)).await?;
        let (traffic, pods) = (Arc::clone(&replica.traffic), Arc::clone(&replica.pods));
        tasks.spawn_on(traffic.accept_pods(listener, Arc::clone(host), port, pods), &replica.traffic_runtime);
    }
    Ok((listen_port, tasks))
}
