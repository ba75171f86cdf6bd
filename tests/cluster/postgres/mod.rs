//! Whole clusters on real PostgreSQL servers.

mod growth;
mod promotion;
mod row_security;
mod scenarios;
mod sql;

use bucketry_needs::needs;
use bucketry_testkit::postgres::Databases;
use bucketry_testkit::{Lab, LabBuilder};

/// For the table `accounts`, as `attach` wants it.
const ACCOUNTS: &str = "
    CREATE TABLE accounts (bucket_id int, id bigint, balance bigint NOT NULL DEFAULT 0, PRIMARY KEY (bucket_id, id));
    ALTER TABLE accounts REPLICA IDENTITY FULL";

fn lab_on(databases: &Databases) -> LabBuilder {
    let databases = databases.clone();
    Lab::builder()
        .each_by_name(move |member, replicaset, _| member.postgres(databases.url(replicaset)))
}

/// Starts `rs1` and `rs2`, with `accounts` attached.
async fn with_accounts(databases: &Databases, plan: LabBuilder) -> Lab {
    let lab = plan.start().await;
    for replicaset in ["rs1", "rs2"] {
        databases.psql(replicaset, ACCOUNTS);
    }
    lab.admin().attach_table("accounts", ["id"]).await.unwrap();
    lab
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn a_member_restarts_without_its_secret_or_tls_only_when_told_to() {
    let databases = Databases::on(15);
    let lab = lab_on(&databases).empty();
    crate::access::a_restart_is_less_safe_only_by_name(|| lab.member_builder("rs1", 0)).await;
}
