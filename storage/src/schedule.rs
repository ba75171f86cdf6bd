//! When each bucket's background jobs are next due. `jobs` runs them.
//!
//! The schedule is only a hint. A job finds its work in the bucket's rows, and a new owner runs
//! every standing job once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bucketry_core::journal::now_ms;
use bucketry_core::{BucketId, SHARED_BUCKET};
use bucketry_tasks::deadline_in;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

/// A job with nothing to do runs again after about this long, in case it has missed a commit.
const IDLE_TIME: Duration = Duration::from_secs(600);
/// The first look for a commit that got no answer comes after this long.
const LATE_COMMIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Job {
    /// Removes the rows whose time has passed.
    Expire,
    /// Finds the buckets for which messages wait.
    FindMessages,
    /// Sends the waiting messages whose target is the given bucket.
    Deliver(BucketId),
    /// Runs the messages that have failed, and removes old receipts.
    TidyInbox,
    /// Brings every replicaset's copy of the shared spaces up to date.
    PublishShared,
}

pub(crate) type BucketJob = (BucketId, Job);

#[derive(Default)]
pub(crate) struct Schedule {
    state: Mutex<ScheduleState>,
    changed: Notify,
}

#[derive(Default)]
struct ScheduleState {
    /// The standing jobs: those that recur on every owned bucket, given the cluster's spaces.
    standing: Vec<Job>,
    due: BTreeMap<BucketJob, Instant>,
    queue: BTreeSet<(Instant, BucketJob)>,
    /// A job that is added while it runs is not queued until it ends, so its due time waits here.
    running: BTreeMap<BucketJob, Option<Instant>>,
    /// When each bucket last had a commit with an unknown outcome.
    unconfirmed: BTreeMap<BucketId, Instant>,
    finished: u64,
}

/// The time until a Unix time in milliseconds.
pub(crate) fn until(unix_ms: u64) -> Duration {
    Duration::from_millis(unix_ms.saturating_sub(now_ms()))
}

impl ScheduleState {
    /// Says whether the job is now the next one.
    fn add(&mut self, job: BucketJob, at: Instant) -> bool {
        if let Some(again) = self.running.get_mut(&job) {
            *again = Some(again.map_or(at, |earlier| earlier.min(at)));
        } else if self.due.get(&job).is_none_or(|due| at < *due) {
            self.due
                .insert(job, at)
                .into_iter()
                .for_each(|later| _ = self.queue.remove(&(later, job)));
            self.queue.insert((at, job));
        }
        self.queue.first() == Some(&(at, job))
    }
}

impl Schedule {
    /// Has the job run after this time, or sooner if it is due sooner.
    pub(crate) fn add(&self, job: BucketJob, after: Duration) {
        if self.state.lock().add(job, deadline_in(after)) {
            self.changed.notify_one();
        }
    }

    pub(crate) fn set_standing(&self, jobs: Vec<Job>) {
        self.state.lock().standing = jobs;
    }

    pub(crate) fn add_standing(&self, bucket: BucketId, after: Duration) {
        let standing = self.state.lock().standing.clone();
        let applies = |job: &Job| *job != Job::PublishShared || bucket == SHARED_BUCKET;
        standing.into_iter().filter(applies).for_each(|job| self.add((bucket, job), after));
    }

    /// Has the standing jobs look for the effects of a commit that may yet happen.
    pub(crate) fn note_unconfirmed(&self, bucket: BucketId) {
        self.state.lock().unconfirmed.insert(bucket, Instant::now());
        self.add_standing(bucket, LATE_COMMIT);
    }

    /// The pause of a job that has found nothing to do. After an unconfirmed commit, it doubles
    /// from a short one. The buckets' turns are spread out, so that they do not all come at once.
    pub(crate) fn idle_time(&self, bucket: BucketId) -> Duration {
        let since = self.state.lock().unconfirmed.get(&bucket).map_or(IDLE_TIME, Instant::elapsed);
        since.clamp(LATE_COMMIT, IDLE_TIME).mul_f64(0.5 + fastrand::f64())
    }

    /// Waits for a job that is due and not running. It is safe to cancel.
    pub(crate) async fn start_next(&self) -> BucketJob {
        loop {
            let next = {
                let mut state = self.state.lock();
                let next = state.queue.first().copied();
                if let Some((_, job)) = next.filter(|(at, _)| *at <= Instant::now()) {
                    state.queue.pop_first();
                    state.due.remove(&job);
                    state.running.insert(job, None);
                    return job;
                }
                next
            };
            match next {
                Some((at, _)) => drop(tokio::time::timeout_at(at, self.changed.notified()).await),
                None => self.changed.notified().await,
            }
        }
    }

    pub(crate) fn finish(&self, job: BucketJob, again_after: Option<Duration>) {
        let mut state = self.state.lock();
        let asked_for = state.running.remove(&job).flatten();
        for at in asked_for.into_iter().chain(again_after.map(deadline_in)) {
            state.add(job, at);
        }
        state.finished += 1;
    }

    /// Returns how many jobs have finished, unless one is due or a message waits.
    pub(crate) fn finished_if_idle(&self) -> Option<u64> {
        let (state, now) = (self.state.lock(), Instant::now());
        let is_pressing =
            |((_, job), at): (&BucketJob, &Instant)| *at <= now || matches!(job, Job::Deliver(_));
        (state.running.is_empty() && !state.due.iter().any(is_pressing)).then_some(state.finished)
    }
}
