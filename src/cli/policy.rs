//! `tailport policy`.

use std::path::PathBuf;

use clap::Args;
use jiff::Timestamp;

use super::live::{ClusterFlags, Live};
use super::output::{self, BAD, Output};
use super::{CommandResult, check, installation};
use crate::inspect::policy::{self, Options};
use crate::inspect::{Finding, Report, offline};
use crate::model::{Link, Severity};

#[derive(Args)]
pub struct Policy {
    /// YAML or JSON files, or - for standard input. The default is the cluster
    #[arg(value_name = "FILE", conflicts_with_all = ["kubeconfig", "context"])]
    files: Vec<PathBuf>,
    /// Write it for Headscale. That is the default if the operator has a loginServer
    #[arg(long)]
    headscale: bool,
    /// Write it for this group's tailnet, if that differs from the installation's
    #[arg(long, value_name = "NAME")]
    proxy_group: Option<String>,
    /// The tag of the operator's OAuth client
    #[arg(long, default_value = "tag:k8s-operator")]
    operator_tag: String,
    /// The namespace for objects that do not set one
    #[arg(short, long, default_value = "default", value_parser = check::namespace)]
    namespace: String,
    /// The operator's namespace, for files that lack its Deployment
    #[arg(long, default_value = "tailport", value_parser = check::namespace)]
    operator_namespace: String,
    #[command(flatten)]
    connection: ClusterFlags,
    #[command(flatten)]
    output: Output,
}

impl Policy {
    pub async fn run(self) -> CommandResult {
        let (inputs, settings, mut problems) = if self.files.is_empty() {
            let live = Live::find(&self.connection.client().await?).await?;
            (live.inputs(), live.settings, Vec::new())
        } else {
            let (manifests, unreadable) = check::read_files(&self.files)?;
            let settings = installation::settings_with(&check::operator_in(&manifests), &self.operator_namespace, [])?;
            let (inputs, settings, problems) = offline::inputs(manifests, settings, &self.namespace);
            (inputs, settings, [unreadable, problems].concat())
        };
        let report = Report::of(&inputs, &settings, Timestamp::now());
        let options = Options { headscale: self.headscale, group: self.proxy_group, operator_tag: self.operator_tag };
        let policy = policy::least(&report, &inputs, &settings, &options)?;
        self.output.show(&policy.to_json(), || Ok(policy.to_string()))?;
        let is_left_out =
            |one: &Finding| one.reason.severity() == Severity::Error && one.reason.link() != Link::Backend;
        problems.extend(report.problems.into_iter().filter(is_left_out));
        anstream::eprint!("{}", output::findings(BAD, "left out", &problems));
        Ok(output::exit_code(!problems.is_empty()))
    }
}
