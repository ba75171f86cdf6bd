//! Fetches what the merge asks for, through elections, moves and outages.

use std::collections::BTreeSet;
use std::sync::Arc;

use bucketry_core::journal::Position;
use bucketry_core::{CATALOG_BUCKET, Error, ErrorKind, ReplicasetId, Result};
use bucketry_router::Router;
use bucketry_rpc::messages::{LoadCursor, LogSelection, LogSlice, LogSummary, ReadLog, RowPage};
use bucketry_tasks::{Backoff, deadline_in};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::log_ends::{FIRST_ATTEMPT_TIMEOUT, IDLE_WAIT_MS, LogEnds, ends_without, is_retryable};
use crate::merge::{PageRequest, Positions, gap};

const SLICE_BYTES: usize = 1 << 20;

/// What the next read of a log has returned.
pub(crate) enum Fetched {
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
    retries_forever: bool,
    unreachable: Arc<Mutex<BTreeSet<ReplicasetId>>>,
    /// The positions that the logs are known to reach. A feed that does not follow fails if a log
    /// stands still before its own.
    expected: Arc<Mutex<Positions>>,
}

impl Fetcher {
    pub fn new(router: &Router, retries_forever: bool) -> Self {
        Self {
            router: router.clone(),
            retries_forever,
            unreachable: Arc::default(),
            expected: Arc::default(),
        }
    }

    pub fn expect(&self, ends: Option<&Positions>) {
        self.expected.lock().extend(ends.into_iter().flatten());
    }

    pub fn unreachable(&self) -> Vec<String> {
        self.unreachable.lock().iter().map(|id| self.name_of(*id)).collect()
    }

    fn name_of(&self, id: ReplicasetId) -> String {
        self.router.inner().config().name_of(id).map_or_else(|| format!("#{id}"), str::to_owned)
    }

    /// Repeats `attempt` while it fails with a retryable error, for ever or until the timeout.
    async fn retry<T, F>(&self, mut attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let deadline = self.router.deadline();
        let mut backoff = Backoff::from_millis(10, 500);
        loop {
            match attempt().await {
                Err(error)
                    if is_retryable(&error)
                        && (self.retries_forever || Instant::now() < deadline) =>
                {
                    backoff.pause().await
                }
                result => return result,
            }
        }
    }

    pub async fn ends(&self, closed: &BTreeSet<ReplicasetId>) -> Result<LogEnds> {
        self.retry(|| ends_without(&self.router, closed)).await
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
        let page = self.retry(attempt).await;
        page.map_err(|error| error.within(format!("cannot read the rows of bucket {bucket}")))
    }

    /// Reads a log into the channel, one slice ahead of the merge.
    pub async fn read_log(
        self,
        log: ReplicasetId,
        (mut after, mut era): (Position, u64),
        selection: LogSelection,
        slices: mpsc::Sender<Result<Fetched>>,
    ) {
        let mut advance_by = None;
        while let Ok(permit) = slices.reserve().await {
            let is_behind = !self.retries_forever && self.expected.lock().get(&log) > Some(&after);
            advance_by = advance_by.or_else(|| is_behind.then(|| self.router.deadline()));
            let (bytes, wait_ms, selection) = (SLICE_BYTES, IDLE_WAIT_MS, selection.clone());
            let read = ReadLog { after: Some(after), era, bytes, wait_ms, selection };
            let mut slice = self.retry(|| self.slice(log, after, &read)).await;
            if !matches!(&slice, Ok(Fetched::Slice(slice)) if slice.through <= after) {
                advance_by = None;
            } else if advance_by.is_some_and(|deadline| Instant::now() >= deadline) {
                slice = Err(LogSlice::stalled());
            }
            if self.unreachable.lock().remove(&log) && slice.is_ok() {
                tracing::info!(replicaset = self.name_of(log), "the feed has reconnected");
            }
            let end = match &slice {
                Ok(Fetched::Slice(slice)) => Some((slice.through, slice.era)),
                Ok(Fetched::Summary(_, through)) => Some((*through, era)),
                Ok(Fetched::End) | Err(_) => None,
            };
            permit.send(slice.map_err(|error| self.explain(log, error)));
            let Some(end) = end else { return };
            (after, era) = (after.max(end.0), end.1);
        }
    }

    async fn slice(&self, log: ReplicasetId, after: Position, read: &ReadLog) -> Result<Fetched> {
        let routing = self.router.inner();
        if let Some(rest) = self.rest_of_removed(log, after).await {
            return rest;
        }
        // A slow link gets the router's whole timeout, once the outage has been reported.
        let unreachable = self.unreachable.lock().contains(&log);
        let first = deadline_in(FIRST_ATTEMPT_TIMEOUT);
        let deadline = if unreachable { self.router.deadline().max(first) } else { first };
        let error = match routing.to_replicaset(log, read, deadline).await {
            Ok(slice) => return Ok(Fetched::Slice(slice)),
            Err(error) => error,
        };
        routing.refresh(deadline_in(FIRST_ATTEMPT_TIMEOUT)).await.ok();
        if let Some(rest) = self.rest_of_removed(log, after).await {
            return rest;
        }
        if is_retryable(&error) && self.unreachable.lock().insert(log) {
            tracing::warn!(replicaset = self.name_of(log), %error, "the feed waits for a replicaset");
        }
        Err(error)
    }

    /// How the log goes on for a reader at `after`, if its replicaset has been removed.
    async fn rest_of_removed(&self, log: ReplicasetId, after: Position) -> Option<Result<Fetched>> {
        let routing = self.router.inner();
        let end = routing.config().removed.iter().find(|removed| removed.id == log)?.handed_over;
        if after >= end {
            return Some(Ok(Fetched::End));
        }
        Some(self.summary(log, after, end).await.map(|page| Fetched::Summary(page, end)))
    }

    async fn summary(&self, log: ReplicasetId, after: Position, end: Position) -> Result<Bytes> {
        let (routing, load) = (self.router.inner(), LoadCursor { feed: LogSummary::name(log) });
        let rows = match routing.to_owner(CATALOG_BUCKET, &load, self.router.deadline()).await {
            // A coordinator of an earlier release serves no summaries.
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            rows => rows?,
        };
        let lost =
            || Error::of(ErrorKind::Gap, "it was removed, and this part of its log is not kept");
        let summary = LogSummary::from_bytes(&rows.first().ok_or_else(lost)?.data)?;
        summary.between(after, end)?.ok_or_else(lost)
    }

    fn explain(&self, log: ReplicasetId, error: Error) -> Error {
        let name = self.name_of(log);
        match error.kind() {
            ErrorKind::Gap => gap(format!("the log of replicaset {name} lacks a part ({error})")),
            _ => error.within(format!("cannot read the log of replicaset {name}")),
        }
    }
}
