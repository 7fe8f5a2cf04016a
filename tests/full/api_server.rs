//! The Kubernetes API over the tailnet, with the real kubectl.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use anyhow::{Result, ensure};
use lab::{Acme, Run, eventually};
use serde_json::{Value, json};

use crate::WORLD;
use crate::support::{Session, World, text};

/// kubectl with nothing but a server and a CA.
fn kubectl(world: &World, group: &str, ca: &str) -> Result<Command> {
    let url = text(&world.kube.get("ProxyGroup", group)?["status"]["url"]).to_owned();
    let mut kubectl = world.command("kubectl");
    kubectl
        .env("KUBECONFIG", "/dev/null")
        .args(["--namespace=remote", "--server", &url, "--certificate-authority"])
        .arg(world.sandbox.path(ca));
    Ok(kubectl)
}

fn who_am_i(mut kubectl: Command) -> Result<Value> {
    Ok(serde_json::from_str::<Value>(&kubectl.args(["auth", "whoami", "-o=json"]).run()?)?["status"]["userInfo"].take())
}

/// Starts a command that keeps running. Also returns a function that waits for a line of its output.
fn follow(kubectl: &mut Command) -> Result<(Child, impl FnMut(&str) -> bool + use<>)> {
    let mut child = kubectl.stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    Ok((child, move |wanted: &str| lines.any(|line| line.is_ok_and(|line| line.contains(wanted)))))
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn auth_mode_impersonates_the_caller_with_the_tailnets_certificate_on_the_mock() -> Result<()> {
    let world = WORLD.write();
    let grant = json!({"tailscale.com/cap/kubernetes": [{"impersonate": {"groups": ["developers"]}}]});
    let filter = json!([
        {"SrcIPs": ["*"], "DstPorts": [{"IP": "*", "Ports": {"First": 0, "Last": 65535}}]},
        {"SrcIPs": ["*"], "CapGrant": [{"Dsts": ["0.0.0.0/0", "::/0"], "CapMap": grant}]},
    ]);
    world.tailnet.lab_api.set(&json!({"certificates": true, "packetFilter": filter, "taggedPeers": true}))?;
    let acme = world.start_acme()?;
    let env = json!([{"name": Acme::VARIABLE, "value": acme.directory}]);
    world.kube.apply(
        "ProxyClass",
        "acme",
        json!({"spec": {"statefulSet": {"pod": {"tailscaleContainer": {"env": env}}}}}),
    )?;
    world.apply_group("api", json!({"type": "kube-apiserver", "proxyClass": "acme", "drainSeconds": 0, "kubeAPIServer": {"hostname": "kube"}}))?;
    world.wait_for_reason("ProxyGroup", "api", "Ready", "Available")?;
    assert_eq!(world.kube.get("ProxyGroup", "api")?["status"]["url"], "https://kube.tailnet.test");
    let remote = || {
        let mut kubectl = kubectl(&world, "api", &acme.root).unwrap();
        kubectl.arg("--token=lab-admin"); // a valid token, which the proxy must not pass on
        kubectl
    };

    let me = json!({"username": "lab@tailnet.test", "groups": ["developers", "system:authenticated"]});
    assert_eq!(eventually("the host answers", || who_am_i(remote()))?, me);
    let refusal =
        |arguments: &[&str]| remote().args(arguments).run().err().map(|error| error.to_string()).unwrap_or_default();
    for command in [&["--as=admin", "auth", "can-i", "delete", "pods"][..], &["--as=admin", "get", "pods"]] {
        let refusal = refusal(command);
        assert!(refusal.contains("Remove --as"), "{command:?}: {refusal}");
    }
    world.run_pod(
        "remote/app",
        "app",
        "nc -ll -p 9000 -e echo forwarded & while sleep 1; do cat /tmp/say; done 2>/dev/null",
    )?;
    assert!(remote().args(["get", "pods"]).run().unwrap_err().to_string().contains("Forbidden"));
    let rights =
        ["role", "developer", "--verb=get,list,watch,create", "--resource=pods,pods/log,pods/exec,pods/portforward"];
    for what in [&rights[..], &["rolebinding", "developer", "--role=developer", "--group=developers"]] {
        world.kubectl(&[&["--namespace=remote", "create"], what].concat())?;
    }
    assert!(eventually("the grant applies", || remote().args(["get", "pods"]).run())?.contains("app"));
    assert!(remote().args(["get", "secrets"]).run().unwrap_err().to_string().contains("Forbidden"));

    let (watch, mut watch_shows) = follow(remote().args(["get", "pods", "--watch", "--show-labels"]))?;
    let (logs, mut logs_show) = follow(remote().args(["logs", "--follow", "app"]))?;
    let (forward, mut forward_says) = follow(remote().args(["port-forward", "app", "19000:9000"]))?;
    assert!(watch_shows("app=app") && forward_says("Forwarding"));
    world.kube.patch("Pod", "remote/app", &json!({"metadata": {"labels": {"seen": "live"}}}))?;
    for websockets in ["true", "false"] {
        let mut exec = remote();
        exec.env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", websockets).args([
            "exec",
            "app",
            "--",
            "sh",
            "-c",
            "echo said | tee /tmp/say",
        ]);
        assert_eq!(exec.run()?, "said\n");
    }
    assert!(watch_shows("seen=live") && logs_show("said"));
    assert_eq!(Session::open(TcpStream::connect("127.0.0.1:19000")?)?.greeting, "forwarded");
    for mut child in [watch, logs, forward] {
        child.kill()?;
    }

    let robot = world.tailnet.join("robot", &["tag:web"])?;
    let as_robot = eventually("a tagged device gets through", || {
        robot.addresses_of("kube")?;
        let mut kubectl = remote();
        kubectl.env("HTTPS_PROXY", format!("socks5://{}", robot.socks.unwrap()));
        who_am_i(kubectl)
    })?;
    assert_eq!(as_robot, json!({"username": "robot.tailnet.test", "groups": ["developers", "system:authenticated"]}));

    // The certificate moves with the identity, so no new certificate is ordered.
    world.replace_pod(&world.holder("kube")?)?;
    eventually("the host answers from the other replica", || who_am_i(remote()))?;
    assert_eq!(world.sandbox.logs("pebble")?.matches("Issued certificate").count(), 1);
    world.tailnet.lab_api.set(&json!({"taggedPeers": false}))
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn noauth_mode_passes_the_callers_own_credentials_with_a_certificate_from_a_secret() -> Result<()> {
    let world = WORLD.read();
    let pem = fs::read_to_string(world.sandbox.path("server.pem"))?;
    world.apply(
        "Secret",
        "tailport/own-certificate",
        json!({"type": "kubernetes.io/tls", "stringData": {"tls.crt": pem, "tls.key": pem}}),
    )?;
    let settings = json!({"mode": "noauth", "certificateSecret": "own-certificate"});
    world.apply_group("plain", json!({"type": "kube-apiserver", "replicas": 1, "kubeAPIServer": settings}))?;
    world.wait_for_reason("ProxyGroup", "plain", "Ready", "Available")?;
    let with_token = |token: &str| {
        let mut kubectl = kubectl(&world, "plain", "ca.crt")?;
        kubectl.args(["--tls-server-name=kubernetes.default.svc", "--token", token]);
        Ok::<_, anyhow::Error>(kubectl)
    };
    assert_eq!(eventually("the host answers", || who_am_i(with_token("lab-admin")?))?["username"], "admin");
    let refusal = with_token("wrong")?.args(["get", "--raw=/api"]).run().unwrap_err().to_string();
    ensure!(refusal.contains("logged in"), "{refusal}");
    Ok(())
}
