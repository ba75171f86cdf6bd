//! Fetches what the merge asks for, through elections, moves and outages.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bucketry_protocol::config::Config;
use bucketry_protocol::journal::Position;
use bucketry_protocol::rpc::{GetLogEnd, LogEnd, LogSlice, ReadLog, RowPage, Sift};
use bucketry_protocol::tasks::{Backoff, deadline_in};
use bucketry_protocol::{Error, ErrorKind, ReplicasetId, Result};
use bucketry_router::Router;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::merge::{GAP_REMEDY, PageRequest, Positions, formed};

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
}

#[derive(Clone)]
pub(crate) struct Fetcher {
    router: Router,
    /// Whether outages are waited out, or end the feed after the router's timeout.
    patient: bool,
    silent: Arc<Mutex<BTreeSet<ReplicasetId>>>,
}

impl Fetcher {
    pub fn new(router: &Router, patient: bool) -> Self {
        Self { router: router.clone(), patient, silent: Arc::default() }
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

    pub async fn ends(&self) -> Result<Ends> {
        self.persist(|| ends(&self.router)).await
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

    /// Sends a log's slices, reading one ahead, and `None` if the log ends with its replicaset.
    pub async fn read_log(
        self,
        log: ReplicasetId,
        (mut after, mut era): (Position, u64),
        sift: Sift,
        slices: mpsc::Sender<Result<Option<LogSlice>>>,
    ) {
        while let Ok(room) = slices.reserve().await {
            let (bytes, wait_ms, sift) = (SLICE_BYTES, IDLE_WAIT_MS, sift.clone());
            let read = ReadLog { after: Some(after), era, bytes, wait_ms, sift };
            let slice = self.persist(|| self.slice(log, after, &read)).await;
            if self.silent.lock().remove(&log) && slice.is_ok() {
                tracing::info!(replicaset = self.name_of(log), "the feed has reconnected");
            }
            let end = slice.iter().flatten().next().map(|slice| (slice.through, slice.era));
            room.send(slice.map_err(|error| self.explain(log, error)));
            let Some(end) = end else { return };
            (after, era) = (after.max(end.0), end.1);
        }
    }

    async fn slice(
        &self,
        log: ReplicasetId,
        after: Position,
        read: &ReadLog,
    ) -> Result<Option<LogSlice>> {
        let routing = self.router.inner();
        if let Some(end) = end_of_removed(&routing.config(), log, after) {
            return end;
        }
        // A slow link gets the router's whole timeout, once the outage has been reported.
        let silent = self.silent.lock().contains(&log);
        let first = deadline_in(FIRST_ATTEMPT);
        let deadline = if silent { self.router.deadline().max(first) } else { first };
        let error = match routing.to_replicaset(log, read, deadline).await {
            Ok(slice) => return Ok(Some(slice)),
            Err(error) => error,
        };
        let config = routing.refresh(deadline_in(FIRST_ATTEMPT)).await;
        if let Some(end) = end_of_removed(&config.unwrap_or_else(|_| routing.config()), log, after)
        {
            return end;
        }
        if is_passing(&error) && self.silent.lock().insert(log) {
            tracing::warn!(replicaset = self.name_of(log), %error, "the feed waits for a replicaset");
        }
        Err(error)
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

/// How the log ends for a reader at `after`, if its replicaset has been removed.
fn end_of_removed(
    config: &Config,
    log: ReplicasetId,
    after: Position,
) -> Option<Result<Option<LogSlice>>> {
    let removed = config.removed.iter().find(|removed| removed.id == log)?;
    let why = "it was removed before this cursor had passed its last move, which only a feed with a name prevents";
    let gap = || Error::of(ErrorKind::Gap, why);
    Some(if after >= removed.handed_over { Ok(None) } else { Err(gap()) })
}

/// Fails if a replicaset does not answer within the router's timeout.
pub(crate) async fn ends(router: &Router) -> Result<Ends> {
    let routing = router.inner();
    let deadline = router.deadline();
    let (mut config, mut logs) = (routing.config(), BTreeMap::<_, LogEnd>::new());
    loop {
        logs.retain(|id, _| config.replicaset(*id).is_some());
        let missing: Vec<_> = formed(&config).filter(|id| !logs.contains_key(id)).collect();
        if missing.is_empty() {
            return Ok(Ends(logs));
        }
        // Short rounds notice a replicaset that was removed meanwhile.
        let round = deadline.min(deadline_in(FIRST_ATTEMPT));
        let asked = missing.iter().map(|id| routing.to_replicaset(*id, &GetLogEnd {}, round));
        let mut failure = None;
        for (id, end) in missing.iter().zip(join_all(asked).await) {
            match end {
                Ok(end) => drop(logs.insert(*id, end)),
                Err(error) => failure = Some((*id, error)),
            }
        }
        // A log's config lacks the users, so the router must fetch its own.
        let told = logs.values().map(|end| end.config.clone()).max_by_key(|told| told.version);
        if failure.is_some() || told.as_ref().is_some_and(|told| told.version > config.version) {
            routing.refresh(deadline_in(FIRST_ATTEMPT)).await.ok();
        }
        let (asked_under, known) = (config.version, routing.config());
        config = told.filter(|told| told.version > known.version).unwrap_or(known);
        let Some((id, error)) = failure.filter(|_| config.version == asked_under) else { continue };
        if !is_passing(&error) || Instant::now() >= deadline {
            let name = config.name_of(id).unwrap_or_default();
            return Err(
                error.within(format!("cannot find the end of the log of replicaset {name}"))
            );
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
