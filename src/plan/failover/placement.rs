//! Which replica runs which host. Each replica decides for itself, from the same facts.

use std::time::Duration;

use super::lease_table::Member;
use crate::crd::{Login, TailnetHost};
use crate::model::digest;

/// Whether a host should be running, and this replica is one that may run it.
pub fn may_run(host: &TailnetHost, group: &str, replica: &str) -> bool {
    let to_log_out = host.spec.log_out && !matches!(host.login(), Some(Login::LoggedOut));
    host.spec.group == group
        && host.spec.key.is_some()
        && host.own_replica().is_none_or(|own| own == replica)
        && (host.is_claimed() || to_log_out)
}

/// Uses rendezvous hashing, so that adding or removing a replica moves only that replica's share of the hosts.
pub fn preferred<'a>(host: &str, replicas: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    replicas.into_iter().max_by_key(|replica| digest(&[replica, host]))
}

/// The replicas that can take hosts.
pub fn available_replicas<'a>(members: &'a [Member], group: &'a str) -> impl Iterator<Item = &'a str> + Clone {
    members
        .iter()
        .filter(move |member| member.group == group && member.holder.is_some() && !member.draining)
        .map(|member| member.replica.as_str())
}

/// Whether no other replica can be running the host. `members` must have been read after `host`.
pub fn is_free(host: &TailnetHost, members: &[Member], my_id: &str) -> bool {
    let Some(holder) = host.holder() else { return true };
    // Any proxy can write any id on its own Lease, so only the holder's Lease counts.
    let holds_lease = |member: &Member| member.replica == holder.replica && member.holder.as_ref() == Some(&holder.id);
    holder.id == my_id || !members.iter().any(holds_lease)
}

/// A connection that is younger than this will probably end soon, as one for a single request does.
const BRIEF: Duration = Duration::from_secs(2);
/// How long handshakes get to finish, once new ones are paused.
const HANDSHAKE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub enum HostActivity {
    Idle(Duration),
    /// The ages of its connections.
    Busy {
        oldest: Duration,
        youngest: Duration,
    },
}

impl HostActivity {
    pub fn idle_for(self) -> Option<Duration> {
        if let Self::Idle(time) = self { Some(time) } else { None }
    }
}

/// The state of a replica that wants to give a host away.
#[derive(Clone, Copy)]
#[expect(clippy::struct_excessive_bools)] // they are independent facts
pub struct Drain {
    pub overdue: bool,
    pub has_successor: bool,
    pub all_idle: bool,
    /// False for a replica's own host, which no other replica takes.
    pub can_move: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HandoverStep {
    Serve,
    /// New connections get no answer, so their clients try again at the next replica.
    Pause,
    Release,
}

/// Without a successor, an early release would only lengthen the outage. So would a pause that waits for a long connection.
pub fn handover(drain: Drain, activity: HostActivity, paused_for: Duration) -> HandoverStep {
    let (is_due, is_quiet) = match activity {
        HostActivity::Idle(time) => (drain.has_successor, time >= BRIEF || paused_for >= HANDSHAKE),
        HostActivity::Busy { oldest, youngest } => {
            (drain.has_successor && drain.can_move && oldest < BRIEF, youngest >= BRIEF && paused_for >= HANDSHAKE)
        }
    };
    if !(is_due || drain.overdue || drain.all_idle) {
        HandoverStep::Serve
    } else if is_quiet || !drain.can_move || paused_for >= BRIEF + HANDSHAKE {
        HandoverStep::Release
    } else {
        HandoverStep::Pause
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::coordination::v1::Lease;
    use serde_json::{from_value, json};

    use super::*;
    use crate::crd::TailnetHostSpec;

    #[test]
    fn another_groups_lease_neither_holds_a_host_nor_takes_one() {
        let holder = json!({"group": "main", "replica": "tailport-main-0", "id": "dead"});
        let mut host = TailnetHost::new("db", TailnetHostSpec::default());
        host.status = from_value(json!({"proxy": {"holder": holder, "login": "Running"}})).unwrap();
        let members = |name: &str| {
            let metadata = json!({"name": name, "labels": {"tailport.dev/group": "main"}});
            [Member::read(
                &from_value::<Lease>(json!({"metadata": metadata, "spec": {"holderIdentity": "dead"}})).unwrap(),
            )]
        };
        for (lease, is_ours) in [("tailport-main-0", true), ("tailport-other-0", false), ("tailport-main-0-0", false)] {
            assert_eq!(is_free(&host, &members(lease), "me"), !is_ours, "{lease}");
            assert_eq!(available_replicas(&members(lease), "main").count(), usize::from(is_ours), "{lease}");
        }
    }

    #[test]
    fn hosts_spread_evenly_and_a_new_replica_takes_only_its_share() {
        let replicas = ["r-0", "r-1", "r-2", "r-3"];
        let mut moved = 0;
        for host in (0..2000).map(|number| format!("host{number}")) {
            let (before, after) = (preferred(&host, replicas[..3].to_vec()), preferred(&host, replicas));
            if before != after {
                assert_eq!(after, Some("r-3"));
                moved += 1;
            }
        }
        assert!((430..570).contains(&moved), "{moved}");
    }

    #[test]
    fn a_host_is_paused_only_for_connections_that_will_end_soon() {
        use HandoverStep::{Pause, Release, Serve};
        let millis = Duration::from_millis;
        let (idle, busy) = (
            |time| HostActivity::Idle(millis(time)),
            |a, b| HostActivity::Busy { oldest: millis(a), youngest: millis(b) },
        );
        let alone = Drain { overdue: false, has_successor: false, all_idle: false, can_move: true };
        let (usual, overdue) = (Drain { has_successor: true, ..alone }, Drain { overdue: true, ..alone });
        for (row, (drain, activity, paused_for, expected)) in [
            (alone, idle(9000), 0, Serve),
            (usual, idle(9000), 0, Release),
            (usual, idle(10), 0, Pause),
            (usual, busy(50, 10), 0, Pause),
            (usual, busy(350, 310), 300, Pause),
            (usual, idle(10), 300, Release),
            (usual, busy(2100, 2100), 2000, Serve),
            (usual, busy(50, 10), 3000, Release),
            (overdue, busy(9000, 10), 0, Pause),
            (overdue, busy(9000, 9000), 300, Release),
            (Drain { can_move: false, ..usual }, busy(50, 10), 0, Serve),
            (Drain { can_move: false, ..usual }, idle(10), 0, Release),
        ]
        .into_iter()
        .enumerate()
        {
            assert_eq!(handover(drain, activity, millis(paused_for)), expected, "row {row}");
        }
    }
}
