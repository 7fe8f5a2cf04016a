//! The report for a host that is a Tailscale Service, made from those of its group's replicas.

use kube::ResourceExt;

use crate::crd::{Login, ProxyReport, TailnetHost, TlsReport};

/// `replicas` are the hosts of running replicas, sorted by name. The control server may send clients to any replica
/// that is approved, so a problem on one of those counts.
pub fn report(host: &TailnetHost, replicas: &[&TailnetHost]) -> Option<ProxyReport> {
    let name = host.name_any();
    let own =
        replicas.iter().filter(|replica| replica.spec.group == host.spec.group && !host.service_addresses().is_empty());
    let reports = own.filter_map(|replica| replica.report().filter(|report| report.login == Login::Running));
    let (mut serving, waiting): (Vec<_>, Vec<_>) =
        reports.filter_map(|device| Some((device, device.services.get(&name)?))).partition(|(_, it)| it.approved);
    let Some(&(device, first)) = serving.first() else {
        // The Service keeps its name and addresses while no replica serves it.
        let last =
            host.report().filter(|last| !last.addresses.is_empty() && last.addresses == host.service_addresses());
        let ProxyReport { dns_name, addresses, .. } = last.cloned().unwrap_or_default();
        let holder = waiting.first().and_then(|(device, _)| device.holder.clone());
        let message = Some("no replica is approved for the Service yet".to_owned());
        let report = ProxyReport { holder, message, dns_name, addresses, ..ProxyReport::default() };
        return (last.is_some() || !waiting.is_empty()).then_some(report);
    };
    let mut dial_failures: Vec<_> = serving.iter().flat_map(|(_, service)| service.dial_failures.clone()).collect();
    dial_failures.sort_by_key(|failure| (failure.port, failure.protocol, failure.rule.clone()));
    dial_failures.dedup_by_key(|failure| (failure.port, failure.protocol, failure.rule.clone()));
    let domain = device.dns_name.as_ref().and_then(|own| own.split_once('.')).map_or("", |(_, domain)| domain);
    let report = ProxyReport {
        holder: device.holder.clone(),
        login: Login::Running,
        observed_generation: Some(
            serving.iter().map(|(_, service)| service.generation).fold(first.generation, i64::min),
        ),
        dns_name: Some(format!("{}.{domain}", host.spec.hostname)),
        addresses: host.service_addresses().to_vec(),
        no_relay: serving.iter().any(|(device, _)| device.no_relay),
        peers: serving.iter().filter(|(device, _)| device.no_relay).find_map(|(device, _)| device.peers),
        dial_failures,
        unreachable: first.unreachable.clone(),
        ..ProxyReport::default()
    };
    serving.sort_by_key(|(_, service)| {
        service.tls.as_ref().map(|tls| (tls.ports.len(), tls.problem.is_none(), tls.renewal_problem.is_none()))
    });
    let tls: TlsReport = serving.first().and_then(|(_, worst)| worst.tls.clone()).unwrap_or_default();
    Some(ProxyReport { tls: Some(tls), ..report })
}
