//! The record of which lines in a ConfigMap the mirror wrote.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;

use crate::crd::names;

pub type Lines = BTreeMap<String, String>;

/// The lines that are still as the mirror wrote them. A line that someone has edited no longer belongs to the mirror.
pub fn ours(config_map: &ConfigMap) -> Lines {
    let record = config_map.annotations().get(names::MIRRORED);
    let mut lines: Lines = record.and_then(|record| serde_json::from_str(record).ok()).unwrap_or_default();
    lines.retain(|key, value| {
        config_map.data.as_ref().and_then(|data| data.get(key)).map(|line| line.trim()) == Some(value)
    });
    lines
}

pub fn record(config_map: &mut ConfigMap, lines: &Lines) {
    if !lines.is_empty() {
        config_map.annotations_mut().insert(names::MIRRORED.to_owned(), serde_json::json!(lines).to_string());
    } else if let Some(annotations) = &mut config_map.metadata.annotations {
        annotations.remove(names::MIRRORED);
    }
}
