//! Cluster-wide calls.

use std::collections::BTreeMap;
use std::time::Duration;

use bucketry::{
    Abort, Admin, BucketId, BucketRanges, ErrorKind, Router, Select, StorageBuilder, Txn, Update,
};
use bucketry_testkit::{Lab, Row, Writers, within};
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::JoinSet;

async fn sum(tx: Txn, (): ()) -> Result<u64, Abort> {
    Ok(tx
        .select::<Row>("kv", &Select::new().whole_bucket())
        .await?
        .rows
        .iter()
        .map(|row| row.id)
        .sum())
}

#[derive(Serialize, Deserialize)]
struct Visits {
    id: u64,
    #[serde(default)]
    visits: u64,
}

/// Counts its runs in the bucket's first row.
async fn visit(tx: Txn, (refused,): (Option<BucketId>,)) -> Result<u64, Abort> {
    if refused == Some(tx.bucket()) {
        return Err(Abort::new("not here").with_code(9));
    }
    let first =
        tx.select::<Visits>("kv", &Select::new().whole_bucket().limit(1)).await?.rows.remove(0);
    let visited = Update::new().set("visits", first.visits + 1);
    Ok(tx.update::<Visits>("kv", first.id, &visited).await?.visits)
}

fn procedures(node: StorageBuilder) -> StorageBuilder {
    node.procedure("sum", sum).procedure("visit", visit)
}

async fn total(router: &Router) -> u64 {
    router.map_ro::<u64>("sum", ()).await.unwrap().values().sum()
}

/// Keeps buckets moving among three replicasets, five at a time.
struct Churn {
    moves: watch::Receiver<usize>,
    tasks: JoinSet<()>,
}

impl Churn {
    fn start(admin: &Admin) -> Self {
        let (count, moves) = watch::channel(0);
        let mut tasks = JoinSet::new();
        for lane in 0..5 {
            let (admin, count) = (admin.clone(), count.clone());
            tasks.spawn(async move {
                for turn in (0..).take_while(|_| !count.is_closed()) {
                    let (bucket, target) = (1 + lane * 6 + turn % 2, 1 + turn % 3);
                    admin.move_bucket(bucket, &format!("rs{target}")).await.unwrap();
                    count.send_modify(|moves| *moves += 1);
                }
            });
        }
        Self { moves, tasks }
    }

    /// Repeats `round` until both it and the moves have had many turns.
    async fn beside(self, mut round: impl AsyncFnMut(u64)) {
        let rounds = async {
            for number in (1..).take_while(|number| *number <= 5 || *self.moves.borrow() < 50) {
                round(number).await;
            }
        };
        within("rounds and moves", rounds).await;
        drop(self.moves);
        self.tasks.join_all().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sum_over_fixed_data_is_exact_during_constant_moves() {
    let lab = Lab::builder().replicasets(3).each(procedures).start().await;
    let expected: u64 = lab.load("kv", 0..900).await.keys().sum();
    let (router, churn) = (lab.new_router().await, Churn::start(&lab.admin()));
    churn
        .beside(async |_| {
            assert_eq!(total(&router).await, expected);
            assert_eq!(router.space("kv").count().await.unwrap(), 900);
        })
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_runs_once_on_each_bucket_during_constant_moves() {
    let lab = Lab::builder().replicasets(3).each(procedures).start().await;
    lab.load("kv", 0..900).await;
    let round = async |number| {
        let visits = lab.router().map_rw::<u64>("visit", (None::<BucketId>,)).await.unwrap();
        assert_eq!(visits, (1..=30).map(|bucket| (bucket, number)).collect());
    };
    Churn::start(&lab.admin()).beside(round).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn scans_and_pages_give_each_row_once_during_constant_moves() {
    let lab = Lab::builder().replicasets(3).start().await;
    let rows = lab.load("docs", 0..900).await;
    let (routers, churn) =
        ([lab.new_router().await, lab.new_router().await], Churn::start(&lab.admin()));
    let round = async |_| {
        assert_eq!(lab.rows("docs").await, rows);
        let (mut ids, mut after) = (Vec::new(), None::<String>);
        for router in routers.iter().cycle() {
            let page = router.space("docs").page::<Row>(after.as_deref(), 70).await.unwrap();
            assert!(page.rows.len() == 70 || page.next.is_none());
            ids.extend(page.rows.iter().map(|row| row.id));
            let Some(next) = page.next else { break };
            after = Some(next);
        }
        ids.sort();
        assert_eq!(ids, Vec::from_iter(0..900));
    };
    churn.beside(round).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn status_and_check_raise_no_false_alarm_during_constant_moves() {
    let lab = Lab::builder().replicasets(3).start().await;
    lab.load("kv", 0..900).await;
    let round = async |_| {
        let check = lab.admin().check().await.unwrap();
        assert_eq!((check.buckets, check.problems), (30, vec![]));
        assert_eq!(lab.admin().status().await.unwrap().alerts, []);
    };
    Churn::start(&lab.admin()).beside(round).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scan_goes_on_in_the_middle_of_a_bucket_that_has_moved() {
    let lab = Lab::builder().buckets(2).start().await;
    let rows = lab.load("kv", lab.ids_in(1).take(12_000)).await;
    let mut scan = lab.router().space("kv").scan::<Row>();
    let mut seen = vec![scan.try_next().await.unwrap().unwrap()];
    lab.admin().move_bucket(1, "rs2").await.unwrap();
    lab.await_balance().await;
    seen.extend(scan.map(Result::unwrap).collect::<Vec<_>>().await);
    assert!(seen.iter().eq(rows.values()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scan_of_a_space_that_is_dropped_fails_and_does_not_end_early() {
    let lab = Lab::builder().buckets(300).start().await;
    lab.load("kv", 0..900).await;
    let mut scan = lab.router().space("kv").scan::<Row>();
    scan.try_next().await.unwrap();
    lab.admin().drop_space("kv").await.unwrap();
    assert_eq!(scan.try_collect::<Vec<_>>().await.unwrap_err().kind(), ErrorKind::NoSuchSpace);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_loop_of_cluster_wide_calls_neither_fails_nor_starves_a_drain() {
    let lab = Lab::builder().replicasets(3).buckets(150).each(procedures).start().await;
    let expected: u64 = lab.load("kv", 0..900).await.keys().sum();
    let lookups = futures::future::join_all((0..3).map(|_| async {
        loop {
            assert_eq!(total(lab.router()).await, expected);
        }
    }));
    let drain = async {
        lab.admin().set_weight("rs1", 0.0).await.unwrap();
        lab.await_balance().await;
    };
    tokio::select! {
        _ = lookups => {}
        () = drain => {}
    }
    assert_eq!(lab.admin().status().await.unwrap().replicasets[0].buckets, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn neither_moves_nor_writes_wait_behind_a_cluster_wide_call() {
    let (entered, mut inside) = watch::channel(false);
    let hang = move |_: Txn, (): ()| {
        entered.send_replace(true);
        std::future::pending::<Result<(), Abort>>()
    };
    let lab = Lab::builder().each(move |node| node.procedure("hang", hang.clone())).start().await;
    let mut rows = lab.load("kv", 0..300).await;
    let router = lab.router().with_timeout(Duration::from_secs(3600));
    let call = tokio::spawn(async move { router.map_ro::<()>("hang", ()).await });
    inside.wait_for(|inside| *inside).await.unwrap();

    let writers = Writers::start(lab.router(), "kv", 0..300);
    writers.progress().await;
    lab.admin().move_bucket(1, "rs2").await.unwrap();
    writers.finish(&mut rows).await;
    assert!(!call.is_finished());
    call.abort();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_missing_replicaset_is_an_error_that_names_its_buckets() {
    let mut lab = Lab::start().await;
    lab.load("kv", 0..300).await;
    lab.stop("rs2", 0).await;
    let kv = lab.router().with_timeout(Duration::from_secs(3)).space("kv");
    let (count, scan) = tokio::join!(kv.count(), kv.scan::<Row>().try_collect::<Vec<_>>());
    let error = count.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().starts_with("buckets 16-30 not covered: rs2"), "{error}");
    assert!(scan.unwrap_err().to_string().contains("bucket 16"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_fails_on_one_bucket_says_where_it_committed() {
    let lab = Lab::builder().each(procedures).start().await;
    lab.load("kv", 0..900).await;
    let error = lab.router().map_rw::<u64>("visit", (Some(7),)).await.unwrap_err();
    assert_eq!((error.kind(), error.code()), (ErrorKind::UnknownOutcome, Some(9)));
    let sets: BTreeMap<String, BucketRanges> = error.payload().unwrap().decode().unwrap();
    assert_eq!([&sets["done"], &sets["not_done"]].map(ToString::to_string), ["1-6, 8-30", "7"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_of_every_bucket_may_give_more_than_a_frame_holds() {
    let together = std::sync::Arc::new(tokio::sync::watch::Sender::new(0));
    let large = move |_: Txn, (): ()| {
        let together = together.clone();
        async move {
            // None ends before all have begun, so the reply is still empty when each begins.
            together.send_modify(|begun| *begun += 1);
            together.subscribe().wait_for(|begun| *begun >= 9).await?;
            Ok("x".repeat(8 << 20))
        }
    };
    let plan = Lab::builder().replicasets(1).buckets(9);
    let lab = plan.each(move |member| member.procedure("large", large.clone())).start().await;
    let results = lab.new_router().await.map_ro::<String>("large", ()).await.unwrap();
    assert_eq!(Vec::from_iter(results.values().map(String::len)), [8 << 20; 9]);
}
