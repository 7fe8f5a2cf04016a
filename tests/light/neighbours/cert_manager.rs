use anyhow::{Context, Result, ensure};
use lab::{Authority, Run, eventually};
use serde_json::json;

use super::add_gateway;
use crate::support::World;
use crate::support::web::{Events, path, rule};

#[test]
#[ignore = "cargo lab neighbours"]
fn an_ingress_and_a_gateway_get_certificates_and_a_renewal_cuts_nothing() -> Result<()> {
    let world = World::with_mock(&[])?;
    world.install_gateway_api()?;
    world.install_crds_of("cert-manager", "deploy/crds")?;
    world.start_neighbour("cert-manager", &[])?;
    let (authority, backend) = (Authority::new(&world.sandbox)?, world.add_web("a/web", 8000)?);
    world.apply("Secret", "a/ca", authority.own_secret())?;
    world.apply("Issuer", "a/ca", json!({"spec": {"ca": {"secretName": "ca"}}}))?;

    let (issuer, shop, gate) = (json!({"cert-manager.io/issuer": "ca"}), "shop.example.com", "gate.example.com");
    let spec =
        json!({"tls": [{"hosts": [shop], "secretName": "shop"}], "rules": [rule(Some(shop), &[path("/", "web")])]});
    world.apply_ingress("a/shop", &issuer, spec)?;
    let tls = json!({"certificateRefs": [{"name": "gate"}]});
    add_gateway(
        &world,
        &issuer,
        &json!({"name": "https", "protocol": "HTTPS", "port": 443, "hostname": gate, "tls": tls}),
    )?;

    let mut streams = Vec::new();
    for (host, name, certificate) in [("shop", shop, "a/shop"), ("a-gate", gate, "a/gate")] {
        let url = format!("https://{name}/");
        world.wait_for_status(host, &["--cacert", &authority.root, &url], 200)?;
        world.wait_for_host(host, "Serving")?;
        streams.push(Events::open(world.laptop.curl(host)?.args([
            "--cacert",
            &authority.root,
            &format!("{url}events"),
        ]))?);
        let served = || {
            let mut curl = world.laptop.curl(host)?;
            let text = curl.args(["--fail", "--cacert", &authority.root, "--write-out", "%{certs}", &url]).run()?;
            Ok::<_, anyhow::Error>(text.split_once("BEGIN CERTIFICATE").context("no certificate")?.1.to_owned())
        };
        let first = served()?;
        // This is what `cmctl renew` writes.
        let renew =
            json!({"status": {"conditions": [{"type": "Issuing", "status": "True", "reason": "ManuallyTriggered"}]}});
        world.kube.patch("Certificate", &format!("{certificate}/status"), &renew)?;
        eventually("the new certificate is served", || {
            let now = served();
            ensure!(now.as_ref().ok() != Some(&first));
            Ok(now)
        })??;
    }
    world.command("curl").arg(format!("http://{backend}/release")).run()?;
    streams.into_iter().try_for_each(Events::finish)
}
