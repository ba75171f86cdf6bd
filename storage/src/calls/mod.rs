//! Runs a procedure in one transaction on one bucket.
//!
//! [`CallRunner`] checks the caller's role, has the bucket's record admit a transaction, runs the
//! procedure in a [`Scope`] that checks rights, rows and keys, and commits. A transaction that
//! loses a conflict runs again. No reply leaves before all that the call read or wrote is
//! committed, and only `UnknownOutcome` leaves open whether the call had an effect.

mod abort;
mod builtins;
mod constraints;
mod deploy;
mod each;
mod procedures;
mod requests;
mod scope;
mod select;
mod send;
mod shortcut;
mod timing;
mod txn;
mod update;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use abort::Abort;
use bucketry_core::access::{Role, require};
use bucketry_core::journal::Origin;
use bucketry_core::{BucketId, CATALOG_BUCKET, Error, ErrorKind, Result, limits};
use bucketry_engine::{Access, EngineTxn};
use bucketry_rpc::call::{Call, Mode};
use bucketry_tasks::{Backoff, deadline_in};
pub(crate) use builtins::{Builtin, TRUE};
use bytes::Bytes;
pub(crate) use constraints::{check_unique, expired_rows, shown};
pub(crate) use deploy::{Deploys, ListProcedures};
pub use procedures::Handler;
pub(crate) use procedures::Procedures;
pub(crate) use requests::is_final;
pub(crate) use scope::{Rights, Scope};
pub(crate) use timing::SlowCalls;
use timing::{CallClock, CallPhase};
use tokio::time::{Instant, timeout_at};
pub use txn::{Txn, TxnSpace};

use self::requests::Request;
use self::scope::FollowUp;
use crate::member::{BucketOwners, Counters, LocalMember};
use crate::records::ADMISSION_WAIT;
use crate::schedule::Schedule;
use crate::shared::SharedCopies;
use crate::term::ServingTerm;

/// This applies to a caller that names no timeout.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// Leaves room for the frame around a result.
const RESULT_BYTES: usize = limits::FRAME_BYTES - (1 << 10);

/// The deadline is somewhat before the caller's own, so that it learns that the call had no effect.
fn deadline(timeout: Option<Duration>) -> Instant {
    let timeout = timeout.unwrap_or(DEFAULT_TIMEOUT);
    deadline_in(timeout - (timeout / 10).min(Duration::from_millis(200)))
}

fn names_no_leader(refusal: &Error) -> bool {
    refusal.kind() == ErrorKind::NotLeader && refusal.redirect().is_none()
}

pub(crate) struct CallRunner {
    pub member: LocalMember,
    pub serving: ServingTerm,
    pub procedures: Procedures,
    pub counters: Arc<Counters>,
    pub deploys: Deploys,
    pub owners: Arc<BucketOwners>,
    pub schedule: Arc<Schedule>,
    pub shared: Arc<SharedCopies>,
    pub request_lifetime: Duration,
    pub slow_calls: SlowCalls,
    /// Set once the spaces that the application declares have been created, or refused.
    pub has_declared: AtomicBool,
}

impl CallRunner {
    /// Runs a procedure and returns its encoded result.
    pub(crate) async fn run_call(&self, call: Call<'_>, role: Option<Role>) -> Result<Bytes> {
        // A stock router that is told of no leader may not come back, so its call waits for one.
        let mut wait_until = call.extras.timeout.is_none().then(|| deadline_in(ADMISSION_WAIT));
        let clock = CallClock::start(CallPhase::Waiting);
        let outcome = loop {
            let outcome = self.try_call(call, role, &clock).await;
            match wait_until.take() {
                Some(until) if outcome.as_ref().is_err_and(names_no_leader) => {
                    self.serving.next_leader(until).await;
                }
                _ => break outcome,
            }
        };
        self.record((call.bucket, call.mode, call.procedure), outcome.as_ref().err(), clock);
        outcome.map_err(|error| self.unless_behind(error, call.extras.version))
    }

    async fn try_call(
        &self,
        call: Call<'_>,
        role: Option<Role>,
        clock: &CallClock,
    ) -> Result<Bytes> {
        let role = role.map(|role| role.min(call.extras.role.unwrap_or(role)));
        let setup = self.member.ready_setup()?;
        let rights = match call.mode {
            Mode::Read => Rights::Read(require(role, Role::Read, "a read call")?),
            Mode::Write => Rights::Write(require(role, Role::Write, "a write call")?),
        };
        if call.bucket == CATALOG_BUCKET && call.mode == Mode::Read {
            require(role, Role::Admin, "bucket 0, the catalog,")?;
        } else {
            setup.config.check_bucket(call.bucket)?;
            setup.config.check_not_restoring()?;
        }
        let procedure = match self.procedures.find(call.procedure, &self.member.address) {
            Ok(procedure) => procedure,
            Err(missing) => {
                return Err(Box::pin(self.deploys.explain(call.procedure, missing)).await);
            }
        };
        let (deadline, engine) = (deadline(call.extras.timeout), self.member.default_kind());
        let run = |scope| async move {
            let (scope, result) = procedure.run(scope, engine, call.arguments).await;
            let fits = |result: Bytes| {
                limits::check_size("result", result.len(), RESULT_BYTES).map(|()| result)
            };
            (scope, result.and_then(fits))
        };
        match call.extras.request_id.filter(|_| call.mode == Mode::Write) {
            None => self.transact(&call, rights, deadline, clock, run).await,
            Some(id) => Box::pin(self.transact_once(id, &call, rights, deadline, clock, run)).await,
        }
    }

    /// Runs `work` in the call's transaction, and again while that loses conflicts.
    async fn transact<T, F: Future<Output = (Scope, Result<T>)>>(
        &self,
        call: &Call<'_>,
        rights: Rights,
        deadline: Instant,
        clock: &CallClock,
        work: impl Fn(Scope) -> F,
    ) -> Result<T> {
        let mut backoff = Backoff::from_millis(1, 50);
        loop {
            let attempt = async {
                let earlier = self.member.setup();
                let (txn, setup) = (self.open(call).await?, self.member.setup());
                // A snapshot from before an index was whole must not be read by that index.
                let is_outdated = call.mode == Mode::Read && !Arc::ptr_eq(&earlier, &setup);
                let scope = Scope::new(txn, setup, call.bucket, rights);
                if is_outdated {
                    return Ok((
                        scope,
                        Err(Error::of(ErrorKind::Busy, "the schema has just changed; try again")),
                    ));
                }
                clock.enter(CallPhase::Running);
                Ok::<_, Error>(work(scope).await)
            };
            let (scope, result) = timeout_at(deadline, attempt).await.map_err(|_| late(call))??;
            clock.enter(CallPhase::Committing);
            match self.finish(scope, result, deadline).await {
                Err(error) if is_conflict(&error) => {
                    clock.enter(CallPhase::Waiting);
                    if !backoff.pause_before(deadline).await {
                        return Err(error);
                    }
                }
                outcome if call.mode == Mode::Read => return outcome.map_err(Error::repeatable),
                outcome => return outcome,
            }
        }
    }

    /// Like [`transact`](Self::transact), unless a call with this request id has committed.
    async fn transact_once<F: Future<Output = (Scope, Result<Bytes>)>>(
        &self,
        id: &str,
        call: &Call<'_>,
        rights: Rights,
        deadline: Instant,
        clock: &CallClock,
        work: impl Fn(Scope) -> F,
    ) -> Result<Bytes> {
        let (request, work) = (&Request::new(id, call, self.request_lifetime)?, &work);
        let attempt = |failure: Option<Error>| {
            self.transact(call, rights, deadline, clock, move |mut scope| {
                let failure = failure.clone();
                async move {
                    let outcome = match (request.recall(&mut scope).await.transpose(), failure) {
                        (Some(earlier), _) => earlier,
                        (None, Some(failure)) => request.remember(&mut scope, Err(failure)).await,
                        (None, None) => {
                            let result;
                            (scope, result) = work(scope).await;
                            match result {
                                Ok(result) => request.remember(&mut scope, Ok(result)).await,
                                Err(error) => Err(error),
                            }
                        }
                    };
                    (scope, outcome)
                }
            })
        };
        match attempt(None).await.map_err(|error| self.unless_behind(error, call.extras.version)) {
            // An earlier send of this request may still arrive. Storing the failure keeps that one
            // from taking effect after the caller has heard of it.
            Err(error) if call.extras.is_repeat && is_final(&error) => attempt(Some(error)).await?,
            outcome => outcome?,
        }
    }

    /// Begins a transaction of the member's own. [`finish`](Self::finish) ends it.
    pub(crate) async fn begin(&self, bucket: BucketId, rights: Rights) -> Result<Scope> {
        self.member.ready_setup()?.config.check_not_restoring()?;
        let access = if matches!(rights, Rights::Write(_)) {
            Access::Write(Origin::User)
        } else {
            Access::Read
        };
        let txn = self.serving.records()?.admit(bucket, access).await?;
        Ok(Scope::new(txn, self.member.setup(), bucket, rights))
    }

    /// Commits on success and rolls back on failure, and sees to what must follow.
    pub(crate) async fn finish<T>(
        &self,
        scope: Scope,
        result: Result<T>,
        deadline: Instant,
    ) -> Result<T> {
        match scope.follow_up {
            None => end(scope.txn, result, deadline).await,
            Some(_) => Box::pin(self.finish_and_follow_up(scope, result, deadline)).await,
        }
    }

    async fn finish_and_follow_up<T>(
        &self,
        scope: Scope,
        mut result: Result<T>,
        deadline: Instant,
    ) -> Result<T> {
        let Scope { mut txn, setup, bucket, follow_up, .. } = scope;
        let FollowUp { jobs, shared, mut publishes, lacks } = *follow_up.unwrap_or_default();
        if let Some(spaces) = lacks {
            drop(txn);
            self.owners.create(spaces).await?;
            return Err(Error::of(
                ErrorKind::Busy,
                "a system space has just been created; try again",
            ));
        }
        if result.is_ok() && !shared.is_empty() {
            publishes = true;
            result = shared.log(&mut *txn, &setup.config).await.and(result);
        }
        let outcome = end(txn, result, deadline).await;
        match &outcome {
            Ok(_) => {
                jobs.into_iter().for_each(|(job, after)| self.schedule.add((bucket, job), after))
            }
            Err(error) if error.kind() == ErrorKind::UnknownOutcome => {
                self.schedule.note_unconfirmed(bucket)
            }
            Err(_) => {}
        }
        if publishes && outcome.is_ok() {
            self.shared.publish(deadline).await?;
        }
        outcome
    }

    async fn open(&self, call: &Call<'_>) -> Result<Box<dyn EngineTxn>> {
        let records = match self.serving.records() {
            Ok(records) => records,
            Err(_) if call.mode == Mode::Read && !call.extras.leader => {
                self.serving.check_not_rolled_back()?;
                let txn = self.member.engine.read_stale(call.bucket).await?;
                return self.member.check_owned(call.bucket, txn.record()).map(|()| txn);
            }
            Err(error) => return Err(error),
        };
        let access = match (call.mode, call.procedure) {
            (Mode::Read, "get") => Access::Lookup,
            (Mode::Read, _) => Access::Read,
            (Mode::Write, _) => Access::Write(Origin::User),
        };
        records.admit(call.bucket, access).await
    }

    /// Makes `NoSuchSpace` transient while this member may have yet to learn of the space.
    fn unless_behind(&self, error: Error, callers_version: u64) -> Error {
        let behind = || {
            self.member.setup().config.version < callers_version || !self.has_declared.load(Relaxed)
        };
        match error.kind() {
            ErrorKind::NoSuchSpace if behind() => error.as_kind(ErrorKind::Unavailable),
            _ => error,
        }
    }
}

/// Commits on success and rolls back on failure. Either way it waits for what was read to commit.
async fn end<T>(txn: Box<dyn EngineTxn>, result: Result<T>, deadline: Instant) -> Result<T> {
    let (ending, kind) = match result {
        Ok(_) => (txn.commit(), ErrorKind::UnknownOutcome),
        Err(_) => (txn.rollback(), ErrorKind::Timeout),
    };
    confirmed(ending, deadline, kind)
        .await
        .map_err(|error| if result.is_ok() { error } else { error.repeatable() })?;
    result
}

/// The caller's deadline is a little later, so a commit that just makes it is still reported.
async fn confirmed(
    ending: impl Future<Output = Result<()>>,
    deadline: Instant,
    kind: ErrorKind,
) -> Result<()> {
    let message = "the replicaset did not confirm the transaction in time; check its status";
    timeout_at(deadline + Duration::from_secs(1), ending)
        .await
        .map_err(|_| Error::of(kind, message))?
}

/// Whether a transaction lost a conflict and should run again.
pub(crate) fn is_conflict(error: &Error) -> bool {
    error.kind() == ErrorKind::Busy
}

/// Runs a transaction again while it loses conflicts, for a few seconds at most.
pub(crate) async fn rerun<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    let (mut backoff, deadline) = (Backoff::from_millis(1, 50), deadline_in(DEFAULT_TIMEOUT / 6));
    loop {
        match attempt().await {
            Err(error) if is_conflict(&error) && backoff.pause_before(deadline).await => {}
            outcome => return outcome,
        }
    }
}

fn late(call: &Call<'_>) -> Error {
    let Call { procedure, bucket, .. } = call;
    let message = format!(
        "{procedure} on bucket {bucket} passed its deadline and had no effect; try again, or allow more time"
    );
    Error::of(ErrorKind::Timeout, message)
}
