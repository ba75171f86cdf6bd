//! What the coordinator and operators ask of a bucket's owner.

use std::sync::Arc;

use bucketry_core::record::{BucketState, Record};
use bucketry_core::{BucketId, CATALOG_BUCKET, Error, Result};
use bucketry_engine::Access;
use bucketry_rpc::messages::{MoveBucket, PinBucket, RepairAction, RepairBucket};
use futures::future::join_all;

use super::SendBuckets;
use super::board::moving;
use super::send::Route;
use crate::term::Term;

impl Term {
    pub(crate) async fn send_lot(self: &Arc<Self>, lot: SendBuckets) -> Result<usize> {
        let setup = self.member.setup();
        self.member.check_version(lot.version)?;
        if setup.replicaset == lot.to {
            return Ok(0);
        }
        let route = Arc::new(Route::open(self.clone(), lot.to, 0).await?);
        // The plan may be older than a pause, a lock, or an operator's own move.
        let config = &self.member.setup().config;
        let is_placed = |record: Record| record.placed == config.layout;
        let current = config.layout <= lot.version && !config.rebalancer.paused;
        let buckets = lot
            .buckets
            .into_iter()
            .filter(|bucket| current && !self.member.engine.record(*bucket).is_some_and(is_placed));
        let moves: Vec<_> = buckets.map(|id| self.tasks.spawn(route.clone().send(id))).collect();
        Ok(join_all(moves).await.iter().filter(|sent| matches!(sent, Ok(Some(Ok(()))))).count())
    }

    pub(crate) async fn move_bucket(self: &Arc<Self>, order: MoveBucket) -> Result<()> {
        let (bucket, setup) = (order.bucket, self.member.setup());
        setup.config.check_bucket(bucket)?;
        let running = self.moves.board.find(bucket);
        if let Some(running) = &running {
            running.ended.cancelled().await;
        }
        self.describe_bucket(bucket).await?;
        let target = setup.config.replicaset_named(&order.to)?;
        // A router repeats its order during a long move, which must not revive one that is over.
        if running.is_some_and(|running| running.report.lock().to == target.id)
            && let Some(setback) =
                self.moves.board.failed_moves().iter().find(|s| s.bucket == bucket)
        {
            let (to, cause) = (&target.name, &setback.cause);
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
        self.prompt_division(&setup.config).await;
        let route = Route::open(self.clone(), target.id, setup.config.layout).await;
        // A transient error of the target must not pass for this member's own.
        let route = Arc::new(route.map_err(|error| match error.is_transient() {
            true => Error::unavailable(error.to_string()),
            false => error,
        })?);
        self.detach(|_| route.send(bucket)).await
    }

    pub(crate) async fn cancel_move(&self, bucket: BucketId) -> Result<bool> {
        self.describe_bucket(bucket).await?;
        let Some(running) = self.moves.board.find(bucket) else { return Ok(false) };
        running.cancel.cancel();
        running.ended.cancelled().await;
        Ok(self.member.engine.record(bucket).is_some_and(|record| record.is_owned()))
    }

    pub(crate) async fn pin(self: &Arc<Self>, pin: PinBucket) -> Result<()> {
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
        Ok((self.member.name.clone(), record.ok_or_else(|| moving(bucket))?))
    }

    pub(crate) async fn repair(self: &Arc<Self>, repair: RepairBucket) -> Result<bool> {
        use BucketState::*;
        let RepairBucket { bucket, old, action } = repair;
        if bucket != CATALOG_BUCKET {
            self.member.setup().config.check_bucket(bucket)?;
        }
        let new = match (action, old.map(|old| (old.state, old))) {
            (RepairAction::MarkStale, Some((Active, old))) => old.becoming(Stale),
            (RepairAction::Discard(peer), Some((Stale | Sent, old))) => {
                // Never the chunk count of a hand-over, so no target takes this for one.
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
