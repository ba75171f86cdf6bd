//! Fetches what the merge asks for, through elections, moves and outages.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::config::Config;
use bucketry_core::journal::Position;
use bucketry_core::record::{BucketState, Record};
use bucketry_core::{CATALOG_BUCKET, Error, ErrorKind, ReplicasetId, Result};
use bucketry_router::Router;
use bucketry_rpc::messages::{
    BucketSet, GetLogEnd, GetSetup, LoadCursor, LogEnd, LogSelection, LogSlice, LogSummary,
    ReadLog, RowPage,
};
use bucketry_tasks::{Backoff, deadline_in};
use bytes::Bytes;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::merge::{GAP_REMEDY, PageRequest, Positions, with_logs};

const SLICE_BYTES: usize = 1 << 20;
/// How long a leader keeps a read of its log waiting for a commit.
const IDLE_WAIT_MS: u64 = 1000;
/// A replicaset that has not answered for this long is reported as waited for.
const FIRST_ATTEMPT: Duration = Duration::from_secs(3);

/// Whether the same request may succeed later.
pub(crate) fn is_passing(error: &Error) -> bool {
    error.is_transient() || matches!(error.kind(), ErrorKind::Timeout | ErrorKind::UnknownOutcome)
}

pub(crate) async fn latest_config(router: &Router) -> Result<Arc<Config>> {
    router.inner().refresh(router.deadline()).await
}

/// The end of every log that any of their replicasets knows of.
pub(crate) struct Ends(pub BTreeMap<ReplicasetId, LogEnd>);

impl Ends {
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

/// The next piece of a log.
pub(crate) enum Piece {
    Slice(LogSlice),
    /// What the catalog keeps of a removed replicaset's log, and the position that it goes up to.
    Summary(Bytes, Position),
    /// The replicaset has been removed, and all that it handed over has been read.
    End,
}

#[derive(Clone)]
pub(crate) struct Fetcher {
    router: Router,
    /// Whether outages are waited out, or end the feed after the router's timeout.
    patient: bool,
    silent: Arc<Mutex<BTreeSet<ReplicasetId>>>,
    /// How far the logs are known to go.
    expected: Arc<Mutex<Positions>>,
}

impl Fetcher {
    pub fn new(router: &Router, patient: bool) -> Self {
        Self { router: router.clone(), patient, silent: Arc::default(), expected: Arc::default() }
    }

    pub fn expect(&self, ends: Option<&Positions>) {
        self.expected.lock().extend(ends.into_iter().flatten());
    }

    pub fn silent(&self) -> Vec<String> {
        self.silent.lock().iter().map(|id| self.name_of(*id)).collect()
    }

    fn name_of(&self, id: ReplicasetId) -> String {
        self.router.inner().config().name_of(id).map_or_else(|| format!("#{id}"), str::to_owned)
    }

    /// Repeats `attempt` while it fails in a way that can pass, and the feed has patience.
    async fn persist<T, F>(&self, mut attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let deadline = self.router.deadline();
        let mut backoff = Backoff::from_millis(10, 500);
        loop {
            match attempt().await {
                Err(error) if is_passing(&error) && (self.patient || Instant::now() < deadline) => {
                    backoff.pause().await
                }
                result => return result,
            }
        }
    }

    pub async fn ends(&self, closed: &BTreeSet<ReplicasetId>) -> Result<Ends> {
        self.persist(|| ends_without(&self.router, closed)).await
    }

    pub async fn rows(&self, request: &PageRequest) -> Result<RowPage> {
        let (routing, bucket) = (self.router.inner(), request.read.bucket);
        let attempt = || async move {
            let page = routing.to_owner(bucket, &request.read, self.router.deadline()).await?;
            match request.accepts(&page) {
                true => Ok(page),
                false => Err(Error::unavailable("its owner has an old copy; run `bucketry check`")),
            }
        };
        let page = self.persist(attempt).await;
        page.map_err(|error| error.within(format!("cannot read the rows of bucket {bucket}")))
    }

    /// Sends a log's pieces, reading one ahead.
    pub async fn read_log(
        self,
        log: ReplicasetId,
        (mut after, mut era): (Position, u64),
        selection: LogSelection,
        slices: mpsc::Sender<Result<Piece>>,
    ) {
        let mut moves_by = None;
        while let Ok(room) = slices.reserve().await {
            let is_owed = !self.patient && self.expected.lock().get(&log) > Some(&after);
            moves_by = moves_by.or_else(|| is_owed.then(|| self.router.deadline()));
            let (bytes, wait_ms, selection) = (SLICE_BYTES, IDLE_WAIT_MS, selection.clone());
            let read = ReadLog { after: Some(after), era, bytes, wait_ms, selection };
            let mut slice = self.persist(|| self.slice(log, after, &read)).await;
            if !matches!(&slice, Ok(Piece::Slice(slice)) if slice.through <= after) {
                moves_by = None;
            } else if moves_by.is_some_and(|deadline| Instant::now() >= deadline) {
                slice = Err(LogSlice::stalled());
            }
            if self.silent.lock().remove(&log) && slice.is_ok() {
                tracing::info!(replicaset = self.name_of(log), "the feed has reconnected");
            }
            let end = match &slice {
                Ok(Piece::Slice(slice)) => Some((slice.through, slice.era)),
                Ok(Piece::Summary(_, through)) => Some((*through, era)),
                Ok(Piece::End) | Err(_) => None,
            };
            room.send(slice.map_err(|error| self.explain(log, error)));
            let Some(end) = end else { return };
            (after, era) = (after.max(end.0), end.1);
        }
    }

    async fn slice(&self, log: ReplicasetId, after: Position, read: &ReadLog) -> Result<Piece> {
        let routing = self.router.inner();
        if let Some(rest) = self.rest_of_removed(log, after).await {
            return rest;
        }
        // A slow link gets the router's whole timeout, once the outage has been reported.
        let silent = self.silent.lock().contains(&log);
        let first = deadline_in(FIRST_ATTEMPT);
        let deadline = if silent { self.router.deadline().max(first) } else { first };
        let error = match routing.to_replicaset(log, read, deadline).await {
            Ok(slice) => return Ok(Piece::Slice(slice)),
            Err(error) => error,
        };
        routing.refresh(deadline_in(FIRST_ATTEMPT)).await.ok();
        if let Some(rest) = self.rest_of_removed(log, after).await {
            return rest;
        }
        if is_passing(&error) && self.silent.lock().insert(log) {
            tracing::warn!(replicaset = self.name_of(log), %error, "the feed waits for a replicaset");
        }
        Err(error)
    }

    /// How the log goes on for a reader at `after`, if its replicaset has been removed.
    async fn rest_of_removed(&self, log: ReplicasetId, after: Position) -> Option<Result<Piece>> {
        let routing = self.router.inner();
        let end = routing.config().removed.iter().find(|removed| removed.id == log)?.handed_over;
        if after >= end {
            return Some(Ok(Piece::End));
        }
        Some(self.summary(log, after, end).await.map(|page| Piece::Summary(page, end)))
    }

    async fn summary(&self, log: ReplicasetId, after: Position, end: Position) -> Result<Bytes> {
        let (routing, load) = (self.router.inner(), LoadCursor { feed: LogSummary::name(log) });
        let rows = match routing.to_owner(CATALOG_BUCKET, &load, self.router.deadline()).await {
            // A coordinator of an earlier release serves none.
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            rows => rows?,
        };
        let gap =
            || Error::of(ErrorKind::Gap, "it was removed, and this part of its log is not kept");
        let summary = LogSummary::from_bytes(&rows.first().ok_or_else(gap)?.data)?;
        summary.between(after, end)?.ok_or_else(gap)
    }

    fn explain(&self, log: ReplicasetId, error: Error) -> Error {
        let name = self.name_of(log);
        if error.kind() != ErrorKind::Gap {
            return error.within(format!("cannot read the log of replicaset {name}"));
        }
        let message =
            format!("the feed has a gap in the log of replicaset {name} ({error}); {GAP_REMEDY}");
        Error::of(ErrorKind::Gap, message)
    }
}

/// Fails if a replicaset does not answer within the router's timeout.
pub(crate) async fn ends(router: &Router) -> Result<Ends> {
    ends_without(router, &BTreeSet::new()).await
}

/// Afterwards, the router's config is at least as new as any of the logs' ends.
pub(crate) async fn ends_without(router: &Router, closed: &BTreeSet<ReplicasetId>) -> Result<Ends> {
    let routing = router.inner();
    let deadline = router.deadline();
    let (mut config, mut logs) = (routing.config(), BTreeMap::<_, LogEnd>::new());
    loop {
        let is_missing = |id: &ReplicasetId| !logs.contains_key(id) && !closed.contains(id);
        let missing: Vec<_> = with_logs(&config).filter(is_missing).collect();
        if missing.is_empty() {
            return Ok(Ends(logs));
        }
        // Short rounds notice a replicaset that was removed meanwhile.
        let round = deadline.min(deadline_in(FIRST_ATTEMPT));
        let asked = missing.iter().map(|id| end_of(router, *id, round));
        let mut failure = None;
        for (id, end) in missing.iter().zip(join_all(asked).await) {
            match end {
                Ok(end) => drop(logs.insert(*id, end)),
                Err(error) => failure = Some((*id, error)),
            }
        }
        if failure.is_some() {
            routing.refresh(deadline_in(FIRST_ATTEMPT)).await.ok();
        }
        let asked_under = std::mem::replace(&mut config, routing.config());
        // The others' ends may be from before they took over the removed replicaset's buckets.
        if config.removed.len() > asked_under.removed.len() {
            logs.clear();
        }
        let failure = failure.filter(|_| config.version == asked_under.version);
        let Some((id, error)) = failure else { continue };
        if !is_passing(&error) || Instant::now() >= deadline {
            let name = config.name_of(id).unwrap_or_default();
            return Err(
                error.within(format!("cannot find the end of the log of replicaset {name}"))
            );
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// A replicaset can have a config before the coordinator serves it, so the router gets it here.
pub(crate) async fn end_of(router: &Router, log: ReplicasetId, by: Instant) -> Result<LogEnd> {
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
