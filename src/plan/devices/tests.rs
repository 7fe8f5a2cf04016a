use std::collections::HashMap;

use k8s_openapi::ByteString;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{from_value, json};

use super::*;
use crate::crd::{Egress, Holder, ProxyGroup, ProxyReport, TailnetHostSpec};
use crate::model::MachineKey;

const NOW: i64 = 1000;

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn machine_key(seed: u8) -> MachineKey {
    MachineKey::from_random([seed; 32])
}

/// The device with this number as its id, and the machine key of that seed.
fn device(number: u8, name: &str) -> Device {
    Device {
        id: number.to_string(),
        name: name.into(),
        domain: None,
        machine_key: machine_key(number).public(),
        tags: "tag:k8s".parse().unwrap(),
        presence: Presence::Online,
    }
}

/// The identity that has logged in as that device.
pub fn identity(number: u8) -> Identity {
    let mut identity = Identity::unregistered("ns", &machine_key(number), "key".into());
    let profile = json!({"Config": {"NodeID": number.to_string()}}).to_string();
    let state = [("_current-profile", "profile-1"), ("_profiles", r#"{"1": {}}"#), ("profile-1", &profile)];
    identity.state.extend(state.map(|(key, value)| (key.to_owned(), ByteString(value.into()))));
    Identity { auth_key: None, credentials: Some("ours".into()), ..identity }
}

/// A host that runs as device 1, with a retention of 100 s.
#[derive(Clone)]
struct Case {
    host: TailnetHost,
    identity: Option<Identity>,
    /// None if there is no API.
    devices: Option<Vec<Device>>,
    answers: HashMap<String, DeviceAnswer>,
    credentials: &'static str,
    ephemeral: bool,
    /// How many other hosts have lost their device.
    vanished: usize,
    others: BTreeSet<String>,
    deadline: Option<Timestamp>,
}

/// A change to the default case, and the expected start of the resulting step or reason.
type Row = (fn(&mut Case), &'static str);

impl Case {
    fn new() -> Self {
        let key = KeyRecord {
            generation: 2,
            machine_key: machine_key(1).public(),
            expires_at: Some(Time(at(2000))),
            credentials: Some("ours".into()),
            ..KeyRecord::default()
        };
        let spec = TailnetHostSpec {
            hostname: "db".into(),
            tags: vec!["tag:k8s".into()],
            owner: "ns".into(),
            main: true,
            key: Some(key),
            device_id: Some("1".into()),
            ..TailnetHostSpec::default()
        };
        let mut case = Self {
            host: TailnetHost::new("db", spec),
            identity: Some(identity(1)),
            devices: Some(vec![device(1, "db")]),
            answers: HashMap::new(),
            credentials: "ours",
            ephemeral: false,
            vanished: 0,
            others: BTreeSet::new(),
            deadline: None,
        };
        case.report(Login::Running, 2);
        case
    }

    fn report(&mut self, login: Login, key_generation: u32) {
        let holder = Some(Holder { group: "g".into(), replica: "r".into(), id: "i".into() });
        self.host.status.get_or_insert_default().proxy =
            Some(ProxyReport { holder, login, key_generation: Some(key_generation), ..ProxyReport::default() });
    }

    fn with_unused_key(&mut self) {
        let unused = Identity::unregistered("ns", &machine_key(1), "key".into());
        self.identity = Some(Identity { credentials: Some("ours".into()), ..unused });
        (self.host.spec.device_id, self.devices) = (None, Some(Vec::new()));
        self.report(Login::Starting, 2);
    }

    fn rekey(&mut self, value: &str) {
        self.host.annotations_mut().insert(names::REKEY.into(), value.into());
    }

    fn answer(&mut self, id: &str, answer: DeviceAnswer) {
        self.answers.insert(id.into(), answer);
    }

    fn missing_for(&mut self, seconds: i64) {
        self.host.spec.identity_missing_since = Some(Time(at(NOW - seconds)));
    }

    fn with_facts<T>(&self, read: impl FnOnce(&DeviceFacts) -> T) -> T {
        let listing = self.devices.clone().map(|devices| Listing::new(devices, at(NOW)));
        let view = listing.as_ref().map_or(View::NoApi, |listing| View::Listed(listing, &self.answers));
        let hosts = std::iter::repeat_n((&self.host, self.ephemeral), self.vanished + 1);
        read(&DeviceFacts {
            renamed_from: None,
            host: &self.host,
            identity: &self.identity.clone().map_or(StoredIdentity::Missing, StoredIdentity::Present),
            ephemeral: self.ephemeral,
            view,
            tailnet: Assessment::of(hosts, view, self.credentials),
            credentials: self.credentials,
            machine_keys: &self.others,
            registered_at: None,
            deadline: self.deadline,
            namespace: "op",
            retention: &retention(),
            reclaim_after: Some(Duration::from_secs(100)),
            now: at(NOW),
        })
    }

    fn step(&self) -> Step {
        self.with_facts(decide)
    }

    #[track_caller]
    fn check(&self, rows: &[Row]) {
        for (index, (change, expected)) in rows.iter().enumerate() {
            let mut case = self.clone();
            change(&mut case);
            let outcome = match case.step() {
                Step::Idle(Some(condition)) => condition.reason.to_string(),
                step => format!("{step:?}"),
            };
            assert!(outcome.starts_with(expected), "row {index}: {outcome}, and not {expected}");
        }
    }
}

#[test]
fn a_device_is_gone_only_if_a_read_of_that_device_confirms_it() {
    Case { devices: Some(Vec::new()), ..Case::new() }.check(&[
        (|_| {}, "Get(\"1\")"),
        (|case| case.devices = Some(vec![Device { machine_key: String::new(), ..device(1, "db") }]), "Get(\"1\")"),
        (|case| case.report(Login::Refused, 2), "Get(\"1\")"),
        (|case| case.answer("1", Ok(Some(device(1, "db")))), "Synced"),
        (|case| case.answer("1", Err("500".into())), "DeviceUnconfirmed"),
        (
            |case| case.answer("1", Ok(Some(Device { machine_key: String::new(), ..device(1, "db") }))),
            "DeviceUnconfirmed",
        ),
        (|case| case.answer("1", Ok(None)), "Issue(DeviceGone)"),
        (|case| case.answer("1", Ok(Some(Device { id: "1".into(), ..device(9, "db") }))), "Issue(DeviceGone)"),
    ]);
}

#[test]
fn many_missing_devices_or_new_credentials_wait_for_the_user() {
    let mut gone = Case { devices: Some(Vec::new()), ..Case::new() };
    gone.answer("1", Ok(None));
    gone.check(&[
        (|case| case.vanished = 1, "Issue(DeviceGone)"),
        (|case| case.vanished = 2, "DevicesVanished"),
        (|case| (case.vanished, case.ephemeral) = (2, true), "Issue(DeviceGone)"),
        (|case| case.credentials = "new", "DeviceUnconfirmed"),
        (|case| (case.credentials, case.identity) = ("new", None), "DeviceUnconfirmed"),
    ]);
    let mut unconfirmed = Case { vanished: 2, credentials: "new", ..gone };
    assert!(unconfirmed.with_facts(|facts| facts.tailnet.is_wrong_tailnet));
    unconfirmed.rekey(" If-Missing\n");
    assert!(!unconfirmed.with_facts(|facts| facts.tailnet.is_wrong_tailnet));
    assert_eq!(unconfirmed.step(), Step::Issue(Cause::DeviceGone));

    let rotated = Case { credentials: "new", ..Case::new() };
    assert!(!rotated.with_facts(|facts| facts.tailnet.is_wrong_tailnet));
    assert_eq!(rotated.step(), Step::Confirm("1".into()));
}

#[test]
fn a_proxy_can_get_a_new_key_but_only_the_user_a_new_device() {
    Case::new().check(&[
        (|case| case.report(Login::Refused, 1), "Synced"),
        (|case| case.report(Login::Refused, 2), "Issue(LoginLost)"),
        (|case| case.rekey("true"), "Issue(Requested)"),
        (|case| case.rekey("if-missing"), "DropRekeyRequest"),
        (|case| case.rekey("yes"), "InvalidAnnotation"),
    ]);
}

#[test]
fn an_unused_key_is_replaced_without_a_wait() {
    let mut unused = Case::new();
    unused.with_unused_key();
    unused.check(&[
        (|_| {}, "KeyIssued"),
        (|case| case.report(Login::Refused, 2), "Issue(KeyRefused)"),
        (|case| case.identity = None, "Issue(KeyLost)"),
        (|case| case.host.spec.key.as_mut().unwrap().expires_at = Some(Time(at(NOW))), "Issue(KeyExpired)"),
        // Its machine key finds the device before any profile is saved.
        (|case| case.devices = Some(vec![device(9, "db"), device(1, "db-1")]), "Confirm(\"1\")"),
    ]);
}

#[test]
fn a_missing_identity_is_replaced_only_if_every_condition_holds() {
    let offline = Device { presence: Presence::OfflineSince(at(0).into()), ..device(1, "db") };
    let mut lost = Case { identity: None, devices: Some(vec![offline]), ..Case::new() };
    lost.report(Login::Starting, 2);
    lost.missing_for(100);
    lost.check(&[
        (|_| {}, "Issue(IdentityLost)"),
        (|case| case.devices = None, "Issue(IdentityLost)"),
        (|case| case.host.spec.identity_missing_since = None, "MarkMissing"),
        (|case| case.missing_for(99), "IdentityMissing"),
        (|case| case.host.status = None, "IdentityMissing"),
        (|case| case.devices = Some(vec![device(1, "db")]), "IdentityMissing"),
        (|case| case.devices = Some(Vec::new()), "Get"),
        (|case| case.report(Login::Running, 2), "EmptySecret"),
        (|case| case.identity = Some(identity(1)), "MarkFound"),
        (|case| drop(case.identity.insert(identity(1)).state.remove("_profiles")), "Issue(LoginLost)"),
    ]);
    lost.report(Login::Running, 2);
    lost.check(&[
        (|case| case.missing_for(19), "IdentityMissing"),
        (|case| case.identity = Some(Identity::default()), "IdentityMissing"),
    ]);
}

#[test]
fn a_restored_identity_is_used_if_its_device_exists_and_its_owner_agrees() {
    let devices = Some(vec![device(1, "db-1"), device(2, "db")]);
    let restored = Case { identity: Some(identity(2)), devices, ..Case::new() };
    let restore = |retain| Step::Restore { machine_key: machine_key(2).public(), retain };
    assert_eq!(restored.step(), restore(None));
    let named = Case { devices: Some(vec![device(1, "db"), device(2, "db-1")]), ..restored.clone() };
    assert_eq!(named.step(), restore(Some("1".into())), "clients may depend on the device that has the name");
    restored.check(&[
        (|case| case.devices = None, "Restore"),
        (|case| case.host.spec.owner = "thief".into(), "IdentityNotOwned"),
        (|case| (case.host.spec.owner, case.host.spec.key) = ("thief".into(), None), "IdentityNotOwned"),
        (|case| (case.host.spec.owner, case.host.spec.handed_over) = ("heir".into(), true), "Restore"),
        (|case| case.host.spec.owner = "op".into(), "Restore"),
        (|case| case.host.spec.key = None, "Adopt"),
    ]);
    Case { others: [machine_key(2).public()].into(), ..restored.clone() }
        .check(&[(|_| {}, "Reject"), (|case| case.host.spec.key = None, "Issue(NewHost)")]);
    Case { devices: Some(vec![device(1, "db")]), ..restored }.check(&[
        (|_| {}, "Get(\"2\")"),
        (|case| case.answer("2", Err("500".into())), "DeviceUnconfirmed"),
        (|case| case.answer("2", Ok(None)), "Reject"),
    ]);
}

#[test]
fn a_replaced_device_is_deleted_after_the_retention() {
    for (since, is_deleted) in [(901, false), (900, true)] {
        let old = ReplacedDevice { id: "9".into(), machine_key: machine_key(9).public(), since: Time(at(since)) };
        let mut case = Case::new();
        case.host.spec.replaced_devices.push(old.clone());
        assert_eq!(case.step() == Step::DeleteReplaced(old), is_deleted);
    }
}

#[test]
fn the_domain_is_the_apis_or_else_the_first_that_a_proxy_reports() {
    let mut egress = Case::new();
    egress.host.spec.egress = Some(Egress { replica: "r".into(), routes: Vec::new() });
    egress.host.status.as_mut().unwrap().proxy.as_mut().unwrap().dns_name = Some("db.reported.test".into());
    egress.check(&[
        (|_| {}, "RecordDomain(\"reported.test\")"),
        (|case| case.host.spec.domain = Some("first.test".into()), "Synced"),
        (|case| case.devices.as_mut().unwrap()[0].domain = Some("api.test".into()), "RecordDomain(\"api.test\")"),
    ]);
}

#[test]
fn a_name_is_reclaimed_only_if_every_condition_holds() {
    let changes: [fn(&mut Case, &mut Device); 8] = [
        |_, _| {},
        |case, _| case.host.spec.main = false,
        |case, holder| assert!(case.others.insert(holder.machine_key.clone())),
        |_, holder| holder.machine_key.clear(),
        |_, holder| holder.tags = "tag:k8s,tag:more".parse().unwrap(),
        |_, holder| holder.presence = Presence::Online,
        |_, holder| holder.presence = Presence::Unknown,
        |_, holder| holder.presence = Presence::OfflineSince(at(901).into()),
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let mut case = Case::new();
        let mut holder = Device { presence: Presence::OfflineSince(at(900).into()), ..device(9, "db") };
        change(&mut case, &mut holder);
        case.devices = Some(vec![holder.clone(), device(1, "db-1")]);
        assert_eq!(case.step() == Step::Reclaim(holder), index == 0, "{index}");
    }
}

#[test]
fn deletion_waits_for_the_proxy_but_not_for_ever() {
    let mut case = Case::new();
    case.host.spec.unclaimed_since = Some(Time(at(0)));
    for (deadline, step) in [
        (None, Step::Idle(None)),
        (Some(1001), Step::Idle(None)),
        (Some(990), Step::Idle(None)),
        (Some(970), Step::Retire),
    ] {
        case.deadline = deadline.map(at);
        assert_eq!(case.step(), step, "{deadline:?}");
    }
}

#[test]
fn a_scaled_down_replica_has_the_normal_retention_and_an_ephemeral_host_a_short_one() {
    let mut host = Case::new().host;
    host.spec.unclaimed_since = Some(Time(at(0)));
    host.spec.egress = Some(Egress { replica: "tailport-out-1".into(), routes: Vec::new() });
    let retention = Retention { period: Duration::from_secs(1000), ..Retention::default() };
    for (ephemeral, deadline) in [(false, 1000), (true, 600)] {
        let group = ProxyGroup::new(
            "out",
            from_value(json!({"type": "egress", "replicas": 1, "ephemeral": ephemeral})).unwrap(),
        );
        let mut deleted = group.clone();
        deleted.metadata.deletion_timestamp = Some(Time(at(0)));
        for group in [group, deleted] {
            assert_eq!(removal::deadline(&host, &retention, Some(&group)), Some(at(deadline)));
        }
    }
    assert_eq!(removal::deadline(&host, &retention, None), Some(at(1000)));
}

fn retention() -> Retention {
    Retention { period: Duration::from_secs(100), ..Retention::default() }
}
