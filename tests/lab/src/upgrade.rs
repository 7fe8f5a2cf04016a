//! `cargo lab upgrade`: from an earlier commit to the checkout, in place and under traffic.

mod release;
mod sample;
mod stored;
mod traffic;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use lab::{Device, Lab, NAMESPACE, Run, eventually, image, tools};
use serde_json::{Value, json};

pub use self::release::Release;
use self::sample::{Clients, Features};

/// The image that the sample's ProxyClass names.
const RELEASED_IMAGE: &str = "localhost/tailport:released";
const DEFAULT_PODS: [&str; 2] = ["tailport/tailport-default-0", "tailport/tailport-default-1"];

/// What must be the same after the upgrade.
#[derive(Debug, PartialEq)]
struct Addresses {
    devices: Vec<Device>,
    /// For each TailnetHost: its key generation, its machine key, its device id, and the addresses of its Service.
    hosts: BTreeMap<String, Value>,
    /// The number of auth keys issued. Only the mock counts them.
    keys: usize,
}

/// With `save`, it does not upgrade, and writes what the release stored and its interface into that directory.
pub fn run(lab: &Lab, release: &Release, set: &[String], on_headscale: bool, save: Option<&Path>) -> Result<()> {
    let features = match (release.has_connectors(), on_headscale) {
        (false, _) => Features::First,
        (true, true) => Features::Http,
        (true, false) => Features::Tailscale,
    };
    let values = [sample::prepare(lab, features)?, set.to_vec()].concat();
    println!("== Install the release, and create every kind of host");
    let (tailport, engine) = (release.program("tailport"), release.program("tailport-engine"));
    lab.add_image("released", |archive| image::named(RELEASED_IMAGE, &tailport, &engine, archive))?;
    lab.apply_chart(&release.chart(), &[&values[..], &["image.tag=released".to_owned()]].concat())?;
    lab.wait_for_rollout()?;
    let mut clients = Clients::default();
    sample::add_first_hosts(lab, &mut clients)?;
    // The interface has the exit code of `status` with no problem, and a later host has a refused Ingress.
    if let Some(directory) = save {
        wait_until_serving(lab, &clients)?;
        stored::save_interface(lab, release, directory)?;
    }
    sample::add_later_hosts(lab, features, &mut clients)?;
    let before = wait_until_serving(lab, &clients)?;
    println!("{}", before.hosts.keys().cloned().collect::<Vec<_>>().join(", "));
    if let Some(directory) = save {
        return stored::save_objects(lab, release, features, directory);
    }

    if features == Features::First {
        // `check --cluster` lists Connectors, which the first release lacks.
        lab.command("tailport").args(["crds", "--apply"]).run()?;
    }
    check_first(lab)?;
    under_traffic(&clients, || {
        upgrade(lab, &values, || {
            let now = wait_until_serving(lab, &clients)?;
            ensure!(now == before, "the tailnet was {before:#?}, and is {now:#?}");
            Ok(())
        })
    })?;
    let ran_twice = lab.tailnet.lab_api.ran_twice()?;
    ensure!(ran_twice.is_empty(), "these identities ran twice: {ran_twice:?}");
    println!("No device changed, no key was issued, and no allow list was open.");
    Ok(())
}

/// Follows the changelog: asks the new program what would close, and keeps that open.
fn check_first(lab: &Lab) -> Result<()> {
    let check = || lab.command("tailport").args(["check", "--cluster"]).output();
    let found = check()?;
    let text = String::from_utf8_lossy(&found.stdout);
    println!("== Check what the upgrade would close\n{text}");
    ensure!(found.status.code() == Some(1) && text.contains("Service data/laptop: only pods in data"), "{found:?}");
    let annotations = json!({"tailport.dev/allow-from": "*"});
    lab.kube.patch("Service", "data/laptop", &json!({"metadata": {"annotations": annotations}}))?;
    ensure!(!String::from_utf8_lossy(&check()?.stdout).contains("data/laptop"), "the setting does not keep it open");
    Ok(())
}

/// Runs all clients during `work`, and fails if a refused one gets a single answer.
fn under_traffic(clients: &Clients, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let running = AtomicBool::new(true);
    let is_running = || running.load(Relaxed);
    thread::scope(|scope| {
        let admitted = clients.admitted.iter().map(|(name, it)| (name, scope.spawn(|| it.longest_outage(is_running))));
        let refused = clients.refused.iter().map(|(name, it)| (name, scope.spawn(|| it.count_answers(is_running))));
        let (admitted, refused): (Vec<_>, Vec<_>) = (admitted.collect(), refused.collect());
        let outcome = work();
        running.store(false, Relaxed);
        for (name, client) in admitted {
            println!("{name}: down for at most {:.1?}", client.join().map_err(|_| anyhow!("a client panicked"))?);
        }
        for (name, client) in refused {
            let (answers, tries) = client.join().map_err(|_| anyhow!("a client panicked"))?;
            ensure!(answers == 0, "{name} let a refused client in, in {answers} of {tries} tries");
            println!("{name}: closed in all {tries} tries");
        }
        outcome
    })
}

fn upgrade(lab: &Lab, values: &[String], nothing_changed: impl Fn() -> Result<()>) -> Result<()> {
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

    println!("== Check that a group with an old replica loses routes, and gains none");
    let edits = edit_routes(lab)?;
    for (name, probe) in edits.admitted.iter().chain(&edits.refused) {
        eventually(&format!("{name} is closed"), || probe.is_refused())?;
    }

    println!("== Upgrade the rest");
    under_traffic(&edits, || {
        keep_old(0)?;
        lab.kube.patch("ProxyClass", "pinned", &json!({"spec": {"statefulSet": null}}))?;
        for pod in [DEFAULT_PODS[0], "tailport/tailport-pinned-0"] {
            wait_for_image(lab, pod, image::PRODUCT, &Value::Null)?;
        }
        lab.wait_for_rollout()?;
        wait_until_serving(lab, &edits)?;
        nothing_changed()
    })?;
    eventually("nothing is withheld", || {
        let hosts = json!(lab.kube.list("TailnetHost", NAMESPACE)?);
        ensure!(!hosts.to_string().contains("ProxyTooOld"), "{hosts}");
        Ok(())
    })
}

/// Edits `db`, whose group has an old and a new replica, and `team`, whose group has only an old one. Returns the
/// clients of the edited routes, as a finished upgrade treats them.
fn edit_routes(lab: &Lab) -> Result<Clients> {
    let closing = vec![sample::tcp(lab, "team", 81)?, sample::tcp(lab, "team", 82)?];
    for (name, probe) in &closing {
        eventually(&format!("{name} answers"), || probe.once())?;
    }
    lab.kube.patch("ConfigMap", "tailport/tcp-services", &json!({"data": {"db.83": "data/echo:7000"}}))?;
    let lists = json!({"allow.tailport.dev/team.81": "tag:admin", "allow.tailport.dev/team.84": "100.64.0.0/10"});
    let lines = json!({"team.82": null, "team.83": "echo:7000", "team.84": "echo:7000"});
    lab.kube.patch("ConfigMap", "data/routes", &json!({"metadata": {"annotations": lists}, "data": lines}))?;
    for (namespace, source) in [(NAMESPACE, "tcp-services"), ("data", "routes")] {
        eventually(&format!("ConfigMap {source} says why its routes wait"), || {
            let says_why = |it: &Value| it["involvedObject"]["name"] == source && it["reason"] == "ProxyTooOld";
            ensure!(lab.kube.list("Event", namespace)?.iter().any(says_why));
            Ok(())
        })?;
    }
    let added = [("db", 83), ("team", 83), ("team", 84)].into_iter().map(|(host, port)| sample::tcp(lab, host, port));
    Ok(Clients { admitted: added.collect::<Result<_>>()?, refused: closing })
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

/// Waits until every client gets its answer or its refusal, and every host is healthy.
fn wait_until_serving(lab: &Lab, clients: &Clients) -> Result<Addresses> {
    for (name, probe) in &clients.admitted {
        eventually(&format!("{name} answers"), || probe.once())?;
    }
    for (name, probe) in &clients.refused {
        eventually(&format!("{name} refuses"), || probe.is_refused())?;
    }
    let hosts = eventually("every host is healthy", || {
        let mut hosts = BTreeMap::new();
        for host in lab.kube.list("TailnetHost", NAMESPACE)? {
            let (name, spec) = (host["metadata"]["name"].as_str().unwrap_or_default(), &host["spec"]);
            let conditions = host["status"]["conditions"].as_array().context("no conditions")?;
            let has = |reason: &str| conditions.iter().any(|condition| condition["reason"] == reason);
            let is_as_expected = match name {
                "retained" => has("Unclaimed"),
                // One of its Ingresses is refused.
                "shop" => has("Serving") || has("Degraded"),
                _ => has("Serving"),
            };
            ensure!(is_as_expected && (has("Synced") || has("Published")), "{host}");
            let (key, service) = (&spec["key"], &spec["service"]["addresses"]);
            hosts.insert(name.to_owned(), json!([key["generation"], key["machineKey"], spec["deviceID"], service]));
        }
        Ok(hosts)
    })?;
    Ok(Addresses { devices: lab.tailnet.devices()?, hosts, keys: lab.tailnet.lab_api.keys()?.len() })
}
