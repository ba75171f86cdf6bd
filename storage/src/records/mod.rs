//! A leader's bucket records, which say for each bucket whether this replicaset serves it.
//!
//! A call is admitted only if its own transaction sees a record that owns the bucket. A record
//! changes only by a compare-and-set that [`rules`] allows, and observers hear only of committed
//! records, in order for each bucket.

mod commands;
pub(crate) mod rules;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::record::{BucketState, Record};
use bucketry_core::{BucketId, CATALOG_BUCKET, Error, ErrorKind, LOCAL_BUCKET, Result};
use bucketry_engine::{Access, Leader, RecordChange};
use bucketry_rpc::messages::Fence;
use bucketry_tasks::{Tasks, deadline_in};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};

use crate::member::LocalMember;
use crate::schedule::Schedule;

/// How long a call waits for a bucket that is about to become active, or for a leader. A stock
/// router gives up after 500 ms, and must hear before then that the call did not run.
pub(crate) const ADMISSION_WAIT: Duration = Duration::from_millis(250);

/// What this member serves as leader. `buckets` and `catalog` are empty between terms.
#[derive(Clone, Default)]
pub(crate) struct Ownership {
    pub buckets: watch::Sender<BTreeSet<BucketId>>,
    /// Holds a fence while this member leads bucket 0.
    pub catalog: watch::Sender<Option<Fence>>,
    /// The background jobs of those buckets.
    pub schedule: Arc<Schedule>,
}

/// The callback gets a bucket, its earlier record and its new one.
type OnChange = dyn Fn(BucketId, Option<Record>, Record) + Send + Sync;

pub(crate) fn moving(bucket: BucketId) -> Error {
    Error::of(ErrorKind::Busy, format!("bucket {bucket} is moving; try again"))
}

pub(crate) struct BucketRecords {
    pub member: LocalMember,
    pub leader: Arc<dyn Leader>,
    pub tasks: Tasks,
    pub ownership: Ownership,
    pub on_change: Arc<OnChange>,
    /// Starts the clean-up of a bucket that has become `garbage`.
    pub on_garbage: Arc<dyn Fn(BucketId) + Send + Sync>,
    /// Signalled after a record changed, which includes storing a chunk.
    pub changed: Notify,
    /// The records that `on_change` and `ownership` have been given.
    pub announced: Mutex<BTreeMap<BucketId, Record>>,
}

impl BucketRecords {
    /// Commits `new` if the record is still `old`, and says whether it was.
    pub(crate) async fn transition(
        &self,
        bucket: BucketId,
        old: Option<Record>,
        new: Record,
    ) -> Result<bool> {
        Ok(self.transition_all(vec![RecordChange { bucket, old, new }]).await? == [true])
    }

    pub(crate) async fn transition_all(&self, changes: Vec<RecordChange>) -> Result<Vec<bool>> {
        if let Some(RecordChange { bucket, old, new }) =
            changes.iter().find(|change| !rules::is_legal(change.old, change.new))
        {
            return Err(Error::blocked(format!(
                "bucket {bucket} cannot go from {old:?} to {new:?}"
            )));
        }
        if changes.is_empty() {
            return Ok(Vec::new());
        }
        let made = self.leader.transition(&changes).await?;
        for (change, _) in changes.iter().zip(&made).filter(|(_, made)| **made) {
            // Whoever committed `old` may not have announced it yet.
            change.old.iter().for_each(|old| self.announce(change.bucket, *old));
            self.announce(change.bucket, change.new);
            if change.new.state == BucketState::Garbage && change.old != Some(change.new) {
                (self.on_garbage)(change.bucket);
            }
        }
        self.changed.notify_waiters();
        Ok(made)
    }

    /// Proves that a record is committed. After a restart a database may show one that is not.
    pub(crate) async fn confirm(&self, bucket: BucketId, record: Option<Record>) -> Result<bool> {
        let Some(record) = record else { return Ok(false) };
        self.transition(bucket, Some(record), record).await
    }

    /// Tells triggers and watchers of a committed record, unless they know it or a later one.
    pub(crate) fn announce(&self, bucket: BucketId, new: Record) {
        let mut announced = self.announced.lock();
        let old = announced.get(&bucket).copied();
        if old.is_some_and(|old| rules::progress(old) >= rules::progress(new)) {
            return;
        }
        announced.insert(bucket, new);
        self.publish(bucket, &new);
        (self.on_change)(bucket, old, new);
    }

    fn publish(&self, bucket: BucketId, record: &Record) {
        if self.tasks.is_cancelled() {
            return;
        }
        if bucket == CATALOG_BUCKET {
            let fence = record.is_owned().then(|| Fence(record.epoch(), self.leader.term(), 0));
            self.ownership.catalog.send_if_modified(|lead| std::mem::replace(lead, fence) != fence);
        } else if record.is_owned() {
            if self.ownership.buckets.send_if_modified(|owned| owned.insert(bucket)) {
                self.ownership.schedule.add_standing(bucket, Duration::ZERO);
            }
        } else {
            self.ownership.buckets.send_if_modified(|owned| owned.remove(&bucket));
        }
    }

    /// Waits until the committed record is `wanted`, and says whether that was before `until`.
    pub(crate) async fn await_record(
        &self,
        bucket: BucketId,
        until: Instant,
        wanted: impl Fn(Option<Record>) -> bool,
    ) -> bool {
        if wanted(self.member.engine.record(bucket)) {
            // The caller may have seen a record that is yet to be committed; it must not spin.
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        loop {
            let changed = self.changed.notified();
            if wanted(self.member.engine.record(bucket)) {
                return Instant::now() < until;
            }
            if timeout_at(until, changed).await.is_err() {
                return false;
            }
        }
    }

    /// Begins a transaction whose own view of the record says that the bucket is served here.
    pub(crate) async fn admit(
        &self,
        bucket: BucketId,
        access: Access,
    ) -> Result<Box<dyn bucketry_engine::EngineTxn>> {
        let mut wait_until = None;
        loop {
            let txn = self.leader.begin(bucket, access).await.map_err(Error::repeatable)?;
            let record = txn.record();
            let refusal = match self.member.check_owned(bucket, record) {
                Err(refusal) if bucket != LOCAL_BUCKET => refusal,
                _ => return Ok(txn),
            };
            drop(txn);
            let arriving = |record: Option<Record>| {
                record.is_some_and(|record| record.state == BucketState::Receiving)
            };
            let until = *wait_until.get_or_insert_with(|| deadline_in(ADMISSION_WAIT));
            if !arriving(record) || !self.await_record(bucket, until, |now| !arriving(now)).await {
                return Err(refusal);
            }
        }
    }

    pub(crate) fn publish_all(&self) {
        self.announced.lock().iter().for_each(|(bucket, record)| self.publish(*bucket, record));
    }

    /// Cancels the term's tasks under the lock, so that no late change restores the ownership.
    pub(crate) fn end_term(&self) {
        let _announced = self.announced.lock();
        self.tasks.cancel();
        self.ownership.buckets.send_if_modified(|owned| !std::mem::take(owned).is_empty());
        self.ownership.catalog.send_if_modified(|lead| lead.take().is_some());
    }
}
