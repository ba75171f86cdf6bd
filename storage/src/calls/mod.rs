//! A call's way: admission, the procedure in its transaction, and the commit.

mod abort;
mod builtins;
mod each;
mod procedures;
mod scope;
mod select;
mod txn;
mod update;

use std::time::Duration;

pub use abort::Abort;
pub(crate) use abort::panic_text;
use bucketry_core::access::{Role, require};
use bucketry_core::journal::Origin;
use bucketry_core::record::{BucketState, Record};
use bucketry_core::{BucketId, CATALOG_BUCKET, Error, ErrorKind, LOCAL_BUCKET, Result, limits};
use bucketry_engine::Access;
use bucketry_rpc::call::{Call, Mode};
use bucketry_tasks::{Backoff, deadline_in};
pub(crate) use builtins::Builtin;
use bytes::Bytes;
pub use procedures::Handler;
pub(crate) use procedures::Procedures;
pub(crate) use scope::{Rights, Scope};
use tokio::time::{Instant, timeout_at};
pub use txn::Txn;

use crate::member::Member;
use crate::term::Term;

/// For a caller that names no timeout.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a call waits for a bucket that is about to become active, or for a leader. A stock
/// router gives up after 500 ms, and must hear before then that the call did not run.
const PARKING: Duration = Duration::from_millis(250);
/// Leaves room for the frame around a result.
const RESULT_BYTES: usize = limits::FRAME_BYTES - (1 << 10);

/// Somewhat before the caller's own, so that it learns that the call had no effect.
pub(crate) fn deadline(timeout: Option<Duration>) -> Instant {
    let timeout = timeout.unwrap_or(DEFAULT_TIMEOUT);
    deadline_in(timeout - (timeout / 10).min(Duration::from_millis(200)))
}

fn names_no_leader(refusal: &Error) -> bool {
    refusal.kind() == ErrorKind::NotLeader && refusal.redirect().is_none()
}

impl Member {
    /// Runs a procedure and returns its encoded result.
    pub(crate) async fn run_call(&self, call: Call<'_>, role: Option<Role>) -> Result<Bytes> {
        // A stock router that is told of no leader may not come back, so its call waits for one.
        let mut parked_until = call.extras.timeout.is_none().then(|| deadline_in(PARKING));
        let outcome = loop {
            let outcome = self.try_call(call, role).await;
            match parked_until.take() {
                Some(until) if outcome.as_ref().is_err_and(names_no_leader) => {
                    self.next_leader(until).await;
                }
                _ => break outcome,
            }
        };
        self.counters.count_call(call.mode, outcome.as_ref().err());
        outcome.map_err(|error| self.unless_behind(error, call.extras.version))
    }

    async fn try_call(&self, call: Call<'_>, role: Option<Role>) -> Result<Bytes> {
        let role = role.map(|role| role.min(call.extras.role.unwrap_or(role)));
        let setup = self.ready_setup()?;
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
        let procedure = self.procedures.find(call.procedure, &self.address)?;
        let deadline = deadline(call.extras.timeout);
        let mut backoff = Backoff::from_millis(1, 50);
        loop {
            let attempt = async {
                let txn = self.open(&call).await?;
                let scope = Scope::new(txn, self.setup(), call.bucket, rights);
                Ok::<_, Error>(procedure.run(scope, self.default_kind(), call.arguments).await)
            };
            let (scope, result) =
                timeout_at(deadline, attempt).await.map_err(|_| late(&call))??;
            let result = result.and_then(|result| {
                limits::check_size("result", result.len(), RESULT_BYTES).map(|()| result)
            });
            match finish(scope, result, deadline).await {
                Err(error) if is_conflict(&error) && backoff.pause_before(deadline).await => {}
                outcome if call.mode == Mode::Read => return outcome.map_err(Error::repeatable),
                outcome => return outcome,
            }
        }
    }

    async fn open(&self, call: &Call<'_>) -> Result<Box<dyn bucketry_engine::Txn>> {
        let term = match self.term() {
            Ok(term) => term,
            Err(_) if call.mode == Mode::Read && !call.extras.leader => {
                self.check_not_rolled_back()?;
                let txn = self.engine.read_stale(call.bucket).await?;
                return self.check_owned(call.bucket, txn.record()).map(|()| txn);
            }
            Err(error) => return Err(error),
        };
        let access =
            if call.mode == Mode::Read { Access::Read } else { Access::Write(Origin::User) };
        term.admit(call.bucket, access).await
    }

    /// Says where to go instead, unless the record lets this replicaset serve the bucket.
    pub(crate) fn check_owned(&self, bucket: BucketId, record: Option<Record>) -> Result<()> {
        use BucketState::*;
        let (state, peer) = match record.map(|record| (record.state, record.peer)) {
            Some((Active | Sending, _)) => return Ok(()),
            Some((Receiving, _)) => {
                let message = format!("bucket {bucket} is on its way to {}; try again", self.name);
                return Err(Error::unavailable(message));
            }
            Some((Sent | Garbage | Gone, peer)) => ("has left", peer),
            Some((Stale, _)) => ("is a stale copy on", 0),
            _ => ("is not on", 0),
        };
        let destination = self.setup().config.replicaset(peer).map(|peer| peer.name.clone());
        let message = format!("bucket {bucket} {state} replicaset {}", self.name);
        Err(Error::of(ErrorKind::WrongBucket, message).redirected(destination))
    }

    /// A space that the caller knows of, and this member does not yet, is worth another try.
    pub(crate) fn unless_behind(&self, error: Error, callers_version: u64) -> Error {
        let behind = || self.setup().config.version < callers_version || self.is_declaring();
        match error.kind() {
            ErrorKind::NoSuchSpace if behind() => error.as_kind(ErrorKind::Unavailable),
            _ => error,
        }
    }
}

impl Term {
    /// Begins a transaction whose own view of the record says that the bucket is served here.
    pub(crate) async fn admit(
        &self,
        bucket: BucketId,
        access: Access,
    ) -> Result<Box<dyn bucketry_engine::Txn>> {
        let mut parked_until = None;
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
            let until = *parked_until.get_or_insert_with(|| deadline_in(PARKING));
            if !arriving(record) || !self.await_record(bucket, until, |now| !arriving(now)).await {
                return Err(refusal);
            }
        }
    }
}

/// Commits on success and rolls back on failure. Either way nothing uncommitted is told.
async fn finish(scope: Scope, result: Result<Bytes>, deadline: Instant) -> Result<Bytes> {
    let txn = scope.into_txn();
    let (ending, kind) = match result {
        Ok(_) => (txn.commit(), ErrorKind::UnknownOutcome),
        Err(_) => (txn.rollback(), ErrorKind::Timeout),
    };
    // The caller's deadline is a little later; a commit that just makes it is still reported.
    let unconfirmed = |_| {
        let message = "the replicaset did not confirm the transaction in time; check its status";
        Error::of(kind, message)
    };
    let ended = timeout_at(deadline + Duration::from_secs(1), ending).await.map_err(unconfirmed)?;
    ended.map_err(|error| if result.is_ok() { error } else { error.repeatable() })?;
    result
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
