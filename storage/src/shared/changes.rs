//! The log of writes to shared spaces.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bucketry_core::config::Config;
use bucketry_core::internal::SHARED_LOG;
use bucketry_core::msgpack::Token;
use bucketry_core::space::SpaceDef;
use bucketry_core::{Result, SpaceId, key, limits, value};
use bucketry_engine::{EngineTxn, Scan};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// A copy that is further behind gets all rows.
const ENTRIES_KEPT: u64 = 64;
/// What a row takes in a transaction, beside its key and its bytes.
const ROW_OVERHEAD: usize = 32;

/// A write's number, and a random tag that tells it from one that a rollback has undone.
pub(super) type Version = (u64, u64);
pub(super) type Keys = BTreeSet<(SpaceId, Bytes)>;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct LogEntry {
    number: u64,
    tag: u64,
    previous: Version,
    /// The keys that the write changed, unless they are too many for one row.
    keys: Option<Keys>,
    /// Each space's bytes after the write.
    sizes: BTreeMap<SpaceId, u64>,
}

fn entry_key(number: u64) -> Vec<u8> {
    key::of(&[Token::Int(number.into())])
}

impl LogEntry {
    pub(super) async fn latest(txn: &mut dyn EngineTxn, config: &Config) -> Result<Self> {
        let last = Scan { descending: true, ..Scan::prefixed(None, &[], 1) };
        let last = txn.scan(config.space_named(SHARED_LOG)?, &last).await?.pop();
        last.map_or(Ok(Self::default()), |entry| value::decode(&entry.row))
    }

    pub(super) fn version(&self) -> Version {
        (self.number, self.tag)
    }

    /// Returns the keys that have changed between a version and this one, if the log has them all.
    pub(super) async fn keys_since(
        &self,
        mut version: Version,
        txn: &mut dyn EngineTxn,
        config: &Config,
    ) -> Result<Option<Keys>> {
        let mut changed = Keys::new();
        while version != self.version() {
            let next = txn
                .get(config.space_named(SHARED_LOG)?, &entry_key(version.0.saturating_add(1)))
                .await?;
            let next = next.map(|row| value::decode::<Self>(&row)).transpose()?;
            let Some(Self { number, tag, keys: Some(keys), .. }) =
                next.filter(|it| it.previous == version)
            else {
                return Ok(None);
            };
            changed.extend(keys);
            version = (number, tag);
        }
        Ok(Some(changed))
    }
}

/// What one transaction does to shared spaces.
#[derive(Default)]
pub(crate) struct SharedChanges {
    keys: Keys,
    growth: BTreeMap<SpaceId, i64>,
}

impl SharedChanges {
    pub(crate) fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// Call this before the write, since it reads the old row.
    pub(crate) async fn note(
        &mut self,
        txn: &mut dyn EngineTxn,
        space: &Arc<SpaceDef>,
        key: &[u8],
        row: Option<&[u8]>,
    ) -> Result<()> {
        let size =
            |row: Option<&[u8]>| row.map_or(0, |row| ROW_OVERHEAD + key.len() + row.len()) as i64;
        let old = txn.get(space, key).await?;
        *self.growth.entry(space.id).or_default() += size(row) - size(old.as_deref());
        self.keys.insert((space.id, Bytes::copy_from_slice(key)));
        Ok(())
    }

    /// Call this before the commit, so that the log's entry is in the same transaction.
    pub(crate) async fn log(self, txn: &mut dyn EngineTxn, config: &Config) -> Result<()> {
        let latest = LogEntry::latest(txn, config).await?;
        let (previous, number, mut sizes) = (latest.version(), latest.number + 1, latest.sizes);
        sizes.retain(|space, _| config.space(*space).is_some());
        for (space, growth) in self.growth {
            let size = sizes.entry(space).or_default();
            *size = size.saturating_add_signed(growth);
        }
        limits::check_size(
            "shared data",
            sizes.values().sum::<u64>() as usize,
            limits::SHARED_BYTES,
        )?;
        let key_bytes: usize = self.keys.iter().map(|(_, key)| key.len() + 8).sum();
        let keys = (key_bytes < 256 << 10).then_some(self.keys);
        let entry = value::encode(&LogEntry {
            number,
            tag: fastrand::u64(1 << 63..),
            previous,
            keys,
            sizes,
        })?;
        let log = config.space_named(SHARED_LOG)?;
        txn.write(log, entry_key(number), Some(entry.into())).await?;
        txn.write(log, entry_key(number.saturating_sub(ENTRIES_KEPT)), None).await
    }
}
