//! The keys of a credentials Secret.

use std::collections::BTreeMap;

use secrecy::SecretString;

use super::Error;
use super::token::ClientGrant;
use crate::runtime::IdentityTokens;

pub struct Credentials {
    pub(super) login: ApiLogin,
    pub(super) ca: Option<String>,
    pub(super) headscale_user: Option<String>,
}

pub(super) enum ApiLogin {
    Client(ClientGrant),
    ApiKey(SecretString),
    AuthKey(SecretString),
}

type Values = BTreeMap<String, Vec<u8>>;

/// Reads a value, without the line ending or byte order mark of the file that it came from.
fn text(values: &Values, key: &str) -> Option<String> {
    let value = String::from_utf8_lossy(values.get(key)?).trim_start_matches('\u{feff}').trim().to_owned();
    Some(value).filter(|value| !value.is_empty())
}

/// Returns only the certificates in `ca.crt`. The proxies get the result, and the file may also hold a private key.
pub fn ca_of(values: &Values) -> Option<String> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    let file = text(values, "ca.crt")?;
    let bodies = file.split(BEGIN).skip(1).filter_map(|rest| Some(rest.split_once(END)?.0));
    Some(bodies.flat_map(|body| [BEGIN, body, END, "\n"]).collect())
}

impl Credentials {
    pub fn read(values: &Values, identity_tokens: IdentityTokens) -> Result<Self, Error> {
        let text = |key| text(values, key);
        let secret = |key| text(key).map(SecretString::from);
        let login = match (text("client_id"), secret("client_secret"), text("audience")) {
            (Some(client_id), Some(client_secret), _) => {
                ApiLogin::Client(ClientGrant::OAuth { client_id, client_secret })
            }
            (Some(client_id), None, Some(audience)) => {
                ApiLogin::Client(ClientGrant::Federated { client_id, audience, identity_tokens })
            }
            _ => secret("api_key")
                .map(ApiLogin::ApiKey)
                .or_else(|| secret("auth_key").map(ApiLogin::AuthKey))
                .ok_or_else(|| {
                    let found: Vec<_> =
                        values.keys().map(String::as_str).filter(|key| text(key).is_some()).take(10).collect();
                    Error::Unusable(format!(
                        "it needs client_id with client_secret or audience, or api_key, or auth_key, and has [{}]",
                        found.join(", ")
                    ))
                })?,
        };
        Ok(Self { login, ca: ca_of(values), headscale_user: text("user") })
    }
}
