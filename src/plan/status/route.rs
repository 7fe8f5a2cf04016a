//! The state of a granted route, as its source is told about it.

use std::time::Duration;

use jiff::Timestamp;

use crate::crd::TailnetHost;
use crate::crd::conditions::{self, Condition, DEVICE_SYNCED, READY};
use crate::model::{Link, Listener, Reason};

/// A host is not Ready for a moment when it moves to another replica. That is not worth a Warning.
const WARNING_DELAY: Duration = Duration::from_secs(5);

/// Whether clients can use a route under its name and with its tags. None until the host has a Ready condition.
pub fn condition(host: &TailnetHost, listener: Listener) -> Option<Condition> {
    let ready = conditions::get(host.conditions(), READY)?;
    if !is_on_the_tailnet(&ready) {
        return Some(ready);
    }
    let report = host.report()?;
    if let Some(error) = report.dial_failure(listener) {
        let advice = format!("connections fail: {error}; check the Service's targetPort, its pods and NetworkPolicies");
        return Some(Condition::no(Reason::DialFailed, advice));
    }
    let synced = conditions::get(host.conditions(), DEVICE_SYNCED);
    let mismatch = synced.filter(|synced| !synced.is_true && matches!(synced.reason.link(), Link::Tags | Link::Name));
    if mismatch.is_some() {
        return mismatch;
    }
    let name = report.dns_name.as_deref().unwrap_or_default();
    let serving = format!("serving at {name} ({})", report.addresses.join(", "));
    Some(if ready.reason == Reason::NoRelay { ready } else { Condition::yes(Reason::Serving, serving) })
}

/// Whether a host with this Ready condition runs, even if its backends fail.
pub fn is_on_the_tailnet(ready: &Condition) -> bool {
    ready.is_true || ready.reason.link() == Link::Backend
}

/// How much longer to wait before warning that a host is not Ready.
pub fn warning_delay(host: &TailnetHost, now: Timestamp) -> Option<Duration> {
    let ready =
        host.conditions().iter().find(|ready| ready.type_ == READY && ready.reason == Reason::NoReplica.name())?;
    WARNING_DELAY.checked_sub(now.duration_since(ready.last_transition_time.0).unsigned_abs())
}
