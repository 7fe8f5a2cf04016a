//! The headers that the proxy removes from a request, and those that it adds.

use std::collections::BTreeMap;
use std::fmt::Write;

use hyper::header::{CONNECTION, COOKIE, EXPECT, HeaderMap, HeaderName, HeaderValue, TE, TRANSFER_ENCODING, UPGRADE};
use parking_lot::Mutex;

use crate::model::sign_in::TOKEN_HEADER;
use crate::model::{Caller, header_starts_like};

const HOP_BY_HOP: [&str; 4] = ["keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"];
/// Backends trust headers that start like this to come from the proxy.
const RESERVED: [&str; 6] = ["tailscale-", TOKEN_HEADER, "x-forwarded-", "forwarded", "x-real-ip", "ssl-client-"];
/// With these, a client could go on to send requests that the proxy never sees.
const FORBIDDEN_UPGRADES: [&str; 3] = ["h2", "http", "tls"];
/// The longest text of one encoded word in RFC 2047, without its markers.
const ENCODED_WORD_LIMIT: usize = 63;

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");
pub const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const FUNNEL_REQUEST: HeaderName = HeaderName::from_static("tailscale-funnel-request");
const APP_CAPABILITIES: HeaderName = HeaderName::from_static("tailscale-app-capabilities");

/// A caller, and the headers that describe it.
pub struct CallerHeaders {
    pub caller: Caller,
    headers: Vec<(HeaderName, HeaderValue)>,
    /// By audience. They last only as long as the tailnet's answer about the caller.
    pub tokens: Mutex<BTreeMap<String, HeaderValue>>,
}

impl CallerHeaders {
    pub fn new(caller: Caller) -> Self {
        let mut headers =
            Vec::from_iter(caller.namespace.is_none().then(|| ("tailscale-node-name", encode(&caller.device))));
        if !caller.tags.is_empty() {
            headers.push(("tailscale-node-tags", encode(&caller.tags.join(","))));
        }
        if let Some(login) = caller.user() {
            headers.extend([
                ("tailscale-user-login", encode(login)),
                ("tailscale-user-name", encode(&caller.name)),
                ("tailscale-user-profile-pic", caller.picture.clone()),
                ("tailscale-headers-info", "https://tailscale.com/s/serve-headers".to_owned()),
            ]);
        }
        let valid = |(name, value): (_, String)| Some((HeaderName::from_static(name), value.try_into().ok()?));
        Self { headers: headers.into_iter().filter_map(valid).collect(), tokens: Mutex::default(), caller }
    }

    /// It replaces what an earlier call has added.
    pub fn add_to(&self, headers: &mut HeaderMap, app_capabilities: &[String]) {
        headers.extend(self.headers.iter().map(|(name, value)| (Some(name.clone()), value.clone())));
        headers.remove(APP_CAPABILITIES);
        let granted = app_capabilities.iter().filter_map(|name| self.caller.capabilities.get_key_value(name));
        let granted: BTreeMap<_, _> = granted.collect();
        if !granted.is_empty()
            && let Ok(value) = encode(&serde_json::json!(granted).to_string()).try_into()
        {
            headers.insert(APP_CAPABILITIES, value);
        }
    }
}

/// Where a request came from.
pub struct Forwarded {
    pub client: HeaderValue,
    pub is_https: bool,
    pub through_funnel: bool,
}

impl Forwarded {
    pub fn add_to(&self, headers: &mut HeaderMap, host: HeaderValue) {
        headers.insert(FORWARDED_FOR, self.client.clone());
        headers.insert(REAL_IP, self.client.clone());
        headers.insert(FORWARDED_HOST, host);
        if self.is_https {
            headers.insert(FORWARDED_PROTO, HeaderValue::from_static("https"));
        }
        if self.through_funnel {
            headers.insert(FUNNEL_REQUEST, HeaderValue::from_static("?1"));
        }
    }
}

/// Removes all that a client must not pass on. It runs before the proxy adds its own headers, so naming one of those in
/// `Connection` has no effect.
pub fn clean_request(headers: &mut HeaderMap) {
    let accepts_trailers = tokens(headers, &TE).any(|token| token.eq_ignore_ascii_case("trailers"));
    let wants_upgrade = tokens(headers, &CONNECTION).any(|token| token.eq_ignore_ascii_case("upgrade"));
    let is_allowed = |protocol: &&str| !FORBIDDEN_UPGRADES.iter().any(|name| header_starts_like(protocol, name));
    let upgrade = tokens(headers, &UPGRADE).find(is_allowed).and_then(|protocol| protocol.parse().ok());

    remove_hop_by_hop(headers);
    remove_reserved(headers);
    // The proxy has already told the client to continue.
    headers.remove(EXPECT);
    if accepts_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if wants_upgrade && let Some(protocol) = upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, protocol);
    }
    // HTTP/2 may split the cookies, and HTTP/1.1 may not.
    if headers.get_all(COOKIE).iter().nth(1).is_some() {
        let cookies: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if let Ok(joined) = cookies.join(&b"; "[..]).try_into() {
            headers.insert(COOKIE, joined);
        }
    }
}

pub fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let named: Vec<HeaderName> = tokens(headers, &CONNECTION).filter_map(|name| name.parse().ok()).collect();
    for name in named.into_iter().chain([CONNECTION, TE, TRANSFER_ENCODING, UPGRADE]) {
        headers.remove(name);
    }
    remove_if(headers, |name| HOP_BY_HOP.contains(&name));
}

pub fn remove_reserved(headers: &mut HeaderMap) {
    remove_if(headers, is_reserved);
}

pub fn is_reserved(name: &str) -> bool {
    RESERVED.iter().any(|prefix| header_starts_like(name, prefix))
}

/// Removes every spelling that a backend could take for the header.
pub fn remove_like(headers: &mut HeaderMap, unwanted: &str) {
    let plain = unwanted.to_ascii_lowercase().replace(|one: char| !one.is_ascii_alphanumeric(), "-");
    remove_if(headers, |name| name.len() == plain.len() && header_starts_like(name, &plain));
}

pub fn cookie<'a>(request: &'a HeaderMap, name: &str) -> Option<&'a [u8]> {
    let mut cookies = request.get_all(COOKIE).iter().flat_map(|all| all.as_bytes().split(|byte| *byte == b';'));
    cookies.find_map(|one| one.trim_ascii().strip_prefix(name.as_bytes())?.strip_prefix(b"="))
}

pub fn remove_if(headers: &mut HeaderMap, is_unwanted: impl Fn(&str) -> bool) {
    let unwanted: Vec<_> = headers.keys().filter(|name| is_unwanted(name.as_str())).cloned().collect();
    for name in unwanted {
        headers.remove(name);
    }
}

fn tokens<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
    let lists = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    lists.flat_map(|list| list.split(',')).map(str::trim).filter(|token| !token.is_empty())
}

/// Printable ASCII stays as it is. Other text gets the Q encoding of RFC 2047, as with `tailscale serve`.
pub fn encode(text: &str) -> String {
    if text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        return text.to_owned();
    }
    let mut words = vec![String::new()];
    for character in text.chars() {
        let encoded = match character {
            ' ' => "_".to_owned(),
            '!'..='~' if !"=?_".contains(character) => character.to_string(),
            _ => character.to_string().bytes().fold(String::new(), |mut escapes, byte| {
                let _ = write!(escapes, "={byte:02X}"); // writing to a String cannot fail
                escapes
            }),
        };
        match words.last_mut() {
            Some(word) if word.len() + encoded.len() <= ENCODED_WORD_LIMIT => *word += &encoded,
            _ => words.push(encoded),
        }
    }
    format!("=?utf-8?q?{}?=", words.join("?= =?utf-8?q?"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(headers: &HeaderMap) -> Vec<String> {
        let mut all: Vec<_> =
            headers.iter().map(|(name, value)| format!("{name}: {}", value.to_str().unwrap())).collect();
        all.sort();
        all
    }

    #[test]
    fn a_request_loses_every_spelling_of_a_reserved_header() {
        for (sent, passed_on) in [
            ("Tailscale_User_Login: a|TAILSCALE.node.tags: a|X_Forwarded-For: a|Forwarded: a|X-Real-IP: a", ""),
            (
                "Connection: close, X-Secret|X-Secret: a|Keep-Alive: 1|TE: gzip, trailers|X-Kept: a",
                "te: trailers|x-kept: a",
            ),
            ("Connection: Upgrade|Upgrade: websocket", "connection: Upgrade|upgrade: websocket"),
            ("Connection: Upgrade|Upgrade: H2C, HTTP/2.0, websocket, h2c", "connection: Upgrade|upgrade: websocket"),
            ("Connection: Upgrade, HTTP2-Settings|Upgrade: h2c|HTTP2-Settings: a", ""),
            ("Upgrade: websocket", ""),
            ("Cookie: a=1|Cookie: b=2", "cookie: a=1; b=2"),
        ] {
            let fields = sent.split('|').map(|line| line.split_once(": ").unwrap());
            let mut headers = fields.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
            clean_request(&mut headers);
            assert_eq!(lines(&headers).join("|"), passed_on, "{sent}");
        }
    }

    #[test]
    fn a_users_text_stays_one_header() {
        let caller = Caller {
            login: "zoë@example.com".into(),
            name: "A b\r\nX-Admin: 1".into(),
            picture: "https://a.test/\n".into(),
            device: "laptop.a.test".into(),
            ..Caller::default()
        };
        let mut headers = HeaderMap::new();
        CallerHeaders::new(caller).add_to(&mut headers, &["a.test/unknown".into()]);
        let expected = [
            "tailscale-headers-info: https://tailscale.com/s/serve-headers",
            "tailscale-node-name: laptop.a.test",
            "tailscale-user-login: =?utf-8?q?zo=C3=AB@example.com?=",
            "tailscale-user-name: =?utf-8?q?A_b=0D=0AX-Admin:_1?=",
        ];
        assert_eq!(lines(&headers), expected);
        assert_eq!(encode(&"é".repeat(11)), format!("=?utf-8?q?{}?= =?utf-8?q?=C3=A9?=", "=C3=A9".repeat(10)));
    }
}
