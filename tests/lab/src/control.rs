//! Clients for a control server's admin API, and for the mock's lab API.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use reqwest::Method;
use reqwest::blocking::Client;
use serde_json::{Value, json};

use crate::kube::{body, items, text};
use crate::{Sandbox, logs};

#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub id: String,
    /// The first label of its DNS name.
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub tags: Vec<String>,
}

/// A client for Tailscale's API v2 or Headscale's API v1. The end of `base` decides which.
#[derive(Clone)]
pub(crate) struct AdminApi {
    pub http: Client,
    pub base: String,
    pub token: String,
}

impl AdminApi {
    fn is_v1(&self) -> bool {
        self.base.ends_with("/v1")
    }

    pub fn call(&self, method: Method, path: &str, request: &Value) -> Result<Value> {
        let mut builder = self.http.request(method, format!("{}{path}", self.base)).bearer_auth(&self.token);
        if !request.is_null() {
            builder = builder.json(request);
        }
        body(builder.send()?)
    }

    pub fn devices(&self) -> Result<Vec<Device>> {
        let (path, list, id, name, addresses) = if self.is_v1() {
            ("/node", "nodes", "id", "givenName", "ipAddresses")
        } else {
            ("/tailnet/-/devices", "devices", "nodeId", "name", "addresses")
        };
        let describe = |device: &Value| Device {
            id: text(&device[id]).to_owned(),
            name: text(&device[name]).split('.').next().unwrap_or_default().to_owned(),
            addresses: items(&device[addresses]).filter_map(|address| text(address).parse().ok()).collect(),
            tags: items(&device["tags"]).chain(items(&device["forcedTags"])).map(|tag| text(tag).to_owned()).collect(),
        };
        Ok(items(&self.call(Method::GET, path, &Value::Null)?[list]).map(describe).collect())
    }

    pub fn delete_device(&self, id: &str) -> Result<()> {
        let collection = if self.is_v1() { "node" } else { "device" };
        self.call(Method::DELETE, &format!("/{collection}/{id}"), &Value::Null).map(drop)
    }

    pub fn approve_routes(&self, id: &str, routes: &[&str]) -> Result<()> {
        let path = if self.is_v1() { format!("/node/{id}/approve_routes") } else { format!("/device/{id}/routes") };
        self.call(Method::POST, &path, &json!({"routes": routes})).map(drop)
    }

    /// Sorted.
    pub fn approved_routes(&self, id: &str) -> Result<Vec<String>> {
        let routes = if self.is_v1() {
            self.call(Method::GET, &format!("/node/{id}"), &Value::Null)?["node"]["approvedRoutes"].take()
        } else {
            self.call(Method::GET, &format!("/device/{id}/routes"), &Value::Null)?["enabledRoutes"].take()
        };
        let mut routes: Vec<_> = items(&routes).map(|route| text(route).to_owned()).collect();
        routes.sort();
        Ok(routes)
    }

    pub fn reusable_key(&self, tags: &[&str]) -> Result<String> {
        let reply = if self.is_v1() {
            let request = json!({"user": "1", "reusable": true, "aclTags": tags, "expiration": "2100-01-01T00:00:00Z"});
            self.call(Method::POST, "/preauthkey", &request)?["preAuthKey"].take()
        } else {
            let create = json!({"reusable": true, "preauthorized": true, "tags": tags});
            self.call(Method::POST, "/tailnet/-/keys", &json!({"capabilities": {"devices": {"create": create}}}))?
        };
        Ok(reply["key"].as_str().context("no key in the reply")?.to_owned())
    }
}

/// One entry in the mock's journal of calls.
#[derive(Clone, Debug)]
pub struct Call {
    /// `METHOD /path?query`. A light lab's pod reaches Kubernetes under `/kube/<pod>/`.
    pub line: String,
    pub status: u64,
    /// Whether an injected fault applied to the call.
    pub faulted: bool,
}

/// Changes the mock's settings, injects faults, and reads what happened. `control/labapi.go` and
/// `control/faults.go` list the fields.
#[derive(Clone)]
pub struct LabApi(pub(crate) AdminApi, pub(crate) Arc<Sandbox>);

impl LabApi {
    pub fn set(&self, settings: &Value) -> Result<()> {
        self.0.call(Method::PATCH, "/settings", settings).map(drop)
    }

    /// Replaces the faults.
    pub fn inject(&self, faults: &Value) -> Result<()> {
        self.1.expect_warnings(logs::OUTAGE)?;
        self.0.call(Method::PUT, "/faults", faults).map(drop)
    }

    pub fn clear_faults(&self) -> Result<()> {
        self.inject(&json!([]))
    }

    pub fn journal(&self) -> Result<Vec<Call>> {
        let describe = |call: &Value| Call {
            line: text(&call["call"]).to_owned(),
            status: call["status"].as_u64().unwrap_or_default(),
            faulted: call["faulted"] == true,
        };
        Ok(items(&self.0.call(Method::GET, "/journal", &Value::Null)?).map(describe).collect())
    }

    /// Every auth key that was ever made, with its secret.
    pub fn keys(&self) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.0.call(Method::GET, "/keys", &Value::Null)?)?)
    }

    /// The devices that two clients have ever run at the same time.
    pub fn ran_twice(&self) -> Result<Vec<String>> {
        Ok(serde_json::from_value(self.0.call(Method::GET, "/ran-twice", &Value::Null)?)?)
    }

    /// The devices that were advertised to their peers before they had a relay to receive a handshake through.
    pub fn advertised_early(&self) -> Result<Vec<String>> {
        Ok(serde_json::from_value(self.0.call(Method::GET, "/advertised-early", &Value::Null)?)?)
    }

    /// The mock Azure's network security group.
    pub fn security_group(&self) -> Result<Value> {
        self.0.call(Method::GET, "/security-group", &Value::Null)
    }

    /// `change` can have a `group` that replaces the security group, and a `concurrentRule` that is added just after
    /// the next read.
    pub fn set_security_group(&self, change: &Value) -> Result<()> {
        self.0.call(Method::PUT, "/security-group", change).map(drop)
    }

    /// Forgets all devices and starts their ids again, like a server that lost its database.
    pub fn reset(&self) -> Result<()> {
        self.0.call(Method::POST, "/reset", &Value::Null).map(drop)
    }

    /// A token like the one that the cluster gives the operator for workload identity federation.
    pub fn identity_token(&self) -> Result<String> {
        Ok(text(&self.0.call(Method::GET, "/identity-token", &Value::Null)?).to_owned())
    }
}
