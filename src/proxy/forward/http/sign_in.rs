//! The headers and the token by which an app signs its caller in.

use std::collections::BTreeMap;

use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::filters::{Original, Outgoing};
use super::reply::Refusal;
use crate::model::Caller;
use crate::model::port::WeightedBackend;
use crate::model::sign_in::{IdentityValue, TOKEN_HEADER};
use crate::proxy::forward::headers::{self, CallerHeaders};

/// Removes a client's copies of the headers that the rule's backends and mirrors trust.
pub fn remove_copies(original: Original, request: &mut Outgoing) {
    let (backends, rule) = (&original.matched.active.route.backends, original.matched.rule);
    let trusted = rule.destinations().filter_map(|(name, _)| backends.get(name)).flat_map(|one| &one.identity_headers);
    for name in trusted {
        headers::remove_like(&mut request.head.headers, name);
        request.body.remove_trailer(name);
    }
}

/// It runs after the filters, so that none of them changes the result.
pub fn add(
    original: Original,
    chosen: Option<&WeightedBackend>,
    identity: Option<&CallerHeaders>,
    headers: &mut HeaderMap,
) -> Result<(), Refusal> {
    let (route, set) = (&original.matched.active.route, original.matched.set);
    // A ReferenceGrant lets another namespace use a Service, but not sign in to it as anyone.
    let backend = chosen.and_then(|chosen| chosen.name.as_ref());
    let foreign = backend
        .filter(|name| set.source.as_ref().is_some_and(|own| own.namespace.as_ref() != Some(&name.target.namespace)));
    let of_owner = foreign.and_then(|name| route.backends.get(name)).into_iter().flat_map(|one| &one.identity_headers);
    of_owner
        .chain(set.sign_in.headers.iter().map(|header| &header.name))
        .for_each(|name| headers::remove_like(headers, name));

    let Some(identity) = identity.filter(|identity| identity.caller.namespace.is_none()) else { return Ok(()) };
    for header in &set.sign_in.headers {
        let text = header.value.of(&identity.caller);
        let text = text.map(|text| if header.value == IdentityValue::Name { headers::encode(&text) } else { text });
        headers.extend(
            HeaderName::try_from(&header.name).ok().zip(text.and_then(|text| HeaderValue::try_from(text).ok())),
        );
    }
    let Some(audience) = &set.sign_in.token_audience else { return Ok(()) };
    let mut tokens = identity.tokens.lock();
    if !tokens.contains_key(audience) {
        let claims = claims_of(&identity.caller, &route.spec.app_capabilities);
        let token = original.session.group.keys().and_then(|keys| keys.sign(audience, claims, Timestamp::now()));
        let mut token = token.and_then(|token| HeaderValue::try_from(token).ok()).ok_or(Refusal::NoSecret)?;
        token.set_sensitive(true);
        tokens.insert(audience.clone(), token);
    }
    headers.extend(tokens.get(audience).map(|token| (HeaderName::from_static(TOKEN_HEADER), token.clone())));
    Ok(())
}

fn claims_of(caller: &Caller, capabilities: &[String]) -> Value {
    let mut claims = match caller.user() {
        Some(login) => json!({"sub": login, "login": login, "name": caller.name}),
        None => json!({"sub": format!("node:{}", caller.device), "tags": caller.tags}),
    };
    claims["node"] = caller.device.as_str().into();
    let granted: BTreeMap<_, _> =
        capabilities.iter().filter_map(|name| caller.capabilities.get_key_value(name)).collect();
    if !granted.is_empty() {
        claims["capabilities"] = json!(granted);
    }
    claims
}
