//! A primary is lost in the middle of a move, and its synchronous standby takes over.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};

use bucketry::{BucketEvent, BucketEventKind, ErrorKind, Feed};
use bucketry_needs::needs;
use bucketry_testkit::postgres::Server;
use bucketry_testkit::{Sink, eventually};
use futures::TryStreamExt;
use futures::future::join_all;
use tokio::sync::watch;
use tokio::task::block_in_place;

use super::sql::deposit_directly;
use super::{Databases, lab_on, with_accounts};

const SLOT_SYNC: &str = "sync_replication_slots = on";

/// Loses `victim`'s primary while the target stores a chunk. Gives the feed's outcome.
async fn promote_during_a_move(databases: Databases, victim: &str) -> bucketry::Result<()> {
    let syncs_slots = databases.server.binaries.version >= 17;
    let mut primary = Server::start(&databases.server.binaries, "");
    let standby = primary.standby("spare", if syncs_slots { SLOT_SYNC } else { "" });
    let (old, new) = (primary.url("postgres"), standby.url("postgres"));
    primary.psql(&old, "ALTER SYSTEM SET synchronous_standby_names = 'spare'");
    primary.psql(&old, "SELECT pg_reload_conf()");
    let hosts = format!("127.0.0.1:{},127.0.0.1:{}", standby.port, primary.port);
    databases.place(
        victim,
        format!("postgres://postgres@{hosts}/postgres?target_session_attrs=read-write"),
    );

    let (storing, promoted) = (watch::Sender::new(false), watch::Sender::new(false));
    let signals = (storing.clone(), promoted.subscribe());
    let hold_chunk = move |event: BucketEvent| {
        let (storing, mut promoted) = signals.clone();
        async move {
            if event.kind() == BucketEventKind::DataRecv {
                storing.send_replace(true);
                promoted.wait_for(|promoted| *promoted).await?;
            }
            Ok(())
        }
    };
    let plan = lab_on(&databases)
        .buckets(4)
        .each(move |member| member.on_bucket_event(hold_chunk.clone()));
    let lab = with_accounts(&databases, plan).await;
    let router = lab.router().with_postgres("user=postgres").await.unwrap();
    let mut sink = Sink::default();
    sink.catch_up(&router).await;
    if syncs_slots {
        let synced = "SELECT count(*) FROM pg_replication_slots WHERE synced AND NOT temporary";
        eventually("a synced slot", async || {
            primary.psql(&old, "SELECT pg_log_standby_snapshot()");
            (standby.psql(&new, synced) == "1").then_some(())
        })
        .await;
    }

    let (acknowledged, unknown, done) =
        (AtomicI64::new(0), AtomicI64::new(0), AtomicBool::new(false));
    let writers = join_all([1, 1, 4].map(async |bucket| {
        let id = lab.ids_in(bucket).next().unwrap() as i64;
        while !done.load(Relaxed) {
            match deposit_directly(&router, id).await {
                Ok(_) => acknowledged.fetch_add(1, Relaxed),
                Err(error) if error.kind() == ErrorKind::UnknownOutcome => {
                    unknown.fetch_add(1, Relaxed)
                }
                Err(error) => panic!("{error}"),
            };
        }
    }));
    let more_writes = async || {
        let enough = acknowledged.load(Relaxed) + 20;
        eventually("writes", async || (acknowledged.load(Relaxed) > enough).then_some(())).await;
    };
    let story = async {
        more_writes().await;
        let fail_over = async {
            storing.subscribe().wait_for(|storing| *storing).await.unwrap();
            block_in_place(|| {
                primary.crash();
                standby.psql(&new, "SELECT pg_promote()");
            });
            promoted.send_replace(true);
        };
        let admin = lab.admin();
        let _interrupted = tokio::join!(admin.move_bucket(1, "rs2"), fail_over);
        eventually("the move", async || admin.move_bucket(1, "rs2").await.ok()).await;
        more_writes().await;
        done.store(true, Relaxed);
    };
    tokio::join!(writers, story);
    lab.await_balance().await;

    let sum = |name| databases.psql(name, "SELECT coalesce(sum(balance), 0) FROM accounts");
    let total: i64 = ["rs1", "rs2"].iter().map(|name| sum(name).parse::<i64>().unwrap()).sum();
    let least = acknowledged.into_inner();
    assert!((least..=least + unknown.into_inner()).contains(&total), "{total} of {least}");
    let feed = Feed::builder(&router).resume(sink.cursor.take()).once().start().await?;
    feed.try_collect::<Vec<_>>().await?.into_iter().for_each(|event| sink.apply(event));
    sink.assert_equals(&router).await;
    Ok(())
}

#[needs(postgres_15)]
#[tokio::test(flavor = "multi_thread")]
async fn losing_the_targets_primary_loses_no_write_and_before_17_is_a_gap_for_feeds() {
    let databases = Databases::on(15);
    let keeps_slots = databases.server.binaries.version >= 17;
    let feed = promote_during_a_move(databases, "rs2").await.map_err(|error| error.kind());
    assert_eq!(feed, if keeps_slots { Ok(()) } else { Err(ErrorKind::Gap) });
}

#[needs(postgres_17)]
#[tokio::test(flavor = "multi_thread")]
async fn losing_the_sources_primary_loses_no_write_and_on_17_no_change() {
    let databases = Databases::on(17);
    promote_during_a_move(databases, "rs1").await.unwrap();
}
