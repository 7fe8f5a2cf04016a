//! An Ingress's paths, and the requests that each takes.

use k8s_openapi::api::networking::v1::{IngressBackend, IngressRule, IngressSpec};

use crate::model::{LeadingPattern, PathMatch, Source, Target, parse_label, quote};

const MAX_LENGTH: usize = 512;

/// One path, or the default backend.
pub struct WrittenPath<'a> {
    /// The rule's host, in lower case.
    pub name: Option<String>,
    /// None for the default backend.
    pub text: Option<&'a str>,
    kind: &'a str,
    pub target: Result<Target, String>,
}

/// What decides how a path is read, besides its type.
#[derive(Clone, Copy)]
pub struct Reading {
    pub is_regex: bool,
    pub has_list: bool,
    pub has_checks: bool,
}

pub fn written<'a>(source: &Source, spec: &'a IngressSpec) -> Vec<WrittenPath<'a>> {
    let of_default = |backend| WrittenPath { name: None, text: None, kind: "", target: target(source, backend) };
    let of_rules = spec.rules.iter().flatten().flat_map(|rule| {
        rule.http.iter().flat_map(|http| &http.paths).map(|path| WrittenPath {
            name: name_of(rule),
            text: Some(path.path.as_deref().filter(|path| !path.is_empty()).unwrap_or("/")),
            kind: &path.path_type,
            target: target(source, &path.backend),
        })
    });
    spec.default_backend.iter().map(of_default).chain(of_rules).collect()
}

/// The path `/` for each rule that has only a host. A redirect needs no more.
pub fn of_bare_hosts<'a>(spec: &IngressSpec) -> impl Iterator<Item = WrittenPath<'a>> {
    spec.rules.iter().flatten().filter(|rule| rule.http.is_none()).map(|rule| WrittenPath {
        name: name_of(rule),
        text: Some("/"),
        kind: "Prefix",
        target: Err("the rule has no backend; add one".to_owned()),
    })
}

fn name_of(rule: &IngressRule) -> Option<String> {
    rule.host.as_deref().map(str::to_ascii_lowercase).filter(|host| !host.is_empty())
}

impl WrittenPath<'_> {
    pub fn is_root(&self) -> bool {
        self.text.is_none_or(|text| ["/", "/*"].contains(&text) && self.kind != "Exact")
    }

    /// The path without the `*` of the form `/a/*`.
    pub fn plain(&self) -> &str {
        let text = self.text.unwrap_or("/");
        if text.ends_with("/*") && self.kind != "Exact" { text.trim_end_matches('*') } else { text }
    }

    pub fn looks_like_pattern(&self) -> bool {
        PathMatch::looks_like_pattern(self.plain())
    }

    /// At least the requests that the user could have meant. Every path starts with the same bytes as its own beginning.
    pub fn around(&self) -> PathMatch {
        let text = self.text.unwrap_or_default();
        PathMatch::around_pattern(&text[..text.floor_char_boundary(MAX_LENGTH)])
    }

    /// A pattern that was taken literally would leave its paths to other rules, so it is refused if they are restricted.
    pub fn read(&self, Reading { is_regex, has_list, has_checks }: Reading) -> Result<PathMatch, String> {
        let Some(text) = self.text else { return Ok(PathMatch::Fallback) };
        let is_specific = self.kind == "ImplementationSpecific";
        match self.kind {
            _ if text.len() > MAX_LENGTH => Err(format!("the path is longer than {MAX_LENGTH} characters; shorten it")),
            _ if !text.starts_with('/') => Err("the path does not start with a slash; add one".to_owned()),
            kind if !is_specific && !["Exact", "Prefix"].contains(&kind) => {
                Err(format!("{} is not a pathType; write Prefix or Exact", quote(kind)))
            }
            _ if is_regex => LeadingPattern::parse(text).map(PathMatch::Leading),
            _ if (has_list || has_checks || is_specific) && self.looks_like_pattern() => Err(
                "it looks like a pattern; write the path's prefix alone, or set nginx.ingress.kubernetes.io/use-regex to \"true\"".to_owned()
            ),
            "Exact" => Ok(PathMatch::Exact(text.to_owned())),
            // ingress-nginx's password for `/admin` is for `/admin.php` too.
            _ if is_specific && has_checks && !self.plain().ends_with('/') => {
                LeadingPattern::literal(text).map(PathMatch::Leading)
            }
            _ => Ok(PathMatch::prefix(self.plain())),
        }
    }
}

fn target(source: &Source, backend: &IngressBackend) -> Result<Target, String> {
    let service = backend.service.as_ref().ok_or("the backend is not a Service; name one")?;
    let port =
        service.port.as_ref().and_then(|port| port.name.clone().or(port.number.map(|number| number.to_string())));
    Ok(Target {
        namespace: source.namespace.clone(),
        service: parse_label("Service name", &service.name)?,
        port: port.ok_or("the backend has no port; give its name or number")?.parse()?,
        pod: None,
    })
}
