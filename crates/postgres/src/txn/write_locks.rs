//! Runs a bucket's writers one at a time, since PostgreSQL would only make them start over.

use std::sync::Arc;

use bucketry_core::{BucketId, LOCAL_BUCKET};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{OwnedMutexGuard, OwnedRwLockReadGuard, RwLock, RwLockWriteGuard};

#[derive(Default)]
pub struct WriteLocks {
    /// The key is the bucket, and whether the writer is a move.
    buckets: Mutex<FxHashMap<(BucketId, bool), BucketMutex>>,
    open: Arc<RwLock<()>>,
}

type BucketMutex = Arc<tokio::sync::Mutex<()>>;
pub type WriteGuard = (Option<OwnedMutexGuard<()>>, OwnedRwLockReadGuard<()>);

impl WriteLocks {
    pub async fn take(&self, bucket: BucketId, mover: bool) -> WriteGuard {
        let lock = self.buckets.lock().entry((bucket, mover)).or_default().clone();
        let alone =
            if mover && bucket == LOCAL_BUCKET { None } else { Some(lock.lock_owned().await) };
        (alone, self.open.clone().read_owned().await)
    }

    /// Waits for the writers under way, and keeps others out.
    pub async fn close(&self) -> RwLockWriteGuard<'_, ()> {
        self.open.write().await
    }
}
