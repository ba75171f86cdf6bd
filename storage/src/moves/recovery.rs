//! Brings every unfinished move to its end, and removes the rows that moves leave behind.
//!
//! The next step follows from a bucket's record alone: `sending` without a running move is aborted,
//! `receiving` and `sent` are compared with the peer's record, and `garbage` is deleted in
//! transactions that verify it. Every step may be repeated, so a periodic scan is all that a crash
//! or a lost message needs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::alert::Alert;
use bucketry_core::journal::Origin;
use bucketry_core::record::{BucketState, Record};
use bucketry_core::{BucketId, Error, ErrorKind, ReplicasetId, Result};
use bucketry_engine::{Access, Leader, RecordChange};
use bucketry_tasks::Tasks;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{ActiveMoves, Compare, RefLock};
use crate::BucketEventKind;
use crate::calls::rerun;
use crate::events::{EventRows, Subject, Triggers};
use crate::member::{Counters, LocalMember, PeerClients};
use crate::records::{BucketRecords, moving, rules};

const SCAN_INTERVAL: Duration = Duration::from_millis(500);
const PEER_TIMEOUT: Duration = Duration::from_secs(2);
const CLEANUPS_AT_ONCE: usize = 32;
/// How long one wait for standbys lasts. A bucket freezes only if the source's are this prompt.
pub(super) const STANDBY_WAIT: Duration = Duration::from_secs(1);

/// The code of an error which says that a hand-over is made, and that a standby has yet to get it.
pub(super) const UNFLUSHED: u32 = 2;

pub(crate) struct MoveRecovery {
    pub member: LocalMember,
    pub peers: Arc<PeerClients>,
    pub leader: Arc<dyn Leader>,
    pub tasks: Tasks,
    pub records: Arc<BucketRecords>,
    pub triggers: Arc<Triggers>,
    pub counters: Arc<Counters>,
    pub active: Arc<ActiveMoves>,
    pub ref_lock: Arc<RefLock>,
    pub progress: RecoveryProgress,
}

pub(crate) struct RecoveryProgress {
    /// The buckets that a task is working on.
    running: Mutex<BTreeSet<BucketId>>,
    cleanups: Semaphore,
    failures: Mutex<BTreeMap<BucketId, (BucketState, Error)>>,
}

impl Default for RecoveryProgress {
    fn default() -> Self {
        let cleanups = Semaphore::new(CLEANUPS_AT_ONCE);
        Self { running: Mutex::default(), cleanups, failures: Mutex::default() }
    }
}

impl MoveRecovery {
    /// Gives one alert of each kind, for all the buckets that it concerns.
    pub(crate) fn alerts(&self) -> Vec<Alert> {
        let (failures, replicaset) = (self.progress.failures.lock(), &self.member.replicaset);
        let alert = |cleanup: bool, code, remedy| {
            let mut found = failures
                .iter()
                .filter(|(_, (state, _))| (*state == BucketState::Garbage) == cleanup);
            let (bucket, (state, error)) = found.next()?;
            let others = found.count();
            let cause = format!(
                "bucket {bucket} stays {state} on {replicaset}, as do {others} more: {error}"
            );
            Some(Alert::new(code, cause, remedy))
        };
        let cleanup = alert(true, "cleanup_failed", "mend the cause; the clean-up is retried");
        let remedy = "bring the peer or its standby back; the move then settles";
        let unsettled = alert(false, "move_unsettled", remedy);
        cleanup.into_iter().chain(unsettled).collect()
    }

    /// Runs before a new leader serves, since a move's freeze went with the leader that made it.
    pub(crate) async fn abort_interrupted(&self) -> Result<()> {
        let records = self.member.engine.records().into_iter();
        let sending = records.filter(|(_, record)| record.state == BucketState::Sending);
        let abort =
            |(bucket, old)| RecordChange { bucket, old: Some(old), new: rules::aborted(old) };
        self.records.transition_all(sending.map(abort).collect()).await.map(drop)
    }

    /// Picks up whatever a crash, a lost message or a failure has left unfinished.
    pub(crate) async fn run(self: &Arc<Self>) {
        let mut earlier: Option<BTreeMap<_, _>> = None;
        loop {
            let mut unsettled = BTreeMap::new();
            for (bucket, record) in self.member.engine.records() {
                self.records.announce(bucket, record);
                if record.is_unsettled() && self.active.find(bucket).is_none() {
                    unsettled.insert(bucket, record);
                }
            }
            self.progress.failures.lock().retain(|bucket, _| unsettled.contains_key(bucket));
            for (bucket, record) in &unsettled {
                if earlier.as_ref().is_none_or(|earlier| earlier.get(bucket) == Some(record)) {
                    self.resume(*bucket);
                }
            }
            earlier = Some(unsettled);
            self.ref_lock.expire();
            tokio::time::sleep(SCAN_INTERVAL).await;
        }
    }

    /// Takes the bucket as far as it can go for now, in the background.
    pub(crate) fn resume(self: &Arc<Self>, bucket: BucketId) {
        if !self.progress.running.lock().insert(bucket) {
            return;
        }
        let this = self.clone();
        self.tasks.spawn(async move {
            let progress = &this.progress;
            let mut tried = None;
            while let Some(record) =
                this.member.engine.record(bucket).filter(|now| Some(*now) != tried)
            {
                tried = Some(record);
                match this.advance(bucket, record).await {
                    Ok(()) => progress.failures.lock().remove(&bucket),
                    Err(error) => progress.failures.lock().insert(bucket, (record.state, error)),
                };
                if record.state == BucketState::Garbage {
                    break;
                }
            }
            progress.running.lock().remove(&bucket);
        });
    }

    async fn advance(&self, bucket: BucketId, record: Record) -> Result<()> {
        match record.state {
            BucketState::Sending if self.active.find(bucket).is_none() => {
                let active = rules::aborted(record);
                self.records.transition(bucket, Some(record), active).await.map(drop)
            }
            BucketState::Receiving => self.compare(bucket, record, PEER_TIMEOUT).await.map(drop),
            BucketState::Sent if self.records.confirm(bucket, Some(record)).await? => {
                let unconfirmed =
                    || Error::blocked("its target does not have it; run `bucketry check`");
                let confirmed = self.compare(bucket, record, PEER_TIMEOUT).await?;
                confirmed.then_some(()).ok_or_else(unconfirmed)
            }
            BucketState::Garbage => self.clean_up(bucket, record).await,
            _ => Ok(()),
        }
    }

    pub(super) async fn report_to(
        &self,
        to: ReplicasetId,
        bucket: BucketId,
        record: Record,
        limit: Duration,
    ) -> Result<Option<Record>> {
        let setup = self.member.setup();
        let unknown = || Error::blocked("its peer is not in the cluster; run `bucketry check`");
        let peer = setup.config.replicaset(to).ok_or_else(unknown)?;
        let (from, version) = (setup.replicaset, setup.config.version);
        let compare = Compare { bucket, from, to, record, version };
        self.peers.ask(peer, &compare, limit).await
    }

    /// Exchanges records with the peer, and says whether that decided the move.
    pub(super) async fn compare(
        &self,
        bucket: BucketId,
        own: Record,
        limit: Duration,
    ) -> Result<bool> {
        // Callers wait for the target, so it hears of a hand-over even if a standby has failed.
        let flushed = match own.state {
            BucketState::Sent => self.await_flush(bucket).await,
            _ => Ok(()),
        };
        let theirs = self.report_to(own.peer, bucket, own, limit).await?;
        let me = self.member.setup().replicaset;
        let Some(next) = theirs.and_then(|theirs| rules::conclusion((me, own), (own.peer, theirs)))
        else {
            return Ok(false);
        };
        flushed?;
        self.conclude(bucket, own, next).await.map(|_| true)
    }

    async fn await_flush(&self, bucket: BucketId) -> Result<()> {
        let flushed = self.leader.await_standbys(Some(bucket), STANDBY_WAIT).await;
        flushed.map_err(|error| match error.kind() {
            ErrorKind::Timeout => error.as_kind(ErrorKind::Blocked).coded(Some(UNFLUSHED)),
            _ => error,
        })
    }

    /// Answers the peer's [`compare`](Self::compare).
    pub(crate) async fn answer_compare(&self, compare: Compare) -> Result<Option<Record>> {
        let Compare { bucket, from, to, record: theirs, version } = compare;
        self.member.check_addressee(to)?;
        self.member.check_version(version)?;
        if theirs.state == BucketState::Receiving && version < self.member.setup().config.version {
            // The target's config is older. It must wait for this side's own `Compare`, which makes
            // it take the newer one before the bucket becomes active.
            return Ok(None);
        }
        let Some(own) = self.member.engine.record(bucket) else { return Ok(None) };
        let (reply, committed) = match rules::conclusion((to, own), (from, theirs)) {
            Some(next) => (next, self.conclude(bucket, own, next).await?),
            None if rules::conclusion((from, theirs), (to, own)).is_none() => return Ok(None),
            None => (own, self.records.confirm(bucket, Some(own)).await?),
        };
        if !committed {
            return Err(moving(bucket));
        }
        // On this reply the source deletes its rows, or the target takes the bucket.
        if [theirs.state, reply.state].contains(&BucketState::Sent) {
            self.await_flush(bucket).await?;
        }
        Ok(Some(reply))
    }

    async fn conclude(&self, bucket: BucketId, own: Record, next: Record) -> Result<bool> {
        let made = self.records.transition(bucket, Some(own), next).await?;
        self.ref_lock.stop_expecting(bucket);
        self.counters.buckets_received.add((made && next.is_owned()).into());
        Ok(made)
    }

    async fn clean_up(&self, bucket: BucketId, garbage: Record) -> Result<()> {
        let _permit = self.progress.cleanups.acquire().await;
        while rerun(|| self.remove_some_rows(bucket, garbage)).await? {
            self.counters.move_progress.add(1);
        }
        let gone = garbage.becoming(BucketState::Gone);
        let made = self.records.transition(bucket, Some(garbage), gone).await?;
        self.counters.buckets_cleaned.add(made.into());
        Ok(())
    }

    /// Runs one transaction on the spaces of one engine. Returns false if no rows were left.
    async fn remove_some_rows(&self, bucket: BucketId, garbage: Record) -> Result<bool> {
        let mut txn = self.leader.begin(bucket, Access::Write(Origin::Move)).await?;
        if txn.record() != Some(garbage) {
            return Ok(false);
        }
        let mut spaces = txn.occupied().await?;
        let Some(engine) = spaces.first().map(|space| space.engine) else {
            return txn.rollback().await.map(|()| false);
        };
        spaces.retain(|space| space.engine == engine);
        let setup = self.member.setup();
        let subject = Subject::new(&setup, bucket, &garbage);
        let rows = EventRows { setup, engine, spaces: spaces.clone(), outgoing: None };
        let mut txn = self.triggers.fire_in(txn, BucketEventKind::DataGc, &subject, rows).await?;
        txn.clear(&spaces).await?;
        txn.commit().await.map(|()| true)
    }
}
