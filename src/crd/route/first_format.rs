//! Reads the routes that tailport 0.1 stored. Nothing writes these fields any more.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, from_value, json};

use super::{any_object, parse_all};
use crate::model::filter::Filter;
use crate::model::port::{ListenerProtocol, PortSpec, Rule};
use crate::model::{
    Access, ApiServerMode, AppProtocol, Audience, Backend, BackendRef, Backends, Endpoints, HttpMatch, Listener,
    PathMatch, ProxyProtocol, Route, RouteKey, SecretRef, SourceRef, Tls,
};

#[derive(Default, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FirstFormat {
    #[serde(flatten)]
    endpoints: StoredEndpoints,
    /// Only in format 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    api_server: Option<ApiServerMode>,
    /// Only in format 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    proxy_protocol: Option<ProxyProtocol>,
    /// Only in format 1.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    allowed_clients: Vec<String>,
    /// Only in format 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    guarded: Option<FirstOptions>,
}

#[derive(Default, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredEndpoints {
    /// Only in format 1.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    addresses: Vec<String>,
    /// Only in format 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    external_name: Option<String>,
}

#[derive(Default, JsonSchema, Serialize, Deserialize)]
struct FirstOptions {
    #[serde(flatten)]
    endpoints: StoredEndpoints,
    #[serde(skip_serializing_if = "Option::is_none")]
    allow: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    funnel: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    tls: Option<StoredTls>,
    #[serde(skip_serializing_if = "Option::is_none")]
    http: Option<StoredHttp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    gateway: Option<Value>,
}

#[derive(Default, JsonSchema, Serialize, Deserialize)]
#[serde(default)]
struct StoredTls {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    secrets: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    names: Vec<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    optional: bool,
}

#[derive(JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredHttp {
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    exact_path: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    path_prefix: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    redirect: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    app_capabilities: Vec<String>,
    app_protocol: AppProtocol,
}

impl FirstFormat {
    pub fn read(self, listener: Listener, source: SourceRef, backend: String) -> Option<Route> {
        let FirstOptions { endpoints, allow, funnel, tls, http, gateway } =
            self.guarded.unwrap_or(FirstOptions { endpoints: self.endpoints, ..FirstOptions::default() });
        let audience = match allow {
            Some(list) => Audience::Only(parse_all(&list)?.into()),
            None if funnel => Audience::Internet,
            None => Audience::Tailnet,
        };
        let matches = http.as_ref().map(StoredHttp::matches);
        let (mut spec, backends) = if let Some(mode) = self.api_server {
            (PortSpec::for_api_server(mode), Backends::new())
        } else if let Some(port) = gateway {
            read_gateway(port, &source, funnel)?
        } else {
            let name = BackendRef::try_from(backend).ok();
            let app_protocol = http.as_ref().map(|http| http.app_protocol).unwrap_or_default();
            let backend = unverified(Backend { endpoints: endpoints.read()?, app_protocol, ..Backend::default() });
            let (rule, backends) = match name? {
                _ if http.as_ref().is_some_and(|http| http.redirect) => {
                    (Rule::answering(Filter::HttpsRedirect), [].into())
                }
                name => (Rule::to_service(name.target.clone()), [(name, backend)].into()),
            };
            let protocol = ListenerProtocol::of(listener.protocol, tls.is_some(), http.is_some());
            let secret = |name: &String| Some(SecretRef { namespace: source.namespace.clone()?, name: name.clone() });
            let secrets: Vec<_> = tls.iter().flat_map(|tls| &tls.secrets).filter_map(secret).collect();
            let spec = PortSpec::single(protocol, matches.as_ref(), rule).with_tls(&secrets, &Tls::default());
            (
                PortSpec { app_capabilities: http.map(|http| http.app_capabilities).unwrap_or_default(), ..spec },
                backends,
            )
        };
        spec.tls = tls.map(|StoredTls { names, optional, .. }| Tls { names, optional });
        spec.proxy_protocol = self.proxy_protocol;
        let access = Access { source_ranges: parse_all(&self.allowed_clients)?, audience };
        let key = RouteKey { listener, matches: matches.map(Arc::new) };
        Some(Route { backends, ..Route::new(key, source, access, Arc::new(spec)) })
    }
}

/// It had today's form, but for its routes' audiences and the order of filters. Only the Gateway's own namespace had asked for Funnel.
fn read_gateway(mut port: Value, gateway: &SourceRef, funnel: bool) -> Option<(PortSpec, Backends)> {
    let backends: BTreeMap<BackendRef, Backend> = from_value(port.get_mut("backends")?.take()).ok()?;
    for listener in port.get_mut("listeners")?.as_array_mut()? {
        for route in listener.get_mut("routes")?.as_array_mut()?.iter_mut().filter_map(Value::as_object_mut) {
            let source: SourceRef = from_value(route.get("source")?.clone()).ok()?;
            let is_private = funnel && source.namespace != gateway.namespace;
            let audience = route.remove("allow").map(|list| json!({"only": list}));
            route.insert("audience".to_owned(), audience.or(is_private.then(|| json!(Audience::Tailnet))).into());
        }
    }
    let mut spec: PortSpec = from_value(port).ok()?;
    for rule in spec.listeners.iter_mut().flat_map(|listener| &mut listener.routes).flat_map(|set| &mut set.rules) {
        Filter::sort(&mut rule.filters);
        rule.backends.iter_mut().for_each(|backend| Filter::sort(&mut backend.filters));
    }
    Some((spec, backends.into_iter().map(|(name, backend)| (name, unverified(backend))).collect()))
}

/// No ExternalName's certificate was verified without a policy.
fn unverified(backend: Backend) -> Arc<Backend> {
    Arc::new(Backend { insecure: matches!(backend.endpoints, Endpoints::Dns { .. }), ..backend })
}

impl StoredEndpoints {
    fn read(&self) -> Option<Endpoints> {
        let Some(external) = &self.external_name else {
            return parse_all(&self.addresses).map(Endpoints::from_addresses);
        };
        let (name, port) = external.rsplit_once(':')?;
        Some(Endpoints::Dns { name: name.to_owned(), port: port.parse().ok()? })
    }
}

impl StoredHttp {
    fn matches(&self) -> HttpMatch {
        let path = self.exact_path.clone().map(PathMatch::Exact).or(self.path_prefix.as_deref().map(PathMatch::prefix));
        HttpMatch { host: self.host.clone(), path: path.unwrap_or_default() }
    }
}
