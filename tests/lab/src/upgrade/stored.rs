//! Saves what a release has stored, and its interface.

use std::fs;
use std::path::Path;

use anyhow::Result;
use lab::{Lab, NAMESPACE, Run, interface};

use super::Release;
use super::sample::Features;

pub fn save_interface(lab: &Lab, release: &Release, directory: &Path) -> Result<()> {
    fs::create_dir_all(directory)?;
    let lines = Vec::from_iter(interface::of(lab, &release.tree, &release.program("tailport"))?);
    Ok(fs::write(directory.join("interface.txt"), lines.join("\n") + "\n")?)
}

pub fn save_objects(lab: &Lab, release: &Release, features: Features, directory: &Path) -> Result<()> {
    let mut kinds = vec!["ProxyClass", "ProxyGroup", "TailnetHost"];
    if features >= Features::Http {
        kinds.push("Connector");
        let mut backup = lab.command(release.program("tailport"));
        backup.args(["backup", "--overwrite"]).arg(directory.join("backup.json")).run()?;
    }
    let mut objects = Vec::new();
    for kind in kinds {
        objects.extend(lab.kube.list(kind, "")?);
    }
    for secret in lab.kube.list("Secret", NAMESPACE)? {
        if secret["type"].as_str().is_some_and(|kind| kind.starts_with("tailport.dev/")) {
            // The items of a list have no kind.
            let name = secret["metadata"]["name"].as_str().unwrap_or_default();
            objects.push(lab.kube.get("Secret", &format!("{NAMESPACE}/{name}"))?);
        }
    }
    for metadata in objects.iter_mut().filter_map(|object| object["metadata"].as_object_mut()) {
        metadata.remove("managedFields");
    }
    Ok(fs::write(directory.join("objects.json"), serde_json::to_string_pretty(&objects)? + "\n")?)
}
