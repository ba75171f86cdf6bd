//! Raft's messages between members: a version byte, then MessagePack.
//!
//! A request of version 2 also describes its [sender](super::lineage). Answers are of version 1.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::{BucketId, Error, Result, limits, value};
use bucketry_engine::Peers;
use bytes::Bytes;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{BasicNode, EntryPayload, RaftNetworkFactory, RaftNetworkV2};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::heartbeat::Acknowledged;
use super::lineage::{self, Claim, Exclusion, Lineage, REPLACED, SHOW_LINEAGE, Sender, Trust};
use super::parts::{self, Assembly, PART_BYTES, Part};
use super::recovery::recoveries;
use super::snapshot::{self, Inbox, Piece, Snapshot};
use super::{LOYALTY, LeaderId, NodeId, Raft, Types, Vote, stopped};
use crate::state::image::Image;
use crate::store::Store;

const PLAIN: u8 = 1;
const WITH_SENDER: u8 = 2;
/// The wait for an answer to a small message.
const PATIENCE: Duration = Duration::from_secs(1);
/// The slowest link that a large one is given time for.
const BYTES_PER_MS: usize = 2 << 10;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Asks who is there.
    Hello,
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    Transfer(TransferLeaderRequest<Types>),
    /// Goes ahead of a snapshot: held entries, from this index on.
    History(u64, Bytes),
    Piece(Piece),
    /// Ends the snapshot with this id.
    Install(u64, Vote),
    /// Asks for the checksums of these buckets, as they are after so many entries.
    Checksums(u64, Vec<BucketId>),
    /// The receiver's checksums differ from the majority's.
    RowsDiffer,
    Part(Part),
}

fn encode(version: u8, content: &impl Serialize, size_hint: usize) -> Result<Bytes> {
    let mut message = Vec::with_capacity(size_hint + 256);
    message.push(version);
    value::encode_into(&mut message, content)?;
    Ok(message.into())
}

fn decode<T: DeserializeOwned>(message: &[u8]) -> Result<T> {
    let (version, content) = message.split_first().unwrap_or((&PLAIN, &[]));
    limits::check_format("a member's message", (*version).into(), WITH_SENDER.into())?;
    value::decode(content)
}

fn decode_request(message: &[u8]) -> Result<(Option<NodeId>, Request, Option<Sender>)> {
    match message.first() {
        Some(&PLAIN) => decode(message).map(|(to, request)| (to, request, None)),
        _ => decode(message),
    }
}

/// This member's ends of its links to the others.
///
/// A request names the node that it is for, and an answer the node that gives it. A member that
/// has lost its directory is a new node, so it takes no part in the old one's place.
pub struct Links {
    peers: Arc<dyn Peers>,
    store: Arc<Store>,
    pub trust: Trust,
    inbox: Inbox,
    assembly: Assembly,
    acknowledged: Acknowledged,
    /// Who last answered at each address.
    seen: Mutex<BTreeMap<String, NodeId>>,
    /// A restart forgets the promise to vote for no other leader, so it is kept until here.
    loyal_until: Instant,
}

impl Links {
    pub fn new(peers: Arc<dyn Peers>, store: Arc<Store>) -> Arc<Self> {
        let loyal_until = Instant::now() + LOYALTY;
        Arc::new(Self {
            peers,
            trust: Trust::new(&store),
            store,
            inbox: Inbox::default(),
            assembly: Assembly::default(),
            acknowledged: Acknowledged::default(),
            seen: Mutex::default(),
            loyal_until,
        })
    }

    pub fn seen_at(&self, address: &str) -> Option<NodeId> {
        self.seen.lock().get(address).copied()
    }

    /// Asks which node is at `address`.
    pub async fn hello(&self, address: &str) -> Result<NodeId> {
        Ok(self.exchange::<bool>(address, None, Request::Hello, PATIENCE).await?.0)
    }

    async fn exchange<T: DeserializeOwned>(
        &self,
        address: &str,
        node: Option<NodeId>,
        request: Request,
        patience: Duration,
    ) -> Result<(NodeId, Option<T>)> {
        let claim = request.claim();
        if claim.is_some() {
            self.trust.check_not_excluded()?;
        }
        let mut answer = self.send(address, node, &request, None, patience).await;
        if let Err(refusal) = &answer
            && refusal.code() == Some(SHOW_LINEAGE)
        {
            let lineage = Lineage::of(&self.store, refusal).await?;
            answer = self.send(address, node, &request, Some(lineage), patience).await;
        }
        if let (Some((_, own)), Err(refusal)) = (claim, &answer)
            && refusal.code() == Some(REPLACED)
        {
            self.trust.set_exclusion(Some(Exclusion::Replaced(recoveries(own))));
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
        request: &Request,
        lineage: Option<Lineage>,
        patience: Duration,
    ) -> Result<Bytes> {
        let message = if lineage.is_some() || lineage::is_enforced(&self.store) {
            let (process, is_current) = (self.trust.process, self.trust.is_current());
            let sender = Sender { process, is_current, lineage };
            encode(WITH_SENDER, &(to, request, sender), request.size())?
        } else {
            encode(PLAIN, &(to, request), request.size())?
        };
        let patience = patience + Duration::from_millis((message.len() / BYTES_PER_MS) as u64);
        let silent = |_| Error::unavailable(format!("the member at {address} does not answer"));
        // Members know of parts from the same release on in which they prove their history.
        let is_split = message.len() > 2 * PART_BYTES
            && matches!(request, Request::Append(_))
            && lineage::is_enforced(&self.store);
        let transmit = async {
            if !is_split {
                return self.peers.send(address, message).await;
            }
            let mut answer = Bytes::new();
            for part in parts::split(&message) {
                let part = encode(PLAIN, &(to, Request::Part(part)), PART_BYTES)?;
                answer = self.peers.send(address, part).await?;
            }
            Ok(answer)
        };
        tokio::time::timeout(patience, transmit).await.map_err(silent)?
    }

    /// Fails if another node than this one answers at the address.
    pub async fn call<T: DeserializeOwned>(
        &self,
        (node, address): (NodeId, &str),
        request: Request,
        patience: Duration,
    ) -> Result<T> {
        let (_, answer) = self.exchange(address, Some(node), request, patience).await?;
        answer.ok_or_else(|| Error::unavailable(format!("{address} has a new directory")))
    }

    pub async fn exclude_for_rows(&self) -> Result<()> {
        self.trust.set_exclusion(Some(Exclusion::RowsDiffer));
        self.store.log.note_rows_differ(true).await
    }

    fn check_may_vote(&self, request: &VoteRequest<Types>) -> Result<()> {
        match request.leadership_transfer || Instant::now() >= self.loyal_until {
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
            (to, Request::Part(part), _) if to == Some(me) => match self.assembly.add(part)? {
                Some(whole) => self.store.dir.run(move || decode_request(&whole)).await?,
                None => return from(me, true),
            },
            decoded => decoded,
        };
        if let Some(claim) = request.claim().filter(|_| to == Some(me)) {
            self.trust.admit(&self.store, claim, sender.as_ref())?;
        }
        if let Request::Vote(request) | Request::PreVote(request) = &request {
            self.check_may_vote(request)?;
        }
        match request {
            Request::Append(request) if to == Some(me) => {
                // What cannot be stored would only pile up in memory.
                self.store.log.check()?;
                from(me, self.acknowledged.append(raft, request).await?)
            }
            _ if to != Some(me) => encode(PLAIN, &(me, None::<bool>), 0),
            Request::Hello | Request::Append(_) | Request::Part(_) => from(me, true),
            Request::Vote(request) => from(me, raft.vote(request).await.map_err(stopped)?),
            Request::PreVote(request) => from(me, raft.pre_vote(request).await.map_err(stopped)?),
            Request::Transfer(request) => {
                from(me, raft.handle_transfer_leader(request).await.map_err(stopped)?)
            }
            Request::History(first, file) => {
                self.store.keep_history(first, file).await.and(from(me, true))
            }
            Request::Piece(piece) => self.inbox.take(&self.store, piece).await.and(from(me, true)),
            Request::Install(id, vote) => {
                let snapshot = self.inbox.finish(&self.store, id).await?;
                from(me, raft.install_full_snapshot(vote, snapshot).await.map_err(stopped)?)
            }
            Request::Checksums(entries, buckets) => {
                self.trust.check_not_excluded()?;
                // In a tuple, since MessagePack has one nil for both levels of an option.
                from(me, (self.store.checksums_at(entries, buckets).await?,))
            }
            Request::RowsDiffer => self.exclude_for_rows().await.and(from(me, true)),
        }
    }

    /// Lets go of a snapshot whose sender has fallen silent.
    pub fn tidy(&self) {
        self.inbox.drop_if_abandoned(&self.store);
    }
}

impl Request {
    /// The term that its sender leads or stands for, if the receiver would act on that.
    fn claim(&self) -> Option<(Claim, LeaderId)> {
        match self {
            Self::Append(AppendEntriesRequest { vote, .. }) | Self::Install(_, vote) => {
                Some((Claim::Leader, vote.leader_id))
            }
            Self::Vote(request) | Self::PreVote(request) => {
                Some((Claim::Candidate, request.vote.leader_id))
            }
            _ => None,
        }
    }

    /// Of the rows that it carries.
    fn size(&self) -> usize {
        match self {
            Self::History(_, file) => file.len(),
            Self::Piece(piece) => piece.block.len(),
            Self::Append(request) => {
                let size = |entry: &super::Entry| match &entry.payload {
                    EntryPayload::Normal(batch) => 96 + batch.0.len(),
                    _ => 96,
                };
                request.entries.iter().map(size).sum()
            }
            _ => 0,
        }
    }
}

impl RaftNetworkFactory<Types> for Arc<Links> {
    type Network = Link;

    async fn new_client(&mut self, node: NodeId, at: &BasicNode) -> Link {
        Link { links: self.clone(), node, address: at.addr.clone() }
    }
}

pub struct Link {
    links: Arc<Links>,
    node: NodeId,
    address: String,
}

type Rpc<T> = Result<T, RPCError<Types>>;

fn unreachable(cause: Error) -> RPCError<Types> {
    RPCError::Unreachable(Unreachable::new(&cause))
}

impl Link {
    pub async fn call<T: DeserializeOwned>(
        &self,
        request: Request,
        patience: Duration,
    ) -> Result<T> {
        self.links.call((self.node, &self.address), request, patience).await
    }

    async fn rpc<T: DeserializeOwned>(&self, request: Request) -> Rpc<T> {
        self.call(request, PATIENCE).await.map_err(unreachable)
    }
}

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = Image;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Rpc<AppendEntriesResponse<Types>> {
        self.rpc(Request::Append(request)).await
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Rpc<VoteResponse<Types>> {
        self.links.check_may_vote(&request).map_err(unreachable)?;
        self.rpc(Request::Vote(request)).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Rpc<VoteResponse<Types>> {
        self.links.check_may_vote(&request).map_err(unreachable)?;
        self.rpc(Request::PreVote(request)).await
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Rpc<TransferLeaderResponse<Types>> {
        self.rpc(Request::Transfer(request)).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            biased;
            closed = cancel => Err(closed.into()),
            sent = snapshot::send(self, &self.links.store, vote, snapshot.snapshot) => {
                sent.map_err(|cause| Unreachable::new(&cause).into())
            }
        }
    }

    /// Short, so that a member which comes back is caught up before it is needed.
    fn backoff(&self) -> Option<Backoff> {
        let mut pauses = bucketry_tasks::Backoff::from_millis(10, 250);
        Some(Backoff::new(std::iter::repeat_with(move || pauses.step())))
    }
}
