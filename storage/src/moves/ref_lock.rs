//! Keeps hand-overs apart from vshard's refs, during which a replicaset's buckets must not change.
//!
//! Any number of hand-overs or any number of refs may have the lock, but never both. Waiters get it
//! in the order in which they came, so neither side starves.

use std::collections::BTreeMap;
use std::time::Duration;

use bucketry_core::BucketId;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

/// How long a target keeps the lock for a hand-over that does not come.
const EXPECT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(crate) enum Side {
    HandOver,
    Ref,
}

#[derive(Default)]
pub(crate) struct RefLock {
    queue: tokio::sync::Mutex<()>,
    holders: watch::Sender<[usize; 2]>,
    expected: Mutex<BTreeMap<BucketId, (Instant, RefLockGuard)>>,
}

pub(crate) struct RefLockGuard(watch::Sender<[usize; 2]>, Side);

impl Drop for RefLockGuard {
    fn drop(&mut self) {
        self.0.send_modify(|holders| holders[self.1 as usize] -= 1);
    }
}

impl RefLock {
    /// Those who come later wait behind this one, so the caller bounds the wait.
    pub(crate) async fn acquire(&self, side: Side) -> RefLockGuard {
        let _first = self.queue.lock().await;
        let mut holders = self.holders.subscribe();
        holders.wait_for(|holders| holders[1 - side as usize] == 0).await.ok();
        self.holders.send_modify(|holders| holders[side as usize] += 1);
        RefLockGuard(self.holders.clone(), side)
    }

    /// Keeps a target's guard until the bucket arrives.
    pub(super) fn expect(&self, bucket: BucketId, guard: RefLockGuard) {
        self.expected.lock().insert(bucket, (Instant::now() + EXPECT_TIMEOUT, guard));
    }

    pub(super) fn stop_expecting(&self, bucket: BucketId) {
        self.expected.lock().remove(&bucket);
    }

    pub(super) fn expire(&self) {
        self.expected.lock().retain(|_, (until, _)| Instant::now() < *until);
    }
}
