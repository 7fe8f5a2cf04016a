//! The Secrets and names that an Ingress's `spec.tls` gives each of its paths.

use std::collections::BTreeSet;

use k8s_openapi::api::networking::v1::{IngressSpec, IngressTLS};

use crate::model::port::PortSpec;
use crate::model::{Fault, HttpMatch, Reason, SecretRef, Source, Tls, covers};
use crate::source::annotations::parse_secret_name;

/// A path without a host gets all entries, so their number multiplies with that of the paths.
const MAX_ENTRIES: usize = 100;
const MAX_NAMES: usize = 500;

pub struct TlsEntries<'a> {
    namespace: &'a str,
    entries: &'a [IngressTLS],
}

impl<'a> TlsEntries<'a> {
    pub fn read(source: &'a Source, spec: &'a IngressSpec) -> Result<Self, Fault> {
        let entries = spec.tls.as_deref().unwrap_or_default();
        if entries.len() > MAX_ENTRIES || entries.iter().flat_map(names_of).count() > MAX_NAMES {
            let advice =
                format!("spec.tls has more than {MAX_ENTRIES} entries or {MAX_NAMES} hosts; split the Ingress");
            return Err(Fault::new(Reason::LimitReached, advice));
        }
        Ok(Self { namespace: &source.namespace, entries })
    }

    /// A rule gets the entries that list its host, or all entries if none does.
    pub fn add_to(
        &self,
        spec: PortSpec,
        HttpMatch { host, .. }: &HttpMatch,
        optional: bool,
    ) -> Result<PortSpec, Fault> {
        let lists_host =
            |entry: &&IngressTLS| host.as_ref().is_some_and(|host| names_of(entry).any(|listed| covers(listed, host)));
        let mut entries: Vec<_> = self.entries.iter().filter(lists_host).collect();
        if entries.is_empty() {
            entries = self.entries.iter().collect();
        }
        let secret = |name| Ok(SecretRef { namespace: self.namespace.to_owned(), name: parse_secret_name(name)? });
        let secrets = entries.iter().filter_map(|entry| entry.secret_name.as_deref()).filter(|name| !name.is_empty());
        let secrets = secrets.map(secret).collect::<Result<BTreeSet<_>, _>>().map_err(Fault::invalid)?;
        let listed = || entries.iter().copied().flat_map(names_of).cloned().collect();
        let mut names: BTreeSet<String> = host.clone().map_or_else(listed, |host| [host].into());
        // A name without a dot stands for the host's MagicDNS name.
        names.retain(|name| name.contains('.'));
        Ok(spec.with_tls(&Vec::from_iter(secrets), &Tls { names: Vec::from_iter(names), optional }))
    }
}

fn names_of(entry: &IngressTLS) -> impl Iterator<Item = &String> {
    entry.hosts.iter().flatten()
}
