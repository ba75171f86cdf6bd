//! Sending openraft's requests and snapshots to one other member.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::{Error, Result};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{BasicNode, RaftNetworkFactory, RaftNetworkV2};
use serde::de::DeserializeOwned;

use super::config::HEARTBEAT_TIMEOUT;
use super::message::{AppendAnswer, RaftRequest};
use super::snapshot::{RaftSnapshot, SnapshotPiece};
use super::transport::{CALL_TIMEOUT, RaftTransport};
use crate::log::entry::{NodeId, Types, Vote};
use crate::state::image::{Dump, StateImage};
use crate::store::history;

const PIECE_TIMEOUT: Duration = Duration::from_secs(5);
const ATTEMPTS: usize = 3;
/// The receiver writes a checkpoint before it answers, so the wait grows with the snapshot: a sender
/// that always gave up first would start again for ever.
const INSTALL_TIMEOUT: Duration = Duration::from_secs(10);
const INSTALL_TIMEOUT_PER_PIECE: Duration = Duration::from_millis(200);

impl RaftNetworkFactory<Types> for Arc<RaftTransport> {
    type Network = RaftClient;

    async fn new_client(&mut self, node: NodeId, at: &BasicNode) -> RaftClient {
        let (transport, address) = (self.clone(), at.addr.clone());
        RaftClient { transport, node, address, timeout: CALL_TIMEOUT }
    }

    async fn new_heartbeat_client(&mut self, node: NodeId, at: &BasicNode) -> RaftClient {
        RaftClient { timeout: HEARTBEAT_TIMEOUT, ..self.new_client(node, at).await }
    }
}

pub struct RaftClient {
    transport: Arc<RaftTransport>,
    node: NodeId,
    address: String,
    /// The wait for the answer to one of openraft's requests.
    timeout: Duration,
}

type RpcResult<T> = Result<T, RPCError<Types>>;

fn unreachable(cause: Error) -> RPCError<Types> {
    RPCError::Unreachable(Unreachable::new(&cause))
}

impl RaftClient {
    async fn call<T: DeserializeOwned>(
        &self,
        request: RaftRequest,
        timeout: Duration,
    ) -> Result<T> {
        self.transport.call((self.node, &self.address), request, timeout).await
    }

    async fn rpc<T: DeserializeOwned>(&self, request: RaftRequest) -> RpcResult<T> {
        self.call(request, self.timeout).await.map_err(unreachable)
    }

    async fn send_snapshot(
        &self,
        vote: Vote,
        mut image: StateImage,
    ) -> Result<SnapshotResponse<Types>> {
        self.send_history(image.meta.entries()).await?;
        // The history begins at the present holds. The receiver would take an older hold for lost,
        // and trim what its reader still needs.
        for (reader, now) in self.transport.store.state.with_meta(|meta| meta.holds.clone()) {
            image.meta.holds.entry(reader).and_modify(|hold| *hold = now.max(*hold));
        }
        let (snapshot, mut dump) = (fastrand::u64(1..), Dump::new(image, true));
        let (dir, mut timeout) = (&self.transport.store.dir, INSTALL_TIMEOUT);
        for number in 0.. {
            let block;
            (block, dump) = dir.run(move || Ok((dump.next_block()?, dump))).await?;
            let Some(block) = block else { break };
            let piece = SnapshotPiece { snapshot, number, block: block.into() };
            self.call_with_retries(|| RaftRequest::Piece(piece.clone())).await?;
            timeout += INSTALL_TIMEOUT_PER_PIECE;
        }
        self.call(RaftRequest::Install(snapshot, vote), timeout).await
    }

    /// Sends the entries before `end` that readers hold. Holds may advance meanwhile.
    async fn send_history(&self, end: u64) -> Result<()> {
        let (store, mut next) = (&self.transport.store, 0);
        while let Some(start) = store.first_held().map(|at| at.max(next)).filter(|at| *at < end) {
            let entries = store.history.read(start..end).await?;
            let Some(first) = entries.first().map(|entry| entry.log_id.index) else { break };
            let file = history::pack(&entries)?;
            self.call_with_retries(|| RaftRequest::History(first, file.clone())).await?;
            next = first + entries.len() as u64;
        }
        Ok(())
    }

    /// One lost message should not cost all the pieces before it.
    async fn call_with_retries(&self, request: impl Fn() -> RaftRequest) -> Result<bool> {
        for _ in 1..ATTEMPTS {
            if let Ok(taken) = self.call(request(), PIECE_TIMEOUT).await {
                return Ok(taken);
            }
        }
        self.call(request(), PIECE_TIMEOUT).await
    }
}

impl RaftNetworkV2<Types> for RaftClient {
    type SnapshotData = StateImage;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> RpcResult<AppendResult<Types>> {
        let (previous, last) = (request.prev_log_id, request.last_log_id());
        match (self.rpc(RaftRequest::Append(request)).await?, previous) {
            (AppendAnswer::Success, _) => Ok(Ok(last)),
            (AppendAnswer::HigherVote(vote), _) => Ok(Err(AppendError::HigherVote(vote))),
            (AppendAnswer::Conflict, Some(log_id)) => {
                Ok(Err(AppendError::Conflict { log_id, hint: None }))
            }
            (AppendAnswer::Conflict, None) => Err(unreachable(Error::protocol(
                "a member reports a conflict before the first entry",
            ))),
        }
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> RpcResult<VoteResponse<Types>> {
        let request = request.into();
        self.transport.check_may_vote(&request).map_err(unreachable)?;
        self.rpc(RaftRequest::Vote(request)).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> RpcResult<VoteResponse<Types>> {
        let request = request.into();
        self.transport.check_may_vote(&request).map_err(unreachable)?;
        self.rpc(RaftRequest::PreVote(request)).await
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> RpcResult<TransferLeaderResponse<Types>> {
        self.rpc(RaftRequest::Transfer(request)).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: RaftSnapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            biased;
            closed = cancel => Err(closed.into()),
            sent = self.send_snapshot(vote, snapshot.snapshot) => {
                sent.map_err(|cause| Unreachable::new(&cause).into())
            }
        }
    }

    /// The pauses are short, so that a member which comes back is caught up before it is needed.
    fn backoff(&self) -> Option<Backoff> {
        let mut pauses = bucketry_tasks::Backoff::from_millis(10, 250);
        Some(Backoff::new(std::iter::repeat_with(move || pauses.step())))
    }
}
