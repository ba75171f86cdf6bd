//! Keeping the replicaset's members those of the setup, and handing the lead to one of them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bucketry_core::alert::Alert;
use bucketry_core::{Error, ErrorKind, Result};
use futures::future::join_all;
use openraft::async_runtime::WatchReceiver;
use openraft::{BasicNode, ChangeMembers};
use tokio::time::{Instant, sleep, timeout};

use super::Session;
use crate::raft::membership::{Roster, Step};
use crate::raft::{NodeId, stopped};

const SETTLED_PAUSE: Duration = Duration::from_millis(500);
const UNSETTLED_PAUSE: Duration = Duration::from_millis(50);
/// How long a listed member may be out of step before that is an alert.
const LAG_ALERT: Duration = Duration::from_secs(10);
/// How long a handover waits for the calls under way, and then for the election.
const DRAIN_WAIT: Duration = Duration::from_secs(2);
const ELECTION_WAIT: Duration = Duration::from_secs(3);

impl Session {
    pub(super) fn roster(&self) -> Roster {
        Roster::of(&self.member.raft.metrics().borrow_watched())
    }

    /// Whether a member has come back with an empty directory.
    pub(super) fn is_replaced(&self, node: NodeId, address: &str) -> bool {
        node != self.leader.node_id
            && self.member.links.seen_at(address).is_some_and(|seen| seen != node)
    }

    /// The node at a listed address, if it can be told.
    async fn identify(&self, roster: &Roster, address: &String) -> Option<(NodeId, String)> {
        let mut known =
            roster.addresses.iter().filter(|(_, at)| *at == address).map(|(node, _)| *node);
        let node = match known.find(|node| !self.is_replaced(*node, address)) {
            Some(node) => node,
            None => self.member.links.hello(address).await.ok()?,
        };
        Some((node, address.clone()))
    }

    pub(super) async fn keep_members(self: Arc<Self>) {
        let (mut setups, mut in_step) = (self.store.state.setup.subscribe(), Instant::now());
        loop {
            let setup = setups.borrow_and_update().clone();
            let listed =
                setup.config.replicaset(setup.replicaset).map_or(&[][..], |own| &own.members);
            let roster = self.roster();
            let found =
                join_all(listed.iter().map(|address| self.identify(&roster, address))).await;
            let wanted: BTreeMap<_, _> = found.into_iter().flatten().collect();

            let is_in_step =
                |node: &NodeId| roster.voters.contains(node) && roster.healthy.contains(node);
            let is_behind =
                |address: &&String| !wanted.iter().any(|(n, at)| at == *address && is_in_step(n));
            let behind: Vec<_> = listed.iter().filter(is_behind).map(String::as_str).collect();
            if behind.is_empty() {
                in_step = Instant::now();
            }
            let is_lasting = in_step.elapsed() > LAG_ALERT;
            *self.alert.lock() = is_lasting.then(|| lagging(&behind));

            let step = match self.store.log.check() {
                Err(_) => roster.successors().next().map(Step::HandOver),
                Ok(()) => roster.next_step(&wanted).filter(|_| !wanted.is_empty()),
            };
            let is_busy = step.is_some() || !behind.is_empty() && !is_lasting;
            if let Some(step) = step {
                tracing::info!(?step, "changing the replicaset's members");
                match self.take(step).await {
                    Ok(()) => tokio::task::yield_now().await,
                    Err(error) => tracing::warn!(%error, "the members stay as they are for now"),
                }
            }
            drop(
                timeout(if is_busy { UNSETTLED_PAUSE } else { SETTLED_PAUSE }, setups.changed())
                    .await,
            );
        }
    }

    async fn take(self: &Arc<Self>, step: Step) -> Result<()> {
        let change = match step {
            Step::Locate(node, address) => {
                ChangeMembers::SetNodes([(node, BasicNode::new(address))].into())
            }
            Step::SetVoters(voters) => ChangeMembers::ReplaceAllVoters(voters),
            Step::Forget(node) => ChangeMembers::RemoveNodes([node].into()),
            Step::HandOver(node) => return self.hand_over(node).await,
        };
        let changed = self.member.raft.change_membership(change, false).await;
        changed.map(drop).map_err(|cause| Error::unavailable(cause.to_string()))
    }

    /// Hands the lead to the best other member, if one can take it.
    pub async fn retire(self: &Arc<Self>) {
        let successor = self.roster().successors().next();
        match successor {
            Some(node) => drop(self.hand_over(node).await),
            None => self.drain().await,
        }
    }

    /// Runs to its end even if the caller, which may be a task of this term, is dropped.
    pub(super) async fn hand_over(self: &Arc<Self>, node: NodeId) -> Result<()> {
        let session = self.clone();
        let handover = self.member.tasks.spawn(async move { session.transfer(node).await });
        handover.await.ok().flatten().unwrap_or_else(|| Err(self.not_leader()))
    }

    async fn transfer(&self, node: NodeId) -> Result<()> {
        let _handover = self.member.handover.lock().await;
        self.check()?;
        self.drain().await;
        // The lease must end first: the others do not wait for it in this election.
        self.end();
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

    /// Admits no more writers, and waits a while for those that it has.
    async fn drain(&self) {
        self.is_draining.store(true, Ordering::SeqCst);
        let drained = async {
            while self.writers.load(Ordering::SeqCst) > 0 {
                sleep(Duration::from_millis(1)).await;
            }
            let ((), last) = self.enqueue(0, |_| Ok(()))?;
            self.outcome(&last).await
        };
        drop(timeout(DRAIN_WAIT, drained).await);
    }
}

fn lagging(addresses: &[&str]) -> Alert {
    Alert::new(
        "member_lagging",
        format!("the leader cannot count on {}: down, or still catching up", addresses.join(", ")),
        "start the member or let it finish; if it is gone for good, remove it",
    )
}
