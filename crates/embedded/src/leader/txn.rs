//! A write transaction.
//!
//! It holds its bucket's lock, so the rows that it reads cannot change, and it keeps its writes to
//! itself until the commit. The commit encodes them with the rows that they replace, queues them,
//! releases the lock, and waits for the batch. A transaction that writes nothing still waits for
//! the queued ones that it may have read, so no caller learns of a write that is later refused.
//!
//! A bucket's record changes without the lock, so the commit checks that the state and the
//! generation are still those that the transaction began with.

use std::sync::Arc;

use async_trait::async_trait;
use bucketry_core::journal::{Chunk, Head, Note, Op, OpWriter, Origin, Position, now_ms};
use bucketry_core::record::{BucketState, Record};
use bucketry_core::space::{Engine, Purpose, SpaceDef};
use bucketry_core::{BucketId, Error, ErrorKind, LOCAL_BUCKET, Result, limits};
use bucketry_engine::{EngineTxn, Entry, Scan};
use bytes::Bytes;

use super::batch::{Completion, OpenBatch};
use super::bucket::{BucketGuard, Effect, Lookup};
use super::chunk;
use super::queue::{ActiveWriter, CommitQueue};
use super::write_set::WriteSet;
use crate::state::bucket::BucketView;
use crate::state::rows::TableView;
use crate::state::table::{BucketTable, check_stored};
use crate::store::read::{self, check_index};

/// The size limit leaves this much room for the message that carries a transaction.
const WRAPPING_BYTES: usize = 4 << 10;

/// Encoded operations that end a move's transaction.
struct BulkOps {
    ops: Bytes,
    on_disk: bool,
    /// The number of the chunk that the operations store.
    number: Option<u64>,
}

/// A table with the transaction's first `writes` writes in it, for scans.
struct ScanCopy {
    rows: TableView,
    writes: usize,
}

pub struct WriteTxn {
    writer: ActiveWriter,
    bucket: BucketId,
    origin: Origin,
    record: Option<Record>,
    lock: Option<BucketGuard>,
    /// All buckets share this lock, so it is taken late: at the first read of a local space, or
    /// else at the commit.
    local_lock: Option<BucketGuard>,
    writes: WriteSet,
    bytes: usize,
    scan_copies: Vec<ScanCopy>,
    /// The copies of shared spaces, as of their first read. Locking them would make all of a
    /// replicaset's procedures take turns.
    shared: Option<BucketView>,
    bulk: Option<BulkOps>,
}

fn check_size(bytes: usize) -> Result<()> {
    limits::check_size("transaction", bytes + WRAPPING_BYTES, limits::TRANSACTION_BYTES)
}

impl WriteTxn {
    pub async fn begin(queue: Arc<CommitQueue>, bucket: BucketId, origin: Origin) -> Result<Self> {
        let writer = ActiveWriter::admit(queue)?;
        let queue = &writer.0;
        let pause = queue.pending(bucket).tracker.as_ref().map(|tracker| tracker.pause);
        if let Some(pause) = pause.filter(|pause| !pause.is_zero()) {
            Box::pin(queue.lease.during(tokio::time::sleep(pause))).await?;
        }
        let lock = queue.lock_bucket(bucket).await?;
        Self::holding(writer, lock, bucket, origin)
    }

    /// Queues a transaction that puts one row of a memory space, if nothing need be waited for.
    pub fn put_at_once(
        queue: &Arc<CommitQueue>,
        bucket: BucketId,
        space: &Arc<SpaceDef>,
        key: Vec<u8>,
        row: &[u8],
    ) -> Option<Completion> {
        check_stored(&key, Some(row))
            .ok()
            .filter(|()| space.engine == Engine::Memory && !space.is_local())?;
        let (writer, lock) =
            (ActiveWriter::admit(queue.clone()).ok()?, queue.try_lock_bucket(bucket)?);
        let mut txn = Self::holding(writer, lock, bucket, Origin::User).ok()?;
        // A bucket that is being sent may have to slow its writers, which only `begin` does.
        txn.record.filter(|record| record.state == BucketState::Active)?;
        let before = [txn.peek_at_once(space, &key).ok()??];
        txn.bytes = key.len() + row.len();
        txn.writes.push(space.clone(), key, Some(Bytes::copy_from_slice(row)));
        // The row was checked before the bucket was locked, and the space may have gained an index since.
        let is_current = queue
            .store
            .state
            .setup
            .borrow()
            .space(space.id)
            .is_some_and(|now| Arc::ptr_eq(now, space));
        is_current.then(|| txn.enqueue(&before).ok())??
    }

    fn holding(
        writer: ActiveWriter,
        lock: BucketGuard,
        bucket: BucketId,
        origin: Origin,
    ) -> Result<Self> {
        let (queue, lock) = (&writer.0, Some(lock));
        let record = queue.latest_record(bucket, &queue.pending(bucket));
        queue.lease.check()?;
        Ok(Self {
            writer,
            bucket,
            origin,
            record,
            lock,
            local_lock: None,
            writes: WriteSet::default(),
            bytes: 0,
            scan_copies: Vec::new(),
            shared: None,
            bulk: None,
        })
    }

    fn queue(&self) -> &CommitQueue {
        &self.writer.0
    }

    fn bucket_of(&self, space: &SpaceDef) -> BucketId {
        if space.is_local() { LOCAL_BUCKET } else { self.bucket }
    }

    async fn lock_for(&mut self, is_local: bool) -> Result<()> {
        if is_local && self.bucket != LOCAL_BUCKET && self.local_lock.is_none() {
            self.local_lock = Some(self.writer.0.lock_bucket(LOCAL_BUCKET).await?);
        }
        Ok(())
    }

    /// A row as earlier transactions leave it. `None` means that only the LSM tree knows.
    async fn peek(&self, space: &SpaceDef, key: &[u8]) -> Result<Option<Option<Bytes>>> {
        loop {
            match self.peek_at_once(space, key) {
                Ok(row) => return Ok(row),
                Err(completion) => self.queue().wait_for(Some(completion)).await?,
            }
        }
    }

    /// Like [`peek`](Self::peek), and the error is the batch that must first be applied.
    fn peek_at_once(
        &self,
        space: &SpaceDef,
        key: &[u8],
    ) -> Result<Option<Option<Bytes>>, Completion> {
        let (queue, bucket) = (self.queue(), self.bucket_of(space));
        match queue.pending(bucket).lookup(space.id, key) {
            Lookup::Found(row) => return Ok(Some(row)),
            Lookup::After(completion) => return Err(completion),
            Lookup::Absent => {}
        }
        let copy = |table: &BucketTable| table.peek(key).map(|row| row.map(Bytes::copy_from_slice));
        Ok(queue
            .store
            .state
            .peek(bucket, |data| data.table(space.id).map(copy))
            .unwrap_or(Some(None)))
    }

    fn applied_rows(&self, space: &SpaceDef) -> TableView {
        self.queue().store.state.view(self.bucket).rows(space)
    }

    fn shared_rows(&mut self, space: &SpaceDef) -> Option<TableView> {
        let state = &self.writer.0.store.state;
        (space.purpose == Purpose::Copy && self.bucket != LOCAL_BUCKET)
            .then(|| self.shared.get_or_insert_with(|| state.view(LOCAL_BUCKET)).rows(space))
    }

    /// A table as this transaction sees it.
    async fn rows(&mut self, space: &Arc<SpaceDef>) -> Result<TableView> {
        if let Some(rows) = self.shared_rows(space) {
            return Ok(rows);
        }
        self.lock_for(space.is_local()).await?;
        let copy = match self.scan_copies.iter().position(|it| it.rows.table.space == space.id) {
            Some(at) => self.scan_copies.swap_remove(at),
            None => {
                self.queue().wait_applied(self.bucket_of(space)).await?;
                ScanCopy { rows: self.applied_rows(space), writes: 0 }
            }
        };
        let later = self.writes.list()[copy.writes..].iter().filter(|w| w.space.id == space.id);
        let later: Vec<_> = later.map(|write| (write.key.clone(), write.row.clone())).collect();
        let (mut rows, space) = (copy.rows, space.clone());
        if !later.is_empty() {
            let write = move |mut rows: TableView| {
                for (key, row) in later {
                    rows.write(&space, &key, row.as_deref())?;
                }
                Ok(rows)
            };
            rows = rows.with(&self.queue().store.dir.disk, write).await?;
        }
        self.scan_copies.push(ScanCopy { rows: rows.clone(), writes: self.writes.list().len() });
        Ok(rows)
    }

    /// For each write, the row that it replaces.
    async fn before_images(&self) -> Result<Vec<Option<Bytes>>> {
        let writes = self.writes.list();
        let (mut images, mut on_disk, mut bytes) =
            (Vec::with_capacity(writes.len()), Vec::new(), 0);
        for write in writes {
            let image = match write.replaces {
                Some(earlier) => Some(writes[earlier].row.clone()),
                None => self.peek(&write.space, &write.key).await?,
            };
            if image.is_none() {
                on_disk.push((images.len(), self.applied_rows(&write.space), write.key.clone()));
            }
            bytes += images.push_mut(image.flatten()).as_ref().map_or(0, Bytes::len);
            check_size(bytes)?;
        }
        if on_disk.is_empty() {
            return Ok(images);
        }
        let fetch = move || {
            for (at, rows, key) in on_disk {
                images[at] = rows.get(&key)?;
                bytes += images[at].as_ref().map_or(0, Bytes::len);
                check_size(bytes)?;
            }
            Ok(images)
        };
        self.queue().store.dir.disk.run(fetch).await
    }

    /// Encodes all but the bulk operations. Returns `None` if the transaction changes nothing.
    fn encode(&self, before: &[Option<Bytes>]) -> Result<Option<Vec<u8>>> {
        let size = before.iter().flatten().map(Bytes::len).sum::<usize>() + self.bytes;
        let mut txn = Vec::with_capacity(size + 128);
        let epoch = self.record.map_or(0, |record| record.epoch());
        let head = Head { origin: self.origin, bucket: self.bucket, epoch, time_ms: now_ms() };
        let note = self.stored_record().map(|record| Note::Record(Some(record.state), record));
        head.write(&mut txn, note.as_ref())?;
        let (head_len, mut ops) = (txn.len(), OpWriter::default());
        for (write, before) in self.writes.list().iter().zip(before) {
            let (before, after) = (before.as_deref(), write.row.as_deref());
            if before.or(after).is_some() {
                let op = Op::Row { key: &write.key, before, after };
                ops.push(&mut txn, (&*write.space).into(), op);
            }
        }
        Ok((txn.len() > head_len || self.bulk.is_some()).then_some(txn))
    }

    /// The record that storing a chunk leaves.
    fn stored_record(&self) -> Option<Record> {
        Some(Record { last_chunk: self.bulk.as_ref()?.number?, ..self.record? })
    }

    fn check_spaces(&self) -> Result<()> {
        let setup = self.queue().store.state.setup.borrow();
        match self.writes.list().iter().find(|write| setup.space(write.space.id).is_none()) {
            Some(write) => Err(Error::of(
                ErrorKind::NoSuchSpace,
                format!("space {:?} has been dropped; create it again", write.space.name),
            )),
            None => Ok(()),
        }
    }

    /// Gives the transaction its place in the log, if its record is still the one that it saw.
    fn place(&mut self, batch: &mut OpenBatch, parts: &[&[u8]]) -> Result<()> {
        let (queue, stored) = (&self.writer.0, self.stored_record());
        let mut pending = queue.pending(self.bucket);
        let (seen, latest) = (self.record, queue.latest_record(self.bucket, &pending));
        let state_of = |record: Option<Record>| record.map(|r| (r.state, r.generation));
        if state_of(seen) != state_of(latest) || stored.is_some() && seen != latest {
            let cause = format!("bucket {} changed state under a write; run it again", self.bucket);
            return Err(Error::of(ErrorKind::Busy, cause));
        }
        batch.push(parts);
        let writes = Arc::new(std::mem::take(&mut self.writes));
        if self.local_lock.is_some() {
            let mut local = queue.pending(LOCAL_BUCKET);
            local.push(LOCAL_BUCKET, batch, Effect::Writes(writes.clone()));
        }
        pending.record = stored.or(pending.record);
        pending.push(self.bucket, batch, Effect::Writes(writes));
        if self.bulk.is_some() {
            pending.push(self.bucket, batch, Effect::Bulk);
        }
        Ok(())
    }

    /// Returns `None` if the transaction changes nothing.
    fn enqueue(&mut self, before: &[Option<Bytes>]) -> Result<Option<Completion>> {
        self.writes.note_old_sizes(before);
        let Some(txn) = self.encode(before)? else { return Ok(None) };
        let bulk = self.bulk.as_ref().map_or(Bytes::new(), |bulk| bulk.ops.clone());
        check_size(txn.len() + bulk.len())?;
        let queue = self.writer.0.clone();
        let place = |batch: &mut OpenBatch| self.place(batch, &[&txn, &bulk]);
        queue.enqueue(txn.len() + bulk.len(), place).map(|((), completion)| Some(completion))
    }

    fn check_move(&self) -> Result<()> {
        match self.origin == Origin::Move && self.bucket != LOCAL_BUCKET && self.bulk.is_none() {
            true => Ok(()),
            false => {
                Err(Error::invalid("only a move stores or clears rows, once in a transaction"))
            }
        }
    }
}

#[async_trait]
impl EngineTxn for WriteTxn {
    fn record(&self) -> Option<Record> {
        self.record
    }

    fn position(&self) -> Position {
        Position::default()
    }

    async fn get(&mut self, space: &Arc<SpaceDef>, key: &[u8]) -> Result<Option<Bytes>> {
        check_stored(key, None)?;
        if let Some(rows) = self.shared_rows(space) {
            return Box::pin(rows.fetch(&self.queue().store.dir.disk, key)).await;
        }
        if let Some(write) = self.writes.latest(space.id, key) {
            return Ok(write.row.clone());
        }
        self.lock_for(space.is_local()).await?;
        match self.peek(space, key).await? {
            Some(row) => Ok(row),
            None => {
                Box::pin(self.applied_rows(space).fetch(&self.queue().store.dir.disk, key)).await
            }
        }
    }

    async fn write(
        &mut self,
        space: &Arc<SpaceDef>,
        key: Vec<u8>,
        row: Option<Bytes>,
    ) -> Result<()> {
        check_stored(&key, row.as_deref())?;
        if self.bucket == LOCAL_BUCKET && !space.is_local() {
            return Err(Error::invalid(format!(
                "space {:?} is sharded; name a bucket",
                space.name
            )));
        }
        let bytes = self.bytes + 16 + key.len() + row.as_ref().map_or(0, Bytes::len);
        check_size(bytes)?;
        self.bytes = bytes;
        self.writes.push(space.clone(), key, row);
        Ok(())
    }

    async fn scan(&mut self, space: &Arc<SpaceDef>, scan: &Scan) -> Result<Vec<Entry>> {
        check_index(space, scan)?;
        let rows = self.rows(space).await?;
        read::scan(rows, &self.queue().store.dir.disk, scan).await
    }

    async fn count(&mut self, space: &Arc<SpaceDef>) -> Result<u64> {
        Ok(self.rows(space).await?.table.rows)
    }

    async fn store(&mut self, chunk: Chunk, number: u64) -> Result<()> {
        self.check_move()?;
        if self.record.is_none() {
            return Err(Error::invalid(
                "a chunk is stored only under a record; begin the move first",
            ));
        }
        let setup = self.queue().store.state.setup.borrow().clone();
        let mut targets = Vec::new();
        for space in chunk::spaces(&chunk, &setup)? {
            targets.push((space.clone(), self.rows(space).await?));
        }
        let on_disk = targets.iter().any(|(_, rows)| rows.table.on_disk);
        let to_ops = move || chunk::to_ops(chunk, targets);
        let disk = &self.queue().store.dir.disk;
        let ops = if on_disk { disk.run(to_ops).await? } else { to_ops()? };
        self.bulk = Some(BulkOps { ops, on_disk, number: Some(number) });
        Ok(())
    }

    async fn occupied(&mut self) -> Result<Vec<Arc<SpaceDef>>> {
        let setup = self.queue().store.state.setup.borrow().clone();
        let mut occupied = Vec::new();
        for space in setup.config.spaces.iter().filter(|space| !space.is_local()) {
            if self.count(space).await? > 0 {
                occupied.push(space.clone());
            }
        }
        Ok(occupied)
    }

    async fn clear(&mut self, spaces: &[Arc<SpaceDef>]) -> Result<()> {
        self.check_move()?;
        let (mut ops, mut writer) = (Vec::new(), OpWriter::default());
        for space in spaces.iter().filter(|space| !space.is_local()) {
            writer.push(&mut ops, (&**space).into(), Op::DropBucket);
        }
        self.bulk =
            (!ops.is_empty()).then(|| BulkOps { ops: ops.into(), on_disk: false, number: None });
        Ok(())
    }

    async fn commit(mut self: Box<Self>) -> Result<()> {
        self.scan_copies.clear();
        let queue = self.writer.0.clone();
        let writes_to = |is: fn(&SpaceDef) -> bool| self.writes.list().iter().any(|w| is(&w.space));
        let is_local = writes_to(SpaceDef::is_local);
        let on_disk = self.bulk.as_ref().is_some_and(|bulk| bulk.on_disk)
            || writes_to(|space| space.engine == Engine::Disk);
        if on_disk && !queue.store.has_room() {
            Box::pin(queue.lease.during(queue.store.room())).await??;
        }
        self.check_spaces()?;
        self.lock_for(is_local).await?;
        let before = self.before_images().await?;
        let Some(completion) = self.enqueue(&before)? else { return self.rollback().await };
        drop((self, before));
        queue.outcome(&completion).await
    }

    async fn rollback(mut self: Box<Self>) -> Result<()> {
        let queue = self.writer.0.clone();
        let last = |bucket| queue.pending(bucket).last_completion();
        let read = [last(self.bucket), self.local_lock.as_ref().and_then(|_| last(LOCAL_BUCKET))];
        drop((self.lock.take(), self));
        for completion in read {
            queue.wait_for(completion).await?;
        }
        queue.lease.confirm().await
    }
}
