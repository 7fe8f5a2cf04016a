//! Runs a rule's filters. Each has a file of its own.

mod api_server;
mod basic_auth;
mod client_certificate;
mod cors;
mod external_auth;
mod fixed_cors;
mod headers;
mod limits;
mod mirror;
mod redirect;
mod rewrite;
mod start_page;
mod variables;

use hyper::http::request::Parts;
use hyper::http::uri::Authority;

use super::Session;
use super::exchange::Exchange;
use super::reply::{Refusal, Reply};
use crate::model::filter::Filter;
use crate::proxy::forward::pool::RequestBody;
use crate::proxy::forward::port::Matched;

/// The request that the backend will get.
pub struct Outgoing {
    pub head: Parts,
    /// What the backend sees as the request's host.
    pub authority: Authority,
    pub body: RequestBody,
}

/// The request as the client sent it, and what has taken it.
#[derive(Clone, Copy)]
pub struct Original<'a> {
    pub session: &'a Session,
    pub head: &'a Parts,
    /// In lower case, and without a port.
    pub name: &'a str,
    pub matched: Matched<'a>,
}

/// Returns a reply if the filter answers the request itself.
pub async fn on_request(
    filter: &Filter,
    original: Original<'_>,
    request: &mut Outgoing,
    exchange: &mut Exchange,
) -> Result<Option<Reply>, Refusal> {
    match filter {
        Filter::RequestHeaders(changes) => headers::change(changes, &mut request.head.headers),
        Filter::Rewrite { hostname, path } => rewrite::apply(hostname.as_deref(), path.as_ref(), original, request)?,
        Filter::Mirror { backend, numerator, denominator } => {
            mirror::send(backend, [*numerator, *denominator], original, request);
        }
        Filter::Redirect(to) => return redirect::to(to, original).map(Some),
        Filter::HttpsRedirect => return redirect::to_https(original).map(Some),
        Filter::Cors(_) => return Ok(cors::answer_preflight(original.head)),
        Filter::RedirectTo { url, status } => return redirect::to_url(url, *status, original).map(Some),
        Filter::FixedCors(settings) => return Ok(fixed_cors::answer_preflight(settings, original.head)),
        Filter::ForwardedPrefix(prefix) => {
            headers::set_text("x-forwarded-prefix", variables::expand(prefix, original), &mut request.head.headers)?;
        }
        Filter::BodyLimit(bytes) => limits::of_body(*bytes, request)?,
        Filter::RateLimit(limit) => limits::of_rate(limit, original, exchange)?,
        Filter::ClientCertificate(settings) => return client_certificate::check(settings, original, request),
        Filter::BasicAuth { passwords, realm } => return Box::pin(basic_auth::check(passwords, realm, original)).await,
        Filter::ExternalAuth(auth) => return Box::pin(external_auth::check(auth, original, request, exchange)).await,
        Filter::ApiServer(mode) => {
            return Box::pin(api_server::send(*mode, original.session, request, exchange)).await.map(Some);
        }
        Filter::StartPage => return Box::pin(start_page::answer(original, exchange)).await.map(Some),
        Filter::Dns | Filter::Unknown => return Err(Refusal::NotAllowed),
        // `access` checks the ranges, also while the request runs.
        Filter::SourceRanges(_) | Filter::ResponseHeaders(_) => {}
    }
    Ok(None)
}

/// Also for the proxy's own replies. A script can read the cause of a failure only if that has the CORS headers too.
pub fn on_response(filter: &Filter, original: Original, reply: &mut Reply) {
    match filter {
        Filter::ResponseHeaders(changes) => headers::change(changes, reply.headers_mut()),
        Filter::Cors(settings) => cors::apply(settings, original.head, reply.headers_mut()),
        Filter::FixedCors(settings) => fixed_cors::apply(settings, original.head, reply.headers_mut()),
        _ => {}
    }
}
