//! The annotations that ConfigMaps, Services and Ingresses share.

use std::collections::BTreeMap;

use crate::crd::{certificate, names};
use crate::model::{
    Audience, Fault, Reason, SecretRef, Tags, parse_capability, parse_dns_name, parse_label, parse_list, quote,
};

pub type Annotations = BTreeMap<String, String>;

/// What port 80 does beside HTTPS.
#[derive(Clone, Copy, PartialEq)]
pub enum PlainHttp {
    Serve,
    Redirect,
    Off,
}

/// Parses an annotation. A blank one counts as absent.
pub fn read<T>(
    annotations: &Annotations,
    key: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<T>, Fault> {
    let value = annotations.get(key).map(|value| value.trim()).filter(|value| !value.is_empty());
    value.map(|value| parse(value).map_err(|cause| invalid(key, &about(value, cause)))).transpose()
}

/// Adds the whole value to a cause that names only one part of it.
fn about(value: &str, cause: String) -> String {
    let whole = quote(value.trim());
    if cause.contains(&whole) { cause } else { format!("in {whole}, {cause}") }
}

pub fn invalid(key: &str, cause: &str) -> Fault {
    Fault::new(Reason::InvalidAnnotation, format!("annotation {key}: {cause}"))
}

pub fn group(annotations: &Annotations, key: &str) -> Result<Option<String>, Fault> {
    read(annotations, key, |name| parse_label("group name", name))
}

pub fn tags(annotations: &Annotations, key: &str) -> Result<Option<Tags>, Fault> {
    read(annotations, key, str::parse)
}

pub fn app_capabilities(annotations: &Annotations) -> Result<Vec<String>, Fault> {
    read(annotations, names::APP_CAPABILITIES, |list| parse_list(list, parse_capability)).map(Option::unwrap_or_default)
}

pub fn tls_secrets(annotations: &Annotations, key: &str, namespace: &str) -> Result<Vec<SecretRef>, Fault> {
    let name = read(annotations, key, parse_secret_name)?;
    Ok(Vec::from_iter(name.map(|name| SecretRef { namespace: namespace.to_owned(), name })))
}

pub fn plain_http(annotations: &Annotations) -> Result<Option<PlainHttp>, Fault> {
    read(annotations, names::HTTP, |word| match word.to_ascii_lowercase().as_str() {
        "serve" => Ok(PlainHttp::Serve),
        "redirect" => Ok(PlainHttp::Redirect),
        // YAML 1.1 tools turn an unquoted `off` into `false`.
        "off" | "false" => Ok(PlainHttp::Off),
        _ => Err(format!("{} is not a choice; write serve, redirect or off", quote(word))),
    })
}

/// Who may use a route. `allow_key` is the allow annotation that applies to it. Funnel carries only TLS.
pub fn audience(annotations: &Annotations, allow_key: &str, has_tls: bool) -> Result<Audience, Fault> {
    super::options::check_sign_in(annotations)?;
    let funnel = has_tls && read(annotations, names::FUNNEL, parse_bool)? == Some(true);
    let Some(text) = annotations.get(allow_key) else {
        return Ok(if funnel { Audience::Internet } else { Audience::Tailnet });
    };
    let list = parse_list(text, str::parse).map_err(|cause| invalid(allow_key, &about(text, cause)))?;
    if list.is_empty() {
        return Err(invalid(allow_key, "it is empty, which admits nobody; list who may connect, or remove it"));
    }
    if funnel {
        return Err(invalid(allow_key, &format!("{} admits everyone; remove one of the two", names::FUNNEL)));
    }
    Ok(Audience::Only(list.into()))
}

/// For where an invalid value cannot be reported.
pub fn is_switched_on(annotations: &Annotations, key: &str) -> bool {
    read(annotations, key, parse_bool) == Ok(Some(true))
}

pub fn parse_bool(word: &str) -> Result<bool, String> {
    word.to_ascii_lowercase()
        .parse()
        .map_err(|_| format!("{} is neither true nor false; write one of them", quote(word)))
}

pub fn parse_secret_name(name: &str) -> Result<String, String> {
    if name.contains('/') {
        return Err(format!("{} has a namespace; put the Secret in this one, and give only its name", quote(name)));
    }
    if name.len() > certificate::MAX_NAME_LENGTH {
        return Err(format!("the Secret's name has more than {} characters; shorten it", certificate::MAX_NAME_LENGTH));
    }
    parse_dns_name("Secret name", name)
}
