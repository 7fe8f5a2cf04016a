//! A cluster, a tailnet and a laptop, as a light lab or a full lab.

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::json;

use crate::pki::Pki;
use crate::pods::{PodEnvironment, Pods};
use crate::sandbox::{Location, LoopbackBlock};
use crate::{Kube, Laptop, Run, Sandbox, Server, Tailnet, cluster, full, image, node, tools};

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
    node: Location,
}

impl Lab {
    /// Starts a lab on loopback, in which pods are processes. It needs no root.
    pub fn light(options: &Options) -> Result<Self> {
        tools::prepare()?;
        let (sandbox, block) = (Arc::new(Sandbox::new()?), LoopbackBlock::claim()?);
        let location = Location { address: block.address(255, 1), process: None };
        let pki = Pki::create(&sandbox, &[location.address])?;
        let tailnet = Tailnet::start_in(Arc::clone(&sandbox), location, &pki, &options.server, false)?;
        let kube = cluster::start(&sandbox, location, &pki, &format!("{}/17", block.address(0, 0)))?;
        let pods = Pods::start(PodEnvironment {
            sandbox: Arc::clone(&sandbox),
            kube: kube.clone(),
            tailport: options.tailport.clone(),
            gateway: format!("http://{}:8080/kube", location.address),
            ca: pki.ca,
            first_address: block.address(128, 0),
        })?;
        let laptop = tailnet.join("laptop", &[])?;
        Self { pods: Some(pods), kube, laptop, tailnet, sandbox, node: location }.finish_setup(&options.tailport)
    }

    /// Starts a lab with real pods, and makes this process's network the laptop. See `enter_namespaces`.
    pub fn full(options: &Options) -> Result<Self> {
        let sandbox = Arc::new(Sandbox::new()?);
        let location = full::set_up_network(&sandbox)?;
        let pki = Pki::create(&sandbox, &[location.address, full::API_SERVICE, full::LAPTOP])?;
        let tailnet = Tailnet::start_in(Arc::clone(&sandbox), location, &pki, &options.server, false)?;
        let kube = cluster::start(&sandbox, location, &pki, full::SERVICE_CIDR)?;
        node::start(&sandbox, location, &kube, &options.tailport)?;
        let laptop = Laptop::with_tun(&tailnet)?;
        Self { pods: None, kube, laptop, tailnet, sandbox, node: location }.finish_setup(&options.tailport)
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
    pub fn outside_address(&self) -> Ipv4Addr {
        if self.is_full() { full::LAPTOP } else { self.node.address }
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

    /// Runs a shell script in the node's network.
    pub fn on_node(&self, script: &str) -> Result<String> {
        self.node.script(script)
    }
}
