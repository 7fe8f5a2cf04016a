//! The official operator's own kinds.

use serde_json::{Map, Value, json};

use super::{Converter, fields_at, has_official_keys, official_name, remove};
use crate::crd::names;
use crate::inspect::manifests::{kind_of, text_at};
use crate::inspect::official::API_GROUP;

/// The kinds that tailport has under the same names.
const SHARED: [&str; 4] = ["ProxyGroup", "ProxyClass", "Connector", "PeerRelay"];

pub fn api_version() -> Value {
    format!("{}/v1alpha1", names::API_GROUP).into()
}

impl Converter<'_> {
    pub(super) fn official_kind(&mut self, object: &mut Value) {
        let kind = kind_of(object).1.to_owned();
        if !object["metadata"].is_object() {
            return self.reference(object);
        }
        let outcome = match kind.as_str() {
            "ProxyGroup" => self.group(object),
            "Connector" => self.connector(object),
            "PeerRelay" => self.peer_relay(object),
            "Recorder" => {
                let advice = "it stays, and tailport sends recordings to it. Before you remove it or the official \
                              operator, run tailport adopt --kind recorder, or its device and its pods are deleted";
                return self.note("", advice);
            }
            "Tailnet" => self.tailnet(object),
            "ProxyClass" => {
                self.class(object);
                self.add_groups_for_class(object);
                Ok(())
            }
            "DNSConfig" => {
                let advice = "it is left out, as tailport needs no name server of its own. In CoreDNS, replace the stub for \
                              ts.net with the ConfigMap in the Helm value dns.configMap, and list the egress Services' \
                              namespaces in dns.trustedNamespaces";
                self.note("", advice);
                *object = Value::Null;
                return;
            }
            "ProxyGroupPolicy" if text_at(object, "/metadata/namespace").is_empty() || self.facts.needs.converted.is_empty() => {
                Err("its namespace or its groups are not in the files; set allowedNamespaces on the groups, and remove it".to_owned())
            }
            "ProxyGroupPolicy" => {
                self.note("", "it is now part of the groups' allowedNamespaces; give that to the groups that are not in the files too");
                *object = Value::Null;
                return;
            }
            _ => Err(format!("tailport does not know the kind {kind}; correct it, or remove the object")),
        };
        if let Err(advice) = outcome {
            return self.unsupported("", advice);
        }
        object["apiVersion"] = api_version();
        if has_official_keys(&object["metadata"]["annotations"]) {
            self.note("/metadata/annotations", "its tailscale.com annotations are not needed, and are left out");
            if let Some(annotations) = fields_at(object, "/metadata/annotations") {
                annotations.retain(|key, _| official_name(key).is_none());
            }
        }
    }

    /// For a field that points at an object, such as a patch's target or a health check.
    pub(super) fn reference(&mut self, value: &mut Value) {
        let kind = text_at(value, "/kind").to_owned();
        let (field, ours) = match value {
            _ if value["group"] == API_GROUP && !kind.is_empty() => ("group", names::API_GROUP.into()),
            _ if kind_of(value).0 == API_GROUP => ("apiVersion", api_version()),
            _ => return,
        };
        if SHARED.contains(&kind.as_str()) {
            value[field] = ours;
        } else {
            self.unsupported("", format!("it refers to a {kind}, which tailport does not have; remove the reference"));
        }
    }

    fn control_server(&self, tailnet: &str) -> Result<Value, String> {
        let missing = || format!("it is on the Tailnet {tailnet}, which is not among the files; migrate them together");
        self.facts.tailnets.get(tailnet).cloned().ok_or_else(missing)
    }

    /// Lets the group's users do what they did. With the official operator, any namespace may use any group and tag.
    fn admit_users(&mut self, name: &str, spec: &mut Map<String, Value>) {
        spec.insert("allowedNamespaces".to_owned(), json!({}));
        spec.extend(self.facts.needs.groups.get(name).into_iter().flat_map(super::facts::GroupNeeds::fields));
        self.needs.converted.insert(name.to_owned());
    }

    fn group(&mut self, group: &mut Value) -> Result<(), String> {
        let [name, kind, tailnet] =
            ["/metadata/name", "/spec/type", "/spec/tailnet"].map(|at| text_at(group, at).to_owned());
        let server = (!tailnet.is_empty()).then(|| self.control_server(&tailnet)).transpose()?;
        let spec = fields_at(group, "/spec").ok_or("it has no spec; add one")?;
        spec.remove("tailnet");
        spec.extend(server.map(|server| ("controlServer".to_owned(), server)));
        if kind == "kube-apiserver" {
            if spec.remove("hostnamePrefix").is_some() {
                self.note(
                    "/spec/hostnamePrefix",
                    "hostnamePrefix is left out, as this group's replicas are not devices",
                );
            }
            self.note("", "in auth mode it needs the Helm value apiServerProxy.allowImpersonation");
        } else if !kind.is_empty() {
            self.admit_users(&name, spec);
            let barred = self
                .facts
                .policies
                .iter()
                .filter(|(namespace, groups)| !namespace.is_empty() && !groups.contains(&name));
            let barred: Vec<_> = barred.map(|(namespace, _)| namespace).collect();
            if !barred.is_empty() {
                let others = json!({"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": barred});
                spec.insert("allowedNamespaces".to_owned(), json!({"matchExpressions": [others]}));
            }
        }
        if kind == "ingress" {
            spec.insert("publishAs".to_owned(), "Service".into());
            self.note("", "its hosts stay Tailscale Services, so the OAuth client needs the scope services");
        }
        Ok(())
    }

    fn tailnet(&mut self, object: &mut Value) -> Result<(), String> {
        let name = text_at(object, "/metadata/name").to_owned();
        let server = self.control_server(&name)?;
        self.note(
            "",
            format!(
                "it is now an ingress group; copy the Secret {} into tailport's namespace",
                server["credentialsSecret"]
            ),
        );
        let mut spec = Map::from_iter([("type".to_owned(), "ingress".into()), ("controlServer".to_owned(), server)]);
        self.admit_users(&name, &mut spec);
        (object["kind"], object["spec"]) = ("ProxyGroup".into(), spec.into());
        Ok(())
    }

    fn add_groups_for_class(&mut self, object: &Value) {
        let (class, of_one_pod) = (text_at(object, "/metadata/name"), super::class::setting_of_one_pod(object));
        for (name, _) in self.facts.needs.groups.iter().filter(|(_, needs)| needs.class.as_deref() == Some(class)) {
            let kind = if name.ends_with("-egress") { "egress" } else { "ingress" };
            let mut spec = Map::from_iter([("type".to_owned(), kind.into()), ("proxyClass".to_owned(), class.into())]);
            self.admit_users(name, &mut spec);
            if let Some(key) = of_one_pod {
                spec.insert("replicas".to_owned(), 1.into());
                self.note("", format!("ProxyGroup {name} has one replica, since {key} may give a pod an address that only one can have"));
            }
            self.added.push(
                json!({"apiVersion": api_version(), "kind": "ProxyGroup", "metadata": {"name": name}, "spec": spec}),
            );
            self.note("", format!("in tailport, only a group has a class, so the objects that name this class now use the new ProxyGroup {name}"));
        }
    }

    fn default_routes(&mut self, connector: &mut Value) {
        const ROUTES: &str = "/spec/subnetRouter/advertiseRoutes";
        let is_default = |route: &Value| route.as_str().is_some_and(|route| route.trim().ends_with("/0"));
        let Some(routes) =
            connector.pointer_mut(ROUTES).and_then(Value::as_array_mut).filter(|all| all.iter().any(is_default))
        else {
            return;
        };
        routes.retain(|route| !is_default(route));
        if routes.is_empty() {
            remove(connector, ROUTES);
        }
        connector["spec"]["exitNode"] = true.into();
        self.note(
            ROUTES,
            "the default routes are now exitNode: true, which leads to the internet and to no private range",
        );
    }

    /// In tailport, a group has the tailnet and the class.
    fn move_to_group(&mut self, object: &mut Value) -> Result<(), String> {
        let spec = &object["spec"];
        let group = match (spec["tailnet"].as_str().filter(|name| !name.is_empty()), &spec["proxyClass"]) {
            (Some(tailnet), _) => Some(self.control_server(tailnet).map(|_| tailnet.to_owned())?),
            (None, Value::Null) => None,
            (None, class) => self.group_for_class("/spec/proxyClass", class, false),
        };
        if let Some(ours) = fields_at(object, "/spec") {
            ours.retain(|field, _| field != "tailnet" && field != "proxyClass");
            ours.extend(group.map(|group| ("proxyGroup".to_owned(), group.into())));
        }
        Ok(())
    }

    fn peer_relay(&mut self, relay: &mut Value) -> Result<(), String> {
        self.move_to_group(relay)?;
        self.note(
            "",
            "it gets new devices and new load balancers; move its Elastic IPs and firewall rules, if it has any",
        );
        Ok(())
    }

    fn connector(&mut self, connector: &mut Value) -> Result<(), String> {
        let spec = connector["spec"].clone();
        if spec["replicas"] == 0 {
            return Err("it has no replicas, and tailport would start it; remove it, or remove replicas".to_owned());
        }
        self.move_to_group(connector)?;
        for field in ["replicas", "hostnamePrefix"] {
            remove(connector, &format!("/spec/{field}"));
        }
        if let Some(ours) = fields_at(connector, "/spec") {
            // The official operator approves nothing.
            ours.insert("approveRoutes".to_owned(), false.into());
            ours.extend(
                spec["hostnamePrefix"].as_str().map(|prefix| ("hostname".to_owned(), format!("{prefix}-0").into())),
            );
        }
        self.default_routes(connector);
        if spec["replicas"].as_i64() > Some(1) {
            self.note(
                "/spec/replicas",
                "replicas is left out: a Connector is one device, which moves between its group's pods",
            );
        }
        self.note(
            "",
            "tailport carries TCP, UDP and ping, but not to the backends of its own HTTP routes unless you set \
             subnetRouter.includeExposed; remove approveRoutes: false to let it approve the routes",
        );
        Ok(())
    }
}
