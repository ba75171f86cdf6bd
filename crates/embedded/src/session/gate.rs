//! What orders one bucket's writers, and what they see of each other before it is applied.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::record::{BucketState, Record};
use bucketry_core::{BucketId, Result, SpaceId};
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::Session;
use super::queue::{Open, Ticket};
use super::writes::Writes;

pub type Turn = OwnedMutexGuard<()>;

#[derive(Default)]
pub struct Gate {
    /// A writer holds it until its transaction has a place in the log.
    turn: Arc<tokio::sync::Mutex<()>>,
    pub flight: Mutex<Flight>,
}

/// The bucket's transactions that are queued and not yet applied.
#[derive(Default)]
pub struct Flight {
    pending: VecDeque<(Ticket, Effect)>,
    /// The record that they leave, if they change it.
    pub record: Option<Record>,
    pub tracker: Option<Box<Tracker>>,
}

/// What a queued transaction does to a bucket's rows.
pub enum Effect {
    None,
    Writes(Arc<Writes>),
    /// Too much to look up: a chunk, or the removal of a table.
    Bulk,
}

/// Follows a bucket that is being sent.
pub struct Tracker {
    pub generation: u64,
    /// The keys that have changed since they were last sent, each with the size of its largest row
    /// since then: the target logs the row that it replaces too.
    pub changed: BTreeMap<(SpaceId, Vec<u8>), usize>,
    pub changed_bytes: usize,
    pub pause: Duration,
    pub freeze: Option<Turn>,
}

pub enum Lookup<T> {
    Found(T),
    /// No queued transaction writes the key.
    Absent,
    /// It is known once this is applied.
    After(Ticket),
}

impl Flight {
    pub fn push(&mut self, bucket: BucketId, open: &mut Open, effect: Effect) {
        if !self.pending.back().is_some_and(|(ticket, _)| Arc::ptr_eq(ticket, &open.ticket)) {
            open.buckets.push(bucket);
        }
        self.pending.push_back((open.ticket.clone(), effect));
    }

    pub fn last_ticket(&self) -> Option<Ticket> {
        self.pending.back().map(|(ticket, _)| ticket.clone())
    }

    pub fn lookup(&self, space: SpaceId, key: &[u8]) -> Lookup<Option<bytes::Bytes>> {
        let look = |(ticket, effect): &(Ticket, Effect)| match effect {
            Effect::None => None,
            Effect::Writes(writes) => {
                writes.latest(space, key).map(|w| Lookup::Found(w.row.clone()))
            }
            Effect::Bulk => Some(Lookup::After(ticket.clone())),
        };
        self.pending.iter().rev().find_map(look).unwrap_or(Lookup::Absent)
    }
}

impl Tracker {
    pub fn new(generation: u64) -> Self {
        let (changed, pause) = Default::default();
        Self { generation, changed, changed_bytes: 0, pause, freeze: None }
    }

    fn mark(&mut self, writes: &Writes) {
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

impl Session {
    pub(super) async fn turn(&self, bucket: BucketId) -> Result<Turn> {
        let turn = &self.gates.get(bucket).turn;
        match turn.clone().try_lock_owned() {
            Ok(turn) => Ok(turn),
            Err(_) => Box::pin(self.during(turn.clone().lock_owned())).await,
        }
    }

    /// The record as the queued transactions leave it.
    pub(super) fn latest_record(&self, bucket: BucketId, flight: &Flight) -> Option<Record> {
        flight.record.or_else(|| self.store.state.record(bucket))
    }

    /// Waits until the bucket's queued transactions are applied.
    pub(super) async fn landed(&self, bucket: BucketId) -> Result<()> {
        let ticket = self.gates.get(bucket).flight.lock().last_ticket();
        self.settled(ticket).await
    }

    /// Forgets the bucket's transactions of a batch that has been applied.
    pub(super) fn release(&self, bucket: BucketId, batch: &Ticket) {
        let flight = &mut *self.gates.get(bucket).flight.lock();
        while let Some((_, effect)) = flight.pending.pop_front_if(|p| Arc::ptr_eq(&p.0, batch)) {
            if let (Some(tracker), Effect::Writes(writes)) = (&mut flight.tracker, effect) {
                tracker.mark(&writes);
            }
        }
        if flight.pending.is_empty() {
            flight.record = None;
            flight.pending.shrink_to(4);
        }
        flight.tracker.take_if(|tracker| !tracker.follows(self.store.state.record(bucket)));
    }
}
