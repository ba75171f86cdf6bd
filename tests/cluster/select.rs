//! `select`, in a procedure and through a router.

use bucketry::ErrorKind::{InvalidInput, LimitExceeded};
use bucketry::FieldType::{Int, String as Text};
use bucketry::{Abort, Batch, Page, Select, Space, Txn, Update, Value};
use bucketry_testkit::{Lab, LabBuilder, Row};
use serde_json::{Value as Json, json};

use crate::procedures::assert_refused;

fn with_orders(plan: LabBuilder) -> LabBuilder {
    let orders = Space::memory("orders").key("account", Int).key("id", Int).shard_key(["account"]);
    let orders = orders.index("by_state", [("state", Text)]);
    plan.replicasets(1).each(move |member| member.space(orders.clone()))
}

fn ids(page: Page<Json>) -> Vec<u64> {
    page.rows.iter().map(|row| row["id"].as_u64().unwrap()).collect()
}

/// Starts a cluster of two buckets, where the two accounts that it returns share bucket 1. The
/// first has the orders 0 to 1500, and the second 0 to 4; those below 3 are open.
async fn two_accounts(plan: LabBuilder) -> (Lab, u64, u64) {
    let lab = with_orders(plan).buckets(2).start().await;
    let [big, small] = lab.ids_in(1).take(2).collect::<Vec<_>>()[..] else { unreachable!() };
    let mut batch = Batch::new();
    for (account, id) in (0..1501).map(|id| (big, id)).chain((0..5).map(|id| (small, id))) {
        let order = json!({"account": account, "id": id, "state": (id < 3).then_some("open")});
        batch = batch.replace("orders", order);
    }
    lab.router().batch(1, &batch).await.unwrap();
    (lab, big, small)
}

async fn read_orders(tx: Txn, (how, account): (String, u64)) -> Result<Vec<u64>, Abort> {
    let (all, open) = (Select::new(), Select::new().index("by_state").eq("open"));
    let select = match how.as_str() {
        "eq" => all.eq(account),
        "between" => all.ge((account, 1)).lt((account, 3)),
        "below" => all.shard_key(account).lt(3),
        "open" => open.shard_key(account),
        "open in the bucket" => open.whole_bucket(),
        "anyone's open" => open,
        "from" => all.ge(account),
        _ => return Ok(vec![tx.count("orders").await?]),
    };
    let page = tx.select("orders", &select).await?;
    let count = tx.count_selected("orders", &select).await?;
    assert_eq!((page.rows.len() as u64, &page.next), (count, &None));
    Ok(ids(page))
}

pub async fn selects_give_every_row_of_one_shard_key(plan: LabBuilder) {
    let (lab, big, small) = two_accounts(plan.each(|it| it.procedure("read", read_orders))).await;
    let read =
        async |how, account| lab.router().call_ro::<Vec<u64>>(1, "read", (how, account)).await;
    assert_eq!(read("eq", big).await.unwrap(), Vec::from_iter(0..1501));
    assert_eq!(read("between", big).await.unwrap(), [1, 2]);
    assert_eq!(read("below", small).await.unwrap(), [0, 1, 2]);
    assert_eq!(read("open", small).await.unwrap(), [0, 1, 2]);
    assert_eq!(read("open in the bucket", small).await.unwrap(), [0, 1, 2, 0, 1, 2]);
    for how in ["anyone's open", "from", "count"] {
        assert_refused(read(how, small).await, InvalidInput, "whole_bucket");
    }
    for how in ["eq", "between", "open"] {
        let stranger = lab.ids_in(2).next().unwrap();
        assert_refused(read(how, stranger).await, InvalidInput, "belongs to bucket 2");
    }

    let orders = lab.router().space("orders");
    let select = async |account, select| ids(orders.select(account, &select).await.unwrap());
    let by_state = || Select::new().index("by_state");
    assert_eq!(select(big, Select::new()).await, Vec::from_iter(0..1501));
    assert_eq!(select(big, Select::new().lt(3)).await, [0, 1, 2]);
    assert_eq!(select(big, Select::new().lt((big, 3))).await, [0, 1, 2]);
    assert_eq!(select(big, Select::new().eq(big)).await, [big]);
    assert_eq!(select(small, Select::new().gt(2).descending()).await, [4, 3]);
    assert_eq!(select(small, by_state().gt(("open", 0))).await, [1, 2]);
    assert_eq!(select(small, by_state().eq(None::<&str>)).await, [3, 4]);

    let next = orders.select::<Json>(big, &Select::new().limit(2)).await.unwrap().next.unwrap();
    assert_eq!(select(big, Select::new().limit(3).after(&next)).await, [2, 3, 4]);
    for (account, other) in
        [(small, Select::new()), (big, by_state()), (big, Select::new().descending())]
    {
        let refused = orders.select::<Json>(account, &other.after(&next)).await;
        assert_refused(refused, InvalidInput, "continuation");
    }
    let elsewhere = lab.router().space("kv").select::<Json>(big, &Select::new().after(&next)).await;
    assert_refused(elsewhere, InvalidInput, "continuation");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_select_gives_every_row_of_one_shard_key_or_is_refused() {
    selects_give_every_row_of_one_shard_key(Lab::builder()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_select_in_a_procedure_is_never_cut_short_by_size() {
    let first = async |tx: Txn, (limit,): (usize,)| {
        let page = tx.select::<()>("kv", &Select::new().whole_bucket().limit(limit)).await?;
        Ok(page.rows.len())
    };
    let lab = Lab::builder().replicasets(1).buckets(1);
    let lab = lab.each(move |member| member.procedure("first", first)).start().await;
    for id in 0..9 {
        lab.router().space("kv").replace(Row::new(id, "x".repeat(8 << 20))).await.unwrap();
    }
    assert_eq!(lab.router().call_ro::<usize>(1, "first", (5,)).await.unwrap(), 5);
    assert_refused(lab.router().call_ro::<()>(1, "first", (9,)).await, LimitExceeded, "64 MiB");
    let all = lab.router().call_ro::<()>(1, "select", ("kv", json!({"whole_bucket": true}))).await;
    assert_refused(all, LimitExceeded, "`limit` and `after`");
}

#[tokio::test(flavor = "multi_thread")]
async fn select_pages_through_bounds_and_indexes_in_both_directions() {
    let lab = with_orders(Lab::builder()).buckets(1).start().await;
    let state = |id| if id % 2 == 0 { "open" } else { "paid" };
    let orders = (0..30).map(|id| json!({"account": id / 10, "id": id, "state": state(id)}));
    let batch = orders.fold(Batch::new(), |batch, order| batch.insert("orders", order));
    lab.router().batch(1, &batch).await.unwrap();
    lab.router()
        .space("orders")
        .update::<Value>((0, 1), &Update::new().remove("state"))
        .await
        .unwrap();
    let ids = async |select: Select| {
        let (mut ids, mut select) = (Vec::new(), select.whole_bucket().limit(3));
        loop {
            let mut options = Vec::new();
            select.write(&mut options).unwrap();
            let arguments = ("orders", Value::from_msgpack(options).unwrap());
            let page: Page<Json> = lab.router().call_ro(1, "select", arguments).await.unwrap();
            assert!(!page.rows.is_empty() || ids.is_empty(), "a continuation led to an empty page");
            ids.extend(page.rows.iter().map(|row| row["id"].as_u64().unwrap()));
            let Some(next) = page.next else { return ids };
            select = select.after(&next);
        }
    };
    assert_eq!(ids(Select::new().eq(1)).await, (10..20).collect::<Vec<_>>());
    assert_eq!(ids(Select::new().eq(1).gt((1, 13)).ge(0)).await, (14..20).collect::<Vec<_>>());
    assert_eq!(
        ids(Select::new().gt(0).le((2, 21)).descending()).await,
        (10..22).rev().collect::<Vec<_>>()
    );
    assert_eq!(ids(Select::new().ge(2).lt(1)).await, [0; 0]);
    assert_eq!(ids(Select::new().index("by_state").eq(("paid", 0))).await, [3, 5, 7, 9]);
    assert_eq!(ids(Select::new().index("by_state").lt("open")).await, [1]);
}

pub async fn a_select_by_shard_key_gives_no_row_of_another(plan: LabBuilder) {
    let orders = Space::disk("orders").key("id", Int).key("account", Int).shard_key(["account"]);
    let orders = orders.index("by_account", [("account", Int)]).index("by_day", [("day", Int)]);
    let lab = plan.replicasets(1).buckets(1).start().await;
    lab.admin().create_space(orders).await.unwrap();
    // More than one scan's worth of other rows lies between two of account 7.
    let order = |id: u64| json!({"id": id, "account": 7 + id % 1100, "day": id % 3});
    let batch = (0..4000).fold(Batch::new(), |batch, id| batch.insert("orders", order(id)));
    lab.router().batch(1, &batch).await.unwrap();
    let pages = async |account, select: Select| {
        let (mut pages, mut select) = (Vec::new(), select.limit(2));
        loop {
            let page = lab.router().space("orders").select::<Json>(account, &select).await.unwrap();
            pages.push(Vec::from_iter(page.rows.iter().map(|row| row["id"].as_u64().unwrap())));
            let Some(next) = page.next else { return pages };
            select = select.after(&next);
        }
    };
    let by = |index| Select::new().index(index);
    assert_eq!(pages(7, Select::new()).await, [[0, 1100], [2200, 3300]]);
    assert_eq!(pages(7, Select::new().lt(3300).descending()).await, [vec![2200, 1100], vec![0]]);
    assert_eq!(pages(7, by("by_account").descending()).await, [[3300, 2200], [1100, 0]]);
    assert_eq!(pages(7, by("by_day")).await, [[0, 3300], [2200, 1100]]);
    assert_eq!(pages(7, by("by_account").eq(8)).await, [[0; 0]]);
    assert_eq!(pages(6, Select::new()).await, [[0; 0]]);

    lab.admin().create_space(Space::disk("names").key("name", Text)).await.unwrap();
    let long = lab.router().space("names").select::<Json>("x".repeat(70_000), &Select::new()).await;
    assert_refused(long, LimitExceeded, "shard key");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_select_by_shard_key_gives_only_its_rows_in_any_order() {
    a_select_by_shard_key_gives_no_row_of_another(Lab::builder()).await;
}
