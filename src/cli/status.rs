//! `tailport status`.

use std::collections::BTreeMap;
use std::io;

use clap::Args;
use kube::Client;
use serde::Serialize;

use super::live::{ClusterFlags, Live};
use super::namespace::NamespaceReport;
use super::output::{self, BAD, Output, WARNING, paint, plain};
use super::{CommandResult, identities};
use crate::cluster;
use crate::crd::{Identity, names};
use crate::inspect::selection::Selection;
use crate::inspect::{Report, Row};
use crate::model::Reason;
use crate::runtime::Wake;

#[derive(Args)]
pub struct Status {
    /// Show only this host. Its name in a browser, or that of an Ingress, a route or an egress Service, will do too
    #[arg(conflicts_with = "namespace")]
    host: Option<String>,
    /// Print the status again after each change
    #[arg(short, long)]
    watch: bool,
    /// Show only this namespace's own objects, which needs no rights outside it
    #[arg(short, long, conflicts_with = "watch")]
    namespace: Option<String>,
    #[command(flatten)]
    connection: ClusterFlags,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct StatusReport<'a> {
    #[serde(flatten)]
    report: &'a Report,
    /// None if the caller may not list Secrets.
    unused_identities: Option<Vec<UnusedIdentity>>,
}

#[derive(Serialize)]
struct UnusedIdentity {
    host: String,
    owner: Option<String>,
    #[serde(rename = "deviceID")]
    device_id: Option<String>,
    /// The command that removes the identity.
    remove: String,
}

impl Status {
    pub async fn run(self) -> CommandResult {
        let client = self.connection.client().await?;
        if let Some(namespace) = &self.namespace {
            let report = NamespaceReport::read(&client, namespace).await?;
            self.output.show(&report, || report.describe())?;
            return Ok(output::exit_code(report.entries.iter().any(|entry| !entry.is_healthy())));
        }
        let mut live = Live::find(&client).await?;
        let (mut wake, mut shown) = (Wake::on(&[&live.caches]), String::new());
        loop {
            let (mut report, mut unused_identities) =
                (live.report(&live.inputs()), unused_identities(&client, &live).await?);
            if let Some(only) = self.host.as_ref().map(|name| Selection::new(name, &report)) {
                report.routes.retain(|row| only.has_row(row));
                report.problems.retain(|problem| only.has_finding(problem));
                report.notes.retain(|note| only.has_finding(note));
                if let Some(all) = &mut unused_identities {
                    all.retain(|identity| only.has_host(&identity.host));
                }
            }
            let status = StatusReport { report: &report, unused_identities };
            let text = self
                .output
                .render(&status, || Ok(describe(&report)? + &describe_unused(status.unused_identities.as_deref())))?;
            if text != shown {
                output::print(&format!("{}{text}", if shown.is_empty() { "" } else { "\n" }))?;
                shown = text;
            }
            if !self.watch {
                let is_unknown = self.host.is_some() && report.routes.is_empty();
                let all_serve = report.routes.iter().all(|row| row.state == Reason::Serving);
                return Ok(output::exit_code(!all_serve || is_unknown || !report.problems.is_empty()));
            }
            // A new backend's endpoints may have changed unnoticed.
            if !live.caches.follow(report.backends) {
                wake.burst().await;
            }
            live.refresh(&client).await?;
        }
    }
}

fn describe(report: &Report) -> io::Result<String> {
    let head = ["ADDRESS", "IP", "BACKEND", "STATE", "SOURCE"].map(str::to_owned);
    let cells = |row: &Row| {
        let style = output::style_of(row.state);
        let or_dash = |text: Option<&String>| plain(text.filter(|text| !text.is_empty()).map_or("-", String::as_str));
        let (ip, backend) = (or_dash(row.tailnet_ips.first()), or_dash(Some(&row.backend_with_options())));
        [plain(&row.address), ip, backend, paint(style, row.state.name()), plain(&row.source)]
    };
    let routes = if report.routes.is_empty() {
        "No routes.\n".to_owned()
    } else {
        output::table(output::fitted([head].into_iter().chain(report.routes.iter().map(cells)).collect()))?
    };
    Ok(routes + &output::findings(BAD, "problem", &report.problems))
}

async fn unused_identities(client: &Client, live: &Live) -> Result<Option<Vec<UnusedIdentity>>, cluster::Error> {
    let namespace = &live.settings.policy.namespace;
    let Some(all) = &live.identities else { return Ok(None) };
    let hosts = all.iter().filter_map(|secret| names::host_of_identity(secret.name.as_deref()?));
    let mut unused = BTreeMap::new();
    // Only these Secrets are read in full, for their devices' ids.
    for host in hosts.filter(|host| live.caches.hosts.get(Some(namespace), host).is_none()) {
        unused.extend(identities::find(client, namespace, host).await?);
    }
    let described = unused.into_iter().map(|(host, stored)| UnusedIdentity {
        owner: stored.present().and_then(|identity| identity.owner.clone()),
        device_id: stored.present().and_then(Identity::device_id),
        remove: format!("kubectl -n {namespace} delete secret {}", names::identity_secret(&host)),
        host,
    });
    Ok(Some(described.collect()))
}

fn describe_unused(identities: Option<&[UnusedIdentity]>) -> String {
    let note = |text: &str| format!("{}: {}\n", paint(WARNING, "note"), plain(text));
    let Some(identities) = identities else {
        return note("you may not list Secrets, so identities that no host uses are not shown");
    };
    let line = |UnusedIdentity { host, device_id, remove, .. }: &UnusedIdentity| {
        let device = device_id.as_ref().map(|id| format!("delete device {id} on the control server, and "));
        note(&format!(
            "no host uses the identity of {host}. Add a route for {host} to use it again, as after a restore. \
             To give up its address for good, {}run: {remove}",
            device.unwrap_or_default()
        ))
    };
    identities.iter().map(line).collect()
}
