//! `cargo lab bench` compares tailport with the official operator and bare tsnet. `docs/performance.md` has the
//! method.

mod database;
mod devices;
mod egress;
mod gateway;
mod hosts;
mod http;
mod large_tailnet;
mod links;
mod load;
mod memory;
mod outage;
mod relay;
mod router;
mod scale;
mod services;
mod speed;
mod systems;
mod table;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};
use lab::{Lab, Run, official, tools};

use self::load::Backend;
use self::systems::Systems;
use self::table::Table;

#[derive(Args)]
pub struct Flags {
    /// Measure once and briefly, with a fifth of the hosts and connections, and skip the scale part
    #[arg(long)]
    quick: bool,
    /// Repeat each measurement this many times
    #[arg(long)]
    turns: Option<usize>,
    /// Also write the medians to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Measure only these parts
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    Speed,
    Links,
    Http,
    Gateway,
    SignIn,
    Router,
    Egress,
    Relay,
    Services,
    Outage,
    Hosts,
    Memory,
    Connections,
    Scale,
    Mutual,
    Access,
    Devices,
    /// Last, because it adds a node.
    NodeLoss,
}

struct Bench<'a> {
    lab: &'a Lab,
    systems: Systems<'a>,
    backend: Backend,
    table: Table,
    quick: bool,
    turns: Option<usize>,
}

impl Bench<'_> {
    fn turns(&self, full: usize) -> usize {
        self.turns.unwrap_or(if self.quick { 1 } else { full })
    }

    fn count(&self, full: u32) -> u32 {
        if self.quick { full / 5 } else { full }
    }

    fn seconds(&self, full: u32) -> Duration {
        Duration::from_secs(full.into()) / if self.quick { 4 } else { 1 }
    }
}

pub fn prepare() -> Result<()> {
    official::prepare()?;
    for program in ["baseline", "delay"] {
        tools::go("tests/lab/control")?
            .args(["build", "-tags", &tools::engine_tags()?, "-o"])
            .arg(tools::cache().join(format!("bin/lab-{program}")))
            .arg(format!("./{program}"))
            .run_streaming()?;
    }
    Ok(())
}

pub fn run(lab: &Lab, set: &[String], flags: &Flags) -> Result<()> {
    let backend = Backend::start(lab.outside_address())?;
    let acme = lab.start_acme()?;
    let systems = Systems::install(lab, set, &acme, backend.address)?;
    let bench = Bench { lab, systems, backend, table: Table::default(), quick: flags.quick, turns: flags.turns };
    let runs_by_default = |part| flags.only.is_empty() && !(flags.quick && part == Part::Scale);
    let mut parts = Part::value_variants().iter().filter(|part| runs_by_default(**part) || flags.only.contains(part));
    let outcome = parts.try_for_each(|part| {
        eprintln!("lab: measuring {part:?}");
        match part {
            Part::Speed => speed::measure(&bench),
            Part::Links => links::measure(&bench),
            Part::Http => http::measure(&bench, &acme),
            Part::Gateway => gateway::measure(&bench),
            Part::SignIn => http::measure_sign_in(&bench, &acme),
            Part::Egress => egress::measure(&bench),
            Part::Access => large_tailnet::measure_access(&bench),
            Part::Relay => relay::measure(&bench),
            Part::Router => router::measure(&bench),
            Part::Services => services::measure(&bench),
            Part::Outage => outage::measure(&bench),
            Part::Hosts => hosts::measure(&bench),
            Part::Memory => memory::measure(&bench).and_then(|()| large_tailnet::measure(&bench)),
            Part::Connections => memory::measure_connections(&bench),
            Part::Scale => scale::measure(&bench),
            Part::Mutual => large_tailnet::measure_mutual(&bench),
            Part::Devices => devices::measure(&bench),
            Part::NodeLoss => outage::measure_node_loss(&bench),
        }
    });
    // Print the results so far even if a part failed.
    print!("{}", bench.table.markdown());
    if let Some(file) = &flags.json {
        std::fs::write(file, format!("{:#}\n", bench.table.medians()))?;
    }
    outcome
}
