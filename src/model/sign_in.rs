//! How a backend is told who is calling, besides the `Tailscale-` headers.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::access::parse_capability;
use super::{Caller, parse_dns_name, quote};

pub const TOKEN_HEADER: &str = "tailport-identity";
const MAX_VALUE_LENGTH: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct SignIn {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub headers: Vec<IdentityHeader>,
    /// Set if the backend gets a signed token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_audience: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IdentityHeader {
    /// In lower case.
    pub name: String,
    pub value: IdentityValue,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum IdentityValue {
    Login,
    Name,
    Node,
    Tags,
    /// The local part of a login in this domain.
    User(String),
    Capability {
        name: String,
        field: String,
    },
}

/// How the start page shows a route.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Listing {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub title: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub hidden: bool,
}

impl IdentityValue {
    /// None if the caller has no such value, or if a backend could read it as another. A display name is not checked.
    pub fn of(&self, caller: &Caller) -> Option<String> {
        let text = match self {
            Self::Name => return caller.user().map(|_| caller.name.clone()),
            Self::Login => caller.user()?.to_owned(),
            Self::Node => caller.device.clone(),
            Self::Tags => caller.tags.join(","),
            Self::User(domain) => {
                let (local, theirs) = caller.user()?.split_once('@')?;
                theirs.eq_ignore_ascii_case(domain).then(|| local.to_owned())?
            }
            Self::Capability { name, field } => {
                let fields = caller.capabilities.get(name)?.iter().flatten().filter_map(|grant| grant.get(field));
                let items = fields.flat_map(|one| one.as_array().map_or(std::slice::from_ref(one), Vec::as_slice));
                let mut texts = items.map(list_item).collect::<Option<Vec<_>>>()?;
                texts.sort();
                texts.dedup();
                texts.join(",")
            }
        };
        is_exact(&text).then_some(text)
    }
}

fn list_item(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => (is_exact(text) && !text.contains(',')).then(|| text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// Servers trim a header's value, and disagree on bytes outside ASCII.
fn is_exact(text: &str) -> bool {
    (1..=MAX_VALUE_LENGTH).contains(&text.len())
        && text.trim() == text
        && text.bytes().all(|byte| (b' '..=b'~').contains(&byte))
}

impl FromStr for IdentityValue {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, rest) = text.split_once(':').map_or((text, None), |(kind, rest)| (kind, Some(rest.trim())));
        match (kind.trim().to_ascii_lowercase().as_str(), rest, rest.and_then(|rest| rest.split_once('#'))) {
            ("login", None, _) => Ok(Self::Login),
            ("name", None, _) => Ok(Self::Name),
            ("node", None, _) => Ok(Self::Node),
            ("tags", None, _) => Ok(Self::Tags),
            ("user", Some(domain), _) => parse_dns_name("domain", domain).map(Self::User),
            ("cap", _, Some((name, field))) if !field.is_empty() && !field.contains(char::is_whitespace) => {
                Ok(Self::Capability { name: parse_capability(name)?, field: field.to_owned() })
            }
            _ => Err(format!(
                "{} is not a value; write login, name, node, tags, user:<domain> or cap:<capability>#<field>",
                quote(text.trim())
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_value_that_could_be_read_as_another_is_left_out() {
        let of = |value: &str, login: &str, role: Value| {
            let grants = json!({"example.com/cap/app": [{"role": role}, {"role": "viewer"}, {}]});
            let caller = from_value(json!({"login": login, "capabilities": grants})).unwrap();
            value.parse::<IdentityValue>().unwrap().of(&caller)
        };
        assert_eq!(of("User: Example.com", "ada@EXAMPLE.com", json!(1)).unwrap(), "ada");
        for login in ["ada@other.example", "ada@x@example.com", "ada @example.com", "adä@example.com", "@example.com"]
        {
            assert_eq!(of("user:example.com", login, json!(1)), None, "{login}");
        }
        let role = |role| of("cap:example.com/cap/app#role", "ada", role);
        assert_eq!(role(json!(["viewer", "admin", 7])).unwrap(), "7,admin,viewer");
        for bad in [json!("a,admin"), json!("admin\n"), json!({}), json!("a".repeat(5000))] {
            assert_eq!(role(bad), None);
        }
    }
}
