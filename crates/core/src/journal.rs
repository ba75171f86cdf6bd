//! A transaction as logs store it and readers receive it.
//!
//! ```text
//! transaction = origin:u8 bucket:u32 epoch:u64 time_ms:u64 len:u32 note  item*
//! item        = 0 id:u32 engine:u8 local:u8 len:u16 name     the space of the items that follow
//!             | 1 len:u16 key len:u32 after len:u32 before   put; an empty `before` is no row
//!             | 2 len:u16 key len:u32 before                 delete
//!             | 3                                            drop_bucket
//!             | 4                                            alter_space
//! page        = (entry:u64 transaction:u32 len:u32 transaction)*
//! ```
//!
//! Numbers are big-endian. A transaction names its spaces, so it can be read after they are gone.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::config::Setup;
use crate::msgpack::Reader;
pub use crate::position::Position;
use crate::record::{BucketState, Record};
use crate::space::{Engine, SpaceDef};
use crate::{BucketId, Error, Result, SpaceId, value};

/// Why a transaction ran. Feeds drop move traffic by its origin, so they need no marker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    User = 0,
    /// It keeps up a view, or the copy of a shared space.
    View = 1,
    /// It sends, stores or cleans up a moved bucket.
    Move = 2,
    /// It changes the catalog, writes rows again for an index, or holds only a note.
    System = 3,
}

/// What a transaction does besides changing rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Note {
    /// The bucket's record changed from this state to this record.
    Record(Option<BucketState>, Record),
    Setup(Arc<Setup>),
    /// The named reader needs the log after this position.
    Hold(String, Position),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    pub origin: Origin,
    pub bucket: BucketId,
    pub epoch: u64,
    /// The time is Unix time, by the leader's clock.
    pub time_ms: u64,
}

pub fn now_ms() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}

impl Head {
    /// Starts a transaction in `out`; an [`OpWriter`] appends the rest.
    pub fn write(&self, out: &mut Vec<u8>, note: Option<&Note>) -> Result<()> {
        out.push(self.origin as u8);
        out.extend_from_slice(&self.bucket.to_be_bytes());
        out.extend_from_slice(&self.epoch.to_be_bytes());
        out.extend_from_slice(&self.time_ms.to_be_bytes());
        put_long(out, &note.map(value::encode).transpose()?.unwrap_or_default());
        Ok(())
    }
}

pub fn put_medium(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend_from_slice(&(bytes.len() as u16).to_be_bytes());
    out.extend_from_slice(bytes);
}

pub fn put_long(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend_from_slice(&(bytes.len() as u32).to_be_bytes());
    out.extend_from_slice(bytes);
}

/// An encoded transaction, read as far as its head.
#[derive(Clone, Copy)]
pub struct LoggedTxn<'a> {
    pub head: Head,
    note: &'a [u8],
    pub ops: &'a [u8],
}

fn unknown(what: &str, tag: u8) -> Error {
    Error::protocol(format!("a logged transaction has unknown {what} {tag}; upgrade Bucketry"))
}

impl<'a> LoggedTxn<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut reader = Reader::new(bytes);
        let origin = match reader.u8()? {
            0 => Origin::User,
            1 => Origin::View,
            2 => Origin::Move,
            3 => Origin::System,
            tag => return Err(unknown("origin", tag)),
        };
        let head =
            Head { origin, bucket: reader.u32()?, epoch: reader.u64()?, time_ms: reader.u64()? };
        Ok(Self { head, note: reader.long()?, ops: reader.rest() })
    }

    pub fn note(&self) -> Result<Option<Note>> {
        (!self.note.is_empty()).then(|| value::decode(self.note)).transpose()
    }

    /// Whether its rows, if any, only repeat what users wrote elsewhere, as in a move or a view.
    pub fn repeats_writes(&self) -> bool {
        self.head.origin != Origin::User && self.altered().is_none()
    }

    /// The space, if the transaction is an [`Op::AlterSpace`].
    pub fn altered(&self) -> Option<SpaceTag<'a>> {
        let ops = if self.head.origin == Origin::System { self.ops } else { &[] };
        let (space, op) = Ops::new(ops).next()?.ok()?;
        (op == Op::AlterSpace).then_some(space)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpaceTag<'a> {
    pub id: SpaceId,
    pub engine: Engine,
    pub local: bool,
    pub name: &'a str,
}

impl<'a> From<&'a SpaceDef> for SpaceTag<'a> {
    fn from(space: &'a SpaceDef) -> Self {
        Self { id: space.id, engine: space.engine, local: space.is_local(), name: &space.name }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op<'a> {
    /// A put, or without `after` a delete. The key is in stored form.
    Row { key: &'a [u8], before: Option<&'a [u8]>, after: Option<&'a [u8]> },
    /// Removes the bucket's rows from the space.
    DropBucket,
    /// Rows of the space have changed in a way that no operation tells. It is a transaction of its
    /// own, of [`Origin::System`] and no bucket, and needs catalog format 2.
    AlterSpace,
}

const SPACE: u8 = 0;
const PUT: u8 = 1;
const DELETE: u8 = 2;
const DROP_BUCKET: u8 = 3;
const ALTER_SPACE: u8 = 4;

/// Appends operations, naming the space whenever it changes.
#[derive(Default)]
pub struct OpWriter(Option<SpaceId>);

impl OpWriter {
    #[inline]
    pub fn push(&mut self, out: &mut Vec<u8>, space: SpaceTag<'_>, op: Op<'_>) {
        if self.0.replace(space.id) != Some(space.id) {
            out.push(SPACE);
            out.extend_from_slice(&space.id.to_be_bytes());
            out.extend_from_slice(&[space.engine as u8, space.local.into()]);
            put_medium(out, space.name.as_bytes());
        }
        let (key, before, after) = match op {
            Op::Row { key, before, after } => (key, before, after),
            Op::DropBucket => return out.push(DROP_BUCKET),
            Op::AlterSpace => return out.push(ALTER_SPACE),
        };
        out.push(if after.is_some() { PUT } else { DELETE });
        put_medium(out, key);
        if let Some(after) = after {
            put_long(out, after);
        }
        put_long(out, before.unwrap_or_default());
    }
}

/// Decodes operations one at a time, so a reader can stop after the first.
pub struct Ops<'a> {
    reader: Reader<'a>,
    space: Option<SpaceTag<'a>>,
}

impl<'a> Ops<'a> {
    pub fn new(ops: &'a [u8]) -> Self {
        Self { reader: Reader::new(ops), space: None }
    }

    #[inline]
    fn read(&mut self) -> Result<(SpaceTag<'a>, Op<'a>)> {
        let reader = &mut self.reader;
        let mut tag = reader.u8()?;
        if tag == SPACE {
            let id = reader.u32()?;
            let engine = match reader.u8()? {
                0 => Engine::Memory,
                1 => Engine::Disk,
                2 => Engine::Postgres,
                tag => return Err(unknown("engine", tag)),
            };
            let local = reader.u8()? != 0;
            let name =
                str::from_utf8(reader.medium()?).map_err(|_| unknown("space name at item", tag))?;
            self.space = Some(SpaceTag { id, engine, local, name });
            tag = reader.u8()?;
        }
        let op = match tag {
            PUT | DELETE => {
                let key = reader.medium()?;
                let after = (tag == PUT).then(|| reader.long()).transpose()?;
                Op::Row { key, after, before: Some(reader.long()?).filter(|row| !row.is_empty()) }
            }
            DROP_BUCKET => Op::DropBucket,
            ALTER_SPACE => Op::AlterSpace,
            tag => return Err(unknown("operation", tag)),
        };
        Ok((self.space.ok_or_else(|| unknown("space for operation", tag))?, op))
    }
}

impl<'a> Iterator for Ops<'a> {
    type Item = Result<(SpaceTag<'a>, Op<'a>)>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.reader.rest().is_empty() {
            return None;
        }
        Some(self.read().inspect_err(|_| self.reader = Reader::new(&[])))
    }
}

/// Some of a moving bucket's rows, or changes to them, from spaces of one kind.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    pub engine: Engine,
    pub spaces: Vec<SpaceId>,
    pub rows: u32,
    /// Opaque outside the engine, unless one of the spaces is rewritable: then it is [`Ops`].
    pub data: Bytes,
}

/// Appends an encoded transaction to a page.
pub fn push_to_page(page: &mut Vec<u8>, position: Position, txn: &[u8]) {
    page.extend_from_slice(&position.entry().to_be_bytes());
    page.extend_from_slice(&position.transaction().to_be_bytes());
    put_long(page, txn);
}

/// The encoded transactions of a page.
pub fn read_page(page: &[u8]) -> impl Iterator<Item = Result<(Position, &[u8])>> {
    fn read<'a>(reader: &mut Reader<'a>) -> Result<(Position, &'a [u8])> {
        Ok((Position::new(reader.u64()?, reader.u32()?), reader.long()?))
    }
    let mut reader = Reader::new(page);
    std::iter::from_fn(move || {
        let more = !reader.rest().is_empty();
        more.then(|| read(&mut reader).inspect_err(|_| reader = Reader::new(&[])))
    })
}
