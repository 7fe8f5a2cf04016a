//! Whatever one edit or refusal does to a source, no caller gains a path of a backend that a guard has denied.
//!
//! The edits leave the guard's annotation and its Service's name, and write no open rule for the guarded path itself.
//! Those would be decisions to open it.

use fastrand::Rng;
use percent_encoding::percent_decode_str;

use super::*;
use crate::proxy::forward::new_path::change_path;

const PATHS: [&str; 7] =
    ["/admin/x", "/ADMIN/x", "/%2561dmin/x", "/x/../admin/x", "/v1/admin/x", "/v1/Admin/x", "/admin/x/"];
const NAMES: [&str; 4] = ["a.test", "b.test", "100.64.1.1", ""];

fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    random.choice(choices).unwrap().clone()
}

/// An Ingress or an HTTPRoute for the Service `app`.
fn source(random: &mut Rng, name: &str, annotations: &Value, path: &str) -> Value {
    let hostname = pick(random, &["", "", "a.test", "b.test", "web"]);
    if random.bool() {
        let ingress = ingress(name, annotations, &[&format!("{hostname}{path} app")]);
        let ingress = annotated(ingress, "hostname", pick(random, &["web", "web", "second", ""]));
        return annotated(ingress, "http", pick(random, &["serve", "off", "redirect"]));
    }
    let route = route(name, annotations, path, "app");
    let route = with(route, "/spec/hostnames", Vec::from_iter(Some(hostname).filter(|name| !name.is_empty())));
    with(route, "/spec/parentRefs/0/sectionName", pick(random, &[None, None, Some("http"), Some("https")]))
}

fn edit(random: &mut Rng, object: Value) -> Value {
    let (path, rule) = ("/spec/rules/0/http/paths/0", "/spec/rules/0");
    let is_guard = object["metadata"]["name"] == "guard";
    let patterns =
        ["/admin/*", "/admin(/|$)(.*)", "/adm.*", "/(admin|ops)/.*", "/ops/x|/admin/x", "/admin/[a-z]+", "^/admin"];
    let pattern = pick(random, if is_guard { &patterns } else { &["/*", "/.*", "/a.*", ".*x"] });
    let annotation = |key: &str| format!("/metadata/annotations/tailport.dev~1{key}");
    let bad_filter = json!([{"type": "RequestHeaderModifier", "requestHeaderModifier": {"remove": ["Host"]}}]);
    let mut edits = vec![
        (annotation("tags"), json!("no tag")),
        (annotation("hostname"), json!("a b")),
        (annotation("alow"), json!("tag:a")),
    ];
    edits.extend(match object["kind"].as_str().unwrap() {
        "Ingress" => vec![
            (annotation("hostname"), json!(pick(random, &["web", "third", "gw", "cluster"]))),
            (annotation("http"), json!(pick(random, &["off", "of"]))),
            (annotation("tags"), json!("tag:other")),
            (format!("{path}/path"), json!(pattern)),
            (format!("{path}/pathType"), json!("Regex")),
            (
                format!("{path}/backend/service/port"),
                pick(random, &[json!({"name": "web"}), json!({"number": 81}), json!({})]),
            ),
            (format!("{rule}/host"), json!("typo.test")),
            ("/spec/tls".to_owned(), json!([{"hosts": ["moved"], "secretName": pick(random, &["tls", "b/tls"])}])),
        ],
        "HTTPRoute" => vec![
            (
                format!("{rule}/matches/0/path"),
                json!({"type": pick(random, &["RegularExpression", "PathPrefix"]), "value": pattern}),
            ),
            (format!("{rule}/filters"), pick(random, &[bad_filter, json!([{"type": "ExternalAuth"}])])),
            (format!("{rule}/timeouts"), json!({"request": "soon"})),
            (format!("{rule}/backendRefs/0/port"), json!(81)),
            ("/spec/hostnames".to_owned(), json!(["typo.test"])),
            ("/spec/parentRefs/0/sectionName".to_owned(), json!("htps")),
            ("/spec/parentRefs/0/port".to_owned(), json!(pick(random, &[80, 81]))),
            ("/spec/parentRefs/0/name".to_owned(), json!("gatway")),
        ],
        _ => vec![
            ("/spec/addresses".to_owned(), json!([{"value": "10.0.0.1"}])),
            ("/spec/listeners/0/protocol".to_owned(), json!("SCTP")),
            ("/spec/listeners/1/hostname".to_owned(), json!("b.test")),
            ("/spec/listeners/1/filters".to_owned(), json!([{"type": "ExternalAuth"}])),
            ("/spec/listeners/1/tls".to_owned(), json!({"certificateRefs": [{"namespace": "b", "name": "tls"}]})),
            (annotation("hostname"), json!("web")),
        ],
    });
    let (pointer, value) = pick(random, &edits);
    with(object, &pointer, value)
}

/// Every way in which a caller gets `app` to serve one of `paths`, with the path as a lax backend would read it.
fn ways_in(hosts: &Hosts, who: Who, paths: &[&str]) -> Vec<(String, String)> {
    let tags = Vec::from_iter((who == Who::Admin).then(|| "tag:admin".to_owned()));
    let caller = (who != Who::Internet).then(|| Caller { login: "ada@example.com".into(), tags, ..Caller::default() });
    let mut ways = Vec::new();
    for (host, port) in hosts.by_name.keys().flat_map(|host| [(host, 80), (host, 443)]) {
        let Some(client) = hosts.client(who, host, port) else { continue };
        for (name, path) in NAMES.iter().flat_map(|name| paths.iter().map(move |path| (*name, *path))) {
            let name = if name.is_empty() { format!("{host}.tail.test") } else { name.to_owned() };
            let head = Request::get(path).body(()).unwrap().into_parts().0;
            let Ok(admission) = client.admit(&client.current_port(), &name, Some(&head), caller.as_ref(), |_| {})
            else {
                continue;
            };
            let (matched, chosen) = admission.matched().unwrap();
            let has_backend = chosen.and_then(|it| it.name.as_ref()).is_some_and(|it| it.target.service == "app");
            let sent = change_path(matched.rule.rewrite_for(chosen), &matched.by.unwrap().path, path);
            ways.extend(sent.filter(|_| has_backend).map(|sent| {
                let decode = |text: &str| percent_decode_str(text).decode_utf8().unwrap().into_owned();
                (decode(&decode(&sent)).to_lowercase().replace("/x/..", ""), format!("{host}:{port} {name}{path}"))
            }));
        }
    }
    ways
}

#[test]
fn no_edit_opens_a_guarded_path() {
    let (mut admitted, mut open, mut refused) = (0, 0, 0);
    for seed in 0..150 {
        let random = &mut Rng::with_seed(seed);
        // A rule without a list is a guard against the internet.
        let (guard, outsiders) = pick(
            random,
            &[
                (json!({"allow": "tag:admin"}), &[Who::Member, Who::Internet][..]),
                (json!({"funnel": "false"}), &[Who::Internet]),
            ],
        );
        let to_root = json!({"type": "ReplacePrefixMatch", "replacePrefixMatch": "/"});
        let rewrite = json!([{"type": "URLRewrite", "urlRewrite": {"path": to_root}}]);
        let mut objects = vec![
            gateway(&json!({"funnel": "true"})),
            source(random, "guard", &guard, "/admin"),
            source(random, "open", &json!({"funnel": "true"}), "/"),
            source(random, "private", &json!({"funnel": "false"}), "/"),
            with(route("v1", &json!({}), "/v1", "app"), "/spec/rules/0/filters", rewrite),
        ];
        let mut hosts = Hosts::deciding();
        for step in 0..3 {
            hosts.apply(&objects);
            for who in outsiders {
                let ways = ways_in(&hosts, *who, &PATHS);
                let leak = ways.iter().find(|(path, _)| path.starts_with("/admin/"));
                assert_eq!(leak, None, "seed {seed}, step {step}, {who:?}: {}", json!(objects));
                open += ways_in(&hosts, *who, &["/x"]).len().min(1);
            }
            admitted += ways_in(&hosts, Who::Admin, &PATHS[..1]).len().min(1);
            refused += usize::from(!hosts.plan.problems.is_empty());
            let edited = pick(random, &[0, 1, 1, 1, 2, 3]);
            objects[edited] = edit(random, objects[edited].take());
        }
    }
    assert!(admitted > 150 && open > 150 && refused > 150, "{admitted} admitted, {open} open, {refused} refused");
}
