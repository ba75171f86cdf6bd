//! A write transaction. It holds its bucket's turn, so the rows that it reads cannot change.
//!
//! Records change without taking a turn; the commit checks that its own has not.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use async_trait::async_trait;
use bucketry_core::journal::{Chunk, Head, Note, Op, OpWriter, Origin, Position, now_ms};
use bucketry_core::record::Record;
use bucketry_core::space::{Engine, SpaceDef};
use bucketry_core::{BucketId, Error, ErrorKind, LOCAL_BUCKET, Result, limits};
use bucketry_engine::{Entry, Scan, Txn};
use bytes::Bytes;

use super::gate::{Effect, Lookup, Turn};
use super::queue::Open;
use super::writes::Writes;
use super::{Session, chunk};
use crate::read::{self, check_index};
use crate::state::rows::Rows;
use crate::state::table::{Table, check_stored};

/// What a frame needs around a transaction, on its way to a follower or a reader.
const WRAPPING_BYTES: usize = 4 << 10;

/// Encoded operations that end a move's transaction.
struct Bulk {
    ops: Bytes,
    on_disk: bool,
    /// Of the chunk that they store.
    number: Option<u64>,
}

/// A table with the transaction's first `writes` writes in it, for scans.
struct Draft {
    rows: Rows,
    writes: usize,
}

/// Counts the transaction among its session's writers.
struct Admission(Arc<Session>);

impl Drop for Admission {
    fn drop(&mut self) {
        self.0.writers.fetch_sub(1, Ordering::SeqCst);
    }
}

pub struct WriteTxn {
    session: Admission,
    bucket: BucketId,
    origin: Origin,
    record: Option<Record>,
    turn: Option<Turn>,
    /// Taken when a local space is first read, so blind writes to one hold nobody up for long.
    local_turn: Option<Turn>,
    writes: Writes,
    bytes: usize,
    drafts: Vec<Draft>,
    bulk: Option<Bulk>,
}

fn check_size(bytes: usize) -> Result<()> {
    limits::check_size("transaction", bytes + WRAPPING_BYTES, limits::TRANSACTION_BYTES)
}

impl WriteTxn {
    pub async fn begin(session: Arc<Session>, bucket: BucketId, origin: Origin) -> Result<Self> {
        session.writers.fetch_add(1, Ordering::SeqCst);
        let admission = Admission(session);
        let (session, gate) = (&admission.0, admission.0.gates.get(bucket));
        if session.is_draining.load(Ordering::SeqCst) {
            return Err(session.not_leader());
        }
        let pause = gate.flight.lock().tracker.as_ref().map(|tracker| tracker.pause);
        if let Some(pause) = pause.filter(|pause| !pause.is_zero()) {
            Box::pin(session.during(tokio::time::sleep(pause))).await?;
        }
        let turn = Some(session.turn(bucket).await?);
        let record = session.latest_record(bucket, &gate.flight.lock());
        session.check()?;
        Ok(Self {
            session: admission,
            bucket,
            origin,
            record,
            turn,
            local_turn: None,
            writes: Writes::default(),
            bytes: 0,
            drafts: Vec::new(),
            bulk: None,
        })
    }

    fn session(&self) -> &Session {
        &self.session.0
    }

    fn home(&self, space: &SpaceDef) -> BucketId {
        if space.is_local() { LOCAL_BUCKET } else { self.bucket }
    }

    async fn lock_for(&mut self, is_local: bool) -> Result<()> {
        if is_local && self.bucket != LOCAL_BUCKET && self.local_turn.is_none() {
            self.local_turn = Some(self.session.0.turn(LOCAL_BUCKET).await?);
        }
        Ok(())
    }

    /// A row as earlier transactions leave it. `None` means that only the LSM tree knows.
    async fn peek(&self, space: &SpaceDef, key: &[u8]) -> Result<Option<Option<Bytes>>> {
        let (session, home) = (self.session(), self.home(space));
        loop {
            let queued = session.gates.get(home).flight.lock().lookup(space.id, key);
            match queued {
                Lookup::Found(row) => return Ok(Some(row)),
                Lookup::After(ticket) => session.settled(Some(ticket)).await?,
                Lookup::Absent => break,
            }
        }
        let copy = |table: &Table| table.peek(key).map(|row| row.map(Bytes::copy_from_slice));
        Ok(session.store.state.peek(home, space.id, |table| table.map_or(Some(None), copy)))
    }

    fn applied_rows(&self, space: &SpaceDef) -> Rows {
        self.session().store.state.view(self.bucket).rows(space)
    }

    /// A table as this transaction sees it.
    async fn rows(&mut self, space: &Arc<SpaceDef>) -> Result<Rows> {
        self.lock_for(space.is_local()).await?;
        let draft = match self.drafts.iter().position(|draft| draft.rows.table.space == space.id) {
            Some(at) => self.drafts.swap_remove(at),
            None => {
                self.session().landed(self.home(space)).await?;
                Draft { rows: self.applied_rows(space), writes: 0 }
            }
        };
        let later = self.writes.list()[draft.writes..].iter().filter(|w| w.space.id == space.id);
        let later: Vec<_> = later.map(|write| (write.key.clone(), write.row.clone())).collect();
        let (mut rows, space) = (draft.rows, space.clone());
        if !later.is_empty() {
            let write = move |mut rows: Rows| {
                later
                    .iter()
                    .try_for_each(|(key, row)| rows.write(&space, key, row.as_deref()).map(drop))?;
                Ok(rows)
            };
            rows = rows.with(&self.session().store.dir.disk, write).await?;
        }
        self.drafts.push(Draft { rows: rows.clone(), writes: self.writes.list().len() });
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
        self.session().store.dir.disk.run(fetch).await
    }

    /// The transaction up to its bulk, unless it changes nothing.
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
                ops.push(
                    &mut txn,
                    (&*write.space).into(),
                    Op::Row { key: &write.key, before, after },
                );
            }
        }
        Ok((txn.len() > head_len || self.bulk.is_some()).then_some(txn))
    }

    /// The record that storing a chunk leaves.
    fn stored_record(&self) -> Option<Record> {
        Some(Record { last_chunk: self.bulk.as_ref()?.number?, ..self.record? })
    }

    fn check_spaces(&self) -> Result<()> {
        let setup = self.session().store.state.setup.borrow();
        match self.writes.list().iter().find(|write| setup.space(write.space.id).is_none()) {
            Some(write) => Err(Error::of(
                ErrorKind::NoSuchSpace,
                format!("space {:?} has been dropped; create it again", write.space.name),
            )),
            None => Ok(()),
        }
    }

    /// Gives the transaction its place in the log, if its record is still the one that it saw.
    fn place(&mut self, open: &mut Open, parts: &[&[u8]]) -> Result<()> {
        let (session, stored) = (&self.session.0, self.stored_record());
        let mut flight = session.gates.get(self.bucket).flight.lock();
        let (seen, latest) = (self.record, session.latest_record(self.bucket, &flight));
        let standing = |record: Option<Record>| record.map(|r| (r.state, r.generation));
        if standing(seen) != standing(latest) || stored.is_some() && seen != latest {
            let cause = format!("bucket {} changed state under a write; run it again", self.bucket);
            return Err(Error::of(ErrorKind::Busy, cause));
        }
        open.push(parts);
        let writes = Arc::new(std::mem::take(&mut self.writes));
        if self.local_turn.is_some() {
            let mut local = session.gates.get(LOCAL_BUCKET).flight.lock();
            local.push(LOCAL_BUCKET, open, Effect::Writes(writes.clone()));
        }
        flight.record = stored.or(flight.record);
        flight.push(self.bucket, open, Effect::Writes(writes));
        if self.bulk.is_some() {
            flight.push(self.bucket, open, Effect::Bulk);
        }
        Ok(())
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
impl Txn for WriteTxn {
    fn record(&self) -> Option<Record> {
        self.record
    }

    fn position(&self) -> Position {
        Position::default()
    }

    async fn get(&mut self, space: &Arc<SpaceDef>, key: &[u8]) -> Result<Option<Bytes>> {
        check_stored(key, None)?;
        if let Some(write) = self.writes.latest(space.id, key) {
            return Ok(write.row.clone());
        }
        self.lock_for(space.is_local()).await?;
        match self.peek(space, key).await? {
            Some(row) => Ok(row),
            None => {
                Box::pin(self.applied_rows(space).fetch(&self.session().store.dir.disk, key)).await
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
        read::scan(rows, &self.session().store.dir.disk, scan).await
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
        let setup = self.session().store.state.setup.borrow().clone();
        let mut targets = Vec::new();
        for space in chunk::spaces(&chunk, &setup)? {
            targets.push((space.clone(), self.rows(space).await?));
        }
        let on_disk = targets.iter().any(|(_, rows)| rows.table.on_disk);
        let restate = move || chunk::restate(chunk, targets);
        let disk = &self.session().store.dir.disk;
        let ops = if on_disk { disk.run(restate).await? } else { restate()? };
        self.bulk = Some(Bulk { ops, on_disk, number: Some(number) });
        Ok(())
    }

    async fn occupied(&mut self) -> Result<Vec<Arc<SpaceDef>>> {
        let setup = self.session().store.state.setup.borrow().clone();
        let mut occupied = Vec::new();
        for space in &setup.config.spaces {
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
            (!ops.is_empty()).then(|| Bulk { ops: ops.into(), on_disk: false, number: None });
        Ok(())
    }

    async fn commit(mut self: Box<Self>) -> Result<()> {
        self.drafts.clear();
        let session = self.session.0.clone();
        let writes_to = |is: fn(&SpaceDef) -> bool| self.writes.list().iter().any(|w| is(&w.space));
        let is_local = writes_to(SpaceDef::is_local);
        let on_disk = self.bulk.as_ref().is_some_and(|bulk| bulk.on_disk)
            || writes_to(|space| space.engine == Engine::Disk);
        if on_disk && !session.store.has_room() {
            Box::pin(session.during(session.store.room())).await??;
        }
        self.check_spaces()?;
        self.lock_for(is_local).await?;
        let before = self.before_images().await?;
        self.writes.weigh(&before);
        let Some(txn) = self.encode(&before)? else { return self.rollback().await };
        let bulk = self.bulk.as_ref().map_or(Bytes::new(), |bulk| bulk.ops.clone());
        check_size(txn.len() + bulk.len())?;
        let place = |open: &mut Open| self.place(open, &[&txn, &bulk]);
        let ((), ticket) = session.enqueue(txn.len() + bulk.len(), place)?;
        drop((self, before, txn, bulk));
        session.outcome(&ticket).await
    }

    async fn rollback(mut self: Box<Self>) -> Result<()> {
        let session = self.session.0.clone();
        let last = |bucket| session.gates.get(bucket).flight.lock().last_ticket();
        let read = [last(self.bucket), self.local_turn.as_ref().and_then(|_| last(LOCAL_BUCKET))];
        drop((self.turn.take(), self));
        for ticket in read {
            session.settled(ticket).await?;
        }
        session.confirm().await
    }
}
