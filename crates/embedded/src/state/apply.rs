//! Applying a committed entry. It reads nothing from disk: operations carry their before images.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bucketry_core::config::Setup;
use bucketry_core::journal::{Note, Op, Ops, Position, Txn};
use bucketry_core::msgpack::Reader;
use bucketry_core::record::BucketState;
use bucketry_core::space::SpaceDef;
use bucketry_core::{BucketId, LOCAL_BUCKET, Result};
use openraft::EntryPayload;

use super::table::Table;
use super::{Bucket, Core, State, edit};
use crate::per_bucket::check_bucket;
use crate::raft::{Entry, Members};

/// A dropped table larger than this is freed on another thread.
const FREED_IN_PLACE_BYTES: u64 = 256 << 10;

/// The encoded transactions of an entry, each behind its length.
pub fn transactions(entry: &Entry) -> impl Iterator<Item = Result<(Position, &[u8])>> {
    let batch = match &entry.payload {
        EntryPayload::Normal(batch) if batch.era().is_none() => &batch.0[..],
        _ => &[],
    };
    let mut reader = Reader::new(batch);
    (1..).map_while(move |number| {
        let txn = (!reader.rest().is_empty()).then(|| reader.long())?;
        let txn = txn.inspect_err(|_| reader = Reader::new(&[]));
        Some(txn.map(|txn| (Position::new(entry.log_id.index, number), txn)))
    })
}

impl State {
    /// An error means that this release cannot read the entry, and that the member must stop.
    pub fn apply(&self, entry: &Entry) -> Result<()> {
        let core = &mut *self.core.lock();
        let before = core.changed_bytes;
        core.meta.applied = Some(entry.log_id);
        core.meta.eras.note(entry);
        if let EntryPayload::Membership(members) = &entry.payload {
            core.meta.members = Members::new(Some(entry.log_id), members.clone());
        }
        let mut setup = core.meta.setup.clone();
        for txn in transactions(entry) {
            let (position, txn) = txn?;
            let txn = Txn::parse(txn)?;
            let note = txn.note()?;
            self.apply_to_bucket(core, &setup, &txn, note.as_ref(), position)?;
            match note {
                Some(Note::Setup(new)) => {
                    setup = new;
                    self.apply_setup(core, setup.clone(), position);
                }
                Some(Note::Hold(reader, to)) => {
                    core.meta.holds.entry(reader).and_modify(|at| *at = to.min(position).max(*at));
                }
                Some(Note::Record(..)) | None => {}
            }
        }
        self.unflushed_bytes.fetch_add(core.changed_bytes - before, Ordering::Relaxed);
        self.applied.send_replace(core.meta.entries());
        Ok(())
    }

    /// Readers see all of a transaction or none of it. Every reader also takes the lock of the
    /// local spaces, so their operations come last and hold it briefly.
    fn apply_to_bucket(
        &self,
        core: &mut Core,
        setup: &Setup,
        txn: &Txn<'_>,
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
                core.meta.handed_over = position;
            }
        }
        let (mut local, mut space) = (Vec::new(), None::<&Arc<SpaceDef>>);
        for op in Ops::new(txn.ops) {
            let (tag, op) = op?;
            space = space.filter(|space| space.id == tag.id).or_else(|| setup.space(tag.id));
            match space {
                Some(space) if space.is_local() && id != LOCAL_BUCKET => local.push((space, op)),
                Some(space) => self.apply_op(core, id, bucket, space, op),
                // It was dropped while the transaction was on its way.
                None => {}
            }
        }
        if !local.is_empty() {
            let mut slot = self.buckets.get(LOCAL_BUCKET).lock();
            for (space, op) in local {
                self.apply_op(core, LOCAL_BUCKET, edit(&mut slot), space, op);
            }
        }
        Ok(())
    }

    #[inline]
    fn apply_op(
        &self,
        core: &mut Core,
        id: BucketId,
        bucket: &mut Bucket,
        space: &SpaceDef,
        op: Op<'_>,
    ) {
        let place = bucket.place_of(space.id);
        let Op::Row { key, before, after } = op else {
            return place
                .into_iter()
                .for_each(|at| self.drop_table(core, bucket.tables.remove(at)));
        };
        let at = place.unwrap_or_else(|at| {
            bucket.tables.reserve_exact(1);
            bucket.tables.insert(at, Table::new(space, core.meta.next_table));
            core.meta.next_table += 1;
            at
        });
        let table = &mut bucket.tables[at];
        if !table.on_disk {
            table.write(space, key, before, after);
        } else if core.is_replaying() {
            table.tally(before, after);
            table.flushed = true;
        } else {
            if table.map.is_empty() {
                core.changed.insert(id);
            }
            core.changed_bytes += table.write(space, key, before, after) as u64;
        }
    }

    fn drop_table(&self, core: &mut Core, table: Table) {
        if table.on_disk && !core.is_replaying() {
            core.dropped.push(table.id);
        }
        if table.bytes > FREED_IN_PLACE_BYTES {
            self.disk.discard(table);
        }
    }

    fn apply_setup(&self, core: &mut Core, setup: Arc<Setup>, position: Position) {
        let old = std::mem::replace(&mut core.meta.setup, setup.clone());
        // First, so that a reader who finds a table gone also finds that its space is.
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
            if !core.is_replaying() {
                core.dropped.extend(dropped.iter().filter(|t| t.on_disk).map(|table| table.id));
            }
            self.disk.discard(dropped);
        }
        let feeds = &setup.config.feeds;
        core.meta.holds.retain(|reader, _| feeds.contains(reader));
        for feed in feeds {
            core.meta.holds.entry(feed.clone()).or_insert(position);
        }
    }
}

impl Core {
    /// Whether the LSM tree already reflects the entry that is being applied.
    fn is_replaying(&self) -> bool {
        self.meta.entries() <= self.flushed
    }
}
