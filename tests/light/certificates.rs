//! Certificates from TLS Secrets.

use anyhow::{Result, ensure};
use base64::prelude::*;
use lab::{Authority, Run, eventually};
use serde_json::{Value, json};

use crate::support::web::{Events, path, rule};
use crate::support::{World, text};

fn ingress(name: &str, secret: Option<&str>) -> Value {
    json!({"tls": [{"hosts": [name], "secretName": secret}], "rules": [rule(Some(name), &[path("/", "web")])]})
}

/// Waits until a client that asks for `name` gets a trusted certificate that expires in this year.
fn wait_for_certificate(world: &World, authority: &Authority, host: &str, name: &str, year: i32) -> Result<()> {
    eventually(&format!("{name} has the certificate for {year}"), || {
        let mut curl = world.laptop.curl(host)?;
        let output =
            curl.args(["--verbose", "--fail", "--cacert", &authority.root, &format!("https://{name}/")]).output()?;
        let log = String::from_utf8(output.stderr)?;
        ensure!(output.status.success() && log.contains(&format!("{year} GMT")), "{log}");
        Ok(())
    })
}

#[test]
fn a_secret_is_renewed_in_place_and_a_bad_one_fails_alone() -> Result<()> {
    let world = World::light(&["defaultGroup.replicas=1", "uninstall.devices=delete"])?;
    let (authority, backend) = (Authority::new(&world.sandbox)?, world.add_web("a/web", 8000)?);
    let mut mixed_up = authority.secret(&["mixed.example.com"], 2090)?;
    mixed_up["stringData"]["tls.key"] = authority.secret(&[], 2090)?["stringData"]["tls.key"].take();
    world.apply("Secret", "a/mixed", mixed_up)?;
    world.apply("Secret", "a/expired", authority.secret(&["expired.example.com"], 2020)?)?;
    world.apply("Secret", "a/wrong", authority.secret(&["other.example.com"], 2090)?)?;
    world.apply("Secret", "a/app", authority.secret(&["app.example.com"], 2090)?)?;
    // A Secret of this name in another namespace does not count.
    world.apply("Secret", "b/missing", authority.secret(&["missing.example.com"], 2090)?)?;
    for name in ["app", "mixed", "expired", "wrong", "missing"] {
        world.apply_ingress(&format!("a/{name}"), &json!({}), ingress(&format!("{name}.example.com"), Some(name)))?;
    }
    world.apply_ingress("a/none", &json!({}), ingress("none", None))?;

    wait_for_certificate(&world, &authority, "app", "app.example.com", 2090)?;
    let location =
        ["--output", "/dev/null", "--write-out", "%{http_code} %{redirect_url}", "http://app.example.com/a?b"];
    assert_eq!(world.laptop.curl("app")?.args(location).run()?, "301 https://app.example.com/a?b");
    for (name, words) in [
        ("mixed", ["InvalidCertificate", "does not match"]),
        ("expired", ["InvalidCertificate", "expired at 2020"]),
        ("wrong", ["CertificateMismatch", "does not cover wrong.example.com"]),
        ("missing", ["InvalidCertificate", "a/missing does not exist"]),
        ("none", ["NoCertificate", "name a TLS Secret"]),
    ] {
        world.wait_for_event(&format!("a/{name}"), &words)?;
        world.wait_for_host(name, words[0])?;
    }
    world.wait_until_refused("missing", 443)?;
    let (code, doctor) = world.tailport(&["doctor", "expired"])?;
    assert!(code == 1 && doctor.to_string().contains(r#""link":"certificate""#), "{doctor}");
    let ports = &world.kube.get("Ingress", "a/expired")?["status"]["loadBalancer"]["ingress"][0]["ports"];
    assert_eq!(ports[1]["error"], "tailport.dev/InvalidCertificate");

    let events =
        Events::open(world.laptop.curl("app")?.args(["--cacert", &authority.root, "https://app.example.com/events"]))?;
    let renewed = authority.secret(&["app.example.com"], 2091)?;
    world.apply("Secret", "a/app", renewed.clone())?;
    wait_for_certificate(&world, &authority, "app", "app.example.com", 2091)?;
    world.command("curl").arg(format!("http://{backend}/release")).run()?;
    events.finish()?;

    world.kube.delete("Secret", "a/app")?;
    world.wait_for_event("a/app", &["InvalidCertificate", "last good certificate stays until 2091"])?;
    world.replace_pod("tailport-default-0")?;
    wait_for_certificate(&world, &authority, "app", "app.example.com", 2091)?;

    let key = text(&renewed["stringData"]["tls.key"]);
    let seen = json!([world.kube.list("TailnetHost", "")?, world.kube.list("Event", "")?]).to_string()
        + &world.sandbox.logs("pod-")?;
    for marker in [key.lines().nth(2).unwrap(), &BASE64_STANDARD.encode(key)[100..140], "PRIVATE KEY"] {
        assert!(!seen.contains(marker), "{marker} has leaked");
    }
    assert!(world.kube.exists("Secret", "tailport/tailport-tls-a.app")?);
    world.kube.delete("Ingress", "a/app")?;
    eventually("the copy is deleted", || {
        ensure!(!world.kube.exists("Secret", "tailport/tailport-tls-a.app")?);
        Ok(())
    })?;
    world.uninstall()?;
    assert_eq!(world.kube.get("Ingress", "a/wrong")?["status"], json!({"loadBalancer": {}}));
    assert_eq!(
        world.kube.list("Secret", "tailport")?.iter().find(|secret| text(&secret["type"]).contains("tailport")),
        None
    );
    Ok(())
}

#[test]
fn the_groups_wildcard_serves_each_tenant_only_under_its_own_name() -> Result<()> {
    let world =
        World::light(&["defaultGroup.replicas=1", "defaultGroup.tls.secretName=wildcard", "readTLSSecrets=false"])?;
    let authority = Authority::new(&world.sandbox)?;
    world.apply("Secret", "tailport/wildcard", authority.secret(&["*.example.com"], 2090)?)?;
    world.apply_group("other", json!({"replicas": 0}))?;
    world.add_web("a/web", 8000)?;
    world.add_service("a/broker")?;
    world.annotate("Service", "a/web", json!({"tailport.dev/https": "web", "tailport.dev/hostname": "app"}))?;
    world.patch_routes(json!({"admin.443": "a/web:web::https", "admin.8883": "a/broker:7000::TLS"}))?;
    world.apply_ingress("a/thief", &json!({"hostname": "thief"}), ingress("app.example.com", None))?;
    world.apply("Secret", "a/own", authority.secret(&["own.test"], 2090)?)?;
    world.apply_ingress("a/own", &json!({}), ingress("own.test", Some("own")))?;

    for (host, name) in [("app", "app.example.com"), ("admin", "admin.example.com"), ("admin", "any.example.com")] {
        wait_for_certificate(&world, &authority, host, name, 2090)?;
    }
    world.wait_for_reason("Service", "a/web", "tailport.dev/Ready", "Serving")?;
    assert_eq!(world.get("app", &["http://app.example.com/"])?.status, 301);
    world.wait_for_event("a/thief", &["CertificateMismatch", "start with thief."])?;
    eventually("the thief's host has its own name", || {
        world.get("thief", &["--insecure", "https://thief.example.com/"])
    })?;
    assert!(world.get("thief", &["--insecure", "https://app.example.com/"]).is_err());
    let borrowed = ["--insecure", "--header", "Host: app.example.com", "https://thief.example.com/"];
    assert_eq!(world.get("thief", &borrowed)?.status, 421);
    world.wait_for_event("a/own", &["InvalidCertificate", "readTLSSecrets"])?;

    // curl's gopher client sends the path as a line, and prints what comes back.
    let mut client = world.laptop.curl("admin")?;
    client.args(["--cacert", &authority.root, "--max-time", "3", "gophers://mq.example.com:8883/1ping"]);
    assert_eq!(String::from_utf8(client.output()?.stdout)?, "a/broker\nping\r\n");

    let may_read = |account: &str, secret: &str| -> Result<bool> {
        Ok(world.kube.acting_as(&format!("tailport/{account}"))?.get("Secret", secret).is_ok())
    };
    let copy = "tailport/tailport-tls-tailport.wildcard";
    assert!(may_read("tailport-default", copy)? && !may_read("tailport-other", copy)?);
    assert!(!may_read("tailport-default", "tailport/wildcard")? && !may_read("tailport-default", "a/own")?);
    assert!(world.kube.acting_as("tailport/tailport")?.list("Secret", "a").is_err());
    Ok(())
}
