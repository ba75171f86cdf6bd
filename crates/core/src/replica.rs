//! What is known of one member's copy of its replicaset's data.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::BucketId;

/// A member's identity and history, as its own directory records them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Replica {
    /// The node's id is drawn at random when its directory is first used.
    pub node: u64,
    /// The addresses of its replicaset's nodes, by id.
    pub addresses: BTreeMap<u64, String>,
    pub is_sole_voter: bool,
    /// The term and index of the last entry in its log.
    pub last_entry: Option<(u64, u64)>,
    pub provenance: Provenance,
}

impl Replica {
    /// Where its peers know it to be.
    pub fn address(&self) -> Option<&str> {
        self.addresses.get(&self.node).map(String::as_str)
    }
}

/// What is known of whether a member's data is the latest that its replicaset has had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Provenance {
    /// The other replicasets have confirmed the data, to this member or to a leader it followed.
    Current,
    /// The data seems current, but an old image of the disk would look the same.
    Restarted,
    /// Its files are a copy, which may be an old one.
    Copied,
}

/// How one member's copy of some buckets compares with the other members' copies.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Comparison {
    Same,
    Differs(Vec<BucketId>),
    /// The member was found to differ earlier, and takes no part.
    Excluded,
    /// It could not be compared, for this reason.
    Unknown(String),
}

/// The file system that holds a member's directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DiskUse {
    /// Its size.
    pub total_bytes: u64,
    /// What is left of that.
    pub free_bytes: u64,
}

impl DiskUse {
    #[doc(hidden)]
    pub fn new(total_bytes: u64, free_bytes: u64) -> Self {
        Self { total_bytes, free_bytes }
    }
}
