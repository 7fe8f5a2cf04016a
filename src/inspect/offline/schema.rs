//! Compares a manifest with its kind's schema, as the API server would.
//!
//! tailport's own kinds get all the rules of their CRDs. Of other kinds, only the names of the fields are checked.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Service};
use k8s_openapi::api::networking::v1::{Ingress, IngressClass};
use kube::api::ObjectMeta;
use kube_cel::{ErrorKind, Validator};
use regex::Regex;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};
use strsim::damerau_levenshtein;

use crate::crd::{self, names};
use crate::inspect::manifests::Manifest;
use crate::model::{Fault, Reason, quote};

/// By kind. The planner reports the unknown fields in the specs of Gateways, ListenerSets and routes.
static SCHEMAS: LazyLock<BTreeMap<String, Value>> = LazyLock::new(|| {
    let reference = || json!({"group": 0, "kind": 0, "name": 0});
    let with_spec = |fields: Value| schema_of_fields(&json!({"spec": fields}));
    let others = [
        ("ConfigMap", schema_of::<ConfigMap>()),
        ("Namespace", schema_of::<Namespace>()),
        ("Service", schema_of::<Service>()),
        ("Ingress", schema_of::<Ingress>()),
        ("IngressClass", schema_of::<IngressClass>()),
        ("GatewayClass", with_spec(json!({"controllerName": 0, "description": 0, "parametersRef": 0}))),
        ("ReferenceGrant", with_spec(json!({"from": [{"group": 0, "kind": 0, "namespace": 0}], "to": [reference()]}))),
        (
            "BackendTLSPolicy",
            with_spec(json!({
                "options": 0,
                "targetRefs": [{"group": 0, "kind": 0, "name": 0, "sectionName": 0}],
                "validation": {
                    "caCertificateRefs": [reference()], "hostname": 0, "wellKnownCACertificates": 0,
                    "subjectAltNames": [{"hostname": 0, "type": 0, "uri": 0}],
                },
            })),
        ),
    ];
    let planned = ["Gateway", "ListenerSet", "HTTPRoute", "GRPCRoute", "TLSRoute", "TCPRoute", "UDPRoute"];
    let others = others.into_iter().chain(planned.map(|kind| (kind, with_spec(json!(0)))));
    let own = crd::definitions().map(|definition| {
        let schema = json!(definition.spec.versions)[0]["schema"]["openAPIV3Schema"].take();
        (definition.spec.names.kind, schema)
    });
    let metadata = schema_of::<ObjectMeta>();
    let complete = |(kind, mut schema): (String, Value)| {
        for (field, own) in [("apiVersion", json!({})), ("kind", json!({})), ("metadata", metadata.clone())] {
            schema["properties"][field] = own;
        }
        (kind, schema)
    };
    others.map(|(kind, schema)| (kind.to_owned(), schema)).chain(own).map(complete).collect()
});

fn schema_of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
    settings.into_generator().into_root_schema_for::<T>().to_value()
}

/// From an example of all the fields, in which a number stands for any value.
fn schema_of_fields(example: &Value) -> Value {
    match example {
        Value::Object(fields) => {
            json!({"properties": fields.iter().map(|(name, one)| (name, schema_of_fields(one))).collect::<Value>()})
        }
        Value::Array(_) => json!({"items": schema_of_fields(&example[0])}),
        _ => json!({}),
    }
}

/// Each fault comes with its field's path. The reason `NotRead` marks a note.
pub fn check(manifest: &Manifest) -> Vec<(String, Fault)> {
    let (group, kind) = manifest.kind();
    let Some(schema) = SCHEMAS.get(kind) else { return Vec::new() };
    let mut object = manifest.object.clone();
    // The API server ignores a new object's status.
    object.as_object_mut().map(|fields| fields.remove("status"));
    remove_nulls(&mut object);

    let is_ours = group == names::API_GROUP;
    let mut walk = Walk { has_rules: is_ours, may_grow: !is_ours && kind != "Ingress", faults: Vec::new() };
    walk.value(&object, schema, "");
    if is_ours {
        let errors = Validator::new().validate_with_defaults(schema, &object, None).err();
        // A rule cannot be evaluated on a value of the wrong type, which is already reported.
        for error in errors.into_iter().flat_map(kube_cel::ValidationErrors::into_vec) {
            if error.kind == ErrorKind::ValidationFailure {
                walk.refuse(
                    if error.field_path.is_empty() { "metadata.name" } else { &error.field_path },
                    &error.message,
                );
            }
        }
    }
    walk.faults
}

fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(remove_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_nulls),
        _ => {}
    }
}

struct Walk {
    /// Whether the schema is the one that the API server has.
    has_rules: bool,
    /// Whether the cluster may know fields that tailport does not.
    may_grow: bool,
    faults: Vec<(String, Fault)>,
}

impl Walk {
    fn refuse(&mut self, path: &str, cause: &str) {
        let fault = Fault::new(Reason::InvalidObject, format!("Kubernetes would refuse it: {cause}"));
        self.faults.push((path.to_owned(), fault));
    }

    fn value(&mut self, value: &Value, schema: &Value, path: &str) {
        if let Some(cause) = self.has_rules.then(|| broken_rule(value, schema)).flatten() {
            self.refuse(path, &cause);
        }
        for (index, item) in value.as_array().into_iter().flatten().enumerate() {
            self.value(item, &schema["items"], &format!("{path}[{index}]"));
        }
        let known = schema["properties"].as_object().filter(|_| schema["x-kubernetes-preserve-unknown-fields"] != true);
        for (name, field) in value.as_object().into_iter().flatten() {
            let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
            match (schema["properties"].get(name), known) {
                (Some(own), _) => self.value(field, own, &path),
                (None, Some(known)) => self.faults.push((path, unknown_field(name, known.keys(), self.may_grow))),
                (None, None) if schema["additionalProperties"].is_object() && !path.starts_with("metadata") => {
                    self.value(field, &schema["additionalProperties"], &path);
                }
                (None, None) => {}
            }
        }
    }
}

fn unknown_field<'a>(name: &str, known: impl Iterator<Item = &'a String>, may_grow: bool) -> Fault {
    let distance = |other: &&String| damerau_levenshtein(&name.to_lowercase(), &other.to_lowercase());
    match known.min_by_key(distance).filter(|nearest| distance(nearest) <= (nearest.len() / 3).min(2)) {
        Some(meant) => Fault::new(Reason::InvalidObject, format!("there is no such field; did you mean {meant}?")),
        None if may_grow => {
            Fault::new(Reason::NotRead, "tailport does not know this field; check its name and its indentation")
        }
        None => Fault::new(Reason::InvalidObject, "there is no such field; check its name and its indentation"),
    }
}

/// The first of the schema's rules that the value itself breaks.
fn broken_rule(value: &Value, schema: &Value) -> Option<String> {
    let (has_type, wanted) = match schema["type"].as_str().unwrap_or_default() {
        "object" => (value.is_object(), "a mapping"),
        "array" => (value.is_array(), "a list"),
        "string" => (value.is_string(), "text, in quotes"),
        "integer" => (value.is_i64(), "a whole number, without quotes"),
        "boolean" => (value.is_boolean(), "true or false, without quotes"),
        _ => (true, ""),
    };
    // Quantities are text in the schema, and numbers are accepted for them.
    if !has_type && schema["x-kubernetes-int-or-string"] != true {
        return Some(format!("it must be {wanted}"));
    }
    if let Some(choices) = schema["enum"].as_array().filter(|choices| !choices.contains(value)) {
        return Some(format!(
            "write one of {}",
            choices.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(", ")
        ));
    }
    if let Some((text, pattern)) = value.as_str().zip(schema["pattern"].as_str())
        && Regex::new(pattern).is_ok_and(|pattern| !pattern.is_match(text))
    {
        // The value is left out, because a URL may hold a password.
        return Some(format!("it must match {pattern}"));
    }
    let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    if let Some(missing) =
        required.find(|name| value[name].is_null() && schema["properties"][name]["default"].is_null())
    {
        return Some(format!("it lacks the field {}", quote(missing)));
    }
    let (size, keywords, unit) = match value {
        Value::String(text) => (json!(text.chars().count()), ["minLength", "maxLength"], " characters long"),
        Value::Array(items) => (json!(items.len()), ["minItems", "maxItems"], " entries long"),
        _ => (value.clone(), ["minimum", "maximum"], ""),
    };
    let (size, [least, most]) = (size.as_f64()?, keywords.map(|keyword| schema[keyword].as_f64()));
    let too_small = least.filter(|least| size < *least).map(|least| format!("it must be at least {least}{unit}"));
    too_small.or_else(|| most.filter(|most| size > *most).map(|most| format!("it must be at most {most}{unit}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inspect::manifests;
    use crate::inspect::tests::check;

    /// The problems and the notes about an object.
    fn findings(version: &str, kind: &str, rest: &str) -> [Vec<String>; 2] {
        let name = if rest.contains("metadata") { "" } else { "metadata: {name: one}," };
        let yaml = format!("{{apiVersion: {version}, kind: {kind}, {name} {rest}}}");
        let report = check(manifests::parse("", yaml.as_bytes()).unwrap());
        [report.problems, report.notes]
            .map(|all| all.iter().map(|one| format!("{}: {}", one.key, one.message)).collect())
    }

    #[test]
    fn the_crds_own_rules_apply() {
        for (kind, rest, field, cause) in [
            ("ProxyGroup", "spec: {type: egress, publishAs: Service}", "spec", "publishAs is only for"),
            ("ProxyGroup", "spec: {type: ingress, sharedHosts: [db]}", "spec", "needs publishAs"),
            ("ProxyGroup", "metadata: {name: my.group}, spec: {type: ingress}", "metadata.name", "DNS label"),
            (
                "ProxyGroup",
                "spec: {type: ingress, wireguardPorts: {port: 2, endPort: 1}}",
                "spec.wireguardPorts",
                "endPort",
            ),
            ("ProxyGroup", "spec: {type: ingress, drainSeconds: 999999}", "spec.drainSeconds", "at most 86400"),
            ("ProxyGroup", "spec: {type: ingress, replicas: -1}", "spec.replicas", "at least 0"),
            ("ProxyGroup", "spec: {type: ingress, replicas: '2'}", "spec.replicas", "whole number"),
            ("ProxyGroup", "spec: {type: ingress, tags: ['tag:a', b]}", "spec.tags[1]", "must match ^tag:"),
            ("ProxyGroup", "spec: {type: Ingress}", "spec.type", "one of ingress, egress"),
            ("ProxyGroup", "spec: {replicas: 1}", "spec", "lacks the field"),
            ("ProxyGroup", "spec: {type: ingress, allowedTag: []}", "spec.allowedTag", "did you mean allowedTags?"),
            (
                "ProxyClass",
                "spec: {staticEndpoints: {nodePort: {ports: []}}}",
                "spec.staticEndpoints.nodePort.ports",
                "at least 1",
            ),
            ("Connector", "spec: {exitNode: true, colour: red}", "spec.colour", "no such field"),
        ] {
            let [problems, _] = findings("tailport.dev/v1alpha1", kind, rest);
            let is_expected = |one: &String| one.starts_with(&format!("{field}: ")) && one.contains(cause);
            assert!(problems.len() == 1 && is_expected(&problems[0]), "{rest}: {problems:?}");
        }
        for (kind, rest) in [
            ("ProxyGroup", "spec: {type: egress, publishAs: null, hostnamePrefix: out}, status: {old: 1}"),
            ("ProxyClass", "spec: {metrics: {enable: true}}"),
        ] {
            assert_eq!(findings("tailport.dev/v1alpha1", kind, rest)[0], [""; 0], "{rest}");
        }
    }

    #[test]
    fn a_misspelt_field_of_another_kind_is_named() {
        let gateway = "gateway.networking.k8s.io/v1";
        for (version, kind, rest, expected) in [
            (
                "networking.k8s.io/v1",
                "Ingress",
                "spec: {rules: [{hosts: a}]}",
                "spec.rules[0].hosts: there is no such field; did you mean host?",
            ),
            ("networking.k8s.io/v1", "Ingress", "spec: {backend: {}}", "spec.backend: there is no such field; check"),
            ("v1", "Service", "spec: {ports: [{port: 1, targetport: 2}]}", "did you mean targetPort?"),
            ("v1", "ConfigMap", "metadata: {name: one, lables: {a: b}}", "did you mean labels?"),
            (gateway, "HTTPRoute", "metadata: {name: one, anotations: {a: b}}, spec: {}", "did you mean annotations?"),
            (gateway, "ReferenceGrant", "spec: {from: [], to: [{kind: Service, nmae: db}]}", "did you mean name?"),
        ] {
            let [problems, _] = findings(version, kind, rest);
            assert!(problems.len() == 1 && problems[0].contains(expected), "{rest}: {problems:?}");
        }
        let [problems, notes] = findings("v1", "Service", "spec: {fieldOfALaterRelease: true}");
        assert!(problems.is_empty() && notes.len() == 1, "{problems:?} {notes:?}");
    }

    #[test]
    fn the_crds_use_no_keyword_that_is_not_applied() {
        fn visit(schema: &Value) {
            let applied = "type enum pattern required minimum maximum minLength maxLength minItems maxItems items \
                           properties additionalProperties x-kubernetes-validations x-kubernetes-int-or-string \
                           x-kubernetes-preserve-unknown-fields";
            let no_rules = "description title default nullable format";
            for keyword in schema.as_object().into_iter().flat_map(serde_json::Map::keys) {
                assert!(applied.split(' ').chain(no_rules.split(' ')).any(|known| known == keyword), "{keyword}");
            }
            assert!(schema["pattern"].as_str().is_none_or(|pattern| Regex::new(pattern).is_ok()));
            let fields = schema["properties"].as_object().into_iter().flat_map(serde_json::Map::values);
            fields.chain(schema.get("items")).chain(schema.get("additionalProperties")).for_each(visit);
        }
        for kind in ["Connector", "PeerRelay", "ProxyClass", "ProxyGroup"] {
            visit(&SCHEMAS[kind]["properties"]["spec"]);
        }
    }
}
