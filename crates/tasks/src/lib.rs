//! Background tasks that end with their owner, deadlines, and the pauses between retries.
//!
//! A task that outlived its owner would keep sockets and files open, so every task is spawned in a
//! [`Tasks`] group that is cancelled as a whole. Time comes from tokio's clock and chance from
//! `fastrand`'s generator for the thread, so a simulation that controls both is reproducible.
//!
//! This crate is internal and may change in any release. Use the `bucketry` crate.

pub mod join;

use std::ops::Deref;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// A group of tasks that are cancelled together.
#[derive(Clone, Debug, Default)]
pub struct Tasks {
    cancel: CancellationToken,
    tracker: TaskTracker,
}

impl Tasks {
    /// Makes a group that can be cancelled alone, and that is cancelled and awaited with this one.
    pub fn child(&self) -> Self {
        Self { cancel: self.cancel.child_token(), tracker: self.tracker.clone() }
    }

    /// The handle yields `None` if the group was cancelled first.
    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<Option<T>> {
        self.tracker.spawn(self.cancel.clone().run_until_cancelled_owned(task))
    }

    pub fn cancel(&self) {
        self.cancel.cancel();
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancel.is_cancelled()
    }

    pub async fn cancelled(&self) {
        self.cancel.cancelled().await;
    }

    /// Cancels the tasks, and waits until they have dropped what they hold. Do not call it on a
    /// [child](Self::child), which would wait for its parent's tasks too.
    pub async fn stop(&self) {
        self.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}

/// Tasks that are cancelled when this is dropped.
#[derive(Debug, Default)]
pub struct OwnedTasks(Tasks);

impl Deref for OwnedTasks {
    type Target = Tasks;

    fn deref(&self) -> &Tasks {
        &self.0
    }
}

impl Drop for OwnedTasks {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// Polls once, so that work which needs no waiting needs no task either.
pub fn poll_once<F: Future + ?Sized>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// The moment `timeout` from now. An absurd timeout becomes a year, and cannot overflow.
pub fn deadline_in(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(Duration::from_secs(365 * 24 * 3600))
}

/// Pauses that double up to a ceiling. Each is shortened at random by up to a quarter, so that
/// callers that failed together do not all come back together.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    next: Duration,
    ceiling: Duration,
}

impl Backoff {
    pub const fn from_millis(first: u64, ceiling: u64) -> Self {
        Self { next: Duration::from_millis(first), ceiling: Duration::from_millis(ceiling) }
    }

    /// Returns the next pause without taking it.
    pub fn step(&mut self) -> Duration {
        let pause = self.next;
        self.next = (pause * 2).min(self.ceiling);
        pause - (pause / 4).mul_f64(fastrand::f64())
    }

    pub async fn pause(&mut self) {
        tokio::time::sleep(self.step()).await;
    }

    /// Pauses, unless that would reach `deadline`; then it returns false at once.
    pub async fn pause_before(&mut self, deadline: Instant) -> bool {
        let until = Instant::now() + self.step();
        if until < deadline {
            tokio::time::sleep_until(until).await;
        }
        until < deadline
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pauses(seed: u64) -> [Duration; 5] {
        fastrand::seed(seed);
        let mut backoff = Backoff::from_millis(20, 100);
        std::array::from_fn(|_| backoff.step())
    }

    #[test]
    fn jitter_takes_at_most_a_quarter_off_a_pause_and_never_adds_to_it() {
        let full = [20, 40, 80, 100, 100].map(Duration::from_millis);
        for (pause, full) in (0..1000).flat_map(|seed| pauses(seed).into_iter().zip(full)) {
            assert!((full * 3 / 4..=full).contains(&pause), "{pause:?} of {full:?}");
        }
    }

    #[test]
    fn the_seed_alone_decides_the_pauses() {
        assert_eq!(pauses(1), pauses(1));
        assert_ne!(pauses(1), pauses(2));
    }
}
