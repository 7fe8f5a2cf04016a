//! The least tailnet policy that the planned hosts need.

mod document;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use kube::ResourceExt;
use serde_json::json;

pub use self::document::Document;
use self::document::Grant;
use super::Report;
use crate::crd::{EgressRoute, Router, TailnetHostSpec};
use crate::model::filter::{ApiServerMode, Filter};
use crate::model::port::RuleSet;
use crate::model::sign_in::IdentityValue;
use crate::model::subnet::{EXIT_ROUTES, TAILNET};
use crate::model::{Audience, Listener, Principal, Protocol, Route, first_label};
use crate::plan::inputs::{Inputs, RouteSettings};

const USERS: &str = "group:tailport-users";
const ROUTER_USERS: &str = "group:tailport-router-users";
const RELAY_USERS: &str = "group:tailport-relay-users";
const RELAY_CAPABILITY: &str = "tailscale.com/cap/relay";
const KUBERNETES_USERS: &str = "group:tailport-kubernetes-users";
const KUBERNETES_CAPABILITY: &str = "tailscale.com/cap/kubernetes";
/// From a range for documentation, so it opens nothing.
const NO_ADDRESS: &str = "192.0.2.1";

pub struct Options {
    pub headscale: bool,
    /// A group on the tailnet that the policy is for. The default is the installation's tailnet.
    pub group: Option<String>,
    pub operator_tag: String,
}

struct Writer<'a> {
    document: Document,
    is_headscale: bool,
    hosts: Vec<&'a TailnetHostSpec>,
    /// How many hosts have each tag.
    tags: BTreeMap<&'a String, usize>,
    /// Who may reach some host of each group.
    callers: BTreeMap<&'a str, BTreeSet<String>>,
}

pub fn least(
    report: &Report,
    inputs: &Inputs,
    settings: &RouteSettings,
    options: &Options,
) -> Result<Document, String> {
    let (own, groups) = (&settings.policy.control_server, &inputs.groups);
    let named = options.group.as_ref().map(|name| groups.iter().find(|group| group.name_any() == *name).ok_or(name));
    let named = named.transpose().map_err(|name| format!("there is no ProxyGroup {name}; correct --proxy-group"))?;
    let other = named.and_then(|group| group.other_tailnet(own));
    let login_server = &other.unwrap_or(own).login_server;
    let is_headscale = options.headscale
        || !(login_server.is_empty() || login_server.trim_end_matches('/').ends_with(".tailscale.com"));
    let in_use = report.hosts.values().filter(|host| host.unclaimed_since.is_none());
    let (hosts, elsewhere): (Vec<_>, Vec<_>) = in_use.partition(|host| host.control_server.as_ref() == other);

    let mut writer = Writer {
        document: Document::default(),
        is_headscale,
        hosts: hosts.clone(),
        tags: BTreeMap::new(),
        callers: BTreeMap::new(),
    };
    writer.document.left_out = elsewhere.iter().map(|host| host.group.clone()).collect();
    let owners = if is_headscale { json!([]) } else { json!([options.operator_tag]) };
    if !is_headscale {
        writer.document.set(&["tagOwners", &options.operator_tag], json!([]), "the operator's OAuth client");
    }
    for (host, tag) in hosts.iter().flat_map(|host| host.tags.iter().map(move |tag| (host, tag))) {
        *writer.tags.entry(tag).or_default() += 1;
        writer.document.set(&["tagOwners", tag], owners.clone(), &format!("host {}", host.hostname));
    }
    for row in report.routes.iter().filter(|row| row.egress.is_some()) {
        let group = groups.iter().find(|group| group.name_any() == row.group && group.other_tailnet(own) == other);
        if let Some((group, route)) = group.zip(row.egress.as_ref()) {
            let tags =
                if row.tags.is_empty() { group.tags(&settings.policy.default_tags).to_vec() } else { row.tags.clone() };
            for tag in &tags {
                writer.document.set(&["tagOwners", tag], owners.clone(), &row.source);
            }
            writer.add_egress(&tags, route, &row.source);
        }
    }
    for host in &hosts {
        writer.add_host(host);
    }
    // Whoever may use a group's hosts needs its DNS, and may see its start page.
    for (host, route) in hosts.iter().flat_map(|host| host.routes.iter().map(move |route| (host, route))) {
        if route.is_dns() || route.spec.is_start_page() {
            let callers = writer
                .callers
                .get(host.group.as_str())
                .cloned()
                .unwrap_or_else(|| [writer.placeholder(USERS, &host.hostname)].into());
            let about = format!("{} of ProxyGroup {}", route.spec.backend_name(), host.group);
            writer.grant(callers, writer.destination(host), port_of(route.key.listener), &about);
        }
    }
    Ok(writer.document)
}

fn port_of(listener: Listener) -> String {
    format!("{}:{}", if listener.protocol == Protocol::Udp { "udp" } else { "tcp" }, listener.span())
}

impl<'a> Writer<'a> {
    /// A grant for a tag opens all hosts that have it, so this takes the rarest.
    fn rarest(&self, tags: &[String]) -> String {
        tags.iter().min_by_key(|tag| self.tags.get(tag)).cloned().unwrap_or_default()
    }

    fn destination(&self, host: &TailnetHostSpec) -> String {
        if host.role().has_device() { self.rarest(&host.tags) } else { format!("svc:{}", host.hostname) }
    }

    fn placeholder(&mut self, group: &str, about: &str) -> String {
        self.document.ask_for(&["groups", group], json!([]), "FILL IN: the users of", about);
        group.to_owned()
    }

    fn grant(&mut self, src: BTreeSet<String>, dst: String, port: String, about: &str) {
        self.document.grant(Grant { src, dst, capability: None }, Some(port), about);
    }

    fn add_host(&mut self, host: &'a TailnetHostSpec) {
        if !host.role().has_device() {
            let replica = self.hosts.iter().find(|other| other.group == host.group && other.role().serves_services());
            let (service, tag) = (self.destination(host), self.rarest(&replica.unwrap_or(&host).tags));
            self.document.append(&["autoApprovers", "services", &service], tag, &format!("ProxyGroup {}", host.group));
        }
        if let Some(router) = host.role().router() {
            self.add_router(host, router);
        }
        if let Some(relay) = host.role().relay() {
            let about = format!("PeerRelay {}", relay.name);
            let (src, dst) = ([self.placeholder(RELAY_USERS, &about)].into(), self.rarest(&host.tags));
            self.document.grant(Grant { src, dst, capability: Some((RELAY_CAPABILITY.to_owned(), "")) }, None, &about);
        }
        for route in host.routes.iter().filter(|route| !route.is_dns() && !route.spec.is_start_page()) {
            route.spec.rule_sets().for_each(|set| self.add_rules(host, route, set));
        }
    }

    fn add_rules(&mut self, host: &'a TailnetHostSpec, route: &Route, set: &RuleSet) {
        let (about, dst) = (route.source_of(set).to_string(), self.destination(host));
        let audience = set.audience.as_ref().filter(|own| own.allow_list().is_some()).unwrap_or(&route.access.audience);
        let default = if route.spec.is_api_server() { KUBERNETES_USERS } else { USERS };
        let src = self.sources(audience, default, &dst, &about);
        if src.is_empty() {
            return;
        }
        self.callers.entry(&host.group).or_default().extend(src.clone());
        self.grant(src.clone(), dst.clone(), port_of(route.key.listener), &about);
        if route.uses_funnel() && !self.is_headscale {
            self.document.set(&["nodeAttrs", &dst], json!({"target": [dst], "attr": ["funnel"]}), &about);
        }
        let of_headers = set.sign_in.headers.iter().filter_map(|header| match &header.value {
            IdentityValue::Capability { name, .. } => Some(name),
            _ => None,
        });
        for name in route.spec.app_capabilities.iter().chain(of_headers) {
            self.add_capability(name, &dst, &about);
        }
        if route.spec.own_rule().is_some_and(|rule| rule.filters == [Filter::ApiServer(ApiServerMode::Auth)]) {
            let about = format!("{about}. FILL IN: their Kubernetes groups");
            let capability = Some((KUBERNETES_CAPABILITY.to_owned(), r#"{"impersonate": {"groups": []}}"#));
            self.document.grant(Grant { src, dst, capability }, None, &about);
        }
    }

    /// Returns the group that gets it.
    fn add_capability(&mut self, name: &str, dst: &str, about: &str) -> String {
        let label = name.to_ascii_lowercase().replace('-', "--").replace(|one: char| !one.is_ascii_alphanumeric(), "-");
        let group = self.placeholder(&format!("group:{label}"), about);
        let grant =
            Grant { src: [group.clone()].into(), dst: dst.to_owned(), capability: Some((name.to_owned(), "{}")) };
        self.document.grant(grant, None, about);
        group
    }

    /// Who an audience is, as a policy writes it. `default` is the group for those whom the objects do not name.
    fn sources(&mut self, audience: &Audience, default: &str, dst: &str, about: &str) -> BTreeSet<String> {
        let Some(list) = audience.allow_list() else { return [self.placeholder(default, about)].into() };
        let source = |principal: &Principal| match principal {
            Principal::User(login) => Some(login.clone()),
            Principal::Tag(tag) => {
                self.document.set(&["tagOwners", tag], json!([]), &format!("the callers of {about}"));
                Some(tag.clone())
            }
            Principal::Capability(name) => Some(self.add_capability(name, dst, about)),
            Principal::Addresses(range) if !TAILNET.iter().any(|all| range.contains(all)) => Some(range.to_string()),
            Principal::Domain(domain) if !self.is_headscale => Some(format!("user:*@{domain}")),
            Principal::Addresses(_) | Principal::Domain(_) => Some(self.placeholder(default, about)),
            Principal::Namespace(_) => None,
        };
        list.iter().filter_map(source).collect()
    }

    fn add_router(&mut self, host: &TailnetHostSpec, router: &Router) {
        let (about, tag, subnets) =
            (format!("Connector {}", router.connector), self.rarest(&host.tags), router.subnets());
        let src = self.sources(subnets.allow.as_ref().unwrap_or(&Audience::Tailnet), ROUTER_USERS, &tag, &about);
        for prefix in &router.routes {
            self.document.append(&["autoApprovers", "routes", prefix], tag.clone(), &about);
        }
        if router.app_connector && !self.is_headscale && !src.is_empty() {
            // Nobody knows which addresses it will learn.
            for all in EXIT_ROUTES {
                self.document.append(&["autoApprovers", "routes", &all.to_string()], tag.clone(), &about);
            }
            let app = json!([{"name": router.connector, "connectors": [tag], "domains": []}]);
            let attribute = json!({"target": ["*"], "app": {"tailscale.com/app-connectors": app}});
            self.document.ask_for(&["nodeAttrs", &about], attribute, "FILL IN: the domains of", &about);
            // Clients must see the device to send it their queries.
            self.grant(src.clone(), tag.clone(), "tcp:53".to_owned(), &about);
        }
        if router.exit_node {
            self.document.append(&["autoApprovers", "exitNode"], tag, &about);
        }
        let internet = (router.exit_node || router.app_connector).then(|| "autogroup:internet".to_owned());
        for dst in router.routes.iter().cloned().chain(internet).filter(|_| !src.is_empty()) {
            self.grant(src.clone(), dst, "*".to_owned(), &about);
        }
    }

    fn add_egress(&mut self, tags: &[String], route: &EgressRoute, about: &str) {
        let (target, src) = (route.target.as_str(), BTreeSet::from([self.rarest(tags)]));
        if route.device.as_ref().is_some_and(|device| device.exit_node.is_some()) {
            self.grant(src.clone(), "autogroup:internet".to_owned(), "*".to_owned(), about);
        }
        if route.is_proxy() {
            let alias = format!("targets-of-{}", route.service.replace('/', "-"));
            self.document.ask_for(&["hosts", &alias], json!(NO_ADDRESS), "FILL IN: what may be reached through", about);
            return self.grant(src, alias, "tcp:*".to_owned(), about);
        }
        let own = self.hosts.iter().find(|host| {
            host.hostname == first_label(target) && (!target.contains('.') || target.ends_with(".ts.net"))
        });
        let dst = if target.parse::<IpAddr>().is_ok() || route.target_is_service {
            route.full_target()
        } else if let Some(host) = own {
            self.destination(host)
        } else {
            let alias = target.replace('.', "-");
            self.document.ask_for(
                &["hosts", &alias],
                json!(NO_ADDRESS),
                &format!("FILL IN: the address of {target}, for"),
                about,
            );
            alias
        };
        self.grant(src, dst, port_of(Listener::new(route.target_port, route.protocol)), about);
    }
}
