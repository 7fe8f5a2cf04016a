//! The kinds that the check reads, and misspellings of them.

use strsim::damerau_levenshtein;

use crate::crd::gateway_api::GROUP as GATEWAY_API;
use crate::crd::names;
use crate::inspect::manifests::Manifest;
use crate::model::quote;

pub const NETWORKING: &str = "networking.k8s.io";

const READ: [(&str, &[&str]); 6] = [
    ("", &["ConfigMap", "Secret", "Service", "Namespace"]),
    (NETWORKING, &["Ingress", "IngressClass"]),
    ("apps", &["StatefulSet"]),
    ("discovery.k8s.io", &["EndpointSlice"]),
    (names::API_GROUP, &["ProxyGroup", "ProxyClass", "Connector", "PeerRelay"]),
    (
        GATEWAY_API,
        &[
            "GatewayClass",
            "Gateway",
            "ListenerSet",
            "HTTPRoute",
            "GRPCRoute",
            "TLSRoute",
            "TCPRoute",
            "UDPRoute",
            "ReferenceGrant",
            "BackendTLSPolicy",
        ],
    ),
];

fn read_in(group: &str) -> &'static [&'static str] {
    READ.iter().find(|(known, _)| *known == group).map_or(&[], |(_, kinds)| kinds)
}

pub fn is_read(manifest: &Manifest) -> bool {
    let (group, kind) = manifest.kind();
    read_in(group).contains(&kind)
}

/// Advice for a kind that is not read, if it is close to one that is. No real kind is that close.
pub fn misspelling(manifest: &Manifest) -> Option<String> {
    let (group, kind) = manifest.kind();
    let distance = |known: &&&str| damerau_levenshtein(&known.to_ascii_lowercase(), &kind.to_ascii_lowercase());
    let meant = read_in(group).iter().min_by_key(distance).filter(|nearest| distance(nearest) <= 2)?;
    Some(format!("Kubernetes has no kind {}; write {meant}", quote(kind)))
}
