//! Which of a snapshot's pages have been given, and so which changes they already reflect.
//!
//! Buckets are scanned in order, a few at a time, while the logs are merged. A change to a bucket
//! whose scan has yet to begin is dropped, since the scan will find its effect. A change that is
//! newer than the first page of a scan under way waits for that scan's end. After that, it is
//! given only if it is newer than the page that covers its key.

use std::collections::BTreeMap;

use bucketry_core::journal::Position;
use bucketry_core::{BucketId, SpaceId};
use bucketry_rpc::messages::{ReadRows, RowPage};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::filter::Filter;
use crate::Stamp;
use crate::event::Moment;

const PAGE_BYTES: usize = 512 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Scanning {
    /// Rows and changes fit together with no gap and no overlap.
    Exact,
    /// First all rows, and then every change since the start, whether or not a row reflected it.
    /// Whatever a scan saw, even one that a crash made the consumer forget, is either still there
    /// or comes again as a before image.
    Overlapping,
}

/// The rows after the previous cover's, up to a key or else to the end, as of a moment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Cover(Moment, Option<(SpaceId, Bytes)>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Scan {
    covers: Vec<Cover>,
    /// The index of the next stamp.
    next: u64,
}

impl Scan {
    fn first(&self) -> Option<Moment> {
        self.covers.first().map(|cover| cover.0)
    }

    fn stamp(&mut self, first: Moment) -> Stamp {
        let stamp = Stamp::new(first, self.next);
        self.next = self.next.saturating_add(1);
        stamp
    }

    fn extend(&mut self, at: Moment, through: Option<(SpaceId, Bytes)>) {
        match self.covers.last_mut() {
            Some(last) if last.0 == at => last.1 = through,
            _ => self.covers.push(Cover(at, through)),
        }
    }
}

/// A page to fetch.
#[derive(Clone, Debug)]
pub(crate) struct PageRequest {
    pub read: ReadRows,
    least: Moment,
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
pub(super) struct Snapshot {
    scanning: Scanning,
    /// Those known at the start. A later space's changes are all given.
    spaces: Vec<SpaceId>,
    /// The scans of buckets up to this one have begun.
    begun: BucketId,
    open: BTreeMap<BucketId, Scan>,
    /// Complete scans that the logs have yet to pass.
    ahead: BTreeMap<BucketId, Scan>,
    /// Above the index of every change given for a bucket before its scan began.
    first_index: u64,
}

impl Snapshot {
    pub fn new(scanning: Scanning, spaces: Vec<SpaceId>) -> Self {
        let (open, ahead) = Default::default();
        Self { scanning, spaces, begun: 0, open, ahead, first_index: 0 }
    }

    pub fn is_exact(&self) -> bool {
        self.scanning == Scanning::Exact
    }

    pub fn first_unscanned(&self) -> BucketId {
        self.open.keys().next().map_or(self.begun.saturating_add(1), |bucket| (*bucket).max(1))
    }

    pub fn buckets_ahead(&self) -> usize {
        self.ahead.len()
    }

    /// Begins scans until `width` are open.
    pub fn widen(&mut self, width: usize, bucket_count: BucketId, filter: &Filter) {
        while self.open.len() < width && self.begun < bucket_count {
            self.begun += 1;
            if filter.has_bucket(self.begun) && !self.spaces.is_empty() {
                self.open.insert(self.begun, Scan { covers: Vec::new(), next: self.first_index });
            }
        }
    }

    /// The next page of each open scan.
    pub fn requests(&self, floor: impl Fn(BucketId) -> u64) -> impl Iterator<Item = PageRequest> {
        self.open.iter().map(move |(&bucket, scan)| {
            let Cover(at, after) =
                scan.covers.last().cloned().unwrap_or(Cover(Moment::default(), None));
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

    pub fn moment_of(&self, page: &RowPage) -> Moment {
        if self.is_exact() { (page.epoch, page.position) } else { Moment::default() }
    }

    /// Notes that a row is given, and stamps it.
    pub fn give_row(&mut self, bucket: BucketId, at: Moment, key: (SpaceId, Bytes)) -> Stamp {
        let scan = self.open.entry(bucket).or_default();
        scan.extend(at, Some(key));
        scan.stamp(scan.first().unwrap_or(at))
    }

    pub fn end_page(&mut self, bucket: BucketId, at: Moment, next: Option<(SpaceId, Bytes)>) {
        let Some(mut scan) = self.open.remove(&bucket) else { return };
        // The copy lets go of the page's buffer.
        scan.extend(at, next.as_ref().map(|(space, key)| (*space, Bytes::copy_from_slice(key))));
        if next.is_some() {
            self.open.insert(bucket, scan);
        } else if self.is_exact() {
            self.ahead.insert(bucket, scan);
        }
    }

    /// Whether it is too early to tell which of a transaction's changes the pages reflect.
    pub fn delays(&self, bucket: BucketId, at: Moment) -> bool {
        self.open.get(&bucket).is_some_and(|scan| scan.first().is_none_or(|first| at > first))
    }

    /// Whether a page has reflected this change, or will. The change is not [delayed](Self::delays).
    pub fn reflects(&self, bucket: BucketId, at: Moment, space: SpaceId, key: &[u8]) -> bool {
        if !self.spaces.contains(&space) {
            return false;
        }
        let Some(scan) = self.ahead.get(&bucket) else {
            return bucket > self.begun || self.open.contains_key(&bucket);
        };
        let ends_before = |cover: &Cover| {
            cover.1.as_ref().is_some_and(|last| (last.0, &last.1[..]) < (space, key))
        };
        scan.covers.get(scan.covers.partition_point(ends_before)).is_some_and(|cover| at <= cover.0)
    }

    /// Stamps a change that is given. One to a space that is newer than the snapshot can be older
    /// than rows that were given already, and then it is stamped as the next of them.
    pub fn give_change(&mut self, bucket: BucketId, at: Moment, index: u64) -> Stamp {
        if bucket > self.begun {
            self.first_index = self.first_index.max(index + 1);
        } else if let Some(scan) = self.open.get_mut(&bucket).or(self.ahead.get_mut(&bucket))
            && let Some(first) = scan.first().filter(|first| at <= *first)
        {
            return scan.stamp(first);
        }
        Stamp::new(at, index)
    }

    /// The logs have passed the pages of all buckets below this one.
    pub fn pass(&mut self, bucket: BucketId) {
        self.ahead = self.ahead.split_off(&bucket);
    }
}
