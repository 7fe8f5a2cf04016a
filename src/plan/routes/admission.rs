//! What a group lets a namespace do.

use std::collections::BTreeMap;

use kube::ResourceExt;
use kube::core::{Selector, SelectorExt};

use super::{Bid, Planner};
use crate::crd::{ProxyGroup, names};
use crate::model::{Fault, Tags};

pub fn no_such_group(group: &str) -> Fault {
    let advice = format!("ProxyGroup {group} does not exist; create it, or name another in {}", names::PROXY_GROUP);
    Fault::new("GroupNotFound", advice)
}

impl Planner<'_> {
    pub(super) fn admit(&self, bid: &Bid, group: &ProxyGroup) -> Result<(), Fault> {
        let name = group.name_any();
        if group.is_going() {
            let advice = format!("ProxyGroup {name} is being deleted; name another in {}", names::PROXY_GROUP);
            return Err(Fault::new("GroupNotFound", advice));
        }
        let namespace = self.owner_of(&bid.claim);
        if namespace == self.policy.namespace {
            return Ok(());
        }
        let refusal =
            |what: &str, fix: &str| Err(Fault::new("NotAllowed", format!("{what}; {fix} of ProxyGroup {name}")));

        let no_labels = BTreeMap::new();
        let labels = self.snapshot.namespace_labels.get(namespace).unwrap_or(&no_labels);
        let selector = group.spec.allowed_namespaces.clone().and_then(|selector| Selector::try_from(selector).ok());
        if !selector.is_some_and(|selector| selector.matches(labels)) {
            return refusal(
                &format!("namespace {namespace} may not use the group"),
                "select it in spec.allowedNamespaces",
            );
        }
        let allowed =
            Tags::from_checked(group.tags(&self.policy.default_tags).to_vec().iter().chain(&group.spec.allowed_tags));
        if let Some(tag) = bid.wish.tags.as_ref().and_then(|tags| tags.first_outside(&allowed)) {
            return refusal(&format!("namespace {namespace} may not use {tag}"), "add it to spec.allowedTags");
        }
        if self.snapshot.catalog.is_external(&bid.wish.target) && !group.spec.allow_external_backends {
            let service = &bid.wish.target.service;
            let what = format!(
                "Service {namespace}/{service} is an ExternalName or has no selector, so it can point outside its namespace"
            );
            return refusal(&what, "use a Service with a selector, or set spec.allowExternalBackends");
        }
        Ok(())
    }
}
