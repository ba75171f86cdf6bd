//! Runs a session's queue on the right database, and ends its transactions.
//!
//! A transaction is tied to a connection only by its first query. What comes before that, such as
//! settings and savepoints, is its *prelude*, and is kept. If the key then changes, or the guard
//! says that the tenant has left, the transaction is rolled back and starts over elsewhere.

use std::collections::VecDeque;
use std::sync::Arc;

use bucketry_core::ErrorKind;
use bucketry_router::{Location, Route, SharedWrite};
use bytes::BytesMut;

use super::Session;
use super::batch::Batch;
use super::step::Step;
use crate::database::backend::State;
use crate::database::catalog::Catalog;
use crate::database::pool::Lease;
use crate::failure::{self, Failure, HAS_PEERS, Outcome};
use crate::naming::{Change, Naming, Target};
use crate::sql::{Command, Effects, Modes, literal};

const PRELUDE_BYTES: usize = 4 << 20;
/// Rolling back to an older savepoint than these does not bring its key back.
const MOST_SAVEPOINTS: usize = 1024;
const SAVEPOINT_NAME_CHARS: usize = 256;

#[derive(Default)]
pub struct Transaction {
    /// The client has sent `BEGIN`.
    pub is_explicit: bool,
    /// It runs in a simple query of several statements.
    pub is_script: bool,
    pub has_failed: bool,
    pub modes: Modes,
    pub naming: Naming,
    /// This is `naming` without what `SET LOCAL` has done.
    lasting: Naming,
    savepoints: VecDeque<(String, Naming, Naming)>,
    pub effects: Effects,
    pub lease: Option<Lease>,
    pub guard: Option<Guard>,
    /// This holds the cluster's lock, and takes the place of `COMMIT`.
    pub shared: Option<SharedWrite>,
    /// This reply ends a simple query's last statement, and waits for that commit.
    pub last_tag: BytesMut,
    /// The guard has passed, and no `RESET ALL` has undone its settings.
    pub is_guarded: bool,
    pub prelude: Vec<Step>,
    prelude_bytes: usize,
    /// It has run a query.
    pub is_tied: bool,
    /// The database has answered its `COMMIT`, or it ran outside a block.
    pub is_over: bool,
    /// The catalog has changed in it since that was last read.
    pub has_changed_schema: bool,
    /// It may have printed a view or a policy, which locks the tables that those name.
    pub prints_queries: bool,
    /// A database has said that it is not alone, which the router may not know yet.
    has_peers: bool,
}

/// What runs before a transaction's first query.
pub struct Guard {
    pub target: Target,
    pub script: String,
    pub kind: GuardKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GuardKind {
    /// It keeps a tenant on the database.
    Routed,
    /// It keeps everything on the cluster's only database.
    Alone,
    /// It does the same, for a statement that runs outside a transaction block.
    Bare,
    /// It allows only reads, and each statement is checked for sharded tables.
    ReadOnly,
    /// It allows writes to shared tables, and each statement is checked in the same way.
    Shared,
}

/// Where some steps must run.
#[derive(Clone, PartialEq, Eq)]
pub enum Place {
    Anywhere,
    /// They read a cursor that an earlier transaction left there.
    Cursor(Location),
    Guarded,
}

/// How the front of the queue is to run.
pub struct Plan {
    pub steps: usize,
    pub place: Place,
    pub is_bare: bool,
    pub commits: bool,
}

pub enum AttemptError {
    /// No query of the transaction has had an effect, so it may start over.
    Early(Failure),
    Final(Failure),
}

impl From<Failure> for AttemptError {
    fn from(failure: Failure) -> Self {
        Self::Final(failure)
    }
}

impl Transaction {
    pub fn new(naming: &Naming) -> Self {
        Self { naming: naming.clone(), lasting: naming.clone(), ..Self::default() }
    }

    pub fn name(&mut self, change: &Change, is_local: bool) {
        self.naming.apply(change);
        if !is_local {
            self.lasting.apply(change);
        }
    }

    /// Whether the key or the scope has changed since the transaction's first query.
    pub fn is_misnamed(&self) -> bool {
        self.is_tied
            && self.guard.as_ref().is_some_and(|guard| guard.target != self.naming.target())
    }

    pub fn guard_kind(&self) -> Option<GuardKind> {
        self.guard.as_ref().map(|guard| guard.kind)
    }

    /// Does to the key and the scope what a statement has just done to the database's settings.
    pub fn follow(&mut self, command: &Command, initial: &Naming) {
        let shorten = |name: &String| String::from_iter(name.chars().take(SAVEPOINT_NAME_CHARS));
        let find = |name: &String| {
            let name = shorten(name);
            self.savepoints.iter().rposition(|savepoint| savepoint.0 == name)
        };
        match command {
            Command::ResetAll => (self.naming, self.lasting) = (initial.clone(), initial.clone()),
            Command::Savepoint(name) => {
                self.savepoints.drain(..self.savepoints.len().saturating_sub(MOST_SAVEPOINTS));
                let name = shorten(name);
                self.savepoints.push_back((name, self.naming.clone(), self.lasting.clone()));
            }
            Command::Release(name) => self.savepoints.truncate(find(name).unwrap_or(0)),
            Command::RollbackTo(name) => {
                self.savepoints.truncate(find(name).map_or(0, |place| place + 1));
                if let Some((_, naming, lasting)) = self.savepoints.back() {
                    (self.naming, self.lasting) = (naming.clone(), lasting.clone());
                }
                self.has_failed = false;
            }
            _ => {}
        }
    }

    pub fn tie(&mut self) {
        (self.is_tied, self.prelude_bytes) = (true, 0);
        self.prelude.clear();
    }

    pub fn add_to_prelude(&mut self, step: Step) {
        self.prelude_bytes += step.size();
        self.prelude.push(step);
    }

    pub fn check_prelude(&self) -> Outcome {
        let message = "a transaction's statements before its first query would take over 4 MiB";
        match self.prelude_bytes > PRELUDE_BYTES {
            true => Err(Failure::new("54000", message)),
            false => Ok(()),
        }
    }
}

impl Session<'_> {
    pub(super) fn is_alone(&self) -> bool {
        !self.transaction.has_peers && self.server.router.inner().config().replicasets.len() == 1
    }

    /// The state of a connection that needs nothing done to it.
    pub(super) fn current_state(&self) -> State {
        State::After { session: self.borrower.session, transaction: self.releases }
    }

    /// Runs the queue, and leaves the transaction open.
    pub(super) async fn flush(&mut self) -> Outcome {
        self.run(false).await
    }

    /// Ends the transaction. If the queue fails before the commit, an explicit one stays open.
    pub(super) async fn finish(&mut self, commits: bool) -> Outcome {
        let outcome = if commits { self.run(true).await } else { Ok(()) };
        let stays_open = self.transaction.is_explicit && !self.transaction.is_over;
        if outcome.as_ref().is_err_and(|failure| failure.is_fatal() || stays_open) {
            return outcome;
        }
        let has_committed = commits && outcome.is_ok();
        self.detach(has_committed).await?;
        if has_committed {
            self.naming = std::mem::take(&mut self.transaction.lasting);
        }
        self.transaction = Transaction::new(&self.naming);
        self.portals.clear();
        outcome
    }

    async fn run(&mut self, commits: bool) -> Outcome {
        let outcome = self.run_batches(commits).await;
        self.queue.clear();
        self.queued_bytes = 0;
        outcome
    }

    async fn run_batches(&mut self, commits: bool) -> Outcome {
        let (mut route, cancel) = (None, self.cancel.clone());
        while !self.queue.is_empty()
            || commits && self.transaction.lease.is_some() && !self.transaction.is_over
        {
            if let Some(write) = self.transaction.shared.take_if(|_| self.queue.is_empty()) {
                return self.commit_shared(write).await;
            }
            let plan = self.plan(commits);
            let attached = tokio::select! {
                biased;
                attached = self.attach(&plan, &mut route) => attached,
                () = cancel.notified() => Err(failure::cancelled().into()),
            };
            let attempt_error = match attached {
                Ok(()) => self.exchange(&plan).await.err(),
                Err(attempt_error) => Some(attempt_error),
            };
            match attempt_error {
                None => route = None,
                Some(AttemptError::Final(failure)) => return Err(failure),
                Some(AttemptError::Early(failure)) => {
                    self.detach(false).await?;
                    if failure.code() == HAS_PEERS
                        && !std::mem::replace(&mut self.transaction.has_peers, true)
                    {
                        route = None;
                        continue;
                    }
                    tokio::select! {
                        verdict = self.wait_to_retry(&mut route, failure) => verdict?,
                        () = cancel.notified() => return Err(failure::cancelled()),
                    }
                }
            }
        }
        Ok(())
    }

    async fn wait_to_retry(&mut self, route: &mut Option<Route>, failure: Failure) -> Outcome {
        // The transaction had its connection before this batch, so its route is yet to be made.
        let Some(route) = route else {
            return if failure.is_fatal() { Ok(()) } else { Err(failure) };
        };
        route.retry_after(failure.to_error()).await.map_err(|error| {
            let is_same = error.sql_state() == Some(failure.code()) && !error.is_transient();
            if is_same { failure } else { error.into() }
        })
    }

    fn plan(&self, commits: bool) -> Plan {
        let transaction = &self.transaction;
        let replays_guard = transaction.prelude.iter().any(Step::needs_guard);
        let (mut place, mut steps) = (Place::Anywhere, 0);
        for step in &self.queue {
            let holder =
                step.cursor().filter(|_| !transaction.is_tied && !replays_guard).and_then(|name| {
                    let mut leases = self.held.iter().chain(&transaction.lease);
                    leases.find(|lease| lease.cursors.iter().any(|cursor| cursor == name))
                });
            let own = match holder {
                Some(lease) => Place::Cursor(lease.pools.location.clone()),
                None if step.needs_guard() => Place::Guarded,
                None => place.clone(),
            };
            if place != Place::Anywhere && place != own {
                break;
            }
            (place, steps) = (own, steps + 1);
        }
        if replays_guard && transaction.lease.is_none() {
            place = Place::Guarded;
        }
        let commits = commits && steps == self.queue.len();
        Plan {
            steps,
            is_bare: commits && place == Place::Guarded && self.may_run_bare(),
            place,
            commits,
        }
    }

    /// Whether the queue is one statement, which may need to run outside a transaction block.
    fn may_run_bare(&self) -> bool {
        let transaction = &self.transaction;
        let mut executed =
            self.queue.iter().filter(|step| step.is_execute()).filter_map(Step::statement);
        let (Some(statement), None) = (executed.next(), executed.next()) else { return false };
        let needs_tenant = *statement.command() == Command::Procedure
            && transaction.naming.target() != Target::Unnamed;
        statement.analysis.may_refuse_block
            && !(transaction.is_explicit || transaction.is_tied || needs_tenant)
            && transaction.prelude.is_empty()
            && self.is_alone()
    }

    /// Gives the transaction a connection at the plan's place, and the guard that it needs there.
    async fn attach(&mut self, plan: &Plan, route: &mut Option<Route>) -> Result<(), AttemptError> {
        let transaction = &self.transaction;
        let target = if plan.is_bare { Target::Unnamed } else { transaction.naming.target() };
        let stays = transaction.lease.as_ref().is_some_and(|lease| match &plan.place {
            _ if transaction.is_tied => true,
            Place::Anywhere => true,
            Place::Cursor(location) => lease.pools.location == *location,
            Place::Guarded => {
                transaction.guard.as_ref().is_some_and(|guard| guard.target == target)
            }
        });
        if stays {
            return Ok(());
        }
        let route = match route {
            Some(route) => route,
            None => route.insert(self.server.route(&target).await.map_err(Failure::from)?),
        };
        if target == Target::Shared && plan.place == Place::Guarded {
            return self.attach_shared(route).await;
        }
        let location = match &plan.place {
            Place::Cursor(location) => location.clone(),
            _ => route.location().await.map_err(Failure::from)?,
        };
        let is_there = |lease: &Lease| lease.pools.location == location;
        let transaction = &self.transaction;
        if plan.is_bare
            || transaction.guard.is_some()
            || !transaction.lease.as_ref().is_some_and(is_there)
        {
            self.detach(false).await?;
            self.transaction.lease = Some(self.lease(&location, route).await?);
        }
        if plan.place == Place::Guarded {
            self.transaction.guard = Some(self.guard(target, route, plan.is_bare));
        }
        Ok(())
    }

    async fn attach_shared(&mut self, route: &mut Route) -> Result<(), AttemptError> {
        // Whoever has the cluster's lock may be waiting for this session's connection.
        self.detach(false).await?;
        let write = route.begin_shared().await.map_err(Failure::from)?;
        self.transaction.lease = Some(self.lease(write.location(), route).await?);
        let (script, kind) = (write.guard().into(), GuardKind::Shared);
        self.transaction.guard = Some(Guard { target: Target::Shared, script, kind });
        self.transaction.shared = Some(write);
        Ok(())
    }

    async fn lease(&mut self, location: &Location, route: &Route) -> Result<Lease, AttemptError> {
        if let Some(place) = self.held.iter().position(|it| it.pools.location == *location) {
            return Ok(self.held.swap_remove(place));
        }
        let pools = self.server.pools(location).map_err(Failure::from)?;
        pools.lease(&self.borrower, route.deadline()).await.map_err(|error| match error.kind() {
            ErrorKind::AccessDenied => {
                self.server.note_password_needed(&self.borrower.account.role);
                let failure = Failure::from(error.within(location.replicaset()));
                let hint = "Connect again. Every database must know the role by the same password.";
                failure.hint(hint).fatal().into()
            }
            _ if error.is_transient() => AttemptError::Early(error.into()),
            _ => Failure::from(error).into(),
        })
    }

    fn guard(&self, target: Target, route: &Route, is_bare: bool) -> Guard {
        let (kind, script) = match &target {
            _ if is_bare => {
                (GuardKind::Bare, "SELECT bucketry._require_alone(true); COMMIT".into())
            }
            // The route may spell the key in another way than the client, whose policies read it.
            Target::Tenant(key) if !route.guard().ends_with(&format!("'int', E'{key}')")) => {
                let set = format!("set_config('bucketry.key', {}, true)", literal(key.as_bytes()));
                (GuardKind::Routed, format!("{}; SELECT pg_catalog.{set}", route.guard()))
            }
            Target::Tenant(_) | Target::NewTenant => (GuardKind::Routed, route.guard().into()),
            _ if self.is_alone() => {
                (GuardKind::Alone, "SELECT bucketry._require_alone(false)".into())
            }
            _ => (GuardKind::ReadOnly, "SET TRANSACTION READ ONLY".into()),
        };
        Guard { target, script, kind }
    }

    /// Sends one batch, and relays its replies.
    async fn exchange(&mut self, plan: &Plan) -> Result<(), AttemptError> {
        let Some(mut lease) = self.transaction.lease.take() else { return Ok(()) };
        let outcome = async {
            let catalog = self.catalog_for(plan, &mut lease).await?;
            let mut bound = self.queue.iter().take(plan.steps).filter(|step| step.is_bind());
            if bound.any(|step| {
                step.statement().is_some_and(|it| catalog.names_tenant(&it.analysis.calls))
            }) {
                return Err(failure::key_in_function().into());
            }
            let batch = Batch::write(self, plan, &mut lease, &catalog)?;
            self.relay(&mut lease, batch, catalog).await
        };
        let outcome = outcome.await;
        let is_lost = |attempt_error: &AttemptError| {
            let (AttemptError::Early(failure) | AttemptError::Final(failure)) = attempt_error;
            failure.is_fatal()
        };
        if !outcome.as_ref().is_err_and(is_lost) {
            if lease.state == self.current_state() && lease.status != b'I' {
                self.settings.report(&lease.reported, self.client);
            }
            self.transaction.lease = Some(lease);
        }
        outcome
    }

    /// The database's catalog, which is read again first if the plan's steps depend on that.
    async fn catalog_for(
        &mut self,
        plan: &Plan,
        lease: &mut Lease,
    ) -> Result<Arc<Catalog>, AttemptError> {
        let (pools, transaction) = (lease.pools.clone(), &mut self.transaction);
        let catalog = pools.catalog.get();
        let mut statements = self.queue.iter().take(plan.steps).filter_map(Step::statement);
        let is_needed = statements.any(|statement| {
            statement.analysis.oids.gives
                || transaction.has_changed_schema && *statement.command() == Command::Query
                || !statement.types.iter().all(|oid| catalog.types.knows_public(*oid))
        });
        if !(is_needed && lease.status != b'E' || lease.status == b'I' && pools.catalog.is_due()) {
            return Ok(catalog);
        }
        transaction.has_changed_schema = false;
        pools.catalog.refresh(lease).await.map_err(|failure| match transaction.is_tied {
            false if failure.is_fatal() => AttemptError::Early(failure),
            _ => AttemptError::Final(failure),
        })
    }

    /// Rolls back what is open, learns what the transaction has left, and gives the connection back.
    async fn detach(&mut self, has_committed: bool) -> Outcome {
        let is_bare = self.transaction.guard.take().is_some_and(|it| it.kind == GuardKind::Bare);
        self.transaction.is_guarded = false;
        // The cluster's lock is kept until the rollback has ended.
        let _shared = self.transaction.shared.take();
        let Some(mut lease) = self.transaction.lease.take() else { return Ok(()) };
        if lease.status != b'I' && lease.script("ROLLBACK".into()).await.is_err() {
            return Ok(());
        }
        if is_bare {
            lease.query("SELECT bucketry._release_alone()").await.map_err(Failure::fatal)?;
        }
        if self.transaction.has_changed_schema {
            lease.pools.catalog.expire();
        }
        let mut is_current = lease.state == self.current_state();
        if is_current {
            let Effects { leftovers, cursors, .. } = self.transaction.effects;
            let effects = match has_committed || is_bare {
                true => self.transaction.effects.clone(),
                false => Effects { leftovers, cursors, ..Effects::default() },
            };
            is_current = self.settings.survey(&mut lease, effects).await.map_err(Failure::fatal)?;
            self.settings.report(&lease.reported, self.client);
        }
        self.releases += 1;
        lease.state = if is_current { self.current_state() } else { State::Unknown };
        if lease.cursors.is_empty() {
            lease.release()
        } else {
            self.held.push(lease)
        }
        Ok(())
    }
}
