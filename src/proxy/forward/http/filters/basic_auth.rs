//! Asks for a user's name and password.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::header::{AUTHORIZATION, HeaderMap, WWW_AUTHENTICATE};
use tokio::time::timeout;

use super::Original;
use crate::model::checks::AccessSecret;
use crate::proxy::forward::http::reply::{Refusal, Reply};

/// How long a password may wait for its turn.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Returns a reply unless the request may pass.
pub async fn check(
    passwords: &AccessSecret,
    realm: &str,
    Original { session, head, .. }: Original<'_>,
) -> Result<Option<Reply>, Refusal> {
    let secret = session.client.host.secrets.borrow().get(passwords).cloned().ok_or(Refusal::NoSecret)?;
    if let Some(credentials) = credentials(&head.headers) {
        if secret.remembers(&credentials) {
            return Ok(None);
        }
        let _permit = session.permit().await?;
        if timeout(TIMEOUT, secret.verify(&credentials)).await.map_err(|_| Refusal::Overloaded)?.is_some() {
            return Ok(None);
        }
    }
    let challenge = format!("Basic realm=\"{}\"", realm.replace('\\', "\\\\").replace('"', "\\\""));
    let mut reply = Refusal::NotSignedIn.reply(false);
    reply.headers_mut().insert(WWW_AUTHENTICATE, challenge.try_into().map_err(|_| Refusal::InvalidRule)?);
    Ok(Some(reply))
}

fn credentials(request: &HeaderMap) -> Option<String> {
    let (scheme, encoded) = request.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?)
        .ok()
        .filter(|_| scheme.eq_ignore_ascii_case("basic"))
}
