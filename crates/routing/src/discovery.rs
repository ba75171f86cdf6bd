//! Keeps what a router knows of one replicaset current: its leader, its config and its buckets.
//!
//! Each replicaset has a discovery task of its own, so one that is down holds up no other. Calls
//! never do discovery themselves: they wake the tasks, and one round serves any number of calls. An
//! idle task checks only the leader and the config; one that was woken lists the buckets too.

use std::sync::{Arc, Weak};
use std::time::Duration;

use bucketry_core::config::Config;
use bucketry_core::msgpack::Write;
use bucketry_core::{BucketId, CATALOG_BUCKET, ErrorKind, Result, value};
use bucketry_rpc::call::read_result;
use bucketry_rpc::messages::GetSetup;
use bucketry_tasks::{Backoff, deadline_in};
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::{ReplicasetHandle, Routing};

const IDLE_ROUND: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const BACKOFF: Backoff = Backoff::from_millis(2, 200);
/// A task that was idle for this long starts its back-off anew.
const BACKOFF_RESET: Duration = Duration::from_millis(250);
const PAGE_BUCKETS: u32 = 50_000;

pub(crate) struct DiscoveryTask {
    pub(crate) routing: Weak<Routing>,
    pub(crate) handle: Arc<ReplicasetHandle>,
    /// This is false for a Lua storage, which has no catalog.
    pub(crate) native: bool,
}

impl DiscoveryTask {
    pub(crate) async fn run(self, mut wake_discovery: watch::Receiver<()>) {
        let (mut backoff, mut list_buckets) = (BACKOFF, true);
        loop {
            wake_discovery.mark_unchanged();
            let error = self.round(list_buckets).await.err();
            let is_list_owed = list_buckets && error.is_some();
            *self.handle.discovery_error.lock() = error;
            backoff.pause().await;
            let idle_since = Instant::now();
            list_buckets = match timeout(IDLE_ROUND, wake_discovery.changed()).await {
                Ok(Ok(())) => true,
                Ok(Err(_)) => return,
                Err(_) => is_list_owed,
            };
            if idle_since.elapsed() >= BACKOFF_RESET {
                backoff = BACKOFF;
            }
        }
    }

    async fn round(&self, list_buckets: bool) -> Result<()> {
        // Without a leader, any member can still say what the replicaset holds.
        let _ = self.handle.client.find_leader(deadline_in(CALL_TIMEOUT)).await;
        if self.native {
            let known = self.routing.upgrade().map_or(0, |routing| routing.config().version);
            let newer = newer_config(&self.handle, known, deadline_in(CALL_TIMEOUT)).await?;
            if let (Some(config), Some(routing)) = (newer, self.routing.upgrade()) {
                routing.adopt(config);
            }
        }
        if list_buckets {
            futures::try_join!(self.find_catalog(), self.find_buckets())?;
        }
        Ok(())
    }

    async fn find_catalog(&self) -> Result<()> {
        if !self.native {
            return Ok(());
        }
        let arguments = value::encode(&[CATALOG_BUCKET])?;
        let deadline = deadline_in(CALL_TIMEOUT);
        let read = |reply: bytes::Bytes| match read_result(&reply) {
            Err(error) if error.kind() == ErrorKind::WrongBucket => Ok(false),
            stat => stat.map(|_| true),
        };
        let function = "vshard.storage.bucket_stat";
        if self.handle.client.call_leader(function, &arguments, true, deadline, read).await? {
            self.learn(&[CATALOG_BUCKET]);
        }
        Ok(())
    }

    async fn find_buckets(&self) -> Result<()> {
        let mut next = Some(1);
        while let Some(from) = next {
            let page = discover(&self.handle, from, deadline_in(CALL_TIMEOUT)).await?;
            self.learn(&page.buckets);
            next = page.next_from.filter(|next| *next > from);
        }
        Ok(())
    }

    fn learn(&self, buckets: &[BucketId]) {
        if let Some(routing) = self.routing.upgrade() {
            routing.learn(self.handle.id, buckets);
        }
    }
}

#[derive(Deserialize)]
pub(crate) struct DiscoveredBuckets {
    pub(crate) buckets: Vec<BucketId>,
    next_from: Option<BucketId>,
}

pub(crate) async fn discover(
    handle: &ReplicasetHandle,
    from: BucketId,
    by: Instant,
) -> Result<DiscoveredBuckets> {
    let mut arguments = Vec::new();
    arguments.array(1).map(2).str("from").int(from).str("limit").int(PAGE_BUCKETS);
    let read = |reply: bytes::Bytes| value::decode(read_result(&reply)?);
    handle.client.call_leader("vshard.storage.buckets_discovery", &arguments, true, by, read).await
}

pub(crate) async fn newer_config(
    handle: &ReplicasetHandle,
    known: u64,
    deadline: Instant,
) -> Result<Option<Arc<Config>>> {
    let setup = handle.client.rpc(&GetSetup { known, wait_ms: 0 }, deadline).await?;
    Ok(setup.map(|setup| setup.config.clone()))
}
