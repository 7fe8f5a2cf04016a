//! Reads annotations. The method that reads one says what a bad value leads to.

use super::{invalid, key};
use crate::model::template;
use crate::model::{Fault, Reason, SecretRef, Source, quote};
use crate::source::annotations::{self, Annotations, parse_secret_name};

const MAX_LENGTH: usize = 4096;

pub struct Values<'a> {
    pub source: &'a Source,
    pub annotations: &'a Annotations,
    pub closed: Option<Fault>,
    pub invalid: Option<Fault>,
    pub warnings: Vec<(String, Fault)>,
}

impl<'a> Values<'a> {
    pub fn new(source: &'a Source, annotations: &'a Annotations) -> Self {
        Self { source, annotations, closed: None, invalid: None, warnings: Vec::new() }
    }

    /// A blank annotation counts as absent.
    pub fn text(&self, name: &str) -> Option<&'a str> {
        self.annotations.get(&key(name)).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    /// A bad value closes the routes.
    pub fn protection<T>(&mut self, name: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        self.parse(name, parse)?.map_err(|cause| self.close(invalid(name, &cause))).ok()
    }

    /// A bad value leaves the last good routes.
    pub fn routing<T>(&mut self, name: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        self.parse(name, parse)?.map_err(|cause| self.invalid.get_or_insert(invalid(name, &cause))).ok()
    }

    /// A bad value gets a Warning.
    pub fn tuning<T>(&mut self, name: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        self.parse(name, parse)?.map_err(|cause| self.warn(name, format!("it is ignored: {cause}"))).ok()
    }

    pub fn close(&mut self, fault: Fault) {
        self.closed.get_or_insert(fault);
    }

    pub fn warn(&mut self, name: &str, advice: impl Into<String>) {
        self.warnings.push((key(name), Fault::new(Reason::IgnoredOption, advice)));
    }

    fn parse<T>(&self, name: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<Result<T, String>> {
        let text = self.text(name)?;
        if text.len() > MAX_LENGTH {
            return Some(Err(format!("it has more than {MAX_LENGTH} characters; shorten it")));
        }
        Some(parse(&template::expand(text, |variable| match variable {
            "namespace" => Some(self.source.namespace.clone()),
            "ingress_name" => Some(self.source.name.clone()),
            _ => None,
        })))
    }
}

/// It also takes the words that Go and nginx take.
pub fn parse_bool(word: &str) -> Result<bool, String> {
    match word.to_ascii_lowercase().as_str() {
        "on" | "1" | "t" => Ok(true),
        "off" | "0" | "f" => Ok(false),
        _ => annotations::parse_bool(word),
    }
}

pub fn parse_number(text: &str) -> Result<u32, String> {
    text.parse().map_err(|_| format!("{} is not a whole number; write one", quote(text)))
}

pub fn parse_seconds(text: &str) -> Result<u32, String> {
    let seconds = text.trim_end_matches('s').parse().ok().filter(|seconds| *seconds > 0);
    seconds.ok_or_else(|| format!("{} is not a number of seconds; write one, such as 60", quote(text)))
}

/// The name of a header, a method or a cookie.
pub fn parse_token(text: &str) -> Result<String, String> {
    let is_token =
        !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.!#$%&'*+^|~".contains(&byte));
    is_token
        .then(|| text.to_owned())
        .ok_or_else(|| format!("{} is not a name; use letters, digits and hyphens", quote(text)))
}

/// A URL, or a path on the same host. It can have variables.
pub fn parse_url(text: &str) -> Result<String, String> {
    let starts_with = |start: &&str| text.get(..start.len()).is_some_and(|own| own.eq_ignore_ascii_case(start));
    let is_path = text.starts_with('/') && !text.starts_with("/$");
    if !is_path && !["http://", "https://", "$scheme://", "$pass_access_scheme://"].iter().any(starts_with) {
        return Err("it is not a URL; start it with https:// or http://".to_owned());
    }
    template::check(text, &template::OF_REQUEST)
}

/// A Secret in another namespace would let one tenant use another's.
pub fn secret_in(namespace: &str) -> impl Fn(&str) -> Result<SecretRef, String> {
    move |text| {
        let name = text.strip_prefix(namespace).and_then(|rest| rest.strip_prefix('/')).unwrap_or(text);
        Ok(SecretRef { namespace: namespace.to_owned(), name: parse_secret_name(name)? })
    }
}

/// Items can stand on lines of their own.
pub fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', ' ', '\t', '\r', '\n']).filter(|item| !item.is_empty())
}
