//! The annotations that mean the same on every kind of source, and that the planner applies to all of its routes.

use std::sync::Arc;

use super::Reader;
use super::annotations::{self, Annotations};
use crate::crd::names;
use crate::model::{Fault, Hostname, Source};

pub struct SourceOptions {
    pub source: Arc<Source>,
    pub in_cluster: bool,
    pub renamed_from: Option<Result<Hostname, Fault>>,
}

impl Reader<'_> {
    pub(super) fn read_options(&mut self, source: &Arc<Source>, annotations: &Annotations) {
        let in_cluster = self.read_switch(source, annotations, names::IN_CLUSTER);
        let renamed_from = annotations::read(annotations, names::RENAMED_FROM, str::parse).transpose();
        if in_cluster || renamed_from.is_some() {
            let options = SourceOptions { source: Arc::clone(source), in_cluster, renamed_from };
            self.requests.options.insert(source.reference(), options);
        }
    }
}
