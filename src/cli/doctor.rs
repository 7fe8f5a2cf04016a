//! `tailport doctor`.

use std::error::Error;

use clap::Args;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::CommandResult;
use super::access::OperatorFlag;
use super::live::{ClusterFlags, Live, NOT_INSTALLED, find_operator};
use super::namespace::NamespaceReport;
use super::output::{self, BAD, GOOD, Output, WARNING, paint, plain};
use crate::cluster;
use crate::crd::{self, names};
use crate::inspect::diagnosis::{CheckResult, Diagnosis, Observed, Verdict};
use crate::inspect::selection::name_in;
use crate::model::Link;

#[derive(Args)]
pub struct Doctor {
    /// Examine only this host, and what it depends on. Its URL or its name in a browser will do too. NAMESPACE/NAME
    /// examines a Service, an Ingress, a Gateway or a route, and works with rights in that namespace only
    host: Option<String>,
    /// Also check that this caller may connect: a login, a tag, a device or an address
    #[arg(long, value_name = "WHO", requires = "host")]
    from: Option<String>,
    #[command(flatten)]
    operator: OperatorFlag,
    #[command(flatten)]
    connection: ClusterFlags,
    #[command(flatten)]
    output: Output,
}

impl Doctor {
    pub async fn run(self) -> CommandResult {
        let client = self.connection.client().await?;
        let mut diagnosis = self.diagnose(&client).await?;
        if let Some((name, from)) = self.host.as_deref().map(name_in).zip(self.from.as_deref()) {
            let namespace = name.split_once('/').map(|(namespace, _)| namespace);
            match self.operator.ask(&client, namespace, Some(from)).await {
                Ok(report) => diagnosis.add_access(report, &name, from),
                Err(error) => diagnosis.add(Link::Access, from, Verdict::Broken, error.to_string()),
            }
        }
        // There may be hundreds of hosts, so show only the hosts that have a problem.
        let is_shown =
            |check: &&CheckResult| self.host.is_some() || check.health != Verdict::Ok || !check.link.is_about_a_host();
        let cells = |CheckResult { link, subject, health, message }: &CheckResult| {
            let style = match health {
                Verdict::Ok => GOOD,
                Verdict::Warning => WARNING,
                Verdict::Broken => BAD,
            };
            [
                paint(style, &format!("{health:?}").to_lowercase()),
                format!("{link:?}").to_lowercase(),
                plain(subject),
                plain(message),
            ]
        };
        self.output.show(&diagnosis, || {
            let summary = if diagnosis.is_broken() {
                "Fix the first broken check first, because it may cause the later ones."
            } else {
                "Nothing is broken."
            };
            Ok(output::table(diagnosis.findings.iter().filter(is_shown).map(cells))? + summary + "\n")
        })?;
        Ok(output::exit_code(diagnosis.is_broken()))
    }

    async fn diagnose(&self, client: &Client) -> Result<Diagnosis, Box<dyn Error>> {
        if let Some((namespace, name)) =
            self.host.as_deref().map(name_in).as_ref().and_then(|name| name.split_once('/'))
        {
            let report = NamespaceReport::read(client, namespace).await?;
            // Other sources may share the host of an Ingress or a route, and only the whole cluster shows those.
            if !report.has_http_source(name) || !matches!(find_operator(client).await, Ok(Some(_))) {
                return Ok(report.diagnose(name)?);
            }
        }
        let mut diagnosis = Diagnosis::default();
        let served =
            match cluster::call(client.list_api_group_resources(&format!("{}/v1alpha1", names::API_GROUP))).await {
                Ok(list) => list.resources,
                Err(cluster::Error::Stale(_)) => Vec::new(),
                Err(error) => return Err(error.into()),
            };
        for definition in crd::definitions() {
            if served.iter().all(|resource| resource.name != definition.spec.names.plural) {
                diagnosis.add(
                    Link::Crds,
                    &definition.name_any(),
                    Verdict::Broken,
                    "it is missing; run tailport crds --apply",
                );
            }
        }
        let has_crds = !diagnosis.is_broken();
        if has_crds {
            diagnosis.add(Link::Crds, names::API_GROUP, Verdict::Ok, "all are served");
        }
        match find_operator(client).await? {
            None => diagnosis.add(Link::Operator, names::OPERATOR, Verdict::Broken, NOT_INSTALLED),
            Some(operator) if has_crds => {
                let (live, namespace) =
                    (Live::watch(client, &operator).await?, operator.namespace().unwrap_or_default());
                let lease = cluster::call(Api::namespaced(client.clone(), &namespace).get_opt(names::OPERATOR)).await?;
                let pods = cluster::call(Api::namespaced(client.clone(), &namespace).list(&ListParams::default()))
                    .await?
                    .items;
                let inputs = &live.inputs();
                let (report, has_identities) = (&live.report(inputs), live.identities.is_some());
                diagnosis.examine(
                    &Observed { operator: &operator, lease, pods, inputs, report, has_identities },
                    self.host.as_deref(),
                );
            }
            Some(_) => {}
        }
        Ok(diagnosis)
    }
}
