//! Turns decoded commits into journal transactions, by the setup and records of their time.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketry_protocol::config::Setup;
use bucketry_protocol::journal::{Head, Note, Op, OpWriter, Origin, Position, push_to_page};
use bucketry_protocol::record::BucketState;
use bucketry_protocol::space::SpaceDef;
use bucketry_protocol::{BucketId, CATALOG_BUCKET, Error, ErrorKind, LOCAL_BUCKET, Result, limits};
use rustc_hash::FxHashMap;

use super::Label;
use super::pgoutput::{Message, Tuple};
use crate::postgres::records::Stored;
use crate::postgres::schema::{decode_setup, spaces};
use crate::postgres::table::{BUCKET, key_of, own_name, pack_row};
use crate::postgres::values::{Kind, unhex};

/// A larger commit is given in several parts, so that memory and frames stay bounded.
const PART_BYTES: usize = 16 << 20;
const ROW_CHANGE_BYTES: usize = limits::FRAME_BYTES - PART_BYTES - (1 << 20);

pub struct Relation {
    /// The bare name if it is in the schema `bucketry`, and the qualified, quoted one otherwise.
    pub name: String,
    pub own: bool,
    pub columns: Vec<(String, Kind)>,
}

/// What has been assembled since it was last taken.
#[derive(Default)]
pub struct Output {
    pub page: Vec<u8>,
    pub epochs: BTreeMap<BucketId, u64>,
    pub setup: Option<Vec<u8>>,
    /// The last change of a record to `sent`.
    pub sent: Option<Position>,
    /// Someone waits for the log to get this far.
    pub ticked: bool,
}

/// One bucket's share of a commit.
#[derive(Default)]
struct Part {
    bucket: Option<BucketId>,
    ops: Vec<u8>,
    writer: OpWriter,
}

#[derive(Default)]
struct Commit {
    lsn: u64,
    time_ms: u64,
    emitted: u32,
    moving: bool,
    ticked: bool,
    label: Option<Label>,
    cleared: Option<u32>,
    parts: Vec<Part>,
    places: FxHashMap<BucketId, usize>,
    bytes: usize,
}

pub struct Assembler {
    setup: Arc<Setup>,
    epochs: FxHashMap<BucketId, u64>,
    relations: FxHashMap<u32, (Arc<Relation>, Option<Arc<SpaceDef>>)>,
    commit: Commit,
    in_commit: bool,
    /// All up to here is in `output` or was in an earlier one.
    pub through: Position,
    pub output: Output,
}

/// The log cannot go on from here, and starts afresh.
fn lost(why: String) -> Error {
    Error::of(ErrorKind::Gap, why)
}

impl Assembler {
    pub fn new(through: Position, setup: Arc<Setup>, epochs: FxHashMap<BucketId, u64>) -> Self {
        let (relations, commit, output) = Default::default();
        Self { setup, epochs, relations, commit, in_commit: false, through, output }
    }

    pub fn describe(&mut self, oid: u32, relation: Relation) {
        let space = space_of(&self.setup, &relation);
        self.relations.insert(oid, (Arc::new(relation), space));
    }

    pub fn is_in_move(&self) -> bool {
        self.in_commit && self.commit.moving
    }

    /// Every commit before `lsn` has been given.
    pub fn pass(&mut self, lsn: u64) {
        if !self.in_commit {
            self.through = self.through.max(Position::new(lsn.saturating_sub(1), 0));
        }
    }

    pub fn take(&mut self, message: Message<'_>) -> Result<()> {
        match message {
            Message::Begin { commit_lsn: lsn, time_ms } => {
                (self.commit, self.in_commit) =
                    (Commit { lsn, time_ms, ..Commit::default() }, true);
            }
            Message::Commit { end_lsn } => {
                self.emit_parts()?;
                self.in_commit = false;
                self.output.ticked |= self.commit.ticked;
                self.pass(end_lsn);
            }
            Message::Origin(name) => self.commit.moving = name.starts_with("bucketry_move_"),
            Message::Logical { prefix: "bucketry", content: b"" } => self.commit.ticked = true,
            Message::Logical { prefix: "bucketry", content } => {
                self.commit.label = Label::parse(content)
            }
            Message::Change { oid, old, new } => self.change(oid, old, new)?,
            Message::Untold { oid } => {
                let (relation, _) = self.relation(oid)?;
                return Err(lost(format!(
                    "{} was truncated, or changed without REPLICA IDENTITY FULL",
                    relation.name
                )));
            }
            Message::Relation { .. } | Message::Logical { .. } | Message::Other => {}
        }
        Ok(())
    }

    fn relation(&self, oid: u32) -> Result<(Arc<Relation>, Option<Arc<SpaceDef>>)> {
        self.relations
            .get(&oid)
            .cloned()
            .ok_or_else(|| lost(format!("table {oid} was not described")))
    }

    fn change(&mut self, oid: u32, old: Option<Tuple<'_>>, new: Option<Tuple<'_>>) -> Result<()> {
        let (relation, space) = self.relation(oid)?;
        let Some(space) = space else {
            return match (relation.own, relation.name.as_str(), new) {
                (true, "_bucket", Some(new)) => self.record_changed(old, new),
                (true, "_setup", Some(new)) => self.setup_changed(new),
                (_, name, _) => {
                    Err(lost(format!("{name} is published and is no space; was it renamed?")))
                }
            };
        };
        let clearing = self.commit.label.filter(|label| label.clearing && !space.is_local());
        if let Some(label) = clearing {
            if self.commit.cleared.replace(oid) != Some(oid) {
                self.push(Some(label.bucket), &space, Op::DropBucket);
            }
            return Ok(());
        }
        let image =
            |tuple: Option<Tuple<'_>>| tuple.map(|t| Image::of(&space, &relation, t)).transpose();
        match (image(old)?, image(new)?) {
            (Some(old), Some(new)) if (old.bucket, &old.key) == (new.bucket, &new.key) => {
                self.push_row(&space, &new, Some(&old.row), Some(&new.row))?;
            }
            (old, new) => {
                old.map(|old| self.push_row(&space, &old, Some(&old.row), None)).transpose()?;
                new.map(|new| self.push_row(&space, &new, None, Some(&new.row))).transpose()?;
            }
        }
        // A move's transaction is no larger than a chunk, and its marker must cover all of it.
        if self.commit.bytes > PART_BYTES && !self.commit.moving {
            self.emit_parts()
        } else {
            Ok(())
        }
    }

    fn push_row(
        &mut self,
        space: &SpaceDef,
        Image { bucket, key, .. }: &Image,
        before: Option<&[u8]>,
        after: Option<&[u8]>,
    ) -> Result<()> {
        // A chunk's size does not bound the rows that it deletes.
        let before = before.filter(|_| !self.commit.moving || space.is_local());
        let size: usize = before.iter().chain(&after).map(|row| row.len()).sum();
        if size > ROW_CHANGE_BYTES || key.len() > u16::MAX.into() {
            return Err(lost(format!(
                "a change of {size} bytes to {} is too large to read",
                space.name
            )));
        }
        self.push(
            Some(*bucket).filter(|_| !space.is_local()),
            space,
            Op::Row { key, before, after },
        );
        self.commit.bytes += size + key.len();
        Ok(())
    }

    /// Local rows go with the commit's first bucket.
    fn push(&mut self, bucket: Option<BucketId>, space: &SpaceDef, op: Op<'_>) {
        let Commit { parts, places, .. } = &mut self.commit;
        let next = places.len();
        let place = bucket.map_or(0, |bucket| *places.entry(bucket).or_insert(next));
        parts.resize_with(parts.len().max(place + 1), Part::default);
        let part = &mut parts[place];
        part.bucket = part.bucket.or(bucket);
        part.writer.push(&mut part.ops, space.into(), op);
    }

    fn emit_parts(&mut self) -> Result<()> {
        let label = self.commit.label;
        self.commit.places.clear();
        self.commit.bytes = 0;
        for part in std::mem::take(&mut self.commit.parts) {
            let bucket = part.bucket.or(label.map(|label| label.bucket)).unwrap_or(LOCAL_BUCKET);
            let origin = label.map_or(Origin::User, |label| label.origin);
            self.emit(origin, bucket, None, &part.ops)?;
        }
        Ok(())
    }

    /// After a restart within a large commit, its first parts come again.
    fn emit(
        &mut self,
        origin: Origin,
        bucket: BucketId,
        note: Option<&Note>,
        ops: &[u8],
    ) -> Result<()> {
        let position = Position::new(self.commit.lsn, self.commit.emitted);
        self.commit.emitted += 1;
        if position > self.through {
            let epoch = self.epochs.get(&bucket).copied().unwrap_or(0);
            let mut txn = Vec::with_capacity(ops.len() + 64);
            Head { origin, bucket, epoch, time_ms: self.commit.time_ms }.write(&mut txn, note)?;
            txn.extend_from_slice(ops);
            push_to_page(&mut self.output.page, position, &txn);
            self.through = position;
        }
        Ok(())
    }

    fn record_changed(&mut self, old: Option<Tuple<'_>>, new: Tuple<'_>) -> Result<()> {
        let stored = |tuple: Tuple<'_>| Stored::from_columns(tuple.into_iter().flatten());
        let (old, Stored { bucket, record, .. }) = (old.map(stored).transpose()?, stored(new)?);
        // Neither a freeze nor the count of chunks is news.
        if self.commit.moving || old.is_some_and(|old| old.record == record) {
            return Ok(());
        }
        self.epochs.insert(bucket, record.epoch());
        self.output.epochs.insert(bucket, record.epoch());
        let note = Note::Record(old.map(|old| old.record.state), record);
        self.emit(Origin::System, bucket, Some(&note), &[])?;
        if record.state == BucketState::Sent {
            self.output.sent = Some(self.through);
        }
        Ok(())
    }

    fn setup_changed(&mut self, new: Tuple<'_>) -> Result<()> {
        self.output.setup = new.get(2).copied().flatten().and_then(unhex);
        self.setup = decode_setup(self.output.setup.as_deref())?;
        for (relation, space) in self.relations.values_mut() {
            *space = space_of(&self.setup, relation);
        }
        self.emit(Origin::System, CATALOG_BUCKET, Some(&Note::Setup(self.setup.clone())), &[])
    }
}

fn space_of(setup: &Setup, relation: &Relation) -> Option<Arc<SpaceDef>> {
    let found = spaces(setup).find(|space| match &space.table {
        None => relation.own && own_name(space) == relation.name,
        Some(table) => !relation.own && *table == relation.name,
    });
    found.cloned()
}

struct Image {
    bucket: BucketId,
    key: Vec<u8>,
    row: Vec<u8>,
}

impl Image {
    fn of(space: &SpaceDef, relation: &Relation, tuple: Tuple<'_>) -> Result<Self> {
        let unreadable = || lost(format!("a row of {} has no bucket or key", relation.name));
        let column = |at: usize| tuple.get(at).copied().flatten();
        let place = relation.columns.iter().position(|(name, _)| name == BUCKET);
        let bucket =
            place.and_then(column).and_then(|text| text.parse().ok()).ok_or_else(unreadable)?;
        if space.table.is_none() {
            let bytes = |at| column(at).and_then(unhex).ok_or_else(unreadable);
            return Ok(Self { bucket, key: bytes(1)?, row: bytes(2)? });
        }
        let fields = (0..relation.columns.len() - 1).map(|n| n + usize::from(Some(n) >= place));
        let row = pack_row(fields.map(|at| {
            let (name, kind) = &relation.columns[at];
            (name.as_str(), kind, column(at).map(Into::into))
        }));
        Ok(Self { bucket, key: key_of(space, &row)?, row })
    }
}
