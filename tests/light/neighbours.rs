//! tailport beside the real programs that users run with it.

mod cert_manager;
mod external_dns;
mod flux;
mod prometheus;

use anyhow::Result;
use serde_json::{Value, json};

use crate::support::World;

/// A Gateway `a/gate` with one listener, and a route from it to the Service `a/web`.
fn add_gateway(world: &World, annotations: &Value, listener: &Value) -> Result<()> {
    let spec = json!({"gatewayClassName": "tailport", "listeners": [listener]});
    world.apply("Gateway", "a/gate", json!({"metadata": {"annotations": annotations}, "spec": spec}))?;
    let rules = json!([{"backendRefs": [{"name": "web", "port": 8000}]}]);
    world.apply("HTTPRoute", "a/web", json!({"spec": {"parentRefs": [{"name": "gate"}], "rules": rules}})).map(drop)
}
