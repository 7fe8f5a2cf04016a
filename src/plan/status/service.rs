//! The status of an exposed Service.

use k8s_openapi::api::core::v1::LoadBalancerIngress;

use crate::crd::TailnetHost;
use crate::crd::conditions::{self, Condition, READY};
use crate::model::{Problem, Reason};

/// A Service's condition and addresses, from its hosts and its problems.
pub fn status(hosts: &[&TailnetHost], problems: &[&Problem]) -> (Condition, Vec<LoadBalancerIngress>) {
    let state = |host: &TailnetHost| conditions::get(host.conditions(), READY);
    let serving = hosts
        .iter()
        .filter(|host| state(host).is_some_and(|condition| condition.is_true))
        .filter_map(|host| host.report());
    let mut places = Vec::new();
    let mut ingress = Vec::new();
    for report in serving {
        // Without the Proxy mode, kube-proxy would capture the cluster's own traffic to these addresses.
        let address = |ip: &String| LoadBalancerIngress {
            ip: Some(ip.clone()),
            ip_mode: Some("Proxy".to_owned()),
            ..LoadBalancerIngress::default()
        };
        ingress.push(LoadBalancerIngress { hostname: report.dns_name.clone(), ..LoadBalancerIngress::default() });
        ingress.extend(report.addresses.iter().map(address));
        places.push(format!("{} ({})", report.dns_name.as_deref().unwrap_or_default(), report.addresses.join(", ")));
    }
    let listed = problems.iter().map(ToString::to_string).collect::<Vec<_>>().join(". ");
    let condition = match (places.is_empty(), hosts.first(), problems.first()) {
        (false, _, None) => Condition::yes(Reason::Serving, format!("serving at {}", places.join(" and "))),
        (false, _, Some(_)) => {
            Condition::yes(Reason::Degraded, format!("serving at {}; {listed}", places.join(" and ")))
        }
        (true, None, Some(problem)) => Condition::no(problem.fault.reason, listed),
        (true, host, _) => host
            .and_then(|host| state(host))
            .unwrap_or_else(|| Condition::no(Reason::Connecting, "the host is being created")),
    };
    (condition, ingress)
}
