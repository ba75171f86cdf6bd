//! One replicaset comes back from an old copy of its directory.

use std::fs;
use std::time::Duration;

use bucketry::{BucketId, ErrorKind, Feed, ProblemKind, Repair, RepairKind};
use bucketry_testkit::files::copy_dir;
use bucketry_testkit::{Lab, Row, eventually};
use futures::TryStreamExt;

async fn take_copy(lab: &mut Lab, replicaset: &str) {
    lab.stop(replicaset, 0).await;
    copy_dir(&lab.dir(replicaset, 0), &lab.dir("copy", 0)).unwrap();
    lab.start_member(replicaset, 0).await;
    lab.leader(replicaset).await;
}

async fn restore_copy(lab: &mut Lab, replicaset: &str) {
    lab.stop(replicaset, 0).await;
    fs::remove_dir_all(lab.dir(replicaset, 0)).unwrap();
    fs::rename(lab.dir("copy", 0), lab.dir(replicaset, 0)).unwrap();
    lab.start_member(replicaset, 0).await;
}

fn summary(repairs: &[Repair]) -> Vec<(RepairKind, Vec<BucketId>)> {
    repairs.iter().map(|repair| (repair.kind, repair.buckets.iter().collect())).collect()
}

/// After the copy of `restored` is taken, it gives one bucket away, gets another, and lends a third.
async fn is_found_and_repaired(restored: &str, other: &str, [given, got, lent]: [BucketId; 3]) {
    let mut lab = Lab::start().await;
    let mut rows = lab.load("kv", 0..600).await;
    lab.admin().pause_rebalancer().await.unwrap();
    take_copy(&mut lab, restored).await;
    for (bucket, to) in [(given, other), (got, restored), (lent, other), (lent, restored)] {
        lab.admin().move_bucket(bucket, to).await.unwrap();
    }
    let [newer, lost] = [given, got].map(|bucket| lab.ids_in(bucket).next().unwrap());
    rows.insert(newer, Row::new(newer, "after the copy"));
    lab.router().space("kv").replace(&rows[&newer]).await.unwrap();
    lab.await_balance().await;
    restore_copy(&mut lab, restored).await;

    let (admin, mut stale) = (lab.admin(), vec![given, lent]);
    stale.sort();
    let mut unowned = vec![got, lent];
    unowned.sort();
    let expected = [(ProblemKind::Lost, unowned), (ProblemKind::Stale, stale)];
    let is_found = async || {
        let problems = admin.check().await.unwrap().problems;
        assert!(!problems.is_empty());
        let found = problems.iter().map(|each| (each.kind, each.buckets.iter().collect()));
        found.eq(expected.clone()).then_some(())
    };
    eventually("the stale copies stop serving", is_found).await;
    let status = admin.status().await.unwrap();
    let codes: Vec<_> = status.alerts.iter().map(|alert| &*alert.code).collect();
    assert!(!status.balanced && codes.starts_with(&["bucket_lost", "stale_copy"]), "{codes:?}");
    let router = lab.new_router().await;
    assert_eq!(router.space("kv").get(newer).await.unwrap().as_ref(), rows.get(&newer));
    let hasty = router.with_timeout(Duration::from_secs(1)).space("kv");
    assert_eq!(hasty.get::<Row>(lost).await.unwrap_err().kind(), ErrorKind::Unavailable);

    let plan = admin.plan_repair().await.unwrap();
    let steps = [
        (RepairKind::DiscardStaleCopy, vec![given]),
        (RepairKind::ServeOldCopy, vec![lent]),
        (RepairKind::RecreateEmpty, vec![got]),
    ];
    assert_eq!(summary(&plan), steps);
    assert!(!admin.check().await.unwrap().is_ok());
    assert_eq!(admin.repair().await.unwrap(), plan);
    assert_eq!(admin.repair().await.unwrap(), []);

    admin.resume_rebalancer().await.unwrap();
    lab.await_balance().await;
    rows.retain(|id, _| router.bucket_id(id).unwrap() != got);
    assert_eq!(lab.rows("kv").await, rows);
    assert_eq!(admin.status().await.unwrap().alerts, []);
}

#[tokio::test(flavor = "multi_thread")]
async fn doubled_and_lost_buckets_are_found_and_repaired() {
    is_found_and_repaired("rs2", "rs1", [30, 1, 29]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn so_are_they_when_the_restored_replicaset_holds_the_catalog() {
    is_found_and_repaired("rs1", "rs2", [1, 30, 2]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restored_replicaset_that_has_been_drained_since_spreads_no_old_row() {
    let mut lab = Lab::start().await;
    let mut rows = lab.load("kv", 0..600).await;
    take_copy(&mut lab, "rs1").await;
    lab.admin().set_weight("rs1", 0.0).await.unwrap();
    lab.await_balance().await;
    rows.extend(lab.load("kv", 600..900).await);
    restore_copy(&mut lab, "rs1").await;

    let repairs = lab.admin().repair().await.unwrap();
    assert_eq!(summary(&repairs), [(RepairKind::DiscardStaleCopy, Vec::from_iter(0..=15))]);
    lab.await_balance().await;
    assert_eq!(lab.rows("kv").await, rows);
    lab.admin().remove_replicaset("rs1").await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_repair_is_refused_while_a_replicaset_is_down() {
    let mut lab = Lab::start().await;
    lab.stop("rs2", 0).await;
    let hasty = lab.router().with_timeout(Duration::from_millis(200)).admin();
    let error = hasty.repair().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Blocked);
    assert!(error.to_string().contains("rs2"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replicaset_that_lost_all_its_data_is_added_again_and_repaired_empty() {
    let mut lab = Lab::start().await;
    let mut rows = lab.load("kv", 0..300).await;
    lab.stop("rs2", 0).await;
    fs::remove_dir_all(lab.dir("rs2", 0)).unwrap();
    lab.add_replicaset("rs2").await;
    lab.admin().pause_rebalancer().await.unwrap();
    let repairs = lab.admin().repair().await.unwrap();
    assert_eq!(summary(&repairs), [(RepairKind::RecreateEmpty, Vec::from_iter(16..=30))]);
    lab.admin().resume_rebalancer().await.unwrap();
    lab.await_balance().await;
    rows.retain(|id, _| lab.router().bucket_id(id).unwrap() <= 15);
    assert_eq!(lab.rows("kv").await, rows);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_feed_that_read_what_a_restore_undid_gets_a_gap_however_far_the_log_has_regrown() {
    let mut lab = Lab::start().await;
    let router = lab.router().clone();
    let read = async |cursor: Option<bucketry::Cursor>| -> bucketry::Result<_> {
        let mut feed = Feed::builder(&router).resume(cursor).once().start().await?;
        while feed.try_next().await?.is_some() {}
        Ok(Some(feed.cursor()))
    };
    let before = read(None).await.unwrap();
    take_copy(&mut lab, "rs2").await;
    lab.load("kv", 0..100).await;
    let after = read(before.clone()).await.unwrap();
    restore_copy(&mut lab, "rs2").await;

    assert_eq!(read(after.clone()).await.unwrap_err().kind(), ErrorKind::Gap);
    for id in lab.ids_in(30).take(100) {
        router.space("kv").replace(Row::of(id)).await.unwrap();
    }
    assert_eq!(read(after).await.unwrap_err().kind(), ErrorKind::Gap);
    read(before).await.unwrap();
}
