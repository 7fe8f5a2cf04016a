//! `tailport adopt`: shows the plan, and asks whether to carry it out.

mod plan;
mod recorder;
mod steps;

use std::error::Error;
use std::time::Duration;

use clap::{Args, ValueEnum};
use k8s_openapi::api::apps::v1::StatefulSet;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde::Serialize;

use self::plan::AdoptionPlan;
use self::recorder::Recorder;
use self::steps::Adoption;
use super::confirmation::Confirmation;
use super::live::{ClusterFlags, Live};
use super::output::{self, Output, plain};
use super::{CommandResult, period};
use crate::cluster;
use crate::migrate::adoption::{Kind, MANAGED, NotAdoptable, OfficialParent};
use crate::model::{parse_dns_name, parse_label};

#[derive(Args)]
pub struct Adopt {
    /// An object for which the official operator runs a proxy of its own
    #[arg(value_name = "[NAMESPACE/]NAME", required_unless_present = "all")]
    service: Option<String>,
    /// The object's kind
    #[arg(long, default_value = "service", ignore_case = true)]
    kind: ObjectKind,
    /// The object's namespace. The default is the namespace of the current context
    #[arg(short, long)]
    namespace: Option<String>,
    /// Move every such object in the cluster, one at a time
    #[arg(long, conflicts_with_all = ["service", "kind", "namespace"])]
    all: bool,
    /// Give the device back to the official operator
    #[arg(long)]
    undo: bool,
    /// How long to wait for each step
    #[arg(long, default_value = "3m", value_parser = period)]
    timeout: Duration,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    connection: ClusterFlags,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, ValueEnum)]
enum ObjectKind {
    Service,
    Ingress,
    Connector,
    Recorder,
}

#[derive(Default, Serialize)]
struct AdoptionReport {
    plans: Vec<AdoptionPlan>,
    /// With --all, the objects that have no device to keep, each with the reason.
    skipped: Vec<String>,
    /// With --all, why other objects have no plan.
    obstacles: Vec<String>,
    done: bool,
}

impl Adopt {
    pub async fn run(self) -> CommandResult {
        let client = self.connection.client().await?;
        let kind = match self.kind {
            ObjectKind::Service => Kind::Service,
            ObjectKind::Ingress => Kind::Ingress,
            ObjectKind::Connector => Kind::Connector,
            ObjectKind::Recorder => return self.keep_recorder(&client).await,
        };
        let live = Live::find(&client).await?;
        let (mut adoptions, mut all) = (Vec::new(), AdoptionReport::default());
        if self.all && !self.undo {
            let last = |name| format!("Recorder {name}: it goes last; run tailport adopt --kind recorder {name}");
            all.skipped.extend(Recorder::still_owned(&client).await?.into_iter().map(last));
        }
        for parent in self.parents(&client, kind).await? {
            match Adoption::read(&client, &live, parent.clone(), self.timeout).await {
                Ok(adoption) if self.all && self.undo && !adoption.has_begun() => {}
                Ok(adoption) => adoptions.push(adoption),
                Err(error) if self.all && has_nothing_to_keep(&*error) => {
                    all.skipped.push(format!("{}: {error}", parent.title()));
                }
                Err(error) if self.all => all.obstacles.push(format!("{}: {error}", parent.title())),
                Err(error) => return Err(format!("{}: {error}", parent.title()).into()),
            }
        }
        all.plans = adoptions.iter().map(|one| if self.undo { one.plan_undo() } else { one.plan() }).collect();
        let skipped = all.skipped.iter().map(|reason| format!("Left as it is: {}\n", plain(reason)));
        let obstacles = all.obstacles.iter().map(|obstacle| format!("problem: {}\n", plain(obstacle)));
        self.output.print_text(
            &all.plans.iter().map(AdoptionPlan::describe).chain(skipped).chain(obstacles).collect::<String>(),
        )?;

        let is_blocked = !all.obstacles.is_empty() || all.plans.iter().any(|plan| !plan.obstacles.is_empty());
        if is_blocked || adoptions.is_empty() {
            self.output.print_text(if is_blocked {
                "Nothing was changed.\n"
            } else {
                "There is no device to move.\n"
            })?;
        } else if self.confirmation.is_given(self.output)? {
            for (adoption, plan) in adoptions.iter().zip(&mut all.plans) {
                self.carry_out(adoption).await?;
                plan.done = true;
            }
            all.done = true;
        } else {
            self.output.print_text("Nothing was changed. To do this, add --yes.\n")?;
        }
        match &all.plans[..] {
            [plan] if !self.all => self.output.show(plan, || Ok(String::new()))?,
            _ => self.output.show(&all, || Ok(String::new()))?,
        }
        Ok(output::exit_code(is_blocked))
    }

    async fn keep_recorder(&self, client: &Client) -> CommandResult {
        if self.undo {
            return Err("a Recorder needs no --undo; start the official operator again, and it takes it back".into());
        }
        let name = parse_dns_name("name", self.service.as_deref().unwrap_or_default())?;
        let recorder = Recorder::read(client, &name).await.map_err(|error| format!("Recorder {name}: {error}"))?;
        let mut plan = recorder.plan();
        self.output.print_text(&plan.describe())?;
        if !plan.obstacles.is_empty() {
            self.output.print_text("Nothing was changed.\n")?;
        } else if self.confirmation.is_given(self.output)? {
            recorder.release().await?;
            plan.done = true;
            self.output.print_text(
                "You can uninstall the official operator now. Keep its namespace, and do not start it again.\n",
            )?;
        } else {
            self.output.print_text("Nothing was changed. To do this, add --yes.\n")?;
        }
        self.output.show(&plan, || Ok(String::new()))?;
        Ok(output::exit_code(!plan.obstacles.is_empty()))
    }

    async fn parents(&self, client: &Client, kind: Kind) -> Result<Vec<OfficialParent>, Box<dyn Error>> {
        let Some(written) = &self.service else {
            let proxies = Api::<StatefulSet>::all(client.clone());
            let proxies = cluster::call(proxies.list(&ListParams::default().labels(MANAGED))).await?;
            let mut parents: Vec<_> = proxies.iter().filter_map(|set| OfficialParent::of_proxy(set.labels())).collect();
            // Connectors go last, as the user may reach the cluster through one.
            parents.sort();
            return Ok(parents);
        };
        let default = self.namespace.as_deref().unwrap_or(client.default_namespace());
        let (namespace, name) = written.split_once('/').unwrap_or((default, written));
        let namespace = (kind != Kind::Connector).then(|| parse_label("namespace", namespace)).transpose()?;
        Ok(vec![OfficialParent { kind, namespace, name: parse_dns_name("name", name)? }])
    }

    async fn carry_out(&self, adoption: &Adoption<'_>) -> Result<(), Box<dyn Error>> {
        let title = adoption.parent.title();
        let advice =
            |error| format!("{title}: {error}. Nothing is lost: run this again to go on, or with --undo to go back");
        if self.undo { adoption.undo().await } else { adoption.adopt().await }.map_err(advice)?;
        let said = if self.undo {
            format!("The official operator has the device of {title} again.\n")
        } else {
            adoption.next_steps()
        };
        Ok(self.output.print_text(&said)?)
    }
}

/// An egress Service without ports, or a proxy whose object is gone.
fn has_nothing_to_keep(error: &(dyn Error + 'static)) -> bool {
    matches!(error.downcast_ref(), Some(cluster::Error::Stale(_)))
        || matches!(error.downcast_ref(), Some(NotAdoptable::NotExposed | NotAdoptable::NoPorts))
}
