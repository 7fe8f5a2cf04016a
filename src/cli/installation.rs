//! An installation's settings, from the operator's flags or from its Deployment.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use clap::{Arg, Args, Command, FromArgMatches};
use ipnet::IpNet;
use k8s_openapi::api::apps::v1::Deployment;

use super::{duration, period};
use crate::crd::{ControlServer, names};
use crate::model::{Hostname, Protocol, Tags, parse_dns_name, parse_label, quote};
use crate::operator::{Account, AzureSettings, ConfigMapName, EdgeSettings, Settings};
use crate::plan::direct::security_rules::Sources;
use crate::plan::inputs::RouteSettings;
use crate::plan::routes::Policy;
use crate::plan::routes::admission::Labels;
use crate::plan::workload::ProxyTemplate;

#[derive(Args)]
#[expect(clippy::struct_excessive_bools)] // they are flags
pub struct Installation {
    /// The operator's namespace
    #[arg(long, env = "POD_NAMESPACE")]
    namespace: String,
    /// The main ConfigMap of TCP routes
    #[arg(long, env = "TCP_SERVICES_CONFIGMAP", value_name = "[NAMESPACE/]NAME", default_value = "tcp-services")]
    tcp_services_configmap: String,
    /// The main ConfigMap of UDP routes
    #[arg(long, env = "UDP_SERVICES_CONFIGMAP", value_name = "[NAMESPACE/]NAME", default_value = "udp-services")]
    udp_services_configmap: String,
    /// The host for routes that do not name a host
    #[arg(long, env = "TAILPORT_SHARED_HOSTNAME", default_value = "cluster")]
    shared_hostname: Hostname,
    /// The tags for groups that do not set tags
    #[arg(long, env = "TAILPORT_DEFAULT_TAGS", default_value = "tag:k8s")]
    default_tags: Tags,
    /// The control server's URL, if it is not Tailscale's
    #[arg(long, env = "TAILPORT_LOGIN_SERVER", default_value = "")]
    login_server: String,
    /// The base URL of the control server's API, if it differs from the login server
    #[arg(long, env = "TAILPORT_API_URL", default_value = "")]
    api_url: String,
    /// The Secret with the credentials
    #[arg(long, env = "TAILPORT_CREDENTIALS_SECRET", default_value = "tailport-credentials")]
    credentials_secret: String,
    /// How long a removed host keeps its device
    #[arg(long, env = "TAILPORT_DEVICE_RETENTION", default_value = "72h", value_parser = duration)]
    device_retention: Duration,
    /// Let a host of the main ConfigMaps delete an offline device that has its name and tags
    #[arg(long, env = "TAILPORT_RECLAIM_NAMES")]
    reclaim_names: bool,
    /// How long a device must have been offline before --reclaim-names deletes it
    #[arg(long, env = "TAILPORT_RECLAIM_AFTER", default_value = "1h", value_parser = period)]
    reclaim_after: Duration,
    /// Watch only these namespaces, and the operator's
    #[arg(long, env = "TAILPORT_WATCH_NAMESPACES", value_delimiter = ',')]
    watch_namespaces: Vec<String>,
    /// The IngressClass to serve, besides those whose controller is tailport.dev/ingress
    #[arg(long, env = "TAILPORT_INGRESS_CLASS", default_value = names::INGRESS_CLASS)]
    ingress_class: String,
    /// The GatewayClass to serve, besides those whose controller is tailport.dev/gateway
    #[arg(long, env = "TAILPORT_GATEWAY_CLASS", default_value = names::GATEWAY_CLASS)]
    gateway_class: String,
    /// The cluster's Service ranges, if Connectors cannot find them
    #[arg(long, env = "TAILPORT_SERVICE_RANGES", value_name = "CIDR,...", value_delimiter = ',')]
    service_ranges: Vec<String>,
    /// The cluster's pod ranges, if they are public and the nodes do not declare them. Exit nodes keep them closed
    #[arg(long, env = "TAILPORT_POD_RANGES", value_name = "CIDR,...", value_delimiter = ',')]
    pod_ranges: Vec<String>,
    /// The cluster's DNS domain, if the pod's resolv.conf does not have it
    #[arg(long, env = "TAILPORT_CLUSTER_DOMAIN", default_value = "")]
    cluster_domain: String,
    /// What marks this installation's Tailscale Services. The default comes from the UID of the namespace kube-system
    #[arg(long, env = "TAILPORT_CLUSTER_ID", default_value = "")]
    cluster_id: String,
    /// Read TLS Secrets only in the operator's namespace
    #[arg(long, env = "TAILPORT_OWN_TLS_SECRETS_ONLY")]
    own_tls_secrets_only: bool,
    /// Read annotations with tunack's prefix too
    #[arg(long, env = "TAILPORT_COMPAT_TUNACK")]
    compat_tunack: bool,
    /// Make ConfigMaps' lines dial an ExternalName Service at its targetPort, as ingress-nginx does
    #[arg(long, env = "TAILPORT_COMPAT_INGRESS_NGINX")]
    compat_ingress_nginx: bool,
    /// Mirror the tcp-service annotations as lines in this ConfigMap
    #[arg(long, env = "TAILPORT_MIRROR_TCP", value_name = "[NAMESPACE/]NAME", default_value = "")]
    mirror_tcp: String,
    /// Mirror the udp-service annotations as lines in this ConfigMap
    #[arg(long, env = "TAILPORT_MIRROR_UDP", value_name = "[NAMESPACE/]NAME", default_value = "")]
    mirror_udp: String,
    /// Create the mirror ConfigMaps if they are missing
    #[arg(long, env = "TAILPORT_MIRROR_CREATE")]
    mirror_create: bool,
    /// The ProxyClass for groups that do not name one
    #[arg(long, env = "TAILPORT_DEFAULT_PROXY_CLASS", default_value = "")]
    default_proxy_class: String,
    /// Allow API server groups in auth mode. The chart grants the permission that they need
    #[arg(long, env = "TAILPORT_ALLOW_IMPERSONATION")]
    allow_impersonation: bool,
    /// The ConfigMap of records for CoreDNS
    #[arg(long, env = "TAILPORT_DNS_CONFIGMAP", value_name = "[NAMESPACE/]NAME", default_value = "tailport-hosts")]
    dns_configmap: String,
    /// The namespaces, besides the operator's, whose egress Services get a record
    #[arg(long, env = "TAILPORT_DNS_TRUSTED_NAMESPACES", value_delimiter = ',')]
    dns_trusted_namespaces: Vec<String>,
    /// Keep an egress Service and a record for each edge node
    #[arg(long, env = "TAILPORT_EDGE_NODES")]
    edge_nodes: bool,
    /// The labels of edge nodes
    #[arg(long, env = "TAILPORT_EDGE_SELECTOR", value_name = "KEY=VALUE,...", default_value = "tailport.dev/edge=true", value_parser = labels)]
    edge_selector: Labels,
    /// The egress group that connects to the edge nodes
    #[arg(long, env = "TAILPORT_EDGE_PROXY_GROUP", default_value = "")]
    edge_proxy_group: String,
    /// Keep rules in the Azure network security group that these settings name
    #[arg(long, env = "TAILPORT_AZURE", value_name = "JSON", value_parser = |json: &str| serde_json::from_str::<Account>(json))]
    azure: Option<Account>,
    /// The labels of the pods that get an Azure security rule
    #[arg(long, env = "TAILPORT_AZURE_POD_SELECTOR", value_name = "KEY=VALUE,...", default_value = "updateNSG=true")]
    azure_pod_selector: String,
    /// The source addresses that the Azure security rules allow
    #[arg(long, env = "TAILPORT_AZURE_SOURCE_PREFIXES", value_name = "CIDR,...", default_value = "*")]
    azure_source_prefixes: Sources,
    /// The longest time between two passes of a controller
    #[arg(long, env = "TAILPORT_RESYNC_PERIOD", default_value = "1m", value_parser = period)]
    resync_period: Duration,
    /// The proxies' image, resources and environment
    #[arg(long, env = "TAILPORT_PROXY_TEMPLATE", value_name = "JSON", value_parser = |json: &str| serde_json::from_str::<ProxyTemplate>(json))]
    proxy_template: ProxyTemplate,
}

impl Installation {
    pub fn settings(self) -> Result<Settings, String> {
        let mut watch_namespaces = namespaces(&self.watch_namespaces)?;
        if !watch_namespaces.is_empty() {
            watch_namespaces.insert(self.namespace.clone());
        }
        let mirrors = self.config_maps([&self.mirror_tcp, &self.mirror_udp])?;
        if matches!(&mirrors[..], [(_, tcp), (_, udp)] if tcp == udp) {
            return Err("mirror.tcp and mirror.udp name one ConfigMap; give each its own".to_owned());
        }
        let range = |text: String| {
            let advice = || format!("the range {} is not in CIDR form; write it like 10.96.0.0/16", quote(&text));
            text.parse().map(|range: IpNet| range.trunc()).map_err(|_| advice())
        };
        let ranges =
            |all: &[String]| all.iter().filter_map(|text| non_blank(text)).map(range).collect::<Result<_, _>>();
        let domain = non_blank(&self.cluster_domain).map(|domain| parse_dns_name("cluster domain", &domain));
        Ok(Settings {
            service_ranges: ranges(&self.service_ranges)?,
            pod_ranges: ranges(&self.pod_ranges)?,
            cluster_id: non_blank(&self.cluster_id).map(|id| parse_label("cluster id", &id)).transpose()?,
            cluster_domain: domain.transpose()?,
            main_config_maps: self.config_maps([&self.tcp_services_configmap, &self.udp_services_configmap])?,
            chart_config_maps: self.config_maps(["tailport-tcp-services", "tailport-udp-services"])?,
            mirrors,
            create_mirrors: self.mirror_create,
            watch_namespaces,
            ingress_class: non_blank(&self.ingress_class),
            gateway_class: non_blank(&self.gateway_class),
            own_tls_secrets_only: self.own_tls_secrets_only,
            tunack: self.compat_tunack,
            default_class: non_blank(&self.default_proxy_class),
            allow_impersonation: self.allow_impersonation,
            dns_config_map: self.config_map(&self.dns_configmap)?,
            dns_namespaces: namespaces(&self.dns_trusted_namespaces)?
                .into_iter()
                .chain([self.namespace.clone()])
                .collect(),
            edge: self
                .edge_nodes
                .then(|| EdgeSettings { labels: self.edge_selector, group: non_blank(&self.edge_proxy_group) }),
            azure: self.azure.map(|account| AzureSettings {
                account,
                pods: self.azure_pod_selector,
                sources: self.azure_source_prefixes,
            }),
            device_retention: self.device_retention,
            reclaim_after: self.reclaim_names.then_some(self.reclaim_after),
            resync: self.resync_period,
            proxy: self.proxy_template,
            policy: Policy {
                namespace: self.namespace,
                shared_host: self.shared_hostname,
                default_tags: self.default_tags,
                ingress_nginx: self.compat_ingress_nginx,
                retention: self.device_retention,
                control_server: ControlServer {
                    login_server: self.login_server.trim().to_owned(),
                    api_url: self.api_url.trim().to_owned(),
                    credentials_secret: self.credentials_secret.trim().to_owned(),
                },
            },
        })
    }

    /// `names` has the TCP ConfigMap and then the UDP ConfigMap. An empty name is skipped.
    fn config_maps(&self, names: [&str; 2]) -> Result<Vec<(Protocol, ConfigMapName)>, String> {
        let present = Protocol::ALL.into_iter().zip(names).filter(|(_, text)| non_blank(text).is_some());
        present.map(|(protocol, text)| self.config_map(text).map(|name| (protocol, name))).collect()
    }

    fn config_map(&self, text: &str) -> Result<ConfigMapName, String> {
        let (namespace, name) = text.split_once('/').unwrap_or((&self.namespace, text));
        Ok(ConfigMapName {
            namespace: parse_label("namespace", namespace)?,
            name: parse_dns_name("ConfigMap name", name)?,
        })
    }
}

/// The environment variables of a Deployment's first container, except variables that use `valueFrom`.
pub fn environment_of(deployment: &Deployment) -> BTreeMap<String, String> {
    let container = deployment.spec.as_ref().and_then(|spec| spec.template.spec.as_ref()?.containers.first());
    let variables = container.and_then(|container| container.env.clone()).unwrap_or_default();
    variables.into_iter().filter_map(|variable| Some((variable.name, variable.value?))).collect()
}

/// The Helm value `cluster.id` of a running operator.
pub fn cluster_id_of(operator: &Deployment) -> Option<String> {
    parse_label("cluster id", environment_of(operator).get("TAILPORT_CLUSTER_ID")?).ok()
}

/// Parses the environment in the operator's Deployment in the same way as the operator does.
pub fn settings_of(operator: &Deployment, default_namespace: &str) -> Result<RouteSettings, String> {
    settings_with(operator, default_namespace, [])
}

/// Those of an installation with the chart's defaults.
pub fn default_settings() -> Result<RouteSettings, String> {
    settings_of(&Deployment::default(), "tailport")
}

/// The same as `settings_of`, with some variables replaced.
pub fn settings_with(
    operator: &Deployment,
    default_namespace: &str,
    variables: impl IntoIterator<Item = (String, String)>,
) -> Result<RouteSettings, String> {
    let mut environment = environment_of(operator);
    environment.extend(variables);
    let namespace = operator.metadata.namespace.as_deref().unwrap_or(default_namespace);
    environment.insert("POD_NAMESPACE".to_owned(), namespace.to_owned());
    environment.insert("TAILPORT_PROXY_TEMPLATE".to_owned(), "{}".to_owned());

    let command = Installation::augment_args(Command::new("operator").no_binary_name(true));
    let as_flag = |flag: &Arg| {
        let (name, value) = (flag.get_long()?, environment.get(flag.get_env()?.to_str()?)?);
        let takes_value = flag.get_action().takes_values();
        if takes_value { Some(format!("--{name}={value}")) } else { (value == "true").then(|| format!("--{name}")) }
    };
    let flags: Vec<_> = command.get_arguments().filter_map(as_flag).collect();
    let matches = command.mut_args(|flag| flag.env(None)).try_get_matches_from(flags);
    let installation = matches.and_then(|matches| Installation::from_arg_matches(&matches));
    let settings =
        installation.map_err(|error| format!("the operator's Deployment has a bad setting: {error}"))?.settings()?;
    Ok(settings.for_routes())
}

/// The chart sets every variable, so a blank one counts as absent.
fn non_blank(text: &str) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn namespaces(names: &[String]) -> Result<BTreeSet<String>, String> {
    names.iter().filter_map(|name| non_blank(name)).map(|name| parse_label("namespace", &name)).collect()
}

fn labels(selector: &str) -> Result<Labels, String> {
    let pair =
        |term: &str| term.split_once('=').and_then(|(key, value)| Some((non_blank(key)?, value.trim().to_owned())));
    selector
        .split(',')
        .map(|term| pair(term).ok_or_else(|| "write key=value, with commas between several".to_owned()))
        .collect()
}
