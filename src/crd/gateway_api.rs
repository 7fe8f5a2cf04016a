//! Gateway API's kinds, with the fields that tailport reads. tailport never installs their CRDs.
//!
//! The defaults are those of the CRDs, because `tailport check` reads files that no API server has completed.

pub mod route;
pub mod tls;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::ObjectMeta;
use kube::core::{ClusterResourceScope, NamespaceResourceScope};
use kube::{Resource, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::route::RouteSpec;
use self::tls::GatewayTls;
use super::names;
use crate::model::SourceKind;

pub const GROUP: &str = "gateway.networking.k8s.io";

/// The fields of an object that tailport does not have. None of them is ignored in silence.
pub type Unknown = BTreeMap<String, Value>;

/// Declares kinds from rows of the form `Type: "Kind", "plural", "version", Scope, Spec;`.
macro_rules! kinds {
    ($($name:ident: $kind:literal, $plural:literal, $version:literal, $scope:ty, $spec:ty;)*) => {$(
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        pub struct $name {
            pub metadata: ObjectMeta,
            pub spec: $spec,
            /// Untyped, so that other controllers' entries are written back exactly as they were.
            #[serde(default)]
            pub status: Value,
        }

        impl Resource for $name {
            type DynamicType = ();
            type Scope = $scope;

            fn kind((): &()) -> Cow<'_, str> {
                $kind.into()
            }

            fn group((): &()) -> Cow<'_, str> {
                GROUP.into()
            }

            fn version((): &()) -> Cow<'_, str> {
                $version.into()
            }

            fn plural((): &()) -> Cow<'_, str> {
                $plural.into()
            }

            fn meta(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn meta_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    )*};
}

kinds! {
    GatewayClass: "GatewayClass", "gatewayclasses", "v1", ClusterResourceScope, ClassSpec;
    Gateway: "Gateway", "gateways", "v1", NamespaceResourceScope, GatewaySpec;
    ListenerSet: "ListenerSet", "listenersets", "v1", NamespaceResourceScope, ListenerSetSpec;
    HttpRoute: "HTTPRoute", "httproutes", "v1", NamespaceResourceScope, RouteSpec;
    GrpcRoute: "GRPCRoute", "grpcroutes", "v1", NamespaceResourceScope, RouteSpec;
    TlsRoute: "TLSRoute", "tlsroutes", "v1", NamespaceResourceScope, RouteSpec;
    TcpRoute: "TCPRoute", "tcproutes", "v1", NamespaceResourceScope, RouteSpec;
    UdpRoute: "UDPRoute", "udproutes", "v1", NamespaceResourceScope, RouteSpec;
    BackendTlsPolicy: "BackendTLSPolicy", "backendtlspolicies", "v1", NamespaceResourceScope, PolicySpec;
    // Releases before 1.5 have only this version, and later ones still serve it.
    ReferenceGrant: "ReferenceGrant", "referencegrants", "v1beta1", NamespaceResourceScope, GrantSpec;
}

/// A reference of any sort. Each use has its own defaults for the group and the kind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Reference {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// Empty in a grant for all names.
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub section_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
}

impl Reference {
    /// Whether it refers to this kind of the core group, which is also its default.
    pub fn is_core(&self, kind: &str) -> bool {
        self.group.as_deref().unwrap_or_default().is_empty() && self.kind.as_deref().is_none_or(|own| own == kind)
    }

    /// Its kind, if it refers to one of Gateway API's.
    pub fn gateway_kind(&self) -> Option<&str> {
        self.group.as_deref().is_none_or(|group| group == GROUP).then(|| self.kind.as_deref().unwrap_or("Gateway"))
    }

    pub fn namespace_or<'a>(&'a self, default: &'a str) -> &'a str {
        self.namespace.as_deref().unwrap_or(default)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClassSpec {
    pub controller_name: String,
    pub parameters_ref: Option<Reference>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GatewaySpec {
    pub gateway_class_name: String,
    pub listeners: Vec<ListenerSpec>,
    #[serde(default)]
    pub allowed_listeners: Allowed,
    /// tailport only checks that they ask for nothing that it lacks.
    #[serde(default)]
    pub addresses: Vec<Value>,
    #[serde(default)]
    pub infrastructure: Infrastructure,
    #[serde(default)]
    pub tls: GatewayTls,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Infrastructure {
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub parameters_ref: Option<Reference>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListenerSetSpec {
    pub parent_ref: Reference,
    pub listeners: Vec<ListenerSpec>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListenerSpec {
    pub name: String,
    pub hostname: Option<String>,
    pub port: u16,
    pub protocol: String,
    #[serde(default)]
    pub tls: ListenerTls,
    #[serde(default)]
    pub allowed_routes: Allowed,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ListenerTls {
    pub mode: Option<String>,
    pub certificate_refs: Vec<Reference>,
    /// They are for other implementations, but the CRD demands one of a TLS listener without certificates.
    pub options: Value,
    #[serde(flatten)]
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Allowed {
    pub namespaces: Namespaces,
    pub kinds: Vec<Reference>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Namespaces {
    pub from: Option<String>,
    pub selector: Option<LabelSelector>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GrantSpec {
    pub from: Vec<Reference>,
    pub to: Vec<Reference>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicySpec {
    pub target_refs: Vec<Reference>,
    pub validation: Validation,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Validation {
    pub hostname: String,
    pub ca_certificate_refs: Vec<Reference>,
    #[serde(rename = "wellKnownCACertificates")]
    pub well_known: Option<String>,
    pub subject_alt_names: Vec<AlternativeName>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AlternativeName {
    pub hostname: Option<String>,
    pub uri: Option<String>,
}

/// All of Gateway API's objects in the watched namespaces, of any controller.
#[derive(Clone, Default, PartialEq)]
pub struct GatewayObjects {
    pub classes: Vec<Arc<GatewayClass>>,
    pub gateways: Vec<Arc<Gateway>>,
    pub listener_sets: Vec<Arc<ListenerSet>>,
    pub http_routes: Vec<Arc<HttpRoute>>,
    pub grpc_routes: Vec<Arc<GrpcRoute>>,
    pub tls_routes: Vec<Arc<TlsRoute>>,
    pub tcp_routes: Vec<Arc<TcpRoute>>,
    pub udp_routes: Vec<Arc<UdpRoute>>,
    pub grants: Vec<Arc<ReferenceGrant>>,
    pub policies: Vec<Arc<BackendTlsPolicy>>,
    /// The ConfigMaps that `ca_config_maps` names, by namespace and name.
    pub config_maps: BTreeMap<(String, String), Arc<ConfigMap>>,
}

/// A route of any kind.
#[derive(Clone, Copy)]
pub struct AnyRoute<'a> {
    pub kind: SourceKind,
    pub metadata: &'a ObjectMeta,
    pub spec: &'a RouteSpec,
    pub status: &'a Value,
}

impl AnyRoute<'_> {
    /// `parents` comes from `GatewayObjects::parents`.
    pub fn is_on(&self, parents: &BTreeSet<(String, String)>) -> bool {
        self.spec.parent_refs.iter().any(|parent| parents.contains(&key_of(parent, self.metadata)))
    }
}

/// The namespace and name that an object's reference leads to.
fn key_of(reference: &Reference, from: &ObjectMeta) -> (String, String) {
    (reference.namespace_or(from.namespace.as_deref().unwrap_or_default()).to_owned(), reference.name.clone())
}

impl GatewayClass {
    pub fn is_ours(&self) -> bool {
        self.spec.controller_name == names::GATEWAY_CONTROLLER
    }
}

impl GatewayObjects {
    pub fn routes(&self) -> impl Iterator<Item = AnyRoute<'_>> {
        macro_rules! of {
            ($routes:ident, $kind:ident) => {
                self.$routes.iter().map(|route| AnyRoute {
                    kind: SourceKind::$kind,
                    metadata: &route.metadata,
                    spec: &route.spec,
                    status: &route.status,
                })
            };
        }
        let requests = of!(http_routes, HttpRoute).chain(of!(grpc_routes, GrpcRoute));
        requests.chain(of!(tls_routes, TlsRoute)).chain(of!(tcp_routes, TcpRoute)).chain(of!(udp_routes, UdpRoute))
    }

    pub fn class_of(&self, gateway: &Gateway) -> Option<&Arc<GatewayClass>> {
        self.classes.iter().find(|class| class.metadata.name.as_ref() == Some(&gateway.spec.gateway_class_name))
    }

    /// The chart's class counts even without its object, which the chart cannot create before the CRDs are there.
    pub fn ours(&self, chart_class: Option<&str>) -> impl Iterator<Item = &Arc<Gateway>> {
        self.gateways.iter().filter(move |gateway| {
            self.class_of(gateway)
                .map_or(chart_class == Some(&gateway.spec.gateway_class_name), |class| class.is_ours())
        })
    }

    /// The namespaces and names of these Gateways, and of their ListenerSets.
    pub fn parents<'g>(&self, gateways: impl Iterator<Item = &'g Arc<Gateway>>) -> BTreeSet<(String, String)> {
        let own_key = |metadata: &ObjectMeta| {
            (metadata.namespace.clone().unwrap_or_default(), metadata.name.clone().unwrap_or_default())
        };
        let mut parents: BTreeSet<_> = gateways.map(|gateway| own_key(&gateway.metadata)).collect();
        let sets =
            self.listener_sets.iter().filter(|set| parents.contains(&key_of(&set.spec.parent_ref, &set.metadata)));
        parents.extend(sets.map(|set| own_key(&set.metadata)).collect::<Vec<_>>());
        parents
    }

    /// The namespaces and names of the Services that the routes of tailport's Gateways name.
    pub fn backend_services(&self, chart_class: Option<&str>) -> BTreeSet<(String, String)> {
        let parents = self.parents(self.ours(chart_class));
        let services = self
            .routes()
            .filter(|route| route.is_on(&parents))
            .flat_map(|route| route.spec.backend_references().map(move |backend| key_of(backend, route.metadata)));
        services.collect()
    }

    /// The ConfigMaps with the CAs of those Services' BackendTLSPolicies, and of the Gateways' clients.
    pub fn ca_config_maps(&self, chart_class: Option<&str>) -> BTreeSet<(String, String)> {
        let services = if self.policies.is_empty() { BTreeSet::new() } else { self.backend_services(chart_class) };
        let mut wanted = BTreeSet::new();
        for policy in &self.policies {
            let key_of = |reference: &Reference| (policy.namespace().unwrap_or_default(), reference.name.clone());
            if policy.spec.target_refs.iter().any(|target| services.contains(&key_of(target))) {
                wanted.extend(policy.spec.validation.ca_certificate_refs.iter().map(key_of));
            }
        }
        for gateway in self.ours(chart_class) {
            let own = gateway.spec.tls.config_maps(gateway.metadata.namespace.as_deref().unwrap_or_default());
            wanted.extend(own.into_iter().flatten().map(|(namespace, name)| (namespace.to_owned(), name.to_owned())));
        }
        wanted
    }
}
