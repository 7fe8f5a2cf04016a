//! Tests with objects that released versions stored. This version must read each one without loss.

use std::fs;
use std::path::PathBuf;

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};

use super::certificate::Certificate;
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
    for (read, stored) in read.iter().zip(stored) {
        assert_eq!(without_nulls(json!(read)), without_nulls(stored.clone()));
    }
    read
}

/// The directory and the objects of each release.
fn releases() -> Vec<(PathBuf, Vec<Value>)> {
    let entries = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released")).unwrap();
    let directories = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    let objects = |path: &PathBuf| serde_json::from_slice(&fs::read(path.join("objects.json")).unwrap()).unwrap();
    let all: Vec<_> = directories.map(|path| (path.clone(), objects(&path))).collect();
    assert!(all.len() >= 2);
    all
}

/// The first release had no Connectors, certificates or backups.
fn later_releases() -> impl Iterator<Item = (PathBuf, Vec<Value>)> {
    releases().into_iter().filter(|(path, _)| !path.ends_with("a50198b"))
}

#[test]
fn what_a_release_stored_opens_whole() {
    for (_, objects) in releases() {
        read_whole::<ProxyClass>(&objects, "ProxyClass");
        read_whole::<ProxyGroup>(&objects, "ProxyGroup");
        let secrets = read_whole::<Secret>(&objects, "Secret");
        let hosts = read_whole::<TailnetHost>(&objects, "TailnetHost");
        for host in hosts.iter().filter(|host| host.spec.role().has_device()) {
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

#[test]
fn the_connectors_and_certificates_of_a_release_open() {
    for (_, objects) in later_releases() {
        read_whole::<Connector>(&objects, "Connector");
        let secrets = read_whole::<Secret>(&objects, "Secret");
        let of_type = |kind: &str| secrets.iter().find(|secret| secret.type_.as_deref() == Some(kind)).unwrap();
        let copy = of_type(certificate::COPY_TYPE);
        assert_eq!(certificate::original_of(&copy.name_any()).unwrap().name, "shop-tls");
        assert!(Certificate::from_secret(copy).unwrap().covers("shop.example.test"));
        assert!(Certificate::from_secret(of_type(certificate::SERVICE_TYPE)).unwrap().covers("published.tailnet.test"));
        let account = &of_type(certificate::ACCOUNT_TYPE).data.as_ref().unwrap()[certificate::ACCOUNT_KEY];
        rcgen::KeyPair::from_pem(str::from_utf8(&account.0).unwrap()).unwrap();
    }
}

#[test]
fn the_backup_of_a_release_opens_with_every_device() {
    for (release, objects) in later_releases() {
        let file = fs::read_to_string(release.join("backup.json")).unwrap();
        let backup = Backup::from_json(file.as_bytes()).unwrap();
        let hosts: Vec<TailnetHost> =
            from_value(objects.into_iter().filter(|object| object["kind"] == "TailnetHost").collect()).unwrap();
        for host in hosts.iter().filter(|host| host.spec.role().has_device()) {
            let identity = &backup.identities[&host.name_any()];
            assert_eq!(identity.usable_machine_key().as_deref(), host.machine_key());
            assert_eq!(
                (identity.device_id(), identity.owner.as_ref()),
                (host.spec.device_id.clone(), Some(&host.spec.owner))
            );
        }
    }
}
