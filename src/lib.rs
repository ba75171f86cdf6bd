//! Shards an application's data over replicasets, and moves it while the application runs.
//!
//! Rows live in virtual buckets. A [`Router`] sends each call to the replicaset that owns the
//! bucket, and a rebalancer moves buckets in transactions that callers, change readers and views
//! never notice.
//!
//! ```
//! # #[cfg(feature = "embedded")]
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use bucketry::{Cluster, FieldType, Procedure, Router, Space, SpaceName, Storage, Txn};
//! use serde::{Deserialize, Serialize};
//!
//! #[derive(Serialize, Deserialize)]
//! struct Account {
//!     id: u64,
//!     balance: i64,
//! }
//!
//! // Members and callers share these, so the compiler checks both sides.
//! const ACCOUNTS: SpaceName<u64, Account> = SpaceName::new("accounts");
//! const DEPOSIT: Procedure<(u64, i64), i64> = Procedure::new("deposit");
//!
//! # let dir = tempfile::tempdir()?;
//! let storage = Storage::builder("rs1")
//!     .dir(dir.path())
//!     .listen("127.0.0.1:0")
//!     .space(Space::memory(ACCOUNTS).key("id", FieldType::Int))
//!     .procedure(DEPOSIT, |tx: Txn, (id, amount)| async move {
//!         let account = tx.modify(ACCOUNTS, id, |account| account.balance += amount).await?;
//!         Ok(account.balance)
//!     })
//!     .start()
//!     .await?;
//! Cluster::init([("rs1", [storage.address()])]).await?;
//!
//! let router = Router::connect([storage.address()]).await?;
//! router.space(ACCOUNTS).insert(Account { id: 7, balance: 0 }).await?;
//! assert_eq!(router.call(&7, DEPOSIT, (7, 100)).await?, 100);
//! storage.shutdown().await?;
//! # Ok(())
//! # }
//! # #[cfg(not(feature = "embedded"))]
//! # fn main() {}
//! ```
//!
//! # Cargo features
//!
//! With none, the crate has the [`Router`], its [`Admin`] client and the [`Gateway`].
//!
//! | Feature | Adds |
//! |---|---|
//! | `feed` | `Feed`, `Views`, `LocalCopy` in memory, and `Backup` |
//! | `local-copy-disk` | `feed`, and `LocalCopyBuilder::dir`; `embedded` and `postgres` include it |
//! | `embedded` | `Storage` on its own log, memory and disk |
//! | `postgres` | `Storage` in front of PostgreSQL, and `Txn::sql` |
//! | `sql` | `Router::transaction`, and `Route` for other drivers; `postgres` includes it |
//! | `sqlx` | `sql`, and `Shards` for sqlx 0.9 |
//! | `postgres-gateway` | `PostgresGateway`, which any PostgreSQL driver can connect to |
//! | `http` | metrics, a health probe and a status page, as axum routes |
//! | `cli` (default) | all of these but `sqlx`, and the `bucketry` binary |

#![warn(missing_docs)]

#[cfg(feature = "http")]
pub mod http;
#[cfg(feature = "_storage")]
mod storage;

#[cfg(feature = "feed")]
pub use bucketry_backup::{Backup, Missing, RestoreBuilder, Restored};
pub use bucketry_core::access::Role;
pub use bucketry_core::alert::Alert;
pub use bucketry_core::config::BalanceBy;
pub use bucketry_core::hash::BucketHash;
pub use bucketry_core::journal::Position;
pub use bucketry_core::latency::{CallLatency, Latency};
pub use bucketry_core::record::BucketState;
pub use bucketry_core::replica::DiskUse;
pub use bucketry_core::rows::{Batch, Page, Select, Update};
pub use bucketry_core::space::{Engine, FieldType, ShardKey, Space};
pub use bucketry_core::typed::{Procedure, SpaceName};
pub use bucketry_core::value::Uuid;
pub use bucketry_core::{BucketId, Error, ErrorKind, Result, Value};
#[cfg(feature = "embedded")]
pub use bucketry_embedded::Durability;
#[cfg(feature = "feed")]
pub use bucketry_feed::{
    Change, ChangeKind, Cursor, Event, Feed, FeedBuilder, Sink, SinkStart, Stamp,
};
pub use bucketry_gateway::{Gateway, GatewayBuilder};
#[cfg(feature = "feed")]
pub use bucketry_local_copy::{LocalCopy, LocalCopyBuilder};
#[cfg(feature = "sql")]
pub use bucketry_pg_client::{FromSql, Row as SqlRow, Sql, ToSql};
#[cfg(feature = "postgres-gateway")]
pub use bucketry_pg_gateway::{PostgresGateway, PostgresGatewayBuilder};
pub use bucketry_router::{
    Admin, Adoption, AdoptionPlan, AdoptionProblem, AdoptionProgress, BucketInfo, BucketLoad,
    BucketRanges, Check, Cluster, ClusterBuilder, FeedStatus, IndexBuild, LogBuilder, LogOp,
    LogOpKind, LogReader, LogTransaction, MemberStatus, Migrations, MoveStatus, Plan, PlannedMove,
    PlannedTable, Problem, ProblemKind, Progress, ReadFrom, RebalancerOption, RebalancerStatus,
    Recovery, Repair, RepairKind, ReplicasetStatus, Router, RouterBuilder, SpaceHandle,
    SpaceSummary, Status, TableKind, ViewSummary, VshardCluster,
};
#[cfg(feature = "sql")]
pub use bucketry_router::{DatabaseServer, Location, PoolMap, Route, RunSql, SharedWrite};
pub use bucketry_rpc::messages::MemberLatency;
pub use bucketry_rpc::wire::{Credentials, Limits, Tls};
#[cfg(feature = "sqlx")]
pub use bucketry_sqlx::{AsSqlxError, Shards};
#[cfg(feature = "_storage")]
pub use bucketry_storage::{Abort, BucketEvent, BucketEventKind, Txn, TxnSpace};
#[cfg(feature = "feed")]
pub use bucketry_views::{Verification, View, ViewFunction, ViewLag, ViewState, ViewStatus, Views};
#[cfg(feature = "embedded")]
pub use storage::TestCluster;
#[cfg(feature = "_storage")]
pub use storage::{Storage, StorageBuilder};

/// The traits by which one method takes both a plain name and a [`SpaceName`] or a [`Procedure`].
///
/// Only generic code needs to name them.
#[doc = include_str!("typed.md")]
pub mod typed {
    pub use bucketry_core::typed::{
        ArgumentTuple, AsProcedure, AsSpace, Decodes, Encodes, PlainName, Untyped,
    };
}

/// Compiles the manual's snippets with the other doctests.
#[cfg(all(doctest, feature = "cli"))]
mod manual {
    #[doc = include_str!("../README.md")]
    mod readme {}
    #[doc = include_str!("../docs/adopt.md")]
    mod adopt {}
    #[doc = include_str!("../docs/backup.md")]
    mod backup {}
    #[doc = include_str!("../docs/clients.md")]
    mod clients {}
    #[doc = include_str!("../docs/cookbook.md")]
    mod cookbook {}
    #[doc = include_str!("../docs/data.md")]
    mod data {}
    #[doc = include_str!("../docs/databases.md")]
    mod databases {}
    #[cfg(feature = "sqlx")]
    #[doc = include_str!("../docs/drivers.md")]
    mod drivers {}
    #[doc = include_str!("../docs/events.md")]
    mod events {}
    #[doc = include_str!("../docs/feed.md")]
    mod feed {}
    #[doc = include_str!("../docs/local-copies.md")]
    mod local_copies {}
    #[doc = include_str!("../docs/postgres-gateway.md")]
    mod postgres_gateway {}
    #[doc = include_str!("../docs/postgres-sql.md")]
    mod postgres_sql {}
    #[doc = include_str!("../docs/router.md")]
    mod router {}
    #[doc = include_str!("../docs/security.md")]
    mod security {}
    #[doc = include_str!("../docs/select.md")]
    mod select {}
    #[doc = include_str!("../docs/sinks.md")]
    mod sinks {}
    #[doc = include_str!("../docs/views.md")]
    mod views {}
    #[doc = include_str!("../docs/vshard.md")]
    mod vshard {}
}
