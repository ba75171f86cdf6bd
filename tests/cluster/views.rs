//! A view equals a recomputation from its base, and moves do not disturb it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use bucketry::{
    Batch, ErrorKind, FieldType, LocalCopy, Page, Router, Space, Value, View, ViewFunction,
    ViewState, ViewStatus, Views,
};
use bucketry_core::journal::{Op, OpWriter, Ops};
use bucketry_core::{key, limits};
use bucketry_rpc::messages::{Fence, LoadCursor, ReadRows, WriteRows};
use bucketry_testkit::{Lab, LabBuilder, Row, Writers, eventually, within};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value as Json, json};
use tokio::task::JoinSet;

pub fn by_value(base: &str) -> View {
    View::new("by_value", base).key("value", FieldType::String)
}

pub async fn build(lab: &Lab, view: View, name: &str) -> Views {
    let views = Views::new(lab.router());
    views.create(view).await.unwrap();
    within("the view", views.wait(name)).await.unwrap();
    views
}

async fn status(views: &Views) -> ViewStatus {
    views.status().await.unwrap().pop().unwrap()
}

async fn sorted(rows: impl futures::Stream<Item = bucketry::Result<Json>>) -> Vec<String> {
    let mut rows: Vec<_> = rows.map_ok(|row| row.to_string()).try_collect().await.unwrap();
    rows.sort();
    rows
}

/// For a view that keeps every row whole.
async fn assert_mirrors(router: &Router, view: &str, base: &str) {
    let views = Views::new(router);
    within("the view", views.wait(view)).await.unwrap();
    let (theirs, own) = (sorted(router.space(base).scan()).await, sorted(views.scan(view)).await);
    let differing = own.iter().zip(&theirs).find(|(own, theirs)| own != theirs);
    assert_eq!((own.len(), differing), (theirs.len(), None));
}

/// The rows of `regions.csv`, or else rows of the same shape.
fn regions() -> Vec<Json> {
    let Some(data) = std::env::var_os(bucketry_testkit::installed::DATA) else {
        eprintln!("BUCKETRY_TEST_DATA is not set: made-up rows stand in for regions.csv");
        let row = |n| json!({"code": format!("R-{n}"), "iso_country": format!("C{}", n % 249)});
        return (0..3987).map(row).collect();
    };
    let mut file = csv::Reader::from_path(std::path::Path::new(&data).join("regions.csv")).unwrap();
    file.deserialize::<BTreeMap<String, String>>().map(|row| json!(row.unwrap())).collect()
}

async fn import(router: &Router, rows: impl IntoIterator<Item = Json>) {
    let mut batches = BTreeMap::<_, Batch>::new();
    for row in rows {
        let batch = batches.entry(router.bucket_id(&row["code"]).unwrap()).or_default();
        *batch = std::mem::take(batch).replace("regions", row);
    }
    let write = |(bucket, batch)| async move { router.batch(bucket, &batch).await.unwrap() };
    stream::iter(batches).for_each_concurrent(8, write).await;
}

/// Every `step`th row, in the country of the row `shift` places on.
fn relocated(rows: &[Json], step: usize, shift: usize) -> Vec<Json> {
    let moved = rows.iter().zip(rows.iter().cycle().skip(shift)).step_by(step);
    let relocate = |(row, host): (&Json, &Json)| {
        let mut row = row.clone();
        row["iso_country"] = host["iso_country"].clone();
        row
    };
    moved.map(relocate).collect()
}

pub async fn regions_by_country_equal_a_recomputation(plan: LabBuilder) {
    let space = Space::disk("regions").key("code", FieldType::String);
    let mut lab = plan.each(move |member| member.space(space.clone())).start().await;
    let (router, rows) = (lab.router().clone(), regions());
    let views = Views::new(&router);
    import(&router, rows.clone()).await;

    lab.add_replicaset("rs3").await;
    views
        .create(View::new("by_country", "regions").key("iso_country", FieldType::String))
        .await
        .unwrap();
    tokio::join!(
        import(&router, relocated(&rows, 2, 500)),
        import(&router, relocated(&rows, 3, 900))
    );
    lab.crash_and_restart("rs1", 0).await;
    assert_mirrors(&router, "by_country", "regions").await;
    lab.await_balance().await;

    // Each of these deposes the one before, which runs on; the second is killed as well.
    let mut builders = JoinSet::new();
    for term in 1..=3 {
        let fence = Fence(u64::MAX, term, 0);
        let (router, changes) = (router.clone(), relocated(&rows, 2, 300 * term as usize));
        let builder =
            builders.spawn(bucketry_views::run_view_builders(router.clone(), fence, vec![], drop));
        import(&router, changes).await;
        if term == 2 {
            builder.abort();
        }
    }
    for row in rows.iter().step_by(40) {
        router.space("regions").delete(&row["code"]).await.unwrap();
    }
    assert_mirrors(&router, "by_country", "regions").await;

    let mut expected = BTreeMap::<_, Vec<Json>>::new();
    for row in router.space("regions").scan::<Json>().try_collect::<Vec<_>>().await.unwrap() {
        expected.entry(row["iso_country"].as_str().unwrap().to_owned()).or_default().push(row);
    }
    for (country, mut rows) in expected {
        rows.sort_by_key(|row| row["code"].as_str().unwrap().to_owned());
        assert_eq!(views.get::<Json>("by_country", &country).await.unwrap(), rows);
    }
    let found = views.verify("by_country").await.unwrap();
    assert!(found.is_ok() && found.rows == 3887, "{found:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_view_equals_a_recomputation_after_imports_moves_and_lost_builders() {
    regions_by_country_equal_a_recomputation(Lab::builder().buckets(100)).await;
}

pub async fn rows_of_any_size_come_through(plan: LabBuilder) {
    let lab = plan.start().await;
    let overhead =
        Value::new(&Row::new(0, "x".repeat(1 << 16))).unwrap().as_msgpack().len() - (1 << 16);
    let sizes = [0, 1, 70_000, limits::ROW_BYTES - overhead];
    let rows = Vec::from_iter((0..).zip(sizes).map(|(id, size)| Row::new(id, "x".repeat(size))));
    let by_id = |name| View::new(name, "docs").key("id", FieldType::Int);
    let views = build(&lab, by_id("followed"), "followed").await;
    build(&lab, by_id("empty").fields([""; 0]), "empty").await;
    let dir = tempfile::tempdir().unwrap();
    let followed =
        LocalCopy::view(lab.router(), "followed").dir(dir.path()).subscribe().await.unwrap();
    for row in &rows {
        lab.router().space("docs").insert(row).await.unwrap();
    }
    build(&lab, by_id("scanned"), "scanned").await;
    let scanned = LocalCopy::space(lab.router(), "docs").subscribe().await.unwrap();
    followed.sync().await.unwrap();
    views.wait("empty").await.unwrap();
    for row in &rows {
        for view in ["followed", "scanned"] {
            assert!(
                views.get::<Row>(view, row.id).await.unwrap() == std::slice::from_ref(row),
                "{view}"
            );
        }
        for copy in [&followed, &scanned] {
            assert!(copy.get::<Row>(row.id).unwrap().as_ref() == Some(row), "{copy:?}");
        }
        assert_eq!(views.get::<Json>("empty", row.id).await.unwrap(), [json!({})]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_from_empty_to_16_mib_come_through_a_view_and_a_local_copy() {
    rows_of_any_size_come_through(Lab::builder()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_that_no_transaction_could_delete_together_leave_a_view() {
    let large = |row: Row| Row::new(row.id, "x".repeat(14 << 20));
    let fan = ViewFunction::new("fan", 1, move |row: Row| Ok::<_, String>(vec![large(row); 5]));
    let lab = Lab::builder().replicasets(1).each(move |it| it.view_function(fan.clone()));
    let lab = lab.start().await;
    lab.load("kv", [1]).await;
    let view = View::new("fan", "kv").function("fan", 1).key("id", FieldType::Int);
    let views = build(&lab, view, "fan").await;
    assert_eq!(views.get::<Value>("fan", 1).await.unwrap().len(), 5);
    lab.router().space("kv").delete(1).await.unwrap();
    within("the view", views.wait("fan")).await.unwrap();
    assert_eq!(views.get::<Value>("fan", 1).await.unwrap().len(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_row_is_written_once_and_a_move_writes_none() {
    let mut lab = Lab::start().await;
    lab.load("kv", 0..500).await;
    let views = build(&lab, by_value("kv"), "by_value").await;
    lab.load("kv", 400..1000).await;
    assert_mirrors(lab.router(), "by_value", "kv").await;
    assert_eq!(status(&views).await.rows_written, 1000);

    lab.add_replicaset("rs3").await;
    lab.admin().set_weight("rs1", 0.0).await.unwrap();
    lab.await_balance().await;
    lab.admin().remove_replicaset("rs1").await.unwrap();
    lab.router().space("kv").delete(0).await.unwrap();
    assert_mirrors(lab.router(), "by_value", "kv").await;
    let status = status(&views).await;
    assert_eq!(
        (status.state, status.rows_written, status.buckets_scanned),
        (ViewState::Ready, 1001, 30)
    );
    assert_eq!(Vec::from_iter(status.replicasets.iter().map(|it| &it.name)), ["rs2", "rs3"]);
    let (routing, feed) = (lab.router().inner(), format!("_view.by_value.{}", status.version));
    let kept = routing.to_owner(0, &LoadCursor { feed }, lab.router().deadline()).await.unwrap();
    assert!(kept.iter().all(|row| row.replicaset != 1), "{kept:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_build_goes_on_after_a_crash_without_starting_over() {
    let (calls, slow) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(true)));
    let (counter, is_slow) = (calls.clone(), slow.clone());
    let function = ViewFunction::new("same", 1, move |row: Row| {
        // The second half crawls until the crash, which therefore comes before the end.
        if counter.fetch_add(1, Relaxed) > 3000 && is_slow.load(Relaxed) {
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        Ok::<_, String>([row])
    });
    let mut lab = Lab::builder()
        .buckets(300)
        .each(move |it| it.view_function(function.clone()))
        .start()
        .await;
    lab.load("kv", 0..20_000).await;
    let views = Views::new(lab.router());
    views.create(by_value("kv").function("same", 1)).await.unwrap();
    eventually("progress", async || (status(&views).await.buckets_scanned >= 30).then_some(()))
        .await;
    assert_eq!(status(&views).await.state, ViewState::Building);
    assert_eq!(views.get::<Row>("by_value", "x").await.unwrap_err().kind(), ErrorKind::Blocked);
    lab.crash("rs1", 0);
    slow.store(false, Relaxed);
    let before = calls.load(Relaxed);
    lab.start_member("rs1", 0).await;
    assert_mirrors(lab.router(), "by_value", "kv").await;
    assert!(calls.load(Relaxed) - before < 19_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn readers_see_one_whole_version_while_definitions_change() {
    let lab = Lab::start().await;
    for id in 0..40 {
        lab.router().space("kv").insert(Row::new(id, id % 2)).await.unwrap();
    }
    let views = build(&lab, by_value("kv"), "by_value").await;
    let copy = LocalCopy::view(lab.router(), "by_value").subscribe().await.unwrap();
    let (reader, done) = (Views::new(&lab.new_router().await), AtomicBool::new(false));
    let check = |rows: Vec<Json>, count: usize| {
        let fields = |row: &Json| row.as_object().unwrap().len();
        assert!(
            rows.len() == count && rows.iter().all(|row| fields(row) == fields(&rows[0])),
            "{rows:?}"
        );
    };
    let get = async {
        while !done.load(Relaxed) {
            check(reader.get("by_value", "1").await.unwrap(), 20);
            check(copy.get_all("0").unwrap(), 20);
        }
    };
    let scan = async {
        while !done.load(Relaxed) {
            check(reader.scan("by_value").try_collect().await.unwrap(), 40);
        }
    };
    let change = async {
        for view in [by_value("kv"), by_value("kv").fields(["id"])].iter().cycle().take(10) {
            build(&lab, view.clone(), "by_value").await;
        }
        done.store(true, Relaxed);
    };
    tokio::join!(get, scan, change);
    copy.sync().await.unwrap();
    assert_eq!(copy.get::<Json>("1").unwrap(), Some(json!({"id": 1})));
    assert_eq!(views.status().await.unwrap().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_build_names_its_row_and_leaves_the_old_version_serving_and_current() {
    let words = ViewFunction::new("words", 1, |row: Row| match &*row.value {
        "bad" => Err("no such word"),
        text => Ok(Vec::from_iter(text.split_whitespace().map(|word| Row::new(row.id, word)))),
    });
    let function = words.clone();
    let lab =
        Lab::builder().each(move |member| member.view_function(function.clone())).start().await;
    let kv = lab.router().space("kv");
    for (id, value) in [(1, "to be or not to be"), (2, ""), (3, "bad")] {
        kv.insert(Row::new(id, value)).await.unwrap();
    }
    let views = build(&lab, by_value("kv"), "by_value").await;

    views.create(by_value("kv").function("words", 2)).await.unwrap();
    assert!(views.wait("by_value").await.unwrap_err().to_string().contains("version 2"));
    lab.await_alert("view_function_missing", "version 2").await;
    views.create(by_value("kv").function("words", 1)).await.unwrap();
    let failure = views.wait("by_value").await.unwrap_err();
    assert!(failure.to_string().contains("key [3]: no such word"), "{failure}");
    lab.await_alert("view_row_failed", "key [3]").await;
    let states =
        Vec::from_iter(views.status().await.unwrap().iter().map(|it| (it.serving, it.state)));
    assert_eq!(states, [(true, ViewState::Ready), (false, ViewState::Failed)]);
    kv.insert(Row::new(4, "to do")).await.unwrap();
    eventually("the old version", async || {
        views.get::<Row>("by_value", "to do").await.unwrap().pop()
    })
    .await;

    kv.delete(3).await.unwrap();
    views.wait("by_value").await.unwrap();
    let ids = views.get::<Row>("by_value", "to").await.unwrap().into_iter().map(|row| row.id);
    assert_eq!(Vec::from_iter(ids), [1, 1, 4]);
    eventually("no alert", async || {
        lab.admin().status().await.unwrap().alerts.is_empty().then_some(())
    })
    .await;
    assert_eq!(views.verify("by_value").await.unwrap_err().kind(), ErrorKind::NoSuchProcedure);
    assert_eq!(views.with_function(words).verify("by_value").await.unwrap().rows, 8);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_select_from_the_start_of_a_view_gives_none_of_its_bookkeeping() {
    let lab = Lab::builder().replicasets(1).buckets(1).start().await;
    lab.load("kv", 0..10).await;
    let version = status(&build(&lab, by_value("kv"), "by_value").await).await.version;
    let config = lab.new_router().await.inner().config();
    let space = &config.space(version).unwrap().name;
    for mut options in [json!({}), json!({"ge": []}), json!({"eq": []})] {
        options["whole_bucket"] = true.into();
        let page: Page<Value> = lab.router().call_ro(1, "select", (space, &options)).await.unwrap();
        assert_eq!(page.rows.len(), 10, "{options}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn verify_takes_lag_for_no_fault() {
    let lab = Lab::start().await;
    let mut rows = lab.load("kv", 0..500).await;
    let views = build(&lab, by_value("kv"), "by_value").await;
    let writers = Writers::start(lab.router(), "kv", 0..500);
    for _ in 0..3 {
        writers.progress().await;
        let found = views.verify("by_value").await.unwrap();
        assert!(found.is_ok() && found.rows > 0, "{found:?}");
    }
    writers.finish(&mut rows).await;
    assert_mirrors(lab.router(), "by_value", "kv").await;
    let in_passes = views.verify_within("by_value", 30_000).await.unwrap();
    assert!(in_passes.is_ok() && in_passes.rows == rows.len() as u64, "{in_passes:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn verify_finds_missing_wrong_and_ghost_rows_and_a_rebuild_mends_them() {
    let lab = Lab::builder().replicasets(1).buckets(1).start().await;
    lab.load("kv", 0..10).await;
    let views = build(&lab, by_value("kv"), "by_value").await;
    let (routing, spaces) = (lab.router().inner(), vec![status(&views).await.version]);
    let read = ReadRows {
        bucket: 1,
        spaces,
        after: None,
        bytes: 1 << 20,
        stamped: false,
        by_columns: false,
    };
    let page = routing.to_owner(1, &read, lab.router().deadline()).await.unwrap();
    let (mut ops, mut writer) = (Vec::new(), OpWriter::default());
    for (n, op) in Ops::new(&page.ops).take(3).enumerate() {
        let (space, Op::Row { key, after: Some(row), .. }) = op.unwrap() else { panic!() };
        let (mut key, mut row) = (key.to_vec(), row.to_vec());
        *row.last_mut().unwrap() = b'x';
        if n == 2 {
            let at = row.windows(3).position(|field| field == b"\xa1n\x00").unwrap();
            row[at + 2] = 1;
            key.pop();
            key::push(&mut key, bucketry_core::msgpack::Token::Int(1));
        }
        writer.push(
            &mut ops,
            space,
            Op::Row { key: &key, before: None, after: (n > 0).then_some(&row) },
        );
    }
    let damage = WriteRows { bucket: 1, ops: ops.into(), fence: Some(Fence(u64::MAX, 0, 0)) };
    routing.to_owner(1, &damage, lab.router().deadline()).await.unwrap();

    let found = views.verify("by_value").await.unwrap();
    assert_eq!((found.rows, found.missing, found.wrong, found.ghosts), (10, 1, 1, 1));
    assert!(found.examples[0].ends_with("for base row [0] is missing"), "{found:?}");
    views.rebuild("by_value").await.unwrap();
    assert!(views.verify("by_value").await.unwrap().is_ok());
    assert_mirrors(lab.router(), "by_value", "kv").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_view_that_meets_a_gap_is_built_again() {
    let same = ViewFunction::new("same", 1, |row: Row| Ok::<_, String>([row]));
    let has_function = Arc::new(AtomicBool::new(true));
    let switch = has_function.clone();
    let member = move |member: bucketry::StorageBuilder| {
        let member =
            member.log_retention(0).log_limit(2 << 20).tune(|it| it.checkpoint_bytes = 256 << 10);
        if switch.load(Relaxed) { member.view_function(same.clone()) } else { member }
    };
    let mut lab = Lab::builder().replicasets(1).each(member).start().await;
    let views = build(&lab, by_value("kv").function("same", 1), "by_value").await;
    let first = status(&views).await.version;
    has_function.store(false, Relaxed);
    lab.crash_and_restart("rs1", 0).await;
    lab.alert_with("\"same\"").await;
    eventually("the hold is lost", async || {
        lab.load("kv", 0..2000).await;
        lab.admin().status().await.unwrap().feeds.iter().any(|feed| feed.lost).then_some(())
    })
    .await;
    has_function.store(true, Relaxed);
    lab.crash_and_restart("rs1", 0).await;
    eventually("a new version", async || (status(&views).await.version > first).then_some(()))
        .await;
    assert_mirrors(lab.router(), "by_value", "kv").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dropped_view_leaves_no_row_hold_or_status() {
    let lab = Lab::start().await;
    lab.load("kv", 0..100).await;
    let views = build(&lab, by_value("kv"), "by_value").await;
    assert_eq!(lab.admin().drop_space("kv").await.unwrap_err().kind(), ErrorKind::Blocked);
    views.drop("by_value").await.unwrap();
    assert_eq!(views.status().await.unwrap(), []);
    assert_eq!(views.get::<Row>("by_value", "x").await.unwrap_err().kind(), ErrorKind::NotFound);
    eventually("only the base's rows", async || {
        let status = lab.admin().status().await.unwrap();
        let rows: u64 = status.replicasets.iter().map(|it| it.rows).sum();
        (rows == 100 && status.feeds.is_empty() && status.alerts.is_empty()).then_some(())
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_vouches_for_a_view_while_a_row_is_left_out_for_its_key() {
    let lab = Lab::start().await;
    lab.load("kv", 0..10).await;
    let views = build(&lab, by_value("kv"), "by_value").await;
    let of_view = LocalCopy::view(lab.router(), "by_value");
    let copy = of_view.clone().subscribe().await.unwrap();
    for value in [json!(7), json!(["7"]), json!("x".repeat(2000))] {
        lab.router().space("kv").replace(json!({"id": 3, "value": value})).await.unwrap();
        for outcome in [
            views.wait("by_value").await,
            views.scan::<Json>("by_value").try_collect::<Vec<_>>().await.map(drop),
            views.verify("by_value").await.map(drop),
            copy.sync().await,
            of_view.clone().subscribe().await.map(drop),
        ] {
            let error = outcome.unwrap_err();
            let names_the_row = error.to_string().contains("key [3]");
            assert!(error.kind() == ErrorKind::Blocked && names_the_row, "{error:?}");
        }
        // The row is under no key that can be asked for, so this answer is whole.
        assert_eq!(views.get::<Row>("by_value", Row::of(4).value).await.unwrap(), [Row::of(4)]);
        lab.load("kv", [3]).await;
        assert_mirrors(lab.router(), "by_value", "kv").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn no_key_of_a_view_is_read_while_its_function_fails_on_a_row() {
    let same = ViewFunction::new("same", 1, |row: Row| Ok::<_, String>([row]));
    let lab = Lab::builder().each(move |it| it.view_function(same.clone())).start().await;
    let kv = lab.router().space("kv");
    kv.insert(Row::new(1, "a")).await.unwrap();
    let views = build(&lab, by_value("kv").function("same", 1), "by_value").await;
    assert_eq!(views.get::<Row>("by_value", "a").await.unwrap().len(), 1);
    kv.insert(json!({"id": 2})).await.unwrap();
    let error = eventually("a refusal", async || views.get::<Row>("by_value", "a").await.err());
    assert!(error.await.to_string().contains("key [2]"));
    kv.replace(Row::new(2, "a")).await.unwrap();
    views.wait("by_value").await.unwrap();
    assert_eq!(views.get::<Row>("by_value", "a").await.unwrap().len(), 2);
}
