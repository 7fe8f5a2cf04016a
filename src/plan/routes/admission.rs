//! Checks what a ProxyGroup allows a namespace to do.

use std::collections::BTreeMap;

use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};
use wildmatch::WildMatch;

use super::{Candidate, Planner};
use crate::crd::{GroupType, ProxyGroup, Tenant, names};
use crate::model::{Audience, Claim, Fault, Hostname, Reason, Tags, Target, shorten};

pub type Labels = BTreeMap<String, String>;

pub fn no_such_group(group: &str) -> Fault {
    let advice = format!("ProxyGroup {group} does not exist; create it, or name another in {}", names::PROXY_GROUP);
    Fault::new(Reason::GroupNotFound, advice)
}

/// Checks that a namespace may use a group for this kind of traffic. `tenant` is None for the operator's namespace.
pub fn may_use(group: &ProxyGroup, kind: GroupType, tenant: Option<(&str, Option<&Labels>)>) -> Result<(), Fault> {
    let name = group.name_any();
    if group.is_being_deleted() || group.spec.kind != kind {
        let cause = if group.is_being_deleted() {
            "is being deleted".to_owned()
        } else {
            format!("is not of type {}", kind.name())
        };
        return Err(Fault::new(
            Reason::GroupNotFound,
            format!("ProxyGroup {name} {cause}; name another in {}", names::PROXY_GROUP),
        ));
    }
    let Some((namespace, labels)) = tenant else { return Ok(()) };
    let selector = group.spec.allowed_namespaces.clone().and_then(|selector| Selector::try_from(selector).ok());
    if selector.is_some_and(|selector| selector.matches(labels.unwrap_or(&Labels::new()))) {
        return Ok(());
    }
    let advice = format!(
        "namespace {namespace} may not use the group; select it in spec.allowedNamespaces of ProxyGroup {name}"
    );
    Err(Fault::new(Reason::NotAllowed, advice))
}

/// The first of the group's `tenants` that selects a namespace with these labels.
pub fn tenant_rules<'g>(group: &'g ProxyGroup, labels: Option<&Labels>) -> Result<Option<&'g Tenant>, Fault> {
    let no_labels = Labels::new();
    let labels = labels.unwrap_or(&no_labels);
    for (index, tenant) in group.spec.tenants.iter().enumerate() {
        // Skipping an invalid selector would give its namespaces the wider rules of a later one.
        let selector = Selector::try_from(tenant.namespace_selector.clone()).map_err(|error| {
            refusal(group, &format!("a selector is invalid ({error}); correct spec.tenants[{index}]"))
        })?;
        if selector.matches(labels) {
            return Ok(Some(tenant));
        }
    }
    Ok(None)
}

pub fn check_tags(
    group: &ProxyGroup,
    rules: Option<&Tenant>,
    namespace: &str,
    tags: Option<&Tags>,
    default: &Tags,
) -> Result<(), Fault> {
    let (extra_tags, field) = match rules.and_then(|rules| rules.tags.as_ref()) {
        Some(tags) => (tags, "its tags in spec.tenants"),
        None => (&group.spec.allowed_tags, "spec.allowedTags"),
    };
    let allowed = Tags::from_checked(group.tags(default).to_vec().iter().chain(extra_tags));
    let outside = tags.and_then(|tags| tags.first_outside(&allowed));
    outside.map_or(Ok(()), |tag| {
        Err(refusal(group, &format!("namespace {namespace} may not use {tag}; add it to {field}")))
    })
}

pub fn check_hostname(host: &Hostname, namespace: &str, patterns: &[String]) -> Result<(), String> {
    if is_listed(host.as_str(), namespace, patterns) {
        return Ok(());
    }
    Err(format!(
        "namespace {namespace} may not use the name {host}; use one that matches [{}], or add it to its hostnames in \
         spec.tenants",
        shorten(&patterns.join(", ").replace("$(namespace)", namespace), 200)
    ))
}

impl Planner<'_> {
    pub(super) fn admit(&self, candidate: &Candidate, group: &ProxyGroup) -> Result<(), Fault> {
        let tenant = self.as_tenant(self.owner_of(&candidate.claim));
        may_use(group, GroupType::Ingress, tenant.map(|name| (name, self.snapshot.namespace_labels.get(name))))?;
        if candidate.access.audience == Audience::Internet && group.publishes_services() {
            let advice =
                format!("Funnel needs a device; remove {}, or use a group without the publishAs", names::FUNNEL);
            return Err(refusal(group, &advice));
        }
        let Some(namespace) = tenant else { return Ok(()) };
        if candidate.access.audience == Audience::Internet && group.spec.allow_funnel != Some(true) {
            let advice =
                format!("namespace {namespace} may not use Funnel; remove {}, or set spec.allowFunnel", names::FUNNEL);
            return Err(refusal(group, &advice));
        }
        let rules = self.tenant_rules(group, namespace)?;

        check_tags(group, rules, namespace, candidate.config.tags.as_ref(), &self.policy.default_tags)?;
        if let Some(patterns) = rules.and_then(|rules| rules.hostnames.as_ref()) {
            self.check_hostname(&candidate.claim.host, namespace, patterns)
                .map_err(|advice| refusal(group, &advice))?;
        }
        candidate.config.spec.service().map_or(Ok(()), |target| self.check_external_backend(target, group))
    }

    pub(super) fn tenant_rules<'g>(&self, group: &'g ProxyGroup, namespace: &str) -> Result<Option<&'g Tenant>, Fault> {
        tenant_rules(group, self.snapshot.namespace_labels.get(namespace))
    }

    pub(super) fn check_hostname(&self, host: &Hostname, namespace: &str, patterns: &[String]) -> Result<(), String> {
        let handed_to = self.handed_to(host.as_str()).map(String::as_str);
        if handed_to == Some(namespace) { Ok(()) } else { check_hostname(host, namespace, patterns) }
    }

    pub(super) fn check_external_backend(&self, target: &Target, group: &ProxyGroup) -> Result<(), Fault> {
        if group.spec.allow_external_backends || !self.snapshot.catalog.is_external(target) {
            return Ok(());
        }
        let advice = format!(
            "Service {}/{} is an ExternalName, has no selector or has a hand-written EndpointSlice, so it can point \
             outside its namespace; use a Service with only a selector, or set spec.allowExternalBackends",
            target.namespace, target.service
        );
        Err(refusal(group, &advice))
    }

    /// Checks a tenant's canary or auth server. One that fails gets no request, and the rest of its route stays.
    pub(super) fn check_further_backend(&self, claim: &Claim, target: &Target, group: &str) -> Result<(), Fault> {
        let tenant = self.as_tenant(self.owner_of(claim));
        let Some((namespace, group)) = tenant.zip(self.snapshot.groups.get(group)) else { return Ok(()) };
        if target.namespace == namespace || group.spec.allow_external_backends {
            return self.check_external_backend(target, group);
        }
        let advice = format!(
            "the auth-url leads to {target}, outside namespace {namespace}; use one of its Services, or set \
             spec.allowExternalBackends"
        );
        Err(refusal(group, &advice))
    }

    /// Checks an administrator's route to a tenant's Service. The route is closed and not refused, so that the tenant
    /// cannot change the group and tags that the route's source gives to its host.
    pub(super) fn check_strict_backend(
        &self,
        candidate: &Candidate,
        target: &Target,
        group: &str,
    ) -> Result<(), Fault> {
        let is_tenants = !target.is_outside()
            && self.as_tenant(&target.namespace).is_some_and(|name| name != candidate.claim.source.namespace);
        let group =
            self.snapshot.groups.get(group).filter(|group| group.spec.strict_backends != Some(false) && is_tenants);
        let checked = group.map_or(Ok(()), |group| self.check_external_backend(target, group));
        checked.map_err(|fault| Fault { message: fault.message + ", or its strictBackends to false", ..fault })
    }
}

/// Whether a name matches one of a tenant's patterns.
pub(super) fn is_listed(name: &str, namespace: &str, patterns: &[String]) -> bool {
    let expanded = |pattern: &String| pattern.trim_end_matches('.').replace("$(namespace)", namespace);
    patterns.iter().any(|pattern| WildMatch::new_case_insensitive(&expanded(pattern)).matches(name))
}

/// `advice` ends with a field of the group.
pub fn refusal(group: &ProxyGroup, advice: &str) -> Fault {
    Fault::new(Reason::NotAllowed, format!("{advice} of ProxyGroup {}", group.name_any()))
}
