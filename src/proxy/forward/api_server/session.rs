//! Recognises `kubectl exec` and `attach`.

use hyper::HeaderMap;
use hyper::header::{SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;

use crate::model::is_object_name;
use crate::proxy::engine::ExecSession;

/// Whether the API server, or a proxy in front of it, could take the request for a session.
pub fn may_be(head: &Parts) -> bool {
    let path = percent_decode_str(head.uri.path()).decode_utf8_lossy().to_ascii_lowercase();
    let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
    segments.iter().any(|segment| matches!(*segment, "." | ".."))
        || segments.windows(3).any(|three| matches!(three, ["pods", _, "exec" | "attach"]))
}

/// None unless the headers name exactly one of the two protocols, in its binary form.
fn is_spdy(headers: &HeaderMap) -> Option<bool> {
    let is_text = |value: &hyper::header::HeaderValue| value.to_str().ok().is_none_or(|text| text.contains("base64"));
    match headers.get_all(UPGRADE).iter().collect::<Vec<_>>()[..] {
        _ if headers.get_all(SEC_WEBSOCKET_PROTOCOL).iter().any(is_text) => None,
        [only] if only.as_bytes().eq_ignore_ascii_case(b"websocket") => Some(false),
        [only] if only.as_bytes().eq_ignore_ascii_case(b"SPDY/3.1") => Some(true),
        _ => None,
    }
}

/// None if the request is no session that can be recorded.
pub fn of(head: &Parts) -> Option<ExecSession> {
    let segments: Vec<_> = head.uri.path().split('/').collect();
    let ["", "api", "v1", "namespaces", namespace, "pods", pod, kind @ ("exec" | "attach")] = segments[..] else {
        return None;
    };
    let query = || form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let all = |name: &str| query().filter(|(key, _)| key == name).map(|(_, value)| value).collect::<Vec<_>>();
    (is_object_name(namespace) && is_object_name(pod)).then_some(ExecSession {
        kind: kind.to_owned(),
        namespace: namespace.to_owned(),
        pod: pod.to_owned(),
        // The API server takes the first.
        container: all("container").first().map(ToString::to_string).unwrap_or_default(),
        command: all("command").join(" "),
        has_terminal: all("tty").first().is_some_and(|tty| tty != "0" && !tty.eq_ignore_ascii_case("false")),
        is_spdy: is_spdy(&head.headers)?,
    })
}
