//! Tailscale Services, in API v2.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Error;
use super::http::Http;
use crate::model::{Tags, TailscaleService};

const PREFIX: &str = "svc:";
const SERVICES: [&str; 4] = ["v2", "tailnet", "-", "services"];

#[derive(Clone, Copy)]
pub struct ServicesApi<'a>(pub(super) &'a Http);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WireServices {
    vip_services: Option<Vec<WireService>>,
}

#[derive(Deserialize)]
struct WireService {
    name: String,
    addrs: Option<Vec<String>>,
    tags: Option<Vec<String>>,
    comment: Option<String>,
    annotations: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    other_fields: Map<String, Value>,
}

#[derive(Deserialize)]
struct WireApproval {
    approved: bool,
}

impl From<WireService> for TailscaleService {
    fn from(wire: WireService) -> Self {
        Self {
            name: wire.name.trim_start_matches(PREFIX).to_owned(),
            addresses: wire.addrs.unwrap_or_default(),
            tags: Tags::from_checked(wire.tags.iter().flatten()),
            comment: wire.comment.unwrap_or_default(),
            annotations: wire.annotations.unwrap_or_default(),
            other_fields: wire.other_fields,
        }
    }
}

fn path<'a>(rest: &[&'a str]) -> Vec<&'a str> {
    [&SERVICES, rest].concat()
}

impl ServicesApi<'_> {
    pub async fn list(self) -> Result<Vec<TailscaleService>, Error> {
        let WireServices { vip_services } = self.0.get(&SERVICES).await?;
        Ok(vip_services.into_iter().flatten().map(Into::into).collect())
    }

    /// A 404 alone is no proof that there is none, so the caller must also have a list that lacks the Service.
    pub async fn get(self, name: &str) -> Result<Option<TailscaleService>, Error> {
        match self.0.get::<WireService>(&path(&[&format!("{PREFIX}{name}")])).await {
            Ok(service) => Ok(Some(service.into())),
            Err(Error::NotFound(reply)) if reply.contains("(404 ") => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// No ports are declared, since UDP ports cannot be, and installations that share a Service may differ in them.
    pub async fn put(self, service: &TailscaleService) -> Result<(), Error> {
        let TailscaleService { name, addresses, tags, comment, annotations, other_fields } = service;
        let (name, mut body) = (format!("{PREFIX}{name}"), json!(other_fields));
        (body["name"], body["ports"], body["tags"]) = (json!(name), json!(["do-not-validate"]), json!(tags.to_vec()));
        (body["comment"], body["annotations"]) = (json!(comment), json!(annotations));
        if !addresses.is_empty() {
            body["addrs"] = json!(addresses);
        }
        self.0.put(&path(&[&name]), &body).await
    }

    pub async fn delete(self, name: &str) -> Result<(), Error> {
        self.0.delete(&path(&[&format!("{PREFIX}{name}")])).await
    }

    pub async fn is_approved(self, name: &str, device: &str) -> Result<bool, Error> {
        let name = format!("{PREFIX}{name}");
        Ok(self.0.get::<WireApproval>(&path(&[&name, "device", device, "approved"])).await?.approved)
    }

    pub async fn approve(self, name: &str, device: &str) -> Result<(), Error> {
        let name = format!("{PREFIX}{name}");
        self.0.post(&path(&[&name, "device", device, "approved"]), &json!({"approved": true})).await.map(drop)
    }
}
