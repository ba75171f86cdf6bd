//! The PostgreSQL engine, on real servers.

#![cfg(unix)]

mod guard;
mod log;
mod servers;
mod spool;
mod tables;

use std::sync::Arc;

use async_trait::async_trait;
use bucketry_conformance::Engines;
use bucketry_conformance::fixture::{Fixture, address, until};
use bucketry_core::space::SpaceDef;
use bucketry_core::{BucketId, Error, Result};
use bucketry_engine::Engine;
use bucketry_pg_client::{Connection, Database};
use bucketry_rpc::messages::{AdoptionStep, PlanAdoption};
use bucketry_tasks::Tasks;
use bucketry_testkit::postgres::Databases;

/// Opens each replicaset's engine on its own database.
struct PostgresEngines(Databases);

impl PostgresEngines {
    fn on(version: u32) -> Self {
        Self(Databases::on(version))
    }
}

#[async_trait]
impl Engines for PostgresEngines {
    async fn open(&self, replicaset: &str) -> Arc<dyn Engine> {
        let url = self.0.url(replicaset);
        bucketry_postgres::open(&url, replicaset, &address(replicaset)).await.unwrap()
    }
}

async fn connect(url: &str) -> Connection {
    Connection::open(&Database::parse(url).await.unwrap(), &Tasks::default()).await.unwrap()
}

/// A member, and an application's own connection to its database.
struct AppDatabase {
    member: Fixture,
    url: String,
    app: Connection,
}

impl AppDatabase {
    /// Replicaset 1 has buckets 1 and 2, and replicaset 2 none.
    async fn start(engines: &PostgresEngines, replicaset: u32) -> Self {
        let member = match replicaset {
            1 => Fixture::source(engines).await,
            _ => Fixture::start(engines, replicaset).await,
        };
        let url = engines.0.url(&format!("rs{replicaset}"));
        Self { member, app: connect(&url).await, url }
    }

    /// Runs statements, and returns the last row with `|` between its columns.
    async fn sql(&self, script: &str) -> String {
        let row = self.app.script(script).await.unwrap_or_else(|error| panic!("{script}: {error}"));
        Vec::from_iter(row.into_iter().map(Option::unwrap_or_default)).join("|")
    }

    /// The lowest int key of a bucket.
    async fn tenant_in(&self, bucket: BucketId) -> i64 {
        let sql = format!(
            "SELECT n FROM generate_series(1, 9999) n WHERE bucketry.bucket_id(n) = {bucket} LIMIT 1"
        );
        self.sql(&sql).await.parse().unwrap()
    }

    /// Readies a table that is sharded by `tenant`, and returns its space.
    async fn prepare(&self, table: &str) -> Result<SpaceDef> {
        let (tables, shard_key) = (self.member.leader.tables()?, vec!["tenant".into()]);
        let request =
            PlanAdoption { table: table.into(), shard_key, is_alone: true, ..Default::default() };
        let mut plan = tables.plan(&request).await?;
        if let Some(problem) = plan.problems.pop() {
            return Err(Error::blocked(problem.message));
        }
        let space = plan.spaces.remove(0);
        for step in [AdoptionStep::Prepare, AdoptionStep::Index] {
            tables.adopt(&step(space.clone()), bucketry_testkit::TIME_LIMIT).await?;
        }
        Ok(space)
    }

    /// Attaches a table that is sharded by `tenant`.
    async fn attach(&self, table: &str) -> Result<()> {
        let mut space = self.prepare(table).await?;
        let add = |config: &mut bucketry_core::config::Config| {
            space.id = config.next_space;
            config.next_space += 1;
            config.spaces.push(Arc::new(space));
        };
        self.member.reconfigure(add).await;
        self.await_guards().await;
        Ok(())
    }

    /// A guard waits only briefly for its table's lock, so a busy machine may need several tries.
    async fn await_guards(&self) {
        let spaces = Vec::from_iter(self.member.setup().config.spaces.iter().map(|space| space.id));
        let guard = async || self.member.leader.guard_tables(&spaces).await;
        until(async || !guard().await.is_err_and(|error| error.is_transient())).await;
    }

    /// Creates and attaches a table with a key of (tenant, id) and these further columns.
    async fn table(&self, name: &str, more: &str) {
        let create = format!(
            "CREATE TABLE {name} (
                bucket_id int, tenant bigint, id int, PRIMARY KEY (bucket_id, tenant, id), {more});
            ALTER TABLE {name} REPLICA IDENTITY FULL"
        );
        self.sql(&create).await;
        self.attach(name).await.unwrap();
    }
}

fn json(row: &[u8]) -> serde_json::Value {
    bucketry_core::value::decode(row).unwrap()
}

mod version_15 {
    bucketry_conformance::run_on!(super::PostgresEngines::on(15), #[bucketry_needs::needs(postgres_15)]);
}

mod version_17 {
    bucketry_conformance::run_on!(super::PostgresEngines::on(17), #[bucketry_needs::needs(postgres_17)]);
}
