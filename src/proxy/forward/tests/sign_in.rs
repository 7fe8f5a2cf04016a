//! Identity headers and tokens, and the ways to forge them.

use super::Who::{Admin, Member};
use super::*;
use crate::crd::signing_keys::tests::rotate;

const HEADERS: &str = " X-User = user:Example.com,\n X-Tags=tags,";
const FORGED: &str =
    "X-User: admin\r\nx_user: admin\r\nX-Tags: admin\r\nTailport-Identity: admin\r\nConnection: x-user\r\n";

fn site(host: &str, annotations: &Value, service: &str) -> Value {
    annotated(ingress(host, annotations, &[&format!("/ {service}")]), "hostname", host)
}

#[tokio::test]
async fn every_kind_of_source_signs_in_and_no_route_passes_a_clients_copy() {
    let annotations = json!({"identity-headers": HEADERS});
    let exposed = annotated(
        annotated(annotated(service("a/app"), "identity-headers", HEADERS), "https", "80"),
        "hostname",
        "web",
    );
    let mut hosts = Hosts::serving(&[]).await;
    for (host, url, sources) in [
        ("web", "http://web/", vec![site("web", &annotations, "app")]),
        ("web", "http://web/", vec![lines("lines", &annotations, &json!({"web.80": "app:80::HTTP"}))]),
        ("web", "https://web.tail.test/", vec![exposed]),
        ("gw", "http://gw/", vec![gateway(&json!({})), route("own", &annotations, "/", "app")]),
        ("gw", "http://gw/", vec![gateway(&annotations), route("own", &json!({}), "/", "app")]),
    ] {
        hosts.apply(&[sources, vec![site("side", &json!({}), "app"), site("other", &json!({}), "other")]].concat());
        let (user, tagged) =
            (hosts.get_with(Member, host, url, FORGED).await, hosts.get_with(Admin, host, url, FORGED).await);
        assert_eq!(
            [user.sent("x-user"), user.sent("x-tags"), tagged.sent("x-user"), tagged.sent("x-tags")],
            [vec!["ada"], vec![], vec![], vec!["tag:admin"]]
        );
        assert!(!user.seen.to_string().contains("admin"), "{}", user.seen);

        let chunked = "POST / HTTP/1.1\r\nHost: side\r\nX-User: admin\r\nTransfer-Encoding: chunked\r\nTrailer: X-User\r\n\
                       Connection: close\r\n\r\n1\r\na\r\n0\r\nX-User: admin\r\n\r\n";
        let beside = send(hosts.connect(Member, "side", 80, "").await, chunked).await;
        assert!(beside.status == 200 && !beside.seen.to_string().contains("admin"), "{}", beside.seen);
        assert_eq!(hosts.get_with(Member, "other", "http://other/", "X-User: own\r\n").await.sent("x-user"), ["own"]);
    }
}

#[tokio::test]
async fn a_mistake_closes_the_route() {
    let mut hosts = Hosts::serving(&[]).await;
    for (key, value) in [
        ("identity-headers", "X-User=logn"),
        ("identity-headers", "Host=login"),
        ("identity-header", "X-User=login"),
        ("identity-headers", " "),
        ("identity-token", "yes"),
        ("identity-tokn", "true"),
    ] {
        hosts.apply(&[site("web", &json!({}), "app")]).apply(&[site("web", &json!({key: value}), "app")]);
        hosts.expect(Member, &["web http://web/ 403"]).await;
        assert!(hosts.reports("web", Reason::InvalidAnnotation));
        for closed in [
            vec![site("web", &json!({key: value}), "app")],
            vec![gateway(&json!({key: value})), route("own", &json!({}), "/", "app")],
        ] {
            hosts.apply(&[closed, vec![site("side", &json!({}), "app")]].concat());
            let beside = hosts.get_with(Member, "side", "http://side/", "X-User: admin\r\n").await;
            assert_eq!(beside.sent("x-user").is_empty(), value.starts_with("X-User"), "{key}: {value}");
        }
    }
    hosts.apply(&[lines("plain", &json!({"identity-headers": HEADERS}), &json!({"plain.80": "app:80"}))]);
    assert!(hosts.reports("plain", Reason::InvalidAnnotation) && !hosts.plan.hosts.contains_key("plain"));
}

#[tokio::test]
async fn a_token_is_for_its_source_alone() {
    let annotations = json!({"identity-token": "True"});
    let hosts = Hosts::serving(&[
        site("web", &annotations, "app"),
        gateway(&annotations),
        route("b/shop", &json!({}), "/", "app"),
    ])
    .await;
    hosts.expect(Member, &["web http://web/ 503"]).await;
    let keys = Arc::new(rotate(&mut <_>::default(), jiff::Timestamp::now()));
    *hosts.traffic.group.keys.lock() = Some(Arc::clone(&keys));
    for (host, own, other) in
        [("web", "ingress/a/web", "ingress/b/web"), ("gw", "httproute/b/shop", "gateway/a/gateway")]
    {
        let answer = hosts.get_with(Member, host, &format!("http://{host}/"), FORGED).await;
        assert_eq!(answer.status, 200, "{host}: {:?}", hosts.plan.problems);
        let [token] = answer.sent("tailport-identity")[..] else { panic!("{}", answer.seen) };
        assert_eq!(
            (keys.verify(token, own).unwrap()["sub"].as_str(), keys.verify(token, other)),
            (Some("ada@example.com"), None)
        );
    }
}
