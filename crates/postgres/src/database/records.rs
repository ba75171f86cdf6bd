//! Rows of `bucketry._bucket`, and a member's copy of them.

use std::collections::BTreeMap;

use bucketry_core::record::{BucketState, Record};
use bucketry_core::{BucketId, Error, ErrorKind, Result};
use bucketry_pg_client::Connection;
use serde::Deserialize;
use serde::de::value::{self, StrDeserializer};
use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredRecord {
    pub bucket: BucketId,
    pub record: Record,
    pub frozen: bool,
    /// The version rises with each update, so that reports of a row may arrive in any order.
    version: i64,
}

impl StoredRecord {
    pub fn parse(row: &str) -> Result<Self> {
        Self::from_columns(row.trim_matches(['(', ')']).split(','))
    }

    pub fn from_columns<'a>(mut columns: impl Iterator<Item = &'a str>) -> Result<Self> {
        let number = |text: Option<&str>| text?.parse::<i64>().ok();
        let mut read = || {
            let bucket = columns.next()?.parse().ok()?;
            let state = StrDeserializer::<value::Error>::new(columns.next()?);
            let record = Record {
                state: BucketState::deserialize(state).ok()?,
                generation: number(columns.next())?.cast_unsigned(),
                peer: columns.next()?.parse().ok()?,
                last_chunk: number(columns.next())?.cast_unsigned(),
                pinned: columns.next()? == "t",
                placed: number(columns.next())?.cast_unsigned(),
            };
            let frozen = columns.next()? == "t";
            Some(Self { bucket, record, frozen, version: number(columns.next())? })
        };
        read().ok_or_else(|| {
            Error::of(ErrorKind::Corrupt, "a row of bucketry._bucket is damaged; restore a backup")
        })
    }

    pub async fn load_all(connection: &Connection) -> Result<Vec<Self>> {
        let sql = "SELECT b::text FROM bucketry._bucket b ORDER BY bucket";
        connection.query(sql, &[]).await?.iter().map(|row| Self::parse(row.get(0))).collect()
    }
}

/// Returns the text of a row that holds `record`.
pub fn literal(bucket: BucketId, record: Record) -> String {
    let Record { state, peer, pinned, .. } = record;
    let [generation, chunk, placed] =
        [record.generation, record.last_chunk, record.placed].map(u64::cast_signed);
    format!("({bucket},{state},{generation},{peer},{chunk},{pinned},{placed},f,0)")
}

/// Returns an SQL expression for the text of a bucket's row, which is null if it has none.
pub fn select(bucket: BucketId) -> String {
    format!("(SELECT b::text FROM bucketry._bucket b WHERE bucket = {bucket})")
}

#[derive(Clone, Default)]
pub struct RecordCache(watch::Sender<BTreeMap<BucketId, StoredRecord>>);

impl RecordCache {
    pub fn update(&self, rows: impl IntoIterator<Item = StoredRecord>) {
        self.0.send_if_modified(|known| {
            let mut unfrozen = false;
            for row in rows {
                let old = known.entry(row.bucket).or_insert(row);
                if old.version < row.version {
                    unfrozen |= std::mem::replace(old, row).frozen;
                }
            }
            unfrozen
        });
    }

    /// Starts afresh for a new primary, since a promotion may have undone what the last one showed.
    pub fn reset(&self, rows: Vec<StoredRecord>) {
        self.0.send_replace(rows.into_iter().map(|row| (row.bucket, row)).collect());
    }

    /// Catches up with what others committed, or what a dropped future did.
    pub async fn refresh(&self, connection: &Connection) -> Result<()> {
        let sql = "SELECT coalesce(sum(version), 0)::bigint FROM bucketry._bucket";
        let stored: i64 = connection.value(sql, &[]).await?;
        if stored > self.0.borrow().values().map(|row| row.version).sum() {
            self.update(StoredRecord::load_all(connection).await?);
        }
        Ok(())
    }

    pub fn get(&self, bucket: BucketId) -> Option<Record> {
        self.0.borrow().get(&bucket).map(|row| row.record)
    }

    pub fn all(&self) -> Vec<(BucketId, Record)> {
        self.0.borrow().values().map(|row| (row.bucket, row.record)).collect()
    }

    pub async fn unfrozen(&self, bucket: BucketId) {
        let mut known = self.0.subscribe();
        known.wait_for(|known| known.get(&bucket).is_none_or(|row| !row.frozen)).await.ok();
    }
}
