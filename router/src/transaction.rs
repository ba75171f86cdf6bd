//! Transactions through Bucketry's own driver, which is one user of a [`Route`].

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::space::ShardKey;
use bucketry_core::{Error, ErrorKind, Result};
use bucketry_pg_client::{Database, Pool, Sql, Transaction};
use bucketry_tasks::OwnedTasks;
use tokio::time::{Instant, timeout_at};

use crate::{Location, PoolMap, Route, Router};

/// A commit that just misses the deadline is still reported.
const COMMIT_GRACE: Duration = Duration::from_secs(1);

/// The application's own login, and a pool for each database that it has been used at.
pub(crate) struct Pools {
    login: Database,
    size: usize,
    pools: PoolMap<Arc<Pool>>,
    tasks: OwnedTasks,
}

impl Pools {
    pub(crate) fn at(&self, location: &Location) -> Result<Arc<Pool>> {
        self.pools.get_or_open(location, || {
            Ok(Pool::for_calls(location.with_login(&self.login)?, self.size, self.tasks.clone()))
        })
    }
}

/// These methods need a cluster that runs on PostgreSQL.
impl Router {
    /// A clone that can run a [`transaction`](Self::transaction), as the database role in `login`.
    ///
    /// `login` is a PostgreSQL URL or `keyword=value` string, such as `user=app password=secret`.
    /// Its hosts and database are ignored: each replicaset's members name their own. `pool_size`
    /// bounds the connections to each, by default to 12.
    pub async fn with_postgres(&self, login: &str) -> Result<Self> {
        let login = Database::parse(login).await?;
        let (size, (pools, tasks)) = (login.number("pool_size", 12)? as usize, Default::default());
        let mut router = self.clone();
        router.pools = Some(Arc::new(Pools { login, size, pools, tasks }));
        Ok(router)
    }

    /// Runs `work` in one transaction on the database that holds the shard key's bucket, with no
    /// member in between. It commits if `work` returns `Ok`, and rolls back otherwise.
    ///
    /// The bucket stays where it is until the transaction ends. After a move, a lost conflict or a
    /// failover, `work` runs again, so it should have no effect outside the transaction. The
    /// database also holds other buckets' rows, so name the shard key in every statement.
    ///
    /// `E` may be your own error type or `anyhow::Error`. A lost conflict is retried whatever `work`
    /// made of its error.
    pub async fn transaction<K, T, E, F>(
        &self,
        shard_key: &K,
        work: impl Fn(Sql) -> F,
    ) -> Result<T, E>
    where
        K: ShardKey + ?Sized,
        E: From<Error>,
        F: Future<Output = Result<T, E>>,
    {
        let (began, route) = (Instant::now(), self.route(shard_key).await?);
        let outcome = self.run_sql(route, work).await;
        // The application's own error cannot be looked into.
        let failure = outcome.is_err().then(|| Error::of(ErrorKind::Aborted, ""));
        self.inner().latency.observe("(transaction)", failure.as_ref(), began.elapsed());
        outcome
    }

    /// Like [`transaction`](Self::transaction), for a tenant whose id the database generates.
    ///
    /// `work` runs on one of the databases, each of which is chosen by its share of the buckets. It
    /// first inserts the tenant's own row, which gets an id that belongs there, and may then write
    /// any of that tenant's rows.
    pub async fn create_tenant<T, E, F>(&self, work: impl Fn(Sql) -> F) -> Result<T, E>
    where
        E: From<Error>,
        F: Future<Output = Result<T, E>>,
    {
        let route = self.route_new_tenant()?;
        self.run_sql(route, work).await
    }

    pub(crate) fn pools(&self) -> Result<&Pools> {
        self.refuse_request_id("an SQL transaction")?;
        let unset =
            || Error::invalid("the router has no database login; call `with_postgres` first");
        self.pools.as_deref().ok_or_else(unset)
    }

    /// Runs `work` in one transaction at the end of a route, again and again as that allows.
    async fn run_sql<T, E, F>(&self, mut route: Route, work: impl Fn(Sql) -> F) -> Result<T, E>
    where
        E: From<Error>,
        F: Future<Output = Result<T, E>>,
    {
        let (pools, deadline) = (self.pools()?, route.deadline());
        let begin = &format!("BEGIN; {}", route.guard());
        loop {
            let location = route.location().await?;
            let late = |kind, what| {
                Error::of(kind, format!("the transaction on {} {what}", location.replicaset()))
            };
            let run = async {
                let transaction = Transaction::new(pools.at(&location)?.lease().await?);
                transaction.script(begin).await?;
                match work(transaction.sql()).await {
                    Ok(value) => Ok::<_, Error>(Ok((transaction, value))),
                    Err(own) => transaction.rollback().await.map(|()| Err(own)),
                }
            };
            let no_effect = |_| late(ErrorKind::Timeout, "passed its deadline and had no effect");
            let unknown = |_| late(ErrorKind::UnknownOutcome, "was not confirmed in time");
            let attempt = async {
                let (transaction, value) =
                    match timeout_at(deadline, run).await.map_err(no_effect)?? {
                        Ok(done) => done,
                        Err(own) => return Ok(Err(own)),
                    };
                let commit = timeout_at(deadline + COMMIT_GRACE, transaction.commit("", ""));
                commit.await.map_err(unknown)?.map(|()| Ok(value))
            };
            let error = match attempt.await {
                Ok(outcome) => return outcome,
                Err(error) => error,
            };
            route.retry_after(error).await?;
        }
    }
}
