//! Divides a limit between namespaces, so that no tenant can use all of it.
//!
//! The last tenth is kept for the operator's namespace. The tenth before that is kept for tenants that use less than a
//! hundredth.

use std::collections::BTreeMap;

/// The use of one limit. In all methods, `tenant` is None for the operator's namespace.
pub struct Shares {
    limit: usize,
    administrators: usize,
    tenants: BTreeMap<String, usize>,
    /// What all tenants use within their first hundredth.
    small: usize,
    /// What all tenants use beyond their first hundredth.
    large: usize,
}

impl Shares {
    pub fn new(limit: usize) -> Self {
        Self { limit, administrators: 0, tenants: BTreeMap::new(), small: 0, large: 0 }
    }

    fn percent(&self, percent: usize) -> usize {
        self.limit * percent / 100
    }

    pub fn used_by(&self, tenant: &str) -> usize {
        self.tenants.get(tenant).copied().unwrap_or(0)
    }

    /// Counts `amount` even if it does not fit, because what is already served is never refused.
    pub fn add(&mut self, tenant: Option<&str>, amount: usize) {
        let Some(tenant) = tenant else { return self.administrators += amount };
        let small = self.percent(1).saturating_sub(self.used_by(tenant)).min(amount);
        self.small += small;
        self.large += amount - small;
        *self.tenants.entry(tenant.to_owned()).or_default() += amount;
    }

    /// Checks that `amount` more would fit. The error names the limit, and `unit` is what that counts.
    ///
    /// What tenants use beyond their share does not count against the shares that are kept for others.
    pub fn check(&self, tenant: Option<&str>, amount: usize, unit: &str) -> Result<(), String> {
        let (by_tenants, ceiling) = match tenant {
            None => ((self.small + self.large).min(self.percent(90)), self.limit),
            Some(tenant) if self.used_by(tenant) + amount <= self.percent(1) => {
                (self.small + self.large.min(self.percent(80)), self.percent(90))
            }
            Some(_) => (self.small + self.large, self.percent(80)),
        };
        if self.administrators + by_tenants + amount <= ceiling {
            return Ok(());
        }
        let limit = self.limit;
        Err(match tenant {
            None => format!("its limit of {limit} {unit}"),
            Some(_) => format!("{ceiling} of its limit of {limit} {unit}, and keeps the rest for other namespaces"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(shares: &mut Shares, tenant: Option<&str>) -> usize {
        let mut added = 0;
        while shares.check(tenant, 1, "hosts").is_ok() {
            shares.add(tenant, 1);
            added += 1;
        }
        added
    }

    #[test]
    fn a_tenth_is_kept_for_small_tenants_and_a_tenth_for_administrators() {
        let mut shares = Shares::new(500);
        assert_eq!(fill(&mut shares, Some("large")), 400);
        let small: Vec<_> = (0..11).map(|number| fill(&mut shares, Some(&number.to_string()))).collect();
        assert_eq!(small, [5, 5, 5, 5, 5, 5, 5, 5, 5, 5, 0]);
        assert_eq!(fill(&mut shares, None), 50);
        assert_eq!(fill(&mut Shares::new(500), None), 500);
    }

    #[test]
    fn a_tenant_that_is_over_the_limit_leaves_the_other_shares() {
        let mut shares = Shares::new(500);
        shares.add(Some("large"), 900);
        assert_eq!([Some("large"), Some("small"), None].map(|tenant| fill(&mut shares, tenant)), [0, 5, 50]);
    }
}
