//! Finds the cluster's Service ranges, its DNS domain and its name server, for Connectors.

use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, ObjectMeta, PostParams};
use tokio::time::Instant;

use super::context::Context;
use crate::cluster::{self, Error};
use crate::crd::{Connector, SplitDns, names};
use crate::plan::routes::connectors::ServiceNetwork;

/// No cluster has these in its Service ranges.
const UNUSABLE_ADDRESSES: [(&str, &str); 2] = [("IPv4", "240.255.255.254"), ("IPv6", "100::1")];

/// The last answer, and when it was asked for.
#[derive(Default)]
pub struct Discovery(Option<(Instant, Option<ServiceNetwork>)>);

impl Discovery {
    /// Asks at most once in each resync period, and only while a Connector needs the answer.
    pub async fn network<'c>(
        &mut self,
        context: &Context<'_>,
        mut connectors: impl Iterator<Item = &'c Connector>,
    ) -> Option<ServiceNetwork> {
        let is_needed = |Connector { spec, .. }: &Connector| {
            spec.exit_node == Some(true)
                || spec.subnet_router.as_ref().is_some_and(|router| router.cluster_services == Some(true))
        };
        let is_recent =
            |(asked_at, found): &(Instant, Option<_>)| found.is_some() && asked_at.elapsed() < context.settings.resync;
        if !connectors.any(is_needed) {
            self.0 = None;
        } else if !self.0.as_ref().is_some_and(is_recent) {
            let found = find(context).await.inspect_err(|error| tracing::warn!(%error, "finding the Service ranges"));
            self.0 = Some((Instant::now(), found.ok()));
        }
        self.0.as_ref()?.1.clone().filter(|network| !network.ranges.is_empty())
    }
}

async fn find(context: &Context<'_>) -> Result<ServiceNetwork, Error> {
    let settings = context.settings;
    let ranges =
        if settings.service_ranges.is_empty() { ranges(context).await? } else { settings.service_ranges.clone() };
    let resolver = std::fs::read("/etc/resolv.conf").ok().and_then(|file| resolv_conf::Config::parse(file).ok());
    let resolver = resolver.unwrap_or_default();
    let searched = resolver.get_search().into_iter().flatten().find_map(|domain| domain.strip_prefix("svc."));
    let domain = settings.cluster_domain.as_deref().or(searched).unwrap_or("cluster.local").trim_end_matches('.');

    let is_routed = |address: &IpAddr| ranges.iter().any(|range| range.contains(address));
    let mut nameserver = resolver.nameservers.iter().map(IpAddr::from).find(is_routed);
    // A pod's own name server may be a cache on its node.
    if nameserver.is_none() {
        let api = Api::<Service>::namespaced(context.client.clone(), "kube-system");
        let service = cluster::call(api.get_opt("kube-dns")).await?;
        nameserver = service.and_then(|service| service.spec?.cluster_ip?.parse().ok()).filter(is_routed);
    }
    let dns = nameserver.map(|address| SplitDns { domain: format!("svc.{domain}"), nameserver: address.to_string() });
    Ok(ServiceNetwork { ranges, dns })
}

async fn ranges(context: &Context<'_>) -> Result<Vec<IpNet>, Error> {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("networking.k8s.io", "v1", "ServiceCIDR"));
    let api = Api::<DynamicObject>::all_with(context.client.clone(), &kind);
    let listed = match cluster::call(api.list(&ListParams::default())).await {
        Err(Error::Stale(_)) => return ranges_before_service_cidr(context).await,
        listed => listed?,
    };
    let all = listed.iter().filter_map(|one| one.data["spec"]["cidrs"].as_array()).flatten();
    let mut ranges: Vec<IpNet> = all.filter_map(|range| range.as_str()?.parse().ok()).collect();
    ranges.sort();
    ranges.dedup_by(|later, earlier| earlier.contains(&*later));
    Ok(ranges)
}

/// Before Kubernetes 1.33, only the refusal of a ClusterIP names the range. The request is a dry run.
async fn ranges_before_service_cidr(context: &Context<'_>) -> Result<Vec<IpNet>, Error> {
    let (mut ranges, dry_run) = (Vec::new(), PostParams { dry_run: true, ..PostParams::default() });
    for (family, address) in UNUSABLE_ADDRESSES {
        let spec = ServiceSpec {
            cluster_ip: Some(address.to_owned()),
            ip_families: Some(vec![family.to_owned()]),
            ports: Some(vec![ServicePort { port: 1, ..ServicePort::default() }]),
            ..ServiceSpec::default()
        };
        let metadata = ObjectMeta { generate_name: Some(format!("{}-", names::OPERATOR)), ..ObjectMeta::default() };
        let service = Service { metadata, spec: Some(spec), status: None };
        match cluster::call(context.api::<Service>().create(&dry_run, &service)).await {
            Err(Error::Refused(message)) => ranges.extend(range_in(&message)),
            outcome => drop(outcome?),
        }
    }
    Ok(ranges)
}

fn range_in(refusal: &str) -> Option<IpNet> {
    refusal.split_once("The range of valid IPs is ")?.1.split_whitespace().next()?.parse().ok()
}
