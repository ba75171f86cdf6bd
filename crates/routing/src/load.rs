//! Tells the members of the SQL transactions that go straight to their databases, as load.

use std::collections::BTreeMap;
use std::time::Duration;

use bucketry_core::BucketId;
use bucketry_rpc::messages::NoteLoad;
use bucketry_tasks::deadline_in;
use futures::future::join_all;

use crate::Routing;

const INTERVAL: Duration = Duration::from_secs(1);

impl Routing {
    pub fn note_transaction(&self, bucket: BucketId) {
        let mut unreported = self.unreported.lock();
        if unreported.is_empty() {
            let this = self.this.clone();
            self.tasks.spawn(async move {
                tokio::time::sleep(INTERVAL).await;
                this.upgrade()?.report_load().await
            });
        }
        *unreported.entry(bucket).or_default() += 1;
    }

    /// A report that is lost only makes some buckets look quieter for a moment.
    async fn report_load(&self) -> Option<()> {
        let mut by_owner = BTreeMap::new();
        for (bucket, calls) in std::mem::take(&mut *self.unreported.lock()) {
            let Some(owner) = self.known_owner(bucket) else { continue };
            by_owner
                .entry(owner.id)
                .or_insert((owner, NoteLoad(Vec::new())))
                .1
                .0
                .push((bucket, calls));
        }
        let reports =
            by_owner.values().map(|(owner, load)| owner.client.rpc(load, deadline_in(INTERVAL)));
        join_all(reports).await.into_iter().collect::<Result<_, _>>().ok()
    }
}
