//! A group's DNS host. It answers for the names of the tailnet's hosts, and passes the rest of its domains to the pod's
//! resolver. It refuses all other names.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures::{SinkExt, StreamExt, TryStreamExt};
use hickory_proto::op::{Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};
use hyper::body::Bytes;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixDatagram, UnixStream};
use tokio::time::timeout;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::dial::connected_udp;
use crate::crd::dns_name::{domain_of, host_for};
use crate::crd::{TailnetHost, TailnetHostSpec};
use crate::model::Protocol;
use crate::plan::status::route::report_with_addresses;

const TTL_SECONDS: u32 = 30;
const UPSTREAM_TIMEOUT: Duration = Duration::from_secs(2);
/// A session or a connection without a query ends after this time.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_DATAGRAM_SIZE: usize = 4096;

/// The types that could lead a client elsewhere. Others, such as MX and TXT, keep their records.
const OWN_TYPES: [RecordType; 6] =
    [RecordType::A, RecordType::AAAA, RecordType::CNAME, RecordType::HTTPS, RecordType::SVCB, RecordType::ANY];

#[derive(Debug)]
enum Verdict {
    Answer(Message),
    /// `exists` is set for a name of a host, of which the upstream may know nothing.
    Forward {
        query: Message,
        exists: bool,
    },
}

pub struct NameServer<F> {
    /// The TailnetHost's name.
    pub host: String,
    pub all_hosts: F,
}

impl<F: Fn() -> Arc<[Arc<TailnetHost>]>> NameServer<F> {
    pub async fn serve_udp(&self, socket: UnixDatagram) -> io::Result<()> {
        loop {
            // An idle session holds no buffer.
            let Ok(readable) = timeout(IDLE_TIMEOUT, socket.readable()).await else { return Ok(()) };
            let mut query = Vec::with_capacity(MAX_DATAGRAM_SIZE);
            if readable.and_then(|()| socket.try_recv_buf(&mut query)).is_ok()
                && let Some(reply) = self.reply(&query, Protocol::Udp).await
            {
                socket.send(&reply).await?;
            }
        }
    }

    pub async fn serve_tcp(&self, socket: UnixStream) -> io::Result<()> {
        let mut messages = framed(socket);
        while let Ok(Ok(Some(query))) = timeout(IDLE_TIMEOUT, messages.try_next()).await
            && let Some(reply) = self.reply(&query, Protocol::Tcp).await
        {
            timeout(IDLE_TIMEOUT, messages.send(Bytes::from(reply))).await??;
        }
        Ok(())
    }

    /// None for what is not a query.
    async fn reply(&self, bytes: &[u8], protocol: Protocol) -> Option<Vec<u8>> {
        let query = Message::from_vec(bytes).ok().filter(|query| query.message_type() == MessageType::Query)?;
        let hosts = (self.all_hosts)();
        let own = hosts.iter().find(|host| host.metadata.name.as_ref() == Some(&self.host))?;
        let (query, exists) = match decide(query, &own.spec, &hosts) {
            Verdict::Answer(answer) => return answer.to_vec().ok(),
            Verdict::Forward { query, exists } => (query, exists),
        };
        match forward(&query, protocol).await {
            Some((reply, _)) if exists && reply.response_code() != ResponseCode::NoError => {
                reply_to(&query, ResponseCode::NoError).to_vec().ok()
            }
            Some((_, bytes)) => Some(bytes),
            None => reply_to(&query, ResponseCode::ServFail).to_vec().ok(),
        }
    }
}

fn framed<S: AsyncRead + AsyncWrite>(stream: S) -> Framed<S, LengthDelimitedCodec> {
    LengthDelimitedCodec::builder().length_field_type::<u16>().new_framed(stream)
}

fn reply_to(query: &Message, code: ResponseCode) -> Message {
    let mut reply = Message::error_msg(query.id(), query.op_code(), code);
    reply.set_recursion_desired(query.recursion_desired()).set_recursion_available(true);
    reply.add_queries(query.queries().iter().take(1).cloned());
    reply
}

fn decide(query: Message, server: &TailnetHostSpec, hosts: &[Arc<TailnetHost>]) -> Verdict {
    let ([question], OpCode::Query) = (query.queries(), query.op_code()) else {
        return Verdict::Answer(reply_to(&query, ResponseCode::NotImp));
    };
    let (name, kind) = (question.name().to_ascii().to_ascii_lowercase(), question.query_type());
    let name = name.trim_end_matches('.');
    // A dot inside a label would pass for the start of the domain.
    let is_plain = !name.contains('\\') && question.query_class() == DNSClass::IN;
    if !is_plain || domain_of(name, &server.domains).is_none() || matches!(kind, RecordType::AXFR | RecordType::IXFR) {
        return Verdict::Answer(reply_to(&query, ResponseCode::Refused));
    }
    let host = host_for(name, hosts.iter().filter(|host| host.spec.control_server == server.control_server));
    let addresses = host.and_then(|host| report_with_addresses(host)).map(|report| &report.addresses);
    let Some(addresses) = addresses.filter(|_| OWN_TYPES.contains(&kind)) else {
        return Verdict::Forward { exists: addresses.is_some(), query };
    };
    let data = addresses.iter().filter_map(|address| address.parse::<IpAddr>().ok()).map(RData::from);
    let data = data.filter(|data| kind == RecordType::ANY || data.record_type() == kind).take(4);
    let mut reply = reply_to(&query, ResponseCode::NoError);
    reply
        .set_authoritative(true)
        .add_answers(data.map(|data| Record::from_rdata(question.name().clone(), TTL_SECONDS, data)));
    Verdict::Answer(reply)
}

/// Asks the pod's resolvers in turn, and returns the first reply with its bytes.
async fn forward(query: &Message, protocol: Protocol) -> Option<(Message, Vec<u8>)> {
    let config = resolv_conf::Config::parse(tokio::fs::read("/etc/resolv.conf").await.ok()?).ok()?;
    let bytes = query.to_vec().ok()?;
    for server in &config.nameservers {
        let reply = timeout(UPSTREAM_TIMEOUT, ask(SocketAddr::new(server.into(), 53), bytes.clone(), protocol)).await;
        if let Ok(Ok(bytes)) = reply
            && let Some(reply) = Message::from_vec(&bytes).ok().filter(|reply| reply.id() == query.id())
        {
            return Some((reply, bytes));
        }
    }
    None
}

async fn ask(server: SocketAddr, query: Vec<u8>, protocol: Protocol) -> io::Result<Vec<u8>> {
    if protocol == Protocol::Tcp {
        let mut messages = framed(TcpStream::connect(server).await?);
        messages.send(Bytes::from(query)).await?;
        return Ok(messages.next().await.ok_or(io::ErrorKind::UnexpectedEof)??.into());
    }
    let (socket, mut reply) = (connected_udp(server).await?, Vec::with_capacity(MAX_DATAGRAM_SIZE));
    socket.send(&query).await?;
    socket.recv_buf(&mut reply).await?;
    Ok(reply)
}

#[cfg(test)]
mod tests {
    use hickory_proto::op::Query;
    use hickory_proto::rr::Name;
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn own_names_are_answered_the_domain_is_passed_on_and_the_rest_is_refused() {
        let host = |name: &str, address: &str| {
            let names = json!([{"name": name, "namespace": "a"}]);
            let spec = json!({"hostname": "h", "group": "g", "tags": [], "owner": "a", "dnsNames": names, "domains": ["corp.test"]});
            let ready = json!({"type": "Ready", "status": "True", "reason": "Serving", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
            let status =
                json!({"proxy": {"login": "Running", "addresses": [address, "fd7a::1"]}, "conditions": [ready]});
            Arc::new(
                from_value::<TailnetHost>(json!({"metadata": {"name": name}, "spec": spec, "status": status})).unwrap(),
            )
        };
        let hosts = [host("*.team.corp.test", "100.64.0.1"), host("api.team.corp.test", "100.64.0.2")];
        let ask = |name: &str, kind| {
            let mut query = Message::new();
            query.add_query(Query::query(Name::from_ascii(name).unwrap(), kind));
            match decide(query, &hosts[0].spec, &hosts) {
                Verdict::Answer(reply) => {
                    let data: Vec<_> = reply.answers().iter().map(|record| record.data().to_string()).collect();
                    format!("{:?} {}", reply.response_code(), data.join(" "))
                }
                Verdict::Forward { exists, .. } => format!("forward {exists}"),
            }
        };
        assert_eq!(ask("API.Team.corp.test.", RecordType::A), "NoError 100.64.0.2");
        assert_eq!(ask("x.y.team.corp.test.", RecordType::A), "NoError 100.64.0.1");
        assert_eq!(ask("api.team.corp.test.", RecordType::AAAA), "NoError fd7a::1");
        assert_eq!(ask("api.team.corp.test.", RecordType::HTTPS), "NoError ");
        assert_eq!(ask("api.team.corp.test.", RecordType::TXT), "forward true");
        assert_eq!(ask("mail.corp.test.", RecordType::A), "forward false");
        for (name, kind) in
            [("notcorp.test.", RecordType::A), ("a\\.corp.test.", RecordType::A), ("corp.test.", RecordType::AXFR)]
        {
            assert_eq!(ask(name, kind), "Refused ");
        }
    }
}
