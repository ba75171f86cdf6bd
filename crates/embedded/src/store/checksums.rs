//! Checksums of buckets as they are after a given entry, which every member can compute alike.

use std::time::Duration;

use bucketry_core::{BucketId, Error, Result, value};
use crc32c::crc32c_append;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::state::AppliedState;
use crate::state::bucket::BucketData;
use crate::state::image::StateImage;
use crate::state::rows::TableView;
use crate::state::table::{END, KeySpan};

/// How long a member may take to reach the entry.
const CATCH_UP: Duration = Duration::from_secs(10);

/// Each request waits for an image of the state after its number of entries.
#[derive(Default)]
pub struct ImageRequests(Mutex<Vec<(u64, oneshot::Sender<StateImage>)>>);

impl ImageRequests {
    /// Returns `None` if the state is past that entry already.
    pub async fn wait(&self, state: &AppliedState, entries: u64) -> Result<Option<StateImage>> {
        let (request, image) = oneshot::channel();
        self.0.lock().push((entries, request));
        self.answer(state);
        let behind = |_| Error::unavailable("the member is still catching up");
        Ok(tokio::time::timeout(CATCH_UP, image).await.map_err(behind)?.ok())
    }

    /// Runs after each entry is applied, before the next.
    pub fn answer(&self, state: &AppliedState) {
        let mut requests = self.0.lock();
        if requests.is_empty() {
            return;
        }
        let applied = state.with_meta(|meta| meta.entries());
        for (entries, request) in requests.extract_if(.., |r| r.0 <= applied || r.1.is_closed()) {
            let image = (entries == applied).then(|| state.image());
            if let Some(image) = image.filter(|image| image.meta.entries() == entries) {
                request.send(image).ok();
            }
        }
    }
}

/// Each checksum covers a bucket's record, rows and index entries. This blocks.
pub fn of(image: &StateImage, buckets: &[BucketId]) -> Result<Vec<u32>> {
    let of = |id: &BucketId| match image.buckets.binary_search_by_key(id, |b| b.0) {
        Ok(at) => checksum(&image.buckets[at].1, image),
        Err(_) => checksum(&BucketData::default(), image),
    };
    buckets.iter().map(of).collect()
}

fn checksum(bucket: &BucketData, image: &StateImage) -> Result<u32> {
    let mut crc = crc32c::crc32c(&value::encode(&bucket.record)?);
    for table in &bucket.tables {
        let rows = TableView { table: table.clone(), base: image.base.clone() };
        rows.visit(KeySpan { start: &[], end: END, descending: false }, |key, value| {
            let head = [table.space, key.len() as u32, value.len() as u32].map(u32::to_be_bytes);
            crc = [head.as_flattened(), key, value].into_iter().fold(crc, crc32c_append);
            true
        })?;
    }
    Ok(crc)
}
