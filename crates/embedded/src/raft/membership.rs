//! Deciding the next step from Raft's members towards those that the setup lists.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use openraft::{Instant as _, RaftMetrics};

use crate::log::entry::{Members, NodeId, Types};

/// A member that is no further behind than this counts as caught up.
const LAG_ENTRIES: u64 = 256;
const SILENCE_LIMIT: Duration = Duration::from_secs(1);

/// The replicaset as its leader sees it.
#[derive(Clone, Debug)]
pub struct MembershipView {
    pub leader: NodeId,
    pub addresses: BTreeMap<NodeId, String>,
    /// During a change, these are the voters that it ends with.
    pub voters: BTreeSet<NodeId>,
    pub is_changing: bool,
    /// The members that answer and are caught up, the most advanced first.
    pub healthy: Vec<NodeId>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum MemberChange {
    /// Adds a learner, or records a member's new address.
    Locate(NodeId, String),
    /// Members that no longer vote leave the replicaset.
    SetVoters(BTreeSet<NodeId>),
    Forget(NodeId),
    HandOver(NodeId),
}

impl MembershipView {
    pub fn of(metrics: &RaftMetrics<Types>) -> Self {
        let members = metrics.membership_config.membership();
        let last = metrics.last_log_index.unwrap_or(0);
        let answers = |node: &NodeId| {
            let heard = metrics.heartbeat.as_ref().and_then(|heard| *heard.get(node)?);
            *node == metrics.id || heard.is_some_and(|heard| heard.elapsed() < SILENCE_LIMIT)
        };
        let matched = metrics.replication.iter().flatten().filter(|(node, _)| answers(node));
        let mut lags: Vec<_> = matched
            .filter_map(|(node, matched)| {
                Some((last.saturating_sub(matched.as_ref()?.index), *node))
            })
            .filter(|(lag, _)| *lag <= LAG_ENTRIES)
            .collect();
        lags.sort_unstable();
        Self {
            leader: metrics.id,
            addresses: members.nodes().map(|(id, node)| (*id, node.addr.clone())).collect(),
            voters: members.get_joint_config().last().cloned().unwrap_or_default(),
            is_changing: members.get_joint_config().len() > 1,
            healthy: lags.into_iter().map(|(_, node)| node).collect(),
        }
    }

    /// The other voters that could take the lead at once, the best first.
    pub fn successors(&self) -> impl Iterator<Item = NodeId> {
        self.healthy
            .iter()
            .copied()
            .filter(|node| *node != self.leader && self.voters.contains(node))
    }

    /// `wanted` has the listed members whose node is known. No step risks the quorum.
    pub fn next_step(&self, wanted: &BTreeMap<NodeId, String>) -> Option<MemberChange> {
        if self.is_changing {
            return Some(MemberChange::SetVoters(self.voters.clone()));
        }
        if !self.voters.contains(&self.leader) {
            return self.successors().next().map(MemberChange::HandOver);
        }
        if let Some((node, address)) =
            wanted.iter().find(|(n, at)| self.addresses.get(n) != Some(at))
        {
            return Some(MemberChange::Locate(*node, address.clone()));
        }
        let is_wanted = |node: &NodeId| wanted.contains_key(node);
        if let Some(node) =
            self.addresses.keys().find(|n| !is_wanted(n) && !self.voters.contains(n))
        {
            return Some(MemberChange::Forget(*node));
        }
        let ready = wanted.keys().filter(|n| self.voters.contains(n) || self.healthy.contains(n));
        let voters: BTreeSet<_> = ready.copied().chain([self.leader]).collect();
        let healthy = voters.iter().filter(|node| self.healthy.contains(node)).count();
        if voters != self.voters {
            return (2 * healthy > voters.len()).then_some(MemberChange::SetVoters(voters));
        }
        self.successors().next().filter(|_| !is_wanted(&self.leader)).map(MemberChange::HandOver)
    }
}

/// The one voter, if there is no other.
pub fn sole_voter(members: &Members) -> Option<NodeId> {
    let mut voters = members.voter_ids();
    voters.next().filter(|_| voters.next().is_none())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(
        voters: &[NodeId],
        learners: &[NodeId],
        healthy: &[NodeId],
        wanted: &[NodeId],
    ) -> Option<MemberChange> {
        let located = |node: &NodeId| (*node, format!("member{node}"));
        let view = MembershipView {
            leader: 1,
            addresses: voters.iter().chain(learners).map(located).collect(),
            voters: voters.iter().copied().collect(),
            is_changing: false,
            healthy: healthy.to_vec(),
        };
        view.next_step(&wanted.iter().map(located).collect())
    }

    #[test]
    fn a_new_member_votes_only_once_it_has_caught_up() {
        assert_eq!(step(&[1], &[], &[1], &[1, 2]), Some(MemberChange::Locate(2, "member2".into())));
        assert_eq!(step(&[1], &[2], &[1], &[1, 2]), None);
        assert_eq!(
            step(&[1], &[2], &[1, 2], &[1, 2]),
            Some(MemberChange::SetVoters([1, 2].into()))
        );
        assert_eq!(step(&[1], &[2], &[1, 2], &[1]), Some(MemberChange::Forget(2)));
    }

    #[test]
    fn a_member_is_removed_only_if_the_rest_have_a_quorum() {
        assert_eq!(
            step(&[1, 2, 3], &[], &[1, 2], &[1, 2]),
            Some(MemberChange::SetVoters([1, 2].into()))
        );
        assert_eq!(step(&[1, 2, 3], &[], &[1, 2], &[1, 3]), None);
    }

    #[test]
    fn a_leader_hands_over_rather_than_remove_itself() {
        assert_eq!(step(&[1, 2, 3], &[], &[1, 3], &[2, 3]), Some(MemberChange::HandOver(3)));
        assert_eq!(step(&[2, 3], &[], &[3], &[2, 3]), Some(MemberChange::HandOver(3)));
        assert_eq!(step(&[1], &[], &[1], &[]), None);
    }
}
