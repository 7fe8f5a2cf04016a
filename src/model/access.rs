//! Who may use a route. The tailnet's access rules apply first.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Tags, parse_dns_name, parse_label, quote};

const MAX_ENTRIES: usize = 200;
const MAX_ENTRY_LENGTH: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Access {
    /// Empty for all clients, as in `loadBalancerSourceRanges`.
    pub source_ranges: Vec<IpNet>,
    pub audience: Audience,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Audience {
    Tailnet,
    /// The part of the tailnet that an allow list names.
    Only(#[serde(serialize_with = "<[_]>::serialize", deserialize_with = "read_list")] Arc<[Principal]>),
    /// The tailnet, and everyone else through Funnel.
    Internet,
}

/// One entry of an allow list.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Principal {
    User(String),
    /// Every user whose login ends with this domain.
    Domain(String),
    Tag(String),
    Capability(String),
    Addresses(IpNet),
    /// The pods of a namespace.
    Namespace(String),
}

/// What the tailnet knows about a client's device.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Caller {
    pub login: String,
    pub name: String,
    pub picture: String,
    /// The device's full DNS name.
    pub device: String,
    pub tags: Vec<String>,
    pub addresses: Vec<IpAddr>,
    /// The values of each capability that the tailnet's policy grants the device on this host.
    pub capabilities: BTreeMap<String, Option<Vec<serde_json::Value>>>,
    /// Set for a pod, of which nothing else is known.
    #[serde(skip)]
    pub namespace: Option<String>,
}

/// Where a connection comes from.
#[derive(Clone, Copy)]
pub struct Client {
    pub address: IpAddr,
    pub through_funnel: bool,
}

impl Access {
    pub fn is_restricted(&self) -> bool {
        self.audience.allow_list().is_some() || !self.source_ranges.is_empty()
    }

    /// `caller` is None if the look-up failed.
    pub fn allows(&self, client: Client, caller: Option<&Caller>) -> bool {
        // Every field is named, so that a new access rule cannot be left unchecked.
        let Self { source_ranges: _, audience } = self;
        audience.admits(client, caller) && self.is_in_range(client.address)
    }

    pub fn is_in_range(&self, address: IpAddr) -> bool {
        self.source_ranges.is_empty() || self.source_ranges.iter().any(|range| range.contains(&address))
    }

    /// Without the entries that `old` lacks. It takes no more room than `old`, and admits no more than `self`.
    pub fn without_additions_to(&self, old: &Self) -> Self {
        let kept: Vec<_> = self.source_ranges.iter().filter(|one| old.source_ranges.contains(one)).copied().collect();
        let has_lost_all = kept.is_empty() && !self.source_ranges.is_empty();
        let audience =
            if has_lost_all { Audience::nobody() } else { self.audience.without_additions_to(&old.audience) };
        Self { source_ranges: kept, audience }
    }
}

fn read_list<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Arc<[Principal]>, D::Error> {
    Vec::deserialize(deserializer).map(Arc::from)
}

impl From<Audience> for Access {
    fn from(audience: Audience) -> Self {
        Self { source_ranges: Vec::new(), audience }
    }
}

impl Audience {
    pub fn nobody() -> Self {
        Self::Only(Arc::default())
    }

    pub fn is_nobody(&self) -> bool {
        self.allow_list().is_some_and(<[_]>::is_empty)
    }

    /// An audience that could not be read admits nobody.
    pub fn or_nobody<E>(read: &Result<Self, E>) -> Self {
        read.as_ref().map_or_else(|_| Self::nobody(), Self::clone)
    }

    /// If there is one, `admits` can only succeed with a caller.
    pub fn allow_list(&self) -> Option<&[Principal]> {
        if let Self::Only(list) = self { Some(list) } else { None }
    }

    pub fn admits(&self, client: Client, caller: Option<&Caller>) -> bool {
        match self {
            Self::Internet => true,
            _ if client.through_funnel => false,
            Self::Tailnet => true,
            Self::Only(list) => caller.is_some_and(|caller| list.iter().any(|one| one.admits(client.address, caller))),
        }
    }

    /// As for `Access`.
    pub fn without_additions_to(&self, old: &Self) -> Self {
        let (Self::Only(list), old) = (self, old.allow_list().unwrap_or_default()) else { return self.clone() };
        Self::Only(list.iter().filter(|entry| old.contains(entry)).cloned().collect())
    }
}

impl Caller {
    /// A tagged device belongs to no user, whatever login the control server fills in.
    pub fn user(&self) -> Option<&str> {
        (self.tags.is_empty() && !self.login.is_empty()).then_some(&self.login)
    }
}

impl Principal {
    fn admits(&self, address: IpAddr, caller: &Caller) -> bool {
        match self {
            // Headscale's policies write a login that is not an email address as `ada@`.
            Self::User(login) => caller
                .user()
                .is_some_and(|user| user.trim_end_matches('@').eq_ignore_ascii_case(login.trim_end_matches('@'))),
            Self::Domain(domain) => caller
                .user()
                .and_then(|user| user.rsplit_once('@'))
                .is_some_and(|(_, theirs)| theirs.eq_ignore_ascii_case(domain)),
            Self::Tag(tag) => caller.tags.iter().any(|theirs| theirs.eq_ignore_ascii_case(tag)),
            Self::Capability(name) => caller.capabilities.contains_key(name),
            Self::Addresses(range) => caller.namespace.is_none() && range.contains(&address),
            Self::Namespace(name) => caller.namespace.as_ref() == Some(name),
        }
    }
}

impl FromStr for Principal {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(range) = super::subnet::parse_range(text) {
            return Ok(Self::Addresses(range));
        }
        let lower_case = text.to_ascii_lowercase();
        let is_name = |name: &str| !name.is_empty() && !name.contains(|c| "*;\"<>[]\\".contains(c));
        match (lower_case.split_once(':'), lower_case.split_once('@')) {
            (Some(("tag", _)), _) => text.parse::<Tags>().map(|_| Self::Tag(lower_case)),
            (Some(("cap", _)), _) => parse_capability(&text["cap:".len()..]).map(Self::Capability),
            (Some(("namespace", name)), _) => parse_label("namespace", name).map(Self::Namespace),
            (Some(("group" | "autogroup", _)), _) => Err(format!(
                "a host cannot see who is in {}; grant it a capability in the tailnet's policy, and write cap:<name>",
                quote(text)
            )),
            (None, Some(("*", domain))) => parse_dns_name("domain", domain).map(Self::Domain),
            (None, Some((name, domain)))
                if is_name(name) && (domain.is_empty() || parse_dns_name("domain", domain).is_ok()) =>
            {
                Ok(Self::User(lower_case))
            }
            _ => Err(format!(
                "{} is not a user, tag, capability or address; write it like ada@example.com, *@example.com, tag:ci, \
                 cap:example.com/cap/db, 100.64.0.0/24 or namespace:ci",
                quote(text)
            )),
        }
    }
}

impl TryFrom<String> for Principal {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Principal> for String {
    fn from(principal: Principal) -> Self {
        principal.to_string()
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User(text) | Self::Tag(text) => f.write_str(text),
            Self::Domain(domain) => write!(f, "*@{domain}"),
            Self::Capability(name) => write!(f, "cap:{name}"),
            Self::Addresses(range) => range.fmt(f),
            Self::Namespace(name) => write!(f, "namespace:{name}"),
        }
    }
}

/// Parses the name of a capability. Letter case counts, as it does in the tailnet's policy.
pub fn parse_capability(name: &str) -> Result<String, String> {
    let is_valid = name.split_once('/').is_some_and(|(domain, rest)| !domain.is_empty() && !rest.is_empty())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._/:".contains(&byte));
    if is_valid {
        return Ok(name.to_owned());
    }
    Err(format!("{} is not a capability; write <domain>/<name>, as in example.com/cap/db", quote(name)))
}

/// Parses entries that commas or white space separate.
pub fn parse_list<T>(text: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Vec<T>, String> {
    let is_separator = |c: char| c == ',' || c.is_whitespace() || c == '\u{feff}';
    let entries = text.split(is_separator).filter(|entry| !entry.is_empty());
    if entries.clone().nth(MAX_ENTRIES).is_some() {
        return Err(format!("it has more than {MAX_ENTRIES} entries; use fewer, such as one capability for a group"));
    }
    if let Some(long) = entries.clone().find(|entry| entry.len() > MAX_ENTRY_LENGTH) {
        return Err(format!("{} is longer than {MAX_ENTRY_LENGTH} characters; correct it", quote(long)));
    }
    entries.map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLIENT: Client =
        Client { address: IpAddr::V4(std::net::Ipv4Addr::new(100, 64, 0, 7)), through_funnel: false };

    fn only(list: &str) -> Access {
        Access { source_ranges: Vec::new(), audience: Audience::Only(parse_list(list, str::parse).unwrap().into()) }
    }

    fn user(login: &str) -> Caller {
        Caller { login: login.into(), ..Caller::default() }
    }

    #[test]
    fn each_kind_of_entry_admits_only_whom_it_names() {
        let tagged = Caller { tags: vec!["tag:ci".into()], ..user("ada@example.com") };
        let granted = Caller { capabilities: [("example.com/cap/DB".into(), None)].into(), ..user("bob@other.test") };
        for (list, caller, expected) in [
            ("Ada@Example.com", &user("ada@EXAMPLE.com"), true),
            ("ada@example.com", &user("ada@example.com.other.test"), false),
            ("ada@", &user("ada"), true),
            ("ada@", &user("ada@example.com"), false),
            ("*@example.com", &user("bob@example.com"), true),
            ("*@example.com", &user("bob@sub.example.com"), false),
            ("*@example.com", &user("example.com"), false),
            ("ada@example.com *@example.com", &tagged, false),
            ("tag:db,\r\n TAG:CI,", &tagged, true),
            ("tag:c", &tagged, false),
            ("CAP:example.com/cap/DB", &granted, true),
            ("cap:example.com/cap", &granted, false),
            ("100.64.0.0/24", &tagged, true),
            ("100.64.0.8, fd7a:115c:a1e0::/48", &tagged, false),
            (" ", &tagged, false),
        ] {
            let access = only(list);
            assert_eq!(access.allows(CLIENT, Some(caller)), expected, "{list}");
            assert!(!access.allows(CLIENT, None), "{list} admits an unknown caller");
            assert!(!access.allows(Client { through_funnel: true, ..CLIENT }, Some(caller)), "{list} admits Funnel");
            let stored: Vec<_> = access.audience.allow_list().unwrap().iter().map(ToString::to_string).collect();
            assert_eq!(only(&stored.join(",")), access);
        }
    }

    #[test]
    fn one_bad_entry_makes_the_list_invalid() {
        let many = "tag:a ".repeat(MAX_ENTRIES + 1);
        for (list, cause) in [
            ("ada", "not a user"),
            ("*", "not a user"),
            ("a*@example.com", "not a user"),
            ("ada@example.com;bob@example.com", "not a user"),
            ("[\"ada@example.com\"]", "not a user"),
            ("tag:ci 100.64.0.0/33", "not a user"),
            ("*@", "domain"),
            ("tag:", "not a tag"),
            ("cap:db", "not a capability"),
            ("group:admins", "cap:<name>"),
            (&many, "more than 200"),
        ] {
            let error = parse_list(list, str::parse::<Principal>).unwrap_err();
            assert!(error.contains(cause), "{list}: {error}");
        }
    }
}
