//! Names under a group's domains, pods as callers, and renames.

use super::Who::Member;
use super::*;

fn group(tenant_domains: Option<&str>) -> Value {
    let tenants = json!([{"namespaceSelector": {}, "domains": tenant_domains.map(|one| [one])}]);
    let spec = json!({"type": "ingress", "allowedNamespaces": {}, "domains": [" Corp.Test. "], "tenants": tenants});
    json!({"apiVersion": "tailport.dev/v1alpha1", "kind": "ProxyGroup", "metadata": {"name": "default"}, "spec": spec})
}

fn site(name: &str, dns_name: &str) -> Value {
    ingress(name, &json!({}), &[&format!("{dns_name}/ app")])
}

impl Hosts {
    /// The hosts that have a record and the group's certificate for a name.
    fn owners(&self, name: &str) -> Vec<&str> {
        let own = self.plan.hosts.values().filter(|spec| spec.names().gets_group_certificate(name));
        own.map(|spec| spec.hostname.as_str()).collect()
    }

    async fn get_from_pod(&self, namespace: &str, host: &str, path: &str) -> Answer {
        let client = Arc::into_inner(self.client(Who::Admin, host, 80).unwrap()).unwrap().of_pod(namespace.to_owned());
        let request =
            format!("GET {path} HTTP/1.1\r\nHost: {host}\r\nTailscale-User-Login: x\r\nConnection: close\r\n\r\n");
        send(self.serve(Arc::new(client), "").await, &request).await
    }
}

#[tokio::test]
async fn two_teams_have_the_same_first_label_and_keep_their_hosts_without_the_domain() {
    let sites = [site("a/api", "api.a.corp.test"), site("b/api", "api.b.corp.test")];
    let mut hosts = Hosts::serving(&[&sites[..], &[group(Some("*.$(namespace).corp.test"))]].concat()).await;
    assert_eq!(hosts.plan.problems, []);
    for (name, host) in [("api.a.corp.test", "api-a"), ("api.b.corp.test", "api-b"), ("api-b.corp.test", "api-b")] {
        assert_eq!(hosts.owners(name), [host]);
    }
    assert_eq!(hosts.get(Member, "api-b", "http://api.b.corp.test/").await.seen["name"], "b/app");
    hosts.apply(&sites);
    assert!(["api-a", "api-b"].iter().all(|host| !hosts.plan.hosts[*host].routes.is_empty()));
}

#[test]
fn no_tenant_gets_a_name_of_another() {
    let name = "api.a.corp.test";
    let alias = annotated(site("b/x", "x.b.corp.test"), "nginx.ingress.kubernetes.io/server-alias", name);
    let in_tls = with(site("b/x", "x.b.corp.test"), "/spec/tls", json!([{"hosts": [name]}]));
    let on_gateway = with(route("b/x", &json!({}), "/", "app"), "/spec/hostnames", json!([name]));
    let called_like_it = annotated(site("b/x", "x.b.corp.test"), "hostname", "api");
    for thief in [site("b/x", name), site("b/x", "*.a.corp.test"), alias, in_tls, on_gateway, called_like_it] {
        for rule in [None, Some("*.$(namespace).corp.test"), Some("*.corp.test")] {
            let (mut hosts, base) = (Hosts::deciding(), [group(rule), gateway(&json!({}))]);
            hosts.apply(&[&base[..], &[site("a/api", name)]].concat());
            hosts.apply(&[&base[..], &[site("a/api", name), thief.clone()]].concat());
            assert_eq!(hosts.owners(name), ["api-a"], "{rule:?} {thief}");
            // The name stays with its namespace for the retention.
            hosts.apply(&[&base[..], std::slice::from_ref(&thief)].concat());
            assert_eq!(hosts.owners(name), [""; 0], "{rule:?} {thief}");
        }
    }
}

#[tokio::test]
async fn a_refused_name_and_a_bad_domain_fail_alone() {
    let rules = ["api.a.corp.test/ app", "api.b.corp.test/ app"];
    let group = with(group(Some("*.$(namespace).corp.test")), "/spec/domains/-", "*.other.test");
    let hosts = Hosts::serving(&[group, ingress("api", &json!({}), &rules)]).await;
    assert!(hosts.reports("api", Reason::NotAllowed) && hosts.reports("default", Reason::InvalidDomain));
    hosts.expect(Member, &["api-a http://api.a.corp.test/ 200", "api-a http://api.b.corp.test/ 404"]).await;
}

#[tokio::test]
async fn a_pod_has_no_identity_and_gets_only_what_is_open_to_it() {
    let source = |name, annotations: Value| {
        annotated(ingress(name, &annotations, &[&format!("/{name} app")]), "hostname", "web")
    };
    let hosts = Hosts::serving(&[
        source("open", json!({"in-cluster": "true"})),
        source("people", json!({"in-cluster": "true", "allow": "tag:admin, 100.64.0.0/10, *@example.com"})),
        source("pods", json!({"in-cluster": "true", "allow": "namespace:b"})),
        source("tailnet", json!({})),
    ])
    .await;
    let answer = hosts.get_from_pod("b", "web", "/open").await;
    assert!(answer.status == 200 && !answer.seen.to_string().contains("tailscale-"), "{}", answer.seen);
    for (namespace, path, status) in
        [("b", "/people", 403), ("b", "/pods", 200), ("a", "/pods", 403), ("a", "/tailnet", 403)]
    {
        assert_eq!(hosts.get_from_pod(namespace, "web", path).await.status, status, "{namespace} {path}");
    }
    hosts.expect(Member, &["web http://web/pods 403", "web http://web/tailnet 200"]).await;
}

#[test]
fn only_the_owner_renames_a_host_and_a_typo_keeps_the_old_one() {
    let named = |name, host| annotated(ingress(name, &json!({}), &["/ app"]), "hostname", host);
    let after = |edit: &[Value]| {
        let mut hosts = Hosts::deciding();
        hosts.apply(&[named("a/web", "old")]).apply(edit);
        let new = hosts.plan.hosts.get("new").map(|spec| spec.renamed_from.clone());
        (new, hosts.plan.hosts["old"].routes.is_empty(), hosts.reports("web", Reason::NotRenamed))
    };
    let renamed = |name, from| annotated(named(name, "new"), "renamed-from", from);
    assert_eq!(after(&[renamed("a/web", " Old ")]), (Some(Some("old".to_owned())), true, false));
    assert_eq!(after(&[renamed("a/web", "odl")]), (None, false, true));
    assert_eq!(after(&[renamed("b/web", "old")]), (None, true, true));
    assert_eq!(after(&[renamed("a/web", "old"), named("a/other", "old")]), (None, false, true));
    assert_eq!(after(&[annotated(named("a/web", "new"), "rename-from", "old")]), (None, false, true));

    let mut hosts = Hosts::deciding();
    hosts
        .apply(&[named("a/web", "old"), named("b/web", "new")])
        .apply(&[renamed("a/web", "old"), named("b/web", "new")]);
    assert!(!hosts.plan.hosts["old"].routes.is_empty() && hosts.reports("web", Reason::NotRenamed));
}

#[test]
fn a_renamed_hosts_names_and_allow_list_are_not_left_behind() {
    let line =
        |name, annotations: &Value, host: &str| lines(name, annotations, &json!({format!("{host}.80"): "app:80"}));
    let mut hosts = Hosts::deciding();
    hosts.apply(&[group(None), line("a/lines", &json!({"allow.tailport.dev/old": "tag:admin"}), "old")]);
    hosts.apply(&[
        group(None),
        line("a/lines", &json!({"allow.tailport.dev/old": "tag:admin", "renamed-from": "old"}), "new"),
    ]);
    assert!(
        !hosts.plan.hosts.contains_key("new")
            && hosts.plan.hosts["old"].routes[0].access.audience == crate::model::Audience::nobody()
    );

    let renamed = line("a/lines", &json!({"renamed-from": "old"}), "new");
    hosts.apply(&[group(None), renamed.clone()]);
    hosts.apply(&[group(None), renamed.clone()]).plan.hosts.remove("old");
    hosts.apply(&[
        group(None),
        renamed,
        line("b/lines", &json!({}), "old"),
        annotated(site("b/web", "old.corp.test"), "hostname", "other"),
    ]);
    assert!(
        hosts.reports("lines", Reason::HostTaken) && hosts.reports("web", Reason::DNSNameTaken),
        "{:?}",
        hosts.plan.problems
    );
}

#[test]
fn a_rename_to_a_name_that_gets_no_route_leaves_the_old_host_serving() {
    let group = with(group(None), "/spec/tenants/0/hostnames", json!(["old", "fine"]));
    let on_ingress = |host, more: Value| annotated(ingress("a/web", &more, &["/ app"]), "hostname", host);
    let on_lines = |host, more: Value| lines("a/web", &more, &json!({format!("{host}.80"): "app:80"}));
    for source in [&on_ingress as &dyn Fn(_, _) -> Value, &on_lines] {
        for (name, more) in [("forbidden", json!({})), ("fine", json!({"tags": "not a tag"}))] {
            let mut hosts = Hosts::deciding();
            hosts.apply(&[group.clone(), source("old", json!({}))]);
            for _ in 0..2 {
                hosts.apply(&[group.clone(), annotated(source(name, more.clone()), "renamed-from", "old")]);
                assert!(!hosts.plan.hosts["old"].routes.is_empty(), "{name}: {:?}", hosts.plan.problems);
                assert!(hosts.reports("web", Reason::NotRenamed) && !hosts.plan.hosts.contains_key(name));
            }
            hosts.apply(&[group.clone(), annotated(source("fine", json!({})), "renamed-from", "old")]);
            assert_eq!(hosts.plan.hosts["fine"].renamed_from.as_deref(), Some("old"));
        }
    }
}

#[test]
fn a_rename_that_goes_wrong_beside_other_routes_keeps_the_old_device() {
    let group = with(group(Some("*.a.corp.test")), "/spec/tenants/0/hostnames", json!(["old", "new", "aaa", "db"]));
    let from_old = json!({"renamed-from": "old"});
    let on = |name, host, rule: &str, more: &Value| annotated(ingress(name, more, &[rule]), "hostname", host);
    let with_lines = |hosts: &[&str], more: &Value| {
        vec![lines("a/web", more, &hosts.iter().map(|host| (format!("{host}.80"), "app:80")).collect())]
    };
    let two = |host, of_first: &Value, of_second: &Value| {
        vec![on("a/web", host, "/a app", of_first), on("a/zzz", host, "/z app", of_second)]
    };
    let none = json!({});
    for (before, after, routes_stay) in [
        (with_lines(&["old", "db"], &none), with_lines(&["forbidden", "db"], &from_old), true),
        (with_lines(&["old", "aaa"], &none), with_lines(&["forbidden"], &from_old), true),
        (two("old", &none, &none), two("new", &from_old, &json!({"renamed-from": "old", "tags": "no tag"})), true),
        (two("old", &none, &none), two("new", &from_old, &json!({"renamed-from": "odl"})), true),
        (vec![on("a/web", "old", "/ app", &none)], vec![on("a/web", "new", "x.b.corp.test/ app", &from_old)], false),
    ] {
        let mut hosts = Hosts::deciding();
        let routes = hosts.apply(&[&before[..], std::slice::from_ref(&group)].concat()).plan.hosts["old"].routes.len();
        for _ in 0..3 {
            let old = &hosts.apply(&[&after[..], std::slice::from_ref(&group)].concat()).plan.hosts["old"];
            let is_kept = if routes_stay { old.routes.len() == routes } else { old.kept_because.is_some() };
            assert!(is_kept && hosts.reports("web", Reason::NotRenamed), "{after:?}: {:?}", hosts.plan.problems);
            assert!(!hosts.plan.hosts.contains_key("new"), "{after:?}");
        }
    }
}
