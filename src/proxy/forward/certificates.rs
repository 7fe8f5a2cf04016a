//! A host's certificates, and which of them a client gets.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls::server::ServerSessionMemoryCache;
use rustls::sign::SingleCertAndKey;

use crate::crd::certificate::Certificate;
use crate::crd::dns_name::HostNames;
use crate::model::{Route, SecretRef};

/// How many sessions clients can resume. Each certificate has its own, since a resumed session shows no certificate.
const SESSIONS: usize = 64;

pub struct Served {
    pub certificate: Certificate,
    config: Arc<ServerConfig>,
}

impl Served {
    pub fn new(certificate: Certificate) -> Result<Arc<Self>, rustls::Error> {
        let resolver = Arc::new(SingleCertAndKey::from(Arc::clone(&certificate.signer)));
        let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        let mut config =
            builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_cert_resolver(resolver);
        config.alpn_protocols = [&b"h2"[..], b"http/1.1", b"http/1.0"].map(Vec::from).into();
        config.session_storage = ServerSessionMemoryCache::new(SESSIONS);
        config.send_tls13_tickets = 1;
        Ok(Arc::new(Self { certificate, config: Arc::new(config) }))
    }

    /// A route that only terminates TLS does not know what its backend speaks, so it agrees on no protocol.
    pub fn config(&self, for_http: bool) -> Arc<ServerConfig> {
        let mut config = Arc::clone(&self.config);
        if !for_http {
            Arc::make_mut(&mut config).alpn_protocols.clear();
        }
        config
    }
}

#[derive(Default)]
pub struct Certificates {
    /// The host's names, and the operator's namespace. They limit the use of the group's certificate.
    pub names: HostNames,
    pub namespace: String,
    pub own: BTreeMap<SecretRef, Arc<Served>>,
    pub of_group: Option<Arc<Served>>,
    /// The tailnet's certificate, or the one that is mounted in an API server group's pods.
    pub of_tailnet: Option<Arc<Served>>,
    /// Whether the last attempt to get the tailnet's certificate has failed.
    pub tailnet_failed: bool,
}

/// The certificates that one port may use.
pub struct Choices<'a> {
    own: Vec<&'a Arc<Served>>,
    all: &'a Certificates,
    /// Whether the group's certificate may be served for names that are not the host's.
    is_trusted: bool,
}

impl Certificates {
    /// All routes of a port are from one tenant, or from none.
    pub fn choices<'a>(&self, secrets: impl IntoIterator<Item = &'a SecretRef>, route: Option<&Route>) -> Choices<'_> {
        Choices {
            own: secrets.into_iter().filter_map(|secret| self.own.get(secret)).collect(),
            all: self,
            is_trusted: route.and_then(|route| route.source.namespace.as_ref()) == Some(&self.namespace),
        }
    }
}

impl<'a> Choices<'a> {
    /// The first certificate that covers the name: the source's, the group's, or the tailnet's.
    pub fn covering(&self, name: &str) -> Option<&'a Arc<Served>> {
        let covers = |served: &&Arc<Served>| served.certificate.covers(name);
        let is_wildcard = |served: &&Arc<Served>| !served.certificate.dns_names.iter().any(|listed| listed == name);
        let own = self.own.iter().copied().filter(covers).min_by_key(is_wildcard);
        own.or_else(|| self.of_group(name).filter(covers)).or_else(|| self.all.of_tailnet.as_ref().filter(covers))
    }

    /// For a name that nothing covers. With a wrong certificate, the client can tell its user which names are right.
    pub fn fallback(&self, name: &str) -> Option<&'a Arc<Served>> {
        self.own.first().copied().or(self.all.of_tailnet.as_ref()).or_else(|| self.of_group(name))
    }

    pub fn is_empty(&self) -> bool {
        let is_useful = |served: &Arc<Served>| {
            let HostNames { hostname, owned, .. } = &self.all.names;
            self.is_trusted
                || served.certificate.covers_label(hostname)
                || owned.iter().any(|own| served.certificate.covers(&own.name))
        };
        self.own.is_empty() && self.all.of_tailnet.is_none() && !self.all.of_group.as_ref().is_some_and(is_useful)
    }

    fn of_group(&self, name: &str) -> Option<&'a Arc<Served>> {
        self.all.of_group.as_ref().filter(|_| self.is_trusted || self.all.names.gets_group_certificate(name))
    }
}
