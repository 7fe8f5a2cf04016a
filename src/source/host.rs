//! The host that a Connector or a PeerRelay asks for.

use std::sync::Arc;

use crate::crd::names;
use crate::model::{Fault, Hostname, Source, Tags, parse_label};

#[derive(Clone)]
pub struct HostRequest {
    pub source: Arc<Source>,
    pub name: Result<Hostname, Fault>,
    /// The field that chooses the name.
    pub field: &'static str,
    pub group: Result<String, Fault>,
    pub tags: Result<Option<Tags>, Fault>,
}

/// None for a field that is blank.
pub fn written(text: Option<&String>) -> Option<&str> {
    text.map(|text| text.trim()).filter(|text| !text.is_empty())
}

impl HostRequest {
    pub fn new(source: &Arc<Source>, name: &str, field: &'static str, group: Option<&String>, tags: &[String]) -> Self {
        let tags = (!tags.is_empty()).then(|| tags.join(",").parse());
        Self {
            source: Arc::clone(source),
            name: name.parse().map_err(|cause| Fault::invalid(format!("{cause}, in {field}"))),
            field,
            group: parse_label("group name", written(group).unwrap_or(names::DEFAULT_GROUP)).map_err(Fault::invalid),
            tags: tags.transpose().map_err(Fault::invalid),
        }
    }
}
