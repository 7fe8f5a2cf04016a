//! Chromium, driven by WebDriver.

use std::net::{Ipv4Addr, TcpListener};

use anyhow::{Context, Result, ensure};
use reqwest::blocking::Client;
use serde_json::{Value, json};

use crate::{Lab, eventually};

pub struct Browser {
    client: Client,
    session: String,
}

impl Browser {
    pub fn start(lab: &Lab) -> Result<Self> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        lab.sandbox.daemon("chromedriver", lab.command("chromedriver").arg(format!("--port={port}")))?;
        let client = Client::builder().no_proxy().build()?;
        let mut browser = Self { client, session: format!("http://127.0.0.1:{port}/session") };
        // Its sandbox does not work for root.
        let options = json!({"args": ["--headless", "--no-sandbox", "--disable-dev-shm-usage", "--disable-background-networking"]});
        let wanted = json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": options}}});
        let started = eventually("the browser starts", || browser.send("", &wanted))?;
        browser.session = format!("{}/{}", browser.session, started["sessionId"].as_str().context("no session")?);
        Ok(browser)
    }

    /// `command` is the rest of its path.
    pub fn send(&self, command: &str, body: &Value) -> Result<Value> {
        let mut reply: Value = self.client.post(format!("{}{command}", self.session)).json(body).send()?.json()?;
        ensure!(reply["value"]["error"].is_null(), "{command}: {}", reply["value"]["message"]);
        Ok(reply["value"].take())
    }

    pub fn evaluate(&self, expression: &str) -> Result<Value> {
        self.send("/execute/sync", &json!({"script": format!("return {expression}"), "args": []}))
    }

    /// Calls a method of Chrome's DevTools protocol.
    pub fn devtools(&self, method: &str, parameters: &Value) -> Result<Value> {
        self.send("/goog/cdp/execute", &json!({"cmd": method, "params": parameters}))
    }

    pub fn press(&self, keys: &str) -> Result<()> {
        let actions: Vec<_> =
            keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key}))).collect();
        self.send("/actions", &json!({"actions": [{"type": "key", "id": "keyboard", "actions": actions}]})).map(drop)
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.client.delete(&self.session).send();
    }
}
