//! Comparing the members' rows by checksum, while writes go on.
//!
//! The leader names an entry, and every member computes its checksums as of that entry. A member
//! that is past it cannot, so under writes the leader names one further ahead.

use std::collections::BTreeMap;
use std::time::Duration;

use bucketry_core::replica::Comparison;
use bucketry_core::{BucketId, Error, Result};
use futures::future::join_all;

use super::Session;
use crate::raft::NodeId;
use crate::raft::lineage::DIFFERS;
use crate::raft::membership::Roster;
use crate::raft::network::Request;

/// How many entries ahead each attempt looks.
const LEADS: [u64; 4] = [0, 16, 256, 4096];
const PATIENCE: Duration = Duration::from_secs(25);
/// Without writes for this long, the leader fills the log up to the entry itself.
const IDLE: Duration = Duration::from_millis(50);

type Checksums = Vec<u32>;

impl Session {
    pub(super) async fn compare(&self, buckets: &[BucketId]) -> Result<Vec<(String, Comparison)>> {
        self.confirm().await?;
        let Roster { addresses, voters, .. } = self.roster();
        let members =
            Vec::from_iter(addresses.into_iter().filter(|(node, _)| voters.contains(node)));
        let answers = self.during(self.gather(&members, buckets)).await??;
        let reference = reference(&answers, self.leader.node_id)?;
        let has_majority = 2 * count(&answers, &reference) > members.len();
        let mut compared = Vec::new();
        for (node, address) in members {
            let comparison = match &answers[&node] {
                Ok(own) if *own == reference => Comparison::Same,
                Ok(own) => {
                    if has_majority {
                        self.exclude(node, &address).await?;
                    }
                    let pairs = buckets.iter().zip(own.iter().zip(&reference));
                    Comparison::Differs(pairs.filter(|(_, (a, b))| a != b).map(|p| *p.0).collect())
                }
                Err(error) if error.code() == Some(DIFFERS) => Comparison::Excluded,
                Err(error) => Comparison::Unknown(error.to_string()),
            };
            compared.push((address, comparison));
        }
        Ok(compared)
    }

    async fn gather(
        &self,
        members: &[(NodeId, String)],
        buckets: &[BucketId],
    ) -> Result<BTreeMap<NodeId, Result<Checksums>>> {
        // A silent member would hold up each attempt for as long as a large bucket may take.
        let greet = async |(node, address): &(NodeId, String)| match *node == self.leader.node_id {
            true => None,
            false => Some((*node, self.member.links.hello(address).await.err()?)),
        };
        let silent: BTreeMap<_, _> =
            join_all(members.iter().map(greet)).await.into_iter().flatten().collect();
        for lead in LEADS {
            let entries = self.store.state.at_rest(|meta| meta.entries()) + lead;
            let ask = async |(node, address): &(NodeId, String)| {
                if *node == self.leader.node_id {
                    return self.store.checksums_at(entries, buckets.to_vec()).await;
                }
                silent.get(node).cloned().map_or(Ok(()), Err)?;
                let request = Request::Checksums(entries, buckets.to_vec());
                self.member.links.call((*node, address), request, PATIENCE).await.map(|(it,)| it)
            };
            let (answers, reached) =
                tokio::join!(join_all(members.iter().map(ask)), self.reach(entries));
            reached?;
            let answers = members.iter().zip(answers);
            if let Some(all) = answers.map(|(at, it)| Some((at.0, it.transpose()?))).collect() {
                return Ok(all);
            }
        }
        Err(Error::unavailable("the members could not stop at one entry; try again"))
    }

    /// Waits until so many entries are applied, and commits empty ones if writers do not get there.
    async fn reach(&self, entries: u64) -> Result<()> {
        let mut applied = self.store.state.applied.subscribe();
        let written = async { applied.wait_for(|now| *now >= entries).await.map(drop) };
        drop(tokio::time::timeout(IDLE, written).await);
        while self.store.state.at_rest(|meta| meta.entries()) < entries {
            let ((), ticket) = self.enqueue(0, |_| Ok(()))?;
            self.outcome(&ticket).await.map_err(Error::repeatable)?;
        }
        Ok(())
    }

    async fn exclude(&self, node: NodeId, address: &str) -> Result<()> {
        let links = &self.member.links;
        match node == self.leader.node_id {
            true => links.exclude_for_rows().await,
            false => {
                links.call::<bool>((node, address), Request::RowsDiffer, PATIENCE).await.map(drop)
            }
        }
    }
}

fn count(answers: &BTreeMap<NodeId, Result<Checksums>>, checksums: &Checksums) -> usize {
    answers.values().flatten().filter(|other| *other == checksums).count()
}

/// The checksums that most members have, and in a tie the leader's.
fn reference(answers: &BTreeMap<NodeId, Result<Checksums>>, leader: NodeId) -> Result<Checksums> {
    let own = answers.get(&leader).ok_or_else(|| Error::not_leader(None))?.clone()?;
    let all = answers.values().flatten().chain([&own]);
    Ok(all.max_by_key(|checksums| count(answers, checksums)).unwrap_or(&own).clone())
}
