//! Exchanging messages with the other members, and passing theirs to openraft.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::{Error, Result};
use bucketry_engine::Peers;
use bytes::Bytes;
use openraft::raft::VoteRequest;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::config::VOTE_LOCKOUT;
use super::heartbeat::HeartbeatResponder;
use super::lineage::{Exclusion, Lineage, LineageGuard, REPLACED, SHOW_LINEAGE, SenderInfo};
use super::message::{Candidacy, PLAIN, RaftRequest, WITH_SENDER, decode, decode_request, encode};
use super::parts::{PART_BYTES, Reassembly};
use super::recovery::recoveries;
use super::snapshot::SnapshotReceiver;
use super::storage::{Raft, stopped};
use super::{lineage, parts};
use crate::log::entry::{NodeId, Types};
use crate::store::MemberStore;

/// The wait for an answer to a small message.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(1);
/// A large message gets the time that a link of this speed needs.
const BYTES_PER_MS: usize = 2 << 10;

/// A request names the node that it is for, and an answer the node that gives it. A member that
/// has lost its directory is a new node, so it takes no part in the old one's place.
pub struct RaftTransport {
    peers: Arc<dyn Peers>,
    pub(super) store: Arc<MemberStore>,
    pub guard: LineageGuard,
    snapshots: SnapshotReceiver,
    reassembly: Reassembly,
    heartbeats: HeartbeatResponder,
    /// The node that last answered at each address.
    seen: Mutex<BTreeMap<String, NodeId>>,
    /// A restart forgets the promise to vote for no other leader, so the member waits it out.
    no_votes_until: Instant,
}

impl RaftTransport {
    pub fn new(peers: Arc<dyn Peers>, store: Arc<MemberStore>) -> Arc<Self> {
        let no_votes_until = Instant::now() + VOTE_LOCKOUT;
        Arc::new(Self {
            peers,
            guard: LineageGuard::new(&store),
            store,
            snapshots: SnapshotReceiver::default(),
            reassembly: Reassembly::default(),
            heartbeats: HeartbeatResponder::default(),
            seen: Mutex::default(),
            no_votes_until,
        })
    }

    pub fn seen_at(&self, address: &str) -> Option<NodeId> {
        self.seen.lock().get(address).copied()
    }

    /// Asks which node is at `address`.
    pub async fn hello(&self, address: &str) -> Result<NodeId> {
        Ok(self.exchange::<bool>(address, None, RaftRequest::Hello, CALL_TIMEOUT).await?.0)
    }

    async fn exchange<T: DeserializeOwned>(
        &self,
        address: &str,
        node: Option<NodeId>,
        request: RaftRequest,
        timeout: Duration,
    ) -> Result<(NodeId, Option<T>)> {
        let claim = request.claim();
        if claim.is_some() {
            self.guard.check_not_excluded()?;
        }
        let mut answer = self.send(address, node, &request, None, timeout).await;
        if let Err(refusal) = &answer
            && refusal.code() == Some(SHOW_LINEAGE)
        {
            let lineage = Lineage::of(&self.store, refusal).await?;
            answer = self.send(address, node, &request, Some(lineage), timeout).await;
        }
        if let (Some((_, own)), Err(refusal)) = (claim, &answer)
            && refusal.code() == Some(REPLACED)
        {
            self.guard.set_exclusion(Some(Exclusion::Replaced(recoveries(own))));
        }
        let (node, answer) = decode(&answer?)?;
        if self.seen_at(address) != Some(node) {
            self.seen.lock().insert(address.to_owned(), node);
        }
        Ok((node, answer))
    }

    async fn send(
        &self,
        address: &str,
        to: Option<NodeId>,
        request: &RaftRequest,
        lineage: Option<Lineage>,
        timeout: Duration,
    ) -> Result<Bytes> {
        let message = if lineage.is_some() || lineage::is_enforced(&self.store) {
            let (process, is_current) = (self.guard.process, self.guard.is_current());
            let sender = SenderInfo { process, is_current, lineage };
            encode(WITH_SENDER, &(to, request, sender), request.size())?
        } else {
            encode(PLAIN, &(to, request), request.size())?
        };
        let timeout = timeout + Duration::from_millis((message.len() / BYTES_PER_MS) as u64);
        let silent = |_| Error::unavailable(format!("the member at {address} does not answer"));
        // Members of release 0.1 cannot join parts, and none is left once lineages are enforced.
        let is_split = message.len() > 2 * PART_BYTES
            && matches!(request, RaftRequest::Append(_))
            && lineage::is_enforced(&self.store);
        let transmit = async {
            if !is_split {
                return self.peers.send(address, message).await;
            }
            let mut answer = Bytes::new();
            for part in parts::split(&message) {
                let part = encode(PLAIN, &(to, RaftRequest::Part(part)), PART_BYTES)?;
                answer = self.peers.send(address, part).await?;
            }
            Ok(answer)
        };
        tokio::time::timeout(timeout, transmit).await.map_err(silent)?
    }

    /// Fails if the member that answers at `address` is not `node`.
    pub async fn call<T: DeserializeOwned>(
        &self,
        (node, address): (NodeId, &str),
        request: RaftRequest,
        timeout: Duration,
    ) -> Result<T> {
        let (_, answer) = self.exchange(address, Some(node), request, timeout).await?;
        answer.ok_or_else(|| Error::unavailable(format!("{address} has a new directory")))
    }

    pub async fn exclude_for_rows(&self) -> Result<()> {
        self.guard.set_exclusion(Some(Exclusion::RowsDiffer));
        self.store.log.note_rows_differ(true).await
    }

    pub fn check_may_vote(&self, request: &Candidacy) -> Result<()> {
        match request.leadership_transfer || Instant::now() >= self.no_votes_until {
            true => Ok(()),
            false => Err(Error::unavailable("this member has just started, and does not vote yet")),
        }
    }

    pub async fn answer(&self, raft: &Raft, message: &[u8]) -> Result<Bytes> {
        fn from<T: Serialize>(node: NodeId, answer: T) -> Result<Bytes> {
            encode(PLAIN, &(node, Some(answer)), 0)
        }
        let me = *raft.node_id();
        let (to, request, sender) = match decode_request(message)? {
            (to, RaftRequest::Part(part), _) if to == Some(me) => {
                match self.reassembly.add(part)? {
                    Some(whole) => self.store.dir.run(move || decode_request(&whole)).await?,
                    None => return from(me, true),
                }
            }
            decoded => decoded,
        };
        if let Some(claim) = request.claim().filter(|_| to == Some(me)) {
            self.guard.admit(&self.store, claim, sender.as_ref())?;
        }
        if let RaftRequest::Vote(request) | RaftRequest::PreVote(request) = &request {
            self.check_may_vote(request)?;
        }
        match request {
            RaftRequest::Append(request) if to == Some(me) => {
                // What cannot be stored would only pile up in memory.
                self.store.log.check()?;
                from(me, self.heartbeats.append(raft, request).await?)
            }
            _ if to != Some(me) => encode(PLAIN, &(me, None::<bool>), 0),
            RaftRequest::Hello | RaftRequest::Append(_) | RaftRequest::Part(_) => from(me, true),
            RaftRequest::Vote(request) => {
                from(me, raft.vote(vote_request(raft, request).await?).await.map_err(stopped)?)
            }
            RaftRequest::PreVote(request) => {
                from(me, raft.pre_vote(vote_request(raft, request).await?).await.map_err(stopped)?)
            }
            RaftRequest::Transfer(request) => {
                from(me, raft.handle_transfer_leader(request).await.map_err(stopped)?)
            }
            RaftRequest::History(first, file) => {
                self.store.history.store(first, file).await.and(from(me, true))
            }
            RaftRequest::Piece(piece) => {
                self.snapshots.take(&self.store, piece).await.and(from(me, true))
            }
            RaftRequest::Install(id, vote) => {
                let snapshot = self.snapshots.finish(&self.store, id).await?;
                from(me, raft.install_full_snapshot(vote, snapshot).await.map_err(stopped)?)
            }
            RaftRequest::Checksums(entries, buckets) => {
                self.guard.check_not_excluded()?;
                // The answer is a tuple, since MessagePack has one nil for both levels of an option.
                from(me, (self.store.checksums_at(entries, buckets).await?,))
            }
            RaftRequest::RowsDiffer => self.exclude_for_rows().await.and(from(me, true)),
        }
    }

    /// Lets go of a snapshot whose sender has fallen silent.
    pub fn drop_abandoned_snapshot(&self) {
        self.snapshots.drop_if_abandoned(&self.store);
    }
}

/// The wire does not say which leader has handed over, so it is taken to be this member's.
async fn vote_request(raft: &Raft, candidacy: Candidacy) -> Result<VoteRequest<Types>> {
    let Candidacy { vote, last_log_id, leadership_transfer } = candidacy;
    let leadership_transfer_from = match leadership_transfer {
        true => Some(raft.with_raft_state(|state| *state.vote_ref()).await.map_err(stopped)?),
        false => None,
    };
    Ok(VoteRequest { vote, last_log_id, leadership_transfer_from })
}
