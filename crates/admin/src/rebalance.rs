//! Shows the rebalancer's plan, changes its settings and waits for it to finish.

use std::collections::BTreeMap;
use std::time::Duration;

use bucketry_core::alert::Alert;
use bucketry_core::config::BalanceBy;
use bucketry_core::{BucketId, CATALOG_BUCKET, Error, Result};
use bucketry_rpc::messages::{Edit, GetRebalanceStatus, RebalanceStatus};
use bucketry_tasks::Backoff;
use serde::Serialize;
use tokio::time::Instant;

use crate::{Admin, name_of};

/// While moves are left, no blocker ends a wait sooner than this, since they may yet make progress.
const LEAST_TOLERANCE: Duration = Duration::from_secs(2);
/// How long a wait goes on without progress when no blocker explains that.
const STALL: Duration = Duration::from_secs(120);

/// A setting of the rebalancer, with its new value.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum RebalancerOption {
    /// The percent of its share by which a replicaset may be off before a rebalance starts.
    Threshold(f64),
    /// What to even out.
    BalanceBy(BalanceBy),
    /// Buckets on the move at once, over the whole cluster.
    MaxMoves(u32),
    /// For each sending replicaset; 0 means no limit.
    BytesPerSecond(u64),
}

/// What the rebalancer would do.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// The moves that have not started.
    pub moves: Vec<PlannedMove>,
    /// Their bytes in all.
    pub bytes: u64,
    /// What keeps the cluster from balance.
    pub blockers: Vec<Alert>,
}

/// One move of a [`Plan`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PlannedMove {
    /// The bucket; 0 is the catalog, which leaves a draining replicaset last.
    pub bucket: BucketId,
    /// Its owner.
    pub from: String,
    /// Its target.
    pub to: String,
    /// Roughly the size of its rows.
    pub bytes: u64,
}

/// What is left of a rebalance.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Progress {
    /// Moves that have not started.
    pub planned: usize,
    /// Buckets that are moving or being cleaned up.
    pub unsettled: usize,
    /// What stands in the way at the moment.
    pub blockers: Vec<Alert>,
}

fn blockers(status: &RebalanceStatus) -> Vec<Alert> {
    status.blockers.iter().map(|blocker| blocker.alert.clone()).collect()
}

impl Admin {
    /// The dry run: what the rebalancer has left to do.
    pub async fn plan(&self) -> Result<Plan> {
        self.plan_with_weights(&[]).await
    }

    /// What the rebalancer would have to do if these replicasets had these weights.
    pub async fn plan_with_weights(&self, weights: &[(&str, f64)]) -> Result<Plan> {
        let weights = weights.iter().map(|&(name, weight)| (name.to_owned(), weight)).collect();
        let status = self.rebalance_status(GetRebalanceStatus { weights, sizes: true }).await?;
        let config = self.latest_config().await?;
        let moves = status.moves.iter().map(|planned| PlannedMove {
            bucket: planned.bucket,
            from: name_of(&config, planned.from),
            to: name_of(&config, planned.to),
            bytes: planned.bytes,
        });
        let bytes = status.moves.iter().map(|planned| planned.bytes).fold(0, u64::saturating_add);
        Ok(Plan { moves: moves.collect(), bytes, blockers: blockers(&status) })
    }

    /// Returns once the latest topology is balanced and cleaned up.
    ///
    /// It waits for as long as data moves. Once nothing does, `Blocked` says what is in the way.
    pub async fn wait_balanced(&self) -> Result<()> {
        self.wait_balanced_with(|_| {}).await
    }

    /// Like [`wait_balanced`](Self::wait_balanced), reporting a few times a second.
    pub async fn wait_balanced_with(&self, mut report: impl FnMut(&Progress)) -> Result<()> {
        let mut detector = StallDetector::new(Instant::now());
        let (mut backoff, began, mut most) = (Backoff::from_millis(5, 100), Instant::now(), 0);
        loop {
            let status = self.rebalance_status(GetRebalanceStatus::default()).await?;
            let (planned, unsettled) = (status.moves.len(), status.unsettled as usize);
            report(&Progress { planned, unsettled, blockers: blockers(&status) });
            if status.is_settled() {
                return Ok(());
            }
            detector.observe(&status, Instant::now())?;
            most = most.max(planned + unsettled);
            let left = time_left(began.elapsed(), most, planned + unsettled);
            tokio::time::sleep(backoff.step().min(left)).await;
        }
    }

    /// Starts no further move. Those under way finish.
    pub async fn pause_rebalancer(&self) -> Result<()> {
        self.edit(Edit::SetPaused(true)).await
    }

    /// Undoes [`pause_rebalancer`](Self::pause_rebalancer).
    pub async fn resume_rebalancer(&self) -> Result<()> {
        self.edit(Edit::SetPaused(false)).await
    }

    /// Changes a setting while the rebalancer runs.
    pub async fn set_rebalancer(&self, option: RebalancerOption) -> Result<()> {
        self.edit(match option {
            RebalancerOption::Threshold(percent) => Edit::SetThreshold(percent),
            RebalancerOption::BalanceBy(measure) => Edit::SetBalanceBy(measure),
            RebalancerOption::MaxMoves(moves) => Edit::SetMaxMoves(moves),
            RebalancerOption::BytesPerSecond(bytes) => Edit::SetBytesPerSecond(bytes),
        })
        .await
    }

    async fn rebalance_status(&self, request: GetRebalanceStatus) -> Result<RebalanceStatus> {
        self.routing.to_owner(CATALOG_BUCKET, &request, self.deadline()).await
    }
}

/// How long the last `left` of `all` buckets will take at the pace so far. The estimate errs on the
/// long side as time passes, so that a slow end is not polled in a tight loop.
fn time_left(elapsed: Duration, all: usize, left: usize) -> Duration {
    elapsed.mul_f64(left as f64 / (all - left).max(1) as f64).max(elapsed / 32)
}

/// Tells a rebalance that is slow from one that is blocked.
struct StallDetector {
    progress: Option<(u64, u64)>,
    least_work: usize,
    progressed: Instant,
    /// Since when each kind of blocker has stood.
    blocked: BTreeMap<String, Instant>,
}

impl StallDetector {
    fn new(now: Instant) -> Self {
        Self { progress: None, least_work: usize::MAX, progressed: now, blocked: BTreeMap::new() }
    }

    fn observe(&mut self, status: &RebalanceStatus, now: Instant) -> Result<()> {
        let work = status.moves.len() + status.unsettled as usize;
        let progress = Some((status.version, status.progress));
        if progress != self.progress || work < self.least_work {
            (self.progress, self.least_work, self.progressed) = (progress, work, now);
        }
        let earlier = std::mem::take(&mut self.blocked);
        let least = if work == 0 { Duration::ZERO } else { LEAST_TOLERANCE };
        let mut is_exceeded = false;
        for blocker in &status.blockers {
            let since = earlier.get(&blocker.alert.code).copied().unwrap_or(now);
            self.blocked.insert(blocker.alert.code.clone(), since);
            let tolerance = Duration::from_millis(blocker.tolerance_ms).max(least);
            is_exceeded |= now - since.max(self.progressed) >= tolerance;
        }
        if !is_exceeded && now - self.progressed < STALL {
            return Ok(());
        }
        let reasons: Vec<_> = blockers(status).iter().map(Alert::to_string).collect();
        Err(Error::blocked(match reasons.is_empty() {
            false => format!("the cluster cannot be balanced: {}", reasons.join("\n")),
            true => format!(
                "nothing has moved for {} s, with {work} buckets left; see `bucketry status`",
                STALL.as_secs()
            ),
        }))
    }
}

#[cfg(test)]
mod tests {
    use bucketry_rpc::messages::Blocker;

    use super::*;

    /// The second at which a wait that looks once a second gives up.
    fn gives_up_at(status_at: impl Fn(u64) -> RebalanceStatus) -> Option<(u64, String)> {
        let start = Instant::now();
        let mut detector = StallDetector::new(start);
        (0..1000).find_map(|second| {
            let verdict = detector.observe(&status_at(second), start + Duration::from_secs(second));
            verdict.err().map(|error| (second, error.to_string()))
        })
    }

    fn status(unsettled: u32, progress: u64, tolerance_ms: Option<u64>) -> RebalanceStatus {
        let alert = Alert::new("pinned", "bucket 7 is pinned", "unpin it");
        let blockers = tolerance_ms.map(|tolerance_ms| Blocker { alert, tolerance_ms });
        RebalanceStatus {
            unsettled,
            progress,
            blockers: Vec::from_iter(blockers),
            ..RebalanceStatus::default()
        }
    }

    #[test]
    fn a_long_copy_is_waited_for_whatever_else_is_blocked() {
        assert_eq!(gives_up_at(|second| status(1, second, Some(0))), None);
    }

    #[test]
    fn a_blocker_that_is_all_that_is_left_fails_at_once_and_is_named() {
        let (second, message) = gives_up_at(|_| status(0, 0, Some(0))).unwrap();
        assert_eq!(second, 0);
        assert!(message.contains("bucket 7 is pinned; unpin it"), "{message}");
    }

    #[test]
    fn tolerance_counts_from_the_last_progress_and_from_the_blockers_start() {
        let stops_at_20 = |second: u64| status(1, second.min(20), Some(10_000));
        assert_eq!(gives_up_at(stops_at_20).unwrap().0, 30);
        let blocked_from_50 = |second| status(1, 0, (second >= 50).then_some(10_000));
        assert_eq!(gives_up_at(blocked_from_50).unwrap().0, 60);
    }

    #[test]
    fn moves_that_start_and_abort_are_no_progress() {
        let churn = |second: u64| status(1 + second as u32 % 2, 0, None);
        assert_eq!(gives_up_at(churn).unwrap().0, STALL.as_secs());
    }
}
