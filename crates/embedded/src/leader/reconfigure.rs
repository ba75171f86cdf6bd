//! Making Raft's members match those that the setup lists, and handing the lead to one of them.
//!
//! A loop compares the two and makes one change at a time. A handover ends the lease before it
//! starts the election, so that two members never serve reads at once.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::alert::Alert;
use bucketry_core::{Error, ErrorKind, Result};
use futures::future::join_all;
use openraft::{BasicNode, ChangeMembers};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::queue::CommitQueue;
use crate::log::entry::NodeId;
use crate::raft::member::RaftMember;
use crate::raft::membership::{MemberChange, MembershipView};
use crate::raft::storage::stopped;

const IDLE_PAUSE: Duration = Duration::from_millis(500);
const BUSY_PAUSE: Duration = Duration::from_millis(50);
/// How long a listed member may be out of step before that is an alert.
const LAG_ALERT: Duration = Duration::from_secs(10);
/// How long a handover waits for the election.
const ELECTION_WAIT: Duration = Duration::from_secs(3);

pub struct Reconfigurer {
    pub member: Arc<RaftMember>,
    pub queue: Arc<CommitQueue>,
    /// This is set while a listed member lags.
    pub alert: Mutex<Option<Alert>>,
}

impl Reconfigurer {
    /// Whether a member has come back with an empty directory.
    pub fn is_replaced(&self, node: NodeId, address: &str) -> bool {
        node != self.queue.lease.leader.node_id
            && self.member.transport.seen_at(address).is_some_and(|seen| seen != node)
    }

    /// The node at a listed address, if it can be told.
    async fn identify(&self, view: &MembershipView, address: &String) -> Option<(NodeId, String)> {
        let mut known =
            view.addresses.iter().filter(|(_, at)| *at == address).map(|(node, _)| *node);
        let node = match known.find(|node| !self.is_replaced(*node, address)) {
            Some(node) => node,
            None => self.member.transport.hello(address).await.ok()?,
        };
        Some((node, address.clone()))
    }

    pub async fn run(self: Arc<Self>) {
        let (mut setups, mut in_step) = (self.member.store.state.setup.subscribe(), Instant::now());
        loop {
            let setup = setups.borrow_and_update().clone();
            let listed =
                setup.config.replicaset(setup.replicaset).map_or(&[][..], |own| &own.members);
            let view = self.member.membership();
            let found = join_all(listed.iter().map(|address| self.identify(&view, address))).await;
            let wanted: BTreeMap<_, _> = found.into_iter().flatten().collect();

            let is_in_step =
                |node: &NodeId| view.voters.contains(node) && view.healthy.contains(node);
            let is_behind =
                |address: &&String| !wanted.iter().any(|(n, at)| at == *address && is_in_step(n));
            let behind: Vec<_> = listed.iter().filter(is_behind).map(String::as_str).collect();
            if behind.is_empty() {
                in_step = Instant::now();
            }
            let is_lasting = in_step.elapsed() > LAG_ALERT;
            *self.alert.lock() = is_lasting.then(|| lagging(&behind));

            let step = match self.member.store.log.check() {
                Err(_) => view.successors().next().map(MemberChange::HandOver),
                Ok(()) => view.next_step(&wanted).filter(|_| !wanted.is_empty()),
            };
            let is_busy = step.is_some() || !behind.is_empty() && !is_lasting;
            if let Some(step) = step {
                tracing::info!(?step, "changing the replicaset's members");
                match self.take(step).await {
                    Ok(()) => tokio::task::yield_now().await,
                    Err(error) => tracing::warn!(%error, "the members stay as they are for now"),
                }
            }
            drop(timeout(if is_busy { BUSY_PAUSE } else { IDLE_PAUSE }, setups.changed()).await);
        }
    }

    async fn take(self: &Arc<Self>, step: MemberChange) -> Result<()> {
        let change = match step {
            MemberChange::Locate(node, address) => {
                ChangeMembers::SetNodes([(node, BasicNode::new(address))].into())
            }
            MemberChange::SetVoters(voters) => ChangeMembers::ReplaceAllVoters(voters),
            MemberChange::Forget(node) => ChangeMembers::RemoveNodes([node].into()),
            MemberChange::HandOver(node) => return self.hand_over(node).await,
        };
        let changed = self.member.raft.change_membership(change, false).await;
        changed.map(drop).map_err(|cause| Error::unavailable(cause.to_string()))
    }

    /// Hands the lead to the best other member, if one can take it.
    pub async fn step_down(self: &Arc<Self>) {
        let successor = self.member.membership().successors().next();
        match successor {
            Some(node) => drop(self.hand_over(node).await),
            None => self.queue.drain().await,
        }
    }

    /// Runs to its end even if the caller, which may be a task of this term, is dropped.
    pub async fn hand_over(self: &Arc<Self>, node: NodeId) -> Result<()> {
        let this = self.clone();
        let handover = self.member.tasks.spawn(async move { this.transfer(node).await });
        handover.await.ok().flatten().unwrap_or_else(|| Err(self.queue.lease.not_leader()))
    }

    async fn transfer(&self, node: NodeId) -> Result<()> {
        let _handover = self.member.handover.lock().await;
        self.queue.lease.check()?;
        self.queue.drain().await;
        // The lease must end first: the others do not wait for it in this election.
        self.queue.close();
        let raft = &self.member.raft;
        raft.trigger().transfer_leader(node).await.map_err(stopped)?;
        match raft.wait(Some(ELECTION_WAIT)).current_leader(node, "handover").await {
            Ok(_) => Ok(()),
            Err(_) => Err(Error::of(
                ErrorKind::Timeout,
                "the chosen member did not take the lead in time; check that it is up, and try again",
            )),
        }
    }
}

fn lagging(addresses: &[&str]) -> Alert {
    Alert::new(
        "member_lagging",
        format!("the leader cannot count on {}: down, or still catching up", addresses.join(", ")),
        "start the member or let it finish; if it is gone for good, remove it",
    )
}
