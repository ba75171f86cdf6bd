//! Transactions that go straight to the PostgreSQL database of a bucket's owner.
//!
//! No member is in between, so the database itself must keep the bucket from moving. Each
//! transaction begins by calling the guard, which holds the bucket until the transaction ends or
//! refuses if it is not there. A refusal is routed like a member's, and the work runs again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::{Config, PROVEN_IDENTITY};
use bucketry_core::space::ShardKey;
use bucketry_core::{BucketId, Error, ErrorKind, ReplicasetId, Result};
use bucketry_pg_client::{Database, Pool, Sql, Transaction};
use bucketry_routing::{ReplicasetHandle, Target};
use bucketry_rpc::call::Mode;
use bucketry_rpc::messages::{GetBucket, GetDatabase};
use bucketry_tasks::OwnedTasks;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use crate::Router;

/// A commit that just misses the deadline is still reported.
const COMMIT_GRACE: Duration = Duration::from_secs(1);

/// The application's own login, and a pool for each replicaset that it has been used at.
pub(crate) struct Pools {
    login: Database,
    size: usize,
    pools: Mutex<BTreeMap<ReplicasetId, Arc<Pool>>>,
    tasks: OwnedTasks,
}

impl Pools {
    async fn of(&self, owner: &ReplicasetHandle, deadline: Instant) -> Result<Arc<Pool>> {
        if let Some(pool) = self.pools.lock().get(&owner.id) {
            return Ok(pool.clone());
        }
        let location =
            owner.client.rpc(&GetDatabase {}, deadline).await.map_err(Error::repeatable)?;
        let location = location.ok_or_else(|| {
            Error::invalid("this cluster does not run on PostgreSQL; call a procedure instead")
        })?;
        let pool = Pool::new(self.login.at(&location)?, self.size, self.tasks.clone());
        Ok(self.pools.lock().entry(owner.id).or_insert(pool).clone())
    }

    /// Begins a transaction that keeps the bucket where it is.
    async fn begin(
        &self,
        config: &Config,
        owner: &ReplicasetHandle,
        bucket: BucketId,
        deadline: Instant,
    ) -> Result<Transaction> {
        let lease = self.of(owner, deadline).await?.lease().await.inspect_err(|error| {
            // The members may have been given other hosts.
            if error.kind() == ErrorKind::Unavailable {
                self.pools.lock().remove(&owner.id);
            }
        });
        let transaction = Transaction::new(lease?);
        match transaction.script(&guard_script(config, bucket)).await {
            Err(refusal) if refusal.sql_state() == Some("BK001") => {
                drop(transaction);
                // The member's refusal says where the bucket went.
                owner
                    .client
                    .rpc(&GetBucket { bucket }, deadline)
                    .await
                    .map_err(Error::repeatable)?;
                Err(refusal.as_kind(ErrorKind::Busy))
            }
            begun => begun.map(|_| transaction),
        }
    }
}

fn guard_script(config: &Config, bucket: BucketId) -> String {
    if config.format < PROVEN_IDENTITY {
        return format!("BEGIN; SELECT bucketry.guard({bucket})");
    }
    let cluster = config.cluster.replace(|c: char| !c.is_ascii_hexdigit(), "-");
    format!("BEGIN; SELECT bucketry._guard_in('{cluster}', {bucket})")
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
        let unset =
            || Error::invalid("the router has no database login; call `with_postgres` first");
        let pools = self.pools.as_deref().ok_or_else(unset)?;
        let (bucket, deadline, work) = (self.bucket_id(shard_key)?, self.deadline(), &work);
        self.check_reentry(Mode::Write, Some(bucket))?;
        let late =
            |kind, what| Error::of(kind, format!("the transaction on bucket {bucket} {what}"));
        let attempt = |owner: Arc<ReplicasetHandle>| async move {
            let run = async {
                let transaction =
                    pools.begin(&self.inner().config(), &owner, bucket, deadline).await?;
                match work(transaction.sql()).await {
                    Ok(value) => Ok::<_, Error>(Ok((transaction, value))),
                    Err(own) => transaction.rollback().await.map(|()| Err(own)),
                }
            };
            let no_effect = |_| late(ErrorKind::Timeout, "passed its deadline and had no effect");
            let (transaction, value) =
                match timeout_at(deadline, run).await.map_err(no_effect)?? {
                    Ok(done) => done,
                    Err(own) => return Ok(Err(own)),
                };
            let unknown = |_| late(ErrorKind::UnknownOutcome, "was not confirmed in time");
            let commit = timeout_at(deadline + COMMIT_GRACE, transaction.commit("", ""));
            commit.await.map_err(unknown)?.map(|()| Ok(value))
        };
        self.inner().route(Target::Owner(bucket), false, deadline, attempt).await?
    }
}
