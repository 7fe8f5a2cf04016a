//! Who a host's clients are. An answer is kept only briefly, so that a change of the tailnet's policy takes effect.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout};

use super::headers::CallerHeaders;
use crate::model::Caller;
use crate::proxy::engine::{NewConnection, Requests};

const MAX_AGE: Duration = Duration::from_secs(2);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(4);

type Answer = Arc<OnceCell<Option<Arc<CallerHeaders>>>>;

/// Asks the tailnet who a client is.
#[async_trait]
pub trait WhoIs: Send + Sync {
    async fn who_is(&self, new: &NewConnection) -> io::Result<Caller>;
}

#[async_trait]
impl WhoIs for Requests {
    async fn who_is(&self, new: &NewConnection) -> io::Result<Caller> {
        Self::who_is(self, new.device, new.client, new.dialed).await
    }
}

/// By the client's address and the dialled one, since capabilities depend on both.
#[derive(Default)]
pub struct Callers(Mutex<HashMap<[IpAddr; 2], (Instant, Answer)>>);

impl Callers {
    /// None if the tailnet does not know the client. A Funnel client is never looked up, since its address could be
    /// that of a device.
    pub async fn identify(&self, source: &dyn WhoIs, new: &NewConnection) -> Option<Arc<CallerHeaders>> {
        if new.funnel {
            return None;
        }
        let look_up = || {
            Box::pin(async {
                let caller = timeout(LOOKUP_TIMEOUT, source.who_is(new)).await.ok()?.ok()?;
                Some(Arc::new(CallerHeaders::new(caller)))
            })
        };
        self.answer_for([new.client.ip(), new.dialed.ip()]).get_or_init(look_up).await.clone()
    }

    fn answer_for(&self, addresses: [IpAddr; 2]) -> Answer {
        let (mut known, now) = (self.0.lock(), Instant::now());
        if let Some((_, answer)) = known.get(&addresses).filter(|(asked, _)| now - *asked < MAX_AGE) {
            return Arc::clone(answer);
        }
        known.retain(|_, (asked, _)| now - *asked < MAX_AGE);
        Arc::clone(&known.entry(addresses).or_insert((now, Answer::default())).1)
    }
}
