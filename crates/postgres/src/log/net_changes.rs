//! The net effect of a commit on tables with a deferrable primary key.
//!
//! Until the commit, several rows can share such a key, so its changes make no sense one by one.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use bucketry_core::space::SpaceDef;
use bucketry_core::{BucketId, SpaceId};

use super::relations::RowImage;

const NET_BYTES: usize = 256 << 20;
/// The map and the allocator add about this much to each row.
const ROW_OVERHEAD: usize = 128;

#[derive(Default)]
pub struct NetChanges {
    pub spaces: BTreeMap<SpaceId, Arc<SpaceDef>>,
    /// For each space, bucket, key and row, this counts insertions less deletions.
    counts: BTreeMap<(SpaceId, BucketId, Vec<u8>, Vec<u8>), i64>,
    bytes: usize,
}

pub struct KeyChange {
    pub space: Arc<SpaceDef>,
    pub before: Option<RowImage>,
    pub after: Option<RowImage>,
}

impl NetChanges {
    pub fn count(
        &mut self,
        space: &Arc<SpaceDef>,
        RowImage { bucket, key, row }: RowImage,
        by: i64,
    ) {
        self.spaces.entry(space.id).or_insert_with(|| space.clone());
        let size = key.capacity() + row.capacity() + ROW_OVERHEAD;
        match self.counts.entry((space.id, bucket, key, row)) {
            Entry::Vacant(entry) => {
                entry.insert(by);
                self.bytes += size;
            }
            Entry::Occupied(entry) if *entry.get() == -by => {
                entry.remove();
                self.bytes = self.bytes.saturating_sub(size);
            }
            Entry::Occupied(mut entry) => *entry.get_mut() += by,
        }
    }

    pub fn is_full(&self) -> bool {
        self.bytes > NET_BYTES
    }

    /// A key had one row at most before the commit, and has one at most after it.
    pub fn pop(&mut self) -> Option<KeyChange> {
        let (id, bucket, key, _) = self.counts.first_key_value()?.0;
        let (id, bucket, key) = (*id, *bucket, key.clone());
        let mut outcome =
            KeyChange { space: self.spaces.get(&id)?.clone(), before: None, after: None };
        while let Some(entry) = self.counts.first_entry()
            && (entry.key().0, entry.key().1, &entry.key().2) == (id, bucket, &key)
        {
            let ((_, bucket, key, row), count) = entry.remove_entry();
            let side = if count < 0 { &mut outcome.before } else { &mut outcome.after };
            *side = Some(RowImage { bucket, key, row });
        }
        Some(outcome)
    }
}
