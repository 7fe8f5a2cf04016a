//! `tailport check`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::networking::v1::{Ingress, IngressClass};
use kube::Api;
use kube::api::ApiResource;
use serde_json::json;

use super::live::{self, ClusterFlags, Live};
use super::output::{self, BAD, GOOD, Output, WARNING, plain};
use super::{CommandResult, installation};
use crate::cluster;
use crate::crd::names;
use crate::inspect::manifests::{self, MAX_FILE_SIZE, Manifest};
use crate::inspect::nginx::{self, Entry, Verdict};
use crate::inspect::{Finding, offline, upgrade};
use crate::model::{Reason, parse_label};
use crate::plan::inputs::Inputs;
use crate::plan::routes::connectors::NodeNetwork;

#[derive(Args)]
pub struct Check {
    /// YAML or JSON files, or - for standard input
    #[arg(required_unless_present = "cluster", value_name = "FILE", conflicts_with_all = ["kubeconfig", "context"])]
    files: Vec<PathBuf>,
    /// In place of files: list the live routes that an upgrade to this release would close, and how to keep them
    #[arg(long, conflicts_with_all = [
        "files", "namespace", "operator_namespace", "compat_tunack", "compat_ingress_nginx", "tcp_services_configmap",
        "udp_services_configmap",
    ])]
    cluster: bool,
    /// Say for each Ingress of this class of ingress-nginx whether it would work, differ or be refused as tailport's
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    nginx_class: Vec<String>,
    #[command(flatten)]
    connection: ClusterFlags,
    /// The namespace for objects that do not set one
    #[arg(short, long, default_value = "default", value_parser = namespace)]
    namespace: String,
    /// The operator's namespace. If the files contain the operator's Deployment, the other settings come from it
    #[arg(long, default_value = "tailport", value_parser = namespace)]
    operator_namespace: String,
    /// Read annotations with tunack's prefix too
    #[arg(long)]
    compat_tunack: bool,
    /// Make ConfigMaps' lines dial an ExternalName Service at its targetPort, as ingress-nginx does
    #[arg(long)]
    compat_ingress_nginx: bool,
    /// The main ConfigMap for TCP, as in the Helm value tcpServicesConfigMap
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    tcp_services_configmap: Option<String>,
    /// The main ConfigMap for UDP, as in the Helm value udpServicesConfigMap
    #[arg(long, value_name = "[NAMESPACE/]NAME")]
    udp_services_configmap: Option<String>,
    #[command(flatten)]
    output: Output,
}

pub fn namespace(text: &str) -> Result<String, String> {
    parse_label("namespace", text)
}

/// Returns the objects of the files that can be parsed, and a finding for each other file.
pub fn read_files(files: &[PathBuf]) -> Result<(Vec<Manifest>, Vec<Finding>), String> {
    let (mut all, mut findings) = (Vec::new(), Vec::new());
    for path in files {
        let file = if path == "-" { "standard input".to_owned() } else { path.display().to_string() };
        let bytes = read_at_most(path, MAX_FILE_SIZE).map_err(|error| format!("reading {file}: {error}"))?;
        match manifests::parse(&file, &bytes) {
            Ok(manifests) => all.extend(manifests),
            Err(message) => {
                findings
                    .push(Finding { file: Some(file), ..Finding::new(String::new(), Reason::InvalidFile, message) });
            }
        }
    }
    Ok((all, findings))
}

/// The operator's Deployment, or an empty one.
pub fn operator_in(manifests: &[Manifest]) -> Deployment {
    let is_operator = |one: &&Manifest| one.kind().1 == "Deployment" && one.text("/metadata/name") == names::OPERATOR;
    manifests
        .iter()
        .filter(is_operator)
        .find_map(|one| serde_json::from_value(one.object.clone()).ok())
        .unwrap_or_default()
}

/// Reads a file, or standard input for `-`. Stops after `limit + 1` bytes, so that the caller can detect a larger file.
pub fn read_at_most(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> = if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    source.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

impl Check {
    pub async fn run(self) -> CommandResult {
        match (self.cluster, self.nginx_class.is_empty()) {
            (true, true) => self.check_cluster().await,
            (true, false) => self.list_cluster().await,
            (false, _) => self.check_files(),
        }
    }

    /// It also works before tailport is installed.
    async fn list_cluster(self) -> CommandResult {
        let (client, classes, now) = (self.connection.client().await?, &self.nginx_class, Timestamp::now());
        let entries = if let Some(operator) = live::find_operator(&client).await? {
            let live = Live::watch(&client, &operator).await?;
            nginx::of_live(live.inputs(), &live.settings, classes, now)
        } else {
            let kinds = [
                ApiResource::erase::<Service>(&()),
                ApiResource::erase::<Ingress>(&()),
                ApiResource::erase::<IngressClass>(&()),
            ];
            let objects = live::list_all(&client, &kinds).await?.into_iter();
            let manifests = objects.map(|object| Manifest { file: String::new(), object }).collect();
            offline::check(manifests, installation::default_settings()?, &self.namespace, classes, now).ingresses
        };
        self.output.show(&json!({"ingresses": entries}), || Ok(inventory(&entries)))?;
        Ok(output::exit_code(entries.iter().any(|entry| entry.verdict != Verdict::Works)))
    }

    async fn check_cluster(self) -> CommandResult {
        let client = self.connection.client().await?;
        let live = Live::find(&client).await?;
        let nodes = cluster::call(Api::all(client).list(&<_>::default())).await?;
        let nodes = NodeNetwork::new(&nodes.into_iter().map(Arc::new).collect::<Vec<_>>(), &[]);
        let inputs = Inputs { nodes, ..live.inputs() };
        let problems = upgrade::closings(&inputs, &live.settings, Timestamp::now());
        let left = Vec::from_iter(nginx::count_left(&inputs, &live.settings));
        let fine = if problems.is_empty() { "This release would close no live route.\n" } else { "" };
        let text =
            || Ok(output::findings(WARNING, "note", &left) + &output::findings(BAD, "problem", &problems) + fine);
        self.output.show(&json!({"problems": problems, "notes": left}), text)?;
        Ok(output::exit_code(!problems.is_empty()))
    }

    fn check_files(self) -> CommandResult {
        let (manifests, unreadable) = read_files(&self.files)?;
        let flags = [
            ("TAILPORT_COMPAT_TUNACK", self.compat_tunack.then(|| "true".to_owned())),
            ("TAILPORT_COMPAT_INGRESS_NGINX", self.compat_ingress_nginx.then(|| "true".to_owned())),
            ("TCP_SERVICES_CONFIGMAP", self.tcp_services_configmap),
            ("UDP_SERVICES_CONFIGMAP", self.udp_services_configmap),
        ];
        let flags = flags.into_iter().filter_map(|(variable, value)| Some((variable.to_owned(), value?)));
        let settings = installation::settings_with(&operator_in(&manifests), &self.operator_namespace, flags)?;

        let mut report = offline::check(manifests, settings, &self.namespace, &self.nginx_class, Timestamp::now());
        report.problems.splice(..0, unreadable);
        self.output.show(&report, || {
            if !self.nginx_class.is_empty() {
                let is_listed = |problem: &Finding| report.ingresses.iter().any(|entry| entry.object == problem.object);
                let others: Vec<_> = report.problems.iter().filter(|problem| !is_listed(problem)).cloned().collect();
                // The count of the other classes shows a typo in the flag.
                let left: Vec<_> = report.notes.iter().filter(|note| note.object.is_empty()).cloned().collect();
                return Ok(output::findings(BAD, "problem", &others)
                    + &output::findings(WARNING, "note", &left)
                    + &inventory(&report.ingresses));
            }
            let head = ["ADDRESS", "BACKEND", "GROUP", "TAGS", "SOURCE"].map(str::to_owned);
            let rows = report.routes.iter();
            let rows = rows.map(|row| {
                [&row.address, &row.backend_with_options(), &row.group, &row.tags.join(","), &row.source]
                    .map(|cell| plain(cell))
            });
            let routes = if report.routes.is_empty() {
                "No routes.\n".to_owned()
            } else {
                output::table([head].into_iter().chain(rows))?
            };
            Ok(routes
                + &output::findings(WARNING, "note", &report.notes)
                + &output::findings(BAD, "problem", &report.problems))
        })?;
        let differs = report.ingresses.iter().any(|entry| entry.verdict != Verdict::Works);
        Ok(output::exit_code(differs || !report.problems.is_empty()))
    }
}

fn inventory(entries: &[Entry]) -> String {
    let lines = entries.iter().flat_map(|Entry { object, verdict, reasons }| {
        let style = match verdict {
            Verdict::Refused => BAD,
            Verdict::Differs => WARNING,
            Verdict::Works => GOOD,
        };
        let title = format!("{} {}\n", output::paint(style, &format!("{:8}", verdict.name())), plain(object));
        [title].into_iter().chain(reasons.iter().map(|reason| format!("{:9}{}\n", "", plain(reason))))
    });
    let [works, differs, refused] = [Verdict::Works, Verdict::Differs, Verdict::Refused]
        .map(|verdict| entries.iter().filter(|entry| entry.verdict == verdict).count());
    lines
        .chain([format!(
            "Ingresses of that class: {} (work: {works}, differ: {differs}, refused: {refused})\n",
            entries.len()
        )])
        .collect()
}
