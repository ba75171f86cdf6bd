//! Brings every unfinished move to its end, and removes the rows that moves leave behind.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::alert::Alert;
use bucketry_core::journal::Origin;
use bucketry_core::record::{BucketState, Record};
use bucketry_core::{BucketId, Error, ErrorKind, ReplicasetId, Result};
use bucketry_engine::Access;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::send::STANDBY_WAIT;
use super::{Compare, rules};
use crate::BucketEventKind;
use crate::calls::rerun;
use crate::events::TxnEvent;
use crate::term::Term;

const SWEEP: Duration = Duration::from_millis(500);
const PEER_PATIENCE: Duration = Duration::from_secs(2);
const CLEANUPS_AT_ONCE: usize = 32;

/// The code of an error which says that a hand-over is made, and that a standby has yet to get it.
pub(super) const UNFLUSHED: u32 = 2;

pub(crate) struct Janitor {
    tending: Mutex<BTreeSet<BucketId>>,
    cleanups: Semaphore,
    troubles: Mutex<BTreeMap<BucketId, (BucketState, Error)>>,
}

impl Default for Janitor {
    fn default() -> Self {
        let cleanups = Semaphore::new(CLEANUPS_AT_ONCE);
        Self { tending: Mutex::default(), cleanups, troubles: Mutex::default() }
    }
}

impl Janitor {
    /// One alert of each kind, for all the buckets that it concerns.
    pub(crate) fn alerts(&self, replicaset: &str) -> Vec<Alert> {
        let troubles = self.troubles.lock();
        let alert = |cleanup: bool, code, remedy| {
            let mut found = troubles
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
}

impl Term {
    /// Picks up whatever a crash, a lost message or a failure has left standing.
    pub(crate) async fn sweep(self: &Arc<Self>) {
        let mut earlier: Option<BTreeMap<_, _>> = None;
        loop {
            let mut unsettled = BTreeMap::new();
            for (bucket, record) in self.member.engine.records() {
                self.tell(bucket, record);
                if record.is_unsettled() && self.moves.board.find(bucket).is_none() {
                    unsettled.insert(bucket, record);
                }
            }
            self.moves.janitor.troubles.lock().retain(|bucket, _| unsettled.contains_key(bucket));
            for (bucket, record) in &unsettled {
                if earlier.as_ref().is_none_or(|earlier| earlier.get(bucket) == Some(record)) {
                    self.tend(*bucket);
                }
            }
            earlier = Some(unsettled);
            self.moves.gate.expire();
            tokio::time::sleep(SWEEP).await;
        }
    }

    /// Takes the bucket as far as it can go for now, in the background.
    pub(crate) fn tend(self: &Arc<Self>, bucket: BucketId) {
        if !self.moves.janitor.tending.lock().insert(bucket) {
            return;
        }
        let term = self.clone();
        self.tasks.spawn(async move {
            let janitor = &term.moves.janitor;
            let mut tried = None;
            while let Some(record) =
                term.member.engine.record(bucket).filter(|now| Some(*now) != tried)
            {
                tried = Some(record);
                match term.settle(bucket, record).await {
                    Ok(()) => drop(janitor.troubles.lock().remove(&bucket)),
                    Err(error) => {
                        drop(janitor.troubles.lock().insert(bucket, (record.state, error)))
                    }
                }
                if record.state == BucketState::Garbage {
                    break;
                }
            }
            janitor.tending.lock().remove(&bucket);
        });
    }

    async fn settle(self: &Arc<Self>, bucket: BucketId, record: Record) -> Result<()> {
        match record.state {
            BucketState::Sending if self.moves.board.find(bucket).is_none() => {
                self.transition(bucket, Some(record), rules::aborted(record)).await.map(drop)
            }
            BucketState::Receiving => self.compare(bucket, record, PEER_PATIENCE).await.map(drop),
            BucketState::Sent if self.confirm(bucket, Some(record)).await? => {
                let unconfirmed =
                    || Error::blocked("its target does not have it; run `bucketry check`");
                let confirmed = self.compare(bucket, record, PEER_PATIENCE).await?;
                confirmed.then_some(()).ok_or_else(unconfirmed)
            }
            BucketState::Garbage => self.clean_up(bucket, record).await,
            _ => Ok(()),
        }
    }

    /// Proves that a record is committed. After a restart a database may show one that is not.
    pub(super) async fn confirm(
        self: &Arc<Self>,
        bucket: BucketId,
        record: Option<Record>,
    ) -> Result<bool> {
        let Some(record) = record else { return Ok(false) };
        self.transition(bucket, Some(record), record).await
    }

    pub(super) async fn report_to(
        &self,
        to: ReplicasetId,
        bucket: BucketId,
        record: Record,
        patience: Duration,
    ) -> Result<Option<Record>> {
        let setup = self.member.setup();
        let unknown = || Error::blocked("its peer is not in the cluster; run `bucketry check`");
        let peer = setup.config.replicaset(to).ok_or_else(unknown)?;
        let (from, version) = (setup.replicaset, setup.config.version);
        let compare = Compare { bucket, from, to, record, version };
        self.member.neighbours.ask(peer, &compare, patience).await
    }

    /// Exchanges records with the peer, and says whether that settled the move.
    pub(super) async fn compare(
        self: &Arc<Self>,
        bucket: BucketId,
        own: Record,
        patience: Duration,
    ) -> Result<bool> {
        // Callers wait for the target, so it hears of a hand-over even if a standby has just failed.
        let flushed = match own.state {
            BucketState::Sent => self.await_flush(bucket).await,
            _ => Ok(()),
        };
        let theirs = self.report_to(own.peer, bucket, own, patience).await?;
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

    pub(crate) async fn compared(self: &Arc<Self>, compare: Compare) -> Result<Option<Record>> {
        let Compare { bucket, from, to, record: theirs, version } = compare;
        self.check_addressee(to)?;
        self.member.check_version(version)?;
        if theirs.state == BucketState::Receiving && version < self.member.setup().config.version {
            // The target waits until this side's own message brings it the config.
            return Ok(None);
        }
        let Some(own) = self.member.engine.record(bucket) else { return Ok(None) };
        let (reply, committed) = match rules::conclusion((to, own), (from, theirs)) {
            Some(next) => (next, self.conclude(bucket, own, next).await?),
            None if rules::conclusion((from, theirs), (to, own)).is_none() => return Ok(None),
            None => (own, self.confirm(bucket, Some(own)).await?),
        };
        if !committed {
            return Err(super::board::moving(bucket));
        }
        // On this reply the source deletes its rows, or the target takes the bucket.
        if [theirs.state, reply.state].contains(&BucketState::Sent) {
            self.await_flush(bucket).await?;
        }
        Ok(Some(reply))
    }

    async fn conclude(
        self: &Arc<Self>,
        bucket: BucketId,
        own: Record,
        next: Record,
    ) -> Result<bool> {
        let made = self.transition(bucket, Some(own), next).await?;
        self.moves.gate.stop_expecting(bucket);
        self.member.counters.buckets_received.add((made && next.is_owned()).into());
        Ok(made)
    }

    async fn clean_up(self: &Arc<Self>, bucket: BucketId, garbage: Record) -> Result<()> {
        let _turn = self.moves.janitor.cleanups.acquire().await;
        while rerun(|| self.remove_some_rows(bucket, garbage)).await? {
            self.member.counters.move_progress.add(1);
        }
        let gone =
            self.transition(bucket, Some(garbage), garbage.becoming(BucketState::Gone)).await?;
        self.member.counters.buckets_cleaned.add(gone.into());
        Ok(())
    }

    /// One transaction on the spaces of one engine. Returns false if there was nothing to remove.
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
        let event = TxnEvent {
            kind: BucketEventKind::DataGc,
            subject: &self.subject(bucket, &garbage),
            setup: self.member.setup(),
            engine,
            spaces: spaces.clone(),
            outgoing: None,
        };
        let mut txn = self.member.triggers.fire_in(txn, event).await?;
        txn.clear(&spaces).await?;
        txn.commit().await.map(|()| true)
    }
}
