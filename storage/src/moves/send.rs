//! A move as its source runs it, from top to bottom.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::{Phase, Replicaset};
use bucketry_core::record::{BucketState, Record};
use bucketry_core::{BucketId, Error, ErrorKind, ReplicasetId, Result};
use bucketry_rpc::messages::Rpc;
use bucketry_tasks::{Backoff, deadline_in};
use tokio::time::{Instant, timeout};
use tracing::Instrument;

use super::board::{Running, moving};
use super::copy::Copy;
use super::courtesy::Step;
use super::janitor::UNFLUSHED;
use super::receive::GATE_TURN;
use super::{Attempt, Begin, Expect, Greet, Pass, Side, rules};
use crate::BucketEventKind;
use crate::events::Detail;
use crate::term::Term;

/// How long a move bears a target that does not answer, as during an election.
pub(super) const PATIENCE: Duration = Duration::from_secs(15);
/// How long one attempt to freeze waits for the transactions under way.
const FREEZE_WAIT: Duration = Duration::from_secs(1);
/// How long writers can be kept waiting for a target, before the move is aborted.
const FROZEN_LIMIT: Duration = Duration::from_secs(3);
/// How long a hand-over waits for long transactions and holds.
const HAND_OVER_LIMIT: Duration = Duration::from_secs(600);

/// How long one wait for standbys lasts. A bucket freezes only if the source's are this prompt.
pub(super) const STANDBY_WAIT: Duration = Duration::from_secs(1);
/// How long a move waits for standbys that are behind, while its bucket takes calls.
const STANDBY_LIMIT: Duration = Duration::from_secs(20);

/// A target that has been greeted.
pub(super) struct Route {
    pub term: Arc<Term>,
    pub target: Replicaset,
    /// Goes into the record of each bucket that arrives.
    pub placed: u64,
}

impl Route {
    pub(super) async fn open(term: Arc<Term>, to: ReplicasetId, placed: u64) -> Result<Self> {
        let config = term.member.setup().config.clone();
        let target = config.replicaset(to).filter(|target| target.phase == Phase::Serving).cloned();
        let unready = || Error::unavailable("the target is joining or leaving; try again");
        let route = Self { target: target.ok_or_else(unready)?, term, placed };
        let greet = Greet { config, to, shapes: route.term.leader.shapes().await? };
        route.term.member.neighbours.ask(&route.target, &greet, PATIENCE / 5).await?;
        Ok(route)
    }

    pub(super) async fn ask<R: Rpc>(&self, request: &R) -> Result<R::Reply> {
        // The members may have changed since the greeting.
        let setup = self.term.member.setup();
        let target = setup.config.replicaset(self.target.id).unwrap_or(&self.target);
        self.term.member.neighbours.ask(target, request, PATIENCE).await
    }

    /// Returns once the bucket is active at the target.
    pub(super) async fn send(self: Arc<Self>, bucket: BucketId) -> Result<()> {
        let Term { member, moves, .. } = &*self.term;
        member.triggers.check_backlog()?;
        let ticket = moves.board.enter(bucket, self.target.id)?;
        member.state.courtesy.give_way(Step::Start).await;
        let active = member.engine.record(bucket);
        member.check_owned(bucket, active)?;
        let active = active.filter(|record| record.state == BucketState::Active);
        let active = active.ok_or_else(|| moving(bucket))?;
        if active.pinned {
            return Err(Error::blocked(format!("bucket {bucket} is pinned; unpin it first")));
        }
        let sending = rules::sending(active, self.target.id);
        let (from, to) = (member.setup().replicaset, self.target.id);
        let attempt = Attempt { bucket, generation: sending.generation, from, to };
        let this = Move { route: self.clone(), running: ticket.running.clone(), attempt, sending };
        let span = tracing::info_span!("move", bucket, sending.generation, to = self.target.name);
        this.run(active).instrument(span).await
    }
}

#[derive(Clone)]
pub(super) struct Move {
    pub route: Arc<Route>,
    pub running: Arc<Running>,
    pub attempt: Attempt,
    pub sending: Record,
}

impl Move {
    async fn run(&self, active: Record) -> Result<()> {
        let (term, bucket) = (&self.route.term, self.attempt.bucket);
        let subject = term.subject(bucket, &self.sending);
        let prepared =
            term.member.triggers.fire(BucketEventKind::SendPrepare, &subject, Detail::None);
        prepared.await.map_err(|veto| self.setback(veto, true))?;
        self.await_prompt_standbys().await.map_err(|error| self.setback(error, false))?;
        if !term.transition(bucket, Some(active), self.sending).await? {
            return Err(moving(bucket));
        }
        let sent = match self.hand_over().await {
            Ok(sent) => sent,
            Err(error) => {
                self.abort().await;
                return Err(self.setback(error, false));
            }
        };
        term.member.counters.buckets_sent.add(1);
        term.member.counters.move_progress.add(1);
        term.moves.board.succeeded(bucket, self.attempt.to);
        self.activate(sent).await
    }

    /// Copies the bucket and commits `sent`.
    async fn hand_over(&self) -> Result<Record> {
        let (term, bucket) = (&self.route.term, self.attempt.bucket);
        let cancelled = || Error::blocked("an operator cancelled the move");
        let copied = self.running.cancel.run_until_cancelled(self.copy_until_frozen()).await;
        let (last_chunk, _pass) = copied.ok_or_else(cancelled)??;
        let sent = Record { last_chunk, ..self.sending.becoming(BucketState::Sent) };
        let made = term.transition(bucket, Some(self.sending), sent).await?;
        made.then_some(sent).ok_or_else(|| Error::unavailable("the record changed under the move"))
    }

    /// Ends with the bucket frozen and the target's acknowledgement of the last chunk's number.
    async fn copy_until_frozen(&self) -> Result<(u64, Pass)> {
        self.route.ask(&Begin { attempt: self.attempt, placed: self.route.placed }).await?;
        let mut copy = Copy::start(self.clone()).await?;
        self.running.set_phase("copying");
        copy.send_stored_rows().await?;

        let (deadline, mut backoff) = (deadline_in(HAND_OVER_LIMIT), Backoff::from_millis(10, 100));
        let pass = loop {
            self.running.set_phase("catching_up");
            copy.catch_up().await?;
            if self.await_prompt_standbys().await? {
                copy.catch_up().await?;
            }
            self.running.set_phase("handing_over");
            match self.try_freeze(&mut copy).await {
                Err(delay) if delay.kind() == ErrorKind::Timeout => {
                    self.running.held_up(&delay);
                    if !backoff.pause_before(deadline).await {
                        return Err(delay);
                    }
                }
                frozen => break frozen?,
            }
        };
        let slow = |_| Error::unavailable("the target was too slow with the last changes");
        Ok((timeout(FROZEN_LIMIT, copy.send_rest()).await.map_err(slow)??, pass))
    }

    /// A standby that missed the hand-over would own the bucket too once promoted, and callers
    /// must not wait for one. So the move waits here. Says whether it was held up.
    async fn await_prompt_standbys(&self) -> Result<bool> {
        let (deadline, mut was_held_up) = (deadline_in(STANDBY_LIMIT), false);
        loop {
            match self.route.term.leader.await_standbys(None, STANDBY_WAIT).await {
                Err(delay) if delay.kind() == ErrorKind::Timeout => {
                    self.running.held_up(&delay);
                    if Instant::now() >= deadline || self.running.cancel.is_cancelled() {
                        return Err(delay);
                    }
                    was_held_up = true;
                }
                outcome => return outcome.map(|()| was_held_up),
            }
        }
    }

    /// Waits for holds on both sides first, and gives way to those that it does not outlast.
    async fn try_freeze(&self, copy: &mut Copy) -> Result<Pass> {
        let held = || Error::of(ErrorKind::Timeout, "a cluster-wide call holds the buckets");
        let entering = self.route.term.moves.gate.enter(Side::HandOver);
        let pass = timeout(GATE_TURN, entering).await.map_err(|_| held())?;
        if !self.route.ask(&Expect(self.attempt)).await? {
            return Err(held());
        }
        copy.outgoing.freeze(deadline_in(FREEZE_WAIT)).await.map(|()| pass)
    }

    /// If this fails, the janitor finishes the move.
    async fn activate(&self, sent: Record) -> Result<()> {
        let (term, bucket) = (&self.route.term, self.attempt.bucket);
        match term.compare(bucket, sent, PATIENCE).await {
            Ok(true) => Ok(()),
            Err(error) if error.code() == Some(UNFLUSHED) => Ok(()),
            outcome => {
                let cause = outcome.err().map(|error| format!(" ({error})")).unwrap_or_default();
                Err(Error::unavailable(format!(
                    "bucket {bucket} is handed over, and the target has yet to confirm it{cause}"
                )))
            }
        }
    }

    /// Ends the freeze, unless `sent` was committed after all. If this fails, the janitor aborts.
    async fn abort(&self) {
        let (term, bucket) = (self.route.term.clone(), self.attempt.bucket);
        let active = rules::aborted(self.sending);
        if let Ok(true) = term.transition(bucket, Some(self.sending), active).await {
            term.member.counters.moves_aborted.add(1);
            let (to, tasks) = (self.attempt.to, term.tasks.clone());
            tasks.spawn(async move { term.report_to(to, bucket, active, PATIENCE / 5).await });
        }
    }

    fn setback(&self, error: Error, vetoed: bool) -> Error {
        if error.kind() == ErrorKind::NotLeader && self.route.term.member.term().is_err() {
            return error;
        }
        tracing::warn!(%error, "the bucket stays");
        self.route.term.moves.board.failed(&self.running, &error, vetoed);
        let (bucket, target) = (self.attempt.bucket, &self.route.target.name);
        Error::blocked(format!("bucket {bucket} was not moved to {target}: {error}"))
    }
}
