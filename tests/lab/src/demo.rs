//! `cargo lab demo`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::thread;

use anyhow::{Context, Result, ensure};
use lab::{Lab, NAMESPACE, eventually, image};
use serde_json::json;

const PAGE: &str = "Hello from a Service, over the tailnet.";

pub fn run(lab: &Lab, set: &[String], shell: bool) -> Result<()> {
    step("Install the chart, with a short deviceRetention so that the demo ends soon");
    lab.install(&[&["deviceRetention=5s".to_owned()], set].concat())?;
    kubectl(lab, &["get", "proxygroups,pods"])?;

    step("Start a web server behind the Service demo/web");
    start_web_server(lab)?;

    step("Add one line to the ConfigMap");
    kubectl(lab, &["patch", "configmap", "tcp-services", "--patch", r#"{"data": {"web.80": "demo/web:http"}}"#])?;
    eventually("the host is ready", || lab.kubectl(&["wait", "--for=condition=Ready", "tailnethost/web"]))?;
    kubectl(lab, &["get", "tailnethosts"])?;

    step("Fetch http://web/ from a laptop that runs a stock Tailscale client");
    println!("{}", eventually("the laptop reaches the Service", || fetch(lab))?);
    if shell {
        step("This is the laptop: try kubectl, helm and tailscale. Leave with `exit`.");
        lab.command(std::env::var_os("SHELL").unwrap_or_else(|| "sh".into())).status()?;
    }

    step("Remove the line, which deletes the device");
    println!("devices: {}", device_names(lab)?.join(", "));
    kubectl(lab, &["patch", "configmap", "tcp-services", "--patch", r#"{"data": {"web.80": null}}"#])?;
    let left = eventually("the device is deleted", || {
        let names = device_names(lab)?;
        ensure!(!names.iter().any(|name| name == "web"), "it is still there");
        Ok(names)
    })?;
    println!("devices: {}", left.join(", "));
    Ok(())
}

fn step(title: &str) {
    println!("\n== {title}");
}

fn kubectl(lab: &Lab, arguments: &[&str]) -> Result<()> {
    let quoted: Vec<_> = arguments
        .iter()
        .map(|word| if word.contains(' ') { format!("'{word}'") } else { (*word).to_owned() })
        .collect();
    println!("$ kubectl -n {NAMESPACE} {}", quoted.join(" "));
    print!("{}", lab.kubectl(arguments)?);
    Ok(())
}

fn device_names(lab: &Lab) -> Result<Vec<String>> {
    Ok(lab.tailnet.devices()?.into_iter().map(|device| device.name).collect())
}

fn start_web_server(lab: &Lab) -> Result<()> {
    lab.kube.apply("Namespace", "demo", json!({}))?;
    let spec = json!({"selector": {"app": "web"}, "ports": [{"name": "http", "port": 8080}]});
    let service = lab.kube.apply("Service", "demo/web", json!({"spec": spec}))?;
    if lab.is_full() {
        let script = format!("echo '{PAGE}' > /tmp/index.html; exec httpd -f -p 8080 -h /tmp");
        let container = json!({"name": "web", "image": image::BUSYBOX, "command": ["sh", "-c", script]});
        let pod = json!({"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [container]}});
        return eventually("the namespace accepts pods", || lab.kube.apply("Pod", "demo/web", pod.clone())).map(drop);
    }
    // In the light lab a ClusterIP is a loopback address, so a thread can replace the pod.
    let listener = TcpListener::bind((service["spec"]["clusterIP"].as_str().context("no ClusterIP")?, 8080))?;
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).for_each(drop);
            let _ = write!(client, "HTTP/1.0 200 OK\r\n\r\n{PAGE}\n");
        }
    });
    Ok(())
}

fn fetch(lab: &Lab) -> Result<String> {
    let mut stream = lab.laptop.connect("web", 80)?;
    stream.write_all(b"GET / HTTP/1.0\r\nHost: web\r\n\r\n")?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply)?;
    let (_, page) = reply.split_once("\r\n\r\n").context("no HTTP reply")?;
    ensure!(page.trim() == PAGE, "the reply was {reply:?}");
    Ok(page.trim().to_owned())
}
