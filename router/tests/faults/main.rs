//! The router against scripted members, on a paused clock.

mod mock;

use std::collections::BTreeMap;
use std::time::Duration;

use bucketry_core::{BucketId, ErrorKind, Result};
use bucketry_router::{BucketRanges, ReadFrom, Router};
use futures::future::join_all;
use mock::{BUCKETS, MockCluster};
use tokio::time::{Instant, sleep};

const AT_ONCE: Duration = Duration::from_millis(20);

async fn write(router: &Router, bucket: BucketId) -> Result<String> {
    router.call_rw(bucket, "where", ()).await
}

async fn read(router: &Router, bucket: BucketId) -> Result<String> {
    router.call_ro(bucket, "where", ()).await
}

#[tokio::test(start_paused = true)]
async fn connecting_waits_for_a_member_that_is_starting() {
    let mut cluster = MockCluster::stopped(1);
    let connecting = tokio::spawn(cluster.builder(["nobody", "b1"]).connect());
    sleep(Duration::from_secs(20)).await;
    cluster.start("b1").await;
    assert_eq!(write(&connecting.await.unwrap().unwrap(), BUCKETS).await.unwrap(), "b1");
}

#[tokio::test(start_paused = true)]
async fn with_no_cluster_the_error_says_how_to_start_one() {
    let error = MockCluster::stopped(1).builder(["a1"]).connect().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("no cluster answers at a1"), "{error}");
    assert!(error.to_string().contains("bucketry dev"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_frozen_replicaset_delays_neither_connecting_nor_other_buckets() {
    let cluster = MockCluster::new(1).await;
    cluster.script.lock().frozen.push("a1".into());
    let start = Instant::now();
    let router = cluster.builder(["a1", "b1"]).connect().await.unwrap();
    assert_eq!(write(&router, BUCKETS).await.unwrap(), "b1");
    assert!(start.elapsed() < AT_ONCE, "{:?}", start.elapsed());

    let error = write(&router, 7).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("bucket 7"), "{error}");
    assert!(error.to_string().contains("may be on a"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_write_with_no_answer_is_not_sent_again_and_a_read_is() {
    let cluster = MockCluster::new(1).await;
    let router = cluster.router().await;
    cluster.script.lock().lost_replies = 1;
    assert_eq!(write(&router, 7).await.unwrap_err().kind(), ErrorKind::UnknownOutcome);
    cluster.script.lock().lost_replies = 1;
    assert_eq!(read(&router, 8).await.unwrap(), "a1");
    assert_eq!(cluster.script.lock().runs, [7, 8, 8]);
}

#[tokio::test(start_paused = true)]
async fn a_write_ends_at_its_deadline_with_an_unknown_outcome() {
    let cluster = MockCluster::new(1).await;
    let router = cluster.router().await.with_timeout(Duration::from_millis(300));
    cluster.script.lock().frozen.push("a1".into());
    let start = Instant::now();
    assert_eq!(write(&router, 7).await.unwrap_err().kind(), ErrorKind::UnknownOutcome);
    assert_eq!(start.elapsed(), Duration::from_millis(300));
}

#[tokio::test(start_paused = true)]
async fn a_committed_write_never_fails_as_if_it_had_changed_nothing() {
    let cluster = MockCluster::new(1).await;
    let error = cluster.router().await.call_rw::<u64>(7, "where", ()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::UnknownOutcome);
    assert!(error.to_string().starts_with("the write committed"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_redirect_is_followed_once_and_remembered() {
    let cluster = MockCluster::new(1).await;
    let router = cluster.router().await;
    cluster.script.lock().owners.insert(7, "b".into());
    for _ in 0..2 {
        assert_eq!(write(&router, 7).await.unwrap(), "b1");
    }
    let script = cluster.script.lock();
    assert_eq!((script.calls, &script.runs[..]), (3, &[7, 7][..]));
}

#[tokio::test(start_paused = true)]
async fn a_bucket_is_found_on_a_replicaset_that_the_router_has_not_heard_of() {
    let mut cluster = MockCluster::new(1).await;
    let router = cluster.router().await;
    cluster.start("c1").await;
    cluster.script.lock().add_replicaset("c", 1);
    cluster.script.lock().owners.insert(7, "c".into());
    let start = Instant::now();
    assert_eq!(write(&router, 7).await.unwrap(), "c1");
    assert!(start.elapsed() < AT_ONCE, "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_bucket_is_found_when_its_former_owner_is_gone() {
    let mut cluster = MockCluster::new(1).await;
    let router = cluster.router().await;
    cluster.script.lock().owners.insert(7, "b".into());
    cluster.servers.remove("a1").unwrap().shutdown().await;
    sleep(AT_ONCE).await;
    assert_eq!(write(&router, 7).await.unwrap(), "b1");
}

#[tokio::test(start_paused = true)]
async fn a_redirect_cycle_backs_off_and_names_the_bucket() {
    let cluster = MockCluster::new(1).await;
    let router = cluster.router().await.with_timeout(Duration::from_secs(2));
    cluster.script.lock().owners.remove(&7);
    cluster.script.lock().redirects = [("a".into(), "b".into()), ("b".into(), "a".into())].into();
    let error = write(&router, 7).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("bucket 7"), "{error}");
    assert!(error.to_string().contains("bucketry check"), "{error}");
    assert!(cluster.script.lock().calls < 40);
}

#[tokio::test(start_paused = true)]
async fn a_thousand_calls_for_a_lost_bucket_share_the_search() {
    let cluster = MockCluster::new(1).await;
    let router = cluster.router().await.with_timeout(Duration::from_secs(2));
    cluster.script.lock().owners.remove(&7);
    for outcome in join_all((0..1000).map(|_| write(&router, 7))).await {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("bucket 7") && error.contains("lost"), "{error}");
    }
    assert!(cluster.script.lock().discoveries < 50);
}

#[tokio::test(start_paused = true)]
async fn a_bucket_out_of_range_is_refused_at_once() {
    let cluster = MockCluster::new(1).await;
    let router = cluster.router().await;
    for bucket in [0, BUCKETS + 1, u32::MAX] {
        assert_eq!(read(&router, bucket).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

async fn readers(router: &Router, reads: ReadFrom) -> Vec<String> {
    let router = router.with_reads(reads);
    let mut readers = Vec::new();
    for _ in 0..6 {
        readers.push(read(&router, 7).await.unwrap());
    }
    readers.sort();
    readers
}

#[tokio::test(start_paused = true)]
async fn reads_go_where_they_are_asked_to() {
    let cluster = MockCluster::new(3).await;
    let router = cluster.router().await;
    assert_eq!(readers(&router, ReadFrom::Leader).await, ["a1"; 6]);
    assert_eq!(readers(&router, ReadFrom::Replica).await, ["a2", "a2", "a2", "a3", "a3", "a3"]);
    assert_eq!(readers(&router, ReadFrom::Any).await, ["a1", "a1", "a2", "a2", "a3", "a3"]);
    assert_eq!(write(&router.with_reads(ReadFrom::Replica), 7).await.unwrap(), "a1");
}

#[tokio::test(start_paused = true)]
async fn a_frozen_replica_slows_one_read_and_is_then_passed_over() {
    let cluster = MockCluster::new(3).await;
    let router = cluster.router().await;
    cluster.script.lock().frozen.push("a2".into());
    let start = Instant::now();
    assert_eq!(readers(&router, ReadFrom::Replica).await, ["a1", "a3", "a3", "a3", "a3", "a3"]);
    assert!(start.elapsed() < Duration::from_secs(1));
}

#[tokio::test(start_paused = true)]
async fn a_map_with_a_stale_table_runs_each_bucket_once() {
    let cluster = MockCluster::new(1).await;
    let router = cluster.router().await;
    for (bucket, owner) in &mut cluster.script.lock().owners {
        *owner = if bucket % 2 == 0 { "a" } else { "b" }.into();
    }
    let ran_on = router.map_rw::<String>("where", ()).await.unwrap();
    assert_eq!((&*ran_on[&1], &*ran_on[&BUCKETS]), ("b1", "a1"));
    let mut script = cluster.script.lock();
    script.runs.sort();
    assert_eq!(script.runs, Vec::from_iter(1..=BUCKETS));
}

#[tokio::test(start_paused = true)]
async fn a_map_whose_reply_is_lost_reruns_reads_and_never_writes() {
    let cluster = MockCluster::new(1).await;
    let router = cluster.router().await;
    cluster.script.lock().lost_replies = 1;
    let error = router.map_rw::<String>("where", ()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::UnknownOutcome);
    let sets: BTreeMap<String, BucketRanges> = error.payload().unwrap().decode().unwrap();
    assert_eq!((sets["unknown"].len(), sets["done"].len()), (256, BUCKETS as usize - 256));
    assert_eq!(cluster.script.lock().runs.len(), BUCKETS as usize);

    cluster.script.lock().lost_replies = 1;
    assert_eq!(router.map_ro::<String>("where", ()).await.unwrap().len(), BUCKETS as usize);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_router_stops_its_background_work() {
    let cluster = MockCluster::new(1).await;
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let before = tasks();
    drop(cluster.router().await);
    sleep(Duration::from_secs(1)).await;
    assert_eq!(tasks(), before);
}
