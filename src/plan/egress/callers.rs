//! Which pods may use an egress route. A proxy sees only a caller's address, so it must know which pod has that.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::crd::{EgressRoute, names};

#[derive(Clone, Debug, PartialEq)]
pub enum AllowedCallers {
    /// Whoever can reach the replica, even if that is no pod.
    Any,
    PodsOf(BTreeSet<String>),
}

#[derive(Debug, PartialEq)]
pub enum CallerVerdict {
    Allowed,
    /// A pod of this namespace has the address.
    OtherNamespace(String),
    /// No pod is known to have the address. The kubelet reports it only after the pod has started.
    Unknown,
}

impl AllowedCallers {
    pub fn of(route: &EgressRoute, operator_namespace: &str) -> Self {
        let own = route.namespace();
        let is_shared =
            own == operator_namespace && route.allow_from.is_empty() && !route.is_proxy() && route.device.is_none();
        if is_shared || route.allow_from.iter().any(|entry| entry == "*") {
            return Self::Any;
        }
        Self::PodsOf(route.allow_from.iter().cloned().chain([own.to_owned()]).collect())
    }

    /// `namespaces` are those of all pods that have the caller's address. There are several while a reused address is
    /// still in its earlier pod's status. Either pod could then be the caller, so both must be allowed.
    pub fn judge<'a>(&self, namespaces: impl IntoIterator<Item = &'a str>) -> CallerVerdict {
        let Self::PodsOf(allowed) = self else { return CallerVerdict::Allowed };
        let mut verdict = CallerVerdict::Unknown;
        for namespace in namespaces {
            if !allowed.contains(namespace) {
                return CallerVerdict::OtherNamespace(namespace.to_owned());
            }
            verdict = CallerVerdict::Allowed;
        }
        verdict
    }
}

/// A namespace and a name.
type PodName = (String, String);

#[derive(PartialEq)]
struct HeldAddresses {
    addresses: BTreeSet<IpAddr>,
    /// The end of a deleted pod's grace period. Its object can stay for much longer.
    until: Option<Timestamp>,
    is_proxy: bool,
}

/// The addresses that pods have.
#[derive(Default)]
pub struct PodAddresses {
    pods: HashMap<PodName, HeldAddresses>,
    holders: BTreeSet<(IpAddr, PodName)>,
}

impl PodAddresses {
    /// Returns whether anything has changed.
    pub fn update(&mut self, pod: &Pod) -> bool {
        let (name, held) = (name_of(pod), held_by(pod));
        if self.pods.get(&name) == held.as_ref() {
            return false;
        }
        self.remove(pod);
        if let Some(held) = held {
            self.holders.extend(held.addresses.iter().map(|address| (*address, name.clone())));
            self.pods.insert(name, held);
        }
        true
    }

    /// Returns whether anything has changed.
    pub fn remove(&mut self, pod: &Pod) -> bool {
        let Some((name, held)) = self.pods.remove_entry(&name_of(pod)) else { return false };
        for address in held.addresses {
            self.holders.remove(&(address, name.clone()));
        }
        true
    }

    /// A proxy connects on behalf of others, such as the clients of a Connector.
    pub fn has_proxy_at(&self, address: IpAddr) -> bool {
        let mut holders = self.holders.range((address, PodName::default())..).take_while(|(held, _)| *held == address);
        holders.any(|(_, name)| self.pods.get(name).is_some_and(|held| held.is_proxy))
    }

    pub fn namespaces_at(&self, address: IpAddr, now: Timestamp) -> impl Iterator<Item = &str> {
        let holders = self.holders.range((address, PodName::default())..).take_while(move |(held, _)| *held == address);
        holders
            .filter(move |(_, name)| self.pods.get(name).is_some_and(|held| held.until.is_none_or(|end| now < end)))
            .map(|(_, (namespace, _))| namespace.as_str())
    }
}

fn name_of(pod: &Pod) -> PodName {
    (pod.namespace().unwrap_or_default(), pod.name_any())
}

/// A finished pod keeps its address in its status, and a pod on the host's network shares the node's.
fn held_by(pod: &Pod) -> Option<HeldAddresses> {
    let status = pod.status.as_ref()?;
    let is_finished = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
    if is_finished || pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true)) {
        return None;
    }
    let addresses = status.pod_ips.iter().flatten().map(|pod_ip| &pod_ip.ip).chain([status.pod_ip.as_ref()?]);
    Some(HeldAddresses {
        addresses: addresses.filter_map(|address| address.parse().ok()).collect(),
        is_proxy: pod.labels().contains_key(names::GROUP_LABEL),
        until: pod.metadata.deletion_timestamp.as_ref().map(|time| time.0),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::plan::fixtures::at;

    fn pod(namespace: &str, pointer: &str, value: Value) -> Pod {
        let mut pod = json!({
            "metadata": {"namespace": namespace, "name": "app", "deletionTimestamp": null},
            "spec": {"containers": [], "hostNetwork": false},
            "status": {"phase": "Running", "podIP": "10.0.0.1", "podIPs": [{"ip": "10.0.0.1"}, {"ip": "fd00::1"}]},
        });
        *pod.pointer_mut(pointer).unwrap() = value;
        from_value(pod).unwrap()
    }

    fn running(namespace: &str) -> Pod {
        pod(namespace, "/status/phase", json!("Running"))
    }

    #[test]
    fn an_address_is_allowed_only_while_every_pod_that_may_have_it_is() {
        let (callers, other) =
            (AllowedCallers::PodsOf(["a".to_owned()].into()), || CallerVerdict::OtherNamespace("b".into()));
        let deleted = |namespace, end| pod(namespace, "/metadata/deletionTimestamp", json!(at(end)));
        for (case, updates, expected) in [
            ("its own", vec![running("a")], CallerVerdict::Allowed),
            ("init containers", vec![pod("a", "/status/phase", json!("Pending"))], CallerVerdict::Allowed),
            ("shutting down", vec![deleted("a", 11)], CallerVerdict::Allowed),
            ("another's", vec![running("b")], other()),
            ("reused, with a stale status", vec![running("a"), running("b")], other()),
            ("reused by its own", vec![deleted("b", 9), running("a")], CallerVerdict::Allowed),
            ("finished", vec![running("a"), pod("a", "/status/phase", json!("Succeeded"))], CallerVerdict::Unknown),
            ("evicted", vec![running("a"), pod("a", "/status/phase", json!("Failed"))], CallerVerdict::Unknown),
            ("stuck terminating", vec![running("a"), deleted("a", 9)], CallerVerdict::Unknown),
            ("moved", vec![running("a"), pod("a", "/status", json!({"podIP": "10.0.0.2"}))], CallerVerdict::Unknown),
            ("the node's", vec![pod("a", "/spec/hostNetwork", json!(true))], CallerVerdict::Unknown),
        ] {
            let mut pods = PodAddresses::default();
            assert!(updates.iter().all(|pod| pods.update(pod) || case == "the node's"), "{case}");
            for address in ["10.0.0.1", "fd00::1"] {
                assert_eq!(callers.judge(pods.namespaces_at(address.parse().unwrap(), at(10))), expected, "{case}");
            }
            assert!(!pods.update(updates.last().unwrap()), "{case}");
            for pod in &updates {
                pods.remove(pod);
            }
            assert!(pods.holders.is_empty() && pods.pods.is_empty(), "{case}");
        }
    }
}
