//! Gets a request to the replicaset that owns its bucket.
//!
//! This crate is internal and may change in any release. Use the `bucketry` crate.

mod connect;
mod replicaset;
mod retry;
mod scout;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use bucketry_core::config::Config;
use bucketry_core::hash::{BucketHash, Hasher};
use bucketry_core::{BucketId, CATALOG_BUCKET, Error, ErrorKind, ReplicasetId, Result, limits};
use bucketry_rpc::call::{Call, Extras, Mode};
use bucketry_rpc::messages::{Edit, Rpc};
use bucketry_rpc::wire::Dialer;
use bucketry_tasks::OwnedTasks;
use bytes::Bytes;
pub use connect::retry_transient;
use parking_lot::Mutex;
pub use replicaset::{ReadFrom, ReplicasetHandle};
pub use retry::{Retry, Step, exhausted, member_timeout};
use scout::Scout;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tracing::Instrument;

/// How long connecting, and each call with all its retries, may take unless the user says otherwise.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const UNKNOWN: ReplicasetId = 0;

/// What all clones of a router share.
pub struct Routing {
    this: Weak<Self>,
    dialer: Dialer,
    timeout: Duration,
    /// Set for a cluster of Lua storages.
    vshard: Option<BucketHash>,
    topology: ArcSwap<Topology>,
    adopting: Mutex<()>,
    /// By bucket. Only a hint: the replicaset has the last word.
    owners: Box<[AtomicU32]>,
    hurry: watch::Sender<()>,
    learned: Notify,
    tasks: OwnedTasks,
}

#[derive(Default)]
struct Topology {
    config: Arc<Config>,
    shards: BTreeMap<ReplicasetId, Arc<ReplicasetHandle>>,
}

#[derive(Clone, Copy)]
pub enum Target {
    Owner(BucketId),
    Replicaset(ReplicasetId),
}

impl Routing {
    fn start(
        dialer: Dialer,
        config: Arc<Config>,
        vshard: Option<BucketHash>,
        timeout: Duration,
    ) -> Result<Arc<Self>> {
        if !(1..=limits::BUCKETS).contains(&config.bucket_count) {
            return Err(Error::invalid(format!(
                "a cluster cannot have {} buckets; use 1 to {}",
                config.bucket_count,
                limits::BUCKETS
            )));
        }
        let routing = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            dialer,
            timeout,
            vshard,
            topology: ArcSwap::default(),
            adopting: Mutex::new(()),
            owners: (0..=config.bucket_count).map(|_| AtomicU32::new(UNKNOWN)).collect(),
            hurry: watch::Sender::new(()),
            learned: Notify::new(),
            tasks: OwnedTasks::default(),
        });
        let adopting = routing.adopting.lock();
        routing.install(config);
        drop(adopting);
        Ok(routing)
    }

    /// The newest config seen so far.
    pub fn config(&self) -> Arc<Config> {
        self.topology.load().config.clone()
    }

    /// For requests to one particular member.
    pub fn dialer(&self) -> &Dialer {
        &self.dialer
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn version(&self) -> u64 {
        self.topology.load().config.version
    }

    pub fn bucket_count(&self) -> u32 {
        self.owners.len() as u32 - 1
    }

    /// The bucket of an encoded shard key.
    pub fn bucket_of(&self, key: &[u8]) -> Result<BucketId> {
        Ok(Hasher::of_key(self.vshard.unwrap_or_default(), key)?.bucket(self.bucket_count()))
    }

    pub fn check_bucket(&self, bucket: BucketId) -> Result<()> {
        self.topology.load().config.check_bucket(bucket)
    }

    pub fn require_native(&self) -> Result<()> {
        match self.vshard {
            None => Ok(()),
            Some(_) => Err(Error::invalid(
                "this needs a Bucketry cluster; on Lua storages, use call_ro and call_rw",
            )),
        }
    }

    /// Takes a config if it is newer, and returns the newest.
    pub fn adopt(&self, config: Arc<Config>) -> Arc<Config> {
        let _adopting = self.adopting.lock();
        let known = self.config();
        if config.cluster != known.cluster || config.version <= known.version {
            return known;
        }
        self.install(config.clone());
        config
    }

    fn install(&self, config: Arc<Config>) {
        let mut old = self.topology.load().shards.clone();
        let (mut shards, mut new) = (BTreeMap::new(), Vec::new());
        for replicaset in &config.replicasets {
            let shard = old.remove(&replicaset.id).unwrap_or_else(|| {
                let cluster = self.vshard.is_none().then_some(&*config.cluster);
                let shard =
                    ReplicasetHandle::new(&self.dialer, cluster, replicaset, self.tasks.child());
                let shard = Arc::new(shard);
                new.push(shard.clone());
                shard
            });
            shard.set_members(&self.dialer, &replicaset.members);
            shards.insert(replicaset.id, shard);
        }
        self.topology.store(Arc::new(Topology { config, shards }));
        old.values().for_each(|removed| removed.tasks.cancel());
        for shard in new {
            let (routing, native) = (self.this.clone(), self.vshard.is_none());
            let scout = Scout { routing, shard: shard.clone(), native };
            shard.tasks.spawn(scout.run(self.hurry.subscribe()));
        }
    }

    fn shards(&self) -> Vec<Arc<ReplicasetHandle>> {
        self.topology.load().shards.values().cloned().collect()
    }

    fn learn(&self, owner: ReplicasetId, buckets: &[BucketId]) {
        let slots = buckets.iter().filter_map(|bucket| self.owners.get(*bucket as usize));
        if slots.fold(false, |news, slot| news | (slot.swap(owner, Relaxed) != owner)) {
            self.learned.notify_waiters();
        }
    }

    pub fn known_owner(&self, bucket: BucketId) -> Option<Arc<ReplicasetHandle>> {
        let id = self.owners.get(bucket as usize)?.load(Relaxed);
        self.topology.load().shards.get(&id).cloned()
    }

    fn owner(&self, bucket: BucketId) -> Result<Arc<ReplicasetHandle>> {
        self.known_owner(bucket).ok_or_else(|| match self.check_bucket(bucket) {
            Err(error) if bucket != CATALOG_BUCKET => error,
            _ => self.unclaimed(),
        })
    }

    /// Why a bucket has no known owner.
    pub fn unclaimed(&self) -> Error {
        let troubled = self.shards().into_iter().find_map(|shard| {
            let trouble = shard.trouble.lock().clone()?;
            Some(format!("it may be on {}, which does not answer: {trouble}", shard.name))
        });
        let none = || "`bucketry check` tells whether it is lost".to_owned();
        Error::unavailable(format!("no owner is known; {}", troubled.unwrap_or_else(none)))
    }

    /// Notes what a refusal says about a bucket's owner. Returns whether it named a known one.
    pub fn reroute(&self, bucket: BucketId, from: ReplicasetId, error: &Error) -> bool {
        let slot = self.owners.get(bucket as usize);
        let (ErrorKind::WrongBucket, Some(slot)) = (error.kind(), slot) else { return false };
        let topology = self.topology.load();
        let named = topology.shards.values().find(|shard| Some(&*shard.name) == error.redirect());
        let to = named.map_or(UNKNOWN, |shard| shard.id);
        // If the slot has changed meanwhile, someone else has newer news.
        let _ = slot.compare_exchange(from, to, Relaxed, Relaxed);
        named.is_some()
    }

    /// Carries out a step's pause. A search ends early when an owner is found.
    pub async fn wait(&self, step: Step) {
        match step {
            Step::Pause(pause) => tokio::time::sleep(pause).await,
            Step::Search(pause) => {
                let learned = self.learned.notified();
                self.hurry.send_replace(());
                let _ = tokio::time::timeout(pause, learned).await;
            }
            Step::Follow | Step::Fail | Step::GiveUp => {}
        }
    }

    fn resolve(&self, target: Target) -> Result<Arc<ReplicasetHandle>> {
        match target {
            Target::Owner(bucket) => self.owner(bucket),
            Target::Replicaset(id) => {
                let topology = self.topology.load();
                let shard = topology.shards.get(&id).cloned();
                shard.ok_or_else(|| match topology.config.name_of(id) {
                    Some(name) => {
                        Error::of(ErrorKind::NotFound, format!("replicaset {name} was removed"))
                    }
                    None => Error::unavailable("no member has heard of it yet"),
                })
            }
        }
    }

    fn describe(&self, target: Target) -> String {
        let place = match (target, self.resolve(target)) {
            (Target::Replicaset(_), Ok(shard)) => return format!("replicaset {}", shard.name),
            (Target::Replicaset(id), Err(_)) => return format!("replicaset number {id}"),
            (_, owner) => owner.map(|shard| format!(" on {}", shard.name)).unwrap_or_default(),
        };
        match target {
            Target::Owner(bucket) if bucket != CATALOG_BUCKET => format!("bucket {bucket}{place}"),
            _ => format!("the catalog{place}"),
        }
    }

    /// Repeats `attempt` for as long as the retry policy allows.
    pub async fn route<T, F: Future<Output = Result<T>>>(
        &self,
        target: Target,
        repeatable: bool,
        deadline: Instant,
        attempt: impl Fn(Arc<ReplicasetHandle>) -> F,
    ) -> Result<T> {
        let mut retry = Retry::new(repeatable);
        let mut earlier = None;
        loop {
            let (from, error) = match self.resolve(target) {
                Ok(shard) => match (shard.id, attempt(shard).await) {
                    (_, Ok(reply)) => return Ok(reply),
                    (from, Err(error)) => (from, error),
                },
                Err(error) => (UNKNOWN, error),
            };
            let redirected = match target {
                Target::Owner(bucket) => self.reroute(bucket, from, &error),
                Target::Replicaset(_) => false,
            };
            let left = deadline.saturating_duration_since(Instant::now());
            let step = retry.after(&error, redirected, left);
            tracing::trace!(%error, ?step, "an attempt failed");
            match step {
                Step::Fail => return Err(error),
                Step::GiveUp => {
                    // An attempt that the deadline cut short says less than the one before it.
                    let last = earlier.filter(|_| left.is_zero()).unwrap_or(error);
                    let place = format!("gave up on {}", self.describe(target));
                    return Err(exhausted(last).within(place));
                }
                _ => Box::pin(self.wait(step)).await,
            }
            let was_refused = from != UNKNOWN && error.kind() != ErrorKind::WrongBucket;
            earlier = was_refused.then_some(error);
        }
    }

    async fn rpc<R: Rpc>(&self, target: Target, request: &R, by: Instant) -> Result<R::Reply> {
        self.require_native()?;
        let attempt =
            |shard: Arc<ReplicasetHandle>| async move { shard.client.rpc(request, by).await };
        self.route(target, R::REPEATABLE, by, attempt).await
    }

    /// Sends a request to the leader that owns a bucket; for bucket 0, to the coordinator.
    pub async fn to_owner<R: Rpc>(
        &self,
        bucket: BucketId,
        request: &R,
        deadline: Instant,
    ) -> Result<R::Reply> {
        self.rpc(Target::Owner(bucket), request, deadline).await
    }

    /// Sends a request to a replicaset's leader. `NotFound` if it has been removed.
    pub async fn to_replicaset<R: Rpc>(
        &self,
        id: ReplicasetId,
        request: &R,
        deadline: Instant,
    ) -> Result<R::Reply> {
        self.rpc(Target::Replicaset(id), request, deadline).await
    }

    /// Changes the catalog, and returns a config that has the change.
    pub async fn edit(&self, edit: Edit, deadline: Instant) -> Result<Arc<Config>> {
        Ok(self.adopt(self.to_owner(CATALOG_BUCKET, &edit, deadline).await?))
    }

    /// Calls a procedure and returns its encoded result. The timeout and version in `extras` are
    /// filled in here.
    pub async fn call_at(
        &self,
        call: Call<'_>,
        reads: ReadFrom,
        deadline: Instant,
    ) -> Result<Bytes> {
        if !(1..=self.bucket_count()).contains(&call.bucket) {
            self.check_bucket(call.bucket)?;
        }
        let (call, read) = (&call, call.mode == Mode::Read);
        let leader = !read || reads == ReadFrom::Leader;
        let attempt = |shard: Arc<ReplicasetHandle>| async move {
            let left = deadline.saturating_duration_since(Instant::now());
            let (timeout, version) = (Some(member_timeout(left)), self.version());
            let extras = Extras { timeout, version, leader, role: call.extras.role };
            let mut encoded = Vec::with_capacity(call.procedure.len() + call.arguments.len() + 80);
            Call { extras, ..*call }.write(&mut encoded);
            match leader {
                true => shard.call(&encoded, read, deadline).await,
                false => Box::pin(shard.read_from(reads, &encoded, deadline)).await,
            }
        };
        let span = tracing::trace_span!("call", bucket = call.bucket, procedure = call.procedure);
        self.route(Target::Owner(call.bucket), read, deadline, attempt).instrument(span).await
    }
}

impl fmt::Debug for Routing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Routing").field("cluster", &self.config().cluster).finish_non_exhaustive()
    }
}

/// Collects the addresses or names that a user gave.
pub fn strings(items: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    items.into_iter().map(Into::into).collect()
}
