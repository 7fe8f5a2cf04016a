//! Serves the Kubernetes API over HTTPS on the tailnet. It uses HTTP/1.1, because exec and port-forward need its
//! upgrades.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONNECTION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, UPGRADE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use kube::Config;
use kube::config::AuthInfo;
use parking_lot::Mutex;
use reqwest::redirect::Policy;
use reqwest::{Body, Certificate, Client};
use secrecy::ExposeSecret;
use serde_json::json;
use tokio::io::copy_bidirectional;
use tokio::net::UnixStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;

use super::stats::ConnectionStats;
use crate::model::ApiServerMode;
use crate::proxy::engine::{Caller, Connection, NewConnection, Requests};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
const HOP_BY_HOP: [&str; 7] =
    ["host", "connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "transfer-encoding"];

type Failure = Box<dyn Error + Send + Sync>;

pub struct ApiServer {
    /// This client adds no credentials by itself.
    upstream: Client,
    base: String,
    account: AuthInfo,
    requests: Requests,
    tls: Mutex<Option<TlsAcceptor>>,
}

impl ApiServer {
    pub fn new(config: &Config, requests: Requests) -> reqwest::Result<Self> {
        let roots =
            config.root_cert.iter().flatten().map(|der| Certificate::from_der(der)).collect::<Result<Vec<_>, _>>()?;
        let upstream =
            Client::builder().no_proxy().http1_only().redirect(Policy::none()).connect_timeout(HANDSHAKE_TIMEOUT);
        Ok(Self {
            upstream: upstream.tls_certs_only(roots).build()?,
            base: config.cluster_url.to_string().trim_end_matches('/').to_owned(),
            account: config.auth_info.clone(),
            requests,
            tls: Mutex::default(),
        })
    }

    pub fn has_certificate(&self) -> bool {
        self.tls.lock().is_some()
    }

    pub fn set_certificate(&self, config: ServerConfig) {
        *self.tls.lock() = Some(Arc::new(config).into());
    }

    pub async fn serve(
        &self,
        connection: &Connection,
        new: &NewConnection,
        mode: ApiServerMode,
        stats: &Arc<ConnectionStats>,
    ) -> io::Result<()> {
        let tls = self.tls.lock().clone().ok_or_else(|| io::Error::other("there is no certificate yet"))?;
        let (ours, theirs) = UnixStream::pair()?;
        connection.forward_to(theirs.into_std()?, stats.clone()).await?;
        tokio::select! {
            () = connection.closed() => {}
            // The end of the reply is still on its way.
            _ = Box::pin(self.serve_http(tls, ours, new, mode)) => connection.closed().await,
        }
        Ok(())
    }

    async fn serve_http(
        &self,
        tls: TlsAcceptor,
        stream: UnixStream,
        new: &NewConnection,
        mode: ApiServerMode,
    ) -> Result<(), Failure> {
        let stream = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await??;
        let upgrade = Mutex::new(None);
        let service =
            service_fn(|request| async { Ok::<_, Infallible>(self.handle(request, new, mode, &upgrade).await) });
        http1::Builder::new().serve_connection(TokioIo::new(stream), service).with_upgrades().await?;
        let upgrade = upgrade.lock().take();
        if let Some((client, server)) = upgrade {
            copy_bidirectional(&mut TokioIo::new(client.await?), &mut server.upgrade().await?).await?;
        }
        Ok(())
    }

    async fn handle(
        &self,
        mut request: Request<Incoming>,
        new: &NewConnection,
        mode: ApiServerMode,
        upgrade: &Mutex<Option<(OnUpgrade, reqwest::Response)>>,
    ) -> Response<Body> {
        strip_hop_by_hop(request.headers_mut());
        if mode == ApiServerMode::Auth {
            // Look up the caller for each request, so that removing a grant takes effect at once.
            let caller = self.requests.who_is(new.device, new.client).await.map_err(Failure::from);
            if let Err(error) = caller.and_then(|caller| impersonate(request.headers_mut(), &caller)) {
                return refusal(
                    StatusCode::FORBIDDEN,
                    &format!("the tailnet does not identify {}: {error}", new.client.ip()),
                );
            }
        }
        let client = hyper::upgrade::on(&mut request);
        let reply = match self.forward(request, mode).await {
            Ok(reply) => reply,
            Err(error) => return refusal(StatusCode::BAD_GATEWAY, &format!("the API server did not answer: {error}")),
        };
        if reply.status() != StatusCode::SWITCHING_PROTOCOLS {
            let mut response = Response::from(reply);
            strip_hop_by_hop(response.headers_mut());
            return response;
        }
        let mut response = Response::new(Body::default());
        (*response.status_mut(), *response.headers_mut()) = (reply.status(), reply.headers().clone());
        *upgrade.lock() = Some((client, reply));
        response
    }

    async fn forward(&self, request: Request<Incoming>, mode: ApiServerMode) -> Result<reqwest::Response, Failure> {
        let (parts, body) = request.into_parts();
        let path = parts
            .uri
            .path_and_query()
            .map(hyper::http::uri::PathAndQuery::as_str)
            .filter(|path| path.starts_with('/'))
            .unwrap_or("/");
        let mut request = self
            .upstream
            .request(parts.method, format!("{}{path}", self.base))
            .headers(parts.headers)
            .body(Body::wrap(body));
        if mode == ApiServerMode::Auth {
            request = match (&self.account.token_file, &self.account.token) {
                // Read the token for each request, because the kubelet rotates it.
                (Some(file), _) => request.bearer_auth(tokio::fs::read_to_string(file).await?.trim()),
                (None, token) => request.bearer_auth(token.as_ref().ok_or("the pod has no token")?.expose_secret()),
            };
        }
        Ok(request.send().await.map_err(reqwest::Error::without_url)?)
    }
}

/// Also rewrites `Connection`. A client could list the impersonation headers in it, and the next hop would drop them.
fn strip_hop_by_hop(headers: &mut HeaderMap) {
    for name in HOP_BY_HOP {
        headers.remove(name);
    }
    if headers.contains_key(UPGRADE) {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    }
}

/// Replaces the caller's own credentials and impersonation headers with its tailnet identity.
fn impersonate(headers: &mut HeaderMap, caller: &Caller) -> Result<(), Failure> {
    let theirs: Vec<HeaderName> = headers
        .keys()
        .filter(|name| *name == AUTHORIZATION || name.as_str().starts_with("impersonate-"))
        .cloned()
        .collect();
    for name in theirs {
        headers.remove(name);
    }
    let user = if caller.tags.is_empty() { &caller.login } else { &caller.device };
    // With no user, the request would run with the proxy's own rights.
    if user.trim().is_empty() {
        return Err("it has no name".into());
    }
    headers.insert("impersonate-user", HeaderValue::from_bytes(user.as_bytes())?);
    let granted = caller
        .grants
        .iter()
        .filter_map(|grant| grant["impersonate"]["groups"].as_array())
        .flatten()
        .filter_map(|group| group.as_str());
    for group in caller.tags.iter().map(String::as_str).chain(granted).collect::<BTreeSet<_>>() {
        headers.append("impersonate-group", HeaderValue::from_bytes(group.as_bytes())?);
    }
    Ok(())
}

/// An error response in the format that kubectl prints.
fn refusal(status: StatusCode, message: &str) -> Response<Body> {
    let body =
        json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": status.as_u16(), "message": message});
    let mut response = Response::new(Body::from(body.to_string()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_with_no_name_or_a_broken_one_is_refused() {
        for login in ["", " ", "a\r\nImpersonate-Group: system:masters"] {
            assert!(impersonate(&mut HeaderMap::new(), &Caller { login: login.into(), ..Caller::default() }).is_err());
        }
    }
}
