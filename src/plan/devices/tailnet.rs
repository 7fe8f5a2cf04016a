//! Assesses the tailnet from all of its hosts. One missing device was probably deleted on purpose, but many are an
//! accident.

use super::listing::{DeviceLookup, View};
use crate::crd::conditions::Condition;
use crate::crd::{TailnetHost, names};
use crate::model::Reason;

/// This many devices do not go missing together by chance.
const MANY: usize = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Assessment {
    /// The credentials are new and see none of the hosts' devices.
    pub is_wrong_tailnet: bool,
    /// How many devices that should be there cannot be found.
    missing: usize,
}

impl Assessment {
    /// Each host comes with whether its group is ephemeral. `credentials` is the digest of the credentials in use.
    pub fn of<'a>(hosts: impl Iterator<Item = (&'a TailnetHost, bool)>, view: View<'a>, credentials: &str) -> Self {
        let (mut missing, mut expects_any, mut knows_any) = (0, false, false);
        for (host, ephemeral) in hosts.filter(|(host, _)| !matches!(host.rekey_request(), Ok(Some(_)))) {
            let (Some(key), Some(id)) = (&host.spec.key, &host.spec.device_id) else { continue };
            let is_found = match view.find(&key.machine_key, Some(id)) {
                DeviceLookup::Unknown => return Self::default(),
                lookup => matches!(lookup, DeviceLookup::Found(_)),
            };
            expects_any = true;
            knows_any |= is_found || key.credentials.as_deref() == Some(credentials);
            missing += usize::from(!is_found && is_expected(host, ephemeral));
        }
        Self { is_wrong_tailnet: expects_any && !knows_any, missing }
    }

    /// The condition for a host whose device is gone, if so many are gone that the host must wait for the user.
    pub(super) fn mass_loss(self, host: &TailnetHost, ephemeral: bool) -> Option<Condition> {
        (self.missing >= MANY && is_expected(host, ephemeral)).then(|| {
            let message = format!(
                "{} devices have vanished from the control server, so their identities are kept. \
                 Restore the server's database, or to give those hosts new devices and addresses, run: {}",
                self.missing,
                rekey_missing_command(host.metadata.namespace.as_deref().unwrap_or_default())
            );
            Condition::no(Reason::DevicesVanished, message)
        })
    }
}

/// Whether the host's device should exist. The control server may delete an ephemeral device, and the operator deletes
/// a device whose identity is lost.
fn is_expected(host: &TailnetHost, ephemeral: bool) -> bool {
    host.is_claimed() && !ephemeral && host.spec.identity_missing_since.is_none()
}

pub fn rekey_missing_command(namespace: &str) -> String {
    format!("kubectl -n {namespace} annotate tailnethosts --all {}=if-missing", names::REKEY)
}
