//! What a member is made of, and how it follows its engine's role.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use bucketry_core::alert::Alert;
use bucketry_core::config::Setup;
use bucketry_core::space::{self, SpaceDef};
use bucketry_core::{BucketId, Error, ErrorKind, Result, limits};
use bucketry_engine::{Engine, Leader, Role};
use bucketry_rpc::messages::{Fence, Recover};
use bucketry_tasks::{Backoff, Tasks};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::calls::Procedures;
use crate::counters::Counters;
use crate::door::Door;
use crate::events::Triggers;
use crate::neighbours::Neighbours;
use crate::term::Term;

/// How long a recovered member is given to start serving.
const RECOVERING: Duration = Duration::from_secs(10);

pub(crate) struct Member {
    /// Of its replicaset.
    pub name: String,
    pub address: String,
    /// Tells it from other members, whatever address it is reached by.
    pub instance: u64,
    pub engine: Arc<dyn Engine>,
    pub door: Door,
    pub neighbours: Arc<Neighbours>,
    pub procedures: Procedures,
    /// The names of its procedures and view functions, for reports.
    pub functions: BTreeSet<String>,
    pub triggers: Triggers,
    /// The spaces that the application's code asks for.
    pub declared: Vec<SpaceDef>,
    pub state: State,
    pub counters: Counters,
    pub tasks: Tasks,
}

#[derive(Default)]
pub(crate) struct State {
    /// Set once a term has recovered, so nothing is admitted before that.
    term: watch::Sender<Option<Arc<Term>>>,
    /// Set from the start of a term.
    recovering: Mutex<Option<Arc<Term>>>,
    pub owned: watch::Sender<BTreeSet<BucketId>>,
    pub catalog_lead: watch::Sender<Option<Fence>>,
    pub courtesy: crate::moves::Courtesy,
    pub has_declared: AtomicBool,
    pub alerts: Mutex<BTreeMap<&'static str, Vec<Alert>>>,
    /// Held while this member founds a cluster, or recovers its replicaset.
    pub founding: tokio::sync::Mutex<()>,
    /// Ends the requests that only wait, so that a shutdown need not wait for them.
    pub closing: CancellationToken,
}

impl Member {
    pub(crate) fn setup(&self) -> Arc<Setup> {
        self.engine.setup().borrow().clone()
    }

    /// The setup of a member that is part of a cluster.
    pub(crate) fn ready_setup(&self) -> Result<Arc<Setup>> {
        Some(self.setup()).filter(|setup| setup.is_initialized()).ok_or_else(|| self.waiting())
    }

    pub(crate) fn waiting(&self) -> Error {
        let (address, name) = (&self.address, &self.name);
        let message = match self.is_joining() {
            true => format!(
                "the member at {address} is joining {name}, and has none of its data yet; wait, or if {name} has lost its majority, run `bucketry replicaset recover {name} ADDR` for a member that has the data"
            ),
            false => format!(
                "the member at {address} is not initialized; form a new cluster with `bucketry init {name}={address}`, or add it to one with `bucketry replicaset add` or `member add`"
            ),
        };
        Error::of(ErrorKind::NotInitialized, message)
    }

    /// Whether another member has enrolled it, as opposed to its having founded the replicaset.
    pub(crate) fn is_joining(&self) -> bool {
        self.engine.identity().is_some()
            && self.engine.replica().is_some_and(|own| !own.is_sole_voter)
    }

    /// No error, since a listed address may lead here under another name.
    pub(crate) fn warn_if_unlisted(&self) {
        let setup = self.setup();
        if let Some(own) = setup.config.replicaset(setup.replicaset)
            && !own.members.contains(&self.address)
        {
            let (address, name, listed) = (&self.address, &self.name, own.members.join(", "));
            tracing::warn!(
                "this member is at {address}, but the cluster looks for {name} at {listed}; \
                 listen there, or advertise the address that leads here"
            );
        }
    }

    pub(crate) fn default_kind(&self) -> space::Engine {
        self.engine.kinds().first().copied().unwrap_or(space::Engine::Memory)
    }

    pub(crate) fn term(&self) -> Result<Arc<Term>> {
        let term = self.state.term.borrow().clone();
        term.ok_or_else(|| match &*self.engine.role().borrow() {
            Role::Follower(leader) => Error::not_leader(leader.clone()),
            Role::Leader(_) => Error::not_leader(None),
        })
    }

    /// Also a term that does not serve yet, which may need a newer config to do so.
    pub(crate) fn any_term(&self) -> Result<Arc<Term>> {
        self.state.recovering.lock().clone().map_or_else(|| self.term(), Ok)
    }

    /// Makes this member the only one of its replicaset, and returns once it serves.
    pub(crate) async fn recover(&self, request: Recover) -> Result<()> {
        self.check_name(&request.replicaset)?;
        self.ready_setup()?;
        limits::check_address(&request.address)?;
        let _founding = self.state.founding.lock().await;
        tracing::warn!(replicaset = self.name, "becoming the only member");
        self.engine.recover(&request.address).await?;
        let mut terms = self.state.term.subscribe();
        tokio::time::timeout(RECOVERING, terms.wait_for(Option::is_some)).await.ok();
        self.term().map(drop)
    }

    /// Waits until this member begins a term, or another is known to lead.
    pub(crate) async fn next_leader(&self, until: Instant) {
        let (mut terms, mut roles) = (self.state.term.subscribe(), self.engine.role().clone());
        let number = |term: &Option<Arc<Term>>| term.as_ref().map(|term| term.leader.term());
        let ending = number(&terms.borrow());
        tokio::select! {
            biased;
            _ = terms.wait_for(|term| number(term) > ending) => {}
            _ = roles.wait_for(|role| matches!(role, Role::Follower(Some(_)))) => {}
            () = tokio::time::sleep_until(until) => {}
        }
    }

    /// The term of a leader whose replicaset is part of a cluster.
    pub(crate) fn serving_term(&self) -> Result<Arc<Term>> {
        self.ready_setup().and_then(|_| self.term())
    }

    pub(crate) fn spawn<F: Future<Output = ()> + Send + 'static>(
        self: &Arc<Self>,
        task: impl FnOnce(Arc<Self>) -> F,
    ) -> JoinHandle<Option<()>> {
        self.tasks.spawn(task(self.clone()))
    }

    pub(crate) fn set_alerts(&self, source: &'static str, alerts: Vec<Alert>) {
        self.state.alerts.lock().insert(source, alerts);
    }

    /// Runs a term for each leadership that the engine gains.
    pub(crate) async fn follow_role(self: Arc<Self>) {
        let mut roles = self.engine.role().clone();
        loop {
            let role = roles.borrow_and_update().clone();
            let Role::Leader(leader) = role else {
                if roles.changed().await.is_err() {
                    return;
                }
                continue;
            };
            let number = leader.term();
            let is_over = |role: &Role| !matches!(role, Role::Leader(now) if now.term() == number);
            tokio::select! {
                biased;
                over = roles.wait_for(is_over) => if over.is_err() { return },
                () = self.lead(leader) => {}
            }
        }
    }

    async fn lead(self: &Arc<Self>, leader: Arc<dyn Leader>) {
        let term = Term::new(self.clone(), leader);
        let _office = Office(term.clone());
        *self.state.recovering.lock() = Some(term.clone());
        let mut backoff = Backoff::from_millis(10, 1000);
        while let Err(error) = term.recover().await {
            let cause = format!("{} leads but cannot start to serve: {error}", self.address);
            self.set_alerts(
                "recovery",
                vec![Alert::new("recovery_failed", cause, "mend the cause")],
            );
            backoff.pause().await;
        }
        self.set_alerts("recovery", Vec::new());
        tracing::info!(replicaset = self.name, term = term.leader.term(), "leading");
        self.state.term.send_replace(Some(term.clone()));
        tokio::join!(
            term.sweep(),
            term.coordinate_when_owner(),
            term.inform_predecessor(),
            term.watch_for_removal()
        );
    }
}

/// Ends a term, however its task ends.
struct Office(Arc<Term>);

impl Drop for Office {
    fn drop(&mut self) {
        let member = &self.0.member;
        member.state.term.send_replace(None);
        member.state.recovering.lock().take();
        member.set_alerts("recovery", Vec::new());
        self.0.end();
    }
}
