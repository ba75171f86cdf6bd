//! Finds where every replicaset's log ends, while replicasets come and go.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::Config;
use bucketry_core::record::{BucketState, Record};
use bucketry_core::{Error, ErrorKind, ReplicasetId, Result};
use bucketry_router::Router;
use bucketry_rpc::messages::{BucketSet, GetLogEnd, GetSetup, LogEnd};
use bucketry_tasks::deadline_in;
use futures::future::join_all;
use tokio::time::Instant;

use crate::merge::{Positions, replicasets_with_logs};

/// How long a leader keeps a request waiting for a commit or a config.
pub(crate) const IDLE_WAIT_MS: u64 = 1000;
/// A replicaset that has not answered for this long is reported as waited for.
pub(crate) const FIRST_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(3);

/// Whether the same request may succeed later.
pub fn is_retryable(error: &Error) -> bool {
    error.is_transient() || matches!(error.kind(), ErrorKind::Timeout | ErrorKind::UnknownOutcome)
}

/// Refreshes the router's config, and returns it.
pub async fn latest_config(router: &Router) -> Result<Arc<Config>> {
    router.inner().refresh(router.deadline()).await
}

/// The end of the log of every replicaset that any of them knows of.
pub(crate) struct LogEnds(pub BTreeMap<ReplicasetId, LogEnd>);

impl LogEnds {
    pub fn positions(&self) -> Positions {
        self.0.iter().map(|(id, end)| (*id, end.position)).collect()
    }

    /// The buckets that these replicasets own, or are handing over among themselves.
    pub fn buckets(&self) -> BucketSet {
        let mut by_bucket = BTreeMap::<_, Vec<Record>>::new();
        for (bucket, record) in self.0.values().flat_map(|end| &end.records) {
            by_bucket.entry(*bucket).or_default().push(*record);
        }
        let is_here = |records: &[Record]| {
            let generation = records.iter().map(|record| record.generation).max();
            let newest = records.iter().filter(|record| Some(record.generation) == generation);
            let is_in_transit =
                |it: &Record| it.state != BucketState::Stale && self.0.contains_key(&it.peer);
            newest.clone().any(Record::is_owned) || newest.into_iter().all(is_in_transit)
        };
        by_bucket.into_iter().filter(|(_, records)| is_here(records)).map(|it| it.0).collect()
    }
}

/// The end of every log. It fails if a replicaset does not answer within the router's timeout.
pub async fn end_positions(router: &Router) -> Result<Positions> {
    Ok(ends_without(router, &BTreeSet::new()).await?.positions())
}

/// Finds the ends of all logs but the `closed` ones. Afterwards the router's config is at least as
/// new as that of any end.
pub(crate) async fn ends_without(
    router: &Router,
    closed: &BTreeSet<ReplicasetId>,
) -> Result<LogEnds> {
    let routing = router.inner();
    let deadline = router.deadline();
    let (mut config, mut logs) = (routing.config(), BTreeMap::<_, LogEnd>::new());
    loop {
        let is_missing = |id: &ReplicasetId| !logs.contains_key(id) && !closed.contains(id);
        let missing: Vec<_> = replicasets_with_logs(&config).filter(is_missing).collect();
        if missing.is_empty() {
            return Ok(LogEnds(logs));
        }
        // Short rounds notice a replicaset that was removed meanwhile.
        let round = deadline.min(deadline_in(FIRST_ATTEMPT_TIMEOUT));
        let asked = missing.iter().map(|id| end_of(router, *id, round));
        let mut failure = None;
        for (id, end) in missing.iter().zip(join_all(asked).await) {
            match end {
                Ok(end) => drop(logs.insert(*id, end)),
                Err(error) => failure = Some((*id, error)),
            }
        }
        if failure.is_some() {
            routing.refresh(deadline_in(FIRST_ATTEMPT_TIMEOUT)).await.ok();
        }
        let asked_under = std::mem::replace(&mut config, routing.config());
        // The others' ends may be from before they took over the removed replicaset's buckets.
        if config.removed.len() > asked_under.removed.len() {
            logs.clear();
        }
        let failure = failure.filter(|_| config.version == asked_under.version);
        let Some((id, error)) = failure else { continue };
        if !is_retryable(&error) || Instant::now() >= deadline {
            let name = config.name_of(id).unwrap_or_default();
            return Err(
                error.within(format!("cannot find the end of the log of replicaset {name}"))
            );
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Finds the end of one log. A replicaset can have a config before the coordinator serves it, so
/// this also passes a newer config to the router.
pub async fn end_of(router: &Router, log: ReplicasetId, by: Instant) -> Result<LogEnd> {
    let routing = router.inner();
    let end = routing.to_replicaset(log, &GetLogEnd {}, by).await?;
    if end.config.version > routing.config().version {
        // The end's own config lacks the users.
        let get = GetSetup { known: end.config.version - 1, wait_ms: IDLE_WAIT_MS };
        let setup = routing.to_replicaset(log, &get, by).await?;
        let behind = || Error::unavailable("its member has yet to get the latest config");
        routing.adopt(setup.ok_or_else(behind)?.config.clone());
    }
    Ok(end)
}
