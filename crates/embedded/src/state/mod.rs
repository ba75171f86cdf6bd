//! What the committed log adds up to: records, rows, the setup and readers' holds.

mod apply;
mod aside;
pub mod eras;
pub mod image;
pub mod rows;
pub mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use apply::transactions;
use arc_swap::ArcSwapOption;
use bucketry_core::config::Setup;
use bucketry_core::journal::Position;
use bucketry_core::record::Record;
use bucketry_core::space::SpaceDef;
use bucketry_core::{BucketId, LOCAL_BUCKET, SpaceId};
use image::Image;
use openraft::LogIdOptionExt;
use parking_lot::Mutex;
use rows::Rows;
use serde::{Deserialize, Serialize};
use table::{Table, TableId};
use tokio::sync::watch;

use super::Disk;
use super::lsm::Base;
use super::map::Map;
use super::per_bucket::PerBucket;
use super::raft::{LogId, Members};

#[derive(Clone, Default)]
pub struct Bucket {
    pub record: Option<Record>,
    /// In order of space.
    pub tables: Vec<Table>,
}

impl Bucket {
    fn place_of(&self, space: SpaceId) -> Result<usize, usize> {
        self.tables.binary_search_by_key(&space, |table| table.space)
    }

    pub fn table(&self, space: SpaceId) -> Option<&Table> {
        self.place_of(space).ok().map(|at| &self.tables[at])
    }
}

/// A reader clones the `Arc`; a change copies what any reader still holds.
type Slot = Mutex<Option<Arc<Bucket>>>;

fn edit(slot: &mut Option<Arc<Bucket>>) -> &mut Bucket {
    Arc::make_mut(slot.get_or_insert_default())
}

/// The state, apart from its buckets.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Meta {
    pub applied: Option<LogId>,
    pub members: Members,
    pub setup: Arc<Setup>,
    pub holds: BTreeMap<String, Position>,
    /// Of the last change of a record to `Sent`.
    pub handed_over: Position,
    pub eras: eras::Eras,
    next_table: TableId,
}

impl Meta {
    pub fn entries(&self) -> u64 {
        self.applied.next_index()
    }

    /// Transactions are numbered from 1 within their entry, so this lies between two entries.
    pub fn position(&self) -> Position {
        Position::new(self.entries(), 0)
    }
}

/// Locked while an entry changes buckets, so whoever holds it sees them all at one position.
#[derive(Clone, Default)]
struct Core {
    meta: Meta,
    /// The LSM tree reflects this many entries. After a restart that can be more than are applied.
    flushed: u64,
    /// What has happened to disk tables since the last flush began.
    changed: BTreeSet<BucketId>,
    dropped: Vec<TableId>,
    changed_bytes: u64,
}

/// The changes that take the LSM tree to the state after `entries` entries.
pub struct Flush {
    pub entries: u64,
    pub tables: Vec<(BucketId, TableId, Map)>,
    pub dropped: Vec<TableId>,
    pub bytes: u64,
}

/// One committed state of a bucket and of the local spaces.
pub struct View {
    bucket: Option<Arc<Bucket>>,
    local: Option<Arc<Bucket>>,
    base: Option<Arc<Base>>,
}

impl View {
    pub fn record(&self) -> Option<Record> {
        self.bucket.as_ref()?.record
    }

    /// Those of the bucket itself.
    pub fn tables(&self) -> &[Table] {
        self.bucket.as_ref().map_or(&[], |bucket| &bucket.tables)
    }

    pub fn table(&self, space: &SpaceDef) -> Option<&Table> {
        if space.is_local() { &self.local } else { &self.bucket }.as_ref()?.table(space.id)
    }

    pub fn rows(&self, space: &SpaceDef) -> Rows {
        let rows = |table: &Table| Rows { table: table.clone(), base: self.base.clone() };
        self.table(space).map_or_else(|| Rows::empty(space), rows)
    }
}

/// Locks are taken in the order: core, a bucket, the local spaces.
pub struct State {
    core: Mutex<Core>,
    buckets: PerBucket<Slot>,
    /// Read under a bucket's lock, it is never ahead of that bucket's changes in memory. It is
    /// absent until disk spaces have been flushed, and while the LSM tree is reopened.
    pub base: ArcSwapOption<Base>,
    pub setup: watch::Sender<Arc<Setup>>,
    /// How many entries are applied.
    pub applied: watch::Sender<u64>,
    unflushed_bytes: AtomicU64,
    disk: Disk,
}

impl State {
    pub fn new(disk: Disk) -> Self {
        Self {
            core: Mutex::default(),
            buckets: PerBucket::default(),
            base: ArcSwapOption::empty(),
            setup: watch::Sender::default(),
            applied: watch::Sender::default(),
            unflushed_bytes: AtomicU64::new(0),
            disk,
        }
    }

    /// Nothing is applied while `look` runs.
    pub fn at_rest<T>(&self, look: impl FnOnce(&Meta) -> T) -> T {
        look(&self.core.lock().meta)
    }

    pub fn view(&self, bucket: BucketId) -> View {
        let own = (bucket != LOCAL_BUCKET).then(|| self.buckets.get(bucket).lock());
        let local = self.buckets.get(LOCAL_BUCKET).lock();
        let bucket = own.as_ref().and_then(|own| Option::clone(own));
        let is_on_disk = |bucket: &Arc<Bucket>| bucket.tables.iter().any(|table| table.flushed);
        let base =
            bucket.iter().chain(&*local).any(is_on_disk).then(|| self.base.load_full()).flatten();
        View { bucket, local: local.clone(), base }
    }

    /// Looks at a table without taking a snapshot that a change would have to copy.
    pub fn peek<T>(
        &self,
        bucket: BucketId,
        space: SpaceId,
        look: impl FnOnce(Option<&Table>) -> T,
    ) -> T {
        look(self.buckets.get(bucket).lock().as_ref().and_then(|bucket| bucket.table(space)))
    }

    pub fn record(&self, bucket: BucketId) -> Option<Record> {
        self.buckets.get(bucket).lock().as_ref()?.record
    }

    /// What `pick` makes of each bucket, in order.
    pub fn collect<T>(&self, pick: impl Fn(&Arc<Bucket>) -> Option<T>) -> Vec<(BucketId, T)> {
        let picked = |(id, slot): (_, &Slot)| Some((id, pick(slot.lock().as_ref()?)?));
        self.buckets.iter().filter_map(picked).collect()
    }

    pub fn records(&self) -> Vec<(BucketId, Record)> {
        self.collect(|bucket| bucket.record)
    }

    /// The memory that changes to disk spaces take.
    pub fn unflushed_bytes(&self) -> u64 {
        self.unflushed_bytes.load(Ordering::Relaxed)
    }

    pub fn has_dropped_tables(&self) -> bool {
        !self.core.lock().dropped.is_empty()
    }

    /// Sets the changes to disk tables aside. The last flush must have ended.
    pub fn begin_flush(&self) -> Option<Flush> {
        let core = &mut *self.core.lock();
        let mut tables = Vec::new();
        for bucket in std::mem::take(&mut core.changed) {
            let mut slot = self.buckets.get(bucket).lock();
            for table in
                edit(&mut slot).tables.iter_mut().filter(|t| t.on_disk && !t.map.is_empty())
            {
                table.flushing = std::mem::take(&mut table.map);
                tables.push((bucket, table.id, table.flushing.clone()));
            }
        }
        let flush = Flush {
            entries: core.meta.entries(),
            tables,
            dropped: std::mem::take(&mut core.dropped),
            bytes: std::mem::take(&mut core.changed_bytes),
        };
        (flush.bytes > 0 || !flush.dropped.is_empty()).then_some(flush)
    }

    /// Lets go of changes that the published [`base`](Self::base) holds.
    pub fn end_flush(&self, flush: &Flush) {
        for (bucket, id, _) in &flush.tables {
            let mut slot = self.buckets.get(*bucket).lock();
            if let Some(table) = edit(&mut slot).tables.iter_mut().find(|table| table.id == *id) {
                (table.flushing, table.flushed) = (Map::default(), true);
            }
        }
        self.unflushed_bytes.fetch_sub(flush.bytes, Ordering::Relaxed);
    }

    /// A snapshot of everything.
    pub fn image(&self) -> Image {
        let core = self.core.lock();
        let buckets = self.collect(|bucket| Some(bucket.clone()));
        // Taken last, it holds every change that a flush has meanwhile taken out of the buckets.
        Image { meta: core.meta.clone(), buckets, base: self.base.load_full() }
    }

    /// Replaces everything. No flush is under way.
    pub fn install(&self, image: Image) {
        let mut core = self.core.lock();
        let old: Vec<_> = self.buckets.iter().filter_map(|(_, slot)| slot.lock().take()).collect();
        for (id, bucket) in image.buckets {
            *self.buckets.get(id).lock() = Some(bucket);
        }
        let flushed = image.base.as_ref().map_or(0, |base| base.entries);
        self.disk.discard((old, self.base.swap(image.base)));
        self.unflushed_bytes.store(0, Ordering::Relaxed);
        self.setup.send_replace(image.meta.setup.clone());
        self.applied.send_replace(image.meta.entries());
        *core = Core { meta: image.meta, flushed, ..Core::default() };
    }
}
