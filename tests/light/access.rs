//! Allow lists, and the identity of tagged callers.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lab::{eventually, eventually_within};
use serde_json::{Value, json};

use crate::support::web::{Events, Reply};
use crate::support::{Session, World};

/// The manual's limit for cutting off a caller.
const CUT_OFF: Duration = Duration::from_secs(10);

fn grant(world: &World, capabilities: &Value) -> Result<()> {
    let filter = json!([
        {"SrcIPs": ["*"], "DstPorts": [{"IP": "*", "Ports": {"First": 0, "Last": 65535}}]},
        {"SrcIPs": ["*"], "CapGrant": [{"Dsts": ["0.0.0.0/0", "::/0"], "CapMap": capabilities}]},
    ]);
    world.tailnet.lab_api.set(&json!({"packetFilter": filter, "taggedPeers": true}))
}

#[test]
fn only_listed_callers_connect_and_they_lose_open_connections_with_their_grant() -> Result<()> {
    let world = World::with_mock(&["defaultGroup.replicas=1"])?;
    grant(&world, &json!({"example.com/cap/db": [{"role": "é"}], "example.com/cap/secret": [{}]}))?;
    world.add_service("data/db")?;
    world.add_web("data/web", 8000)?;
    let annotations = json!({
        "tailport.dev/allow": "cap:example.com/cap/db",
        "tailport.dev/app-capabilities": "example.com/cap/db, example.com/cap/none",
        "allow.tailport.dev/team": "tag:web",
        "allow.tailport.dev/team.2": "*@TAILNET.test",
    });
    world.annotate("ConfigMap", "tailport/tcp-services", annotations)?;
    let (db, web) = ("data/db:7000", "data/web:web::HTTP");
    world.patch_routes(json!({"db.1": db, "db.80": web, "team.1": db, "team.2": db, "team.80": web}))?;

    let robot = world.tailnet.join("robot", &["tag:web"])?;
    let seen = eventually("the robot gets through", || Reply::of(robot.curl("team")?.arg("http://team/"))?.seen())?;
    let headers =
        seen["headers"].as_object().unwrap().clone().into_iter().filter(|(name, _)| name.starts_with("Tailscale"));
    let expected = json!({
        "Tailscale-App-Capabilities": [r#"=?utf-8?q?{"example.com/cap/db":[{"role":"=C3=A9"}]}?="#],
        "Tailscale-Node-Name": ["robot.tailnet.test"],
        "Tailscale-Node-Tags": ["tag:web"],
    });
    assert_eq!(headers.collect::<Value>(), expected);
    Session::open(robot.connect("team", 1)?)?;
    assert!(robot.connect("team", 2).and_then(Session::open).is_err());
    let mut kept = world.connect("team", 2, "data/db")?;
    assert!(world.try_connect("team", 1).is_err());
    assert_eq!(world.get("team", &["http://team/"])?.status, 403);

    let mut session = world.connect("db", 1, "data/db")?;
    let mut events = Events::open(world.laptop.curl("db")?.arg("http://db/events"))?;
    let start = Instant::now();
    grant(&world, &json!({"example.com/cap/secret": [{}]}))?;
    session.expect_end()?;
    eventually_within(CUT_OFF, "the request is cut off", || {
        ensure!(!events.is_open());
        Ok(())
    })?;
    assert!(start.elapsed() < CUT_OFF);
    assert_eq!(world.get("db", &["http://db/"])?.status, 403);
    kept.echo()?;

    // A typo closes the route. It neither keeps the old list, nor falls back to a wider one or to plain TCP.
    world.annotate(
        "ConfigMap",
        "tailport/tcp-services",
        json!({"allow.tailport.dev/team.2": "*@tailnet.test, ada"}),
    )?;
    world.patch_routes(json!({"team.80": "data/web:web::HTP"}))?;
    kept.expect_end()?;
    for port in [2, 80] {
        world.wait_until_refused("team", port)?;
    }
    world.wait_for_event("tailport/tcp-services", &["team.2", "\"ada\" is not a user", "closed"])?;
    world.wait_for_event("tailport/tcp-services", &["team.80", "::HTTPS, ::HTTP and ::TLS", "closed"])?;
    Session::open(robot.connect("team", 1)?)?.echo()
}
