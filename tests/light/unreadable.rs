//! What the operator cannot read or write affects nothing else, is reported, and destroys nothing.

use anyhow::{Result, ensure};
use lab::eventually;
use serde_json::{Value, json};

use crate::support::{World, items};

const READY: &str = "tailport.dev/Ready";

fn exposed() -> Value {
    json!({"metadata": {"annotations": {"tailport.dev/expose": "true"}}, "spec": {"ports": [{"port": 7000}]}})
}

#[test]
fn a_watched_namespace_without_its_role_holds_up_no_other() -> Result<()> {
    let values = ["watchNamespaces={default,team,late}", "deviceRetention=1s", "defaultGroup.replicas=1"];
    let world = World::light(&values[1..])?;
    world.sandbox.expect_warnings(&["is forbidden"])?;
    world.add_service_with("team/db", exposed())?;
    world.apply("Namespace", "late", json!({}))?;
    world.install(&values)?;
    let device = world.wait_until_serving("team-db")?;

    world.scale_operator(0)?;
    world.kube.delete("Role", "team/tailport.sources")?;
    world.kubectl(&["delete", "namespace", "late", "--timeout=60s"])?;
    world.scale_operator(1)?;
    world.add_service_with("default/db", exposed())?;
    world.connect("default-db", 7000, "default/db")?;
    world.wait_for_event("team/team", &["Warning NamespaceUnreadable", "helm upgrade", "forbidden"])?;
    world.wait_until_refused("team-db", 7000)?;
    let (code, status) = world.tailport(&["status"])?;
    let is_reported =
        |problem: &Value| problem["object"] == "Namespace team" && problem["reason"] == "NamespaceUnreadable";
    assert!(code == 1 && items(&status["problems"]).any(is_reported), "{status}");

    // Neither namespace holds up the watches for a kind that comes later.
    world.install_gateway_api()?;
    let listeners = json!([{"name": "http", "protocol": "HTTP", "port": 80}]);
    world.apply("Gateway", "default/web", json!({"spec": {"gatewayClassName": "tailport", "listeners": listeners}}))?;
    world.wait_for_reason("Gateway", "default/web", "Accepted", "Accepted")?;

    let operator = world.operator_pods()?;
    world.add_service_with("late/db", exposed())?;
    world.install(&values)?;
    world.connect("late-db", 7000, "late/db")?;
    world.connect("team-db", 7000, "team/db")?;
    assert_eq!((world.tailnet.device("team-db")?, world.operator_pods()?), (device, operator));
    Ok(())
}

#[test]
fn an_object_that_stops_decoding_is_refused_and_a_failed_write_is_reported() -> Result<()> {
    let world = World::light(&["deviceRetention=1s", "defaultGroup.replicas=1"])?;
    world.kube.apply("Connector", "out", json!({"spec": {"subnetRouter": {"advertiseRoutes": ["192.0.2.0/24"]}}}))?;
    world.add_service_with("data/db", exposed())?;
    let device = world.wait_until_serving("out-connector")?;

    // As if a later release had changed the field's type.
    let field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/approveRoutes/type";
    let patch = json!([{"op": "replace", "path": field, "value": "string"}]).to_string();
    world.kubectl(&["patch", "crd", "connectors.tailport.dev", "--type=json", "--patch", &patch])?;
    let edit = json!({"spec": {"approveRoutes": "later"}});
    eventually("the new type is accepted", || world.kube.patch("Connector", "out", &edit))?;
    world.wait_for_event("out", &["Warning InvalidObject", "Connector out", "spec.approveRoutes"])?;
    assert!(world.wait_for_host("out-connector", "Unclaimed")?.contains("keeps its device"));
    assert_eq!(world.tailnet.device("out-connector")?.addresses, device.addresses);
    world.kube.delete("Connector", "out")?;
    world.wait_until_gone("out-connector")?;

    world.wait_for_reason("Service", "data/db", READY, "Serving")?;
    let rules = world.kube.get("Role", "tailport/tailport")?["rules"].clone();
    let mut narrowed = rules.clone();
    for rule in narrowed.as_array_mut().into_iter().flatten().filter(|rule| rule["resources"][0] == "tailnethosts") {
        rule["verbs"] = json!(["get", "list", "watch"]);
    }
    world.kube.patch("Role", "tailport/tailport", &json!({"rules": narrowed}))?;
    let operator = world.kube.acting_as("tailport/tailport")?;
    eventually("the Role is in force", || {
        let refusal = operator.delete("TailnetHost", "tailport/none").err().map(|error| error.to_string());
        ensure!(refusal.is_some_and(|refusal| refusal.contains("403")));
        Ok(())
    })?;
    world.annotate("Service", "data/db", json!({"tailport.dev/allow": "tag:admin"}))?;
    assert!(world.wait_for_reason("Service", "data/db", READY, "HostNotWritten")?.contains("forbidden"));
    world.wait_for_event("data/db", &["Warning HostNotWritten", "TailnetHost data-db"])?;
    world.kube.patch("Role", "tailport/tailport", &json!({"rules": rules}))?;
    world.wait_for_reason("Service", "data/db", READY, "Serving").map(drop)
}
