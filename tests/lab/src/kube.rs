//! A small Kubernetes client on plain JSON, so that tests see what users see and not the operator's types.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::blocking::{Client, Response};
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use crate::eventually;
use crate::pki::http_client;

/// Kind, API version, plural, and whether it is namespaced.
const KINDS: &[(&str, &str, &str, bool)] = &[
    ("ConfigMap", "v1", "configmaps", true),
    ("Connector", "tailport.dev/v1alpha1", "connectors", false),
    ("PeerRelay", "tailport.dev/v1alpha1", "peerrelays", false),
    ("Deployment", "apps/v1", "deployments", true),
    ("Endpoints", "v1", "endpoints", true),
    ("EndpointSlice", "discovery.k8s.io/v1", "endpointslices", true),
    ("Event", "v1", "events", true),
    ("Ingress", "networking.k8s.io/v1", "ingresses", true),
    ("IngressClass", "networking.k8s.io/v1", "ingressclasses", false),
    ("Job", "batch/v1", "jobs", true),
    ("Lease", "coordination.k8s.io/v1", "leases", true),
    ("Namespace", "v1", "namespaces", false),
    ("Node", "v1", "nodes", false),
    ("Pod", "v1", "pods", true),
    ("PodDisruptionBudget", "policy/v1", "poddisruptionbudgets", true),
    ("ProxyClass", "tailport.dev/v1alpha1", "proxyclasses", false),
    ("ProxyGroup", "tailport.dev/v1alpha1", "proxygroups", false),
    ("Role", "rbac.authorization.k8s.io/v1", "roles", true),
    ("RoleBinding", "rbac.authorization.k8s.io/v1", "rolebindings", true),
    ("Secret", "v1", "secrets", true),
    ("Service", "v1", "services", true),
    ("ServiceAccount", "v1", "serviceaccounts", true),
    ("StatefulSet", "apps/v1", "statefulsets", true),
    ("TailnetHost", "tailport.dev/v1alpha1", "tailnethosts", true),
    ("Certificate", "cert-manager.io/v1", "certificates", true),
    ("Issuer", "cert-manager.io/v1", "issuers", true),
    ("GitRepository", "source.toolkit.fluxcd.io/v1", "gitrepositories", true),
    ("HelmRelease", "helm.toolkit.fluxcd.io/v2", "helmreleases", true),
    ("BackendTLSPolicy", "gateway.networking.k8s.io/v1", "backendtlspolicies", true),
    ("Gateway", "gateway.networking.k8s.io/v1", "gateways", true),
    ("GatewayClass", "gateway.networking.k8s.io/v1", "gatewayclasses", false),
    ("GRPCRoute", "gateway.networking.k8s.io/v1", "grpcroutes", true),
    ("HTTPRoute", "gateway.networking.k8s.io/v1", "httproutes", true),
    ("ReferenceGrant", "gateway.networking.k8s.io/v1", "referencegrants", true),
    ("TCPRoute", "gateway.networking.k8s.io/v1", "tcproutes", true),
    ("TLSRoute", "gateway.networking.k8s.io/v1", "tlsroutes", true),
    ("UDPRoute", "gateway.networking.k8s.io/v1", "udproutes", true),
];

/// Objects are named `namespace/name`, or just `name` if they have no namespace.
#[derive(Clone)]
pub struct Kube {
    http: Client,
    server: String,
    token: String,
}

impl Kube {
    pub(crate) fn new(server: &str, ca: &str, token: &str) -> Result<Self> {
        Ok(Self { http: http_client(Some(ca))?.build()?, server: server.to_owned(), token: token.to_owned() })
    }

    /// A client with the permissions of a ServiceAccount.
    pub fn acting_as(&self, account: &str) -> Result<Self> {
        Ok(Self { token: self.token_for(account)?, ..self.clone() })
    }

    pub(crate) fn token_for(&self, account: &str) -> Result<String> {
        let reply = self.post("ServiceAccount", &format!("{account}/token"), &json!({"spec": {}}))?;
        Ok(reply["status"]["token"].as_str().context("no token in the reply")?.to_owned())
    }

    /// Creates or updates by server-side apply, and fills in `apiVersion`.
    pub fn apply(&self, kind: &str, name: &str, mut object: Value) -> Result<Value> {
        object["apiVersion"] = row(kind)?.1.into();
        object["kind"] = kind.into();
        object["metadata"]["name"] = name.rsplit('/').next().into();
        let url = format!("{}?fieldManager=lab&force=true", self.url(kind, name)?);
        body(self.send(Method::PATCH, &url, "application/apply-patch+yaml", &object)?)
    }

    pub fn patch(&self, kind: &str, name: &str, patch: &Value) -> Result<Value> {
        body(self.send(Method::PATCH, &self.url(kind, name)?, "application/merge-patch+json", patch)?)
    }

    pub(crate) fn post(&self, kind: &str, name: &str, object: &Value) -> Result<Value> {
        body(self.send(Method::POST, &self.url(kind, name)?, "application/json", object)?)
    }

    pub fn delete(&self, kind: &str, name: &str) -> Result<()> {
        self.delete_with(kind, name, &json!({}))
    }

    /// Deletes a StatefulSet's pod, and waits until the new one is ready.
    pub fn replace_pod(&self, name: &str) -> Result<()> {
        let old = self.get("Pod", name)?;
        self.delete("Pod", name)?;
        eventually("the pod is back", || {
            let new = self.get("Pod", name)?;
            let mut conditions = new["status"]["conditions"].as_array().into_iter().flatten();
            let is_ready = conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True");
            ensure!(new["metadata"]["uid"] != old["metadata"]["uid"] && is_ready);
            Ok(())
        })
    }

    pub(crate) fn delete_with(&self, kind: &str, name: &str, options: &Value) -> Result<()> {
        body(self.send(Method::DELETE, &self.url(kind, name)?, "application/json", options)?).map(drop)
    }

    pub fn get(&self, kind: &str, name: &str) -> Result<Value> {
        body(self.fetch(&self.url(kind, name)?)?)
    }

    pub fn exists(&self, kind: &str, name: &str) -> Result<bool> {
        let response = self.fetch(&self.url(kind, name)?)?;
        if response.status() == StatusCode::NOT_FOUND { Ok(false) } else { body(response).map(|_| true) }
    }

    /// Lists one namespace, or everything if `namespace` is empty.
    pub fn list(&self, kind: &str, namespace: &str) -> Result<Vec<Value>> {
        let mut list = body(self.fetch(&self.collection(kind, namespace)?)?)?;
        Ok(serde_json::from_value(list["items"].take())?)
    }

    /// Returns a stream with one line for each change from now on.
    pub(crate) fn watch(&self, kind: &str, namespace: &str) -> Result<Response> {
        let collection = self.collection(kind, namespace)?;
        let list = body(self.fetch(&collection)?)?;
        let request = self
            .http
            .get(format!("{collection}?watch=true&resourceVersion={}", text(&list["metadata"]["resourceVersion"])));
        Ok(request.bearer_auth(&self.token).timeout(Duration::from_hours(1)).send()?.error_for_status()?)
    }

    pub(crate) fn check_ready(&self) -> Result<()> {
        self.fetch(&format!("{}/readyz", self.server))?.error_for_status()?;
        Ok(())
    }

    fn collection(&self, kind: &str, namespace: &str) -> Result<String> {
        let (_, version, plural, _) = row(kind)?;
        let root = if version.contains('/') { "apis" } else { "api" };
        let scope = if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
        Ok(format!("{}/{root}/{version}{scope}/{plural}", self.server))
    }

    fn url(&self, kind: &str, name: &str) -> Result<String> {
        let (namespace, name) =
            if row(kind)?.3 { name.split_once('/').context("expected namespace/name")? } else { ("", name) };
        Ok(format!("{}/{name}", self.collection(kind, namespace)?))
    }

    fn fetch(&self, url: &str) -> Result<Response> {
        Ok(self.http.get(url).bearer_auth(&self.token).send()?)
    }

    fn send(&self, method: Method, url: &str, content_type: &str, body: &Value) -> Result<Response> {
        let request = self.http.request(method, url).bearer_auth(&self.token).header("content-type", content_type);
        Ok(request.body(body.to_string()).send()?)
    }
}

fn row(kind: &str) -> Result<(&'static str, &'static str, &'static str, bool)> {
    KINDS.iter().copied().find(|row| row.0 == kind).with_context(|| format!("add {kind} to the lab's list of kinds"))
}

/// The JSON of a successful reply, which may be empty.
pub(crate) fn body(response: Response) -> Result<Value> {
    let (status, path) = (response.status(), response.url().path().to_owned());
    let text = response.text()?;
    ensure!(status.is_success(), "{path}: {status}: {text}");
    Ok(if text.trim().is_empty() { Value::Null } else { serde_json::from_str(&text)? })
}

/// The elements of a JSON array; none if it is missing.
pub(crate) fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

/// A JSON string; empty if it is missing.
pub(crate) fn text(string: &Value) -> &str {
    string.as_str().unwrap_or_default()
}
