//! Tests with real pods and a laptop that has a tun device. They share one lab, and each has its own hosts.

mod backends;
mod connections;
mod pods;
#[path = "../support/mod.rs"]
mod support;

use std::sync::LazyLock;

use anyhow::{Result, ensure};
use lab::{Lab, Server, eventually, image};
use parking_lot::RwLock;
use serde_json::{Value, json};
use support::{World, condition, options, text};

/// Tests that disturb the proxies take it for writing.
static WORLD: LazyLock<RwLock<World>> = LazyLock::new(|| {
    let world = World(Lab::full(&options(Server::from_env())).unwrap());
    world.install(&["proxy.keepalive=4s", "proxy.udpIdleTimeout=3s", "proxy.maxConnectionsPerHost=50"]).unwrap();
    eventually("the main ConfigMaps exist", || world.kube.get("ConfigMap", "tailport/udp-services")).unwrap();
    RwLock::new(world)
});

impl World {
    /// An IPv4-only Service, with the same port for TCP and UDP, that leads to a server of this process.
    fn service_to_here(&self, name: &str, port: u16) -> Result<Value> {
        let ports = json!([{"name": "tcp", "port": port}, {"name": "udp", "port": port, "protocol": "UDP"}]);
        let service = self.put("Service", &format!("data/{name}"), json!({"spec": {"ports": ports}}))?;
        let labels = json!({"kubernetes.io/service-name": name});
        let endpoints = json!([{"addresses": [self.outside_address()]}]);
        let slice =
            json!({"metadata": {"labels": labels}, "addressType": "IPv4", "ports": ports, "endpoints": endpoints});
        self.put("EndpointSlice", &format!("data/{name}"), slice)?;
        Ok(service)
    }

    /// Runs a shell script in a pod, and returns the pod's address once it is ready.
    fn pod(&self, name: &str, app: &str, script: &str) -> Result<String> {
        let container = json!({"name": "main", "image": image::BUSYBOX, "command": ["sh", "-c", script]});
        let pod = json!({"metadata": {"labels": {"app": app}}, "spec": {"containers": [container], "terminationGracePeriodSeconds": 0}});
        eventually("the namespace takes pods", || self.put("Pod", name, pod.clone()))?;
        eventually("the pod is ready", || {
            let pod = self.kube.get("Pod", name)?;
            ensure!(condition(&pod, "Ready")["status"] == "True", "{}", pod["status"]);
            Ok(text(&pod["status"]["podIP"]).to_owned())
        })
    }
}
