//! What a log entry holds, and openraft's types for entries, votes and members.

use std::fmt;

use bucketry_core::Result;
use bucketry_core::journal::Position;
use bucketry_core::msgpack::Reader;
use bytes::Bytes;
use openraft::EntryPayload;
use openraft::type_config::alias;
use openraft_rt::deterministic_rng::DeterministicRng;
use openraft_rt_tokio::TokioRuntime;
use serde::{Deserialize, Serialize};

/// The transactions of one log entry, each behind its length.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TxnBatch(pub Bytes);

impl TxnBatch {
    /// A term's first batch holds a length of 0, which no transaction has, and the era's id.
    pub fn of_era(name: u64) -> Self {
        Self([&[0; 4][..], &name.to_be_bytes()].concat().into())
    }

    pub fn era(&self) -> Option<u64> {
        self.0.strip_prefix(&[0; 4])?.try_into().ok().map(u64::from_be_bytes)
    }
}

impl fmt::Display for TxnBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes of transactions", self.0.len())
    }
}

impl fmt::Debug for TxnBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Draws election timeouts from a seed, so that a simulation can repeat them.
pub type Runtime = DeterministicRng<TokioRuntime>;

openraft::declare_raft_types!(pub Types: D = TxnBatch, R = (), AsyncRuntime = Runtime);

pub type NodeId = u64;
pub type LogEntry = alias::EntryOf<Types>;
pub type LeaderId = alias::LeaderIdOf<Types>;
pub type LogId = alias::LogIdOf<Types>;
pub type Members = alias::StoredMembershipOf<Types>;
pub type Vote = alias::VoteOf<Types>;

/// The encoded transactions of an entry, each behind its length.
pub fn transactions(entry: &LogEntry) -> impl Iterator<Item = Result<(Position, &[u8])>> {
    let batch = match &entry.payload {
        EntryPayload::Normal(batch) if batch.era().is_none() => &batch.0[..],
        _ => &[],
    };
    let mut reader = Reader::new(batch);
    (1..).map_while(move |number| {
        let txn = (!reader.rest().is_empty()).then(|| reader.long())?;
        let txn = txn.inspect_err(|_| reader = Reader::new(&[]));
        Some(txn.map(|txn| (Position::new(entry.log_id.index, number), txn)))
    })
}
