//! Typed names, `modify`, the errors of procedures, and mistakes that are refused at once.

use std::collections::{BTreeSet, HashMap};
use std::error::Error as _;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use bucketry::FieldType::Int;
use bucketry::{
    Abort, Batch, Error, ErrorKind, Procedure, Router, Select, ShardKey, Space, SpaceName, Storage,
    Txn, Value,
};
use bucketry_testkit::{Lab, LabBuilder};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::procedures::assert_refused;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Account {
    id: u64,
    balance: i64,
}

const ACCOUNTS: SpaceName<u64, Account> = SpaceName::new("accounts");
const DEPOSIT: Procedure<(u64, i64), i64> = Procedure::new("deposit");
const TOTAL: Procedure<(), i64> = Procedure::new("total").read_only();

fn bank() -> LabBuilder {
    Lab::builder().replicasets(1).buckets(3).each(|member| {
        member
            .space(Space::memory(ACCOUNTS).key("id", Int))
            .procedure(DEPOSIT, |tx: Txn, (id, amount)| async move {
                let account = tx.modify(ACCOUNTS, id, |account| account.balance += amount).await?;
                Ok(account.balance)
            })
            .procedure(TOTAL, |tx, ()| async move {
                let page = tx.select(ACCOUNTS, &Select::new().whole_bucket()).await?;
                Ok(page.rows.iter().map(|account| account.balance).sum())
            })
    })
}

#[tokio::test(flavor = "multi_thread")]
async fn typed_and_plain_names_reach_the_same_rows_and_procedures() {
    #[derive(Serialize)]
    struct AccountId(u64);
    impl ShardKey for AccountId {}

    let lab = bank().start().await;
    let (router, accounts) = (lab.router(), lab.router().space(ACCOUNTS));
    assert_refused(router.call(&7, DEPOSIT, (7, 1)).await, ErrorKind::NotFound, "insert it");
    accounts.insert(Account { id: 7, balance: 0 }).await.unwrap();
    assert_eq!(router.call(&7, DEPOSIT, (7, 100)).await.unwrap(), 100);
    assert_eq!(router.call(&AccountId(7), DEPOSIT, &(7, 1)).await.unwrap(), 101);
    let name = String::from("deposit");
    let balance: i64 = router.call(&7, &name, (7, 1)).await.unwrap();
    assert_eq!(accounts.get(7).await.unwrap().unwrap().balance, balance);
    let plain = router.space("accounts").get::<Account>(7).await.unwrap();
    assert_eq!(plain, Some(Account { id: 7, balance }));
    assert_eq!(router.map(TOTAL, ()).await.unwrap().values().sum::<i64>(), balance);

    let as_read = router.call(&7, DEPOSIT.read_only(), (7, 1)).await;
    assert_refused(as_read, ErrorKind::AccessDenied, "a read call cannot write");
    let bucket = router.bucket_id(&7).unwrap();
    router.batch(bucket, &Batch::new().delete(ACCOUNTS, 7)).await.unwrap();
    assert_eq!(router.call(&7, TOTAL, ()).await.unwrap(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn modify_keeps_the_bytes_of_all_that_it_does_not_change() {
    let lab = bank().start().await;
    // The id and the unknown field are in wider forms than serde would choose.
    let row = |balance: u8| {
        let parts: [&[u8]; 3] =
            [b"\x83\xa3new\xcd\0\x01\xa7balance", &[balance], b"\xa2id\xcc\x07"];
        Value::from_msgpack(parts.concat()).unwrap()
    };
    let (router, bucket) = (lab.router(), lab.router().bucket_id(&7).unwrap());
    router.batch(bucket, &Batch::new().replace_value("accounts", &row(1))).await.unwrap();
    router.call(&7, DEPOSIT, (7, 2)).await.unwrap();
    assert_eq!(router.space("accounts").get(7).await.unwrap(), Some(row(3)));
}

#[derive(Serialize, Deserialize)]
struct Cart {
    id: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    note: Option<String>,
    #[serde(default, alias = "old_visits")]
    visits: u32,
    #[serde(default)]
    items: Vec<Item>,
    #[serde(default)]
    by_name: HashMap<String, Item>,
    #[serde(default)]
    tags: BTreeSet<u8>,
}

#[derive(Serialize, Deserialize)]
struct Item {
    sku: u8,
    count: u8,
}

#[tokio::test(flavor = "multi_thread")]
async fn modify_keeps_unknown_fields_in_nested_maps_and_arrays() {
    let edit = async |tx: Txn, (how,): (String,)| {
        let change = |cart: &mut Cart| match &*how {
            "nothing" => {}
            "unset" => cart.note = None,
            "visit" => cart.visits += 1,
            "named" => cart.by_name.get_mut("a").unwrap().count = 9,
            "edit" => cart.items[1].count = 9,
            "reverse" => cart.items.reverse(),
            "remove and edit" => {
                cart.items.remove(0);
                cart.items[0].count = 9;
            }
            "rotate" => {
                cart.items.remove(0);
                cart.items.push(Item { sku: 3, count: 1 });
            }
            "tag" => drop(cart.tags.insert(0)),
            _ => cart.id += 1,
        };
        tx.modify("kv", 1, change).await?;
        Ok(())
    };
    let lab = Lab::builder().replicasets(1).buckets(1);
    let lab = lab.each(move |member| member.procedure("edit", edit)).start().await;
    let edited = async |mut row: Json, how: &str| {
        row["id"] = 1.into();
        lab.router().space("kv").replace(&row).await?;
        lab.router().call_rw::<()>(1, "edit", (how,)).await?;
        let mut row: Json = lab.router().space("kv").get(1).await?.unwrap();
        row.as_object_mut().unwrap().remove("id");
        Ok::<_, Error>(row)
    };
    let item = |sku: u8, count: u8| json!({"sku": sku, "count": count, "new": sku});
    let two = json!({"items": [item(1, 1), item(2, 1)]});
    for (row, how, expected) in [
        (json!({"new": 1}), "nothing", json!({"new": 1})),
        (json!({"new": 1, "note": "x"}), "unset", json!({"new": 1})),
        (json!({"new": 1}), "visit", json!({"new": 1, "visits": 1})),
        (json!({"by_name": {"a": item(1, 1)}}), "named", json!({"by_name": {"a": item(1, 9)}})),
        (two.clone(), "edit", json!({"items": [item(1, 1), item(2, 9)]})),
        (two.clone(), "reverse", json!({"items": [item(2, 1), item(1, 1)]})),
        (two.clone(), "remove and edit", json!({"items": [item(2, 9)]})),
        (two.clone(), "rotate", json!({"items": [item(2, 1), {"sku": 3, "count": 1}]})),
        (json!({"tags": [3, 1, 1]}), "tag", json!({"tags": [0, 1, 3]})),
    ] {
        assert_eq!(edited(row, how).await.unwrap(), expected, "{how}");
    }
    let invalid = ErrorKind::InvalidInput;
    assert_refused(edited(json!({}), "key").await, invalid, "cannot change the key");
    assert_refused(edited(json!({"old_visits": 1}), "visit").await, invalid, "would not read");
}

#[derive(Debug, thiserror::Error)]
enum AppError {
    #[error("the store failed")]
    Wrapped(#[source] Error),
    #[error(transparent)]
    Transparent(#[from] Error),
    #[error("no funds")]
    NoFunds,
}

#[tokio::test(flavor = "multi_thread")]
async fn an_error_keeps_its_kind_inside_an_applications_own() {
    let has_lost = Arc::new(AtomicBool::new(false));
    let fail = move |tx: Txn, (how,): (String,)| {
        let has_lost = has_lost.clone();
        async move {
            let missing = tx.get::<()>("absent", 1).await.unwrap_err();
            match &*how {
                "wrapped" => Err(AppError::Wrapped(missing))?,
                "transparent" => Err(AppError::from(missing))?,
                "anyhow" => Err(anyhow::Error::from(missing))?,
                "context" => Err(missing).context("in a deposit")?,
                "own" => Err(AppError::NoFunds)?,
                _ if has_lost.swap(true, Ordering::Relaxed) => Ok(()),
                _ => Err(Abort::from(AppError::from(Error::of(ErrorKind::Busy, "a conflict")))),
            }
        }
    };
    let lab = bank().each(move |member| member.procedure("fail", fail.clone())).start().await;
    let call = async |how: &str| lab.router().call_rw::<()>(1, "fail", (how,)).await;
    assert_refused(call("wrapped").await, ErrorKind::NoSuchSpace, "the store failed");
    for how in ["transparent", "anyhow", "context"] {
        assert_refused(call(how).await, ErrorKind::NoSuchSpace, "absent");
    }
    assert_refused(call("own").await, ErrorKind::Aborted, "no funds");
    call("conflict").await.unwrap();
}

#[tokio::test]
async fn a_failed_file_is_the_source_and_a_report_names_it_once() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let member = Storage::builder("rs1").dir(file.path().join("data")).listen("127.0.0.1:0");
    let error = member.start().await.unwrap_err();
    let source = error.source().unwrap().downcast_ref::<std::io::Error>().unwrap();
    assert_eq!(source.kind(), std::io::ErrorKind::NotADirectory);
    assert_eq!(format!("{:#}", anyhow::Error::from(error)).matches("os error").count(), 1);
}

#[cfg(feature = "postgres")]
#[tokio::test]
async fn an_option_of_the_other_engine_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let url = format!("host={}", dir.path().display());
    let member = || Storage::builder("rs1").listen("127.0.0.1:0").postgres(&url);
    for (member, option) in [
        (member().durability(bucketry::Durability::Write), "`durability`"),
        (member().dir(dir.path()), "`dir`"),
        (member().log_retention(1), "`log_retention`"),
        (member().log_limit(1), "`log_limit`"),
        (member().disk_cache(1), "`disk_cache`"),
    ] {
        assert_refused(member.start().await, ErrorKind::InvalidInput, option);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_procedure_can_read_its_own_bucket_through_a_router_but_not_write_to_it() {
    let slot = Arc::new(OnceLock::<Router>::new());
    let shared = slot.clone();
    let nested = move |_: Txn, (how, id): (String, u64)| {
        let router = shared.get().unwrap().clone();
        async move {
            match &*how {
                "read" => assert_eq!(router.space(ACCOUNTS).get(id).await?, None),
                "write" => router.space(ACCOUNTS).replace(Account { id, balance: 1 }).await?,
                _ => drop(router.map(DEPOSIT, (id, 1)).await?),
            }
            Ok(())
        }
    };
    let lab = bank().each(move |member| member.procedure("nested", nested.clone())).start().await;
    let router = slot.get_or_init(|| lab.router().clone());
    let (own, other) = (lab.ids_in(1).next().unwrap(), lab.ids_in(2).next().unwrap());
    for how in ["write", "map"] {
        let refused = router.call_rw::<()>(1, "nested", (how, own)).await;
        assert_refused(refused, ErrorKind::InvalidInput, "use its transaction");
    }
    router.call_rw::<()>(1, "nested", ("read", own)).await.unwrap();
    router.call_rw::<()>(1, "nested", ("write", other)).await.unwrap();
    router.call_ro::<()>(1, "nested", ("write", own)).await.unwrap();
}
