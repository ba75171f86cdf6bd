//! Settings, logins, members and standbys.

use std::sync::Arc;

use async_trait::async_trait;
use bucketry_conformance::Engines;
use bucketry_conformance::fixture::{until, *};
use bucketry_core::ErrorKind;
use bucketry_core::record::Record;
use bucketry_engine::{Engine, MemberRole, RecordChange, Scan};
use bucketry_needs::needs;
use bucketry_postgres as postgres;
use bucketry_testkit::postgres::{Binaries, Server};
use serde_json::json;

use super::{AppDatabase, PostgresEngines, connect, json};

struct OneDatabase(String);

#[async_trait]
impl Engines for OneDatabase {
    async fn open(&self, replicaset: &str) -> Arc<dyn Engine> {
        postgres::open(&self.0, replicaset, &address(replicaset)).await.unwrap()
    }
}

async fn refusal(url: &str, replicaset: &str) -> String {
    postgres::open(url, replicaset, "a:1").await.err().expect("it is refused").to_string()
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn the_printed_sql_lets_a_plain_role_work_over_tls_and_scram() {
    let binaries = Binaries::at_least(15);
    let mut server = Server::start(&binaries, "wal_level = replica");
    let [own, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["localhost".into()]).unwrap());
    server.append("server.crt", &own.cert.pem());
    server.append("server.key", &own.signing_key.serialize_pem());
    server.append("other.crt", &other.cert.pem());
    server.append("postgresql.conf", "ssl = on");
    let rules = "host all postgres 127.0.0.1/32 trust\nhostssl all app 127.0.0.1/32 scram-sha-256";
    std::fs::write(server.data().join("pg_hba.conf"), rules).unwrap();
    let admin = server.url("postgres");
    server.psql(&admin, "CREATE ROLE app LOGIN PASSWORD 'hunter2'");
    server.crash();
    server.launch();
    let (port, data) = (server.port, server.data());
    let url = |password: &str, host: &str, root: &str| {
        let root = data.join(root);
        let tls =
            format!("sslmode=verify-full&channel_binding=require&sslrootcert={}", root.display());
        format!("postgres://app:{password}@{host}:{port}/postgres?{tls}")
    };
    for (url, why) in [
        (url("hunter22", "localhost", "server.crt"), "password authentication failed"),
        (url("hunter2", "127.0.0.1", "server.crt"), "TLS handshake"),
        (url("hunter2", "localhost", "other.crt"), "TLS handshake"),
    ] {
        let error = refusal(&url, "rs1").await;
        assert!(error.contains(why) && !error.contains("hunter2"), "{error}");
    }

    let engines = OneDatabase(url("hunter2", "localhost", "server.crt"));
    for statement in refusal(&engines.0, "rs1").await.lines().filter(|line| line.ends_with(';')) {
        server.psql(&admin, statement);
    }
    server.crash();
    server.launch();
    let member = Fixture::source(&engines).await;
    assert!(!member.engine.location().unwrap().contains("hunter2"));
    member.put(1, "first", 1, 1).await;
    member.start_sending(1).await.next(1).await.unwrap().unwrap();
    member.clean_up(1).await;
    assert_eq!(member.log(None).await.iter().flat_map(|txn| &txn.ops).count(), 3);
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn another_replicasets_database_or_a_newer_schema_is_refused() {
    let engines = PostgresEngines::on(15);
    let database = AppDatabase::start(&engines, 1).await;
    assert!(refusal(&database.url, "rs2").await.contains("belongs to replicaset rs1"));
    database.sql("UPDATE bucketry._member SET format = 3").await;
    let newer = postgres::open(&database.url, "rs1", "a:1").await.err().unwrap();
    assert_eq!(newer.kind(), ErrorKind::UnsupportedVersion);
}

/// The dump is never made again: every later release must open it.
#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn a_database_of_format_1_opens_whole() {
    let engines = PostgresEngines::on(15);
    let dump = include_str!("../../../../tests/fixtures/1/postgres.sql");
    connect(&engines.0.url("rs1")).await.script(dump).await.unwrap();
    let member = soon(Fixture::reopen(&engines, "rs1")).await;
    let pinned = Record { pinned: true, ..active(0) };
    assert_eq!(
        member.engine.records(),
        [(0, active(0)), (1, active(0)), (2, pinned), (3, active(0))]
    );
    assert_eq!(member.rows(0, "_cluster").await.len(), 1);
    let by_value = member.scan(3, "kv", &Scan { index: Some(0), ..everything() }).await;
    assert_eq!(json(&by_value[0].row), json!({"id": 1, "value": "one"}));
    let account = json!({"id": 1, "balance": "10.50", "tags": ["a", "b"]});
    assert_eq!(json(&member.rows(3, "accounts").await[0]), account);

    let start = member.log_end().await;
    member.write(3, "accounts", &[(1, None)]).await;
    assert_eq!(json(member.log(Some(start)).await[0].ops[0].2.as_ref().unwrap()), account);
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn one_listed_member_leads_and_a_deposed_one_is_fenced() {
    let engines = PostgresEngines::on(15);
    let database = AppDatabase::start(&engines, 1).await;
    let (first, url) = (&database.member, &database.url);
    let second = postgres::open(url, "rs1", "second:1").await.unwrap();
    let stranger = postgres::open(url, "rs1", "stranger:1").await.unwrap();
    first.reconfigure(|config| config.replicasets[0].members.push("second:1".into())).await;
    first.put(1, "first", 1, 1).await;
    first.change(3, active(1)).await;
    let follows = |engine: &Arc<dyn Engine>, leader: &str| {
        matches!(&*engine.role().borrow(), MemberRole::Follower(Some(known)) if known == leader)
            && *engine.setup().borrow() == first.setup()
    };
    until(async || follows(&second, &address("rs1")) && second.record(3).is_some()).await;
    assert_eq!(second.read_stale(1).await.unwrap().count(&first.space("first")).await.unwrap(), 1);

    assert_eq!(
        first.leader.step_down_for("absent:1").await.unwrap_err().kind(),
        ErrorKind::Unavailable
    );
    first.leader.step_down_for("second:1").await.unwrap();
    let heir = soon(leader_of(&second)).await;
    assert!(heir.term() > first.leader.term());
    until(async || follows(&first.engine, "second:1") && follows(&stranger, "second:1")).await;

    // As if another member had taken over, and this one had yet to notice.
    database.sql("UPDATE bucketry._member SET term = term + 1").await;
    let pin =
        RecordChange { bucket: 1, old: Some(active(1)), new: Record { pinned: true, ..active(1) } };
    assert!(heir.transition(&[pin]).await.is_err());
    assert_eq!(database.sql("SELECT pinned FROM bucketry._bucket WHERE bucket = 1").await, "f");
    drop(second);
    soon(leader_of(&first.engine)).await;
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn a_new_leader_ends_the_transactions_of_one_that_hangs() {
    let engines = PostgresEngines::on(15);
    let database = AppDatabase::start(&engines, 1).await;
    let first = &database.member;
    let second = postgres::open(&database.url, "rs1", "second:1").await.unwrap();
    first.reconfigure(|config| config.replicasets[0].members.push("second:1".into())).await;
    let hung = connect(&database.url).await;
    let hold = "BEGIN; SELECT bucketry.guard(1)";
    let name = format!("SET application_name = 'bucketry {}'", address("rs1"));
    let application = connect(&database.url).await;
    hung.script(&format!("{name}; {hold}")).await.unwrap();
    application.script(hold).await.unwrap();

    first.leader.step_down_for("second:1").await.unwrap();
    soon(leader_of(&second)).await;
    until(async || hung.script("SELECT").await.is_err()).await;
    application.script("COMMIT").await.unwrap();
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn standbys_are_watched_and_a_cancelled_wait_for_one_is_no_success() {
    let binaries = Binaries::at_least(15);
    let primary = Server::start(&binaries, "");
    let engines = OneDatabase(primary.url("postgres"));
    let (member, admin) = (Fixture::source(&engines).await, connect(&engines.0).await);
    let name_standbys = async |names: &str| {
        admin
            .script(&format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'"))
            .await
            .unwrap();
        admin.script("SELECT pg_reload_conf()").await.unwrap();
    };
    let alerts_become = async |codes: &[&str]| {
        until(async || member.engine.alerts().iter().map(|alert| &alert.code).eq(codes)).await;
    };
    let standby = primary.standby("spare", "");
    alerts_become(&["postgres_standby_async"]).await;
    name_standbys("spare").await;
    alerts_become(&[]).await;
    member.put(1, "first", 1, 1).await;
    let end = member.log_end().await;
    drop(standby);
    alerts_become(&["postgres_standby_missing"]).await;

    let txn = member.begin(1, WRITE).await;
    let pid: i32 =
        txn.sql().unwrap().query_one("SELECT pg_backend_pid()", &[]).await.unwrap().get(0);
    let cancel = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE pid = $1 AND wait_event = 'SyncRep'";
    let (outcome, ()) = tokio::join!(
        txn.commit(),
        until(async || admin.execute(cancel, &[&pid]).await.unwrap() == 1)
    );
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::UnknownOutcome);
    name_standbys("*").await;
    until(async || member.engine.alerts().iter().any(|alert| alert.code == "postgres_setting"))
        .await;
    assert!(refusal(&engines.0, "rs1").await.contains("name the standbys"));
    name_standbys("").await;
    assert!(member.log_end().await > end);
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn the_connections_of_a_burst_are_given_back() {
    let engines = PostgresEngines::on(15);
    let database = AppDatabase::start(&engines, 1).await;
    let count = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()";
    let connections = async || database.sql(count).await.parse::<u32>().unwrap();
    let readers = (0..12).map(|_| database.member.begin(1, bucketry_engine::Access::Read));
    let burst = futures::future::join_all(readers).await;
    let most = connections().await;
    drop(burst);
    until(async || connections().await <= most - 11).await;
}
