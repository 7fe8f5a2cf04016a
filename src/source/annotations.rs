//! The annotations that ConfigMaps and Services share.

use std::collections::BTreeMap;

use crate::model::{Fault, Reason, Tags, parse_label};

pub type Annotations = BTreeMap<String, String>;

/// Parses an annotation. A blank one counts as absent.
pub fn read<T>(
    annotations: &Annotations,
    key: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<T>, Fault> {
    let value = annotations.get(key).map(|value| value.trim()).filter(|value| !value.is_empty());
    value
        .map(parse)
        .transpose()
        .map_err(|cause| Fault::new(Reason::InvalidAnnotation, format!("annotation {key}: {cause}")))
}

pub fn group(annotations: &Annotations, key: &str) -> Result<Option<String>, Fault> {
    read(annotations, key, |name| parse_label("group name", name))
}

pub fn tags(annotations: &Annotations, key: &str) -> Result<Option<Tags>, Fault> {
    read(annotations, key, str::parse)
}
