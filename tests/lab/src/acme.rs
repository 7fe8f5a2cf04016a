//! An ACME certificate authority: Pebble, the test server of Let's Encrypt.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use crate::pki::http_client;
use crate::{Lab, eventually};

pub struct Acme {
    /// The URL of its directory.
    pub directory: String,
    /// The path of the CA that signs its certificates.
    pub root: String,
    /// The CAs of its API and of its certificates, in PEM.
    pub authorities: String,
}

impl Acme {
    /// Tailscale orders from the directory in this variable.
    pub const VARIABLE: &str = "TS_DEBUG_ACME_DIRECTORY_URL";

    /// The Helm values with which all proxies order from it.
    pub fn helm_values(&self) -> Vec<String> {
        let variable = format!("proxy.env[0].name={},proxy.env[0].value={}", Self::VARIABLE, self.directory);
        vec![variable, format!("credentials.caCert={}", self.authorities)]
    }
}

impl Lab {
    /// Starts a Pebble that grants every order, with certificates for 90 days. Its log is named `pebble-14000`.
    pub fn start_acme(&self) -> Result<Acme> {
        self.start_acme_on(14000, Duration::from_hours(90 * 24))
    }

    pub fn start_acme_on(&self, port: u16, validity: Duration) -> Result<Acme> {
        let [api, management] = [port, port + 1000].map(|port| SocketAddr::new(self.outside_address(), port));
        let (name, pem) = (format!("pebble-{port}"), self.sandbox.path("server.pem"));
        let config = json!({"pebble": {
            "listenAddress": api, "managementListenAddress": management,
            "certificate": pem, "privateKey": pem, "certificateValidityPeriod": validity.as_secs(),
        }});
        let mut pebble = self.command("pebble");
        pebble.envs([("PEBBLE_VA_ALWAYS_VALID", "1"), ("PEBBLE_VA_NOSLEEP", "1"), ("PEBBLE_WFE_NONCEREJECT", "0")]);
        // Tailscale answers a challenge even if it is valid already. Let's Encrypt allows that, and Pebble does not.
        pebble.env("PEBBLE_AUTHZREUSE", "0");
        pebble.args(["-config", &self.sandbox.write(&format!("{name}.json"), config.to_string())?]);
        self.sandbox.daemon(&name, &mut pebble)?;
        let http = http_client(Some(&self.tailnet.ca))?.build()?;
        let root =
            eventually("Pebble answers", || Ok(http.get(format!("https://{management}/roots/0")).send()?.text()?))?;
        Ok(Acme {
            directory: format!("https://{api}/dir"),
            root: self.sandbox.write(&format!("{name}.crt"), &root)?,
            authorities: std::fs::read_to_string(&self.tailnet.ca)? + &root,
        })
    }
}
