//! Chooses one of a backend's endpoints, for a request or a connection.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::pool::Pool;
use super::slices::{Affinities, SliceWatch};
use super::view::View;
use crate::model::{Balancing, Endpoints, digest};
use crate::plan::balancing::{ServiceSlices, Topology};

/// How long an endpoint that has failed is used only if no other is left.
const SKIP_TIME: Duration = Duration::from_secs(10);
/// How many endpoints are tried for an idle one, before all are compared.
const FIRST_FEW: usize = 4;
/// How long a connection gets new requests, if it may lead to a pod that has left its Service, or a name to another address.
const CLUSTER_IP_AGE: Duration = Duration::from_secs(1);
const EXTERNAL_NAME_AGE: Duration = Duration::from_secs(30);
/// How long the first clients wait for the Service's EndpointSlices.
const LIST_TIMEOUT: Duration = Duration::from_secs(2);
/// A client that is forgotten keeps its endpoint only while the Service has the same ones.
const MAX_AFFINITIES: usize = 10_000;

pub struct Endpoint {
    /// None for an ExternalName.
    pub address: Option<SocketAddr>,
    /// Names one pod in a session's cookie.
    pub id: Option<u64>,
    pub pool: Arc<Pool>,
    skipped_until: Mutex<Option<Instant>>,
}

/// Each endpoint, with whether it is close to the proxy.
type Members = Arc<[(Arc<Endpoint>, bool)]>;

/// Whom an endpoint is chosen for.
#[derive(Clone, Copy, Default)]
pub struct Asker {
    pub address: Option<IpAddr>,
    /// The id of its session's endpoint.
    pub pinned: Option<u64>,
}

pub struct Balancer {
    /// Those that the route has: a ClusterIP, an ExternalName, or a headless Service's.
    stored: Members,
    service: Option<FollowedService>,
    round_robin: AtomicUsize,
    is_sticky: bool,
}

/// A Service with a ClusterIP, whose EndpointSlices the replica watches.
pub struct FollowedService {
    name: String,
    balancing: Balancing,
    watch: Arc<SliceWatch>,
    /// The members, and what they were made from.
    known: Mutex<Option<Known>>,
    affinities: Arc<Affinities>,
}

struct Known {
    slices: Arc<ServiceSlices>,
    topology: Arc<Topology>,
    members: Option<Members>,
}

impl Endpoint {
    fn of_pod(address: SocketAddr) -> Arc<Self> {
        let id = Some(digest(&[&address.to_string()]));
        Arc::new(Self { address: Some(address), id, pool: Arc::default(), skipped_until: Mutex::default() })
    }

    fn of_any_pod(address: Option<SocketAddr>, max_age: Duration) -> Arc<Self> {
        Arc::new(Self { address, id: None, pool: Pool::with_max_age(max_age), skipped_until: Mutex::default() })
    }

    /// The endpoint of a range is at every port.
    pub fn is_at(&self, address: SocketAddr) -> bool {
        self.address.is_some_and(|own| own.ip() == address.ip() && [0, address.port()].contains(&own.port()))
    }

    fn pod(&self) -> Option<IpAddr> {
        self.id.and(self.address).map(|address| address.ip())
    }

    pub fn skip(&self) {
        *self.skipped_until.lock() = Some(Instant::now() + SKIP_TIME);
    }
}

impl Balancer {
    pub fn new(endpoints: &Endpoints, is_cluster_ip: bool, service: Option<FollowedService>) -> Self {
        let stored = match endpoints {
            Endpoints::Addresses(all) if is_cluster_ip => {
                all.iter().map(|address| Endpoint::of_any_pod(Some(*address), CLUSTER_IP_AGE)).collect()
            }
            Endpoints::Addresses(all) => all.iter().copied().map(Endpoint::of_pod).collect(),
            Endpoints::Dns { .. } => vec![Endpoint::of_any_pod(None, EXTERNAL_NAME_AGE)],
            Endpoints::Unavailable => Vec::new(),
        };
        let stored = stored.into_iter().map(|endpoint| (endpoint, true)).collect();
        Self { stored, service, round_robin: AtomicUsize::new(fastrand::usize(..1 << 16)), is_sticky: false }
    }

    /// A sticky balancer gives each client the same endpoint, also where it follows no Service.
    pub fn sticky(self, is_sticky: bool) -> Self {
        Self { is_sticky, ..self }
    }

    pub async fn listed(&self) {
        if let Some(service) = self.service.as_ref().filter(|service| !service.watch.view.borrow().is_tried()) {
            let mut view = service.watch.view.clone();
            drop(timeout(LIST_TIMEOUT, view.wait_for(View::is_tried)).await);
        }
    }

    pub fn has(&self, is_it: impl Fn(&Endpoint) -> bool) -> bool {
        self.members().iter().any(|(endpoint, _)| is_it(endpoint))
    }

    pub fn id_with(&self, pool: &Arc<Pool>) -> Option<u64> {
        self.members().iter().find(|(endpoint, _)| Arc::ptr_eq(&endpoint.pool, pool))?.0.id
    }

    /// Resolves when an address has left the Service's EndpointSlices.
    pub async fn left(&self, address: SocketAddr) {
        let Some(mut view) = self.service.as_ref().map(|service| service.watch.view.clone()) else {
            return std::future::pending().await;
        };
        while self.has(|endpoint| endpoint.is_at(address)) && view.changed().await.is_ok() {}
    }

    /// Returns an endpoint that is not among `tried`, and whether there are more.
    pub fn choose(&self, asker: Asker, tried: &[Arc<Endpoint>]) -> Option<(Arc<Endpoint>, bool)> {
        let (members, now) = (self.members(), Instant::now());
        let (behind, ahead) = members.split_at(self.round_robin.fetch_add(1, Relaxed).checked_rem(members.len())?);
        let left = ahead.iter().chain(behind).filter(|(one, _)| !tried.iter().any(|other| Arc::ptr_eq(one, other)));
        let affinity = self.service.as_ref().and_then(|service| service.affinity_of(asker.address?, now));
        let affinity = affinity.or(asker.address.filter(|_| self.is_sticky).map(|client| (client, None)));
        // Endpoints on a node's network can share an address.
        let on_pod = |pod| left.clone().filter(|(one, _)| one.pod() == Some(pod)).min_by_key(|(one, _)| one.address);
        let last_pod = || affinity?.1.and_then(on_pod);
        let find = |id: Option<u64>| id.and_then(|id| left.clone().find(|(one, _)| one.id == Some(id)));
        let cost = |(one, is_close): &&(Arc<Endpoint>, bool)| {
            let is_skipped = one.skipped_until.lock().is_some_and(|until| now < until);
            // With the hash, a client gets the same endpoint on every port and replica.
            let rank = affinity.map_or(one.pool.load() as u64, |(client, _)| rank(one, client));
            (is_skipped, !is_close, rank, affinity.and(one.address))
        };
        // Of many endpoints, one of the first is usually idle, and none can be better than that.
        let best = || {
            left.clone()
                .take(FIRST_FEW)
                .find(|one| cost(one) == (false, false, 0, None))
                .or_else(|| left.clone().min_by_key(cost))
        };
        let (chosen, _) = find(asker.pinned).or_else(last_pod).or_else(best)?;
        if let Some((service, (client, _))) = self.service.as_ref().zip(affinity) {
            service.remember(client, chosen.pod(), now);
        }
        Some((Arc::clone(chosen), left.clone().nth(1).is_some()))
    }

    fn members(&self) -> Members {
        let cluster_ip = self.stored.first().and_then(|(endpoint, _)| endpoint.address);
        let watched =
            self.service.as_ref().zip(cluster_ip).and_then(|(service, address)| service.members(address.ip()));
        watched.unwrap_or_else(|| Arc::clone(&self.stored))
    }
}

fn rank(endpoint: &Endpoint, client: IpAddr) -> u64 {
    digest(&[&client.to_string(), &endpoint.address.map(|address| address.ip().to_string()).unwrap_or_default()])
}

impl FollowedService {
    pub fn new(name: &str, balancing: &Balancing, watch: Arc<SliceWatch>) -> Self {
        let (known, affinities) = (Mutex::default(), watch.affinities_of(name));
        Self { name: name.to_owned(), balancing: balancing.clone(), watch, known, affinities }
    }

    /// None if the ClusterIP is the better guess. An endpoint that stays keeps its connections.
    fn members(&self, cluster_ip: IpAddr) -> Option<Members> {
        let (view, topology) = (self.watch.view.borrow(), self.watch.topology.borrow());
        let is_usable = view.problem().is_none() || self.balancing.is_for_connections();
        let slices = view.seen.of(&self.name).filter(|_| is_usable)?;
        let mut known = self.known.lock();
        if !known.as_ref().is_some_and(|it| Arc::ptr_eq(&it.slices, slices) && Arc::ptr_eq(&it.topology, &topology)) {
            let before = known.take().and_then(|known| known.members).unwrap_or_default();
            let mut before: HashMap<_, _> = before.iter().map(|(one, _)| (one.address, Arc::clone(one))).collect();
            let member = |(address, is_close)| {
                (before.remove(&Some(address)).unwrap_or_else(|| Endpoint::of_pod(address)), is_close)
            };
            let all = slices.endpoints(&self.balancing, cluster_ip, &topology);
            let members = all.map(|all| all.into_iter().map(member).collect());
            *known = Some(Known { slices: Arc::clone(slices), topology: Arc::clone(&topology), members });
        }
        known.as_ref()?.members.clone()
    }

    /// None unless the Service has an affinity. Otherwise the client, and its pod if it has one.
    fn affinity_of(&self, client: IpAddr, now: Instant) -> Option<(IpAddr, Option<IpAddr>)> {
        let lifetime = Duration::from_secs(self.balancing.affinity_seconds?.into());
        let last = self.affinities.lock().get(&client).copied();
        Some((client, last.filter(|(_, used)| now < *used + lifetime).and_then(|(pod, _)| pod)))
    }

    fn remember(&self, client: IpAddr, pod: Option<IpAddr>, now: Instant) {
        let mut all = self.affinities.lock();
        if all.insert(client, (pod, now)).is_none() && all.len() > MAX_AFFINITIES {
            let oldest = all.iter().min_by_key(|(_, (_, used))| *used).map(|(client, _)| *client);
            all.remove(&oldest.unwrap_or(client));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::{from_value, json};
    use tokio::sync::watch;

    use super::*;
    use crate::plan::balancing::NamespaceSlices;
    use crate::proxy::forward::view::MAX_STALENESS;

    struct Service(watch::Sender<View<NamespaceSlices>>, Balancer);

    impl Service {
        fn new(affinity_seconds: Option<u32>) -> Self {
            let (view, balancing) =
                (watch::Sender::default(), Balancing { affinity_seconds, hand_written: true, ..Balancing::default() });
            let followed = FollowedService::new("web", &balancing, SliceWatch::showing(view.subscribe()));
            Self(view, Balancer::new(&Endpoints::Addresses(vec![([10, 96, 0, 0], 80).into()]), true, Some(followed)))
        }

        fn set_pods(&self, pods: impl Iterator<Item = u8>) {
            let endpoints: Vec<_> = pods.map(|pod| json!({"addresses": [format!("10.0.0.{pod}")]})).collect();
            let metadata = json!({"namespace": "a", "name": "web", "labels": {"kubernetes.io/service-name": "web"}});
            let slice =
                json!({"metadata": metadata, "addressType": "IPv4", "ports": [{"port": 80}], "endpoints": endpoints});
            self.0.send_modify(|view| {
                view.seen.update(&from_value(slice).unwrap());
                view.is_listed = true;
            });
        }

        /// The last byte of the address that each of 20 clients gets. That of the ClusterIP is 0.
        fn chosen(&self) -> Vec<u8> {
            let choose =
                |client| self.1.choose(Asker { address: Some([100, 64, 0, client].into()), pinned: None }, &[]);
            let last_byte = |address: SocketAddr| address.ip().to_string().rsplit('.').next().unwrap().parse().unwrap();
            (0..20).filter_map(choose).map(|(endpoint, _)| last_byte(endpoint.address.unwrap())).collect()
        }

        fn used(&self) -> Vec<u8> {
            Vec::from_iter(BTreeSet::from_iter(self.chosen()))
        }
    }

    #[tokio::test]
    async fn the_slices_decide_for_as_long_as_they_can_be_seen() {
        let service = Service::new(None);
        assert_eq!(service.used(), [0]);
        service.set_pods(1..3);
        assert_eq!(service.used(), [1, 2]);
        service.1.members()[1].0.skip();
        service.set_pods(2..4);
        assert_eq!(service.used(), [3]);
        service.set_pods(2..3);
        assert_eq!(service.used(), [2]);
        for (age, expected) in [(MAX_STALENESS / 2, 2), (MAX_STALENESS * 2, 0)] {
            service.0.send_modify(|view| view.broken = Some((Instant::now() - age, String::new())));
            assert_eq!(service.used(), [expected]);
        }
        service.0.send_modify(|view| view.broken = None);
        service.set_pods(0..0);
        assert!(service.used().is_empty());
    }

    #[tokio::test]
    async fn a_client_keeps_its_endpoint_on_every_replica_and_when_pods_are_added() {
        let [service, on_other_replica] = [(); 2].map(|()| Service::new(Some(60)));
        service.set_pods(1..4);
        on_other_replica.set_pods(1..4);
        let first = service.chosen();
        assert_eq!((service.used(), on_other_replica.chosen()), (vec![1, 2, 3], first.clone()));
        service.set_pods(2..20);
        assert!(first.iter().zip(service.chosen()).all(|(before, after)| (*before == after) == (*before != 1)));
    }
}
