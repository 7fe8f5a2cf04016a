//! Checks the certificate that a client showed in its handshake, and tells the backend about it.

use std::fmt::Write;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use x509_parser::objects::{oid_registry, oid2abbrev};
use x509_parser::x509::{AttributeTypeAndValue, X509Name};

use super::{Original, Outgoing, headers, redirect};
use crate::crd::certificate;
use crate::model::checks::{ClientCertificate, Demand};
use crate::proxy::forward::http::reply::{Refusal, Reply};

/// Returns a reply unless the request may pass.
pub fn check(
    settings: &ClientCertificate,
    original: Original,
    request: &mut Outgoing,
) -> Result<Option<Reply>, Refusal> {
    let client = &original.session.client;
    let authorities = client.host.secrets.borrow().get(&settings.authorities).and_then(|secret| secret.clients.clone());
    let authorities = authorities.ok_or(Refusal::NoSecret)?;
    let chain = match client.certificate.chain() {
        // The handshake was for another name, or older than the rule. The client connects again.
        None if original.session.tls.is_some() => return Err(Refusal::OtherCertificate),
        chain => chain.unwrap_or_default(),
    };
    let is_short = chain.split_first().is_some_and(|(_, rest)| certificate::depth(rest) <= settings.depth);
    let is_valid = is_short && client.certificate.satisfies(Some(&authorities));
    let may_pass = match settings.demand {
        Demand::Required => is_valid,
        Demand::Optional => is_valid || chain.is_empty(),
        Demand::Nothing => true,
    };
    if !may_pass {
        return redirect::to_url(settings.error_page.as_ref().ok_or(Refusal::NoClientCertificate)?, 302, original)
            .map(Some);
    }
    let leaf = chain.first().and_then(|leaf| x509_parser::parse_x509_certificate(leaf).ok());
    let names = leaf.map(|(_, leaf)| [leaf.subject(), leaf.issuer()].map(distinguished_name));
    let subject = names.as_ref().filter(|_| is_valid).map_or("", |[subject, _]| subject);
    if settings.subject.as_ref().is_some_and(|wanted| !wanted.matches(subject.as_bytes())) {
        return Err(Refusal::NotAllowed);
    }

    let verdict = if is_valid {
        "SUCCESS"
    } else if chain.is_empty() {
        "NONE"
    } else {
        "FAILED:the certificate is not trusted"
    };
    let whole = chain.first().filter(|_| settings.passed_on).map(|leaf| {
        let lines = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        utf8_percent_encode(&pem::encode_config(&pem::Pem::new("CERTIFICATE", leaf.to_vec()), lines), NON_ALPHANUMERIC)
            .to_string()
    });
    let of_names = ["ssl-client-subject-dn", "ssl-client-issuer-dn"].into_iter().zip(names.into_iter().flatten());
    let mut all =
        of_names.chain([("ssl-client-verify", verdict.to_owned())]).chain(whole.map(|pem| ("ssl-client-cert", pem)));
    all.try_for_each(|(name, value)| headers::set_text(name, value, &mut request.head.headers)).map(|()| None)
}

/// In the form of RFC 2253. A value's commas are escaped, so that it cannot pass for another attribute.
fn distinguished_name(name: &X509Name) -> String {
    let attribute = |one: &AttributeTypeAndValue| {
        let kind =
            oid2abbrev(one.attr_type(), oid_registry()).map_or_else(|_| one.attr_type().to_id_string(), str::to_owned);
        let start = if kind == "Email" { "emailAddress=".to_owned() } else { kind + "=" };
        one.as_slice().iter().fold(start, |mut text, byte| {
            // Writing to a String cannot fail.
            let _ = match byte {
                b',' | b'+' | b'"' | b'\\' | b'<' | b'>' | b';' => write!(text, "\\{}", char::from(*byte)),
                b' '..=b'~' => write!(text, "{}", char::from(*byte)),
                _ => write!(text, "\\{byte:02X}"),
            };
            text
        })
    };
    let mut parts: Vec<_> = name.iter().map(|part| part.iter().map(attribute).collect::<Vec<_>>().join("+")).collect();
    parts.reverse();
    parts.join(",")
}
