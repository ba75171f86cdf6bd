//! An application's own SQL, in procedures and straight from a router.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bucketry::{Abort, Error, ErrorKind, Router, Txn};
use bucketry_needs::needs;
use bucketry_testkit::{Lab, Sink};
use futures::future::join_all;
use serde_json::{Value, json};

use super::{ACCOUNTS, Databases, lab_on, with_accounts};

pub const DEPOSIT: &str = "INSERT INTO accounts (id, balance) VALUES ($1, 1)
    ON CONFLICT (bucket_id, id) DO UPDATE SET balance = accounts.balance + 1";

/// Through SQL and then through the space, which sees it.
async fn deposit(tx: Txn, (id,): (i64,)) -> Result<Value, Abort> {
    tx.sql()?.execute(DEPOSIT, &[&id]).await?;
    tx.get("accounts", id).await?.ok_or_else(|| Abort::new("the row is missing"))
}

pub async fn deposit_directly(router: &Router, id: i64) -> bucketry::Result<u64> {
    router.transaction(&id, |sql| async move { sql.execute(DEPOSIT, &[&id]).await }).await
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn sql_by_either_way_follows_its_bucket_and_reaches_the_feed() {
    let databases = Databases::on(15);
    let lab = with_accounts(
        &databases,
        lab_on(&databases).buckets(2).each(|m| m.procedure("deposit", deposit)),
    )
    .await;
    let router = lab.router().with_postgres("user=postgres").await.unwrap();
    let (id, done) = (lab.ids_in(1).next().unwrap() as i64, AtomicBool::new(false));
    let consumer = Sink::default().follow(&router, 50).await;
    let writers = join_all([true, true, false].map(async |directly| {
        let mut deposits = 0;
        while deposits < 10 || !done.load(Relaxed) {
            match directly {
                true => drop(deposit_directly(&router, id).await.unwrap()),
                false => drop(router.call_rw::<Value>(1, "deposit", (id,)).await.unwrap()),
            }
            deposits += 1;
        }
        deposits
    }));
    let moves = async {
        for target in ["rs2", "rs1", "rs2", "rs1", "rs2"] {
            lab.admin().move_bucket(1, target).await.unwrap();
        }
        done.store(true, Relaxed);
    };
    let total: i64 = tokio::join!(writers, moves).0.into_iter().sum();
    let row = router.space("accounts").get::<Value>(id).await.unwrap();
    assert_eq!(row, Some(json!({"id": id, "balance": total})));
    consumer.finish().await;

    let undone = router.transaction(&id, |sql| async move {
        sql.execute("DELETE FROM accounts", &[]).await?;
        Err::<(), _>(Abort::new("changed my mind"))
    });
    assert_eq!(undone.await.unwrap_err().to_string(), "changed my mind");
    assert_eq!(router.space("accounts").count().await.unwrap(), 1);
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn a_routed_transaction_writes_its_own_bucket_only_wherever_the_other_is() {
    let databases = Databases::on(15);
    let plan = lab_on(&databases).each(|member| member.procedure("deposit", deposit));
    let lab = with_accounts(&databases, plan).await;
    let router = lab.router().with_postgres("user=postgres").await.unwrap();
    let [own, near, far] = [1, 2, 30].map(|bucket| lab.ids_in(bucket).next().unwrap() as i64);
    deposit_directly(&router, near).await.unwrap();
    for (statement, other) in [
        (DEPOSIT, near),
        (DEPOSIT, far),
        ("DELETE FROM accounts WHERE id = $1", near),
        ("SELECT bucketry.guard(bucketry.bucket_id($1::bigint))", near),
        ("SELECT bucketry.guard_all(), $1::bigint", near),
    ] {
        let write = |sql: bucketry::Sql| async move { sql.execute(statement, &[&other]).await };
        let refusal = router.transaction(&own, write).await.unwrap_err();
        assert_eq!(refusal.sql_state(), Some("BK002"), "{statement}: {refusal}");
    }
    let refusal = router.call_rw::<Value>(1, "deposit", (near,)).await.unwrap_err();
    assert!(refusal.to_string().contains("cannot write bucket 2"), "{refusal}");
    assert_eq!(databases.psql("rs1", "SELECT sum(balance) FROM accounts"), "1");
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn status_names_the_transaction_that_a_move_waits_for() {
    let databases = Databases::on(15);
    let lab = with_accounts(&databases, lab_on(&databases)).await;
    let router = lab.router().with_postgres("user=postgres application_name=report").await.unwrap();
    let ids = Vec::from_iter(lab.ids_in(1).take(2).map(|id| id as i64));
    let (lab, router, ids, begun) = (&lab, &router, &ids, &tokio::sync::Notify::new());
    let long = router.transaction(&ids[0], |sql| async move {
        sql.execute(DEPOSIT, &[&ids[0]]).await?;
        begun.notify_one();
        lab.await_alert("postgres_long_transaction", "'report'").await;
        deposit_directly(router, ids[1]).await?;
        Ok::<_, Error>(())
    });
    let moved = async {
        begun.notified().await;
        lab.admin().move_bucket(1, "rs2").await
    };
    tokio::try_join!(long, moved).unwrap();
    assert_eq!(databases.psql("rs2", "SELECT sum(balance) FROM accounts"), "2");
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn a_table_is_attached_only_if_every_replicaset_has_it() {
    let databases = Databases::on(15);
    let lab = lab_on(&databases).start().await;
    databases.psql("rs1", ACCOUNTS);
    let refusal = lab.admin().attach_table("accounts", ["id"]).await.unwrap_err();
    assert!(
        refusal.kind() == ErrorKind::SchemaMismatch && refusal.to_string().contains("rs2"),
        "{refusal}"
    );
    assert_eq!(lab.admin().spaces().await.unwrap().len(), 2);

    databases.psql("rs2", &format!("{ACCOUNTS}; ALTER TABLE accounts ADD extra int"));
    lab.admin().attach_table("accounts", ["id"]).await.unwrap();
    let refusal = lab.admin().move_bucket(1, "rs2").await.unwrap_err();
    assert!(refusal.to_string().contains("extra integer"), "{refusal}");
    assert_eq!(lab.admin().bucket_info(1).await.unwrap().generation, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn sql_on_the_embedded_engine_or_without_a_login_is_refused() {
    let lab = Lab::builder().each(|member| member.procedure("deposit", deposit)).start().await;
    let with_login = lab.router().with_postgres("user=postgres").await.unwrap();
    for (refusal, why) in [
        (deposit_directly(lab.router(), 1).await.unwrap_err(), "with_postgres"),
        (deposit_directly(&with_login, 1).await.unwrap_err(), "does not run on PostgreSQL"),
        (
            lab.router().call_rw::<()>(1, "deposit", (1,)).await.unwrap_err(),
            "does not run on PostgreSQL",
        ),
    ] {
        assert!(
            refusal.kind() == ErrorKind::InvalidInput && refusal.to_string().contains(why),
            "{refusal}"
        );
    }
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn attaching_a_table_again_in_another_way_says_how_it_is_attached() {
    let databases = Databases::on(15);
    let lab = with_accounts(&databases, lab_on(&databases)).await;
    let admin = lab.admin();
    admin.attach_table("accounts", ["id"]).await.unwrap();
    for (table, key, how) in
        [("accounts", "balance", "by (id)"), ("public.accounts", "id", "as \"accounts\"")]
    {
        let refusal = admin.attach_table(table, [key]).await.unwrap_err().to_string();
        assert!(refusal.contains(&format!("attached already, {how}")), "{refusal}");
    }
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn another_clusters_database_at_a_known_address_takes_no_write() {
    let databases = Databases::on(15);
    let lab = with_accounts(&databases, lab_on(&databases)).await;
    let router = lab.router().with_postgres("user=postgres").await.unwrap();
    let id = lab.ids_in(30).next().unwrap() as i64;
    deposit_directly(&router, id).await.unwrap();

    let disown = "UPDATE bucketry._member SET enrolment = overlay(enrolment PLACING 'x' FROM 12)";
    databases.psql("rs2", disown);
    let hasty = router.with_timeout(std::time::Duration::from_secs(1));
    assert!(deposit_directly(&hasty, id).await.is_err());
    lab.alert_with("belongs to another cluster").await;
    assert!(hasty.space("accounts").delete(id).await.is_err());
    assert_eq!(databases.psql("rs2", "SELECT sum(balance) FROM accounts"), "1");
}

/// Gives the row that it has written, and the time zone in which its own SQL goes on.
async fn log_in_tokyo(tx: Txn, (id,): (i64,)) -> Result<(Option<Value>, String), Abort> {
    let sql = tx.sql()?;
    sql.execute("SET LOCAL TimeZone = 'Asia/Tokyo'", &[]).await?;
    sql.execute("SET LOCAL array_nulls = off", &[]).await?;
    tx.replace("visits", json!({"id": id, "at": "2024-02-03 04:05", "tags": [null]})).await?;
    let row = tx.get("visits", id).await?;
    Ok((row, sql.query_one("SHOW TimeZone", &[]).await?.get(0)))
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn a_procedures_settings_hold_for_its_own_sql_alone() {
    let databases = Databases::on(15);
    let plan = lab_on(&databases).buckets(2).each(|m| m.procedure("log", log_in_tokyo));
    let lab = plan.start().await;
    let visits = "CREATE TABLE visits (bucket_id int, id bigint, at timestamptz, tags text[], PRIMARY KEY (bucket_id, id));
        ALTER TABLE visits REPLICA IDENTITY FULL";
    for replicaset in ["rs1", "rs2"] {
        databases.psql(replicaset, visits);
    }
    lab.admin().attach_table("visits", ["id"]).await.unwrap();
    let id = lab.ids_in(1).next().unwrap();
    let seen: Value = lab.router().call_rw(1, "log", (id,)).await.unwrap();
    let row = json!({"id": id, "at": "2024-02-03 04:05:00+00", "tags": [null]});
    assert_eq!(seen, json!([row, "Asia/Tokyo"]));
}
