//! The syntax of a ConfigMap's line, `<host>.<port>: <namespace>/<service>:<port>[::<option>]`.

use super::near_miss::resembles;
use crate::model::{Fault, Hostname, Protocol, ProxyProtocol, Target, parse_port, quote};

pub fn parse_key(key: &str, shared_host: &Hostname) -> Result<(Hostname, u16), String> {
    let (host, port) = key.rsplit_once('.').map_or((None, key), |(host, port)| (Some(host), port));
    if port.is_empty() || port.bytes().any(|byte| byte.is_ascii_alphabetic()) {
        return Err("the key has no port; write <host>.<port>, as in db.5432".to_owned());
    }
    Ok((host.map_or_else(|| Ok(shared_host.clone()), str::parse)?, parse_port(port)?))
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
    protocol: Protocol,
}

impl<'a> LineValue<'a> {
    pub fn split(value: &'a str, protocol: Protocol) -> Self {
        let (target, options) =
            value.match_indices(':').nth(1).map_or((value, ""), |(at, _)| (&value[..at], &value[at + 1..]));
        let (accept, option) = options.split_once(':').unwrap_or((options, ""));
        Self { whole: value.trim(), target, accept: accept.trim(), option: option.trim(), protocol }
    }

    pub fn target(&self, namespace: &str) -> Result<Target, Fault> {
        let target = Target::parse(self.target, namespace)
            .map_err(|cause| Fault::invalid(format!("{} {cause}", quote(self.whole))))?;
        if self.read(self.accept).is_some_and(|options| options.proxy_protocol.is_some()) {
            return Err(Fault::invalid(
                ":PROXY would accept a PROXY header from clients, who could forge their address with it; \
                 remove it, or write ::PROXY to send one to the backend"
                    .to_owned(),
            ));
        }
        Ok(target)
    }

    /// A near miss of a TLS or HTTP option is an error. As plain TCP, the route would let forged headers through.
    pub fn options(&self) -> Result<LineOptions<'a>, Fault> {
        let options = self.read(self.option);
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
            _ if self.protocol != Protocol::Tcp => return None,
            "proxy" | "proxyv1" => LineOptions { proxy_protocol: Some(ProxyProtocol::V1), ..none },
            "proxyv2" => LineOptions { proxy_protocol: Some(ProxyProtocol::V2), ..none },
            "https" => LineOptions { tls: true, http: true, ..none },
            "http" => LineOptions { http: true, ..none },
            "tls" => LineOptions { tls: true, ..none },
            _ => return None,
        })
    }
}
