//! A local copy serves what the cluster has, from inside the process.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bucketry::{ErrorKind, FieldType, LocalCopy, Space, View};
use bucketry_testkit::{Lab, Row, Writers, eventually, within};
use serde_json::{Value as Json, json};

use crate::views::build;

fn rows_of(copy: &LocalCopy, buckets: std::ops::RangeInclusive<u32>) -> BTreeMap<u64, Row> {
    let rows = buckets.flat_map(|bucket| copy.bucket::<Row>(bucket).unwrap());
    rows.map(|row| (row.id, row)).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn copies_in_memory_and_on_disk_follow_writes_and_moves() {
    let mut lab = Lab::start().await;
    let mut rows = lab.load("kv", 0..1000).await;
    let dir = tempfile::tempdir().unwrap();
    let copy = LocalCopy::space(lab.router(), "kv");
    let memory = copy.clone().subscribe().await.unwrap();
    assert_eq!(rows_of(&memory, 1..=30), rows);
    let writers = Writers::start(lab.router(), "kv", 0..1200);
    lab.add_replicaset("rs3").await;
    let disk = copy.dir(dir.path()).subscribe().await.unwrap();
    lab.await_balance().await;
    writers.finish(&mut rows).await;
    for copy in [&memory, &disk] {
        within("the copy", copy.sync()).await.unwrap();
        assert_eq!(rows_of(copy, 1..=30), rows);
        assert!((0..1300).all(|id| copy.get::<Row>(id).unwrap().as_ref() == rows.get(&id)));
    }
    for replicaset in ["rs1", "rs2", "rs3"] {
        lab.crash(replicaset, 0);
    }
    assert_eq!(rows_of(&memory, 1..=30), rows);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unsubscribed_bucket_is_an_error_and_an_absent_key_is_none() {
    let lab = Lab::start().await;
    let (mut inside, mut outside) = (lab.ids_in(2), lab.ids_in(3));
    let [present, absent, other] =
        [inside.next(), inside.next(), outside.next()].map(Option::unwrap);
    lab.load("kv", [present, other]).await;
    let copy = LocalCopy::space(lab.router(), "kv").buckets([2, 20]).subscribe().await.unwrap();
    assert_eq!(copy.get(present).unwrap(), Some(Row::of(present)));
    assert_eq!(copy.get::<Row>(absent).unwrap(), None);
    assert_eq!(copy.get::<Row>(other).unwrap_err().kind(), ErrorKind::WrongBucket);
    assert_eq!(copy.get::<Row>("text").unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(copy.get::<Row>((present, 1)).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_on_disk_restarts_from_its_cursor_and_rebuilds_for_a_new_transform() {
    let lab = Lab::start().await;
    lab.load("kv", 0..100).await;
    let (dir, calls) = (tempfile::tempdir().unwrap(), Arc::new(AtomicUsize::new(0)));
    let multiples_of = async |version: u32| {
        let calls = calls.clone();
        let transform = move |row: Row| {
            calls.fetch_add(1, Relaxed);
            (row.id.is_multiple_of(version.into()) && row.value != "hidden")
                .then(|| Row::new(row.id, version))
        };
        let copy =
            LocalCopy::space(lab.router(), "kv").dir(dir.path()).transform(version, transform);
        let rows = rows_of(&copy.subscribe().await.unwrap(), 1..=30);
        assert!(rows.values().all(|row| row.value == version.to_string()));
        rows.len()
    };
    assert_eq!((multiples_of(2).await, calls.swap(0, Relaxed)), (50, 100));
    lab.load("kv", 100..110).await;
    lab.router().space("kv").replace(Row::new(0, "hidden")).await.unwrap();
    assert_eq!((multiples_of(2).await, calls.swap(0, Relaxed)), (54, 11));
    assert_eq!((multiples_of(5).await, calls.swap(0, Relaxed)), (21, 110));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_space_and_a_view_of_one_name_share_a_process_and_a_directory() {
    let lab = Lab::start().await;
    for (id, value) in [(1, "a"), (2, "a\0b"), (3, "a")] {
        lab.router().space("kv").insert(Row::new(id, value)).await.unwrap();
    }
    let view = View::new("kv", "kv").key("value", FieldType::String);
    build(&lab, view.clone(), "kv").await;
    let dir = tempfile::tempdir().unwrap();
    let of_view = LocalCopy::view(lab.router(), "kv").dir(dir.path());
    let space = LocalCopy::space(lab.router(), "kv").dir(dir.path()).subscribe().await.unwrap();
    let copy = of_view.clone().subscribe().await.unwrap();
    assert_eq!(space.get(2).unwrap(), Some(Row::new(2, "a\0b")));
    assert_eq!(copy.get_all::<Row>("a").unwrap(), [Row::new(1, "a"), Row::new(3, "a")]);

    drop(copy);
    build(&lab, view.fields(["id"]), "kv").await;
    let copy = of_view.subscribe().await.unwrap();
    assert_eq!(copy.get_all::<Json>("a").unwrap(), [json!({"id": 1}), json!({"id": 3})]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_that_cannot_be_kept_up_says_so_until_it_can() {
    let lab = Lab::start().await;
    let space = Space::memory("brief").key("id", FieldType::Int);
    lab.admin().create_space(space.clone()).await.unwrap();
    lab.load("brief", [1]).await;
    let copy = LocalCopy::space(lab.router(), "brief")
        .transform(1, Some::<Row>)
        .subscribe()
        .await
        .unwrap();
    lab.router().space("brief").insert(json!({"id": 2})).await.unwrap();
    assert!(copy.sync().await.unwrap_err().to_string().contains("key [2]"));
    assert_eq!(copy.get::<Row>(1).unwrap_err().kind(), ErrorKind::Aborted);
    lab.load("brief", [2]).await;
    eventually("the mended row", async || copy.get::<Row>(2).ok().flatten()).await;

    lab.admin().drop_space("brief").await.unwrap();
    let is_gone = |error: &bucketry::Error| error.kind() == ErrorKind::NoSuchSpace;
    eventually("the drop", async || copy.get::<Row>(1).err().filter(is_gone)).await;
    lab.admin().create_space(space).await.unwrap();
    let rows = lab.load("brief", [3]).await;
    eventually("the new space", async || copy.get::<Row>(3).ok().flatten()).await;
    assert_eq!(rows_of(&copy, 1..=30), rows);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rewritable_space_has_no_copy() {
    let lab = Lab::builder().replicasets(1).start().await;
    let space = Space::memory("soft").key("id", FieldType::Int).rewritable();
    lab.admin().create_space(space).await.unwrap();
    let refusal = LocalCopy::space(lab.router(), "soft").subscribe().await.unwrap_err();
    assert!(refusal.to_string().contains("rewritable"), "{refusal}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_whose_runtime_has_ended_says_that_it_is_not_kept_up() {
    let lab = Lab::builder().replicasets(1).start().await;
    let address = lab.address("rs1", 0);
    let subscribe = async move {
        let router = bucketry::Router::connect([address]).await.unwrap();
        LocalCopy::space(&router, "kv").subscribe().await.unwrap()
    };
    let briefly = || tokio::runtime::Runtime::new().unwrap().block_on(subscribe);
    let copy = tokio::task::spawn_blocking(briefly).await.unwrap();
    lab.load("kv", [1]).await;
    assert!(copy.get::<Row>(1).unwrap_err().to_string().contains("not kept up"));
}
