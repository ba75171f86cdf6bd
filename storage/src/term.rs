//! One leadership of a replicaset, and the one way in which it changes a bucket's record.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::not_found;
use bucketry_core::record::{BucketState, Record};
use bucketry_core::{BucketId, CATALOG_BUCKET, Error, ErrorKind, Result};
use bucketry_engine::{Change, Leader};
use bucketry_rpc::messages::Fence;
use bucketry_tasks::Tasks;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::events::{Detail, Subject};
use crate::member::Member;
use crate::moves::{Moves, rules};
use crate::rebalancer::Coordinator;
use crate::sequences::Sequences;
use crate::vshard::Refs;

pub(crate) struct Term {
    pub member: Arc<Member>,
    pub leader: Arc<dyn Leader>,
    /// Ends with the term.
    pub tasks: Tasks,
    pub moves: Moves,
    pub coordinator: Coordinator,
    pub refs: Refs,
    pub sequences: Sequences,
    /// Held from reading the setup until a new one is committed.
    pub configuring: tokio::sync::Mutex<()>,
    /// Signalled after a record changed.
    pub changed: Notify,
    /// The records that triggers and watchers have been told of.
    told: Mutex<BTreeMap<BucketId, Record>>,
}

impl Term {
    pub(crate) fn new(member: Arc<Member>, leader: Arc<dyn Leader>) -> Arc<Self> {
        Arc::new(Self {
            tasks: member.tasks.child(),
            told: Mutex::new(member.engine.records().into_iter().collect()),
            member,
            leader,
            moves: Moves::default(),
            coordinator: Coordinator::default(),
            refs: Refs::default(),
            sequences: Sequences::default(),
            configuring: Default::default(),
            changed: Notify::new(),
        })
    }

    /// What a new leader does before it admits a call.
    pub(crate) async fn recover(self: &Arc<Self>) -> Result<()> {
        // The freeze of an unfinished move went with the leader that held it.
        let records = self.member.engine.records().into_iter();
        let sending = records.filter(|(_, record)| record.state == BucketState::Sending);
        let abort = |(bucket, old)| Change { bucket, old: Some(old), new: rules::aborted(old) };
        self.transition_all(sending.map(abort).collect()).await?;
        self.adopt(None).await?;
        self.stop_superseded_buckets().await?;
        self.told.lock().iter().for_each(|(bucket, record)| self.publish(*bucket, record));
        Ok(())
    }

    pub(crate) fn end(&self) {
        let _told = self.told.lock();
        self.tasks.cancel();
        self.member.state.owned.send_if_modified(|owned| !std::mem::take(owned).is_empty());
        self.member.state.catalog_lead.send_if_modified(|lead| lead.take().is_some());
    }

    /// Ends the term in favour of another member.
    pub(crate) async fn promote(&self, address: &str) -> Result<()> {
        let setup = self.member.setup();
        let members = &setup.config.replicaset_named(&self.member.name)?.members;
        if !members.iter().any(|member| member == address) {
            return Err(not_found("member", address, members.iter().map(String::as_str)));
        }
        if !self.leader.voters().iter().any(|voter| voter == address) {
            return Err(Error::unavailable(format!("{address} is still joining; try again")));
        }
        if address == self.member.address {
            return Ok(());
        }
        self.leader.step_down_for(address).await
    }

    /// Runs `work` to its end even if the caller leaves, unless the term ends first.
    pub(crate) async fn detach<T: Send + 'static, F>(
        self: &Arc<Self>,
        work: impl FnOnce(Arc<Self>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.tasks.spawn(work(self.clone())).await.ok().flatten().unwrap_or_else(|| {
            let message = "the leader changed before this was confirmed; see whether it was done";
            Err(Error::of(ErrorKind::UnknownOutcome, message))
        })
    }

    /// Commits `new` if the record is still `old`, and says whether it was.
    pub(crate) async fn transition(
        self: &Arc<Self>,
        bucket: BucketId,
        old: Option<Record>,
        new: Record,
    ) -> Result<bool> {
        Ok(self.transition_all(vec![Change { bucket, old, new }]).await? == [true])
    }

    pub(crate) async fn transition_all(
        self: &Arc<Self>,
        changes: Vec<Change>,
    ) -> Result<Vec<bool>> {
        if let Some(Change { bucket, old, new }) =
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
            // Whoever committed `old` may not have got to tell of it yet.
            change.old.iter().for_each(|old| self.tell(change.bucket, *old));
            self.tell(change.bucket, change.new);
            if change.new.state == BucketState::Garbage && change.old != Some(change.new) {
                self.tend(change.bucket);
            }
        }
        self.changed.notify_waiters();
        Ok(made)
    }

    /// Tells triggers and watchers of a committed record, unless they know it or a later one.
    pub(crate) fn tell(&self, bucket: BucketId, new: Record) {
        let mut told = self.told.lock();
        let old = told.get(&bucket).copied();
        if old.is_some_and(|old| rules::progress(old) >= rules::progress(new)) {
            return;
        }
        told.insert(bucket, new);
        self.publish(bucket, &new);
        let peer =
            if new.peer == 0 { old.filter(rules::is_sending).unwrap_or(new) } else { new }.peer;
        let subject = self.subject(bucket, &Record { peer, ..new });
        let detail = Detail::States { old: old.map(|old| old.state), new: new.state };
        self.member.triggers.announce(subject, detail);
    }

    fn publish(&self, bucket: BucketId, record: &Record) {
        let state = &self.member.state;
        if self.tasks.is_cancelled() {
            return;
        }
        if bucket == CATALOG_BUCKET {
            let fence = record.is_owned().then(|| Fence(record.epoch(), self.leader.term(), 0));
            state.catalog_lead.send_if_modified(|lead| std::mem::replace(lead, fence) != fence);
        } else if record.is_owned() {
            state.owned.send_if_modified(|owned| owned.insert(bucket));
        } else {
            state.owned.send_if_modified(|owned| owned.remove(&bucket));
        }
    }

    pub(crate) fn subject(&self, bucket: BucketId, record: &Record) -> Subject {
        let peer = self.member.setup().config.name_of(record.peer).map(str::to_owned);
        Subject { bucket, generation: record.generation, peer }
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
}
