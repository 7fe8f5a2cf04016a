//! Applies the annotations that every kind of source has.

use std::sync::Arc;

use super::Planner;
use crate::crd::names;
use crate::model::port::PortSpec;
use crate::model::{Claim, Fault, Protocol, Reason};

impl Planner<'_> {
    /// Lets pods use a claim's route, if its source asks for that.
    pub(super) fn open_to_pods(&mut self, claim: &Claim, spec: &mut Arc<PortSpec>) {
        let is_wanted = self.options.get(&claim.source.reference()).is_some_and(|options| options.in_cluster);
        let listener = claim.route.listener;
        let is_possible = listener.protocol == Protocol::Tcp && !listener.is_range();
        if is_wanted && !is_possible {
            let advice =
                format!("{} opens only single TCP ports to pods; they must use the Service", names::IN_CLUSTER);
            self.report_to(claim, Fault::new(Reason::IgnoredOption, advice));
        }
        if spec.in_cluster != (is_wanted && is_possible) {
            Arc::make_mut(spec).in_cluster = is_wanted && is_possible;
        }
    }
}
