//! Routes for a range of ports.

use std::collections::BTreeSet;
use std::fs;
use std::io::read_to_string;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use lab::{Run, eventually};
use serde_json::json;

use crate::WORLD;
use crate::families::echo_datagram;
use crate::support::{Backend, signal};

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_stock_ftp_server_works_in_passive_mode() -> Result<()> {
    let world = WORLD.read();
    world.add_service_to_laptop("ftp", 7921)?;
    world.patch_routes(json!({"files.21": "data/ftp:7921", "files.31000-31010": "data/ftp"}))?;
    let host = eventually("the host is known", || Ok(world.laptop.addresses_of("files")?[0]))?;
    let files = tempfile::tempdir()?;
    let (settings, root) = (files.path().join("vsftpd.conf"), files.path().display());
    fs::write(files.path().join("hello"), "by FTP")?;
    let lines = format!(
        "listen=YES listen_port=7921 anonymous_enable=YES anon_root={root} anon_world_readable_only=NO ftp_username=root \
         run_as_launching_user=YES seccomp_sandbox=NO isolate=NO isolate_network=NO \
         pasv_min_port=31000 pasv_max_port=31010 pasv_address={host} "
    );
    fs::write(&settings, lines.replace(' ', "\n"))?;
    let mut server = world.command("vsftpd").arg(&settings).spawn()?;
    for mode in ["--epsv", "--disable-epsv"] {
        let arguments = ["-sS", "--max-time", "10", "--no-ftp-skip-pasv-ip", mode, &format!("ftp://{host}/hello")];
        assert_eq!(eventually("the file arrives", || world.command("curl").args(arguments).run())?, "by FTP");
    }
    assert!(world.laptop.connect("files", 31011).is_err());
    signal(server.id(), "TERM")?;
    server.wait()?;
    world.patch_routes(json!({"files.21": null, "files.31000-31010": null}))
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn all_ports_lead_to_one_pod_but_not_to_the_port_of_an_http_route() -> Result<()> {
    let world = WORLD.read();
    for pod in ["any-1", "any-2", "any-3"] {
        let script = format!("for port in 2000 2001 2002 2003 2004; do nc -ll -p $port -e echo {pod} & done; wait");
        world.run_pod(&format!("data/{pod}"), "any", &script)?;
    }
    let annotations =
        json!({"tailport.dev/expose": "true", "tailport.dev/hostname": "any", "tailport.dev/ports": "all"});
    let spec = json!({"selector": {"app": "any"}, "ports": [{"port": 2000}]});
    world.apply("Service", "data/any", json!({"metadata": {"annotations": annotations}, "spec": spec}))?;
    let answer = |port| anyhow::Ok(read_to_string(world.laptop.connect("any", port)?)?);
    eventually("one pod answers on every port", || {
        let pods = (2000..2005).cycle().take(15).map(answer).collect::<Result<BTreeSet<_>>>()?;
        ensure!(pods.len() == 1 && pods.iter().all(|pod| pod.starts_with("any-")), "{pods:?}");
        Ok(())
    })?;

    let spec = json!({"selector": {"app": "any"}, "ports": [{"port": 80, "targetPort": 2003}]});
    world.apply("Service", "data/any-web", json!({"spec": spec}))?;
    world.patch_routes(json!({"any-web.80": "data/any-web:80::HTTP"}))?;
    world.wait_for_event("data/any", &["PortsLeftClosed", "2003"])?;
    eventually("only that port is closed", || {
        ensure!(answer(2003).is_err() && answer(2004)?.starts_with("any-"));
        Ok(())
    })?;
    world.patch_routes(json!({"any-web.80": null}))?;
    world.kube.delete("Service", "data/any")
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_range_carries_udp() -> Result<()> {
    let world = WORLD.read();
    let _backend = Backend::start("media", (world.outside_address(), 7931))?;
    world.add_service_to_laptop("media", 7930)?;
    let set =
        |lines| world.kube.patch("ConfigMap", "tailport/udp-services", &json!({"data": {"media.7931-7940": lines}}));
    set(json!("data/media"))?;
    eventually("UDP passes", || echo_datagram(SocketAddr::new(world.laptop.addresses_of("media")?[0], 7931)))?;
    set(json!(null)).map(drop)
}
