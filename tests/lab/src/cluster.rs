//! The control plane: etcd, the API server and the controller manager. The full lab adds the scheduler and CoreDNS.

use anyhow::Result;
use serde_json::json;

use crate::pki::Pki;
use crate::sandbox::Location;
use crate::{Kube, Sandbox, eventually};

pub(crate) const ADMIN_TOKEN: &str = "lab-admin";
/// Not `cluster.local`, so that code that assumes the default domain fails.
pub(crate) const CLUSTER_DOMAIN: &str = "lab.internal";

/// The controllers that the light lab needs. The others would react to its missing node or its loopback endpoints.
const LIGHT_CONTROLLERS: &str =
    "deployment,replicaset,statefulset,job,namespace,serviceaccount,garbagecollector,root-ca-cert-publisher";

pub(crate) fn server_url(location: Location) -> String {
    format!("https://{}", location.port(6443))
}

pub(crate) fn kubeconfig(server: &str, ca: &str, token: &str) -> String {
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority": ca}}],
        "users": [{"name": "lab", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
    });
    config.to_string()
}

/// Starts the control plane, and writes an admin's `kubeconfig` into the sandbox.
pub(crate) fn start(sandbox: &Sandbox, location: Location, pki: &Pki, service_cidr: &str) -> Result<Kube> {
    let address = location.address;
    let light = address.is_loopback();
    // Light labs run in parallel, and need to save CPU more than memory.
    let less_gc = light.then_some(("GOGC", "400"));
    let (etcd, peer) = (format!("http://{}", location.port(2379)), format!("http://{}", location.port(2380)));
    sandbox.daemon(
        "etcd",
        location
            .command("etcd")
            .envs(less_gc)
            .args(["--unsafe-no-fsync", "--listen-client-urls", &etcd, "--advertise-client-urls", &etcd])
            .args(["--listen-peer-urls", &peer, "--election-timeout=500", "--data-dir"])
            .arg(sandbox.path("etcd")),
    )?;

    let tokens = sandbox.write("tokens.csv", format!("{ADMIN_TOKEN},admin,1,system:masters\n"))?;
    sandbox.daemon(
        "kube-apiserver",
        location
            .command("kube-apiserver")
            .envs(less_gc)
            .args(["--etcd-servers", &etcd, "--service-cluster-ip-range", service_cidr])
            .args([format!("--bind-address={address}"), format!("--advertise-address={address}")])
            .args(["--tls-cert-file", &pki.server, "--tls-private-key-file", &pki.server])
            .args([
                "--service-account-key-file",
                &pki.verifying_key,
                "--service-account-signing-key-file",
                &pki.signing_key,
            ])
            .args(["--service-account-issuer=https://kubernetes.default.svc", "--token-auth-file", &tokens])
            .args(["--authorization-mode=RBAC", "--allow-privileged", "--kubelet-preferred-address-types=InternalIP"])
            .arg("--enable-admission-plugins=OwnerReferencesPermissionEnforcement")
            .args(light.then_some("--endpoint-reconciler-type=none")),
    )?;
    let kube = Kube::new(&server_url(location), &pki.ca, ADMIN_TOKEN)?;
    eventually("the API server is ready", || kube.check_ready())?;

    let config = sandbox.write("kubeconfig", kubeconfig(&server_url(location), &pki.ca, ADMIN_TOKEN))?;
    sandbox.daemon(
        "kube-controller-manager",
        location
            .command("kube-controller-manager")
            .args(["--kubeconfig", &config, "--root-ca-file", &pki.ca, "--leader-elect=false", "--secure-port=0"])
            .args(["--controllers", if light { LIGHT_CONTROLLERS } else { "*" }]),
    )?;
    Ok(kube)
}

pub(crate) fn start_scheduler_and_dns(sandbox: &Sandbox, location: Location) -> Result<()> {
    let (config, address) = (sandbox.path("kubeconfig").display().to_string(), location.address);
    sandbox.daemon(
        "kube-scheduler",
        location.command("kube-scheduler").args(["--kubeconfig", &config, "--leader-elect=false", "--secure-port=0"]),
    )?;
    let hosts = sandbox.write("cluster-hosts", "")?;
    let corefile = format!(
        ".:53 {{\n  bind {address}\n  errors\n  hosts {hosts} {{\n    reload 1s\n    fallthrough\n  }}\n  kubernetes {CLUSTER_DOMAIN} {{\n    kubeconfig {config} lab\n    ttl 1\n  }}\n}}\n"
    );
    sandbox.daemon("coredns", location.command("coredns").args(["-conf", &sandbox.write("Corefile", corefile)?]))?;
    Ok(())
}
