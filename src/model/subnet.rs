//! Subnet routes: which prefixes may be advertised, and where a routed connection may go.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::{Audience, Listener, Protocol, quote};

const fn v4(octets: [u8; 4], length: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::from_octets(octets), length))
}

const fn v6(segments: [u16; 8], length: u8) -> IpNet {
    IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::from_segments(segments), length))
}

/// What an exit node advertises.
pub const EXIT_ROUTES: [IpNet; 2] = [v4([0; 4], 0), v6([0; 8], 0)];

/// 4via6: a 32-bit site and an IPv4 address follow.
const VIA: IpNet = v6([0xfd7a, 0x115c, 0xa1e0, 0xb1a, 0, 0, 0, 0], 64);
const VIA_SITE_LENGTH: u8 = 96;
/// A gateway may translate these to the IPv4 address at their end.
const NAT64: IpNet = v6([0x64, 0xff9b, 0, 0, 0, 0, 0, 0], 96);
const IPV4_MAPPED: IpNet = v6([0, 0, 0, 0, 0, 0xffff, 0, 0], 96);
pub const TAILNET: [IpNet; 2] = [v4([100, 64, 0, 0], 10), v6([0xfd7a, 0x115c, 0xa1e0, 0, 0, 0, 0, 0], 48)];

/// These lead to the pod itself, to its link or to a metadata service.
const FORBIDDEN: [IpNet; 14] = [
    v4([0; 4], 8),
    v4([127, 0, 0, 0], 8),
    v4([169, 254, 0, 0], 16),
    v4([224, 0, 0, 0], 4),
    v4([255; 4], 32),
    v6([0; 8], 96),
    v6([0xfe80, 0, 0, 0, 0, 0, 0, 0], 10),
    v6([0xff00, 0, 0, 0, 0, 0, 0, 0], 8),
    // The IPv6 metadata services of EC2, EKS Pod Identity, Google Cloud, Oracle Cloud, Linode and Scaleway.
    v6([0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254], 128),
    v6([0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23], 128),
    v6([0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254], 128),
    v6([0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe], 128),
    v6([0xfd00, 0xa9fe, 0xa9fe, 0, 0, 0, 0, 1], 128),
    v6([0xfd00, 0x42, 0, 0, 0, 0, 0, 0x42], 128),
];

const AZURE_PLATFORM: IpNet = v4([168, 63, 129, 16], 32);
/// What is not the internet. Clusters also use the ranges for benchmarks and for future use.
const PRIVATE: [IpNet; 9] = [
    v4([10, 0, 0, 0], 8),
    v4([100, 64, 0, 0], 10),
    v4([172, 16, 0, 0], 12),
    v4([192, 168, 0, 0], 16),
    v4([198, 18, 0, 0], 15),
    v4([240, 0, 0, 0], 4),
    AZURE_PLATFORM,
    v6([0xfc00, 0, 0, 0, 0, 0, 0, 0], 7),
    v6([0x64, 0xff9b, 1, 0, 0, 0, 0, 0], 48),
];

/// A CIDR range, or one address as a range of its own.
pub fn parse_range(text: &str) -> Option<IpNet> {
    text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).ok()
}

fn last_four_bytes(address: IpAddr) -> IpAddr {
    let IpAddr::V6(address) = address else { return address };
    let [.., a, b, c, d] = address.octets();
    Ipv4Addr::new(a, b, c, d).into()
}

/// Whether an address, in any spelling, is in one of the ranges.
fn is_in(ranges: &[IpNet], address: IpAddr) -> bool {
    let address = if NAT64.contains(&address) { last_four_bytes(address) } else { address.to_canonical() };
    ranges.iter().any(|range| range.contains(&address))
}

/// The address that a 4via6 address stands for, or else the address itself.
pub fn behind(address: IpAddr) -> IpAddr {
    if VIA.contains(&address) { last_four_bytes(address) } else { address }
}

/// Whether a proxy must never dial this address.
pub fn is_forbidden(address: IpAddr) -> bool {
    is_in(&FORBIDDEN, address)
}

/// How many routes an app connector keeps. Every client of it holds them all.
pub const MAX_LEARNT_ROUTES: usize = 1000;

/// What no DNS answer can make an app connector route to.
pub fn never_learnt() -> Vec<IpNet> {
    [&FORBIDDEN[..], &TAILNET, &[IPV4_MAPPED, AZURE_PLATFORM]].concat()
}

pub fn is_public(address: IpAddr) -> bool {
    !is_in(&PRIVATE, address)
}

/// The IPv4 range that a 4via6 prefix stands for.
fn behind_via(prefix: &IpNet) -> Option<IpNet> {
    let length = prefix.prefix_len().checked_sub(VIA_SITE_LENGTH).filter(|_| VIA.contains(prefix))?;
    IpNet::new(last_four_bytes(prefix.addr()), length).ok()
}

pub fn overlap(a: &IpNet, b: &IpNet) -> bool {
    a.contains(b) || b.contains(a)
}

/// Parses a prefix that a subnet router may advertise.
pub fn parse_prefix(text: &str) -> Result<IpNet, String> {
    let text = text.trim();
    let Ok(prefix) = text.parse::<IpNet>() else {
        let example = text.parse::<IpAddr>().map_or("192.0.2.0/24".to_owned(), |one| IpNet::from(one).to_string());
        return Err(format!("{} is not in CIDR form; write it like {example}", quote(text)));
    };
    if prefix.trunc() != prefix {
        return Err(format!("it has host bits set; write {}, or {}", prefix.trunc(), IpNet::from(prefix.addr())));
    }
    if prefix.prefix_len() == 0 {
        return Err("it is a default route; remove it, and set exitNode: true".to_owned());
    }
    if IPV4_MAPPED.contains(&prefix) {
        return Err("it is an IPv4 range in IPv6 form; write it as IPv4".to_owned());
    }
    let destinations = if VIA.contains(&prefix) {
        behind_via(&prefix)
            .ok_or("a 4via6 prefix is /96 or longer; make one with: tailscale debug via <site> <IPv4 prefix>")?
    } else if let Some(range) = TAILNET.iter().find(|range| overlap(range, &prefix)) {
        return Err(format!("it overlaps the tailnet's own range {range}; advertise only what is outside that"));
    } else {
        prefix
    };
    if FORBIDDEN.iter().any(|range| range.contains(&destinations)) {
        return Err("loopback, link-local, multicast and metadata addresses are never routed; remove it".to_owned());
    }
    Ok(prefix)
}

/// Ranges by port, which is written as a `Listener` shows itself.
pub type ClosedPorts = BTreeMap<String, Vec<IpNet>>;
pub const ALL_PORTS: &str = "*";

fn includes(closed: &str, port: Listener) -> bool {
    let (span, protocol) = closed.strip_suffix("/UDP").map_or((closed, Protocol::Tcp), |span| (span, Protocol::Udp));
    closed == ALL_PORTS || span.parse().is_ok_and(|span| Listener::for_range(span, protocol).overlaps(port))
}

/// What a router forwards to, and for whom.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Subnets {
    pub routes: Vec<IpNet>,
    pub exit_node: bool,
    /// Set for an app connector. The device's packet filter admits only the routes that it has learnt.
    pub learns: bool,
    /// The cluster's Service ranges. They need not be private, and the exit node does not open them.
    pub service_ranges: Vec<IpNet>,
    /// The public addresses of nodes and pods. The exit node does not open them either.
    pub cluster_ranges: Vec<IpNet>,
    pub closed: ClosedPorts,
    pub allow: Option<Audience>,
}

impl Subnets {
    pub fn advertised(&self) -> impl Iterator<Item = IpNet> {
        self.routes.iter().copied().chain(EXIT_ROUTES.into_iter().filter(|_| self.exit_node))
    }

    /// Whether some destination leads to this address, unless its port is closed.
    pub fn reaches(&self, address: IpAddr) -> bool {
        self.learns
            || self.exit_node && self.is_on_the_internet(address)
            || self.routes.iter().any(|route| {
                behind_via(route).unwrap_or(*route).contains(&address) || address.is_ipv4() && overlap(route, &NAT64)
            })
    }

    fn is_on_the_internet(&self, address: IpAddr) -> bool {
        is_public(address) && !is_in(&self.service_ranges, address) && !is_in(&self.cluster_ranges, address)
    }

    /// The route that a client's destination is in, and the address to dial for it. The error is why there is none.
    pub fn destination(&self, dialed: IpAddr, port: Listener) -> Result<(IpNet, IpAddr), &'static str> {
        let is_via = VIA.contains(&dialed);
        let address = if is_via { last_four_bytes(dialed) } else { dialed };
        // The tailnet's access rules have seen the mapped form, and would not have applied those for IPv4.
        if is_forbidden(address) || IPV4_MAPPED.contains(&address) || is_in(&TAILNET, address) {
            return Err("the address is never routed");
        }
        if self.closed.iter().any(|(ports, ranges)| includes(ports, port) && is_in(ranges, address)) {
            return Err("it is the backend of an HTTP route, or of one with an allow list; use that route");
        }
        let is_on_the_internet = !is_via && self.is_on_the_internet(address);
        let route =
            self.advertised().find(|route| route.contains(&dialed) && (route.prefix_len() > 0 || is_on_the_internet));
        let is_learnt =
            |all: &IpNet| self.learns && all.contains(&dialed) && !is_via && !is_in(&[AZURE_PLATFORM], dialed);
        let route = route.or_else(|| EXIT_ROUTES.into_iter().find(is_learnt));
        route.map(|route| (route, address)).ok_or("the address is in no advertised route")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_prefix_gets_its_fix() {
        for (text, fix) in [
            ("10.1.2.3/16", "write 10.1.0.0/16, or 10.1.2.3/32"),
            ("10.1.2.3", "like 10.1.2.3/32"),
            ("10.0.0.0/33", "CIDR"),
            ("", "CIDR"),
            ("0.0.0.0/0", "exitNode"),
            ("::/0", "exitNode"),
            ("127.0.0.0/24", "never routed"),
            ("fe80::/64", "never routed"),
            ("::ffff:10.0.0.0/104", "as IPv4"),
            ("100.0.0.0/8", "100.64.0.0/10"),
            ("fd7a:115c:a1e0:b1a::/64", "/96"),
            ("fd7a:115c:a1e0:b1a:0:7:7f00:0/104", "never routed"),
        ] {
            let error = parse_prefix(text).unwrap_err();
            assert!(error.contains(fix), "{text}: {error}");
        }
        assert_eq!(parse_prefix(" FD00:0::/64\r\n").unwrap().to_string(), "fd00::/64");
    }

    #[test]
    fn a_connection_goes_only_to_what_is_advertised() {
        let prefixes =
            ["10.1.0.0/16", "126.0.0.0/7", "fd7a:115c:a1e0:b1a:0:7::/96"].map(|one| parse_prefix(one).unwrap());
        let service_ranges = vec!["203.0.113.0/24".parse().unwrap()];
        let router = Subnets { routes: prefixes.into(), service_ranges, ..Subnets::default() };
        let port = Listener::new(80, Protocol::Tcp);
        let exit = Subnets { routes: Vec::new(), exit_node: true, ..router.clone() };
        for (dialed, by_router, by_exit) in [
            ("10.1.2.3", Some("10.1.2.3"), None),
            ("10.2.0.1", None, None),
            ("198.51.100.1", None, Some("198.51.100.1")),
            ("2001:db8::1", None, Some("2001:db8::1")),
            ("203.0.113.1", None, None),
            ("fd00::1", None, None),
            ("fd7a:115c:a1e0:b1a:0:7:192.168.0.1", Some("192.168.0.1"), None),
            ("fd7a:115c:a1e0:b1a:0:8:198.51.100.1", None, None),
            ("fd7a:115c:a1e0:b1a:0:7:127.0.0.1", None, None),
            ("fd7a:115c:a1e0:b1a:0:7:169.254.1.1", None, None),
            ("fd7a:115c:a1e0:b1a:0:7:0.0.0.0", None, None),
            ("fd7a:115c:a1e0:b1a:0:7:100.64.0.1", None, None),
            ("127.0.0.1", None, None),
            ("::1", None, None),
            ("::", None, None),
            ("fe80::1", None, None),
            ("::ffff:127.0.0.1", None, None),
            ("::ffff:10.1.2.3", None, None),
            ("64:ff9b::169.254.1.1", None, None),
            ("64:ff9b::10.1.2.3", None, None),
        ] {
            let through =
                |subnets: &Subnets| subnets.destination(dialed.parse().unwrap(), port).ok().map(|to| to.1.to_string());
            assert_eq!((through(&router).as_deref(), through(&exit).as_deref()), (by_router, by_exit), "{dialed}");
        }
    }

    #[test]
    fn a_learnt_route_opens_nothing_that_a_router_keeps_closed() {
        let closed = [("80".to_owned(), vec!["10.0.0.5/32".parse().unwrap()])].into();
        let app = Subnets { learns: true, closed, ..Subnets::default() };
        let opens =
            |address: &str, port| app.destination(address.parse().unwrap(), Listener::new(port, Protocol::Tcp)).is_ok();
        assert!(opens("192.0.2.1", 80) && opens("2001:db8::1", 80) && opens("10.0.0.5", 81));
        let via = "fd7a:115c:a1e0:b1a:0:7:a00:6";
        for address in
            ["10.0.0.5", "64:ff9b::a00:5", "127.0.0.1", "169.254.169.254", "168.63.129.16", "100.100.100.200", via]
        {
            assert!(!opens(address, 80), "{address}");
        }
    }
}
