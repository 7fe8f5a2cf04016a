//! A canary Ingress's share of its main Ingress's requests.

use super::values::{Values, parse_bool, parse_number, parse_token};
use crate::model::port::{Rule, WeightedBackend};
use crate::model::sending::Canary;
use crate::model::{Pattern, Target};

pub struct CanaryShare {
    weight: u32,
    total: u32,
    by: Option<Canary>,
}

impl CanaryShare {
    /// An Ingress whose `canary` cannot be read must not compete with its main Ingress, so it counts as a canary.
    pub(super) fn read(values: &mut Values) -> Option<Self> {
        values.text("canary")?;
        values.routing("canary", parse_bool).unwrap_or(true).then_some(())?;
        // ingress-nginx takes a smaller total as 100 too.
        let total = values.routing("canary-weight-total", parse_number).unwrap_or(0).max(100);
        let weight = values.routing("canary-weight", parse_number).unwrap_or(0).min(total);
        let header = values.routing("canary-by-header", parse_token);
        let value = values.routing("canary-by-header-value", Pattern::literal);
        let value = value.or_else(|| values.routing("canary-by-header-pattern", Pattern::anywhere));
        let cookie = values.routing("canary-by-cookie", parse_token);
        if value.is_some() && header.is_none() {
            values.warn("canary-by-header", "it is missing, so the header's value has no effect; name the header");
        }
        Some(Self {
            weight,
            total,
            by: (header.is_some() || cookie.is_some()).then_some(Canary { header, value, cookie }),
        })
    }

    pub fn add_to(&self, rule: &mut Rule, target: &Target) {
        rule.backends.iter_mut().for_each(|main| main.weight = self.total - self.weight);
        rule.backends.push(WeightedBackend {
            name: Some(target.clone().into()),
            weight: self.weight,
            filters: Vec::new(),
        });
        rule.canary.clone_from(&self.by);
    }
}
