//! Procedures, built-in and an application's own.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bucketry::FieldType::Int;
use bucketry::{Abort, Error, ErrorKind, Space, Txn, Update, Value};
use bucketry_testkit::{Lab, LabBuilder, Row};
use serde_json::{Value as Json, json};

/// One bucket, so that any keys can meet in a transaction.
async fn one_bucket() -> Lab {
    let builder = Lab::builder().replicasets(1).buckets(1);
    builder.each(|it| it.procedure("write_both", write_both).procedure("bump", bump)).start().await
}

async fn write_both(tx: Txn, (id, then): (u64, String)) -> Result<u64, Abort> {
    tx.replace("kv", Row::of(id)).await?;
    tx.replace("docs", Row::of(id)).await?;
    match then.as_str() {
        "abort" => Err(Abort::new("no funds").with_code(7).with_payload(Value::new(&[1, 2])?)),
        "fail" => Ok("x".parse()?),
        "panic" => panic!("a procedure's bug"),
        "hang" => std::future::pending().await,
        _ => Ok(tx.count("kv").await? + tx.count("docs").await?),
    }
}

async fn bump(tx: Txn, (): ()) -> Result<(), Abort> {
    let old = tx.get::<Row>("docs", 0).await?.map_or(Ok(0), |row| row.value.parse::<u64>())?;
    tokio::task::yield_now().await;
    Ok(tx.replace("docs", Row::new(0, old + 1)).await?)
}

pub fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Error>, kind: ErrorKind, text: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_error_a_panic_or_a_deadline_rolls_back_every_space() {
    let lab = one_bucket().await;
    let call = async |then: &str| lab.router().call_rw::<u64>(1, "write_both", (1, then)).await;
    let abort = call("abort").await.unwrap_err();
    assert_eq!(
        (abort.kind(), abort.code(), abort.to_string()),
        (ErrorKind::Aborted, Some(7), "no funds".into())
    );
    assert_eq!(abort.payload().unwrap().decode::<[u8; 2]>().unwrap(), [1, 2]);
    assert_refused(call("fail").await, ErrorKind::Aborted, "invalid digit");
    assert_refused(call("panic").await, ErrorKind::Aborted, "a procedure's bug");
    let hasty = lab.router().with_timeout(Duration::from_millis(300));
    let late = hasty.call_rw::<u64>(1, "write_both", (1, "hang")).await.unwrap_err();
    assert!(matches!(late.kind(), ErrorKind::Timeout | ErrorKind::UnknownOutcome), "{late:?}");
    assert_eq!(lab.router().call_rw::<u64>(1, "write_both", (2, "commit")).await.unwrap(), 2);
    assert_eq!(lab.rows("docs").await.into_keys().collect::<Vec<_>>(), [2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_procedures_lose_no_update() {
    let lab = one_bucket().await;
    let calls = (0..200).map(|_| lab.router().call_rw::<()>(1, "bump", ()));
    futures::future::try_join_all(calls).await.unwrap();
    assert_eq!(lab.rows("docs").await[&0].value, "200");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_kept_past_its_procedure_gives_an_error_and_holds_nothing() {
    let kept = Arc::new(Mutex::new(None));
    let slot = kept.clone();
    let keep = move |tx: Txn, (): ()| {
        *slot.lock().unwrap() = Some(tx);
        async { Ok(()) }
    };
    let lab =
        Lab::builder().buckets(1).each(move |b| b.procedure("keep", keep.clone())).start().await;
    lab.router().call_rw::<()>(1, "keep", ()).await.unwrap();
    let tx: Txn = kept.lock().unwrap().take().unwrap();
    assert_refused(tx.replace("kv", Row::of(1)).await, ErrorKind::InvalidInput, "has ended");
    assert_eq!(lab.load("kv", [2]).await, lab.rows("kv").await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_call_is_refused_by_name_and_changes_nothing() {
    use ErrorKind::*;
    let lab = Lab::builder().each(|builder| builder.procedure("bump", bump)).start().await;
    let (id, stranger) = (lab.ids_in(1).next().unwrap(), lab.ids_in(2).next().unwrap());
    let rows = lab.load("kv", [id]).await;
    let nested = (0..64).fold(json!(1), |inner, _| json!([inner]));
    let cases = [
        ("replace", json!(["kv", {"id": stranger}]), InvalidInput, "belongs to bucket 2"),
        ("get", json!(["kv", stranger]), InvalidInput, "belongs to bucket 2"),
        ("replace", json!(["kv", {"id": "1"}]), InvalidInput, "type int"),
        ("replace", json!(["kv", {"name": 1}]), InvalidInput, "key field \"id\""),
        ("replace", json!(["kv", [id]]), InvalidInput, "a row is a map"),
        ("replace", json!(["kv", {"id": id, "deep": nested}]), LimitExceeded, "nesting"),
        (
            "replace",
            json!(["kv", {"id": id, "big": "x".repeat(16 << 20)}]),
            LimitExceeded,
            "16 MiB",
        ),
        ("replace", json!(["kw", {"id": id}]), NoSuchSpace, "kv"),
        ("replace", json!(["kv"]), InvalidInput, "replace(space, row)"),
        ("insert", json!(["kv", {"id": id}]), AlreadyExists, "already has key"),
        (
            "update",
            json!(["kv", id, {"set": {"id": stranger}}]),
            InvalidInput,
            "cannot change the key",
        ),
        ("update", json!(["kv", id, {"add": {"value": 1}}]), InvalidInput, "must be numbers"),
        ("update", json!(["kv", id, {"value": 1}]), InvalidInput, "changes are {set:"),
        ("update", json!(["docs", id, {}]), NotFound, "insert it first"),
        ("select", json!(["kv", {"limt": 1}]), InvalidInput, "no option \"limt\""),
        ("select", json!(["kv", {"eq": id, "after": "zz"}]), InvalidInput, "continuation"),
        ("select", json!(["kv", {"eq": id, "descending": 1}]), InvalidInput, "descending"),
        ("select", json!(["kv", {"eq": stranger}]), InvalidInput, "belongs to bucket 2"),
        ("select", json!(["kv"]), InvalidInput, "whole_bucket"),
        ("select", json!(["kv", {"shard_key": id, "whole_bucket": true}]), InvalidInput, "one of"),
        ("select", json!(["kv", {"shard_key": id, "lt": id + 1}]), InvalidInput, "another value"),
        (
            "batch",
            json!([[["delete", "kv", id], ["insert", "kv", {}]]]),
            InvalidInput,
            "operation 2",
        ),
        ("replace", json!(["_cluster", {"id": 1}]), InvalidInput, "bucket 0"),
        ("bump", json!([1, 2]), InvalidInput, "bad arguments"),
        ("bunp", json!([]), NoSuchProcedure, "bump"),
    ];
    for (procedure, arguments, kind, text) in cases {
        assert_refused(lab.router().call_rw::<Value>(1, procedure, arguments).await, kind, text);
    }
    let in_a_read = lab.router().call_ro::<Value>(1, "delete", ("kv", id)).await;
    assert_refused(in_a_read, AccessDenied, "a read call cannot write");
    assert_eq!(lab.rows("kv").await, rows);
}

#[tokio::test(flavor = "multi_thread")]
async fn update_sets_adds_and_removes_fields() {
    let lab = one_bucket().await;
    let kv = lab.router().space("kv");
    kv.insert(&json!({"id": 1, "hits": 5, "ratio": 0.5, "old": true, "max": u64::MAX}))
        .await
        .unwrap();
    let changes =
        Update::new().set("name", "a").add("hits", -7).add("ratio", 1).set("new", 2).remove("old");
    let row: Json = kv.update(1, &changes).await.unwrap();
    assert_eq!(
        row,
        json!({"id": 1, "hits": -2, "ratio": 1.5, "max": u64::MAX, "name": "a", "new": 2})
    );
    assert_refused(
        kv.update::<Json>(1, &Update::new().add("max", 1)).await,
        ErrorKind::InvalidInput,
        "64 bits",
    );
    assert_eq!(kv.get(1).await.unwrap(), Some(row));
    kv.delete(1).await.unwrap();
    kv.delete(1).await.unwrap();
    assert_eq!(kv.count().await.unwrap(), 0);
}

pub async fn add_keeps_a_fields_type_or_is_refused(plan: LabBuilder) {
    let lab = plan.replicasets(1).buckets(1).start().await;
    let kv = lab.router().space("kv");
    let add = async |old: &Value, field, amount: &Value| {
        let row = |n: &Value| BTreeMap::from([("id", Value::new(&1).unwrap()), ("n", n.clone())]);
        kv.replace(row(old)).await.unwrap();
        let outcome = kv.update::<()>(1, &Update::new().add(field, amount)).await;
        let mut now: BTreeMap<String, Value> = kv.get(1).await.unwrap().unwrap();
        assert!(now.len() == 2 && (outcome.is_ok() || now["n"] == *old), "{now:?}");
        outcome.map(|()| now.remove("n").unwrap())
    };
    let of = |json: Json| Value::new(&json).unwrap();
    // Tarantool's decimals with two digits on each side of the point.
    let decimal = |digits: [u8; 3]| Value::from_msgpack([[0xd6, 1, 2], digits].concat()).unwrap();
    let (price, debt) = (decimal([0x01, 0x05, 0x0c]), decimal([0x02, 0x07, 0x5d]));
    for (old, amount, sum) in [
        (of(json!(i64::MAX - 1)), of(json!(1)), of(json!(i64::MAX))),
        (of(json!(u64::MAX - 1)), of(json!(1)), of(json!(u64::MAX))),
        (of(json!(5)), of(json!(1e15)), of(json!(1_000_000_000_000_005u64))),
        (of(json!(0.5)), of(json!(2)), of(json!(2.5))),
        (of(json!(null)), of(json!(2)), of(json!(2))),
        (of(json!("0.10")), of(json!(0.2)), of(json!("0.30"))),
        (of(json!("0.10")), Value::new(&0.2f32).unwrap(), of(json!("0.30"))),
        (
            of(json!("12345678901234567890.12")),
            of(json!("-0.125")),
            of(json!("12345678901234567889.995")),
        ),
        (price.clone(), of(json!(1)), decimal([0x01, 0x15, 0x0c])),
        (price.clone(), debt, decimal([0x01, 0x02, 0x5d])),
    ] {
        assert_eq!(add(&old, "n", &amount).await.unwrap(), sum, "{old:?} + {amount:?}");
    }
    for (old, field, amount, cause) in [
        (json!(i64::MAX), "n", of(json!(1)), "64 bits"),
        (json!(i64::MIN), "n", of(json!(-1)), "64 bits"),
        (json!(5), "n", of(json!(0.5)), "whole number"),
        (json!(5), "n", price, "whole number"),
        (json!(5), "n", of(json!("1")), "must be numbers"),
        (json!(5), "m", of(json!(1)), "no field \"m\""),
        (json!(f64::MAX), "n", of(json!(f64::MAX)), "not finite"),
        (json!("9".repeat(38)), "n", of(json!(1)), "38 digits"),
        (json!(true), "n", of(json!(1)), "must be numbers"),
    ] {
        assert_refused(add(&of(old), field, &amount).await, ErrorKind::InvalidInput, cause);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn add_is_exact_or_changes_nothing() {
    add_keeps_a_fields_type_or_is_refused(Lab::builder()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn wrong_arguments_name_the_procedure_and_both_types_and_a_result_can_be_discarded() {
    let bare = async |_: Txn, id: u64| Ok(id);
    let lab = Lab::builder().replicasets(1).buckets(1);
    let lab = lab.each(move |it| it.procedure("bare", bare).procedure("both", write_both));
    let (lab, invalid) = (lab.start().await, ErrorKind::InvalidInput);
    let router = lab.router();
    let expected = r#""both" takes (u64, String), but was given (a string, an int)"#;
    assert_refused(router.call_rw::<u64>(1, "both", ("x", 1)).await, invalid, expected);
    assert_eq!(router.call_rw::<u64>(1, "bare", (7,)).await.unwrap(), 7);
    assert_eq!(router.call_rw::<u64>(1, "bare", 7).await.unwrap(), 7);
    assert_refused(router.call_rw::<u64>(1, "bare", "x").await, invalid, "takes u64");
    router.call_rw::<()>(1, "both", (1, "commit")).await.unwrap();
    assert_eq!(router.space("kv").count().await.unwrap(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_local_space_stays_when_its_writers_bucket_leaves() {
    let notes = Space::disk("notes").key("id", Int).local();
    let lab = Lab::builder().each(move |builder| builder.space(notes.clone())).start().await;
    lab.router().call_rw::<bool>(1, "replace", ("notes", Row::of(7))).await.unwrap();
    lab.admin().move_bucket(1, "rs2").await.unwrap();
    let note = async |bucket| {
        lab.router().call_ro::<Option<Row>>(bucket, "get", ("notes", 7)).await.unwrap()
    };
    assert_eq!((note(1).await, note(2).await), (None, Some(Row::of(7))));
}
