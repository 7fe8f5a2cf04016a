//! What `tailport access` and `doctor --from` show.

use super::selection::{is_called, name_in};
use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::crd::names;
use crate::model::first_label;
use crate::model::reach::UserAnswer;

#[derive(Serialize)]
pub struct AccessReport {
    pub routes: Vec<AccessRow>,
    /// The hosts that could not be asked, each with the cause.
    pub unknown: BTreeMap<String, String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AccessRow {
    pub host: String,
    pub address: String,
    pub source: String,
    pub funnel: bool,
    /// Whether pods may use it too, as far as its allow list admits their namespace.
    pub in_cluster: bool,
    /// Users and tags. For a question about one caller, its devices.
    pub allowed: Vec<String>,
    pub refused_by_allow_list: Vec<String>,
    pub verdict: Decision,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Decision {
    Allowed,
    RefusedByPolicy,
    RefusedByAllowList,
}

impl AccessReport {
    pub fn new(UserAnswer { answers, unknown }: UserAnswer, by_device: bool) -> Self {
        let mut routes = Vec::new();
        for answer in answers {
            let names = |positions: &[usize]| {
                let peers = positions.iter().filter_map(|position| answer.peers.get(*position));
                let names: BTreeSet<_> = peers.map(|peer| if by_device { &peer.device } else { &peer.who }).collect();
                names.into_iter().cloned().collect()
            };
            routes.extend(answer.routes.into_iter().map(|route| AccessRow {
                verdict: match (route.allowed.is_empty(), route.refused.is_empty()) {
                    (false, _) => Decision::Allowed,
                    (true, true) => Decision::RefusedByPolicy,
                    (true, false) => Decision::RefusedByAllowList,
                },
                allowed: names(&route.allowed),
                refused_by_allow_list: names(&route.refused),
                host: route.host,
                address: route.address,
                source: route.source.to_string(),
                funnel: route.funnel,
                in_cluster: route.in_cluster,
            }));
        }
        routes.sort_by(|a, b| (&a.host, &a.address, &a.source).cmp(&(&b.host, &b.address, &b.source)));
        Self { routes, unknown }
    }

    /// `name` is that of a host, one that clients use, or that of a source.
    pub fn keep_only(&mut self, name: &str) {
        let has_name = |row: &AccessRow| name_in(&row.address) == name;
        let ways: [&dyn Fn(&AccessRow) -> bool; 4] =
            [&|row| first_label(&row.host) == name, &has_name, &|row| is_called(&row.source, name), &|row| {
                first_label(&row.host) == first_label(name)
            }];
        let way = ways.into_iter().find(|way| self.routes.iter().any(way));
        self.routes.retain(|row| way.is_some_and(|way| way(row)));
        self.unknown.retain(|host, _| way.is_none() && first_label(host) == first_label(name));
    }
}

impl AccessRow {
    /// `from` is the caller that was asked about.
    pub fn explain(&self, from: Option<&str>) -> String {
        const SHOWN: usize = 5;
        let list = |all: &[String]| {
            let more = (all.len() > SHOWN).then(|| format!("and {} more", all.len() - SHOWN));
            all.iter().take(SHOWN).cloned().chain(more).collect::<Vec<_>>().join(", ")
        };
        let text = match (self.verdict, from) {
            (Decision::Allowed, Some(_)) if !self.refused_by_allow_list.is_empty() => {
                format!("{}; the allow list refuses {}", list(&self.allowed), list(&self.refused_by_allow_list))
            }
            (Decision::Allowed, _) => list(&self.allowed),
            (Decision::RefusedByPolicy, Some(who)) => {
                format!("the tailnet's policy refuses {who}, or no device is called that; see tailport policy")
            }
            (Decision::RefusedByPolicy, None) => {
                "the tailnet's policy admits no device; see tailport policy".to_owned()
            }
            (Decision::RefusedByAllowList, _) => {
                format!("an allow list refuses {}; see {}", list(&self.refused_by_allow_list), names::ALLOW)
            }
        };
        let text = if self.in_cluster && from.is_none() {
            format!("{text}. Also pods, unless an allow list refuses their namespace")
        } else {
            text
        };
        if self.funnel { format!("the internet, through Funnel. On the tailnet: {text}") } else { text }
    }
}
