//! What leaders say to each other about moves. Each may be lost, late or repeated.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketry_core::config::Config;
use bucketry_core::journal::Chunk;
use bucketry_core::record::Record;
use bucketry_core::{BucketId, ReplicasetId};
use bucketry_rpc::rpc;
use serde::{Deserialize, Serialize};

/// From the coordinator to a source. Returns how many of the buckets arrived.
#[derive(Serialize, Deserialize)]
pub(crate) struct SendBuckets {
    pub to: ReplicasetId,
    pub buckets: Vec<BucketId>,
    /// The version of the config that the plan is for.
    pub version: u64,
}
rpc!(SendBuckets => usize, "send_buckets", Cluster, false);

/// Comes before a source changes anything. The target takes its config, and compares schemas.
#[derive(Serialize, Deserialize)]
pub(crate) struct Handshake {
    pub config: Arc<Config>,
    pub to: ReplicasetId,
    pub shapes: BTreeMap<String, String>,
}
rpc!(Handshake => (), "greet", Cluster, true);

/// One attempt to move one bucket.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub bucket: BucketId,
    pub generation: u64,
    pub from: ReplicasetId,
    pub to: ReplicasetId,
}

/// Succeeds once the target has committed `receiving`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Begin {
    pub attempt: Attempt,
    pub placed: u64,
}
rpc!(Begin => (), "begin", Cluster, true);

/// Succeeds once the chunk is committed.
#[derive(Serialize, Deserialize)]
pub(crate) struct Store {
    pub attempt: Attempt,
    pub number: u64,
    /// The version of a config that knows the chunk's spaces.
    pub version: u64,
    pub chunk: Chunk,
}
rpc!(Store => (), "store", Cluster, true);

/// The hand-over is next. Returns false while the target has refs of cluster-wide calls.
#[derive(Serialize, Deserialize)]
pub(crate) struct Expect(pub Attempt);
rpc!(Expect => bool, "expect", Cluster, true);

/// Tells the other side of a move a committed record, and gets back its own once it has drawn the
/// consequence. It activates a bucket, reports an abort, and recovers after a crash.
#[derive(Serialize, Deserialize)]
pub(crate) struct Compare {
    pub bucket: BucketId,
    pub from: ReplicasetId,
    pub to: ReplicasetId,
    pub record: Record,
    /// The sender's config version, so that no bucket arrives under an older schema than it left.
    pub version: u64,
}
rpc!(Compare => Option<Record>, "compare", Cluster, true);
