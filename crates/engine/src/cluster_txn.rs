//! A leader's part in cluster transactions, on an engine whose replicasets are databases.

use async_trait::async_trait;
use bucketry_core::access::Role;
use bucketry_core::{ReplicasetId, Result};
use bucketry_rpc::messages::{InSession, SessionReply, SpaceChanges};

/// A transaction that is prepared here, and holds its locks until it is finished.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prepared {
    /// This is the database's own name for it.
    pub name: String,
    pub id: String,
    pub decider: ReplicasetId,
}

/// Keeps a lock or a place in a queue until it is dropped.
pub type Permit = Box<dyn Send + Sync>;

#[async_trait]
pub trait Participant: Send + Sync {
    async fn step(&self, request: InSession, role: Role) -> Result<SessionReply>;

    /// Waits for the cluster transaction that writes, and keeps the next from starting.
    async fn exclude_writers(&self) -> Result<Permit>;

    async fn check_prepare(&self) -> Result<()>;

    /// Returns the prepared transactions, and what a committed migration has left to the catalog.
    async fn unfinished(&self) -> Result<(Vec<Prepared>, Option<SpaceChanges>)>;

    /// Says whether a transaction that is decided here has committed, once that is certain.
    async fn decision(&self, id: &str) -> Result<Option<bool>>;

    async fn finish(&self, prepared: &Prepared, commits: bool) -> Result<()>;

    /// Lets buckets move again, once the changes are in the setup and their tables under guard.
    async fn finish_migration(&self, changes: &SpaceChanges) -> Result<()>;
}
