//! The PostgreSQL engine, on real servers.

#![cfg(unix)]

mod guard;
mod log;
mod servers;
mod tables;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use bucketry_conformance::Lab;
use bucketry_conformance::fixture::{Member, address, soon};
use bucketry_core::{BucketId, Result};
use bucketry_engine::Engine;
use bucketry_pg_client::{Connection, Database};
use bucketry_tasks::Tasks;
use bucketry_testkit::postgres::Server;
use parking_lot::Mutex;

/// A database for each replicaset.
struct Databases {
    server: &'static Server,
    urls: Mutex<BTreeMap<String, String>>,
}

impl Databases {
    fn on(version: u32) -> Option<Self> {
        Some(Self { server: Server::shared(version)?, urls: Mutex::default() })
    }

    fn url(&self, replicaset: &str) -> String {
        self.urls
            .lock()
            .entry(replicaset.into())
            .or_insert_with(|| self.server.new_database())
            .clone()
    }
}

#[async_trait]
impl Lab for Databases {
    async fn open(&self, replicaset: &str) -> Arc<dyn Engine> {
        let url = self.url(replicaset);
        bucketry_postgres::open(&url, replicaset, &address(replicaset)).await.unwrap()
    }
}

async fn connect(url: &str) -> Connection {
    Connection::open(&Database::parse(url).await.unwrap(), &Tasks::default()).await.unwrap()
}

async fn until(mut holds: impl AsyncFnMut() -> bool) {
    soon(async {
        while !holds().await {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
    })
    .await;
}

/// A member, and an application's own connection to its database.
struct Site {
    member: Member,
    url: String,
    app: Connection,
}

impl Site {
    /// Replicaset 1 has buckets 1 and 2, and replicaset 2 none.
    async fn start(lab: &Databases, replicaset: u32) -> Self {
        let member = match replicaset {
            1 => Member::source(lab).await,
            _ => Member::start(lab, replicaset).await,
        };
        let url = lab.url(&format!("rs{replicaset}"));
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

    /// Attaches a table that is sharded by `tenant`.
    async fn attach(&self, table: &str) -> Result<()> {
        let mut space = self.member.leader.describe_table(table, &["tenant".into()]).await?;
        let add = |config: &mut bucketry_core::config::Config| {
            space.id = config.next_space;
            config.next_space += 1;
            config.spaces.push(Arc::new(space));
        };
        self.member.reconfigure(add).await;
        Ok(())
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
    async fn lab() -> Option<super::Databases> {
        super::Databases::on(15)
    }

    bucketry_conformance::run_on!(lab);
}

mod version_17 {
    async fn lab() -> Option<super::Databases> {
        super::Databases::on(17)
    }

    bucketry_conformance::run_on!(lab);
}
