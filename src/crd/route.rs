//! How a TailnetHost stores its routes. This is the only conversion to and from `model::Route`.
//!
//! A proxy of an earlier release ignores fields that it does not know. So a route with a new access rule must be stored
//! in a form that makes such a proxy keep the port closed.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::model::{
    Access, Action, ApiServerMode, Endpoints, Listener, Protocol, ProxyProtocol, Route, RouteOptions, SourceKind,
    SourceRef, Target,
};

#[derive(JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoredRoute {
    protocol: Protocol,
    port: u16,
    /// The object that asks for the route.
    source: String,
    /// The Service and its port.
    backend: String,
    /// Where connections go: the ClusterIP, or the ready endpoints of a headless Service.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    addresses: Vec<String>,
    /// Where connections go for an ExternalName Service, as name:port. It is resolved for each connection.
    #[serde(skip_serializing_if = "Option::is_none")]
    external_name: Option<String>,
    /// Set if the backend is the Kubernetes API.
    #[serde(skip_serializing_if = "Option::is_none")]
    api_server: Option<ApiServerMode>,
    #[serde(skip_serializing_if = "Option::is_none")]
    proxy_protocol: Option<ProxyProtocol>,
    /// If set, the only address ranges that clients may come from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    allowed_clients: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    problem: Option<String>,
}

pub fn serialize<S: Serializer>(routes: &[Route], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(routes.iter().map(store))
}

/// A route that cannot be read is left out. Its port stays closed, and the host's other routes keep serving.
pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Route>, D::Error> {
    Ok(Vec::deserialize(deserializer)?.into_iter().filter_map(read).collect())
}

fn store(Route { listener, source, action, problem }: &Route) -> StoredRoute {
    let mut stored = StoredRoute {
        protocol: listener.protocol,
        port: listener.port,
        source: store_source(source),
        backend: "the Kubernetes API".to_owned(),
        addresses: Vec::new(),
        external_name: None,
        api_server: None,
        proxy_protocol: None,
        allowed_clients: Vec::new(),
        problem: problem.clone(),
    };
    match action {
        Action::KubeApi(mode) => stored.api_server = Some(*mode),
        Action::Forward { options, endpoints } => {
            let RouteOptions { target, proxy_protocol, access: Access { source_ranges } } = options;
            stored.backend = format!("{}/{}:{}", target.namespace, target.service, target.port);
            stored.proxy_protocol = *proxy_protocol;
            stored.allowed_clients = source_ranges.iter().map(ToString::to_string).collect();
            match endpoints {
                Endpoints::Addresses(all) => stored.addresses = all.iter().map(ToString::to_string).collect(),
                Endpoints::Dns { name, port } => stored.external_name = Some(format!("{name}:{port}")),
                Endpoints::Unavailable => {}
            }
        }
    }
    stored
}

fn read(stored: StoredRoute) -> Option<Route> {
    let action = if let Some(mode) = stored.api_server {
        Action::KubeApi(mode)
    } else {
        let options = RouteOptions {
            target: read_target(&stored.backend)?,
            proxy_protocol: stored.proxy_protocol,
            access: Access { source_ranges: parse_all(&stored.allowed_clients)? },
        };
        let endpoints = if let Some(external_name) = &stored.external_name {
            let (name, port) = external_name.rsplit_once(':')?;
            Endpoints::Dns { name: name.to_owned(), port: port.parse().ok()? }
        } else {
            Endpoints::from_addresses(parse_all(&stored.addresses)?)
        };
        Action::Forward { options, endpoints }
    };
    let listener = Listener { protocol: stored.protocol, port: stored.port };
    Some(Route { listener, source: read_source(&stored.source)?, action, problem: stored.problem })
}

fn store_source(SourceRef { kind, namespace, name }: &SourceRef) -> String {
    match namespace {
        Some(namespace) => format!("{} {namespace}/{name}", kind.name()),
        None => format!("{} {name}", kind.name()),
    }
}

fn read_source(text: &str) -> Option<SourceRef> {
    let (kind, object) = text.split_once(' ')?;
    let (namespace, name) = object.split_once('/').map_or((None, object), |(namespace, name)| (Some(namespace), name));
    let kind = SourceKind::ALL.into_iter().find(|known| known.name() == kind)?;
    Some(SourceRef { kind, namespace: namespace.map(str::to_owned), name: name.to_owned() })
}

fn read_target(text: &str) -> Option<Target> {
    let (namespace, rest) = text.split_once('/')?;
    let (service, port) = rest.split_once(':')?;
    Some(Target { namespace: namespace.to_owned(), service: service.to_owned(), port: port.parse().ok()? })
}

fn parse_all<T: std::str::FromStr>(texts: &[String]) -> Option<Vec<T>> {
    texts.iter().map(|text| text.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn stored(fields: &Value) -> Value {
        let mut route = json!({"protocol": "TCP", "port": 80, "source": "ConfigMap a/b.c", "backend": "a/web:http"});
        route.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        route
    }

    #[test]
    fn every_kind_of_route_is_stored_as_it_was_read() {
        let all = json!([
            stored(&json!({"addresses": ["10.0.0.1:80", "[fd00::1]:80"], "proxyProtocol": "v2"})),
            stored(&json!({"addresses": ["10.0.0.1:80"], "allowedClients": ["100.64.0.1/24", "fd7a::/48"]})),
            stored(&json!({"externalName": "db.example.com:5432", "protocol": "UDP", "source": "Service a/db"})),
            stored(&json!({"problem": "Service a/web does not exist", "backend": "a/web:80"})),
            stored(&json!({"apiServer": "noauth", "source": "ProxyGroup kube", "backend": "the Kubernetes API"})),
        ]);
        let routes = deserialize(&all).unwrap();
        assert_eq!(routes.iter().map(Route::is_open).collect::<Vec<_>>(), [true, true, true, false, true]);
        assert_eq!(serialize(&routes, serde_json::value::Serializer).unwrap(), all);
    }

    #[test]
    fn a_damaged_route_is_closed_and_the_others_stay() {
        let good = stored(&json!({"addresses": ["10.0.0.1:80"]}));
        for damage in [
            json!({"allowedClients": ["nobody"]}),
            json!({"addresses": ["10.0.0.1"]}),
            json!({"externalName": "no-port"}),
            json!({"backend": "web"}),
            json!({"source": "Lamp a/b"}),
        ] {
            assert_eq!(deserialize(json!([stored(&damage), good])).unwrap(), deserialize(json!([good])).unwrap());
        }
    }
}
