//! What a request needs from the replica's group.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared, WeakShared};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::crd::signing_keys::SigningKeys;
use crate::model::reach::RouteReach;

/// The routes that a client can reach, each with whether it works, and whether every replica has answered.
pub type Reachable = (Vec<(RouteReach, bool)>, bool);

type Lookup = BoxFuture<'static, Reachable>;

pub type Directory = Box<dyn Fn(IpAddr) -> Lookup + Send + Sync>;

#[derive(Default)]
pub struct Group {
    pub keys: Mutex<Option<Arc<SigningKeys>>>,
    /// Asks for the keys to be read again.
    pub keys_doubted: Notify,
    pub directory: OnceLock<Directory>,
    lookups: Mutex<HashMap<IpAddr, WeakShared<Lookup>>>,
}

impl Group {
    pub fn keys(&self) -> Option<Arc<SigningKeys>> {
        self.keys.lock().clone()
    }

    /// A lookup is work for every replica, so one client's requests share the one that is running.
    pub async fn reachable_by(&self, client: IpAddr) -> Option<Reachable> {
        Some(self.lookup_for(client)?.await)
    }

    fn lookup_for(&self, client: IpAddr) -> Option<Shared<Lookup>> {
        let mut lookups = self.lookups.lock();
        lookups.retain(|_, lookup| lookup.upgrade().is_some_and(|lookup| lookup.peek().is_none()));
        if let Some(running) = lookups.get(&client).and_then(WeakShared::upgrade) {
            return Some(running);
        }
        let lookup = self.directory.get()?(client).shared();
        lookups.insert(client, lookup.downgrade()?);
        // The replicas carry on if the client leaves, so the lookup does too.
        tokio::spawn(lookup.clone());
        Some(lookup)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use futures::future::join_all;

    use super::*;

    #[tokio::test]
    async fn a_flood_of_requests_for_the_start_page_costs_one_lookup_for_each_client() {
        let (group, lookups) = (Group::default(), Arc::new(AtomicUsize::new(0)));
        let (first, second, counter) = ([100, 64, 0, 1].into(), [100, 64, 0, 2].into(), Arc::clone(&lookups));
        group.directory.get_or_init(|| {
            Box::new(move |client| {
                counter.fetch_add(1, Ordering::Relaxed);
                tokio::spawn(async move { (Vec::new(), client == first) }).map(Result::unwrap).boxed()
            })
        });
        for expected in [2, 4] {
            // This request is cancelled.
            assert!(group.reachable_by(first).now_or_never().is_none());
            let answers =
                join_all([first, second].repeat(10).into_iter().map(|client| group.reachable_by(client))).await;
            let is_first: Vec<_> = answers.into_iter().map(|answer| answer.unwrap().1).collect();
            assert_eq!((is_first, lookups.load(Ordering::Relaxed)), ([true, false].repeat(10), expected));
        }
    }
}
