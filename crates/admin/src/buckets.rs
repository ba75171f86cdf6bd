//! Inspects, moves and pins one bucket.

use bucketry_core::record::BucketState;
use bucketry_core::{BucketId, Result};
use bucketry_rpc::messages::{CancelMove, GetBucket, MoveBucket, PinBucket, Rpc};
use serde::Serialize;

use crate::Admin;

/// Where a bucket is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct BucketInfo {
    /// The bucket.
    pub id: BucketId,
    /// Its owner.
    pub replicaset: String,
    /// `Active`, or `Sending` while it is copied elsewhere.
    pub state: BucketState,
    /// Raised by each attempt to move it.
    pub generation: u64,
    /// Whether it is kept from moving.
    pub pinned: bool,
}

impl Admin {
    async fn ask_owner<R: Rpc>(&self, bucket: BucketId, request: R) -> Result<R::Reply> {
        self.routing.check_bucket(bucket)?;
        self.routing.to_owner(bucket, &request, self.deadline()).await
    }

    /// Asks a bucket's owner about it.
    pub async fn bucket_info(&self, bucket: BucketId) -> Result<BucketInfo> {
        let (replicaset, record) = self.ask_owner(bucket, GetBucket { bucket }).await?;
        let (state, generation, pinned) = (record.state, record.generation, record.pinned);
        Ok(BucketInfo { id: bucket, replicaset, state, generation, pinned })
    }

    /// Moves a bucket, and returns once it is active at the target, however long the copy takes.
    ///
    /// A pin, a veto or a failed move is `Blocked`. Dropping the future does not stop the move.
    pub async fn move_bucket(&self, bucket: BucketId, to: &str) -> Result<()> {
        loop {
            let error = match self.ask_owner(bucket, MoveBucket { bucket, to: to.into() }).await {
                Err(error) if error.is_transient() => error,
                outcome => return outcome,
            };
            // The timeout is for reaching the owner; a copy that is under way may take longer.
            let brief = Self::new(self.routing.clone(), crate::survey::REPORT_TIMEOUT);
            match brief.bucket_info(bucket).await {
                Ok(info) if info.state == BucketState::Sending => {}
                Ok(info) if info.replicaset == to => return Ok(()),
                Ok(_) if brief.is_moving(bucket).await => {}
                _ => return Err(error),
            }
        }
    }

    /// A move counts also while it waits to start, as behind a long transaction.
    async fn is_moving(&self, bucket: BucketId) -> bool {
        self.status().await.is_ok_and(|status| status.moves.iter().any(|it| it.bucket == bucket))
    }

    /// Stops a bucket's move, unless it has been handed over. Returns whether one was stopped.
    pub async fn cancel_move(&self, bucket: BucketId) -> Result<bool> {
        self.ask_owner(bucket, CancelMove { bucket }).await
    }

    /// Keeps a bucket where it is. If it is moving, this waits for the move to end.
    pub async fn pin_bucket(&self, bucket: BucketId) -> Result<()> {
        self.ask_owner(bucket, PinBucket { bucket, pinned: true }).await
    }

    /// Lets a bucket move again.
    pub async fn unpin_bucket(&self, bucket: BucketId) -> Result<()> {
        self.ask_owner(bucket, PinBucket { bucket, pinned: false }).await
    }
}
