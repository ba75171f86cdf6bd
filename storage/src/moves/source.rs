//! What a source's moves share, what each has of its own, and how they reach their target.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::{Phase, Replicaset};
use bucketry_core::record::Record;
use bucketry_core::{Error, ErrorKind, ReplicasetId, Result};
use bucketry_engine::Leader;
use bucketry_rpc::messages::Rpc;
use bucketry_tasks::Tasks;

use super::active::ActiveMove;
use super::throttle::Throttle;
use super::{ActiveMoves, Attempt, Handshake, MoveRecovery, Pacer, RefLock};
use crate::events::Triggers;
use crate::member::{Counters, LocalMember, PeerClients};
use crate::records::BucketRecords;
use crate::term::ServingTerm;

/// How long a move waits for a target that does not answer, as during an election.
pub(super) const TARGET_TIMEOUT: Duration = Duration::from_secs(15);

/// A replicaset that has accepted the handshake.
pub(super) struct MoveTarget {
    pub replicaset: Replicaset,
    /// Goes into the record of each bucket that arrives.
    pub placed: u64,
}

pub(crate) struct MoveSender {
    pub member: LocalMember,
    pub peers: Arc<PeerClients>,
    pub leader: Arc<dyn Leader>,
    pub tasks: Tasks,
    pub serving: ServingTerm,
    pub records: Arc<BucketRecords>,
    pub triggers: Arc<Triggers>,
    pub counters: Arc<Counters>,
    pub pacer: Arc<Pacer>,
    pub throttle: Throttle,
    pub active: Arc<ActiveMoves>,
    pub ref_lock: Arc<RefLock>,
    pub recovery: Arc<MoveRecovery>,
}

impl MoveSender {
    pub(super) async fn handshake(&self, to: ReplicasetId, placed: u64) -> Result<Arc<MoveTarget>> {
        let config = self.member.setup().config.clone();
        let target = config.replicaset(to).filter(|target| target.phase == Phase::Serving).cloned();
        let unready = || Error::unavailable("the target is joining or leaving; try again");
        let replicaset = target.ok_or_else(unready)?;
        let handshake = Handshake { config, to, shapes: self.leader.shapes().await? };
        if let Err(error) = self.peers.ask(&replicaset, &handshake, TARGET_TIMEOUT / 5).await {
            // A migration may have committed after this side read its schema.
            let is_outdated = error.kind() == ErrorKind::SchemaMismatch
                && self.leader.shapes().await? != handshake.shapes;
            return Err(if is_outdated { error.as_kind(ErrorKind::Busy) } else { error });
        }
        Ok(Arc::new(MoveTarget { replicaset, placed }))
    }
}

#[derive(Clone)]
pub(super) struct Move {
    pub sender: Arc<MoveSender>,
    pub target: Arc<MoveTarget>,
    pub running: Arc<ActiveMove>,
    pub attempt: Attempt,
    pub sending: Record,
}

impl Move {
    pub(super) async fn ask<R: Rpc>(&self, request: &R) -> Result<R::Reply> {
        // The members may have changed since the handshake.
        let setup = self.sender.member.setup();
        let target = setup.config.replicaset(self.attempt.to).unwrap_or(&self.target.replicaset);
        self.sender.peers.ask(target, request, TARGET_TIMEOUT).await
    }
}
