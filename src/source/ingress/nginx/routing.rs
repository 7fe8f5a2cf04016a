//! The annotations that rewrite or redirect a request.

use super::invalid;
use super::values::{Values, items, parse_bool, parse_number, parse_url};
use crate::model::filter::{Filter, NewQuery, PathChange};
use crate::model::template::{self, MORE_ARGS, OF_HOST, OF_REQUEST};
use crate::model::{Fault, Target, parse_dns_name, parse_port};
use crate::source::ingress::paths::WrittenPath;
use crate::source::rewrites;

/// Each alias multiplies the routes of its site.
const MAX_ALIASES: usize = 20;

/// A new path, or else a redirect.
type RewriteTarget = Result<PathChange, Filter>;

#[derive(Default)]
pub struct Routing {
    pub use_regex: bool,
    /// With its text.
    target: Option<(String, RewriteTarget)>,
    pub redirect: Option<Filter>,
    pub app_root: Option<String>,
    pub from_to_www: bool,
    pub ssl_redirect: Option<bool>,
    pub force_ssl_redirect: bool,
    pub forwarded_prefix: Option<String>,
    upstream_host: Option<String>,
}

impl Routing {
    pub fn read(values: &mut Values) -> Self {
        let temporal = redirect(values, "temporal-redirect", 302);
        let app_root = values.routing("app-root", |path| {
            let checked = template::check(path, &[]).and_then(|path| {
                path.starts_with('/').then_some(path).ok_or("it is not a path; start it with a slash".to_owned())
            });
            checked.map(|path| Some(path).filter(|path| path != "/"))
        });
        Self {
            use_regex: values.protection("use-regex", parse_bool) == Some(true),
            target: values.routing("rewrite-target", |text| Ok((text.to_owned(), parse_target(text)?))),
            redirect: temporal.or(redirect(values, "permanent-redirect", 301)),
            app_root: app_root.flatten(),
            from_to_www: values.tuning("from-to-www-redirect", parse_bool) == Some(true),
            ssl_redirect: values.tuning("ssl-redirect", parse_bool),
            force_ssl_redirect: values.protection("force-ssl-redirect", parse_bool) == Some(true),
            forwarded_prefix: values.routing("x-forwarded-prefix", |text| template::check(text, &OF_REQUEST)),
            upstream_host: values.routing("upstream-vhost", |text| Ok(text.to_owned())),
        }
    }

    /// ingress-nginx rewrites no path that equals the target, and no default backend.
    pub fn target_of(&self, path: &WrittenPath) -> Option<&RewriteTarget> {
        let (text, target) = self.target.as_ref()?;
        (path.text? != text).then_some(target)
    }

    /// None if the backend gets the client's.
    pub fn upstream_host(&self, target: &Target) -> Result<Option<String>, Fault> {
        let Some(text) = &self.upstream_host else { return Ok(None) };
        let host = template::expand(text, |name| match name {
            "service_name" => Some(target.service.clone()),
            "service_port" => Some(target.port.to_string()),
            _ => OF_HOST.contains(&name).then(String::new),
        });
        if host.is_empty() {
            return Ok(None);
        }
        let (name, port) = host.split_once(':').map_or((&*host, None), |(name, port)| (name, Some(port)));
        let checked = parse_dns_name("the host", name).and(port.map(parse_port).transpose());
        checked.map(|_| Some(host.clone())).map_err(|cause| invalid("upstream-vhost", &cause))
    }
}

pub fn aliases(values: &mut Values) -> Vec<String> {
    let parse = |alias: &str| match alias.strip_prefix("*.") {
        Some(domain) => parse_dns_name("the alias", domain).map(|domain| format!("*.{domain}")),
        None => parse_dns_name("the alias", alias),
    };
    let read = values.routing("server-alias", |list| match items(list).nth(MAX_ALIASES) {
        Some(_) => Err(format!("it has more than {MAX_ALIASES} names; write a wildcard")),
        None => items(list).map(parse).collect(),
    });
    read.unwrap_or_default()
}

fn redirect(values: &mut Values, name: &str, usual: u16) -> Option<Filter> {
    let url = values.routing(name, parse_url)?;
    let status = values.tuning(&format!("{name}-code"), |text| {
        let status = u16::try_from(parse_number(text)?).ok().filter(|status| (300..=308).contains(status));
        status.ok_or("it is not the status of a redirect; write one from 300 to 308".to_owned())
    });
    Some(Filter::RedirectTo { url, status: status.unwrap_or(usual) })
}

/// nginx appends the client's query, unless the target ends in `?`.
fn parse_target(text: &str) -> Result<RewriteTarget, String> {
    let (keeps_old, text) = text.strip_suffix('?').map_or((true, text), |rest| (false, rest));
    if !text.starts_with('/') && text.contains("://") {
        let old = if text.contains('?') { format!("${MORE_ARGS}") } else { "$is_args$args".to_owned() };
        return Ok(Err(Filter::RedirectTo { url: parse_url(text)? + if keeps_old { &old } else { "" }, status: 302 }));
    }
    template::check(text, &[])?;
    let (path, query) = text.split_once('?').unwrap_or((text, ""));
    rewrites::check_path(&template::expand(path, |_| Some("/".to_owned())))?;
    Ok(Ok(PathChange::Groups { path: path.to_owned(), query: NewQuery { text: query.to_owned(), keeps_old } }))
}
