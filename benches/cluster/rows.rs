//! The rows of every workload: an integer key and 100 random characters.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::Result;
use bucketry::{Batch, BucketId, FieldType, Router, Space};
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

pub const SPACE: &str = "kv";
pub const ROWS: u64 = 1_000_000;
pub const VALUE_BYTES: usize = 100;
const BATCH_ROWS: usize = 1000;

#[derive(Serialize, Deserialize)]
pub struct Kv<Text = String> {
    pub id: u64,
    pub value: Text,
}

impl Kv<&'static str> {
    pub fn random(id: u64) -> Self {
        Self { id, value: random_value() }
    }
}

/// Cut from a text so long that no block of a compressing store finds a repeat.
pub fn random_value() -> &'static str {
    static TEXT: LazyLock<String> =
        LazyLock::new(|| std::iter::repeat_with(fastrand::alphanumeric).take(16 << 20).collect());
    &TEXT[fastrand::usize(..TEXT.len() - VALUE_BYTES)..][..VALUE_BYTES]
}

pub fn keyed(space: Space) -> Space {
    space.key("id", FieldType::Int)
}

/// Stores the ids from 1 to `rows`.
pub async fn load(router: &Router, rows: u64) -> Result<()> {
    let mut buckets = BTreeMap::<BucketId, Vec<u64>>::new();
    for id in 1..=rows {
        buckets.entry(router.bucket_id(&id)?).or_default().push(id);
    }
    let batches = buckets.iter().flat_map(|(bucket, ids)| {
        ids.chunks(BATCH_ROWS)
            .map(|ids| (*bucket, batch(SPACE, ids.iter().map(|id| Kv::random(*id)))))
    });
    store(router, batches).await
}

pub fn batch(space: &str, rows: impl Iterator<Item = impl Serialize>) -> Batch {
    rows.fold(Batch::new(), |batch, row| batch.replace(space, row))
}

pub async fn store(
    router: &Router,
    batches: impl Iterator<Item = (BucketId, Batch)>,
) -> Result<()> {
    let batches = futures::stream::iter(batches);
    let calls = batches.map(|(bucket, batch)| async move { router.batch(bucket, &batch).await });
    Ok(calls.buffer_unordered(8).try_collect().await?)
}
