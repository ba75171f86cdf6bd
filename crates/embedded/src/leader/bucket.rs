//! Ordering the writers of one bucket.
//!
//! A writer holds the bucket's lock only until its transaction is queued for the log, so the next
//! writer must read the queued writes as well as the applied ones. A transaction leaves the queued
//! ones only after it is applied, so a writer that looks at them first misses nothing.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::record::{BucketState, Record};
use bucketry_core::{BucketId, SpaceId};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::batch::{Completion, OpenBatch};
use super::write_set::WriteSet;

pub type BucketGuard = OwnedMutexGuard<()>;

#[derive(Default)]
pub struct BucketQueue {
    /// A writer holds this lock until its transaction has a place in the log.
    pub lock: Arc<tokio::sync::Mutex<()>>,
    pub pending: Mutex<PendingWrites>,
}

/// The bucket's transactions that are queued and not yet applied.
#[derive(Default)]
pub struct PendingWrites {
    txns: VecDeque<(Completion, Effect)>,
    /// The bucket's record after these transactions, if any of them changes it.
    pub record: Option<Record>,
    pub tracker: Option<Box<ChangeTracker>>,
}

/// What a queued transaction does to a bucket's rows.
pub enum Effect {
    None,
    Writes(Arc<WriteSet>),
    /// The rows of a chunk or of a cleared table are not listed, so a lookup waits for the batch.
    Bulk,
}

/// Notes the writes to a bucket that is being sent.
#[derive(Default)]
pub struct ChangeTracker {
    pub generation: u64,
    /// The keys that have changed since they were last sent, each with the size of its largest row
    /// since then: the target logs the row that it replaces too.
    pub changed: BTreeMap<(SpaceId, Vec<u8>), usize>,
    pub changed_bytes: usize,
    pub pause: Duration,
    pub freeze: Option<BucketGuard>,
}

pub enum Lookup {
    Found(Option<Bytes>),
    /// No queued transaction writes the key.
    Absent,
    /// The row is known only once this batch is applied.
    After(Completion),
}

impl PendingWrites {
    pub fn push(&mut self, bucket: BucketId, batch: &mut OpenBatch, effect: Effect) {
        if !self.txns.back().is_some_and(|(last, _)| Arc::ptr_eq(last, &batch.completion)) {
            batch.buckets.push(bucket);
        }
        self.txns.push_back((batch.completion.clone(), effect));
    }

    /// Forgets the transactions of a batch that has been applied.
    pub fn remove_applied(&mut self, batch: &Completion) {
        while let Some((_, effect)) = self.txns.pop_front_if(|p| Arc::ptr_eq(&p.0, batch)) {
            if let (Some(tracker), Effect::Writes(writes)) = (&mut self.tracker, effect) {
                tracker.mark(&writes);
            }
        }
        if self.txns.is_empty() {
            self.record = None;
            self.txns.shrink_to(4);
        }
    }

    pub fn last_completion(&self) -> Option<Completion> {
        self.txns.back().map(|(completion, _)| completion.clone())
    }

    pub fn lookup(&self, space: SpaceId, key: &[u8]) -> Lookup {
        let look = |(completion, effect): &(Completion, Effect)| match effect {
            Effect::None => None,
            Effect::Writes(writes) => {
                writes.latest(space, key).map(|w| Lookup::Found(w.row.clone()))
            }
            Effect::Bulk => Some(Lookup::After(completion.clone())),
        };
        self.txns.iter().rev().find_map(look).unwrap_or(Lookup::Absent)
    }
}

impl ChangeTracker {
    fn mark(&mut self, writes: &WriteSet) {
        for write in writes.list().iter().filter(|write| !write.space.is_local()) {
            let row = write.row.as_ref().map_or(0, |row| row.len()).max(write.old_bytes);
            let size = self.changed.entry((write.space.id, write.key.clone())).or_default();
            let growth = (write.key.len() + row).saturating_sub(*size);
            *size += growth;
            self.changed_bytes += growth;
        }
    }

    pub fn follows(&self, record: Option<Record>) -> bool {
        record.is_some_and(|r| r.state == BucketState::Sending && r.generation == self.generation)
    }
}
