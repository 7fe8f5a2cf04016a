//! Labels, annotations and object names.

pub const API_GROUP: &str = "tailport.dev";
pub const PREFIX: &str = "tailport.dev/";
pub const TUNACK_PREFIX: &str = "tunack.dahus.io/";

// What users write.
pub const SERVICES_LABEL: &str = "tailport.dev/services";
pub const PROXY_GROUP: &str = "tailport.dev/proxy-group";
pub const TAGS: &str = "tailport.dev/tags";
pub const HOST_PROXY_GROUP_PREFIX: &str = "proxy-group.tailport.dev/";
pub const HOST_TAGS_PREFIX: &str = "tags.tailport.dev/";
pub const HOST_OWNER_PREFIX: &str = "owner.tailport.dev/";
pub const HOST_ALLOW_PREFIX: &str = "allow.tailport.dev/";
pub const HOST_TLS_SECRET_PREFIX: &str = "tls-secret.tailport.dev/";
pub const ALLOW: &str = "tailport.dev/allow";
pub const FUNNEL: &str = "tailport.dev/funnel";
pub const TLS_SECRET: &str = "tailport.dev/tls-secret";
pub const HTTP: &str = "tailport.dev/http";
pub const HTTPS: &str = "tailport.dev/https";
pub const APP_CAPABILITIES: &str = "tailport.dev/app-capabilities";
pub const INGRESS_CONTROLLER: &str = "tailport.dev/ingress";
pub const GATEWAY_CONTROLLER: &str = "tailport.dev/gateway";
pub const EXPOSE: &str = "tailport.dev/expose";
pub const HOSTNAME: &str = "tailport.dev/hostname";
pub const PORTS: &str = "tailport.dev/ports";
pub const IDENTITY_HEADERS: &str = "tailport.dev/identity-headers";
pub const IDENTITY_TOKEN: &str = "tailport.dev/identity-token";
pub const TITLE: &str = "tailport.dev/title";
pub const DESCRIPTION: &str = "tailport.dev/description";
pub const LISTED: &str = "tailport.dev/listed";
pub const EXIT_NODE: &str = "tailport.dev/exit-node";
pub const IN_CLUSTER: &str = "tailport.dev/in-cluster";
pub const RENAMED_FROM: &str = "tailport.dev/renamed-from";
pub const IP_MODE: &str = "tailport.dev/ip-mode";
pub const PROXY_PROTOCOL: &str = "tailport.dev/proxy-protocol";
pub const TAILNET_TARGET: &str = "tailport.dev/tailnet-target";
pub const ALLOW_FROM: &str = "tailport.dev/allow-from";
pub const BYPASS_IDENTITY: &str = "tailport.dev/bypass-identity";
pub const INSECURE_BACKEND: &str = "tailport.dev/insecure-backend";
pub const EDGE_PORTS: &str = "tailport-edge-ports";
pub const LOAD_BALANCER_CLASS: &str = "tailport.dev/tailnet";
pub const REKEY: &str = "tailport.dev/rekey";
pub const REMOVE: &str = "tailport.dev/remove";

// What tailport writes.
pub const GROUP_LABEL: &str = "tailport.dev/group";
pub const IDENTITY_LABEL: &str = "tailport.dev/identity";
pub const EDGE_NODE_LABEL: &str = "tailport.dev/edge-node";
pub const IN_CLUSTER_LABEL: &str = "tailport.dev/in-cluster-host";
pub const DIRECT_LABEL: &str = "tailport.dev/direct";
/// A digest of the last applied object, which shows that a field is no longer wanted.
pub const APPLIED: &str = "tailport.dev/applied";
pub const INFRASTRUCTURE_LABEL: &str = "tailport.dev/infrastructure";
pub const METRICS_LABEL: &str = "tailport.dev/metrics";
pub const MIRRORED: &str = "tailport.dev/mirrored";
pub const NODE_PORTS_RELEASED: &str = "tailport.dev/node-ports-released";
pub const SERVICE_CONDITION: &str = "tailport.dev/Ready";
pub const KEEP_DEVICE: &str = "tailport.dev/keep-device";
/// What `tailport adopt` has changed. Adopted objects have it under this name, so the name must stay.
pub const ADOPT_RECORD: &str = "adopt.tailport.dev/original";
pub const GROUP_FINALIZER: &str = "tailport.dev/devices";

/// The default name of the chart's IngressClass.
pub const INGRESS_CLASS: &str = "tailport";
/// The default name of the chart's GatewayClass.
pub const GATEWAY_CLASS: &str = "tailport";
/// The group for hosts that do not name a group.
pub const DEFAULT_GROUP: &str = "default";

/// The operator's Deployment, its Lease, and its name as a field manager.
pub const OPERATOR: &str = "tailport";

/// The ConfigMap in which `tailport restore` leaves a backup's cluster id, and its key.
pub const INSTALLATION: &str = "tailport-installation";
pub const CLUSTER_ID: &str = "cluster-id";

/// The chart's ServiceAccount for API server groups in auth mode.
pub const IMPERSONATOR: &str = "tailport.impersonator";

/// The chart's ServiceAccount that may read pods. Proxies that serve pods impersonate it.
pub const POD_READER: &str = "tailport.pod-reader";
/// The ServiceAccount as which ingress proxies read EndpointSlices, and their own node's zone.
pub const ENDPOINT_READER: &str = "tailport.endpoint-reader";

/// The name of a group's StatefulSet, and of the objects that go with it.
pub fn workload(group: &str) -> String {
    format!("tailport-{group}")
}

/// The name of a replica's pod and of its Lease.
pub fn replica(group: &str, ordinal: i32) -> String {
    format!("{}-{ordinal}", workload(group))
}

/// The inverse of `replica`.
pub fn group_of_replica(replica: &str) -> Option<&str> {
    Some(replica.strip_prefix("tailport-")?.rsplit_once('-')?.0)
}

/// The Secret with the key of the ACME account that a group's hosts share.
pub fn acme_account(group: &str) -> String {
    format!("tailport-acme-{group}")
}

/// The Secret with the tailnet's certificate for a Tailscale Service.
pub fn service_certificate(tailnet_host: &str) -> String {
    format!("tailport-svc-{tailnet_host}")
}

pub fn identity_secret(tailnet_host: &str) -> String {
    format!("{IDENTITY_PREFIX}{tailnet_host}")
}

/// The inverse of `identity_secret`.
pub fn host_of_identity(secret: &str) -> Option<&str> {
    secret.strip_prefix(IDENTITY_PREFIX)
}

const IDENTITY_PREFIX: &str = "tailport-id-";

/// The Service of the operator's public port.
pub const KEYS_SERVICE: &str = "tailport-keys";

pub fn signing_keys(group: &str) -> String {
    format!("tailport-signing-{group}")
}
