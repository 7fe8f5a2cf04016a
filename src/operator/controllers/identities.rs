//! Adds the label to identity Secrets that an earlier release or another tool wrote, even if no host uses them.

use kube::ResourceExt;

use crate::cluster;
use crate::crd::{Identity, StoredIdentity};
use crate::operator::caches::Caches;
use crate::operator::context::Context;
use crate::runtime::{Wake, reconcile};

pub async fn run(context: &Context<'_>, caches: &Caches) {
    let mut wake = Wake::default();
    let identities = caches.identities.subscribe(&mut wake).await;

    let (api, (key, value)) = (context.api(), Identity::label());
    reconcile("identities", wake, context.settings.resync, async || {
        let mut secrets = identities.all();
        secrets.retain(|secret| {
            secret.labels().get(&key) != Some(&value) && StoredIdentity::read(Some(secret)).present().is_some()
        });
        let labelled = secrets.iter().map(async |secret| {
            let mut secret = (**secret).clone();
            secret.labels_mut().insert(key.clone(), value.clone());
            cluster::replace(&api, &secret).await.map(drop)
        });
        cluster::each(labelled).await.map(|()| None)
    })
    .await;
}
