//! Applying a large entry to a copy of the state, so that readers wait only for the exchange.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bucketry_core::{BucketId, LOCAL_BUCKET, Result};

use super::{Bucket, Core, State};
use crate::raft::Entry;

/// What an entry makes of the state. It is void if the state changes before it is adopted.
pub struct Draft {
    core: Core,
    /// Only those that differ.
    buckets: Vec<(BucketId, Arc<Bucket>)>,
    local: Option<Arc<Bucket>>,
}

impl State {
    /// It takes as long as applying does, but changes nothing and holds no lock for long.
    pub fn draft(&self, entry: &Entry) -> Result<Draft> {
        let copy = Self::new(self.disk.clone());
        *copy.core.lock() = self.core.lock().clone();
        for (id, bucket) in self.collect(|bucket| Some(bucket.clone())) {
            *copy.buckets.get(id).lock() = Some(bucket);
        }
        copy.apply(entry)?;
        let local = copy.buckets.get(LOCAL_BUCKET).lock().take();
        let mut buckets = copy.collect(|bucket| Some(bucket.clone()));
        buckets.retain(|(id, new)| {
            self.buckets.get(*id).lock().as_ref().is_none_or(|old| !Arc::ptr_eq(old, new))
        });
        Ok(Draft { core: copy.core.into_inner(), buckets, local })
    }

    /// A large entry has one transaction with rows, so readers see all of it or none.
    pub fn adopt(&self, draft: Draft) {
        let Draft { core: new, buckets, mut local } = draft;
        // Declared first, it is freed after the locks are let go.
        let mut old = Vec::with_capacity(buckets.len() + 1);
        let mut swap_local =
            || local.take().and_then(|local| self.buckets.get(LOCAL_BUCKET).lock().replace(local));
        let core = &mut *self.core.lock();
        if !Arc::ptr_eq(&core.meta.setup, &new.meta.setup) {
            self.setup.send_replace(new.meta.setup.clone());
        }
        for (id, bucket) in buckets {
            let mut slot = self.buckets.get(id).lock();
            old.extend([slot.replace(bucket), swap_local()]);
        }
        old.push(swap_local());
        self.unflushed_bytes.fetch_add(new.changed_bytes - core.changed_bytes, Ordering::Relaxed);
        *core = new;
        self.applied.send_replace(core.meta.entries());
    }
}
