//! Handles one request: finds its rule, checks the caller, runs the filters, and sends it to a backend.

use std::io;
use std::net::IpAddr;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use http_body_util::Either;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HOST, HeaderValue, SET_COOKIE, TRANSFER_ENCODING, UPGRADE};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Version};
use parking_lot::Mutex;

use super::exchange::{Activity, Exchange};
use super::filters::{self, Original, Outgoing};
use super::reply::{Refusal, Reply};
use super::reply_body::ReplyBody;
use super::targets::SavedTargets;
use super::{send, sign_in};
use crate::model::port::{HostMatching, WeightedBackend};
use crate::model::with_causes;
use crate::proxy::forward::access::ClientConnection;
use crate::proxy::forward::api_server::ApiServer;
use crate::proxy::forward::budget::{Budget, Permit};
use crate::proxy::forward::certificates::Served;
use crate::proxy::forward::group::Group;
use crate::proxy::forward::headers::{self, Forwarded};
use crate::proxy::forward::limits::HostId;
use crate::proxy::forward::pool::{self, Failure, PrivatePools, RequestBody};
use crate::proxy::forward::port::Port;
use crate::proxy::forward::stalls::Stalls;

pub const MAX_HEADER_BYTES: u32 = 64 << 10;

/// The HTTP side of one client's connection.
pub struct Session {
    pub(super) client: Arc<ClientConnection>,
    pub(super) tls: Option<TlsSession>,
    pub(super) activity: Arc<Activity>,
    /// The client's and the backend's side of a connection that has switched protocols.
    pub(super) tunnel: Mutex<Option<(OnUpgrade, OnUpgrade, Exchange)>>,
    pub(super) api_server: Option<Arc<ApiServer>>,
    pub(super) budget: Arc<Budget>,
    pub(super) group: Arc<Group>,
    pub(super) stalls: Arc<Stalls>,
    pub(super) private_pools: PrivatePools,
    pub(super) saved_targets: Arc<SavedTargets>,
    pub(super) is_http2: AtomicBool,
    forwarded: Forwarded,
}

pub struct TlsSession {
    /// The name that the client asked for.
    pub server_name: Option<String>,
    pub served: Arc<Served>,
}

impl Session {
    pub fn new(
        client: &Arc<ClientConnection>,
        tls: Option<TlsSession>,
        budget: &Arc<Budget>,
        group: &Arc<Group>,
        api_server: Option<Arc<ApiServer>>,
    ) -> io::Result<Self> {
        let address = HeaderValue::try_from(client.new.client.ip().to_string()).map_err(io::Error::other)?;
        let forwarded = Forwarded { client: address, is_https: tls.is_some(), through_funnel: client.new.funnel };
        Ok(Self {
            client: Arc::clone(client),
            tls,
            activity: Arc::default(),
            tunnel: Mutex::default(),
            api_server,
            budget: Arc::clone(budget),
            group: Arc::clone(group),
            stalls: Arc::default(),
            private_pools: PrivatePools::default(),
            saved_targets: Arc::default(),
            is_http2: AtomicBool::new(false),
            forwarded,
        })
    }

    pub(super) async fn handle(&self, request: Request<Incoming>) -> Response<ReplyBody> {
        let (mut head, body) = request.into_parts();
        let is_http2 = head.version == Version::HTTP_2;
        self.is_http2.store(is_http2, Ordering::Relaxed);
        let has_target = !is_http2 || self.saved_targets.restore(&mut head.uri).is_some();
        let port = self.client.current_port();
        let mut exchange = Exchange::start(&self.activity, &port.metrics, &self.client, &head);
        let received = exchange.line.as_ref().map(|line| Arc::clone(&line.received));
        let (client_upgrade, body) =
            (head.extensions.remove::<OnUpgrade>(), RequestBody::of_client(&head, body, &self.stalls, received));
        let outcome =
            if has_target { self.forward(&port, head, body, &mut exchange).await } else { Err(Refusal::BadTarget) };
        let mut reply = outcome.unwrap_or_else(|refusal| self.refuse(refusal));
        exchange.respond(&reply);
        *reply.version_mut() = Version::HTTP_11;
        if reply.status() == StatusCode::SWITCHING_PROTOCOLS
            && let Some(client) = client_upgrade
        {
            *self.tunnel.lock() = Some((client, hyper::upgrade::on(&mut reply), exchange));
            return reply.map(|body| ReplyBody { body, exchange: None, stall: self.stalls.start() });
        }
        headers::remove_hop_by_hop(reply.headers_mut());
        if !is_http2 && *self.client.host.draining.borrow() {
            reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        if let Either::Right(_) = reply.body() {
            // A client that does not read the proxy's own reply must not keep the request's headers in memory.
            (exchange.admission, exchange.permit) = (None, None);
        }
        reply.map(|body| ReplyBody { body, exchange: Some(exchange), stall: self.stalls.start() })
    }

    /// Waits for room for one more request to a backend.
    pub(super) async fn permit(&self) -> Result<Permit, Refusal> {
        let full = "the client has its whole share of the pod's memory for requests; raise the limit, or add replicas";
        self.budget.take(self.budget_key()).await.ok_or_else(|| self.log(&full.into(), Refusal::Overloaded))
    }

    pub(super) fn budget_key(&self) -> (HostId, IpAddr) {
        (self.client.host.usage.id, self.client.new.client.ip())
    }

    async fn forward(
        &self,
        port: &Arc<Port>,
        mut head: Parts,
        body: RequestBody,
        exchange: &mut Exchange,
    ) -> Result<Reply, Refusal> {
        check_framing(&head)?;
        let authority = self.authority_of(&head)?;
        let name = authority.host().trim_end_matches('.').to_ascii_lowercase();
        exchange.note(|line| line.name = Some(name.clone()));
        headers::clean_request(&mut head.headers);
        self.forwarded.add_to(&mut head.headers, authority.as_str().try_into().map_err(|_| Refusal::BadHost)?);
        let may_upgrade = head.headers.contains_key(UPGRADE);
        // A Funnel client has only one name, and `admit` refuses the others.
        if self.tls.as_ref().is_some_and(|tls| !self.client.new.funnel && self.is_misdirected(tls, port, &name)) {
            return Err(Refusal::OtherCertificate);
        }

        // The caller's headers come first, so that a rule can match on them.
        let identity = self.client.identify().await;
        let capabilities = port.first_route().map_or(&[][..], |route| &route.spec.app_capabilities);
        if let Some(identity) = &identity {
            identity.add_to(&mut head.headers, capabilities);
        }
        exchange.identity.clone_from(&identity);
        let caller = identity.as_ref().map(|identity| &identity.caller);
        let admission = self.client.admit(port, &name, Some(&head), caller, |matched| {
            exchange.metrics = Arc::clone(&matched.active.metrics);
            exchange.note(|line| line.source = Some(matched.active.route.source_of(matched.set).to_string()));
        })?;
        let ((matched, chosen), asked) = admission.matched().zip(admission.head.as_ref()).ok_or(Refusal::NoRoute)?;
        exchange.admission = Some(Arc::clone(&admission));
        if let Some(identity) = identity.filter(|_| matched.active.route.spec.app_capabilities != capabilities) {
            identity.add_to(&mut head.headers, &matched.active.route.spec.app_capabilities);
        }

        let original = Original { session: self, head: asked, name: &name, matched };
        let outcome = self.filter_and_send(original, chosen, Outgoing { head, authority, body }, exchange);
        let mut reply = match outcome.await {
            Ok(reply) if reply.status() == StatusCode::SWITCHING_PROTOCOLS && !may_upgrade => {
                self.refuse(Refusal::BackendFailed)
            }
            outcome => outcome.unwrap_or_else(|refusal| self.refuse(refusal)),
        };
        for cookie in exchange.cookies.drain(..) {
            reply.headers_mut().append(SET_COOKIE, cookie);
        }
        matched.rule.filters_for(chosen).for_each(|filter| filters::on_response(filter, original, &mut reply));
        Ok(reply)
    }

    async fn filter_and_send(
        &self,
        original: Original<'_>,
        chosen: Option<&WeightedBackend>,
        mut request: Outgoing,
        exchange: &mut Exchange,
    ) -> Result<Reply, Refusal> {
        let Original { matched, head, .. } = original;
        sign_in::remove_copies(original, &mut request);
        for filter in matched.rule.filters_for(chosen) {
            if let Some(reply) = filters::on_request(filter, original, &mut request, exchange).await? {
                return Ok(reply);
            }
        }
        // A gRPC client reads 503 as UNAVAILABLE, which is what Gateway API asks for.
        let invalid = || if pool::is_grpc(head) { Refusal::NoEndpoints } else { Refusal::InvalidRule };
        let backend = chosen.and_then(|chosen| matched.activated(chosen)).ok_or_else(invalid)?;
        exchange.metrics = Arc::clone(&backend.dialer.metrics);
        sign_in::add(original, chosen, exchange.identity.as_deref(), &mut request.head.headers)?;
        send::send(original, backend, request, exchange).await
    }

    fn refuse(&self, refusal: Refusal) -> Reply {
        refusal.reply(self.api_server.is_some())
    }

    /// A client may reuse a connection for another name only if a handshake for that name would end the same way.
    fn is_misdirected(&self, tls: &TlsSession, port: &Port, name: &str) -> bool {
        let (host, Some(listener)) = (&self.client.host, port.listener(name)) else { return false };
        let of_handshake = match &tls.server_name {
            Some(asked) if asked == name => return !listener.protocol.is_http(),
            Some(asked) => port.listener(asked),
            None => port.listener(&host.dns_name.borrow()),
        };
        let has_other_certificate = || {
            let all = host.certificates.borrow();
            let covering = all.choices(&listener.secrets, port.first_route()).covering(name);
            covering.is_none_or(|served| served.certificate.digest != tls.served.certificate.digest)
        };
        of_handshake.is_none_or(|chosen| !ptr::eq(chosen, listener))
            || listener.matching == HostMatching::Ingress && tls.server_name.is_some() && has_other_certificate()
    }

    /// The authority in the request's target wins over its Host header. HTTP/1.0 needs neither.
    fn authority_of(&self, head: &Parts) -> Result<Authority, Refusal> {
        let mut hosts = head.headers.get_all(HOST).iter();
        let authority = match (head.uri.authority(), hosts.next(), hosts.next()) {
            (Some(authority), _, None) => Some(authority.clone()),
            (None, Some(host), None) => Authority::try_from(host.as_bytes()).ok(),
            (None, None, _) if head.version == Version::HTTP_10 => self.client.host.dns_name.borrow().parse().ok(),
            _ => None,
        };
        authority.filter(is_plain_host).ok_or(Refusal::BadHost)
    }

    pub(super) fn log(&self, error: &Failure, refusal: Refusal) -> Refusal {
        if self.client.host.may_log_failure() {
            let host = self.client.host.name.borrow().clone();
            tracing::warn!(error = with_causes(&**error), client = %self.client.new.client, host, "a request has failed");
        }
        refusal
    }
}

/// Whether every backend reads the same name from it as the proxy does.
fn is_plain_host(authority: &Authority) -> bool {
    let (host, is_allowed) = (authority.host(), |byte: u8| byte.is_ascii_alphanumeric() || b"-._[]:".contains(&byte));
    let port = authority.as_str().strip_prefix(host).map(|rest| rest.trim_start_matches(':'));
    !host.is_empty()
        && host.bytes().all(is_allowed)
        && port.is_some_and(|port| port.bytes().all(|byte| byte.is_ascii_digit()))
}

/// hyper has already refused conflicting lengths, and frames the body anew for the backend.
fn check_framing(head: &Parts) -> Result<(), Refusal> {
    if head.method == Method::CONNECT || !head.uri.path().starts_with('/') {
        return Err(Refusal::BadTarget);
    }
    let size: usize = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    if size > MAX_HEADER_BYTES as usize {
        return Err(Refusal::HeadersTooLarge);
    }
    let mut codings = head.headers.get_all(TRANSFER_ENCODING).iter();
    let is_known = codings.next().is_none_or(|coding| coding.as_bytes().eq_ignore_ascii_case(b"chunked"));
    if is_known && codings.next().is_none() { Ok(()) } else { Err(Refusal::UnknownEncoding) }
}
