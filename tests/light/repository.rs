//! Checks on the source tree.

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
    for page in files(&repository().join("docs")).into_iter().chain([repository().join("README.md")]) {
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
        ("azure", &["model"], KUBERNETES),
        ("runtime", &[], KUBERNETES),
        ("cluster", &["model", "crd", "runtime"], &[]),
        ("operator", &["model", "crd", "source", "plan", "control", "azure", "cluster", "runtime"], &["std::env"]),
        ("proxy", &["model", "crd", "plan", "cluster", "runtime"], &[]),
    ];
    for (layer, may_use, forbidden) in layers {
        let root = repository().join("src").join(layer);
        for file in
            files(&root).into_iter().chain([root.with_extension("rs")]).filter(|file| !file.ends_with("tests.rs"))
        {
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
