//! An earlier commit, unpacked and built.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use lab::{Run, tools};

pub struct Release {
    pub tree: PathBuf,
}

impl Release {
    pub fn at(revision: &str) -> Result<Self> {
        let commit = git().args(["rev-parse", "--verify", "--end-of-options", &format!("{revision}^{{commit}}")]).run();
        let commit = commit.with_context(|| {
            format!("{revision} is not a commit in this repository; a shallow clone needs git fetch --unshallow")
        })?;
        Ok(Self { tree: tools::cache().join("releases").join(commit.trim()) })
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.tree.join("bin").join(name)
    }

    /// This needs the network, so call it before entering the namespaces.
    pub fn build(&self) -> Result<()> {
        if self.program("tailport").exists() {
            return Ok(());
        }
        fs::create_dir_all(self.tree.join("bin"))?;
        let archive = self.tree.join("source.tar");
        git().args(["archive", "--output"]).arg(&archive).arg(self.tree.file_name().context("no commit")?).run()?;
        // `-m` gives the files the current time. With older times, Cargo could reuse the build of another commit.
        Command::new("tar").current_dir(&self.tree).args(["-xmf", "source.tar"]).run()?;

        let engine = self.tree.join("engine");
        let tags = fs::read_to_string(engine.join("build-tags"))?;
        let mut go = tools::go(".")?;
        go.env("GOTOOLCHAIN", tools::toolchain_of(&engine)?)
            .current_dir(engine)
            .args(["build", "-tags", tags.trim(), "-o"])
            .arg(self.program("tailport-engine"))
            .run_streaming()?;

        // The dependencies are shared with the checkout. Another profile keeps the two builds of tailport apart.
        let mut cargo = tools::cargo();
        cargo.current_dir(&self.tree).env("CARGO_BUILD_BUILD_DIR", tools::repository().join("target"));
        cargo.args([
            "build",
            "--locked",
            "--bin=tailport",
            "--target-dir=target",
            "--config=profile.dev.package.tailport.debug=false",
        ]);
        fs::copy(tools::built_executable(&mut cargo, "tailport")?, self.program("tailport"))?;
        Ok(())
    }

    /// Connectors, Ingresses and Gateways all came with the second release.
    pub fn has_connectors(&self) -> bool {
        self.tree.join("crds/connectors.tailport.dev.yaml").exists()
    }

    pub fn chart(&self) -> PathBuf {
        self.tree.join("deploy/chart")
    }
}

fn git() -> Command {
    let mut git = Command::new("git");
    git.current_dir(tools::repository());
    git
}
