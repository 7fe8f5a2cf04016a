//! Each file in `tests/samples/migrate` has an input, a line `#=== becomes`, and the text after `--write`. Its lines
//! `#> ` each give a remark: its kind, its line, and some of its words.

use serde_json::json;

use super::Options;
use super::adoption::{Kind, OriginalSettings};
use super::migration::{Input, Migration};
use crate::inspect::{fixtures, manifests};

const CASES: [(&str, &str); 12] = [
    ("relays", include_str!("../../tests/samples/migrate/relays.yaml")),
    ("services", include_str!("../../tests/samples/migrate/services.yaml")),
    ("ingresses", include_str!("../../tests/samples/migrate/ingresses.yaml")),
    ("kinds", include_str!("../../tests/samples/migrate/kinds.yaml")),
    ("classes", include_str!("../../tests/samples/migrate/classes.yaml")),
    ("values", include_str!("../../tests/samples/migrate/values.yaml")),
    ("patches", include_str!("../../tests/samples/migrate/patches.yaml")),
    ("layout", include_str!("../../tests/samples/migrate/layout.yaml")),
    ("odd-places", include_str!("../../tests/samples/migrate/odd-places.yaml")),
    ("by-hand", include_str!("../../tests/samples/migrate/by-hand.yaml")),
    ("meaning", include_str!("../../tests/samples/migrate/meaning.yaml")),
    ("template", include_str!("../../tests/samples/migrate/template.yaml")),
];

fn migrate(text: &str) -> Migration {
    let input = Input { name: "file.yaml".into(), bytes: text.into(), is_named: true };
    Migration::of_files(&[input], &Options { in_place: true, ..Options::default() })
}

fn written(text: &str) -> String {
    migrate(text).changed.pop().map_or(text.to_owned(), |change| change.after)
}

/// The input, the expected text, and the expected remarks.
fn split(case: &str) -> (&str, &str, Vec<&str>) {
    let (texts, remarks) = case.split_once("#> ").unwrap_or((case, ""));
    let (before, after) = texts.split_once("#=== becomes\n").unwrap_or((texts, texts));
    (before, after, remarks.split("#> ").map(str::trim).filter(|remark| !remark.is_empty()).collect())
}

#[test]
fn each_sample_becomes_its_expected_text_with_exactly_its_remarks() {
    let mut failures = Vec::new();
    for (name, case) in CASES {
        let ((before, after, mut expected), migration) = (split(case), migrate(split(case).0));
        if written(before) != after {
            failures.push(format!("{name}: {}", similar::TextDiff::from_lines(after, &written(before)).unified_diff()));
        }
        let all = [("unsupported", migration.unsupported), ("note", migration.notes), ("error", migration.unreadable)];
        for (kind, remark) in all.iter().flat_map(|(kind, remarks)| remarks.iter().map(move |remark| (kind, remark))) {
            let place = format!("{kind} {} ", remark.line.unwrap_or_default());
            let matches =
                |wanted: &&str| wanted.strip_prefix(&place).is_some_and(|words| remark.message.contains(words));
            match expected.iter().position(matches) {
                Some(found) => drop(expected.remove(found)),
                None => failures.push(format!("{name}: unexpected: {place}{}", remark.message)),
            }
        }
        failures.extend(expected.iter().map(|remark| format!("{name}: missing: {remark}")));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_second_run_changes_nothing_and_still_names_what_is_left() {
    for (name, case) in CASES {
        let (before, after, _) = split(case);
        assert_eq!(written(after), after, "{name}");
        assert_eq!(migrate(after).unsupported.len(), migrate(before).unsupported.len(), "{name}");
    }
}

#[test]
fn line_ends_a_byte_order_mark_and_a_missing_last_line_end_stay() {
    for (name, case) in CASES {
        let (before, after, _) = split(case);
        let saved = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
        assert_eq!(written(&saved(before)), saved(after), "{name}");
        assert_eq!(written(before.trim_end()).trim_end(), after.trim_end(), "{name}");
    }
}

#[test]
fn what_tailports_defaults_close_is_named_with_its_setting() {
    for (service, words) in [
        ("annotations: {tailscale.com/expose: 'true'}}, spec: {selector: {a: b}", &["bypass-identity"][..]),
        ("}, spec: {type: ExternalName", &["insecure-backend", "allowExternalBackends"]),
    ] {
        let migration = migrate(&format!(
            "{{apiVersion: v1, kind: Service, metadata: {{name: app, {service}}}}}\n---\n\
             {{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {{name: web}}, \
               spec: {{ingressClassName: tailscale, defaultBackend: {{service: {{name: app}}}}}}}}"
        ));
        for word in words {
            assert!(migration.notes.iter().any(|note| note.message.contains(word)), "{word}");
        }
    }
}

fn checked(text: &str, nginx_classes: &[&str]) -> Migration {
    let options =
        Options { nginx_classes: nginx_classes.iter().map(ToString::to_string).collect(), ..Options::default() };
    let mut migration =
        Migration::of_files(&[Input { name: "a".into(), bytes: text.into(), is_named: true }], &options);
    migration.check(fixtures::settings(), fixtures::NOW);
    migration
}

#[test]
fn what_check_finds_in_the_result_is_a_problem_on_every_run() {
    let connector = "{apiVersion: tailscale.com/v1alpha1, kind: Connector, metadata: {name: home}, \
                      spec: {subnetRouter: {advertiseRoutes: [192.0.2.0/24, 192.0.2.30/32]}}}";
    for text in [connector.to_owned(), written(connector)] {
        assert!(checked(&text, &[]).problems[0].message.contains("192.0.2.30/32"));
    }
    for (name, case) in CASES {
        let problems = checked(split(case).0, &[]).problems;
        assert!(problems.is_empty(), "{name}: {}", json!(problems));
    }
}

#[test]
fn only_the_named_class_of_nginx_is_changed_and_the_rest_is_counted() {
    let ingress = |name: &str, class: &str, annotation: &str| {
        format!(
            "{{apiVersion: networking.k8s.io/v1, kind: Ingress, \
               metadata: {{name: {name}, annotations: {{nginx.ingress.kubernetes.io/{annotation}}}}}, \
               spec: {{ingressClassName: {class}, defaultBackend: {{service: {{name: app, port: {{number: 443}}}}}}}}}}\n---\n"
        )
    };
    let text = ingress("a", "inside", "app-root: /a")
        + &ingress("b", "inside", "server-snippet: deny all")
        + &ingress("c", "outside", "app-root: /a")
        + "solvers: [{http01: {ingress: {class: inside}}}]\n---\ningress: {enabled: true, className: inside}";
    let left = checked(&text, &[]);
    assert!(left.changed.is_empty() && left.notes[0].message.contains("3 Ingresses"), "{}", json!(left));

    let moved = checked(&text, &["inside"]);
    let expected =
        text.replace("ClassName: inside", "ClassName: tailport").replace("className: inside", "className: tailport");
    assert_eq!(moved.changed[0].after, expected);
    assert!(moved.problems.iter().map(|problem| &problem.object).eq(["Ingress b"]), "{}", json!(moved.problems));
    for words in
        ["1 Ingress of ingress-nginx is left out; to move it, add --nginx-class outside", "set backend-protocol"]
    {
        assert!(moved.notes.iter().any(|note| note.message.contains(words)), "{}", json!(moved.notes));
    }
}

#[test]
fn a_class_is_found_in_patches_and_parameters_but_not_taken_from_a_controller() {
    let patch = "patches:\n- patch: |\n    - op: replace\n      path: /spec/ingressClassName\n      value: CLASS\n";
    for (text, is_changed) in [
        (patch, true),
        ("parameters: [{name: ingress.ingressClassName, value: CLASS}]", true),
        ("ingress: {className: CLASS}", true),
        ("parameters: [{name: controller.ingressClass, value: CLASS}]", false),
        ("controller: {enabled: true, ingressClass: CLASS}", false),
        ("clusterIssuer: {enabled: true, ingressClass: CLASS}", false),
    ] {
        let after = checked(&text.replace("CLASS", "nginx"), &["nginx"]).changed.pop().map(|change| change.after);
        assert_eq!(after, is_changed.then(|| text.replace("CLASS", "tailport")), "{text}");
    }
    assert_eq!(written(&patch.replace("CLASS", "tailscale")), patch.replace("CLASS", "tailport"));

    let annotated = |name: &str| format!("annotations: {{nginx.ingress.kubernetes.io/{name}: /a}}");
    let apart =
        checked(&format!("ingress: {{className: tailscale}}\n---\ningress: {{{}}}", annotated("app-root")), &[]);
    assert!(apart.notes.iter().any(|note| note.message.contains("start to work")));
    let refused = checked(&format!("ingress: {{className: nginx, {}}}", annotated("server-snippet")), &["nginx"]);
    assert!(refused.unsupported[0].message.contains("server-snippet"));
}

#[test]
fn json_stays_json() {
    let service = json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "db", "labels": {"tailscale.com/proxy-class": "x"}},
        "spec": {"type": "LoadBalancer", "loadBalancerClass": "tailscale", "ports": [{"nodePort": 31000, "port": 1}]},
    });
    let expected = json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "db", "annotations": {"tailport.dev/ip-mode": "VIP"}},
        "spec": {
            "type": "LoadBalancer", "loadBalancerClass": "tailport.dev/tailnet", "ports": [{"port": 1}],
            "allocateLoadBalancerNodePorts": false,
        },
    });
    for text in [service.to_string(), format!("{service:#}\n")] {
        assert_eq!(serde_json::from_str::<serde_json::Value>(&written(&text)).unwrap(), expected);
    }
}

#[test]
fn a_file_that_cannot_be_edited_is_left_and_named() {
    let service = "{apiVersion: v1, kind: Service, metadata: {name: a, annotations: {tailscale.com/expose: 'true'}}";
    let encrypted = migrate(&format!("{service}, sops: {{mac: x}}}}"));
    assert!(encrypted.changed.is_empty() && encrypted.unsupported[0].message.contains("SOPS"));
    let bytes = format!("\u{feff}{service}}}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let options = Options { in_place: true, ..Options::default() };
    let wide = Migration::of_files(&[Input { name: "a".into(), bytes, is_named: true }], &options);
    assert!(wide.changed.is_empty() && wide.unsupported[0].message.contains("UTF-8"));
}

/// Lines are deleted, repeated and swapped. Whatever comes of that, an edit reads back as the converted objects.
#[test]
fn a_damaged_sample_is_never_damaged_further_or_passed_over() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut lines: Vec<_> = split(random.choice(CASES).unwrap().1).0.lines().collect();
        for _ in 0..3 {
            let (one, other) = (random.usize(..lines.len()), random.usize(..lines.len()));
            match random.u8(..3) {
                0 => drop(lines.remove(one)),
                1 => lines.insert(one, lines[other]),
                _ => lines.swap(one, other),
            }
        }
        let text = lines.join("\n");
        let Migration { objects, unsupported, notes, unreadable, changed, .. } = migrate(&text);
        assert!(objects.len() + unsupported.len() + notes.len() + unreadable.len() > 0, "seed {seed}");
        if let Some(change) = changed.first().filter(|_| unsupported.is_empty()) {
            let after = manifests::documents(&change.after).unwrap();
            assert!(objects.iter().all(|object| after.contains(object)), "seed {seed}");
        }
    }
}

#[test]
fn an_adopted_ingress_gets_its_devices_name_and_can_be_given_back() {
    let ingress = json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "Ingress",
        "metadata": {"name": "web", "annotations": {"tailscale.com/funnel": "true", "nginx.ingress.kubernetes.io/app-root": "/a"}, "finalizers": ["tailscale.com/finalizer"]},
        "spec": {"ingressClassName": "private", "tls": [{"hosts": ["web"]}], "rules": [{"host": "web"}]},
    });
    let original = OriginalSettings::of(Kind::Ingress, &ingress).unwrap();
    assert_eq!(original.asked_name(&ingress).as_deref(), Some("web"));
    let (mut ours, obstacles) = original.for_tailport(&ingress, "web-1", None);
    let spec = json!({"ingressClassName": "tailport", "tls": [{"hosts": ["web-1"]}], "rules": [{"host": "web-1"}]});
    assert_eq!((&ours["spec"], &ours["metadata"]["finalizers"], obstacles.len()), (&spec, &json!([]), 0));
    assert_eq!(ours["metadata"]["annotations"]["tailport.dev/funnel"], "true");
    assert!(ours["metadata"]["annotations"]["nginx.ingress.kubernetes.io/app-root"].is_null());

    let original = OriginalSettings::recorded(Kind::Ingress, &ours).unwrap();
    original.detach(&mut ours);
    original.give_back(&mut ours);
    for field in ["/metadata/annotations", "/spec/ingressClassName"] {
        assert_eq!(ours.pointer(field), ingress.pointer(field));
    }
}

#[test]
fn migrate_leaves_the_record_of_an_adoption_alone() {
    for (key, value, kind) in [("expose", "true", "ClusterIP"), ("tailnet-ip", "100.64.0.9", "ExternalName")] {
        let service = json!({
            "apiVersion": "v1", "kind": "Service",
            "metadata": {"name": "db", "annotations": {format!("tailscale.com/{key}"): value}},
            "spec": {"type": kind, "ports": [{"port": 80}]},
        });
        let (ours, _) = OriginalSettings::of(Kind::Service, &service).unwrap().for_tailport(&service, "db", None);
        let migration = migrate(&format!("{ours:#}"));
        assert!(migration.changed.is_empty() && migration.unsupported.is_empty(), "{key}");
    }
}

#[test]
fn the_released_record_of_an_adoption_opens() {
    let record = r#"{"annotations":{"tailscale.com/hostname":"db"},"loadBalancer":{"sourceRanges":null,"allocateNodePorts":true,"externalTrafficPolicy":"Local"}}"#;
    let mut service = json!({"metadata": {"annotations": {"adopt.tailport.dev/original": record}}, "spec": {}});
    OriginalSettings::recorded(Kind::Service, &service).unwrap().give_back(&mut service);
    let spec = json!({
        "type": "LoadBalancer", "loadBalancerClass": "tailscale", "allocateLoadBalancerNodePorts": true,
        "externalTrafficPolicy": "Local",
    });
    assert_eq!(service, json!({"metadata": {"annotations": {"tailscale.com/hostname": "db"}}, "spec": spec}));
}
