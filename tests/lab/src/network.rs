//! The full lab's nodes and addresses.
//!
//! The first node runs the control plane and the tailnet's servers, and is the router. The laptop is on link 0, and
//! node N on link N. On each link the router is host 1, and the other end is host 2.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use clap::{Args, ValueEnum};

#[derive(Args, Clone, Copy)]
pub struct Layout {
    /// How many nodes the cluster has
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=20))]
    pub nodes: u8,
    /// The addresses of nodes, pods and Services
    #[arg(long, default_value = "ipv4")]
    pub ip_family: IpFamily,
    /// Whether the mock for the control server uses TLS.
    #[arg(skip)]
    pub https: bool,
}

impl Default for Layout {
    fn default() -> Self {
        Self { nodes: 1, ip_family: IpFamily::Ipv4, https: false }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum IpFamily {
    Ipv4,
    Dual,
    Ipv6,
}

impl IpFamily {
    pub(crate) fn versions(self) -> &'static [IpVersion] {
        match self {
            Self::Ipv4 => &[IpVersion::V4],
            Self::Dual => &[IpVersion::V4, IpVersion::V6],
            Self::Ipv6 => &[IpVersion::V6],
        }
    }

    pub(crate) fn primary(self) -> IpVersion {
        if self == Self::Ipv6 { IpVersion::V6 } else { IpVersion::V4 }
    }

    /// One value for each IP version, as Kubernetes' flags take them.
    pub(crate) fn list<T: ToString>(self, value: impl Fn(IpVersion) -> T) -> String {
        self.versions().iter().map(|version| value(*version).to_string()).collect::<Vec<_>>().join(",")
    }
}

#[derive(Clone, Copy)]
pub(crate) enum IpVersion {
    V4,
    V6,
}

impl IpVersion {
    fn choose<T>(self, v4: T, v6: T) -> T {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
        }
    }

    pub fn address(self, link: u8, host: u8) -> IpAddr {
        let v6 = Ipv6Addr::new(0xfd00, 0x99, 0, link.into(), 0, 0, 0, host.into());
        self.choose(Ipv4Addr::new(10, 99, link, host).into(), v6.into())
    }

    pub fn laptop(self) -> IpAddr {
        self.address(0, 2)
    }

    /// Nodes count from 1.
    pub fn node(self, number: u8) -> IpAddr {
        if number == 1 { self.address(0, 1) } else { self.address(number, 2) }
    }

    pub fn link_prefix(self) -> u8 {
        self.choose(24, 64)
    }

    pub fn pods_of(self, node: u8) -> String {
        self.choose(format!("10.244.{}.0/24", node - 1), format!("fd00:244:0:{:x}::/64", node - 1))
    }

    pub fn pods(self) -> &'static str {
        self.choose("10.244.0.0/16", "fd00:244::/56")
    }

    pub fn services(self) -> &'static str {
        self.choose("10.96.0.0/16", "fd00:96::/112")
    }

    pub fn api_service(self) -> IpAddr {
        self.choose(Ipv4Addr::new(10, 96, 0, 1).into(), Ipv6Addr::new(0xfd00, 0x96, 0, 0, 0, 0, 0, 1).into())
    }

    pub fn everything(self) -> &'static str {
        self.choose("0.0.0.0/0", "::/0")
    }

    pub fn iptables(self) -> &'static str {
        self.choose("iptables", "ip6tables")
    }

    /// The sysctl that makes a network namespace a router.
    pub fn forwarding(self) -> &'static str {
        self.choose("/proc/sys/net/ipv4/ip_forward", "/proc/sys/net/ipv6/conf/all/forwarding")
    }
}
