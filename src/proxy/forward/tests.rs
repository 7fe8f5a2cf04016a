//! Whole requests in memory: manifests are planned, stored, loaded and served, with no cluster and no tailnet. Only the
//! backends use sockets, on loopback.

mod backends;
mod checks;
mod client_certificates;
mod connections;
mod domains;
mod filters;
mod guards;
mod manifests;
mod nginx;
mod patterns;
mod property;
mod requests;
mod sign_in;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame, Incoming};
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::client::ResolvesClientCert;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
use tokio::net::TcpListener;
use tokio_rustls::TlsConnector;

use self::manifests::*;
use super::accept::Traffic;
use super::access::ClientConnection;
use super::backend_tls::{Socket, TlsClient};
use super::callers::WhoIs;
use super::certificates::Served;
use super::host_traffic::HostTraffic;
use crate::crd::certificate::Certificate;
use crate::crd::certificate::tests::pem;
use crate::inspect::fixtures;
use crate::model::{AppProtocol, Backend, Caller, Endpoints, Listener, Protocol, Reason};
use crate::plan::routes::Plan;
use crate::proxy::engine::NewConnection;
use crate::proxy::settings::Limits;

/// Only `Admin` has the tag that the tests' allow lists name.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Who {
    Admin,
    Member,
    Internet,
}

struct Directory;

#[async_trait]
impl WhoIs for Directory {
    async fn who_is(&self, new: &NewConnection) -> io::Result<Caller> {
        let tags = Vec::from_iter((new.client == Who::Admin.address()).then(|| "tag:admin".to_owned()));
        let capabilities = [("example.com/cap/a".to_owned(), None), ("example.com/cap/b".to_owned(), None)].into();
        let addresses = vec![new.client.ip(), "fd7a:115c:a1e0::1".parse().unwrap()];
        Ok(Caller {
            login: "ada@example.com".into(),
            device: "laptop".into(),
            tags,
            addresses,
            capabilities,
            ..Caller::default()
        })
    }
}

impl Who {
    fn address(self) -> SocketAddr {
        SocketAddr::from(([100, 64, 0, 1 + self as u8], 1000))
    }
}

/// The hosts of a cluster, whose MagicDNS names are `<host>.tail.test`.
struct Hosts {
    traffic: Arc<Traffic>,
    by_name: BTreeMap<String, Arc<HostTraffic>>,
    plan: Plan,
    /// By the Service's `namespace/name`.
    backends: BTreeMap<String, Vec<SocketAddr>>,
    /// `<Service> <target>` for each request that a backend has got.
    received: Arc<Mutex<Vec<String>>>,
}

struct Answer {
    status: u16,
    head: String,
    /// What the backend saw: its `name`, and the request's `target` and `headers`.
    seen: Value,
}

impl Hosts {
    /// Without backends or certificates, so it can decide but not serve.
    fn deciding() -> Self {
        let limits = Limits { per_host: 100, per_pod: 100, keepalive: Duration::from_mins(2), udp_idle: Duration::MAX };
        let (by_name, plan, backends, received) = Default::default();
        Self {
            traffic: Arc::new(Traffic::new(limits, Arc::new(Directory), None, None)),
            by_name,
            plan,
            backends,
            received,
        }
    }

    async fn serving(objects: &[Value]) -> Self {
        let mut hosts = Self::deciding();
        for name in SERVICES {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            hosts.backends.insert(name.to_owned(), vec![listener.local_addr().unwrap()]);
            tokio::spawn(run_backend(name, listener, Arc::clone(&hosts.received)));
        }
        hosts.apply(objects);
        hosts
    }

    /// Replaces all objects but the Services.
    fn apply(&mut self, objects: &[Value]) -> &mut Self {
        let all: Vec<_> = SERVICES.map(service).iter().chain(objects).map(Value::to_string).collect();
        self.plan = fixtures::plan_after(&all.join("\n---\n"), &self.plan.hosts);
        for stored in fixtures::stored(&self.plan.hosts) {
            let mut spec = stored.spec.clone();
            for (name, backend) in spec.routes.iter_mut().flat_map(|route| &mut route.backends) {
                let address = self.backends.get(&format!("{}/{}", name.target.namespace, name.target.service));
                if backend.endpoints != Endpoints::Unavailable {
                    let backend = Arc::make_mut(backend);
                    (backend.endpoints, backend.balancing) =
                        (Endpoints::from_addresses(address.cloned().unwrap_or_default()), None);
                }
            }
            let host = self.by_name.entry(spec.hostname.clone()).or_insert_with(|| {
                let (host, dns_name) = (HostTraffic::default(), format!("{}.tail.test", spec.hostname));
                if !self.backends.is_empty() {
                    let (chain, key) = pem(&[&dns_name], 2100);
                    let served = Served::new(Certificate::from_pem(chain.as_bytes(), key.as_bytes()).unwrap());
                    host.certificates.send_modify(|all| all.of_tailnet = served.ok());
                }
                host.dns_name.send_replace(dns_name);
                Arc::new(host)
            });
            self.traffic.set_routes(host, &spec.hostname, &spec);
        }
        self
    }

    fn client(&self, who: Who, host: &str, port: u16) -> Option<Arc<ClientConnection>> {
        let (host, protocol) = (self.by_name.get(host)?, Protocol::Tcp);
        let (client, dialed, funnel) = (who.address(), ([100, 64, 1, 1], port).into(), who == Who::Internet);
        let new = NewConnection { id: 1, device: 1, protocol, client, dialed, funnel, routed: false, ping: false };
        let changes = host.routes.get(Listener::new(port, protocol))?;
        Some(Arc::new(ClientConnection::new(new, Arc::clone(host), changes, Arc::new(Directory))))
    }

    async fn connect(&self, who: Who, host: &str, port: u16, server_name: &str) -> Box<dyn Socket> {
        self.serve(self.client(who, host, port).unwrap(), server_name).await
    }

    /// Port 443 gets a handshake for `server_name`.
    async fn serve(&self, client: Arc<ClientConnection>, server_name: &str) -> Box<dyn Socket> {
        self.serve_with(client, server_name, None).await
    }

    async fn serve_with(
        &self,
        client: Arc<ClientConnection>,
        server_name: &str,
        certificate: Option<Arc<dyn ResolvesClientCert>>,
    ) -> Box<dyn Socket> {
        let (port, traffic) = (client.new.dialed.port(), Arc::clone(&self.traffic));
        let (ours, theirs) = duplex(1 << 20);
        tokio::spawn(async move {
            tokio::select! {
                _ = traffic.terminate(&client, Box::new(theirs)) => {}
                () = client.lost_access(client.current_port().first_message()) => {}
            }
        });
        if port != 443 {
            return Box::new(ours);
        }
        let tls = TlsClient::for_backend(
            &Backend { app_protocol: AppProtocol::Https, ..Backend::default() },
            &<_>::default(),
        );
        let connector = TlsConnector::from(tls.unwrap().unwrap().presenting(certificate).config);
        Box::new(connector.connect(server_name.to_owned().try_into().unwrap(), ours).await.unwrap())
    }

    /// Sends a GET to `host` for a URL, with more header lines. A Funnel client's handshake is for the MagicDNS name.
    async fn get_with(&self, who: Who, host: &str, url: &str, headers: &str) -> Answer {
        let (scheme, rest) = url.split_once("://").unwrap();
        let (name, target) = rest.split_at(rest.find('/').unwrap());
        let server_name = if who == Who::Internet { format!("{host}.tail.test") } else { name.to_owned() };
        let connection = self.connect(who, host, if scheme == "https" { 443 } else { 80 }, &server_name).await;
        send(connection, &format!("GET {target} HTTP/1.1\r\nHost: {name}\r\nConnection: close\r\n{headers}\r\n")).await
    }

    async fn get(&self, who: Who, host: &str, url: &str) -> Answer {
        self.get_with(who, host, url, "").await
    }

    /// Each line is `<host> <URL> <status>`.
    async fn expect(&self, who: Who, lines: &[&str]) {
        for line in lines {
            let [host, url, status] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
            let found = self.get(who, host, url).await.status.to_string();
            assert_eq!(found, status, "{who:?} {line}: {:#?}", self.plan.problems);
        }
    }

    /// Whether an object is told about something.
    fn reports(&self, name: &str, reason: Reason) -> bool {
        let mut all = self.plan.problems.iter().chain(&self.plan.notes);
        all.any(|one| one.source.name == name && one.fault.reason == reason)
    }
}

impl Answer {
    fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    /// The values that the backend got.
    fn sent(&self, name: &str) -> Vec<&str> {
        let lines = self.seen["headers"].as_array().unwrap().iter().filter_map(Value::as_str);
        lines.filter_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).collect()
    }
}

async fn send(mut connection: Box<dyn Socket>, request: &str) -> Answer {
    connection.write_all(request.as_bytes()).await.unwrap();
    let mut reply = Vec::new();
    // A reply that is cut off ends with an error.
    let _ = connection.read_to_end(&mut reply).await;
    let reply = String::from_utf8(reply).unwrap();
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    let seen = body.lines().find_map(|line| serde_json::from_str(line).ok().filter(Value::is_object));
    Answer { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), seen: seen.unwrap_or_default() }
}

/// A path that ends in `/silent` gets no answer, and one that ends in `/endless` a body that never ends. One that starts
/// with `/verify` gets the status in the request's `X-Verdict`, and has what the backend saw in `X-Seen`.
async fn run_backend(name: &'static str, listener: TcpListener, received: Arc<Mutex<Vec<String>>>) {
    loop {
        let (socket, received) = (listener.accept().await.unwrap().0, Arc::clone(&received));
        let answer = service_fn(move |request: Request<Incoming>| {
            received.lock().push(format!("{name} {}", request.uri()));
            async move {
                let (head, body) = request.into_parts();
                let trailers = body.collect().await.ok().and_then(|body| body.trailers().cloned()).unwrap_or_default();
                if head.uri.path().ends_with("/silent") {
                    std::future::pending::<()>().await;
                }
                let fields = head.headers.iter().chain(&trailers);
                let mut fields: Vec<_> =
                    fields.map(|(name, value)| format!("{name}: {}", value.to_str().unwrap())).collect();
                fields.sort();
                let seen = json!({"name": name, "target": head.uri.to_string(), "headers": fields});
                let first = stream::iter([Ok::<_, Infallible>(Frame::data(Bytes::from(format!("{seen}\n"))))]);
                let rest = if head.uri.path().ends_with("/endless") {
                    stream::pending().boxed()
                } else {
                    stream::empty().boxed()
                };
                let mut reply = Response::builder();
                if head.uri.path().starts_with("/verify") {
                    reply = reply.status(head.headers.get("x-verdict").map_or(&b"401"[..], |it| it.as_bytes()));
                    reply = reply.header("x-seen", format!("{} {seen}", head.method)).header("set-cookie", "s=1");
                    reply = reply.header("www-authenticate", "Bearer").header("tailscale-user-login", "forged");
                }
                reply.body(StreamBody::new(first.chain(rest)))
            }
        });
        tokio::spawn(hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), answer));
    }
}
