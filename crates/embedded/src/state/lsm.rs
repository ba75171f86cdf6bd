//! The LSM tree under disk spaces: fjall, written by one task and read through snapshots.
//!
//! ```text
//! table:u64 key   an entry of a table
//! FF 00           format:u32 entries:u64    how much of the log the tree reflects
//! FF 00 00        bytes:u64                 swept and not yet compacted away; 0 if absent
//! FF 01 table:u64                           a dropped table whose entries are yet to be deleted
//! ```
//!
//! Everything here blocks.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use bucketry_core::msgpack::Reader;
use bucketry_core::{BucketId, Error, ErrorKind, Result, limits};
use bucketry_files::private_dir;
use bytes::Bytes;
use fjall::{
    Database, Keyspace, KeyspaceCreateOptions, OwnedWriteBatch, PersistMode, Readable, Slice,
};
use parking_lot::Mutex;

use super::map::OrderedMap;
use super::table::{END, KeySpan, TableId, successor};
use crate::files::{Dir, TREE_PREFIX, corrupt, failed};

const FORMAT: u32 = 1;
const PROGRESS: &[u8] = &[0xff, 0];
const GARBAGE: &[u8] = &[0xff, 0, 0];
const DROPPED: &[u8] = &[0xff, 1];
const ID_BYTES: usize = size_of::<TableId>();
/// How many entries one step of a sweep deletes.
const SWEEP_STEP: usize = 16_384;

/// Each tree has its own folder, so a peer's snapshot can be built up beside the tree in use.
pub fn folder(dir: &Dir, tree_id: u64) -> PathBuf {
    dir.path.join(format!("{TREE_PREFIX}{tree_id}"))
}

/// The size of one memtable, given all the memory that disk spaces may take. Half of that is the block
/// cache. The rest is for the changes that wait for a flush, for memtables, which take about twice
/// their size, and for the filters and indexes of files.
pub fn buffer_bytes(budget: u64) -> u64 {
    (budget / 32).clamp(2 << 20, 32 << 20)
}

fn joined(start: &[u8], rest: &[u8]) -> Slice {
    [start, rest].concat().into()
}

fn stored_key(table: TableId, key: &[u8]) -> Slice {
    joined(&table.to_be_bytes(), key)
}

/// The changes that take the LSM tree to the state after `entries` entries.
pub struct Flush {
    pub entries: u64,
    pub tables: Vec<(BucketId, TableId, OrderedMap)>,
    pub dropped: Vec<TableId>,
    pub bytes: u64,
}

struct Folder {
    path: PathBuf,
    is_disposable: AtomicBool,
}

impl Drop for Folder {
    fn drop(&mut self) {
        if *self.is_disposable.get_mut() {
            // Whatever stays is removed at the next start.
            drop(std::fs::remove_dir_all(&self.path));
        }
    }
}

pub struct Lsm {
    rows: Keyspace,
    database: Database,
    pub tree_id: u64,
    garbage: AtomicU64,
    /// Each snapshot holds a clone, so a compaction can tell when the earlier ones are gone.
    readers: Mutex<Arc<()>>,
    /// This field comes last, so that it is dropped once the files are closed.
    folder: Folder,
}

fn error(path: &Path, doing: &str, cause: fjall::Error) -> Error {
    match cause {
        fjall::Error::Io(cause) | fjall::Error::Storage(fjall::LsmError::Io(cause)) => {
            failed(doing, path)(cause)
        }
        fjall::Error::Poisoned => failed(doing, path)("an earlier write to it failed"),
        fjall::Error::Locked => {
            failed(doing, path)("it is still in use").as_kind(ErrorKind::Blocked)
        }
        cause => corrupt(path, format_args!("is damaged ({cause})")),
    }
}

impl Lsm {
    /// Creates the tree if it is absent. Fails with `Blocked` while anything holds an earlier one.
    pub fn open(dir: &Dir, tree_id: u64, budget: u64) -> Result<Arc<Self>> {
        let path = folder(dir, tree_id);
        // A new tree's folder is removed if opening fails, since fjall cannot open a half-made one.
        let is_new = !path.try_exists().map_err(failed("open", &path))?;
        let folder = Folder { path, is_disposable: AtomicBool::new(is_new) };
        let open = || {
            // Left to itself, fjall keeps up to 900 files open.
            let files = (bucketry_files::open_files() / 16).clamp(10, 900);
            let builder = Database::builder(&folder.path).cache_size(budget / 2);
            let database = builder.max_cached_files(Some(files)).open()?;
            let options =
                || KeyspaceCreateOptions::default().max_memtable_size(buffer_bytes(budget));
            let rows = database.keyspace("rows", options)?;
            Ok((rows.get(GARBAGE)?, rows, database))
        };
        let (garbage, rows, database) =
            open().map_err(|cause| error(&folder.path, "open", cause))?;
        private_dir(&folder.path, |_| true).map_err(failed("open", &folder.path))?;
        dir.disk.sync_dir(&dir.path).map_err(failed("sync", &dir.path))?;
        folder.is_disposable.store(false, Ordering::Relaxed);
        let garbage = garbage.map_or(Ok(0), |bytes| Reader::new(&bytes).u64())?.into();
        Ok(Arc::new(Self { rows, database, tree_id, garbage, readers: Mutex::default(), folder }))
    }

    /// Whether its files go when its last reader does.
    pub fn set_disposable(&self, is_disposable: bool) {
        self.folder.is_disposable.store(is_disposable, Ordering::Relaxed);
    }

    fn failed(&self, doing: &'static str) -> impl Fn(fjall::Error) -> Error {
        move |cause| error(&self.folder.path, doing, cause)
    }

    pub fn batch(&self) -> LsmBatch<'_> {
        LsmBatch { lsm: self, writes: self.database.batch() }
    }

    /// No batch may be under way, or the snapshot could hold a part of it.
    pub fn snapshot(self: &Arc<Self>) -> Result<Arc<LsmSnapshot>> {
        let snapshot = self.database.snapshot();
        let mut entries = 0;
        if let Some(progress) = snapshot.get(&self.rows, PROGRESS).map_err(self.failed("read"))? {
            let mut reader = Reader::new(&progress);
            limits::check_format(self.folder.path.display(), reader.u32()?, FORMAT)?;
            entries = reader.u64()?;
        }
        Ok(Arc::new(LsmSnapshot {
            snapshot,
            entries,
            _readers: self.readers.lock().clone(),
            lsm: self.clone(),
        }))
    }

    /// Stores all of the changes durably, or none.
    pub fn flush(&self, flush: &Flush) -> Result<()> {
        let mut batch = self.batch();
        for (_, table, changes) in &flush.tables {
            changes.range(&[], END, false).for_each(|(key, value)| batch.set(*table, key, value));
        }
        for table in &flush.dropped {
            batch.writes.insert(&self.rows, joined(DROPPED, &table.to_be_bytes()), []);
        }
        batch.commit_as(flush.entries)
    }

    /// Deletes some entries of dropped tables, those from the key `from` on. Returns the key to go
    /// on from, if any are left.
    pub fn sweep(&self, from: &[u8]) -> Result<Option<Vec<u8>>> {
        let (snapshot, mut batch) = (self.database.snapshot(), self.batch());
        let mut garbage = self.garbage();
        let first = joined(DROPPED, from.get(..ID_BYTES).unwrap_or_default());
        for mark in snapshot.range(&self.rows, first..) {
            let mark = mark.key().map_err(self.failed("read"))?;
            let table = &mark[DROPPED.len()..];
            for entry in
                snapshot.range(&self.rows, Slice::from(from.max(table))..joined(table, END))
            {
                let (key, value) = entry.into_inner().map_err(self.failed("read"))?;
                garbage += (key.len() + value.len()) as u64;
                batch.writes.remove(&self.rows, key.clone());
                if batch.writes.len() >= SWEEP_STEP {
                    return batch.commit_with_garbage(garbage).map(|()| Some(successor(&key)));
                }
            }
            batch.writes.remove(&self.rows, mark.clone());
        }
        // Tables before `from` may have been dropped since the sweep began.
        batch.commit_with_garbage(garbage).map(|()| (!from.is_empty()).then(Vec::new))
    }

    /// The size of the entries that sweeps have deleted since the last compaction.
    pub fn garbage(&self) -> u64 {
        self.garbage.load(Ordering::Relaxed)
    }

    pub fn disk_bytes(&self) -> u64 {
        self.rows.disk_space()
    }

    /// Takes `freed` off the garbage, in a write that makes later snapshots newer than all before.
    /// Returns a reference that lives as long as any earlier snapshot, and the garbage left.
    pub fn split_readers(&self, freed: u64) -> Result<(Weak<()>, u64)> {
        self.batch().commit_with_garbage(self.garbage().saturating_sub(freed))?;
        Ok((Arc::downgrade(&std::mem::take(&mut *self.readers.lock())), self.garbage()))
    }

    /// Has the writes so far put in a file, and removes the files that no snapshot needs.
    pub fn seal_memtable(&self) -> Result<()> {
        self.rows.rotate_memtable().map(drop).map_err(self.failed("write"))
    }

    pub fn is_writing_memtables(&self) -> Result<bool> {
        // This fails once the writing has, which would otherwise be waited for without end.
        self.database.persist(PersistMode::Buffer).map_err(self.failed("write"))?;
        Ok(self.rows.sealed_memtable_count() > 0)
    }

    /// Rewrites the tree's files without the deleted entries.
    pub fn compact(&self) -> Result<()> {
        self.rows.major_compact().map_err(self.failed("compact"))
    }
}

pub struct LsmBatch<'a> {
    lsm: &'a Lsm,
    writes: OwnedWriteBatch,
}

impl LsmBatch<'_> {
    /// An empty value deletes the entry.
    pub fn set(&mut self, table: TableId, key: &[u8], value: &[u8]) {
        match value {
            [] => self.writes.remove(&self.lsm.rows, stored_key(table, key)),
            _ => self.writes.insert(&self.lsm.rows, stored_key(table, key), value),
        }
    }

    pub fn commit(self) -> Result<()> {
        self.writes.commit().map_err(self.lsm.failed("write"))
    }

    fn commit_with_garbage(mut self, bytes: u64) -> Result<()> {
        let lsm = self.lsm;
        self.writes.insert(&lsm.rows, GARBAGE, bytes.to_be_bytes());
        self.commit().map(|()| lsm.garbage.store(bytes, Ordering::Relaxed))
    }

    /// Commits, and makes durable that the tree reflects this many entries.
    pub fn commit_as(mut self, entries: u64) -> Result<()> {
        let progress = joined(&FORMAT.to_be_bytes(), &entries.to_be_bytes());
        self.writes.insert(&self.lsm.rows, PROGRESS, progress);
        self.writes = self.writes.durability(Some(PersistMode::SyncAll));
        self.commit()
    }
}

/// The tree as of one flush.
pub struct LsmSnapshot {
    snapshot: fjall::Snapshot,
    /// How many log entries it reflects.
    pub entries: u64,
    _readers: Arc<()>,
    pub lsm: Arc<Lsm>,
}

pub struct LsmEntry(fjall::KvPair);

impl LsmEntry {
    pub fn key(&self) -> &[u8] {
        &self.0.0[ID_BYTES..]
    }

    pub fn value(&self) -> &[u8] {
        &self.0.1
    }
}

impl LsmSnapshot {
    pub fn get(&self, table: TableId, key: &[u8]) -> Result<Option<Bytes>> {
        let value = self.snapshot.get(&self.lsm.rows, stored_key(table, key));
        Ok(value.map_err(self.lsm.failed("read"))?.map(|value| Bytes::copy_from_slice(&value)))
    }

    pub fn range(
        &self,
        table: TableId,
        span: KeySpan<'_>,
    ) -> impl Iterator<Item = Result<LsmEntry>> {
        let keys = stored_key(table, span.start)..stored_key(table, span.end);
        let mut entries = self.snapshot.range(&self.lsm.rows, keys);
        std::iter::from_fn(move || {
            let entry = if span.descending { entries.next_back() } else { entries.next() }?;
            Some(entry.into_inner().map(LsmEntry).map_err(self.lsm.failed("read")))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::Disk;
    use crate::state::table::ALL_ROWS;

    #[tokio::test]
    async fn a_sweep_deletes_dropped_tables_in_steps_and_no_others() {
        let root = tempfile::TempDir::new().unwrap();
        let dir = Dir::lock(root.path().into(), Disk::simulated()).await.unwrap();
        let (lsm, mut rows) = (Lsm::open(&dir, 0, 1 << 20).unwrap(), OrderedMap::default());
        for key in 0..SWEEP_STEP as u32 + 5 {
            rows.insert(&key.to_be_bytes(), b"row");
        }
        let flush = |tables: &[TableId], dropped: &[TableId]| {
            let tables = tables.iter().map(|table| (1, *table, rows.clone())).collect();
            lsm.flush(&Flush { entries: 1, tables, dropped: dropped.into(), bytes: 0 }).unwrap();
        };
        flush(&[1, 2, 3], &[3]);
        let (before, mut next) = (lsm.snapshot().unwrap(), lsm.sweep(&[]).unwrap());
        assert!(next.is_some(), "one step took it all");
        flush(&[], &[1]);
        while let Some(from) = next {
            next = lsm.sweep(&from).unwrap();
        }
        let sizes = |base: &LsmSnapshot| [1, 2, 3].map(|table| base.range(table, ALL_ROWS).count());
        assert_eq!(sizes(&lsm.snapshot().unwrap()), [0, SWEEP_STEP + 5, 0]);
        assert_eq!(sizes(&before), [SWEEP_STEP + 5; 3]);
        assert_eq!(lsm.database.snapshot().prefix(&lsm.rows, DROPPED).count(), 0);
    }
}
