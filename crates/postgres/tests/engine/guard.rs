//! Writers that do not go through Bucketry.

use std::time::Duration;

use bucketry_conformance::fixture::{until, *};
use bucketry_core::ErrorKind;
use bucketry_core::record::{BucketState, Record};
use bucketry_needs::needs;
use tokio::time::Instant;

use super::{AppDatabase, PostgresEngines, connect};

async fn database() -> (AppDatabase, i64) {
    let database = AppDatabase::start(&PostgresEngines::on(15), 1).await;
    database.table("items", "n int").await;
    let tenant = database.tenant_in(1).await;
    database
        .sql(&format!(
            "INSERT INTO items (tenant, id, n) VALUES ({tenant}, 1, 0), ({tenant}, 2, 0)"
        ))
        .await;
    (database, tenant)
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn plain_sql_writes_only_to_buckets_that_are_here() {
    let (database, own) = database().await;
    let foreign = database.tenant_in(3).await;
    database.sql("CREATE ROLE guarded; GRANT ALL ON items TO guarded; SET ROLE guarded").await;
    let refused = async |sql: &str, why: &str| {
        let error = database.app.script(sql).await.unwrap_err().to_string();
        assert!(error.contains(why), "{sql}: {error}");
    };
    database
        .sql(&format!("SELECT bucketry.guard(1); INSERT INTO items VALUES (1, {own}, 3)"))
        .await;
    refused(
        &format!("INSERT INTO items VALUES (3, {foreign}, 1)"),
        "bucket 3 is not on this server",
    )
    .await;
    refused(&format!("INSERT INTO items VALUES (1, {foreign}, 1)"), "belongs to bucket 3").await;
    refused(&format!("UPDATE items SET tenant = {foreign}"), "belongs to bucket 3").await;
    refused("TRUNCATE items", "cannot truncate").await;
    refused("SELECT enrolment FROM bucketry._member", "permission denied").await;
    database.member.change(1, Record::new(BucketState::Sent, 2, 2)).await;
    for sql in ["UPDATE items SET n = 1", "DELETE FROM items", "SELECT bucketry.guard(1)"] {
        refused(sql, "bucket 1 is not on this server").await;
    }
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn an_old_snapshot_cannot_write_unseen_by_a_move() {
    let (database, _) = database().await;
    for (generation, level) in [(2, "REPEATABLE READ"), (4, "SERIALIZABLE")] {
        database.sql(&format!("BEGIN ISOLATION LEVEL {level}; SELECT count(*) FROM items")).await;
        // The pin locks the record less strongly, and must not hide the change that follows it.
        let old = database.member.engine.record(1).unwrap();
        database.member.change(1, Record { pinned: true, ..old }).await;
        database.member.change(1, Record::new(BucketState::Sending, generation, 2)).await;
        let refusal = database.app.script("UPDATE items SET n = 1").await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Busy, "{refusal}");
        database.sql("ROLLBACK").await;
        database.member.change(1, active(generation)).await;
    }
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn a_long_transaction_is_named_and_holds_up_only_the_hand_over() {
    let (database, _) = database().await;
    let mut outgoing = database.member.start_sending(1).await;
    let long = connect(&database.url).await;
    let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ; UPDATE items SET n = 7 WHERE id = 2; SELECT pg_backend_pid()";
    let name = format!("process {}", long.script(begin).await.unwrap()[0].clone().unwrap());
    let late = outgoing.freeze(Instant::now()).await.unwrap_err();
    assert!(late.kind() == ErrorKind::Timeout && late.to_string().contains(&name), "{late}");
    database.member.change(1, active(2)).await;

    let application = async {
        until(async || database.member.engine.alerts().iter().any(|a| a.cause.contains(&name)))
            .await;
        database.sql("SET lock_timeout = 1; UPDATE items SET n = 1 WHERE id = 1").await;
        long.script("COMMIT").await.unwrap();
    };
    tokio::join!(database.member.change(1, Record::new(BucketState::Sending, 3, 2)), application);
    assert_eq!(database.member.engine.alerts(), []);
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn a_writer_waits_out_a_freeze_and_then_meets_its_outcome() {
    let (database, _) = database().await;
    let watcher = connect(&database.url).await;
    for (generation, end) in [(2, BucketState::Active), (3, BucketState::Sent)] {
        let sending = Record::new(BucketState::Sending, generation, 2);
        database.member.change(1, sending).await;
        let mut outgoing = database.member.leader.outgoing(1, sending).await.unwrap();
        outgoing.freeze(Instant::now() + Duration::from_secs(60)).await.unwrap();
        let thaw = async {
            let waits = "SELECT count(*) = 1 FROM pg_stat_activity
                WHERE wait_event = 'PgSleep' AND datname = current_database()";
            until(async || watcher.value(waits, &[]).await.unwrap()).await;
            database.member.change(1, sending.becoming(end)).await;
        };
        let (written, ()) = tokio::join!(database.app.script("UPDATE items SET n = n + 1"), thaw);
        assert_eq!(written.is_ok(), end == BucketState::Active, "{written:?}");
    }
    assert_eq!(database.sql("SELECT sum(n) FROM items").await, "2");
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn sql_shares_its_transactions_fate() {
    let (database, _) = database().await;
    let txn = database.member.begin(1, WRITE).await;
    let sql = txn.sql().unwrap();
    sql.execute("UPDATE items SET n = 5", &[]).await.unwrap();
    let swallowed = sql.execute("SELECT 1 / 0", &[]).await.unwrap_err();
    assert_eq!(txn.commit().await.unwrap_err().to_string(), swallowed.to_string());
    assert!(
        sql.execute("UPDATE items SET n = 6", &[])
            .await
            .unwrap_err()
            .to_string()
            .contains("is over")
    );

    let txn = database.member.begin(1, WRITE).await;
    database.sql("UPDATE items SET n = n + 1").await;
    txn.sql().unwrap().execute("UPDATE items SET n = 9", &[]).await.unwrap_err();
    assert_eq!(txn.rollback().await.unwrap_err().kind(), ErrorKind::Busy);

    let event = database.member.begin(1, MOVE).await;
    let hidden = event.sql().unwrap().execute("DELETE FROM items", &[]).await.unwrap_err();
    assert!(hidden.to_string().contains("feeds would miss it"), "{hidden}");
    assert_eq!(database.sql("SELECT sum(n) FROM items").await, "2");
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn a_lock_that_is_granted_as_its_wait_times_out_holds_no_writer_up() {
    let engines = PostgresEngines::on(15);
    let database = AppDatabase::start(&engines, 1).await;
    database.sql(
        "CREATE SEQUENCE tries;
        CREATE OR REPLACE FUNCTION bucketry._exclude(wanted integer, wait_ms integer, session boolean)
        RETURNS boolean LANGUAGE sql
        AS 'SELECT pg_advisory_lock(1651862388, wanted); SELECT nextval(''tries'') > 1'",
    )
    .await;
    let snapshot = database.member.begin(1, bucketry_engine::Access::Snapshot).await;
    snapshot.commit().await.unwrap();
    soon(database.member.put(1, "first", 1, 1)).await;
}
