//! What a user means by the name given to `status` or `doctor`.

use std::collections::BTreeSet;

use super::{Finding, Report, Row};
use crate::model::first_label;
use crate::model::port::is_within;

pub struct Selection {
    /// Without a scheme, a port or a path.
    pub name: String,
    hosts: BTreeSet<String>,
    /// Those that have no host, such as egress Services.
    sources: BTreeSet<String>,
}

/// A name, or `<namespace>/<name>`, from what may be a URL.
pub fn name_in(text: &str) -> String {
    let text = text.trim().to_ascii_lowercase();
    let (has_scheme, rest) = text.split_once("://").map_or((false, &*text), |(_, rest)| (true, rest));
    let first = rest.split(['/', '?', '#']).next().unwrap_or_default();
    // A namespace has neither a dot nor a colon.
    let name = if has_scheme || first.contains(['.', ':']) { first } else { rest.trim_end_matches('/') };
    name.split(':').next().unwrap_or_default().trim_end_matches('.').to_owned()
}

/// Whether a source such as `Ingress ops/dashboard` is the one that `dashboard` or `ops/dashboard` means.
pub fn is_called(source: &str, name: &str) -> bool {
    source.strip_suffix(name).is_some_and(|rest| rest.ends_with([' ', '/']))
}

impl Selection {
    /// The name is that of a host, one that clients use, or that of a source.
    pub fn new(text: &str, report: &Report) -> Self {
        let name = name_in(text);
        let is_dialed = |row: &Row| {
            let address = row.address.split(':').next().unwrap_or_default();
            address == name
                || name.starts_with(&format!("{address}.svc"))
                || row.names.contains(&name)
                || row.tailnet_ips.contains(&name)
        };
        let ways: [&dyn Fn(&Row) -> bool; 5] = [
            &|row| row.host.as_ref() == Some(&name),
            &is_dialed,
            &|row| row.names.iter().any(|pattern| is_within(&name, pattern)),
            &|row| row.host.as_deref() == Some(first_label(&name)),
            &|row| is_called(&row.source, &name),
        ];
        let way = ways.into_iter().find(|way| report.routes.iter().any(way));
        let rows = report.routes.iter().filter(|row| way.is_some_and(|way| way(row)));
        // A host that is only retained has no row.
        let hosts =
            rows.clone().filter_map(|row| row.host.clone()).chain(way.is_none().then(|| first_label(&name).to_owned()));
        let sources = rows.filter(|row| row.host.is_none()).map(|row| row.source.clone());
        Self { hosts: hosts.collect(), sources: sources.collect(), name }
    }

    pub fn has_host(&self, host: &str) -> bool {
        self.hosts.contains(host)
    }

    pub fn has_row(&self, row: &Row) -> bool {
        row.host.as_ref().map_or(self.sources.contains(&row.source), |host| self.has_host(host))
    }

    pub fn has_finding(&self, finding: &Finding) -> bool {
        let key = finding.key.to_ascii_lowercase();
        match &finding.host {
            Some(host) => self.has_host(host),
            // What cannot be read has no key, and may be about any host.
            None => {
                key.is_empty()
                    || self.sources.contains(&finding.object)
                    || self.hosts.iter().any(|host| key.starts_with(host))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_can_be_pasted_from_a_browser() {
        for (text, name) in [
            (" HTTPS://Wiki.Corp.example.:8443/a/b?c#d\r\n", "wiki.corp.example"),
            ("wiki.corp.example/a", "wiki.corp.example"),
            ("http://wiki/a", "wiki"),
            ("wiki/", "wiki"),
            ("db:5432", "db"),
            ("ops/dashboard.v2", "ops/dashboard.v2"),
        ] {
            assert_eq!(name_in(text), name);
        }
    }
}
