//! The full lab's node: containerd, the kubelet, the scheduler, kube-proxy and CoreDNS.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::full::{NODE, POD_CIDR};
use crate::kube::items;
use crate::sandbox::Location;
use crate::{Kube, Run, Sandbox, eventually, image, tools};

/// Not `cluster.local`, so that code that assumes the default domain fails.
const CLUSTER_DOMAIN: &str = "lab.internal";
const NAME: &str = "node1";

pub(crate) fn start(sandbox: &Sandbox, location: Location, kube: &Kube, tailport: &Path) -> Result<()> {
    let config = sandbox.path("kubeconfig").display().to_string();
    start_containerd(sandbox, location, tailport)?;
    start_kubelet(sandbox, location, &config)?;
    sandbox.daemon(
        "kube-scheduler",
        location.command("kube-scheduler").args(["--kubeconfig", &config, "--leader-elect=false", "--secure-port=0"]),
    )?;
    sandbox.daemon(
        "kube-proxy",
        location
            .command("kube-proxy")
            .args([
                "--kubeconfig",
                &config,
                "--hostname-override",
                NAME,
                "--cluster-cidr",
                POD_CIDR,
                "--proxy-mode=iptables",
            ])
            // Zero leaves the machine's conntrack settings alone.
            .args([
                "--conntrack-max-per-core=0",
                "--conntrack-tcp-timeout-established=0",
                "--conntrack-tcp-timeout-close-wait=0",
            ]),
    )?;
    let corefile = format!(
        ".:53 {{\n  bind {NODE}\n  errors\n  kubernetes {CLUSTER_DOMAIN} {{\n    kubeconfig {config} lab\n    ttl 1\n  }}\n}}\n"
    );
    sandbox.daemon("coredns", location.command("coredns").args(["-conf", &sandbox.write("Corefile", corefile)?]))?;

    eventually("the node is ready", || {
        let node = kube.get("Node", NAME)?;
        ensure!(items(&node["status"]["conditions"]).any(|c| c["type"] == "Ready" && c["status"] == "True"));
        Ok(())
    })
}

fn start_containerd(sandbox: &Sandbox, location: Location, tailport: &Path) -> Result<()> {
    let ipam = json!({"type": "host-local", "subnet": POD_CIDR, "routes": [{"dst": "0.0.0.0/0"}], "dataDir": sandbox.path("ipam")});
    let network = json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ipam}]});
    sandbox.write("cni/pods.conflist", network.to_string())?;
    let plugin = tools::find("ptp").context("no CNI plugins")?;
    let config = format!(
        r#"version = 2
root = "{dir}/containerd"
[plugins."io.containerd.internal.v1.opt"]
path = "{dir}/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{busybox}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = {{ bin_dir = "{plugins}", conf_dir = "{dir}/cni" }}
"#,
        dir = sandbox.path("").display(),
        busybox = image::BUSYBOX,
        plugins = plugin.with_file_name("").display(),
    );
    sandbox.daemon(
        "containerd",
        location.command("containerd").args(["--config", &sandbox.write("containerd.toml", config)?]),
    )?;

    let (busybox, product) = (sandbox.path("busybox.tar"), sandbox.path("tailport.tar"));
    image::busybox(&busybox)?;
    image::product(tailport, &product)?;
    eventually("containerd answers", || location.command("ctr").arg("version").run())?;
    for archive in [busybox, product] {
        location.command("ctr").args(["--namespace=k8s.io", "images", "import"]).arg(archive).run()?;
    }
    Ok(())
}

fn start_kubelet(sandbox: &Sandbox, location: Location, kubeconfig: &str) -> Result<()> {
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "cgroupDriver": "cgroupfs", "cgroupsPerQOS": false, "enforceNodeAllocatable": [], "failSwapOn": false,
        "evictionHard": {"imagefs.available": "0%", "nodefs.available": "0%"}, "imageGCHighThresholdPercent": 100,
        "syncFrequency": "3s", // how soon a mounted ConfigMap is updated
        "clusterDNS": [NODE], "clusterDomain": CLUSTER_DOMAIN, "resolvConf": "",
        "podLogsDir": sandbox.path("logs/pods"), "volumePluginDir": sandbox.path("volume-plugins"),
    });
    sandbox.daemon(
        "kubelet",
        location
            .command("kubelet")
            .args(["--config", &sandbox.write("kubelet.json", config.to_string())?, "--kubeconfig", kubeconfig])
            .args(["--hostname-override", NAME, "--node-ip", &NODE.to_string(), "--root-dir"])
            .arg(sandbox.path("kubelet"))
            .arg("--cert-dir")
            .arg(sandbox.path("kubelet-certs")),
    )?;
    Ok(())
}
