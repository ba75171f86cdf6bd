//! Rows for the lab's spaces, and writers that remember what they wrote.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use bucketry::{Batch, Router};
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use super::{Lab, eventually, within};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    pub id: u64,
    pub value: String,
}

impl Row {
    pub fn new(id: u64, value: impl ToString) -> Self {
        Self { id, value: value.to_string() }
    }

    /// A row with a value of 100 bytes.
    pub fn of(id: u64) -> Self {
        Self::new(id, format_args!("{id:0100}"))
    }
}

impl Lab {
    /// Writes [`Row::of`] each id, and returns the rows.
    pub async fn load(
        &self,
        space: &str,
        ids: impl IntoIterator<Item = u64>,
    ) -> BTreeMap<u64, Row> {
        let rows: BTreeMap<_, _> = ids.into_iter().map(|id| (id, Row::of(id))).collect();
        let mut by_bucket = BTreeMap::<_, Vec<_>>::new();
        for row in rows.values() {
            by_bucket.entry(self.router().bucket_id(&row.id).unwrap()).or_default().push(row);
        }
        let batches = by_bucket
            .iter()
            .flat_map(|(bucket, rows)| rows.chunks(1000).map(|part| (*bucket, part)));
        let writes =
            futures::stream::iter(batches).for_each_concurrent(16, |(bucket, part)| async move {
                let batch = part.iter().fold(Batch::new(), |batch, row| batch.replace(space, row));
                self.router().batch(bucket, &batch).await.unwrap();
            });
        writes.await;
        rows
    }

    /// All the rows of a space. Fails if one comes twice.
    pub async fn rows(&self, space: &str) -> BTreeMap<u64, Row> {
        let rows: Vec<Row> = self.router().space(space).scan().try_collect().await.unwrap();
        let (count, by_id): (_, BTreeMap<_, _>) =
            (rows.len(), rows.into_iter().map(|row| (row.id, row)).collect());
        assert_eq!(by_id.len(), count, "a row came twice");
        by_id
    }
}

/// Tasks that replace and delete rows until stopped, each its own share of the ids. Any call that
/// fails, or any read that misses the write before it, fails the test.
pub struct Writers {
    stop: Arc<AtomicBool>,
    writes: Arc<AtomicU64>,
    tasks: JoinSet<BTreeMap<u64, Option<Row>>>,
}

impl Writers {
    pub fn start(router: &Router, space: &str, ids: impl IntoIterator<Item = u64>) -> Self {
        let ids: Vec<_> = ids.into_iter().collect();
        let mut this = Self { stop: Arc::default(), writes: Arc::default(), tasks: JoinSet::new() };
        for share in ids.chunks(ids.len().div_ceil(4)).map(<[u64]>::to_vec) {
            let (space, stop, writes) =
                (router.space(space), this.stop.clone(), this.writes.clone());
            this.tasks.spawn(async move {
                let mut written = BTreeMap::new();
                while !stop.load(Relaxed) {
                    let (id, number) =
                        (share[fastrand::usize(..share.len())], writes.fetch_add(1, Relaxed));
                    let row = (number % 5 != 0).then(|| Row::new(id, number));
                    match &row {
                        Some(row) => space.replace(row).await.unwrap(),
                        None => space.delete(id).await.unwrap(),
                    }
                    assert_eq!(space.get::<Row>(id).await.unwrap(), row);
                    written.insert(id, row);
                }
                written
            });
        }
        this
    }

    /// Waits until some more writes have been made.
    pub async fn progress(&self) {
        let enough = self.writes.load(Relaxed) + 20;
        eventually("more writes", async || (self.writes.load(Relaxed) >= enough).then_some(()))
            .await;
    }

    /// Stops, and applies what was written to `rows`.
    pub async fn finish(self, rows: &mut BTreeMap<u64, Row>) {
        self.stop.store(true, Relaxed);
        for (id, row) in within("the writers", self.tasks.join_all()).await.into_iter().flatten() {
            match row {
                Some(row) => rows.insert(id, row),
                None => rows.remove(&id),
            };
        }
    }
}
