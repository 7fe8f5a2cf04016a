//! The id that marks an installation's Tailscale Services.

use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use kube::ResourceExt;

use crate::crd::names;
use crate::model::{digest, parse_label};

/// The Helm value comes first, and then a restored backup's id. The default is the same after a new installation in
/// the same cluster.
pub fn installation_id(
    configured: Option<&String>,
    restored: Option<&ConfigMap>,
    kube_system: Option<&Namespace>,
) -> String {
    let restored = || parse_label("cluster id", restored?.data.as_ref()?.get(names::CLUSTER_ID)?).ok();
    let of_cluster = || format!("{:016x}", digest(&[&kube_system.and_then(ResourceExt::uid).unwrap_or_default()]));
    configured.cloned().or_else(restored).unwrap_or_else(of_cluster)
}
