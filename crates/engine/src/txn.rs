//! A transaction on one bucket.

use std::ops::Bound;
use std::sync::Arc;

use async_trait::async_trait;
use bucketry_core::journal::{Chunk, Origin, Position};
use bucketry_core::record::Record;
use bucketry_core::space::SpaceDef;
use bucketry_core::{Result, key};
use bytes::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Sees the record and the rows in one linearizable snapshot. Waits for no writer or freeze.
    Read,
    /// A read that does nothing but [`get`](EngineTxn::get) one row. An engine may check the record
    /// only then, and fails with `Busy` if that has changed.
    Lookup,
    /// A read that also knows its [position](EngineTxn::position).
    Snapshot,
    /// Serializable. With `Origin::Move` it may [store](EngineTxn::store) and [clear](EngineTxn::clear).
    Write(Origin),
}

/// A range of one bucket's rows, in the order of the key or of an index.
///
/// A bound is the stored form of the first few parts of an [entry's key](Entry::key), and stands
/// for all the keys that start with those parts.
#[derive(Clone, Debug)]
pub struct Scan {
    /// This is an offset into the space's `indexes`.
    pub index: Option<usize>,
    pub lower: Bound<Vec<u8>>,
    pub upper: Bound<Vec<u8>>,
    pub descending: bool,
    /// The scan ends with the row that reaches either limit, and never before.
    pub rows: usize,
    pub bytes: usize,
}

pub type KeyRange = (Bound<Vec<u8>>, Bound<Vec<u8>>);

impl Scan {
    /// Up to `rows` of the rows whose keys, or entries in an index, begin with `prefix`.
    pub fn prefixed(index: Option<usize>, prefix: &[u8], rows: usize) -> Self {
        let bound = Bound::Included(prefix.to_vec());
        Self { index, lower: bound.clone(), upper: bound, descending: false, rows, bytes: 1 << 20 }
    }

    /// Continues an ascending scan after the entry with this key.
    #[must_use]
    pub fn after(self, key: &[u8]) -> Self {
        Self { lower: Bound::Excluded(key.to_vec()), ..self }
    }

    /// Returns the part of the scan that lies in all of `ranges`, where keys compare by their
    /// bytes.
    pub fn within(&self, ranges: &[KeyRange]) -> Self {
        let lower = ranges.iter().map(|range| &range.0).chain([&self.lower]);
        let upper = ranges.iter().map(|range| &range.1).chain([&self.upper]);
        let lower = lower.filter_map(|bound| Some((edge(bound, false)?, bound)));
        let upper = upper.filter_map(|bound| Some((edge(bound, true)?, bound)));
        let [lower, upper] =
            [lower.max_by(|a, b| a.0.cmp(&b.0)), upper.min_by(|a, b| a.0.cmp(&b.0))]
                .map(|tightest| tightest.map_or(Bound::Unbounded, |(_, bound)| bound.clone()));
        Self { lower, upper, ..*self }
    }
}

/// Returns where a bound cuts the order of stored keys.
fn edge(bound: &Bound<Vec<u8>>, upper: bool) -> Option<Vec<u8>> {
    match (bound, upper) {
        (Bound::Included(prefix), true) | (Bound::Excluded(prefix), false) => {
            Some([prefix, &[key::AFTER][..]].concat())
        }
        (Bound::Included(prefix) | Bound::Excluded(prefix), _) => Some(prefix.clone()),
        (Bound::Unbounded, _) => None,
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The key is in stored form: the indexed values, if any, and then the row's key.
    pub key: Bytes,
    pub row: Bytes,
}

/// Reads see the transaction's own writes. Operations are logged in the order they were made.
///
/// Local spaces are within reach of every transaction. The caller has checked rows, keys, rights
/// and the record. Dropping a transaction rolls it back.
#[async_trait]
pub trait EngineTxn: Send {
    /// Returns the bucket's record as this transaction sees it.
    fn record(&self) -> Option<Record>;

    /// Under `Access::Snapshot`, the transaction sees the bucket's commits up to this position and
    /// no later one. It is at or after every `log_end` returned before the transaction began.
    fn position(&self) -> Position;

    /// Returns the open SQL transaction, on an engine that has one.
    #[cfg(feature = "postgres")]
    fn sql(&self) -> Option<bucketry_pg_client::Sql> {
        None
    }

    /// Keeps later writes from firing the application's triggers, as with moved rows. Feeds still
    /// see them. It may be `Unavailable` while the bucket is being sent.
    async fn silence_triggers(&mut self) -> Result<()> {
        Ok(())
    }

    async fn get(&mut self, space: &Arc<SpaceDef>, key: &[u8]) -> Result<Option<Bytes>>;

    /// Puts a row, or deletes it. Deleting an absent row logs nothing.
    ///
    /// Putting a row as it is gives it its entries in the indexes that are being built, and takes
    /// it out of those that are being dropped.
    async fn write(
        &mut self,
        space: &Arc<SpaceDef>,
        key: Vec<u8>,
        row: Option<Bytes>,
    ) -> Result<()>;

    /// Puts a row that differs from the stored one in its `named` fields at most. An attached table
    /// writes no other column.
    async fn update(
        &mut self,
        space: &Arc<SpaceDef>,
        key: Vec<u8>,
        row: Bytes,
        _named: &[&str],
    ) -> Result<()> {
        self.write(space, key, Some(row)).await
    }

    /// Keys compare by the bytes of their stored form.
    async fn scan(&mut self, space: &Arc<SpaceDef>, scan: &Scan) -> Result<Vec<Entry>>;

    /// Returns the rows of a scan that also lie in all of `ranges`. The keys of an attached table
    /// compare as its columns do, so only the engine can tell which of two bounds is the tighter.
    async fn select(
        &mut self,
        space: &Arc<SpaceDef>,
        scan: &Scan,
        ranges: &[KeyRange],
    ) -> Result<Vec<Entry>> {
        self.scan(space, &scan.within(ranges)).await
    }

    async fn count(&mut self, space: &Arc<SpaceDef>) -> Result<u64>;

    /// Applies a chunk, leaving out spaces that have been dropped, and sets the record's
    /// `last_chunk` to `number`. Nothing is read or written after it.
    async fn store(&mut self, chunk: Chunk, number: u64) -> Result<()>;

    /// Returns the spaces, local ones aside, in which the bucket has rows: all of them, or as many
    /// as suit one transaction.
    async fn occupied(&mut self) -> Result<Vec<Arc<SpaceDef>>>;

    /// Removes the bucket's rows from `spaces`, which are of one kind: all of them, or as many as
    /// suit one transaction. Nothing is read or written after it.
    async fn clear(&mut self, spaces: &[Arc<SpaceDef>]) -> Result<()>;

    /// Returns once all that it wrote and read is committed.
    ///
    /// `Busy` means that it lost a conflict, had no effect, and should run again.
    async fn commit(self: Box<Self>) -> Result<()>;

    /// Returns once all that it read is committed, since an error can tell of what was read.
    /// `Busy` is as for [`commit`](Self::commit).
    async fn rollback(self: Box<Self>) -> Result<()>;
}
