//! Plans the rules of an Azure network security group for pods that use `hostNetwork`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::model::subnet::parse_range;
use crate::model::{Fault, Reason, digest, quote};

/// Kubernetes' own cloud provider allocates up from 500 and down from 4095.
const PRIORITIES: std::ops::RangeInclusive<u64> = 2000..=4096;
const PRIORITY_STEP: usize = 10;
const NAME_LIMIT: usize = 80;

/// The source addresses that the rules allow.
#[derive(Clone, Debug)]
pub enum Sources {
    /// `*`, or a service tag. Azure accepts neither in a list.
    Keyword(String),
    Ranges(Vec<IpNet>),
}

impl FromStr for Sources {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let items: Vec<_> = text.split(',').map(str::trim).filter(|item| !item.is_empty()).collect();
        match (&items[..], items.iter().map(|item| parse_range(item)).collect::<Option<Vec<_>>>()) {
            // Azure refuses ranges that overlap, or have host bits set.
            ([_, ..], Some(ranges)) => Ok(Self::Ranges(IpNet::aggregate(&ranges))),
            ([word], None) if *word == "*" || word.starts_with(char::is_alphabetic) && !word.contains([':', '/']) => {
                Ok(Self::Keyword((*word).to_owned()))
            }
            _ => Err(format!("{} is neither a list of CIDR ranges, nor one service tag or *", quote(text))),
        }
    }
}

pub struct RuleChanges {
    /// The whole group, if it must be written.
    pub group: Option<Value>,
    pub problems: Vec<(Arc<Pod>, Fault)>,
}

/// A rule's description identifies the cluster and the pod. So an existing rule keeps its name and priority.
pub fn plan(group: &Value, pods: &[Arc<Pod>], cluster: &str, sources: &Sources) -> RuleChanges {
    let description_prefix = format!("tailport {cluster} ");
    let mut pods: Vec<_> = pods.iter().filter(|pod| is_live(pod)).collect();
    pods.sort_by_key(|pod| (pod.creation_timestamp(), pod.namespace(), pod.name_any()));
    let (mut wanted, mut problems) = (Vec::new(), Vec::new());
    for pod in pods {
        let id = digest(&[cluster, &pod.namespace().unwrap_or_default(), &pod.name_any()]);
        match properties(pod, sources) {
            Ok(properties) => wanted.push((pod, id, format!("{description_prefix}{id:016x}"), properties)),
            Err(fault) => problems.push((Arc::clone(pod), fault)),
        }
    }

    let before = group["properties"]["securityRules"].as_array().map_or(&[][..], Vec::as_slice);
    let description = |rule: &Value| rule["properties"]["description"].as_str().unwrap_or_default().to_owned();
    let descriptions: BTreeSet<_> = wanted.iter().map(|(_, _, own_description, _)| own_description.clone()).collect();
    let mut rules = before.to_vec();
    rules.retain(|rule| {
        !description(rule).starts_with(&description_prefix) || descriptions.contains(&description(rule))
    });
    let positions: BTreeMap<_, _> =
        rules.iter().enumerate().rev().map(|(index, rule)| (description(rule), index)).collect();
    let mut names = rules.iter().filter_map(|rule| rule["name"].as_str()).map(str::to_ascii_lowercase).collect();
    let mut priorities = free_priorities(&rules);
    for (pod, id, own_description, properties) in wanted {
        match (positions.get(&own_description), properties) {
            (Some(index), Some(properties)) => update(&mut rules[*index], &properties),
            (None, Some(mut properties)) => {
                let Some(priority) = priorities.next() else {
                    let advice = "the security group has no free inbound priority from 2000 up in steps of 10; remove some rules";
                    problems.push((Arc::clone(pod), Fault::new(Reason::NoFreePriority, advice)));
                    continue;
                };
                (properties["priority"], properties["description"]) = (priority.into(), own_description.into());
                rules.push(json!({"name": take_name(&mut names, pod, id), "properties": properties}));
            }
            (_, None) => {}
        }
    }
    let group = (rules != before).then(|| {
        let mut group = group.clone();
        if let Some(properties) = group.get_mut("properties").and_then(Value::as_object_mut) {
            properties.insert("securityRules".to_owned(), rules.into());
        }
        group
    });
    RuleChanges { group, problems }
}

fn is_live(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    pod.spec.as_ref().is_some_and(|spec| spec.node_name.is_some()) && !matches!(phase, Some("Succeeded" | "Failed"))
}

/// The properties of the pod's rule, or None until the node's address is known. Azure applies rules after address
/// translation, so the rule uses the node's private address.
fn properties(pod: &Pod, sources: &Sources) -> Result<Option<Value>, Fault> {
    let refusal =
        |advice| Fault::new(Reason::NoSecurityRule, format!("the pod gets no Azure security rule, as {advice}"));
    let spec = pod.spec.as_ref().filter(|spec| spec.host_network == Some(true));
    let spec = spec.ok_or_else(|| refusal("it is not on the host's network; set hostNetwork, or remove the label"))?;
    let ports: BTreeSet<_> = spec
        .containers
        .iter()
        .flat_map(|container| container.ports.iter().flatten())
        .map(|port| port.container_port)
        .collect();
    if ports.is_empty() {
        return Err(refusal("it declares no container port; declare the ports to open"));
    }
    let Some(node) = pod.status.as_ref().and_then(|status| status.host_ip.as_ref()?.parse::<IpAddr>().ok()) else {
        return Ok(None);
    };
    let sources: Vec<_> = match sources {
        Sources::Keyword(word) => vec![word.clone()],
        Sources::Ranges(ranges) => {
            ranges.iter().filter(|range| range.addr().is_ipv4() == node.is_ipv4()).map(ToString::to_string).collect()
        }
    };
    if sources.is_empty() {
        return Err(refusal("no source prefix is of its node's IP family; add one to azure.nsg.sourcePrefixes"));
    }
    let ports = Vec::from_iter(ports);
    let format_range = |run: &[i32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        single => single.iter().map(ToString::to_string).collect(),
    };
    let mut properties = json!({"access": "Allow", "direction": "Inbound", "protocol": "Udp"});
    let ports = ports.chunk_by(|a, b| a + 1 == *b).map(format_range).collect();
    for ((one, many), values) in FIELDS.into_iter().zip([sources, vec!["*".to_owned()], vec![node.to_string()], ports])
    {
        match &values[..] {
            [only] => properties[one] = only.as_str().into(),
            _ => properties[many] = values.into(),
        }
    }
    Ok(Some(properties))
}

/// Each field has one name for a single value and another for a list. In replies, the unused name has an empty list.
const FIELDS: [(&str, &str); 4] = [
    ("sourceAddressPrefix", "sourceAddressPrefixes"),
    ("sourcePortRange", "sourcePortRanges"),
    ("destinationAddressPrefix", "destinationAddressPrefixes"),
    ("destinationPortRange", "destinationPortRanges"),
];

/// Changes a rule only if its meaning differs from `wanted`.
fn update(rule: &mut Value, wanted: &Value) {
    let normalized = |properties: &Value| {
        let values = |(one, many): (&str, &str)| {
            let all = properties[many].as_array().into_iter().flatten().chain([&properties[one]]);
            all.filter_map(Value::as_str)
                .filter(|value| !value.is_empty())
                .map(str::to_ascii_lowercase)
                .collect::<BTreeSet<_>>()
        };
        (FIELDS.map(values), ["access", "direction", "protocol"].map(|field| values((field, ""))))
    };
    if normalized(&rule["properties"]) != normalized(wanted)
        && let Some(properties) = rule.get_mut("properties").and_then(Value::as_object_mut)
    {
        properties.retain(|key, _| !FIELDS.iter().any(|(one, many)| key == one || key == many));
        properties.extend(wanted.as_object().cloned().unwrap_or_default());
    }
}

fn free_priorities(rules: &[Value]) -> impl Iterator<Item = u64> + use<> {
    let inbound =
        rules.iter().map(|rule| &rule["properties"]).filter(|properties| properties["direction"] != "Outbound");
    let taken: BTreeSet<_> = inbound.filter_map(|properties| properties["priority"].as_u64()).collect();
    PRIORITIES.step_by(PRIORITY_STEP).filter(move |priority| !taken.contains(priority))
}

/// If the name is too long or already in use, it gets a digest of the cluster and the pod as a suffix.
fn take_name(taken: &mut BTreeSet<String>, pod: &Pod, id: u64) -> String {
    let plain = format!("hostNetwork-{}-{}", pod.namespace().unwrap_or_default(), pod.name_any());
    if plain.len() <= NAME_LIMIT && taken.insert(plain.to_ascii_lowercase()) {
        return plain;
    }
    let suffix = format!("-{id:016x}");
    plain.chars().take(NAME_LIMIT - suffix.len()).chain(suffix.chars()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sources_are_put_in_a_form_that_azure_takes() {
        let Ok(Sources::Ranges(ranges)) = "10.1.2.3/8, 10.9.0.0/16,192.0.2.1".parse() else { panic!("not ranges") };
        assert_eq!(format!("{ranges:?}"), "[10.0.0.0/8, 192.0.2.1/32]");
        assert!(["*", "Internet"].iter().all(|word| matches!(word.parse(), Ok(Sources::Keyword(_)))));
        assert!(["", "*,10.0.0.0/8", "10.0.0.0/33"].iter().all(|bad| bad.parse::<Sources>().is_err()));
    }

    #[test]
    fn running_out_of_priorities_is_reported() {
        let rules: Vec<_> = PRIORITIES
            .step_by(10)
            .map(|priority| json!({"properties": {"priority": priority, "direction": "Inbound"}}))
            .collect();
        let spec = json!({"nodeName": "n", "hostNetwork": true, "containers": [{"name": "c", "ports": [{"containerPort": 1}]}]});
        let pod =
            serde_json::from_value(json!({"metadata": {"name": "p"}, "spec": spec, "status": {"hostIP": "10.0.0.4"}}))
                .unwrap();
        let plan =
            plan(&json!({"properties": {"securityRules": rules}}), &[Arc::new(pod)], "cluster", &"*".parse().unwrap());
        assert!(plan.group.is_none() && plan.problems[0].1.reason == Reason::NoFreePriority);
    }
}
