//! Round trips of a real protocol: `pgbench` against a PostgreSQL server on the client's machine.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::chown;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use lab::{Run, eventually, tools};

use super::Bench;
use super::systems::System;

pub const PORT: u16 = 5432;
/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;

pub fn measure(bench: &Bench) -> Result<()> {
    start(bench)?;
    for _ in 0..bench.turns(5) {
        for system in System::OPERATORS {
            let address = SocketAddr::new(bench.systems.direct_address(system)?.ip(), PORT);
            let seconds = format!("--time={}", bench.seconds(2).as_secs().max(1));
            let report = pgbench(address, &["--select-only", "--client=4", "--no-vacuum", &seconds])?;
            let rate = report.split("tps = ").nth(1).and_then(|rest| rest.split(' ').next());
            bench.table.add("pgbench_tps", system, rate.with_context(|| format!("no rate in {report}"))?.parse()?);
        }
    }
    Ok(())
}

fn pgbench(server: SocketAddr, arguments: &[&str]) -> Result<String> {
    let (host, port) = (format!("--host={}", server.ip()), format!("--port={}", server.port()));
    tools::command("pgbench").args([&host, &port, "--username=postgres"]).args(arguments).arg("postgres").run()
}

fn start(bench: &Bench) -> Result<()> {
    // /run belongs to the lab's mount namespace, and any user can reach it.
    let data = PathBuf::from("/run/pgbench");
    fs::create_dir(&data)?;
    chown(&data, Some(NOBODY), Some(NOBODY))?;
    let as_nobody = |program: &str| -> Command {
        let mut command = tools::command("setpriv");
        // The capability lets that user read PostgreSQL's programs, wherever the lab has installed them.
        command.args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}"), "--clear-groups".to_owned()]);
        command.args(["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search", program]);
        command.env("PGDATA", &data).current_dir(&data);
        command
    };
    as_nobody("initdb").args(["--no-sync", "--username=postgres", "--auth=trust"]).run()?;
    fs::write(data.join("pg_hba.conf"), "host all all all trust\n")?;
    let server = SocketAddr::from((bench.lab.outside_address(), PORT));
    let listen = ["-h", &server.ip().to_string(), "-k", ""];
    bench.lab.sandbox.daemon("postgres", as_nobody("postgres").args(listen))?;
    eventually("the database has its tables", || pgbench(server, &["--initialize"]))?;
    bench.systems.route_to_database()
}
