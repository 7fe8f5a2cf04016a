//! Checks the password files and CAs that routes use, if they are in the files.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use super::CheckReport;
use crate::crd::TailnetHostSpec;
use crate::crd::access_secret::Contents;
use crate::inspect::Finding;
use crate::inspect::manifests::Manifest;
use crate::model::Reason;

/// How encrypted values start, and placeholders for another tool.
const NOT_PLAIN: [&str; 3] = ["ENC[", "${", "{{"];

/// `files` has the manifests by title.
pub fn check(hosts: &BTreeMap<String, TailnetHostSpec>, files: &BTreeMap<String, Manifest>, report: &mut CheckReport) {
    let routes = hosts.values().flat_map(|host| &host.routes);
    let uses: BTreeSet<_> =
        routes.flat_map(|route| route.spec.access_secrets().map(|one| (&route.source, one))).collect();
    for (source, named) in uses {
        let is_plain =
            |value: &ByteString| !NOT_PLAIN.iter().any(|sign| String::from_utf8_lossy(&value.0).contains(sign));
        let data = files
            .get(&named.to_string())
            .and_then(data_of)
            .filter(|data| !data.is_empty() && data.values().all(is_plain));
        let (list, reason, cause) =
            match data.map(|data| Contents::read(named.kind, &Secret { data: Some(data), ..<_>::default() })) {
                None => (
                    &mut report.notes,
                    Reason::NotRead,
                    "it is not in the files, or not in plain text, so it was not checked".to_owned(),
                ),
                Some(Err(cause) | Ok(Contents { warning: Some(cause), .. })) => {
                    (&mut report.problems, Reason::InvalidSecret, cause)
                }
                Some(Ok(_)) => continue,
            };
        let file = files.get(&source.to_string()).map(|manifest| manifest.file.clone());
        list.push(Finding { file, ..Finding::new(source.to_string(), reason, format!("{named}: {cause}")) });
    }
}

/// A Secret's data, as the API server would store it.
pub fn data_of(manifest: &Manifest) -> Option<BTreeMap<String, ByteString>> {
    let written = json!({"data": manifest.object["data"], "stringData": manifest.object["stringData"]});
    let Secret { data, string_data, .. } = serde_json::from_value(written).ok()?;
    let texts = string_data.into_iter().flatten().map(|(key, text)| (key, ByteString(text.into_bytes())));
    Some(data.into_iter().flatten().chain(texts).collect())
}
