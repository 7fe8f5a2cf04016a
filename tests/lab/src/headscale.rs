//! A real Headscale in place of the mock.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::sandbox::Location;
use crate::{Run, Sandbox, eventually};

pub(crate) struct Headscale {
    location: Location,
    program: PathBuf,
}

impl Headscale {
    fn command(&self, sandbox: &Sandbox, arguments: &[&str]) -> Command {
        let mut command = self.location.command(&self.program);
        command.arg("--config").arg(sandbox.path("headscale/config.yaml")).args(arguments);
        command
    }

    /// Edits its config file and its policy, and restarts it.
    pub(crate) fn change(&self, sandbox: &Sandbox, edit: impl FnOnce(&mut Value), policy: Option<&str>) -> Result<()> {
        let mut config = serde_json::from_slice(&fs::read(sandbox.path("headscale/config.yaml"))?)?;
        edit(&mut config);
        sandbox.write("headscale/config.yaml", config.to_string())?;
        policy.map(|policy| sandbox.write("headscale/policy.json", policy)).transpose()?;
        Command::new("kill").args(["-KILL", &sandbox.process("headscale")?.to_string()]).run()?;
        eventually("Headscale has stopped", || {
            TcpStream::connect(self.location.port(18080)).err().context("it listens")
        })?;
        sandbox.daemon("headscale", &mut self.command(sandbox, &["serve"]))?;
        eventually("Headscale answers", || self.command(sandbox, &["users", "list"]).run()).map(drop)
    }
}

/// Starts it with the user `lab`, and returns its URL and an API key too.
pub(crate) fn start(sandbox: &Sandbox, location: Location, program: &Path) -> Result<(Headscale, String, String)> {
    let program = program.canonicalize().unwrap_or_else(|_| program.to_owned());
    let address = location.address;
    let url = format!("http://{}", location.port(18080));
    let only = if address.is_ipv4() {
        format!("ipv4: {address}, ipv6: none")
    } else {
        format!("ipv4: none, ipv6: '{address}'")
    };
    let relays = sandbox.write(
        "headscale/relays.yaml",
        format!(
            "regions: {{900: {{regionid: 900, regioncode: lab, regionname: lab, nodes: [{{name: 900a, regionid: 900, \
             hostname: '{address}', {only}, stunport: 3478, derpport: 3443, insecurefortests: true}}]}}}}"
        ),
    )?;
    let owners = ["lab@"];
    let policy = json!({
        "tagOwners": {"tag:k8s": owners, "tag:db": owners, "tag:web": owners},
        "acls": [{"action": "accept", "src": ["*"], "dst": ["*:*"]}],
    });
    // Headscale's defaults would fetch Tailscale's relay map and look for updates.
    let config = json!({
        "server_url": url,
        "listen_addr": location.port(18080),
        "metrics_listen_addr": location.port(19090),
        "grpc_listen_addr": location.port(15443),
        "disable_check_updates": true,
        "unix_socket": sandbox.path("headscale/admin.sock"),
        "noise": {"private_key_path": sandbox.path("headscale/noise.key")},
        "prefixes": {"v4": "100.64.0.0/10", "v6": "fd7a:115c:a1e0::/48"},
        "database": {"type": "sqlite", "sqlite": {"path": sandbox.path("headscale/db.sqlite")}},
        "policy": {"mode": "file", "path": sandbox.write("headscale/policy.json", policy.to_string())?},
        "dns": {"magic_dns": true, "base_domain": "tailnet.test", "override_local_dns": false},
        "logtail": {"enabled": false},
        "derp": {"urls": [], "auto_update_enabled": false, "paths": [relays], "server": {"enabled": false}},
    });
    sandbox.write("headscale/config.yaml", config.to_string())?;
    let server = Headscale { location, program };
    let headscale = |arguments: &[&str]| server.command(sandbox, arguments);
    sandbox.daemon("headscale", &mut headscale(&["serve"]))?;
    eventually("Headscale answers", || headscale(&["users", "create", "lab"]).run())?;
    let output = headscale(&["apikeys", "create"]).run()?;
    Ok((server, url, output.lines().last().context("Headscale printed no API key")?.trim().to_owned()))
}
