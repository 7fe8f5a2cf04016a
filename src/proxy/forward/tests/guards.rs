//! No request gets round an allow list.

use super::Who::{Admin, Internet, Member};
use super::*;

const PATH: &str = "/spec/rules/0/http/paths/0";

fn site() -> Value {
    ingress("site", &json!({"hostname": "web"}), &["/ app"])
}

fn admin(rule: &str) -> Value {
    ingress("admin", &json!({"hostname": "web", "allow": "tag:admin"}), &[rule])
}

fn admin_route(service: &str) -> Value {
    route("admin", &json!({"allow": "tag:admin"}), "/admin", service)
}

#[tokio::test]
async fn the_paths_of_a_refused_ingress_do_not_fall_to_a_wider_rule() {
    // Another backend shows that the paths are closed, and not only the backend.
    let path = |text: &str, kind: &str| with(admin(&format!("{text} other")), &format!("{PATH}/pathType"), kind);
    let usual = || admin("/admin other");
    for (refused, reason) in [
        (path("/admin/.*", "ImplementationSpecific"), Reason::InvalidEntry),
        (path("/admin(/|$)(.*)", "ImplementationSpecific"), Reason::InvalidEntry),
        (path("/admin/**", "Prefix"), Reason::InvalidEntry),
        (path("/adm.+", "Exact"), Reason::InvalidEntry),
        (path("/admin", "Regex"), Reason::InvalidEntry),
        (annotated(usual(), "allow", "nobody"), Reason::InvalidAnnotation),
        (annotated(usual(), "tags", "no tag"), Reason::InvalidAnnotation),
        (annotated(usual(), "nginx.ingress.kubernetes.io/auth-snippet", "deny all;"), Reason::UnsupportedProtection),
    ] {
        let hosts = Hosts::serving(&[site(), refused.clone()]).await;
        for who in [Member, Admin] {
            hosts
                .expect(who, &["web http://web/admin/x 403", "web https://web/Admin/x 403", "web http://web/x 200"])
                .await;
        }
        assert!(hosts.reports("admin", reason), "{refused}: {:#?}", hosts.plan.problems);
    }
}

#[tokio::test]
async fn an_ingress_that_loses_its_rule_still_limits_the_callers() {
    let first = ingress("a-first", &json!({"hostname": "web"}), &["/admin other"]);
    let hosts = Hosts::serving(&[first, admin("/admin app")]).await;
    hosts.expect(Member, &["web http://web/admin 403"]).await;
    hosts.expect(Admin, &["web http://web/admin 200"]).await;
    assert!(hosts.reports("admin", Reason::PortTaken));
}

#[tokio::test]
async fn the_paths_of_a_refused_route_do_not_fall_to_a_wider_rule() {
    let regex = json!({"matches": [{"path": {"type": "RegularExpression", "value": "/ops/(?!a).*"}}]});
    let filter = json!([{"type": "RequestHeaderModifier", "requestHeaderModifier": {"remove": ["X-Forwarded-For"]}}]);
    for (pointer, value, service, reason) in [
        ("/spec/rules/-", regex, "other", Reason::UnsupportedValue),
        ("/spec/rules/0/filters", filter, "other", Reason::UnsupportedValue),
        ("/spec/rules/0/matches/0/path/value", json!("/admin/*"), "other", Reason::UnsupportedValue),
        ("/spec/parentRefs/0/sectionName", json!("htps"), "other", Reason::NoMatchingParent),
        ("/spec/parentRefs/0/name", json!("gatway"), "app", Reason::NoMatchingParent),
    ] {
        let refused = with(admin_route(service), pointer, value);
        let hosts = Hosts::serving(&[gateway(&json!({})), route("site", &json!({}), "/", "app"), refused]).await;
        hosts.expect(Member, &["gw http://gw/admin/x 403", "gw https://gw/admin/x 403", "gw http://gw/x 200"]).await;
        assert!(hosts.reports("admin", reason), "{pointer}: {:#?}", hosts.plan.problems);
    }
}

#[tokio::test]
async fn a_restricted_path_of_a_backend_has_no_other_way_in() {
    let ways = [
        "https://web/admin/x",
        "http://web/admin",
        "https://100.64.1.1/admin",
        "http://x.test/admin",
        "http://web/ADMIN/x",
    ];
    let named_site = ingress("site", &json!({"hostname": "web"}), &["web/ app", "/ app"]);
    let by_port_name = with(admin("/admin app"), &format!("{PATH}/backend/service/port"), json!({"name": "web"}));
    for objects in [
        [site(), admin("web/admin app")],
        [named_site, admin("/admin app")],
        [site(), annotated(admin("/admin app"), "http", "off")],
        [site(), annotated(admin("/admin app"), "hostname", "private")],
        [site(), annotated(by_port_name, "hostname", "private")],
    ] {
        let hosts = Hosts::serving(&objects).await;
        for url in ways {
            hosts.expect(Member, &[&format!("web {url} 403")]).await;
            hosts.expect(Admin, &[&format!("web {url} 200")]).await;
        }
        for path in ["/%2561dmin", "/x/%252e%252e/Admin", "/adm%C4%B1n", "//admin", "/x/..;/admin"] {
            let status = hosts.get(Member, "web", &format!("http://web{path}")).await.status;
            assert!([400, 403].contains(&status), "{path} gets {status}: {objects:?}");
        }
        hosts.expect(Member, &["web http://web/administrator 200"]).await;
        assert!(hosts.reports("site", Reason::PathRestricted));
    }
}

#[tokio::test]
async fn a_guard_leaves_exceptions_other_backends_and_other_namespaces_alone() {
    let hook = ingress("hook", &json!({"hostname": "web"}), &["/admin/hook app", "www.test/ app", "docs.test/ other"]);
    let metrics = ingress("metrics", &json!({"hostname": "metrics"}), &["/ app"]);
    let metrics = with(metrics, &format!("{PATH}/backend/service/port/number"), 90);
    let whole = ingress("whole", &json!({"hostname": "web", "allow": "tag:admin"}), &["staff.test/ app"]);
    let theirs = ingress("b/site", &json!({"hostname": "theirs"}), &["/ app"]);
    let hosts = Hosts::serving(&[admin("/admin app"), hook, metrics, whole, theirs]).await;
    let open = ["web http://web/admin/hook 200", "web http://www.test/x 200", "web http://docs.test/admin 200"];
    hosts.expect(Member, &open).await;
    hosts.expect(Member, &["metrics http://metrics/admin 200", "theirs http://theirs/admin 200"]).await;
    hosts.expect(Member, &["web http://www.test/admin 403", "web http://staff.test/x 403"]).await;
    hosts.expect(Member, &["web http://web/admin/hook/%252e%252e/x 400"]).await;
}

#[tokio::test]
async fn a_tenants_refused_route_closes_only_what_it_could_have_taken() {
    let everything = route("b/admin", &json!({"allow": "tag:admin"}), "/", "app");
    let everything =
        with(everything, "/spec/rules/0/matches/0/path", json!({"type": "RegularExpression", "value": ".*(?!a)"}));
    let site = route("site", &json!({}), "/", "app");
    Hosts::serving(&[gateway(&json!({})), site.clone(), everything])
        .await
        .expect(Member, &["gw http://gw/x 200"])
        .await;

    let own_only = with(gateway(&json!({})), "/spec/listeners/1/allowedRoutes", json!({}));
    let refused = with(route("b/admin", &json!({"allow": "tag:admin"}), "/x", "app"), "/spec/parentRefs/0/port", 443);
    let hosts = Hosts::serving(&[own_only, site, refused]).await;
    hosts.expect(Member, &["gw https://gw/x 200", "gw http://gw/x 403"]).await;
}

#[tokio::test]
async fn a_rewrite_or_a_mirror_does_not_lead_past_a_guard() {
    let to_root = json!({"type": "ReplacePrefixMatch", "replacePrefixMatch": "/"});
    let rewrite = json!([{"type": "URLRewrite", "urlRewrite": {"path": to_root}}]);
    let rewriting = with(route("v1", &json!({}), "/v1", "app"), "/spec/rules/0/filters", rewrite);
    let mirror = json!([{"type": "RequestMirror", "requestMirror": {"backendRef": {"name": "app", "port": 80}}}]);
    let mirroring = with(route("copy", &json!({}), "/", "other"), "/spec/rules/0/filters", mirror);
    let hosts = Hosts::serving(&[gateway(&json!({})), admin_route("app"), rewriting, mirroring]).await;
    hosts.expect(Member, &["gw http://gw/v1/admin 403", "gw http://gw/Admin 403", "gw http://gw/v1/x 200"]).await;
    assert_eq!(*hosts.received.lock(), ["a/app /x"]);
}

#[tokio::test]
async fn funnel_gets_only_the_rules_that_asked_for_it() {
    let public = annotated(site(), "funnel", "true");
    let inner = ingress("inner", &json!({"hostname": "web"}), &["/inner other"]);
    for private in
        [inner.clone(), annotated(inner.clone(), "tags", "no tag"), with(inner, &format!("{PATH}/path"), "/inner/.*")]
    {
        let hosts = Hosts::serving(&[public.clone(), private]).await;
        let lines =
            ["web https://web.tail.test/x 200", "web https://web.tail.test/inner/x 403", "web https://wiki.test/x 403"];
        hosts.expect(Internet, &lines).await;
        hosts.expect(Member, &["web https://web.tail.test/inner/x 200"]).await;
    }

    let routes = [
        route("own", &json!({}), "/", "app"),
        route("opted-out", &json!({"funnel": "false"}), "/private", "other"),
        route("b/silent", &json!({}), "/silent-team", "app"),
        route("b/asking", &json!({"funnel": "true"}), "/asking", "app"),
        with(route("b/wiki", &json!({"funnel": "true"}), "/", "app"), "/spec/hostnames", json!(["wiki.test"])),
    ];
    let hosts = Hosts::serving(&[&[gateway(&json!({"funnel": "true"}))][..], &routes].concat()).await;
    for (path, status) in [("/", 200), ("/private", 403), ("/silent-team", 403), ("/asking", 200)] {
        hosts.expect(Internet, &[&format!("gw https://gw.tail.test{path} {status}")]).await;
        hosts.expect(Member, &[&format!("gw https://gw.tail.test{path} 200")]).await;
    }
    hosts.expect(Internet, &["gw https://wiki.test/ 403"]).await;
}

#[tokio::test]
async fn ingresses_for_one_name_share_a_host_or_at_least_their_guards() {
    let erp = with(
        ingress("erp", &json!({"http": "serve"}), &["erp.test/ app"]),
        "/spec/tls",
        json!([{"hosts": ["erp.test"]}]),
    );
    let admin = ingress("admin", &json!({"allow": "tag:admin"}), &["erp.test/admin other"]);
    let mut hosts = Hosts::serving(&[admin.clone(), erp.clone()]).await;
    assert_eq!(hosts.plan.hosts.keys().collect::<Vec<_>>(), ["erp"]);
    hosts.expect(Member, &["erp http://erp.test/admin/users 403", "erp http://erp.test/ 200"]).await;
    assert_eq!(hosts.get(Admin, "erp", "http://erp.test/admin").await.seen["name"], "a/other");
    hosts.apply(std::slice::from_ref(&admin));
    assert_eq!(hosts.plan.hosts.keys().collect::<Vec<_>>(), ["erp"], "the Ingress that stays keeps the address");

    // Each has a device already, as after an earlier release.
    let mut hosts = Hosts::serving(std::slice::from_ref(&admin)).await;
    hosts.apply(&[admin, annotated(erp, "hostname", "erp")]);
    assert_eq!(hosts.plan.hosts.keys().collect::<Vec<_>>(), ["a-admin-ingress", "erp"]);
    hosts.expect(Member, &["erp http://erp.test/admin/users 403", "erp http://erp.test/ 200"]).await;
    assert!(hosts.reports("erp", Reason::NameOnTwoHosts) && hosts.reports("admin", Reason::NameOnTwoHosts));
}

#[tokio::test]
async fn an_unknown_field_closes_its_rule_or_listener_only_if_it_could_protect() {
    let (auth, site) = (json!([{"type": "ExternalAuth", "externalAuth": {}}]), route("site", &json!({}), "/", "app"));
    let cors = json!([{"type": "CORS", "cors": {"allowOrigins": ["*"], "allowPrivateNetwork": true}}]);
    for (pointer, value, status, reason) in [
        ("/spec/rules/0/filters", json!([{"type": "RateLimit"}]), 403, Reason::InvalidKind),
        ("/spec/rules/0/filters", auth.clone(), 403, Reason::UnsupportedValue),
        ("/spec/rules/0/backendRefs/0/filters", auth.clone(), 403, Reason::UnsupportedValue),
        ("/spec/rules/0/authorization", json!({"jwt": {}}), 403, Reason::UnsupportedValue),
        ("/spec/rules/0/matches/0/sourceRange", json!("10.0.0.0/8"), 403, Reason::UnsupportedValue),
        ("/spec/rules/0/retry", json!({"budget": 2}), 200, Reason::IgnoredOption),
        ("/spec/rules/0/sessionPersistence", json!({"idleTimeout": "1m"}), 200, Reason::IgnoredOption),
        ("/spec/rules/0/filters", cors, 200, Reason::IgnoredOption),
    ] {
        let newer = with(route("newer", &json!({}), "/x", "app"), pointer, value);
        let hosts = Hosts::serving(&[gateway(&json!({})), site.clone(), newer]).await;
        hosts
            .expect(
                Admin,
                &[&format!("gw http://gw/x {status}"), &format!("gw http://gw/X {status}"), "gw http://gw/ 200"],
            )
            .await;
        assert!(hosts.reports("newer", reason), "{pointer}: {:#?}", hosts.plan.problems);
    }
    let hosts = Hosts::serving(&[with(gateway(&json!({})), "/spec/listeners/1/filters", auth), site]).await;
    hosts.expect(Admin, &["gw https://gw/ 403", "gw http://gw/ 200"]).await;
    assert!(hosts.reports("gateway", Reason::UnsupportedValue));
}

#[tokio::test]
async fn guards_that_do_not_fit_close_their_own_namespace_and_no_other() {
    let long: Vec<_> = (0..499).map(|number| format!("/{number}{}/.* app", "x".repeat(490))).collect();
    let on_shared = |name, rules: &[&str]| ingress(name, &json!({"hostname": "cluster", "http": "off"}), rules);
    let huge = annotated(on_shared("huge", &long.iter().map(String::as_str).collect::<Vec<_>>()), "allow", "tag:admin");
    let lines = lines("b/lines", &json!({}), &json!({"80": "app:80::HTTP"}));
    let hosts = Hosts::serving(&[on_shared("site", &["/ app"]), huge, lines]).await;
    assert!(json!(hosts.plan.hosts["cluster"]).to_string().len() < 5_000);
    hosts
        .expect(
            Member,
            &[&format!("cluster https://cluster/7{}/a 403", "x".repeat(490)), "cluster http://cluster/ 200"],
        )
        .await;
    assert!(hosts.reports("site", Reason::LimitReached) && !hosts.reports("lines", Reason::LimitReached));
}

#[tokio::test]
async fn a_rule_that_admits_nobody_is_guarded_from_its_own_routes_wider_rule() {
    let backend = json!([{"name": "app", "port": 80}]);
    let rule = json!({"matches": [{"path": {"value": "/admin"}}], "filters": [{"type": "ExtensionRef"}], "backendRefs": backend});
    let site = with(route("site", &json!({}), "/", "app"), "/spec/rules/-", rule);
    let hosts = Hosts::serving(&[gateway(&json!({})), site]).await;
    hosts.expect(Admin, &["gw http://gw/admin 403", "gw http://gw/Admin 403", "gw http://gw/ 200"]).await;
}

#[tokio::test]
async fn a_typo_in_the_parent_or_the_class_leaves_the_guard() {
    let stray = |route| with(route, "/spec/parentRefs/0/name", "gatway");
    let whole_name =
        with(route("admin", &json!({"allow": "tag:admin"}), "/", "app"), "/spec/hostnames", json!(["admin.test"]));
    for (guard, who, url) in [
        (stray(whole_name), Member, "http://admin.test/"),
        (stray(route("admin", &json!({"funnel": "false"}), "/inner", "app")), Internet, "https://gw.tail.test/inner"),
        (with(admin("/admin app"), "/spec/ingressClassName", "tailprot"), Member, "http://gw/admin"),
    ] {
        let hosts =
            Hosts::serving(&[gateway(&json!({"funnel": "true"})), route("site", &json!({}), "/", "app"), guard]).await;
        hosts.expect(who, &[&format!("gw {url} 403")]).await;
        assert!(
            hosts.reports("admin", Reason::NoMatchingParent) && hosts.reports("site", Reason::PathRestricted),
            "{url}"
        );
    }
}

#[tokio::test]
async fn a_services_owner_guards_it_from_a_route_that_has_a_grant() {
    let across = with(route("site", &json!({}), "/", "app"), "/spec/rules/0/backendRefs/0/namespace", "b");
    let own_only =
        with(gateway(&json!({})), "/spec/listeners", json!([{"name": "http", "protocol": "HTTP", "port": 80}]));
    let hosts =
        Hosts::serving(&[own_only, across, grant(), route("b/admin", &json!({"allow": "tag:admin"}), "/admin", "app")])
            .await;
    hosts.expect(Member, &["gw http://gw/admin 403", "gw http://gw/ 200"]).await;
}

#[tokio::test]
async fn what_restricts_no_path_of_an_open_rule_leaves_it_open() {
    let open = route("site", &json!({}), "/", "app");
    let to_root = json!([{"type": "URLRewrite", "urlRewrite": {"path": {"type": "ReplacePrefixMatch", "replacePrefixMatch": "/"}}}]);
    let staff = with(admin_route("app"), "/spec/rules/0/filters", to_root);
    let hosts = Hosts::serving(&[gateway(&json!({})), open.clone(), staff]).await;
    hosts.expect(Member, &["gw http://gw/ 200", "gw http://gw/admin 403"]).await;

    let regex = json!({"type": "RegularExpression", "value": ".*(?<=[.])png"});
    let images = with(route("images", &json!({}), "/", "other"), "/spec/rules/0/matches/0/path", regex);
    Hosts::serving(&[gateway(&json!({"allow": "tag:admin"})), open, images])
        .await
        .expect(Admin, &["gw http://gw/ 200"])
        .await;

    let private_name = ingress("wiki", &json!({"hostname": "web"}), &["wiki.test/ app"]);
    let hosts = Hosts::serving(&[annotated(site(), "funnel", "true"), private_name]).await;
    hosts.expect(Internet, &["web https://web.tail.test/ 200"]).await;
}
