//! An API server host's certificate: from a mounted Secret, or else the tailnet's.

use std::error::Error;
use std::time::Duration;

use tokio::fs::read_to_string;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::Replica;
use crate::crd::{Login, ProxyReport};
use crate::model::shorten;
use crate::proxy::engine::DeviceId;
use crate::proxy::forward::api_server::ApiServer;
use crate::runtime::Backoff;

/// Reloading picks up a renewed Secret, and makes Tailscale renew its own certificate in time.
const REFRESH: Duration = Duration::from_mins(1);

/// Keeps the server's certificate current. After a failure it keeps the last good one.
pub async fn keep(replica: &Replica, server: &ApiServer, device: DeviceId, report: &watch::Sender<ProxyReport>) {
    let set_problem = |problem: Option<String>| {
        let problem = if server.has_certificate() { None } else { problem };
        report.send_if_modified(|report| {
            std::mem::replace(&mut report.certificate_problem, problem) != report.certificate_problem
        });
    };
    set_problem(Some("the certificate is being fetched".to_owned()));
    // The back-off is slow, because a certificate authority limits failed orders.
    let mut backoff = Backoff::new(Duration::from_secs(10), Duration::from_mins(15));
    loop {
        let _ = report.subscribe().wait_for(|report| report.login == Login::Running).await;
        match load(replica, device).await.map_err(|error| shorten(&error.to_string(), 500)) {
            Ok(config) => {
                server.set_certificate(config);
                set_problem(None);
                backoff.reset();
                sleep(REFRESH).await;
            }
            Err(error) => {
                tracing::warn!(error, "loading the certificate");
                set_problem(Some(format!(
                    "{error}; enable HTTPS on the tailnet, or name a good TLS Secret in kubeAPIServer.certificateSecret"
                )));
                backoff.wait().await;
            }
        }
    }
}

async fn load(replica: &Replica, device: DeviceId) -> Result<ServerConfig, Box<dyn Error + Send + Sync>> {
    let (chain, key) = if let Some(directory) = &replica.settings.certificate_dir {
        (read_to_string(directory.join("tls.crt")).await?, read_to_string(directory.join("tls.key")).await?)
    } else {
        replica.requests.certificate(device).await.map(|certificate| (certificate.chain, certificate.key))?
    };
    // The parser's own errors quote the line that it stopped at.
    let chain = CertificateDer::pem_slice_iter(chain.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|_| "the certificate is not PEM")?;
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| "the certificate's key is not PEM")?;
    let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    Ok(builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(chain, key)?)
}
