//! A route's target and protocol.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{PortSpan, parse_label, parse_port};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
}

impl Protocol {
    pub const ALL: [Self; 2] = [Self::Tcp, Self::Udp];

    /// The protocol's name in Kubernetes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|protocol| protocol.name().eq_ignore_ascii_case(name.trim()))
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The version of the PROXY header that a backend is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ProxyProtocol {
    V1,
    V2,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ServicePort {
    Number(u16),
    Name(String),
    /// Ports of the Service's pods. Each client gets the one that it has dialled.
    Range(PortSpan),
}

impl ServicePort {
    /// Whether this names the Service's port that has this number and name.
    pub fn is(&self, number: i32, name: Option<&str>) -> bool {
        match self {
            Self::Number(wanted) => i32::from(*wanted) == number,
            Self::Name(wanted) => name == Some(wanted),
            Self::Range(_) => false,
        }
    }
}

impl FromStr for ServicePort {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.bytes().any(|byte| byte.is_ascii_alphabetic()) {
            parse_label("port name", text).map(Self::Name)
        } else {
            parse_port(text).map(Self::Number)
        }
    }
}

impl fmt::Display for ServicePort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Name(name) => name.fmt(f),
            Self::Range(PortSpan(first, last)) => write!(f, "{first}-{last}"),
        }
    }
}

/// One port of a Service, or of a server outside the cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub namespace: String,
    pub service: String,
    pub port: ServicePort,
    /// Set if only this pod of a StatefulSet is meant.
    pub pod: Option<String>,
}

impl Target {
    /// `name` is a DNS name or an address. Such a target has no namespace.
    pub fn outside(name: &str, port: u16) -> Self {
        Self { namespace: String::new(), service: name.to_owned(), port: ServicePort::Number(port), pod: None }
    }

    pub fn is_outside(&self) -> bool {
        self.namespace.is_empty()
    }

    pub fn range(&self) -> Option<PortSpan> {
        if let ServicePort::Range(span) = self.port { Some(span) } else { None }
    }

    /// Reads `[<namespace>/]<service>:<port>`. The Service may also be written as its DNS name, in any cluster domain.
    /// A pod's DNS name, `<pod>.<service>.<namespace>.svc`, selects that pod.
    ///
    /// An error is the rest of a sentence that starts with the whole value.
    pub fn parse(text: &str, default_namespace: &str) -> Result<Self, String> {
        const FORM: &str = "write [<namespace>/]<service>:<port>";
        let Some((service, port)) = text.split_once(':') else { return Err(format!("has no port; {FORM}")) };
        if port.trim_start().starts_with("//") {
            return Err(format!("is a URL; {FORM}"));
        }
        let label = |what: &str, text: &str| {
            let advice = |_| format!("has a {what} that is not a DNS label; {FORM}, with letters, digits and hyphens");
            parse_label(what, text).map_err(advice)
        };
        let (prefix, dns_name) = service.split_once('/').map_or((None, service), |(prefix, rest)| (Some(prefix), rest));
        let mut labels = dns_name.trim().trim_end_matches('.').split('.');
        let is_of_pod = labels.clone().skip(2).position(|label| label.eq_ignore_ascii_case("svc")) == Some(1);
        let pod = if is_of_pod { labels.next().map(|text| label("pod name", text)).transpose()? } else { None };
        let service = label("Service name", labels.next().unwrap_or_default())?;
        let [prefix, suffix] =
            [prefix, labels.next()].map(|text| text.map(|text| label("namespace", text)).transpose());
        if labels.next().is_some_and(|label| !label.eq_ignore_ascii_case("svc")) {
            return Err("does not name a Service; for one pod, write <pod>.<service>.<namespace>.svc, and for a host \
                        outside the cluster, make an ExternalName Service"
                .to_owned());
        }
        let namespace = match (prefix?, suffix?) {
            (Some(prefix), Some(suffix)) if prefix != suffix => {
                return Err(format!("names two namespaces, {prefix} and {suffix}; keep one"));
            }
            (prefix, suffix) => prefix.or(suffix).unwrap_or_else(|| default_namespace.to_owned()),
        };
        let advice = "ends in text that is not a port; use a number from 1 to 65535, or the name of a Service's port";
        Ok(Self { namespace, service, port: port.parse().map_err(|_| advice)?, pod })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { namespace, service, port, pod } = self;
        match pod {
            Some(pod) => write!(f, "{pod}.{service}.{namespace}.svc:{port}"),
            None if self.is_outside() => write!(f, "{service}:{port}"),
            None => write!(f, "{namespace}/{service}:{port}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_same_target() {
        for text in [
            "data/db:5432",
            "db:5432",
            " Data / DB : 5432\r\n",
            "db.data:5432",
            "db.data.svc:5432",
            "db.data.svc.cluster.local:5432",
            "db.data.svc.corp.example.:05432",
            "data/db.data:5432",
        ] {
            assert_eq!(
                Target::parse(text, "data").map(|target| target.to_string()).as_deref(),
                Ok("data/db:5432"),
                "{text}"
            );
        }
    }

    #[test]
    fn a_pods_dns_name_selects_the_pod() {
        for text in ["db-0.db.data.svc:5432", "DB-0.db.data.SVC.cluster.local.:5432", "data/db-0.db.data.svc:5432"] {
            assert_eq!(Target::parse(text, "other").unwrap().to_string(), "db-0.db.data.svc:5432", "{text}");
        }
    }

    #[test]
    fn errors_name_the_cause() {
        for (text, cause) in [
            ("data/db", "has no port"),
            ("data/db:", "not a port"),
            ("data/db:0", "1 to 65535"),
            ("data/db:70000", "1 to 65535"),
            ("data/db:-1", "1 to 65535"),
            ("/db:80", "namespace"),
            ("a/b/c:80", "Service name"),
            ("a/db.b:80", "two namespaces"),
            ("db.example.com:80", "ExternalName"),
        ] {
            let error = Target::parse(text, "data").unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
