//! The annotations that mean the same on every kind of source, and that the planner applies to all of its routes.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::annotations::{self, Annotations};
use super::{Reader, near_miss, rewrites};
use crate::crd::names;
use crate::model::sign_in::{IdentityHeader, Listing, SignIn};
use crate::model::{Fault, Hostname, Reason, Source, quote};

pub const NEEDS_HTTP: &str =
    "only an HTTP route can sign a caller in; serve it as HTTP, or remove the annotations for identity";
const MAX_HEADERS: usize = 20;
const MAX_ENTRY_LENGTH: usize = 200;
const MAX_TITLE_LENGTH: usize = 80;
const MAX_DESCRIPTION_LENGTH: usize = 200;

pub struct SourceOptions {
    pub source: Arc<Source>,
    pub in_cluster: bool,
    pub renamed_from: Option<Result<Hostname, Fault>>,
    /// Set if a ConfigMap's annotation still names the host that is renamed. Its lines must not move without that.
    pub left_behind: Option<Fault>,
    pub sign_in: SignIn,
    /// Also those of an annotation that has a mistake.
    pub header_names: BTreeSet<String>,
    pub listing: Listing,
}

impl Reader<'_> {
    pub(super) fn read_options(&mut self, source: &Arc<Source>, annotations: &Annotations) {
        let in_cluster = self.read_switch(source, annotations, names::IN_CLUSTER);
        let spelt = near_miss::check(annotations.keys(), &[names::RENAMED_FROM], &["renamed-from"]);
        let renamed_from =
            spelt.and_then(|()| annotations::read(annotations, names::RENAMED_FROM, str::parse)).transpose();
        // `annotations::audience` closes the routes for an invalid value.
        let (sign_in, header_names) = (sign_in(annotations, source).unwrap_or_default(), header_names(annotations));
        let listing = listing(annotations, |key, fault| self.report(source, key, fault));
        let has_identity = sign_in != SignIn::default() || !header_names.is_empty();
        if in_cluster || renamed_from.is_some() || has_identity || listing != Listing::default() {
            let options = SourceOptions {
                source: Arc::clone(source),
                in_cluster,
                renamed_from,
                left_behind: None,
                sign_in,
                header_names,
                listing,
            };
            self.requests.options.insert(source.reference(), options);
        }
    }
}

/// An app that trusts a header must not be served while clients could set it.
pub(super) fn check_sign_in(annotations: &Annotations) -> Result<(Vec<IdentityHeader>, bool), Fault> {
    let known = [names::IDENTITY_HEADERS, names::IDENTITY_TOKEN];
    near_miss::check(annotations.keys(), &known, &["identity-header", "identity-headers", "identity-token"])?;
    let headers = annotations::read(annotations, names::IDENTITY_HEADERS, parse_headers)?;
    if annotations.contains_key(names::IDENTITY_HEADERS) && headers.as_ref().is_none_or(Vec::is_empty) {
        return Err(annotations::invalid(
            names::IDENTITY_HEADERS,
            "it names no header; write it like X-User=login, or remove it",
        ));
    }
    let has_token = annotations::read(annotations, names::IDENTITY_TOKEN, annotations::parse_bool)?;
    Ok((headers.unwrap_or_default(), has_token == Some(true)))
}

/// The headers that an app trusts, as far as they can be read.
pub fn header_names(annotations: &Annotations) -> BTreeSet<String> {
    let is_meant = |key: &str| {
        near_miss::looks_like_ours(key)
            && key.split_once('/').is_some_and(|(_, name)| {
                ["identity-header", "identity-headers"].iter().any(|meant| near_miss::resembles(name, meant))
            })
    };
    let entries = annotations.iter().filter(|(key, _)| is_meant(key)).flat_map(|(_, list)| list.split([',', '\n']));
    let written =
        entries.filter_map(|entry| entry.split(['=', ':']).next()).filter(|name| name.len() <= MAX_ENTRY_LENGTH);
    written.filter_map(|name| parse_name(name).ok()).take(MAX_HEADERS).collect()
}

fn parse_name(written: &str) -> Result<String, String> {
    let name = written.trim().to_ascii_lowercase();
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)) {
        Err(format!("{} is not a header's name; use letters, digits and hyphens", quote(written.trim())))
    } else if rewrites::check_name(&name).is_err() || ["x-forwarded-host", "x-forwarded-proto"].contains(&&*name) {
        Err(format!("the proxy sets {} itself; use another header", quote(written.trim())))
    } else {
        Ok(name)
    }
}

/// The token's audience is `source`, such as `ingress/shop/web`.
pub fn sign_in(annotations: &Annotations, source: &Source) -> Result<SignIn, Fault> {
    let (headers, has_token) = check_sign_in(annotations)?;
    let audience = || format!("{}/{}/{}", source.kind.name().to_ascii_lowercase(), source.namespace, source.name);
    Ok(SignIn { headers, token_audience: has_token.then(audience) })
}

fn parse_headers(list: &str) -> Result<Vec<IdentityHeader>, String> {
    let mut headers = Vec::<IdentityHeader>::new();
    for entry in list.split([',', '\n']).map(str::trim).filter(|entry| !entry.is_empty()) {
        if headers.len() == MAX_HEADERS || entry.len() > MAX_ENTRY_LENGTH {
            return Err(format!("it can have {MAX_HEADERS} entries of {MAX_ENTRY_LENGTH} characters; shorten it"));
        }
        let no_value = || format!("{} has no value; write it like X-User=login", quote(entry));
        let (written, value) = entry.split_once('=').ok_or_else(no_value)?;
        let name = parse_name(written)?;
        if headers.iter().any(|other| other.name == name) {
            return Err(format!("it has {} twice; remove one", quote(written.trim())));
        }
        headers.push(IdentityHeader { name, value: value.parse()? });
    }
    Ok(headers)
}

/// `report` gets each invalid annotation with its key.
pub fn listing(annotations: &Annotations, mut report: impl FnMut(&str, Fault)) -> Listing {
    let mut ignore = |key, fault: Fault| report(key, Fault::new(Reason::IgnoredOption, fault.message));
    let limits = [(names::TITLE, MAX_TITLE_LENGTH), (names::DESCRIPTION, MAX_DESCRIPTION_LENGTH)];
    let [title, description] = limits.map(|(key, limit)| {
        let parse = |text: &str| match text.chars().nth(limit) {
            Some(_) => Err(format!("there are more than {limit} characters; shorten it")),
            None => Ok(text.to_owned()),
        };
        annotations::read(annotations, key, parse).map_err(|fault| ignore(key, fault)).ok().flatten()
    });
    let listed = annotations::read(annotations, names::LISTED, annotations::parse_bool);
    let hidden = listed.map_err(|fault| ignore(names::LISTED, fault)).map_or(true, |listed| listed == Some(false));
    Listing { title, description, hidden }
}
