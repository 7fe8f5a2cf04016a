//! The interface that a release must keep, as a list with one item on a line.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::kube::{items, text};
use crate::tools::repository;
use crate::{Lab, Run};

/// The interface of a source tree and its program. `lab` must have the chart installed, and a host.
pub fn of(lab: &Lab, tree: &Path, tailport: &Path) -> Result<BTreeSet<String>> {
    let mut all = BTreeSet::new();
    let run = |arguments: &[&str]| lab.command(tailport).args(arguments).run();
    for definition in serde_saphyr::from_multiple::<Value>(&run(&["crds"])?)? {
        let (kind, version) = (text(&definition["spec"]["names"]["kind"]), &definition["spec"]["versions"][0]);
        add_fields(&mut all, &format!("{}/{kind}", text(&version["name"])), &version["schema"]["openAPIV3Schema"]);
    }
    let values = serde_saphyr::from_str(&fs::read_to_string(tree.join("deploy/chart/values.yaml"))?)?;
    add_paths(&mut all, "value ", &values);

    let usage = run(&["--help"])?;
    let commands =
        usage.lines().skip_while(|line| *line != "Commands:").skip(1).map_while(|line| line.split_whitespace().next());
    for command in commands.filter(|command| *command != "help") {
        let help = run(&[command, "-h"])?;
        let flags = help.lines().filter(|line| line.trim_start().starts_with('-'));
        let flags = flags.flat_map(|line| line.split_whitespace().take_while(|word| word.starts_with('-')));
        let variables = help.split("[env: ").skip(1).filter_map(|rest| rest.split(['=', ']']).next());
        all.extend(flags.chain(variables).map(|flag| format!("flag {command} {}", flag.trim_end_matches(','))));
    }

    // The manual is a reliable source here: tests compare reference.md with the code, and monitoring.md with a real
    // scrape.
    let reference = fs::read_to_string(tree.join("docs/reference.md"))?;
    let names = reference.split("## Helm values").next().unwrap_or_default().split('`');
    all.extend(names.filter(|name| name.contains("tailport.dev/")).map(|name| format!("name {name}")));
    let monitoring = fs::read_to_string(tree.join("docs/monitoring.md"))?;
    all.extend(monitoring.split('`').filter(|name| name.starts_with("tailport_")).map(|name| format!("metric {name}")));

    add_outcomes(&mut all, lab, tailport)?;
    Ok(all)
}

/// The exit codes and JSON fields of the commands, and the routes that `check` finds in a sample.
fn add_outcomes(all: &mut BTreeSet<String>, lab: &Lab, tailport: &Path) -> Result<()> {
    let metadata = json!({"name": "tcp-services"});
    let bad =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"a.1": "b", "c.1": "d:1"}});
    let bad = lab.sandbox.write("bad.json", bad.to_string())?;
    for (case, arguments) in [
        ("check with no problem", &["check", "tests/released/every-host.yaml"][..]),
        ("check with a problem", &["check", &bad]),
        ("check with no file", &["check", "missing.yaml"]),
        ("migrate with all converted", &["migrate", "tests/samples/routes.yaml"]),
        ("migrate with a problem", &["migrate", "tests/released/unconvertible.yaml"]),
        ("status with no problem", &["status"]),
        ("status with no cluster", &["status", "--context=missing"]),
        ("doctor with a problem", &["doctor", "missing"]),
    ] {
        let output = lab.command(tailport).current_dir(repository()).args(arguments).arg("--output=json").output()?;
        all.insert(format!("exit {case}: {}", output.status.code().context("it was killed")?));
        let mut json: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        if let Some(objects) = json.get_mut("objects") {
            *objects = json!([]); // Kubernetes' own fields
        }
        add_paths(all, &format!("json {} ", arguments[0]), &json);
        if case == "check with no problem" {
            for route in items(&json["routes"]) {
                let fields = ["address", "backend", "group", "tags", "source"].map(|field| &route[field]);
                all.insert(format!("route {}", json!(fields)));
            }
        }
    }
    Ok(())
}

fn add_fields(all: &mut BTreeSet<String>, path: &str, schema: &Value) {
    all.insert(format!("field {path}: {}", text(&schema["type"])));
    all.extend(items(&schema["enum"]).map(|value| format!("field {path} = {value}")));
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        add_fields(all, &format!("{path}.{name}"), field);
    }
    if let Some(item) = schema.get("items") {
        add_fields(all, &format!("{path}[]"), item);
    }
}

fn add_paths(all: &mut BTreeSet<String>, prefix: &str, value: &Value) {
    for (name, field) in value.as_object().into_iter().flatten() {
        all.insert(format!("{prefix}{name}"));
        add_paths(all, &format!("{prefix}{name}."), field);
        items(field).for_each(|item| add_paths(all, &format!("{prefix}{name}[]."), item));
    }
}
