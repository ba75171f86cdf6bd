//! Rows of `bucketry._bucket`, and a member's copy of them.

use std::collections::BTreeMap;

use bucketry_core::record::{BucketState, Record};
use bucketry_core::{BucketId, Error, ErrorKind, Result};
use bucketry_pg_client::Connection;
use serde::Deserialize;
use serde::de::value::{self, StrDeserializer};
use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stored {
    pub bucket: BucketId,
    pub record: Record,
    pub frozen: bool,
    /// Rises with each update, so that reports of a row may arrive in any order.
    version: i64,
}

impl Stored {
    /// Reads the text of a whole row.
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

/// The text of a row that holds `record`.
pub fn literal(bucket: BucketId, record: Record) -> String {
    let Record { state, peer, pinned, .. } = record;
    let [generation, chunk, placed] =
        [record.generation, record.last_chunk, record.placed].map(u64::cast_signed);
    format!("({bucket},{state},{generation},{peer},{chunk},{pinned},{placed},f,0)")
}

#[derive(Default)]
pub struct Records(watch::Sender<BTreeMap<BucketId, Stored>>);

impl Records {
    pub fn learn(&self, rows: impl IntoIterator<Item = Stored>) {
        self.0.send_if_modified(|known| {
            let mut thawed = false;
            for row in rows {
                let old = known.entry(row.bucket).or_insert(row);
                if old.version < row.version {
                    thawed |= std::mem::replace(old, row).frozen;
                }
            }
            thawed
        });
    }

    /// For a new connection: a promotion may have undone what the last one saw.
    pub fn reset(&self, rows: Vec<Stored>) {
        self.0.send_replace(rows.into_iter().map(|row| (row.bucket, row)).collect());
    }

    /// Catches up with what others committed, or what a dropped future did.
    pub async fn refresh(&self, connection: &Connection) -> Result<()> {
        let sql = "SELECT coalesce(sum(version), 0)::bigint FROM bucketry._bucket";
        let stored: i64 = connection.value(sql, &[]).await?;
        if stored > self.0.borrow().values().map(|row| row.version).sum() {
            self.learn(Stored::load_all(connection).await?);
        }
        Ok(())
    }

    pub fn get(&self, bucket: BucketId) -> Option<Record> {
        self.0.borrow().get(&bucket).map(|row| row.record)
    }

    pub fn all(&self) -> Vec<(BucketId, Record)> {
        self.0.borrow().values().map(|row| (row.bucket, row.record)).collect()
    }

    pub async fn thawed(&self, bucket: BucketId) {
        let mut known = self.0.subscribe();
        known.wait_for(|known| known.get(&bucket).is_none_or(|row| !row.frozen)).await.ok();
    }
}
