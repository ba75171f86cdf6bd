//! Comparing the members' rows by checksum, while writes go on.
//!
//! The leader names an entry, and every member computes its checksums as of that entry. A member
//! that is past it cannot, so under writes the leader names one further ahead.

use std::collections::BTreeMap;
use std::time::Duration;

use bucketry_core::replica::Comparison;
use bucketry_core::{BucketId, Error, Result};
use futures::future::join_all;

use super::queue::CommitQueue;
use crate::log::entry::NodeId;
use crate::raft::lineage::DIFFERS;
use crate::raft::membership::MembershipView;
use crate::raft::message::RaftRequest;

/// How many entries ahead each attempt looks.
const LOOKAHEADS: [u64; 4] = [0, 16, 256, 4096];
const CHECKSUM_TIMEOUT: Duration = Duration::from_secs(25);
/// Without writes for this long, the leader fills the log up to the entry itself.
const IDLE: Duration = Duration::from_millis(50);

type Checksums = Vec<u32>;

pub async fn compare(
    queue: &CommitQueue,
    buckets: &[BucketId],
) -> Result<Vec<(String, Comparison)>> {
    queue.lease.confirm().await?;
    let MembershipView { addresses, voters, .. } = queue.lease.member.membership();
    let members = Vec::from_iter(addresses.into_iter().filter(|(node, _)| voters.contains(node)));
    let answers = queue.lease.during(gather(queue, &members, buckets)).await??;
    let reference = reference(&answers, queue.lease.leader.node_id)?;
    let has_majority = 2 * count(&answers, &reference) > members.len();
    let mut compared = Vec::new();
    for (node, address) in members {
        let comparison = match &answers[&node] {
            Ok(own) if *own == reference => Comparison::Same,
            Ok(own) => {
                if has_majority {
                    exclude(queue, node, &address).await?;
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
    queue: &CommitQueue,
    members: &[(NodeId, String)],
    buckets: &[BucketId],
) -> Result<BTreeMap<NodeId, Result<Checksums>>> {
    let (me, transport) = (queue.lease.leader.node_id, &queue.lease.member.transport);
    // A silent member would hold up each attempt for as long as a large bucket may take.
    let probe = async |(node, address): &(NodeId, String)| match *node == me {
        true => None,
        false => Some((*node, transport.hello(address).await.err()?)),
    };
    let silent: BTreeMap<_, _> =
        join_all(members.iter().map(probe)).await.into_iter().flatten().collect();
    for lookahead in LOOKAHEADS {
        let entries = queue.store.state.with_meta(|meta| meta.entries()) + lookahead;
        let ask = async |(node, address): &(NodeId, String)| {
            if *node == me {
                return queue.store.checksums_at(entries, buckets.to_vec()).await;
            }
            silent.get(node).cloned().map_or(Ok(()), Err)?;
            let request = RaftRequest::Checksums(entries, buckets.to_vec());
            transport.call((*node, address), request, CHECKSUM_TIMEOUT).await.map(|(it,)| it)
        };
        let (answers, reached) =
            tokio::join!(join_all(members.iter().map(ask)), reach(queue, entries));
        reached?;
        let answers = members.iter().zip(answers);
        if let Some(all) = answers.map(|(at, it)| Some((at.0, it.transpose()?))).collect() {
            return Ok(all);
        }
    }
    Err(Error::unavailable("the members could not stop at one entry; try again"))
}

/// Waits until so many entries are applied, and commits empty ones if writers do not get there.
async fn reach(queue: &CommitQueue, entries: u64) -> Result<()> {
    let mut applied = queue.store.state.applied.subscribe();
    let written = async { applied.wait_for(|now| *now >= entries).await.map(drop) };
    drop(tokio::time::timeout(IDLE, written).await);
    while queue.store.state.with_meta(|meta| meta.entries()) < entries {
        let ((), completion) = queue.enqueue(0, |_| Ok(()))?;
        queue.outcome(&completion).await.map_err(Error::repeatable)?;
    }
    Ok(())
}

async fn exclude(queue: &CommitQueue, node: NodeId, address: &str) -> Result<()> {
    let (me, transport) = (queue.lease.leader.node_id, &queue.lease.member.transport);
    if node == me {
        return transport.exclude_for_rows().await;
    }
    transport
        .call::<bool>((node, address), RaftRequest::RowsDiffer, CHECKSUM_TIMEOUT)
        .await
        .map(drop)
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
