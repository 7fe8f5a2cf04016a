//! An ACME certificate authority: Pebble, the test server of Let's Encrypt.

use anyhow::Result;
use serde_json::json;

use crate::pki::http_client;
use crate::{Lab, eventually};

impl Lab {
    pub fn acme_directory(&self) -> String {
        format!("https://{}:14000/dir", self.outside_address())
    }

    /// Starts Pebble, which grants every order. Returns the CAs of its API and of its certificates.
    pub fn start_acme(&self) -> Result<String> {
        let (address, pem) = (self.outside_address(), self.sandbox.path("server.pem"));
        let config = json!({"pebble": {
            "listenAddress": format!("{address}:14000"), "managementListenAddress": format!("{address}:15000"),
            "certificate": pem, "privateKey": pem,
        }});
        let mut pebble = self.command("pebble");
        pebble.envs([("PEBBLE_VA_ALWAYS_VALID", "1"), ("PEBBLE_VA_NOSLEEP", "1"), ("PEBBLE_WFE_NONCEREJECT", "0")]);
        self.sandbox
            .daemon("pebble", pebble.args(["-config", &self.sandbox.write("pebble.json", config.to_string())?]))?;
        let http = http_client(Some(&self.tailnet.ca))?.build()?;
        let root = eventually("Pebble answers", || {
            Ok(http.get(format!("https://{address}:15000/roots/0")).send()?.text()?)
        })?;
        self.sandbox.write("acme-root.crt", &root)?;
        Ok(std::fs::read_to_string(&self.tailnet.ca)? + &root)
    }
}
