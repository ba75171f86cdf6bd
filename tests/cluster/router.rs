//! Calls, rows and errors, as an application sees them.

use std::time::Duration;

use bucketry::{
    Abort, Batch, Cluster, ErrorKind, FieldType, Page, Router, Select, Space, Txn, Update, Value,
};
use bucketry_testkit::{Lab, Row, TIME_LIMIT};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Order {
    account: u64,
    id: u64,
    total: i64,
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_are_found_by_their_key_with_and_without_a_socket() {
    let lab = Lab::builder().link(Default::default()).start().await;
    let space = Space::disk("orders").key("account", FieldType::Int).key("id", FieldType::Int);
    lab.admin().create_space(space.shard_key(["account"])).await.unwrap();
    let by_socket = bucketry_rpc::wire::Link { always_socket: true, ..Default::default() };
    let by_socket = Router::builder([lab.address("rs2", 0)]).link(by_socket).timeout(TIME_LIMIT);
    for (account, router) in [(7, lab.router().clone()), (8, by_socket.connect().await.unwrap())] {
        let (orders, order) = (router.space("orders"), |id, total| Order { account, id, total });
        orders.insert(order(1, 10)).await.unwrap();
        assert_eq!(orders.insert(order(1, 0)).await.unwrap_err().kind(), ErrorKind::AlreadyExists);
        let batch = Batch::new().insert("orders", order(2, 20)).replace("orders", order(3, 30));
        router.batch(router.bucket_id(&account).unwrap(), &batch).await.unwrap();
        let updated = orders.update((account, 2), &Update::new().add("total", 5)).await;
        assert_eq!(updated.ok(), Some(order(2, 25)));
        orders.delete((account, 3)).await.unwrap();
        assert_eq!(orders.get::<Order>((account, 3)).await.unwrap(), None);
        let stored = orders.get::<Value>((account, 1)).await.unwrap();
        assert_eq!(stored, Value::new(&order(1, 10)).ok());

        let select = Select::new().limit(1);
        let first: Page<Order> = orders.select(account, &select).await.unwrap();
        let second = orders.select(account, &select.after(&first.next.unwrap())).await.unwrap();
        assert_eq!([first.rows, second.rows], [[order(1, 10)], [order(2, 25)]]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_router_learns_of_spaces_made_and_remade_after_it_connected() {
    let lab = Lab::start().await;
    let names = lab.new_router().await.space("names");
    let error = names.get::<Row>(1).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NoSuchSpace);
    assert!(error.to_string().contains("kv"), "{error}");

    lab.admin().create_space(Space::memory("names").key("id", FieldType::Int)).await.unwrap();
    names.insert(Row::new(1, "one")).await.unwrap();
    lab.admin().drop_space("names").await.unwrap();
    lab.admin().create_space(Space::memory("names").key("value", FieldType::String)).await.unwrap();
    names.insert(Row::new(2, "two")).await.unwrap();
    assert_eq!(names.get("two").await.unwrap(), Some(Row::new(2, "two")));
    assert_eq!(names.count().await.unwrap(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_router_that_slept_through_a_drain_finds_every_row() {
    let mut lab = Lab::start().await;
    let rows = lab.load("kv", 0..200).await;
    let sleeper = lab.new_router().await.space("kv");
    assert_eq!(sleeper.count().await.unwrap(), 200);
    lab.add_replicaset("rs3").await;
    lab.admin().set_weight("rs1", 0.0).await.unwrap();
    lab.await_balance().await;
    lab.admin().remove_replicaset("rs1").await.unwrap();
    lab.stop("rs1", 0).await;
    for (id, row) in rows {
        assert_eq!(sleeper.get(id).await.unwrap(), Some(row));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_outlasts_its_timeout_is_rolled_back_and_not_run_again() {
    let (started, mut starts) = tokio::sync::mpsc::unbounded_channel();
    let hang = move |tx: Txn, (id,): (u64,)| {
        started.send(()).unwrap();
        async move {
            tx.insert("kv", Row::of(id)).await?;
            std::future::pending::<Result<(), Abort>>().await
        }
    };
    let lab = Lab::builder().each(move |node| node.procedure("hang", hang.clone())).start().await;
    let (kv, bucket) = (lab.router().space("kv"), lab.router().bucket_id(&7).unwrap());
    assert_eq!(kv.count().await.unwrap(), 0);
    let hasty = lab.router().with_timeout(Duration::from_secs(2));
    let error = hasty.call_rw::<()>(bucket, "hang", (7,)).await.unwrap_err();
    // Under load the member's answer may miss the caller's deadline.
    assert!(matches!(error.kind(), ErrorKind::Timeout | ErrorKind::UnknownOutcome), "{error:?}");
    kv.insert(Row::of(7)).await.unwrap();
    starts.recv().await.unwrap();
    assert!(starts.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_cut_off_by_a_crash_has_an_unknown_outcome() {
    let (started, mut starts) = tokio::sync::mpsc::unbounded_channel();
    let hang = move |_: Txn, (): ()| {
        started.send(()).unwrap();
        std::future::pending::<Result<(), Abort>>()
    };
    let lab = Lab::builder().each(move |node| node.procedure("hang", hang.clone()));
    let mut lab = lab.start().await;
    let router = lab.router().clone();
    let call = tokio::spawn(async move { router.call_rw::<()>(30, "hang", ()).await });
    starts.recv().await.unwrap();
    lab.crash_and_restart("rs2", 0).await;
    assert_eq!(call.await.unwrap().unwrap_err().kind(), ErrorKind::UnknownOutcome);
    assert!(starts.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn connecting_to_a_waiting_member_suggests_init_and_init_can_be_repeated() {
    let mut lab = Lab::builder().empty();
    let address = lab.start_member("rs1", 0).await;
    let hasty = Router::builder([&address]).timeout(Duration::from_secs(3));
    let error = hasty.connect().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotInitialized);
    assert!(error.to_string().contains("bucketry init"), "{error}");

    let connecting = tokio::spawn(Router::builder([&address]).timeout(TIME_LIMIT).connect());
    for _ in 0..2 {
        Cluster::init([("rs1", [&address])]).await.unwrap();
    }
    assert_eq!(connecting.await.unwrap().unwrap().bucket_count(), 3000);
}

#[tokio::test]
async fn what_cannot_be_an_address_is_refused_without_a_wait() {
    for address in ["http://127.0.0.1:1", "127.0.0.1:1,127.0.0.1:2", "127.0.0.1", ""] {
        let error = Router::connect([address]).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    }
}
