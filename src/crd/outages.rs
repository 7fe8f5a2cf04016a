//! The times in which no operator led. The operator's Lease records them, because they do not count as retention.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde_json::json;

const ANNOTATION: &str = "tailport.dev/outages";
const MAX_RECORDED: usize = 50;

/// Each has its start and its end. The oldest comes first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outages(Vec<[Timestamp; 2]>);

impl Outages {
    /// Call this before `lease` is renewed. A gap of up to `tolerance` since the last renewal is no outage.
    pub fn record(lease: &mut Lease, tolerance: Duration, now: Timestamp) -> Self {
        // Without a record, nothing shows that an operator has ever run.
        let unknown = || vec![[Timestamp::UNIX_EPOCH, now]];
        let stored = lease.annotations().get(ANNOTATION).and_then(|text| serde_json::from_str(text).ok());
        let mut all = stored.unwrap_or_else(unknown);
        let renewed = lease.spec.as_ref().and_then(|spec| Some(spec.renew_time.as_ref()?.0));
        let is_long =
            |since: &Timestamp| Duration::try_from(now.duration_since(*since)).is_ok_and(|gap| gap > tolerance);
        all.extend(renewed.filter(is_long).map(|since| [since, now]));
        if all.len() > MAX_RECORDED {
            // The two oldest become one, which can only lengthen a retention.
            let [start, _] = all.remove(0);
            all.iter_mut().take(1).for_each(|next| next[0] = start);
        }
        lease.annotations_mut().insert(ANNOTATION.to_owned(), json!(all).to_string());
        Self(all)
    }

    /// When operators will have run for `period` after `start`, unless another outage comes.
    pub fn after(&self, mut start: Timestamp, mut period: Duration) -> Timestamp {
        for &[from, to] in &self.0 {
            let before = Duration::try_from(from.duration_since(start)).unwrap_or_default();
            let Some(rest) = period.checked_sub(before).filter(|rest| !rest.is_zero()) else { break };
            (start, period) = (start.max(to), rest);
        }
        start.checked_add(period).unwrap_or(Timestamp::MAX)
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;

    use super::*;

    /// An operator renews its Lease at these seconds, and tolerates a gap of 20.
    fn end_of(period: u64, start: i64, renewals: impl IntoIterator<Item = i64>) -> i64 {
        let (mut lease, mut outages) = (Lease::default(), Outages::default());
        for now in renewals.into_iter().map(|second| Timestamp::from_second(second).unwrap()) {
            outages = Outages::record(&mut lease, Duration::from_secs(20), now);
            lease.spec.get_or_insert_default().renew_time = Some(MicroTime(now));
        }
        assert!(outages.0.len() <= MAX_RECORDED);
        outages.after(Timestamp::from_second(start).unwrap(), Duration::from_secs(period)).as_second()
    }

    #[test]
    fn only_the_time_in_which_an_operator_ran_counts() {
        assert_eq!(end_of(50, 110, [100, 120, 140]), 160);
        assert_eq!(end_of(50, 110, [100, 120, 1000]), 1040);
        assert_eq!(end_of(5, 110, [100, 120, 1000]), 115);
        assert_eq!(end_of(50, 110, [100, 120, 1000, 1020, 2000]), 2020);
        assert_eq!(end_of(50, 1010, [100, 120, 1000, 1020]), 1060);
        assert_eq!(end_of(50, 110, [1000]), 1050, "a new Lease");
        assert_eq!(end_of(0, 110, [1000]), 110);
        assert_eq!(end_of(50, 110, (1..100).map(|number| number * 100)), 9950);
    }
}
