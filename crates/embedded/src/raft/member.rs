//! This member's running Raft node.

use std::sync::Arc;

use bucketry_core::{Error, ErrorKind, Result};
use bucketry_engine::{MemberRole, Peers};
use bucketry_tasks::Tasks;
use openraft::async_runtime::WatchReceiver;
use openraft::{LogIdOptionExt, RaftMetrics};
use tokio::sync::watch;
use tokio::time::sleep;

use super::config::config;
use super::membership::MembershipView;
use super::storage::{LogStorage, Raft, StateMachine, stopped};
use super::transport::RaftTransport;
use crate::log::entry::{Runtime, Types};
use crate::store::{MemberStore, POLL_INTERVAL};

/// A call that makes openraft spawn a task must run inside this. The task inherits a seed.
pub fn seeded<F: Future>(call: F) -> impl Future<Output = F::Output> {
    Runtime::scope(fastrand::u64(..), call)
}

/// These parts of a member last through all terms, whether or not it leads.
pub struct RaftMember {
    pub store: Arc<MemberStore>,
    pub raft: Raft,
    pub transport: Arc<RaftTransport>,
    pub role: watch::Sender<MemberRole>,
    pub tasks: Tasks,
    /// A handover of the lead holds this lock, so that no term starts meanwhile.
    pub handover: tokio::sync::Mutex<()>,
}

impl RaftMember {
    pub async fn start(store: Arc<MemberStore>, peers: Arc<dyn Peers>) -> Result<Arc<Self>> {
        let transport = RaftTransport::new(peers, store.clone());
        let config = Arc::new(config().validate().map_err(stopped)?);
        let (log, machine) = (LogStorage(store.log.clone()), StateMachine::new(store.clone()));
        let raft =
            seeded(Raft::new(store.log.node(), config, transport.clone(), log, machine)).await;
        let raft = raft
            .map_err(|cause| Error::of(ErrorKind::Corrupt, format!("cannot recover: {cause}")))?;
        let (role, tasks) = (watch::Sender::new(MemberRole::Follower(None)), Tasks::default());
        Ok(Arc::new(Self { store, raft, transport, role, tasks, handover: Default::default() }))
    }

    /// The leader's address, if it is known to be another member.
    pub fn other_leader(&self) -> Option<String> {
        let metrics = self.raft.server_metrics();
        let metrics = metrics.borrow_watched();
        let leader = metrics.current_leader.filter(|leader| *leader != metrics.id)?;
        metrics.membership_config.get_node(&leader).map(|node| node.addr.clone())
    }

    pub fn membership(&self) -> MembershipView {
        MembershipView::of(&self.raft.metrics().borrow_watched())
    }

    /// Has openraft purge the entries that the store no longer needs.
    pub async fn keep_trimming(self: Arc<Self>) -> Result<()> {
        let raft = &self.raft;
        loop {
            sleep(POLL_INTERVAL).await;
            self.transport.drop_abandoned_snapshot();
            // What cannot be removed now is tried again.
            self.store.trim_history().await.ok();
            let Some(through) = self.store.trimmable() else { continue };
            // openraft purges no further than the last snapshot that it has built.
            if raft.metrics().borrow_watched().snapshot.next_index() <= through {
                raft.trigger().snapshot().await.map_err(stopped)?;
                let built = |metrics: &RaftMetrics<Types>| metrics.snapshot.next_index() > through;
                drop(raft.wait(Some(POLL_INTERVAL)).metrics(built, "snapshot").await);
            }
            raft.trigger().purge_log(through).await.map_err(stopped)?;
        }
    }
}
