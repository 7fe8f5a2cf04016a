//! `cargo lab upgrade`: from an earlier commit to the checkout, in place and under traffic.

mod release;
mod traffic;

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use lab::{Authority, Device, Lab, NAMESPACE, eventually, image, interface, tools};
use serde_json::{Value, json};

pub use self::release::Release;
use self::traffic::Probe;

/// The image that the sample's ProxyClass names.
const RELEASED_IMAGE: &str = "localhost/tailport:released";
const VALUES: [&str; 2] = ["defaultGroup.allowExternalBackends=true", "deviceRetention=1h"];
const DEFAULT_PODS: [&str; 2] = ["tailport/tailport-default-0", "tailport/tailport-default-1"];

/// What must be the same after the upgrade.
#[derive(Debug, PartialEq)]
struct Tailnet {
    devices: Vec<Device>,
    /// For each TailnetHost: its key generation, its machine key, and its device id.
    hosts: BTreeMap<String, Value>,
    /// The number of auth keys issued. Only the mock counts them.
    keys: usize,
}

/// With `save`, it also writes what the release stored, and its interface, into that directory.
pub fn run(lab: &Lab, release: &Release, set: &[String], save: Option<&Path>) -> Result<()> {
    let values: Vec<_> = VALUES.into_iter().chain(set.iter().map(String::as_str)).collect();
    println!("== Install the release, and create every kind of host");
    let (tailport, engine) = (release.program("tailport"), release.program("tailport-engine"));
    lab.add_image("released", |archive| image::named(RELEASED_IMAGE, &tailport, &engine, archive))?;
    lab.apply_chart(&release.chart(), &[&values[..], &["image.tag=released"]].concat())?;
    lab.wait_for_rollout()?;
    let probes = create_hosts(lab)?;
    let before = wait_until_serving(lab, &probes)?;
    println!("{}", before.hosts.keys().cloned().collect::<Vec<_>>().join(", "));
    if let Some(directory) = save {
        save_samples(lab, release, directory)?;
    }

    let running = AtomicBool::new(true);
    thread::scope(|scope| {
        let clients: Vec<_> = probes
            .iter()
            .map(|(name, probe)| (name, scope.spawn(|| probe.longest_outage(|| running.load(Relaxed)))))
            .collect();
        let outcome = upgrade(lab, &values, || {
            let now = wait_until_serving(lab, &probes)?;
            ensure!(now == before, "the tailnet was {before:#?}, and is {now:#?}");
            Ok(())
        });
        running.store(false, Relaxed);
        for (name, client) in clients {
            println!("{name}: down for at most {:.1?}", client.join().map_err(|_| anyhow!("a client panicked"))?);
        }
        outcome
    })?;
    let ran_twice = lab.tailnet.lab_api.ran_twice()?;
    ensure!(ran_twice.is_empty(), "these identities ran twice: {ran_twice:?}");
    println!("No device changed, and no key was issued.");
    Ok(())
}

fn upgrade(lab: &Lab, values: &[&str], nothing_changed: impl Fn() -> Result<()>) -> Result<()> {
    let keep_old = |replicas: usize| {
        let patch = json!({"spec": {"updateStrategy": {"rollingUpdate": {"partition": replicas}}}});
        lab.kube.patch("StatefulSet", "tailport/tailport-default", &patch)
    };
    println!("== Upgrade the operator and one of the default group's two replicas");
    keep_old(1)?;
    lab.apply_chart(&tools::repository().join("deploy/chart"), values)?;
    let images = [RELEASED_IMAGE, image::PRODUCT];
    wait_for_image(lab, DEFAULT_PODS[1], image::PRODUCT, &Value::Null)?;
    nothing_changed()?;

    println!("== Move the hosts to the new replica, and then to the old one");
    for (pod, image) in DEFAULT_PODS.into_iter().zip(images) {
        let old = lab.kube.get("Pod", pod)?;
        lab.kube.delete("Pod", pod)?;
        wait_for_image(lab, pod, image, &old["metadata"]["uid"])?;
        nothing_changed()?;
    }

    println!("== Check that old proxies serve a route that the new operator adds");
    lab.kube.patch("ConfigMap", "tailport/tcp-services", &json!({"data": {"db.83": "data/echo:7000"}}))?;
    lab.kube.patch("ConfigMap", "data/routes", &json!({"data": {"team.83": "echo:7000"}}))?;
    for host in ["db", "team"] {
        eventually("the new port answers", || Probe::Tcp(address(lab, host, 83)?).once())?;
    }

    println!("== Check that an old proxy keeps routes with TLS, HTTP or an allow list closed");
    let guarded = add_guarded_routes(lab)?;
    lab.kubectl(&[
        "wait",
        r#"--for=jsonpath={.status.conditions[?(@.type=="Ready")].reason}=Degraded"#,
        "tailnethost/team",
    ])?;
    for address in &guarded {
        let refusal = lab.laptop.connect_to(*address).err().context("a guarded port is open")?;
        ensure!(refusal.to_string().contains("refused"), "{address}: {refusal}");
    }
    Probe::Tcp(address(lab, "team", 83)?).once()?;

    println!("== Upgrade the rest");
    keep_old(0)?;
    lab.kube.patch("ProxyClass", "pinned", &json!({"spec": {"statefulSet": null}}))?;
    for pod in [DEFAULT_PODS[0], "tailport/tailport-pinned-0"] {
        wait_for_image(lab, pod, image::PRODUCT, &Value::Null)?;
    }
    lab.wait_for_rollout()?;
    for address in guarded {
        eventually("a new proxy opens the guarded port", || lab.laptop.connect_to(address))?;
    }
    nothing_changed()
}

/// Adds routes to the host `team`, whose group stays on the released image until the end.
fn add_guarded_routes(lab: &Lab) -> Result<Vec<SocketAddr>> {
    let authority = Authority::new(&lab.sandbox)?;
    lab.kube.apply("Secret", "data/team-tls", authority.secret(&["team.tailnet.test"], 2100)?)?;
    let annotations = json!({"tailport.dev/tls-secret": "team-tls", "allow.tailport.dev/team.84": "100.64.0.0/10"});
    let lines = json!({
        "team.84": "echo:7000", "team.85": "echo:7000::TLS", "team.86": "echo:7000::HTTP", "team.443": "echo:7000::HTTPS",
    });
    lab.kube.patch("ConfigMap", "data/routes", &json!({"metadata": {"annotations": annotations}, "data": lines}))?;
    [84, 85, 86, 443].into_iter().map(|port| address(lab, "team", port)).collect()
}

/// Waits until a pod other than `replaced` is ready with this image.
fn wait_for_image(lab: &Lab, pod: &str, image: &str, replaced: &Value) -> Result<()> {
    eventually(&format!("{pod} runs {image}"), || {
        let pod = lab.kube.get("Pod", pod)?;
        let is_ready = pod["status"]["containerStatuses"][0]["ready"] == true;
        ensure!(pod["metadata"]["uid"] != *replaced && pod["spec"]["containers"][0]["image"] == image && is_ready);
        Ok(())
    })
}

fn address(lab: &Lab, host: &str, port: u16) -> Result<SocketAddr> {
    eventually(&format!("{host} has a device"), || {
        Ok(SocketAddr::new(*lab.tailnet.device(host)?.addresses.first().context("no address")?, port))
    })
}

/// Applies the sample, and returns a client for each kind of route.
fn create_hosts(lab: &Lab) -> Result<Vec<(String, Probe)>> {
    traffic::start_echo_server()?;
    let (credentials, pem) = (lab.kube.get("Secret", "tailport/tailport-credentials")?, lab.sandbox.path("server.pem"));
    lab.kube.apply("Secret", "tailport/second", json!({"data": credentials["data"]}))?;
    let pem = fs::read_to_string(pem)?;
    lab.kube.apply("Secret", "tailport/certificate", json!({"stringData": {"tls.crt": pem, "tls.key": pem}}))?;
    let sample = fs::read_to_string(tools::repository().join("tests/released/every-host.yaml"))?;
    let sample =
        lab.sandbox.write("sample.yaml", sample.replace("http://login-server.test", &lab.tailnet.login_server))?;
    lab::Run::run(lab.command("kubectl").args(["apply", "--server-side", "--force-conflicts", "--filename", &sample]))?;
    for service in ["echo", "exposed", "balanced"] {
        let slice = json!({
            "metadata": {"labels": {"kubernetes.io/service-name": service}},
            "addressType": "IPv4",
            "ports": [{"name": "tcp", "port": 7000}, {"name": "udp", "port": 7000, "protocol": "UDP"}],
            "endpoints": [{"addresses": [lab.outside_address()]}],
        });
        lab.kube.apply("EndpointSlice", &format!("data/{service}"), slice)?;
    }

    let mut probes = Vec::new();
    for host in ["db", "cluster", "team", "annotated", "data-balanced", "far"] {
        probes.push((format!("{host}:80"), Probe::Tcp(address(lab, host, 80)?)));
    }
    probes.push(("db:53/UDP".to_owned(), Probe::Udp(address(lab, "db", 53)?)));
    let egress =
        lab.kube.get("Service", "data/laptop")?["spec"]["clusterIP"].as_str().context("no ClusterIP")?.parse()?;
    probes.push(("egress".to_owned(), Probe::Tcp(SocketAddr::new(egress, 80))));
    let kubectl = [
        format!("--kubeconfig={}", lab.sandbox.path("kubeconfig").display()),
        format!("--server=https://{}", address(lab, "kube", 443)?),
    ];
    let request = ["--tls-server-name=kubernetes.default.svc", "--request-timeout=3s", "get", "--raw=/version"];
    probes
        .push(("kube:443".to_owned(), Probe::Kubectl(kubectl.into_iter().chain(request.map(str::to_owned)).collect())));

    let synced = r#"--for=jsonpath={.status.conditions[?(@.type=="DeviceSynced")].reason}=Synced"#;
    lab.kubectl(&["wait", synced, "tailnethost/retained", "--timeout=90s"])?;
    lab.kube.patch("ConfigMap", "tailport/tcp-services", &json!({"data": {"retained.80": null}}))?;
    Ok(probes)
}

/// Waits until every client gets its answer and every host is healthy.
fn wait_until_serving(lab: &Lab, probes: &[(String, Probe)]) -> Result<Tailnet> {
    for (name, probe) in probes {
        eventually(&format!("{name} answers"), || probe.once())?;
    }
    let hosts = eventually("every host is healthy", || {
        let mut hosts = BTreeMap::new();
        for host in lab.kube.list("TailnetHost", NAMESPACE)? {
            let (name, spec) = (host["metadata"]["name"].as_str().unwrap_or_default(), &host["spec"]);
            let conditions = host["status"]["conditions"].as_array().context("no conditions")?;
            let has = |reason: &str| conditions.iter().any(|condition| condition["reason"] == reason);
            ensure!(has("Synced") && has(if name == "retained" { "Unclaimed" } else { "Serving" }), "{host}");
            hosts.insert(
                name.to_owned(),
                json!([spec["key"]["generation"], spec["key"]["machineKey"], spec["deviceID"]]),
            );
        }
        Ok(hosts)
    })?;
    Ok(Tailnet { devices: lab.tailnet.devices()?, hosts, keys: lab.tailnet.lab_api.keys()?.len() })
}

fn save_samples(lab: &Lab, release: &Release, directory: &Path) -> Result<()> {
    let mut objects = Vec::new();
    for kind in ["ProxyClass", "ProxyGroup", "TailnetHost"] {
        objects.extend(lab.kube.list(kind, "")?);
    }
    for secret in lab.kube.list("Secret", NAMESPACE)?.iter().filter(|secret| secret["type"] == "tailport.dev/identity")
    {
        objects.push(
            lab.kube
                .get("Secret", &format!("{NAMESPACE}/{}", secret["metadata"]["name"].as_str().unwrap_or_default()))?,
        );
    }
    for metadata in objects.iter_mut().filter_map(|object| object["metadata"].as_object_mut()) {
        metadata.remove("managedFields");
    }
    fs::create_dir_all(directory)?;
    fs::write(directory.join("objects.json"), serde_json::to_string_pretty(&objects)? + "\n")?;
    let lines = Vec::from_iter(interface::of(lab, &release.tree, &release.program("tailport"))?);
    Ok(fs::write(directory.join("interface.txt"), lines.join("\n") + "\n")?)
}
