//! The retry policy: what to do after a failed attempt.
//!
//! A redirect to a known owner is followed at once, a few times. Any other refusal is retried after
//! a pause that doubles, with jitter, until too little time is left for an answer.

use std::time::Duration;

use bucketry_core::{Error, ErrorKind, Result};
use bucketry_tasks::Backoff;
use tokio::time::Instant;

/// More redirects than this in one call are a cycle, or a bucket between two owners.
const PROMPT_REDIRECTS: u32 = 4;
/// An attempt with less time than this could only end with an unknown outcome.
const LEAST_TIME: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetryStep {
    /// Try the bucket's new owner at once.
    Follow,
    /// Try the same place again after a pause.
    Pause(Duration),
    /// Ask the cluster what has changed, and try again after a pause.
    Search(Duration),
    /// The error is the answer.
    Fail,
    /// Another attempt would be safe, but there is no time for it.
    GiveUp,
}

/// One call's attempts so far.
pub struct Retry {
    repeatable: bool,
    redirects: u32,
    backoff: Backoff,
}

impl Retry {
    pub const fn new(repeatable: bool) -> Self {
        Self { repeatable, redirects: 0, backoff: Backoff::from_millis(1, 100) }
    }

    /// Whether the call is known not to have run, or is harmless to run twice.
    pub fn allows(&self, error: &Error) -> bool {
        error.is_transient() || self.repeatable && error.kind() == ErrorKind::UnknownOutcome
    }

    /// `redirected` says that the error named an owner that this router knows.
    pub fn after(&mut self, error: &Error, redirected: bool, left: Duration) -> RetryStep {
        if !self.allows(error) {
            return RetryStep::Fail;
        }
        self.redirects += u32::from(redirected);
        if redirected && self.redirects <= PROMPT_REDIRECTS && !left.is_zero() {
            return RetryStep::Follow;
        }
        match self.backoff.step() {
            pause if pause + LEAST_TIME > left => RetryStep::GiveUp,
            pause if error.kind() == ErrorKind::Busy => RetryStep::Pause(pause),
            pause => RetryStep::Search(pause),
        }
    }
}

/// Repeats an attempt while it fails in a way that may pass.
pub async fn retry_transient<T, F: Future<Output = Result<T>>>(
    deadline: Instant,
    attempt: impl Fn() -> F,
) -> Result<T> {
    let mut backoff = Backoff::from_millis(5, 200);
    let mut earlier = None;
    loop {
        match attempt().await {
            // An attempt that the deadline cut short says less than the one before it.
            Err(error) if error.is_transient() && Instant::now() >= deadline => {
                return Err(earlier.unwrap_or(error));
            }
            Err(error) if error.is_transient() && backoff.pause_before(deadline).await => {
                earlier = Some(error);
            }
            outcome => return outcome,
        }
    }
}

/// The error for a caller whose time ran out on attempts that had no effect.
pub fn exhausted(last: Error) -> Error {
    match last.kind() {
        ErrorKind::Busy | ErrorKind::NotInitialized => last,
        ErrorKind::WrongBucket => Error::unavailable(format!(
            "no replicaset owns it ({last}); `bucketry check` tells whether it is lost"
        )),
        ErrorKind::NotLeader => Error::unavailable(
            "no member leads the replicaset; a majority of them must be up, see `bucketry status`",
        ),
        _ => last.as_kind(ErrorKind::Unavailable),
    }
}

/// The time that a member is given, so that its `Timeout` can arrive before the caller's deadline.
pub fn member_timeout(left: Duration) -> Duration {
    left - (left / 8).min(Duration::from_millis(250))
}

#[cfg(test)]
mod tests {
    use ErrorKind::*;

    use super::*;

    const PLENTY: Duration = Duration::from_secs(30);

    fn first_step(kind: ErrorKind, repeatable: bool) -> RetryStep {
        Retry::new(repeatable).after(&Error::of(kind, ""), false, PLENTY)
    }

    #[test]
    fn a_write_is_retried_only_if_it_did_not_run() {
        let first = Duration::from_micros(750)..=Duration::from_millis(1);
        for kind in [WrongBucket, NotLeader, NotInitialized, Unavailable] {
            let step = first_step(kind, false);
            assert!(matches!(step, RetryStep::Search(pause) if first.contains(&pause)), "{kind:?}");
        }
        assert!(
            matches!(first_step(Busy, false), RetryStep::Pause(pause) if first.contains(&pause))
        );
        for kind in [UnknownOutcome, Timeout, Aborted, AccessDenied, Io, Protocol, InvalidInput] {
            assert_eq!(first_step(kind, false), RetryStep::Fail, "{kind:?}");
        }
    }

    #[test]
    fn a_read_with_no_answer_is_retried_but_one_that_failed_is_not() {
        assert!(matches!(first_step(UnknownOutcome, true), RetryStep::Search(_)));
        assert_eq!(first_step(Aborted, true), RetryStep::Fail);
    }

    #[test]
    fn a_redirect_cycle_backs_off_and_ends() {
        let (mut retry, mut left, mut steps) = (Retry::new(false), Duration::from_secs(1), vec![]);
        while steps.last() != Some(&RetryStep::GiveUp) {
            let step = retry.after(&Error::of(WrongBucket, ""), true, left);
            if let RetryStep::Search(pause) = step {
                left -= pause;
            }
            steps.push(step);
        }
        assert_eq!(steps.iter().filter(|step| **step == RetryStep::Follow).count(), 4);
        assert!(steps.len() < 25, "{steps:?}");
        assert!(left >= LEAST_TIME);
    }

    #[test]
    fn errors_that_steer_a_router_never_reach_its_caller() {
        for kind in [WrongBucket, NotLeader, UnknownOutcome] {
            assert_eq!(exhausted(Error::of(kind, "")).kind(), Unavailable);
        }
    }
}
