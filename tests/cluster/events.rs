//! `on_bucket_event`: what triggers hear, what they can do, and what happens when they fail.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bucketry::{
    Abort, BucketEvent, BucketEventKind, Engine, ErrorKind, FieldType, LogOpKind, Space, Txn,
};
use bucketry_testkit::{Lab, Row, Writers, eventually, within};
use futures::{StreamExt, TryStreamExt};
use serde_json::json;

/// What a logged transaction holds: whether it is of a move, and each operation's space and engine.
type Shape = (bool, Vec<(String, Engine, LogOpKind)>);

async fn shapes(lab: &Lab, replicaset: &str) -> Vec<Shape> {
    let log: Vec<_> =
        lab.router().log(replicaset).start().await.unwrap().try_collect().await.unwrap();
    let shape = |txn: &bucketry::LogTransaction| {
        let ops =
            txn.ops().map(Result::unwrap).map(|op| (op.space().to_owned(), op.engine(), op.kind()));
        (txn.is_move(), ops.collect())
    };
    log.iter().map(shape).collect()
}

#[derive(Clone, Default)]
struct EventLog(Arc<Mutex<Vec<String>>>);

impl EventLog {
    fn note(&self, line: String) -> std::future::Ready<Result<(), Abort>> {
        self.0.lock().unwrap().push(line);
        std::future::ready(Ok(()))
    }

    fn lines(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }

    fn all_of(&self, lab: &Lab, replicaset: &str) {
        let received = self.clone();
        let describe = move |event: BucketEvent| {
            let (old, new) = (event.old_state(), event.new_state());
            let what = match (event.txn().map(bucketry::Txn::engine), new) {
                (Some(engine), _) => format!(" {engine} {:?}", event.spaces().collect::<Vec<_>>()),
                (_, Some(new)) => {
                    format!(" {}>{new}", old.map(|old| old.to_string()).unwrap_or_default())
                }
                _ => String::new(),
            };
            let (name, peer) = (event.name(), event.peer().unwrap_or("-"));
            received.note(format!("{name} {} g{} {peer}{what}", event.bucket(), event.generation()))
        };
        lab.storage(replicaset, 0).add_trigger("listener", describe).unwrap();
    }

    /// The state changes, which arrive behind the commits, and the rest.
    async fn until(&self, last: &str) -> (Vec<String>, Vec<String>) {
        let received =
            async || Some(self.lines()).filter(|lines| lines.iter().any(|l| l.ends_with(last)));
        eventually(last, received).await.into_iter().partition(|line| line.contains("state_change"))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn both_sides_hear_each_event_with_its_bucket_generation_peer_and_spaces() {
    let lab = Lab::start().await;
    lab.load("kv", lab.ids_in(1).take(3)).await;
    lab.load("docs", lab.ids_in(1).take(3)).await;
    let (source, target) = (EventLog::default(), EventLog::default());
    source.all_of(&lab, "rs1");
    target.all_of(&lab, "rs2");
    lab.admin().move_bucket(1, "rs2").await.unwrap();

    let (states, rest) = source.until(">gone").await;
    let changes = ["active>sending", "sending>sent", "sent>garbage", "garbage>gone"];
    assert_eq!(states, changes.map(|change| format!("bucket_state_change 1 g1 rs2 {change}")));
    let expected = [
        "bucket_send_prepare 1 g1 rs2",
        "bucket_data_send_txn 1 g1 rs2 memory [\"kv\"]",
        "bucket_data_send_txn 1 g1 rs2 disk [\"docs\"]",
        "bucket_data_gc_txn 1 g1 rs2 memory [\"kv\"]",
        "bucket_data_gc_txn 1 g1 rs2 disk [\"docs\"]",
    ];
    assert_eq!(rest, expected);
    let (states, rest) = target.until(">active").await;
    assert_eq!(
        states,
        [">receiving", "receiving>active"].map(|c| format!("bucket_state_change 1 g1 rs1 {c}"))
    );
    assert_eq!(
        rest,
        ["memory [\"kv\"]", "disk [\"docs\"]"]
            .map(|c| format!("bucket_data_recv_txn 1 g1 rs1 {c}"))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn no_transaction_event_fires_for_a_bucket_without_rows_nor_any_for_the_catalog() {
    let lab = Lab::builder().buckets(2).start().await;
    let received = EventLog::default();
    received.all_of(&lab, "rs1");
    lab.admin().set_weight("rs1", 0.0).await.unwrap();
    lab.await_balance().await;
    let (states, rest) = received.until(">gone").await;
    assert_eq!((states.len(), rest), (4, vec!["bucket_send_prepare 1 g1 rs2".to_owned()]));
    lab.admin().remove_replicaset("rs1").await.expect("the catalog has moved too");
}

#[tokio::test(flavor = "multi_thread")]
async fn every_move_transaction_starts_with_its_marker_and_touches_one_engine() {
    let mut lab = Lab::start().await;
    let (mut kv, mut docs) = (lab.load("kv", 0..20_000).await, lab.load("docs", 0..2000).await);
    let [kv_writers, docs_writers] =
        ["kv", "docs"].map(|space| Writers::start(lab.router(), space, 0..2000));
    lab.add_replicaset("rs3").await;
    lab.await_balance().await;
    kv_writers.finish(&mut kv).await;
    docs_writers.finish(&mut docs).await;

    let mut seen = BTreeSet::new();
    for replicaset in ["rs1", "rs2", "rs3"] {
        for (is_move, ops) in shapes(&lab, replicaset).await {
            let (first, engine, _) = &ops[0];
            assert_eq!(is_move, *first == format!("_rebalancing_{engine}"), "{ops:?}");
            assert!(
                ops[1..].iter().all(|(space, other, _)| other == engine && !space.starts_with('_'))
            );
            seen.extend(
                ops[1..]
                    .iter()
                    .filter(|_| is_move)
                    .map(|(space, _, kind)| format!("{space} {kind}")),
            );
        }
    }
    for expected in ["kv put", "kv drop_bucket", "docs put", "docs drop_bucket"] {
        assert!(seen.contains(expected), "{seen:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn triggers_write_in_the_order_they_were_added_and_can_come_and_go() {
    let local = |name| Space::memory(name).key("bucket", FieldType::Int).local();
    let lab = Lab::builder()
        .without_markers()
        .each(move |b| b.space(local("a")).space(local("b")))
        .start()
        .await;
    lab.load("kv", (1..=2).map(|bucket| lab.ids_in(bucket).next().unwrap())).await;
    let target = lab.storage("rs2", 0);
    for name in ["b", "a"] {
        let mark = move |event: BucketEvent| async move {
            if let Some(tx) = event.txn() {
                tx.replace(name, json!({"bucket": event.bucket()})).await?;
            }
            Ok(())
        };
        target.add_trigger(name, mark).unwrap();
    }
    let again = target.add_trigger("a", |_| async { Ok(()) });
    assert_eq!(again.unwrap_err().kind(), ErrorKind::AlreadyExists);
    assert_eq!(target.triggers(), ["b", "a"]);
    lab.admin().move_bucket(1, "rs2").await.unwrap();
    assert_eq!((target.remove_trigger("b"), target.remove_trigger("b")), (true, false));
    lab.admin().move_bucket(2, "rs2").await.unwrap();

    let spaces =
        |(_, ops): Shape| ops.into_iter().map(|(space, ..)| space).collect::<Vec<_>>().join(" ");
    assert_eq!(
        shapes(&lab, "rs2").await.into_iter().map(spaces).collect::<Vec<_>>(),
        ["b a kv", "a kv"]
    );
    let reader = lab.router().log("rs2").skip_marked_by("b").start().await.unwrap();
    assert_eq!(reader.count().await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_veto_is_shown_and_the_rebalancer_moves_other_buckets() {
    let veto = |event: BucketEvent| async move {
        match event.kind() == BucketEventKind::SendPrepare && event.bucket().is_multiple_of(15) {
            true => Err(Abort::new("a report is running")),
            false => Ok(()),
        }
    };
    let mut lab = Lab::builder().each(move |builder| builder.trigger("guard", veto)).start().await;
    let refusal = lab.admin().move_bucket(15, "rs2").await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Blocked);
    assert!(lab.alert_with("a report is running").await.cause.contains("guard"));
    lab.add_replicaset("rs3").await;
    lab.await_balance().await;
    assert_eq!(lab.admin().status().await.unwrap().replicasets[2].buckets, 10);
    assert_eq!(lab.admin().bucket_info(15).await.unwrap().generation, 0);
    assert_eq!(lab.owner(30).await, "rs2");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_send_trigger_rewrites_only_a_rewritable_space_and_never_a_key() {
    let lab = Lab::builder()
        .each(|builder| {
            builder.space(Space::memory("legacy").key("id", FieldType::Int).rewritable())
        })
        .start()
        .await;
    let ids = lab.ids_in(1).take(3);
    lab.load("legacy", ids.clone()).await;
    let kv = lab.load("kv", ids.clone()).await;
    let source = lab.storage("rs1", 0);
    for (space, shift, refusal) in [
        ("kv", 0, Some("not rewritable")),
        ("legcay", 0, Some("no space named")),
        ("legacy", 1, Some("key")),
        ("legacy", 0, None),
    ] {
        let rewrite = move |event: BucketEvent| async move {
            match event.kind() {
                BucketEventKind::DataSend => {
                    event.rewrite(space, |row: Row| Ok(Row::new(row.id + shift, "new")))
                }
                _ => Ok(()),
            }
        };
        source.add_trigger("upgrade", rewrite).unwrap();
        match (lab.admin().move_bucket(1, "rs2").await, refusal) {
            (Err(error), Some(refusal)) => assert!(error.to_string().contains(refusal), "{error}"),
            (outcome, _) => assert!(outcome.is_ok() && refusal.is_none(), "{outcome:?}"),
        }
        source.remove_trigger("upgrade");
    }
    assert_eq!(lab.rows("legacy").await, ids.map(|id| (id, Row::new(id, "new"))).collect());
    assert_eq!(lab.rows("kv").await, kv);
}

#[derive(Clone, Copy, Debug)]
enum TriggerFailure {
    Fails,
    Panics,
    Hangs,
    WritesUsersRows,
    WritesAnotherEngine,
}

async fn commit(failure: TriggerFailure, tx: &Txn) -> Result<(), Abort> {
    match failure {
        TriggerFailure::Fails => Err(Abort::new("no")),
        TriggerFailure::Panics => panic!("a trigger's bug"),
        TriggerFailure::Hangs => std::future::pending().await,
        TriggerFailure::WritesUsersRows => Ok(tx.replace("kv", Row::of(0)).await?),
        TriggerFailure::WritesAnotherEngine => {
            Ok(tx.replace("_rebalancing_disk", json!({"bucket": 1})).await?)
        }
    }
}

fn misbehave(lab: &Lab, replicaset: &str, kind: BucketEventKind, failure: TriggerFailure) {
    let trigger = move |event: BucketEvent| async move {
        match event.txn().filter(|_| event.kind() == kind) {
            Some(tx) => commit(failure, tx).await,
            None => Ok(()),
        }
    };
    lab.storage(replicaset, 0).add_trigger("faulty", trigger).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_trigger_that_fails_panics_or_hangs_aborts_the_move_and_leaves_nothing() {
    use TriggerFailure::*;
    let lab = Lab::builder()
        .each(|builder| builder.trigger_timeout(Duration::from_secs(1)))
        .start()
        .await;
    let mut rows = lab.load("kv", lab.ids_in(1).take(100)).await;
    let writers = Writers::start(lab.router(), "kv", lab.ids_in(1).take(50));
    for (replicaset, kind) in
        [("rs1", BucketEventKind::DataSend), ("rs2", BucketEventKind::DataRecv)]
    {
        for failure in [Fails, Panics, Hangs, WritesUsersRows, WritesAnotherEngine] {
            misbehave(&lab, replicaset, kind, failure);
            let error = lab.admin().move_bucket(1, "rs2").await.unwrap_err().to_string();
            assert!(error.contains(&format!("\"faulty\" on {kind}")), "{failure:?}: {error}");
            lab.alert_with(&format!("\"faulty\" on {kind}")).await;
            writers.progress().await;
            assert_eq!(lab.owner(1).await, "rs1");
            lab.storage(replicaset, 0).remove_trigger("faulty");
        }
        assert_eq!(shapes(&lab, "rs2").await, [], "a marker outlived its transaction");
    }
    lab.admin().move_bucket(1, "rs2").await.unwrap();
    writers.finish(&mut rows).await;
    lab.await_balance().await;
    assert_eq!(lab.rows("kv").await, rows);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_clean_up_that_a_trigger_fails_is_shown_and_retried() {
    let lab = Lab::start().await;
    lab.load("kv", 0..300).await;
    misbehave(&lab, "rs1", BucketEventKind::DataGc, TriggerFailure::Fails);
    lab.admin().move_bucket(1, "rs2").await.unwrap();
    lab.await_alert("cleanup_failed", "\"faulty\" on bucket_data_gc_txn").await;
    assert!(!lab.admin().status().await.unwrap().balanced);
    lab.storage("rs1", 0).remove_trigger("faulty");
    lab.await_balance().await;
    let dropped = |(_, ops): &Shape| ops.iter().any(|(.., kind)| *kind == LogOpKind::DropBucket);
    assert!(shapes(&lab, "rs1").await.iter().any(dropped));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_owned_buckets_follow_moves_and_failovers() {
    let mut lab = Lab::builder().buckets(4).members(3).start().await;
    let reach = async |owned: &mut (dyn futures::Stream<Item = _> + Send + Unpin),
                       wanted: &[u32]| {
        let wanted: BTreeSet<_> = wanted.iter().copied().collect();
        assert!(within("the set", owned.any(|set| std::future::ready(wanted == set))).await);
    };
    let leader = lab.leader("rs1").await;
    let mut sets: Vec<_> =
        (0..3).map(|number| lab.storage("rs1", number).owned_buckets()).collect();
    reach(&mut sets[leader], &[1, 2]).await;
    reach(&mut sets[(leader + 1) % 3], &[]).await;
    lab.admin().pin_bucket(4).await.unwrap();
    lab.admin().pause_rebalancer().await.unwrap();
    lab.admin().move_bucket(3, "rs1").await.unwrap();
    lab.crash("rs1", leader);
    reach(&mut sets[lab.leader("rs1").await], &[1, 2, 3]).await;
}
