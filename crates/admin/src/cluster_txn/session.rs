//! The caller's end of a session: a connection that a leader keeps to its database.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bucketry_core::access::random;
use bucketry_core::{Error, ErrorKind, ReplicasetId, Result};
use bucketry_routing::{ReplicasetHandle, Target};
use bucketry_rpc::messages::{InSession, SESSION_LEASE, SessionReply, SessionStep, SqlPage};
use bucketry_tasks::{Tasks, deadline_in};
use tokio::time::Instant;

use crate::{Admin, LONG_WORK};

/// A step that comes after long work still waits this long for a lock.
const SHORTEST_WAIT: Duration = Duration::from_secs(1);

pub(super) fn random_id() -> Result<String> {
    Ok(format!("{:032x}", u128::from_be_bytes(random()?)))
}

pub(crate) fn unexpected() -> Error {
    Error::protocol("a member has given the reply of another step; upgrade Bucketry")
}

/// Dropping it rolls back what is open.
pub struct Session {
    id: String,
    leader: Arc<ReplicasetHandle>,
    deadline: Instant,
    /// These renew the session, and are cancelled once it has ended.
    tasks: Tasks,
    is_closed: AtomicBool,
}

async fn send(leader: &ReplicasetHandle, id: &str, step: SessionStep) -> Result<SessionReply> {
    let request = InSession { session: id.into(), step, wait_ms: 0 };
    leader.client.rpc(&request, deadline_in(SESSION_LEASE)).await.map_err(Error::repeatable)
}

impl Session {
    /// Its steps wait for locks until `deadline`.
    pub async fn open(
        admin: &Admin,
        at: ReplicasetId,
        purpose: &str,
        deadline: Instant,
    ) -> Result<Self> {
        admin.routing.require_native()?;
        let leader = admin.routing.resolve(Target::Replicaset(at))?;
        let id = random_id()?;
        let opened = send(&leader, &id, SessionStep::Open(purpose.into())).await;
        opened.map_err(|error| error.within(&leader.name))?;
        let session =
            Self { id, leader, deadline, tasks: Tasks::default(), is_closed: false.into() };
        let (id, leader, tasks) =
            (session.id.clone(), session.leader.clone(), session.tasks.clone());
        session.tasks.spawn(async move {
            loop {
                tokio::time::sleep(SESSION_LEASE / 5).await;
                if send(&leader, &id, SessionStep::Renew).await.is_err() {
                    return tasks.cancel();
                }
            }
        });
        Ok(session)
    }

    pub fn replicaset(&self) -> ReplicasetId {
        self.leader.id
    }

    pub(crate) fn name(&self) -> &str {
        &self.leader.name
    }

    pub(crate) async fn step(&self, step: SessionStep) -> Result<SessionReply> {
        let wait = self.deadline.saturating_duration_since(Instant::now()).max(SHORTEST_WAIT);
        self.step_waiting(step, wait).await
    }

    /// The step may run for as long as the session is renewed.
    pub(crate) async fn step_waiting(
        &self,
        step: SessionStep,
        wait: Duration,
    ) -> Result<SessionReply> {
        let wait_ms = wait.as_millis().try_into().unwrap_or(u64::MAX);
        let request = InSession { session: self.id.clone(), step, wait_ms };
        let reply = tokio::select! {
            biased;
            reply = self.leader.client.rpc(&request, deadline_in(LONG_WORK)) => reply,
            () = self.tasks.cancelled() => Err(Error::unavailable("its leader no longer answers")),
        };
        reply.map_err(|error| error.repeatable().within(self.name()))
    }

    /// Runs statements, and returns the first column of their last row.
    pub async fn script(&self, sql: String) -> Result<Option<String>> {
        match self.step(SessionStep::Script(sql)).await? {
            SessionReply::Value(value) => Ok(value),
            _ => Err(unexpected()),
        }
    }

    /// Commits a transaction that is this database's alone.
    pub async fn commit(&self) -> Result<()> {
        let commit = self.script("SELECT bucketry._end_scope(); COMMIT".into()).await;
        commit.map(drop).map_err(|error| match error.kind() {
            ErrorKind::Unavailable | ErrorKind::NotLeader => {
                error.within("it may or may not be committed").as_kind(ErrorKind::UnknownOutcome)
            }
            _ => error,
        })
    }

    /// Has the database split SQL into its statements. No transaction may be open.
    pub async fn split(&self, sql: &str) -> Result<Vec<String>> {
        match self.step(SessionStep::Split(sql.into())).await? {
            SessionReply::Statements(statements) => Ok(statements),
            _ => Err(unexpected()),
        }
    }

    pub(crate) async fn page(&self, step: SessionStep, wait: Option<Duration>) -> Result<SqlPage> {
        let reply = match wait {
            Some(wait) => self.step_waiting(step, wait).await,
            None => self.step(step).await,
        };
        match reply? {
            SessionReply::Page(page) => Ok(page),
            _ => Err(unexpected()),
        }
    }

    pub async fn close(&self) -> Result<()> {
        self.tasks.cancel();
        if self.is_closed.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        let closed = send(&self.leader, &self.id, SessionStep::Close).await;
        closed.map(drop).map_err(|error| error.within(self.name()))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // Without this, the leader keeps the locks until the lease ends.
        if let (false, Ok(runtime)) =
            (*self.is_closed.get_mut(), tokio::runtime::Handle::try_current())
        {
            let (leader, id) = (self.leader.clone(), std::mem::take(&mut self.id));
            runtime.spawn(async move { send(&leader, &id, SessionStep::Close).await });
        }
        self.tasks.cancel();
    }
}
