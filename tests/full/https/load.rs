//! HTTPS under load: through a rollout, and with clients that stall.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use anyhow::{Context, Result, ensure};
use lab::{Acme, Run, eventually};
use serde_json::json;

use super::{LAB, add_group, add_group_with_container, add_ingress, curl, wait_for_page};
use crate::memory::check_never_killed;
use crate::support::World;
use crate::support::web::Reply;

/// It runs until its input is closed.
fn start_client(world: &World, acme: &Acme, connections: u32, kind: &str, url: &str) -> Result<Child> {
    let mut client = world.command("lab-web");
    client.env("SSL_CERT_FILE", &acme.root).args([&format!("-connections={connections}"), kind, url]);
    Ok(client.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?)
}

fn finish(client: Child) -> Result<()> {
    let output = client.wait_with_output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_rollout_fails_no_request_and_leaves_busy_hosts_spread() -> Result<()> {
    // The first of these prefers replica 0, and the second replica 1.
    const HOSTS: [&str; 2] = ["east", "north"];
    let (world, acme) = &*LAB;
    add_group(world, "rolled", &acme.directory, json!({}))?;
    world.add_web("apps/rolled", 8020)?;
    HOSTS.iter().try_for_each(|host| add_ingress(world, host, "rolled", &json!({"proxy-group": "rolled"})))?;
    let mut clients = Vec::new();
    for (host, kind) in HOSTS.into_iter().zip(["requests", "handshakes"]) {
        wait_for_page(world, acme, host)?;
        clients.push(start_client(world, acme, 2, kind, &format!("https://{host}.tailnet.test/slow"))?);
    }
    world.kubectl(&["rollout", "restart", "statefulset/tailport-rolled"])?;
    world.kubectl(&["rollout", "status", "statefulset/tailport-rolled", "--timeout=3m"])?;
    eventually("each replica has a host", || {
        HOSTS.iter().try_for_each(|host| world.wait_for_host(host, "Serving").map(drop))?;
        ensure!([world.holder(HOSTS[0])?, world.holder(HOSTS[1])?] == ["tailport-rolled-0", "tailport-rolled-1"]);
        Ok(())
    })?;
    clients.into_iter().try_for_each(finish)
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn thousands_of_stalled_streams_harm_no_other_host() -> Result<()> {
    let (world, acme) = &*LAB;
    // With so little CPU, the requests queue for longer than the replica's Lease lasts.
    let container = json!({"resources": {"limits": {"cpu": "250m", "memory": "1Gi"}}});
    add_group_with_container(world, "stalled", &acme.directory, json!({"replicas": 1, "drainSeconds": 0}), container)?;
    world.add_web("apps/zeros", 8021)?;
    for host in ["stalled", "beside"] {
        add_ingress(world, host, "zeros", &json!({"proxy-group": "stalled"}))?;
    }
    for host in ["stalled", "beside"] {
        wait_for_page(world, acme, host)?;
    }
    let mut client = start_client(world, acme, 50, "stall", "https://stalled.tailnet.test/zeros?1000000000")?;
    let mut statuses = String::new();
    BufReader::new(client.stdout.as_mut().context("no output")?).read_line(&mut statuses)?;
    let counts: serde_json::Value = serde_json::from_str(&statuses).context(statuses)?;
    let [served, refused] = ["200", "503"].map(|status| counts[status].as_u64().unwrap_or(0));
    check_never_killed(world, "tailport-stalled-0")?;
    assert!(served > 250 && served + refused == 50 * 250, "{counts}");

    let size = curl(world, acme, "beside", "/zeros?20000000")
        .args(["--output", "/dev/null", "--write-out", "%{size_download}"])
        .run()?;
    assert_eq!(size, "20000000");
    check_never_killed(world, "tailport-stalled-0")?;
    finish(client)?;
    wait_for_page(world, acme, "stalled").map(drop)
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn curl_gets_an_early_refusal_and_may_leave_its_url_unescaped() -> Result<()> {
    let (world, acme) = &*LAB;
    world.add_web("apps/lenient", 8022)?;
    add_ingress(world, "lenient", "lenient", &json!({}))?;
    add_ingress(world, "strict", "lenient", &json!({"allow": "tag:nobody"}))?;
    wait_for_page(world, acme, "lenient")?;
    eventually("the second host answers", || Reply::of(&mut curl(world, acme, "strict", "/")))?;
    let upload = format!("@{}", world.sandbox.write("upload", "u".repeat(3 << 20))?);
    for version in ["--http2", "--http1.1"] {
        let seen =
            Reply::of(curl(world, acme, "lenient", "/a`b?query=up{job=\"api\"}>0").args([version, "--globoff"]))?
                .seen()?;
        assert_eq!(seen["target"], "/a%60b?query=up{job=%22api%22}%3E0");
        for (host, status) in [("lenient", 413), ("strict", 403)].repeat(5) {
            let reply = Reply::of(curl(world, acme, host, "/too-large").args([version, "--data-binary", &upload]))?;
            assert_eq!(reply.status, status, "{version}");
        }
    }
    Ok(())
}
