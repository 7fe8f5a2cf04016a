//! Answers a request with a redirect.

use hyper::header::LOCATION;
use hyper::{Method, StatusCode};

use super::rewrite::changed_target;
use super::{Original, variables};
use crate::model::filter::Redirect;
use crate::model::first_label;
use crate::proxy::forward::http::reply::{self, Refusal, Reply};

pub fn to(to: &Redirect, original: Original) -> Result<Reply, Refusal> {
    let (client, is_https) = (&original.session.client, original.session.tls.is_some());
    let scheme = to.scheme.as_deref().unwrap_or(if is_https { "https" } else { "http" });
    let usual_port = if scheme == "https" { 443 } else { 80 };
    let port = to.port.unwrap_or(if to.scheme.is_some() { usual_port } else { client.new.dialed.port() });
    let port = if port == usual_port { String::new() } else { format!(":{port}") };
    // No certificate covers the host's short name, so a redirect from it to HTTPS goes to the MagicDNS name.
    let dns_name = client.host.dns_name.borrow().clone();
    let is_short = to.scheme.as_deref() == Some("https") && original.name == first_label(&dns_name);
    let name = to.hostname.as_deref().unwrap_or(if is_short { &dns_name } else { original.name });
    to_location(format!("{scheme}://{name}{port}{}", changed_target(to.path.as_ref(), original)?), to.status)
}

/// The URL can have variables.
pub fn to_url(url: &str, status: u16, original: Original) -> Result<Reply, Refusal> {
    to_location(variables::expand(url, original), status)
}

fn to_location(location: String, status: u16) -> Result<Reply, Refusal> {
    let mut reply = reply::own(StatusCode::from_u16(status).map_err(|_| Refusal::InvalidRule)?, String::new());
    reply.headers_mut().insert(LOCATION, location.try_into().map_err(|_| Refusal::BadTarget)?);
    Ok(reply)
}

/// After a 301, clients would repeat other methods as GET.
pub fn to_https(original: Original) -> Result<Reply, Refusal> {
    let status = if [Method::GET, Method::HEAD].contains(&original.head.method) { 301 } else { 308 };
    to(&Redirect { scheme: Some("https".to_owned()), hostname: None, port: None, path: None, status }, original)
}
