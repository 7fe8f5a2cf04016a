//! The files that are made from the code and the chart: CRDs, plain manifests and the reference.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::kube::text;
use crate::tools::repository;
use crate::{Run, tools};

const REFERENCE: &str = "docs/reference.md";
const MARKER: &str = "<!-- The rest is written by `cargo lab generate`. -->\n";
const COMMANDS: [&str; 10] =
    ["check", "status", "doctor", "policy", "access", "migrate", "adopt", "backup", "restore", "crds"];
/// Fields with Kubernetes' own types, which the Kubernetes reference describes.
const KUBERNETES_FIELDS: [&str; 10] = [
    "affinity",
    "allowedNamespaces",
    "conditions",
    "dnsConfig",
    "imagePullSecrets",
    "resources",
    "securityContext",
    "tolerations",
    "topologySpreadConstraints",
    "metadata",
];

/// Each file's path in the repository, and what it should hold.
pub fn files(tailport: &Path) -> Result<Vec<(String, String)>> {
    tools::prepare()?;
    let written = fs::read_to_string(repository().join(REFERENCE))?;
    let mut reference = format!("{}{MARKER}\n## Helm values\n\n", written.split(MARKER).next().unwrap_or_default());
    describe_values(&mut reference)?;

    let mut files =
        vec![("deploy/tailport.yaml".to_owned(), tools::command(repository().join("deploy/render")).run()?)];
    let definitions = format!("\n{}", Command::new(tailport).arg("crds").run()?);
    for yaml in definitions.split("\n---\n").skip(1).map(|yaml| format!("{}\n", yaml.trim_end())) {
        let definition: Value = serde_saphyr::from_str(&yaml)?;
        let name = text(&definition["metadata"]["name"]);
        files.extend(["crds", "deploy/chart/crds"].map(|directory| (format!("{directory}/{name}.yaml"), yaml.clone())));
        let schema = &definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
        let (kind, about) = (text(&definition["spec"]["names"]["kind"]), text(&schema["description"]));
        if kind == "TailnetHost" {
            continue; // only the operator writes it
        }
        write!(reference, "\n## {kind}\n\n{about}\n\n| Field | Type | Meaning |\n|---|---|---|\n")?;
        describe_fields(&mut reference, "", schema)?;
    }
    describe_commands(&mut reference, tailport)?;
    files.push((REFERENCE.to_owned(), reference));
    Ok(files)
}

/// A flag that an earlier command has in the same words is only named.
fn describe_commands(page: &mut String, tailport: &Path) -> Result<()> {
    *page += "\n## Commands\n";
    let mut described = BTreeSet::new();
    for command in COMMANDS {
        let help = Command::new(tailport).args([command, "-h"]).run()?;
        let mut paragraphs = help.split("\n\n");
        let (about, usage) = paragraphs.next().zip(paragraphs.next()).context("the help has no usage")?;
        write!(page, "\n`{}`: {about}.\n\n", usage.trim_start_matches("Usage: "))?;
        let mut repeated = Vec::new();
        for entry in paragraphs
            .flat_map(|all| all.replace("\n          ", "  ").lines().skip(1).map(str::to_owned).collect::<Vec<_>>())
        {
            let (flag, about) = entry.trim().split_once("  ").with_context(|| format!("{entry} has no description"))?;
            if flag.ends_with("--help") {
                continue;
            }
            if described.insert((flag.to_owned(), about.trim().to_owned())) {
                writeln!(page, "- `{flag}`: {}", about.trim())?;
            } else {
                repeated.extend(flag.split(' ').find(|word| word.starts_with("--")).map(|long| format!("`{long}`")));
            }
        }
        if !repeated.is_empty() {
            writeln!(page, "- As above: {}", repeated.join(", "))?;
        }
    }
    Ok(())
}

fn describe_fields(page: &mut String, path: &str, schema: &Value) -> Result<()> {
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let is_kubernetes_field = KUBERNETES_FIELDS.contains(&name.as_str());
        let about =
            if is_kubernetes_field { "As in Kubernetes." } else { text(&field["description"]) }.replace('\n', " ");
        let default = field.get("default").map(|value| format!(", by default `{value}`")).unwrap_or_default();
        // A field that only holds others needs no row.
        if !path.is_empty() && (!about.is_empty() || field["properties"].is_null()) {
            ensure!(!about.is_empty(), "the field {path}{name} has no description");
            writeln!(page, "| `{path}{name}` | {}{default} | {about} |", text(&field["type"]))?;
        }
        if !is_kubernetes_field {
            let (inner, step) = field.get("items").map_or((field, "."), |item| (item, "[]."));
            describe_fields(page, &format!("{path}{name}{step}"), inner)?;
        }
    }
    Ok(())
}

/// Reads `values.yaml` line by line, because a YAML parser would drop the comments.
fn describe_values(page: &mut String) -> Result<()> {
    *page += "| Value | Default | Meaning |\n|---|---|---|\n";
    let values = fs::read_to_string(repository().join("deploy/chart/values.yaml"))?;
    let (mut path, mut comments) = (Vec::new(), Vec::new());
    for line in values.lines().filter(|line| !line.is_empty()) {
        let entry = line.trim_start();
        if let Some(comment) = entry.strip_prefix("# ") {
            comments.push(comment);
            continue;
        }
        let (key, rest) = entry.split_once(':').context("a line of values.yaml is neither a key nor a comment")?;
        let (default, remark) =
            rest.split_once(" # ").map_or((rest, None), |(default, remark)| (default, Some(remark)));
        path.truncate((line.len() - entry.len()) / 2);
        path.push(key);
        let about = comments.drain(..).chain(remark).collect::<Vec<_>>().join(" ");
        let default = if default.is_empty() { String::new() } else { format!("`{}`", default.trim()) };
        if !default.is_empty() || !about.is_empty() {
            ensure!(!about.is_empty(), "the value {} has no description", path.join("."));
            writeln!(page, "| `{}` | {default} | {about} |", path.join("."))?;
        }
    }
    Ok(())
}
