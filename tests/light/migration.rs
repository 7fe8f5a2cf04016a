//! What people bring from the official operator and from ingress-nginx.

use std::fmt::Write;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use anyhow::{Result, ensure};
use lab::{Run, eventually};
use serde_json::{Value, json};

use crate::commands::{check, routes, tailport};
use crate::support::{World, items, text};

const OFFICIAL: &str = include_str!("../samples/official.yaml");

fn messages(findings: &Value) -> String {
    items(findings).fold(String::new(), |all, finding| all + text(&finding["message"]) + "\n")
}

#[test]
fn migrate_prints_objects_that_pass_check() -> Result<()> {
    let (code, yaml) = tailport(&["migrate", "-"], OFFICIAL)?;
    let (checked, report) = check(&yaml)?;
    let expected = [
        "db:5432 default/postgres:5432",
        "default-broker:1883 default/broker:1883",
        "10.0.0.0/8 subnet router subnets-connector",
        "nas.default:445 nas.example.ts.net:445 on the tailnet",
    ];
    assert_eq!((code, checked, routes(&report)), (0, 0, expected.map(String::from).into()), "{yaml}{report}");
    assert_eq!((&report["routes"][0]["group"], &report["routes"][0]["tags"]), (&json!("front"), &json!(["tag:db"])));
    assert_eq!((&report["routes"][1]["group"], &report["notes"]), (&json!("tuned-hosts"), &json!([])));
    assert!(yaml.contains("HTTPS_PROXY") && yaml.contains("team: iot") && !yaml.contains("31883"));

    let migration: Value = serde_json::from_str(&tailport(&["migrate", "-", "-o=json"], OFFICIAL)?.1)?;
    let notes: Vec<_> = items(&migration["notes"]).map(|remark| text(&remark["message"])).collect();
    let words = [
        "image",
        "TS_USERSPACE",
        "tuned-hosts",
        "scope services",
        "includeExposed",
        "replace the Service",
        "allow-from",
        "True",
    ];
    assert_eq!((&migration["unsupported"], notes.len()), (&json!([]), words.len()), "{migration:#}");
    for (message, word) in notes.iter().zip(words) {
        assert!(message.contains(word), "{message}");
    }
    assert_eq!(migration["objects"][0]["spec"]["metrics"], json!({"enable": true}));
    assert_eq!(tailport(&["migrate", "tests/samples/routes.yaml"], "")?.0, 0);
    for sample in ["services", "ingresses", "kinds", "classes"] {
        let case = fs::read_to_string(lab::tools::repository().join(format!("tests/samples/migrate/{sample}.yaml")))?;
        let (code, report) = check(case.split_once("#=== becomes").unwrap().1)?;
        assert_eq!(code, 0, "{sample}: {report:#}");
    }
    Ok(())
}

#[test]
fn migrate_changes_a_directory_once_and_goes_on_after_a_bad_file() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let (root, path) = (directory.path().to_str().unwrap(), |name: &str| directory.path().join(name));
    fs::create_dir_all(path("apps"))?;
    fs::write(path("a-binary.yaml"), [0xc3, 0x28])?;
    fs::write(path("settings.json"), "// not for Kubernetes\n{")?;
    fs::write(path("apps/all.YAML"), OFFICIAL)?;
    fs::set_permissions(path("apps/all.YAML"), fs::Permissions::from_mode(0o640))?;
    symlink(path("apps/all.YAML"), path("alias.yaml"))?;

    let (code, diff) = tailport(&["migrate", "--diff", root], "")?;
    assert!(code == 2 && diff.contains("a-binary.yaml: it is not text") && !diff.contains("settings.json"), "{diff}");
    assert_eq!(diff.matches("\n+apiVersion: tailport.dev/v1alpha1\n kind: Connector\n").count(), 1, "{diff}");
    assert_eq!(fs::read_to_string(path("apps/all.YAML"))?, OFFICIAL);

    fs::remove_file(path("a-binary.yaml"))?;
    assert_eq!(tailport(&["migrate", "--write", root], "")?.0, 0);
    let written = fs::read_to_string(path("apps/all.YAML"))?;
    assert!(written.starts_with("# What a user") && !written.contains("tailscale.com"), "{written}");
    assert!(path("alias.yaml").is_symlink() && fs::metadata(path("alias.yaml"))?.permissions().mode() & 0o777 == 0o640);
    assert_eq!(check(&written)?.0, 0);
    assert_eq!(
        tailport(&["migrate", "--write", root], "")?,
        (0, "# Nothing here is the official operator's.\n".into())
    );
    Ok(())
}

#[test]
fn check_reads_the_config_maps_of_ingress_nginx() -> Result<()> {
    let map = |name: &str| {
        let data = json!({"5432": "data/ledger:5432", "22": "forge/shell:22:PROXY"});
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "namespace": "edge"}, "data": data})
    };
    let (code, report) = check(map("ingress-nginx-tcp").to_string())?;
    assert_eq!((code, routes(&report)), (1, vec!["cluster:5432 data/ledger:5432".to_owned()]));
    assert!(messages(&report["notes"]).contains("tcpServicesConfigMap is edge/ingress-nginx-tcp"), "{report}");

    let ports = json!([{"port": 5432, "targetPort": 17001}]);
    let spec = json!({"type": "ExternalName", "externalName": "db.example.com", "ports": ports});
    let alias = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "ledger", "namespace": "data"}, "spec": spec});
    let (files, flags) = (format!("{}{alias}", map("ports")), ["check", "-", "--tcp-services-configmap=edge/ports"]);
    let (_, output) = tailport(&flags, &files)?;
    assert!(output.contains("cluster:5432") && output.contains("compat.ingressNginx") && !output.contains("tcpServ"));
    assert!(!tailport(&[&flags[..], &["--compat-ingress-nginx"]].concat(), &files)?.1.contains("compat.ingressNginx"));
    Ok(())
}

#[test]
fn check_passes_over_no_slip_and_quotes_whole_values() -> Result<()> {
    let (code, report) = check(OFFICIAL)?;
    assert_eq!((code, messages(&report["notes"]).matches("run tailport migrate").count()), (0, 8), "{report:#}");
    let map = |kind: &str, data: &str| {
        format!(r#"{{"apiVersion": "v1", "kind": "{kind}", "metadata": {{"name": "tcp-services"}}, "data": {data}}}"#)
    };
    for (file, words) in [
        (map("Configmap", "{}"), "write ConfigMap"),
        (map("Servcie", "{}"), "write Service"),
        (map("ConfigMap", r#"{"1": "a/b:1", "1": "a/b:2"}"#), r#"duplicate key "1""#),
        (map("ConfigMap", r#"{"1": "postgres://db:5432"}"#), r#""postgres://db:5432" is a URL"#),
        (map("ConfigMap", r#"{"1": "data/my_db:5432"}"#), r#""data/my_db:5432" has a Service name"#),
        (map("ConfigMap", r#"{"1": "data/db:5432 # old"}"#), r#""data/db:5432 # old" ends in"#),
        (map("ConfigMap", r#"{"1": "data/db:80::HTPS"}"#), r#""data/db:80::HTPS" has an unknown option"#),
    ] {
        let (code, report) = check(&file)?;
        assert!(code == 1 && messages(&report["problems"]).contains(words), "{file}: {report}");
    }
    assert_eq!(check(map("Secret", "{}"))?.0, 0);
    Ok(())
}

#[test]
fn check_takes_an_anchor_that_is_used_often_and_refuses_a_bomb() -> Result<()> {
    let mut file =
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: tcp-services}\ndata:\n  '1': &db a/db:1\n".to_owned();
    (2..=151).try_for_each(|port| writeln!(file, "  '{port}': *db"))?;
    let (code, report) = check(&file)?;
    assert_eq!((code, routes(&report).len()), (0, 151));

    for seed in ["x".to_owned(), "x".repeat(100_000)] {
        let mut bomb = format!("a0: &a0 {seed}\n");
        (1..20)
            .try_for_each(|level| writeln!(bomb, "a{level}: &a{level} [{}]", format!("*a{},", level - 1).repeat(9)))?;
        let (code, report) = check(&bomb)?;
        assert!(code == 1 && messages(&report["problems"]).contains("not valid YAML"), "{report}");
    }
    Ok(())
}

#[test]
fn a_class_gives_its_groups_a_service_monitor_and_warns_of_a_missing_limit() -> Result<()> {
    let world = World::light(&[])?;
    world.kube.patch("ProxyGroup", "default", &json!({"spec": {"proxyClass": "watched"}}))?;
    let metrics = json!({"enable": true, "serviceMonitor": {"enable": true, "labels": {"release": "prometheus"}}});
    let pod = json!({"tailscaleContainer": {"resources": {"requests": {"cpu": "10m"}}}});
    world.kube.apply("ProxyClass", "watched", json!({"spec": {"metrics": metrics, "statefulSet": {"pod": pod}}}))?;
    world.wait_for_event("watched", &["Warning NoMemoryLimit", "limits.memory"])?;
    world.wait_for_event("watched", &["Warning NoServiceMonitor", "Prometheus Operator"])?;

    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com", "scope": "Namespaced",
            "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    });
    world.kubectl(&["apply", "--filename", &world.sandbox.write("monitors.json", definition.to_string())?])?;
    let monitors = || -> Result<Vec<Value>> {
        let list = world.command("kubectl").args(["get", "servicemonitors", "-n", "tailport", "-o", "json"]).run()?;
        Ok(items(&serde_json::from_str::<Value>(&list)?["items"]).cloned().collect())
    };
    eventually("the CRD is served", monitors)?;
    world.kube.apply("ProxyClass", "watched", json!({"spec": {"metrics": metrics}}))?;
    let monitor = eventually("the group has a ServiceMonitor", || monitors()?.pop().ok_or(anyhow::anyhow!("none")))?;
    assert_eq!(monitor["metadata"]["labels"]["release"], "prometheus");

    // Follow the selectors as Prometheus would.
    let service = world.kube.get("Service", "tailport/tailport-default-metrics")?;
    let pod = eventually("the group has a pod", || world.kube.get("Pod", "tailport/tailport-default-0"))?;
    for (selector, object) in
        [(&monitor["spec"]["selector"]["matchLabels"], &service), (&service["spec"]["selector"], &pod)]
    {
        assert!(selector.as_object().unwrap().iter().all(|(key, value)| object["metadata"]["labels"][key] == *value));
    }
    let port = &service["spec"]["ports"][0];
    assert_eq!(monitor["spec"]["endpoints"][0]["port"], port["name"]);
    assert_eq!(port["targetPort"], pod["spec"]["containers"][0]["ports"][0]["name"]);

    world.kube.apply("ProxyClass", "watched", json!({"spec": {"metrics": {"enable": false}}}))?;
    eventually("both are removed", || {
        ensure!(monitors()?.is_empty() && !world.kube.exists("Service", "tailport/tailport-default-metrics")?);
        Ok(())
    })
}
