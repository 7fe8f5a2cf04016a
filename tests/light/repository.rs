//! Checks on the source tree.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use lab::tools::repository;

fn files(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(path) else { return Vec::from_iter(path.exists().then(|| path.to_owned())) };
    let mut all: Vec<_> = entries.flat_map(|entry| files(&entry.unwrap().path())).collect();
    all.sort();
    all
}

fn is_test(file: &Path) -> bool {
    ["tests.rs", "fixtures.rs", "costs.rs"].iter().any(|name| file.ends_with(name))
        || file.parent().is_some_and(|directory| directory.ends_with("tests"))
}

#[test]
fn generated_files_are_current() -> Result<()> {
    for (file, content) in lab::generated::files(env!("CARGO_BIN_EXE_tailport").as_ref())? {
        assert!(
            fs::read_to_string(repository().join(&file))? == content,
            "{file} is out of date; run cargo lab generate"
        );
    }
    Ok(())
}

#[test]
fn the_reference_names_every_label_and_annotation() -> Result<()> {
    let read = |file| fs::read_to_string(repository().join(file));
    let (code, reference) = (read("src/crd/names.rs")?, read("docs/reference.md")?);
    let names: Vec<_> = code.split('"').filter(|text| text.contains("tailport.dev/") && !text.contains('\n')).collect();
    assert!(names.len() > 10);
    assert_eq!(names.iter().find(|name| !reference.contains(&format!("`{name}"))), None);
    Ok(())
}

#[test]
fn the_manual_has_no_broken_links() -> Result<()> {
    let is_page = |file: &PathBuf| file.extension().is_some_and(|extension| extension == "md");
    for page in files(&repository().join("docs")).into_iter().filter(is_page).chain([repository().join("README.md")]) {
        let text = fs::read_to_string(&page)?;
        for link in
            text.split("](").skip(1).filter_map(|rest| rest.split(')').next()).filter(|link| !link.contains("://"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_there = |line: &str| line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-") == anchor;
            let found =
                if anchor.is_empty() { target.exists() } else { fs::read_to_string(&target)?.lines().any(is_there) };
            assert!(found, "{} links to {link}", page.display());
        }
    }
    Ok(())
}

#[test]
fn the_chart_has_the_crates_version() -> Result<()> {
    let chart = fs::read_to_string(repository().join("deploy/chart/Chart.yaml"))?;
    assert!(chart.contains(concat!("appVersion: ", env!("CARGO_PKG_VERSION"), "\n")));
    Ok(())
}

#[test]
fn imports_point_one_way() -> Result<()> {
    const IMPURE: &[&str] = &["async ", "tokio", "::now()", "std::env", "std::fs"];
    const KUBERNETES: &[&str] = &["kube::", "k8s_openapi"];
    let layers: [(&str, &[&str], &[&str]); 12] = [
        ("model", &[], KUBERNETES),
        ("crd", &["model"], IMPURE),
        ("source", &["model", "crd"], IMPURE),
        ("plan", &["model", "crd", "source"], IMPURE),
        ("inspect", &["model", "crd", "source", "plan"], IMPURE),
        ("migrate", &["model", "crd", "source", "plan", "inspect"], IMPURE),
        ("control", &["model", "runtime"], KUBERNETES),
        ("azure", &["model", "runtime"], KUBERNETES),
        ("runtime", &[], KUBERNETES),
        ("cluster", &["model", "crd", "runtime"], &[]),
        ("operator", &["model", "crd", "source", "plan", "control", "azure", "cluster", "runtime"], &["std::env"]),
        ("proxy", &["model", "crd", "plan", "cluster", "runtime"], &[]),
    ];
    for (layer, may_use, forbidden) in layers {
        let root = repository().join("src").join(layer);
        for file in files(&root).into_iter().chain([root.with_extension("rs")]).filter(|file| !is_test(file)) {
            let text = fs::read_to_string(&file)?;
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            for used in code.split("crate::").skip(1).filter_map(|rest| rest.split(|c: char| !c.is_alphabetic()).next())
            {
                assert!(used == layer || may_use.contains(&used), "{} uses {used}", file.display());
            }
            assert_eq!(forbidden.iter().find(|word| code.contains(**word)), None, "in {}", file.display());
        }
    }
    Ok(())
}

/// The modules that a file's `use` lines name, each as its path from the crate's root.
fn imports(module: &[String], code: &str) -> Vec<Vec<String>> {
    let mut all = Vec::new();
    for statement in code.split("\nuse ").skip(1).filter_map(|rest| rest.split(';').next()) {
        let (prefix, items) = statement.split_once('{').unwrap_or((statement, ""));
        for item in items.trim_end_matches('}').split(',') {
            let full = format!("{prefix}{}", item.trim());
            let mut path = if full.starts_with("super::") { module.to_vec() } else { Vec::new() };
            for part in full.split("::").filter(|_| full.starts_with("super::") || full.starts_with("crate::")) {
                match part {
                    "super" => drop(path.pop()),
                    "crate" => {}
                    name => path.push(name.to_owned()),
                }
            }
            all.push(path);
        }
    }
    all
}

/// At every level of the tree: a directory counts as one module among its neighbours.
#[test]
fn no_modules_import_each_other_in_a_cycle() -> Result<()> {
    let root = repository().join("src");
    let mut edges = BTreeSet::new();
    for file in files(&root).into_iter().filter(|file| !is_test(file)) {
        let module: Vec<_> =
            file.strip_prefix(&root)?.with_extension("").iter().map(|part| part.display().to_string()).collect();
        for used in imports(&module, &fs::read_to_string(&file)?) {
            if let Some(level) = module.iter().zip(&used).position(|(own, other)| own != other) {
                edges.insert((module[..=level].join("::"), used[..=level].join("::")));
            }
        }
    }
    assert!(edges.contains(&("proxy::host".to_owned(), "proxy::engine".to_owned())));
    // A module that imports nothing that is left is in no cycle.
    loop {
        let (before, importers) = (edges.len(), edges.iter().map(|(from, _)| from.clone()).collect::<BTreeSet<_>>());
        edges.retain(|(_, to)| importers.contains(to));
        if edges.len() == before {
            break;
        }
    }
    assert!(edges.is_empty(), "these are in a cycle, or import one: {edges:#?}");
    Ok(())
}
