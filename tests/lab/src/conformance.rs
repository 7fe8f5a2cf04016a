//! `cargo lab conformance`: Gateway API's own suite, unchanged, from the laptop and through the tailnet.

use std::path::PathBuf;
use std::process::ExitStatus;

use anyhow::Result;
use clap::Args;
use lab::gateway_api::MODULE;
use lab::{Lab, Run, image, tools};

const PROFILES: &str = "GATEWAY-HTTP,GATEWAY-GRPC,GATEWAY-TLS,GATEWAY-TCP,GATEWAY-UDP";
/// The images that the suite names. The lab puts `echo-basic` in them.
const IMAGES: [&str; 2] = [
    "registry.k8s.io/gateway-api/conformance/echo-basic:v0.1.0",
    "registry.k8s.io/gateway-api/conformance/echo-basic:v0.2.0",
];

#[derive(Args)]
pub struct Flags {
    /// Where to write the suite's report
    #[arg(long, value_name = "FILE", default_value = "target/conformance.yaml")]
    report: PathBuf,
    /// Run only the tests whose names match this regular expression
    #[arg(long, value_name = "PATTERN", default_value = "")]
    only: String,
}

/// This needs the network, so call it before entering the namespaces.
pub fn build() -> Result<()> {
    let programs = tools::cache().join("bin");
    tools::go(MODULE)?.args(["test", "-c", "-vet=off", "-o"]).arg(programs.join("conformance")).run_streaming()?;
    let backend = "sigs.k8s.io/gateway-api-conformance-images/echo-basic";
    tools::go(MODULE)?.args(["build", "-o"]).arg(programs.join("echo-basic")).arg(backend).run_streaming()
}

pub fn run(lab: &Lab, set: &[String], flags: &Flags) -> Result<ExitStatus> {
    for (index, name) in IMAGES.into_iter().enumerate() {
        lab.add_image(&format!("conformance-{index}"), |archive| {
            image::with_shell(name, "echo-basic", &[], "", archive)
        })?;
    }
    lab.install_gateway_api()?;
    // Some of the suite's Services have no selector.
    lab.install(&[&["defaultGroup.allowExternalBackends=true".to_owned()], set].concat())?;
    lab.kubectl(&["wait", "--for=condition=Accepted", "gatewayclass/tailport"])?;

    let mut suite = lab.command("conformance");
    suite.args(["-test.v", "-test.timeout=2h", &format!("-test.run=TestConformance/{}", flags.only)]);
    suite.args(["--gateway-class=tailport", "--conformance-profiles", PROFILES, "--report-output"]).arg(&flags.report);
    suite.args(["--organization=tailport", "--project=tailport", "--version", env!("CARGO_PKG_VERSION")]);
    // The report must have both, and the project has no public home.
    suite.args(["--url=https://tailport.invalid", "--contact=none"]);
    Ok(suite.status()?)
}
