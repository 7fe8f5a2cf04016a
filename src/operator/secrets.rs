//! Watches the Secrets that routes refer to, one by one, and keeps the proxies' copies of them.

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
use crate::crd::TailnetHostSpec;
use crate::crd::access_secret::{self, Contents};
use crate::crd::certificate::{self, Certificate};
use crate::model::SecretRef;
use crate::model::checks::{AccessSecret, SecretKind};
use crate::plan::routes::certificates::{CertificatePlanner, SecretState};
use crate::plan::routes::secrets;
use crate::runtime::Wake;

/// How long a pass waits for new watches, so that a host is usually written only once.
const LIST_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Secrets<'a> {
    context: &'a Context<'a>,
    originals: BTreeMap<SecretRef, Cache<Secret>>,
    copies: Cache<Secret>,
    access_copies: Cache<Secret>,
    changed: watch::Sender<()>,
    parser: Parser<Arc<Certificate>>,
    access_parsers: BTreeMap<SecretKind, Parser<Contents>>,
}

type Parsed<T> = Result<T, String>;

/// Parses each version of a Secret once for each use, because checking an RSA key is slow.
struct Parser<T> {
    /// By UID and resource version.
    this_pass: BTreeMap<[Option<String>; 2], Parsed<T>>,
    last_pass: BTreeMap<[Option<String>; 2], Parsed<T>>,
}

impl<T> Default for Parser<T> {
    fn default() -> Self {
        Self { this_pass: BTreeMap::new(), last_pass: BTreeMap::new() }
    }
}

impl<T: Clone> Parser<T> {
    fn parse(&mut self, secret: &Secret, read: impl FnOnce(&Secret) -> Parsed<T>) -> Parsed<T> {
        let version = [secret.uid(), secret.resource_version()];
        let known = self.last_pass.remove(&version);
        self.this_pass.entry(version).or_insert_with(|| known.unwrap_or_else(|| read(secret))).clone()
    }

    fn next_pass(&mut self) {
        self.last_pass = std::mem::take(&mut self.this_pass);
    }
}

impl<'a> Secrets<'a> {
    pub async fn subscribe(context: &'a Context<'a>, wake: &mut Wake) -> Self {
        let of_type =
            |kind| Cache::of([Scope::namespace(&context.client, context.namespace()).fields(&format!("type={kind}"))]);
        let copies = of_type(certificate::COPY_TYPE).subscribed(wake).await;
        let access_copies = of_type(access_secret::COPY_TYPE).subscribed(wake).await;
        let (changed, (originals, parser, access_parsers)) = (watch::Sender::new(()), Default::default());
        wake.add(&changed);
        Self { context, originals, copies, access_copies, changed, parser, access_parsers }
    }

    /// Gives the hosts their Secrets, and writes the copies.
    pub async fn assign(
        &mut self,
        planner: &CertificatePlanner<'_>,
        hosts: &mut BTreeMap<String, TailnetHostSpec>,
    ) -> Result<(), Error> {
        let (of_tls, of_checks) = (planner.referenced(hosts), secrets::referenced(hosts));
        self.watch(of_tls.iter().chain(of_checks.iter().map(|one| &one.secret)).collect()).await;
        let (certificates, access) =
            (self.plan_certificates(planner, of_tls, hosts), self.plan_access(of_checks, hosts));
        self.write(&self.copies, &certificates).await.and(self.write(&self.access_copies, &access).await)
    }

    /// Watches exactly these Secrets from now on.
    async fn watch(&mut self, secrets: BTreeSet<&SecretRef>) {
        self.originals.retain(|secret, _| secrets.contains(secret));
        let new =
            secrets.into_iter().filter(|secret| !self.originals.contains_key(secret) && self.refusal(secret).is_none());
        let started = new.map(|secret| {
            let scope = Scope::namespace(&self.context.client, &secret.namespace).named(&secret.name);
            (secret.clone(), Cache::signalling([scope], &self.changed))
        });
        let started: Vec<_> = started.collect();
        let _ = timeout(LIST_TIMEOUT, join_all(started.iter().map(|(_, cache)| cache.listed()))).await;
        self.originals.extend(started);
    }

    /// Returns the copies that must exist.
    fn plan_certificates(
        &mut self,
        planner: &CertificatePlanner<'_>,
        named: BTreeSet<SecretRef>,
        hosts: &mut BTreeMap<String, TailnetHostSpec>,
    ) -> Vec<Secret> {
        let mut parser = std::mem::take(&mut self.parser);
        parser.next_pass();
        let mut parse = |secret: &Secret| parser.parse(secret, |secret| Certificate::from_secret(secret).map(Arc::new));
        let originals = named.into_iter().map(|secret| (secret.clone(), self.state_of(&secret, &mut parse))).collect();
        let copies = self.copies.all().into_iter();
        let copies = copies.filter_map(|copy| Some((certificate::original_of(&copy.name_any())?, parse(&copy).ok()?)));
        let wanted = planner.assign(hosts, &originals, &copies.collect());
        self.parser = parser;
        wanted.iter().map(|(original, certificate)| certificate.to_copy(original)).collect()
    }

    fn plan_access(
        &mut self,
        named: BTreeSet<AccessSecret>,
        hosts: &mut BTreeMap<String, TailnetHostSpec>,
    ) -> Vec<Secret> {
        let mut parsers = std::mem::take(&mut self.access_parsers);
        parsers.values_mut().for_each(Parser::next_pass);
        let originals = named.into_iter().map(|one| {
            let parse =
                |secret: &Secret| parsers.entry(one.kind).or_default().parse(secret, |it| Contents::read(one.kind, it));
            let state = self.state_of(&one.secret, parse);
            (one, state)
        });
        let copies = self.access_copies.all().into_iter();
        let copies =
            copies.filter_map(|copy| access_secret::original_of(&copy.name_any()).zip(Contents::from_copy(&copy)));
        let wanted = secrets::assign(hosts, &originals.collect(), &copies.collect());
        self.access_parsers = parsers;
        wanted.iter().map(|(original, contents)| contents.to_copy(original)).collect()
    }

    /// Creates or updates the wanted copies, and deletes the others.
    async fn write(&self, existing: &Cache<Secret>, wanted: &[Secret]) -> Result<(), Error> {
        let api = self.context.api::<Secret>();
        let writes =
            wanted.iter().map(async |copy| match existing.get(Some(self.context.namespace()), &copy.name_any()) {
                Some(current) if current.data == copy.data => Ok(()),
                Some(current) => cluster::replace(&api, &Secret { metadata: current.metadata.clone(), ..copy.clone() })
                    .await
                    .map(drop),
                None => cluster::create(&api, copy).await.map(drop),
            });
        let (names, mut unused): (BTreeSet<_>, _) =
            (wanted.iter().map(ResourceExt::name_any).collect(), existing.all());
        let is_copy =
            |name: &str| certificate::original_of(name).is_some() || access_secret::original_of(name).is_some();
        unused.retain(|copy| is_copy(&copy.name_any()) && !names.contains(&copy.name_any()));
        cluster::each(writes).await.and(cluster::each(unused.iter().map(|copy| cluster::delete(&api, copy))).await)
    }

    fn state_of<T>(&self, secret: &SecretRef, parse: impl FnOnce(&Secret) -> Parsed<T>) -> SecretState<T> {
        let Some(cache) = self.originals.get(secret).filter(|cache| cache.is_listed()) else {
            return self.refusal(secret).map_or(SecretState::Unknown, SecretState::Forbidden);
        };
        let found = cache.get(Some(&secret.namespace), &secret.name);
        found.map_or(SecretState::Missing, |found| SecretState::Present(parse(&found)))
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
