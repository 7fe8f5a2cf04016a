//! Asks a server whether a request may pass. Whatever goes wrong, it does not.

use std::time::Duration;

use http_body_util::{BodyExt, Either, Limited};
use hyper::header::{AUTHORIZATION, CONTENT_LENGTH, HeaderMap, HeaderName, SET_COOKIE, WWW_AUTHENTICATE};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use hyper::{Method, Request, Response, StatusCode};
use tokio::time::timeout;

use super::{Original, Outgoing, redirect, variables};
use crate::model::checks::{AuthRequest, ExternalAuth, Subrequest};
use crate::proxy::forward::balancer::Asker;
use crate::proxy::forward::headers;
use crate::proxy::forward::http::exchange::Exchange;
use crate::proxy::forward::http::reply::{Refusal, Reply};
use crate::proxy::forward::pool::{BackendBody, BackendRequest, Failure, RequestBody};
use crate::proxy::forward::readings::may_climb;

const TIMEOUT: Duration = Duration::from_secs(30);
/// Only a connection whose response was read can be used again. A longer body is not worth that.
const MAX_DRAINED: usize = 64 << 10;
/// Headers that start like this are about the server's reply itself.
const OF_REPLY: [&str; 6] = ["content-", "date", "expect", "host", "server", "set-cookie"];

/// Returns a reply unless the request may pass.
pub async fn check(
    settings: &ExternalAuth,
    original: Original<'_>,
    request: &mut Outgoing,
    exchange: &mut Exchange,
) -> Result<Option<Reply>, Refusal> {
    let (head, host) = match &settings.request {
        AuthRequest::Copy { prefix, headers } => (copy(prefix, headers, original, request)?, request.authority.clone()),
        AuthRequest::Subrequest(subrequest) => subrequest_for(subrequest, original, request)?,
    };
    // The server could read such a path as one that answers every client with 200.
    if may_climb(head.uri.path()) {
        return Err(Refusal::AmbiguousPath);
    }
    let permit = original.session.permit().await?;
    let answer = timeout(TIMEOUT, ask(settings, head, &host, original))
        .await
        .unwrap_or_else(|_| Err("it did not answer".into()));
    let fail =
        |error: Failure| original.session.log(&format!("asking the auth server: {error}").into(), Refusal::AuthFailed);
    let mut answer = answer.map_err(fail)?;
    let status = answer.status();
    let may_pass = match &settings.request {
        AuthRequest::Copy { .. } => status == StatusCode::OK,
        AuthRequest::Subrequest(_) => status.is_success(),
    };
    if let (false, AuthRequest::Copy { .. }) = (may_pass || status.is_informational(), &settings.request) {
        exchange.permit = Some(permit);
        return Ok(Some(answer.map(Either::Left)));
    }
    let mut granted = std::mem::take(answer.headers_mut());
    tokio::spawn(timeout(TIMEOUT, async move {
        (Limited::new(answer.into_body(), MAX_DRAINED).collect().await.is_ok(), permit).0
    }));
    exchange.cookies.extend(granted.get_all(SET_COOKIE).iter().cloned());
    match (status, &settings.request) {
        _ if may_pass => {
            headers::remove_hop_by_hop(&mut granted);
            pass_on(&granted, settings.response_headers.as_deref(), &mut request.head.headers);
            Ok(None)
        }
        (StatusCode::UNAUTHORIZED, AuthRequest::Subrequest(Subrequest { sign_in: Some(url), .. })) => {
            redirect::to_url(url, 302, original).map(Some)
        }
        (StatusCode::UNAUTHORIZED, _) => {
            let mut reply = Refusal::NotSignedIn.reply(false);
            reply
                .headers_mut()
                .extend(granted.get_all(WWW_AUTHENTICATE).iter().map(|value| (WWW_AUTHENTICATE, value.clone())));
            Ok(Some(reply))
        }
        (StatusCode::FORBIDDEN, _) => Err(Refusal::NotAllowed),
        _ => Err(fail(format!("its status is {status}, and not 2xx, 401 or 403").into())),
    }
}

async fn ask(
    settings: &ExternalAuth,
    head: Parts,
    host: &Authority,
    original: Original<'_>,
) -> Result<Response<BackendBody>, Failure> {
    let server = settings.server.as_ref().and_then(|name| original.matched.active.backends.get(name));
    let (server, session) = (server.ok_or("its reference is invalid")?, original.session);
    let request =
        BackendRequest::new(head, host, RequestBody::Empty, server.settings.app_protocol, server.dialer.has_tls())?;
    let asker = Asker { address: Some(session.client.new.client.ip()), pinned: None };
    Ok(server.dialer.send(&request, asker, &session.private_pools).await?.0)
}

fn new_head(method: Method, target: &str, mut headers: HeaderMap) -> Result<Parts, Refusal> {
    headers::remove_hop_by_hop(&mut headers);
    headers.remove(CONTENT_LENGTH);
    let request = Request::builder().method(method).uri(target).body(()).map_err(|_| Refusal::BadTarget)?;
    let mut head = request.into_parts().0;
    head.headers = headers;
    Ok(head)
}

fn copy(prefix: &str, allowed: &[String], original: Original, request: &Outgoing) -> Result<Parts, Refusal> {
    let mut sent = request.head.headers.clone();
    headers::remove_if(&mut sent, |name| {
        !(headers::is_reserved(name)
            || name == AUTHORIZATION
            || allowed.iter().any(|one| one.eq_ignore_ascii_case(name)))
    });
    new_head(original.head.method.clone(), &(prefix.to_owned() + &variables::expand("$request_uri", original)), sent)
}

fn subrequest_for(
    settings: &Subrequest,
    original: Original,
    request: &Outgoing,
) -> Result<(Parts, Authority), Refusal> {
    let (expand, mut sent) = (|text| variables::expand(text, original), request.head.headers.clone());
    for (name, text) in [
        ("x-original-url", "$scheme://$http_host$request_uri"),
        ("x-original-uri", "$request_uri"),
        ("x-original-method", "$request_method"),
        ("x-scheme", "$scheme"),
        ("x-auth-request-redirect", &settings.redirect),
    ] {
        super::headers::set_text(name, expand(text), &mut sent)?;
    }
    let method =
        settings.method.as_ref().map_or(Ok(Method::GET), |method| method.parse()).map_err(|_| Refusal::InvalidRule)?;
    Ok((
        new_head(method, &expand(&settings.target), sent)?,
        expand(&settings.host).parse().map_err(|_| Refusal::BadHost)?,
    ))
}

/// The backend trusts these headers, so the client's own go even if the server has sent none.
fn pass_on(granted: &HeaderMap, names: Option<&[String]>, request: &mut HeaderMap) {
    let is_for_backend = |name: &&HeaderName| {
        !headers::is_reserved(name.as_str()) && !OF_REPLY.iter().any(|start| name.as_str().starts_with(start))
    };
    let names: Vec<HeaderName> = match names {
        Some(names) => names.iter().filter_map(|name| name.parse().ok()).collect(),
        None => granted.keys().filter(is_for_backend).cloned().collect(),
    };
    for name in &names {
        headers::remove_like(request, name.as_str());
    }
    for name in names {
        request.remove(&name);
        for value in granted.get_all(&name) {
            request.append(name.clone(), value.clone());
        }
    }
}
