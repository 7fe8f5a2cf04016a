use serde_json::json;

use super::*;
use crate::inspect::fixtures;

const OBJECTS: &str = r#"
apiVersion: v1
kind: ConfigMap
metadata:
  name: tcp-services
  namespace: tailport
  annotations:
    tags.tailport.dev/db: tag:db
    allow.tailport.dev/db: "ada@example.com, tag:ci, cap:example.com/cap/db, 0.0.0.0/0"
data: {db.5432: "data/db:5432", files.30000-30100: data/ftp}
---
{apiVersion: tailport.dev/v1alpha1, kind: Connector, metadata: {name: lan}, spec: {subnetRouter: {advertiseRoutes: [10.1.0.0/16]}}}
---
{apiVersion: tailport.dev/v1alpha1, kind: ProxyGroup, metadata: {name: out}, spec: {type: egress, tags: [tag:out]}}
---
apiVersion: v1
kind: Service
metadata: {name: db, namespace: tailport, annotations: {tailport.dev/tailnet-target: db}}
spec: {ports: [{port: 80, targetPort: 5432}]}
"#;

#[test]
fn it_opens_only_what_the_objects_name_and_marks_the_rest() {
    let (inputs, settings) = (fixtures::inputs(OBJECTS), fixtures::settings());
    let options = Options { headscale: false, group: None, operator_tag: "tag:op".into() };
    let policy = least(&Report::of(&inputs, &settings, fixtures::NOW), &inputs, &settings, &options).unwrap();
    let (holders, of_db) =
        ("group:example-com-cap-db", ["ada@example.com", "group:example-com-cap-db", USERS, "tag:ci"]);
    let expected = json!({
        "autoApprovers": {"routes": {"10.1.0.0/16": ["tag:k8s"]}},
        "groups": {holders: [], USERS: [], ROUTER_USERS: []},
        "tagOwners": {"tag:op": [], "tag:ci": [], "tag:db": ["tag:op"], "tag:k8s": ["tag:op"], "tag:out": ["tag:op"]},
        "grants": [
            {"src": [ROUTER_USERS], "dst": ["10.1.0.0/16"], "ip": ["*"]},
            {"src": of_db, "dst": ["tag:db"], "ip": ["tcp:5432"]},
            {"src": [holders], "dst": ["tag:db"], "app": {"example.com/cap/db": [{}]}},
            {"src": ["tag:out"], "dst": ["tag:db"], "ip": ["tcp:5432"]},
            {"src": [USERS], "dst": ["tag:k8s"], "ip": ["tcp:30000-30100"]},
        ],
    });
    assert_eq!(policy.to_json(), expected);
    // YAML reads JSON with trailing commas.
    let text = policy.to_string();
    let plain: String = text.lines().filter(|line| !line.trim().starts_with("//")).collect();
    assert_eq!(serde_saphyr::from_str::<serde_json::Value>(&plain).unwrap(), expected);
    assert!(
        text.contains("// FILL IN: the users of Connector lan\n") && text.contains("// For Service tailport/db\n"),
        "{text}"
    );
}
