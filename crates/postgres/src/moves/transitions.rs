//! Commits changes of bucket records. They go in batches that wait for no writer; a change that
//! writers block is then retried alone, so that it delays no other.
//!
//! Batches cannot overlap, since each locks the term until its commit is on the disk. So the changes
//! that arrive meanwhile, from any caller, are queued and go into the next batch together.

use std::collections::VecDeque;
use std::sync::Arc;

use bucketry_core::record::BucketState;
use bucketry_core::{Error, ErrorKind, Result};
use bucketry_engine::RecordChange;
use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::database::{LockWait, Primary, RecordCache, StoredRecord, literal};

/// Each change takes a slot in PostgreSQL's lock table.
const CHANGES_AT_ONCE: usize = 256;

/// Says whether a change was made, or is `None` if writers held it up.
type Outcome = Option<bool>;

pub struct Transitions {
    primary: Arc<Primary>,
    records: RecordCache,
    term: i64,
    queue: Mutex<VecDeque<(RecordChange, oneshot::Sender<Result<Outcome>>)>>,
    committing: tokio::sync::Mutex<()>,
}

/// While a move is counted, new cluster transactions let it go first.
struct HeldUp<'a>(&'a Primary);

impl<'a> HeldUp<'a> {
    fn count(primary: &'a Primary) -> Self {
        primary.held_up_moves.send_modify(|count| *count += 1);
        Self(primary)
    }
}

impl Drop for HeldUp<'_> {
    fn drop(&mut self) {
        self.0.held_up_moves.send_modify(|count| *count -= 1);
    }
}

impl Transitions {
    pub fn new(primary: Arc<Primary>, records: RecordCache, term: i64) -> Arc<Self> {
        let (queue, committing) = Default::default();
        Arc::new(Self { primary, records, term, queue, committing })
    }

    pub async fn commit(self: &Arc<Self>, changes: &[RecordChange]) -> Result<Vec<bool>> {
        let (replies, outcomes): (Vec<_>, Vec<_>) =
            changes.iter().map(|_| oneshot::channel()).unzip();
        self.queue.lock().extend(changes.iter().copied().zip(replies));
        // A caller that gives up must not cut short a batch that has the changes of others.
        self.primary.tasks.spawn(self.clone().empty_queue());
        let finish = async |(reply, change): (oneshot::Receiver<Result<Outcome>>, _)| {
            let outcome = reply.await.map_err(|_| Error::not_leader(None))??;
            match outcome {
                Some(made) => Ok(made),
                None => self.retry(change).await,
            }
        };
        try_join_all(Vec::from_iter(outcomes.into_iter().zip(changes.to_vec()).map(finish))).await
    }

    async fn empty_queue(self: Arc<Self>) {
        let _alone = self.committing.lock().await;
        loop {
            let (changes, replies): (Vec<_>, Vec<_>) =
                std::iter::from_fn(|| self.queue.lock().pop_front())
                    .filter(|(_, reply)| !reply.is_closed())
                    .take(CHANGES_AT_ONCE)
                    .unzip();
            if changes.is_empty() {
                return;
            }
            let outcomes = self.attempt(&changes, 0).await;
            for (at, reply) in replies.into_iter().enumerate() {
                let outcome = outcomes.as_ref().map(|all| all.get(at).copied().flatten());
                reply.send(outcome.map_err(Error::clone)).ok();
            }
        }
    }

    async fn attempt(&self, changes: &[RecordChange], wait_ms: i32) -> Result<Vec<Outcome>> {
        let olds = Vec::from_iter(changes.iter().map(|c| c.old.map(|old| literal(c.bucket, old))));
        let news = Vec::from_iter(changes.iter().map(|c| literal(c.bucket, c.new)));
        let sql = "SELECT made, stored FROM bucketry._transition($1, $2, $3, $4)";
        let rows =
            match self.primary.internal.query(sql, &[&self.term, &olds, &news, &wait_ms]).await {
                Err(error) if error.kind() == ErrorKind::Busy => {
                    return Ok(vec![None; changes.len()]);
                }
                rows => rows?,
            };
        let stored =
            rows.iter().filter_map(|row| row.get::<_, Option<_>>(1)).map(StoredRecord::parse);
        self.records.update(stored.collect::<Result<Vec<_>>>()?);
        Ok(rows.iter().map(|row| row.get(0)).collect())
    }

    async fn retry(&self, change: RecordChange) -> Result<bool> {
        let mut lock_wait = LockWait::new(&self.primary, change.bucket);
        let _counted =
            (change.new.state == BucketState::Sending).then(|| HeldUp::count(&self.primary));
        loop {
            if let [Some(made)] = self.attempt(&[change], lock_wait.wait_ms).await?[..] {
                return Ok(made);
            }
            lock_wait.await_writers(None).await?;
        }
    }
}
