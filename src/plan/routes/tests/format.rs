//! A group with a replica of an earlier release.

use k8s_openapi::api::coordination::v1::Lease;

use super::*;
use crate::inspect::fixtures::{self, NOW, settings};
use crate::plan::failover::lease_table::{Member, outdated_groups};
use crate::plan::inputs::Inputs;

const STORED: &str = "
{apiVersion: v1, kind: Service, metadata: {name: web, namespace: a}, spec: {selector: {a: b}, ports: [{port: 80}]}}
---
apiVersion: tailport.dev/v1alpha1
kind: TailnetHost
metadata: {name: web, namespace: tailport}
spec:
  hostname: web
  group: default
  tags: ['tag:k8s']
  owner: a
  routes:
    - {protocol: TCP, port: 22, source: ConfigMap a/lines, backend: 'a/web:80', addresses: ['192.0.2.1:80']}
    - protocol: TCP
      port: 443
      source: Ingress a/site
      backend: a/web:80
      guarded: {addresses: ['192.0.2.1:80'], tls: {}, http: {pathPrefix: /, appProtocol: http}}
    - protocol: TCP
      port: 443
      source: Ingress a/admin
      backend: a/web:80
      guarded: {addresses: ['192.0.2.1:80'], allow: ['tag:a'], tls: {}, http: {pathPrefix: /admin/, appProtocol: http}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: lines, namespace: a, labels: {tailport.dev/services: tcp}, annotations: {tailport.dev/bypass-identity: 'true'}}
data: {web.22: 'web:80'}
";

fn ingress(name: &str, path: &str, more: &str) -> String {
    format!(
        "---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{name: {name}, namespace: a, annotations: {{tailport.dev/hostname: web, tailport.dev/http: 'off', {more}}}}}
spec:
  ingressClassName: tailport
  rules: [{{http: {{paths: [{{path: '{path}', pathType: Prefix, backend: {{service: {{name: web, port: {{number: 80}}}}}}}}]}}}}]
"
    )
}

fn lease(holder: Option<&str>) -> Lease {
    let lease = json!({"metadata": {"name": "tailport-default-0"}, "spec": {"holderIdentity": holder, "renewTime": "2020-01-01T00:00:00.000000Z"}});
    from_value(lease).unwrap()
}

fn taken_by(holder: Option<&str>, lease: Lease) -> Lease {
    Member { holder: holder.map(str::to_owned), ..Member::default() }.written_to(lease, NOW)
}

#[test]
fn a_lease_says_what_its_last_holder_reads() {
    let current = taken_by(Some("new"), lease(None));
    for (lease, is_outdated) in [
        (Lease { spec: None, ..lease(None) }, false),
        (lease(Some("old")), true),
        (lease(None), true),
        (taken_by(None, lease(Some("old"))), true),
        (current.clone(), false),
        (taken_by(None, current.clone()), false),
        (Lease { metadata: current.metadata, ..lease(Some("rolled-back")) }, true),
    ] {
        assert_eq!(outdated_groups(&[Arc::new(lease.clone())]).contains("default"), is_outdated, "{lease:?}");
    }
}

#[test]
fn an_old_replicas_routes_stay_as_they_are_or_go_with_their_whole_port() {
    let (site, admin) = (ingress("site", "/", ""), ingress("admin", "/admin", "tailport.dev/allow: 'tag:a'"));
    for (sources, kept, told) in [
        (vec![site.clone(), admin.clone()], &[0, 1, 2][..], &[][..]),
        (vec![site.clone(), admin.clone(), ingress("new", "/new", "")], &[0, 1, 2], &["new"]),
        (vec![admin.clone()], &[0, 2], &[]),
        (vec![site.clone(), admin.replace("tag:a", "tag:b")], &[0], &["admin", "site"]),
        (vec![site.clone(), admin.replace("/admin", "/admin/.*")], &[0], &["site"]),
        (vec![site.clone(), admin.replace("hostname: web", "hostname: other")], &[0], &["admin", "site"]),
        (vec![site.clone(), admin.clone(), admin.replace("admin", "ops")], &[0], &["admin", "ops", "site"]),
    ] {
        let inputs = fixtures::inputs(&format!("{STORED}{}", sources.concat()));
        let stored = json!(inputs.hosts[0].spec)["routes"].take();
        let old = Inputs { leases: vec![Arc::new(lease(Some("old")))], ..inputs.clone() }.plan(&settings(), NOW).plan;
        assert_eq!(json!(old.hosts["web"])["routes"], kept.iter().map(|at| stored[at].clone()).collect::<Value>());
        assert!(old.hosts.values().all(|host| host.unclaimed_since.is_none() && host.guards.is_empty()));
        let waiting = old.problems.iter().filter(|problem| problem.fault.reason == Reason::ProxyTooOld);
        assert_eq!(waiting.map(|problem| &*problem.source.name).collect::<Vec<_>>(), told, "{sources:?}");

        let new = inputs.plan(&settings(), NOW).plan;
        assert!(json!(new.hosts["web"])["routes"].as_array().unwrap().iter().all(|route| route["format"] == 2));
    }
}

/// Otherwise an upgrade would close the route until the last old replica has gone.
#[test]
fn a_source_that_has_not_changed_is_planned_as_the_last_release_stored_it() {
    let sources = [
        include_str!("../../../../tests/released/every-host.yaml"),
        include_str!("../../../../tests/released/http-and-routers.yaml"),
        "{apiVersion: v1, kind: Service, metadata: {name: web, namespace: data}, \
          spec: {selector: {a: b}, ports: [{name: http, port: 8001}]}}",
    ];
    let planned = fixtures::inputs(&sources.join("\n---\n")).plan(&settings(), NOW).plan.hosts;
    let stored: Vec<Value> =
        serde_json::from_str(include_str!("../../../../tests/released/d1121ac/objects.json")).unwrap();
    for name in ["portal", "shop", "vault"] {
        let host = stored.iter().find(|one| one["kind"] == "TailnetHost" && one["metadata"]["name"] == name).unwrap();
        let host: TailnetHost = from_value(host.clone()).unwrap();
        for old in host.spec.routes.iter().filter(|route| route.is_open()) {
            let new = planned[name].route(&old.key).unwrap();
            assert_eq!((&new.spec, &new.access), (&old.spec, &old.access), "{name} {}", old.key);
        }
    }
}
