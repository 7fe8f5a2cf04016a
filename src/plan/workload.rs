//! The objects that run a ProxyGroup.

pub mod class;
pub mod eviction;
pub mod metrics;
pub mod ports;
pub mod sizing;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::ByteString;
use k8s_openapi::api::apps::v1::{StatefulSet, StatefulSetSpec};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{
    Capabilities, Container, ContainerPort, EmptyDirVolumeSource, EnvVar, EnvVarSource, HTTPGetAction, KeyToPath,
    LocalObjectReference, ObjectFieldSelector, Pod, PodSecurityContext, PodSpec, PodTemplateSpec, Probe,
    ResourceRequirements, SeccompProfile, Secret, SecretVolumeSource, SecurityContext, ServiceAccount, Sysctl,
    TopologySpreadConstraint, Volume, VolumeMount,
};
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::api::rbac::v1::{PolicyRule, Role, RoleBinding, RoleRef, Subject};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::api::ObjectMeta;
use kube::{Resource, ResourceExt};
use serde::Deserialize;

use self::ports::GroupPorts;
use crate::crd::{GroupType, PortRange, ProxyGroup, TailnetHost, certificate, names};
use crate::crd::{access_secret, signing_keys};
use crate::model::Route;

const CA_VARIABLE: &str = "TAILPORT_CA";
pub const HTTP_PORT: u16 = 8080;
/// Time to stop the devices and release the Lease, once the drain is over.
const SHUTDOWN_SECONDS: i64 = 10;

/// What the chart sets for all proxies.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ProxyTemplate {
    image: String,
    image_pull_policy: Option<String>,
    image_pull_secrets: Vec<LocalObjectReference>,
    resources: Option<ResourceRequirements>,
    env: Vec<EnvVar>,
    /// Labels that select a pod for a rule in the cloud's firewall.
    host_network_labels: BTreeMap<String, String>,
    /// Where the chart lets proxies read pods. Empty for everywhere.
    watch_namespaces: Vec<String>,
}

/// The names of the objects that a group's proxies may access.
#[derive(Clone, Default)]
pub struct Grants {
    /// The identities, and the certificates of Tailscale Services.
    pub writable_secrets: BTreeSet<String>,
    /// The copies of users' Secrets, the ACME account and the signing keys.
    pub certificates: BTreeSet<String>,
    pub hosts: BTreeSet<String>,
    pub leases: BTreeSet<String>,
    /// The ServiceAccounts as which they read outside the operator's namespace.
    pub readers: BTreeSet<String>,
}

impl Grants {
    /// `hosts` are the group's hosts, plus hosts that have left the group while one of its replicas holds them. That
    /// replica must be able to release them. `pods` are the group's pods. After a scale-down, a pod keeps its Lease
    /// while it drains.
    pub fn of(
        group: &ProxyGroup,
        hosts: &[Arc<TailnetHost>],
        pods: &[Arc<Pod>],
        has_identity: impl Fn(&TailnetHost) -> bool,
    ) -> Self {
        let name = group.name_any();
        let with_identity = hosts.iter().filter(|host| host.spec.group == name && has_identity(host));
        let replicas = (0..group.spec.replicas).map(|ordinal| names::replica(&name, ordinal));
        let entries = hosts.iter().filter(|host| host.spec.group == name).flat_map(|host| &host.spec.certificates);
        let of_checks = hosts.iter().filter(|host| host.spec.group == name).flat_map(|host| &host.spec.secrets);
        let copies = entries.map(|entry| certificate::copy_name(&entry.secret()));
        let copies = copies.chain(of_checks.map(|entry| access_secret::copy_name(&entry.reference())));
        let shared = hosts.iter().filter(|host| host.spec.group == name && needs_service_certificate(host));
        let shared = shared.map(|host| names::service_certificate(&host.name_any()));
        let serves_pods = hosts.iter().any(|host| !host.spec.in_cluster_ports().is_empty());
        let readers = group.spec.kind.reader().into_iter().chain(serves_pods.then_some(names::POD_READER));
        Self {
            readers: readers.map(str::to_owned).collect(),
            certificates: copies
                .chain(needs_acme_account(hosts).then(|| names::acme_account(&name)))
                .chain([names::signing_keys(&name)])
                .collect(),
            writable_secrets: with_identity
                .map(|host| names::identity_secret(&host.name_any()))
                .chain(shared)
                .collect(),
            hosts: hosts.iter().filter(|host| host.spec.role().has_device()).map(|host| host.name_any()).collect(),
            leases: replicas.chain(pods.iter().map(|pod| pod.name_any())).collect(),
        }
    }
}

/// Whether any of these hosts may order a certificate.
pub fn needs_acme_account(hosts: &[Arc<TailnetHost>]) -> bool {
    hosts.iter().flat_map(|host| &host.spec.routes).any(Route::terminates_tls)
}

pub fn needs_service_certificate(host: &TailnetHost) -> bool {
    !host.spec.role().has_device() && host.spec.routes.iter().any(Route::terminates_tls)
}

/// The CA that a group's pods were given.
pub fn ca_in(set: &StatefulSet) -> Option<&str> {
    let container = set.spec.as_ref()?.template.spec.as_ref()?.containers.first()?;
    container.env.as_ref()?.iter().find(|variable| variable.name == CA_VARIABLE)?.value.as_deref()
}

/// A pod's token is valid only for one UID of its ServiceAccount. With that UID in the template, the pods are replaced
/// if the account is deleted and created again.
pub fn with_account(mut set: StatefulSet, account: &ServiceAccount) -> StatefulSet {
    if let Some(spec) = &mut set.spec {
        let annotations = spec.template.metadata.get_or_insert_default().annotations.get_or_insert_default();
        annotations.insert("tailport.dev/service-account-uid".to_owned(), account.uid().unwrap_or_default());
    }
    set
}

pub struct Workload<'a> {
    pub group: &'a ProxyGroup,
    pub namespace: &'a str,
    pub ports: GroupPorts,
}

impl Workload<'_> {
    fn name(&self) -> String {
        names::workload(&self.group.name_any())
    }

    fn account(&self) -> String {
        if self.group.impersonates() { names::IMPERSONATOR.to_owned() } else { self.name() }
    }

    fn certificate_secret(&self) -> Option<String> {
        self.group.api_server()?.certificate_secret
    }

    fn selector(&self) -> LabelSelector {
        let labels = BTreeMap::from([(names::GROUP_LABEL.to_owned(), self.group.name_any())]);
        LabelSelector { match_labels: Some(labels), ..LabelSelector::default() }
    }

    fn labels(&self) -> BTreeMap<String, String> {
        let common = [("name", "tailport"), ("component", "proxy"), ("managed-by", names::OPERATOR)];
        let common = common.map(|(key, value)| (format!("app.kubernetes.io/{key}"), value.to_owned()));
        common.into_iter().chain([(names::GROUP_LABEL.to_owned(), self.group.name_any())]).collect()
    }

    fn metadata(&self) -> ObjectMeta {
        let owner = self.group.controller_owner_ref(&()).map(|mut owner| {
            // `blockOwnerDeletion` would need permission to update the group's finalizers.
            owner.block_owner_deletion = None;
            vec![owner]
        });
        ObjectMeta {
            name: Some(self.name()),
            namespace: Some(self.namespace.to_owned()),
            labels: Some(self.labels()),
            owner_references: owner,
            ..ObjectMeta::default()
        }
    }

    pub fn service_account(&self) -> ServiceAccount {
        ServiceAccount { metadata: self.metadata(), ..ServiceAccount::default() }
    }

    pub fn role(&self, grants: Grants) -> Role {
        let rule = |group: &str, resource: &str, verbs: &[&str], names: Option<BTreeSet<String>>| PolicyRule {
            api_groups: Some(vec![group.to_owned()]),
            resources: Some(vec![resource.to_owned()]),
            verbs: verbs.iter().map(|&verb| verb.to_owned()).collect(),
            resource_names: names.map(Vec::from_iter),
            non_resource_urls: None,
        };
        let mut rules = vec![
            rule("tailport.dev", "tailnethosts", &["get", "list", "watch"], None),
            rule("coordination.k8s.io", "leases", &["list"], None),
            rule("tailport.dev", "tailnethosts/status", &["update"], Some(grants.hosts)),
            rule("coordination.k8s.io", "leases", &["update"], Some(grants.leases)),
            rule("", "secrets", &["get", "update"], Some(grants.writable_secrets)),
            rule("", "secrets", &["get"], Some(grants.certificates)),
            rule("", "serviceaccounts", &["impersonate"], Some(grants.readers)),
        ];
        // To RBAC, an empty list of names means every name.
        rules.retain(|rule| rule.resource_names.as_ref().is_none_or(|names| !names.is_empty()));
        Role { metadata: self.metadata(), rules: Some(rules) }
    }

    pub fn role_binding(&self) -> RoleBinding {
        let subject = |name| Subject {
            kind: "ServiceAccount".to_owned(),
            name,
            namespace: Some(self.namespace.to_owned()),
            api_group: None,
        };
        // Pods of both modes may be running, so both accounts are bound. The impersonator can get any permission
        // anyway.
        let accounts = [self.name()].into_iter().chain(self.group.api_server().map(|_| names::IMPERSONATOR.to_owned()));
        RoleBinding {
            metadata: self.metadata(),
            role_ref: RoleRef {
                api_group: "rbac.authorization.k8s.io".to_owned(),
                kind: "Role".to_owned(),
                name: self.name(),
            },
            subjects: Some(accounts.map(subject).collect()),
        }
    }

    /// Each group has its own account, because an account can revoke and reorder all of its certificates.
    pub fn acme_account(&self, key: String) -> Secret {
        Secret {
            metadata: ObjectMeta { name: Some(names::acme_account(&self.group.name_any())), ..self.metadata() },
            type_: Some(certificate::ACCOUNT_TYPE.to_owned()),
            data: Some([(certificate::ACCOUNT_KEY.to_owned(), ByteString(key.into()))].into()),
            ..Secret::default()
        }
    }

    /// Without keys.
    pub fn signing_keys(&self) -> Secret {
        let metadata = ObjectMeta { name: Some(names::signing_keys(&self.group.name_any())), ..self.metadata() };
        Secret { metadata, type_: Some(signing_keys::SECRET_TYPE.to_owned()), ..Secret::default() }
    }

    /// An empty Secret for the replicas to fill. It is deleted with its host.
    pub fn service_certificate(&self, host: &TailnetHost) -> Secret {
        let metadata = ObjectMeta {
            name: Some(names::service_certificate(&host.name_any())),
            owner_references: host.owner_ref(&()).map(|owner| vec![owner]),
            ..self.metadata()
        };
        Secret { metadata, type_: Some(certificate::SERVICE_TYPE.to_owned()), ..Secret::default() }
    }

    /// The operator creates the Leases, because RBAC cannot limit the verb `create` by name.
    pub fn lease(&self, replica: &str) -> Lease {
        Lease { metadata: ObjectMeta { name: Some(replica.to_owned()), ..self.metadata() }, spec: None }
    }

    pub fn disruption_budget(&self, blocks_evictions: bool) -> PodDisruptionBudget {
        let spec = PodDisruptionBudgetSpec {
            selector: Some(self.selector()),
            max_unavailable: Some(IntOrString::Int((!blocks_evictions).into())),
            unhealthy_pod_eviction_policy: Some("AlwaysAllow".to_owned()),
            min_available: None,
        };
        PodDisruptionBudget { metadata: self.metadata(), spec: Some(spec), status: None }
    }

    /// The pod template depends on neither the hosts nor the number of replicas, so changing those restarts no pod.
    pub fn stateful_set(&self, template: &ProxyTemplate, login_server: &str, ca: Option<&str>) -> StatefulSet {
        let spread = TopologySpreadConstraint {
            topology_key: "kubernetes.io/hostname".to_owned(),
            max_skew: 1,
            when_unsatisfiable: "ScheduleAnyway".to_owned(),
            label_selector: Some(self.selector()),
            ..TopologySpreadConstraint::default()
        };
        let on_host = self.ports.http.is_some();
        let mut labels = if on_host { template.host_network_labels.clone() } else { BTreeMap::new() };
        labels.extend(self.labels());
        let pod = PodSpec {
            service_account_name: Some(self.account()),
            containers: vec![self.container(template, login_server, ca)],
            image_pull_secrets: Some(template.image_pull_secrets.clone()).filter(|secrets| !secrets.is_empty()),
            node_selector: Some([("kubernetes.io/os".to_owned(), "linux".to_owned())].into()),
            enable_service_links: Some(false),
            host_network: on_host.then_some(true),
            dns_policy: on_host.then(|| "ClusterFirstWithHostNet".to_owned()),
            termination_grace_period_seconds: Some(i64::from(self.group.spec.drain_seconds) + SHUTDOWN_SECONDS),
            topology_spread_constraints: Some(vec![spread]),
            security_context: Some(PodSecurityContext {
                run_as_non_root: Some(true),
                // A Connector's pings need ICMP sockets. Pod Security allows this sysctl, but not on the host's network.
                sysctls: (!on_host && self.group.spec.kind == GroupType::Ingress).then(|| {
                    vec![Sysctl { name: "net.ipv4.ping_group_range".to_owned(), value: "0 65535".to_owned() }]
                }),
                seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".to_owned(), localhost_profile: None }),
                ..PodSecurityContext::default()
            }),
            volumes: Some(self.volumes()),
            ..PodSpec::default()
        };
        let spec = StatefulSetSpec {
            replicas: Some(self.group.spec.replicas),
            selector: self.selector(),
            service_name: Some(self.name()),
            pod_management_policy: Some("Parallel".to_owned()),
            template: PodTemplateSpec {
                metadata: Some(ObjectMeta { labels: Some(labels), ..ObjectMeta::default() }),
                spec: Some(pod),
            },
            ..StatefulSetSpec::default()
        };
        StatefulSet { metadata: self.metadata(), spec: Some(spec), status: None }
    }

    /// With `hostNetwork` the whole port range is declared, so that a new host restarts no pod.
    fn container_ports(&self) -> Vec<ContainerPort> {
        let port = |number: u16| ContainerPort { container_port: number.into(), ..ContainerPort::default() };
        let http = ContainerPort { name: Some("http".to_owned()), ..port(self.ports.http.unwrap_or(HTTP_PORT)) };
        let wireguard = self.ports.http.and(self.ports.wireguard).into_iter().flat_map(PortRange::ports);
        [http]
            .into_iter()
            .chain(wireguard.map(|number| ContainerPort { protocol: Some("UDP".to_owned()), ..port(number) }))
            .collect()
    }

    /// Each volume is mounted at `/<name>`.
    fn volumes(&self) -> Vec<Volume> {
        let scratch =
            Volume { name: "tmp".to_owned(), empty_dir: Some(EmptyDirVolumeSource::default()), ..Volume::default() };
        // Mount only these keys, so that naming another Secret exposes nothing else.
        let items = certificate::KEYS.map(|key| KeyToPath { key: key.to_owned(), path: key.to_owned(), mode: None });
        let certificate = self.certificate_secret().map(|name| {
            let source = SecretVolumeSource {
                secret_name: Some(name),
                items: Some(items.into()),
                ..SecretVolumeSource::default()
            };
            Volume { name: "certificate".to_owned(), secret: Some(source), ..Volume::default() }
        });
        [scratch].into_iter().chain(certificate).collect()
    }

    fn container(&self, template: &ProxyTemplate, login_server: &str, ca: Option<&str>) -> Container {
        let settings = [
            ("TAILPORT_GROUP", self.group.name_any()),
            ("TAILPORT_GROUP_TYPE", self.group.spec.kind.name().to_owned()),
            (
                "TAILPORT_CERTIFICATE_DIR",
                self.certificate_secret().map_or(String::new(), |_| "/certificate".to_owned()),
            ),
            ("TAILPORT_SERVICES", if self.group.publishes_services() { "true" } else { "" }.to_owned()),
            (
                "TAILPORT_WATCH_NAMESPACES",
                if self.group.api_server().is_none() { template.watch_namespaces.join(",") } else { String::new() },
            ),
            ("TAILPORT_LISTEN", self.ports.http.map_or(String::new(), |port| format!("[::]:{port}"))),
            ("TAILPORT_DRAIN", format!("{}s", self.group.spec.drain_seconds)),
            ("TAILPORT_LOGIN_SERVER", login_server.to_owned()),
            (CA_VARIABLE, ca.unwrap_or_default().to_owned()),
        ];
        // Kubernetes would expand $(NAME) in a value.
        let settings = settings.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| EnvVar {
            name: name.to_owned(),
            value: Some(value.replace("$(", "$$(")),
            value_from: None,
        });
        let own = [
            ("POD_NAMESPACE", "metadata.namespace"),
            ("POD_NAME", "metadata.name"),
            ("POD_UID", "metadata.uid"),
            ("POD_IP", "status.podIP"),
            ("POD_IPS", "status.podIPs"),
            ("NODE_NAME", "spec.nodeName"),
        ];
        let own = own.map(|(name, path)| {
            let field_ref = Some(ObjectFieldSelector { field_path: path.to_owned(), api_version: None });
            EnvVar {
                name: name.to_owned(),
                value: None,
                value_from: Some(EnvVarSource { field_ref, ..EnvVarSource::default() }),
            }
        });
        let probe = |path: &str, period, failures| Probe {
            http_get: Some(HTTPGetAction {
                path: Some(path.to_owned()),
                port: IntOrString::String("http".to_owned()),
                ..HTTPGetAction::default()
            }),
            period_seconds: Some(period),
            timeout_seconds: Some(3),
            failure_threshold: Some(failures),
            ..Probe::default()
        };
        let mount = |volume: Volume| VolumeMount {
            mount_path: format!("/{}", volume.name),
            name: volume.name,
            ..VolumeMount::default()
        };
        Container {
            name: "proxy".to_owned(),
            image: Some(template.image.clone()),
            image_pull_policy: template.image_pull_policy.clone(),
            args: Some(vec!["proxy".to_owned()]),
            env: Some(own.into_iter().chain(settings).chain(template.env.iter().cloned()).collect()),
            ports: Some(self.container_ports()),
            readiness_probe: Some(probe("/readyz", 2, 2)),
            liveness_probe: Some(probe("/healthz", 10, 6)),
            resources: template.resources.clone(),
            volume_mounts: Some(self.volumes().into_iter().map(mount).collect()),
            security_context: Some(SecurityContext {
                allow_privilege_escalation: Some(false),
                read_only_root_filesystem: Some(true),
                capabilities: Some(Capabilities { drop: Some(vec!["ALL".to_owned()]), add: None }),
                ..SecurityContext::default()
            }),
            ..Container::default()
        }
    }
}
