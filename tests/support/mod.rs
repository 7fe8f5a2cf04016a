//! Helpers for the tests of both labs: installing a release, changing its objects and waiting for results.
#![allow(dead_code)] // each test binary uses a part

mod backend;
mod devices;
pub mod web;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::ops::Deref;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::*;
use lab::{Lab, Layout, Options, Run, Server, eventually};
use serde_json::{Value, json};

pub use backend::Backend;

/// A test's environment: a lab, with helpers for the release in it.
pub struct World(pub Lab);

/// `cargo lab test` checks the logs of the labs that tests share.
impl Drop for World {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            lab::logs::check(&self.sandbox.path("logs")).unwrap();
        }
    }
}

impl Deref for World {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.0
    }
}

pub fn options(server: Server) -> Options {
    Options { tailport: env!("CARGO_BIN_EXE_tailport").into(), server }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    items(&object["status"]["conditions"]).find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

pub fn signal(process: u32, name: &str) -> Result<()> {
    Command::new("sh").args(["-c", &format!("kill -s {name} {process}")]).run().map(drop)
}

/// An open connection to a `Backend`.
pub struct Session {
    pub stream: BufReader<TcpStream>,
    pub greeting: String,
}

impl Session {
    pub fn open(stream: TcpStream) -> Result<Self> {
        let mut session = Self { stream: BufReader::new(stream), greeting: String::new() };
        session.greeting = session.line()?;
        Ok(session)
    }

    pub fn line(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.stream.read_line(&mut line)? > 0, "the connection has ended");
        Ok(line.trim_end().to_owned())
    }

    pub fn echo(&mut self) -> Result<()> {
        self.stream.get_mut().write_all(b"ping\n")?;
        let reply = self.line()?;
        ensure!(reply == "ping", "the echo was {reply:?}");
        Ok(())
    }

    /// Succeeds if the other side ends the connection, and fails if it only hangs.
    pub fn expect_end(&mut self) -> Result<()> {
        match self.stream.fill_buf() {
            Ok([]) => Ok(()),
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => Ok(()),
            other => bail!("the connection has not ended: {other:?}"),
        }
    }
}

impl World {
    /// A light lab with the chart installed, on the control server that the environment chooses.
    pub fn light(set: &[&str]) -> Result<Self> {
        Self::on(Server::from_env(), set)
    }

    /// Like `light`, but always on the mock for Tailscale, for tests that use the lab API.
    pub fn with_mock(set: &[&str]) -> Result<Self> {
        Self::on(Server::TAILSCALE, set)
    }

    pub fn on(server: Server, set: &[&str]) -> Result<Self> {
        let world = Self(Lab::light(&options(server))?);
        world.install_and_wait(set)?;
        Ok(world)
    }

    /// A full lab without the chart, on the control server that the environment chooses.
    pub fn full(layout: Layout) -> Result<Self> {
        Lab::full(&options(Server::from_env()), layout).map(Self)
    }

    pub fn install_and_wait(&self, set: &[&str]) -> Result<()> {
        self.install(set)?;
        eventually("the main ConfigMaps exist", || self.kube.get("ConfigMap", "tailport/udp-services")).map(drop)
    }

    /// Applies an object, and creates its namespace if that is missing.
    pub fn apply(&self, kind: &str, name: &str, object: Value) -> Result<Value> {
        if let Some((namespace, _)) = name.split_once('/')
            && !self.kube.exists("Namespace", namespace)?
        {
            self.kube.apply("Namespace", namespace, json!({}))?;
        }
        self.kube.apply(kind, name, object)
    }

    /// Adds a Service with port 7000, named `main`. Its backend listens on the ClusterIP, and greets with the
    /// Service's name.
    pub fn add_service(&self, name: &str) -> Result<Backend> {
        self.add_service_with(name, json!({"spec": {"ports": [{"name": "main", "port": 7000}]}}))
    }

    pub fn add_service_with(&self, name: &str, mut service: Value) -> Result<Backend> {
        service["spec"]["selector"] = json!({"app": "backend"});
        self.add_endpoint(name)?;
        let service = self.apply("Service", name, service)?;
        Backend::start(name, (text(&service["spec"]["clusterIP"]), 7000))
    }

    /// Gives a Service an endpoint, which nothing dials. The light lab has no EndpointSlice controller.
    pub fn add_endpoint(&self, service: &str) -> Result<()> {
        let labels = json!({
            "kubernetes.io/service-name": service.rsplit('/').next(),
            "endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io",
        });
        let slice =
            json!({"metadata": {"labels": labels}, "addressType": "IPv4", "endpoints": [{"addresses": ["192.0.2.1"]}]});
        self.apply("EndpointSlice", service, slice).map(drop)
    }

    /// Edits the main ConfigMap. A null removes a key.
    pub fn patch_routes(&self, lines: Value) -> Result<()> {
        self.kube.patch("ConfigMap", "tailport/tcp-services", &Value::from_iter([("data", lines)])).map(drop)
    }

    pub fn annotate(&self, kind: &str, name: &str, annotations: Value) -> Result<()> {
        self.kube.patch(kind, name, &json!({"metadata": Value::from_iter([("annotations", annotations)])})).map(drop)
    }

    /// Applies a team's own ConfigMap of TCP routes.
    pub fn apply_team_routes(&self, name: &str, lines: Value) -> Result<()> {
        let mut config_map = json!({"metadata": {"labels": {"tailport.dev/services": "tcp"}}});
        config_map["data"] = lines;
        self.apply("ConfigMap", name, config_map).map(drop)
    }

    pub fn apply_group(&self, name: &str, mut spec: Value) -> Result<()> {
        if spec["type"].is_null() {
            spec["type"] = "ingress".into();
            // A full lab's backends are servers of this process.
            spec["strictBackends"] = (!self.is_full()).into();
        }
        self.kube.apply("ProxyGroup", name, json!({"spec": spec}))?;
        self.wait_for_rollout()
    }

    /// Runs a `tailport` command, and returns its exit code and its JSON output.
    pub fn tailport(&self, arguments: &[&str]) -> Result<(i32, Value)> {
        let output = self.command("tailport").args(arguments).arg("--output=json").output()?;
        let json = serde_json::from_slice(&output.stdout)
            .with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())?;
        Ok((output.status.code().context("it was killed")?, json))
    }

    pub fn host(&self, name: &str) -> Result<Value> {
        self.kube.get("TailnetHost", &format!("tailport/{name}"))
    }

    /// Waits until a condition has this reason, and returns its message. If the condition has an `observedGeneration`,
    /// that must be current.
    pub fn wait_for_reason(&self, kind: &str, name: &str, condition_type: &str, reason: &str) -> Result<String> {
        eventually(&format!("{kind} {name} has {condition_type} {reason}"), || {
            let object = self.kube.get(kind, name)?;
            let found = condition(&object, condition_type);
            let current = [&Value::Null, &object["metadata"]["generation"]].contains(&&found["observedGeneration"]);
            ensure!(found["reason"] == reason && current, "it has {}", object["status"]);
            Ok(text(&found["message"]).to_owned())
        })
    }

    /// Waits until a host's Ready condition has this reason, and returns its message.
    pub fn wait_for_host(&self, name: &str, reason: &str) -> Result<String> {
        self.wait_for_reason("TailnetHost", &format!("tailport/{name}"), "Ready", reason)
    }

    /// Waits until a host's DeviceSynced condition has this reason, and returns its message.
    pub fn wait_for_device(&self, name: &str, reason: &str) -> Result<String> {
        self.wait_for_reason("TailnetHost", &format!("tailport/{name}"), "DeviceSynced", reason)
    }

    pub fn wait_for_claimed(&self, name: &str, wanted: bool) -> Result<()> {
        eventually(&format!("{name} is claimed: {wanted}"), || {
            ensure!(self.host(name)?["spec"]["unclaimedSince"].is_null() == wanted);
            Ok(())
        })
    }

    /// Waits until a host serves and the operator has confirmed its device.
    pub fn wait_until_serving(&self, name: &str) -> Result<lab::Device> {
        self.wait_for_device(name, "Synced")?;
        self.wait_for_host(name, "Serving")?;
        self.tailnet.device(name)
    }

    /// The proxy pod that runs a host.
    pub fn holder(&self, host: &str) -> Result<String> {
        Ok(self.host(host)?["status"]["proxy"]["holder"]["replica"].as_str().context("no holder")?.to_owned())
    }

    pub fn try_connect(&self, host: &str, port: u16) -> Result<Session> {
        Session::open(self.laptop.connect(host, port)?)
    }

    /// Waits until `host:port` reaches the backend with this greeting.
    pub fn connect(&self, host: &str, port: u16, backend: &str) -> Result<Session> {
        eventually(&format!("{host}:{port} reaches {backend}"), || {
            let session = self.try_connect(host, port)?;
            ensure!(session.greeting == backend, "it reaches {}", session.greeting);
            Ok(session)
        })
    }

    /// Waits until connections to the port are refused. A timeout does not count.
    pub fn wait_until_refused(&self, host: &str, port: u16) -> Result<()> {
        eventually(&format!("{host}:{port} is refused"), || match self.laptop.connect(host, port) {
            Err(error) if format!("{error:#}").to_lowercase().contains("connection refused") => Ok(()),
            other => bail!("{other:?}"),
        })
    }

    /// Waits until nothing is left of a host.
    pub fn wait_until_gone(&self, host: &str) -> Result<()> {
        eventually(&format!("{host} is gone"), || {
            ensure!(!self.kube.exists("TailnetHost", &format!("tailport/{host}"))?, "it is {}", self.host(host)?);
            ensure!(!self.kube.exists("Secret", &format!("tailport/tailport-id-{host}"))?, "its Secret is left");
            ensure!(!self.device_names()?.iter().any(|name| name == host), "its device is left");
            Ok(())
        })
    }

    /// The names of all devices except the laptop, sorted.
    pub fn device_names(&self) -> Result<Vec<String>> {
        let mut names: Vec<_> =
            self.tailnet.devices()?.into_iter().map(|device| device.name).filter(|name| name != "laptop").collect();
        names.sort();
        Ok(names)
    }

    pub fn events(&self, object: &str) -> Result<Vec<String>> {
        let (namespace, name) = object.split_once('/').unwrap_or(("default", object));
        let events =
            self.kube.list("Event", namespace)?.into_iter().filter(|event| event["involvedObject"]["name"] == name);
        Ok(events
            .map(|event| format!("{} {}: {}", text(&event["type"]), text(&event["reason"]), text(&event["message"])))
            .collect())
    }

    /// Waits for an Event about an object that has all these words.
    pub fn wait_for_event(&self, object: &str, words: &[&str]) -> Result<()> {
        eventually(&format!("{object} has an Event with {words:?}"), || {
            let events = self.events(object)?;
            ensure!(events.iter().any(|event| words.iter().all(|word| event.contains(word))), "it has {events:#?}");
            Ok(())
        })
    }

    pub fn operator_pods(&self) -> Result<Vec<String>> {
        let pods = self.kube.list("Pod", "tailport")?;
        let operators =
            pods.iter().filter(|pod| pod["metadata"]["labels"]["app.kubernetes.io/component"] == "operator");
        Ok(operators.map(|pod| text(&pod["metadata"]["name"]).to_owned()).collect())
    }

    pub fn leader(&self) -> Result<String> {
        eventually("an operator is the leader", || {
            let lease = self.kube.get("Lease", "tailport/tailport")?;
            Ok(lease["spec"]["holderIdentity"].as_str().context("the Lease has no holder")?.to_owned())
        })
    }

    /// Kills the leader. It retries, because the leader may still be restarting after its last crash.
    pub fn crash_leader(&self) -> Result<()> {
        eventually("the leader's process can be killed", || signal(self.pods()?.process(&self.leader()?)?, "KILL"))
    }

    pub fn scale_operator(&self, replicas: usize) -> Result<()> {
        self.kube.patch("Deployment", "tailport/tailport", &json!({"spec": {"replicas": replicas}}))?;
        eventually("the operator has scaled", || {
            ensure!(self.operator_pods()?.len() == replicas);
            Ok(())
        })
    }

    /// Deletes a proxy's pod, and waits until its replacement is ready.
    pub fn replace_pod(&self, pod: &str) -> Result<()> {
        self.kube.replace_pod(&format!("tailport/{pod}"))
    }

    /// The id of a light pod's engine process.
    pub fn engine_of(&self, pod: &str) -> Result<u32> {
        let mut children = String::new();
        for thread in std::fs::read_dir(format!("/proc/{}/task", self.pods()?.process(pod)?))? {
            children += &std::fs::read_to_string(thread?.path().join("children")).unwrap_or_default();
        }
        children.trim().parse().with_context(|| format!("{pod} has no engine"))
    }

    /// The whole reply of a light pod's HTTP port.
    pub fn http_get(&self, pod: &str, path: &str) -> Result<String> {
        let mut stream = TcpStream::connect(self.pods()?.http_address(pod)?)?;
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n")?;
        Ok(std::io::read_to_string(stream)?)
    }

    /// Replaces all of the credentials.
    pub fn set_credentials(&self, secret: &str, values: Value) -> Result<()> {
        let name = format!("tailport/{secret}");
        if !self.kube.exists("Secret", &name)? {
            return self.kube.apply("Secret", &name, json!({"stringData": values})).map(drop);
        }
        self.kube.patch("Secret", &name, &Value::from_iter([("data", Value::Null), ("stringData", values)])).map(drop)
    }

    /// Checks that no key or token appears in logs, Events or other objects, and that no Secret keeps a used auth key.
    pub fn check_nothing_leaked(&self) -> Result<()> {
        let mut seen = self.sandbox.logs("pod-")?;
        ensure!(seen.contains("is the leader"), "the logs were not read");
        for kind in ["Event", "TailnetHost", "ProxyGroup", "Pod", "StatefulSet"] {
            seen += &json!(self.kube.list(kind, "")?).to_string();
        }
        for marker in
            ["tskey-", "hskey-", "privkey:", &BASE64_STANDARD.encode("privkey:.")[..10], self.tailnet.admin().1]
        {
            ensure!(!seen.contains(marker), "{marker} has leaked");
        }
        for secret in self.kube.list("Secret", "tailport")? {
            let data = &secret["data"];
            ensure!(
                data["_current-profile"].is_null() || data["tailport-auth-key"].is_null(),
                "{} keeps a used key",
                secret["metadata"]["name"]
            );
        }
        Ok(())
    }
}
