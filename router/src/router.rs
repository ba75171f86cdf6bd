//! The handle that applications call through.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::access::Role;
use bucketry_core::msgpack::Write;
use bucketry_core::rows::Batch;
use bucketry_core::space::{ShardKey, encode_shard_key};
use bucketry_core::typed::{AsProcedure, AsSpace, Decodes, Encodes, Procedure};
use bucketry_core::{BucketId, Error, ErrorKind, Result, value};
use bucketry_routing::{DEFAULT_TIMEOUT, ReadFrom, strings};
use bucketry_rpc::call::{Call, Extras, Mode};
use bucketry_rpc::messages::Edit;
use bucketry_rpc::reentry;
use bucketry_rpc::wire::Dialer;
use bucketry_tasks::deadline_in;
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use tracing::Instrument;

use crate::builder::ConnectTarget;
use crate::map::MapCall;
use crate::{Admin, LogBuilder, RouterBuilder, Routing, SpaceHandle, VshardCluster};

/// Sends each call to the replicaset that owns its bucket, and follows moves and failovers.
///
/// Clones are cheap and share connections. A call is retried until its timeout, but only while it
/// is known not to have run: a write that got no answer fails with `UnknownOutcome`, unless it
/// has a [request id](Self::once). The outcome is also unknown if a write's future is dropped.
#[derive(Clone)]
pub struct Router {
    routing: Arc<Routing>,
    timeout: Duration,
    reads: ReadFrom,
    role: Option<Role>,
    request_id: Option<Arc<str>>,
    #[cfg(feature = "postgres")]
    pub(crate) pools: Option<Arc<crate::transaction::Pools>>,
    #[cfg(feature = "postgres")]
    pub(crate) locations: Arc<crate::location::Locations>,
}

impl Router {
    pub(crate) fn new(routing: Arc<Routing>, timeout: Duration) -> Self {
        Self {
            routing,
            timeout,
            reads: ReadFrom::Leader,
            role: None,
            request_id: None,
            #[cfg(feature = "postgres")]
            pools: None,
            #[cfg(feature = "postgres")]
            locations: Arc::default(),
        }
    }

    /// Connects as a guest, given the address of one member or more.
    pub async fn connect(addresses: impl IntoIterator<Item = impl Into<String>>) -> Result<Self> {
        Self::builder(addresses).connect().await
    }

    /// Connects with credentials, TLS or another timeout.
    pub fn builder(addresses: impl IntoIterator<Item = impl Into<String>>) -> RouterBuilder {
        RouterBuilder::new(ConnectTarget::Members(strings(addresses)))
    }

    /// Connects to Lua storages. Such a router offers [`bucket_id`](Self::bucket_id),
    /// [`call`](Self::call), [`call_ro`](Self::call_ro) and [`call_rw`](Self::call_rw).
    pub fn vshard(cluster: VshardCluster) -> RouterBuilder {
        RouterBuilder::new(ConnectTarget::Vshard(Box::new(cluster)))
    }

    #[doc(hidden)]
    pub async fn over(dialer: Dialer, addresses: Vec<String>) -> Result<Self> {
        Ok(Self::new(Routing::connect(dialer, &addresses, DEFAULT_TIMEOUT).await?, DEFAULT_TIMEOUT))
    }

    #[doc(hidden)]
    pub fn inner(&self) -> &Arc<Routing> {
        &self.routing
    }

    #[doc(hidden)]
    pub fn deadline(&self) -> Instant {
        deadline_in(self.timeout)
    }

    #[doc(hidden)]
    pub async fn edit(&self, edit: Edit) -> Result<()> {
        self.routing.edit(edit, self.deadline()).await.map(drop)
    }

    /// A clone whose calls have another timeout.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// A clone whose reads of one bucket go elsewhere. Cluster-wide calls always go to leaders.
    #[must_use]
    pub fn with_reads(&self, reads: ReadFrom) -> Self {
        Self { reads, ..self.clone() }
    }

    /// A clone for one write that takes effect once, however often it is sent with this id.
    ///
    /// The router sends it again by itself after a lost answer. For an hour, a repeat gets the
    /// first result, and another call with the same id on the same bucket is `InvalidInput`. A call
    /// that fails at its first attempt leaves its id free. Reads ignore the id.
    #[must_use]
    pub fn once(&self, request_id: impl fmt::Display) -> Self {
        Self { request_id: Some(request_id.to_string().into()), ..self.clone() }
    }

    /// A clone whose calls of one bucket have no more rights than `role`.
    #[doc(hidden)]
    pub fn lowered_to(&self, role: Role) -> Self {
        Self { role: Some(role), ..self.clone() }
    }

    /// The number of buckets.
    pub fn bucket_count(&self) -> u32 {
        self.routing.bucket_count()
    }

    /// The bucket of a shard key: one value, or a tuple of its fields' values.
    ///
    /// A `uuid::Uuid` counts as a `uuid`, and a `Vec<u8>` or `[u8; N]` as `bytes`.
    pub fn bucket_id<K: ShardKey + ?Sized>(&self, key: &K) -> Result<BucketId> {
        self.routing.bucket_of(&encode_shard_key(key)?)
    }

    /// Runs a procedure in one transaction on the bucket of a shard key.
    ///
    /// With a typed [`Procedure`], the compiler checks the arguments and the result. The call is a
    /// write, unless the procedure is [read-only](Procedure::read_only).
    pub async fn call<T, P>(
        &self,
        shard_key: &(impl ShardKey + ?Sized),
        procedure: P,
        arguments: impl Encodes<P::Arguments>,
    ) -> Result<T>
    where
        T: DeserializeOwned + 'static,
        P: AsProcedure<Output: Decodes<T>>,
    {
        let (bucket, mode) = (self.bucket_id(shard_key)?, mode_of(&procedure));
        self.call_in(mode, bucket, procedure.procedure_name(), arguments).await
    }

    /// Runs a procedure by its plain name, in one transaction on a bucket that is given by its
    /// number. `arguments` is a tuple, or `()`.
    pub async fn call_rw<T: DeserializeOwned + 'static>(
        &self,
        bucket: BucketId,
        procedure: &str,
        arguments: impl Serialize,
    ) -> Result<T> {
        self.call_in(Mode::Write, bucket, procedure, arguments).await
    }

    /// Like [`call_rw`](Self::call_rw) for a procedure that only reads, and so is safe to repeat.
    pub async fn call_ro<T: DeserializeOwned + 'static>(
        &self,
        bucket: BucketId,
        procedure: &str,
        arguments: impl Serialize,
    ) -> Result<T> {
        self.call_in(Mode::Read, bucket, procedure, arguments).await
    }

    /// Commits writes to rows of one bucket together, or not at all.
    pub async fn batch(&self, bucket: BucketId, batch: &Batch) -> Result<()> {
        let mut arguments = Vec::new();
        batch.write(arguments.array(1))?;
        self.call_encoded(bucket, Mode::Write, "batch", &arguments, self.deadline()).await.map(drop)
    }

    /// Runs a typed procedure on every bucket: as [`map_ro`](Self::map_ro) does if it is
    /// [read-only](Procedure::read_only), and otherwise as [`map_rw`](Self::map_rw) does.
    pub async fn map<A, T: DeserializeOwned + 'static>(
        &self,
        procedure: Procedure<A, T>,
        arguments: impl Encodes<A>,
    ) -> Result<BTreeMap<BucketId, T>> {
        self.map_in(mode_of(&procedure), procedure.name(), arguments).await
    }

    /// Runs a read-only procedure on every bucket, and returns the results by bucket.
    ///
    /// Each bucket answers exactly once, also while it moves, from a snapshot of its own. If a
    /// replicaset stays down, the error names the buckets that were not covered.
    pub async fn map_ro<T: DeserializeOwned + 'static>(
        &self,
        procedure: &str,
        arguments: impl Serialize,
    ) -> Result<BTreeMap<BucketId, T>> {
        self.map_in(Mode::Read, procedure, arguments).await
    }

    /// Runs a procedure on every bucket, in a transaction each, and never twice on one.
    ///
    /// A bucket that fails does not stop the others. If any may have committed, the error is
    /// `UnknownOutcome`. Its payload is a map of [`BucketRanges`](crate::BucketRanges):
    /// `done` committed, `not_done` did not, and `unknown` gave no answer.
    pub async fn map_rw<T: DeserializeOwned + 'static>(
        &self,
        procedure: &str,
        arguments: impl Serialize,
    ) -> Result<BTreeMap<BucketId, T>> {
        self.map_in(Mode::Write, procedure, arguments).await
    }

    /// The rows of a space, given as a [`SpaceName`](bucketry_core::typed::SpaceName) or as a plain
    /// name. Whether it exists is checked when the handle is used.
    pub fn space<S: AsSpace>(&self, space: S) -> SpaceHandle<S::Key, S::Row> {
        SpaceHandle::new(self.clone(), space.space_name().into())
    }

    /// Reads one replicaset's transactions as they were logged, move traffic included.
    pub fn log(&self, replicaset: impl Into<String>) -> LogBuilder {
        LogBuilder::new(self.clone(), replicaset.into())
    }

    /// Watches and changes the cluster.
    pub fn admin(&self) -> Admin {
        Admin::new(self.routing.clone(), self.timeout)
    }

    #[doc(hidden)]
    pub async fn call_encoded(
        &self,
        bucket: BucketId,
        mode: Mode,
        procedure: &str,
        arguments: &[u8],
        deadline: Instant,
    ) -> Result<Bytes> {
        self.check_reentry(mode, Some(bucket))?;
        let request_id = self.request_id.as_deref().filter(|_| mode == Mode::Write);
        let extras = Extras { role: self.role, request_id, ..Extras::default() };
        let (call, began) = (Call { bucket, mode, procedure, arguments, extras }, Instant::now());
        let outcome = match request_id {
            None => self.routing.call_at(call, self.reads, deadline).await,
            Some(_) => Box::pin(self.routing.call_once(call, deadline)).await,
        };
        self.routing.latency.observe(procedure, outcome.as_ref().err(), began.elapsed());
        outcome
    }

    async fn call_in<T: DeserializeOwned + 'static>(
        &self,
        mode: Mode,
        bucket: BucketId,
        procedure: &str,
        arguments: impl Serialize,
    ) -> Result<T> {
        let (arguments, deadline) = (value::encode_arguments(&arguments)?, self.deadline());
        decode_after(mode, &self.call_encoded(bucket, mode, procedure, &arguments, deadline).await?)
    }

    async fn map_in<T: DeserializeOwned + 'static>(
        &self,
        mode: Mode,
        procedure: &str,
        arguments: impl Serialize,
    ) -> Result<BTreeMap<BucketId, T>> {
        let (arguments, deadline) = (value::encode_arguments(&arguments)?.into(), self.deadline());
        self.check_reentry(mode, None)?;
        if mode == Mode::Write {
            self.refuse_request_id("a call on every bucket")?;
        }
        self.routing.require_native()?;
        let call = MapCall { routing: &self.routing, mode, procedure, arguments, deadline };
        let results = call.run().instrument(tracing::trace_span!("map", procedure)).await?;
        results.iter().map(|(bucket, result)| Ok((*bucket, decode_after(mode, result)?))).collect()
    }

    pub(crate) fn refuse_request_id(&self, what: &str) -> Result<()> {
        let refusal = || Error::invalid(format!("{what} takes no request id; leave out `once`"));
        self.request_id.as_ref().map_or(Ok(()), |_| Err(refusal()))
    }

    /// Refuses a write from inside a procedure to its own bucket. `None` stands for all buckets.
    pub(crate) fn check_reentry(&self, mode: Mode, bucket: Option<BucketId>) -> Result<()> {
        match mode {
            Mode::Read => Ok(()),
            Mode::Write => reentry::check_write(|| self.routing.config(), bucket),
        }
    }
}

/// After a write, the error is `UnknownOutcome`, since any other kind promises that nothing changed.
pub(crate) fn decode_after<T: DeserializeOwned + 'static>(mode: Mode, encoded: &[u8]) -> Result<T> {
    value::decode_exact(encoded).map_err(|error| match mode {
        Mode::Read => error,
        Mode::Write => error
            .as_kind(ErrorKind::UnknownOutcome)
            .within("the write committed, but its result is not of the type asked for"),
    })
}

fn mode_of(procedure: &impl AsProcedure) -> Mode {
    if procedure.is_read_only() { Mode::Read } else { Mode::Write }
}

impl fmt::Debug for Router {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Router")
            .field("cluster", &self.routing.config().cluster)
            .field("timeout", &self.timeout)
            .field("reads", &self.reads)
            .finish_non_exhaustive()
    }
}

/// This fails to compile if a future could not be spawned.
#[cfg(test)]
const _: fn(Router, crate::ClusterBuilder, RouterBuilder) = |router, cluster, builder| {
    fn spawnable(_: impl Future + Send + 'static) {}
    spawnable(async move {
        let (space, admin) = (router.space(""), router.admin());
        let _ = (cluster.init().await, builder.connect().await, router.log("").start().await);
        let _ = (router.call_ro::<()>(1, "", ()).await, router.map_rw::<()>("", ()).await);
        let _ = (space.get::<()>(1).await, space.count().await, space.page::<()>(None, 1).await);
        let _ = router.call(&1, Procedure::<(), ()>::new(""), ()).await;
        let _ = (admin.status().await, admin.check().await, admin.repair().await);
        let _ = (admin.add_member("", "").await, admin.remove_member("").await);
        let _ = (admin.promote_member("").await, admin.move_bucket(1, "").await);
        let _ = (admin.wait_balanced().await, admin.plan().await);
        let _ = (admin.add_replicaset("", [""]).await, crate::Cluster::init([("", [""])]).await);
    });
};
