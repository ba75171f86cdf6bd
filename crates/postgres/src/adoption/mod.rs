//! Adopts an application's database as it is, and copies it to a database that joins.
//!
//! The application keeps running, so no step holds a lock for more than a moment, and none changes
//! a key, a constraint or a value. What has been done shows in PostgreSQL's own catalog and in the
//! rows, so every step can be repeated, and an adoption that was cut short simply runs again.
//!
//! `sort` decides what each table is, `plan` finds what stands in the way, and `steps` carries the
//! plan out. `dump` and `shared` give a new database the schema and the shared tables, and `fill`
//! is that database's side. `migrated` applies the same rules to a migration.

mod dump;
pub mod fill;
pub mod migrated;
mod plan;
pub mod shared;
mod sort;
mod steps;
mod tenants;
mod warnings;

use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use bucketry_core::Result;
use bucketry_core::space::SpaceDef;
use bucketry_engine::Tables;
use bucketry_pg_client::Connection;
use bucketry_rpc::messages::{
    AdoptionStep, AppliedMigration, Backfill, DatabasePlan, PlanAdoption, SchemaNeeds, SharedTable,
};
use bytes::Bytes;
use futures::stream::BoxStream;
use tokio::sync::Mutex;

use self::steps::Steps;
use crate::database::{Primary, migrations};
use crate::rows::PgTable;
use crate::schema::{SchemaCache, index, locks};

/// What the leader does by itself waits this long for a lock.
const OWN_MAX_WAIT: Duration = Duration::from_secs(10);

pub struct PgTables {
    primary: Arc<Primary>,
    schema: Arc<SchemaCache>,
    /// The lock lets one step run at a time. It keeps the last step's connection, since a new
    /// connection would have to plan the catalog queries again.
    working: Mutex<Option<Connection>>,
    /// Leftovers were last removed at this revision of the setup.
    cleaned_at: AtomicI64,
}

impl PgTables {
    pub fn new(primary: Arc<Primary>, schema: Arc<SchemaCache>) -> Self {
        Self { primary, schema, working: Mutex::default(), cleaned_at: AtomicI64::new(0) }
    }

    /// Opens a connection outside the pools, since this work may take hours.
    async fn connect(&self) -> Result<Connection> {
        Connection::open(&self.primary.server, &self.primary.tasks).await
    }

    async fn steps(&self, kept: Option<Connection>, max_wait: Duration) -> Result<Steps> {
        let bucket_count = self.schema.setup.borrow().config.bucket_count;
        let connection = match kept {
            Some(kept) if kept.script("RESET ALL").await.is_ok() => kept,
            _ => self.connect().await?,
        };
        Ok(Steps { connection, bucket_count, max_wait })
    }

    /// Closes the connection that is kept between two steps.
    pub fn close_idle(&self) {
        self.working.try_lock().ok().and_then(|mut kept| kept.take());
    }

    /// Removes what dropped spaces have left on their tables, if that has yet to be done.
    pub async fn remove_leftovers(&self) -> Result<()> {
        if self.schema.latest.load().revision == self.cleaned_at.load(Relaxed) {
            return Ok(());
        }
        let _alone = self.working.lock().await;
        let schema = self.schema.latest.load_full();
        // A joining database gets Bucketry's columns and indexes before it gets the spaces, so they
        // would look like leftovers.
        if schema.setup.config.serving().any(|own| own.id == schema.setup.replicaset) {
            self.steps(None, OWN_MAX_WAIT).await?.remove_leftovers(&schema).await?;
            self.cleaned_at.store(schema.revision, Relaxed);
        }
        Ok(())
    }

    /// Builds the indexes that attached tables lack, as after DDL has outdated one.
    pub async fn build_missing_indexes(&self) -> Result<()> {
        let lacks_index = |table: &&Arc<PgTable>| {
            table.attached.as_ref().is_some_and(|attached| attached.missing_index.is_some())
        };
        if !self.schema.latest.load().sharded().any(|table| lacks_index(&table)) {
            return Ok(());
        }
        let _alone = self.working.lock().await;
        for table in
            Vec::from_iter(self.schema.reload(None).await?.sharded().filter(lacks_index).cloned())
        {
            index::build(&self.connect().await?, &table, OWN_MAX_WAIT).await?;
        }
        self.schema.reload(None).await.map(drop)
    }

    pub async fn match_indexes(&self, space: &SpaceDef) -> Result<()> {
        let table = self.schema.latest.load().table(space)?;
        index::match_space(self.connect().await?, &table).await
    }
}

#[async_trait]
impl Tables for PgTables {
    async fn plan(&self, request: &PlanAdoption) -> Result<DatabasePlan> {
        plan::make(&self.connect().await?, &*self.schema.reload(None).await?, request, None).await
    }

    async fn adopt(&self, step: &AdoptionStep, max_wait: Duration) -> Result<Option<Backfill>> {
        let mut kept = self.working.lock().await;
        let (steps, mut next) = (self.steps(kept.take(), max_wait).await?, None);
        match step {
            AdoptionStep::Share { table, is_shared } => {
                steps.share(table, *is_shared, &self.schema.latest.load_full()).await?
            }
            AdoptionStep::Skip(tables) => steps.skip(tables).await?,
            AdoptionStep::Prepare(space) => steps.prepare(space).await?,
            AdoptionStep::Backfill(space, from) => next = steps.backfill(space, *from).await?,
            AdoptionStep::Index(space) => steps.index(space).await?,
            AdoptionStep::Check(spaces) => steps.check(spaces).await?,
            AdoptionStep::Verify => steps.verify(&*self.schema.reload(None).await?).await?,
        }
        *kept = Some(steps.connection);
        Ok(next)
    }

    async fn schema_needs(&self) -> Result<SchemaNeeds> {
        let is_adopted = self.schema.setup.borrow().config.tenants().is_some();
        dump::needs(&self.connect().await?, is_adopted).await
    }

    async fn dump_schema(&self) -> Result<String> {
        let schema = self.schema.reload(None).await?;
        schema.check_movable()?;
        dump::script(&self.connect().await?, &self.primary.server, &schema.oids).await
    }

    async fn shared_tables(&self, max_wait: Duration) -> Result<Vec<SharedTable>> {
        let connection = self.connect().await?;
        // With several databases serving, this wait was made when the second one joined.
        if self.schema.setup.borrow().config.serving().count() == 1 {
            locks::await_transactions(&connection, max_wait).await?;
        }
        shared::list(&connection).await
    }

    async fn migrations(&self) -> Result<Vec<AppliedMigration>> {
        migrations::list(&self.connect().await?).await
    }

    async fn read_shared(&self, table: &str) -> Result<BoxStream<'static, Result<Bytes>>> {
        shared::read(self.connect().await?, table).await
    }
}
