//! The file that `tailport backup` writes.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{EngineState, Identity, RoutingRecord};
use crate::model::{parse_dns_name, quote};

/// Format 1 has no cluster id and no routing records.
const FORMAT: u32 = 2;

/// The identities of one installation.
pub struct Backup {
    /// The operator's namespace, which owns the hosts of the main ConfigMaps.
    pub namespace: String,
    /// What marks the installation's Tailscale Services.
    pub cluster_id: Option<String>,
    /// By TailnetHost name. Every identity here has logged in.
    pub identities: BTreeMap<String, Identity>,
}

#[derive(Serialize, Deserialize)]
struct BackupFile {
    format: u32,
    namespace: String,
    #[serde(rename = "clusterID")]
    cluster_id: Option<String>,
    identities: Vec<BackupEntry>,
    /// A checksum of the content and not of the bytes, so that a change of line endings or indentation does no harm.
    sha256: String,
}

#[derive(Serialize, Deserialize)]
struct BackupEntry {
    host: String,
    owner: Option<String>,
    credentials: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    routing: Option<Box<RoutingRecord>>,
    state: EngineState,
}

#[derive(Deserialize)]
struct BackupHeader {
    format: u32,
}

fn checksum(namespace: &str, cluster_id: Option<&String>, identities: &[BackupEntry]) -> String {
    let content = [json!(namespace), json!(identities)].into_iter().chain(cluster_id.map(|id| json!(id)));
    hex::encode(Sha256::digest(content.collect::<Value>().to_string()))
}

impl Backup {
    pub const MAX_FILE_SIZE: usize = 64 << 20;

    pub fn to_json(&self) -> serde_json::Result<String> {
        let entry = |(host, identity): (&String, &Identity)| BackupEntry {
            host: host.clone(),
            owner: identity.owner.clone(),
            credentials: identity.credentials.clone(),
            routing: identity.routing.clone(),
            state: identity.state.clone(),
        };
        let identities: Vec<_> = self.identities.iter().map(entry).collect();
        let sha256 = checksum(&self.namespace, self.cluster_id.as_ref(), &identities);
        let file = BackupFile {
            format: FORMAT,
            namespace: self.namespace.clone(),
            cluster_id: self.cluster_id.clone(),
            identities,
            sha256,
        };
        Ok(serde_json::to_string_pretty(&file)? + "\n")
    }

    /// The error explains what is wrong with the file, and never quotes a key.
    pub fn from_json(bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() > Self::MAX_FILE_SIZE {
            return Err(format!("it is larger than {} MiB, so it is not a backup", Self::MAX_FILE_SIZE >> 20));
        }
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let unreadable = |error: serde_json::Error| {
            if error.is_eof() {
                return "it ends too early".to_owned();
            }
            format!("it is not a backup in UTF-8, or is damaged at line {}, column {}", error.line(), error.column())
        };
        let BackupHeader { format } = serde_json::from_slice(json).map_err(unreadable)?;
        if !(1..=FORMAT).contains(&format) {
            return Err(format!("it has format {format}, which needs a later release of tailport"));
        }
        let BackupFile { namespace, cluster_id, identities, sha256, .. } =
            serde_json::from_slice(json).map_err(unreadable)?;
        if checksum(&namespace, cluster_id.as_ref(), &identities) != sha256 {
            return Err("its content does not match its checksum, so it is damaged or was edited".to_owned());
        }

        let (mut backup, mut machine_keys) =
            (Self { namespace, cluster_id, identities: BTreeMap::new() }, BTreeSet::new());
        for BackupEntry { host, owner, credentials, routing, state } in identities {
            let identity = Identity { owner, credentials, routing, state, ..Identity::default() };
            if !identity.usable_machine_key().is_some_and(|key| machine_keys.insert(key)) {
                return Err(format!("the identity of host {} is damaged, or is a copy of another", quote(&host)));
            }
            backup.identities.insert(parse_dns_name("host", &host)?, identity);
        }
        Ok(backup)
    }
}
