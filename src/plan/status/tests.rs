use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::apps::v1::StatefulSet;
use serde_json::{Value, json};

use super::{group, host, service};
use crate::crd::conditions::{self, Condition, DEVICE_SYNCED, READY};
use crate::crd::{Login, ProxyReport, TailnetHost};
use crate::model::{Fault, Reason};
use crate::plan::fixtures::{self as f, at, condition};

fn updated(patch: &Value, synced: Option<&Condition>, second: i64) -> TailnetHost {
    let (mut updated, pod) = (Arc::unwrap_or_clone(f::host("db", patch)), f::pod("tailport-default-0", &json!({})));
    let facts = host::HostFacts {
        holder_pod: Some(&pod),
        device_synced: synced,
        deadline: None,
        hosts_per_replica: 1,
        behind_for: Duration::from_secs(second.unsigned_abs().saturating_sub(100)),
        now: at(second),
    };
    host::update(&mut updated, &facts);
    updated
}

fn ready_of(host: &TailnetHost) -> Option<(bool, Reason)> {
    conditions::get(host.conditions(), READY).map(|ready| (ready.is_true, ready.reason))
}

fn proxy(report: &Value) -> Value {
    json!({"status": {"proxy": report}})
}

#[test]
fn a_host_is_ready_only_if_its_holder_serves_the_current_spec() {
    let route = |port: u16| json!({"protocol": "TCP", "port": port, "source": "Service a/b", "backend": "a/b:1", "problem": "gone"});
    let mut kept = route(2);
    kept["addresses"] = json!(["10.0.0.1:1"]);
    for (patch, expected) in [
        (json!({}), Some((true, Reason::Serving))),
        (json!({"spec": {"routes": [route(1), kept]}}), Some((true, Reason::Degraded))),
        (json!({"spec": {"routes": [route(1)]}}), Some((false, Reason::NoBackend))),
        (json!({"spec": {"keptBecause": "a typo"}}), Some((false, Reason::Unclaimed))),
        (json!({"spec": {"key": null}}), Some((false, Reason::WaitingForKey))),
        (json!({"metadata": {"generation": 2}}), None),
        (proxy(&json!({"holder": {"id": "an-earlier-pod/1"}})), Some((false, Reason::NoReplica))),
        (dial_failure(), Some((false, Reason::NoBackend))),
        (proxy(&json!({"noRelay": true})), Some((false, Reason::NoRelay))),
        (proxy(&json!({"noRelay": true, "peers": {"direct": 1, "relayed": 0}})), Some((true, Reason::NoRelay))),
        (proxy(&json!({"keyGeneration": 0})), Some((false, Reason::Connecting))),
        (proxy(&json!({"login": "NeedsApproval"})), Some((false, Reason::NeedsApproval))),
        (proxy(&json!({"certificateProblem": "none yet"})), Some((false, Reason::NoCertificate))),
        (
            proxy(&json!({"memoryShortage": {"limitBytes": 1, "peers": 1, "hostBytes": 1}})),
            Some((false, Reason::MemoryLimit)),
        ),
    ] {
        assert_eq!(ready_of(&updated(&patch, None, 100)), expected, "{patch}");
    }
    let long_behind = updated(&json!({"metadata": {"generation": 2}}), None, 108);
    assert_eq!(ready_of(&long_behind), Some((false, Reason::SpecNotLoaded)));
}

fn dial_failure() -> Value {
    proxy(&json!({"dialFailures": [{"port": 80, "protocol": "TCP", "error": "refused"}]}))
}

#[test]
fn a_device_failure_shows_in_ready_only_if_it_keeps_the_host_down() {
    for (login, failure, expected) in [
        ("Starting", Reason::TagsRefused, Reason::TagsRefused),
        ("Starting", Reason::NameTaken, Reason::Connecting),
        ("Failed", Reason::TagsRefused, Reason::ProxyFailed),
        ("Running", Reason::ControlPlaneUnavailable, Reason::Serving),
        ("Running", Reason::DevicesVanished, Reason::DevicesVanished),
    ] {
        let host = updated(&proxy(&json!({"login": login})), Some(&Condition::no(failure, "")), 100);
        assert_eq!(ready_of(&host).unwrap().1, expected, "{login} {failure}");
        assert_eq!(conditions::get(host.conditions(), DEVICE_SYNCED).unwrap().reason, failure);
    }
}

#[test]
fn only_a_new_hosts_first_moments_go_unreported() {
    let starting = proxy(&json!({"login": "Starting"}));
    let was_ready =
        json!({"status": {"proxy": {"login": "Starting"}, "conditions": [condition(READY, true, "Serving")]}});
    let (issued, refused) = (Condition::yes(Reason::KeyIssued, ""), Condition::no(Reason::TagsRefused, ""));
    for (patch, synced, second, expected) in [
        (&starting, &issued, 7, None),
        (&starting, &issued, 9, Some(Reason::Connecting)),
        (&starting, &refused, 1, Some(Reason::TagsRefused)),
        (&was_ready, &issued, 1, Some(Reason::Connecting)),
        (&json!({}), &issued, 1, Some(Reason::Serving)),
    ] {
        let host = updated(patch, Some(synced), second);
        assert_eq!(ready_of(&host).map(|ready| ready.1), expected, "{patch} at {second}");
        assert_eq!(host.conditions().is_empty(), expected.is_none());
    }
}

#[test]
fn a_proxy_delays_no_report_of_a_problem() {
    for (stored, has_id, login, message, is_delayed) in [
        ("Starting", true, Login::Starting, None, true),
        ("Starting", false, Login::Running, None, true),
        ("Starting", true, Login::Running, None, false),
        ("Starting", false, Login::Starting, Some("no route to the server"), false),
        ("Starting", false, Login::Refused, None, false),
        ("Running", true, Login::Starting, None, false),
    ] {
        let host = f::host(
            "db",
            &json!({"spec": {"deviceID": has_id.then_some("1")}, "status": {"proxy": {"login": stored}}}),
        );
        let next = ProxyReport { login, message: message.map(Into::into), ..host.report().unwrap().clone() };
        assert_eq!(!host::report_delay(&host, &next).is_zero(), is_delayed, "{stored} to {login:?}");
    }
}

#[test]
fn a_groups_ready_names_the_first_thing_that_is_missing() {
    let (works, rejected) = (Condition::yes(Reason::Connected, ""), Condition::no(Reason::CredentialsRejected, ""));
    let no_class = Fault::new(Reason::ProxyClassNotFound, "");
    for (kind, updated_replicas, control, fault, expected) in [
        ("ingress", 2, Some(&works), None, Reason::Available),
        ("ingress", 2, None, None, Reason::CheckingCredentials),
        ("ingress", 1, Some(&works), None, Reason::RollingOut),
        ("ingress", 1, Some(&rejected), None, Reason::CredentialsRejected),
        ("ingress", 1, Some(&rejected), Some(&no_class), Reason::ProxyClassNotFound),
        ("egress", 2, Some(&works), None, Reason::HostsMissing),
    ] {
        let counts =
            json!({"observedGeneration": 1, "replicas": 2, "readyReplicas": 2, "updatedReplicas": updated_replicas});
        let set = f::object::<StatefulSet>("set", &json!({"status": counts}), &json!({}));
        let mut group = Arc::unwrap_or_clone(f::group("default", &json!({"spec": {"type": kind}})));
        let (ready, retained) =
            (updated(&json!({}), None, 100), f::host("old", &json!({"spec": {"unclaimedSince": at(0)}})));
        let status = group::plan(&group::GroupFacts {
            group: &group,
            namespace: "op",
            stateful_set: Some(&set),
            operator: None,
            fault,
            group_hosts: &[&ready, &retained],
            ports: <_>::default(),
            control,
            next_key: None,
            now: at(0),
        });
        assert_eq!((conditions::get(&status.conditions, READY).unwrap().reason, status.hosts), (expected, 1));
        let is_waiting = [Reason::RollingOut, Reason::CheckingCredentials].contains(&expected);
        assert_eq!(conditions::get(&status.conditions, conditions::RECONCILING).is_some(), is_waiting);

        group.status = Some(status.clone());
        let changed = [(1, 2), (2, 2), (2, 1)].map(|(hosts, replicas)| {
            group::only_the_hosts_differ(&group, &crate::crd::ProxyGroupStatus { replicas, hosts, ..status.clone() })
        });
        assert_eq!(changed, [false, true, false]);
    }
}

#[test]
fn a_service_reports_its_worst_route_and_lists_the_addresses_of_running_hosts() {
    let (ready, down) = (updated(&json!({}), None, 100), updated(&proxy(&json!({"login": "Failed"})), None, 100));
    let refusing = updated(&dial_failure(), None, 100);
    let failing = |reason| updated(&json!({}), Some(&Condition::no(reason, "")), 100);
    let [retagging, renamed, unlisted] =
        [Reason::TagsRefused, Reason::NameTaken, Reason::ControlPlaneUnavailable].map(failing);
    for (hosts, reason, entries) in [
        (vec![&ready], Reason::Serving, 2),
        (vec![&down, &ready], Reason::ProxyFailed, 2),
        (vec![&down], Reason::ProxyFailed, 0),
        (vec![&refusing], Reason::DialFailed, 2),
        (vec![&retagging], Reason::TagsRefused, 2),
        (vec![&renamed], Reason::NameTaken, 2),
        (vec![&unlisted], Reason::Serving, 2),
        (vec![], Reason::Connecting, 0),
    ] {
        let key = ready.spec.routes[0].key.clone();
        let routes: Vec<_> = hosts.into_iter().map(|host| (host, &key)).collect();
        let (condition, ingress) = service::status(&routes, &[]);
        assert_eq!((condition.reason, condition.is_true, ingress.len()), (reason, reason == Reason::Serving, entries));
        assert!(ingress.iter().all(|entry| entry.ip.is_none() || entry.ip_mode.as_deref() == Some("Proxy")));
    }
}

#[test]
fn a_service_captures_only_the_addresses_of_its_own_namespaces_host() {
    let (host, annotations) = (updated(&json!({}), None, 100), json!({"tailport.dev/ip-mode": "VIP"}));
    let key = host.spec.routes[0].key.clone();
    for (name, mode) in [("op/db", "VIP"), ("guest/db", "Proxy")] {
        let asking = f::service(name, &json!({"metadata": {"annotations": annotations}}));
        let (_, ingress) = service::of_service(&asking, &[(&host, &key)], &[]);
        assert_eq!(ingress.iter().filter_map(|entry| entry.ip_mode.as_deref()).collect::<Vec<_>>(), [mode]);
    }
}
