//! The commands with which an operator reads, pins or repairs one record.

use bucketry_core::record::{BucketState, Record};
use bucketry_core::{BucketId, CATALOG_BUCKET, Error, Result};
use bucketry_engine::Access;
use bucketry_rpc::messages::{PinBucket, RepairAction, RepairBucket};

use super::{BucketRecords, moving};

impl BucketRecords {
    pub(crate) async fn pin(&self, pin: PinBucket) -> Result<()> {
        self.member.setup().config.check_bucket(pin.bucket)?;
        let (_, old) = self.describe_bucket(pin.bucket).await?;
        let pinned = old.state == BucketState::Active
            && self.transition(pin.bucket, Some(old), Record { pinned: pin.pinned, ..old }).await?;
        pinned.then_some(()).ok_or_else(|| moving(pin.bucket))
    }

    pub(crate) async fn describe_bucket(&self, bucket: BucketId) -> Result<(String, Record)> {
        if bucket != CATALOG_BUCKET {
            self.member.setup().config.check_bucket(bucket)?;
        }
        let record = self.admit(bucket, Access::Read).await?.record();
        Ok((self.member.replicaset.clone(), record.ok_or_else(|| moving(bucket))?))
    }

    pub(crate) async fn repair(&self, repair: RepairBucket) -> Result<bool> {
        use BucketState::*;
        let RepairBucket { bucket, old, action } = repair;
        if bucket != CATALOG_BUCKET {
            self.member.setup().config.check_bucket(bucket)?;
        }
        let new = match (action, old.map(|old| (old.state, old))) {
            (RepairAction::MarkStale, Some((Active, old))) => old.becoming(Stale),
            (RepairAction::Discard(peer), Some((Stale | Sent, old))) => {
                // No hand-over has this chunk count, so no target takes the record for one.
                Record { peer, last_chunk: u64::MAX, ..old.becoming(Garbage) }
            }
            (RepairAction::Adopt(generation), None | Some((Stale | Sent | Gone, _)))
                if generation < 1 << 62 =>
            {
                Record::new(Active, generation, 0)
            }
            _ => {
                return Err(Error::invalid(format!(
                    "{action:?} does not apply to the record {old:?}"
                )));
            }
        };
        tracing::warn!(bucket, ?old, ?new, "repairing");
        self.transition(bucket, old, new).await
    }
}
