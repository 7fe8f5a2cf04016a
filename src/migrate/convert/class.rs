//! A ProxyClass, without what has no effect on tailport's pods or would hurt them.

use serde_json::{Value, json};

use super::{Converter, escape, remove};
use crate::crd::{ProxyClassSpec, names};
use crate::inspect::official;
use crate::plan::workload::class::{NO_MEMORY_LIMIT, RESERVED_LABELS};

const POD: &str = "/spec/statefulSet/pod";
const CONTAINER: &str = "/spec/statefulSet/pod/tailscaleContainer";

/// The fields that are always left out: their parent, their name, and why.
const LEFT_OUT: [(&str, &str, &str); 4] = [
    (POD, "tailscaleInitContainer", "there is no init container"),
    (CONTAINER, "debug", "there is no debug port; the Helm value logLevel=trace prints Tailscale's own log"),
    (CONTAINER, "securityContext", "the proxies need no privileges"),
    (CONTAINER, "image", "the proxies run tailport's image, not Tailscale's"),
];

/// The lists whose items select pods.
const SELECTORS: [&str; 5] = [
    "topologySpreadConstraints",
    "affinity/podAffinity/requiredDuringSchedulingIgnoredDuringExecution",
    "affinity/podAffinity/preferredDuringSchedulingIgnoredDuringExecution",
    "affinity/podAntiAffinity/requiredDuringSchedulingIgnoredDuringExecution",
    "affinity/podAntiAffinity/preferredDuringSchedulingIgnoredDuringExecution",
];

/// Parts of the annotations with which network plugins give a pod a further network or a fixed address.
const OF_ONE_POD: [&str; 6] =
    ["cni.cncf.io/networks", "multus-cni.io/default-network", "/ipAddrs", "/hwAddr", "/ip_address", "/mac_address"];

pub fn setting_of_one_pod(class: &Value) -> Option<&String> {
    let mut keys = class.pointer(&format!("{POD}/annotations"))?.as_object()?.keys();
    keys.find(|key| OF_ONE_POD.iter().any(|part| key.contains(part)))
}

fn keys_at(class: &Value, pointer: &str) -> Vec<String> {
    class.pointer(pointer).and_then(Value::as_object).into_iter().flat_map(|fields| fields.keys().cloned()).collect()
}

impl Converter<'_> {
    pub(super) fn class(&mut self, class: &mut Value) {
        for (parent, field, why) in LEFT_OUT {
            self.leave_out(class, parent, field, why);
        }
        // Unset fields are serialized as null, so this has all that tailport knows.
        let nested = json!({"statefulSet": {"pod": {"tailscaleContainer": {}}}, "tailscale": {}});
        let known = json!({"spec": serde_json::from_value::<ProxyClassSpec>(nested).unwrap_or_default()});
        for parent in [CONTAINER, POD, "/spec/statefulSet", "/spec/tailscale", "/spec"] {
            for field in keys_at(class, parent).iter().filter(|field| !keys_at(&known, parent).contains(field)) {
                self.leave_out(class, parent, field, "tailport's ProxyClass has no such field");
            }
        }
        let security = class.pointer(&format!("{POD}/securityContext")).cloned().unwrap_or_default();
        if security["runAsUser"] == 0 || security["runAsNonRoot"] == false || !security["sysctls"].is_null() {
            self.leave_out(class, POD, "securityContext", "the proxies need no privileges");
        }
        for parent in ["limits", "requests"].map(|kind| format!("{CONTAINER}/resources/{kind}")) {
            for device in keys_at(class, &parent).iter().filter(|name| name.contains('/') && name.contains("tun")) {
                self.leave_out(class, &parent, device, "the proxies use no tun device");
            }
        }
        let mut dropped_labels = Vec::new();
        for parent in ["/spec/statefulSet/labels".to_owned(), format!("{POD}/labels")] {
            let is_taken = |key: &String| {
                RESERVED_LABELS.contains(&key.as_str())
                    || key.starts_with(names::PREFIX)
                    || key.starts_with(official::PREFIX)
            };
            for key in keys_at(class, &parent).into_iter().filter(is_taken) {
                self.leave_out(class, &parent, &key, "the operator sets its own labels");
                dropped_labels.push(key);
            }
        }
        for parent in ["/spec/statefulSet/annotations".to_owned(), format!("{POD}/annotations")] {
            for key in keys_at(class, &parent).iter().filter(|key| key.starts_with(official::PREFIX)) {
                self.leave_out(class, &parent, key, "it has no effect on a pod");
            }
        }
        for list in SELECTORS {
            self.leave_out_items(class, &format!("{POD}/{list}"), |term| {
                let text = term.to_string();
                let is_official = official::names_in(&text).next().is_some() || dropped_labels.iter().any(|key| text.contains(key));
                is_official.then(|| "a selector for the official operator's pods is left out; tailport spreads a group's pods over nodes by itself".to_owned())
            });
        }
        self.leave_out_items(class, &format!("{CONTAINER}/env"), |variable| {
            let name = variable["name"].as_str().filter(|name| name.starts_with("TS_"))?;
            Some(format!("the variable {name} is left out: it is for Tailscale's container"))
        });
        let resources = format!("{CONTAINER}/resources");
        match class.pointer(&resources).map(|resources| resources["limits"]["memory"].is_null()) {
            Some(true) => self.note(&resources, NO_MEMORY_LIMIT),
            Some(false) => self.note(&resources, "each pod now runs many hosts; check that the memory limit is enough"),
            None => {}
        }
    }

    fn leave_out(&mut self, class: &mut Value, parent: &str, field: &str, why: &str) {
        let pointer = format!("{parent}/{}", escape(field));
        if remove(class, &pointer).is_some() {
            self.note(&pointer, format!("{field} is left out: {why}"));
        }
    }

    /// Removes the items of a list for which there is a note.
    fn leave_out_items(&mut self, class: &mut Value, pointer: &str, note: impl Fn(&Value) -> Option<String>) {
        let Some(items) = class.pointer_mut(pointer).and_then(Value::as_array_mut).filter(|items| !items.is_empty())
        else {
            return;
        };
        for (index, message) in items.iter().enumerate().filter_map(|(index, item)| Some((index, note(item)?))) {
            self.note(&format!("{pointer}/{index}"), message);
        }
        items.retain(|item| note(item).is_none());
        if items.is_empty() {
            remove(class, pointer);
        }
    }
}
