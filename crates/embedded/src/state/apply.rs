//! Applying a committed entry. It reads nothing from disk: operations carry their before images.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bucketry_core::config::Setup;
use bucketry_core::journal::{LoggedTxn, Note, Op, Ops, Position};
use bucketry_core::record::BucketState;
use bucketry_core::space::SpaceDef;
use bucketry_core::{BucketId, LOCAL_BUCKET, Result};
use openraft::EntryPayload;

use super::bucket::BucketData;
use super::per_bucket::check_bucket;
use super::table::BucketTable;
use super::{AppliedState, ApplyProgress, edit};
use crate::log::entry::{LogEntry, Members, transactions};

/// A dropped table larger than this is freed on another thread.
const FREED_IN_PLACE_BYTES: u64 = 256 << 10;

impl AppliedState {
    /// An error means that this release cannot read the entry, and that the member must stop.
    pub fn apply(&self, entry: &LogEntry) -> Result<()> {
        let progress = &mut *self.progress.lock();
        let before = progress.changed_bytes;
        progress.meta.applied = Some(entry.log_id);
        progress.meta.eras.note(entry);
        if let EntryPayload::Membership(members) = &entry.payload {
            progress.meta.members = Members::new(Some(entry.log_id), members.clone());
        }
        let mut setup = progress.meta.setup.clone();
        for txn in transactions(entry) {
            let (position, txn) = txn?;
            let txn = LoggedTxn::parse(txn)?;
            let note = txn.note()?;
            self.apply_to_bucket(progress, &setup, &txn, note.as_ref(), position)?;
            match note {
                Some(Note::Setup(new)) => {
                    setup = new;
                    self.apply_setup(progress, setup.clone(), position);
                }
                Some(Note::Hold(reader, to)) => {
                    if let Some(at) = progress.meta.holds.get_mut(&reader) {
                        *at = to.min(position).max(*at);
                    }
                }
                Some(Note::Record(..)) | None => {}
            }
        }
        self.unflushed_bytes.fetch_add(progress.changed_bytes - before, Ordering::Relaxed);
        self.applied.send_replace(progress.meta.entries());
        Ok(())
    }

    /// Readers see all of a transaction or none of it. Every reader also takes the lock of the
    /// local spaces, so their operations come last and hold it briefly.
    fn apply_to_bucket(
        &self,
        progress: &mut ApplyProgress,
        setup: &Setup,
        txn: &LoggedTxn<'_>,
        note: Option<&Note>,
        position: Position,
    ) -> Result<()> {
        let id = txn.head.bucket;
        check_bucket(id)?;
        if txn.ops.is_empty() && !matches!(note, Some(Note::Record(..))) {
            return Ok(());
        }
        let mut slot = self.buckets.get(id).lock();
        let bucket = edit(&mut slot);
        if let Some(Note::Record(_, record)) = note {
            bucket.record = Some(*record);
            if record.state == BucketState::Sent {
                progress.meta.handed_over = position;
            }
        }
        let (mut local, mut space) = (Vec::new(), None::<&Arc<SpaceDef>>);
        for op in Ops::new(txn.ops) {
            let (tag, op) = op?;
            space = space.filter(|space| space.id == tag.id).or_else(|| setup.space(tag.id));
            match space {
                Some(space) if space.is_local() && id != LOCAL_BUCKET => local.push((space, op)),
                Some(space) => self.apply_op(progress, id, bucket, space, op),
                // The space was dropped while the transaction was on its way.
                None => {}
            }
        }
        if !local.is_empty() {
            let mut slot = self.buckets.get(LOCAL_BUCKET).lock();
            for (space, op) in local {
                self.apply_op(progress, LOCAL_BUCKET, edit(&mut slot), space, op);
            }
        }
        Ok(())
    }

    #[inline]
    fn apply_op(
        &self,
        progress: &mut ApplyProgress,
        id: BucketId,
        bucket: &mut BucketData,
        space: &SpaceDef,
        op: Op<'_>,
    ) {
        let place = bucket.place_of(space.id);
        let Op::Row { key, before, after } = op else {
            return place
                .into_iter()
                .for_each(|at| self.drop_table(progress, bucket.tables.remove(at)));
        };
        let at = place.unwrap_or_else(|at| {
            bucket.tables.reserve_exact(1);
            bucket.tables.insert(at, BucketTable::new(space, progress.meta.next_table));
            progress.meta.next_table += 1;
            at
        });
        let table = &mut bucket.tables[at];
        if !table.on_disk {
            table.write(space, key, before, after);
        } else if progress.is_replaying() {
            table.count_change(before, after);
            table.flushed = true;
        } else {
            if table.map.is_empty() {
                progress.changed.insert(id);
            }
            progress.changed_bytes += table.write(space, key, before, after) as u64;
        }
    }

    fn drop_table(&self, progress: &mut ApplyProgress, table: BucketTable) {
        if table.on_disk && !progress.is_replaying() {
            progress.dropped.push(table.id);
        }
        if table.bytes > FREED_IN_PLACE_BYTES {
            self.disk.discard(table);
        }
    }

    fn apply_setup(&self, progress: &mut ApplyProgress, setup: Arc<Setup>, position: Position) {
        let old = std::mem::replace(&mut progress.meta.setup, setup.clone());
        // The setup changes first, so that a reader who finds a table gone also finds that its space is.
        self.setup.send_replace(setup.clone());
        let is_dropped = |id| setup.space(id).is_none();
        if old.config.spaces.iter().chain(&old.local_spaces).any(|space| is_dropped(space.id)) {
            let mut dropped = Vec::new();
            for (_, slot) in self.buckets.iter() {
                if let Some(bucket) = &mut *slot.lock() {
                    let tables = &mut Arc::make_mut(bucket).tables;
                    dropped.extend(tables.extract_if(.., |table| is_dropped(table.space)));
                }
            }
            if !progress.is_replaying() {
                progress.dropped.extend(dropped.iter().filter(|t| t.on_disk).map(|table| table.id));
            }
            self.disk.discard(dropped);
        }
        let feeds = &setup.config.feeds;
        progress.meta.holds.retain(|reader, _| feeds.contains(reader));
        let start = if old.is_unknown_to_feeds() { Position::default() } else { position };
        for feed in feeds {
            progress.meta.holds.entry(feed.clone()).or_insert(start);
        }
    }
}

impl ApplyProgress {
    /// Whether the LSM tree already reflects the entry that is being applied.
    fn is_replaying(&self) -> bool {
        self.meta.entries() <= self.flushed
    }
}
