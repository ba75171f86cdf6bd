//! The log over plain SQL, changes of schema, and the slot's life.

use std::sync::Arc;
use std::time::Duration;

use bucketry_conformance::fixture::{until, *};
use bucketry_core::config::{PROVEN_IDENTITY, Setup};
use bucketry_core::journal::{Origin, Position};
use bucketry_core::{ErrorKind, value};
use bucketry_needs::needs;
use serde_json::json;

use super::{AppDatabase, PostgresEngines, connect, json};

const OWN_SLOT: &str = "FROM pg_replication_slots WHERE database = current_database()";

async fn is_gap(database: &AppDatabase, after: Position) -> bool {
    let page = database.member.page(Some(after), 1, Duration::ZERO).await;
    page.is_err_and(|error| error.kind() == ErrorKind::Gap)
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn plain_sql_is_logged_by_bucket_and_by_the_schema_of_its_time() {
    let engines = PostgresEngines::on(15);
    let database = AppDatabase::start(&engines, 1).await;
    database.table("items", "old int, big text").await;
    database.member.reconfigure(|config| config.format = 2).await;
    database.member.change(2, active(5)).await;
    let (one, two, start) =
        (database.tenant_in(1).await, database.tenant_in(2).await, database.member.log_end().await);
    // Nothing is decoded until the columns have changed twice.
    database.member.engine.shutdown().await.unwrap();
    database.sql("ALTER TABLE items ALTER big SET STORAGE EXTERNAL").await;
    let insert = format!(
        "INSERT INTO items VALUES (1, {one}, 1, 7, repeat('x', 9000)), (2, {two}, 1, 7, ''), (1, {one}, 2, 7, '')"
    );
    database.sql(&insert).await;
    database.sql("ALTER TABLE items DROP old, ADD new bool[]").await;
    database
        .sql(
            "SELECT bucketry.guard(1); UPDATE items SET new = '{t}' WHERE bucket_id = 1 AND id = 1",
        )
        .await;
    database.sql(&format!(
        "SELECT bucketry.guard_all(); UPDATE items SET bucket_id = 2, tenant = {two} WHERE id = 2"
    ))
    .await;

    let member = Fixture::reopen(&engines, "rs1").await;
    let mut log = member.log(Some(start)).await;
    let alteration = log.pop().unwrap();
    assert_eq!((alteration.head.origin, &*alteration.ops[0].0), (Origin::System, "items"));
    let heads = Vec::from_iter(log.iter().map(|t| (t.head.bucket, t.head.epoch, t.ops.len())));
    assert_eq!(heads, [(1, 1, 2), (2, 5, 1), (1, 1, 1), (1, 1, 1), (2, 5, 1)]);
    assert!(log.iter().all(|txn| txn.head.origin == Origin::User));
    let big = "x".repeat(9000);
    let after = |at: usize| log[at].ops[0].3.clone();
    assert_eq!(json(&after(0).unwrap()), json!({"tenant": one, "id": 1, "old": 7, "big": big}));
    assert_eq!(
        json(&after(2).unwrap()),
        json!({"tenant": one, "id": 1, "big": big, "new": [true]})
    );
    assert_eq!(member.rows(1, "items").await, [after(2).unwrap()]);
    assert_eq!((after(3), &log[4].ops[0].2), (None, &None));
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn an_alteration_is_a_gap_while_readers_of_the_last_release_may_run() {
    let engines = PostgresEngines::on(15);
    let database = AppDatabase::start(&engines, 1).await;
    database.table("items", "old int").await;
    let start = database.member.log_end().await;
    database.sql("ALTER TABLE items DROP old").await;
    database.member.log_end().await;
    until(async || is_gap(&database, start).await).await;
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn a_scan_after_the_logs_end_uses_the_key_names_from_before_it() {
    let engines = PostgresEngines::on(15);
    let database = AppDatabase::start(&engines, 1).await;
    let (member, watcher) = (&database.member, connect(&database.url).await);
    member.reconfigure(|config| config.format = PROVEN_IDENTITY).await;
    database.table("items", "n int").await;
    let tenant = database.tenant_in(1).await;
    database.sql(&format!("INSERT INTO items (tenant, id) VALUES ({tenant}, 7)")).await;
    // The leader also looks for a new setup by itself, which can hide the fault in one round.
    for [old, new] in ["id", "a", "b", "c", "d"].array_windows() {
        database.sql(&format!("ALTER TABLE items RENAME {old} TO {new}")).await;
        database.await_guards().await;
        member.log(None).await;

        // This is the leader's commit of the new name, before it has read that back.
        let mut setup = Setup::clone(&member.setup());
        let space = Arc::make_mut(&mut setup.config).spaces.last_mut().unwrap();
        *space = Arc::new(member.leader.renamed_spaces().remove(0));
        database.sql("BEGIN; SELECT FROM bucketry._member FOR UPDATE").await;
        let store = "UPDATE bucketry._setup SET revision = revision + 1, setup = $1";
        database.app.execute(store, &[&value::encode(&setup).unwrap()]).await.unwrap();
        let commit = async {
            let waits = "SELECT count(*) > 0 FROM pg_stat_activity
                WHERE wait_event_type = 'Lock' AND datname = current_database()";
            until(async || watcher.value(waits, &[]).await.unwrap()).await;
            database.sql("COMMIT").await;
        };
        tokio::join!(member.log_end(), commit);
        assert_eq!(json(&member.rows(1, "items").await[0])[new], 7);
    }
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn a_huge_commit_comes_in_parts() {
    let engines = PostgresEngines::on(15);
    let database = AppDatabase::start(&engines, 1).await;
    database.table("items", "big text").await;
    let (tenant, start) = (database.tenant_in(1).await, database.member.log_end().await);
    database.sql(&format!("INSERT INTO items SELECT 1, {tenant}, n, repeat('x', 1000000) FROM generate_series(1, 20) n")).await;
    let log = database.member.log(Some(start)).await;
    assert_eq!(Vec::from_iter(log.iter().map(|txn| txn.ops.len())), [17, 3]);
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn the_rows_that_a_chunk_deletes_do_not_swell_its_transaction() {
    let engines = PostgresEngines::on(15);
    let (source, target) = tokio::join!(Fixture::source(&engines), Fixture::start(&engines, 2));
    source.put(1, "first", 1, 1).await;
    target.start_receiving(1).await;
    let mut outgoing = source.start_sending(1).await;
    target.receive(1, outgoing.as_mut(), 1 << 20).await;
    let copied = target.log_end().await;
    source.write(1, "first", &[(1, None)]).await;
    target.receive(1, outgoing.as_mut(), 1 << 20).await;

    let ops = target.log(Some(copied)).await.into_iter().flat_map(|txn| txn.ops);
    let of_rows = Vec::from_iter(ops.filter(|op| op.0 == "first"));
    assert_eq!(of_rows, [("first".into(), id(1), None, None)]);
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn a_lost_slot_is_a_gap_and_an_idle_one_advances() {
    let engines = PostgresEngines::on(15);
    let mut database = AppDatabase::start(&engines, 1).await;
    let written =
        database.sql("CREATE TABLE other AS SELECT 1; SELECT pg_current_wal_insert_lsn()").await;
    let passed = format!("SELECT confirmed_flush_lsn > '{written}' {OWN_SLOT}");
    until(async || database.sql(&passed).await == "t").await;

    database.member.reconfigure(|config| config.feeds = vec!["audit".into()]).await;
    let before = database.member.log_end().await;
    database.member.engine.shutdown().await.unwrap();
    let drop_slot = format!("SELECT pg_drop_replication_slot(slot_name) {OWN_SLOT}");
    until(async || database.app.script(&drop_slot).await.is_ok()).await;
    database.member = Fixture::reopen(&engines, "rs1").await;
    let after = database.member.log_end().await;
    assert!(is_gap(&database, before).await && is_gap(&database, Position::default()).await);
    assert!(database.member.leader.holds().await.unwrap()[0].lost);
    database.member.put(1, "first", 1, 1).await;
    let log = database.member.log(Some(after)).await;
    assert_eq!((log.len(), log[0].head.epoch), (1, 1));
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn a_feed_from_before_a_join_holds_the_log_from_its_start() {
    let engines = PostgresEngines::on(15);
    engines.0.place("rs1", format!("{}?log_retention_mb=1", engines.0.url("rs1")));
    let database = AppDatabase::start(&engines, 1).await;
    database.member.rejoin(async || {}, "audit").await;
    for id in 0..3 {
        database.member.write(1, "first", &[(id, Some(padded_row(id, 0, 1 << 20)))]).await;
    }
    let hold = database.member.leader.holds().await.unwrap().remove(0);
    assert_eq!((hold.position, hold.lost), (Position::default(), false));
    assert_eq!(
        database.member.log(Some(hold.position)).await.iter().flat_map(|txn| &txn.ops).count(),
        3
    );
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn the_log_is_trimmed_up_to_the_oldest_hold_until_that_holds_too_much() {
    let engines = PostgresEngines::on(15);
    let url = format!("{}?log_retention_mb=1&log_limit_mb=6", engines.0.url("rs1"));
    engines.0.place("rs1", url);
    let database = AppDatabase::start(&engines, 1).await;
    let write_megabytes = async |ids: std::ops::Range<i64>| {
        for id in ids {
            database.member.write(1, "first", &[(id, Some(padded_row(id, 0, 1 << 20)))]).await;
        }
    };
    assert!(!is_gap(&database, Position::default()).await);
    write_megabytes(0..1).await;
    database.member.reconfigure(|config| config.feeds = vec!["audit".into()]).await;
    let hold = async || database.member.leader.holds().await.unwrap().remove(0);
    let held = hold().await.position;
    write_megabytes(1..5).await;
    until(async || is_gap(&database, Position::default()).await).await;
    assert_eq!(database.member.log(Some(held)).await.iter().flat_map(|txn| &txn.ops).count(), 4);
    assert_eq!(hold().await.unread_bytes >> 20, 4);
    write_megabytes(5..9).await;
    until(async || hold().await.lost).await;
    assert!(is_gap(&database, held).await);
    assert!(!database.member.log(None).await.is_empty());
}
