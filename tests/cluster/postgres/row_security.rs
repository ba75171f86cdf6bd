//! The application's own SQL keeps its row security policies.

use bucketry::{Abort, Sql, Txn};
use bucketry_needs::needs;

use super::{Databases, lab_on, with_accounts};

const POLICY: &str = "
    GRANT SELECT ON accounts TO pg_monitor;
    ALTER TABLE accounts ENABLE ROW LEVEL SECURITY;
    CREATE POLICY solvent ON accounts USING (balance > 0)";

async fn count_under_policy(sql: Sql) -> bucketry::Result<i64> {
    sql.execute("SET LOCAL ROLE pg_monitor", &[]).await?;
    Ok(sql.query_one("SELECT count(*) FROM accounts", &[]).await?.get(0))
}

async fn count(tx: Txn, (again,): (bool,)) -> Result<i64, Abort> {
    let visible = count_under_policy(tx.sql()?).await?;
    Ok(if again { tx.count("accounts").await? as i64 } else { visible })
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn a_policy_filters_the_application_s_sql_and_never_a_space() {
    let databases = Databases::on(15);
    let plan = lab_on(&databases).each(|member| member.procedure("count_solvent", count));
    let lab = with_accounts(&databases, plan).await;
    let ids = Vec::from_iter(lab.ids_in(1).take(2));
    let rows =
        format!("INSERT INTO accounts (id, balance) VALUES ({}, 0), ({}, 5)", ids[0], ids[1]);
    databases.psql("rs1", &format!("{rows}; {POLICY}"));

    let router = lab.router().with_postgres("user=postgres").await.unwrap();
    assert_eq!(router.transaction(&ids[0], count_under_policy).await.unwrap(), 1);
    assert_eq!(router.call_rw::<i64>(1, "count_solvent", (false,)).await.unwrap(), 1);
    let refusal = router.call_rw::<i64>(1, "count_solvent", (true,)).await.unwrap_err();
    assert!(refusal.to_string().contains("row-level security"), "{refusal}");
}
