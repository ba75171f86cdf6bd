//! Group commit: transactions gather in a batch while the one before it is being committed.

use std::collections::VecDeque;
use std::sync::Arc;

use bucketry_core::journal::{Head, Note, Origin, now_ms};
use bucketry_core::{BucketId, Error, ErrorKind, LOCAL_BUCKET, Result};
use openraft::errors::{ClientWriteError, ForwardReason};
use openraft::impls::ProgressResponder;
use tokio::sync::SetOnce;

use super::Session;
use crate::raft::{Batch, LeaderId, Raft, sole_voter};

/// A larger transaction has an entry to itself.
const BATCH_BYTES: usize = 1 << 20;
const QUEUE_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// And applied.
    Committed,
    /// It is not in the log.
    Refused,
    /// It is not in the log, since the quorum was out of reach just then.
    Early,
    Unknown,
}

/// Tells the transactions of one batch how it ended.
pub type Ticket = Arc<SetOnce<Fate>>;

pub struct Open {
    data: Vec<u8>,
    /// Whose gates wait for it.
    pub buckets: Vec<BucketId>,
    pub ticket: Ticket,
    /// What its writers are told if it is dropped now.
    fate: Fate,
}

impl Open {
    /// Adds a transaction that is `parts`, one after another.
    pub fn push(&mut self, parts: &[&[u8]]) {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        self.data.reserve(4 + len);
        self.data.extend_from_slice(&(len as u32).to_be_bytes());
        parts.iter().for_each(|part| self.data.extend_from_slice(part));
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.ticket.set(self.fate).ok();
    }
}

pub type Queue = VecDeque<Open>;

/// Returns the entry's index once it is applied.
pub async fn propose(raft: &Raft, leader: LeaderId, batch: Batch) -> Result<u64, Fate> {
    let (responder, outcome) = ProgressResponder::complete_only();
    raft.write(batch).responder(responder).with_leader(leader).await.map_err(|_| Fate::Refused)?;
    match outcome.await {
        Ok(Ok(written)) => Ok(written.log_id.index),
        Ok(Err(ClientWriteError::ForwardToLeader(refusal))) => match refusal.reason {
            ForwardReason::LeaseExpired => Err(Fate::Early),
            _ => Err(Fate::Refused),
        },
        _ => Err(Fate::Unknown),
    }
}

/// A transaction that holds only a note.
pub fn note_only(bucket: BucketId, epoch: u64, note: &Note) -> Result<Vec<u8>> {
    let mut txn = Vec::new();
    Head { origin: Origin::System, bucket, epoch, time_ms: now_ms() }
        .write(&mut txn, Some(note))?;
    Ok(txn)
}

impl Session {
    /// Lets `fill` add about `bytes` to a batch. Whatever it checks stays so until it returns.
    pub(super) fn enqueue<T>(
        &self,
        bytes: usize,
        fill: impl FnOnce(&mut Open) -> Result<T>,
    ) -> Result<(T, Ticket)> {
        self.store.log.check().map_err(|error| error.within("the write was refused"))?;
        let mut queue = self.queue.lock();
        self.check()?;
        if queue.iter().map(|open| open.data.len()).sum::<usize>() > QUEUE_BYTES {
            return Err(Error::of(ErrorKind::Busy, "the log is behind with its writes; try again"));
        }
        let has_room =
            |open: &mut Open| open.data.is_empty() || open.data.len() + bytes <= BATCH_BYTES;
        let last = queue.pop_back_if(has_room).unwrap_or_else(|| Open {
            data: Vec::new(),
            buckets: Vec::new(),
            ticket: Ticket::default(),
            fate: Fate::Refused,
        });
        let open = queue.push_back_mut(last);
        let filled = fill(open).map(|filled| (filled, open.ticket.clone()));
        drop(queue);
        self.wake_proposer.notify_one();
        filled
    }

    pub(super) async fn outcome(&self, ticket: &Ticket) -> Result<()> {
        match ticket.wait().await {
            Fate::Committed => Ok(()),
            Fate::Refused | Fate::Early => Err(self.not_leader()),
            Fate::Unknown => Err(Error::of(
                ErrorKind::UnknownOutcome,
                "the member lost the lead before the write was confirmed; read to see if it committed",
            )),
        }
    }

    /// Waits for someone else's write, on which a read depends.
    pub(super) async fn settled(&self, ticket: Option<Ticket>) -> Result<()> {
        match ticket {
            Some(ticket) => self.outcome(&ticket).await.map_err(|_| self.not_leader()),
            None => Ok(()),
        }
    }

    pub(super) async fn commit_note(&self, note: &Note) -> Result<()> {
        let txn = note_only(LOCAL_BUCKET, 0, note)?;
        let push = |open: &mut Open| {
            open.push(&[&txn]);
            Ok(())
        };
        let ((), ticket) = self.enqueue(txn.len(), push)?;
        self.outcome(&ticket).await
    }

    pub(super) async fn keep_proposing(self: Arc<Self>) {
        let mut last = self.term;
        loop {
            // Followers can commit without this member's disk, which must not fall ever further behind.
            self.store.log.wait_written(last + 1).await;
            let next = self.queue.lock().pop_front();
            let Some(mut open) = next else {
                self.wake_proposer.notified().await;
                continue;
            };
            match self.commit(&mut open).await {
                Some(index) => last = index,
                None => return self.end(),
            }
        }
    }

    async fn commit(&self, open: &mut Open) -> Option<u64> {
        let batch = Batch(std::mem::take(&mut open.data).into());
        loop {
            self.confirm().await.ok()?;
            open.fate = Fate::Unknown;
            match propose(&self.member.raft, self.leader, batch.clone()).await {
                Ok(index) => {
                    if self.store.state.at_rest(|meta| sole_voter(&meta.members).is_none()) {
                        self.store.log.note_acknowledged(index + 1).await;
                    }
                    open.buckets.iter().for_each(|bucket| self.release(*bucket, &open.ticket));
                    open.fate = Fate::Committed;
                    return Some(index);
                }
                Err(fate) => open.fate = fate,
            }
            if open.fate != Fate::Early {
                return None;
            }
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    }
}
