//! Tests with real pods and a laptop that has a tun device. They share one lab, and each has its own hosts. The
//! modules `https`, `nodes`, `ipv6`, `manual`, `neighbours`, `policy`, `recording`, `relays` and `switching` have labs of their own.
//!
//! A test that needs the lab API has a name that ends in `_on_the_mock`, and is skipped on a real Headscale. One that
//! ends in `_on_a_real_headscale` runs only there.
#![allow(clippy::unwrap_used)]

mod adopt;
mod api_server;
mod app_connectors;
mod backends;
mod balancing;
mod connections;
mod datagrams;
mod differential;
mod direct;
mod egress;
mod egress_proxy;
mod examples;
mod families;
mod https;
mod ipv6;
mod manual;
mod memory;
mod neighbours;
mod nodes;
mod pods;
mod policy;
mod ranges;
mod recording;
mod relays;
mod routers;
mod sign_in;
mod start_page;
#[path = "../support/mod.rs"]
mod support;
mod switching;
mod tcp_edge_cases;

use std::net::SocketAddr;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use lab::{Layout, eventually, image};
use parking_lot::RwLock;
use serde_json::{Value, json};
use support::{World, condition, text};

/// The shared lab. Tests that disturb the proxies take the write lock.
static WORLD: LazyLock<RwLock<World>> = LazyLock::new(|| {
    let mut world = World::full(Layout::default()).unwrap();
    world.0.tailnet.credentials["caCert"] = std::fs::read_to_string(&world.tailnet.ca).unwrap().into();
    let has_services = std::env::var("LAB_NAME").is_ok_and(|name| name == "services");
    world
        .install_and_wait(&[
            if has_services { "defaultGroup.publishAs=Service" } else { "defaultGroup.publishAs=Device" },
            // Most backends are servers of this process.
            "defaultGroup.strictBackends=false",
            "proxy.keepalive=4s",
            "proxy.udpIdleTimeout=3s",
            "proxy.maxConnectionsPerHost=50",
            "edgeNodes.enabled=true",
            "edgeNodes.proxyGroup=out",
            "compat.ingressNginx=true",
            "dns.trustedNamespaces={apps}",
            "dns.configMap=kube-system/tailport-hosts",
            "apiServerProxy.allowImpersonation=true",
        ])
        .unwrap();
    RwLock::new(world)
});

impl World {
    /// Adds a single-stack Service, with the same port for TCP and UDP, whose endpoint is a server in this process.
    fn add_service_to_laptop(&self, name: &str, port: u16) -> Result<Value> {
        self.add_service_at(name, SocketAddr::new(self.outside_address(), port))
    }

    fn add_service_at(&self, name: &str, address: SocketAddr) -> Result<Value> {
        let (port, family) = (address.port(), if address.is_ipv4() { "IPv4" } else { "IPv6" });
        let ports = json!([{"name": "tcp", "port": port}, {"name": "udp", "port": port, "protocol": "UDP"}]);
        let service =
            self.apply("Service", &format!("data/{name}"), json!({"spec": {"ports": ports, "ipFamilies": [family]}}))?;
        let labels = json!({"kubernetes.io/service-name": name});
        let endpoints = json!([{"addresses": [address.ip()]}]);
        let slice =
            json!({"metadata": {"labels": labels}, "addressType": family, "ports": ports, "endpoints": endpoints});
        self.apply("EndpointSlice", &format!("data/{name}"), slice)?;
        Ok(service)
    }

    /// Runs a shell script in a pod, and returns the pod's address once it is ready.
    fn run_pod(&self, name: &str, app: &str, script: &str) -> Result<String> {
        let container = json!({"name": "main", "image": image::BUSYBOX, "command": ["sh", "-c", script]});
        let pod = json!({"metadata": {"labels": {"app": app}}, "spec": {"containers": [container], "terminationGracePeriodSeconds": 0}});
        eventually("the namespace accepts pods", || self.apply("Pod", name, pod.clone()))?;
        eventually("the pod is ready", || {
            let pod = self.kube.get("Pod", name)?;
            ensure!(condition(&pod, "Ready")["status"] == "True", "{}", pod["status"]);
            Ok(text(&pod["status"]["podIP"]).to_owned())
        })
    }
}
