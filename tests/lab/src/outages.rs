//! Firewalls, partitions and power failures in the full lab.

use anyhow::{Result, ensure};

use crate::{Lab, Node};

/// Rules in the router's firewall. Dropping this removes them.
pub struct Firewall<'a> {
    lab: &'a Lab,
    rules: Vec<String>,
}

/// A node without power. Dropping this turns it on again.
pub struct PowerFailure<'a> {
    node: &'a Node,
    _silence: Firewall<'a>,
}

impl Lab {
    /// Drops the packets that match a rule, in every IP family. A rule is an iptables chain with its matches, as in
    /// `INPUT -i node2 -p tcp --dport 6443`. The interface `eth0` leads to the laptop, and `node2` to that node.
    pub fn drop_packets(&self, rules: &[impl AsRef<str>]) -> Result<Firewall<'_>> {
        self.sandbox.expect_warnings(crate::logs::OUTAGE)?;
        let firewall = Firewall { lab: self, rules: rules.iter().map(|rule| rule.as_ref().to_owned()).collect() };
        firewall.edit("-I")?;
        Ok(firewall)
    }

    /// The node's pods die, and no packet tells anyone.
    pub fn power_off<'a>(&'a self, node: &'a Node) -> Result<PowerFailure<'a>> {
        let name = &node.name;
        ensure!(name != "node1", "the first node runs the control plane and is the router; choose another");
        let rules = ["INPUT -i", "OUTPUT -o", "FORWARD -i", "FORWARD -o"].map(|chain| format!("{chain} {name}"));
        let failure = PowerFailure { node, _silence: self.drop_packets(&rules)? };
        node.halt()?;
        Ok(failure)
    }
}

impl Firewall<'_> {
    fn edit(&self, verb: &str) -> Result<()> {
        let mut script = Vec::new();
        for program in self.lab.family.versions().iter().map(|version| version.iptables()) {
            // kube-proxy's rules in the filter table would accept some packets first.
            script.extend(self.rules.iter().map(|rule| format!("{program} -t mangle {verb} {rule} -j DROP")));
        }
        self.lab.on_node(&script.join("\n")).map(drop)
    }
}

impl Drop for Firewall<'_> {
    fn drop(&mut self) {
        let _ = self.edit("-D");
    }
}

impl Drop for PowerFailure<'_> {
    fn drop(&mut self) {
        let _ = self.node.resume();
    }
}
