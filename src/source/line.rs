//! The syntax of a ConfigMap's line, `<host>.<port>: <namespace>/<service>:<port>[::<option>]`.

use super::near_miss::resembles;
use crate::model::{Fault, Hostname, Listener, Protocol, ProxyProtocol, ServicePort, Target, parse_port, quote};

pub fn parse_key(key: &str, shared_host: &Hostname, protocol: Protocol) -> Result<(Hostname, Listener), String> {
    let (host, port) = key.rsplit_once('.').map_or((None, key), |(host, port)| (Some(host), port));
    let is_all = host.is_some() && port.trim().eq_ignore_ascii_case("all");
    if !is_all && (port.is_empty() || port.bytes().any(|byte| byte.is_ascii_alphabetic())) {
        return Err("the key has no port; write <host>.<port>, as in db.5432".to_owned());
    }
    let host = host.map_or_else(|| Ok(shared_host.clone()), str::parse)?;
    if is_all || port.trim_start_matches('-').contains('-') {
        return Ok((host, Listener::for_range(port.parse()?, protocol)));
    }
    Ok((host, Listener::new(parse_port(port)?, protocol)))
}

/// What follows the target.
#[derive(Default)]
pub struct LineOptions<'a> {
    pub proxy_protocol: Option<ProxyProtocol>,
    pub tls: bool,
    pub http: bool,
    /// The whole value, if it has an unknown word. ingress-nginx ignores such words, so the route must still work.
    pub ignored: Option<&'a str>,
}

/// `<target>[:<option for clients>[:<option>]]`, as in ingress-nginx.
pub struct LineValue<'a> {
    whole: &'a str,
    target: &'a str,
    accept: &'a str,
    option: &'a str,
    listener: Listener,
}

impl<'a> LineValue<'a> {
    pub fn split(value: &'a str, listener: Listener) -> Self {
        // A range's target has no port, so its options follow the first colon.
        let has_port = !listener.is_range() || value.split(':').nth(1).is_some_and(|port| !port.trim().is_empty());
        let mut colons = value.match_indices(':').map(|(at, _)| at);
        let (target, options) = colons.nth(has_port.into()).map_or((value, ""), |at| (&value[..at], &value[at + 1..]));
        let (accept, option) = options.split_once(':').unwrap_or((options, ""));
        Self { whole: value.trim(), target, accept: accept.trim(), option: option.trim(), listener }
    }

    pub fn target(&self, namespace: &str) -> Result<Target, Fault> {
        let target =
            if self.listener.is_range() { self.pods(namespace) } else { Target::parse(self.target, namespace) };
        let target = target.map_err(|cause| Fault::invalid(format!("{} {cause}", quote(self.whole))))?;
        if self.read(self.accept).is_some_and(|options| options.proxy_protocol.is_some()) {
            return Err(Fault::invalid(
                ":PROXY would accept a PROXY header from clients, who could forge their address with it; \
                 remove it, or write ::PROXY to send one to the backend"
                    .to_owned(),
            ));
        }
        Ok(target)
    }

    fn pods(&self, namespace: &str) -> Result<Target, String> {
        if self.target.contains(':') {
            return Err(
                "has a port, but a range dials the port that the client used; write only the Service".to_owned()
            );
        }
        let target = Target::parse(&format!("{}:{}", self.target, self.listener.port), namespace)?;
        Ok(Target { port: ServicePort::Range(self.listener.span()), ..target })
    }

    /// A near miss of a TLS or HTTP option is an error. As plain TCP, the route would let forged headers through.
    pub fn options(&self) -> Result<LineOptions<'a>, Fault> {
        let options = self.read(self.option);
        if self.listener.is_range() && options.as_ref().is_some_and(|options| options.tls || options.http) {
            let advice = "a range passes its bytes on as they are; give the HTTP or TLS port a line of its own";
            return Err(Fault::invalid(advice.to_owned()));
        }
        let unknown = [Some(self.accept), options.is_none().then_some(self.option)];
        let mut unknown = unknown.into_iter().flatten().filter(|word| !word.is_empty());
        let is_near_miss =
            |word: &&str| ["https", "http", "tls", "ssl", "h2", "grpc"].iter().any(|meant| resembles(word, meant));
        if unknown.clone().any(|word| is_near_miss(&word)) {
            return Err(Fault::invalid(format!(
                "{} has an unknown option; after a TCP port, write exactly one of ::HTTPS, ::HTTP and ::TLS",
                quote(self.whole)
            )));
        }
        Ok(LineOptions { ignored: unknown.next().map(|_| self.whole), ..options.unwrap_or_default() })
    }

    fn read(&self, word: &str) -> Option<LineOptions<'a>> {
        let none = LineOptions::default();
        Some(match word.to_ascii_lowercase().as_str() {
            _ if self.listener.protocol != Protocol::Tcp => return None,
            "proxy" | "proxyv1" => LineOptions { proxy_protocol: Some(ProxyProtocol::V1), ..none },
            "proxyv2" => LineOptions { proxy_protocol: Some(ProxyProtocol::V2), ..none },
            "https" => LineOptions { tls: true, http: true, ..none },
            "http" => LineOptions { http: true, ..none },
            "tls" => LineOptions { tls: true, ..none },
            _ => return None,
        })
    }
}
