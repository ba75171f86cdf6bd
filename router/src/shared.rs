//! Writes to shared tables. The statements run once, on the caller's own connection to one database,
//! and a cluster transaction gives the rows that they have changed to the others.

use std::fmt;

use bucketry_admin::{ClusterTransaction, RunSql};
use bucketry_core::{Error, ErrorKind, Result, SHARED_BUCKET};
use bucketry_pg_client::{Sql, Transaction};
use bucketry_routing::Target;
use bucketry_rpc::messages::LockMode;
use tokio::time::{Instant, timeout, timeout_at};

use crate::sql::guard_script;
use crate::{Location, Route, Router};

/// A database gives this code for a change that could cascade to tenants' rows while moves go on.
const MUST_HOLD_MOVES: &str = "BK004";

/// A write to shared tables that is under way, for a driver of your own choice.
///
/// Connect to the [`location`](Self::location), run `BEGIN` and then the [`guard`](Self::guard), do
/// your work, and [`commit`](Self::commit). Other shared writes and migrations wait meanwhile, and
/// no bucket moves. Dropping it gives the write up; roll your own transaction back too.
pub struct SharedWrite {
    txn: ClusterTransaction,
    location: Location,
    guard: String,
}

impl SharedWrite {
    /// The database on which the statements run.
    pub fn location(&self) -> &Location {
        &self.location
    }

    /// The statements to run right after `BEGIN`, as a simple query.
    pub fn guard(&self) -> &str {
        &self.guard
    }

    /// Commits on every database or on none. It takes the place of `COMMIT`, which would fail.
    ///
    /// Roll back after an error. One that [is transient](Error::is_transient) means that nothing was
    /// committed.
    pub async fn commit(self, mut connection: impl RunSql) -> Result<()> {
        let decider = self.location.replicaset_id();
        match self.txn.copy_shared_rows(decider, &mut connection).await {
            Ok(has_changes) => self.txn.commit(decider, has_changes, &mut connection).await,
            Err(error) => Err(self.give_up(error).await),
        }
    }

    /// Unlike a drop, this returns only once the locks are free.
    pub(crate) async fn give_up(self, cause: Error) -> Error {
        self.txn.release().await.ok();
        cause
    }
}

impl fmt::Debug for SharedWrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedWrite").field("location", &self.location).finish_non_exhaustive()
    }
}

impl Route {
    /// Begins an attempt on the route of [`Router::route_shared`]. It waits for other shared writes,
    /// and for the moves that are under way.
    pub async fn begin_shared(&mut self) -> Result<SharedWrite> {
        self.begin_holding(true).await
    }

    /// An attempt that holds no moves waits for none, and is enough for most writes.
    pub(crate) async fn begin_holding(&mut self, holds_moves: bool) -> Result<SharedWrite> {
        let (router, deadline) = (self.router.clone(), self.deadline());
        loop {
            let begin = async {
                let txn = ClusterTransaction::begin(
                    &router.admin(),
                    "a shared write",
                    LockMode::Write,
                    deadline,
                )
                .await?;
                if holds_moves {
                    txn.hold_moves().await?;
                }
                Ok::<_, Error>(txn)
            };
            match begin.await {
                Ok(txn) => {
                    let guard = format!(
                        "{}; SELECT bucketry._begin_scope('shared', '{}'), pg_catalog.set_config('bucketry.holds', '{}', true)",
                        guard_script(&router.inner().config(), Some(SHARED_BUCKET)),
                        txn.id,
                        if holds_moves { "on" } else { "" },
                    );
                    return Ok(SharedWrite { txn, location: self.location().await?, guard });
                }
                Err(error) => self.retry_after(error).await?,
            }
        }
    }
}

pub(crate) fn must_hold_moves(error: &Error) -> bool {
    error.sql_state() == Some(MUST_HOLD_MOVES)
}

/// These methods need a cluster that runs on PostgreSQL.
impl Router {
    /// The route of a write to shared tables. Begin each attempt with [`Route::begin_shared`].
    pub fn route_shared(&self) -> Route {
        Route::new(self, Target::Owner(SHARED_BUCKET), String::new())
    }

    /// Runs `work` in one transaction that writes shared tables, as the role of
    /// [`with_postgres`](Self::with_postgres). It commits on every database or on none.
    ///
    /// The statements and your triggers run on one database, and the others get the rows that
    /// result. Foreign keys are checked, and cascade, on all. `work` can neither read nor write a
    /// sharded table, nor change the schema. It may run again, as with
    /// [`transaction`](Self::transaction).
    pub async fn shared_transaction<T, E, F>(&self, work: impl Fn(Sql) -> F) -> Result<T, E>
    where
        E: From<Error>,
        F: Future<Output = Result<T, E>>,
    {
        let (pools, mut route, mut holds_moves) = (self.pools()?, self.route_shared(), false);
        let (deadline, max_wait) = (route.deadline(), route.deadline() - Instant::now());
        loop {
            let write = route.begin_holding(holds_moves).await?;
            let run = async {
                let mut transaction = Transaction::new(pools.at(write.location())?.lease().await?);
                transaction.script(&format!("BEGIN; {}", write.guard())).await?;
                match work(transaction.sql()).await {
                    Ok(value) => transaction.revoke_handles().map(|()| Ok((transaction, value))),
                    Err(own) => transaction.rollback().await.map(|()| Err(own)),
                }
            };
            let late = || {
                Error::of(
                    ErrorKind::Timeout,
                    "the shared write passed its deadline and had no effect",
                )
            };
            let error = match timeout_at(deadline, run).await.unwrap_or_else(|_| Err(late())) {
                Ok(Ok((transaction, value))) => {
                    let transaction = &transaction;
                    let script = move |sql: String| async move {
                        let silent = |_| Error::unavailable("the database does not answer");
                        let row =
                            timeout(max_wait, transaction.script(&sql)).await.map_err(silent)??;
                        Ok(row.into_iter().next().flatten())
                    };
                    match write.commit(script).await {
                        Ok(()) => return Ok(value),
                        Err(error) => error,
                    }
                }
                Ok(Err(own)) => return Err(own),
                Err(error) => {
                    // The cluster's lock must not be held during the pause before the next try.
                    drop(write);
                    error
                }
            };
            holds_moves |= must_hold_moves(&error);
            route.retry_after(error).await?;
        }
    }
}
