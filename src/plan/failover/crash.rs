//! Frees the hosts of a proxy that has exited. The kubelet waits longer before each restart, and the other replicas
//! would wait for its Lease to expire.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::lease_table::Member;
use crate::crd::Holder;

/// Every process that renewed the pod's Lease before this time has exited. None while the proxy runs.
pub fn ended_by(pod: &Pod) -> Option<Timestamp> {
    let status = pod.status.as_ref()?.container_statuses.as_ref()?.iter().find(|status| status.name == "proxy")?;
    let state = status.state.as_ref().filter(|state| state.running.is_none())?;
    let exit = state.terminated.as_ref().or_else(|| status.last_state.as_ref()?.terminated.as_ref())?;
    // The time is rounded down. Without a back-off, the next process may start within the same second.
    let backs_off = state.waiting.as_ref().is_some_and(|waiting| waiting.reason.as_deref() == Some("CrashLoopBackOff"));
    Some(exit.finished_at.as_ref()?.0 + SignedDuration::from_secs(backs_off.into()))
}

/// The Lease without its holder, if that has exited. Both times are from the clock of the pod's node.
pub fn cleared(lease: &Lease, pod: &Pod, now: Timestamp) -> Option<Lease> {
    let is_of_pod = Some(Holder::pod_uid(&Member::read(lease).holder?)) == pod.uid().as_deref();
    let has_exited = lease.spec.as_ref()?.renew_time.as_ref()?.0 < ended_by(pod)?;
    (is_of_pod && has_exited).then(|| Member::default().written_to(lease.clone(), now))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::plan::fixtures as f;

    #[test]
    fn only_the_lease_of_a_process_that_has_exited_is_cleared() {
        let at = |millis| Timestamp::from_millisecond(millis).unwrap();
        let exit = json!({"terminated": {"exitCode": 137, "finishedAt": at(10_000)}});
        for (state, holder, renewed, expected) in [
            (&exit, "uid/a", 9_900, true),
            (&json!({"waiting": {"reason": "CrashLoopBackOff"}}), "uid/a", 10_900, true),
            (&exit, "uid/a", 10_900, false),
            (&exit, "uid/a", 20_000, false),
            (&exit, "other/a", 9_900, false),
            (&json!({"running": {}}), "uid/a", 9_900, false),
        ] {
            let status = json!({"name": "proxy", "state": state, "lastState": exit});
            let pod = f::pod("p", &json!({"metadata": {"uid": "uid"}, "status": {"containerStatuses": [status]}}));
            let member = Member { holder: Some(holder.to_owned()), ..Member::default() };
            let lease = cleared(&member.written_to(Lease::default(), at(renewed)), &pod, at(11_000));
            assert_eq!(lease.map(|lease| Member::read(&lease).holder), expected.then_some(None), "{status} {renewed}");
        }
    }
}
