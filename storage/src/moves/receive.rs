//! A move as its target answers it.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::Phase;
use bucketry_core::journal::Origin;
use bucketry_core::record::{BucketState, Record};
use bucketry_core::{Error, ErrorKind, ReplicasetId, Result};
use bucketry_engine::Access;
use bucketry_tasks::deadline_in;

use super::rules::{self, Reception};
use super::{Attempt, Begin, Expect, Greet, Side, Store};
use crate::BucketEventKind;
use crate::calls::rerun;
use crate::events::TxnEvent;
use crate::term::Term;

/// How long a hand-over keeps new holds waiting, while it waits for the old ones.
pub(super) const GATE_TURN: Duration = Duration::from_millis(100);
/// How long a message waits for what must come before it; then the source sends it again.
const TURN: Duration = Duration::from_secs(2);

impl Attempt {
    fn is_received_by(&self, record: &Record) -> bool {
        (record.state, record.generation, record.peer)
            == (BucketState::Receiving, self.generation, self.from)
    }

    fn over(&self) -> Error {
        let Self { bucket, generation, .. } = self;
        Error::blocked(format!(
            "the target is not receiving generation {generation} of bucket {bucket}"
        ))
    }
}

impl Term {
    pub(super) fn check_addressee(&self, to: ReplicasetId) -> Result<()> {
        if self.member.setup().replicaset == to {
            return Ok(());
        }
        let (address, name) = (&self.member.address, &self.member.name);
        Err(Error::blocked(format!(
            "another replicaset, {name}, answers at {address}; check the members"
        )))
    }

    pub(crate) async fn greeted(self: &Arc<Self>, greet: Greet) -> Result<()> {
        self.member.ready_setup()?;
        self.adopt(Some(greet.config)).await?;
        self.check_addressee(greet.to)?;
        let own = self.leader.shapes().await?;
        let differs = |(space, theirs)| {
            own.get(space).filter(|own| *own != theirs).map(|own| (space, theirs, own))
        };
        match greet.shapes.iter().find_map(differs) {
            None => Ok(()),
            Some((space, theirs, own)) => Err(Error::of(
                ErrorKind::SchemaMismatch,
                format!(
                    "the schema of {space:?} is ({theirs}) on the source and ({own}) on the target; make them alike"
                ),
            )),
        }
    }

    pub(crate) async fn begin_receiving(self: &Arc<Self>, begin: Begin) -> Result<()> {
        let Attempt { bucket, generation, from, to } = begin.attempt;
        self.check_addressee(to)?;
        self.member.triggers.check_backlog()?;
        let setup = self.member.setup();
        if setup.config.replicaset(to).is_none_or(|own| own.phase != Phase::Serving) {
            return Err(Error::blocked("the target is leaving the cluster"));
        }
        if bucket > setup.config.bucket_count {
            setup.config.check_bucket(bucket)?;
        }
        let new = Record::new(BucketState::Receiving, generation, from);
        let (receiving, until) = (Record { placed: begin.placed, ..new }, deadline_in(TURN));
        loop {
            let own = self.member.engine.record(bucket);
            match rules::reception(own, generation, from) {
                Reception::Start if self.transition(bucket, own, receiving).await? => return Ok(()),
                Reception::Started if self.confirm(bucket, own).await? => return Ok(()),
                Reception::Discard(garbage) => drop(self.transition(bucket, own, garbage).await?),
                Reception::Refuse => {
                    return Err(Error::blocked(format!(
                        "the target cannot take generation {generation} of bucket {bucket} over its record {own:?}; run `bucketry check`"
                    )));
                }
                Reception::Start | Reception::Started | Reception::Wait => {}
            }
            if !self.await_record(bucket, until, |now| now != own).await {
                let message =
                    format!("an earlier copy of bucket {bucket} is still being cleaned up");
                return Err(Error::of(ErrorKind::Busy, message));
            }
        }
    }

    pub(crate) async fn store(self: &Arc<Self>, store: Store) -> Result<()> {
        self.check_addressee(store.attempt.to)?;
        self.member.check_version(store.version)?;
        // A late chunk of a move that is over must not queue with the bucket's writers.
        let record = self.member.engine.record(store.attempt.bucket);
        if record.is_some_and(|record| record.generation > store.attempt.generation) {
            return Err(store.attempt.over());
        }
        let until = deadline_in(TURN);
        loop {
            let stored = self.changed.notified();
            if rerun(|| self.store_in_turn(&store)).await? {
                return Ok(());
            }
            let early = |_| Error::of(ErrorKind::Busy, "an earlier chunk is missing");
            tokio::time::timeout_at(until, stored).await.map_err(early)?;
        }
    }

    /// Returns false if an earlier chunk has yet to come.
    async fn store_in_turn(self: &Arc<Self>, store: &Store) -> Result<bool> {
        let Store { attempt, number, chunk, .. } = store;
        let mut txn = self.leader.begin(attempt.bucket, Access::Write(Origin::Move)).await?;
        let record = txn.record().filter(|record| attempt.is_received_by(record));
        let record = record.ok_or_else(|| attempt.over())?;
        if record.last_chunk + 1 < *number {
            return Ok(false);
        }
        if record.last_chunk >= *number {
            drop(txn);
            let unconfirmed = || Error::of(ErrorKind::Busy, "the chunk is not committed yet");
            let confirmed = self.confirm(attempt.bucket, Some(record)).await?;
            return confirmed.then_some(true).ok_or_else(unconfirmed);
        }
        let (setup, subject) = (self.member.setup(), self.subject(attempt.bucket, &record));
        let spaces: Vec<_> =
            chunk.spaces.iter().filter_map(|id| setup.space(*id).cloned()).collect();
        if !spaces.is_empty() {
            let (kind, engine) = (BucketEventKind::DataRecv, chunk.engine);
            let event = TxnEvent { kind, subject: &subject, setup, engine, spaces, outgoing: None };
            txn = self.member.triggers.fire_in(txn, event).await?;
        }
        txn.store(chunk.clone(), *number).await?;
        txn.commit().await?;
        self.changed.notify_waiters();
        Ok(true)
    }

    pub(crate) async fn expect_hand_over(&self, Expect(attempt): Expect) -> Result<bool> {
        self.check_addressee(attempt.to)?;
        let gate = &self.moves.gate;
        let Ok(pass) = tokio::time::timeout(GATE_TURN, gate.enter(Side::HandOver)).await else {
            return Ok(false);
        };
        let record = self.member.engine.record(attempt.bucket);
        record.filter(|record| attempt.is_received_by(record)).ok_or_else(|| attempt.over())?;
        gate.expect(attempt.bucket, pass);
        Ok(true)
    }
}
