//! One term of leadership: locks, writes on their way into the log, and moves.
//!
//! None of it is replicated, and all of it ends with the term.

mod chunk;
mod compare;
mod gate;
mod leader;
mod members;
mod outgoing;
mod queue;
mod write;
mod writes;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use bucketry_core::alert::Alert;
use bucketry_core::{Error, Result};
use bucketry_engine::Role;
use bucketry_tasks::Tasks;
use gate::Gate;
use leader::Lead;
use openraft::Instant as _;
use openraft::async_runtime::WatchReceiver;
use parking_lot::Mutex;
use queue::Queue;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::per_bucket::PerBucket;
use super::raft::network::Links;
use super::raft::{self, Batch, LEASE, LeaderId, Raft};
use super::store::Store;

/// How long a leader that has lost touch with its quorum keeps callers waiting before it gives up.
const GRACE: Duration = Duration::from_secs(1);

/// What a member has, whether or not it leads.
pub struct Member {
    pub store: Arc<Store>,
    pub raft: Raft,
    pub links: Arc<Links>,
    pub role: watch::Sender<Role>,
    pub tasks: Tasks,
    /// Held while the lead is handed over, so that no term starts meanwhile.
    pub handover: tokio::sync::Mutex<()>,
}

impl Member {
    /// The leader's address, if it is known to be another member.
    pub fn other_leader(&self) -> Option<String> {
        let metrics = self.raft.server_metrics();
        let metrics = metrics.borrow_watched();
        let leader = metrics.current_leader.filter(|leader| *leader != metrics.id)?;
        raft::address_of(&metrics.membership_config, leader)
    }
}

pub struct Session {
    member: Arc<Member>,
    store: Arc<Store>,
    leader: LeaderId,
    /// The index of the entry that began it.
    term: u64,
    era: u64,
    began: Instant,
    /// No other member leads before this many microseconds after `began`.
    lease: AtomicU64,
    is_over: AtomicBool,
    /// It admits no more transactions, since it is about to hand over the lead.
    is_draining: AtomicBool,
    /// Write transactions that have yet to be queued or dropped.
    writers: AtomicUsize,
    gates: PerBucket<Gate>,
    /// Locked before any gate.
    queue: Mutex<Queue>,
    wake_proposer: Notify,
    pub alert: Mutex<Option<Alert>>,
    tasks: Tasks,
}

impl Session {
    /// Commits an entry first: once that is applied, so is all that came before.
    pub async fn start(member: Arc<Member>, leader: LeaderId) -> Option<Arc<Self>> {
        // A sole voter needs no peer, so nothing else would keep it from leading.
        while member.links.trust.exclusion().is_some() {
            tokio::time::sleep(LEASE / 2).await;
        }
        let era = fastrand::u64(1..);
        let term = queue::propose(&member.raft, leader, Batch::of_era(era)).await.ok()?;
        member.links.trust.note_leading();
        let session = Arc::new(Self {
            store: member.store.clone(),
            leader,
            term,
            era,
            began: Instant::now(),
            lease: AtomicU64::new(0),
            is_over: AtomicBool::new(false),
            is_draining: AtomicBool::new(false),
            writers: AtomicUsize::new(0),
            gates: PerBucket::default(),
            queue: Mutex::default(),
            wake_proposer: Notify::new(),
            alert: Mutex::default(),
            tasks: member.tasks.child(),
            member,
        });
        session.tasks.spawn(session.clone().keep_proposing());
        session.tasks.spawn(session.clone().keep_members());
        Some(session)
    }

    pub fn end(&self) {
        if !self.is_over.swap(true, Ordering::SeqCst) {
            self.queue.lock().clear();
            self.member.role.send_replace(Role::Follower(self.member.other_leader()));
            self.tasks.cancel();
        }
    }

    /// Tells the member's watchers that it leads, unless the term has ended already.
    pub fn announce(self: &Arc<Self>) {
        self.member.role.send_if_modified(|role| {
            let leads = !self.is_over.load(Ordering::SeqCst);
            leads.then(|| *role = Role::Leader(Arc::new(Lead(self.clone())))).is_some()
        });
    }

    /// Resolves once the term is over, or should be because the quorum is out of reach.
    pub async fn lapsed(&self) {
        while self.confirm().await.is_ok() {
            drop(tokio::time::timeout(LEASE / 2, self.tasks.cancelled()).await);
        }
    }

    fn not_leader(&self) -> Error {
        Error::not_leader(self.member.other_leader())
    }

    fn check(&self) -> Result<()> {
        if self.is_over.load(Ordering::SeqCst) { Err(self.not_leader()) } else { Ok(()) }
    }

    /// Runs `wait` for as long as the term lasts.
    async fn during<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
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
    fn has_lease(&self) -> Result<bool> {
        let now = Instant::now();
        let mut until = self.lease.load(Ordering::Relaxed);
        if self.micros(now) >= until {
            let (metrics, trust) = (self.member.raft.metrics(), &self.member.links.trust);
            let metrics = metrics.borrow_watched();
            let is_current = metrics.vote.leader_id == self.leader
                && metrics.running_state.is_ok()
                && trust.exclusion().is_none();
            let is_alone = raft::sole_voter(&metrics.membership_config) == Some(metrics.id);
            let age = metrics.last_quorum_acked.map(|acked| acked.elapsed());
            if let Some(age) = is_alone.then_some(Duration::ZERO).or(age).filter(|_| is_current) {
                until = self.micros(now + LEASE.saturating_sub(age));
                self.lease.store(until, Ordering::Relaxed);
                if !is_alone && age < LEASE {
                    trust.note_majority();
                }
            }
        }
        self.check().map(|()| self.micros(now) < until)
    }

    /// Returns once this member is known to lead. Under a lease it does not yield.
    async fn confirm(&self) -> Result<()> {
        if self.has_lease()? {
            return Ok(());
        }
        // Boxed, to keep the futures of the usual path small.
        Box::pin(self.await_lease()).await
    }

    async fn await_lease(&self) -> Result<()> {
        let (deadline, mut metrics) = (Instant::now() + GRACE, self.member.raft.metrics());
        while !self.has_lease()? {
            let changed = self.during(tokio::time::timeout_at(deadline, metrics.changed())).await?;
            if !matches!(changed, Ok(Ok(()))) || Instant::now() >= deadline {
                return Err(self.not_leader());
            }
        }
        Ok(())
    }
}
