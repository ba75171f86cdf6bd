//! The requests of a cluster transaction, which commits on all PostgreSQL databases or on none.
//!
//! Its caller opens a session on each replicaset's leader. A session is a connection to the
//! database, and ends when the caller has been silent for [`SESSION_LEASE`].

use std::collections::BTreeMap;
use std::time::Duration;

use bucketry_core::access::Role;
use bucketry_core::space::SpaceDef;
use bucketry_core::{ReplicasetId, SpaceId};
use serde::{Deserialize, Serialize};

use super::PlanAdoption;
use crate::rpc;

pub const SESSION_LEASE: Duration = Duration::from_secs(5);

/// To a leader: the next step of a session.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InSession {
    pub session: String,
    pub step: SessionStep,
    /// How long the step may wait for each lock, or for moves.
    pub wait_ms: u64,
}
rpc!(InSession => SessionReply, "in_session", Read, false);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SessionStep {
    /// Alerts call the session by this purpose, such as `the migration 7_plans.sql`.
    Open(String),
    Renew,
    /// Rolls back. It succeeds only if the session has kept its locks until now.
    Close,
    /// Begins a transaction under the cluster lock, if these are the cluster's replicasets.
    Lock(LockMode, Vec<ReplicasetId>),
    /// Keeps new moves from leaving this database.
    StopMoves,
    /// Waits until the moves under way have ended and are cleaned up.
    AwaitMoves,
    /// Keeps moves from arriving too, and replies with the number of buckets that are here.
    HoldBuckets,
    /// Replies with the checksums of the shared tables.
    Checksums,
    /// Takes a page of the changes that a shared write has made on its own database.
    Receive(String),
    /// Applies all those changes.
    Apply,
    /// Prepares the transaction `id`, whose outcome the database of `decider` decides.
    Prepare {
        id: String,
        decider: ReplicasetId,
    },
    /// Replies with the text's statements. No transaction may be open.
    Split(String),
    /// Runs statements, and replies with the first column of their last row.
    Script(String),
    /// Starts one statement, and replies with its first page.
    Query(String),
    /// Replies with the statement's next page.
    Fetch,
    Migrate(Box<MigrationStep>),
}

impl From<MigrationStep> for SessionStep {
    fn from(step: MigrationStep) -> Self {
        Self::Migrate(step.into())
    }
}

impl SessionStep {
    /// SQL runs with the rights of the members' database role, so only an admin may send it.
    pub fn role(&self) -> Role {
        use SessionStep::*;
        match self {
            Open(_) | Renew | Close | Lock(LockMode::Read, _) => Role::Read,
            StopMoves | AwaitMoves | HoldBuckets | Checksums => Role::Read,
            Lock(LockMode::Write, _) | Receive(_) | Apply | Prepare { .. } => Role::Write,
            Lock(LockMode::Migrate, _) | Split(_) | Script(_) | Query(_) | Fetch | Migrate(_) => {
                Role::Admin
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LockMode {
    /// Waits for writes and migrations, but not for other reads.
    Read,
    Write,
    /// Also waits for the reports that are still reading their snapshots.
    Migrate,
}

/// What a migration may write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MigrationScope {
    /// The schema and the rows of sharded tables, on every database.
    #[default]
    All,
    /// The rows of shared tables.
    Shared,
    /// Skipped tables, on the first database.
    First,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MigrationStep {
    /// Replies with the migrations that this database has.
    List,
    /// Notes the tables as they are, and enters the scope. A decider is given the transaction's id.
    Begin(MigrationScope, Option<String>),
    /// Gives this database's stride to those of these new sequences that exist by now.
    Divide(Vec<String>),
    /// Leaves the scope, and sorts new tables by an adoption's rules, with the flags of this request.
    Finish(PlanAdoption),
    Record(AppliedMigration),
    /// Runs and records a statement that cannot be in a transaction. No transaction may be open.
    RunAlone(String, AppliedMigration, MigrationScope, PlanAdoption),
}

/// A row of a database's record of migrations.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AppliedMigration {
    pub version: i64,
    /// 0 is the whole file. A file that runs statement by statement numbers those from 1.
    pub statement: i32,
    pub name: String,
    pub checksum: String,
}

/// What a migration has made of one database.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MigratedDatabase {
    pub changes: SpaceChanges,
    /// These are the columns of each table that it has altered.
    pub shapes: BTreeMap<String, String>,
    /// These are the checksums of the shared ones, by their quoted names.
    pub checksums: BTreeMap<String, String>,
    /// It has read or written a row of a sharded table.
    pub has_used_tenants: bool,
    /// These new sequences have numbered sharded rows without a stride.
    pub undivided: Vec<String>,
}

/// What the catalog must do about a migration. The databases keep it until that is done.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SpaceChanges {
    pub number: u64,
    pub dropped: Vec<SpaceId>,
    /// New spaces have the id 0, and the others replace theirs.
    pub spaces: Vec<SpaceDef>,
}

impl SpaceChanges {
    pub fn is_empty(&self) -> bool {
        self.dropped.is_empty() && self.spaces.is_empty()
    }

    pub fn adds(&self, space: &SpaceDef) -> bool {
        self.spaces.iter().any(|new| new.id == 0 && new.table == space.table)
    }
}

/// Some rows of a statement's result, as text.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SqlPage {
    /// Each has its name and its type's oid.
    pub columns: Vec<(String, u32)>,
    pub rows: Vec<Vec<Option<String>>>,
    /// The last page says how many rows the statement has returned or changed.
    pub count: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SessionReply {
    Done,
    Buckets(u32),
    Checksums(BTreeMap<String, String>),
    Statements(Vec<String>),
    Value(Option<String>),
    Page(SqlPage),
    Migrations(Vec<AppliedMigration>),
    Migrated(MigratedDatabase),
}

/// To the decider's leader: whether the transaction has committed, or `None` while it is open. One
/// that has not begun there never will.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetDecision {
    pub id: String,
}
rpc!(GetDecision => Option<bool>, "get_decision", Write, true);

/// To a leader: ends its database's prepared transactions as their deciders say, and follows up a
/// migration. `Busy` says what is left.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settle {}
rpc!(Settle => (), "settle", Write, true);

/// To a leader: fails, and names the setting, unless its server can prepare transactions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CheckPrepare {}
rpc!(CheckPrepare => (), "check_prepare", Read, true);
