//! The installation of the official operator itself, which stays until nothing needs it.

use serde_json::{Value, json};

use super::Converter;
use super::annotations::is_true;
use super::kinds::api_version;
use crate::model::parse_label;

const CHART: &str = "tailscale-operator";

/// Its Helm values that have an equivalent.
const VALUES: [(&str, &str); 3] = [
    ("/loginServer", "loginServer"),
    ("/proxyConfig/defaultTags", "defaultTags"),
    ("/proxyConfig/defaultProxyClass", "defaultProxyClass"),
];

/// Whether a mapping is the values of its chart.
pub fn is_values(value: &Value) -> bool {
    let has = |pointer: &str| value.pointer(pointer).is_some();
    has("/apiServerProxyConfig")
        || has("/operatorConfig/hostname")
        || has("/operatorConfig/defaultTags")
        || has("/proxyConfig/defaultTags")
        || has("/proxyConfig/defaultProxyClass")
        || has("/oauth") && has("/operatorConfig")
}

impl Converter<'_> {
    pub(super) fn installation(&mut self, value: &Value) {
        let is_chart = value["chart"] == CHART
            || value["name"] == CHART && (value["repo"].is_string() || value["repository"].is_string());
        if is_chart {
            self.note("", "this installs the official operator; remove it last, when tailport migrate finds nothing in the cluster");
        }
        if !is_values(value) {
            return;
        }
        for (pointer, ours) in VALUES {
            if let Some(theirs) = value.pointer(pointer).filter(|theirs| *theirs != "") {
                self.note(pointer, format!("set tailport's Helm value {ours} to match {theirs}"));
            }
        }
        let mode = &value["apiServerProxyConfig"]["mode"];
        if is_true(mode) || mode == "noauth" {
            self.api_server(value, if mode == "noauth" { "noauth" } else { "auth" });
        }
    }

    /// The group has the operator's name and tags, so that kubeconfigs and grants keep working.
    fn api_server(&mut self, values: &Value, mode: &str) {
        const AT: &str = "/apiServerProxyConfig/mode";
        let hostname = values["operatorConfig"]["hostname"].as_str().filter(|name| !name.is_empty()).unwrap_or(CHART);
        let name = parse_label("name", hostname).ok();
        let hostname = name.as_deref().unwrap_or(hostname);
        if self.facts.api_servers.contains(hostname) {
            return;
        }
        let tags = match &values["operatorConfig"]["defaultTags"] {
            Value::Array(tags) => json!(tags),
            other => other.as_str().unwrap_or("tag:k8s-operator").split(',').map(str::trim).collect(),
        };
        let group = json!({
            "apiVersion": api_version(), "kind": "ProxyGroup", "metadata": {"name": name.as_deref().unwrap_or("kube-apiserver")},
            "spec": {"type": "kube-apiserver", "tags": tags, "kubeAPIServer": {"hostname": hostname, "mode": mode}},
        });
        let needs = if mode == "auth" { "; it needs the Helm value apiServerProxy.allowImpersonation" } else { "" };
        let when =
            format!("It gets the name {hostname} once the official operator's own device is renamed or deleted{needs}");
        if self.facts.in_place && !self.is_manifest {
            self.unsupported(AT, format!("a file of values cannot hold the group for this API server proxy; save this as a manifest: {group}. {when}"));
        } else {
            self.note(AT, format!("this API server proxy is now a ProxyGroup of type kube-apiserver. {when}"));
            self.api_servers.push(group);
        }
    }
}
