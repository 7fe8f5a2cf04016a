//! Runs the relay of a PeerRelay's host.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::lookup_host;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::crd::{Login, ProxyReport, RelayReport, TailnetHost};
use crate::proxy::engine::{DeviceId, Requests};

/// A load balancer's name can get other addresses, and the policy can disable the relay.
const REFRESH: Duration = Duration::from_secs(10);

/// It never ends. The device restarts if the host becomes a relay, stops being one, or gets another port.
pub async fn keep(
    requests: &Requests,
    mut object: watch::Receiver<Arc<TailnetHost>>,
    device: DeviceId,
    report: &watch::Sender<ProxyReport>,
) {
    report.send_if_modified(|report| report.relay.take().is_some());
    let mut resolved = BTreeMap::<String, BTreeSet<_>>::new();
    loop {
        let host = Arc::clone(&object.borrow_and_update());
        let Some((relay, port)) = host.spec.role().relay().zip(host.spec.wireguard_port) else {
            return std::future::pending().await;
        };
        let _ = report.subscribe().wait_for(|report| report.login == Login::Running).await;
        let wanted: Vec<_> = host.spec.static_endpoints.iter().chain(&relay.endpoints).collect();
        resolved.retain(|endpoint, _| wanted.contains(&endpoint));
        for endpoint in wanted {
            // A failed look-up leaves the last addresses.
            if let Ok(addresses) = lookup_host(endpoint).await {
                resolved.insert(endpoint.clone(), addresses.collect());
            }
        }
        let endpoints = resolved.values().flatten().copied().collect();
        let answer = requests.set_relay(device, port, &endpoints).await;
        let listening = answer.inspect_err(|error| tracing::warn!(%error, "starting the relay")).ok();
        let endpoints = endpoints.iter().map(ToString::to_string).collect();
        let next = listening.map(|listening| RelayReport { listening, endpoints });
        report.send_if_modified(|report| std::mem::replace(&mut report.relay, next) != report.relay);
        if let Ok(Err(_)) = timeout(REFRESH, object.changed()).await {
            return std::future::pending().await;
        }
    }
}
