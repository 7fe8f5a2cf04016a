//! The recipes of the manual's page on signing in, with the real programs.

use std::fs::{self, File};

use anyhow::{Context, Result, ensure};
use lab::{Run, eventually, tools};
use serde_json::{Value, json};

use crate::WORLD;
use crate::support::web::path;
use crate::support::{World, text};

fn add_app(world: &World, name: &str, annotations: &Value) -> Result<()> {
    world.apply_group(
        "apps",
        json!({"type": "ingress", "replicas": 1, "allowedNamespaces": {}, "allowExternalBackends": true}),
    )?;
    world.apply_ingress(&format!("apps/{name}"), annotations, json!({"defaultBackend": path("/", name)["backend"]}))
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn gitea_signs_a_user_in_and_no_other_route_can_on_the_mock() -> Result<()> {
    let world = WORLD.read();
    let (address, home) =
        (world.add_web_service("apps/gitea", &json!({"name": "web", "port": 7940}))?, world.sandbox.path("gitea"));
    let manual = fs::read_to_string(tools::repository().join("docs/sign-in.md"))?;
    let recipe = manual.split("```ini\n").nth(1).and_then(|rest| rest.split("```").next()).context("no recipe")?;
    let settings = format!(
        "I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true\n[server]\nHTTP_ADDR = {}\nHTTP_PORT = 7940\nDISABLE_SSH = true\nOFFLINE_MODE = true\n\
         [database]\nDB_TYPE = sqlite3\n[security]\nINSTALL_LOCK = true\n[cron.update_checker]\nENABLED = false\n{recipe}",
        address.ip()
    );
    let settings = world.sandbox.write("gitea/app.ini", settings)?;
    let mut gitea = world.command("gitea");
    gitea.env("HOME", &home).env("GITEA_I_AM_BEING_UNSAFE_RUNNING_AS_ROOT", "true");
    world.sandbox.daemon("gitea", gitea.args(["web", "--config", &settings, "--work-path"]).arg(&home))?;
    let headers = "X-WEBAUTH-USER=user:tailnet.test, X-WEBAUTH-EMAIL=login, X-WEBAUTH-FULLNAME=name";
    add_app(&world, "gitea", &json!({"hostname": "gitea", "proxy-group": "apps", "identity-headers": headers}))?;

    let status = world.laptop.status()?;
    let login = text(&status["User"][status["Self"]["UserID"].to_string()]["LoginName"]);
    let forged = ["--header", "X-WEBAUTH-USER: admin", "--header", "X_WEBAUTH_USER: admin"];
    let page = world.wait_for_status("gitea", &[&forged[..], &["http://gitea/user/settings"]].concat(), 200)?.body;
    assert!(page.contains(&format!("name=\"name\" value=\"{}\"", login.split('@').next().unwrap())), "{page}");

    let other = json!({"defaultBackend": path("/", "gitea")["backend"]});
    world.apply_ingress("apps/side-door", &json!({"hostname": "side-door", "proxy-group": "apps"}), other)?;
    world.wait_for_status("side-door", &[&forged[..], &["http://side-door/user/settings"]].concat(), 303).map(drop)
}

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn a_standard_library_verifies_a_token_only_for_its_source_and_group() -> Result<()> {
    let world = WORLD.read();
    world.add_web("apps/signed", 7941)?;
    add_app(&world, "signed", &json!({"hostname": "signed", "proxy-group": "apps", "identity-token": "true"}))?;
    let seen: Value =
        world.wait_for_status("signed", &["--header", "Tailport-Identity: x", "http://signed/"], 200)?.seen()?;
    let [token] = &seen["headers"]["Tailport-Identity"].as_array().context("no token")?[..] else { panic!("{seen}") };
    let (token, service) =
        (world.sandbox.write("token", text(token))?, world.kube.get("Service", "tailport/tailport-keys")?);
    let verify = |keys: &str, audience: &str| {
        let mut python = world.command("/usr/bin/python3");
        python.arg(tools::repository().join("deploy/examples/sign-in/verify.py")).stdin(File::open(&token)?);
        python.args([&format!("http://{}{keys}/jwks.json", text(&service["spec"]["clusterIP"])), audience]).run()
    };
    for keys in ["", "/groups/apps"] {
        let user = eventually("the token is valid", || verify(keys, "ingress/apps/signed"))?;
        ensure!(user.trim() == seen["headers"]["Tailscale-User-Login"][0], "{user}");
    }
    for (keys, audience, error) in
        [("", "ingress/apps/other", "udience"), ("/groups/default", "ingress/apps/signed", "signing key")]
    {
        assert!(verify(keys, audience).unwrap_err().to_string().contains(error));
    }
    Ok(())
}
