//! Makes a Recorder's pods and identity independent of the official operator. tailport runs no recorder of its own.

use std::error::Error;

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::{Api, Client, ResourceExt};

use super::plan::AdoptionPlan;
use super::steps::edit;
use crate::cli::installation::environment_of;
use crate::cluster;
use crate::inspect::official;
use crate::migrate::FINALIZER;

pub struct Recorder {
    client: Client,
    object: DynamicObject,
    /// What it owns.
    parts: Vec<(ApiResource, DynamicObject)>,
    has_operator: bool,
}

fn recorders(client: &Client) -> Api<DynamicObject> {
    Api::all_with(
        client.clone(),
        &ApiResource::from_gvk(&GroupVersionKind::gvk(official::API_GROUP, "v1alpha1", "Recorder")),
    )
}

impl Recorder {
    /// The names of those that the official operator would still delete.
    pub async fn still_owned(client: &Client) -> Result<Vec<String>, cluster::Error> {
        match cluster::call(recorders(client).list(&ListParams::default())).await {
            Err(cluster::Error::Stale(_) | cluster::Error::Refused(_)) => Ok(Vec::new()),
            all => Ok(all?.iter().filter(|one| !one.finalizers().is_empty()).map(ResourceExt::name_any).collect()),
        }
    }

    pub async fn read(client: &Client, name: &str) -> Result<Self, Box<dyn Error>> {
        let object = cluster::call(recorders(client).get(name)).await?;
        let labels =
            ListParams::default().labels(&format!("app.kubernetes.io/name=recorder,app.kubernetes.io/instance={name}"));
        let mut parts = Vec::new();
        for kind in [
            ApiResource::erase::<Secret>(&()),
            ApiResource::erase::<ServiceAccount>(&()),
            ApiResource::erase::<Role>(&()),
            ApiResource::erase::<RoleBinding>(&()),
            ApiResource::erase::<StatefulSet>(&()),
        ] {
            let all = cluster::call(Api::<DynamicObject>::all_with(client.clone(), &kind).list(&labels)).await?;
            parts.extend(all.into_iter().map(|part| (kind.clone(), part)));
        }
        let (_, workload) = parts.iter().find(|(kind, _)| kind.kind == "StatefulSet").ok_or("it has no StatefulSet")?;
        let api = Api::<Deployment>::namespaced(client.clone(), &workload.namespace().unwrap_or_default());
        let is_running = |one: &Deployment| {
            one.spec.as_ref().and_then(|spec| spec.replicas) != Some(0)
                || one.status.as_ref().and_then(|it| it.replicas) > Some(0)
        };
        let deployments = cluster::call(api.list(&ListParams::default())).await?;
        let has_operator =
            deployments.iter().any(|one| environment_of(one).contains_key("PROXY_IMAGE") && is_running(one));
        Ok(Self { client: client.clone(), object, parts, has_operator })
    }

    pub fn plan(&self) -> AdoptionPlan {
        let parts: Vec<_> =
            self.parts.iter().map(|(kind, part)| format!("{} {}", kind.kind, part.name_any())).collect();
        let steps = vec![
            format!("Take the owner reference off {}, so that they outlive the Recorder.", parts.join(", ")),
            "Take the finalizer off the Recorder, so that its devices stay. Its pods do not restart.".to_owned(),
        ];
        let advice = "the official operator runs, and would undo this; adopt all else, and scale its Deployment to 0";
        let device = &self.object.data["status"]["devices"][0];
        AdoptionPlan {
            kind: "Recorder".to_owned(),
            service: self.object.name_any(),
            dns_name: device["hostname"].as_str().unwrap_or_default().to_owned(),
            addresses: serde_json::from_value(device["tailnetIPs"].clone()).unwrap_or_default(),
            steps,
            obstacles: Vec::from_iter(self.has_operator.then(|| advice.to_owned())),
            ..AdoptionPlan::default()
        }
    }

    pub async fn release(&self) -> Result<(), Box<dyn Error>> {
        for (kind, part) in &self.parts {
            let api = Api::namespaced_with(self.client.clone(), &part.namespace().unwrap_or_default(), kind);
            let disown = |mut part: DynamicObject| {
                part.owner_references_mut().retain(|owner| owner.kind != "Recorder");
                Ok(part)
            };
            edit(&api, part, disown).await?;
        }
        let release = |mut recorder: DynamicObject| {
            recorder.finalizers_mut().retain(|finalizer| finalizer != FINALIZER);
            Ok(recorder)
        };
        edit(&recorders(&self.client), &self.object, release).await.map(drop)
    }
}
