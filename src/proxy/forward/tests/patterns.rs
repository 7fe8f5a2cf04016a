//! Regular expressions, and which rule wins.

use super::Who::{Admin, Member};
use super::*;

fn by_pattern(name: &str, annotations: &Value, pattern: &str, service: &str) -> Value {
    with(route(name, annotations, pattern, service), "/spec/rules/0/matches/0/path/type", "RegularExpression")
}

async fn backend_of(hosts: &Hosts, url: &str, headers: &str) -> Value {
    hosts.get_with(Member, "gw", url, headers).await.seen["name"].clone()
}

#[tokio::test]
async fn a_pattern_counts_as_its_literal_start() {
    let (none, matches) = (json!({}), "/spec/rules/0/matches/0");
    let value = |name| json!([{"type": "RegularExpression", "name": name, "value": r"v\d"}]);
    let mut hosts = Hosts::serving(&[]).await;
    for (other, url, headers, expected) in [
        (by_pattern("b", &none, r"/api/v\d+", "other"), "/api/v12", "", "a/other"),
        (by_pattern("b", &none, r"/api/v\d+", "other"), "/api/v12/x", "", "a/app"),
        (by_pattern("b", &none, "/api/.*", "other"), "/api/x", "", "a/other"),
        (by_pattern("b", &none, "/.*", "other"), "/api/x", "", "a/app"),
        (by_pattern("b", &none, "/.*", "other"), "/x", "", "a/other"),
        (
            with(route("b", &none, "/api", "other"), &format!("{matches}/headers"), value("x-a")),
            "/api",
            "X-A: v1\r\n",
            "a/other",
        ),
        (
            with(route("b", &none, "/api", "other"), &format!("{matches}/headers"), value("x-a")),
            "/api",
            "X-A: v11\r\n",
            "a/app",
        ),
        (
            with(route("b", &none, "/api", "other"), &format!("{matches}/queryParams"), value("a")),
            "/api?a=v%31",
            "",
            "a/other",
        ),
    ] {
        hosts.apply(&[gateway(&none), route("a", &none, "/api", "app"), other]);
        assert_eq!(backend_of(&hosts, &format!("http://gw{url}"), headers).await, expected, "{url} {headers}");
        assert!(!hosts.reports("b", Reason::IgnoredOption));
    }

    let method =
        json!([{"method": {"type": "RegularExpression", "service": r"^shop\.v\d\.Cart$", "method": "Get|List"}}]);
    let grpc = with(with(route("b", &none, "/", "other"), "/spec/rules/0/matches", method), "/kind", "GRPCRoute");
    hosts.apply(&[gateway(&none), grpc]);
    hosts.expect(Member, &["gw http://gw/shop.v1.Cart/List 200", "gw http://gw/shop.v1.Cart/ListAll 404"]).await;
}

#[tokio::test]
async fn a_restricted_pattern_holds_against_every_open_rule_and_closes_no_more() {
    let (none, list) = (json!({}), json!({"allow": "tag:admin"}));
    let restricted = by_pattern("admin", &list, r"/api/v\d+/admin", "app");
    let mut hosts = Hosts::serving(&[]).await;
    for open in [
        route("site", &none, "/", "app"),
        route("site", &none, "/api/v1", "app"),
        by_pattern("site", &none, "/api/v1.*", "app"),
    ] {
        hosts.apply(&[
            gateway(&none),
            restricted.clone(),
            open,
            ingress("web", &json!({"hostname": "web"}), &["/ app"]),
        ]);
        hosts.expect(Admin, &["gw http://gw/api/v1/admin 200"]).await;
        hosts
            .expect(
                Member,
                &["gw http://gw/api/v1/admin 403", "gw http://gw/api/v1/ADMIN 403", "gw http://gw/api/v1/admin/ 403"],
            )
            .await;
        hosts
            .expect(
                Member,
                &["web http://web/api/v1/%61dmin 403", "gw http://gw/api/v1/public 200", "web http://web/api/v1 200"],
            )
            .await;
    }

    // An open pattern is no exception to a restricted prefix, also on another host.
    let of_ingress = ingress("admin", &json!({"hostname": "web", "allow": "tag:admin"}), &["/admin app"]);
    for (restricted, pattern) in [(route("admin", &list, "/admin", "app"), "/admin.*"), (of_ingress, "/adm.*")] {
        hosts.apply(&[gateway(&none), restricted, by_pattern("site", &none, pattern, "app")]);
        hosts.expect(Member, &["gw http://gw/admin/x 403", "gw http://gw/adminer 200"]).await;
    }

    hosts.apply(&[gateway(&none), by_pattern("admin", &list, "/admin/(?!x)", "app"), route("site", &none, "/", "app")]);
    hosts.expect(Admin, &["gw http://gw/admin/y 403", "gw http://gw/y 200"]).await;
    assert!(hosts.reports("admin", Reason::UnsupportedValue));
}

#[tokio::test]
async fn a_routes_own_hostname_decides_its_precedence() {
    let named = |name, hostname, prefix, service| {
        with(route(name, &json!({}), prefix, service), "/spec/hostnames", json!([hostname]))
    };
    let listener = with(gateway(&json!({})), "/spec/listeners/0/hostname", "a.b.test");
    let hosts =
        Hosts::serving(&[listener, named("a", "*.test", "/x/y", "app"), named("b", "*.b.test", "/x", "other")]).await;
    assert_eq!(backend_of(&hosts, "http://a.b.test/x/y", "").await, "a/other");
    hosts.expect(Member, &["gw http://c.b.test/x 404"]).await;
}
