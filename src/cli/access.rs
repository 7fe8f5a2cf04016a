//! `tailport access`.

use std::collections::BTreeSet;
use std::error::Error;

use axum::http::Request;
use axum::http::header::CONTENT_TYPE;
use clap::Args;
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{ConfigMap, Service};
use k8s_openapi::api::networking::v1::Ingress;
use kube::api::{ApiResource, DynamicObject, ListParams};
use kube::{Api, Client, ResourceExt};

use super::CommandResult;
use super::live::{ClusterFlags, find_operator};
use super::output::{self, BAD, GOOD, Output, WARNING, paint, plain};
use crate::cluster;
use crate::crd::gateway_api::{GrpcRoute, HttpRoute, TcpRoute, TlsRoute, UdpRoute};
use crate::crd::{Connector, ProxyGroup, names};
use crate::inspect::access::{AccessReport, AccessRow, Decision};
use crate::inspect::selection::name_in;
use crate::model::parse_label;
use crate::model::reach::{self, UserQuestion};

/// Only the leader answers, and the Service may choose a standby.
const ATTEMPTS: usize = 12;

#[derive(Args)]
pub struct Access {
    /// Show only this host. Its URL, or the name of a source, will do too
    host: Option<String>,
    /// Ask about one caller: a login, a tag, a device or an address
    #[arg(long, value_name = "WHO")]
    from: Option<String>,
    /// Show only this namespace's routes, which needs no rights outside it
    #[arg(short, long)]
    namespace: Option<String>,
    #[command(flatten)]
    operator: OperatorFlag,
    #[command(flatten)]
    connection: ClusterFlags,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub struct OperatorFlag {
    /// The operator's namespace, for a user who may not list Deployments
    #[arg(long, default_value = "tailport")]
    operator_namespace: String,
}

impl Access {
    pub async fn run(self) -> CommandResult {
        let (client, name) = (self.connection.client().await?, self.host.as_deref().map(name_in));
        let namespace = self.namespace.as_deref().or(name.as_ref().and_then(|name| Some(name.split_once('/')?.0)));
        let mut report = self.operator.ask(&client, namespace, self.from.as_deref()).await?;
        name.as_ref().inspect(|name| report.keep_only(name));
        self.output.show(&report, || {
            let cells = |row: &AccessRow| {
                let verdict =
                    if row.verdict == Decision::Allowed { paint(GOOD, "allowed") } else { paint(BAD, "refused") };
                [plain(&row.address), plain(&row.source), verdict, plain(&row.explain(self.from.as_deref()))]
            };
            let rows = [["ADDRESS", "SOURCE", "ACCESS", "WHO"].map(str::to_owned)]
                .into_iter()
                .chain(report.routes.iter().map(cells));
            let table = if report.routes.is_empty() { "No routes.\n".to_owned() } else { output::table(rows)? };
            let unknown = report.unknown.iter().map(|(host, cause)| {
                format!("{}: host {}: {}\n", paint(WARNING, "not seen"), plain(host), plain(cause))
            });
            Ok([table].into_iter().chain(unknown).collect())
        })?;
        let is_refused = report.routes.is_empty() || report.routes.iter().any(|row| row.verdict != Decision::Allowed);
        Ok(output::exit_code(name.is_some() && is_refused || !report.unknown.is_empty()))
    }
}

impl OperatorFlag {
    pub async fn ask(
        &self,
        client: &Client,
        namespace: Option<&str>,
        from: Option<&str>,
    ) -> Result<AccessReport, Box<dyn Error>> {
        let found = find_operator(client).await.ok().flatten().and_then(|operator| operator.namespace());
        let operator = found.map_or_else(|| parse_label("namespace", &self.operator_namespace), Ok)?;
        let namespace = namespace.map(|name| parse_label("namespace", name)).transpose()?;
        let from = from.map(|who| who.trim().trim_end_matches('.').to_owned());
        if from.as_ref().is_some_and(|who| who.to_ascii_lowercase().starts_with("namespace:")) {
            return Err(
                "--from takes a caller on the tailnet; for pods, see the route's allow list in tailport status".into(),
            );
        }
        let question = UserQuestion { uids: uids_of_sources(client, namespace.as_deref()).await?, from };
        let url = format!("/api/v1/namespaces/{operator}/services/{}:http/proxy{}", names::KEYS_SERVICE, reach::PATH);
        let mut attempts = 1..ATTEMPTS;
        loop {
            let request =
                Request::post(&url).header(CONTENT_TYPE, "application/json").body(serde_json::to_vec(&question)?)?;
            match client.request(request).await {
                Ok(answer) => return Ok(AccessReport::new(answer, question.from.is_some())),
                Err(kube::Error::Api(status)) if status.code == 503 && attempts.next().is_some() => {}
                Err(error) => {
                    let advice = "check --operator-namespace, and that the API server may reach port 8081 of its pods";
                    return Err(
                        format!("the operator in namespace {operator} did not answer; {advice}: {error}").into()
                    );
                }
            }
        }
    }
}

/// Those that the user may list.
async fn uids_of_sources(client: &Client, namespace: Option<&str>) -> Result<BTreeSet<String>, Box<dyn Error>> {
    let cluster_wide = [ApiResource::erase::<Connector>(&()), ApiResource::erase::<ProxyGroup>(&())];
    let kinds = [
        ApiResource::erase::<ConfigMap>(&()),
        ApiResource::erase::<Service>(&()),
        ApiResource::erase::<Ingress>(&()),
        ApiResource::erase::<HttpRoute>(&()),
        ApiResource::erase::<GrpcRoute>(&()),
        ApiResource::erase::<TlsRoute>(&()),
        ApiResource::erase::<TcpRoute>(&()),
        ApiResource::erase::<UdpRoute>(&()),
    ];
    let list = async |kind: &ApiResource| {
        let api = match namespace {
            Some(namespace) => Api::<DynamicObject>::namespaced_with(client.clone(), namespace, kind),
            None => Api::all_with(client.clone(), kind),
        };
        match cluster::call(api.list_metadata(&ListParams::default())).await {
            Err(cluster::Error::Refused(_) | cluster::Error::Stale(_)) => Ok(None),
            list => list.map(Some),
        }
    };
    let lists = try_join_all(kinds.iter().chain(cluster_wide.iter().filter(|_| namespace.is_none())).map(list)).await?;
    if lists.iter().all(Option::is_none) {
        return Err("you may list no Services, Ingresses or routes there; give your namespace with -n".into());
    }
    Ok(lists.into_iter().flatten().flatten().filter_map(|object| object.metadata.uid).collect())
}
