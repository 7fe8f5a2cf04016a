//! `tailport status --namespace` and `tailport doctor NAMESPACE/NAME`, which need rights in one namespace only.

use std::error::Error;
use std::io;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Event, Service};
use k8s_openapi::api::networking::v1::Ingress;
use kube::api::ListParams;
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, Resource, ResourceExt};
use serde::Serialize;

use super::output::{self, WARNING, paint, plain};
use crate::cluster::{self, GatewayKinds, Object};
use crate::crd::gateway_api::GatewayObjects;
use crate::crd::names;
use crate::inspect::diagnosis::{Diagnosis, Verdict};
use crate::inspect::namespace::{EntryState, NamespaceObjects};
use crate::inspect::selection::is_called;
use crate::model::{Link, SourceKind, parse_dns_name, parse_label, quote};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NamespaceReport {
    pub entries: Vec<EntryState>,
    /// What was not checked, and why.
    not_seen: Vec<String>,
    #[serde(skip)]
    namespace: String,
    /// None if the caller may not list Services.
    #[serde(skip)]
    services: Option<Vec<String>>,
    #[serde(skip)]
    gateway_kinds: GatewayKinds,
}

impl NamespaceReport {
    pub async fn read(client: &Client, namespace: &str) -> Result<Self, Box<dyn Error>> {
        let namespace = parse_label("namespace", namespace)?;
        let outside = "the operator, its groups and the main ConfigMaps are outside the namespace; \
                       an administrator can run tailport doctor";
        let (not_seen, gateway_kinds) = (vec![outside.to_owned()], GatewayKinds::discover(client).await?);
        let mut report = Self { entries: Vec::new(), not_seen, namespace, services: None, gateway_kinds };
        let all = ListParams::default;
        let services = report.list::<Service>(client, all()).await?;
        let config_maps = report.list::<ConfigMap>(client, all().labels(names::SERVICES_LABEL)).await?;
        let ingresses = report.list::<Ingress>(client, all()).await?;
        let gateway_api = GatewayObjects {
            gateways: report.list_if_installed(client).await?,
            http_routes: report.list_if_installed(client).await?,
            grpc_routes: report.list_if_installed(client).await?,
            tls_routes: report.list_if_installed(client).await?,
            tcp_routes: report.list_if_installed(client).await?,
            udp_routes: report.list_if_installed(client).await?,
            ..GatewayObjects::default()
        };
        let events = report.list::<Event>(client, all().fields(&format!("source={}", names::OPERATOR))).await?;
        if services.is_none() && config_maps.is_none() {
            let namespace = &report.namespace;
            return Err(format!("you may list neither Services nor ConfigMaps in {namespace}; check the name").into());
        }
        report.services = services.as_ref().map(|services| services.iter().map(ResourceExt::name_any).collect());
        let objects = NamespaceObjects {
            services: services.unwrap_or_default(),
            config_maps: config_maps.unwrap_or_default(),
            ingresses: ingresses.into_iter().flatten().map(Arc::new).collect(),
            gateway_api,
            events,
        };
        report.entries = objects.entries(&"shared".parse()?);
        Ok(report)
    }

    async fn list<K>(&mut self, client: &Client, params: ListParams) -> Result<Option<Vec<K>>, cluster::Error>
    where
        K: Object + Resource<Scope = NamespaceResourceScope>,
    {
        match cluster::call(Api::<K>::namespaced(client.clone(), &self.namespace).list(&params)).await {
            Err(cluster::Error::Refused(_)) => {
                self.not_seen.push(format!("you may not list {} in {}", K::plural(&()), self.namespace));
                Ok(None)
            }
            list => Ok(Some(list?.items)),
        }
    }

    /// For a kind whose CRD the cluster may lack.
    async fn list_if_installed<K>(&mut self, client: &Client) -> Result<Vec<Arc<K>>, cluster::Error>
    where
        K: Object + Resource<Scope = NamespaceResourceScope>,
    {
        if !self.gateway_kinds.has::<K>() {
            return Ok(Vec::new());
        }
        Ok(self.list(client, ListParams::default()).await?.into_iter().flatten().map(Arc::new).collect())
    }

    pub fn describe(&self) -> io::Result<String> {
        let head = ["SOURCE", "KEY", "STATE", "MESSAGE"].map(str::to_owned);
        let cells = |EntryState { source, key, state, message, .. }: &EntryState| {
            let key = if key.is_empty() { "-" } else { key };
            [plain(source), plain(key), paint(output::style_of(*state), state.name()), plain(message)]
        };
        let table = if self.entries.is_empty() {
            "No routes.\n".to_owned()
        } else {
            output::table([head].into_iter().chain(self.entries.iter().map(cells)))?
        };
        let notes = self.not_seen.iter().map(|text| format!("{}: {}\n", paint(WARNING, "not seen"), plain(text)));
        Ok([table].into_iter().chain(notes).collect())
    }

    /// Whether an Ingress, a Gateway or a route has this name.
    pub fn has_http_source(&self, name: &str) -> bool {
        let is_plain = |source: &str| {
            [SourceKind::Service, SourceKind::ConfigMap].iter().any(|kind| source.starts_with(kind.name()))
        };
        self.entries.iter().any(|entry| is_called(&entry.source, name) && !is_plain(&entry.source))
    }

    /// Checks the entries that expose one Service, and those of the sources that have its name.
    pub fn diagnose(&self, name: &str) -> Result<Diagnosis, String> {
        let service = parse_dns_name("name", name)?;
        let mut diagnosis = Diagnosis::default();
        for EntryState { source, key, state, message, .. } in self
            .entries
            .iter()
            .filter(|entry| entry.service.as_ref() == Some(&service) || is_called(&entry.source, &service))
        {
            let message = if key.is_empty() { message.clone() } else { format!("{}: {message}", quote(key)) };
            diagnosis.add(state.link(), source, Verdict::of(*state), message);
        }
        let subject = format!("Service {}/{service}", self.namespace);
        if !self.has_http_source(&service) && self.services.as_ref().is_some_and(|all| !all.contains(&service)) {
            diagnosis.add(
                Link::Backend,
                &subject,
                Verdict::Broken,
                "it does not exist, nor does an Ingress or a route; check the name and namespace",
            );
        } else if diagnosis.findings.is_empty() {
            let advice = format!("nothing in its namespace exposes it; annotate it with {}=true", names::EXPOSE);
            diagnosis.add(Link::Entry, &subject, Verdict::Broken, advice);
        }
        for text in &self.not_seen {
            diagnosis.add(Link::Operator, "not seen", Verdict::Warning, text);
        }
        diagnosis.findings.sort_by_key(|check| check.link);
        Ok(diagnosis)
    }
}
