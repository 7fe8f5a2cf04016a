//! HTTPS through an Ingress of each operator, with the tailnet's certificate.

use std::fs::File;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use lab::{Acme, Processes, Run, eventually, eventually_within};
use serde_json::{Value, json};

use super::Bench;
use super::memory::stay_idle;
use super::systems::System;

const PORT: u16 = 8100;
const ENDPOINTS: u16 = 100;
const LARGE_MB: u32 = 2000;

struct Ingresses<'a> {
    bench: &'a Bench<'a>,
    acme: &'a Acme,
}

pub fn measure(bench: &Bench, acme: &Acme) -> Result<()> {
    let (Bench { lab, table, .. }, ingresses) = (bench, Ingresses { bench, acme });
    lab.tailnet.lab_api.set(&json!({"certificates": true}))?;
    lab.start_web("default/web", &json!({"port": PORT}), &[&format!("-ports={ENDPOINTS}"), "serve"])?;
    eventually("kube-proxy forwards to the backend", || lab.on_node("iptables-save | grep 'default/web.*DNAT'"))?;
    for system in System::OPERATORS {
        ingresses.add(system, 1)?;
        eventually("the path is direct", || lab.laptop.tailscale().args(["ping", &name(system, 0)]).run())?;
    }
    for _ in 0..bench.turns(5) {
        for system in System::OPERATORS {
            let (proxies, period) = (proxies_of(system)?, bench.seconds(4));
            let used = proxies.cpu_time()?;
            let (per_second, p99) = ingresses.load(system, "requests", 32, period)?;
            let seconds = proxies.cpu_time()?.saturating_sub(used).as_secs_f64();
            table.add("http_requests_per_second", system, per_second);
            table.add("http_p99_ms", system, p99);
            table.add("http_cpu_us_per_request", system, seconds * 1e6 / (per_second * period.as_secs_f64()));
            table.add("tls_connections_per_second", system, ingresses.load(system, "handshakes", 8, period / 2)?.0);
        }
    }
    for system in System::OPERATORS {
        ingresses.transfer(system)?;
    }
    ingresses.spread()?;
    let counts = [(System::Tailport, bench.count(100)), (System::Official, bench.count(20))];
    counts.into_iter().try_for_each(|(system, count)| ingresses.add(system, count))?;
    stay_idle(bench, 40);
    for (system, count) in counts {
        table.add("idle_mib_per_https_host", system, proxies_of(system)?.memory_mib()? / f64::from(count));
        (0..count).try_for_each(|number| lab.kube.delete("Ingress", &format!("default/{}", name(system, number))))?;
    }
    eventually_within(Duration::from_mins(5), "the hosts have gone", || {
        ensure!(lab.tailnet.devices()?.iter().all(|device| !device.name.starts_with("https-")));
        Ok(())
    })?;
    lab.tailnet.lab_api.set(&json!({"certificates": false}))
}

/// Requests to two groups in turn. The second logs each, and its Ingress has both annotations for signing in.
pub fn measure_sign_in(bench: &Bench, acme: &Acme) -> Result<()> {
    let (Bench { lab, table, .. }, ingresses) = (bench, Ingresses { bench, acme });
    lab.tailnet.lab_api.set(&json!({"certificates": true}))?;
    lab.start_web("default/app", &json!({"port": PORT - 1}), &["serve"])?;
    let env = ["TAILPORT_LOG_REQUESTS", "TAILPORT_LOG_CONNECTIONS"].map(|name| json!({"name": name, "value": "true"}));
    let class = json!({"spec": {"statefulSet": {"pod": {"tailscaleContainer": {"env": env}}}}});
    lab.kube.apply("ProxyClass", "logged", class)?;
    let spec =
        json!({"type": "ingress", "proxyClass": "logged", "allowedNamespaces": {}, "allowExternalBackends": true});
    lab.kube.apply("ProxyGroup", "logged", json!({"spec": spec}))?;
    let sign_in = json!({
        "tailport.dev/proxy-group": "logged", "tailport.dev/identity-token": "true",
        "tailport.dev/identity-headers": "X-User=user:tailnet.test, X-Email=login, X-Name=name",
    });
    let cases = [("plain", json!({})), ("sign-in", sign_in)];
    let url_of = |host: &str| format!("https://{host}.tailnet.test/small");
    for (host, annotations) in &cases {
        let backend = json!({"service": {"name": "app", "port": {"number": PORT - 1}}});
        let spec = json!({"ingressClassName": "tailport", "defaultBackend": backend, "tls": [{"hosts": [host]}]});
        lab.kube.apply(
            "Ingress",
            &format!("default/{host}"),
            json!({"metadata": {"annotations": annotations}, "spec": spec}),
        )?;
        eventually("the Ingress answers", || ingresses.curl().args(["--max-time", "20", &url_of(host)]).run())?;
        eventually("the path is direct", || lab.laptop.tailscale().args(["ping", host]).run())?;
    }
    for (host, _) in cases.iter().cycle().take(2 * bench.turns(5)) {
        let row = format!("{}_requests_per_second", host.replace('-', "_"));
        table.add(&row, System::Tailport, ingresses.load_at(&url_of(host), "requests", 32, bench.seconds(4))?.0);
    }
    lab.kubectl(&[
        "delete",
        "--namespace=default",
        "ingress/plain",
        "ingress/sign-in",
        "proxygroups.tailport.dev/logged",
    ])?;
    lab.tailnet.lab_api.set(&json!({"certificates": false}))
}

fn name(system: System, number: u32) -> String {
    format!("https-{}-{number}", system.name())
}

fn url(system: System, number: u32, path: &str) -> String {
    format!("https://{}.tailnet.test{path}", name(system, number))
}

fn proxies_of(system: System) -> Result<Processes> {
    if system == System::Official { Processes::of_pods(|pod| pod.starts_with("ts-https-")) } else { system.proxies() }
}

impl Ingresses<'_> {
    /// Adds Ingresses until there are `total`, and waits until each has answered with a trusted certificate.
    fn add(&self, system: System, total: u32) -> Result<()> {
        let class = if system == System::Official { "tailscale" } else { "tailport" };
        let backend = json!({"service": {"name": "web", "port": {"number": PORT}}});
        for host in (0..total).map(|number| name(system, number)) {
            let spec = json!({"ingressClassName": class, "defaultBackend": backend, "tls": [{"hosts": [host]}]});
            self.bench.lab.kube.apply("Ingress", &format!("default/{host}"), json!({"spec": spec}))?;
        }
        (0..total).try_for_each(|number| {
            eventually_within(Duration::from_mins(5), "the Ingress answers", || {
                self.bench.lab.laptop.addresses_of(&name(system, number))?;
                self.curl().args(["--max-time", "20", &url(system, number, "/small")]).run().map(drop)
            })
        })
    }

    fn curl(&self) -> Command {
        let mut curl = self.bench.lab.command("curl");
        curl.args(["--silent", "--show-error", "--fail", "--output", "/dev/null", "--cacert", &self.acme.root]);
        curl
    }

    /// Returns the requests per second, and their 99th percentile in milliseconds.
    fn load(&self, system: System, kind: &str, clients: u32, period: Duration) -> Result<(f64, f64)> {
        self.load_at(&url(system, 0, "/small"), kind, clients, period)
    }

    fn load_at(&self, url: &str, kind: &str, clients: u32, period: Duration) -> Result<(f64, f64)> {
        let mut client = self.bench.lab.command("lab-web");
        client
            .env("SSL_CERT_FILE", &self.acme.root)
            .args([format!("-connections={clients}"), format!("-for={period:?}")]);
        let result: Value = serde_json::from_str(&client.args([kind, url]).run()?)?;
        result["perSecond"].as_f64().zip(result["p99Ms"].as_f64()).context("the client printed no result")
    }

    /// Requests for a Service with many endpoints, which are ports of one server.
    fn spread(&self) -> Result<()> {
        let Bench { lab, table, .. } = self.bench;
        let (ports, name) = (PORT + 1..PORT + ENDPOINTS, |port| format!("default/web-{port}"));
        for port in ports.clone() {
            let (labels, endpoints) =
                (json!({"kubernetes.io/service-name": "web"}), json!([{"addresses": [lab.outside_address()]}]));
            let slice = json!({"metadata": {"labels": labels}, "addressType": "IPv4", "ports": [{"port": port}], "endpoints": endpoints});
            lab.kube.apply("EndpointSlice", &name(port), slice)?;
        }
        for system in System::OPERATORS.repeat(self.bench.turns(5)) {
            table.add(
                "http_100_endpoints_per_second",
                system,
                self.load(system, "requests", 32, self.bench.seconds(4))?.0,
            );
        }
        ports.into_iter().try_for_each(|port| lab.kube.delete("EndpointSlice", &name(port)))
    }

    /// One large download and one large upload, over HTTP/2.
    fn transfer(&self, system: System) -> Result<()> {
        let (Bench { lab, table, .. }, megabytes) = (self.bench, self.bench.count(LARGE_MB));
        let (file, bytes) = (lab.sandbox.path("zeros"), u64::from(megabytes) * 1_000_000);
        File::create(&file)?.set_len(bytes)?;
        let (mut download, mut upload) = (self.curl(), self.curl());
        download.arg(url(system, 0, &format!("/zeros?{bytes}")));
        upload.arg("--upload-file").arg(file).arg(url(system, 0, "/upload"));
        for (direction, mut curl) in [("down", download), ("up", upload)] {
            stay_idle(self.bench, 10);
            let (proxies, start) = (proxies_of(system)?, Instant::now());
            let before = proxies.private_mib()?;
            let (transfer, mut peak) = (thread::spawn(move || curl.run()), before);
            while !transfer.is_finished() {
                peak = peak.max(proxies.private_mib()?);
                thread::sleep(Duration::from_millis(50));
            }
            transfer.join().map_err(|_| anyhow!("a transfer panicked"))??;
            let mbps = f64::from(megabytes) * 8.0 / start.elapsed().as_secs_f64();
            table.add(&format!("https_{direction}_mbps"), system, mbps);
            table.add(&format!("https_{direction}_peak_mib"), system, peak - before);
        }
        Ok(())
    }
}
