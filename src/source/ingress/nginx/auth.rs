//! `auth-url`, and the annotations that go with it.

use super::values::{Values, items, parse_token, parse_url};
use crate::model::checks::Subrequest;
use crate::model::template::{self, OF_HOST, OF_REQUEST};
use crate::model::{Target, parse_dns_name, parse_port};
use crate::source::rewrites;

pub struct AuthUrl {
    pub server: AuthServer,
    pub request: Subrequest,
    pub response_headers: Vec<String>,
}

pub enum AuthServer {
    /// The URL has the request's own host. A client chooses that, so it is never resolved.
    SameHost,
    At(Target),
}

impl AuthUrl {
    pub(super) fn read(values: &mut Values) -> Option<Self> {
        let namespace = &values.source.namespace;
        let (server, request) = values.protection("auth-url", |url| parse(url, namespace))?;
        let parameter = values.protection("auth-signin-redirect-param", parse_token).unwrap_or("rd".to_owned());
        let redirect = values.protection("auth-request-redirect", |text| template::check(text, &OF_REQUEST));
        let request = Subrequest {
            method: values.protection("auth-method", |method| parse_token(&method.to_ascii_uppercase())),
            redirect: redirect.unwrap_or(request.redirect),
            sign_in: values.protection("auth-signin", parse_url).map(|url| with_way_back(url, &parameter)),
            ..request
        };
        let name = |name| rewrites::check_name(name).and_then(|()| parse_token(name));
        let response_headers = values.text("auth-response-headers").map(|list| items(list).map(name).collect());
        let response_headers = response_headers.and_then(|read| values.protection("auth-response-headers", |_| read));
        Some(Self { server, request, response_headers: response_headers.unwrap_or_default() })
    }
}

fn parse(url: &str, namespace: &str) -> Result<(AuthServer, Subrequest), String> {
    let url = parse_url(url)?;
    let (scheme, rest) = url.split_once("://").filter(|_| !url.starts_with('/')).ok_or("it has no host; add one")?;
    let (host, target) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let has_tls = !scheme.eq_ignore_ascii_case("http");
    let server =
        if template::expand(host, |name| OF_HOST.contains(&name).then(String::new)).is_empty() && !host.is_empty() {
            AuthServer::SameHost
        } else if host.contains(['@', '$']) {
            return Err("its host has a user or a variable; write a name, or $host alone".to_owned());
        } else {
            AuthServer::At(target_of(host, if has_tls { 443 } else { 80 }, namespace)?)
        };
    let target = if target.starts_with('/') { target.to_owned() } else { format!("/{target}") };
    let (host, redirect) = (host.to_owned(), "$request_uri".to_owned());
    Ok((server, Subrequest { host, target, has_tls: Some(has_tls), method: None, redirect, sign_in: None }))
}

fn target_of(host: &str, usual_port: u16, namespace: &str) -> Result<Target, String> {
    let (name, port) = host.split_once(':').map_or((host, Ok(usual_port)), |(name, port)| (name, parse_port(port)));
    let (name, port) = (parse_dns_name("its host", name)?, port?);
    if name.contains('.') && !name.split('.').skip(2).take(2).any(|label| label == "svc") {
        return Ok(Target::outside(&name, port));
    }
    Target::parse(&format!("{name}:{port}"), namespace).map_err(|cause| format!("its host {cause}"))
}

/// The sign-in page is told where the client wanted to go, unless its URL says so itself.
fn with_way_back(url: String, parameter: &str) -> String {
    let mut pairs = url.split_once('?').into_iter().flat_map(|(_, query)| query.split('&'));
    if pairs.any(|pair| pair.split_once('=').is_some_and(|(name, value)| name == parameter && !value.is_empty())) {
        return url;
    }
    format!("{url}{}{parameter}=$scheme://$http_host$escaped_request_uri", if url.contains('?') { '&' } else { '?' })
}
