//! Watches the TLS Secrets that routes refer to, one by one, and keeps the proxies' copies of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use tokio::sync::watch;
use tokio::time::timeout;

use super::context::Context;
use crate::cluster::{self, Cache, Error, Scope};
use crate::crd::certificate::{self, Certificate};
use crate::model::SecretRef;
use crate::plan::routes::certificates::{Copies, SecretState};
use crate::runtime::Wake;

/// How long a pass waits for new watches, so that a host is usually written only once.
const LIST_TIMEOUT: Duration = Duration::from_millis(500);

pub struct TlsSecrets<'a> {
    context: &'a Context<'a>,
    originals: BTreeMap<SecretRef, Cache<Secret>>,
    copies: Cache<Secret>,
    changed: watch::Sender<()>,
    parser: Parser,
}

type Parsed = Result<Arc<Certificate>, String>;

/// Parses each version of a Secret once, because checking an RSA key is slow.
#[derive(Default)]
struct Parser {
    /// By UID and resource version.
    this_pass: BTreeMap<[Option<String>; 2], Parsed>,
    last_pass: BTreeMap<[Option<String>; 2], Parsed>,
}

impl Parser {
    fn parse(&mut self, secret: &Secret) -> Parsed {
        let version = [secret.uid(), secret.resource_version()];
        let known = self.last_pass.remove(&version);
        let parse = || known.unwrap_or_else(|| Certificate::from_secret(secret).map(Arc::new));
        self.this_pass.entry(version).or_insert_with(parse).clone()
    }
}

impl<'a> TlsSecrets<'a> {
    pub async fn subscribe(context: &'a Context<'a>, wake: &mut Wake) -> Self {
        let copies = Scope::namespace(&context.client, context.namespace());
        let copies = Cache::of([copies.fields(&format!("type={}", certificate::COPY_TYPE))]).subscribed(wake).await;
        let changed = watch::Sender::new(());
        wake.add(&changed);
        Self { context, originals: BTreeMap::new(), copies, changed, parser: Parser::default() }
    }

    /// Watches exactly these Secrets from now on. Returns their state, and the copies that exist.
    pub async fn read(&mut self, secrets: BTreeSet<SecretRef>) -> (BTreeMap<SecretRef, SecretState>, Copies) {
        self.originals.retain(|secret, _| secrets.contains(secret));
        let new =
            secrets.iter().filter(|secret| !self.originals.contains_key(secret) && self.refusal(secret).is_none());
        let started = new.map(|secret| {
            let scope = Scope::namespace(&self.context.client, &secret.namespace).named(&secret.name);
            (secret.clone(), Cache::signalling([scope], &self.changed))
        });
        let started: Vec<_> = started.collect();
        let _ = timeout(LIST_TIMEOUT, join_all(started.iter().map(|(_, cache)| cache.listed()))).await;
        self.originals.extend(started);

        self.parser.last_pass = std::mem::take(&mut self.parser.this_pass);
        let originals = secrets.into_iter().map(|secret| (secret.clone(), self.state_of(&secret))).collect();
        let copies = self
            .copies
            .all()
            .into_iter()
            .filter_map(|copy| Some((certificate::original_of(&copy.name_any())?, self.parser.parse(&copy).ok()?)));
        (originals, copies.collect())
    }

    /// Creates or updates the wanted copies, and deletes the others.
    pub async fn write(&self, wanted: &Copies) -> Result<(), Error> {
        let api = self.context.api::<Secret>();
        let writes = wanted.iter().map(async |(original, certificate)| {
            let copy = certificate.to_copy(original);
            match self.copies.get(Some(self.context.namespace()), &copy.name_any()) {
                Some(current) if current.data == copy.data => Ok(()),
                Some(current) => {
                    cluster::replace(&api, &Secret { metadata: current.metadata.clone(), ..copy }).await.map(drop)
                }
                None => cluster::create(&api, &copy).await.map(drop),
            }
        });
        let mut unused = self.copies.all();
        unused.retain(|copy| certificate::original_of(&copy.name_any()).is_some_and(|one| !wanted.contains_key(&one)));
        cluster::each(writes).await.and(cluster::each(unused.iter().map(|copy| cluster::delete(&api, copy))).await)
    }

    fn state_of(&mut self, secret: &SecretRef) -> SecretState {
        let Some(cache) = self.originals.get(secret).filter(|cache| cache.is_listed()) else {
            return self.refusal(secret).map_or(SecretState::Unknown, SecretState::Forbidden);
        };
        let found = cache.get(Some(&secret.namespace), &secret.name);
        found.map_or(SecretState::Missing, |found| SecretState::Present(self.parser.parse(&found)))
    }

    /// If the chart has not given the operator the right to read a Secret, returns the fix.
    fn refusal(&self, SecretRef { namespace, .. }: &SecretRef) -> Option<String> {
        let settings = self.context.settings;
        if settings.own_tls_secrets_only && namespace != self.context.namespace() {
            return Some("set the Helm value readTLSSecrets, or use the group's spec.tls".to_owned());
        }
        let is_watched = settings.watch_namespaces.is_empty() || settings.watch_namespaces.contains(namespace);
        (!is_watched).then(|| format!("add {namespace} to the Helm value watchNamespaces"))
    }
}
