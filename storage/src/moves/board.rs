//! The moves that a leader is sending, and the buckets whose last move failed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::{BucketId, Error, ErrorKind, ReplicasetId, Result};
use bucketry_rpc::messages::{FailedMove, MoveReport};
use bucketry_tasks::Backoff;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

/// How long a failure stays on show after the bucket could have been tried again.
const SHOWN: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Board {
    running: Mutex<BTreeMap<BucketId, Arc<Running>>>,
    failures: Mutex<BTreeMap<BucketId, Failure>>,
}

pub(crate) struct Running {
    pub report: Mutex<MoveReport>,
    pub is_retry: bool,
    pub cancel: CancellationToken,
    pub ended: CancellationToken,
    started: Instant,
}

struct Failure {
    to: ReplicasetId,
    error: Error,
    vetoed: bool,
    rests_until: Instant,
    backoff: Backoff,
}

/// A move's place on the board, given up when dropped.
pub(super) struct Ticket<'a> {
    board: &'a Board,
    bucket: BucketId,
    pub running: Arc<Running>,
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.board.running.lock().remove(&self.bucket);
        self.running.ended.cancel();
    }
}

pub(super) fn moving(bucket: BucketId) -> Error {
    Error::of(ErrorKind::Busy, format!("bucket {bucket} is moving; try again"))
}

impl Board {
    pub(super) fn enter(&self, bucket: BucketId, to: ReplicasetId) -> Result<Ticket<'_>> {
        let last_error = self.failures.lock().get(&bucket).map(|failure| failure.error.to_string());
        let mut all = self.running.lock();
        if all.contains_key(&bucket) {
            return Err(moving(bucket));
        }
        let (phase, is_retry) = ("preparing".to_owned(), last_error.is_some());
        let report =
            MoveReport { bucket, to, phase, rows_sent: 0, bytes_sent: 0, age_ms: 0, last_error };
        let running = Arc::new(Running {
            report: Mutex::new(report),
            is_retry,
            cancel: CancellationToken::new(),
            ended: CancellationToken::new(),
            started: Instant::now(),
        });
        all.insert(bucket, running.clone());
        Ok(Ticket { board: self, bucket, running })
    }

    pub(super) fn find(&self, bucket: BucketId) -> Option<Arc<Running>> {
        self.running.lock().get(&bucket).cloned()
    }

    /// A move that worked shows that the way is clear, though not that a trigger has relented.
    pub(super) fn succeeded(&self, bucket: BucketId, to: ReplicasetId) {
        self.failures.lock().retain(|failed, failure| {
            *failed != bucket && (failure.to != to || !failure.error.is_transient())
        });
    }

    pub(super) fn failed(&self, running: &Running, error: &Error, vetoed: bool) {
        let MoveReport { bucket, to, .. } = *running.report.lock();
        let mut failures = self.failures.lock();
        let first = if running.cancel.is_cancelled() { 30_000 } else { 1000 };
        let earlier = failures.get(&bucket).filter(|_| !running.cancel.is_cancelled());
        let mut backoff = earlier.map_or(Backoff::from_millis(first, 30_000), |f| f.backoff);
        let rests_until = Instant::now() + backoff.step();
        failures.insert(bucket, Failure { to, error: error.clone(), vetoed, rests_until, backoff });
    }

    pub(crate) fn moves(&self) -> Vec<MoveReport> {
        let report = |running: &Arc<Running>| MoveReport {
            age_ms: running.started.elapsed().as_millis() as u64,
            ..running.report.lock().clone()
        };
        self.running.lock().values().map(report).collect()
    }

    pub(crate) fn failed_moves(&self) -> Vec<FailedMove> {
        let (mut failures, now) = (self.failures.lock(), Instant::now());
        failures.retain(|_, failure| now < failure.rests_until + SHOWN);
        let setback = |(&bucket, failure): (_, &Failure)| FailedMove {
            bucket,
            vetoed: failure.vetoed,
            cause: failure.error.to_string(),
            is_backing_off: now < failure.rests_until,
        };
        failures.iter().map(setback).collect()
    }
}

impl Running {
    pub(super) fn set_phase(&self, phase: &str) {
        phase.clone_into(&mut self.report.lock().phase);
    }

    pub(super) fn held_up(&self, by: impl ToString) {
        self.report.lock().last_error = Some(by.to_string());
    }
}
