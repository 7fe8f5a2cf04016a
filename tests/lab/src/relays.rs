//! What the tests and the benchmark of peer relays need.

use anyhow::Result;
use serde_json::json;

use crate::{Lab, Run, eventually};

impl Lab {
    /// No UDP passes between the laptop's clients, or from them to a pod unless it goes through a Service.
    pub fn block_direct_paths(&self) -> Result<()> {
        self.set_direct_paths("-I")
    }

    pub fn open_direct_paths(&self) -> Result<()> {
        self.set_direct_paths("-D")
    }

    fn set_direct_paths(&self, verb: &str) -> Result<()> {
        self.on_node(&format!("iptables -t mangle {verb} FORWARD -p udp -m conntrack ! --ctstate DNAT -j DROP"))?;
        self.command("iptables").args([verb, "INPUT", "-i", "lo", "-p", "udp", "-j", "DROP"]).run().map(drop)
    }

    /// Writes a Service's status as a cloud would. kube-proxy then serves that address.
    pub fn give_load_balancer(&self, service: &str, address: &str) -> Result<()> {
        let (namespace, name) = service.split_once('/').unwrap_or_default();
        let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": address}]}}}).to_string();
        let patch = ["-n", namespace, "patch", "service", name, "--subresource=status", "--type=merge", "-p", &status];
        eventually("the Service exists", || self.kubectl(&patch)).map(drop)
    }
}
