//! The chart's own pods.

use std::io::ErrorKind;

use anyhow::Result;
use lab::{Run, eventually};
use serde_json::json;

use crate::WORLD;
use crate::support::{Backend, items, text};

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn pods_are_restricted_and_none_of_their_ports_is_on_the_tailnet() -> Result<()> {
    let world = WORLD.read();
    let privileged = json!({"spec": {"containers": [{"name": "a", "image": "a"}]}});
    assert!(
        world.kube.apply("Pod", "tailport/unrestricted", privileged).unwrap_err().to_string().contains("restricted")
    );
    for name in [world.leader()?, "tailport-default-0".into(), "tailport-default-1".into()] {
        let pod = world.kube.get("Pod", &format!("tailport/{name}"))?;
        let id = text(&pod["status"]["containerStatuses"][0]["containerID"]).trim_start_matches("containerd://");
        let process =
            world.on_node(&format!("ctr --namespace k8s.io tasks list | awk '$1 == \"{id}\" {{print $2}}'"))?;
        let read = |file| std::fs::read_to_string(format!("/proc/{}/{file}", process.trim()));
        assert!(read("status")?.contains("Uid:\t65532") && read("status")?.contains("CapEff:\t0000000000000000"));
        assert!(read("mounts")?.lines().any(|mount| mount.contains(" / ") && mount.contains(" ro,")));
    }

    world.run_pod("data/web", "web", "echo hello > /tmp/index.html; exec httpd -f -p 8000 -h /tmp")?;
    world.apply(
        "Service",
        "data/web",
        json!({"spec": {"selector": {"app": "web"}, "ports": [{"name": "http", "port": 80, "targetPort": 8000}]}}),
    )?;
    world.patch_routes(json!({"web.80": "web.data.svc.lab.internal:http"}))?;
    let page = eventually("a stock tool finds the host by name", || {
        world.command("busybox").args(["timeout", "3", "busybox", "wget", "-qO-", "http://web/"]).run()
    })?;
    assert_eq!(page, "hello\n");
    world.wait_until_refused("web", 8080)?;
    let holder = world.kube.get("Pod", &format!("tailport/{}", world.holder("web")?))?;
    let id = text(&holder["status"]["containerStatuses"][0]["containerID"]).trim_start_matches("containerd://");
    let sockets = world.on_node(&format!(
        "p=$(ctr --namespace k8s.io tasks list | awk '$1 == \"{id}\" {{print $2}}'); cat /proc/$p/net/tcp*"
    ))?;
    let listening: Vec<_> = sockets
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>())
        .filter(|fields| fields[3] == "0A")
        .collect();
    assert!(
        matches!(&listening[..], [only] if only[1].ends_with(":1F90")),
        "only the health port listens: {listening:?}"
    );
    Ok(())
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_deleted_pod_resets_its_clients_and_the_host_keeps_its_device() -> Result<()> {
    let world = WORLD.write();
    Backend::start("kept", (world.outside_address(), 7100))?;
    world.add_service_to_laptop("kept", 7100)?;
    world.patch_routes(json!({"kept.22": "data/kept:7100"}))?;
    let device = world.wait_until_serving("kept")?;
    let key = world.host("kept")?["spec"]["key"].clone();
    let mut session = world.connect("kept", 22, "kept")?;
    session.stream.get_ref().set_read_timeout(Some(std::time::Duration::from_mins(1)))?;

    world.replace_pod(&world.holder("kept")?)?;
    assert_eq!(session.line().unwrap_err().downcast::<std::io::Error>()?.kind(), ErrorKind::ConnectionReset);
    world.connect("kept", 22, "kept")?;
    assert_eq!(world.wait_until_serving("kept")?, device);
    assert_eq!(world.host("kept")?["spec"]["key"], key);
    for pod in world.kube.list("Pod", "tailport")? {
        assert!(items(&pod["status"]["containerStatuses"]).all(|container| container["restartCount"] == 0));
    }
    Ok(())
}
