//! Turns decoded commits into journal transactions, by the setup and records of their time.
//!
//! A commit gives one transaction for each bucket, and more if it is large. A change whose rows
//! cannot be given whole is never dropped silently: its space is reported as altered.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketry_core::config::Setup;
use bucketry_core::journal::{Head, Note, Op, OpWriter, Origin, Position, push_to_page};
use bucketry_core::record::BucketState;
use bucketry_core::space::SpaceDef;
use bucketry_core::{
    BucketId, CATALOG_BUCKET, Error, ErrorKind, LOCAL_BUCKET, Result, SHARED_BUCKET, SpaceId,
    limits,
};
use rustc_hash::FxHashMap;

use super::label::Label;
use super::net_changes::{KeyChange, NetChanges};
use super::old_rows::OldRows;
use super::pgoutput::{Message, RowChange, Tuple};
use super::relations::{Mapping, Relations, RowImage};
use crate::database::StoredRecord;
use crate::rows::unhex;
use crate::schema::decode_setup;

/// Before this catalog format, a reader may not know [`Op::AlterSpace`].
const CATALOG_WITH_ALTERATIONS: u32 = 2;
/// A larger commit is given in several parts, so that memory and frames stay bounded.
const PART_BYTES: usize = 16 << 20;
const ROW_CHANGE_BYTES: usize = limits::FRAME_BYTES - PART_BYTES - (1 << 20);

/// What has been assembled since it was last taken.
#[derive(Default)]
pub struct Assembled {
    pub page: Vec<u8>,
    pub epochs: BTreeMap<BucketId, u64>,
    pub setup: Option<Vec<u8>>,
    /// A record last changed to `sent` at this position.
    pub sent: Option<Position>,
    /// A commit called `bucketry._tick`, so someone waits for the log to get this far.
    pub ticked: bool,
    /// The space of an attached table was dropped.
    pub drops_table: bool,
}

/// One bucket's share of a commit.
#[derive(Default)]
struct BucketPart {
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
    /// Its shared rows are copies, which go into a part of their own, together with the marker.
    copies: bool,
    ticked: bool,
    label: Option<Label>,
    cleared: Option<u32>,
    parts: Vec<BucketPart>,
    places: FxHashMap<BucketId, usize>,
    bytes: usize,
    /// The commit's first parts were saved before a restart.
    resumed: bool,
    old_rows: OldRows,
    net: NetChanges,
    /// These spaces' rows changed in ways that the parts do not show.
    altered: BTreeMap<SpaceId, Arc<SpaceDef>>,
    /// This is set once the commit's last message has been taken.
    end_lsn: Option<u64>,
}

pub struct Assembler {
    setup: Arc<Setup>,
    epochs: FxHashMap<BucketId, u64>,
    pub relations: Relations,
    commit: Commit,
    in_commit: bool,
    /// Everything up to this position is in `output`, or was in an earlier one.
    pub through: Position,
    pub output: Assembled,
}

/// Makes the error after which the log starts afresh.
fn lost(why: String) -> Error {
    Error::of(ErrorKind::Gap, why)
}

impl Assembler {
    pub fn new(through: Position, setup: Arc<Setup>, epochs: FxHashMap<BucketId, u64>) -> Self {
        let (relations, commit, output) = Default::default();
        Self { setup, epochs, relations, commit, in_commit: false, through, output }
    }

    pub fn is_in_alteration(&self) -> bool {
        !self.commit.altered.is_empty()
    }

    /// Says whether a named feed or a view holds the log.
    pub fn has_holds(&self) -> bool {
        !self.setup.config.feeds.is_empty()
    }

    pub fn is_in_move(&self) -> bool {
        self.in_commit && self.commit.moving
    }

    /// Notes that every commit before `lsn` has been given.
    pub fn pass(&mut self, lsn: u64) {
        if !self.in_commit {
            self.through = self.through.max(Position::new(lsn.saturating_sub(1), 0));
        }
    }

    pub fn take(&mut self, message: Message<'_>) -> Result<()> {
        match message {
            Message::Begin { commit_lsn: lsn, time_ms } => {
                let resumed = self.through.entry() == lsn;
                (self.commit, self.in_commit) =
                    (Commit { lsn, time_ms, resumed, ..Commit::default() }, true);
            }
            Message::Commit { end_lsn } => {
                self.commit.end_lsn = Some(end_lsn);
                self.finish()?;
            }
            Message::Origin(name) => self.commit.moving = name.starts_with("bucketry_move_"),
            Message::Logical { prefix: "bucketry", content: b"" } => self.commit.ticked = true,
            Message::Logical { prefix: "bucketry", content } => {
                self.commit.label = Label::parse(content);
                self.commit.moving |= self.commit.label.is_some_and(|it| it.origin == Origin::Move);
            }
            Message::Logical { prefix: "bucketry_copy", .. } => {
                (self.commit.copies, self.commit.moving) = (true, false);
            }
            Message::Logical { prefix: "bucketry_old", content } => {
                self.commit.old_rows.keep(content);
            }
            Message::Logical { prefix: "bucketry_altered", content } => {
                let id = str::from_utf8(content).ok().and_then(|id| id.parse().ok());
                let space = id.and_then(|id| self.setup.space(id));
                self.commit.altered.extend(space.map(|space| (space.id, space.clone())));
            }
            Message::Change(change) => self.change(change)?,
            Message::Truncate(oids) => {
                for oid in oids {
                    let table = self.table(oid)?;
                    self.mark_altered(table.space.as_ref().ok_or_else(|| no_space(&table))?);
                }
            }
            Message::Relation { .. } | Message::Logical { .. } | Message::Other => {}
        }
        Ok(())
    }

    /// Says whether [`finish`](Self::finish) must be called before the next message.
    pub fn is_finishing(&self) -> bool {
        self.commit.end_lsn.is_some()
    }

    /// Gives the rest of a commit that has ended, or as much as fills a part.
    pub fn finish(&mut self) -> Result<()> {
        while let Some(KeyChange { space, before, after }) = self.commit.net.pop() {
            self.push_change(&space, before, after);
            if self.commit.bytes > PART_BYTES {
                return self.emit_parts();
            }
        }
        for space in std::mem::take(&mut self.commit.altered).values() {
            if self.setup.config.format < CATALOG_WITH_ALTERATIONS {
                return Err(lost(format!("{} was altered", space.name)));
            }
            let mut ops = Vec::new();
            OpWriter::default().push(&mut ops, (&**space).into(), Op::AlterSpace);
            self.emit(Origin::System, LOCAL_BUCKET, None, &ops)?;
        }
        self.emit_parts()?;
        let Commit { ticked, end_lsn, .. } = std::mem::take(&mut self.commit);
        self.in_commit = false;
        self.output.ticked |= ticked;
        self.pass(end_lsn.unwrap_or_default());
        Ok(())
    }

    fn table(&mut self, oid: u32) -> Result<Arc<Mapping>> {
        let table = self.relations.mapping(oid, &self.setup);
        table.ok_or_else(|| lost(format!("table {oid} was not described")))
    }

    fn mark_altered(&mut self, space: &Arc<SpaceDef>) {
        self.commit.altered.insert(space.id, space.clone());
    }

    fn change(&mut self, change: RowChange<'_>) -> Result<()> {
        let (table, lsn) = (self.table(change.oid)?, self.commit.lsn);
        let is_altered = self.relations.shows_alteration(&table, lsn);
        let Some(space) = &table.space else {
            let is_own = table.relation.own && !change.lacks_old;
            return match (is_own, table.relation.name.as_str(), change.new) {
                (true, "_bucket", Some(new)) => self.record_changed(change.old, new),
                (true, "_setup", Some(new)) => self.setup_changed(new),
                _ => Err(no_space(&table)),
            };
        };
        let content = table.content.as_deref();
        // The commit might now be cut into other parts than those that readers have.
        if self.commit.resumed && content.is_some_and(|content| content.announced > lsn) {
            return Err(lost(format!("{} was altered while a commit was read", space.name)));
        }
        if is_altered {
            self.mark_altered(space);
        }
        let clearing = self.commit.label.filter(|label| label.clearing && !space.is_local());
        if let Some(label) = clearing {
            if self.commit.cleared.replace(change.oid) != Some(change.oid) {
                self.push(Some(label.bucket), space, Op::DropBucket);
            }
            return Ok(());
        }
        let is_netted = content.is_some_and(|content| content.deferrable) && !self.commit.moving;
        match self.images(&table, change) {
            None if self.commit.copies && space.is_shared_table() => {}
            None => self.mark_altered(space),
            Some((old, new)) if is_netted => self.net(space, old, new),
            Some((old, new)) => self.push_change(space, old, new),
        }
        // A move's transaction is no larger than a chunk, and its marker must cover all of it.
        if self.commit.bytes > PART_BYTES && !self.commit.moving {
            self.emit_parts()
        } else {
            Ok(())
        }
    }

    /// Returns the row before and after a change, unless either cannot be given whole.
    fn images(
        &mut self,
        table: &Mapping,
        change: RowChange<'_>,
    ) -> Option<(Option<RowImage>, Option<RowImage>)> {
        let RowChange { old, new, lacks_old, unchanged, not_utf8, .. } = change;
        let lsn = self.commit.lsn;
        let is_partial = lacks_old
            || !unchanged.is_empty()
            || old.as_ref().is_some_and(|old| self.relations.may_be_partial(table, old, lsn));
        // A move gives only the keys of the rows that it deletes.
        if is_partial && !(self.commit.moving && new.is_none()) {
            let old = self.commit.old_rows.take(table, old.as_ref().or(new.as_ref())?)?;
            let mut new: Option<Tuple<'_>> = new;
            for at in unchanged {
                *new.as_mut()?.get_mut(at)? = old.get(at)?.as_deref();
            }
            let new = new.map_or(Some(None), |new| table.image(&new).map(Some))?;
            return Some((Some(table.image(&old)?), new)).filter(|_| !not_utf8);
        }
        let image =
            |row: Option<Tuple<'_>>| row.map_or(Some(None), |row| table.image(&row).map(Some));
        Some((image(old)?, image(new)?)).filter(|_| !not_utf8)
    }

    fn net(&mut self, space: &Arc<SpaceDef>, old: Option<RowImage>, new: Option<RowImage>) {
        let Commit { net, altered, .. } = &mut self.commit;
        if altered.contains_key(&space.id) {
            return;
        }
        old.into_iter().for_each(|old| net.count(space, old, -1));
        new.into_iter().for_each(|new| net.count(space, new, 1));
        if net.is_full() {
            altered.extend(std::mem::take(net).spaces);
        }
    }

    fn push_change(&mut self, space: &Arc<SpaceDef>, old: Option<RowImage>, new: Option<RowImage>) {
        match (old, new) {
            (Some(old), Some(new)) if (old.bucket, &old.key) == (new.bucket, &new.key) => {
                self.push_row(space, &new, Some(&old.row), Some(&new.row));
            }
            (old, new) => {
                old.iter().for_each(|old| self.push_row(space, old, Some(&old.row), None));
                new.iter().for_each(|new| self.push_row(space, new, None, Some(&new.row)));
            }
        }
    }

    fn push_row(
        &mut self,
        space: &Arc<SpaceDef>,
        RowImage { bucket, key, .. }: &RowImage,
        before: Option<&[u8]>,
        after: Option<&[u8]>,
    ) {
        // A chunk's size does not bound the rows that it deletes.
        let before = before.filter(|_| !self.commit.moving || space.is_local());
        let size: usize = before.iter().chain(&after).map(|row| row.len()).sum();
        if size > ROW_CHANGE_BYTES {
            return self.mark_altered(space);
        }
        // A move's label names its bucket, which a row that it deletes may not tell.
        let bucket = Some(*bucket).filter(|_| !space.is_local() && !self.commit.moving);
        self.push(bucket, space, Op::Row { key, before, after });
        self.commit.bytes += size + key.len();
    }

    /// Local rows go with the commit's first bucket.
    fn push(&mut self, bucket: Option<BucketId>, space: &SpaceDef, op: Op<'_>) {
        let Commit { parts, places, copies, .. } = &mut self.commit;
        let is_copy = *copies && (space.is_shared_table() || space.is_local());
        let bucket = if is_copy { Some(LOCAL_BUCKET) } else { bucket };
        let next = places.len();
        let place = bucket.map_or(0, |bucket| *places.entry(bucket).or_insert(next));
        parts.resize_with(parts.len().max(place + 1), BucketPart::default);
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
            let (origin, bucket) = match label {
                _ if self.commit.copies && bucket == LOCAL_BUCKET => (Origin::Move, SHARED_BUCKET),
                label => (label.map_or(Origin::User, |label| label.origin), bucket),
            };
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
        let stored = |tuple: Tuple<'_>| StoredRecord::from_columns(tuple.into_iter().flatten());
        let (old, StoredRecord { bucket, record, .. }) =
            (old.map(stored).transpose()?, stored(new)?);
        // Readers are told of neither a freeze nor the count of chunks.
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
        let old = std::mem::replace(&mut self.setup, decode_setup(self.output.setup.as_deref())?);
        // Rows take the new name of a key column when their space does.
        let renamed = self
            .setup
            .config
            .spaces
            .iter()
            .filter(|space| old.space(space.id).is_some_and(|old| old.key != space.key));
        self.commit.altered.extend(renamed.map(|space| (space.id, space.clone())));
        self.output.drops_table |= (old.config.spaces.iter())
            .any(|space| space.table.is_some() && self.setup.space(space.id).is_none());
        self.relations.forget_spaces();
        self.emit(Origin::System, CATALOG_BUCKET, Some(&Note::Setup(self.setup.clone())), &[])
    }
}

fn no_space(table: &Mapping) -> Error {
    lost(format!("{} is published and is no space, or was changed by hand", table.relation.name))
}
