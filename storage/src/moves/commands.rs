//! The commands with which the rebalancer and operators start and cancel moves.

use std::sync::Arc;

use bucketry_core::record::Record;
use bucketry_core::{BucketId, Error, Result};
use bucketry_rpc::messages::MoveBucket;
use futures::future::join_all;

use super::{MoveSender, SendBuckets};
use crate::sequences::prompt_division;
use crate::term::detach;

impl MoveSender {
    pub(crate) async fn send_batch(self: &Arc<Self>, batch: SendBuckets) -> Result<usize> {
        let setup = self.member.setup();
        self.member.check_version(batch.version)?;
        if setup.replicaset == batch.to {
            return Ok(0);
        }
        let target = self.handshake(batch.to, 0).await?;
        // The plan may be older than a pause, a lock, or an operator's own move.
        let config = &self.member.setup().config;
        let is_placed = |record: Record| record.placed == config.layout;
        let current = config.layout <= batch.version && !config.rebalancer.paused;
        let buckets = batch
            .buckets
            .into_iter()
            .filter(|bucket| current && !self.member.engine.record(*bucket).is_some_and(is_placed));
        let send = |bucket| self.tasks.spawn(self.clone().send(target.clone(), bucket));
        let moves: Vec<_> = buckets.map(send).collect();
        Ok(join_all(moves).await.iter().filter(|sent| matches!(sent, Ok(Some(Ok(()))))).count())
    }

    pub(crate) async fn move_bucket(self: &Arc<Self>, request: MoveBucket) -> Result<()> {
        let (bucket, setup) = (request.bucket, self.member.setup());
        setup.config.check_bucket(bucket)?;
        let running = self.active.find(bucket);
        if let Some(running) = &running {
            running.ended.cancelled().await;
        }
        self.records.describe_bucket(bucket).await?;
        let target = setup.config.replicaset_named(&request.to)?;
        // A router repeats its request during a long move, which must not revive one that is over.
        if running.is_some_and(|running| running.report.lock().to == target.id)
            && let Some(failed) = self.active.failed_moves().iter().find(|s| s.bucket == bucket)
        {
            let (to, cause) = (&target.name, &failed.cause);
            return Err(Error::blocked(format!("bucket {bucket} was not moved to {to}: {cause}")));
        }
        if target.id == setup.replicaset {
            return Ok(());
        }
        let both = [Some(target), setup.config.replicaset(setup.replicaset)];
        if let Some(locked) = both.into_iter().flatten().find(|replicaset| replicaset.locked) {
            return Err(Error::blocked(format!(
                "replicaset {} is locked; unlock it first",
                locked.name
            )));
        }
        prompt_division(&self.peers, &setup.config).await;
        let target = self.handshake(target.id, setup.config.layout).await;
        // A transient error of the target must not pass for this member's own.
        let target = target.map_err(|error| match error.is_transient() {
            true => Error::unavailable(error.to_string()),
            false => error,
        })?;
        detach(&self.tasks, self.clone().send(target, bucket)).await
    }

    pub(crate) async fn cancel_move(&self, bucket: BucketId) -> Result<bool> {
        self.records.describe_bucket(bucket).await?;
        let Some(running) = self.active.find(bucket) else { return Ok(false) };
        running.cancel.cancel();
        running.ended.cancelled().await;
        Ok(self.member.owns(bucket))
    }
}
