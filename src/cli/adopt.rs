//! `tailport adopt`: shows the plan, and asks whether to carry it out.

mod steps;

use std::process::ExitCode;

use clap::Args;
use serde::Serialize;

use self::steps::Adoption;
use super::Outcome;
use super::confirmation::Confirmation;
use super::live::Connection;
use super::output::{Output, plain};
use crate::model::parse_label;

#[derive(Args)]
pub struct Adopt {
    /// A Service that the official operator exposes with a proxy of its own
    #[arg(value_name = "[NAMESPACE/]SERVICE")]
    service: String,
    /// The Service's namespace. The default is the namespace of the current context
    #[arg(short, long)]
    namespace: Option<String>,
    /// Give the device back to the official operator
    #[arg(long)]
    undo: bool,
    #[command(flatten)]
    confirmation: Confirmation,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    output: Output,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Plan {
    service: String,
    #[serde(rename = "deviceID")]
    device_id: String,
    dns_name: String,
    addresses: Vec<String>,
    steps: Vec<String>,
    /// The problems that block the plan.
    obstacles: Vec<String>,
    done: bool,
}

impl Adopt {
    pub async fn run(self) -> Outcome {
        let client = self.connection.client().await?;
        let default = self.namespace.as_deref().unwrap_or(client.default_namespace());
        let (namespace, name) = self.service.split_once('/').unwrap_or((default, &self.service));
        let (namespace, name) = (parse_label("namespace", namespace)?, parse_label("Service name", name)?);
        let with_service_name = |error| format!("Service {namespace}/{name}: {error}");
        let adoption = Adoption::read(&client, &namespace, &name).await.map_err(with_service_name)?;

        let mut plan = if self.undo { adoption.plan_undo() } else { adoption.plan() };
        self.output.print_text(&plan.describe())?;
        if plan.obstacles.is_empty() && self.confirmation.is_given(self.output)? {
            let advice =
                |error| format!("{error}. Nothing is lost: run this again to go on, or with --undo to go back");
            if self.undo { adoption.undo().await } else { adoption.adopt().await }.map_err(advice)?;
            plan.done = true;
            self.output.print_text(&if self.undo {
                "The official operator has the device again.\n".to_owned()
            } else {
                adoption.next_steps()
            })?;
        } else {
            self.output.print_text(if plan.obstacles.is_empty() {
                "Nothing was changed. To do this, add --yes.\n"
            } else {
                "Nothing was changed.\n"
            })?;
        }
        self.output.show(&plan, || Ok(String::new()))?;
        Ok(if plan.obstacles.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

impl Plan {
    fn describe(&self) -> String {
        let Self { service, device_id, dns_name, addresses, .. } = self;
        let head = format!("Service {service} is device {device_id}, {dns_name} ({}).", addresses.join(", "));
        let steps = self.steps.iter().zip(1..).map(|(step, number)| format!("  {number}. {step}"));
        let obstacles = self.obstacles.iter().map(|obstacle| format!("problem: {obstacle}"));
        [head].into_iter().chain(steps).chain(obstacles).map(|line| plain(&line) + "\n").collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `tests/released` lists the other commands' fields. It cannot run this command, which needs the official
    /// operator.
    #[test]
    fn the_released_json_fields_are_there() {
        let plan = serde_json::to_value(Plan::default()).unwrap();
        for field in ["service", "deviceID", "dnsName", "addresses", "steps", "obstacles", "done"] {
            assert!(plan.get(field).is_some(), "{field}");
        }
    }
}
