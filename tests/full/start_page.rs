//! Who can reach what: the start page in a real browser, and `tailport access`.

use std::fs;

use anyhow::{Result, ensure};
use base64::prelude::*;
use lab::{Browser, Run, eventually};
use serde_json::{Value, json};

use crate::WORLD;
use crate::support::web::path;
use crate::support::{Backend, World, items, text};

const TAB: &str = "\u{e004}";
const ENTER: &str = "\u{e007}";
const TITLES: &str = "[...document.querySelectorAll('li:not([hidden]) h2')].map(title => title.textContent)";

/// The tailnet's policy opens ports 80 and 5432, until this is dropped.
struct Apps<'a>(&'a World);

impl<'a> Apps<'a> {
    fn apply(world: &'a World) -> Result<Self> {
        let spec = json!({"type": "ingress", "allowedNamespaces": {}, "allowExternalBackends": true, "startPage": {"hostname": "apps"}});
        world.apply_group("portal", spec)?;
        if !world.kube.exists("Service", "office/web")? {
            world.add_web("office/web", 7950)?;
            Backend::start("db", (world.outside_address(), 7951))?;
            world.add_service_to_laptop("orders", 7951)?;
        }
        for (host, service, mut annotations) in [
            ("handbook", "web", json!({"title": "Handbook", "description": "How we work, and whom to ask"})),
            ("forge", "web", json!({"title": "Git", "description": "Code, reviews and issues"})),
            ("charts", "web", json!({"title": "Grafana", "description": "Dashboards and alerts"})),
            ("builds", "gone", json!({"title": "Builds", "description": "Continuous integration"})),
            ("unlisted", "web", json!({"listed": "false"})),
            ("payroll", "other", json!({"allow": "tag:db"})),
        ] {
            (annotations["hostname"], annotations["proxy-group"]) = (host.into(), "portal".into());
            world.apply_ingress(
                &format!("office/{host}"),
                &annotations,
                json!({"defaultBackend": path("/", service)["backend"]}),
            )?;
        }
        world.apply_team_routes("data/orders", json!({"orders.5432": "orders:7951", "orders.9187": "orders:7951"}))?;
        let annotations = json!({"tailport.dev/proxy-group": "portal", "tailport.dev/title": "Orders database", "tailport.dev/description": "PostgreSQL"});
        world.annotate("ConfigMap", "data/orders", annotations)?;
        let spec = json!({"hostname": "branch", "proxyGroup": "portal", "subnetRouter": {"advertiseRoutes": ["10.209.0.0/16"]}});
        world.kube.apply("Connector", "branch", json!({"spec": spec}))?;
        let ports = [80, 5432].map(|port| json!({"IP": "*", "Ports": {"First": port, "Last": port}}));
        world.tailnet.lab_api.set(&json!({"packetFilter": [{"SrcIPs": ["*"], "DstPorts": ports}]}))?;
        Ok(Self(world))
    }
}

impl Drop for Apps<'_> {
    fn drop(&mut self) {
        let _ = self.0.tailnet.lab_api.set(&json!({}));
    }
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn the_start_page_lists_what_the_caller_can_open_on_the_mock() -> Result<()> {
    let world = WORLD.write();
    let (_apps, browser) = (Apps::apply(&world)?, Browser::start(&world)?);
    let shows = |titles: Value, down: u8| {
        eventually("the page lists the apps", || {
            browser.send("/url", &json!({"url": "http://apps.tailnet.test/"}))?;
            let shown = browser.evaluate(&format!("[{TITLES}, document.querySelectorAll('.down').length]"))?;
            ensure!(shown == json!([titles, down]), "{shown}");
            Ok(())
        })
    };
    shows(json!(["Builds", "Git", "Grafana", "Handbook", "Orders database"]), 1)?;
    let mut colours = Vec::new();
    for (scheme, width) in [("dark", 360), ("light", 1000)] {
        browser.devtools(
            "Emulation.setEmulatedMedia",
            &json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        )?;
        let screen = json!({"width": width, "height": if width < 500 { 740 } else { 440 }, "deviceScaleFactor": 1, "mobile": width < 500});
        browser.devtools("Emulation.setDeviceMetricsOverride", &screen)?;
        assert_eq!(
            browser.evaluate("[document.documentElement.scrollWidth, performance.getEntriesByType('resource')]")?,
            json!([width, []])
        );
        colours.push(browser.evaluate("getComputedStyle(document.body).backgroundColor")?);
        // The README's picture is the light one.
        let picture = BASE64_STANDARD.decode(text(&browser.devtools("Page.captureScreenshot", &json!({}))?["data"]))?;
        fs::write(lab::tools::cache().join(format!("start-page-{scheme}.png")), picture)?;
    }
    assert_ne!(colours[0], colours[1]);

    browser.press(&format!("POSTGRES{TAB}{ENTER}"))?;
    assert_eq!(
        browser.evaluate(&format!("[{TITLES}, document.activeElement.textContent]"))?,
        json!([["Orders database"], "Copied"])
    );
    assert_eq!(browser.evaluate("getSelection().toString()")?, "orders.tailnet.test:5432");

    let title = "<img src=x onerror=alert(1)>";
    world.annotate("Ingress", "office/builds", json!({"tailport.dev/title": title}))?;
    shows(json!([title, "Git", "Grafana", "Handbook", "Orders database"]), 1)?;
    browser.press(&format!("hand{ENTER}"))?;
    eventually("the link opens", || {
        ensure!(browser.evaluate("location.href")? == "http://handbook.tailnet.test/");
        Ok(())
    })?;
    assert_eq!(world.get("apps", &["http://rebound.example/"])?.status, 404);
    Ok(())
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn access_says_what_refuses_and_shows_a_team_only_its_own_on_the_mock() -> Result<()> {
    let world = WORLD.write();
    let _apps = Apps::apply(&world)?;
    let verdicts = |report: &Value| {
        items(&report["routes"])
            .map(|row| (text(&row["address"]).to_owned(), row["verdict"].clone()))
            .collect::<Value>()
    };
    for (host, code, expected) in [
        ("forge", 0, json!({"http://forge.tailnet.test/": "Allowed"})),
        ("branch", 0, json!({"10.209.0.0/16": "Allowed"})),
        ("payroll", 1, json!({"http://payroll.tailnet.test/": "RefusedByAllowList"})),
        ("orders", 1, json!({"orders.tailnet.test:5432": "Allowed", "orders.tailnet.test:9187": "RefusedByPolicy"})),
    ] {
        eventually("access has the verdicts", || {
            let (exit, report) = world.tailport(&["access", host, "--from", " Laptop"])?;
            ensure!((exit, verdicts(&report)) == (code, expected.clone()), "{report}");
            Ok(())
        })?;
    }
    let (_, diagnosis) = world.tailport(&["doctor", "payroll", "--from", "laptop"])?;
    assert!(
        items(&diagnosis["findings"])
            .any(|one| one["link"] == "access" && text(&one["message"]).contains("allow list refuses")),
        "{diagnosis}"
    );
    world.wait_for_event("data/orders", &["NoPeerAllowed", "9187"])?;

    let kubectl = |arguments: &str| world.command("kubectl").arg("--namespace=data").args(arguments.split(' ')).run();
    kubectl("create serviceaccount member")?;
    kubectl("create role member --verb=list --resource=configmaps,services")?;
    kubectl("create rolebinding member --role=member --serviceaccount=data:member")?;
    let mut config: Value = serde_json::from_str(&kubectl("config view --raw --minify --output=json")?)?;
    config["users"][0]["user"] = json!({"token": kubectl("create token member")?.trim()});
    let config = world.sandbox.write("member.kubeconfig", config.to_string())?;
    let (_, report) = world.tailport(&["access", "-n", "data", "--kubeconfig", &config])?;
    assert_eq!(verdicts(&report)["orders.tailnet.test:5432"], "Allowed");
    assert!(items(&report["routes"]).all(|row| text(&row["source"]).contains(" data/")), "{report}");
    assert!(world.tailport(&["access", "-n", "office", "--kubeconfig", &config]).is_err());

    // A replica answers nobody but the operator and its group.
    let pod = world.kube.get("Pod", "tailport/tailport-portal-0")?;
    let url = format!("http://{}:8080/access", text(&pod["status"]["podIP"]));
    let reply = world.on_node(&format!(
        "busybox wget -O- --header 'Content-Type: application/json' --post-data '{{\"from\":[]}}' {url}"
    ));
    assert!(reply.unwrap_err().to_string().contains("401"));
    Ok(())
}
