//! Tailscale's official operator, for the benchmark and the tests of a migration.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{Acme, Lab, Run, eventually, image, tools};

pub const NAMESPACE: &str = "tailscale";

/// Builds the official operator, and finds its chart. This needs the network, so call it before entering the
/// namespaces.
pub fn prepare() -> Result<()> {
    tools::install_tailscale(&["k8s-operator", "containerboot"])?;
    if !manifests().exists() {
        let module = format!("tailscale.com@{}", tools::TAILSCALE);
        let found =
            tools::go(".")?.stdout(std::process::Stdio::piped()).args(["mod", "download", "-json", &module]).run()?;
        let found: Value = serde_json::from_str(&found)?;
        let _ = std::fs::remove_file(manifests()); // a link whose target has gone
        let source = PathBuf::from(found["Dir"].as_str().context("Go did not say where the module is")?);
        std::os::unix::fs::symlink(source.join("cmd/k8s-operator/deploy"), manifests())?;
    }
    Ok(())
}

fn manifests() -> PathBuf {
    tools::cache().join("official")
}

impl Lab {
    /// Installs the official operator in a full lab that uses the mock for Tailscale.
    pub fn install_official(&self, acme: Option<&Acme>) -> Result<()> {
        self.install_official_with(acme, &[])
    }

    /// `set` has more Helm values, which are strings.
    pub fn install_official_with(&self, acme: Option<&Acme>, set: &[&str]) -> Result<()> {
        let roots = acme.map_or("", |acme| &acme.authorities);
        let operator = self.import_image("k8s-operator", &[], roots)?;
        let proxy = self.import_image("containerboot", &["tailscaled", "tailscale"], roots)?;
        self.command("kubectl").args(["apply", "--server-side", "--filename"]).arg(manifests().join("crds")).run()?;

        let quiet =
            ["TS_NO_LOGS_NO_SUPPORT", "TS_DISABLE_PORTMAPPER", "TS_KUBERNETES_READ_API_SERVER_ADDRESS_FROM_ENV"];
        let mut env = quiet.map(|name| json!({"name": name, "value": "true"})).to_vec();
        env.extend(acme.map(|acme| json!({"name": Acme::VARIABLE, "value": acme.directory})));
        let pod = json!({
            "tailscaleContainer": {"imagePullPolicy": "Never", "env": env},
            "tailscaleInitContainer": {"imagePullPolicy": "Never"},
        });
        let class = json!({
            "apiVersion": "tailscale.com/v1alpha1", "kind": "ProxyClass", "metadata": {"name": "lab"},
            "spec": {"statefulSet": {"pod": pod}},
        });
        let class = self.sandbox.write("official-class.json", class.to_string())?;
        eventually("its CRDs are served", || self.kubectl(&["apply", "--filename", &class]))?;

        let values = json!({
            "loginServer": self.tailnet.login_server, "oauth": self.tailnet.credentials, "installCRDs": false,
            "operatorConfig": {"image": operator, "extraEnv": env},
            "proxyConfig": {"image": proxy, "firewallMode": "nftables", "defaultProxyClass": "lab"},
        });
        self.command("helm")
            .args(["upgrade", "--install", "tailscale-operator", "--create-namespace", "--namespace", NAMESPACE])
            .arg(manifests().join("chart"))
            .args(set.iter().flat_map(|value| ["--set-string", value]))
            .args(["--values", &self.sandbox.write("official-values.json", values.to_string())?])
            .run()?;
        eventually("the official operator is running", || {
            let ready = "--output=jsonpath={.status.conditions[0].status}";
            ensure!(self.kubectl(&["get", "proxyclasses.tailscale.com", "lab", ready])? == "True");
            Ok(())
        })
    }

    /// The lab checks the right to set an owner reference, as OpenShift does, and the official chart lacks it.
    pub fn let_official_own(&self, plural: &str) -> Result<()> {
        let resource = format!("--resource={plural}.tailscale.com/finalizers");
        self.kubectl(&["create", "clusterrole", plural, "--verb=update", &resource])?;
        let account = format!("--serviceaccount={NAMESPACE}:operator");
        self.kubectl(&["create", "clusterrolebinding", plural, "--clusterrole", plural, &account]).map(drop)
    }

    /// Adds an ingress ProxyGroup of the official operator, and waits until it is ready.
    pub fn add_official_group(&self, name: &str) -> Result<()> {
        self.let_official_own("proxygroups")?;
        let group = json!({
            "apiVersion": "tailscale.com/v1alpha1", "kind": "ProxyGroup", "metadata": {"name": name},
            "spec": {"type": "ingress", "replicas": 2},
        });
        self.kubectl(&["apply", "--filename", &self.sandbox.write("official-group.json", group.to_string())?])?;
        let group = format!("proxygroups.tailscale.com/{name}");
        self.kubectl(&["wait", "--for=condition=ProxyGroupReady", "--timeout=3m", &group]).map(drop)
    }

    /// Builds and imports an image, and returns it in the format of the official chart's values.
    fn import_image(&self, entry_point: &str, others: &[&str], roots: &str) -> Result<Value> {
        let repository = format!("localhost/{entry_point}");
        let name = format!("{repository}:lab");
        self.add_image(entry_point, |archive| image::with_shell(&name, entry_point, others, roots, archive))?;
        Ok(json!({"repository": repository, "tag": "lab", "pullPolicy": "Never"}))
    }
}
