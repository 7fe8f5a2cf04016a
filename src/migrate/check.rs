//! Runs `check` on the result of a migration.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::has_variable;
use super::migration::{Migration, Remark};
use crate::inspect::manifests::Manifest;
use crate::inspect::nginx::{Entry, Verdict};
use crate::inspect::{Finding, offline};
use crate::model::Severity;
use crate::plan::inputs::RouteSettings;

/// Stands for the namespace that kubectl or Kustomize will give an object.
const UNSET: &str = "unset";

impl Migration {
    /// It covers the objects that an earlier run has converted too, so that a second run does not pass what is still
    /// broken.
    pub fn check(&mut self, settings: RouteSettings, now: Timestamp) {
        let (mut manifests, mut ours) = (Vec::new(), BTreeSet::new());
        for (mut manifest, is_changed) in std::mem::take(&mut self.results) {
            let text = manifest.object.to_string();
            if is_patch(&manifest) || manifest.kind().1 == "Ingress" && !text.contains("tailport") {
                continue;
            }
            if has_variable(&manifest.object) {
                let message =
                    "it has variables, so it was not checked; run tailport check on what is applied".to_owned();
                let remark = || Remark { file: manifest.file.clone(), line: None, object: manifest.title(), message };
                self.notes.extend((is_changed && ["Ingress", "Service"].contains(&manifest.kind().1)).then(remark));
                continue;
            }
            if ["Ingress", "Service"].contains(&manifest.kind().1) && manifest.text("/metadata/namespace").is_empty() {
                manifest.object["metadata"]["namespace"] = UNSET.into();
            }
            ours.extend(text.contains("tailport").then(|| manifest.title()));
            manifests.push(manifest);
        }
        let class = settings.ingress_class.clone();
        let report = offline::check(manifests, settings, UNSET, class.as_slice(), now);
        let as_written = |text: &str| text.replace(&format!(" {UNSET}/"), " ");
        let mut told = Vec::new();
        for (Finding { file, object, reason, message, .. }, keys) in
            Finding::merged(report.problems.iter().filter(|it| ours.contains(&it.object)))
        {
            let message = as_written(&if keys.is_empty() { message.clone() } else { format!("{keys}: {message}") });
            told.push((object, message.clone()));
            let list = if reason.severity() == Severity::Error { &mut self.problems } else { &mut self.notes };
            list.push(Remark {
                file: file.clone().unwrap_or_default(),
                line: None,
                object: as_written(object),
                message,
            });
        }
        for Entry { object, reasons, .. } in report.ingresses.iter().filter(|entry| entry.verdict == Verdict::Differs) {
            let is_moved = self.moved_from_nginx.contains(&as_written(object));
            let new = reasons
                .iter()
                .map(|text| as_written(text))
                .filter(|text| is_moved && !told.contains(&(object, text.clone())));
            self.notes.extend(new.map(|message| Remark { object: as_written(object), message, ..Remark::default() }));
        }
    }
}

/// A patch has only a part of its object.
fn is_patch(manifest: &Manifest) -> bool {
    let needed: &[&str] = match manifest.kind().1 {
        "Ingress" => &["/spec/rules/0/http", "/spec/defaultBackend"],
        "Service" => &["/spec/ports", "/spec/externalName"],
        "ProxyGroup" => &["/spec/type"],
        "Connector" => &["/spec/subnetRouter", "/spec/exitNode", "/spec/appConnector"],
        _ => &["/metadata"],
    };
    manifest.text("/metadata/name").is_empty() || needed.iter().all(|field| manifest.object.pointer(field).is_none())
}
