//! Forming a cluster, and keeping its schema.

use bucketry::{Cluster, ErrorKind, FieldType, Space, Storage};
use bucketry_testkit::{Lab, Row, eventually};

#[tokio::test(flavor = "multi_thread")]
async fn init_is_safe_to_repeat_and_refuses_another_shape() {
    let mut lab = Lab::start().await;
    let rows = lab.load("kv", 0..100).await;
    lab.admin().move_bucket(1, "rs2").await.unwrap();
    let [rs1, rs2] = ["rs1", "rs2"].map(|name| (name, [lab.address(name, 0)]));
    Cluster::init([rs2.clone(), rs1.clone()]).await.unwrap();
    let resized = Cluster::builder([rs1.clone(), rs2.clone()]).bucket_count(31).init().await;
    assert!(resized.unwrap_err().to_string().contains("30 buckets"));
    let rs3 = ("rs3", [lab.start_member("rs3", 0).await]);
    let grown = Cluster::init([rs3, rs1, rs2]).await;
    assert!(grown.unwrap_err().to_string().contains("replicaset add"));
    assert_eq!((lab.owner(1).await, lab.rows("kv").await), ("rs2".to_owned(), rows));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_of_another_name_or_cluster_is_refused() {
    let (mut lab, other) = (Lab::builder().replicasets(1).start().await, Lab::start().await);
    let foreign = lab.admin().add_replicaset("rs2", [other.address("rs2", 0)]).await.unwrap_err();
    assert!(foreign.to_string().contains("another cluster"), "{foreign}");
    let waiting = lab.start_member("rs3", 0).await;
    let misnamed = lab.admin().add_replicaset("rs2", [waiting]).await.unwrap_err();
    assert!(misnamed.to_string().contains("started for replicaset \"rs3\""), "{misnamed}");
    assert_eq!(lab.admin().status().await.unwrap().replicasets.len(), 1);

    lab.stop("rs1", 0).await;
    let renamed =
        Storage::builder("rs9").dir(lab.dir("rs1", 0)).listen("127.0.0.1:0").start().await;
    assert!(renamed.unwrap_err().to_string().contains("belongs to replicaset \"rs1\""));
}

#[tokio::test(flavor = "multi_thread")]
async fn code_creates_absent_spaces_cannot_change_one_and_drops_none() {
    let mut lab = Lab::start().await;
    let rows = lab.load("kv", 0..100).await;
    lab.stop("rs2", 0).await;
    let bare = || Storage::builder("rs2").dir(lab.dir("rs2", 0)).listen(lab.address("rs2", 0));
    let changed = bare().space(Space::memory("kv").key("id", FieldType::String)).start().await;
    assert_eq!(changed.unwrap_err().kind(), ErrorKind::SchemaMismatch);

    let _rs2 = bare().space(Space::memory("new").key("id", FieldType::Int)).start().await.unwrap();
    assert_eq!(lab.load("new", 0..100).await, lab.rows("new").await);
    assert_eq!(lab.rows("kv").await, rows);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_space_that_is_dropped_and_created_again_is_empty_even_where_a_member_was_down() {
    let mut lab = Lab::start().await;
    let space = Space::disk("scratch").key("id", FieldType::Int);
    lab.admin().create_space(space.clone()).await.unwrap();
    lab.load("scratch", 0..100).await;
    lab.crash("rs2", 0);
    lab.admin().drop_space("scratch").await.unwrap();
    lab.admin().create_space(space).await.unwrap();
    lab.start_member("rs2", 0).await;
    let count = async || lab.router().space("scratch").count().await.ok().filter(|rows| *rows == 0);
    eventually("the config reaches rs2", count).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_and_moves_go_on_while_the_catalog_is_down() {
    let mut lab = Lab::builder().replicasets(3).start().await;
    let id = lab.ids_in(11).next().unwrap();
    lab.crash("rs1", 0);
    let router = lab.new_router().await;
    router.space("kv").replace(&Row::of(id)).await.unwrap();
    router.admin().move_bucket(11, "rs3").await.unwrap();
    assert_eq!(router.space("kv").get(id).await.unwrap(), Some(Row::of(id)));
}

#[tokio::test(flavor = "multi_thread")]
async fn every_acknowledged_write_survives_a_crash_and_a_shutdown() {
    let mut lab = Lab::start().await;
    let rows = (lab.load("kv", 0..2000).await, lab.load("docs", 0..2000).await);
    lab.crash_and_restart("rs1", 0).await;
    lab.stop("rs2", 0).await;
    lab.start_member("rs2", 0).await;
    assert_eq!((lab.rows("kv").await, lab.rows("docs").await), rows);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_members_own_router_needs_no_address() {
    let lab = Lab::builder().link(Default::default()).start().await;
    let router = lab.storage("rs2", 0).router().await.unwrap();
    let rows = lab.load("kv", 0..100).await;
    assert_eq!(router.space("kv").count().await.unwrap(), rows.len() as u64);
}

#[tokio::test(flavor = "multi_thread")]
async fn one_member_cannot_count_twice_under_two_addresses() {
    let mut lab = Lab::builder().each(|builder| builder.listen("127.0.0.1:0")).empty();
    let address = lab.start_member("rs1", 0).await;
    let twice =
        Cluster::init([("rs1", [address.replace("127.0.0.1", "localhost"), address])]).await;
    assert!(twice.unwrap_err().to_string().contains("the same member"));
}
