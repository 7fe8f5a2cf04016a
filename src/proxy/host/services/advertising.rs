//! When a replica advertises one Tailscale Service.

use std::time::Duration;

use tokio::time::Instant;

/// Tailscale may tell a device of an approval only when it advertises the Service after a pause like this.
const PAUSE: Duration = Duration::from_secs(2);
/// How long an approval gets to arrive before each such pause. The last wait repeats.
const WAITS: [Duration; 3] = [Duration::from_millis(500), Duration::from_secs(8), Duration::from_secs(30)];

#[derive(Clone, Copy, PartialEq)]
pub enum Approval {
    Missing,
    /// The operator has recorded one, and the device has not got it.
    Expected,
    Seen,
}

#[derive(Default)]
pub struct Advertising {
    /// When the next pause begins, and how many there have been.
    next_pause: Option<(Instant, usize)>,
    /// A Service that has had clients is not taken from them for a new certificate.
    has_served: bool,
}

impl Advertising {
    /// `can_serve` is false while clients are better off at another replica or installation.
    pub fn is_active(&mut self, approval: Approval, can_serve: bool, now: Instant) -> bool {
        self.has_served |= can_serve && approval == Approval::Seen;
        if approval != Approval::Expected {
            self.next_pause = None;
            // A policy may approve only what is advertised, and without an approval no client comes.
            return can_serve || self.has_served || approval == Approval::Missing;
        }
        let wait = |pauses: usize| WAITS.get(pauses).or(WAITS.last()).copied().unwrap_or_default();
        let (start, pauses) = self.next_pause.get_or_insert((now + wait(0), 0));
        if now >= *start + PAUSE {
            *pauses += 1;
            *start = now + wait(*pauses);
        }
        // A certificate needs the approval, so even a Service that cannot serve is advertised after a pause.
        now < *start && (can_serve || *pauses > 0)
    }

    /// When `is_active` changes by itself.
    pub fn next_change(&self, now: Instant) -> Option<Instant> {
        self.next_pause.map(|(start, _)| if now < start { start } else { start + PAUSE })
    }
}

#[cfg(test)]
mod tests {
    use super::Approval::{Expected, Missing, Seen};
    use super::*;

    #[test]
    fn a_service_is_advertised_again_for_its_approval_and_waits_for_its_certificate() {
        let (mut advertising, start) = (Advertising::default(), Instant::now());
        for (second, approval, can_serve, expected) in [
            (0, Missing, false, true),
            (1, Expected, false, false),
            (2, Expected, false, false),
            (4, Expected, false, true),
            (13, Expected, true, false),
            (15, Expected, true, true),
            (16, Seen, false, false),
            (17, Seen, true, true),
            (18, Seen, false, true),
        ] {
            let is_active = advertising.is_active(approval, can_serve, start + Duration::from_secs(second));
            assert_eq!(is_active, expected, "at {second} s");
        }
    }
}
