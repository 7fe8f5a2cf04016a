//! Exposing from the Service itself, and the mirror.

use anyhow::{Result, ensure};
use lab::eventually;
use serde_json::{Value, json};

use crate::support::{World, condition, items};

const READY: &str = "tailport.dev/Ready";

fn annotated(annotations: Value) -> Value {
    json!({"metadata": Value::from_iter([("annotations", annotations)]), "spec": {"ports": [{"name": "main", "port": 7000}]}})
}

fn ingress(world: &World, service: &str) -> Result<Value> {
    Ok(world.kube.get("Service", service)?["status"]["loadBalancer"]["ingress"].clone())
}

#[test]
fn a_service_keeps_its_device_from_annotation_to_load_balancer_and_group() -> Result<()> {
    let world = World::light(&["deviceRetention=5s"])?;
    world.add_service_with("data/db", annotated(json!({"tailport.dev/expose": " True "})))?;
    let written = world.kube.get("Service", "data/db")?;
    world.connect("data-db", 7000, "data/db")?;
    let device = world.wait_until_serving("data-db")?;
    assert!(world.wait_for_reason("Service", "data/db", READY, "Serving")?.contains("data-db.tailnet.test (100.64."));
    let exposed = world.kube.get("Service", "data/db")?;
    for part in ["/spec", "/metadata/labels", "/metadata/annotations", "/metadata/finalizers"] {
        assert_eq!(exposed.pointer(part), written.pointer(part));
    }

    let spec = json!({"type": "LoadBalancer", "loadBalancerClass": "tailport.dev/tailnet"});
    world.kube.patch("Service", "data/db", &json!({"metadata": {"annotations": null}, "spec": spec}))?;
    world.wait_for_event("data/db", &["Normal NodePortsReleased"])?;
    let node_port = || anyhow::Ok(world.kube.get("Service", "data/db")?["spec"]["ports"][0]["nodePort"].as_u64());
    assert_eq!(node_port()?, None);
    assert!(!world.events("data/db")?.concat().contains("NodePortsOpen"));
    // A tool that wants them sets the field back, and the operator gives way.
    world.kube.patch("Service", "data/db", &json!({"spec": {"allocateLoadBalancerNodePorts": true}}))?;
    world.wait_for_event("data/db", &["Warning NodePortsOpen", "allocateLoadBalancerNodePorts"])?;
    assert!(node_port()?.is_some());
    let addresses = device.addresses.iter().map(|ip| json!({"ip": ip, "ipMode": "Proxy"}));
    let expected: Value = [json!({"hostname": "data-db.tailnet.test"})].into_iter().chain(addresses).collect();
    let has_ingress = |wanted: &Value| {
        eventually("the load balancer's status follows", || {
            ensure!(ingress(&world, "data/db")? == *wanted, "it is {}", ingress(&world, "data/db")?);
            Ok(())
        })
    };
    has_ingress(&expected)?;
    world.annotate("Service", "data/db", json!({"tailport.dev/ip-mode": " vip"}))?;
    has_ingress(&serde_json::from_str(&expected.to_string().replace("Proxy", "VIP"))?)?;
    world.annotate("Service", "data/db", json!({"tailport.dev/ip-mode": "virtual"}))?;
    world.wait_for_event("data/db", &["Warning IgnoredOption", "write VIP or Proxy"])?;
    has_ingress(&expected)?;

    let laptop = world.tailnet.device("laptop")?.addresses[0];
    let mut session = world.connect("data-db", 7000, "data/db")?;
    world.kube.patch("Service", "data/db", &json!({"spec": {"loadBalancerSourceRanges": ["100.100.0.0/16"]}}))?;
    session.expect_end()?;
    assert!(world.try_connect("data-db", 7000).is_err());
    world.kube.patch("Service", "data/db", &json!({"spec": {"loadBalancerSourceRanges": [format!("{laptop}/32")]}}))?;
    world.connect("data-db", 7000, "data/db")?;

    world.apply_group("other", json!({"replicas": 0, "allowedNamespaces": {}}))?;
    world.annotate("Service", "data/db", json!({"tailport.dev/proxy-group": "other"}))?;
    world.wait_for_reason("Service", "data/db", READY, "NoReplica")?;
    assert_eq!(ingress(&world, "data/db")?, expected);
    world.kubectl(&["scale", "proxygroup", "other", "--replicas=1"])?;
    world.connect("data-db", 7000, "data/db")?;
    assert_eq!(world.tailnet.devices()?[1..], [device]);

    // tailport has no finalizer that blocks the deletion of a namespace.
    world.scale_operator(0)?;
    world.kubectl(&["delete", "namespace", "data", "--timeout=60s"])?;
    world.scale_operator(1)?;
    world.wait_until_gone("data-db")
}

#[test]
fn annotations_are_parsed_strictly_and_foreign_annotations_are_ignored() -> Result<()> {
    let world = World::light(&["compat.tunack=true"])?;
    let mut official = annotated(json!({"tailscale.com/expose": "true", "tailscale.com/hostname": "theirs"}));
    official["spec"]["type"] = "LoadBalancer".into();
    official["spec"]["loadBalancerClass"] = "tailscale".into();
    let official = world.apply("Service", "data/official", official)?;
    world.add_service_with(
        "data/port",
        annotated(json!({"tailport.dev/tcp-service-81": "main", "tailport.dev/udp-service-81": "7000"})),
    )?;
    world.add_service_with("old/tunack", annotated(json!({"tunack.dahus.io/tcp-service-82": "7000"})))?;
    world.add_service_with("data/typo", annotated(json!({"tailport.dev/exposed": "true"})))?;
    world.add_service_with("data/yes", annotated(json!({"tailport.dev/expose": "yes"})))?;
    let mut mixed = annotated(json!({"tailport.dev/expose": "true", "tailport.dev/hostname": "Mixed"}));
    mixed["spec"]["ports"] = json!([{"name": "a", "port": 7000}, {"name": "b", "port": 9, "protocol": "SCTP"}]);
    world.add_service_with("data/mixed", mixed)?;

    world.connect("cluster", 81, "data/port")?;
    world.connect("cluster", 82, "old/tunack")?;
    let mut session = world.connect("mixed", 7000, "data/mixed")?;
    world.wait_for_event("data/port", &["udp-service-81", "has port 7000 only for TCP"])?;
    world.wait_for_event("data/typo", &["Warning", "did you mean tailport.dev/expose?"])?;
    assert!(
        world
            .wait_for_reason("Service", "data/yes", READY, "InvalidAnnotation")?
            .contains(r#""yes" is neither true nor false"#)
    );
    assert!(world.wait_for_reason("Service", "data/mixed", READY, "Degraded")?.contains("port 9/SCTP"));
    assert_eq!(world.device_names()?, ["cluster", "mixed"]);
    assert_eq!(world.kube.get("Service", "data/official")?, official);

    world.annotate("Service", "data/mixed", json!({"tailport.dev/hostname": "not.a.label"}))?;
    world.wait_for_event("data/mixed", &["not a DNS label", "last good route stays"])?;
    world.wait_for_host("mixed", "Degraded")?;
    session.echo()?;
    world.annotate("Service", "data/mixed", json!({"tailport.dev/expose": "false"}))?;
    session.expect_end()?;
    world.annotate("Service", "data/typo", json!({"tailport.dev/exposed": null}))?;
    eventually("the condition goes with the annotation", || {
        ensure!(condition(&world.kube.get("Service", "data/typo")?, READY).is_null());
        Ok(())
    })
}

#[test]
fn a_tenant_cannot_take_another_tenants_host_or_exceed_the_groups_permissions() -> Result<()> {
    let world = World::light(&["deviceRetention=4s", "defaultGroup.allowedTags={tag:web}"])?;
    world.apply_group("private", json!({"replicas": 0}))?;
    world.add_service_with("b/db", annotated(json!({})))?;
    world.add_service_with(
        "a/db",
        annotated(
            json!({"tailport.dev/expose": "true", "tailport.dev/hostname": "db", "tailport.dev/tcp-service-1": "7000"}),
        ),
    )?;
    let first = world.wait_until_serving("db")?;

    // Service b/db is older, but still cannot take a host that is being served.
    world.annotate("Service", "b/db", json!({"tailport.dev/hostname": "db", "tailport.dev/tcp-service-1": "7000", "tailport.dev/tcp-service-2": "7000"}))?;
    for port in ["tcp-service-1", "tcp-service-2"] {
        world.wait_for_event("b/db", &["Warning HostTaken", port, "belongs to Service a/db"])?;
    }
    world.connect("db", 1, "a/db")?;
    world.wait_until_refused("db", 2)?;
    for (name, annotation, value, field) in
        [("group", "proxy-group", "private", "allowedNamespaces"), ("tag", "tags", "tag:db", "allowedTags")]
    {
        world.add_service_with(
            &format!("b/{name}"),
            annotated(json!({"tailport.dev/expose": "true", format!("tailport.dev/{annotation}"): value})),
        )?;
        world.wait_for_event(&format!("b/{name}"), &["Warning NotAllowed", field])?;
    }
    world.apply("Service", "b/anywhere", annotated(json!({"tailport.dev/expose": "true"})))?;
    world.wait_for_event("b/anywhere", &["Warning NotAllowed", "allowExternalBackends"])?;
    world.annotate("Service", "b/tag", json!({"tailport.dev/tags": "tag:web"}))?;
    assert_eq!(world.wait_until_serving("b-tag")?.tags, ["tag:web"]);

    world.kube.delete("Service", "a/db")?;
    world.wait_for_event("b/db", &["kept for namespace a until its retention ends"])?;
    world.connect("db", 2, "b/db")?;
    assert_ne!(world.wait_until_serving("db")?.id, first.id);
    assert_eq!(world.device_names()?, ["b-tag", "db"]);
    Ok(())
}

fn wait_for_lines(world: &World, config_map: &str, wanted: &Value) -> Result<()> {
    eventually(&format!("{config_map} has {wanted}"), || {
        let lines = &world.kube.get("ConfigMap", config_map)?["data"];
        ensure!(lines == wanted, "it has {lines}");
        Ok(())
    })
}

#[test]
fn the_mirror_changes_only_its_own_lines() -> Result<()> {
    let world = World::with_mock(&["mirror.tcp=default/nginx"])?;
    let annotations = json!({"tailport.dev/tcp-service-1": "7000", "tailport.dev/tcp-service-2": "main", "tailport.dev/tcp-service-3": "7000"});
    world.add_service_with("data/db", annotated(annotations))?;
    world.add_service_with("data/web", annotated(json!({"tailport.dev/tcp-service-4": "7000"})))?;
    world.wait_for_event("data/db", &["NotMirrored", "default/nginx does not exist", "mirror.create"])?;

    world.tailnet.lab_api.inject(&json!([{"match": "PUT .*/configmaps/nginx", "status": 409, "times": 3}]))?;
    world.apply(
        "ConfigMap",
        "default/nginx",
        json!({"data": {"1": "data/db:7000", "3": "theirs/x:1", "9": "theirs/y:1"}}),
    )?;
    let mut wanted =
        json!({"1": "data/db:7000", "2": "data/db:main", "3": "theirs/x:1", "4": "data/web:7000", "9": "theirs/y:1"});
    wait_for_lines(&world, "default/nginx", &wanted)?;
    world.wait_for_event("data/db", &["NotMirrored", "tcp-service-3", "already points at theirs/x:1"])?;

    world.scale_operator(0)?;
    world.annotate(
        "Service",
        "data/db",
        json!({"tailport.dev/tcp-service-1": null, "tailport.dev/tcp-service-2": "7000"}),
    )?;
    world.kube.delete("Service", "data/web")?;
    world.scale_operator(1)?;
    wanted = json!({"2": "data/db:7000", "3": "theirs/x:1", "9": "theirs/y:1"});
    wait_for_lines(&world, "default/nginx", &wanted)?;

    // The mirror no longer owns a line that someone else has edited.
    world.kube.patch("ConfigMap", "default/nginx", &json!({"data": {"2": "theirs/z:1"}}))?;
    world.wait_for_event("data/db", &["NotMirrored", "already points at theirs/z:1"])?;
    world.kube.delete("Service", "data/db")?;
    world.add_service_with("data/last", annotated(json!({"tailport.dev/tcp-service-5": "7000"})))?;
    wait_for_lines(
        &world,
        "default/nginx",
        &json!({"2": "theirs/z:1", "3": "theirs/x:1", "5": "data/last:7000", "9": "theirs/y:1"}),
    )
}

#[test]
fn a_mirror_that_is_the_main_config_map_does_not_feed_back() -> Result<()> {
    let world =
        World::light(&["mirror.tcp=tailport/tcp-services", "defaultGroup.allowedNamespaces.matchLabels.trusted=yes"])?;
    world.add_service_with("data/db", annotated(json!({"tailport.dev/tcp-service-1": "7000"})))?;
    wait_for_lines(&world, "tailport/tcp-services", &json!({"1": "data/db:7000"}))?;
    world.patch_routes(json!({"2": "data/db:7000"}))?;
    world.connect("cluster", 2, "data/db")?;
    world.wait_until_refused("cluster", 1)?;

    world.kube.patch("Namespace", "data", &json!({"metadata": {"labels": {"trusted": "yes"}}}))?;
    world.connect("cluster", 1, "data/db")?;
    assert_eq!(world.host("cluster")?["spec"]["routes"][0]["source"], "Service data/db");
    world.annotate("Service", "data/db", json!({"tailport.dev/tcp-service-1": null}))?;
    wait_for_lines(&world, "tailport/tcp-services", &json!({"2": "data/db:7000"}))?;
    world.wait_until_refused("cluster", 1)
}

#[test]
fn with_watched_namespaces_nothing_else_can_be_read() -> Result<()> {
    let world = World::with_mock(&["watchNamespaces={default}", "tcpServicesConfigMap=kube-public/routes"])?;
    world.add_service_with("default/db", annotated(json!({"tailport.dev/expose": "true"})))?;
    world.add_service_with("unseen/db", annotated(json!({"tailport.dev/expose": "true"})))?;
    world.apply(
        "ConfigMap",
        "kube-public/routes",
        json!({"data": {"db.1": "default/db:7000", "db.2": "unseen/db:7000"}}),
    )?;
    world.connect("db", 1, "default/db")?;
    world.wait_for_reason("Service", "default/db", READY, "Serving")?;
    world.wait_for_event("kube-public/routes", &["db.2", "add unseen to the Helm value watchNamespaces"])?;
    assert_eq!(world.device_names()?, ["db", "default-db"]);

    let operator = world.kube.acting_as("tailport/tailport")?;
    for (kind, namespace) in
        [("Service", ""), ("ConfigMap", ""), ("Service", "unseen"), ("ConfigMap", "kube-public"), ("Secret", "unseen")]
    {
        assert!(operator.list(kind, namespace).unwrap_err().to_string().contains("403"), "{kind} in {namespace:?}");
    }
    let journal = world.tailnet.lab_api.journal()?;
    let lists: Vec<_> = journal
        .iter()
        .filter(|call| ["/secrets?", "/configmaps?"].iter().any(|kind| call.line.contains(kind)))
        .collect();
    assert!(
        lists.len() > 4 && lists.iter().all(|call| call.line.contains("Selector=") || call.line.starts_with("POST")),
        "{lists:#?}"
    );
    assert_eq!(items(&world.kube.get("Service", "unseen/db")?["status"]["conditions"]).count(), 0);

    // Deleting a watched namespace also deletes the operator's permissions in it.
    world.apply("ConfigMap", "going/x", json!({}))?;
    world.install(&["watchNamespaces={default,going}"])?;
    world.kubectl(&["delete", "namespace", "going", "--timeout=60s"])?;
    world.scale_operator(0)?;
    world.scale_operator(1)?;
    eventually("the ConfigMap exists", || world.patch_routes(json!({"db.3": "default/db:7000"})))?;
    world.connect("db", 3, "default/db").map(drop)
}
