//! A cluster whose nodes, pods, Services and control server have only IPv6.

use anyhow::Result;
use lab::{IpFamily, Layout};

use crate::support::World;
use crate::{families, routers};

#[test]
#[ignore = "needs the full lab: cargo lab test"]
fn ingress_egress_and_subnets_work_without_ipv4() -> Result<()> {
    let world = World::full(Layout { nodes: 2, ip_family: IpFamily::Ipv6, https: true })?;
    world.install_and_wait(&["defaultGroup.strictBackends=false"])?;
    families::check_ingress(&world)?;
    families::check_egress(&world)?;
    routers::check_ipv6_subnet(&world)
}
