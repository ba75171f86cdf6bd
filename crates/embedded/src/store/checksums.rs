//! Checksums of buckets as they are after a given entry, which every member can compute alike.

use std::sync::Arc;
use std::time::Duration;

use bucketry_core::{BucketId, Error, Result, value};
use crc32c::crc32c_append;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::Store;
use crate::per_bucket::check_bucket;
use crate::state::Bucket;
use crate::state::image::Image;
use crate::state::rows::{Rows, Span};
use crate::state::table::END;

/// How long a member may take to reach the entry.
const CATCH_UP: Duration = Duration::from_secs(10);

/// Those who wait for an image of the state after so many entries.
#[derive(Default)]
pub struct ImageRequests(Mutex<Vec<(u64, oneshot::Sender<Image>)>>);

impl Store {
    /// One for each bucket, over its record, rows and index entries. It is `None` if this member
    /// is past that entry already.
    pub async fn checksums_at(
        self: &Arc<Self>,
        entries: u64,
        buckets: Vec<BucketId>,
    ) -> Result<Option<Vec<u32>>> {
        buckets.iter().copied().try_for_each(check_bucket)?;
        let (request, image) = oneshot::channel();
        self.image_requests.0.lock().push((entries, request));
        self.answer_image_requests();
        let behind = |_| Error::unavailable("the member is still catching up");
        let Ok(image) = tokio::time::timeout(CATCH_UP, image).await.map_err(behind)? else {
            return Ok(None);
        };
        let of = move |id: &BucketId| match image.buckets.binary_search_by_key(id, |b| b.0) {
            Ok(at) => checksum(&image.buckets[at].1, &image),
            Err(_) => checksum(&Bucket::default(), &image),
        };
        self.dir.run(move || buckets.iter().map(of).collect()).await.map(Some)
    }

    /// Runs after each entry is applied, before the next.
    pub(super) fn answer_image_requests(&self) {
        let mut requests = self.image_requests.0.lock();
        if requests.is_empty() {
            return;
        }
        let applied = self.state.at_rest(|meta| meta.entries());
        for (entries, request) in requests.extract_if(.., |r| r.0 <= applied || r.1.is_closed()) {
            let image = (entries == applied).then(|| self.state.image());
            if let Some(image) = image.filter(|image| image.meta.entries() == entries) {
                request.send(image).ok();
            }
        }
    }
}

/// It blocks.
fn checksum(bucket: &Bucket, image: &Image) -> Result<u32> {
    let mut crc = crc32c::crc32c(&value::encode(&bucket.record)?);
    for table in &bucket.tables {
        let rows = Rows { table: table.clone(), base: image.base.clone() };
        rows.visit(Span { start: &[], end: END, descending: false }, |key, value| {
            let head = [table.space, key.len() as u32, value.len() as u32].map(u32::to_be_bytes);
            crc = [head.as_flattened(), key, value].into_iter().fold(crc, crc32c_append);
            true
        })?;
    }
    Ok(crc)
}
