//! Applies the manifests in `tests/released`, and makes the clients that use their hosts.

use std::fs;
use std::net::SocketAddr;

use anyhow::{Context, Result};
use lab::{Authority, Lab, NAMESPACE, Run, eventually, tools};
use serde_json::json;

use super::traffic::{self, Probe};

/// Which of the manifests a release and its control server can serve.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Features {
    /// TCP, UDP, egress and the Kubernetes API.
    First,
    /// Also HTTP, allow lists, Gateways and Connectors.
    Http,
    /// Also what Headscale lacks.
    Tailscale,
}

/// Clients, by a name for the output.
#[derive(Default)]
pub struct Clients {
    pub admitted: Vec<(String, Probe)>,
    /// An allow list keeps each of these out.
    pub refused: Vec<(String, Probe)>,
}

/// Sets up what the release needs before it is installed, and returns its Helm values.
pub fn prepare(lab: &Lab, features: Features) -> Result<Vec<String>> {
    let mut values = ["defaultGroup.allowExternalBackends=true", "deviceRetention=1h"].map(str::to_owned).to_vec();
    if features >= Features::Http {
        lab.install_gateway_api()?;
    }
    if features >= Features::Tailscale {
        // A replica of 0.1 never learns of an approval that is made through the API.
        lab.tailnet.lab_api.set(&json!({"certificates": true, "funnel": true, "autoApproveServices": true}))?;
        values.extend(lab.start_acme()?.helm_values());
        values.push("defaultGroup.allowFunnel=true".to_owned());
    }
    Ok(values)
}

/// Adds the hosts that the first release could not serve.
pub fn add_later_hosts(lab: &Lab, features: Features, clients: &mut Clients) -> Result<()> {
    if features >= Features::Http {
        add_http_and_routers(lab, clients)?;
    }
    if features >= Features::Tailscale {
        apply(lab, "tailscale-only.yaml")?;
        clients.admitted.extend([tcp(lab, "published", 80)?, http(lab, "https://published.tailnet.test/")?]);
        clients.admitted.push(http(lab, "https://public.tailnet.test/")?);
        clients.refused.push(tcp(lab, "published", 81)?);
    }
    Ok(())
}

fn apply(lab: &Lab, file: &str) -> Result<()> {
    let sample = fs::read_to_string(tools::repository().join("tests/released").join(file))?;
    let sample = lab.sandbox.write(file, sample.replace("http://login-server.test", &lab.tailnet.login_server))?;
    lab.command("kubectl").args(["apply", "--server-side", "--force-conflicts", "--filename", &sample]).run().map(drop)
}

pub fn add_first_hosts(lab: &Lab, clients: &mut Clients) -> Result<()> {
    traffic::start_echo_server()?;
    let (credentials, pem) = (lab.kube.get("Secret", "tailport/tailport-credentials")?, lab.sandbox.path("server.pem"));
    lab.kube.apply("Secret", "tailport/second", json!({"data": credentials["data"]}))?;
    let pem = fs::read_to_string(pem)?;
    lab.kube.apply("Secret", "tailport/certificate", json!({"stringData": {"tls.crt": pem, "tls.key": pem}}))?;
    apply(lab, "every-host.yaml")?;
    // The upgrade edits these.
    lab.kube.patch("ConfigMap", "data/routes", &json!({"data": {"team.81": "echo:7000", "team.82": "echo:7000"}}))?;
    for service in ["echo", "exposed", "balanced"] {
        let slice = json!({
            "metadata": {"labels": {"kubernetes.io/service-name": service}},
            "addressType": "IPv4",
            "ports": [{"name": "tcp", "port": 7000}, {"name": "udp", "port": 7000, "protocol": "UDP"}],
            "endpoints": [{"addresses": [lab.outside_address()]}],
        });
        lab.kube.apply("EndpointSlice", &format!("data/{service}"), slice)?;
    }

    for host in ["db", "cluster", "team", "annotated", "data-balanced", "far"] {
        clients.admitted.push(tcp(lab, host, 80)?);
    }
    clients.admitted.push(("db:53/UDP".to_owned(), Probe::Udp(address(lab, "db", 53)?)));
    let egress =
        lab.kube.get("Service", "data/laptop")?["spec"]["clusterIP"].as_str().context("no ClusterIP")?.parse()?;
    clients.admitted.push(("egress".to_owned(), Probe::Tcp(SocketAddr::new(egress, 80))));
    let kubectl = [
        format!("--kubeconfig={}", lab.sandbox.path("kubeconfig").display()),
        format!("--server=https://{}", address(lab, "kube", 443)?),
    ];
    let request = ["--tls-server-name=kubernetes.default.svc", "--request-timeout=3s", "get", "--raw=/version"];
    let arguments = kubectl.into_iter().chain(request.map(str::to_owned)).collect();
    clients.admitted.push(("kube:443".to_owned(), Probe::Kubectl(arguments)));

    let synced = r#"--for=jsonpath={.status.conditions[?(@.type=="DeviceSynced")].reason}=Synced"#;
    lab.kubectl(&["wait", synced, "tailnethost/retained", "--timeout=90s"])?;
    lab.kube.patch("ConfigMap", "tailport/tcp-services", &json!({"data": {"retained.80": null}})).map(drop)
}

fn add_http_and_routers(lab: &Lab, clients: &mut Clients) -> Result<()> {
    lab.start_web("data/web", &json!({"name": "http", "port": 8001}), &["serve"])?;
    let certificate = Authority::new(&lab.sandbox)?.secret(&["*.example.test", "*.shop.example.test"], 2100)?;
    lab.kube.apply("Secret", "data/shop-tls", certificate)?;
    apply(lab, "http-and-routers.yaml")?;
    lab.add_network("192.0.2.0/24")?;
    lab.laptop.tailscale().args(["set", "--accept-routes"]).run()?;

    clients.admitted.extend([
        tcp(lab, "vault", 80)?,
        tcp(lab, "portal", 7000)?,
        http(lab, "https://vault.example.test/")?,
        // Port 80 redirects.
        http(lab, "http://shop.example.test/")?,
        http(lab, "http://portal/")?,
        http(lab, "https://portal.example.test/")?,
        ("a subnet".to_owned(), Probe::Tcp("192.0.2.1:7000".parse()?)),
    ]);
    clients.refused.extend([
        tcp(lab, "vault", 81)?,
        http(lab, "https://shop.example.test/admin")?,
        http(lab, "https://shop.example.test/billing")?,
        http(lab, "http://portal/admin")?,
    ]);
    Ok(())
}

pub fn tcp(lab: &Lab, host: &str, port: u16) -> Result<(String, Probe)> {
    Ok((format!("{host}:{port}"), Probe::Tcp(address(lab, host, port)?)))
}

/// The first label of the URL's name is the host.
pub fn http(lab: &Lab, url: &str) -> Result<(String, Probe)> {
    let url: reqwest::Url = url.parse()?;
    let host = url.domain().and_then(|name| name.split('.').next()).context("the URL has no name")?;
    Ok((url.to_string(), Probe::http(address(lab, host, 0)?.ip(), url)?))
}

fn address(lab: &Lab, host: &str, port: u16) -> Result<SocketAddr> {
    eventually(&format!("{host} has an address"), || {
        let hosts = lab.kube.list("TailnetHost", NAMESPACE)?;
        let found = hosts.iter().find(|found| found["spec"]["hostname"] == host).context("no such host")?;
        let address = found["status"]["proxy"]["addresses"][0].as_str().with_context(|| found.to_string())?;
        Ok(SocketAddr::new(address.parse()?, port))
    })
}
