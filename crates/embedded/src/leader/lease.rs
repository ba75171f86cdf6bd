//! Knowing that this member still leads, without asking the others for each read.
//!
//! A member that has heard from a leader votes for no other for a while. So for a shorter while
//! after a majority has answered, no other member can have been elected. Once the term has ended,
//! every check fails, and so does every wait that runs [`during`](LeaderLease::during) it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use bucketry_core::{Error, Result};
use bucketry_engine::MemberRole;
use bucketry_tasks::Tasks;
use openraft::Instant as _;
use openraft::async_runtime::WatchReceiver;
use tokio::time::Instant;

use crate::log::entry::LeaderId;
use crate::raft::config::LEASE;
use crate::raft::member::RaftMember;
use crate::raft::membership::sole_voter;

/// How long a leader that has lost touch with its quorum keeps callers waiting before it gives up.
const QUORUM_WAIT: Duration = Duration::from_secs(1);

pub struct LeaderLease {
    pub member: Arc<RaftMember>,
    pub leader: LeaderId,
    /// The term's tasks, which its end cancels.
    pub tasks: Tasks,
    began: Instant,
    /// No other member leads before this many microseconds after `began`.
    until: AtomicU64,
    is_over: AtomicBool,
}

impl LeaderLease {
    pub fn new(member: Arc<RaftMember>, leader: LeaderId) -> Self {
        let (until, is_over) = Default::default();
        Self { began: Instant::now(), tasks: member.tasks.child(), member, leader, until, is_over }
    }

    /// Ends the term, once. By the time `refuse_queued` runs, [`check`](Self::check) fails.
    pub fn end(&self, refuse_queued: impl FnOnce()) {
        if !self.is_over.swap(true, Ordering::SeqCst) {
            refuse_queued();
            self.member.role.send_replace(MemberRole::Follower(self.member.other_leader()));
            self.tasks.cancel();
        }
    }

    pub fn is_over(&self) -> bool {
        self.is_over.load(Ordering::SeqCst)
    }

    /// Resolves once the term is over, or should be because the quorum is out of reach.
    pub async fn expired(&self) {
        while self.confirm().await.is_ok() {
            drop(tokio::time::timeout(LEASE / 2, self.tasks.cancelled()).await);
        }
    }

    pub fn not_leader(&self) -> Error {
        Error::not_leader(self.member.other_leader())
    }

    pub fn check(&self) -> Result<()> {
        if self.is_over() { Err(self.not_leader()) } else { Ok(()) }
    }

    /// Runs `wait` for as long as the term lasts.
    pub async fn during<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            done = wait => Ok(done),
            () = self.tasks.cancelled() => Err(self.not_leader()),
        }
    }

    fn micros(&self, at: Instant) -> u64 {
        at.saturating_duration_since(self.began).as_micros() as u64
    }

    /// Whether it is certain that no other member has led since the term began.
    pub fn has_lease(&self) -> Result<bool> {
        let now = Instant::now();
        let mut until = self.until.load(Ordering::Relaxed);
        if self.micros(now) >= until {
            let (metrics, guard) = (self.member.raft.metrics(), &self.member.transport.guard);
            let metrics = metrics.borrow_watched();
            let is_current = metrics.vote.leader_id == self.leader
                && metrics.running_state.is_ok()
                && guard.exclusion().is_none();
            let is_alone = sole_voter(&metrics.membership_config) == Some(metrics.id);
            let age = metrics.last_quorum_acked.map(|acked| acked.elapsed());
            if let Some(age) = is_alone.then_some(Duration::ZERO).or(age).filter(|_| is_current) {
                until = self.micros(now + LEASE.saturating_sub(age));
                self.until.store(until, Ordering::Relaxed);
                if !is_alone && age < LEASE {
                    guard.note_majority();
                }
            }
        }
        self.check().map(|()| self.micros(now) < until)
    }

    /// Returns once this member is known to lead. Under a lease it does not yield.
    pub async fn confirm(&self) -> Result<()> {
        if self.has_lease()? {
            return Ok(());
        }
        // The wait is boxed, to keep the futures of the usual path small.
        Box::pin(self.await_lease()).await
    }

    async fn await_lease(&self) -> Result<()> {
        let (deadline, mut metrics) = (Instant::now() + QUORUM_WAIT, self.member.raft.metrics());
        while !self.has_lease()? {
            let changed = self.during(tokio::time::timeout_at(deadline, metrics.changed())).await?;
            if !matches!(changed, Ok(Ok(()))) || Instant::now() >= deadline {
                return Err(self.not_leader());
            }
        }
        Ok(())
    }
}
