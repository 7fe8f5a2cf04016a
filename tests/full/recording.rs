//! Recordings of kubectl, beside those of the official operator's API server proxy.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use lab::{Layout, Run, eventually, official};
use serde_json::{Value, json};

use crate::support::{World, items, signal, text};

const OURS: &str = "kube";
const THEIRS: &str = "tailscale-operator";

struct Recorded {
    world: World,
    ca: String,
}

impl Recorded {
    fn grant(&self, mut grant: Value) -> Result<()> {
        grant["impersonate"] = json!({"groups": ["system:masters"]});
        self.world.tailnet.lab_api.set(&json!({"packetFilter": [
            {"SrcIPs": ["*"], "DstPorts": [{"IP": "*", "Ports": {"First": 0, "Last": 65535}}]},
            {"SrcIPs": ["*"], "CapGrant": [{"Dsts": ["0.0.0.0/0", "::/0"], "CapMap": {"tailscale.com/cap/kubernetes": [grant]}}]},
        ]}))
    }

    fn shell(&self, host: &str, websockets: bool, line: &str) -> Command {
        let kubectl = format!(
            "kubectl -n data --server=https://{host}.tailnet.test --token=x --certificate-authority={}",
            self.ca
        );
        let mut shell = self.world.command("sh");
        shell.env("KUBECONFIG", "/dev/null").env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", websockets.to_string());
        shell.env("K", kubectl).env("SHELL", "/bin/sh").args(["-c", line]);
        shell
    }

    fn run(&self, line: &str) -> Result<String> {
        self.shell(OURS, true, line).run()
    }

    /// Empties the recorder's file, once it has this text.
    fn take(&self, file: &str, last: &str) -> Result<Vec<Value>> {
        let path = self.world.sandbox.path(file);
        let lines = eventually("the recorder has it", || {
            let lines = fs::read_to_string(&path)?;
            ensure!(lines.contains(last) && lines.ends_with('\n'), "{lines}");
            Ok(lines)
        })?;
        fs::write(path, "")?;
        Ok(lines.lines().filter(|line| !line.is_empty()).map(serde_json::from_str).collect::<Result<_, _>>()?)
    }

    /// The header, the output and the resizes.
    fn cast(&self, last: &str) -> Result<(Value, String, Vec<String>)> {
        let mut lines = self.take("casts", last)?;
        let of = |code: &str| {
            lines.iter().filter(|line| line[1] == code).map(|line| text(&line[2]).to_owned()).collect::<Vec<_>>()
        };
        let (output, resizes) = (of("o").concat(), of("r"));
        lines[0]["timestamp"].take();
        Ok((lines.swap_remove(0), output, resizes))
    }

    fn in_terminal(&self, host: &str, websockets: bool) -> Result<()> {
        let remote = "until stty size 2>/dev/null | grep -q 100; do :; done; echo ready; until stty size | grep -q 90; do :; done; echo resized | tr a-z A-Z";
        let line =
            format!(r#"exec script -qec 'stty cols 100 rows 30; tty; $K exec -it app -- sh -c "{remote}"' /dev/null"#);
        let mut child = self.shell(host, websockets, &line).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        let terminal = lines.next().context("no terminal")?;
        ensure!(lines.any(|line| line.contains("ready")));
        self.world.command("stty").args(["-F", terminal.trim(), "cols", "90"]).run()?;
        ensure!(lines.any(|line| line.contains("RESIZED")) && child.wait()?.success());
        Ok(())
    }

    /// Returns once the session runs. It then prints much for each line of its input.
    fn start_session(&self) -> Result<std::process::Child> {
        let line = "exec $K exec -i app -- sh -c 'echo started; while read line; do seq 1000000; done; echo ended'";
        let child =
            self.shell(OURS, true, line).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        self.take("casts", "started\\n").map(|_| child)
    }

    fn failures(&self) -> Result<String> {
        let metrics = self.world.kubectl(&[
            "get",
            "--raw",
            "/api/v1/namespaces/tailport/pods/tailport-api-0:8080/proxy/metrics",
        ])?;
        let series = r#"tailport_recordings_total{kind="session",result="failed"} "#;
        Ok(metrics.lines().find_map(|line| line.strip_prefix(series)).unwrap_or("0").to_owned())
    }
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn sessions_and_requests_are_recorded_as_the_official_proxy_does_on_the_mock() -> Result<()> {
    let world = World::full(Layout::default())?;
    let acme = world.start_acme()?;
    world.tailnet.lab_api.set(&json!({"certificates": true}))?;
    let values = acme.helm_values();
    world.install_and_wait(&[&values[0], &values[1], "apiServerProxy.allowImpersonation=true"])?;
    world.apply_group("api", json!({"type": "kube-apiserver", "replicas": 1, "kubeAPIServer": {"hostname": OURS}}))?;
    world.install_official_with(Some(&acme), &["apiServerProxyConfig.mode=true"])?;
    world.run_pod("data/app", "app", "while sleep 0.2; do echo tick; done")?;
    world.sandbox.expect_warnings(&["a recording has failed"])?;
    let address = format!("{}:7900", world.tailnet.device("laptop")?.addresses[0]);
    let recorder = world.sandbox.daemon(
        "recorder",
        world.command("lab-web").arg("-recordings").arg(world.sandbox.path("")).args(["record", &address]),
    )?;
    let lab = Recorded { world, ca: acme.root };

    lab.grant(json!({"recorderAddrs": [address], "enforceRecorder": true}))?;
    for host in [OURS, THEIRS] {
        eventually("the proxy answers", || lab.shell(host, true, "$K get pod app --request-timeout=20s").run())?;
    }
    let casts = |host, websockets| -> Result<_> {
        assert_eq!(lab.shell(host, websockets, "echo typed | $K exec -i app -- tr a-z A-Z").run()?, "TYPED\n");
        let plain = lab.cast("TYPED")?;
        lab.in_terminal(host, websockets)?;
        let terminal = lab.cast("RESIZED")?;
        lab.shell(host, websockets, "$K attach app | head -n 1").run()?;
        Ok((plain, terminal, lab.cast("tick")?.0))
    };
    // Over SPDY the official proxy can lose a short command's output. It also swaps the numbers of a resize.
    let mut theirs = casts(THEIRS, true)?;
    assert_eq!(std::mem::replace(&mut theirs.1.2, vec!["90x30".to_owned()]), ["30x90"]);
    assert_eq!((&theirs.1.0["width"], text(&theirs.2["srcNodeUser"])), (&json!(100), "lab@tailnet.test"));
    for websockets in [true, false] {
        assert_eq!(casts(OURS, websockets)?, theirs, "WebSocket: {websockets}");
    }

    lab.grant(json!({"recorderAddrs": [address], "enforceRecorder": true, "enableEvents": true}))?;
    let requests = "$K get --raw /version; $K get --raw '/apis/apps/v1/namespaces/data/deployments?labelSelector=a&fieldSelector=metadata.name=b'; \
                    $K get --raw /api/v1/namespaces/data/status; $K delete --raw '/api/v1/namespaces/data/limitranges'; \
                    echo '{\"metadata\": {\"name\": \"made\"}}' | $K create --raw '/api/v1/namespaces/data/configmaps?dryRun=All' -f -";
    let events = [OURS, THEIRS].map(|host| {
        eventually("the grant applies", || {
            ensure!(lab.shell(host, true, requests).run()?.contains("made"));
            ensure!(fs::read_to_string(lab.world.sandbox.path("events"))?.contains("dryRun"));
            let mut events = lab.take("events", "dryRun")?;
            // Some wrappers of kubectl make requests of their own.
            events.retain(|event| text(&event["userAgent"]).starts_with("kubectl/"));
            for event in &mut events {
                event["timestamp"].take();
            }
            ensure!(events.len() == 5, "{events:?}");
            Ok(events)
        })
        .unwrap()
    });
    assert_eq!(events[0], events[1]);

    // A recorder that goes silent, and then one that dies.
    let finish = |mut session: std::process::Child| -> Result<bool> {
        std::io::Write::write_all(&mut session.stdin.take().unwrap(), b"1\n2\n3\n")?;
        Ok(session.wait_with_output()?.stdout.ends_with(b"ended\n"))
    };
    let stalled = lab.world.sandbox.path("stalled");
    let mut enforced = lab.start_session()?;
    lab.grant(json!({"recorderAddrs": [address]}))?;
    eventually("the grant applies", || {
        fs::write(lab.world.sandbox.path("events"), "")?;
        lab.run("$K get --raw /version")?;
        ensure!(fs::read(lab.world.sandbox.path("events"))?.is_empty());
        Ok(())
    })?;
    let (optional, input) = (lab.start_session()?, enforced.stdin.take());
    fs::write(&stalled, "")?;
    assert!(finish(optional)?);
    assert!(!enforced.wait()?.success());
    drop(input);
    assert_eq!(lab.failures()?, "2");
    fs::remove_file(stalled)?;

    let optional = lab.start_session()?;
    lab.grant(json!({"enforceRecorder": true}))?;
    eventually("a grant without a recorder admits nothing", || {
        ensure!(
            lab.run("$K get --raw /version").is_err_and(|error| error.to_string().contains("no recorder that exists"))
        );
        Ok(())
    })?;
    lab.grant(json!({"recorderAddrs": [address], "enforceRecorder": true}))?;
    eventually("the grant applies", || lab.run("$K get --raw /version"))?;
    let mut enforced = lab.start_session()?;
    let _input = enforced.stdin.take();
    signal(recorder, "KILL")?;
    assert!(!enforced.wait()?.success() && finish(optional)?);
    assert!(lab.run("$K exec app -- touch /tmp/ran").unwrap_err().to_string().contains("no recorder took"));
    assert!(!lab.world.kubectl(&["-n=data", "exec", "app", "--", "ls", "/tmp"])?.contains("ran"));
    check_recorder_outlives_its_operator(&lab.world)
}

/// Its pod does not run, since there is no image of it here.
fn check_recorder_outlives_its_operator(world: &World) -> Result<()> {
    let pod = json!({"container": {"image": "localhost/none", "imagePullPolicy": "Never"}});
    let recorder = json!({
        "apiVersion": "tailscale.com/v1alpha1", "kind": "Recorder", "metadata": {"name": "audit"},
        "spec": {"enableUI": true, "statefulSet": {"pod": pod}},
    });
    world.let_official_own("recorders")?;
    world.kubectl(&["apply", "--filename", &world.sandbox.write("recorder.json", recorder.to_string())?])?;
    let in_theirs = |arguments: &[&str]| world.kubectl(&[&["--namespace", official::NAMESPACE], arguments].concat());
    let parts = || {
        in_theirs(&[
            "get",
            "statefulsets,secrets,serviceaccounts,roles,rolebindings",
            "-l=app.kubernetes.io/instance=audit",
            "-o=jsonpath={..metadata.uid}",
        ])
    };
    let owner = eventually("it has its StatefulSet", || world.kube.get("StatefulSet", "tailscale/audit"))?;
    world.kube.apply(
        "ConfigMap",
        "tailscale/witness",
        json!({"metadata": {"ownerReferences": owner["metadata"]["ownerReferences"]}}),
    )?;
    let before = parts()?;
    assert_eq!(before.split(' ').count(), 6);

    let adopt = || world.tailport(&["adopt", "--kind", "recorder", "audit", "--yes"]);
    let (code, refusal) = adopt()?;
    assert!(code == 1 && items(&refusal["obstacles"]).count() == 1, "{refusal}");
    in_theirs(&["scale", "deployment/operator", "--replicas=0"])?;
    eventually("the operator has stopped", || {
        ensure!(adopt()?.1["done"] == true);
        Ok(())
    })?;
    world.command("helm").args(["uninstall", "--namespace", official::NAMESPACE, THEIRS]).run()?;
    world.kubectl(&["delete", "crd", "recorders.tailscale.com", "--timeout=60s"])?;
    eventually("what the Recorder still owned is collected", || {
        ensure!(!world.kube.exists("ConfigMap", "tailscale/witness")?);
        Ok(())
    })?;
    assert_eq!(parts()?, before);
    Ok(())
}
