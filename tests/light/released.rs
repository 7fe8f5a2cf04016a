//! Compatibility with every release. `src/crd/tests.rs` parses the same samples with the operator's types.

use std::fs;

use anyhow::Result;
use lab::tools::repository;
use lab::{Run, interface};
use serde_json::{Value, json};

use crate::support::World;

#[test]
fn the_interface_and_the_stored_objects_of_every_release_still_work() -> Result<()> {
    let world = World::light(&[])?;
    world.add_hosts(&["db"])?;
    world.add_endpoint("data/db")?;
    let current = interface::of(&world, repository(), env!("CARGO_BIN_EXE_tailport").as_ref())?;

    let mut releases: Vec<_> =
        fs::read_dir(repository().join("tests/released"))?.map(|entry| entry.unwrap().path()).collect();
    releases.retain(|path| path.is_dir());
    assert!(!releases.is_empty());
    for release in releases {
        let promised = fs::read_to_string(release.join("interface.txt"))?;
        let missing: Vec<_> = promised.lines().filter(|item| !current.contains(*item)).collect();
        assert!(missing.is_empty(), "{} had {missing:#?}", release.display());

        let mut stored: Vec<Value> = serde_json::from_str(&fs::read_to_string(release.join("objects.json"))?)?;
        stored.retain(|object| object["kind"] != "Secret");
        for (object, number) in stored.iter_mut().zip(0..) {
            object["metadata"] = json!({"name": format!("sample-{number}"), "namespace": "tailport"});
        }
        let list = world
            .sandbox
            .write("list.json", json!({"apiVersion": "v1", "kind": "List", "items": stored}).to_string())?;
        let flags = ["create", "--dry-run=server", "--validate=strict", "--output=json", "--filename", &list];
        let accepted = world.command("kubectl").args(flags).run()?;
        let accepted = serde_json::Deserializer::from_str(&accepted).into_iter().collect::<Result<Vec<Value>, _>>()?;
        let specs = |objects: &[Value]| objects.iter().map(|object| object["spec"].clone()).collect::<Vec<_>>();
        assert_eq!(specs(&accepted), specs(&stored));
    }
    Ok(())
}
