//! A backup of a running cluster comes up elsewhere.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bucketry::{
    Abort, Backup, Batch, Credentials, ErrorKind, Feed, FieldType, Role, Router, Space,
    StorageBuilder, Txn, Update, Views,
};
use bucketry_core::journal::{Op, OpWriter};
use bucketry_core::value;
use bucketry_rpc::messages::WriteRows;
use bucketry_testkit::{Lab, LabBuilder, Row, within};
use futures::TryStreamExt;
use serde_json::{Value as Json, json};

use crate::views::{build, by_value};

/// Backs a cluster up, and restores it onto `rs3` and `rs4` of a new lab.
pub async fn restored(old: &Router, plan: LabBuilder, buckets: u32) -> Lab {
    let (dir, mut new) = (tempfile::tempdir().unwrap(), plan.empty());
    let backup = Backup::take(old, dir.path()).await.unwrap();
    backup
        .restore(waiting(&mut new, &["rs3", "rs4"]).await)
        .bucket_count(buckets)
        .run()
        .await
        .unwrap();
    new.use_router(new.new_router().await);
    new
}

async fn waiting(lab: &mut Lab, names: &[&str]) -> Vec<(String, Vec<String>)> {
    let mut replicasets = Vec::new();
    for name in names {
        replicasets.push((name.to_string(), lab.start_replicaset(name).await));
    }
    replicasets
}

async fn rows(router: &Router, space: &str) -> BTreeMap<u64, Row> {
    router.space(space).scan::<Row>().map_ok(|row| (row.id, row)).try_collect().await.unwrap()
}

fn with_notes(member: StorageBuilder) -> StorageBuilder {
    let note = async |tx: Txn, (id, text): (u64, Option<String>)| {
        if let Some(text) = text {
            tx.replace("notes", &Row::new(id, text)).await?;
        }
        Ok::<_, Abort>(tx.get::<Row>("notes", id).await?)
    };
    member.space(Space::memory("notes").key("id", FieldType::Int).local()).procedure("note", note)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_taken_under_writes_and_moves_has_each_bucket_once_and_whole() {
    let mut lab = Lab::builder().buckets(4).start().await;
    let docs = lab.load("docs", 0..30_000).await;
    lab.admin().create_space(Space::memory("zoo").key("id", FieldType::Int)).await.unwrap();
    // These two rows of a bucket lie several pages apart, and their counts are always equal.
    let ids = Vec::from_iter((1..=4).map(|bucket| (bucket, lab.ids_in(bucket).next().unwrap())));
    for (bucket, id) in &ids {
        let row = json!({"id": id, "n": 0});
        lab.router()
            .batch(*bucket, &Batch::new().insert("kv", &row).insert("zoo", &row))
            .await
            .unwrap();
    }
    let (router, done, dir) =
        (lab.router().clone(), AtomicBool::new(false), tempfile::tempdir().unwrap());
    let count = async {
        for (bucket, id) in ids.iter().cycle().take_while(|_| !done.load(Relaxed)) {
            let one = Update::new().add("n", 1);
            router
                .batch(*bucket, &Batch::new().update("kv", id, &one).update("zoo", id, &one))
                .await
                .unwrap();
        }
    };
    lab.add_replicaset("rs3").await;
    let moves = async {
        for to in ["rs1", "rs2", "rs3"].iter().cycle().take_while(|_| !done.load(Relaxed)) {
            // The rebalancer may have the bucket on its way already.
            router.admin().move_bucket(1, to).await.ok();
        }
    };
    let take = async {
        let backup = Backup::take(&router, dir.path()).await;
        done.store(true, Relaxed);
        backup.unwrap()
    };
    let ((), (), backup) = within("the backup", async { tokio::join!(count, moves, take) }).await;
    assert_eq!(backup.rows(), 30_008);

    let mut new = Lab::builder().empty();
    let replicasets = waiting(&mut new, &["one"]).await;
    Backup::open(dir.path()).await.unwrap().restore(replicasets).run().await.unwrap();
    let router = new.new_router().await;
    assert_eq!(rows(&router, "docs").await, docs);
    for (_, id) in ids {
        let counted = router.space("kv").get::<Json>(id).await.unwrap();
        assert!(counted.is_some() && counted == router.space("zoo").get(id).await.unwrap());
    }
    assert!(router.admin().check().await.unwrap().is_ok());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_brings_back_spaces_views_settings_local_rows_and_users() {
    let lab = Lab::builder().each(with_notes).start().await;
    let orders = Space::disk("orders")
        .key("id", FieldType::Int)
        .index("by_value", [("value", FieldType::String)]);
    lab.admin().create_space(orders).await.unwrap();
    let mut kv = lab.load("kv", 0..500).await;
    // Enough for more than one file.
    for row in (0..4).map(|id| Row::new(id, "x".repeat(12 << 20))) {
        lab.router().space("kv").replace(&row).await.unwrap();
        kv.insert(row.id, row);
    }
    let orders = lab.load("orders", 0..100).await;
    build(&lab, by_value("orders"), "by_value").await;
    lab.router().call_rw::<Row>(30, "note", (1, "of rs2")).await.unwrap();
    Feed::builder(lab.router()).name("audit").start().await.unwrap();
    lab.admin().pause_rebalancer().await.unwrap();
    lab.admin().set_weight("rs2", 3.0).await.unwrap();
    let spaces = lab.admin().spaces().await.unwrap();
    lab.admin().add_user("root", "secret", Role::Admin).await.unwrap();
    let login = async |address: String, user| {
        Router::builder([address])
            .credentials(Credentials::new(user, "secret"))
            .connect()
            .await
            .unwrap()
    };
    let root = login(lab.address("rs1", 0), "root").await;
    root.admin().add_user("app", "secret", Role::Write).await.unwrap();
    let dir = tempfile::tempdir().unwrap();
    let refusal = Backup::take(&login(lab.address("rs1", 0), "app").await, dir.path()).await;
    assert_eq!(refusal.unwrap_err().kind(), ErrorKind::AccessDenied);
    let backup = Backup::take(&root, dir.path()).await.unwrap();
    assert_eq!(backup.replicasets()[1], ("rs2".to_owned(), vec![lab.address("rs2", 0)]));
    drop(lab);

    let mut new = Lab::builder().each(with_notes).empty();
    let restored = backup.restore(waiting(&mut new, &["rs1", "rs2"]).await).run().await.unwrap();
    assert_eq!(restored.rows, kv.len() as u64 + 100);
    assert!(matches!(&restored.left_out[..], [feed] if feed.contains("audit")), "{restored:?}");
    let app = login(new.address("rs1", 0), "app").await;
    assert!((rows(&app, "kv").await, rows(&app, "orders").await) == (kv, orders));
    assert_eq!(app.admin().spaces().await.unwrap(), spaces);
    let views = Views::new(&app);
    within("the view", views.wait("by_value")).await.unwrap();
    assert_eq!(views.get::<Row>("by_value", Row::of(7).value).await.unwrap(), [Row::of(7)]);
    let note = async |bucket| app.call_rw::<Option<Row>>(bucket, "note", (1, ())).await.unwrap();
    assert_eq!((note(1).await, note(30).await), (None, Some(Row::new(1, "of rs2"))));
    let status = app.admin().status().await.unwrap();
    assert_eq!((status.rebalancer.paused, status.replicasets[1].weight), (true, 3.0));
    assert_eq!(Feed::names(&app).await.unwrap(), [""; 0]);
}

async fn write_as_a_restore_does(router: &Router, row: &Row) {
    let (config, encoded) = (router.inner().config(), value::encode(row).unwrap());
    let (space, mut ops) = (&**config.space_named("kv").unwrap(), Vec::new());
    let key = space.key_of_row(&encoded).unwrap().stored();
    let put = Op::Row { key: &key, before: None, after: Some(&encoded) };
    OpWriter::default().push(&mut ops, space.into(), put);
    let bucket = router.bucket_id(&row.id).unwrap();
    let write = WriteRows { bucket, ops: ops.into(), fence: None };
    router.inner().to_owner(bucket, &write, router.deadline()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_can_be_repeated_and_never_overwrites_newer_rows() {
    let lab = Lab::start().await;
    let kv = lab.load("kv", 0..300).await;
    let dir = tempfile::tempdir().unwrap();
    let backup = Backup::take(lab.router(), dir.path()).await.unwrap();
    let itself = backup.restore(backup.replicasets()).run().await.unwrap_err();
    assert_eq!(itself.kind(), ErrorKind::AlreadyExists);

    let mut new = Lab::builder().empty();
    let restore = backup.restore(waiting(&mut new, &["a", "b", "c"]).await);
    let (part, aside) = (dir.path().join("rows-000001"), dir.path().join("aside"));
    std::fs::rename(&part, &aside).unwrap();
    assert_eq!(restore.clone().run().await.unwrap_err().kind(), ErrorKind::Corrupt);
    let router = new.new_router().await;
    let hasty = router.with_timeout(Duration::from_millis(500)).space("kv");
    let read = hasty.get::<Row>(5).await.unwrap_err();
    let write = hasty.insert(Row::new(5, "would be overwritten")).await.unwrap_err();
    assert!([read, write].iter().all(|it| it.to_string().contains("restore has not finished")));
    write_as_a_restore_does(&router, &Row::new(5, "as if half restored")).await;
    std::fs::rename(&aside, &part).unwrap();
    for _ in 0..2 {
        assert_eq!(restore.clone().run().await.unwrap().rows, 300);
        assert_eq!(rows(&router, "kv").await, kv);
    }
    router.space("kv").replace(Row::new(5, "newer")).await.unwrap();
    assert_eq!(restore.run().await.unwrap_err().kind(), ErrorKind::AlreadyExists);
    assert_eq!(router.space("kv").get(5).await.unwrap(), Some(Row::new(5, "newer")));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_or_incomplete_backup_is_refused_by_file_name() {
    let lab = Lab::builder().replicasets(1).start().await;
    let [dir, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    for (rows, dir) in [(10, &dir), (20, &other)] {
        lab.load("kv", 0..rows).await;
        Backup::take(lab.router(), dir.path()).await.unwrap();
    }
    let taken = Backup::take(lab.router(), dir.path()).await.unwrap_err();
    assert_eq!(taken.kind(), ErrorKind::AlreadyExists);
    let refused = async |file: &Path, content: Option<Vec<u8>>| {
        let intact = std::fs::read(file).unwrap();
        content.map_or_else(|| std::fs::remove_file(file), |it| std::fs::write(file, it)).unwrap();
        let error = Backup::open(dir.path()).await.unwrap_err();
        assert!(error.to_string().contains(file.to_str().unwrap()), "{error}");
        std::fs::write(file, intact).unwrap();
        error.kind()
    };
    for file in ["manifest", "rows-000001"].map(|name| dir.path().join(name)) {
        let intact = std::fs::read(&file).unwrap();
        let flipped = |at: usize| {
            Vec::from_iter((0..).zip(&intact).map(|(n, byte)| byte ^ (u8::from(n == at) * 4)))
        };
        for content in
            [None, Some(vec![]), Some(intact[..intact.len() / 2].to_vec()), Some(flipped(40))]
        {
            assert_eq!(refused(&file, content).await, ErrorKind::Corrupt);
        }
        assert_eq!(refused(&file, Some(flipped(7))).await, ErrorKind::UnsupportedVersion);
    }
    let foreign = std::fs::read(other.path().join("rows-000001")).unwrap();
    assert_eq!(refused(&dir.path().join("rows-000001"), Some(foreign)).await, ErrorKind::Corrupt);
    assert_eq!(Backup::open(dir.path()).await.unwrap().rows(), 10);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_view_whose_base_is_newer_than_the_backup_is_left_out() {
    let lab = Lab::builder().replicasets(1).start().await;
    let kv = lab.load("kv", 0..10).await;
    lab.admin().create_space(Space::memory("late").key("id", FieldType::Int)).await.unwrap();
    build(&lab, by_value("late"), "by_value").await;
    let dir = tempfile::tempdir().unwrap();
    Backup::take(lab.router(), dir.path()).await.unwrap();

    // As if the space had been created between the backup's last row and its look at the catalog.
    let path = dir.path().join("manifest");
    let mut file = std::fs::read(&path).unwrap();
    let rmpv::Value::Map(mut manifest) = rmpv::decode::read_value(&mut &file[8..]).unwrap() else {
        panic!("a manifest is a map")
    };
    match manifest.iter_mut().find(|(name, _)| name.as_str() == Some("tallies")) {
        Some((_, rmpv::Value::Map(tallies))) => drop(tallies.pop()),
        other => panic!("{other:?}"),
    }
    file.truncate(8);
    rmpv::encode::write_value(&mut file, &rmpv::Value::Map(manifest)).unwrap();
    file.extend(crc32c::crc32c(&file).to_be_bytes());
    std::fs::write(path, file).unwrap();

    let mut new = Lab::builder().empty();
    let restore = Backup::open(dir.path()).await.unwrap().restore(waiting(&mut new, &["a"]).await);
    let left_out = restore.run().await.unwrap().left_out;
    assert_eq!(left_out, [r#"view "by_value": its base is newer than the backup"#]);
    assert_eq!(rows(&new.new_router().await, "kv").await, kv);
}

#[tokio::test(start_paused = true)]
async fn a_restore_waits_for_silent_members_as_long_as_it_is_told() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/1/backup");
    let members = [("rs1", [silent.local_addr().unwrap().to_string()])];
    let restore = Backup::open(sample).await.unwrap().restore(members);
    let began = tokio::time::Instant::now();
    let error = restore.timeout(Duration::from_secs(100)).run().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!((90..=101).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_others_are_backed_up_when_the_catalog_s_replicaset_is_gone() {
    let mut lab = Lab::builder().replicasets(3).buckets(6).start().await;
    let mut kv = lab.load("kv", 0..300).await;
    lab.admin().pause_rebalancer().await.unwrap();
    for (bucket, to) in [(1, "rs2"), (3, "rs1"), (4, "rs3")] {
        lab.admin().move_bucket(bucket, to).await.unwrap();
    }
    build(&lab, by_value("kv"), "by_value").await;
    lab.crash("rs1", 0);
    let survivor = Router::connect([lab.address("rs2", 0)]).await.unwrap();
    let survivor = survivor.with_timeout(Duration::from_secs(2));
    let dir = tempfile::tempdir().unwrap();
    let refusal = Backup::take(&survivor, dir.path()).await.unwrap_err();
    assert!(refusal.to_string().contains("take_partial"), "{refusal}");
    Backup::take_partial(&survivor, dir.path()).await.unwrap();

    let backup = Backup::open(dir.path()).await.unwrap();
    let lacks = "all rows of buckets 2-3, and any local spaces of rs1";
    assert_eq!(backup.missing().unwrap().to_string(), lacks);
    let mut new = Lab::builder().empty();
    let restored = backup.restore(waiting(&mut new, &["one"]).await).run().await.unwrap();
    assert_eq!(restored.left_out, [format!("{lacks}: the backup is partial")]);
    kv.retain(|id, _| ![2, 3].contains(&survivor.bucket_id(id).unwrap()));
    let router = new.new_router().await;
    assert_eq!(rows(&router, "kv").await, kv);
    within("the view", Views::new(&router).wait("by_value")).await.unwrap();
    assert!(router.admin().check().await.unwrap().is_ok());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_reports_the_users_and_weights_that_it_leaves_out() {
    let (lab, new) = tokio::join!(Lab::start(), Lab::builder().replicasets(1).start());
    lab.admin().dedicate_replicaset("rs2", 1).await.unwrap();
    let [old_router, new_router] =
        [lab.storage("rs1", 0), new.storage("rs1", 0)].map(|it| it.router());
    let (old_router, new_router) = (old_router.await.unwrap(), new_router.await.unwrap());
    old_router.admin().add_user("old", "secret", Role::Admin).await.unwrap();
    new_router.admin().add_user("new", "secret", Role::Admin).await.unwrap();
    let dir = tempfile::tempdir().unwrap();
    let backup = Backup::take(&old_router, dir.path()).await.unwrap();
    let restore = backup.restore([("rs1", [new.address("rs1", 0)])]);
    let restored = restore.credentials(Credentials::new("new", "secret")).run().await.unwrap();
    let what = restored.left_out.iter().map(|line| line.split_once(':').unwrap().0);
    assert_eq!(
        Vec::from_iter(what),
        ["weights and locks", "the dedication of rs2 to bucket 1", r#"user "old""#]
    );
}

#[tokio::test]
async fn stored_backups_say_whether_they_are_partial() {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    assert_eq!(Backup::open(fixtures.join("1/backup")).await.unwrap().missing(), None);
    let partial = Backup::open(fixtures.join("2/partial-backup")).await.unwrap();
    let buckets = Vec::from_iter(partial.missing().unwrap().buckets.iter());
    assert_eq!((partial.rows(), buckets), (10, vec![1, 2]));
}
