//! Text with nginx's variables: `$host`, `${host}`, and `$1` for a part of the path.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::quote;

/// The variables whose values depend on the request.
pub const OF_REQUEST: [&str; 15] = [
    "args",
    "best_http_host",
    "document_uri",
    "escaped_request_uri",
    "host",
    "http_host",
    "is_args",
    MORE_ARGS,
    "pass_access_scheme",
    "query_string",
    "remote_addr",
    "request_method",
    "request_uri",
    "scheme",
    "uri",
];
/// `&` and the query, if there is one. nginx appends that to a rewritten URL, and has no name for it.
pub const MORE_ARGS: &str = "more_args";
/// The variables that hold the name which the client asked for.
pub const OF_HOST: [&str; 3] = ["host", "http_host", "best_http_host"];

#[expect(clippy::expect_used)] // the expression is a constant
static VARIABLE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$(?:([0-9])|\{([A-Za-z0-9_]+)\}|([A-Za-z0-9_]*))").expect("a valid expression"));

fn name_in<'t>(found: &Captures<'t>) -> &'t str {
    found.iter().skip(1).flatten().next().map_or("", |name| name.as_str())
}

/// A variable without a value stays as it is. A value is never expanded in its turn.
pub fn expand(text: &str, value_of: impl Fn(&str) -> Option<String>) -> String {
    VARIABLE.replace_all(text, |found: &Captures| value_of(name_in(found)).unwrap_or_else(|| found[0].into())).into()
}

/// The number of a variable that stands for a group of the path's regular expression.
pub fn group_of(name: &str) -> Option<usize> {
    name.parse().ok().filter(|number| (1..10).contains(number))
}

/// Checks a text that goes into a URL or a header. Besides `variables`, it may name groups. No error quotes it, since a
/// URL can hold a token.
pub fn check(text: &str, variables: &[&str]) -> Result<String, String> {
    if let Some(odd) = text.chars().find(|one| !one.is_ascii_graphic() || "\"<>`".contains(*one)) {
        return Err(format!("it has the character {odd:?}; percent-encode it"));
    }
    let mut names = VARIABLE.captures_iter(text).map(|found| name_in(&found));
    match names.find(|name| !variables.contains(name) && group_of(name).is_none()) {
        Some(name) => Err(format!("tailport has no variable {} here; write its value", quote(&format!("${name}")))),
        None => Ok(text.to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_text_and_an_unknown_variable_is_refused() {
        let value_of = |name: &str| ["1", "host"].contains(&name).then(|| format!("<{name}$1>"));
        assert_eq!(expand("/$12${host}x$hostx", value_of), "/<1$1>2<host$1>x$hostx");
        assert!(check("$scheme://a/$1", &OF_REQUEST).is_ok());
        for bad in ["/$http_cookie", "/$", "/a b", "/a\r\nX: y", "/$0"] {
            assert!(check(bad, &OF_REQUEST).is_err(), "{bad}");
        }
    }
}
