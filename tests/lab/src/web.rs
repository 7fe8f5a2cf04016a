//! Web servers behind Services, and curl on a client of the tailnet.

use std::net::{SocketAddr, TcpStream};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::kube::text;
use crate::{Lab, Laptop, eventually, tools};

impl Lab {
    /// Adds a Service with one port, which has a number that is unique in a full lab. Returns the address on which its
    /// server must listen. In a full lab that is outside the cluster, which the group must allow.
    pub fn add_web_service(&self, name: &str, port: &Value) -> Result<SocketAddr> {
        let (namespace, short) = name.split_once('/').context("expected namespace/name")?;
        if !self.kube.exists("Namespace", namespace)? {
            self.kube.apply("Namespace", namespace, json!({}))?;
        }
        let service =
            self.kube.apply("Service", name, json!({"spec": {"ports": [port], "selector": {"app": short}}}))?;
        // An endpoint cannot be a loopback address. So the light lab's slice lacks the port, and proxies dial the ClusterIP.
        let (endpoint, address) = if self.is_full() {
            (self.outside_address().to_string(), self.outside_address())
        } else {
            ("192.0.2.1".to_owned(), text(&service["spec"]["clusterIP"]).parse()?)
        };
        // The light lab has no EndpointSlice controller, so it takes that one's part.
        let manager = if self.is_full() { "lab" } else { "endpointslice-controller.k8s.io" };
        let labels = json!({"kubernetes.io/service-name": short, "endpointslice.kubernetes.io/managed-by": manager});
        let slice = json!({
            "metadata": {"labels": labels}, "addressType": "IPv4",
            "ports": self.is_full().then_some([port]), "endpoints": [{"addresses": [endpoint]}],
        });
        self.kube.apply("EndpointSlice", name, slice)?;
        Ok(SocketAddr::new(address, port["port"].as_u64().context("no port")?.try_into()?))
    }

    /// Like `add_web_service`, and starts `lab-web` behind it. `arguments` end with its command.
    pub fn start_web(&self, name: &str, port: &Value, arguments: &[&str]) -> Result<SocketAddr> {
        let address = self.add_web_service(name, port)?;
        let mut server = self.command("lab-web");
        server.args(["-name", name]).args(arguments).arg(address.to_string());
        self.sandbox.daemon(&format!("web-{}", name.replace('/', "-")), &mut server)?;
        eventually("the web server listens", || Ok(TcpStream::connect(address)?))?;
        Ok(address)
    }
}

impl Laptop {
    /// curl, which connects to this host whatever name its URL has.
    pub fn curl(&self, host: &str) -> Result<Command> {
        let address = *self.addresses_of(host)?.first().context("the host has no address")?;
        let mut curl = tools::command("curl");
        curl.args(["--silent", "--show-error", "--path-as-is", "--globoff", "--connect-timeout", "5"]);
        curl.args(["--connect-to", &format!("::{address}:")]);
        curl.args(self.socks.iter().flat_map(|socks| ["--socks5".to_owned(), socks.to_string()]));
        Ok(curl)
    }
}
