//! Applying a large entry to a copy of the state, so that readers wait only for the swap.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bucketry_core::{BucketId, LOCAL_BUCKET, Result};

use super::bucket::BucketData;
use super::{AppliedState, ApplyProgress};
use crate::log::entry::LogEntry;

/// The state after an entry. It is invalid if the state changes before it is swapped in.
pub struct StagedEntry {
    progress: ApplyProgress,
    /// The buckets that the entry changes.
    buckets: Vec<(BucketId, Arc<BucketData>)>,
    local: Option<Arc<BucketData>>,
}

impl AppliedState {
    /// It takes as long as applying does, but changes nothing and holds no lock for long.
    pub fn stage(&self, entry: &LogEntry) -> Result<StagedEntry> {
        let copy = Self::new(self.disk.clone());
        *copy.progress.lock() = self.progress.lock().clone();
        for (id, bucket) in self.collect(|bucket| Some(bucket.clone())) {
            *copy.buckets.get(id).lock() = Some(bucket);
        }
        copy.apply(entry)?;
        let local = copy.buckets.get(LOCAL_BUCKET).lock().take();
        let mut buckets = copy.collect(|bucket| Some(bucket.clone()));
        buckets.retain(|(id, new)| {
            self.buckets.get(*id).lock().as_ref().is_none_or(|old| !Arc::ptr_eq(old, new))
        });
        Ok(StagedEntry { progress: copy.progress.into_inner(), buckets, local })
    }

    /// Buckets are swapped one by one. That is safe because a large entry has only one transaction
    /// with rows, so readers see all of it or none.
    pub fn swap_in(&self, staged: StagedEntry) {
        let StagedEntry { progress: new, buckets, mut local } = staged;
        // This is declared first, so that the old buckets are freed after the locks are released.
        let mut old = Vec::with_capacity(buckets.len() + 1);
        let mut swap_local =
            || local.take().and_then(|local| self.buckets.get(LOCAL_BUCKET).lock().replace(local));
        let progress = &mut *self.progress.lock();
        if !Arc::ptr_eq(&progress.meta.setup, &new.meta.setup) {
            self.setup.send_replace(new.meta.setup.clone());
        }
        for (id, bucket) in buckets {
            let mut slot = self.buckets.get(id).lock();
            old.extend([slot.replace(bucket), swap_local()]);
        }
        old.push(swap_local());
        self.unflushed_bytes
            .fetch_add(new.changed_bytes - progress.changed_bytes, Ordering::Relaxed);
        *progress = new;
        self.applied.send_replace(progress.meta.entries());
    }
}
