//! A move is invisible to callers.

use bucketry::{BucketState, ErrorKind};
use bucketry_testkit::{Lab, Writers};

#[tokio::test(flavor = "multi_thread")]
async fn a_new_replicaset_gets_its_share_while_no_call_fails() {
    let mut lab = Lab::builder().buckets(300).start().await;
    let (mut kv, mut docs) = (lab.load("kv", 0..3000).await, lab.load("docs", 0..3000).await);
    let writers = ["kv", "docs"].map(|space| Writers::start(lab.router(), space, 0..4000));
    lab.add_replicaset("rs3").await;
    lab.await_balance().await;

    let [kv_writers, docs_writers] = writers;
    kv_writers.finish(&mut kv).await;
    docs_writers.finish(&mut docs).await;
    assert_eq!((lab.rows("kv").await, lab.rows("docs").await), (kv, docs));
    let status = lab.admin().status().await.unwrap();
    assert_eq!(status.replicasets.iter().map(|each| each.buckets).collect::<Vec<_>>(), [100; 3]);
    assert_eq!((status.balanced, status.alerts), (true, vec![]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_bucket_goes_there_and_back_under_writes() {
    let lab = Lab::builder().buckets(2).start().await;
    let ids = lab.ids_in(1).take(20_000);
    let mut rows = lab.load("kv", ids.clone()).await;
    let writers = Writers::start(lab.router(), "kv", ids);
    for (generation, target) in (1..).zip(["rs2", "rs1", "rs2", "rs1"]) {
        writers.progress().await;
        lab.admin().move_bucket(1, target).await.unwrap();
        let info = lab.admin().bucket_info(1).await.unwrap();
        assert_eq!(
            (&*info.replicaset, info.state, info.generation),
            (target, BucketState::Active, generation)
        );
    }
    writers.finish(&mut rows).await;
    lab.await_balance().await;
    assert_eq!(lab.rows("kv").await, rows);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pinned_bucket_stays_until_it_is_unpinned() {
    let lab = Lab::start().await;
    lab.admin().pin_bucket(1).await.unwrap();
    let refusal = lab.admin().move_bucket(1, "rs2").await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Blocked);
    assert!(refusal.to_string().contains("pinned"), "{refusal}");
    lab.admin().unpin_bucket(1).await.unwrap();
    lab.admin().move_bucket(1, "rs2").await.unwrap();
    assert_eq!(lab.owner(1).await, "rs2");
}

#[tokio::test(flavor = "multi_thread")]
async fn replicasets_of_three_move_buckets_too() {
    let mut lab = Lab::builder().members(3).start().await;
    let rows = lab.load("kv", 0..1000).await;
    lab.add_replicaset("rs3").await;
    lab.admin().set_weight("rs1", 0.0).await.unwrap();
    lab.await_balance().await;
    lab.admin().remove_replicaset("rs1").await.unwrap();
    assert_eq!(lab.rows("kv").await, rows);
}
