//! The session with one control server: its credentials, its client, its list of devices and its health.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use tokio::time::{Instant, sleep_until};

use crate::cluster::{Cache, Scope};
use crate::control::{self, ApiAccess, Credentials, Error};
use crate::crd::conditions::Condition;
use crate::crd::{ControlServer, TailnetHost};
use crate::model::{Fault, Reason, digest};
use crate::operator::context::Context;
use crate::operator::results::TailnetStatus;
use crate::plan::devices::{DeviceAnswer, Listing, View, rekey_missing_command};
use crate::runtime::{Backoff, Wake};

/// The control server may never tell a device that it was deleted, so only the list shows the deletion.
pub const LIST_PERIOD: Duration = Duration::from_secs(30);
const MIN_LIST_INTERVAL: Duration = Duration::from_secs(1);
/// The pause before a device is read again, after a read that failed.
const READ_RETRY: Duration = Duration::from_secs(10);

type Values = BTreeMap<String, Vec<u8>>;

pub struct ApiSession<'a> {
    context: &'a Context<'a>,
    server: ControlServer,
    secret: Cache<Secret>,
    values: Option<Values>,
    /// A digest of the server's address and of `values`.
    credentials: String,
    state: SessionState,
}

/// The state that depends on the credentials. It is dropped when they change.
struct SessionState {
    access: Option<ApiAccess>,
    listing: Option<Listing>,
    listed_at: Option<Instant>,
    /// The results of reading devices that are not in the list, by id.
    answers: HashMap<String, DeviceAnswer>,
    answers_expire_at: HashMap<String, Instant>,
    last_error: Option<Fault>,
    /// Set while the credentials work, but seem to be for another tailnet.
    wrong_tailnet: Option<Fault>,
    retry_at: Instant,
    backoff: Backoff,
}

impl SessionState {
    fn new() -> Self {
        let backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(1));
        Self {
            access: None,
            listing: None,
            listed_at: None,
            answers: HashMap::new(),
            answers_expire_at: HashMap::new(),
            last_error: None,
            wrong_tailnet: None,
            retry_at: Instant::now(),
            backoff,
        }
    }
}

impl<'a> ApiSession<'a> {
    /// `wake` fires when the credentials Secret changes.
    pub async fn start(context: &'a Context<'a>, server: ControlServer, wake: &mut Wake) -> Self {
        let scope = Scope::namespace(&context.client, context.namespace()).named(&server.credentials_secret);
        let secret = Cache::of([scope]).subscribed(wake).await;
        Self { context, server, secret, values: None, credentials: String::new(), state: SessionState::new() }
    }

    pub fn tailnet(&self) -> String {
        self.server.tailnet()
    }

    pub fn serves(&self, host: &TailnetHost) -> bool {
        host.spec.control_server.as_ref().unwrap_or(&self.context.settings.policy.control_server).tailnet()
            == self.tailnet()
    }

    pub fn access(&self) -> Option<&ApiAccess> {
        self.state.access.as_ref()
    }

    pub fn credentials(&self) -> &str {
        &self.credentials
    }

    pub fn view(&self) -> View<'_> {
        match (self.access(), &self.state.listing) {
            (Some(ApiAccess::KeyOnly(_)), _) => View::NoApi,
            (Some(ApiAccess::Api(_)), Some(listing)) => View::Listed(listing, &self.state.answers),
            _ => View::Pending,
        }
    }

    /// Why the API must not be used now.
    pub fn last_error(&self) -> Option<&Fault> {
        self.state.last_error.as_ref().or(self.state.wrong_tailnet.as_ref())
    }

    pub fn set_wrong_tailnet(&mut self, is_wrong: bool) {
        self.state.wrong_tailnet = is_wrong.then(|| {
            let message = format!(
                "the credentials in {} see none of the hosts' devices, so they seem to be for another tailnet. \
                 Correct them and loginServer, or to move the hosts there with new addresses, run: {}",
                self.secret_name(),
                rekey_missing_command(self.context.namespace())
            );
            Fault::new(Reason::CredentialsInvalid, message)
        });
    }

    pub fn status(&self) -> TailnetStatus {
        let working = match self.view() {
            View::Listed(..)
                if let Some(ApiAccess::Api(api)) = self.access()
                    && let Some(advice) = api.upgrade_advice() =>
            {
                Some(Condition::yes(Reason::ControlServerOutdated, advice))
            }
            View::Listed(..) => Some(Condition::yes(Reason::Connected, "the control server accepts the credentials")),
            View::NoApi => Some(Condition::yes(
                Reason::AuthKeyOnly,
                "there is only an auth key, so devices cannot be deleted, renamed or retagged",
            )),
            View::Pending => None,
        };
        TailnetStatus {
            has_secret: self.values.is_some(),
            ca: self.values.as_ref().and_then(control::ca_of),
            health: self.last_error().map(Condition::from).or_else(|| self.missing_scopes()).or(working),
            ..TailnetStatus::default()
        }
    }

    /// Listing the devices needs only one scope, so it does not show that another is missing.
    fn missing_scopes(&self) -> Option<Condition> {
        let Some(ApiAccess::Api(api)) = self.access() else { return None };
        let missing = Some(api.missing_scopes()).filter(|missing| !missing.is_empty())?.join(" and ");
        Some(Condition::from(&self.missing_scope(&missing)))
    }

    pub fn missing_scope(&self, scope: &str) -> Fault {
        let advice =
            format!("the client in {} lacks write access to {scope}; add that scope to it", self.secret_name());
        Fault::new(Reason::PermissionMissing, advice)
    }

    /// Reads the credentials Secret from the cache, and returns whether it has changed.
    pub fn reload(&mut self) -> bool {
        let secret = self.secret.get(Some(self.context.namespace()), &self.server.credentials_secret);
        let values: Option<Values> = secret
            .map(|secret| secret.data.iter().flatten().map(|(key, value)| (key.clone(), value.0.clone())).collect());
        let changed = values != self.values;
        if changed {
            let secrets: Vec<_> = values.iter().flat_map(Values::values).map(hex::encode).collect();
            let all = digest(&[&self.server.login_server, &self.server.api_url, &secrets.join(" ")]);
            (self.values, self.credentials, self.state) = (values, format!("{all:016x}"), SessionState::new());
        }
        changed
    }

    /// Forgets the answers about single devices that are too old to act on.
    pub fn expire_answers(&mut self) {
        let now = Instant::now();
        for (id, _) in self.state.answers_expire_at.extract_if(|_, time| *time <= now) {
            self.state.answers.remove(&id);
        }
    }

    /// Reads devices one by one. The list has just worked, so a 404 comes from the real API.
    pub async fn read_devices(&mut self, ids: BTreeSet<String>) {
        if self.state.last_error.is_some() {
            return;
        }
        let Some(ApiAccess::Api(api)) = self.state.access.clone() else {
            return;
        };
        let replies = join_all(ids.iter().map(|id| api.get_device(id))).await;
        for (id, reply) in ids.into_iter().zip(replies) {
            let (answer, lifetime) = match reply {
                Ok(device) => (Ok(Some(device)), LIST_PERIOD),
                Err(error) if error.is_about_a_missing_device() => (Ok(None), LIST_PERIOD),
                Err(error) => {
                    self.back_off_if_needed(&error);
                    (Err(error.to_string()), READ_RETRY)
                }
            };
            self.state.answers_expire_at.insert(id.clone(), Instant::now() + lifetime);
            self.state.answers.insert(id, answer);
        }
    }

    pub fn may_list_now(&self) -> bool {
        self.state.listed_at.is_none_or(|time| time.elapsed() >= MIN_LIST_INTERVAL)
    }

    /// Connects and lists the devices, if the list is due or `fresh` is set. Afterwards there is a list or a last
    /// error.
    pub async fn refresh(&mut self, fresh: bool) {
        let recent = self.state.listed_at.is_some_and(|time| time.elapsed() < LIST_PERIOD);
        if Instant::now() < self.state.retry_at || recent && !fresh && self.state.last_error.is_none() {
            return;
        }
        let Some(values) = self.values.clone() else {
            let advice = format!(
                "{} does not exist; create it with client_id and client_secret, or with api_key",
                self.secret_name()
            );
            self.state.last_error = Some(Fault::new(Reason::CredentialsMissing, advice));
            return;
        };
        match self.list(&values).await {
            Ok(()) => {
                self.state.last_error = None;
                self.state.backoff.reset();
            }
            Err(error) => self.back_off(&error),
        }
    }

    async fn list(&mut self, values: &Values) -> Result<(), Error> {
        if self.state.access.is_none() {
            let credentials = Credentials::read(values, self.context.identity_tokens())?;
            self.state.access =
                Some(control::connect(&self.server.login_server, &self.server.api_url, credentials).await?);
        }
        let Some(ApiAccess::Api(api)) = &self.state.access else { return Ok(()) };
        if let Some(last) = self.state.listed_at {
            sleep_until(last + MIN_LIST_INTERVAL).await;
        }
        let taken_at = Timestamp::now();
        let devices = api.devices().await;
        if matches!(devices, Err(Error::NotFound(_))) {
            self.state.access = None; // an upgraded Headscale may have another API now
        }
        self.state.listing = Some(Listing::new(devices?, taken_at));
        self.state.listed_at = Some(Instant::now());
        Ok(())
    }

    /// Pauses all calls if this error shows that other calls would fail too.
    pub fn back_off_if_needed(&mut self, error: &Error) {
        if matches!(error, Error::Unauthorized(_) | Error::Unavailable { throttled: true, .. }) {
            self.back_off(error);
        }
    }

    fn back_off(&mut self, error: &Error) {
        let retry_after_delay = if let Error::Unavailable { retry_after, .. } = error { *retry_after } else { None };
        self.state.retry_at = Instant::now() + self.state.backoff.delay().max(retry_after_delay.unwrap_or_default());
        self.state.last_error = Some(self.explain(error, &[]));
    }

    /// Adds the fix to an error. `tags` are the tags of the affected host.
    pub fn explain(&self, error: &Error, tags: &[String]) -> Fault {
        let secret = self.secret_name();
        let (reason, fix) = match error {
            Error::Unavailable { .. } => {
                (Reason::ControlPlaneUnavailable, "running hosts keep serving, and the call is tried again".to_owned())
            }
            Error::Unauthorized(_) => (Reason::CredentialsRejected, format!("put valid ones in {secret}")),
            Error::Forbidden(_) => (
                Reason::PermissionMissing,
                "give the client write access to the scopes auth_keys and devices:core".to_owned(),
            ),
            Error::NotFound(_) => {
                (Reason::APINotFound, "check loginServer and apiURL; Headscale before 0.30 needs an api_key".to_owned())
            }
            Error::Rejected(_) => (Reason::RequestRefused, "the call is tried again".to_owned()),
            Error::Unusable(_) => (Reason::CredentialsInvalid, format!("correct {secret}")),
            Error::TagsRefused(_) => {
                let lines: Vec<_> = tags.iter().map(|tag| format!(r#""{tag}": ["tag:k8s-operator"]"#)).collect();
                let owner = "where tag:k8s-operator is the OAuth client's tag, or a user if there is none";
                (
                    Reason::TagsRefused,
                    format!(r#"add to the tailnet's policy: "tagOwners": {{{}}}, {owner}"#, lines.join(", ")),
                )
            }
        };
        Fault::new(reason, format!("{error}; {fix}"))
    }

    fn secret_name(&self) -> String {
        format!("Secret {}/{}", self.context.namespace(), self.server.credentials_secret)
    }
}
