//! What an earlier release stored opens whole.
//!
//! `BUCKETRY_NEW_FIXTURE=tests/fixtures/N cargo test --test cluster fixtures` keeps what this
//! release writes.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use bucketry::{
    Backup, BucketEvent, BucketEventKind, Cursor, Engine, Event, Feed, FieldType, LocalCopy, Role,
    Select, Space, View, Views,
};
use bucketry_core::config::CATALOG_FORMAT;
use bucketry_testkit::net::{self, Net};
use bucketry_testkit::{Lab, LabBuilder, Row, eventually, files};
use futures::TryStreamExt;

const REPLICASETS: [&str; 2] = ["rs1", "rs2"];
/// The ids of the rows written before the checkpoint and the backup, and of those after.
const EARLY: std::ops::Range<u64> = 0..40;
const LATE: std::ops::Range<u64> = 40..60;

/// On the in-memory network, since members must come back on their addresses.
fn lab() -> LabBuilder {
    let indexed = Space::disk("indexed")
        .key("id", FieldType::Int)
        .index("by_value", [("value", FieldType::String)]);
    Lab::builder()
        .buckets(4)
        .on(&Net::default())
        .each(move |builder| builder.space(indexed.clone()))
}

fn rows(ids: impl Iterator<Item = u64>) -> BTreeMap<u64, Row> {
    ids.map(|id| (id, Row::of(id))).collect()
}

async fn load(lab: &Lab, ids: std::ops::Range<u64>) {
    for space in ["kv", "docs", "indexed"] {
        lab.load(space, ids.clone()).await;
    }
}

async fn write(fixture: &Path) {
    let mut lab = lab().start().await;
    let views = Views::new(lab.router());
    load(&lab, EARLY).await;
    lab.admin().add_user("operator", "fixture", Role::Admin).await.unwrap();
    views.create(View::new("by_value", "kv").key("value", FieldType::String)).await.unwrap();
    views.wait("by_value").await.unwrap();
    Backup::take(lab.router(), fixture.join("backup")).await.unwrap();
    let copy =
        LocalCopy::space(lab.router(), "kv").dir(lab.dir("copy", 0)).subscribe().await.unwrap();
    drop(copy);
    let mut feed = Feed::builder(lab.router()).name("audit").spaces(["kv"]).start().await.unwrap();
    feed.ack().await.unwrap();
    fs::write(fixture.join("cursor"), feed.cursor().to_string()).unwrap();
    drop(feed);
    for replicaset in REPLICASETS {
        lab.stop(replicaset, 0).await;
        lab.start_member(replicaset, 0).await;
    }
    load(&lab, LATE).await;

    // Bucket 3 is left to be cleaned up, and bucket 1 half copied.
    lab.admin().pause_rebalancer().await.unwrap();
    let (stuck, mut is_stuck) = tokio::sync::mpsc::unbounded_channel();
    let stall = move |event: BucketEvent| {
        let stalls = match event.kind() {
            BucketEventKind::DataRecv => event.txn().is_some_and(|tx| tx.engine() == Engine::Disk),
            kind => kind == BucketEventKind::DataGc,
        };
        let stalls = stalls && stuck.send(()).is_ok();
        async move { if stalls { std::future::pending().await } else { Ok(()) } }
    };
    lab.storage("rs2", 0).add_trigger("stall", stall).unwrap();
    lab.admin().move_bucket(3, "rs1").await.unwrap();
    is_stuck.recv().await;
    let admin = lab.admin();
    tokio::select! {
        outcome = admin.move_bucket(1, "rs2") => panic!("the move ended: {outcome:?}"),
        _ = is_stuck.recv() => {}
    }
    REPLICASETS.into_iter().for_each(|replicaset| lab.crash(replicaset, 0));
    for name in ["rs1", "rs2", "copy"] {
        // A crashed engine removes its last temporary files a moment later.
        let keep = async || copy_trimmed(&lab.dir(name, 0), &fixture.join(name)).ok();
        eventually("the files to rest", keep).await;
    }
}

async fn open(fixture: &Path) {
    let mut old = lab().empty();
    for name in ["rs1", "rs2", "copy"] {
        files::copy_dir(&fixture.join(name), &old.dir(name, 0)).unwrap();
    }
    for replicaset in REPLICASETS {
        old.start_member(replicaset, 0).await;
    }
    old.use_router(old.new_router().await);
    assert_eq!((old.owner(1).await, old.owner(3).await), ("rs1".into(), "rs1".into()));
    old.admin().resume_rebalancer().await.unwrap();
    old.await_balance().await;
    let is_raised =
        async || (old.admin().status().await.ok()?.format == CATALOG_FORMAT).then_some(());
    eventually("the catalog's format to rise", is_raised).await;
    assert_whole(&old, rows(EARLY.chain(LATE))).await;

    let cursor: Cursor = fs::read_to_string(fixture.join("cursor")).unwrap().parse().unwrap();
    let feed = || Feed::builder(old.router()).spaces(["kv"]).once();
    for feed in [feed().resume(cursor), feed().name("audit")] {
        let after = |event| async move {
            let Event::Change(change) = event else { return Ok(None) };
            change.after().map(|row| row.decode::<Row>().map(|row| (row.id, row))).transpose()
        };
        let changes: BTreeMap<_, _> =
            feed.start().await.unwrap().try_filter_map(after).try_collect().await.unwrap();
        assert_eq!(changes, rows(LATE));
    }
    let copy =
        LocalCopy::space(old.router(), "kv").dir(old.dir("copy", 0)).subscribe().await.unwrap();
    copy.sync().await.unwrap();
    assert!(EARLY.chain(LATE).all(|id| copy.get(id).unwrap() == Some(Row::of(id))));

    let mut restored = Lab::builder().each(|builder| builder.secret(net::SECRET)).empty();
    let members = restored.start_replicaset("rs1").await;
    let backup = Backup::open(fixture.join("backup")).await.unwrap();
    backup.restore([("rs1", members)]).credentials(net::credentials()).run().await.unwrap();
    restored.use_router(restored.storage("rs1", 0).router().await.unwrap());
    assert_whole(&restored, rows(EARLY)).await;
}

async fn assert_whole(lab: &Lab, expected: BTreeMap<u64, Row>) {
    for space in ["kv", "docs", "indexed"] {
        assert_eq!(lab.rows(space).await, expected, "{space}");
    }
    let (row, views) = (Row::of(7), Views::new(lab.router()));
    let by_value = Select::new().index("by_value").eq(&row.value);
    let found = lab.router().space("indexed").select::<Row>(row.id, &by_value).await.unwrap();
    assert_eq!(found.rows, std::slice::from_ref(&row));
    views.wait("by_value").await.unwrap();
    assert_eq!(views.get::<Row>("by_value", &row.value).await.unwrap(), [row]);
    assert_eq!(views.verify("by_value").await.unwrap().rows, expected.len() as u64);
    assert_eq!(lab.admin().users().await.unwrap().len(), 1);
}

/// Leaves out the 64 MiB of zeros that end an open journal of the LSM tree.
fn copy_trimmed(from: &Path, to: &Path) -> std::io::Result<()> {
    files::copy_dir(from, to)?;
    for journal in files::tree(to).iter().filter(|it| it.extension() == Some("jnl".as_ref())) {
        let content = fs::read(journal)?;
        let end = content.iter().rposition(|byte| *byte != 0).map_or(0, |at| at + 1);
        fs::write(journal, &content[..end])?;
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn what_this_release_stores_opens_whole() {
    let scratch = tempfile::tempdir().unwrap();
    let fixture =
        std::env::var_os("BUCKETRY_NEW_FIXTURE").map_or(scratch.path().into(), PathBuf::from);
    fs::create_dir_all(&fixture).unwrap();
    write(&fixture).await;
    open(&fixture).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn what_release_0_1_stored_opens_whole() {
    open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/1")).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn what_catalog_format_2_stored_opens_whole() {
    open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/2")).await;
}
