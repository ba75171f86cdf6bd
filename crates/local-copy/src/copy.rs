//! Reads from a local copy.

use std::fmt;

use bucketry_core::value::decode_exact;
use bucketry_core::{BucketId, Error, ErrorKind, Result, value};
use bucketry_router::Router;
use bucketry_rpc::messages::BucketSet;
use bucketry_tasks::OwnedTasks;
use bucketry_tasks::join::stopped;
use bucketry_views::{SourceName, wait_for_serving};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::updater::{CopyStatus, ServedBuild};

/// Some or all buckets of a space or a view, kept up inside this process until it is dropped.
///
/// Reads are synchronous and never leave the process; on disk, they can wait for the disk. They
/// are a little behind the cluster, and go on while it cannot be reached. If the copy cannot be
/// kept up, as when its space is dropped or its transform fails, they fail and say why.
pub struct LocalCopy {
    pub(crate) router: Router,
    pub(crate) name: SourceName,
    pub(crate) buckets: Option<BucketSet>,
    pub(crate) published: watch::Receiver<CopyStatus>,
    pub(crate) requests: watch::Sender<u64>,
    pub(crate) _tasks: OwnedTasks,
}

impl LocalCopy {
    /// The row with this key; of a view, the first of them. A key in a bucket that the copy does
    /// not hold is `WrongBucket`.
    pub fn get<T: DeserializeOwned + 'static>(&self, key: impl Serialize) -> Result<Option<T>> {
        let mut found = None;
        self.read_key(&key, true, |row| decode_exact(row).map(|row| found = Some(row)))?;
        Ok(found)
    }

    /// The rows, in order, under a view's key, or under the first parts of a space's key, which
    /// must include its shard key.
    pub fn get_all<T: DeserializeOwned + 'static>(&self, key: impl Serialize) -> Result<Vec<T>> {
        let mut found = Vec::new();
        self.read_key(&key, false, |row| decode_exact(row).map(|row| found.push(row)))?;
        Ok(found)
    }

    /// All rows of a bucket, in order.
    pub fn bucket<T: DeserializeOwned + 'static>(&self, bucket: BucketId) -> Result<Vec<T>> {
        self.router.inner().config().check_bucket(bucket)?;
        let mut found = Vec::new();
        let keep = |row: &[u8]| decode_exact(row).map(|row| found.push(row));
        self.served(|served| {
            self.check(bucket).and_then(|()| served.store.read(bucket, &[], usize::MAX, keep))
        })?;
        Ok(found)
    }

    /// Returns once the copy reflects every earlier write. It has no time limit.
    pub async fn sync(&self) -> Result<()> {
        if let SourceName::View(view) = &self.name {
            wait_for_serving(&self.router, view).await?;
        }
        let mut request = 0;
        self.requests.send_modify(|last| {
            *last += 1;
            request = *last;
        });
        self.reach(request).await
    }

    pub(crate) async fn reach(&self, request: u64) -> Result<()> {
        let mut published = self.published.clone();
        // An error that was published before the request may have passed, so only a later one
        // counts. Request 1 is that of `subscribe`, which nothing precedes.
        let mut is_recent = request == 1;
        loop {
            match &*published.borrow_and_update() {
                CopyStatus { served: Some(Ok(_)), synced } if *synced >= request => return Ok(()),
                CopyStatus { served: Some(Err(error)), .. } if is_recent => {
                    return Err(error.clone());
                }
                _ => is_recent = true,
            }
            published.changed().await.map_err(|_| stopped())?;
        }
    }

    fn read_key(
        &self,
        key: &impl Serialize,
        one: bool,
        visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let key = value::encode(key)?;
        self.served(|served| {
            let (bucket, prefix) = served.source.locate(&key, one)?;
            self.check(bucket)?;
            served.store.read(bucket, &prefix, if one { 1 } else { usize::MAX }, visit)
        })
    }

    fn served(&self, read: impl FnOnce(&ServedBuild) -> Result<()>) -> Result<()> {
        // Cloned, so that a slow read does not hold the lock that the updater needs.
        let served = self.published.borrow().served.clone();
        let is_updated = self.published.has_changed().is_ok();
        match served {
            Some(Ok(served)) if is_updated => read(&served),
            Some(Err(error)) => Err(error.within("the local copy is not kept up")),
            _ => Err(stopped().within("the local copy is not kept up")),
        }
    }

    fn check(&self, bucket: BucketId) -> Result<()> {
        if self.buckets.as_ref().is_none_or(|buckets| buckets.contains(bucket)) {
            return Ok(());
        }
        let message = format!(
            "the local copy of {} does not hold bucket {bucket}; subscribe to it, or ask the router",
            self.name
        );
        Err(Error::of(ErrorKind::WrongBucket, message))
    }
}

impl fmt::Debug for LocalCopy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LocalCopy").field(&self.name).finish()
    }
}
