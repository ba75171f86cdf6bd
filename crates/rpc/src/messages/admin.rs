//! The requests that watch and steer members and moves.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bucketry_core::alert::Alert;
use bucketry_core::config::Config;
use bucketry_core::journal::Position;
use bucketry_core::latency::{CallLatency, Latency};
use bucketry_core::record::Record;
use bucketry_core::replica::{Comparison, DiskUse, Replica};
use bucketry_core::space::SpaceDef;
use bucketry_core::{BucketId, ReplicasetId};
use serde::{Deserialize, Serialize};

use crate::rpc;

/// To any member: who it is. A client asks this first on each connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identify {}
rpc!(Identify => MemberId, "identify", Read, true);

/// A member's identity. A [`Report`] has the same fields, and so decodes as this too.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberId {
    /// The cluster's id, once the member has joined one.
    pub cluster: Option<String>,
    pub replicaset: String,
    /// The version of its config, or 0 while it has none.
    pub version: u64,
    /// The newest catalog format that it reads.
    pub format: u32,
}

/// To any member.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetReport {
    pub sizes: Sizes,
}
rpc!(GetReport => Report, "report", Read, true);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sizes {
    Omit,
    Estimate,
    Exact,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// The name that the member was started with.
    pub replicaset: String,
    /// The cluster's id, once the member has joined one.
    pub cluster: Option<String>,
    /// The version of its config, or 0 while it has none.
    pub version: u64,
    /// The newest catalog format that it reads.
    pub format: u32,
    /// Its default kind of space, which tells engines apart.
    pub engine: String,
    pub triggers: Vec<String>,
    /// Its procedures and view functions, as an alert would name them.
    pub functions: BTreeSet<String>,
    pub alerts: Vec<Alert>,
    /// What it has done since its process started.
    pub counters: BTreeMap<String, u64>,
    /// This is present if the member leads.
    #[serde(rename = "lead")]
    pub leader: Option<LeaderReport>,
    /// The leader's address, if the member follows one.
    pub follows: Option<String>,
    #[serde(default)]
    pub replica: Option<Replica>,
    /// This is empty under [`Sizes::Omit`].
    #[serde(default)]
    pub latency: MemberLatency,
    /// The buckets' recent calls per second here. This is empty under [`Sizes::Omit`].
    #[serde(default)]
    pub load: Vec<(BucketId, f32)>,
    #[serde(default)]
    pub disk: Option<DiskUse>,
}

/// How long things have taken on a member, since its process started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemberLatency {
    /// From a call's arrival until its answer.
    pub calls: Vec<CallLatency>,
    /// From the end of a write call's procedure until its commit is confirmed.
    pub commits: Latency,
    /// For how long the hand-over of a move has held up its bucket's writers.
    pub write_pauses: Latency,
    /// The age of the oldest change in each page of the log that a feed or a view has read.
    pub feed_lag: Latency,
}

/// To any member.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetDisk {}
rpc!(GetDisk => Option<DiskUse>, "disk", Read, true);

/// To a leader: by bucket, how many SQL transactions a router has sent straight to its database.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NoteLoad(pub Vec<(BucketId, u32)>);
rpc!(NoteLoad => (), "note_load", Read, false);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LeaderReport {
    pub term: u64,
    pub voters: Vec<String>,
    /// The replicaset's records, that of bucket 0 included.
    pub records: Vec<(BucketId, Record)>,
    /// The bucket, rows and bytes of every user bucket with rows here, whatever its record.
    pub sizes: Vec<(BucketId, u64, u64)>,
    /// The moves that are leaving this replicaset.
    pub moves: Vec<MoveReport>,
    /// Buckets whose last attempt to leave failed.
    #[serde(rename = "setbacks")]
    pub failed_moves: Vec<FailedMove>,
    pub holds: Vec<HoldReport>,
    /// The attached spaces whose table or key columns have new names here.
    #[serde(default)]
    pub renamed: Vec<SpaceDef>,
    /// For how long it has led.
    #[serde(default)]
    pub age_ms: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MoveReport {
    pub bucket: BucketId,
    pub to: ReplicasetId,
    /// `preparing`, `copying`, `catching_up` or `handing_over`.
    pub phase: String,
    pub rows_sent: u64,
    pub bytes_sent: u64,
    pub age_ms: u64,
    pub last_error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FailedMove {
    pub bucket: BucketId,
    /// Whether a trigger refused the move, which otherwise failed.
    pub vetoed: bool,
    pub cause: String,
    /// Whether the rebalancer leaves the bucket alone for now.
    #[serde(rename = "resting")]
    pub is_backing_off: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HoldReport {
    pub feed: String,
    pub position: Position,
    pub unread_bytes: u64,
    pub lost: bool,
}

/// To the coordinator: what the rebalancer has left to do, or would have under other weights.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GetRebalanceStatus {
    pub weights: Vec<(String, f64)>,
    /// Whether the moves' bytes are needed.
    pub sizes: bool,
}
rpc!(GetRebalanceStatus => RebalanceStatus, "outlook", Read, true);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RebalanceStatus {
    /// The version of the config that this status is about.
    pub version: u64,
    /// The moves that have not started.
    pub moves: Vec<PendingMove>,
    /// Buckets that are moving or being cleaned up.
    pub unsettled: u32,
    /// This grows while data moves, so that a long copy can be told from a stall.
    pub progress: u64,
    pub blockers: Vec<Blocker>,
}

impl RebalanceStatus {
    /// Whether the cluster is balanced and cleaned up.
    pub fn is_settled(&self) -> bool {
        self.moves.is_empty() && self.unsettled == 0 && self.blockers.is_empty()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingMove {
    pub bucket: BucketId,
    pub from: ReplicasetId,
    pub to: ReplicasetId,
    pub bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Blocker {
    pub alert: Alert,
    /// How long a wait for balance goes on without progress before it reports this blocker. It is 0
    /// where only an operator can help.
    #[serde(rename = "patience_ms")]
    pub tolerance_ms: u64,
}

/// To the bucket's owner. Returns once the bucket is active at the target, however long the copy
/// takes, and goes on if the caller leaves. A veto, a pin or a failed move is `Blocked`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MoveBucket {
    pub bucket: BucketId,
    pub to: String,
}
rpc!(MoveBucket => (), "move_bucket", Admin, true);

/// To the bucket's owner. Returns whether a move was stopped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CancelMove {
    pub bucket: BucketId,
}
rpc!(CancelMove => bool, "cancel_move", Admin, true);

/// To the bucket's owner. `Busy` while it moves.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PinBucket {
    pub bucket: BucketId,
    pub pinned: bool,
}
rpc!(PinBucket => (), "pin_bucket", Admin, true);

/// To any member: where its PostgreSQL database is, if it has one. No credentials come with it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetDatabase {}
rpc!(GetDatabase => Option<String>, "database", Write, true);

/// To the bucket's owner: its name and record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetBucket {
    pub bucket: BucketId,
}
rpc!(GetBucket => (String, Record), "bucket", Read, true);

/// To a leader: hands the lead to the member at `address`, unless that is itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Promote {
    pub address: String,
}
rpc!(Promote => (), "promote", Admin, true);

/// To the bucket's owner: by space, how many of its rows have the shard key of another bucket.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AuditBucket {
    pub bucket: BucketId,
}
rpc!(AuditBucket => Vec<(String, u64)>, "audit_bucket", Read, true);

/// To a leader: by address, how each member's copy of these buckets compares with the others'.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CompareReplicas {
    pub buckets: Vec<BucketId>,
}
rpc!(CompareReplicas => Vec<(String, Comparison)>, "compare_replicas", Read, true);

/// To the member at `address`: makes it the only one of its replicaset. Returns once it serves.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recover {
    pub replicaset: String,
    pub address: String,
}
rpc!(Recover => (), "recover", Admin, true);

/// To the coordinator: lists the member at `address` as the only one of its replicaset.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListSoleMember {
    pub replicaset: String,
    pub address: String,
}
rpc!(ListSoleMember => Arc<Config>, "list_alone", Admin, true);

/// To a leader: repairs a bucket after a restore. Returns false if its record is no longer `old`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RepairBucket {
    pub bucket: BucketId,
    pub old: Option<Record>,
    #[serde(rename = "remedy")]
    pub action: RepairAction,
}
rpc!(RepairBucket => bool, "repair_bucket", Admin, true);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RepairAction {
    /// Stops serving an owned copy, since a newer record exists elsewhere.
    MarkStale,
    /// Cleans up a stale copy, and sends callers to this replicaset.
    Discard(ReplicasetId),
    /// Serves a stale or sent copy, or from no record or `gone` an empty bucket, at this
    /// generation, which is above every other.
    Adopt(u64),
}
