//! Weights, timeouts and filters.

use super::Who::Member;
use super::*;

async fn with_rule(field: &str, value: Value) -> Hosts {
    let route = with(route("site", &json!({}), "/old", "app"), &format!("/spec/rules/0/{field}"), value);
    Hosts::serving(&[gateway(&json!({})), route]).await
}

#[tokio::test]
async fn weights_divide_the_requests_and_an_invalid_backend_fails_its_share() {
    // The test's runtime has one thread, so the proxy draws from this generator.
    fastrand::seed(1);
    let backend = |name, weight| json!({"name": name, "port": 80, "weight": weight});
    let hosts = with_rule("backendRefs", json!([backend("app", 6), backend("other", 3), backend("gone", 1)])).await;
    let mut counts = BTreeMap::<String, u32>::new();
    for _ in 0..300 {
        let answer = hosts.get(Member, "gw", "http://gw/old").await;
        *counts.entry(answer.seen["name"].as_str().map_or(answer.status.to_string(), str::to_owned)).or_default() += 1;
    }
    for (name, expected) in [("a/app", 180), ("a/other", 90), ("500", 30)] {
        assert!(counts[name].abs_diff(expected) < 25, "{counts:?}");
    }

    let hosts = with_rule("backendRefs", json!([backend("app", 0), backend("other", 1)])).await;
    for _ in 0..20 {
        assert_eq!(hosts.get(Member, "gw", "http://gw/old").await.seen["name"], "a/other");
    }
    with_rule("backendRefs", json!([backend("app", 0)])).await.expect(Member, &["gw http://gw/old 500"]).await;
}

#[tokio::test]
async fn the_shorter_timeout_covers_the_headers_and_the_body() {
    with_rule("timeouts", json!({"request": "1h"})).await.expect(Member, &["gw http://gw/old 200"]).await;
    for timeouts in
        [json!({"request": "50ms", "backendRequest": "1h"}), json!({"request": "0s", "backendRequest": "50ms"})]
    {
        with_rule("timeouts", timeouts).await.expect(Member, &["gw http://gw/old/silent 504"]).await;
    }
    // The reply would never end by itself.
    let answer = with_rule("timeouts", json!({"request": "2s"})).await.get(Member, "gw", "http://gw/old/endless").await;
    assert_eq!((answer.status, &answer.seen["name"]), (200, &json!("a/app")));
}

#[tokio::test]
async fn filters_change_the_request_and_its_response() {
    let set = |name| json!({"set": [{"name": name, "value": "1"}], "remove": ["x-gone"]});
    let path = json!({"type": "ReplacePrefixMatch", "replacePrefixMatch": "/new"});
    let filters = json!([
        {"type": "RequestMirror", "requestMirror": {"backendRef": {"name": "other", "port": 80}}},
        {"type": "RequestHeaderModifier", "requestHeaderModifier": set("x-in")},
        {"type": "ResponseHeaderModifier", "responseHeaderModifier": set("x-out")},
        {"type": "URLRewrite", "urlRewrite": {"hostname": "inner.test", "path": path}},
        {"type": "CORS", "cors": {"allowOrigins": ["https://a.test"], "allowMethods": ["PUT"]}},
    ]);
    let hosts = with_rule("filters", filters).await;
    let preflight = "OPTIONS /old HTTP/1.1\r\nHost: gw\r\nOrigin: https://a.test\r\n\
                     Access-Control-Request-Method: PUT\r\nConnection: close\r\n\r\n";
    let answer = send(hosts.connect(Member, "gw", 80, "").await, preflight).await;
    assert!(answer.status == 204 && answer.head.contains("access-control-allow-methods: put"), "{}", answer.head);

    let Answer { head, seen, .. } =
        hosts.get_with(Member, "gw", "http://gw/old/a?b", "X-Gone: 1\r\nOrigin: https://a.test\r\n").await;
    let headers = seen["headers"].to_string();
    assert_eq!(seen["target"], "/new/a?b");
    assert!(
        headers.contains("x-in: 1") && headers.contains("\"host: inner.test") && !headers.contains("x-gone"),
        "{headers}"
    );
    assert!(head.contains("x-out: 1") && head.contains("access-control-allow-origin: https://a.test"), "{head}");
    while hosts.received.lock().len() < 2 {
        tokio::task::yield_now().await;
    }
    hosts.received.lock().sort();
    assert_eq!(*hosts.received.lock(), ["a/app /new/a?b", "a/other /old/a?b"]);
}

#[tokio::test]
async fn redirects_keep_the_query_and_lead_to_a_name_with_a_certificate() {
    let filters = json!([{"type": "RequestRedirect", "requestRedirect": {"scheme": "https", "statusCode": 307}}]);
    let mut hosts = with_rule("filters", filters).await;
    let answer = hosts.get(Member, "gw", "http://gw/old?a").await;
    assert!(answer.status == 307 && answer.head.contains("location: https://gw.tail.test/old?a"), "{}", answer.head);

    hosts.apply(&[ingress("site", &json!({"hostname": "web", "http": "redirect"}), &["/ app"])]);
    for (method, status) in [("GET", 301), ("POST", 308)] {
        let request = format!("{method} /a?b HTTP/1.1\r\nHost: web:80\r\nConnection: close\r\n\r\n");
        let answer = send(hosts.connect(Member, "web", 80, "").await, &request).await;
        assert!(
            answer.status == status && answer.head.contains("location: https://web.tail.test/a?b"),
            "{}",
            answer.head
        );
    }
    assert!(hosts.received.lock().is_empty());
}
