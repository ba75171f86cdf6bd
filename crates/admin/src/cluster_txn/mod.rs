//! The cluster transaction: the one way to write or read all PostgreSQL databases together.
//!
//! It takes the cluster lock on each database, in the order of their ids, so two never deadlock.
//! Where tenants' rows matter, it then holds moves, so that each bucket is whole on one database.
//! To commit, every database but one prepares. That one, the decider, commits last and in one step,
//! and its outcome is the transaction's. The members finish the others by it, with or without the
//! caller.

mod output;
mod session;

use std::time::Duration;

use bucketry_core::config::PROVEN_IDENTITY;
use bucketry_core::{CATALOG_BUCKET, Error, ErrorKind, ReplicasetId, Result};
use bucketry_rpc::messages::{GetDecision, LockMode, SessionReply, SessionStep, Settle};
use bucketry_tasks::{Backoff, deadline_in};
use futures::future::{join_all, try_join_all};
use tokio::time::Instant;

pub use self::output::Output;
pub use self::session::Session;
pub(crate) use self::session::unexpected;
use crate::Admin;

/// An outcome is asked for at least this long, also past the deadline.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(5);
const REFRESH_TIMEOUT: Duration = Duration::from_secs(1);

/// Your own connection, on which Bucketry finishes a shared write. A closure that takes the SQL and
/// returns a future is one.
pub trait RunSql: Send {
    /// Sends the text as a simple query, and returns the first column of its last row, if any.
    fn run(&mut self, sql: String) -> impl Future<Output = Result<Option<String>>> + Send;
}

impl<R, F> RunSql for R
where
    R: FnMut(String) -> F + Send,
    F: Future<Output = Result<Option<String>>> + Send,
{
    fn run(&mut self, sql: String) -> impl Future<Output = Result<Option<String>>> + Send {
        self(sql)
    }
}

/// Dropping it aborts it, unless its decider has committed.
pub struct ClusterTransaction {
    admin: Admin,
    deadline: Instant,
    /// The decider's transaction records this.
    pub id: String,
    /// There is one for each replicaset, in the order of their ids.
    pub sessions: Vec<Session>,
}

impl ClusterTransaction {
    /// Here and in every later step, a transient error means that nothing has been committed.
    pub async fn begin(
        admin: &Admin,
        purpose: &str,
        mode: LockMode,
        deadline: Instant,
    ) -> Result<Self> {
        let mut config = admin.routing.config();
        if config.format < PROVEN_IDENTITY {
            config = admin.latest_config().await?;
            config.require_format(PROVEN_IDENTITY, purpose)?;
        }
        let ids = Vec::from_iter(config.serving().map(|replicaset| replicaset.id));
        let begin = async {
            let open = |id: &ReplicasetId| Session::open(admin, *id, purpose, deadline);
            let sessions = try_join_all(Vec::from_iter(ids.iter().map(open))).await?;
            for session in &sessions {
                session.step(SessionStep::Lock(mode, ids.clone())).await?;
            }
            Ok::<_, Error>(sessions)
        };
        let sessions = match begin.await {
            Ok(sessions) => sessions,
            Err(error) => {
                let latest = admin.routing.refresh(deadline_in(REFRESH_TIMEOUT)).await;
                let is_outdated = latest.is_ok_and(|it| it.version != config.version);
                return Err(if is_outdated {
                    error.as_kind(ErrorKind::Unavailable)
                } else {
                    error
                });
            }
        };
        Ok(Self { admin: admin.clone(), deadline, id: session::random_id()?, sessions })
    }

    pub(crate) async fn on_each(&self, step: SessionStep) -> Result<Vec<SessionReply>> {
        try_join_all(Vec::from_iter(self.sessions.iter().map(|it| it.step(step.clone())))).await
    }

    pub(crate) fn session_of(&self, replicaset: ReplicasetId) -> Result<&Session> {
        let found = self.sessions.iter().find(|session| session.replicaset() == replicaset);
        found.ok_or_else(|| Error::unavailable("the cluster's replicasets have changed; try again"))
    }

    /// Keeps every bucket whole on one database until the transaction ends. All databases stop
    /// sending before any refuses arrivals, or a move and this transaction would wait for each other.
    pub async fn hold_moves(&self) -> Result<()> {
        self.on_each(SessionStep::StopMoves).await?;
        self.on_each(SessionStep::AwaitMoves).await?;
        let mut held = 0;
        for reply in self.on_each(SessionStep::HoldBuckets).await? {
            let SessionReply::Buckets(count) = reply else { return Err(unexpected()) };
            held += u64::from(count);
        }
        match u64::from(self.admin.routing.bucket_count()) {
            all if all == held => Ok(()),
            all => Err(Error::blocked(format!(
                "the databases own {held} buckets of {all}; run `bucketry check`"
            ))),
        }
    }

    /// Ends a transaction that has only read. It fails if any lock was lost meanwhile.
    pub async fn release(&self) -> Result<()> {
        join_all(Vec::from_iter(self.sessions.iter().map(Session::close)))
            .await
            .into_iter()
            .collect()
    }

    /// Gives the others the shared rows that the decider's transaction has changed, on
    /// `connection`. Says whether there were any.
    pub async fn copy_shared_rows(
        &self,
        decider: ReplicasetId,
        connection: &mut impl RunSql,
    ) -> Result<bool> {
        self.session_of(decider)?;
        let first = "SET CONSTRAINTS ALL IMMEDIATE; SELECT bucketry._check_scope(); SELECT bucketry._take_changes(true)";
        let mut next = connection.run(first.into()).await.map_err(Error::repeatable)?;
        let has_changes = next.is_some();
        while let Some(page) = next {
            self.on_others(decider, SessionStep::Receive(page)).await?;
            next = connection
                .run("SELECT bucketry._take_changes(false)".into())
                .await
                .map_err(Error::repeatable)?;
        }
        if has_changes {
            self.on_others(decider, SessionStep::Apply).await?;
        }
        Ok(has_changes)
    }

    fn others(&self, decider: ReplicasetId) -> Vec<&Session> {
        Vec::from_iter(self.sessions.iter().filter(|session| session.replicaset() != decider))
    }

    async fn on_others(&self, decider: ReplicasetId, step: SessionStep) -> Result<()> {
        let steps =
            Vec::from_iter(self.others(decider).into_iter().map(|it| it.step(step.clone())));
        join_all(steps).await.into_iter().try_for_each(|reply| reply.map(drop))
    }

    /// Commits the decider's transaction, on `connection`, and the others if they have written.
    pub async fn commit(
        &self,
        decider: ReplicasetId,
        have_others_written: bool,
        connection: &mut impl RunSql,
    ) -> Result<()> {
        let mut prepared = Ok(());
        if have_others_written {
            prepared = self
                .on_others(decider, SessionStep::Prepare { id: self.id.clone(), decider })
                .await;
        }
        let end =
            if prepared.is_ok() { "SELECT bucketry._end_scope(); COMMIT" } else { "ROLLBACK" };
        let ended = connection.run(end.into()).await;
        self.release().await.ok();
        let outcome = match (prepared, ended) {
            (Err(error), _) => Err(error),
            (Ok(()), Ok(_)) => Ok(()),
            (Ok(()), Err(error)) => self.outcome_after(decider, error).await,
        };
        if have_others_written {
            // A member that misses this finishes by itself.
            let others = Vec::from_iter(self.others(decider).into_iter().map(Session::replicaset));
            self.settle(&others, deadline_in(SETTLE_TIMEOUT)).await.ok();
        }
        outcome
    }

    /// A `COMMIT` whose reply is lost may still have happened, and the decider's database knows.
    async fn outcome_after(&self, decider: ReplicasetId, error: Error) -> Result<()> {
        let deadline = self.deadline.max(deadline_in(SETTLE_TIMEOUT));
        let (get, mut backoff) =
            (GetDecision { id: self.id.clone() }, Backoff::from_millis(10, 200));
        loop {
            match self.admin.routing.to_replicaset(decider, &get, deadline).await {
                Ok(Some(true)) => return Ok(()),
                Ok(Some(false)) => return Err(error.repeatable()),
                _ if backoff.pause_before(deadline).await => {}
                _ => {
                    let unknown = error.within("it is committed on every database or on none");
                    return Err(unknown.as_kind(ErrorKind::UnknownOutcome));
                }
            }
        }
    }

    async fn settle(&self, replicasets: &[ReplicasetId], by: Instant) -> Result<()> {
        let settle = |id: &ReplicasetId| self.admin.routing.to_replicaset(*id, &Settle {}, by);
        join_all(Vec::from_iter(replicasets.iter().map(settle))).await.into_iter().collect()
    }

    /// Returns once the catalog has followed a migration, and every database has its guards.
    pub(crate) async fn await_spaces(&self) -> Result<()> {
        let by = self.admin.deadline().max(deadline_in(SETTLE_TIMEOUT));
        self.admin.routing.to_owner(CATALOG_BUCKET, &Settle {}, by).await?;
        self.settle(&Vec::from_iter(self.sessions.iter().map(Session::replicaset)), by).await?;
        self.admin.routing.refresh(by).await.map(drop)
    }
}

/// Decides whether a cluster transaction that has failed runs again.
pub struct Retries {
    pub deadline: Instant,
    backoff: Backoff,
}

impl Retries {
    pub fn until(deadline: Instant) -> Self {
        Self { deadline, backoff: Backoff::from_millis(20, 1000) }
    }

    /// Returns when the next attempt is due, or with the final error.
    pub async fn after(&mut self, error: Error) -> Result<()> {
        if !error.is_transient() {
            return Err(error);
        }
        match self.backoff.pause_before(self.deadline).await {
            true => Ok(()),
            false => Err(error.within("gave up, and nothing was changed")),
        }
    }
}
