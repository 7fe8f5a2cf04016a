//! Who can reach which route. The commands ask the operator, which asks the replicas. Nothing of it is stored.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::SourceRef;
use super::sign_in::Listing;

pub const PATH: &str = "/access";

/// From a command to the operator.
#[derive(Serialize, Deserialize)]
pub struct UserQuestion {
    /// Only those who may read a source know its UID, so that is their proof.
    pub uids: BTreeSet<String>,
    pub from: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct UserAnswer {
    pub answers: Vec<Answer>,
    /// The hosts that no replica has answered for, each with the cause.
    pub unknown: BTreeMap<String, String>,
}

/// To a replica.
#[derive(Default, Serialize, Deserialize)]
pub struct Question {
    /// The sources to answer for, by TailnetHost name. None for all.
    pub sources: Option<BTreeMap<String, BTreeSet<SourceRef>>>,
    /// Logins, tags, devices or addresses. Empty for every peer.
    pub from: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Answer {
    /// The peers that the routes refer to.
    pub peers: Vec<Peer>,
    pub routes: Vec<RouteReach>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Peer {
    /// Its user's login, or its tags.
    pub who: String,
    pub device: String,
    pub address: String,
}

/// One source's rules on one port, or one prefix of a Connector.
#[derive(Clone, Serialize, Deserialize)]
pub struct RouteReach {
    /// The TailnetHost's name.
    pub host: String,
    /// The route's key, as text.
    pub key: String,
    pub source: SourceRef,
    /// A URL, or a name and a port.
    pub address: String,
    pub listing: Listing,
    pub funnel: bool,
    pub in_cluster: bool,
    /// Positions in `peers`.
    pub allowed: Vec<usize>,
    /// The policy admits these, and an allow list does not. The policy refuses all others.
    pub refused: Vec<usize>,
}
