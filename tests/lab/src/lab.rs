//! A cluster, a tailnet and a laptop, as a light lab or a full lab.

use std::ffi::OsStr;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde_json::json;

use crate::network::IpVersion;
use crate::node::IMAGES;
use crate::pki::Pki;
use crate::pods::{PodEnvironment, Pods};
use crate::sandbox::{Location, LoopbackBlock};
use crate::{
    IpFamily, Kube, Laptop, Layout, Node, Run, Sandbox, Server, Tailnet, cluster, eventually, full, image, tools,
};

/// The operator's namespace.
pub const NAMESPACE: &str = "tailport";

pub struct Options {
    /// The program under test.
    pub tailport: PathBuf,
    pub server: Server,
}

pub struct Lab {
    // Fields drop in this order, and the pods' thread must stop before the sandbox is deleted.
    pods: Option<Pods>,
    pub kube: Kube,
    pub laptop: Laptop,
    pub tailnet: Tailnet,
    pub sandbox: Arc<Sandbox>,
    /// Empty in a light lab.
    nodes: Mutex<Vec<Node>>,
    pub(crate) family: IpFamily,
    /// Where the control plane runs.
    pub(crate) servers: Location,
}

impl Lab {
    /// Starts a lab on loopback, in which pods are processes. It needs no root.
    pub fn light(options: &Options) -> Result<Self> {
        tools::prepare()?;
        let (sandbox, block) = (Arc::new(Sandbox::new()?), LoopbackBlock::claim()?);
        let location = block.location();
        let pki = Pki::create(&sandbox, &[location.address])?;
        let tailnet = Tailnet::start_in(Arc::clone(&sandbox), location, &pki, &options.server, false)?;
        let kube = cluster::start(&sandbox, location, &pki, &format!("{}/17", block.address(0, 0)))?;
        let pods = Pods::start(PodEnvironment {
            sandbox: Arc::clone(&sandbox),
            kube: kube.clone(),
            tailport: options.tailport.clone(),
            gateway: format!("http://{}/kube", location.port(8080)),
            ca: pki.ca,
            first_address: block.address(128, 0),
        })?;
        let laptop = tailnet.join("laptop", &[])?;
        let (nodes, family) = (Mutex::default(), IpFamily::Ipv4);
        let lab = Self { pods: Some(pods), kube, laptop, tailnet, sandbox, nodes, family, servers: location };
        // An EndpointSlice cannot have the address of these pods.
        lab.sandbox.expect_warnings(&["may not be in the loopback range"])?;
        lab.finish_setup(&options.tailport)
    }

    /// Starts a lab with real pods, and makes this process's network the laptop. See `enter_namespaces`.
    pub fn full(options: &Options, layout: Layout) -> Result<Self> {
        let (sandbox, family) = (Arc::new(Sandbox::new()?), layout.ip_family);
        let servers = full::set_up_network(&sandbox, family)?;
        let pki = Pki::create(&sandbox, &[servers.address, family.primary().api_service(), family.primary().laptop()])?;
        let mut tailnet = Tailnet::start_in(Arc::clone(&sandbox), servers, &pki, &options.server, layout.https)?;
        if layout.https {
            tailnet.credentials["caCert"] = std::fs::read_to_string(&pki.ca)?.into();
        }
        let kube = cluster::start(&sandbox, servers, &pki, &family.list(IpVersion::services))?;
        cluster::start_scheduler_and_dns(&sandbox, servers)?;
        let laptop = Laptop::with_tun(&tailnet)?;
        let lab = Self { pods: None, kube, laptop, tailnet, sandbox, nodes: Mutex::default(), family, servers };
        lab.add_dns_service()?;
        lab.add_image("busybox", image::busybox)?;
        lab.add_image("tailport", |archive| image::product(&options.tailport, archive))?;
        lab.add_nodes(layout.nodes)?;
        lab.finish_setup(&options.tailport)
    }

    /// Pods ask CoreDNS at its node's address, as they do in a cluster with a cache on each node.
    fn add_dns_service(&self) -> Result<()> {
        let (name, address) = ("kube-system/kube-dns", self.servers.address);
        let ports = json!([{"name": "dns", "port": 53, "protocol": "UDP"}, {"name": "dns-tcp", "port": 53}]);
        eventually("kube-system exists", || self.kube.apply("Service", name, json!({"spec": {"ports": ports}})))?;
        let slice = json!({
            "metadata": {"labels": {"kubernetes.io/service-name": "kube-dns"}}, "ports": ports,
            "addressType": if address.is_ipv4() { "IPv4" } else { "IPv6" }, "endpoints": [{"addresses": [address]}],
        });
        self.kube.apply("EndpointSlice", name, slice).map(drop)
    }

    /// Makes the servers at `outside_address` own a whole range. Only pods reach it, so the laptop needs a router.
    pub fn add_network(&self, range: &str) -> Result<()> {
        let version = if range.contains(':') { IpVersion::V6 } else { IpVersion::V4 };
        let (iptables, pods, server) = (version.iptables(), version.pods(), version.laptop());
        self.on_node(&format!("{iptables} -t nat -I PREROUTING -s {pods} -d {range} -j DNAT --to {server}")).map(drop)
    }

    /// Adds nodes to a full lab, and waits until they are ready.
    pub fn add_nodes(&self, count: u8) -> Result<()> {
        let mut nodes = self.nodes.lock();
        for number in (u8::try_from(nodes.len())? + 1..).take(count.into()) {
            let location = if number == 1 {
                self.servers
            } else {
                full::add_node(&self.sandbox, self.family, self.servers, number)?
            };
            nodes.push(Node::start(&self.sandbox, self.family, number, location)?);
        }
        nodes.iter().try_for_each(|node| node.wait_until_ready(&self.kube))
    }

    pub fn nodes(&self) -> Vec<Node> {
        self.nodes.lock().clone()
    }

    /// Gives every node, also a later one, the image that `write` puts in a file.
    pub fn add_image(&self, name: &str, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let archive = self.sandbox.path(IMAGES).join(name);
        std::fs::create_dir_all(self.sandbox.path(IMAGES))?;
        write(&archive)?;
        self.nodes().iter().try_for_each(|node| node.import_image(&archive))
    }

    fn finish_setup(self, tailport: &Path) -> Result<Self> {
        std::fs::create_dir(self.sandbox.path("bin"))?;
        std::os::unix::fs::symlink(tailport, self.sandbox.path("bin/tailport"))?;
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        self.kube.apply("Namespace", NAMESPACE, json!({"metadata": {"labels": labels}}))?;
        Ok(self)
    }

    /// The processes that run as the light lab's pods.
    pub fn pods(&self) -> Result<&Pods> {
        self.pods.as_ref().context("the full lab's pods are real")
    }

    pub fn is_full(&self) -> bool {
        self.pods.is_none()
    }

    /// An address off the tailnet, where pods can reach servers of this process.
    pub fn outside_address(&self) -> IpAddr {
        if self.is_full() { self.family.primary().laptop() } else { self.servers.address }
    }

    /// The full lab's `outside_address` in each of its IP families.
    pub fn outside_addresses(&self) -> Vec<IpAddr> {
        self.family.versions().iter().map(|version| version.laptop()).collect()
    }

    /// A command on the laptop, with the environment that `docs/lab.md` lists for `cargo lab run`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut path = self.sandbox.path("bin").into_os_string();
        path.push(":");
        path.push(tools::search_path());
        let (api, token) = self.tailnet.admin();
        let mut command = tools::command(program);
        command
            .env("PATH", path)
            .env("KUBECONFIG", self.sandbox.path("kubeconfig"))
            .env("KUBECACHEDIR", self.sandbox.path("kube-cache"))
            .env("HELM_CACHE_HOME", self.sandbox.path("helm-cache"))
            .envs([("LAB_API", api), ("LAB_TOKEN", token), ("LAB_IMAGE", image::BUSYBOX)])
            .env("LAB_ADDR", self.outside_address().to_string());
        command
    }

    /// Runs `kubectl` in the operator's namespace.
    pub fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        self.command("kubectl").args(["--namespace", NAMESPACE]).args(arguments).run()
    }

    /// Runs a shell script in the first node's network.
    pub fn on_node(&self, script: &str) -> Result<String> {
        self.servers.script(script)
    }
}
