//! ProxyClasses, the status of groups, and the parts of egress and DNS that need no traffic.

use anyhow::{Result, ensure};
use lab::eventually;
use serde_json::{Value, json};

use crate::support::{World, items, signal, text};

#[test]
fn a_proxy_class_configures_the_pods_and_an_invalid_one_leaves_them_running() -> Result<()> {
    let world = World::light(&[])?;
    let running =
        || Ok::<_, anyhow::Error>(world.kube.get("Pod", "tailport/tailport-default-0")?["metadata"]["uid"].clone());
    let first = running()?;
    world.install(&["defaultProxyClass=tuned"])?;
    assert!(world.wait_for_reason("ProxyGroup", "default", "Ready", "ProxyClassNotFound")?.contains("tuned"));
    let bad = json!({"spec": {"statefulSet": {"pod": {"labels": {"team": "not a value"}}}}});
    world.kube.apply("ProxyClass", "tuned", bad)?;
    world.wait_for_reason("ProxyClass", "tuned", "Ready", "Invalid")?;
    assert!(
        world.wait_for_reason("ProxyGroup", "default", "Ready", "ProxyClassInvalid")?.contains("not a label value")
    );
    world.wait_for_reason("ProxyGroup", "default", "Available", "Available")?;
    assert_eq!(running()?, first);

    let term = json!({"matchExpressions": [{"key": "a", "operator": "Exists"}]});
    let mut scheduling = json!({
        "nodeSelector": {"pool": "edge"}, "tolerations": [{"key": "edge", "operator": "Exists"}],
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}},
        "topologySpreadConstraints": [{"maxSkew": 2, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}],
        "priorityClassName": "system-cluster-critical", "imagePullSecrets": [{"name": "pull"}],
        "dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.1"]},
    });
    let container =
        json!({"image": "localhost/other:1", "imagePullPolicy": "Never", "resources": {"limits": {"memory": "1Gi"}}});
    let mut pod = scheduling.clone();
    (pod["labels"], pod["annotations"]) = (json!({"team": "data"}), json!({"example.com/note": "x"}));
    (pod["securityContext"], pod["tailscaleInitContainer"]) = (json!({"runAsUser": 1000}), json!({"image": "x"}));
    pod["tailscaleContainer"] = container.clone();
    pod["tailscaleContainer"]["env"] =
        json!([{"name": "TAILPORT_KEEPALIVE", "value": "9s"}, {"name": "TS_USERSPACE", "value": "false"}]);
    pod["tailscaleContainer"]["securityContext"] = json!({"runAsGroup": 7});
    let spec = json!({"statefulSet": {"labels": {"cost": "db"}, "pod": pod}, "metrics": {"enable": true}});
    world.kube.apply("ProxyClass", "tuned", json!({"spec": spec}))?;
    world
        .wait_for_event("tuned", &["Warning FieldsIgnored", "remove them: tailscaleInitContainer, env TS_USERSPACE"])?;
    world.wait_for_reason("ProxyGroup", "default", "Ready", "Available")?;

    let set = world.kube.get("StatefulSet", "tailport/tailport-default")?;
    let (metadata, spec) = (&set["spec"]["template"]["metadata"], &set["spec"]["template"]["spec"]);
    scheduling["nodeSelector"]["kubernetes.io/os"] = "linux".into();
    for (wanted, live) in [(&scheduling, spec), (&container, &spec["containers"][0])] {
        for (field, value) in wanted.as_object().unwrap() {
            assert_eq!(&live[field], value, "{field}");
        }
    }
    assert_eq!(
        [&set["metadata"]["labels"]["cost"], &metadata["labels"]["team"], &metadata["annotations"]["example.com/note"]],
        ["db", "data", "x"]
    );
    assert_eq!(
        (&spec["securityContext"]["runAsUser"], &spec["securityContext"]["runAsNonRoot"]),
        (&json!(1000), &json!(true))
    );
    assert_eq!(spec["containers"][0]["securityContext"]["runAsGroup"], 7);
    let keepalive: Vec<_> =
        items(&spec["containers"][0]["env"]).filter(|variable| variable["name"] == "TAILPORT_KEEPALIVE").collect();
    assert_eq!(keepalive, [&json!({"name": "TAILPORT_KEEPALIVE", "value": "9s"})]);

    world.kube.apply("ProxyClass", "tuned", json!({"spec": {"statefulSet": {"labels": {"cost": "db"}}}}))?;
    eventually("a field that is removed from the class is removed from the pods", || {
        let set = world.kube.get("StatefulSet", "tailport/tailport-default")?;
        ensure!(set["spec"]["template"]["spec"]["nodeSelector"] == json!({"kubernetes.io/os": "linux"}));
        Ok(())
    })
}

#[test]
fn groups_own_their_hosts_and_the_schema_rejects_invalid_groups() -> Result<()> {
    let world = World::light(&["deviceRetention=5s"])?;
    world.add_service("data/db")?;
    world.apply_group("out", json!({"type": "egress", "replicas": 3, "hostnamePrefix": "exit"}))?;
    world.wait_for_reason("ProxyGroup", "out", "Ready", "Available")?;
    let devices = world.kube.get("ProxyGroup", "out")?["status"]["devices"].clone();
    assert_eq!(
        devices[2],
        json!({"hostname": "exit-2.tailnet.test", "tailnetIPs": world.wait_until_serving("exit-2")?.addresses})
    );
    assert_eq!(world.holder("exit-2")?, "tailport-out-2");

    world.annotate("ConfigMap", "tailport/tcp-services", json!({"proxy-group.tailport.dev/db": "out"}))?;
    world.patch_routes(json!({"exit-7.80": "data/db:7000", "db.80": "data/db:7000"}))?;
    world.wait_for_event("tailport/tcp-services", &["exit-7", "reserved for ProxyGroup out"])?;
    world.wait_for_event("tailport/tcp-services", &["db.80", "not of type ingress"])?;
    world.kubectl(&["scale", "proxygroup", "out", "--replicas=1"])?;
    assert!(world.wait_for_host("exit-2", "Unclaimed")?.contains("will be deleted at"));
    world.wait_until_gone("exit-2")?;
    world.wait_until_gone("exit-1")?;
    assert_eq!(world.device_names()?, ["exit-0"]);

    world.kube.apply("ProxyGroup", "api", json!({"spec": {"type": "kube-apiserver"}}))?;
    assert!(
        world.wait_for_reason("ProxyGroup", "api", "Ready", "ImpersonationNotAllowed")?.contains("allowImpersonation")
    );
    assert!(
        !world.kube.exists("StatefulSet", "tailport/tailport-api")?
            && !world.kubectl(&["get", "clusterroles"])?.contains("impersonator")
    );
    world.kube.patch("ProxyGroup", "api", &json!({"spec": {"replicas": 1, "kubeAPIServer": {"mode": "noauth"}}}))?;
    eventually("it says that there is no certificate", || {
        ensure!(world.wait_for_host("api", "NoCertificate")?.contains("certificateSecret"));
        Ok(())
    })?;
    world.kube.patch("ProxyGroup", "api", &json!({"spec": {"kubeAPIServer": {"mode": "auth"}}}))?;
    world.wait_for_reason("ProxyGroup", "api", "Ready", "ImpersonationNotAllowed")?;
    world.kube.acting_as("tailport/tailport-api")?.get("Secret", "tailport/tailport-id-api")?;
    let metrics = world.http_get(&world.leader()?, "/metrics")?;
    for kind in ["ingress", "egress", "kube-apiserver"] {
        assert!(metrics.contains(&format!("tailport_proxy_groups{{type=\"{kind}\"}} 1")), "{metrics}");
    }

    for (spec, refusal) in [
        (json!({"type": "ingress"}), "type cannot change"),
        (json!({"hostnamePrefix": "p".repeat(62)}), "63 characters"),
        (json!({"hostnamePrefix": "p".repeat(61), "replicas": 11}), "63 characters"),
        (json!({"kubeAPIServer": {}}), "only for a group of type kube-apiserver"),
    ] {
        assert!(
            world.kube.patch("ProxyGroup", "out", &json!({"spec": spec})).unwrap_err().to_string().contains(refusal),
            "{refusal}"
        );
    }
    Ok(())
}

fn add_node(world: &World, name: &str, labels: Value, addresses: Value) -> Result<Value> {
    world.kube.apply("Node", name, json!({"metadata": Value::from_iter([("labels", labels)])}))?;
    world.kube.patch(
        "Node",
        &format!("{name}/status"),
        &json!({"status": Value::from_iter([("addresses", addresses)])}),
    )
}

fn egress(target: &str) -> Value {
    json!({"metadata": {"annotations": {"tailport.dev/tailnet-target": target}}, "spec": {"ports": [{"port": 80}]}})
}

#[test]
fn records_and_edge_services_follow_nodes_and_trusted_services() -> Result<()> {
    let world = World::with_mock(&[
        "edgeNodes.enabled=true",
        "dns.trustedNamespaces={apps}",
        "dns.configMap=kube-system/names",
    ])?;
    world.apply_group("out", json!({"type": "egress", "replicas": 1, "allowedNamespaces": {"matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["banned"]}]}}))?;
    let (inside, outside) =
        (json!({"type": "InternalIP", "address": "192.0.2.1"}), json!({"type": "ExternalIP", "address": "192.0.2.2"}));
    add_node(&world, "both", json!({}), json!([outside, inside]))?;
    add_node(&world, "public", json!({}), json!([outside]))?;
    add_node(&world, "edge-1", json!({"tailport.dev/edge": "true"}), json!([inside]))?;
    let address = |service: Value| text(&service["spec"]["clusterIP"]).to_owned();
    world.apply("Service", "apps/older", egress("laptop"))?;
    let db = address(world.apply("Service", "tailport/db", egress(" LAPTOP\n"))?);
    let _devices = [world.tailnet.join("web", &[])?, world.tailnet.join("bank", &[])?];
    let web = address(world.apply("Service", "apps/web", egress("web.tailnet.test."))?);
    world.apply("Service", "apps/git", egress("git.corp.example"))?;
    world.apply("Service", "untrusted/bank", egress("bank"))?;
    world.apply("Service", "banned/db", egress("db"))?;
    world.apply("Service", "apps/bad", egress("a b"))?;
    let edge =
        eventually("the edge node has a Service", || world.kube.get("Service", "tailport/node-edge-1")).map(address)?;

    let wait_for_records = |wanted: &str| {
        eventually("the records are right", || {
            let data = &world.kube.get("ConfigMap", "kube-system/names")?["data"];
            ensure!(data["hosts"] == wanted, "{data}");
            Ok(data.clone())
        })
    };
    let laptop = format!("{db} laptop\n{db} laptop.tailnet.test");
    let wanted = format!("192.0.2.1 both\n{edge} edge-1\n{laptop}\n192.0.2.2 public\n{web} web.tailnet.test\n");
    world.wait_for_reason("Service", "apps/git", "tailport.dev/Ready", "TargetUnreachable")?;
    wait_for_records(&wanted)?;
    world.wait_for_event("apps/older", &["RecordTaken", "Service tailport/db"])?;
    world.wait_for_reason("Service", "banned/db", "tailport.dev/Ready", "NotAllowed")?;
    world.wait_for_reason("Service", "apps/bad", "tailport.dev/Ready", "InvalidAnnotation")?;
    world.wait_for_reason("Service", "untrusted/bank", "tailport.dev/Ready", "Serving")?;
    world.kube.patch("ConfigMap", "kube-system/names", &json!({"data": {"hosts": "tampered", "theirs": "kept"}}))?;
    assert_eq!(wait_for_records(&wanted)?["theirs"], "kept");
    world.kube.delete("ConfigMap", "kube-system/names")?;
    wait_for_records(&wanted)?;

    // An EndpointSlice cannot have the loopback address of a light lab's pod.
    world.pods()?.set_restarts(false);
    signal(world.pods()?.process("tailport-out-0")?, "KILL")?;
    let wait_for_ports = |wanted: &[&str]| {
        eventually("the ports are right", || {
            let service = world.kube.get("Service", "tailport/node-edge-1")?;
            let ports: Vec<_> = items(&service["spec"]["ports"])
                .map(|port| format!("{} {}", text(&port["name"]), port["targetPort"]))
                .collect();
            ensure!(ports == wanted, "{ports:?}");
            Ok(())
        })
    };
    wait_for_ports(&["dnat-10250 10250"])?;
    world.kubectl(&[
        "patch",
        "service",
        "node-edge-1",
        "-p",
        r#"{"spec": {"ports": [{"name": "ssh", "port": 22}]}}"#,
    ])?;
    let set_ports =
        |ports: &str| world.kube.patch("ConfigMap", "tailport/tailport-edge-ports", &json!({"data": {"ports": ports}}));
    set_ports("9100:19100, 10250:1, 0, 22")?;
    wait_for_ports(&["ssh 22", "dnat-10250 1", "dnat-9100 19100"])?;
    world.wait_for_event("tailport/tailport-edge-ports", &["Warning", r#""0" is skipped"#])?;
    set_ports("9100")?;
    wait_for_ports(&["ssh 22", "dnat-9100 9100"])?;

    // Port assignments survive an operator restart, and a pass over unchanged objects writes nothing.
    let assignments = || Ok::<_, anyhow::Error>(world.kube.get("ProxyGroup", "out")?["status"]["egressRoutes"].clone());
    eventually("the slice has the last port", || {
        ensure!(items(&world.kube.get("EndpointSlice", "tailport/node-edge-1.tailport")?["ports"]).count() == 2);
        ensure!(items(&assignments()?).any(|route| route["targetPort"] == 9100));
        Ok(())
    })?;
    world.scale_operator(0)?;
    let (before, since) = (assignments()?, world.tailnet.lab_api.journal()?.len());
    world.kube.patch("Node", "public", &json!({"metadata": {"labels": {"changed": "yes"}}}))?;
    world.scale_operator(1)?;
    world.kube.delete("Node", "public")?;
    wait_for_records(&wanted.replace("192.0.2.2 public\n", ""))?;
    assert_eq!(assignments()?, before);
    let calls = world.tailnet.lab_api.journal()?.split_off(since);
    let rewritten: Vec<_> = calls
        .iter()
        .filter(|call| {
            !call.line.starts_with("GET")
                && ["/endpointslices", "/services"].iter().any(|kind| call.line.contains(kind))
        })
        .collect();
    assert!(rewritten.is_empty(), "{rewritten:#?}");

    world.kube.patch("Node", "edge-1", &json!({"metadata": {"labels": null}}))?;
    wait_for_records(&format!("192.0.2.1 both\n192.0.2.1 edge-1\n{laptop}\n{web} web.tailnet.test\n"))?;
    eventually("its Service is gone", || {
        ensure!(!world.kube.exists("Service", "tailport/node-edge-1")?);
        Ok(())
    })?;
    world.uninstall()?;
    assert_eq!(world.kube.list("EndpointSlice", "")?, Vec::<Value>::new());
    Ok(())
}
