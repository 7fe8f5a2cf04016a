//! Checks what a ProxyGroup allows a namespace to do.

use std::collections::BTreeMap;

use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};

use super::{Candidate, Planner};
use crate::crd::{GroupType, ProxyGroup, names};
use crate::model::{Fault, Reason, Tags};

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

impl Planner<'_> {
    pub(super) fn admit(&self, candidate: &Candidate, group: &ProxyGroup) -> Result<(), Fault> {
        let (name, namespace) = (group.name_any(), self.owner_of(&candidate.claim));
        let tenant =
            (namespace != self.policy.namespace).then(|| (namespace, self.snapshot.namespace_labels.get(namespace)));
        may_use(group, GroupType::Ingress, tenant)?;
        if tenant.is_none() {
            return Ok(());
        }
        let refusal =
            |what: &str, fix: &str| Err(Fault::new(Reason::NotAllowed, format!("{what}; {fix} of ProxyGroup {name}")));
        let allowed =
            Tags::from_checked(group.tags(&self.policy.default_tags).to_vec().iter().chain(&group.spec.allowed_tags));
        if let Some(tag) = candidate.config.tags.as_ref().and_then(|tags| tags.first_outside(&allowed)) {
            return refusal(&format!("namespace {namespace} may not use {tag}"), "add it to spec.allowedTags");
        }
        if self.snapshot.catalog.is_external(&candidate.config.options.target) && !group.spec.allow_external_backends {
            let service = &candidate.config.options.target.service;
            let what = format!(
                "Service {namespace}/{service} is an ExternalName or has no selector, so it can point outside its namespace"
            );
            return refusal(&what, "use a Service with a selector, or set spec.allowExternalBackends");
        }
        Ok(())
    }
}
