//! The raw log reader.

use std::collections::BTreeMap;

use bucketry::{
    BucketEvent, Engine, ErrorKind, FieldType, LogBuilder, LogOpKind, LogTransaction, Position,
    Space, StorageBuilder,
};
use bucketry_testkit::files::copy_dir;
use bucketry_testkit::{Lab, LabBuilder, Row, within};
use futures::TryStreamExt;

use crate::views;

async fn read(log: LogBuilder) -> Vec<LogTransaction> {
    within("the log's end", log.start().await.unwrap().try_collect()).await.unwrap()
}

fn ids(transactions: &[LogTransaction]) -> Vec<u64> {
    let ops = transactions.iter().flat_map(LogTransaction::ops).map(Result::unwrap);
    let keys = ops.filter(|op| op.space() == "kv").filter_map(|op| op.key().unwrap());
    keys.map(|key| key.decode::<(u64,)>().unwrap().0).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn an_operation_tells_its_space_key_and_rows() {
    let lab = Lab::builder().replicasets(1).start().await;
    let docs = lab.router().space("docs");
    docs.insert(Row::of(7)).await.unwrap();
    docs.delete(7).await.unwrap();
    let log = read(lab.router().log("rs1")).await;
    let ops: Vec<_> = log.iter().flat_map(LogTransaction::ops).map(Result::unwrap).collect();
    let [put, delete] = ops[..] else { panic!("{ops:?}") };
    assert_eq!((put.kind(), put.space(), put.engine()), (LogOpKind::Put, "docs", Engine::Disk));
    assert_eq!(put.bucket(), lab.router().bucket_id(&7).ok());
    assert_eq!(put.row().unwrap().decode::<Row>().unwrap(), Row::of(7));
    assert_eq!(
        (delete.kind(), delete.row(), delete.before()),
        (LogOpKind::Delete, None, put.row())
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_stops_at_the_end_as_of_its_start_and_resumes_from_its_position() {
    let mut lab = Lab::builder().replicasets(1).start().await;
    let kv = lab.router().space("kv");
    let big = |id| Row::new(id, "x".repeat(400_000));
    for id in 0..8 {
        kv.insert(big(id)).await.unwrap();
    }
    let mut reader = lab.router().log("rs1").start().await.unwrap();
    kv.insert(big(8)).await.unwrap();
    reader.try_next().await.unwrap();
    let after_first = reader.position();
    let rest: Vec<_> = (&mut reader).try_collect().await.unwrap();
    assert_eq!(ids(&rest), [1, 2, 3, 4, 5, 6, 7]);

    lab.crash_and_restart("rs1", 0).await;
    let log = lab.router().log("rs1");
    assert_eq!(ids(&read(log.clone().after(after_first)).await), [1, 2, 3, 4, 5, 6, 7, 8]);
    assert_eq!(ids(&read(log.after(reader.position())).await), [8]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_follower_misses_nothing_through_a_failover() {
    let mut lab = Lab::builder().replicasets(1).members(3).start().await;
    let mut reader = lab.router().log("rs1").follow().start().await.unwrap();
    for id in 0..3 {
        if id == 1 {
            lab.crash("rs1", lab.leader("rs1").await);
            lab.leader("rs1").await;
        }
        lab.router().space("kv").insert(Row::of(id)).await.unwrap();
        let next = within("a transaction", reader.try_next()).await.unwrap().unwrap();
        assert_eq!(ids(&[next]), [id]);
    }
}

/// Moves a bucket of old rows to `rs2`, writes one row there, and returns that row's id.
async fn move_then_write(lab: &Lab) -> u64 {
    lab.load("kv", lab.ids_in(1).take(50)).await;
    lab.admin().move_bucket(1, "rs2").await.unwrap();
    lab.await_balance().await;
    let id = lab.ids_in(1).nth(50).unwrap();
    lab.router().space("kv").insert(Row::of(id)).await.unwrap();
    id
}

#[tokio::test(flavor = "multi_thread")]
async fn skipping_marked_transactions_hides_a_move_from_both_logs() {
    let lab = Lab::start().await;
    let written = move_then_write(&lab).await;
    let target = lab.router().log("rs2");
    assert_eq!(ids(&read(target.clone()).await).len(), 51);
    assert_eq!(ids(&read(target.skip_marked()).await), [written]);

    let source = lab.router().log("rs1");
    let drops =
        |txn: &LogTransaction| txn.ops().any(|op| op.unwrap().kind() == LogOpKind::DropBucket);
    assert!(read(source.clone()).await.iter().any(drops));
    let unmarked = read(source.skip_marked()).await;
    assert_eq!(ids(&unmarked).len(), 50);
    assert!(!unmarked.iter().any(LogTransaction::is_move));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_users_own_markers_hide_a_move_too() {
    let mark = |event: BucketEvent| async move {
        if let Some(tx) = event.txn() {
            tx.replace("moves", Row::new(event.bucket().into(), event.name())).await?;
        }
        Ok(())
    };
    let moves = || Space::memory("moves").key("id", FieldType::Int).local();
    let lab = Lab::builder().without_markers();
    let lab = lab.each(move |node| node.space(moves()).on_bucket_event(mark)).start().await;
    let written = move_then_write(&lab).await;
    let target = lab.router().log("rs2");
    assert_eq!(ids(&read(target.clone()).await).len(), 51);
    assert_eq!(ids(&read(target.skip_marked_by("moves")).await), [written]);
}

pub async fn a_skipping_reader_gets_user_writes_only(plan: LabBuilder) {
    let unmarked_rs2 = |member: StorageBuilder, replicaset: &str, _| match replicaset {
        "rs2" => member.without_markers(),
        _ => member,
    };
    let lab = plan.buckets(4).each_by_name(unmarked_rs2).start().await;
    assert_eq!(lab.storage("rs1", 0).triggers(), ["markers"]);
    assert!(lab.storage("rs2", 0).triggers().is_empty());
    lab.load("docs", lab.ids_in(1).take(5)).await;
    move_then_write(&lab).await;
    views::build(&lab, views::by_value("kv"), "by_value").await;

    let rows = async |skip: &dyn Fn(LogBuilder) -> LogBuilder| {
        let mut counts = BTreeMap::new();
        for replicaset in ["rs1", "rs2"] {
            let log = read(skip(lab.router().log(replicaset))).await;
            for op in log.iter().flat_map(LogTransaction::ops) {
                *counts.entry(op.unwrap().space().to_owned()).or_insert(0) += 1;
            }
        }
        counts
    };
    let written = BTreeMap::from([("docs".to_owned(), 5), ("kv".to_owned(), 51)]);
    assert!(rows(&|log| log).await["kv"] > 100);
    assert_eq!(rows(&LogBuilder::skip_marked).await, written);
    for space in ["_rebalancing_memory", "_rebalancnig_disk"] {
        assert_eq!(rows(&|log| log.skip_marked_by(space)).await, written, "{space}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn skipping_hides_moves_and_views_whatever_markers_were_written_or_named() {
    a_skipping_reader_gets_user_writes_only(Lab::builder()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unknown_replicaset_or_position_is_refused_at_the_start() {
    let lab = Lab::start().await;
    let error = lab.router().log("rs9").start().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
    let elsewhere = lab.router().log("rs1").after(Position::new(1 << 40, 0));
    assert_eq!(elsewhere.start().await.unwrap_err().kind(), ErrorKind::Gap);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_log_that_was_put_back_from_an_old_copy_is_a_gap_even_once_it_has_grown_again() {
    let mut lab = Lab::builder().replicasets(1).start().await;
    let (dir, old) = (lab.dir("rs1", 0), lab.dir("old", 0));
    lab.stop("rs1", 0).await;
    copy_dir(&dir, &old).unwrap();
    lab.start_member("rs1", 0).await;
    lab.load("kv", [1]).await;
    let log = lab.router().log("rs1").follow();
    // It asks for its next page only when it is polled.
    let mut reader = log.clone().start().await.unwrap();
    let mut finished = lab.router().log("rs1").start().await.unwrap();
    while finished.try_next().await.unwrap().is_some() {}
    let resumed = log.after(finished.position()).era(finished.era());
    resumed.clone().start().await.unwrap();

    lab.stop("rs1", 0).await;
    std::fs::remove_dir_all(&dir).and_then(|()| std::fs::rename(old, &dir)).unwrap();
    lab.start_member("rs1", 0).await;
    for id in 2..20 {
        lab.load("kv", [id]).await;
    }
    assert_eq!(ids(&[reader.try_next().await.unwrap().unwrap()]), [1]);
    assert_eq!(reader.try_next().await.unwrap_err().kind(), ErrorKind::Gap);
    assert_eq!(resumed.start().await.unwrap_err().kind(), ErrorKind::Gap);
}
