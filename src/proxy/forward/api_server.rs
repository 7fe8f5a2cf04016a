//! The Kubernetes API server, as the backend of an HTTPS route.

pub mod grants;
pub mod recording;
mod session;

use std::collections::BTreeSet;
use std::sync::Arc;

use hyper::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::{Authority, PathAndQuery};
use hyper::{Response, StatusCode};
use kube::Config;
use kube::config::AuthInfo;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use secrecy::ExposeSecret;
use serde_json::json;
use tokio::net::TcpStream;
use tokio::time::{Duration, timeout};

use super::backend_tls::{self, TlsClient};
use super::pool::{BackendBody, BackendRequest, Failure, HttpSocket, Pool, RequestBody};
use crate::model::{AppProtocol, Caller};
use crate::proxy::engine::Requests;

const DIAL_TIMEOUT: Duration = Duration::from_secs(15);

pub struct ApiServer {
    /// It adds no credentials by itself.
    pool: Arc<Pool>,
    address: (String, u16),
    tls: Option<TlsClient>,
    authority: Authority,
    /// The path of the server's URL, without a slash at its end.
    base: String,
    account: AuthInfo,
    pub requests: Requests,
}

impl ApiServer {
    pub fn new(config: &Config, requests: Requests) -> Result<Self, Failure> {
        let url = &config.cluster_url;
        let authority = url.authority().ok_or("the API server's URL has no host")?.clone();
        let (host, is_https) = (authority.host().trim_matches(['[', ']']).to_owned(), url.scheme_str() != Some("http"));
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(config.root_cert.iter().flatten().map(|der| der.as_slice().into()));
        let tls = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        let tls = tls.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
        let tls = is_https.then_some(TlsClient { config: Arc::new(tls), name: ServerName::try_from(host.clone())? });
        let address = (host, authority.port_u16().unwrap_or(if is_https { 443 } else { 80 }));
        let (base, account) = (url.path().trim_end_matches('/').to_owned(), config.auth_info.clone());
        Ok(Self { pool: Arc::default(), address, tls, authority, base, account, requests })
    }

    /// Replaces the caller's own credentials with the proxy's token and its tailnet identity.
    pub async fn impersonate(
        &self,
        headers: &mut HeaderMap,
        caller: &Caller,
        groups: &BTreeSet<String>,
    ) -> Result<(), Failure> {
        set_user(headers, caller, groups)?;
        let token = match (&self.account.token_file, &self.account.token) {
            // Read the token for each request, because the kubelet rotates it.
            (Some(file), _) => tokio::fs::read_to_string(file).await?,
            (None, token) => token.as_ref().ok_or("the pod has no token")?.expose_secret().to_owned(),
        };
        headers.insert(AUTHORIZATION, format!("Bearer {}", token.trim()).try_into()?);
        Ok(())
    }

    pub async fn send(&self, mut head: Parts, body: RequestBody) -> Result<Response<BackendBody>, Failure> {
        head.uri =
            format!("{}{}", self.base, head.uri.path_and_query().map_or("/", PathAndQuery::as_str)).try_into()?;
        let request = BackendRequest::new(head, &self.authority, body, AppProtocol::Http, self.tls.is_some())?;
        let open = || async {
            let socket = timeout(DIAL_TIMEOUT, TcpStream::connect(&self.address)).await??;
            backend_tls::open(HttpSocket::new(socket, false)?, self.tls.as_ref(), request.is_http2).await
        };
        Ok(self.pool.send(&request, open).await?)
    }
}

fn set_user(headers: &mut HeaderMap, caller: &Caller, groups: &BTreeSet<String>) -> Result<(), Failure> {
    let user = if caller.tags.is_empty() { &caller.login } else { &caller.device };
    // With no user, the request would run with the proxy's own rights.
    if user.trim().is_empty() {
        return Err("it has no name".into());
    }
    headers.insert("impersonate-user", HeaderValue::from_bytes(user.as_bytes())?);
    for group in groups {
        headers.append("impersonate-group", HeaderValue::from_bytes(group.as_bytes())?);
    }
    Ok(())
}

/// An error in the format that kubectl prints.
pub fn status_object(status: StatusCode, message: &str) -> String {
    json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": status.as_u16(), "message": message})
        .to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_with_no_name_or_a_broken_one_is_refused() {
        for login in ["", " ", "a\r\nImpersonate-Group: system:masters"] {
            assert!(
                set_user(&mut HeaderMap::new(), &Caller { login: login.into(), ..Caller::default() }, &BTreeSet::new())
                    .is_err()
            );
        }
    }
}
