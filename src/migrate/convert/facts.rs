//! What the conversion of one document must know about the others.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::Converter;
use super::annotations::is_true;
use crate::crd::names;
use crate::inspect::manifests::{kind_of, text_at};
use crate::inspect::nginx::left_alone;
use crate::inspect::official::{API_GROUP, CLASS, OfficialClasses};
use crate::migrate::{EXPOSE, Options};

pub const CONTROLLER: &str = "tailscale.com/ts-ingress";

#[derive(Default)]
pub struct Facts {
    pub official: OfficialClasses,
    /// `official`, and the classes of ingress-nginx that are changed.
    pub moving: OfficialClasses,
    pub(super) nginx_classes: BTreeSet<String>,
    /// Whether files are edited.
    pub(super) in_place: bool,
    /// The groups that the ProxyGroupPolicies of each namespace allow.
    pub(super) policies: BTreeMap<String, BTreeSet<String>>,
    /// The hosts of tailport's API server groups.
    pub(super) api_servers: BTreeSet<String>,
    /// The ports that are named `https` and say nothing else of their protocol, by namespace and Service.
    pub(super) https_ports: BTreeSet<(String, String, i64)>,
    /// The `controlServer` for each Tailnet.
    pub(super) tailnets: BTreeMap<String, Value>,
    /// The ProxyClasses that still set something after their conversion.
    pub(super) classes: BTreeSet<String>,
    /// The Services that the official operator exposes, and the ExternalName Services, by namespace and name.
    pub(super) exposed: BTreeSet<(String, String)>,
    pub(super) aliases: BTreeSet<(String, String)>,
    pub needs: Needs,
}

/// What the converted objects ask of groups.
#[derive(Default)]
pub struct Needs {
    pub groups: BTreeMap<String, GroupNeeds>,
    /// The groups that are among the converted documents.
    pub converted: BTreeSet<String>,
    pub has_official_ingress: bool,
    /// The titles of the Ingresses.
    pub moved_from_nginx: BTreeSet<String>,
    /// The class of each Ingress that stays with ingress-nginx.
    pub left_with_nginx: Vec<String>,
}

#[derive(Default)]
pub struct GroupNeeds {
    pub tags: BTreeSet<String>,
    pub external_backends: bool,
    pub funnel: bool,
    /// The ProxyClass that the group stands for, if no such group was written.
    pub class: Option<String>,
}

impl GroupNeeds {
    /// The fields of a group's spec that meet these needs.
    pub fn fields(&self) -> impl Iterator<Item = (String, Value)> {
        let fields = [
            (!self.tags.is_empty()).then(|| ("allowedTags", json!(self.tags))),
            self.external_backends.then_some(("allowExternalBackends", Value::Bool(true))),
            self.funnel.then_some(("allowFunnel", Value::Bool(true))),
        ];
        fields.into_iter().flatten().map(|(key, value)| (key.to_owned(), value))
    }
}

impl Facts {
    pub fn of<'a>(documents: impl IntoIterator<Item = &'a Value> + Clone, options: &Options) -> Self {
        let mut facts = Self { in_place: options.in_place, ..Self::default() };
        facts.official.0.extend(options.ingress_classes.iter().map(|name| name.trim().to_owned()));
        facts.nginx_classes.extend(options.nginx_classes.iter().map(|name| name.trim().to_owned()));
        documents.clone().into_iter().for_each(|document| facts.gather(document));
        facts.moving.0 = &facts.official.0 | &facts.nginx_classes;
        // A group's spec depends on the objects that use it, so a first conversion only finds out what they need.
        let mut converter = Converter::new(&facts);
        for document in documents {
            converter.document(document);
        }
        let needs = converter.needs;
        Self { needs, ..facts }
    }

    fn gather(&mut self, value: &Value) {
        let name = text_at(value, "/metadata/name").to_owned();
        match (kind_of(value), value) {
            ((_, "IngressClass"), _) if text_at(value, "/spec/controller") == CONTROLLER => {
                self.official.0.insert(name);
            }
            (("", "Service"), _) => {
                let key = (text_at(value, "/metadata/namespace").to_owned(), name);
                if is_true(&value["metadata"]["annotations"][EXPOSE]) || value["spec"]["loadBalancerClass"] == CLASS {
                    self.exposed.insert(key.clone());
                }
                let ports = value["spec"]["ports"].as_array().into_iter().flatten();
                let ports = ports.filter(|port| port["name"] == "https" && port["appProtocol"].is_null());
                self.https_ports
                    .extend(ports.filter_map(|port| Some((key.0.clone(), key.1.clone(), port["port"].as_i64()?))));
                self.aliases.extend((value["spec"]["type"] == "ExternalName").then_some(key));
            }
            ((API_GROUP, "ProxyGroupPolicy"), _) => {
                let listed =
                    ["ingress", "egress"].into_iter().filter_map(|kind| value["spec"][kind].as_array()).flatten();
                let allowed = self.policies.entry(text_at(value, "/metadata/namespace").to_owned()).or_default();
                allowed.extend(listed.filter_map(Value::as_str).map(str::to_owned));
            }
            ((names::API_GROUP, "ProxyGroup"), _) if value["spec"]["type"] == "kube-apiserver" => {
                self.api_servers
                    .insert(value["spec"]["kubeAPIServer"]["hostname"].as_str().map_or(name, str::to_owned));
            }
            ((API_GROUP, "Tailnet"), _) => {
                let mut server = json!({"credentialsSecret": text_at(value, "/spec/credentials/secretName")});
                if let Some(url) = value.pointer("/spec/loginUrl") {
                    server["loginServer"] = url.clone();
                }
                self.tailnets.insert(name, server);
            }
            ((API_GROUP, "ProxyClass"), _) => {
                let mut class = value.clone();
                Converter::new(&Self::default()).class(&mut class);
                self.classes.extend(class["spec"].as_object().is_some_and(|spec| !spec.is_empty()).then_some(name));
            }
            (_, Value::Array(items)) => items.iter().for_each(|item| self.gather(item)),
            (_, Value::Object(fields)) => {
                let renamed = value["ingressClass"]["name"].as_str().filter(|_| super::installation::is_values(value));
                self.official.0.extend(renamed.map(str::to_owned));
                fields.values().for_each(|field| self.gather(field));
            }
            _ => {}
        }
    }

    /// A title and a note for each need of a group that is not among the documents, and for what stays with
    /// ingress-nginx.
    pub fn unmet_needs(&self) -> impl Iterator<Item = (String, String)> {
        let others = self.needs.groups.iter().filter(|(name, _)| !self.needs.converted.contains(*name));
        let left = left_alone(&self.needs.left_with_nginx, "move").map(|note| (String::new(), note));
        let of_groups = others.flat_map(|(name, needs)| {
            needs
                .fields()
                .map(move |(field, value)| (format!("ProxyGroup {name}"), format!("it needs {field}: {value}")))
        });
        of_groups.chain(left)
    }
}
