//! Connections that pass through a Connector's host to another address.

use std::io;

use tokio::time::{sleep, timeout};

use super::Traffic;
use crate::model::{Audience, Protocol};
use crate::proxy::engine::{Connection, NewConnection};
use crate::proxy::forward::access::{Denial, RECHECK};
use crate::proxy::forward::access_log::Trail;
use crate::proxy::forward::dial::{self, TIMEOUT};
use crate::proxy::forward::host_traffic::HostTraffic;
use crate::proxy::forward::{source_port, tcp, udp};

impl Traffic {
    /// An error means that the connection was refused. A destination that does not answer is no error of the host.
    pub(super) async fn route(
        &self,
        host: &HostTraffic,
        new: &NewConnection,
        connection: &Connection,
    ) -> io::Result<()> {
        let (address, metrics) = host.subnets.borrow().find(new.protocol, new.dialed)?;
        let allow = host.subnets.borrow().subnets.allow.clone();
        if !Box::pin(self.is_admitted(host, new, allow.as_ref())).await {
            metrics.series().refused.inc();
            return Err(Denial::NotAllowed.into());
        }
        let mut slot = self.take_slot(host, new.protocol, &metrics)?;
        let Ok(datagrams) = dial::connected_udp(address).await else {
            metrics.count_failed_dial();
            return Ok(());
        };
        if dial::is_to_this_pod(&datagrams) {
            metrics.series().refused.inc();
            return Err(io::Error::other("the address is the proxy's own"));
        }
        let trail = Trail::if_logged()
            .inspect(|trail| trail.set(&format!("Connector {}", host.subnets.borrow().connector), address));
        let stats = Box::pin(self.open_stats(host, &metrics, new, trail)).await;
        let serve = async {
            if new.protocol == Protocol::Udp {
                let socket = if new.ping { dial::connected_icmp(address)? } else { datagrams.into_std()?.into() };
                connection.forward_to(socket, stats).await?;
                udp::while_in_use(connection, &mut slot, self.limits.udp_idle).await;
                return Ok(());
            }
            drop(datagrams);
            let connect = async { timeout(TIMEOUT, source_port::connect(address)).await? };
            if let Ok(backend) = Box::pin(metrics.time_dial(connect)).await {
                tcp::prepare(&backend, self.limits.keepalive)?;
                connection.forward_to(backend.into_std()?, stats).await?;
                connection.closed().await;
            }
            Ok(())
        };
        tokio::select! {
            biased;
            () = self.lost_route(host, new) => Ok(()),
            outcome = serve => outcome,
        }
    }

    async fn is_admitted(&self, host: &HostTraffic, new: &NewConnection, allow: Option<&Audience>) -> bool {
        let Some(audience) = allow else { return true };
        let identity = host.callers.identify(&*self.who_is, new).await;
        audience.admits(new.origin(), identity.as_ref().map(|identity| &identity.caller))
    }

    /// Resolves when the destination is withdrawn or closed, or the client is no longer admitted.
    async fn lost_route(&self, host: &HostTraffic, new: &NewConnection) {
        let mut changes = host.subnets.subscribe();
        loop {
            let (is_routed, allow) = {
                let table = changes.borrow_and_update();
                (table.find(new.protocol, new.dialed).is_ok(), table.subnets.allow.clone())
            };
            if !is_routed || !Box::pin(self.is_admitted(host, new, allow.as_ref())).await {
                return;
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = sleep(RECHECK), if allow.is_some() => {}
            }
        }
    }
}
