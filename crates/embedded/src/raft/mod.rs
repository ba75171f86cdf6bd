//! openraft, fitted to this engine's log, state and transport.

mod heartbeat;
pub mod lineage;
pub mod membership;
pub mod network;
mod parts;
pub mod recovery;
pub mod snapshot;
mod storage;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::{Error, ErrorKind, Result};
use bytes::Bytes;
use network::Links;
use openraft::type_config::alias;
use openraft::{SnapshotPolicy, StepDownPolicy};
use openraft_rt::deterministic_rng::DeterministicRng;
use openraft_rt_tokio::TokioRuntime;
use serde::{Deserialize, Serialize};
use storage::{LogStorage, Machine};

use super::store::Store;

const HEARTBEAT_MS: u64 = 100;
const ELECTION_MIN_MS: u64 = 400;
const ELECTION_MAX_MS: u64 = 700;
/// For this long after it has heard from a leader, a member votes for no other.
const LOYALTY: Duration = Duration::from_millis(ELECTION_MAX_MS);
/// How long a leader relies on that. The rest is room for clocks that run at different rates.
pub const LEASE: Duration = Duration::from_millis(ELECTION_MAX_MS - 100);

/// The transactions of one log entry, each behind its length.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Batch(pub Bytes);

impl Batch {
    /// What begins a term: a length of 0, which no transaction has, and the name of its era.
    pub fn of_era(name: u64) -> Self {
        Self([&[0; 4][..], &name.to_be_bytes()].concat().into())
    }

    pub fn era(&self) -> Option<u64> {
        self.0.strip_prefix(&[0; 4])?.try_into().ok().map(u64::from_be_bytes)
    }
}

impl fmt::Display for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes of transactions", self.0.len())
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Draws election timeouts from a seed, so that a simulation can repeat them.
type Runtime = DeterministicRng<TokioRuntime>;

openraft::declare_raft_types!(pub Types: D = Batch, R = (), AsyncRuntime = Runtime);

/// A call that makes openraft spawn a task must run inside this. The task inherits a seed.
pub fn seeded<F: Future>(call: F) -> impl Future<Output = F::Output> {
    Runtime::scope(fastrand::u64(..), call)
}

pub type NodeId = u64;
pub type Raft = openraft::Raft<Types, Machine>;
pub type Entry = alias::EntryOf<Types>;
pub type LeaderId = alias::LeaderIdOf<Types>;
pub type LogId = alias::LogIdOf<Types>;
pub type Members = alias::StoredMembershipOf<Types>;
pub type Metrics = openraft::RaftMetrics<Types>;
pub type Vote = alias::VoteOf<Types>;

pub async fn start(store: &Arc<Store>, links: &Arc<Links>) -> Result<Raft> {
    let config = openraft::Config {
        heartbeat_interval: HEARTBEAT_MS,
        election_timeout_min: ELECTION_MIN_MS,
        election_timeout_max: ELECTION_MAX_MS,
        enable_pre_vote: Some(true),
        // A restarted leader may have lost unsynced entries that its followers have.
        enable_leader_restore: Some(false),
        allow_log_reversion: Some(true),
        // It would hand over the lead while a session still relies on its lease.
        removed_leader_step_down: StepDownPolicy::Never,
        // Checkpoints and trimming are the store's business.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        ..openraft::Config::default()
    };
    let config = Arc::new(config.validate().map_err(stopped)?);
    let (log, machine) = (LogStorage(store.log.clone()), Machine::new(store.clone()));
    let started = seeded(Raft::new(store.log.node(), config, links.clone(), log, machine)).await;
    started.map_err(|cause| Error::of(ErrorKind::Corrupt, format!("cannot recover: {cause}")))
}

pub fn stopped(cause: impl fmt::Display) -> Error {
    Error::unavailable(format!("this member's log has stopped ({cause}); restart the member"))
}

/// The one voter, if there is no other.
pub fn sole_voter(members: &Members) -> Option<NodeId> {
    let mut voters = members.voter_ids();
    voters.next().filter(|_| voters.next().is_none())
}

pub fn address_of(members: &Members, node: NodeId) -> Option<String> {
    members.get_node(&node).map(|node| node.addr.clone())
}
