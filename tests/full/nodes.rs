//! A dual-stack cluster of three nodes, in a lab of its own. The tests take turns.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Device, IpFamily, Layout, Node, Processes, Run, eventually, throughout};
use parking_lot::Mutex;
use serde_json::json;

use crate::direct::wait_for_direct_path;
use crate::families;
use crate::support::{Backend, Session, World, items, text};

const HOSTS: [&str; 4] = ["db", "cache", "queue", "search"];
/// Longer than a Lease and the start of a host together.
const PARTITION: Duration = Duration::from_secs(14);

/// The operator stays on the first node, which never fails. The user id is of the kind that OpenShift assigns.
const VALUES: [&str; 6] = [
    "defaultGroup.strictBackends=false",
    "operator.nodeSelector.kubernetes\\.io/hostname=node1",
    "operator.podSecurityContext.runAsUser=1000660000",
    "defaultGroup.drainSeconds=2",
    "defaultGroup.proxyClass=openshift",
    "operator.podLabels.team=platform",
];

static WORLD: LazyLock<Mutex<World>> = LazyLock::new(|| {
    let start = || {
        let world = World::full(Layout { nodes: 3, ip_family: IpFamily::Dual, https: true })?;
        world.apply_chart(&lab::tools::repository().join("deploy/chart"), &VALUES)?;
        let pod = json!({"securityContext": {"runAsUser": 1_000_660_000}});
        world.kube.apply("ProxyClass", "openshift", json!({"spec": {"statefulSet": {"pod": pod}}}))?;
        world.wait_for_rollout()?;
        Backend::start("data/db", (world.outside_address(), 7000))?;
        world.add_service_to_laptop("db", 7000)?;
        // A dial before that is refused, and a host would keep that condition while the operator's node is drained.
        for node in world.nodes() {
            eventually("kube-proxy forwards to the backend", || {
                node.script("iptables-save | grep 'data/db:tcp.*DNAT'")
            })?;
        }
        let lines = || HOSTS.iter().map(|host| (format!("{host}.80"), "data/db:7000")).collect();
        eventually("the main ConfigMap exists", || world.patch_routes(lines()))?;
        anyhow::Ok(world)
    };
    Mutex::new(start().unwrap())
});

/// The hosts' devices, and the times that any identity has run twice, which no failure may change.
struct Unchanged<'a> {
    world: &'a World,
    devices: Vec<Device>,
    ran_twice: Vec<String>,
}

impl<'a> Unchanged<'a> {
    fn from_now(world: &'a World) -> Result<Self> {
        world.wait_for_rollout()?;
        let devices = HOSTS.iter().map(|host| world.wait_until_serving(host)).collect::<Result<_>>()?;
        Ok(Self { world, devices, ran_twice: world.tailnet.lab_api.ran_twice()? })
    }

    fn check(&self) -> Result<()> {
        self.world.check_devices_kept(&self.devices)?;
        ensure!(self.world.tailnet.lab_api.ran_twice()? == self.ran_twice, "an identity ran twice");
        Ok(())
    }
}

fn node_of(world: &World, pod: &str) -> Result<Node> {
    let name = world.kube.get("Pod", &format!("tailport/{pod}"))?["spec"]["nodeName"].take();
    Ok(world.nodes().into_iter().find(|node| name == *node.name).unwrap())
}

/// Puts the default group's replicas on the second and third node, and returns the node that runs `db`.
fn use_workers(world: &World) -> Result<Node> {
    world.kubectl(&["cordon", "node1"])?;
    for pod in ["tailport-default-0", "tailport-default-1"] {
        if node_of(world, pod)?.name == "node1" {
            world.replace_pod(pod)?;
        }
    }
    world.kubectl(&["uncordon", "node1"])?;
    assert_ne!(node_of(world, "tailport-default-0")?.name, node_of(world, "tailport-default-1")?.name);
    world.wait_until_serving("db")?;
    node_of(world, &world.holder("db")?)
}

fn holders(world: &World) -> Result<BTreeMap<&'static str, String>> {
    HOSTS.into_iter().map(|host| Ok((host, world.holder(host)?))).collect()
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn ingress_and_egress_work_in_both_families() -> Result<()> {
    let world = WORLD.lock();
    families::check_ingress(&world)?;
    families::check_egress(&world)?;
    for pod in world.kube.list("Pod", "tailport")? {
        assert_eq!(pod["spec"]["nodeSelector"]["kubernetes.io/os"], "linux");
        assert_eq!(pod["spec"]["securityContext"]["runAsNonRoot"], true);
    }
    assert_eq!(
        world.kube.get("Pod", &format!("tailport/{}", world.leader()?))?["metadata"]["labels"]["team"],
        "platform"
    );
    Ok(())
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_node_that_is_cut_off_keeps_its_hosts_while_it_reaches_the_api_server_or_the_other_replica() -> Result<()> {
    let world = WORLD.lock();
    let node = use_workers(&world)?.name;
    let (unchanged, before) = (Unchanged::from_now(&world)?, holders(&world)?);
    let from_api_server = vec![format!("INPUT -i {node} -p tcp --dport 6443")];
    let from_replicas = vec![format!("FORWARD -i {node} -o node+"), format!("FORWARD -i node+ -o {node}")];

    let mut session = world.connect("db", 80, "data/db")?;
    for rules in [&from_replicas, &from_api_server] {
        let _partition = world.drop_packets(rules)?;
        throughout(PARTITION, "an open connection works", || session.echo())?;
        assert_eq!(holders(&world)?, before);
    }
    unchanged.check()?;

    // The control server and the laptop still reach the node, so a device that kept running would be noticed.
    let partition = world.drop_packets(&[from_api_server, from_replicas].concat())?;
    eventually("the host has moved", || {
        ensure!(world.holder("db")? != before["db"]);
        Ok(())
    })?;
    unchanged.check()?;
    drop(partition);
    world.wait_for_rollout()?;
    unchanged.check()
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn the_hosts_of_a_node_without_power_move() -> Result<()> {
    let world = WORLD.lock();
    let node = use_workers(&world)?;
    let (mut unchanged, holder) = (Unchanged::from_now(&world)?, world.holder("db")?);
    let processes = Processes::of_pods(|pod| pod == holder)?;
    world.connect("db", 80, "data/db")?;

    let failure = world.power_off(&node)?;
    eventually("the pod's processes have died", || processes.have_ended().then_some(()).ok_or(anyhow::anyhow!("no")))?;
    world.check_devices_kept(&unchanged.devices)?;
    assert!(holders(&world)?.values().all(|replica| *replica != holder));

    // The control server cannot know that the dead devices' connections have ended, and has counted them.
    unchanged.ran_twice = world.tailnet.lab_api.ran_twice()?;
    drop(failure);
    eventually("the replica has started again", || {
        let pod = world.kube.get("Pod", &format!("tailport/{holder}"))?;
        let container = &pod["status"]["containerStatuses"][0];
        ensure!(container["restartCount"] != 0 && container["ready"] == true);
        Ok(())
    })?;
    unchanged.check()
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn each_node_can_be_drained_under_traffic() -> Result<()> {
    let world = WORLD.lock();
    let (unchanged, running) = (Unchanged::from_now(&world)?, AtomicBool::new(true));
    let (lab, running) = (&*world, &running);
    let drain_each = || {
        for node in world.nodes() {
            let only_ours = "--pod-selector=app.kubernetes.io/name=tailport";
            world.kubectl(&["drain", &node.name, only_ours, "--delete-emptydir-data", "--timeout=80s"])?;
            unchanged.check()?;
            world.kubectl(&["uncordon", &node.name])?;
            world.wait_for_rollout()?;
        }
        unchanged.check()
    };
    thread::scope(|scope| {
        let client = scope.spawn(move || {
            let mut answers = 0;
            while running.load(Relaxed) {
                for host in HOSTS {
                    answers += usize::from(lab.try_connect(host, 80).and_then(|mut session| session.echo()).is_ok());
                }
                thread::sleep(Duration::from_millis(100));
            }
            answers
        });
        let outcome = drain_each();
        running.store(false, Relaxed);
        assert!(client.join().unwrap() > 0);
        outcome
    })
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn behind_nat_a_host_is_relayed_until_it_has_a_static_endpoint_or_its_nodes_network() -> Result<()> {
    let world = WORLD.lock();
    let nat = |verb: &str| {
        // A random port that the firewall leaves open would be a direct path.
        let target = "MASQUERADE --random-fully --to-ports 40000-60000";
        let rule = format!("iptables -t nat {verb} POSTROUTING -s 10.244.0.0/16 -d 10.99.0.0/24 -p udp -j {target}");
        world.nodes().iter().try_for_each(|node| node.script(&rule).map(drop))
    };
    nat("-I")?;
    // As in a cloud's firewall, only the documented ports are open.
    let closed = "-i eth0 -p udp -m multiport ! --dports 3478,31000,20000:20099";
    let _firewall = world.drop_packets(&[format!("FORWARD {closed}"), format!("INPUT {closed}")])?;
    let enforce = |level: &str| {
        let labels = json!({"pod-security.kubernetes.io/enforce": level});
        world.kube.patch("Namespace", "tailport", &json!({"metadata": {"labels": labels}}))
    };
    let use_class = |name: &str, mut spec: serde_json::Value| {
        let workers = json!({"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["node1"]});
        let terms = json!({"nodeSelectorTerms": [{"matchExpressions": [workers]}]});
        let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}});
        spec["statefulSet"] = json!({"pod": {"affinity": affinity}});
        world.kube.apply("ProxyClass", name, json!({"spec": spec}))?;
        world.apply_group("walled", json!({"drainSeconds": 0, "proxyClass": name}))
    };
    // Checks the path, moves the host to the replica on the other node, and checks again.
    let on_both_nodes = |check: &dyn Fn(&str) -> Result<()>| {
        let mut seen = Vec::new();
        for is_last in [false, true] {
            world.wait_until_serving("walled")?;
            let holder = world.holder("walled")?;
            let node = world.kube.get("Node", &node_of(&world, &holder)?.name)?;
            check(text(&node["status"]["addresses"][0]["address"]))?;
            world.connect("walled", 80, "data/db")?;
            seen.push(node["metadata"]["name"].clone());
            if !is_last {
                world.replace_pod(&holder)?;
            }
        }
        ensure!(seen[0] != seen[1]);
        Ok(())
    };

    use_class("workers", json!({}))?;
    world.annotate("ConfigMap", "tailport/tcp-services", json!({"proxy-group.tailport.dev/walled": "walled"}))?;
    world.patch_routes(json!({"walled.80": "data/db:7000"}))?;
    on_both_nodes(&|_| {
        let address = world.connect("walled", 80, "data/db")?.stream.get_ref().peer_addr()?.ip().to_string();
        let pongs = world.laptop.tailscale().args(["ping", "-c=3", "--until-direct=false", &address]).run()?;
        ensure!(pongs.matches("via DERP").count() == 3, "{pongs}");
        Ok(())
    })?;

    let node_port = json!({"ports": [{"port": 31000}], "selector": {"kubernetes.io/hostname": "node2"}});
    use_class("static", json!({"staticEndpoints": {"nodePort": node_port}}))?;
    on_both_nodes(&|_| wait_for_direct_path(&world, "walled", "10.99.2.2:31000"))?;

    enforce("privileged")?;
    use_class("on-host", json!({"hostNetwork": true}))?;
    on_both_nodes(&|_| wait_for_direct_path(&world, "walled", ":20000"))?;
    world.patch_routes(json!({"walled.80": null}))?;
    world.kubectl(&["delete", "proxygroup", "walled"])?;
    enforce("restricted")?;
    nat("-D")
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn everything_works_where_only_an_http_proxy_reaches_the_control_server_on_the_mock() -> Result<()> {
    let world = WORLD.lock();
    let proxy = format!("{}:3128", world.outside_address());
    let config = world.sandbox.write("tinyproxy.conf", "Port 3128\nListen 0.0.0.0\nLogLevel Connect\nTimeout 600\n")?;
    world.sandbox.daemon("tinyproxy", world.command("tinyproxy").args(["-d", "-c", &config]))?;

    let status = |variables: &[(&str, &str)]| world.command("tailport").arg("status").envs(variables.to_vec()).run();
    let unchanged = Unchanged::from_now(&world)?;
    // Like kubectl, the command accepts an address without a scheme.
    eventually("the command works through the proxy", || status(&[("HTTPS_PROXY", &proxy)]))?;
    assert!(world.sandbox.logs("tinyproxy")?.contains("CONNECT 10.99.0.1:6443"));
    let nothing = format!("http://{}:1", world.outside_address());
    assert!(status(&[("HTTPS_PROXY", &nothing)]).is_err());
    status(&[("HTTPS_PROXY", &nothing), ("NO_PROXY", "example.test, 10.99.0.0/24")])?;

    let environment =
        ["operator", "proxy"].map(|part| format!("{part}.env[0].name=HTTPS_PROXY,{part}.env[0].value=http://{proxy}"));
    let connections = "-p tcp -m multiport --dports 8080,3443 -m conntrack --ctstate NEW";
    let rules = ["node+", "veth+"].map(|interface| format!("INPUT -i {interface} {connections}"));
    let without_udp = ["FORWARD -i eth0 -p udp".to_owned()];
    world.install(&[&VALUES.map(str::to_owned)[..], &environment].concat())?;
    let firewall = world.drop_packets(&[&rules[..], &without_udp].concat())?;
    world.kubectl(&["delete", "pods", "--selector=app.kubernetes.io/component=operator"])?;
    world.patch_routes(json!({"proxied.80": "data/db:7000"}))?;
    world.wait_until_serving("proxied")?;
    eventually("the new host answers through the relay", || Session::open(world.laptop.connect("proxied", 80)?))?;
    drop(firewall);

    world.patch_routes(json!({"proxied.80": null}))?;
    world.install(&VALUES)?;
    // The new operator starts the proxies' rollout only once it is the leader.
    eventually("the proxies run without the variable", || {
        let pod = world.kube.get("Pod", "tailport/tailport-default-0")?;
        ensure!(items(&pod["spec"]["containers"][0]["env"]).all(|variable| variable["name"] != "HTTPS_PROXY"));
        Ok(())
    })?;
    world.wait_for_rollout()?;
    unchanged.check()
}
