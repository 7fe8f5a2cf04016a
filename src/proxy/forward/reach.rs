//! Who can reach a host's routes: the engine applies the packet filter, and `access` the allow lists.

use std::borrow::Cow;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use hyper::Request;
use hyper::http::request::Parts;
use ipnet::IpNet;

use super::access::ClientConnection;
use super::callers::WhoIs;
use super::host_traffic::HostTraffic;
use super::port::{Matched, Position};
use super::routes::PortWatch;
use crate::model::port::{ListenerProtocol, narrower};
use crate::model::reach::{Answer, Peer, RouteReach};
use crate::model::sign_in::Listing;
use crate::model::{Audience, Caller, Client, Listener, PortSpan, Principal, Protocol, SourceKind, SourceRef};
use crate::proxy::engine::{Admitted, Destination, DeviceId, NewConnection, ReachTarget, Requests};

/// A host that this replica serves.
pub struct RunningHost {
    pub traffic: Arc<HostTraffic>,
    pub device: DeviceId,
    /// Those of a Tailscale Service.
    pub addresses: Vec<IpAddr>,
}

/// A route, before its peers are known.
struct Entry {
    route: RouteReach,
    /// Its position among the target's destinations.
    destination: usize,
    check: Check,
}

enum Check {
    /// The rule, and the request that its address stands for.
    Rule {
        port: PortWatch,
        position: Position,
        name: String,
        head: Option<Box<Parts>>,
    },
    Router(Option<Audience>),
}

/// `is_wanted` takes a TailnetHost's name and a source.
pub async fn answer(
    requests: &Requests,
    hosts: &[RunningHost],
    from: &[String],
    is_wanted: impl Fn(&str, &SourceRef) -> bool,
) -> io::Result<Answer> {
    let (mut targets, mut asked) = (Vec::new(), Vec::new());
    for host in hosts {
        let mut destinations = Vec::new();
        let entries = entries_of(&host.traffic, &mut destinations, &is_wanted);
        if !entries.is_empty() {
            let with_capabilities = entries.iter().any(Entry::needs_capabilities);
            targets.push(ReachTarget {
                device: host.device,
                addresses: host.addresses.clone(),
                destinations,
                with_capabilities,
            });
            asked.push((Arc::clone(&host.traffic), entries));
        }
    }
    let (reach, who_is) = (requests.who_reaches(&targets, from).await?, Arc::new(requests.clone()) as Arc<dyn WhoIs>);
    // Half a million decisions must not hold up connections.
    let decide = move || {
        let mut routes = Vec::new();
        for ((host, entries), admitted) in asked.into_iter().zip(&reach.targets) {
            let decided = entries.into_iter().zip(admitted.iter().cycle());
            routes.extend(decided.map(|(entry, admitted)| entry.decide(&host, &who_is, &reach.callers, admitted)));
        }
        Answer { peers: reach.callers.iter().map(peer_of).collect(), routes }
    };
    Ok(tokio::task::spawn_blocking(decide).await?)
}

fn peer_of(caller: &Caller) -> Peer {
    let address = caller.addresses.first().map(ToString::to_string).unwrap_or_default();
    Peer {
        who: caller.user().map_or_else(|| caller.tags.join("+"), str::to_owned),
        device: caller.device.clone(),
        address,
    }
}

fn entries_of(
    host: &HostTraffic,
    destinations: &mut Vec<Destination>,
    is_wanted: impl Fn(&str, &SourceRef) -> bool,
) -> Vec<Entry> {
    let (name, mut entries) = (host.name.borrow().clone(), Vec::new());
    let mut add = |destination: Destination, route: RouteReach, check| {
        let known = destinations.iter().position(|one| *one == destination);
        entries.push(Entry { route, destination: known.unwrap_or(destinations.len()), check });
        destinations.extend(known.is_none().then_some(destination));
    };
    let new = |key, source, address, listing, funnel| RouteReach {
        host: name.clone(),
        key,
        source,
        address,
        listing,
        funnel,
        in_cluster: false,
        allowed: Vec::new(),
        refused: Vec::new(),
    };
    for (listener, watch) in host.routes.all() {
        let port = Arc::clone(&watch.borrow());
        for matched in port.first_matches() {
            let (route, source) = (&matched.active.route, matched.active.route.source_of(matched.set));
            if !is_wanted(&name, source) || !is_served(host, matched) {
                continue;
            }
            let (address, dns_name, head) = address_of(host, matched);
            let is_public = route.uses_funnel() && matched.set.audience.is_none();
            let has_link = !address.contains('*') && matched.set.backends().next().is_some();
            let listing = Listing { hidden: matched.set.listing.hidden || !has_link, ..matched.set.listing.clone() };
            add(
                Destination { prefix: None, udp: listener.protocol == Protocol::Udp, ports: listener.span() },
                RouteReach {
                    in_cluster: route.spec.in_cluster,
                    ..new(route.key.to_string(), source.clone(), address, listing, is_public)
                },
                Check::Rule { port: watch.clone(), position: matched.position, name: dns_name, head },
            );
        }
    }
    let table = host.subnets.borrow();
    let source = SourceRef { kind: SourceKind::Connector, namespace: None, name: table.connector.clone() };
    let is_shown = |prefix: &IpNet| prefix.prefix_len() > 0 || prefix.addr().is_ipv4();
    for prefix in table.subnets.advertised().filter(is_shown).filter(|_| is_wanted(&name, &source)) {
        let address = if prefix.prefix_len() == 0 { "the internet".to_owned() } else { prefix.to_string() };
        add(
            Destination { prefix: Some(prefix), udp: false, ports: PortSpan::ALL },
            new(prefix.to_string(), source.clone(), address, Listing { hidden: true, ..Listing::default() }, false),
            Check::Router(table.subnets.allow.clone()),
        );
    }
    entries
}

/// False for a port that would have TLS only with a certificate, and has none.
fn is_served(host: &HostTraffic, Matched { active, listener, .. }: Matched) -> bool {
    let has_certificate = || !host.certificates.borrow().choices(&listener.secrets, Some(&active.route)).is_empty();
    !listener.closed && (!active.route.tls().is_some_and(|tls| tls.optional) || has_certificate())
}

/// What a client would dial for a rule, the name in that, and the request that it would send.
fn address_of(
    host: &HostTraffic,
    Matched { active, listener, set, by, .. }: Matched,
) -> (String, String, Option<Box<Parts>>) {
    let (route, all) = (&active.route, host.certificates.borrow());
    let of_rule = set.hostnames.iter().map(|name| narrower(name, listener.hostname.as_ref())).chain(&listener.hostname);
    let of_tls =
        route.tls().into_iter().flat_map(|tls| &tls.names).filter(|_| set.source.is_none() && set.hostnames.is_empty());
    let written = of_rule.chain(of_tls).filter(|name| name.contains('.')).min_by_key(|name| name.contains('*'));
    let has_tls = listener.protocol.terminates_tls();
    let is_covered = |name: &&String| !has_tls || all.choices(&listener.secrets, Some(route)).covering(name).is_some();
    let implied =
        all.names.owned.iter().map(|own| &own.name).find(|name| all.names.is_implied(name)).filter(is_covered);
    let name = written.or(implied).cloned().unwrap_or_else(|| host.dns_name.borrow().clone());
    let Listener { port, .. } = route.key.listener;
    let Some(by) = by else { return (format!("{name}:{}", route.key.listener), name, None) };
    let path = by.path.example();
    let address = match (listener.protocol == ListenerProtocol::Https, port) {
        (true, 443) => format!("https://{name}{path}"),
        (true, _) => format!("https://{name}:{port}{path}"),
        (false, 80) => format!("http://{name}{path}"),
        (false, _) => format!("http://{name}:{port}{path}"),
    };
    let head = Request::get(path).body(()).unwrap_or_default().into_parts().0;
    (address, name, Some(Box::new(head)))
}

impl Entry {
    fn needs_capabilities(&self) -> bool {
        let has_one = |audience: &Audience| {
            audience.allow_list().into_iter().flatten().any(|one| matches!(one, Principal::Capability(_)))
        };
        match &self.check {
            Check::Router(allow) => allow.iter().any(has_one),
            Check::Rule { port, .. } => {
                let port = port.borrow();
                !port.guards.is_empty() || port.routes.iter().flat_map(|active| active.route.audiences()).any(has_one)
            }
        }
    }

    fn decide(
        self,
        host: &Arc<HostTraffic>,
        who_is: &Arc<dyn WhoIs>,
        callers: &[Caller],
        admitted: &Admitted,
    ) -> RouteReach {
        let admits = |position: &usize| {
            let Some((caller, address)) = callers.get(*position).and_then(|one| Some((one, *one.addresses.first()?)))
            else {
                return false;
            };
            let caller = admitted.capabilities.get(position).map_or(Cow::Borrowed(caller), |names| {
                Cow::Owned(Caller {
                    capabilities: names.iter().map(|name| (name.clone(), None)).collect(),
                    ..caller.clone()
                })
            });
            match &self.check {
                Check::Router(allow) => {
                    allow.as_ref().is_none_or(|it| it.admits(Client { address, through_funnel: false }, Some(&caller)))
                }
                Check::Rule { port, position, name, head } => {
                    let (client, protocol) = (SocketAddr::new(address, 0), Protocol::Tcp);
                    let new = NewConnection {
                        id: 0,
                        device: 0,
                        protocol,
                        client,
                        dialed: client,
                        funnel: false,
                        routed: false,
                        ping: false,
                    };
                    let client = ClientConnection::new(new, Arc::clone(host), port.clone(), Arc::clone(who_is));
                    client.would_admit(*position, name, head.as_deref(), &caller)
                }
            }
        };
        let (allowed, refused) =
            admitted.destinations.get(self.destination).into_iter().flatten().copied().partition(admits);
        RouteReach { allowed, refused, ..self.route }
    }
}
