//! Whole clusters on real PostgreSQL servers.

mod growth;
mod promotion;
mod row_security;
mod scenarios;
mod sql;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bucketry_testkit::postgres::Server;
use bucketry_testkit::{Lab, LabBuilder};

/// For the table `accounts`, as `attach` wants it.
const ACCOUNTS: &str = "
    CREATE TABLE accounts (bucket_id int, id bigint, balance bigint NOT NULL DEFAULT 0, PRIMARY KEY (bucket_id, id));
    ALTER TABLE accounts REPLICA IDENTITY FULL";

/// Each replicaset's database. One that was not [placed](Self::place) is made on the shared server.
#[derive(Clone)]
struct Databases {
    server: &'static Server,
    urls: Arc<Mutex<BTreeMap<String, String>>>,
}

impl Databases {
    fn on(version: u32) -> Option<Self> {
        Some(Self { server: Server::shared(version)?, urls: Arc::default() })
    }

    fn place(&self, replicaset: &str, url: String) {
        self.urls.lock().unwrap().insert(replicaset.into(), url);
    }

    fn url(&self, replicaset: &str) -> String {
        let mut urls = self.urls.lock().unwrap();
        urls.entry(replicaset.into()).or_insert_with(|| self.server.new_database()).clone()
    }

    fn plan(&self) -> LabBuilder {
        let databases = self.clone();
        Lab::builder()
            .each_by_name(move |member, replicaset, _| member.postgres(databases.url(replicaset)))
    }

    fn psql(&self, replicaset: &str, sql: &str) -> String {
        tokio::task::block_in_place(|| self.server.psql(&self.url(replicaset), sql))
    }

    /// Starts `rs1` and `rs2`, with `accounts` attached.
    async fn with_accounts(&self, plan: LabBuilder) -> Lab {
        let lab = plan.start().await;
        for replicaset in ["rs1", "rs2"] {
            self.psql(replicaset, ACCOUNTS);
        }
        lab.admin().attach_table("accounts", ["id"]).await.unwrap();
        lab
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_restarts_without_its_secret_or_tls_only_when_told_to() {
    let Some(databases) = Databases::on(15) else { return };
    let lab = databases.plan().empty();
    crate::access::a_restart_is_less_safe_only_by_name(|| lab.member_builder("rs1", 0)).await;
}
