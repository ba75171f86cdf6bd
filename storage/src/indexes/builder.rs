//! The coordinator's share: taking every bucket through the rewrite, one space at a time.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::Config;
use bucketry_core::space::{Index, SpaceDef};
use bucketry_core::{BucketId, LOCAL_BUCKET, ReplicasetId, Result, SHARED_BUCKET, SpaceId};
use bucketry_rpc::messages::{IndexProgress, Rpc};
use bucketry_tasks::Backoff;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::rewrite::{PrepareIndexes, RewriteRows, Rewritten};
use crate::catalog::{Catalog, indexes};
use crate::member::{BucketOwners, LocalMember, PeerClients};

const BUCKETS_AT_ONCE: usize = 4;
const STEP_TIMEOUT: Duration = Duration::from_secs(5);
/// An engine may read a whole table to prepare an index.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

/// The place of an index that cannot be built, and why.
type Unfit = (usize, String);

pub(crate) struct IndexBuilder {
    pub member: LocalMember,
    pub peers: Arc<PeerClients>,
    pub owners: Arc<BucketOwners>,
    pub catalog: Arc<Catalog>,
    pub progress: Mutex<IndexProgress>,
}

fn changing(config: &Config) -> Option<&Arc<SpaceDef>> {
    config.user_spaces().find(|space| space.indexes.iter().any(Index::is_changing))
}

impl IndexBuilder {
    /// Only the leader that owns bucket 0 answers.
    pub(crate) async fn progress(&self) -> Result<IndexProgress> {
        self.catalog.read().await.map(|_| self.progress.lock().clone())
    }

    pub(crate) async fn run(&self) -> Infallible {
        let mut setups = self.member.engine.setup().clone();
        loop {
            *self.progress.lock() = IndexProgress::default();
            if setups.wait_for(|setup| changing(&setup.config).is_some()).await.is_err() {
                return std::future::pending().await;
            }
            let config = self.until_done(|| self.catalog.read()).await;
            let outcome = match changing(&config) {
                Some(space) => Some((space, self.rewrite_space(&config, space).await)),
                None => None,
            };
            let end = |config: &mut Config| match &outcome {
                Some((space, Ok(()))) => indexes::finish(config, space),
                Some((space, Err((place, cause)))) => {
                    indexes::give_up(config, space.id, *place, cause)
                }
                None => Ok(()),
            };
            let config = self.until_done(|| self.catalog.change(end)).await;
            // A replicaset that is down gets the config from a later survey.
            self.peers.publish_config(&config).await.ok();
            drop(setups.wait_for(|setup| setup.config.version >= config.version).await);
        }
    }

    /// Repeats a step until it succeeds, and meanwhile shows what holds it up.
    async fn until_done<T, F: Future<Output = Result<T>>>(&self, step: impl Fn() -> F) -> T {
        let (mut backoff, mut has_failed) = (Backoff::from_millis(10, 1000), false);
        loop {
            match step().await {
                Ok(done) => {
                    self.progress.lock().obstacle.take_if(|_| has_failed);
                    return done;
                }
                Err(error) => {
                    (self.progress.lock().obstacle, has_failed) = (Some(error.to_string()), true)
                }
            }
            backoff.pause().await;
        }
    }

    async fn rewrite_space(&self, config: &Config, space: &SpaceDef) -> Result<(), Unfit> {
        self.progress.lock().space = space.id;
        let (copy, config_version) = (config.copy_of(space).map(|copy| copy.id), config.version);
        let replicasets = Vec::from_iter(config.replicasets.iter().map(|it| it.id));
        for &replicaset in &replicasets {
            for space in copy.into_iter().chain([space.id]) {
                let prepare = PrepareIndexes { space, config_version };

                self.until_done(|| self.ask(replicaset, &prepare, PREPARE_TIMEOUT)).await;
            }
        }
        let buckets =
            if space.shared { SHARED_BUCKET..=SHARED_BUCKET } else { 1..=config.bucket_count };
        let rewrite = |bucket| async move {
            self.rewrite_rows(None, bucket, space.id, config_version).await?;
            self.progress.lock().buckets_done += 1;
            Ok(())
        };
        stream::iter(buckets).map(Ok).try_for_each_concurrent(BUCKETS_AT_ONCE, rewrite).await?;
        let Some(copy) = copy else { return Ok(()) };
        for replicaset in replicasets {
            self.rewrite_rows(Some(replicaset), LOCAL_BUCKET, copy, config_version).await?;
        }
        Ok(())
    }

    /// Without a replicaset, it asks the bucket's owner.
    async fn rewrite_rows(
        &self,
        at: Option<ReplicasetId>,
        bucket: BucketId,
        space: SpaceId,
        config_version: u64,
    ) -> Result<(), Unfit> {
        let mut step = RewriteRows { bucket, space, after: None, config_version };
        loop {
            let ask = || async {
                match at {
                    Some(replicaset) => self.ask(replicaset, &step, STEP_TIMEOUT).await,
                    None => self.owners.ask(bucket, &step, STEP_TIMEOUT).await.map(Some),
                }
            };
            let (rows, last) = match self.until_done(ask).await {
                Some(Rewritten::Unfit(place, cause)) => return Err((place, cause)),
                Some(Rewritten::Rows(rows, last)) => (rows, last),
                None => (0, None),
            };
            self.progress.lock().rows_done += rows;
            step.after = last;
            if step.after.is_none() {
                return Ok(());
            }
        }
    }

    /// Returns `None` for a replicaset that has been removed.
    async fn ask<R: Rpc>(
        &self,
        id: ReplicasetId,
        request: &R,
        limit: Duration,
    ) -> Result<Option<R::Reply>> {
        let setup = self.member.setup();
        match setup.config.replicaset(id) {
            Some(replicaset) => self.peers.try_ask(replicaset, request, limit).await.map(Some),
            None if setup.config.removed.iter().any(|removed| removed.id == id) => Ok(None),
            None => Err(bucketry_core::Error::unavailable("a replicaset is being added")),
        }
    }
}
