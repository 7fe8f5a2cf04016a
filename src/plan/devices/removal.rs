//! Deletes a host that the user has removed.

use std::time::Duration;

use jiff::Timestamp;

use super::{DeviceFacts, Step, View, has_passed};
use crate::crd::{Identity, Login, Outages, ProxyGroup, TailnetHost};

/// How long a host's deletion waits for its proxy to release it, or to log it out.
const PROXY_TIMEOUT: Duration = Duration::from_secs(30);

/// The control server drops an ephemeral device soon anyway.
const EPHEMERAL_RETENTION: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct Retention {
    pub period: Duration,
    pub outages: Outages,
}

impl Retention {
    pub fn end(&self, since: Timestamp, is_ephemeral: bool) -> Timestamp {
        self.outages.after(since, if is_ephemeral { self.period.min(EPHEMERAL_RETENTION) } else { self.period })
    }
}

/// When an unclaimed host will be deleted. None if there is a reason to keep it. `group` is the host's group, if it
/// exists.
pub fn deadline(host: &TailnetHost, retention: &Retention, group: Option<&ProxyGroup>) -> Option<Timestamp> {
    let since = host.spec.unclaimed_since.as_ref()?.0;
    if host.spec.kept_because.is_some() {
        None
    } else if host.hands_device_over() || host.spec.republish || host.spec.evicted {
        Some(since)
    } else {
        Some(retention.end(since, group.is_some_and(|group| group.spec.ephemeral)))
    }
}

/// Whether a group that is being deleted still needs its pods for this host: to stop it, or to log it out.
///
/// Without that wait, a new group of the same name could start a host that an old pod still runs.
pub fn delays_group_deletion(host: &TailnetHost, deadline: Option<Timestamp>, now: Timestamp) -> bool {
    let Some(since) = &host.spec.unclaimed_since else { return true };
    let is_due = deadline.is_some_and(|deadline| deadline <= now);
    (host.holder().is_some() || is_due) && !has_passed(PROXY_TIMEOUT, since.0, now)
}

/// Whether no replica can be running the host.
pub fn has_stopped(host: &TailnetHost, now: Timestamp) -> bool {
    let since = host.spec.unclaimed_since.as_ref();
    since.is_some_and(|since| host.holder().is_none() || has_passed(PROXY_TIMEOUT, since.0, now))
}

pub(super) fn decide(facts: &DeviceFacts) -> Step {
    let host = facts.host;
    let Some(deadline) = facts.deadline.filter(|deadline| *deadline <= facts.now) else { return Step::Idle(None) };
    if matches!(facts.view, View::Pending) && (host.spec.key.is_some() || facts.identity.present().is_some()) {
        return Step::List;
    }
    // Only the host's spec remembers that the entry is the operator's.
    if host.spec.split_dns.is_some() && !matches!(facts.view, View::NoApi) {
        return Step::Idle(None);
    }
    let logs_out = matches!(facts.view, View::NoApi)
        && !host.hands_device_over()
        && facts.identity.present().is_some_and(Identity::is_registered);
    let proxy_is_done = if logs_out {
        matches!(host.login(), Some(Login::LoggedOut | Login::Refused))
    } else {
        host.holder().is_none()
    };
    if proxy_is_done || has_passed(PROXY_TIMEOUT, deadline, facts.now) && (host.spec.log_out || !logs_out) {
        Step::Retire
    } else if logs_out && !host.spec.log_out {
        Step::LogOut
    } else {
        Step::Idle(None)
    }
}
