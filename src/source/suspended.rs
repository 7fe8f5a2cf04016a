//! Objects that make no claim now, although nobody has told them to give up their hosts.

use std::sync::Arc;

use kube::api::ObjectMeta;

use super::{Reader, source_of};
use crate::crd::names;
use crate::model::{Fault, Reason, Source, SourceKind, quote};

/// How the official operator's users ask for a host.
pub const OFFICIAL_CLASS: &str = "tailscale";
pub const OFFICIAL_EXPOSE: &str = "tailscale.com/expose";

pub struct Suspended {
    pub source: Arc<Source>,
    pub fault: Fault,
}

impl Reader<'_> {
    pub(super) fn suspend(&mut self, source: Arc<Source>, fault: Fault) {
        self.requests.suspended.insert(source.reference(), Suspended { source, fault });
    }

    pub(super) fn suspend_for_class(&mut self, kind: SourceKind, metadata: &ObjectMeta, class: &str) {
        let advice = format!("its class {} does not exist; create that, or correct the name", quote(class));
        self.suspend(source_of(kind, metadata, false), Fault::new(Reason::ClassNotFound, advice));
    }

    /// For an object that makes no claim. Its manifest from before `tailport adopt` may have been applied again,
    /// which can also remove the record.
    pub(super) fn suspend_if_adopted(&mut self, kind: SourceKind, metadata: &ObjectMeta, class: Option<&str>) {
        let has = |key| metadata.annotations.as_ref().is_some_and(|all| all.contains_key(key));
        if has(names::ADOPT_RECORD) || has(OFFICIAL_EXPOSE) || class == Some(OFFICIAL_CLASS) {
            let advice = "it has lost tailport's settings for a device that the official operator may have made; \
                          convert its manifest with tailport migrate";
            self.suspend(source_of(kind, metadata, false), Fault::new(Reason::NotConverted, advice));
        }
    }
}
