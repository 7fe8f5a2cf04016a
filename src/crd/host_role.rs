//! What kind of host a TailnetHost is. The spec stores that in five optional fields, of which at most one is set.

use super::{Egress, HostService, Relay, Router, TailnetHostSpec};
use crate::model::{SourceKind, SourceRef};

/// Every question about a role is an exhaustive match, so that a new role must answer each of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HostRole<'a> {
    /// A device that serves only its own routes.
    Device,
    /// The device of a Connector. Once no Connector asks for it, it is a plain device.
    Router(&'a Router),
    /// One device of a PeerRelay.
    Relay(&'a Relay),
    /// The device through which one egress replica, or some egress Services, reach the tailnet.
    Egress(&'a Egress),
    /// The device on which this replica serves its group's Tailscale Services.
    Replica(&'a String),
    /// A Tailscale Service.
    Service(&'a HostService),
}

impl TailnetHostSpec {
    pub fn role(&self) -> HostRole<'_> {
        match (&self.service, &self.egress, &self.replica, &self.router) {
            (Some(service), ..) => HostRole::Service(service),
            (None, Some(egress), ..) => HostRole::Egress(egress),
            (None, None, Some(replica), _) => HostRole::Replica(replica),
            (None, None, None, Some(router)) => HostRole::Router(router),
            (None, None, None, None) => self.relay.as_ref().map_or(HostRole::Device, HostRole::Relay),
        }
    }
}

impl<'a> HostRole<'a> {
    /// Whether the host has a key, an identity and a device, and so a replica that holds it.
    pub fn has_device(self) -> bool {
        match self {
            Self::Device | Self::Router(_) | Self::Relay(_) | Self::Egress(_) | Self::Replica(_) => true,
            Self::Service(_) => false,
        }
    }

    /// The only replica that may run the host, if there is one.
    pub fn own_replica(self) -> Option<&'a String> {
        match self {
            Self::Egress(Egress { replica, .. }) | Self::Replica(replica) => {
                Some(replica).filter(|name| !name.is_empty())
            }
            Self::Device | Self::Router(_) | Self::Relay(_) | Self::Service(_) => None,
        }
    }

    /// Whether the host is of no use without a route.
    pub fn exists_for_routes(self) -> bool {
        match self {
            Self::Device | Self::Service(_) => true,
            Self::Router(_) | Self::Relay(_) | Self::Egress(_) | Self::Replica(_) => false,
        }
    }

    pub fn serves_services(self) -> bool {
        match self {
            Self::Replica(_) => true,
            Self::Device | Self::Router(_) | Self::Relay(_) | Self::Egress(_) | Self::Service(_) => false,
        }
    }

    pub fn router(self) -> Option<&'a Router> {
        match self {
            Self::Router(router) => Some(router),
            Self::Device | Self::Relay(_) | Self::Egress(_) | Self::Replica(_) | Self::Service(_) => None,
        }
    }

    pub fn relay(self) -> Option<&'a Relay> {
        match self {
            Self::Relay(relay) => Some(relay),
            Self::Device | Self::Router(_) | Self::Egress(_) | Self::Replica(_) | Self::Service(_) => None,
        }
    }

    /// The Connector or the PeerRelay that the host is for.
    pub fn parent(self) -> Option<SourceRef> {
        let (kind, name) = match self {
            Self::Router(router) => (SourceKind::Connector, &router.connector),
            Self::Relay(relay) => (SourceKind::PeerRelay, &relay.name),
            Self::Device | Self::Egress(_) | Self::Replica(_) | Self::Service(_) => return None,
        };
        Some(SourceRef { kind, namespace: None, name: name.clone() })
    }

    pub fn egress(self) -> Option<&'a Egress> {
        match self {
            Self::Egress(egress) => Some(egress),
            Self::Device | Self::Router(_) | Self::Relay(_) | Self::Replica(_) | Self::Service(_) => None,
        }
    }

    pub fn service(self) -> Option<&'a HostService> {
        match self {
            Self::Service(service) => Some(service),
            Self::Device | Self::Router(_) | Self::Relay(_) | Self::Egress(_) | Self::Replica(_) => None,
        }
    }
}
