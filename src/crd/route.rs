//! How a TailnetHost stores its routes and guards. This is the only conversion to and from `model::Route`.

mod first_format;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use self::first_format::FirstFormat;
use crate::model::guard::Guard;
use crate::model::port::PortSpec;
use crate::model::{Access, Audience, Backend, BackendRef, Listener, Protocol, Route, RouteKey};

/// The format in which routes are written, and the newest that this program reads. Raise it with each change that a
/// proxy of an earlier release would misread or ignore. That proxy then keeps the port closed.
pub const FORMAT: u32 = 2;

#[derive(JsonSchema, Serialize, Deserialize)]
pub struct StoredRoute {
    protocol: Protocol,
    port: u16,
    /// The last port of a range.
    #[serde(rename = "endPort", skip_serializing_if = "Option::is_none")]
    end_port: Option<u16>,
    /// The object that asks for the route.
    source: String,
    /// The Service and its port.
    backend: String,
    /// Why the route has no endpoints, or differs from what its source asks for.
    #[serde(skip_serializing_if = "Option::is_none")]
    problem: Option<String>,
    /// The format of the route's spec. A proxy that does not read it keeps the port closed. Format 1 has no number.
    #[serde(skip_serializing_if = "Option::is_none")]
    format: Option<u32>,
    /// The route's access rules, listeners, rules and backends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    spec: Option<Value>,
    #[serde(flatten)]
    first_format: FirstFormat,
}

#[derive(Serialize, Deserialize)]
struct StoredSpec<'a> {
    access: StoredAccess,
    port: Cow<'a, PortSpec>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    backends: BTreeMap<BackendRef, Cow<'a, Backend>>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum StoredAccess {
    Own {
        audience: Audience,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        source_ranges: Vec<String>,
    },
    /// The position of an earlier route. All paths of an Ingress have one allow list, which can be long.
    Shared { as_route: usize },
}

/// The API server would take too long to check a thousand routes against a schema at each write.
fn any_object(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

pub fn any_objects(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "array", "items": any_object(generator)})
}

pub fn serialize<S: Serializer>(routes: &[Route], serializer: S) -> Result<S::Ok, S::Error> {
    let mut first_with = BTreeMap::new();
    let stored = routes.iter().enumerate().map(|(position, route)| {
        if let Some(form) = &route.earlier_form {
            return Ok(Value::clone(form));
        }
        let Access { source_ranges, audience } = &route.access;
        let has_list = audience.allow_list().is_some() || !source_ranges.is_empty();
        let access = match *first_with.entry(&route.access).or_insert(position) {
            as_route if has_list && as_route < position => StoredAccess::Shared { as_route },
            _ => StoredAccess::Own {
                audience: audience.clone(),
                source_ranges: source_ranges.iter().map(ToString::to_string).collect(),
            },
        };
        serde_json::to_value(store(route, access)?)
    });
    stored.collect::<Result<Vec<_>, _>>().map_err(serde::ser::Error::custom)?.serialize(serializer)
}

/// A route that cannot be read closes its port, since its requests would otherwise go to a wider rule. The host's other
/// ports keep serving.
pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Route>, D::Error> {
    let (mut routes, mut closed) = (Vec::new(), BTreeSet::new());
    for stored in Vec::<StoredRoute>::deserialize(deserializer)? {
        let listener = Listener { port: stored.port, protocol: stored.protocol, end_port: stored.end_port };
        let route = read(stored, listener, &routes);
        closed.extend(route.is_none().then_some(listener));
        routes.push(route);
    }
    Ok(routes.into_iter().flatten().filter(|route| !closed.contains(&route.key.listener)).collect())
}

/// A guard that cannot be read is of a later format. So are the host's routes, which are then closed.
pub fn read_guards<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Guard>, D::Error> {
    Ok(Vec::deserialize(deserializer)?.into_iter().filter_map(|guard| serde_json::from_value(guard).ok()).collect())
}

fn store(route: &Route, access: StoredAccess) -> serde_json::Result<StoredRoute> {
    let Route { key: RouteKey { listener, .. }, source, spec, backends, problem, access: _, earlier_form: _ } = route;
    let spec = StoredSpec {
        access,
        port: Cow::Borrowed(spec),
        backends: backends.iter().map(|(name, backend)| (name.clone(), Cow::Borrowed(&**backend))).collect(),
    };
    let service = route.spec.service().map(|target| BackendRef::from(target.clone()).into());
    Ok(StoredRoute {
        protocol: listener.protocol,
        port: listener.port,
        end_port: listener.end_port,
        source: source.to_string(),
        backend: service.unwrap_or_else(|| route.spec.backend_name()),
        problem: problem.clone(),
        format: Some(FORMAT),
        spec: Some(serde_json::to_value(spec)?),
        first_format: FirstFormat::default(),
    })
}

fn read(stored: StoredRoute, listener: Listener, earlier: &[Option<Route>]) -> Option<Route> {
    let source = stored.source.clone().try_into().ok()?;
    let route = match stored.format {
        None => {
            let earlier_form = Some(Arc::new(serde_json::to_value(&stored).ok()?));
            Route { earlier_form, ..stored.first_format.read(listener, source, stored.backend)? }
        }
        Some(FORMAT) => {
            let StoredSpec { access, port, backends } = serde_json::from_value(stored.spec?).ok()?;
            let access = match access {
                StoredAccess::Own { audience, source_ranges } => {
                    Access { audience, source_ranges: parse_all(&source_ranges)? }
                }
                StoredAccess::Shared { as_route } => earlier.get(as_route)?.as_ref()?.access.clone(),
            };
            let key = RouteKey { listener, matches: port.own_match().map(Arc::new) };
            let backends = backends.into_iter().map(|(name, backend)| (name, shared(backend))).collect();
            Route { backends, ..Route::new(key, source, access, shared(port)) }
        }
        Some(_) => return None,
    };
    Some(Route { problem: stored.problem, ..route })
}

fn shared<T: Clone>(value: Cow<T>) -> Arc<T> {
    Arc::new(value.into_owned())
}

fn parse_all<T: std::str::FromStr>(texts: &[String]) -> Option<Vec<T>> {
    texts.iter().map(|text| text.parse().ok()).collect()
}
