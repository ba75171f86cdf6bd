//! Tracks which of a snapshot's pages have been delivered, and so which changes they reflect.
//!
//! Buckets are scanned in order, a few at a time, while the logs are merged. A change to a bucket
//! whose scan has yet to begin is dropped, since the scan will find its effect. A change that is
//! newer than the first page of a scan under way waits for that scan's end. After that, it is
//! delivered only if it is newer than the page that covers its key. All rows of a bucket are
//! stamped at its first page, so stamps rise from the rows to the changes that follow.

use std::collections::BTreeMap;

use bucketry_core::journal::Position;
use bucketry_core::{BucketId, SpaceId};
use bucketry_rpc::messages::{ReadRows, RowPage};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::filter::Filter;
use crate::Stamp;
use crate::event::EpochPosition;

const PAGE_BYTES: usize = 512 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SnapshotMode {
    /// Rows and changes fit together with no gap and no overlap.
    Exact,
    /// All rows come first, and then every change since the start, even if a row reflected it. So a
    /// row that a scan saw, even a scan that a crash made the consumer forget, either still exists
    /// or comes again as a before image.
    Overlapping,
}

/// Rows that were read at one position: those after the previous range, up to and including a key,
/// or else to the end of the bucket.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct ScannedRange(EpochPosition, Option<(SpaceId, Bytes)>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct BucketScan {
    #[serde(rename = "covers")]
    ranges: Vec<ScannedRange>,
    /// The index of the next stamp.
    next: u64,
}

impl BucketScan {
    fn first(&self) -> Option<EpochPosition> {
        self.ranges.first().map(|range| range.0)
    }

    fn stamp(&mut self, first: EpochPosition) -> Stamp {
        let stamp = Stamp::new(first, self.next);
        self.next = self.next.saturating_add(1);
        stamp
    }

    fn extend(&mut self, at: EpochPosition, through: Option<(SpaceId, Bytes)>) {
        match self.ranges.last_mut() {
            Some(last) if last.0 == at => last.1 = through,
            _ => self.ranges.push(ScannedRange(at, through)),
        }
    }
}

/// A page to fetch.
#[derive(Clone, Debug)]
pub(crate) struct PageRequest {
    pub read: ReadRows,
    least: EpochPosition,
}

impl PageRequest {
    /// An older page may lack changes that the merge drops, so it must be fetched again.
    pub fn accepts(&self, page: &RowPage) -> bool {
        match self.read.stamped {
            true => (page.epoch, page.position) >= self.least,
            false => page.epoch >= self.least.0,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct SnapshotProgress {
    scanning: SnapshotMode,
    /// The spaces that existed at the start. All changes to a later one are delivered.
    spaces: Vec<SpaceId>,
    /// The scans of buckets up to this one have begun.
    begun: BucketId,
    open: BTreeMap<BucketId, BucketScan>,
    /// The finished scans whose pages may still be ahead of the logs.
    #[serde(rename = "ahead")]
    finished: BTreeMap<BucketId, BucketScan>,
    /// The first index for the stamps of a new scan. It is above that of every change delivered
    /// before the scan began, which could have the same epoch and position.
    first_index: u64,
    /// The consumer may hold rows from a scan that this state knows nothing of. One of those may
    /// since have been deleted, so changes are delivered even if a page reflects them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub repeats: bool,
}

impl SnapshotProgress {
    pub fn new(scanning: SnapshotMode, spaces: Vec<SpaceId>) -> Self {
        let (open, finished) = Default::default();
        Self { scanning, spaces, begun: 0, open, finished, first_index: 0, repeats: false }
    }

    pub fn is_exact(&self) -> bool {
        self.scanning == SnapshotMode::Exact
    }

    pub fn first_unscanned(&self) -> BucketId {
        self.open.keys().next().map_or(self.begun.saturating_add(1), |bucket| (*bucket).max(1))
    }

    pub fn finished_scans(&self) -> usize {
        self.finished.len()
    }

    /// Begins scans until `width` are open.
    pub fn open_scans(&mut self, width: usize, bucket_count: BucketId, filter: &Filter) {
        while self.open.len() < width && self.begun < bucket_count {
            self.begun += 1;
            if filter.has_bucket(self.begun) && !self.spaces.is_empty() {
                self.open
                    .insert(self.begun, BucketScan { ranges: Vec::new(), next: self.first_index });
            }
        }
    }

    /// The next page of each open scan.
    pub fn requests(&self, floor: impl Fn(BucketId) -> u64) -> impl Iterator<Item = PageRequest> {
        self.open.iter().map(move |(&bucket, scan)| {
            let ScannedRange(at, after) =
                scan.ranges.last().cloned().unwrap_or(ScannedRange(EpochPosition::default(), None));
            let (spaces, stamped) = (self.spaces.clone(), self.is_exact());
            PageRequest {
                read: ReadRows {
                    bucket,
                    spaces,
                    after,
                    bytes: PAGE_BYTES,
                    stamped,
                    by_columns: false,
                },
                least: at.max((floor(bucket), Position::default())),
            }
        })
    }

    pub fn position_of(&self, page: &RowPage) -> EpochPosition {
        if self.is_exact() { (page.epoch, page.position) } else { EpochPosition::default() }
    }

    /// Records that a row is delivered, and returns its stamp.
    pub fn stamp_row(
        &mut self,
        bucket: BucketId,
        at: EpochPosition,
        key: (SpaceId, Bytes),
    ) -> Stamp {
        let scan = self.open.entry(bucket).or_default();
        scan.extend(at, Some(key));
        scan.stamp(scan.first().unwrap_or(at))
    }

    pub fn end_page(
        &mut self,
        bucket: BucketId,
        at: EpochPosition,
        next: Option<(SpaceId, Bytes)>,
    ) {
        let Some(mut scan) = self.open.remove(&bucket) else { return };
        // The key is copied, so that the cursor does not keep the page's buffer alive.
        scan.extend(at, next.as_ref().map(|(space, key)| (*space, Bytes::copy_from_slice(key))));
        if next.is_some() {
            self.open.insert(bucket, scan);
        } else if self.is_exact() {
            self.finished.insert(bucket, scan);
        }
    }

    /// Whether it is too early to tell which of a transaction's changes the pages reflect.
    pub fn delays(&self, bucket: BucketId, at: EpochPosition) -> bool {
        self.open.get(&bucket).is_some_and(|scan| scan.first().is_none_or(|first| at > first))
    }

    /// Whether a page has reflected this change, or will. The change is not [delayed](Self::delays).
    pub fn reflects(
        &self,
        bucket: BucketId,
        at: EpochPosition,
        space: SpaceId,
        key: &[u8],
    ) -> bool {
        if self.repeats || !self.spaces.contains(&space) {
            return false;
        }
        let Some(scan) = self.finished.get(&bucket) else {
            return bucket > self.begun || self.open.contains_key(&bucket);
        };
        let ends_before = |range: &ScannedRange| {
            range.1.as_ref().is_some_and(|last| (last.0, &last.1[..]) < (space, key))
        };
        scan.ranges.get(scan.ranges.partition_point(ends_before)).is_some_and(|range| at <= range.0)
    }

    /// Stamps a change that is delivered. A repeated change, or one to a space that is newer than
    /// the snapshot, can be older than rows that were delivered. It is stamped as the next of them.
    pub fn stamp_change(&mut self, bucket: BucketId, at: EpochPosition, index: u64) -> Stamp {
        if bucket > self.begun {
            self.first_index = self.first_index.max(index + 1);
        } else if let Some(scan) = self.open.get_mut(&bucket).or(self.finished.get_mut(&bucket))
            && let Some(first) = scan.first().filter(|first| at <= *first)
        {
            return scan.stamp(first);
        }
        Stamp::new(at, index)
    }

    /// Forgets the scans of the buckets below this one, once the logs have passed their pages.
    pub fn forget_scans_below(&mut self, bucket: BucketId) {
        self.finished = self.finished.split_off(&bucket);
    }
}
