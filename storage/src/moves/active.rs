//! The moves that a leader is sending, and the buckets whose last move failed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bucketry_core::{BucketId, Error, ReplicasetId, Result};
use bucketry_rpc::messages::{FailedMove, MoveReport};
use bucketry_tasks::Backoff;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::records::moving;

/// How long a failure is still reported after the bucket could have been tried again.
const REPORTED_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct ActiveMoves {
    running: Mutex<BTreeMap<BucketId, Arc<ActiveMove>>>,
    failures: Mutex<BTreeMap<BucketId, MoveFailure>>,
}

pub(crate) struct ActiveMove {
    pub report: Mutex<MoveReport>,
    pub is_retry: bool,
    pub cancel: CancellationToken,
    pub ended: CancellationToken,
    started: Instant,
}

struct MoveFailure {
    to: ReplicasetId,
    error: Error,
    vetoed: bool,
    retry_at: Instant,
    backoff: Backoff,
}

/// Keeps a move listed, and a second move of its bucket out, until it is dropped.
pub(super) struct MoveGuard<'a> {
    moves: &'a ActiveMoves,
    bucket: BucketId,
    pub running: Arc<ActiveMove>,
}

impl Drop for MoveGuard<'_> {
    fn drop(&mut self) {
        self.moves.running.lock().remove(&self.bucket);
        self.running.ended.cancel();
    }
}

impl ActiveMoves {
    pub(super) fn register(&self, bucket: BucketId, to: ReplicasetId) -> Result<MoveGuard<'_>> {
        let last_error = self.failures.lock().get(&bucket).map(|failure| failure.error.to_string());
        let mut all = self.running.lock();
        if all.contains_key(&bucket) {
            return Err(moving(bucket));
        }
        let (phase, is_retry) = ("preparing".to_owned(), last_error.is_some());
        let report =
            MoveReport { bucket, to, phase, rows_sent: 0, bytes_sent: 0, age_ms: 0, last_error };
        let running = Arc::new(ActiveMove {
            report: Mutex::new(report),
            is_retry,
            cancel: CancellationToken::new(),
            ended: CancellationToken::new(),
            started: Instant::now(),
        });
        all.insert(bucket, running.clone());
        Ok(MoveGuard { moves: self, bucket, running })
    }

    pub(super) fn find(&self, bucket: BucketId) -> Option<Arc<ActiveMove>> {
        self.running.lock().get(&bucket).cloned()
    }

    /// A move that worked shows that its target is reachable, but not that triggers allow others.
    pub(super) fn succeeded(&self, bucket: BucketId, to: ReplicasetId) {
        self.failures.lock().retain(|failed, failure| {
            *failed != bucket && (failure.to != to || !failure.error.is_transient())
        });
    }

    pub(super) fn failed(&self, running: &ActiveMove, error: &Error, vetoed: bool) {
        let MoveReport { bucket, to, .. } = *running.report.lock();
        let mut failures = self.failures.lock();
        let first = if running.cancel.is_cancelled() { 30_000 } else { 1000 };
        let earlier = failures.get(&bucket).filter(|_| !running.cancel.is_cancelled());
        let mut backoff = earlier.map_or(Backoff::from_millis(first, 30_000), |f| f.backoff);
        let retry_at = Instant::now() + backoff.step();
        failures
            .insert(bucket, MoveFailure { to, error: error.clone(), vetoed, retry_at, backoff });
    }

    pub(crate) fn moves(&self) -> Vec<MoveReport> {
        let report = |running: &Arc<ActiveMove>| MoveReport {
            age_ms: running.started.elapsed().as_millis() as u64,
            ..running.report.lock().clone()
        };
        self.running.lock().values().map(report).collect()
    }

    pub(crate) fn failed_moves(&self) -> Vec<FailedMove> {
        let (mut failures, now) = (self.failures.lock(), Instant::now());
        failures.retain(|_, failure| now < failure.retry_at + REPORTED_FOR);
        let report = |(&bucket, failure): (_, &MoveFailure)| FailedMove {
            bucket,
            vetoed: failure.vetoed,
            cause: failure.error.to_string(),
            is_backing_off: now < failure.retry_at,
        };
        failures.iter().map(report).collect()
    }
}

impl ActiveMove {
    pub(super) fn set_phase(&self, phase: &str) {
        phase.clone_into(&mut self.report.lock().phase);
    }

    pub(super) fn held_up(&self, by: impl ToString) {
        self.report.lock().last_error = Some(by.to_string());
    }
}
