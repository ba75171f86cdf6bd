//! What any PostgreSQL driver needs to run a tenant's transaction on the right database.
//!
//! No member is in between, so the database itself must keep the bucket from moving. Each
//! transaction begins by calling the guard, which holds the bucket until the transaction ends or
//! refuses if it is not there. A refusal is routed like a member's, and the work runs again.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::access::random;
use bucketry_core::config::{Config, PROVEN_IDENTITY};
use bucketry_core::space::{ShardKey, encode_shard_key};
use bucketry_core::{BucketId, CATALOG_BUCKET, Error, ErrorKind, ReplicasetId, Result};
use bucketry_pg_client::error_of_state;
use bucketry_routing::{Attempts, ReplicasetHandle, Target};
use bucketry_rpc::call::Mode;
use bucketry_rpc::messages::{GetBucket, GetSetup};
use bucketry_tasks::deadline_in;
use tokio::time::Instant;

use crate::{Location, Router, tenant};

/// A member that is down must not use up the time that the database needs to come back.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(1);

/// The way of one transaction to its tenant's database, for a driver of your own choice.
///
/// Connect to the [`location`](Self::location), run `BEGIN` and then the [`guard`](Self::guard).
/// If any of that or of your own work fails, roll back and ask whether to [`retry`](Self::retry).
/// A route ends at the router's timeout, so make one for each transaction.
pub struct Route {
    pub(crate) router: Router,
    target: Target,
    guard: String,
    attempts: Attempts,
    deadline: Instant,
    /// The replicaset at which the current attempt runs.
    owner: Option<Arc<ReplicasetHandle>>,
    /// Where the bucket was, and in which generation, when a member last said that it had not left.
    confirmed: Option<(Location, u64)>,
}

impl Route {
    pub(crate) fn new(router: &Router, target: Target, guard: String) -> Self {
        let (router, deadline) = (router.clone(), router.deadline());
        let attempts = Attempts::new(target, false, deadline);
        Self { router, target, guard, attempts, deadline, owner: None, confirmed: None }
    }

    /// The database to try next. While no owner is known, as in the middle of a move, this waits.
    pub async fn location(&mut self) -> Result<Location> {
        loop {
            self.owner = None;
            let found = async {
                let owner = self.owner.insert(self.router.inner().resolve(self.target)?);
                self.router.locations.of(owner, self.deadline).await
            };
            match found.await {
                Ok(location) => return Ok(location),
                Err(error) => self.wait_after(error).await?,
            }
        }
    }

    /// The statements to run right after `BEGIN`, as a simple query. They keep the tenant on that
    /// database until the transaction ends, and fail if it is not there.
    pub fn guard(&self) -> &str {
        &self.guard
    }

    /// Returns `Ok` once another try is worth it: after a move, a lost conflict or a failover.
    /// Otherwise, or when the time is up, it returns an error that quotes `cause`.
    ///
    /// `sql_state` is the server's code, or `None` if the connection broke or could not be made.
    /// Roll back first. Never ask after a `COMMIT` whose connection broke, since that transaction
    /// may have committed.
    pub async fn retry(&mut self, sql_state: Option<&str>, cause: &str) -> Result<()> {
        let lost = || Error::unavailable(cause);
        self.retry_after(sql_state.map_or_else(lost, |state| error_of_state(state, cause))).await
    }

    /// Like [`retry`](Self::retry), for an error that has a kind already.
    #[doc(hidden)]
    pub async fn retry_after(&mut self, mut error: Error) -> Result<()> {
        if let Some(owner) = self.owner.clone() {
            let is_elsewhere = error.sql_state() == Some("BK001");
            if is_elsewhere {
                error = self.explain(&owner, error).await;
            }
            let is_lost = matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::NotLeader);
            if is_lost || is_elsewhere && error.kind() == ErrorKind::Busy {
                // The members may have been given other hosts. If none answers, the old ones stay.
                let soon = self.deadline.min(deadline_in(REFRESH_TIMEOUT));
                self.router.locations.refresh(&owner, soon).await.ok();
            }
        }
        self.wait_after(error).await
    }

    /// The time at which the route ends.
    #[doc(hidden)]
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    async fn wait_after(&mut self, error: Error) -> Result<()> {
        let from = self.owner.take().map(|owner| owner.id);
        self.attempts.failed(self.router.inner(), from, error).await
    }

    /// Asks a member about a bucket that its database has refused, since it knows where that went.
    async fn explain(&mut self, owner: &ReplicasetHandle, refusal: Error) -> Error {
        let Target::Owner(bucket) = self.target else { return refusal };
        let here = async {
            let (_, record) = owner.client.rpc(&GetBucket { bucket }, self.deadline).await?;
            let location = self.router.locations.of(owner, self.deadline).await?;
            Ok::<_, Error>((location, record.generation))
        };
        match here.await {
            Err(error) => error.repeatable(),
            // The bucket was here throughout the attempt, so the refusal was of another one.
            Ok(here) if self.confirmed.as_ref() == Some(&here) => refusal,
            Ok(here) => {
                self.confirmed = Some(here);
                refusal.as_kind(ErrorKind::Busy)
            }
        }
    }
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Route").field("guard", &self.guard).finish_non_exhaustive()
    }
}

/// Without a bucket, the transaction's first write names one.
pub(crate) fn guard_script(config: &Config, bucket: Option<BucketId>) -> String {
    tenant_guard_script(config, bucket, None)
}

fn tenant_guard_script(config: &Config, bucket: Option<BucketId>, key: Option<&[u8]>) -> String {
    let bucket = bucket.map_or("NULL".into(), |bucket| bucket.to_string());
    if config.format < PROVEN_IDENTITY {
        return format!("SELECT bucketry.guard({bucket})");
    }
    let cluster = config.cluster.replace(|c: char| !c.is_ascii_hexdigit(), "-");
    let tenant = key.and_then(tenant::arguments).unwrap_or_else(|| "NULL, NULL".into());
    format!("SELECT bucketry._guard_in('{cluster}', {bucket}, {tenant})")
}

/// These methods need a cluster that runs on PostgreSQL.
impl Router {
    /// The route of one transaction of a tenant.
    ///
    /// A key of a type that no attached table has is refused, since `"42"` and `42` have different
    /// buckets.
    pub async fn route<K: ShardKey + ?Sized>(&self, shard_key: &K) -> Result<Route> {
        self.route_encoded(&encode_shard_key(shard_key)?).await
    }

    /// Like [`route`](Self::route), for a tenant's id as text, which is read as the shard key's type.
    pub async fn route_text(&self, tenant: &str) -> Result<Route> {
        let key = match tenant::parse(&self.inner().config(), tenant) {
            Ok(Some(key)) => key,
            _ => match tenant::parse(&*self.newest_config().await, tenant)? {
                Some(key) => key,
                // No table is attached, so any bucket will do.
                None => encode_shard_key(tenant)?,
            },
        };
        self.route_encoded(&key).await
    }

    /// The bucket of a tenant whose id is given as text, if a table is attached that tells its type.
    #[doc(hidden)]
    pub fn bucket_of_text(&self, tenant: &str) -> Result<Option<BucketId>> {
        let key = tenant::parse(&self.inner().config(), tenant)?;
        key.map(|key| self.inner().bucket_of(&key)).transpose()
    }

    /// The route of a transaction that creates a tenant whose id the database generates, as
    /// [`create_tenant`](Self::create_tenant) describes.
    pub fn route_new_tenant(&self) -> Result<Route> {
        let config = self.inner().config();
        config.require_format(PROVEN_IDENTITY, "creating a tenant")?;
        let bucket = u32::from_be_bytes(random()?) % config.bucket_count + 1;
        let guard = format!("{}, bucketry._check_owned({bucket})", guard_script(&config, None));
        Ok(Route::new(self, Target::Owner(bucket), guard))
    }

    /// The route to one replicaset's database. Its guard is empty.
    #[doc(hidden)]
    pub fn route_to(&self, replicaset: ReplicasetId) -> Route {
        Route::new(self, Target::Replicaset(replicaset), String::new())
    }

    async fn route_encoded(&self, key: &[u8]) -> Result<Route> {
        self.refuse_request_id("an SQL transaction")?;
        let bucket = self.inner().bucket_of(key)?;
        self.check_reentry(Mode::Write, Some(bucket))?;
        let mut config = self.inner().config();
        if tenant::check(&config, key).is_err() {
            config = self.newest_config().await;
            tenant::check(&config, key)?;
        }
        self.inner().note_transaction(bucket);
        let guard = tenant_guard_script(&config, Some(bucket), Some(key));
        Ok(Route::new(self, Target::Owner(bucket), guard))
    }

    /// A table may have been attached since the router last looked.
    async fn newest_config(&self) -> Arc<Config> {
        let routing = self.inner();
        let request = GetSetup { known: routing.version(), wait_ms: 0 };
        match routing.to_owner(CATALOG_BUCKET, &request, deadline_in(REFRESH_TIMEOUT)).await {
            Ok(Some(setup)) => routing.adopt(setup.config.clone()),
            _ => routing.config(),
        }
    }
}
