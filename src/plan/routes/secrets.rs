//! Decides which password files and CAs each host gets. Unlike a certificate, none outlasts its Secret, since that
//! would keep admitting callers whom the user has removed.

use std::collections::{BTreeMap, BTreeSet};

use super::certificates::{SECRETS_PER_NAMESPACE, SecretState};
use crate::crd::TailnetHostSpec;
use crate::crd::access_secret::{Contents, HostSecret};
use crate::model::checks::AccessSecret;

pub type Copies = BTreeMap<AccessSecret, Contents>;

/// The Secrets that are read. Those in use come first, if a namespace names too many.
pub fn referenced(hosts: &BTreeMap<String, TailnetHostSpec>) -> BTreeSet<AccessSecret> {
    let entries = hosts.values().flat_map(|host| &host.secrets);
    let in_use: BTreeSet<_> = entries.filter(|entry| entry.version.is_some()).map(HostSecret::reference).collect();
    let named = hosts.values().flat_map(named_by).map(|one| (&one.secret.namespace, !in_use.contains(one), one));
    let named = Vec::from_iter(named.collect::<BTreeSet<_>>());
    let by_namespace = named.chunk_by(|one, other| one.0 == other.0);
    by_namespace.flat_map(|own| own.iter().take(SECRETS_PER_NAMESPACE)).map(|&(.., one)| one.clone()).collect()
}

/// Sets each host's `secrets`, and returns the copies that they refer to. `originals` has those that are `referenced`.
pub fn assign(
    hosts: &mut BTreeMap<String, TailnetHostSpec>,
    originals: &BTreeMap<AccessSecret, SecretState<Contents>>,
    copies: &Copies,
) -> Copies {
    let mut wanted = Copies::new();
    for host in hosts.values_mut() {
        let entry = |named: &AccessSecret| {
            let (contents, cause) = match originals.get(named) {
                Some(SecretState::Unknown) => (copies.get(named), None),
                Some(SecretState::Present(Ok(contents))) => (Some(contents), None),
                Some(SecretState::Present(Err(cause))) => (None, Some(cause.clone())),
                Some(SecretState::Missing) => (None, Some("it does not exist; create it, or correct the name".into())),
                Some(SecretState::Forbidden(_)) => (None, Some(format!("tailport may not read it; {MAY_READ}"))),
                None => (None, Some(format!("its namespace names more than {SECRETS_PER_NAMESPACE}; name fewer"))),
            };
            wanted.extend(contents.map(|contents| (named.clone(), contents.clone())));
            let cause = cause.or_else(|| contents?.warning.clone());
            HostSecret {
                namespace: named.secret.namespace.clone(),
                secret_name: named.secret.name.clone(),
                kind: named.kind,
                version: contents.map(|contents| contents.version.clone()),
                problem: cause.map(|cause| format!("{named}: {cause}")),
            }
        };
        host.secrets = named_by(host).into_iter().map(entry).collect();
    }
    wanted
}

const MAY_READ: &str = "set the Helm value readTLSSecrets, and check watchNamespaces";

fn named_by(host: &TailnetHostSpec) -> BTreeSet<&AccessSecret> {
    host.routes.iter().flat_map(|route| route.spec.access_secrets()).collect()
}
