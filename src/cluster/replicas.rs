//! Asks a replica who can reach its routes.

use std::net::SocketAddr;
use std::time::Duration;

use jiff::Timestamp;
use reqwest::Client;
use serde_json::json;

use crate::crd::signing_keys::{SigningKeys, audience_of_replica};
use crate::model::reach::{self, Answer, Question};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(20);

/// `keys` are those of the replica's group.
pub async fn ask(keys: Option<&SigningKeys>, address: SocketAddr, question: &Question) -> Result<Answer, String> {
    let token =
        keys.and_then(|keys| keys.sign(&audience_of_replica(&address.to_string()), json!({}), Timestamp::now()));
    let token = token.ok_or("its group has no signing key yet")?;
    let send = async {
        let client = Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(TIMEOUT)
            .build()?;
        let request = client.post(format!("http://{address}{}", reach::PATH)).bearer_auth(token).json(question);
        request.send().await?.error_for_status()?.json().await
    };
    send.await.map_err(|error| format!("its replica did not answer: {}", error.without_url()))
}
