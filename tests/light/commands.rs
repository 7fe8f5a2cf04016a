//! The commands that need no cluster.

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::Result;
use lab::{Run, tools};
use serde_json::{Value, json};

use crate::support::{World, items, text};

const ROUTES: &str = include_str!("../samples/routes.yaml");

/// The exit code, and all that was printed.
pub fn tailport(arguments: &[&str], input: impl AsRef<[u8]>) -> Result<(i32, String)> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tailport"));
    command.args(arguments).env_clear().current_dir(tools::repository());
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let _ = child.stdin.take().unwrap().write_all(input.as_ref()); // it may stop reading
    let output = child.wait_with_output()?;
    Ok((output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat())?))
}

pub fn check(input: impl AsRef<[u8]>) -> Result<(i32, Value)> {
    let (code, output) = tailport(&["check", "-", "-o", "json"], input)?;
    Ok((code, serde_json::from_str(&output)?))
}

pub fn routes(report: &Value) -> Vec<String> {
    items(&report["routes"]).map(|route| format!("{} {}", text(&route["address"]), text(&route["backend"]))).collect()
}

#[test]
fn check_accepts_the_manuals_https_examples_and_finds_their_typos() -> Result<()> {
    let mut examples = String::new();
    for page in ["https", "certificates", "access"] {
        let text = std::fs::read_to_string(tools::repository().join(format!("docs/{page}.md")))?;
        examples
            .extend(text.split("```").filter_map(|block| block.strip_prefix("yaml")).flat_map(|yaml| ["---", yaml]));
    }
    let (code, report) = check(&examples)?;
    let served = items(&report["routes"]).map(|row| format!("{} {}", text(&row["address"]), text(&row["serves"])));
    let served: Vec<_> = served.collect();
    assert_eq!((code, served.len()), (0, 12), "{report:#}");
    for route in ["wiki:443 HTTPS", "git:22 ", "mq:8883 TLS", "shop:443 shop.example.com/* HTTPS", "grafana:80 HTTP"] {
        assert!(served.contains(&route.to_owned()), "{served:?}");
    }
    for (right, wrong) in [("::HTTPS", "::HTPS"), ("tailport.dev/allow", "tailport.dev/alow"), ("*@example.com", "*")] {
        let (code, report) = check(examples.replace(right, wrong))?;
        assert!(code == 1 && report["problems"].to_string().contains("closed"), "{wrong}: {report:#}");
    }
    Ok(())
}

#[test]
fn check_reads_manifests_however_they_are_saved() -> Result<()> {
    let (code, clean) = check(ROUTES)?;
    let expected = [
        "cluster:1883 iot/broker:1883",
        "data-postgres:5432 data/postgres:5432",
        "data-postgres:8125/UDP data/postgres:8125",
        "db:5432 data/postgres:sql",
    ];
    assert_eq!((code, routes(&clean)), (0, expected.map(String::from).into()));
    assert!(text(&clean["notes"][0]["message"]).contains("iot/broker is not in the files"));

    let objects: Vec<Value> = serde_saphyr::from_multiple(ROUTES)?;
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    for variant in [
        format!("\u{feff}{}", ROUTES.replace('\n', "\r\n")).into_bytes(),
        format!("---\n# empty\n---\n{}---\n", ROUTES.replace("---\n", "---\n\u{feff}")).into_bytes(),
        format!("\u{feff}{ROUTES}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("{list:#}").replace("  ", "\t").into_bytes(),
        format!("{}\n{}", objects[0], objects[1]).into_bytes(),
        serde_saphyr::to_string(&list)?.into_bytes(),
        ROUTES.replace("  namespace: tailport\n", "").into_bytes(),
    ] {
        assert_eq!(check(&variant)?, (0, clean.clone()), "{}", String::from_utf8_lossy(&variant));
    }
    let (code, unread) = check(ROUTES.replace("name: tcp-services", "name: routes"))?;
    assert_eq!((code, routes(&unread).len(), text(&unread["notes"][0]["reason"])), (0, 2, "NotRead"));
    let (_, shown) = tailport(&["check", "tests/samples/routes.yaml"], "")?;
    assert!(shown.starts_with("ADDRESS") && !shown.contains('\u{1b}'), "{shown}");
    Ok(())
}

#[test]
fn check_names_the_file_object_and_key_of_every_problem() -> Result<()> {
    let lines = "  db.99999: data/postgres:sql\n  web.80: data/postgres:http\n  ssh.22: 22\n  data-postgres.1: data/postgres:sql\n  1883:";
    let (code, report) = check(
        ROUTES.replace("  1883:", lines).replace("/expose: \"true\"", "/expose: \"true\"\n    tailport.dev/tag: a"),
    )?;
    let problems: Vec<_> = items(&report["problems"])
        .map(|problem| ["file", "object", "key", "reason"].map(|field| text(&problem[field])).join(", "))
        .collect();
    let expected = [
        "ConfigMap tailport/tcp-services, ssh.22, InvalidObject",
        "ConfigMap tailport/tcp-services, db.99999, InvalidEntry",
        "ConfigMap tailport/tcp-services, web.80, PortNotFound",
        "Service data/postgres, port 5432/TCP, HostTaken",
        "Service data/postgres, port 8125/UDP, HostTaken",
        "Service data/postgres, tailport.dev/tag, UnknownAnnotation",
    ];
    assert_eq!((code, problems), (1, expected.map(|rest| format!("standard input, {rest}")).into()));
    assert!(routes(&report).contains(&"db:5432 data/postgres:sql".to_owned()));

    for (input, words) in [
        ("kind: Secret\nstringData: {password: hunter2\n".to_owned(), "not valid YAML"),
        (ROUTES.replace("  1883:", "  db.5432:"), "duplicate"),
        ("db.5432: data/postgres:5432\n".to_owned(), "lacks apiVersion or kind"),
        ("#".repeat(33 << 20), "larger than 32 MiB"),
    ] {
        let (code, output) = tailport(&["check", "-", "tests/samples/routes.yaml"], input)?;
        assert!(
            code == 1 && output.contains(words) && output.contains("db:5432") && !output.contains("hunter2"),
            "{output}"
        );
    }
    assert_eq!(tailport(&["check", "missing.yaml"], "")?.0, 2);
    Ok(())
}

#[test]
fn check_takes_the_settings_from_a_rendered_chart() -> Result<()> {
    tools::prepare()?;
    let rendered = tools::command("helm")
        .args([
            "template",
            "x",
            "--namespace=net",
            "--include-crds",
            "--set=sharedHostname=office,tcp.22=ops/bastion:22",
        ])
        .arg(tools::repository().join("deploy/chart"))
        .run()?;
    let (code, report) = check(&rendered)?;
    assert_eq!((code, routes(&report)), (0, vec!["office:22 ops/bastion:22".to_owned()]));
    let (code, report) =
        check(format!("{rendered}\n---\n{}", ROUTES.replace("\"true\"", "\"true\"\n    tailport.dev/tags: tag:db")))?;
    assert_eq!((code, text(&report["problems"][0]["reason"])), (1, "NotAllowed"));
    assert_eq!(tailport(&["check", "deploy/examples/postgres.yaml", "deploy/examples/team.yaml"], "")?.0, 0);
    Ok(())
}

#[test]
fn check_validates_groups_as_the_api_server_and_the_operator_would() -> Result<()> {
    let with = |spec: &str, more: &str| {
        let group = format!(
            "{{apiVersion: tailport.dev/v1alpha1, kind: ProxyGroup, metadata: {{name: default}}, spec: {{type: ingress, {spec}}}}}"
        );
        let (code, report) = check(format!(
            "{ROUTES}---\n{group}\n---\n{{apiVersion: v1, kind: Namespace, metadata: {{name: {more}}}}}"
        ))?;
        anyhow::Ok((code, format!("{} {}", report["problems"], report["notes"])))
    };
    for (spec, namespace, code, words) in [
        ("allowedNamespaces: {matchLabels: {kubernetes.io/metadata.name: data}}", "data", 0, "[] "),
        ("allowedNamespaces: {matchLabels: {team: db}}", "other", 0, "its labels were not checked"),
        ("allowedNamespaces: {matchLabels: {team: db}}", "data", 1, "may not use the group"),
        ("allowedNamespaces: {matchLabel: {team: db}}", "data", 1, "spec.allowedNamespaces.matchLabel"),
        ("allowedNamespaces: {}, tags: [k8s]", "data", 1, "tag:"),
    ] {
        let outcome = with(spec, namespace)?;
        assert!(outcome.0 == code && outcome.1.contains(words), "{spec}: {outcome:?}");
    }
    Ok(())
}

#[test]
fn kubectl_finds_the_plugin_and_bash_loads_the_completions() -> Result<()> {
    tools::prepare()?;
    let directory = std::path::Path::new(env!("CARGO_BIN_EXE_kubectl-tailport")).parent().unwrap();
    let shell = |script| {
        let script = format!(r#"PATH="{}:$PATH"; {script}"#, directory.display());
        tools::command("bash").args(["-ec", &script]).current_dir(tools::repository()).run()
    };
    assert!(shell("kubectl tailport check tests/samples/routes.yaml")?.contains("db:5432"));
    let complete = r#"source <(tailport completions bash); COMP_WORDS=(tailport doc); COMP_CWORD=1; _tailport tailport doc tailport; echo "${COMPREPLY[@]}""#;
    assert_eq!(shell(complete)?, "doctor\n");
    Ok(())
}

#[test]
fn a_cluster_on_loopback_is_reached_without_the_http_proxy_as_by_kubectl() -> Result<()> {
    let world = World::light(&["proxy.env[0].name=HTTPS_PROXY,proxy.env[0].value=http://127.0.0.1:1"])?;
    world.add_hosts(&["db"])?;
    for command in [&["kubectl", "get", "proxygroups"][..], &["tailport", "status"]] {
        world.command(command[0]).args(&command[1..]).env("HTTPS_PROXY", "http://127.0.0.1:1").run()?;
    }
    let version = world.command("tailport").arg("--version").run()?;
    assert!(version.starts_with(concat!("tailport ", env!("CARGO_PKG_VERSION"), " (commit ")), "{version}");
    assert!(world.sandbox.logs("pod-tailport-default-0")?.lines().next().unwrap().contains("commit="));
    Ok(())
}
