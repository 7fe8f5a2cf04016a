//! Checks on the source tree.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use lab::Run;
use lab::tools::repository;

fn files(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(path) else { return Vec::from_iter(path.exists().then(|| path.to_owned())) };
    let mut all: Vec<_> = entries.flat_map(|entry| files(&entry.unwrap().path())).collect();
    all.sort();
    all
}

#[test]
fn the_crds_are_what_the_types_give() -> Result<()> {
    let fresh = tempfile::tempdir()?;
    Command::new(env!("CARGO_BIN_EXE_tailport")).args(["crds", "--out"]).arg(fresh.path()).run()?;
    let contents = |dir: &Path| files(dir).iter().map(fs::read_to_string).collect::<Result<Vec<_>, _>>();
    for dir in ["crds", "deploy/chart/crds"] {
        let current = contents(&repository().join(dir))? == contents(fresh.path())?;
        assert!(current, "run: cargo run --bin tailport -- crds --out crds --out deploy/chart/crds");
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
    let layers: [(&str, &[&str], &[&str]); 10] = [
        ("model", &[], KUBERNETES),
        ("crd", &["model"], IMPURE),
        ("source", &["model", "crd"], IMPURE),
        ("plan", &["model", "crd", "source"], IMPURE),
        ("control", &["model"], KUBERNETES),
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
