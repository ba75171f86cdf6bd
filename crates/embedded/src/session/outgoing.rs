//! Copying a bucket out: a walk over its rows, then the keys that have changed since it began.
//!
//! Each chunk is read from the latest committed state, so no snapshot is held between chunks.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bucketry_core::journal::{Chunk, Op, OpWriter};
use bucketry_core::record::Record;
use bucketry_core::space::{Engine, SpaceDef};
use bucketry_core::{BucketId, Error, ErrorKind, Result, SpaceId};
use bucketry_engine::Outgoing;
use tokio::time::{Instant, timeout_at};

use super::Session;
use super::gate::Tracker;
use crate::state::rows::{ALL_ROWS, Rows, Span};

/// What an operation takes besides its key and row.
const OP_BYTES: usize = 11;

/// The walk goes through memory spaces and then disk spaces, each in order of id and key.
#[derive(Clone, Default)]
struct Cursor {
    table: (bool, SpaceId),
    key: Vec<u8>,
}

type Source = (Arc<SpaceDef>, Rows);
type Changed = Vec<(SpaceId, Vec<u8>)>;

pub struct Sender {
    session: Arc<Session>,
    bucket: BucketId,
    generation: u64,
    /// Absent once the walk is over.
    cursor: Option<Cursor>,
    /// Taken from the tracker and yet to be returned in a chunk.
    taken: Changed,
}

/// Gathers rows of one kind of space.
struct Packer {
    limit: usize,
    engine: Engine,
    spaces: Vec<SpaceId>,
    rows: u32,
    data: Vec<u8>,
    writer: OpWriter,
}

impl Packer {
    fn new(limit: usize, engine: Engine, expected: usize) -> Self {
        let data = Vec::with_capacity(limit.min(expected) + 128);
        Self { limit, engine, spaces: Vec::new(), rows: 0, data, writer: OpWriter::default() }
    }

    /// Returns whether the row went in. The first always does.
    #[inline]
    fn push(&mut self, space: &SpaceDef, key: &[u8], after: Option<&[u8]>) -> bool {
        let size = OP_BYTES + key.len() + after.map_or(0, <[u8]>::len);
        if self.rows > 0 && self.data.len() + size > self.limit || space.engine != self.engine {
            return false;
        }
        if self.spaces.last() != Some(&space.id) {
            self.spaces.push(space.id);
        }
        self.writer.push(&mut self.data, space.into(), Op::Row { key, before: None, after });
        self.rows += 1;
        true
    }

    fn finish(self) -> Option<Chunk> {
        let Self { engine, spaces, rows, data, .. } = self;
        (rows > 0).then(|| Chunk { engine, spaces, rows, data: data.into() })
    }
}

/// Packs rows from `from` on, and returns where to go on if any are left.
fn walk(sources: &[Source], from: &Cursor, packer: &mut Packer) -> Result<Option<Cursor>> {
    for (space, rows) in sources {
        let table = (rows.table.on_disk, space.id);
        let start = if table == from.table { &from.key[..] } else { &[] };
        if space.engine != packer.engine {
            return Ok(Some(Cursor { table, key: start.to_vec() }));
        }
        let mut next = None;
        rows.visit(Span { start, ..ALL_ROWS }, |key, row| {
            next =
                (!packer.push(space, key, Some(row))).then(|| Cursor { table, key: key.to_vec() });
            next.is_none()
        })?;
        if next.is_some() {
            return Ok(next);
        }
    }
    Ok(None)
}

/// Packs the present rows of some changed keys, and returns how many keys that dealt with.
fn look_up(sources: &[Source], keys: &Changed, packer: &mut Packer) -> Result<usize> {
    for (done, (id, key)) in keys.iter().enumerate() {
        if let Some((space, rows)) = sources.iter().find(|(space, _)| space.id == *id)
            && (space.engine != packer.engine
                || !packer.push(space, key, rows.get(key)?.as_deref()))
        {
            return Ok(done);
        }
    }
    Ok(keys.len())
}

impl Sender {
    pub fn start(session: Arc<Session>, bucket: BucketId, sending: Record) -> Result<Self> {
        session.check()?;
        let generation = sending.generation;
        let mut flight = session.gates.get(bucket).flight.lock();
        let mut tracker = Tracker::new(generation);
        if !tracker.follows(session.store.state.record(bucket)) {
            return Err(not_sending(bucket));
        }
        tracker.freeze = flight.tracker.take().and_then(|earlier| earlier.freeze);
        flight.tracker = Some(Box::new(tracker));
        drop(flight);
        Ok(Self { session, bucket, generation, cursor: Some(Cursor::default()), taken: Vec::new() })
    }

    fn tracker<T>(&self, work: impl FnOnce(&mut Tracker) -> T) -> Result<T> {
        self.session.check()?;
        let mut flight = self.session.gates.get(self.bucket).flight.lock();
        let tracker = flight.tracker.as_deref_mut().filter(|t| t.generation == self.generation);
        tracker.map(work).ok_or_else(|| not_sending(self.bucket))
    }

    /// The bucket's tables, in the order of the walk.
    fn sources(&self) -> Vec<Source> {
        // The setup comes second, so it knows every space of the view that has not been dropped.
        let view = self.session.store.state.view(self.bucket);
        let setup = self.session.store.state.setup.borrow().clone();
        let spaces = view.tables().iter().filter_map(|table| setup.space(table.space));
        let mut sources: Vec<_> = spaces.map(|space| (space.clone(), view.rows(space))).collect();
        sources.sort_by_key(|(space, rows)| (rows.table.on_disk, space.id));
        sources
    }

    async fn pack<T: Send + 'static>(
        &self,
        engine: Engine,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if engine == Engine::Disk { self.session.store.dir.disk.run(work).await } else { work() }
    }

    async fn next_rows(&mut self, from: Cursor, bytes: usize) -> Result<Option<Chunk>> {
        let mut sources = self.sources();
        sources.retain(|(space, rows)| {
            (rows.table.on_disk, space.id) >= from.table && rows.table.rows > 0
        });
        let engine = sources.first().map_or(Engine::Memory, |(space, _)| space.engine);
        let size = |(_, rows): &Source| (rows.table.bytes + 24 * rows.table.rows) as usize;
        let mut packer = Packer::new(bytes, engine, sources.iter().map(size).sum());
        let work = move || Ok((walk(&sources, &from, &mut packer)?, packer.finish()));
        let chunk;
        (self.cursor, chunk) = self.pack(engine, work).await?;
        Ok(chunk)
    }

    async fn next_changes(&mut self, bytes: usize) -> Result<Option<Chunk>> {
        let (sources, keys) = (self.sources(), self.taken.clone());
        let first =
            keys.iter().find_map(|(id, _)| sources.iter().find(|(space, _)| space.id == *id));
        let engine = first.map_or(Engine::Memory, |(space, _)| space.engine);
        let mut packer = Packer::new(bytes, engine, 0);
        let work = move || Ok((look_up(&sources, &keys, &mut packer)?, packer.finish()));
        let (done, chunk) = self.pack(engine, work).await?;
        self.taken.drain(..done);
        Ok(chunk)
    }
}

fn take_changed(tracker: &mut Tracker, bytes: usize) -> Changed {
    let (mut taken, mut total) = (Vec::new(), 0);
    while let Some(entry) = tracker.changed.first_entry() {
        total += OP_BYTES + entry.get();
        if total > bytes && !taken.is_empty() {
            break;
        }
        tracker.changed_bytes -= entry.get();
        taken.push(entry.remove_entry().0);
    }
    taken
}

fn not_sending(bucket: BucketId) -> Error {
    Error::blocked(format!(
        "bucket {bucket} is not being sent at this generation; start a new move"
    ))
}

#[async_trait]
impl Outgoing for Sender {
    async fn next(&mut self, bytes: usize) -> Result<Option<Chunk>> {
        loop {
            self.tracker(|_| ())?;
            let chunk = if let Some(cursor) = self.cursor.clone() {
                self.next_rows(cursor, bytes).await?
            } else {
                if self.taken.is_empty() {
                    self.taken = self.tracker(|tracker| take_changed(tracker, bytes))?;
                }
                if self.taken.is_empty() {
                    return Ok(None);
                }
                self.next_changes(bytes).await?
            };
            if chunk.is_some() {
                return self.session.check().map(|()| chunk);
            }
        }
    }

    fn is_copied(&self) -> bool {
        self.cursor.is_none()
    }

    async fn backlog(&mut self) -> Result<usize> {
        let taken: usize = self.taken.iter().map(|(_, key)| key.len()).sum();
        self.tracker(|tracker| tracker.changed_bytes + taken)
    }

    async fn slow_writers(&mut self, pause: Duration) -> Result<()> {
        self.tracker(|tracker| tracker.pause = pause)
    }

    async fn freeze(&mut self, by: Instant) -> Result<()> {
        if self.tracker(|tracker| tracker.freeze.is_some())? {
            return Ok(());
        }
        let (session, bucket) = (&self.session, self.bucket);
        let held_up = |cause: &str| {
            let message =
                format!("bucket {bucket} could not be frozen in time, as {cause}; try again");
            Error::of(ErrorKind::Timeout, message)
        };
        let turn = timeout_at(by, session.turn(bucket)).await;
        let turn = turn.map_err(|_| held_up("a write transaction on it is still running"))??;
        let landed = timeout_at(by, session.landed(bucket)).await;
        landed.map_err(|_| held_up("its last writes are still waiting for the log"))??;
        self.tracker(|tracker| tracker.freeze = Some(turn))
    }
}
