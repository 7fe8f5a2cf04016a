use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::*;
use crate::crd::{Holder, ProxyReport, TailnetHostSpec};
use crate::model::MachineKey;

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// A host that has its first key, seen at second 1000.
struct Case {
    host: TailnetHost,
    identity: Identity,
    devices: Option<Vec<Device>>,
    others: BTreeSet<String>,
    deadline: Option<Timestamp>,
}

impl Case {
    fn new() -> Self {
        let machine_key = MachineKey::from_random([7; 32]);
        let key = KeyRecord {
            generation: 2,
            machine_key: machine_key.public(),
            expires_at: Some(Time(at(2000))),
            ..KeyRecord::default()
        };
        let spec = TailnetHostSpec {
            hostname: "db".into(),
            tags: vec!["tag:k8s".into()],
            owner: "ns".into(),
            main: true,
            key: Some(key),
            ..TailnetHostSpec::default()
        };
        let identity = Identity::unregistered("ns", &machine_key, "key".into());
        Self {
            host: TailnetHost::new("db", spec),
            identity,
            devices: Some(Vec::new()),
            others: BTreeSet::new(),
            deadline: None,
        }
    }

    fn ours(&self, name: &str) -> Device {
        let machine_key = self.identity.machine_key().unwrap().public();
        Device {
            id: "1".into(),
            name: name.into(),
            machine_key,
            tags: "tag:k8s".parse().unwrap(),
            presence: Presence::Online,
        }
    }

    fn report(&mut self, login: Login, key_generation: u32) {
        let holder = Some(Holder { group: "g".into(), replica: "r".into(), id: "i".into() });
        self.host.status.get_or_insert_default().proxy =
            Some(ProxyReport { holder, login, key_generation: Some(key_generation), ..ProxyReport::default() });
    }

    fn step(&self) -> Step {
        decide(&Facts {
            host: &self.host,
            identity: &StoredIdentity::Present(self.identity.clone()),
            listing: self.devices.clone().map(|devices| Listing::new(devices, at(1000))).as_ref(),
            machine_keys: &self.others,
            registered_at: None,
            deadline: self.deadline,
            reclaim_after: Some(Duration::from_secs(100)),
            now: at(1000),
        })
    }
}

#[test]
fn a_report_about_an_older_key_is_ignored() {
    let mut case = Case::new();
    case.report(Login::Refused, 1);
    assert!(matches!(case.step(), Step::Rest(_)));
    case.report(Login::Refused, 2);
    assert_eq!(case.step(), Step::Issue(Cause::Refused));
}

#[test]
fn a_device_is_found_by_its_machine_key_before_any_profile_is_saved() {
    let mut case = Case::new();
    case.devices =
        Some(vec![Device { machine_key: "mkey:other".into(), id: "9".into(), ..case.ours("db") }, case.ours("db-1")]);
    assert_eq!(case.step(), Step::Confirm("1".into()));
}

#[test]
fn a_copy_of_another_hosts_identity_is_not_adopted() {
    let mut case = Case::new();
    let machine_key = case.host.spec.key.take().unwrap().machine_key;
    assert_eq!(case.step(), Step::Adopt(machine_key.clone()));
    case.others.insert(machine_key);
    assert_eq!(case.step(), Step::Issue(Cause::NewHost));
}

#[test]
fn a_name_is_reclaimed_only_on_every_one_of_the_terms() {
    let spoilers: [fn(&mut Case, &mut Device); 7] = [
        |_, _| {},
        |case, _| case.host.spec.main = false,
        |case, holder| assert!(case.others.insert(holder.machine_key.clone())),
        |_, holder| holder.tags = "tag:k8s,tag:more".parse().unwrap(),
        |_, holder| holder.presence = Presence::Online,
        |_, holder| holder.presence = Presence::Unknown,
        |_, holder| holder.presence = Presence::OfflineSince(at(901).into()),
    ];
    for (index, spoil) in spoilers.into_iter().enumerate() {
        let mut case = Case::new();
        case.host.spec.device_id = Some("1".into());
        let mut holder = Device {
            id: "9".into(),
            machine_key: "mkey:old".into(),
            presence: Presence::OfflineSince(at(900).into()),
            ..case.ours("db")
        };
        spoil(&mut case, &mut holder);
        case.devices = Some(vec![holder.clone(), case.ours("db-1")]);
        assert_eq!(case.step() == Step::Reclaim(holder), index == 0, "{index}");
    }
}

#[test]
fn the_end_waits_for_the_proxy_but_not_for_ever() {
    let mut case = Case::new();
    case.report(Login::Running, 2);
    for (deadline, step) in [(1001, Step::Rest(None)), (990, Step::Rest(None)), (970, Step::Retire)] {
        case.deadline = Some(at(deadline));
        assert_eq!(case.step(), step, "{deadline}");
    }
}
