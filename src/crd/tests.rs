//! Tests with objects that released versions stored. This version must read each one without loss.

use std::fs;

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};

use super::*;

/// To the API server, a field that is null is absent.
fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key, without_nulls(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

/// The objects of one kind, after checking that reading and writing them loses nothing.
fn read_whole<K: DeserializeOwned + Serialize>(objects: &[Value], kind: &str) -> Vec<K> {
    let stored: Vec<_> = objects.iter().filter(|object| object["kind"] == kind).collect();
    let read: Vec<K> = from_value(json!(stored)).unwrap();
    assert!(!stored.is_empty(), "no {kind}");
    assert_eq!(without_nulls(json!(read)), json!(stored));
    read
}

#[test]
fn what_a_release_stored_opens_whole() {
    let releases = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released")).unwrap();
    let releases: Vec<_> = releases.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect();
    assert!(!releases.is_empty());
    for release in releases {
        let objects: Vec<Value> = serde_json::from_slice(&fs::read(release.join("objects.json")).unwrap()).unwrap();
        read_whole::<ProxyClass>(&objects, "ProxyClass");
        read_whole::<ProxyGroup>(&objects, "ProxyGroup");
        let secrets = read_whole::<Secret>(&objects, "Secret");
        for host in read_whole::<TailnetHost>(&objects, "TailnetHost") {
            let name = host.name_any();
            let secret = secrets.iter().find(|secret| secret.name_any() == names::identity_secret(&name)).unwrap();
            let StoredIdentity::Present(identity) = StoredIdentity::read(Some(secret)) else { panic!("{name}") };
            assert!(identity.is_registered(), "{name}");
            assert_eq!(identity.usable_machine_key().as_deref(), host.machine_key());
            assert_eq!(identity.device_id(), host.spec.device_id);
            assert_eq!(identity.owner.as_ref(), Some(&host.spec.owner));
            assert_eq!(identity.to_secret(&name, Some(secret)), *secret);
        }
    }
}
