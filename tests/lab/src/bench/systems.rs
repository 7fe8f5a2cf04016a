//! The three systems that are compared: how each is installed, and how it gets a host.

use std::cell::RefCell;
use std::fs;
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lab::{Acme, Lab, NAMESPACE, Processes, Run, eventually, eventually_within, image, official, tools};
use serde_json::{Value, json};

use super::{database, load};

pub const PORT: u16 = 80;
/// This is also the resolution of the measured times.
pub const PROBE_TIMEOUT: Duration = Duration::from_millis(100);
const TIMEOUT: Duration = Duration::from_mins(10);

#[derive(Clone, Copy, PartialEq)]
pub enum System {
    Tailport,
    Official,
    Tsnet,
}

impl System {
    pub const ALL: [Self; 3] = [Self::Tailport, Self::Official, Self::Tsnet];
    pub const OPERATORS: [Self; 2] = [Self::Tailport, Self::Official];

    pub fn name(self) -> &'static str {
        match self {
            Self::Tailport => "tailport",
            Self::Official => "official",
            Self::Tsnet => "tsnet",
        }
    }

    pub fn proxies(self) -> Result<Processes> {
        let prefix = match self {
            Self::Tailport => "tailport-default-",
            Self::Official => "ts-official-",
            Self::Tsnet => "tsnet-",
        };
        Processes::of_pods(|pod| pod.starts_with(prefix))
    }

    pub fn operator(self) -> Result<Processes> {
        let prefix = if self == Self::Official { "operator-" } else { "tailport-" };
        Processes::of_pods(|pod| pod.starts_with(prefix) && !pod.starts_with("tailport-default-"))
    }
}

pub struct Systems<'a> {
    lab: &'a Lab,
    backend: SocketAddr,
    /// The current hosts. No name is used twice, so that no client has it cached.
    hosts: RefCell<Vec<(System, String)>>,
    last_number: RefCell<u32>,
}

impl<'a> Systems<'a> {
    /// Installs all three systems, each with one host that is never removed.
    pub fn install(lab: &'a Lab, set: &[String], acme: &Acme, backend: SocketAddr) -> Result<Self> {
        let systems = Self { lab, backend, hosts: RefCell::default(), last_number: RefCell::default() };
        let values = ["deviceRetention=0s", "defaultGroup.allowExternalBackends=true"].map(str::to_owned);
        lab.install(&[&values[..], &acme.helm_values()[..], set].concat())?;
        lab.install_official(Some(acme))?;
        systems.service("backend", &json!({}))?;
        // A dial before kube-proxy has its rule leaves a conntrack entry without NAT, for two minutes. A later dial that
        // happens to get the same source port would fail.
        eventually("kube-proxy forwards to the backend", || {
            lab.on_node("iptables-save | grep 'default/backend:.*DNAT'")
        })?;
        systems.start_tsnet()?;
        for system in System::OPERATORS {
            systems.grow_to(system, 1)?;
        }
        Ok(systems)
    }

    fn start_tsnet(&self) -> Result<()> {
        let lab = self.lab;
        let state = lab.sandbox.path("baseline");
        fs::create_dir(&state)?;
        let key = lab.tailnet.reusable_key(&["tag:k8s"])?;
        // Connect through the Service, as the other two systems do.
        let service = lab.kube.get("Service", "default/backend")?;
        let backend = format!("{}:{PORT}", service["spec"]["clusterIP"].as_str().context("no ClusterIP")?);
        let container = json!({
            "name": "tsnet", "image": image::BUSYBOX,
            "command": ["/lab/lab-baseline", "-dir=/state", "-control", lab.tailnet.login_server, "-backend", backend],
            "env": [{"name": "TS_AUTHKEY", "value": key}, {"name": "TS_NO_LOGS_NO_SUPPORT", "value": "true"}],
            "volumeMounts": [{"name": "state", "mountPath": "/state"}, {"name": "lab", "mountPath": "/lab"}],
        });
        let volumes = json!([
            {"name": "state", "hostPath": {"path": state}},
            {"name": "lab", "hostPath": {"path": tools::cache().join("bin")}},
        ]);
        let labels = json!({"app": "tsnet"});
        let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container], "volumes": volumes}});
        let spec = json!({"replicas": 2, "selector": {"matchLabels": labels}, "template": template});
        lab.kube.apply("Deployment", "default/tsnet", json!({"spec": spec}))?;
        self.hosts.borrow_mut().push((System::Tsnet, "tsnet".to_owned()));
        Ok(())
    }

    /// Applies a ClusterIP Service for the backend.
    pub fn service(&self, name: &str, annotations: &Value) -> Result<()> {
        let echo = |port| json!({"name": "echo", "port": port, "protocol": "UDP"});
        let slice = json!({
            "metadata": {"labels": {"kubernetes.io/service-name": name}}, "addressType": "IPv4",
            "ports": [{"name": "main", "port": self.backend.port()}, {"name": "database", "port": database::PORT}, echo(self.backend.port())],
            "endpoints": [{"addresses": [self.backend.ip()], "conditions": {"ready": true}}],
        });
        self.lab.kube.apply("EndpointSlice", &format!("default/{name}"), slice)?;
        let ports = json!([{"name": "main", "port": PORT}, {"name": "database", "port": database::PORT}, echo(PORT)]);
        let service = json!({"metadata": {"annotations": annotations}, "spec": {"ports": ports}});
        self.lab.kube.apply("Service", &format!("default/{name}"), service).map(drop)
    }

    /// Adds or removes lines of tailport's ConfigMap, in one edit.
    pub fn route(&self, hosts: &[String], port: u16, wanted: bool) -> Result<()> {
        let target = wanted.then(|| format!("default/backend:{PORT}"));
        let lines: Value = hosts.iter().map(|host| (format!("{host}.{port}"), target.clone())).collect();
        self.lab.kube.patch("ConfigMap", &format!("{NAMESPACE}/tcp-services"), &json!({"data": lines})).map(drop)
    }

    /// Only tailport needs this route. The official proxy forwards every port.
    pub fn route_to_database(&self) -> Result<()> {
        let (host, port) = (self.first_host(System::Tailport)?, database::PORT);
        let line = json!({format!("{host}.{port}"): format!("default/backend:{port}")});
        self.lab.kube.patch("ConfigMap", &format!("{NAMESPACE}/tcp-services"), &json!({"data": line}))?;
        eventually("the port is open", || self.lab.laptop.connect(&host, port)).map(drop)
    }

    pub fn hosts(&self, system: System) -> Vec<String> {
        self.hosts.borrow().iter().filter(|host| host.0 == system).map(|host| host.1.clone()).collect()
    }

    pub fn first_host(&self, system: System) -> Result<String> {
        self.hosts(system).into_iter().next().context("it has no host")
    }

    /// Adds hosts until there are `total`, and returns the seconds until all the new hosts have answered.
    pub fn grow_to(&self, system: System, total: u32) -> Result<f64> {
        let name = |_| format!("{}-{}", system.name(), self.last_number.replace_with(|last| *last + 1));
        let new: Vec<_> = (self.hosts(system).len()..total as usize).map(name).collect();
        self.hosts.borrow_mut().extend(new.iter().map(|host| (system, host.clone())));
        let start = Instant::now();
        if system == System::Official {
            for host in &new {
                self.service(host, &json!({"tailscale.com/expose": "true", "tailscale.com/hostname": host}))?;
            }
        } else {
            self.route(&new, PORT, true)?;
        }
        self.wait_for_answers(&new, PORT)?;
        Ok(start.elapsed().as_secs_f64())
    }

    /// Removes all hosts but the first, and waits until their devices and pods have gone.
    pub fn remove_extra_hosts(&self, system: System) -> Result<()> {
        let extra = self.hosts(system).split_off(1);
        self.hosts.borrow_mut().retain(|host| !extra.contains(&host.1));
        if system == System::Official {
            extra.iter().try_for_each(|host| self.lab.kube.delete("Service", &format!("default/{host}")))?;
        } else {
            self.route(&extra, PORT, false)?;
        }
        eventually_within(TIMEOUT, "the hosts have gone", || {
            ensure!(self.lab.tailnet.devices()?.iter().all(|device| !extra.contains(&device.name)));
            let operator_and_proxies = 1 + self.hosts(System::Official).len();
            ensure!(self.lab.kube.list("Pod", official::NAMESPACE)?.len() == operator_and_proxies);
            Ok(())
        })
    }

    /// Probes each host from the moment that the laptop learns about it.
    pub fn wait_for_answers(&self, hosts: &[String], port: u16) -> Result<()> {
        let deadline = Instant::now() + TIMEOUT;
        // Listing the laptop's peers uses more CPU with more hosts, so poll less often.
        let pause = PROBE_TIMEOUT / 5 + Duration::from_millis(2) * u32::try_from(hosts.len())?;
        thread::scope(|scope| {
            let mut unknown: Vec<_> = hosts.iter().collect();
            while !unknown.is_empty() && Instant::now() < deadline {
                let known = self.lab.laptop.peers()?;
                unknown.retain(|host| {
                    let Some(address) = known.get(*host).and_then(|addresses| addresses.first()) else { return true };
                    let address = SocketAddr::new(*address, port);
                    scope.spawn(move || {
                        while load::probe(address, PROBE_TIMEOUT.max(pause)).is_err() && Instant::now() < deadline {
                            thread::sleep(PROBE_TIMEOUT / 5);
                        }
                    });
                    false
                });
                thread::sleep(if unknown.is_empty() { Duration::ZERO } else { pause });
            }
            anyhow::Ok(())
        })?;
        ensure!(Instant::now() < deadline, "not every host answered within {TIMEOUT:?}");
        Ok(())
    }

    /// Returns the first host's address once the path to it is direct, as it is for most clients.
    pub fn direct_address(&self, system: System) -> Result<SocketAddr> {
        let host = self.first_host(system)?;
        self.wait_for_answers(std::slice::from_ref(&host), PORT)?;
        let address = *self.lab.laptop.addresses_of(&host)?.first().context("no address")?;
        eventually("the path is direct", || {
            self.lab.laptop.tailscale().args(["ping", "--until-direct", &address.to_string()]).run()
        })?;
        Ok(SocketAddr::new(address, PORT))
    }

    /// The namespace and name of the pod that runs the first host, once all pods are ready.
    pub fn holder(&self, system: System) -> Result<(&'static str, String)> {
        self.lab.wait_for_rollout()?;
        let host = self.first_host(system)?;
        let text = |value: &Value| value.as_str().map(str::to_owned);
        eventually("a pod holds the host", || {
            let (namespace, pod) = match system {
                System::Tailport => {
                    let host = self.lab.kube.get("TailnetHost", &format!("{NAMESPACE}/{host}"))?;
                    (NAMESPACE, text(&host["status"]["proxy"]["holder"]["replica"]))
                }
                System::Official => {
                    let pods = self.lab.kube.list("Pod", official::NAMESPACE)?;
                    let mut names = pods.iter().filter_map(|pod| text(&pod["metadata"]["name"]));
                    (official::NAMESPACE, names.find(|pod| pod.starts_with(&format!("ts-{host}-"))))
                }
                System::Tsnet => {
                    ensure!(self.lab.kube.get("Deployment", "default/tsnet")?["status"]["readyReplicas"] == 2);
                    ("default", fs::read_to_string(self.lab.sandbox.path("baseline/holder")).ok())
                }
            };
            Ok((namespace, pod.context("no pod holds it")?))
        })
    }
}
