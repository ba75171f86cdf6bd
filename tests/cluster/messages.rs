//! A message runs exactly once if its transaction commits, and in order.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use bucketry::{Abort, ErrorKind, Event, Feed, FieldType, Space, StorageBuilder, TestCluster, Txn};
use bucketry_testkit::{Lab, LabBuilder, Row, eventually};
use futures::TryStreamExt;

use crate::backup::restored;

/// `post` sends each word to a row, and `append` adds one to it. While `refuses` is set, "bad" fails.
fn with_mail(refuses: &Arc<AtomicBool>) -> impl Fn(StorageBuilder) -> StorageBuilder + use<> {
    let refuses = refuses.clone();
    move |member| {
        let refuses = refuses.clone();
        let append = move |tx: Txn, (id, word): (u64, String)| {
            let is_refused = word == "bad" && refuses.load(SeqCst);
            async move {
                let old = tx.get::<Row>("kv", id).await?.map(|row| row.value).unwrap_or_default();
                tx.replace("kv", Row::new(id, format!("{old}{word} "))).await?;
                if is_refused { Err(Abort::new("no bad words")) } else { Ok(()) }
            }
        };
        member.procedure("append", append).procedure(
            "post",
            async |tx: Txn, (to, words): (u64, String)| {
                for word in words.split(' ') {
                    tx.send(&to, "append", (to, word)).await?;
                }
                if words.ends_with("regret") { Err(Abort::new("regretted")) } else { Ok(()) }
            },
        )
    }
}

async fn post(lab: &Lab, to: u64, words: &str) {
    lab.router().call_rw::<()>(1, "post", (to, words)).await.unwrap();
}

/// Waits for the last of the words, and then asserts them all.
async fn assert_arrives(lab: &Lab, to: u64, words: &str) {
    let (kv, last) = (lab.router().space("kv"), words.rsplit(' ').next().unwrap());
    let has_last = |row: &Row| row.value.split(' ').any(|word| word == last);
    let row = eventually(words, async || kv.get::<Row>(to).await.ok()?.filter(has_last)).await;
    assert_eq!(row.value.trim_end(), words);
}

pub async fn messages_run_once_and_in_order(plan: LabBuilder) {
    let mut lab = plan.buckets(4).each(with_mail(&Arc::default())).start().await;
    let [own, far] = [1, 4].map(|bucket| lab.ids_in(bucket).next().unwrap());
    lab.router().call_rw::<()>(1, "post", (far, "a regret")).await.unwrap_err();
    let read = lab.router().call_ro::<()>(1, "post", (far, "a")).await.unwrap_err();
    assert_eq!(read.kind(), ErrorKind::AccessDenied);

    let words = Vec::from_iter((0..150).map(|n| n.to_string()));
    lab.crash("rs2", 0);
    post(&lab, far, &words[..100].join(" ")).await;
    post(&lab, own, "here").await;
    assert_arrives(&lab, own, "here").await;
    lab.crash_and_restart("rs1", 0).await;
    lab.start_member("rs2", 0).await;
    for (step, word) in words[100..].iter().enumerate() {
        post(&lab, far, word).await;
        if step % 10 == 0 {
            let (bucket, to) = [(1, "rs2"), (4, "rs1"), (1, "rs1"), (4, "rs2")][step / 10 % 4];
            lab.admin().move_bucket(bucket, to).await.unwrap();
        }
    }
    assert_arrives(&lab, far, &words.join(" ")).await;
    lab.await_balance().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn messages_run_once_and_in_order_through_crashes_and_moves() {
    messages_run_once_and_in_order(Lab::builder()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failing_message_is_shown_holds_up_no_other_and_is_kept_until_it_runs_or_is_dropped() {
    let refuses = Arc::new(AtomicBool::new(true));
    let lab = Lab::builder().buckets(4).each(with_mail(&refuses)).start().await;
    let [kept, dropped] = [4, 2].map(|bucket| lab.ids_in(bucket).next().unwrap());
    post(&lab, kept, "a bad b").await;
    post(&lab, dropped, "bad c").await;
    assert_arrives(&lab, kept, "a b").await;
    assert_arrives(&lab, dropped, "c").await;
    let alert = lab.alert_with("message 1.2.").await;
    assert!(alert.code == "message_failing" && alert.cause.contains("no bad words"), "{alert:?}");
    let id = alert.cause.split(' ').find(|word| word.starts_with("1.2.")).unwrap();
    lab.admin().drop_message(id).await.unwrap();
    assert_eq!(lab.admin().drop_message(id).await.unwrap_err().kind(), ErrorKind::NotFound);

    for buckets in [4, 9] {
        let new =
            restored(lab.router(), Lab::builder().each(with_mail(&Arc::default())), buckets).await;
        assert_arrives(&new, kept, "a b bad").await;
    }
    // Each of these would otherwise hold up the last for 3 s.
    post(&lab, kept, &format!("{}d", "bad ".repeat(100))).await;
    assert_arrives(&lab, kept, "a b d").await;
    lab.admin().move_bucket(4, "rs1").await.unwrap();
    refuses.store(false, SeqCst);
    let all = format!("a b d {}", "bad ".repeat(101));
    let kv = lab.router().space("kv");
    eventually("all", async || kv.get::<Row>(kept).await.ok()?.filter(|row| row.value == all))
        .await;
    let replicasets = lab.admin().status().await.unwrap().replicasets;
    assert_eq!(replicasets.iter().map(|replicaset| replicaset.rows).sum::<u64>(), 2);
    eventually("no alert", async || {
        lab.admin().status().await.ok()?.alerts.is_empty().then_some(())
    })
    .await;
    assert_arrives(&lab, dropped, "c").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_that_hangs_is_shown_and_leaves_its_bucket_writable() {
    let plan = Lab::builder().buckets(2).each(|member| {
        member
            .procedure("hang", async |_: Txn, ()| std::future::pending::<Result<(), Abort>>().await)
            .procedure("ask", async |tx: Txn, to: u64| Ok(tx.send(&to, "hang", ()).await?))
    });
    let lab = plan.start().await;
    let id = lab.ids_in(2).next().unwrap();
    lab.router().call_rw::<()>(1, "ask", id).await.unwrap();
    assert!(lab.alert_with("message 1.2.").await.cause.contains("passed its deadline"));
    lab.router().space("kv").insert(Row::new(id, "")).await.unwrap();
}

#[tokio::test]
async fn a_test_cluster_moves_a_bucket_and_waits_for_messages() {
    let (kv, with_mail) =
        (Space::memory("kv").key("id", FieldType::Int), with_mail(&Arc::default()));
    let cluster = TestCluster::start(|member| with_mail(member.space(kv.clone()))).await.unwrap();
    let (router, bucket) = (cluster.router(), cluster.router().bucket_id(&7).unwrap());
    let before = router.admin().bucket_info(bucket).await.unwrap().replicaset;
    router.call::<(), _>(&1, "post", (7, "a b")).await.unwrap();
    cluster.move_bucket_of(&7).await.unwrap();
    cluster.wait_for_messages().await.unwrap();
    assert_eq!(router.space("kv").get(7).await.unwrap(), Some(Row::new(7, "a b ")));
    assert_ne!(router.admin().bucket_info(bucket).await.unwrap().replicaset, before);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_that_is_too_large_is_not_counted_as_waiting() {
    let plan = Lab::builder().buckets(2).each(|member| {
        member.procedure("try", async |tx: Txn, ()| {
            Ok(tx.send(&7, "try", ("x".repeat(17 << 20),)).await.is_ok())
        })
    });
    let lab = plan.start().await;
    assert!(!lab.router().call_rw::<bool>(1, "try", ()).await.unwrap());
    let feed = Feed::builder(lab.router()).with_internal_spaces().snapshot().once();
    let events: Vec<_> = feed.start().await.unwrap().try_collect().await.unwrap();
    let [Event::Change(counter)] = &events[..] else { panic!("{events:?}") };
    assert_eq!(counter.after().unwrap().decode::<serde_json::Value>().unwrap()["waiting"], 0);
}
