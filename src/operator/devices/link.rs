//! The line to one control server: its credentials, its client, its last list of devices, and its health.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use tokio::time::{Instant, sleep_until};

use crate::cluster::{Cache, Scope};
use crate::control::{self, Access, Credentials, Error};
use crate::crd::conditions::Verdict;
use crate::crd::{ControlServer, TailnetHost};
use crate::model::Fault;
use crate::operator::context::Context;
use crate::operator::tailnets::TailnetReport;
use crate::plan::device::Listing;
use crate::runtime::Backoff;

/// A deleted device may never be told, so only the list shows its loss.
const LIST_PERIOD: Duration = Duration::from_secs(30);
const LIST_SPACING: Duration = Duration::from_secs(1);

type Values = BTreeMap<String, Vec<u8>>;

pub struct Link<'a> {
    context: &'a Context<'a>,
    server: ControlServer,
    secret: Cache<Secret>,
    values: Option<Values>,
    state: State,
    /// Machine keys of ours that the last credentials could see, until the present ones have seen one too.
    landmarks: Vec<String>,
}

/// All that depends on the credentials, and so is dropped when they change.
struct State {
    access: Option<Access>,
    listing: Option<Listing>,
    listed_at: Option<Instant>,
    trouble: Option<Fault>,
    retry_at: Instant,
    backoff: Backoff,
}

impl State {
    fn new() -> Self {
        let backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(1));
        Self { access: None, listing: None, listed_at: None, trouble: None, retry_at: Instant::now(), backoff }
    }
}

impl<'a> Link<'a> {
    pub async fn watch(context: &'a Context<'a>, server: ControlServer) -> Self {
        let secret =
            Cache::of([Scope::namespace(&context.client, context.namespace()).named(&server.credentials_secret)]);
        secret.listed().await;
        Self { context, server, secret, values: None, state: State::new(), landmarks: Vec::new() }
    }

    pub fn secret(&self) -> &Cache<Secret> {
        &self.secret
    }

    pub fn tailnet(&self) -> String {
        self.server.tailnet()
    }

    pub fn serves(&self, host: &TailnetHost) -> bool {
        host.spec.control_server.as_ref().unwrap_or(&self.context.settings.policy.control_server).tailnet()
            == self.tailnet()
    }

    pub fn access(&self) -> Option<&Access> {
        self.state.access.as_ref()
    }

    /// The list, or `Some(None)` if there is no API to ask. None while neither is known.
    #[expect(clippy::option_option)]
    pub fn listing(&self) -> Option<Option<&Listing>> {
        match self.access()? {
            Access::KeyOnly(_) => Some(None),
            Access::Api(_) => self.state.listing.as_ref().map(Some),
        }
    }

    /// Why the API must not be called now.
    pub fn trouble(&self) -> Option<&Fault> {
        self.state.trouble.as_ref()
    }

    pub fn report(&self) -> TailnetReport {
        let working = self.listing().map(|listing| match listing {
            Some(_) => Verdict::yes("Connected", "the control server accepts the credentials"),
            None => Verdict::yes(
                "AuthKeyOnly",
                "there is only an auth key, so devices cannot be deleted, renamed or retagged",
            ),
        });
        TailnetReport {
            has_secret: self.values.is_some(),
            ca: self.values.as_ref().and_then(control::ca_of),
            health: self.trouble().map(Verdict::from).or(working),
            ..TailnetReport::default()
        }
    }

    /// Takes in the Secret, and tells whether it has changed.
    pub fn reload(&mut self, ours: &BTreeSet<String>) -> bool {
        let secret = self.secret.get(Some(self.context.namespace()), &self.server.credentials_secret);
        let values = secret
            .map(|secret| secret.data.iter().flatten().map(|(key, value)| (key.clone(), value.0.clone())).collect());
        let changed = values != self.values;
        if changed {
            if let Some(listing) = &self.state.listing {
                self.landmarks =
                    ours.iter().filter(|key| listing.with_machine_key(key).next().is_some()).cloned().collect();
            }
            (self.values, self.state) = (values, State::new());
        }
        changed
    }

    pub fn may_list_now(&self) -> bool {
        self.state.listed_at.is_none_or(|time| time.elapsed() >= LIST_SPACING)
    }

    /// Connects and lists, if it is time or `fresh` asks for it. Afterwards there is either a list or trouble.
    pub async fn refresh(&mut self, fresh: bool) {
        let recent = self.state.listed_at.is_some_and(|time| time.elapsed() < LIST_PERIOD);
        if Instant::now() < self.state.retry_at || recent && !fresh && self.state.trouble.is_none() {
            return;
        }
        let Some(values) = self.values.clone() else {
            let advice = format!(
                "{} does not exist; create it with client_id and client_secret, or with api_key",
                self.secret_name()
            );
            self.state.trouble = Some(Fault::new("CredentialsMissing", advice));
            return;
        };
        match self.list(&values).await {
            Ok(()) => {
                self.state.trouble = None;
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
        let Some(Access::Api(api)) = &self.state.access else { return Ok(()) };
        if let Some(last) = self.state.listed_at {
            sleep_until(last + LIST_SPACING).await;
        }
        let taken_at = Timestamp::now();
        let devices = api.devices().await;
        if matches!(devices, Err(Error::NotFound(_))) {
            self.state.access = None; // an upgraded Headscale may have another API now
        }
        let listing = Listing::new(devices?, taken_at);
        // On another tailnet every device would look deleted, and every identity would be replaced.
        if !self.landmarks.is_empty() && self.landmarks.iter().all(|key| listing.with_machine_key(key).next().is_none())
        {
            let advice = "they see none of the hosts' devices, so they seem to be for another tailnet. To move there, restart the operator";
            return Err(Error::Unusable(advice.to_owned()));
        }
        self.landmarks.clear();
        self.state.listing = Some(listing);
        self.state.listed_at = Some(Instant::now());
        Ok(())
    }

    /// Stops all calls for a while if the error of one says that the others would fail too.
    pub fn heed(&mut self, error: &Error) {
        if matches!(error, Error::Unauthorized(_) | Error::Unavailable { throttled: true, .. }) {
            self.back_off(error);
        }
    }

    fn back_off(&mut self, error: &Error) {
        let asked = if let Error::Unavailable { retry_after, .. } = error { *retry_after } else { None };
        self.state.retry_at = Instant::now() + self.state.backoff.delay().max(asked.unwrap_or_default());
        self.state.trouble = Some(self.explain(error, &[]));
    }

    /// The error with its fix. `tags` are those of the host that it befell.
    pub fn explain(&self, error: &Error, tags: &[String]) -> Fault {
        let secret = self.secret_name();
        let (reason, fix) = match error {
            Error::Unavailable { .. } => {
                ("ControlPlaneUnavailable", "running hosts keep serving, and the call is tried again".to_owned())
            }
            Error::Unauthorized(_) => ("CredentialsRejected", format!("put valid ones in {secret}")),
            Error::Forbidden(_) => (
                "PermissionMissing",
                "give the client write access to the scopes auth_keys and devices:core".to_owned(),
            ),
            Error::NotFound(_) => {
                ("APINotFound", "check loginServer and apiURL; Headscale before 0.30 needs an api_key".to_owned())
            }
            Error::Rejected(_) => ("RequestRefused", "the call is tried again".to_owned()),
            Error::Unusable(_) => ("CredentialsInvalid", format!("correct {secret}")),
            Error::TagsRefused(_) => {
                let lines: Vec<_> = tags.iter().map(|tag| format!(r#""{tag}": ["tag:k8s-operator"]"#)).collect();
                let owner = "where tag:k8s-operator is the OAuth client's tag, or a user if there is none";
                (
                    "TagsRefused",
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
