//! The operator under crashes, lost replies, stale views and a second leader.

use std::slice::from_ref;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lab::{eventually, throughout};
use serde_json::{Value, json};

use crate::support::{World, condition, signal, text};

/// Matches any operator pod, but no proxy pod, whose name ends in its ordinal.
const OPERATOR: &str = "/kube/tailport-[a-z0-9]+-[a-z0-9]{5}/";

/// Matches the writes that create, rekey and delete a host, to Kubernetes and to Tailscale.
fn writes() -> String {
    format!("^(POST|PUT|PATCH|DELETE) (/api/v2/(tailnet|device)|{OPERATOR}.*/(tailnethosts|secrets|roles|proxygroups))")
}

fn fault_was_injected(world: &World, since: usize) -> Result<bool> {
    Ok(world.tailnet.lab_api.journal()?[since..].iter().any(|call| call.faulted))
}

/// Checks that devices, identities, hosts and grants are exactly those of `hosts`, and that all serve.
fn check_exact_hosts(world: &World, hosts: &[String]) -> Result<()> {
    let name = |object: &Value| text(&object["metadata"]["name"]).to_owned();
    let objects = world.kube.list("TailnetHost", "tailport")?;
    let secrets = world.kube.list("Secret", "tailport")?;
    let identities: Vec<_> =
        secrets.iter().filter_map(|secret| Some(name(secret).strip_prefix("tailport-id-")?.to_owned())).collect();
    let devices = world.device_names()?;
    ensure!(
        objects.iter().map(name).eq(hosts.iter().cloned()) && identities == hosts && devices == hosts,
        "{identities:?}, {devices:?}"
    );
    for host in &objects {
        let id = world.tailnet.device(&name(host))?.id;
        ensure!(host["spec"]["deviceID"] == id && host["status"]["proxy"]["deviceID"] == id, "{host}");
        ensure!(
            condition(host, "Ready")["reason"] == "Serving" && condition(host, "DeviceSynced")["reason"] == "Synced",
            "{host}"
        );
    }
    let role = world.kube.get("Role", "tailport/tailport-default")?.to_string();
    ensure!(role.matches("tailport-id-").count() == hosts.len(), "{role}");
    Ok(())
}

/// Injects a fault into write number `nth` of an action, and returns whether the action had that many writes. With
/// `commits`, the write takes effect but its reply is lost. With `crash`, the operator is then killed.
pub fn inject_fault_at(
    world: &World,
    nth: usize,
    commits: bool,
    crash: bool,
    action: &dyn Fn() -> Result<()>,
    done: &dyn Fn() -> Result<()>,
) -> Result<bool> {
    let lab_api = &world.tailnet.lab_api;
    let lose = json!({"match": writes(), "after": nth, "times": 1, "loseReply": true});
    let cut = json!({"match": writes(), "after": nth, "cut": true});
    let since = lab_api.journal()?.len();
    let mut faults = Vec::new();
    if commits {
        faults.push(lose);
    }
    if crash {
        faults.push(cut);
    }
    lab_api.inject(&Value::Array(faults))?;
    action()?;
    let hit = eventually("the write is attempted or the action is done", || {
        if fault_was_injected(world, since)? { Ok(true) } else { done().map(|()| false) }
    })?;
    if hit && crash {
        world.crash_leader()?;
    }
    lab_api.clear_faults()?;
    eventually(&format!("the action completes after a fault in write {nth}"), done)?;
    Ok(hit)
}

fn fail_each_write(commits: bool, crash: bool) -> Result<()> {
    // The replicas only raise the key limiter's burst: a reissue with a fault can need two keys.
    let world = World::with_mock(&["deviceRetention=0s", "defaultGroup.replicas=3"])?;
    world.add_service("data/db")?;
    let mut hits = [0; 3];
    for nth in 0.. {
        let host = format!("h{nth}");
        let only = [host.clone()];
        let key = format!("{host}.80");
        let create = inject_fault_at(
            &world,
            nth,
            commits,
            crash,
            &|| world.patch_routes(json!({&key: "data/db:7000"})),
            &|| check_exact_hosts(&world, &only),
        )?;
        let first = world.tailnet.device(&host)?;
        let replaced = || {
            ensure!(world.tailnet.device(&host)?.id != first.id);
            check_exact_hosts(&world, &only)
        };
        let reissue = inject_fault_at(&world, nth, commits, crash, &|| world.rekey(&host), &replaced)?;
        let delete =
            inject_fault_at(&world, nth, commits, crash, &|| world.patch_routes(json!({&key: null})), &|| {
                check_exact_hosts(&world, &[])
            })?;
        for (count, hit) in hits.iter_mut().zip([create, reissue, delete]) {
            *count += usize::from(hit);
        }
        if !(create || reissue || delete) {
            break;
        }
        // A restart resets the key limiter, because its saved state was deleted with the host.
        world.crash_leader()?;
    }
    println!("faults injected in create, reissue and delete: {hits:?}");
    assert!(hits.iter().all(|count| *count >= 5), "{hits:?}");
    // An identity that was made twice would have used a third key.
    let keys = world.tailnet.lab_api.keys()?;
    let used = |host: usize| {
        keys.iter().filter(|key| key["used"] == true && key["description"] == format!("tailport h{host}")).count()
    };
    assert!((0..hits[0]).all(|host| used(host) == 2), "{keys:#?}");
    Ok(())
}

#[test]
fn a_crash_just_before_any_write_leaks_nothing() -> Result<()> {
    fail_each_write(false, true)
}

#[test]
fn a_crash_just_after_any_write_leaks_nothing() -> Result<()> {
    fail_each_write(true, true)
}

#[test]
fn a_lost_reply_to_any_write_leaks_nothing() -> Result<()> {
    fail_each_write(true, false)
}

#[test]
fn a_crash_at_any_write_of_a_rename_keeps_the_device() -> Result<()> {
    let world = World::with_mock(&["deviceRetention=0s"])?;
    world.add_service("data/db")?;
    let expose = json!({"tailport.dev/expose": "true", "tailport.dev/hostname": "h0"});
    world.annotate("Service", "data/db", expose)?;
    let first = world.wait_until_serving("h0")?;
    for nth in 0.. {
        let [old, new] = [nth, nth + 1].map(|number| format!("h{number}"));
        let edit = json!({"tailport.dev/hostname": new, "tailport.dev/renamed-from": old});
        let rename = || world.annotate("Service", "data/db", edit.clone());
        let hit = inject_fault_at(&world, nth, true, true, &rename, &|| check_exact_hosts(&world, from_ref(&new)))?;
        let now = world.tailnet.device(&new)?;
        assert_eq!((&now.id, &now.addresses), (&first.id, &first.addresses));
        if !hit {
            assert!(nth >= 5, "{nth}");
            world.connect(&new, 7000, "data/db")?;
            break;
        }
    }
    Ok(())
}

#[test]
fn a_stale_watch_deletes_nothing_that_is_new() -> Result<()> {
    let world = World::with_mock(&["deviceRetention=5s"])?;
    world.add_service("data/db")?;
    world.patch_routes(json!({"db.80": "data/db:7000"}))?;
    let device = world.wait_until_serving("db")?;
    let mut claimed = world.host("db")?;
    world.patch_routes(json!({"db.80": null}))?;
    eventually("the proxy has released the host", || {
        ensure!(world.holder("db").is_err());
        Ok(())
    })?;

    // The operator's cache keeps the unclaimed host, while a claimed host with a new UID replaces it.
    world
        .tailnet
        .lab_api
        .inject(&json!([{"match": format!("{OPERATOR}.*/(tailnethosts|configmaps)\\?.*watch=true"), "hold": true}]))?;
    let since = world.tailnet.lab_api.journal()?.len();
    world.patch_routes(json!({"db.80": "data/db:7000"}))?;
    world.kube.delete("TailnetHost", "tailport/db")?;
    let new = world.kube.apply("TailnetHost", "tailport/db", json!({"spec": claimed["spec"].take()}))?;
    let operator = format!("GET /kube/{}/", world.leader()?);
    eventually("the old deadline has passed, and the operator has twice been about to delete", || {
        ensure!(world.tailnet.device("db")? == device);
        let calls = world.tailnet.lab_api.journal()?.split_off(since);
        ensure!(
            calls
                .iter()
                .filter(|call| call.line.starts_with(&operator) && call.line.contains("/tailnethosts/db"))
                .count()
                >= 2
        );
        Ok(())
    })?;
    world.tailnet.lab_api.clear_faults()?;
    assert_eq!(world.wait_until_serving("db")?, device);
    assert_eq!(world.host("db")?["metadata"]["uid"], new["metadata"]["uid"]);
    Ok(())
}

#[test]
fn missed_events_and_a_slow_first_list_do_no_harm() -> Result<()> {
    let world = World::with_mock(&["deviceRetention=0s"])?;
    let lab_api = &world.tailnet.lab_api;
    world.add_service("data/db")?;
    world.apply_team_routes("data/routes", json!({"db.80": "db:7000"}))?;
    let device = world.wait_until_serving("db")?;

    for kind in ["configmaps", "services", "namespaces", "secrets"] {
        lab_api.inject(&json!([{"match": format!("GET {OPERATOR}.*/{kind}\\?"), "hold": true}]))?;
        let (since, generation) = (lab_api.journal()?.len(), world.host("db")?["metadata"]["generation"].clone());
        world.crash_leader()?;
        eventually("the new operator is listing", || {
            ensure!(fault_was_injected(&world, since)?);
            Ok(())
        })?;
        throughout(Duration::from_secs(2), &format!("nothing changes before the {kind} are listed"), || {
            ensure!(world.host("db")?["metadata"]["generation"] == generation);
            Ok(())
        })?;
    }
    lab_api.clear_faults()?;
    world.apply_team_routes("data/routes", json!({"db.81": "db:7000"}))?;
    world.connect("db", 81, "data/db")?;
    assert_eq!(world.wait_until_serving("db")?, device);

    // The last route is deleted while the watch is down, and the watch cannot be resumed.
    let watch = format!("{OPERATOR}api/v1/configmaps\\?.*watch=true");
    lab_api.inject(&json!([{"match": watch, "cut": true}]))?;
    world.kube.delete("ConfigMap", "data/routes")?;
    lab_api.inject(&json!([{"match": watch, "expired": true, "times": 1}]))?;
    world.wait_until_gone("db")
}

#[test]
fn a_leader_that_cannot_renew_stops_before_the_next_starts() -> Result<()> {
    let timing = ["leaseDuration=6s", "renewDeadline=4s", "retryPeriod=1s"]
        .map(|value| format!("operator.leaderElection.{value}"));
    let world = World::with_mock(&["operator.replicas=2", &timing[0], &timing[1], &timing[2]])?;
    let lab_api = &world.tailnet.lab_api;
    world.add_service("data/db")?;
    let first = world.leader()?;
    lab_api.inject(&json!([{"match": format!("/kube/{first}/.*/leases/tailport(\\?|$)"), "delayMillis": 600_000}]))?;
    let since = lab_api.journal()?.len();

    // Edits continue, so that any operator that considers itself the leader has something to write.
    let mut port = 0;
    let mut edit = || {
        port += 1;
        world.patch_routes(json!({format!("db.{port}"): "data/db:7000"}))
    };
    let second = eventually("the standby has taken over", || {
        edit()?;
        let leader = world.leader()?;
        ensure!(leader != first, "{first} is still the leader");
        Ok(leader)
    })?;
    throughout(Duration::from_secs(3), "edits continue", edit)?;
    let mut writers = lab_api.journal()?.split_off(since);
    writers.retain(|call| !call.line.starts_with("GET") && !call.line.contains("/leases/"));
    let mut writers: Vec<_> =
        writers.iter().filter_map(|call| [&first, &second].into_iter().find(|pod| call.line.contains(*pod))).collect();
    writers.dedup();
    assert_eq!(writers, [&first, &second]);
    assert!(world.http_get(&first, "/metrics")?.contains("tailport_leader 0"));

    lab_api.clear_faults()?;
    world.scale_operator(0)?;
    assert_eq!(world.kube.get("Lease", "tailport/tailport")?["spec"]["holderIdentity"], Value::Null);
    Ok(())
}

#[derive(Debug)]
struct Usage {
    /// Open connections to the API server, which its client keeps in a pool.
    pooled: usize,
    other_descriptors: usize,
    resident_kib: usize,
}

fn resource_usage(process: u32) -> Result<Usage> {
    let read = |file: &str| std::fs::read_to_string(format!("/proc/{process}/{file}"));
    let (table, pages) = (read("net/tcp")?, read("statm")?.split(' ').nth(1).unwrap().parse::<usize>()?);
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    // The remote port is 8080, and the state is ESTABLISHED.
    let outgoing = rows.filter(|row| row[2].ends_with(":1F90") && row[3] == "01");
    let outgoing: Vec<_> = outgoing.map(|row| std::path::PathBuf::from(format!("socket:[{}]", row[9]))).collect();
    let open =
        std::fs::read_dir(format!("/proc/{process}/fd"))?.filter_map(|entry| entry.ok()?.path().read_link().ok());
    let (pooled, others): (Vec<_>, Vec<_>) = open.partition(|target| outgoing.contains(target));
    Ok(Usage { pooled: pooled.len(), other_descriptors: others.len(), resident_kib: pages * 4 })
}

/// Checks that a host is never Ready after 10 s of failed connections, and becomes Ready if it answers.
fn check_status_is_true(world: &World, host: &str) -> Result<()> {
    let mut failing_since = None;
    eventually(&format!("the status of {host} agrees with its connections"), || {
        let answers = world.try_connect(host, 80).is_ok();
        failing_since = if answers { None } else { failing_since.or(Some(Instant::now())) };
        let failing_for = failing_since.map(|since| since.elapsed()).unwrap_or_default();
        let object = world.host(host)?;
        let is_ready = condition(&object, "Ready")["status"] == "True";
        assert!(
            !is_ready || failing_for < Duration::from_secs(10),
            "Ready after {failing_for:?} of failures: {object}"
        );
        ensure!(is_ready == answers, "{object}");
        Ok(())
    })
}

/// `SOAK_STEPS` sets the length of the run, and `SOAK_SEED` its random seed.
#[test]
fn a_soak_of_edits_and_kills_ends_exactly_as_declared() -> Result<()> {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(setting("SOAK_SEED", 1));
    let world = World::with_mock(&["deviceRetention=1s", "proxy.leaseDuration=5s"])?;
    world.sandbox.expect_warnings(&["tailport-engine has stopped", "connections fail", "no route uses the host"])?;
    // Nothing listens on the second port.
    let ports = json!([{"name": "main", "port": 7000}, {"name": "closed", "port": 7001}]);
    let backend = world.add_service_with("data/db", json!({"spec": {"ports": ports}}))?;
    world.patch_routes(json!({"h0.80": "data/db:7000"}))?;
    world.wait_until_serving("h0")?;
    // This proxy is never killed, so any leak adds up.
    let survivor = world.pods()?.process("tailport-default-0")?;
    let before = resource_usage(survivor)?;

    let mut declared = std::collections::BTreeSet::from(["h0".to_owned()]);
    for step in 1..=setting("SOAK_STEPS", 60) {
        let host = format!("h{}", random.u8(1..8));
        match random.u8(..12) {
            0 => signal(world.pods()?.process(&world.leader()?)?, "KILL").unwrap_or_default(),
            1 => signal(world.pods()?.process("tailport-default-1")?, "KILL").unwrap_or_default(),
            2 => world.engine_of("tailport-default-0").and_then(|engine| signal(engine, "KILL")).unwrap_or_default(),
            3..=5 => {
                declared.remove(&host);
                world.patch_routes(json!({format!("{host}.80"): null}))?;
            }
            choice => {
                declared.insert(host.clone());
                let backend = if choice < 8 { "data/db:closed" } else { "data/db:main" };
                world.patch_routes(json!({format!("{host}.80"): backend}))?;
            }
        }
        if step % 20 == 0 {
            declared.iter().try_for_each(|host| check_status_is_true(&world, host))?;
        }
        throughout(Duration::from_millis(random.u64(1..500)), "traffic, whether or not it passes", || {
            let _ = world.try_connect(&host, 80).and_then(|mut session| session.echo());
            Ok(())
        })?;
    }

    let declared = Vec::from_iter(declared);
    world.patch_routes(declared.iter().map(|host| (format!("{host}.80"), "data/db:main")).collect())?;
    lab::eventually_within(Duration::from_mins(3), "the state is as declared", || {
        check_exact_hosts(&world, &declared)
    })?;
    for host in &declared {
        world.connect(host, 80, "data/db")?;
    }
    eventually("connections, descriptors and memory are given back", || {
        let now = resource_usage(survivor)?;
        ensure!(backend.open() == 0 && now.other_descriptors <= before.other_descriptors, "{now:?}, from {before:?}");
        // The pool grows only with the calls that run at the same time, and the soak has eight hosts.
        ensure!(now.pooled <= before.pooled + 8, "{now:?}, from {before:?}");
        ensure!(now.resident_kib <= before.resident_kib + 8 * 1024, "{now:?}, from {before:?}");
        Ok(())
    })?;
    world.check_nothing_leaked()
}
