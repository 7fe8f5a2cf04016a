//! Seeded fuzzing of all user input. `FUZZ_RUNS` sets the number of runs, and `FUZZ_SEED` the seed.

use fastrand::Rng;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::fixtures;
use super::manifests::{self, Manifest};
use super::offline::{self, CheckReport};
use crate::migrate::migration::Migration;

const KEYS: [&str; 4] = ["db.5432", "80", "a-b.65535", "x.1"];
const VALUES: [&str; 5] =
    ["data/pg:5432", "pg:sql", "pg.data.svc.cluster.local:1", "a/b:80::PROXYv2", "a/b:80:PROXY:PROXY"];
const ANNOTATIONS: [(&str, &str); 7] = [
    ("tailport.dev/hostname", "db"),
    ("tailport.dev/tags", "tag:k8s, tag:db"),
    ("tailport.dev/proxy-group", "other"),
    ("tailport.dev/proxy-protocol", "v2"),
    ("tailport.dev/tcp-service-80", "sql"),
    ("tailport.dev/expose", "true"),
    ("tailport.dev/tailnet-target", "nas.example.ts.net"),
];
const PIECES: [&str; 24] = [
    ":",
    "::",
    "/",
    ".",
    "-",
    ",",
    " ",
    "\t",
    "\r\n",
    "\0",
    "\u{1b}[2J",
    "\u{feff}",
    "\u{a0}",
    "é",
    "İ",
    "\u{212a}",
    "٣",
    "0",
    "+",
    "65536",
    "99999999999999999999",
    "PROXY",
    "[]",
    "{}",
];

fn runs(usual: u64) -> impl Iterator<Item = (u64, Rng)> {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first = number("FUZZ_SEED", 0) << 32;
    (first..first + number("FUZZ_RUNS", usual)).map(|seed| (seed, Rng::with_seed(seed)))
}

fn mutate(text: &str, random: &mut Rng) -> String {
    let mut characters: Vec<_> = text.chars().collect();
    for _ in 0..random.usize(0..4) {
        let at = random.usize(..=characters.len());
        let end = (at + random.usize(0..3)).min(characters.len());
        let piece = match random.u8(..10) {
            0 => "a".repeat(random.usize(60..3000)),
            1 | 2 => String::new(),
            3 => random.char(..).to_string(),
            _ => random.choice(PIECES).unwrap().to_owned(),
        };
        characters.splice(at..end, piece.chars());
    }
    characters.into_iter().collect()
}

pub fn check(manifests: Vec<Manifest>) -> CheckReport {
    offline::check(manifests, fixtures::settings(), "default", &[], Timestamp::UNIX_EPOCH)
}

fn check_object(object: &Value) -> CheckReport {
    let report = check(vec![Manifest { file: String::new(), object: object.clone() }]);
    for problem in &report.problems {
        let is_printable = problem.message.len() < 1000 && !problem.message.contains(char::is_control);
        assert!(is_printable, "{object} gives {:?}", problem.message);
    }
    for row in &report.routes {
        let is_plain =
            |text: &str| text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-./: ".contains(c));
        assert!(row.host.iter().chain(&row.tags).chain([&row.backend]).all(|text| is_plain(text)), "{object}");
        assert!(row.host.as_ref().is_none_or(|host| host.len() <= 63) && row.port != Some(0), "{object}");
    }
    report
}

fn line(key: &str, value: &str) -> CheckReport {
    check_object(
        &json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "tcp-services"}, "data": {key: value}}),
    )
}

#[test]
fn a_line_gives_a_route_or_a_problem_whatever_its_case_and_padding() {
    let routes = |report: &CheckReport| json!(report.routes);
    let mut accepted = 0;
    for (seed, mut random) in runs(3000) {
        let (key, value) = (random.choice(KEYS).unwrap(), random.choice(VALUES).unwrap());
        let (key, value) = if random.bool() {
            (mutate(key, &mut random), value.to_owned())
        } else {
            (key.to_owned(), mutate(value, &mut random))
        };
        let (report, context) = (line(&key, &value), format!("seed {seed}: {key:?}: {value:?}"));
        let is_blank = value.chars().all(|c| c.is_whitespace() || c == '\u{feff}');
        assert!(is_blank || !report.routes.is_empty() || !report.problems.is_empty(), "{context} is lost");
        let upper_case = line(&key.to_ascii_uppercase(), &format!(" {}\r\n", value.to_ascii_uppercase()));
        assert_eq!(routes(&upper_case), routes(&report), "{context}");
        if let [route] = &report.routes[..] {
            accepted += 1;
            assert_eq!(routes(&line(&route.address.replace(':', "."), &route.backend)), routes(&report), "{context}");
        }
    }
    assert!(accepted > 0);
}

#[test]
fn an_annotation_has_an_effect_or_gives_a_problem() {
    let check = |annotations: &Value| {
        let (metadata, spec) =
            (json!({"name": "pg", "annotations": annotations}), json!({"ports": [{"name": "sql", "port": 5432}]}));
        check_object(&json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}))
    };
    // The annotations for a host need a route to act on.
    let route = json!({"tailport.dev/tcp-service-1": "sql"});
    let without = json!(check(&route).routes);
    for (seed, mut random) in runs(3000) {
        let (key, usual) = random.choice(ANNOTATIONS).unwrap();
        let key = if random.u8(..4) == 0 { mutate(key, &mut random) } else { key.to_owned() };
        let (mut annotations, value) = (route.clone(), mutate(usual, &mut random));
        if !key.starts_with("tailport.dev/") || value.trim().is_empty() {
            continue;
        }
        annotations[&key] = value.trim().into();
        let report = check(&annotations);
        // No row shows the PROXY protocol.
        let is_proxy_protocol = key == "tailport.dev/proxy-protocol" && value.trim().eq_ignore_ascii_case("v2");
        let has_effect = json!(report.routes) != without || is_proxy_protocol;
        assert!(has_effect || !report.problems.is_empty(), "seed {seed}: {annotations} is lost");
    }
}

#[test]
fn an_annotation_on_a_kind_that_is_not_read_gets_a_note() {
    let metadata = json!({"name": "web", "annotations": {"tailport.dev/expose": "true", "other.io/x": ""}});
    for object in [
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": metadata}),
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}),
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "spec": {"template": {"metadata": metadata}}}),
    ] {
        let notes = check_object(&object).notes;
        assert_eq!(notes.iter().map(|note| &note.key).collect::<Vec<_>>(), ["tailport.dev/expose"], "{object}");
    }
}

/// Replaces one value anywhere in an object by one of another type.
fn corrupt(value: &mut Value, random: &mut Rng) {
    let children: Vec<_> = match value {
        Value::Object(entries) => entries.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    };
    match random.choice(children) {
        Some(child) if random.u8(..4) > 0 => corrupt(child, random),
        _ => {
            *value = random.choice([json!(null), json!(-1), json!("x"), json!([1]), json!({}), json!(true)]).unwrap();
        }
    }
}

#[test]
fn a_damaged_file_is_read_or_refused_with_a_reason() {
    let samples = [include_str!("../../tests/samples/routes.yaml"), include_str!("../../tests/samples/official.yaml")];
    let mut read = 0;
    for (seed, mut random) in runs(400) {
        match manifests::parse("", mutate(random.choice(samples).unwrap(), &mut random).as_bytes()) {
            Ok(mut manifests) => {
                read += 1;
                for manifest in &mut manifests {
                    corrupt(&mut manifest.object, &mut random);
                }
                let objects: Vec<_> = manifests.iter().map(|manifest| manifest.object.clone()).collect();
                let migration = Migration::of_objects(&objects, &<_>::default());
                let added = migration.notes.iter().filter(|note| note.message.contains("new ProxyGroup")).count();
                assert!(migration.objects.len() <= manifests.len() + added, "seed {seed}");
                assert!(migration.unsupported.iter().all(|remark| !remark.message.is_empty()), "seed {seed}");
                assert!(check(manifests).problems.iter().all(|problem| !problem.message.is_empty()), "seed {seed}");
            }
            Err(cause) => assert!(cause.len() < 1000, "seed {seed}: {cause}"),
        }
    }
    assert!(read > 0);
}

#[test]
fn a_field_that_has_no_effect_is_named_and_a_harmless_annotation_is_not() {
    let base = "
{apiVersion: v1, kind: Service, metadata: {name: app}, spec: {selector: {app: app}, ports: [{port: 80}]}}
---
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {name: web}
spec: {gatewayClassName: tailport, listeners: [{name: http, protocol: HTTP, port: 80}]}
---
";
    let route = |field: &str| {
        let spec =
            format!("{{parentRefs: [{{name: web}}], rules: [{{backendRefs: [{{name: app, port: 80}}], {field}}}]}}");
        format!("{{apiVersion: gateway.networking.k8s.io/v1, kind: HTTPRoute, metadata: {{name: app}}, spec: {spec}}}")
    };
    let ingress = "
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: app, annotations: {ingress.kubernetes.io/referrer-policy: same-origin}}
spec: {ingressClassName: tailport, defaultBackend: {service: {name: app, port: {number: 80}}}}";
    for (object, expected) in [
        (route("match: [{path: {value: /public}}]"), Some("write matches")),
        (route("retry: {attempts: 3, budget: 1}"), Some("rules[0].retry.budget")),
        (route("sessionPersistence: {idleTimeout: 1m}"), Some("rules[0].sessionPersistence.idleTimeout")),
        (route("filters: [{type: CORS, cors: {allowOrigins: ['*'], later: true}}]"), Some("filters.later")),
        (ingress.to_owned(), None),
    ] {
        let report = check(manifests::parse("", format!("{base}{object}").as_bytes()).unwrap());
        let problems = json!(report.problems).to_string();
        assert!(expected.map_or(report.problems.is_empty(), |words| problems.contains(words)), "{object}: {problems}");
        assert!(report.routes.iter().any(|row| row.backend == "default/app:80"), "{object}");
    }
}
