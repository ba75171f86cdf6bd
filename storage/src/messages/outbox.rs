//! The source's side of a message: offers it to its target, and deletes it once that has taken it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::access::Role;
use bucketry_core::internal::{Message, OUTBOX, OutboxCounter, message_key};
use bucketry_core::journal::now_ms;
use bucketry_core::msgpack::Token;
use bucketry_core::{BucketId, Error, ReplicasetId, Result, key, value};
use bucketry_engine::Scan;
use bucketry_tasks::deadline_in;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Deliver, HasMessages};
use crate::calls::{CallRunner, DEFAULT_TIMEOUT, Rights};
use crate::schedule::Job;

const MESSAGES_AT_ONCE: usize = 64;
/// It is longer than a target works on one request.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Outbox {
    pub calls: Arc<CallRunner>,
    /// For each replicaset that did not answer, when the next delivery may try it. Until then its
    /// deliveries fail at once, so that those to other replicasets do not queue behind them.
    pub unreachable: Mutex<BTreeMap<ReplicasetId, Instant>>,
}

fn target_prefix(target: BucketId) -> Vec<u8> {
    key::of(&[Token::Int(target.into())])
}

impl Outbox {
    async fn read(&self, source: BucketId, scan: &Scan) -> Result<Vec<Message>> {
        let mut scope = self.calls.begin(source, Rights::Read(Role::Cluster)).await?;
        let entries = scope.txn.scan(scope.setup.space_named(OUTBOX)?, scan).await?;
        scope.txn.commit().await?;
        entries.iter().map(|entry| value::decode(&entry.row)).collect()
    }

    pub(crate) async fn has_messages(&self, asked: HasMessages) -> Result<bool> {
        self.calls.member.setup().config.check_bucket(asked.source)?;
        let first = Scan::prefixed(None, &target_prefix(asked.target), 1);
        Ok(!self.read(asked.source, &first).await?.is_empty())
    }

    /// Schedules a delivery to each bucket for which messages wait.
    pub(crate) async fn find_messages(&self, source: BucketId) -> Result<()> {
        let mut target = 0;
        loop {
            let next = Scan::prefixed(None, &[], 1).after(&target_prefix(target));
            let Some(message) = self.read(source, &next).await?.pop() else { return Ok(()) };
            target = message.target;
            self.calls.schedule.add((source, Job::Deliver(target)), Duration::ZERO);
        }
    }

    /// Delivers some of the messages for a target, and says whether there were any.
    pub(crate) async fn deliver(&self, source: BucketId, target: BucketId) -> Result<bool> {
        let routing = self.calls.owners.routing().await?;
        let owner = routing.known_owner(target).map_or(0, |owner| owner.id);
        if let Some(next_try) = self.unreachable.lock().get_mut(&owner) {
            if Instant::now() < *next_try {
                return Err(Error::unavailable("the target's replicaset does not answer"));
            }
            *next_try = deadline_in(DELIVERY_TIMEOUT);
        }
        let (read_at_ms, waiting) =
            (now_ms(), Scan::prefixed(None, &target_prefix(target), MESSAGES_AT_ONCE));
        let request = Deliver { messages: self.read(source, &waiting).await?, read_at_ms };
        if request.messages.is_empty() {
            self.unreachable.lock().entry(owner).and_modify(|next_try| *next_try = Instant::now());
            return Ok(false);
        }
        let taken = routing.to_owner(target, &request, deadline_in(DELIVERY_TIMEOUT)).await;
        match &taken {
            Err(error) if error.is_transient() => {
                self.unreachable.lock().insert(owner, Instant::now())
            }
            _ => self.unreachable.lock().remove(&owner),
        };
        self.remove(source, request.messages.get(..taken?).unwrap_or_default()).await.map(|()| true)
    }

    async fn remove(&self, source: BucketId, delivered: &[Message]) -> Result<()> {
        let mut scope = self.calls.begin(source, Rights::Write(Role::Cluster)).await?;
        let outbox = scope.setup.space_named(OUTBOX)?.clone();
        let mut counter: OutboxCounter =
            scope.load(&outbox, &message_key(0, 0)).await?.unwrap_or_default();
        for message in delivered {
            let key = message_key(message.target, message.number);
            if scope.txn.get(&outbox, &key).await?.is_some() {
                scope.write(&outbox, key, None).await?;
                counter.waiting = counter.waiting.saturating_sub(1);
            }
        }
        let stored = scope.store(&outbox, &counter).await;
        self.calls.finish(scope, stored, deadline_in(DEFAULT_TIMEOUT)).await
    }
}
