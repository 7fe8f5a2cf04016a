//! The port that apps and users reach: the groups' public keys, and the questions of `tailport access`.

use std::sync::Arc;

use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use k8s_openapi::api::core::v1::Secret;
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot, watch};

use crate::cluster::{Cache, Scope};
use crate::crd::names;
use crate::crd::signing_keys::{self, SigningKeys};
use crate::model::reach::{self, UserAnswer, UserQuestion};

const WAITING_QUESTIONS: usize = 16;

pub type Asked = (UserQuestion, oneshot::Sender<UserAnswer>);

/// It runs on a standby too, so that the keys are served during a change of leader.
pub struct PublicPort {
    keys: Cache<Secret>,
    /// Set while this operator is the leader, which alone knows the sources.
    questions: watch::Sender<Option<mpsc::Sender<Asked>>>,
}

impl PublicPort {
    pub fn start(client: &Client, namespace: &str) -> Arc<Self> {
        let scope = Scope::namespace(client, namespace).fields(&format!("type={}", signing_keys::SECRET_TYPE));
        Arc::new(Self { keys: Cache::of([scope]), questions: watch::Sender::default() })
    }

    /// Until the receiver is dropped, it gets the questions.
    pub fn take_questions(&self) -> mpsc::Receiver<Asked> {
        let (sender, receiver) = mpsc::channel(WAITING_QUESTIONS);
        self.questions.send_replace(Some(sender));
        receiver
    }

    pub fn keys_of(&self, namespace: &str, group: &str) -> Option<SigningKeys> {
        self.keys.get(Some(namespace), &names::signing_keys(group)).as_deref().map(SigningKeys::read)
    }

    pub fn routes(self: &Arc<Self>) -> Router {
        let [all, one, asked] = [(); 3].map(|()| Arc::clone(self));
        Router::new()
            .route("/jwks.json", get(async move || all.key_set(None).await))
            .route(
                "/groups/{group}/jwks.json",
                get(async move |Path(group): Path<String>| one.key_set(Some(&group)).await),
            )
            .route(
                reach::PATH,
                post(async move |Json(question)| asked.ask(question).await.ok_or(StatusCode::SERVICE_UNAVAILABLE)),
            )
    }

    async fn key_set(&self, group: Option<&str>) -> Result<Json<Value>, StatusCode> {
        self.keys.listed().await;
        let mut secrets = self.keys.all();
        secrets.retain(|secret| group.is_none_or(|group| secret.name_any() == names::signing_keys(group)));
        let keys: Vec<_> = secrets.iter().map(|secret| SigningKeys::read(secret)).collect();
        let public: Vec<_> = keys.iter().flat_map(SigningKeys::public).collect();
        if public.is_empty() { Err(StatusCode::NOT_FOUND) } else { Ok(Json(json!({"keys": public}))) }
    }

    async fn ask(&self, question: UserQuestion) -> Option<Json<UserAnswer>> {
        let (reply, answer) = oneshot::channel();
        self.questions.borrow().as_ref()?.try_send((question, reply)).ok()?;
        answer.await.ok().map(Json)
    }
}
