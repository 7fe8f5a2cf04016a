//! `enable-cors`, with ingress-nginx's defaults.

use super::values::{Values, items, parse_bool, parse_number, parse_token};
use crate::model::filter::{Filter, FixedCors, Header};
use crate::model::quote;

const METHODS: &str = "GET, PUT, POST, DELETE, PATCH, OPTIONS";
const HEADERS: &str =
    "DNT,Keep-Alive,User-Agent,X-Requested-With,If-Modified-Since,Cache-Control,Content-Type,Range,Authorization";
const MAX_AGE: u32 = 1_728_000;

pub fn read(values: &mut Values) -> Option<Filter> {
    values.tuning("enable-cors", parse_bool)?.then_some(())?;
    let mut list =
        |name| values.tuning(name, |text| Ok(items(text).map(parse_token).collect::<Result<Vec<_>, _>>()?.join(", ")));
    let fields = [
        ("Allow-Methods", list("cors-allow-methods").or(Some(METHODS.to_owned()))),
        ("Allow-Headers", list("cors-allow-headers").or(Some(HEADERS.to_owned()))),
        ("Expose-Headers", list("cors-expose-headers")),
        ("Allow-Credentials", has_credentials(values).then(|| "true".to_owned())),
        ("Max-Age", Some(values.tuning("cors-max-age", parse_number).unwrap_or(MAX_AGE).to_string())),
    ];
    let header =
        |(name, value): (&str, Option<String>)| Some(Header { name: format!("Access-Control-{name}"), value: value? });
    Some(Filter::FixedCors(FixedCors {
        origins: origins(values),
        headers: fields.into_iter().filter_map(header).collect(),
    }))
}

/// A value that cannot be read allows nothing.
fn has_credentials(values: &mut Values) -> bool {
    values.text("cors-allow-credentials").is_none() || values.tuning("cors-allow-credentials", parse_bool) == Some(true)
}

fn origins(values: &mut Values) -> Option<Vec<String>> {
    const NAME: &str = "cors-allow-origin";
    values.text(NAME).filter(|list| !items(list).any(|origin| origin == "*"))?;
    let all = values.tuning(NAME, |list| Ok(items(list).map(str::to_ascii_lowercase).collect::<Vec<_>>()));
    let is_origin = |origin: &String| {
        let is_host = |host: &str| {
            !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._:[]".contains(&byte))
        };
        origin == "null" || origin.split_once("://").is_some_and(|(_, host)| is_host(host.trim_start_matches("*.")))
    };
    let (good, bad): (Vec<_>, Vec<_>) = all.into_iter().flatten().partition(is_origin);
    if let Some(origin) = bad.first() {
        values.warn(
            NAME,
            format!("{} is not an origin, so it is left out; write it like https://app.example.com", quote(origin)),
        );
    }
    Some(good)
}
