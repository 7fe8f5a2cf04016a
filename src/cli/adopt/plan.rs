//! What an adoption would do, and what stands in its way.

use std::sync::Arc;

use kube::ResourceExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::steps::Adoption;
use crate::cli::output::plain;
use crate::crd::conditions::{self, READY};
use crate::crd::{ProxyGroup, names};
use crate::migrate::RANGES_WARNING;
use crate::migrate::adoption::Kind;
use crate::migrate::adoption::device::OfficialDevice;
use crate::model::Reason;
use crate::plan::inputs::full_name;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AdoptionPlan {
    pub kind: String,
    /// The object's name, whatever its kind.
    pub service: String,
    #[serde(rename = "deviceID")]
    pub device_id: String,
    pub dns_name: String,
    pub addresses: Vec<String>,
    pub steps: Vec<String>,
    /// The problems that block the plan.
    pub obstacles: Vec<String>,
    pub done: bool,
}

impl AdoptionPlan {
    pub fn describe(&self) -> String {
        let Self { kind, service, device_id, dns_name, addresses, .. } = self;
        let head = match device_id.as_str() {
            "" => format!("{kind} {service} keeps running as it is."),
            _ => format!("{kind} {service} is device {device_id}, {dns_name} ({}).", addresses.join(", ")),
        };
        let steps = self.steps.iter().zip(1..).map(|(step, number)| format!("  {number}. {step}"));
        let obstacles = self.obstacles.iter().map(|obstacle| format!("problem: {obstacle}"));
        [head].into_iter().chain(steps).chain(obstacles).map(|line| plain(&line) + "\n").collect()
    }
}

/// Puts an object in place of the one with its name.
fn replace<K: ResourceExt + DeserializeOwned>(all: &mut Vec<Arc<K>>, object: Value) {
    if let Ok(object) = serde_json::from_value::<K>(object) {
        all.retain(|other| full_name(&**other) != full_name(&object));
        all.push(Arc::new(object));
    }
}

impl Adoption<'_> {
    fn plan_with(&self, steps: Vec<String>, obstacles: Vec<String>) -> AdoptionPlan {
        let OfficialDevice { id, dns_name, addresses, .. } = &self.device;
        let (device_id, dns_name, addresses) = (id.clone(), dns_name.clone(), addresses.clone());
        let (kind, service) = (format!("{:?}", self.parent.kind), self.parent.full_name());
        AdoptionPlan { kind, service, device_id, dns_name, addresses, steps, obstacles, done: false }
    }

    /// Uses the operator's own planner to check that tailport would serve the object.
    pub fn plan(&self) -> AdoptionPlan {
        let (hostname, kind, mut objects) = (self.device.hostname(), self.parent.kind, self.live.inputs());
        let (mut ours, mut obstacles) = self.for_tailport(&self.object);
        match kind {
            Kind::Service if self.original.is_egress() => {
                // The API server will choose it.
                ours["spec"]["clusterIP"] = "192.0.2.1".into();
                replace(&mut objects.services, ours);
            }
            Kind::Service => replace(&mut objects.services, ours),
            Kind::Ingress => replace(&mut objects.ingresses, ours),
            Kind::Connector => replace(&mut objects.connectors, ours),
        }
        let (report, source) = (self.live.report(&objects), self.parent.title());
        let routes: Vec<_> = report.routes.iter().filter(|row| row.source == source).collect();

        // Only the operator finds the Service ranges.
        let blocks = |reason| ![Reason::NoEndpoints, Reason::ServiceRangesUnknown].contains(&reason);
        let problems = report.problems.iter().filter(|problem| problem.object == source && blocks(problem.reason));
        obstacles.extend(problems.map(|problem| problem.message.clone()));
        obstacles.dedup();
        let group = objects
            .groups
            .iter()
            .find(|group| group.name_any() == routes.first().map_or(names::DEFAULT_GROUP, |row| &row.group));
        let is_up = |group: &Arc<ProxyGroup>| {
            let ready = group.status.as_ref().and_then(|status| conditions::get(&status.conditions, READY));
            group.spec.replicas > 0 && ready.is_some_and(|condition| condition.is_true)
        };
        if obstacles.is_empty() && (!group.is_some_and(is_up) || routes.is_empty() && kind != Kind::Connector) {
            obstacles.push("tailport is not ready to serve it; run tailport doctor".to_owned());
        }
        if group.is_some_and(|group| group.publishes_services()) {
            obstacles.push("the default group's hosts are not devices; use tailport migrate".to_owned());
        }
        let control = &self.live.settings.policy.control_server;
        if !self.device.is_on(&control.login_server)
            || group.is_some_and(|group| group.other_tailnet(control).is_some())
        {
            obstacles
                .push("the device is on another control server than the default group; check loginServer".to_owned());
        }
        // After an undo, the host still exists for a moment after its identity is deleted.
        let host_stays = self.host().is_some_and(|host| !host.hands_device_over());
        if self.our_copy().is_none() && (self.identity.is_some() || host_stays) {
            obstacles.push(format!("tailport has another device for the host {hostname}; remove that host first"));
        }
        if self.our_connector().is_some_and(|ours| !ours.annotations().contains_key(names::ADOPT_RECORD)) {
            obstacles.push(format!("tailport has its own {source}; delete that first"));
        }

        let mut served: Vec<_> = routes.iter().map(|row| row.address.as_str()).collect();
        served.dedup();
        let tagged = routes.first().filter(|row| !row.tags.is_empty());
        let tags = tagged.map(|row| format!(" with the tags {}", row.tags.join(", "))).unwrap_or_default();
        let served = if served.is_empty() { "its routes".to_owned() } else { served.join(", ") };
        self.plan_with(self.steps(&(served + &tags)), obstacles)
    }

    fn steps(&self, served: &str) -> Vec<String> {
        let kind = self.parent.kind;
        let detach = match kind {
            Kind::Connector => "Name a ProxyClass that does not exist, so that the official operator leaves it alone.",
            Kind::Ingress => "Take the official operator's class, annotations and finalizer off the Ingress.",
            Kind::Service if self.original.is_egress() => {
                "Take the official operator's annotations and finalizer off the Service. From the last step on, only pods of its \
                 namespace can use it."
            }
            Kind::Service if self.original.is_load_balancer() => {
                "Take the official operator's annotations and finalizer off the Service. It is a ClusterIP meanwhile, and \
                 loses any NodePorts."
            }
            Kind::Service => "Take the official operator's annotations and finalizer off the Service.",
        };
        let ranges = self.original.has_source_ranges(&self.object).then(|| format!(" Note that {RANGES_WARNING}."));
        let secret = format!("{}/{}", self.namespace(), names::identity_secret(self.device.hostname()));
        vec![
            detach.to_owned(),
            format!(
                "Scale StatefulSet {} to 0, and wait for its pod to end. Open connections end.",
                full_name(&self.workload)
            ),
            format!("Copy the identity to Secret {secret}, and hide it from the official operator."),
            format!(
                "Give the {kind:?} to tailport, which serves {served}.{}{}",
                ranges.unwrap_or_default(),
                self.name_warning()
            ),
        ]
    }

    fn name_warning(&self) -> String {
        let name = self.device.hostname();
        let asked = self.original.asked_name(&self.object).filter(|asked| asked != name);
        let warning =
            |asked| format!(" Write {name} for {asked} in its manifest, or applying that replaces the device.");
        asked.map(warning).unwrap_or_default()
    }

    pub fn next_steps(&self) -> String {
        let (namespace, selector) = (self.workload.namespace().unwrap_or_default(), self.parent.proxy_selector());
        let command = match self.parent.kind {
            Kind::Connector => format!("delete connectors.tailscale.com {}", self.parent.name),
            _ => format!("-n {namespace} delete statefulsets,services,secrets -l {selector}"),
        };
        format!(
            "tailport serves {}. Change the {:?}'s manifest to match, if you keep one.{}\n\
             When you are sure that you will not undo this, remove the old proxy and its copy of the keys:\n  \
             kubectl {command}\n",
            self.device.dns_name,
            self.parent.kind,
            self.name_warning()
        )
    }

    pub fn plan_undo(&self) -> AdoptionPlan {
        let (kind, hostname, source) = (self.parent.kind, self.device.hostname(), self.parent.title());
        let steps = vec![
            format!(
                "Take the {kind:?} from tailport, and wait until the host {hostname} is deleted. Its device stays."
            ),
            format!("Put the identity back into Secret {}.", full_name(&self.secret)),
            format!("Give the {kind:?} back to the official operator, and wait for its proxy."),
        ];
        let routes = self.host().map(|host| host.spec.routes.clone()).unwrap_or_default();
        let other_route = routes.into_iter().find(|route| route.source.to_string() != source);
        let obstacles = [
            (!self.has_begun()).then(|| "it is the official operator's already".to_owned()),
            other_route.map(|route| format!("{} has a route on the host too; remove it first", route.source)),
        ];
        self.plan_with(steps, obstacles.into_iter().flatten().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `tests/released` lists the other commands' fields. It cannot run this command, which needs the official
    /// operator.
    #[test]
    fn the_released_json_fields_are_there() {
        let plan = serde_json::to_value(AdoptionPlan::default()).unwrap();
        for field in ["service", "deviceID", "dnsName", "addresses", "steps", "obstacles", "done"] {
            assert!(plan.get(field).is_some(), "{field}");
        }
    }
}
