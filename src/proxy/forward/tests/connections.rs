//! What an edit does to a request that is running.

use futures::FutureExt;

use super::Who::Member;
use super::*;
use crate::model::port::FirstMessage;

/// Returns once the backend has answered.
async fn start(hosts: &Hosts, host: &str, path: &str) -> (Arc<ClientConnection>, Box<dyn Socket>) {
    let client = hosts.client(Member, host, 80).unwrap();
    let mut connection = hosts.serve(Arc::clone(&client), "").await;
    connection.write_all(format!("GET {path}/endless HTTP/1.1\r\nHost: {host}\r\n\r\n").as_bytes()).await.unwrap();
    let mut reply = Vec::new();
    while !reply.ends_with(b"}\n\r\n") {
        assert_ne!(connection.read_buf(&mut reply).await.unwrap(), 0, "{}", String::from_utf8_lossy(&reply));
    }
    (client, connection)
}

/// The check needs no waiting here, so one poll decides it.
async fn is_cut((client, mut connection): (Arc<ClientConnection>, Box<dyn Socket>)) -> bool {
    client.lost_access(FirstMessage::HttpRequest).now_or_never().is_some()
        && connection.read(&mut [0]).await.unwrap() == 0
}

#[tokio::test]
async fn a_running_request_ends_only_when_its_caller_could_not_send_it_again() {
    let on_web = json!({"hostname": "web"});
    let site = ingress("site", &on_web, &["/ app"]);
    let restricted = |name, rule, host| ingress(name, &json!({"hostname": host, "allow": "tag:admin"}), &[rule]);
    for (after, expected) in [
        (vec![ingress("site", &on_web, &["/ other"])], false),
        (vec![ingress("site", &on_web, &["/x app"])], false),
        (vec![site.clone(), restricted("admin", "/y app", "web")], false),
        (vec![ingress("site", &on_web, &["/y app"])], true),
        (vec![restricted("site", "/ app", "web")], true),
        (vec![site.clone(), restricted("admin", "/x other", "web")], true),
        (vec![site.clone(), restricted("admin", "/x/* other", "web")], true),
        (vec![site.clone(), restricted("admin", "/x app", "private")], true),
    ] {
        let mut hosts = Hosts::serving(std::slice::from_ref(&site)).await;
        let connection = start(&hosts, "web", "/x").await;
        hosts.apply(&after);
        assert_eq!(is_cut(connection).await, expected, "{after:?}");
    }
}

#[tokio::test]
async fn a_request_to_another_namespace_ends_with_its_reference_grant() {
    let across = with(route("site", &json!({}), "/", "app"), "/spec/rules/0/backendRefs/0/namespace", "b");
    let unrelated = route("unrelated", &json!({}), "/y", "app");
    for (third, expected) in [(vec![grant(), unrelated], false), (vec![], true)] {
        let mut hosts = Hosts::serving(&[gateway(&json!({})), across.clone(), grant()]).await;
        let connection = start(&hosts, "gw", "").await;
        hosts.apply(&[vec![gateway(&json!({})), across.clone()], third].concat());
        assert_eq!(is_cut(connection).await, expected);
    }
}
