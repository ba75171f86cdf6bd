//! Changing a replicaset's members, and reading from its replicas.

use bucketry::{ErrorKind, ReadFrom, Router, Txn};
use bucketry_testkit::{Lab, Row, Writers, eventually};

async fn voters(lab: &Lab) -> Vec<String> {
    let members = lab.admin().status().await.unwrap().replicasets.remove(0).members;
    members.into_iter().filter(|member| member.voter).map(|member| member.address).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replicaset_grows_switches_over_and_shrinks_with_no_failed_call() {
    let mut lab = Lab::builder().replicasets(1).start().await;
    let (mut kv, docs) = (lab.load("kv", 0..1000).await, lab.load("docs", 0..1000).await);
    let writers = Writers::start(&lab.new_router().await, "kv", 0..1000);
    let mut members = vec![lab.address("rs1", 0)];
    for number in 1..3 {
        members.push(lab.start_member("rs1", number).await);
        lab.admin().add_member("rs1", &members[number]).await.unwrap();
        assert_eq!(voters(&lab).await, members);
    }
    for number in [1, 1, 0, 2] {
        writers.progress().await;
        lab.admin().promote_member(&members[number]).await.unwrap();
        assert_eq!(lab.leader("rs1").await, number);
    }
    // A replica first, and then the leader.
    for number in [0, 2] {
        lab.admin().remove_member(&members[number]).await.unwrap();
        lab.stop("rs1", number).await;
        writers.progress().await;
    }
    writers.finish(&mut kv).await;
    assert_eq!(voters(&lab).await, [members[1].clone()]);
    assert_eq!((lab.rows("kv").await, lab.rows("docs").await), (kv, docs));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_member_is_replaced() {
    let mut lab = Lab::builder().replicasets(1).members(3).start().await;
    let rows = lab.load("docs", 0..500).await;
    let dead = lab.leader("rs1").await;
    lab.crash("rs1", dead);
    lab.leader("rs1").await;
    let new = lab.start_member("rs1", 3).await;
    lab.admin().add_member("rs1", &new).await.unwrap();
    lab.admin().remove_member(&lab.address("rs1", dead)).await.unwrap();
    lab.admin().promote_member(&new).await.unwrap();
    assert_eq!((voters(&lab).await.len(), lab.rows("docs").await), (3, rows));
    let is_quiet = async || lab.admin().status().await.unwrap().alerts.is_empty().then_some(());
    eventually("no alert", is_quiet).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_of_members_that_cannot_work_is_refused() {
    let lab = Lab::start().await;
    let (admin, only) = (lab.admin(), lab.address("rs1", 0));
    assert_eq!(admin.promote_member("typo:1").await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(admin.remove_member("typo:1").await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(admin.remove_member(&only).await.unwrap_err().kind(), ErrorKind::Blocked);
    assert_eq!(admin.add_member("rs2", &only).await.unwrap_err().kind(), ErrorKind::AlreadyExists);
    let alias = only.replace(':', ":0");
    assert_eq!(admin.add_member("rs1", &alias).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(voters(&lab).await, [only]);
}

#[tokio::test(flavor = "multi_thread")]
async fn reads_reach_the_replicas_on_request_and_outlive_them() {
    let lab = Lab::builder().replicasets(1).members(3).each_by_name(|node, _, number| {
        node.procedure("who", move |_: Txn, (): ()| async move { Ok(number) })
    });
    let mut lab = lab.start().await;
    let (leader, router) = (lab.leader("rs1").await, lab.router().clone());
    let who = async |router: &Router| router.call_ro::<usize>(1, "who", ()).await.unwrap();
    assert_eq!(who(&router).await, leader);
    let (replicas, any) = (router.with_reads(ReadFrom::Replica), router.with_reads(ReadFrom::Any));
    for number in 0..3 {
        let router = if number == leader { &any } else { &replicas };
        eventually("its turn", async || (who(router).await == number).then_some(())).await;
    }
    replicas.space("kv").insert(Row::of(7)).await.unwrap();
    eventually("the row", async || replicas.space("kv").get::<Row>(7).await.unwrap()).await;

    let dead = (leader + 1) % 3;
    lab.crash("rs1", dead);
    for _ in 0..10 {
        assert_ne!(who(&replicas).await, dead);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_never_serves_a_half_copied_or_half_cleaned_bucket() {
    let lab = Lab::builder().members(3).buckets(2).start().await;
    lab.load("kv", lab.ids_in(1).take(8000)).await;
    let replicas = lab.new_router().await.with_reads(ReadFrom::Replica);
    let count = async || replicas.call_ro::<u64>(1, "count", ("kv",)).await.unwrap();
    let caught_up = async || ([count().await, count().await] == [8000; 2]).then_some(());
    eventually("both replicas have the rows", caught_up).await;
    let reads = async {
        loop {
            assert_eq!(count().await, 8000);
        }
    };
    let moves = async {
        for target in ["rs2", "rs1", "rs2"] {
            lab.admin().move_bucket(1, target).await.unwrap();
        }
        lab.await_balance().await;
    };
    tokio::select! {
        () = reads => {}
        () = moves => {}
    }
}
