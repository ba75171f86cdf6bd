//! This database's part in cluster transactions.
//!
//! The caller drives each through a session here, and may die at any step. A session that is not
//! renewed is closed, which rolls it back. One that has been prepared outlives the session and the
//! member, and is finished as its decider's database says. `sql/cluster_txn.sql` has the locks.

mod copies;
mod migration;
mod prepared;
mod session;
mod statements;
mod waits;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bucketry_core::access::Role;
use bucketry_core::{Error, ErrorKind, Result};
use bucketry_engine::{Participant, Permit, Prepared};
use bucketry_pg_client::{Connection, Database, Pool};
use bucketry_rpc::messages::{InSession, SessionReply, SessionStep, SpaceChanges};
use parking_lot::Mutex;

use self::session::Session;
use self::waits::Waits;
use crate::database::{Primary, requirements};
use crate::schema::SchemaCache;

/// Each session has a connection of its own.
const MOST_SESSIONS: usize = 24;
const EXPIRY_INTERVAL: Duration = Duration::from_millis(250);

pub struct PgParticipant {
    primary: Arc<Primary>,
    /// The user's SQL runs under the database's own settings, such as its time zone.
    database: Database,
    schema: Arc<SchemaCache>,
    sessions: Mutex<BTreeMap<String, Arc<Session>>>,
    waits: Arc<Waits>,
    recovery: Arc<Pool>,
}

impl PgParticipant {
    pub fn new(primary: Arc<Primary>, database: Database, schema: Arc<SchemaCache>) -> Self {
        let waits = Arc::new(Waits::new(primary.clone()));
        let recovery = primary.dedicated_pool();
        Self { primary, database, schema, sessions: Mutex::default(), waits, recovery }
    }

    pub async fn expire_sessions(&self) -> Infallible {
        loop {
            tokio::time::sleep(EXPIRY_INTERVAL).await;
            self.sessions.lock().retain(|_, session| !session.close_if_expired());
            self.waits.expire();
        }
    }

    /// Opens a connection outside the pools, whose own may all be waiting for the locks of a
    /// prepared transaction.
    async fn connect(&self) -> Result<Connection> {
        Connection::open(&self.primary.server, &self.primary.tasks).await
    }

    async fn open(&self, id: String, purpose: String, role: Role) -> Result<()> {
        let full = || Error::of(ErrorKind::Busy, "too many cluster transactions are under way");
        if self.sessions.lock().len() >= MOST_SESSIONS {
            return Err(full());
        }
        let (primary, schema, waits) = (&self.primary, &self.schema, &self.waits);
        let session = Session::open(primary, &self.database, schema, waits, purpose, role).await?;
        let mut sessions = self.sessions.lock();
        if sessions.len() >= MOST_SESSIONS || sessions.contains_key(&id) {
            return Err(full());
        }
        sessions.insert(id, Arc::new(session));
        Ok(())
    }
}

#[async_trait]
impl Participant for PgParticipant {
    async fn step(&self, request: InSession, role: Role) -> Result<SessionReply> {
        let InSession { session: id, step, wait_ms } = request;
        if let SessionStep::Open(purpose) = step {
            return self.open(id, purpose, role).await.map(|()| SessionReply::Done);
        }
        let ended = || Error::unavailable("the transaction's session has ended; try again");
        let session = self.sessions.lock().get(&id).filter(|it| it.role <= role).cloned();
        let session = session.ok_or_else(ended)?;
        if let SessionStep::Close = step {
            self.sessions.lock().remove(&id);
        }
        session.take(step, Duration::from_millis(wait_ms)).await
    }

    async fn exclude_writers(&self) -> Result<Permit> {
        let connection = self.connect().await?;
        let lock = "SET lock_timeout = '20s';
            SELECT pg_advisory_lock_shared(1651862388, -9), pg_advisory_lock_shared(1651862388, -7)";
        match connection.script(lock).await {
            Err(error) if error.kind() == ErrorKind::Busy => {
                Err(Error::blocked("a migration or a shared write is under way; let it end"))
            }
            locked => locked.map(|_| Box::new(connection) as Permit),
        }
    }

    async fn check_prepare(&self) -> Result<()> {
        let connection = self.primary.internal.lease().await?;
        let checked = requirements::check_prepare(&connection).await;
        connection.release();
        checked
    }

    async fn unfinished(&self) -> Result<(Vec<Prepared>, Option<SpaceChanges>)> {
        prepared::unfinished(&self.recovery).await
    }

    async fn decision(&self, id: &str) -> Result<Option<bool>> {
        let rows = self.recovery.query("SELECT bucketry._has_committed($1)", &[&id]).await;
        Ok(rows.map_err(Error::repeatable)?.first().and_then(|row| row.get(0)))
    }

    async fn finish(&self, prepared: &Prepared, commits: bool) -> Result<()> {
        prepared::finish(self.connect().await?, prepared, commits).await
    }

    async fn finish_migration(&self, changes: &SpaceChanges) -> Result<()> {
        migration::finish(&self.primary.internal, &self.schema.latest.load_full(), changes).await
    }
}
