//! Each stated limit holds just below, and refuses by name just above.

use std::sync::Arc;

use bucketry::{ErrorKind, FieldType, Gateway, Limits, Result, Space, Txn, Update, Value};
use bucketry_core::limits::{FRAME_BYTES, KEY_BYTES, NESTING, ROW_BYTES};
use bucketry_core::msgpack::{Token, Write};
use bucketry_rpc::wire::{Dialer, Link};
use bucketry_tasks::deadline_in;
use bucketry_testkit::{Lab, Row, TIME_LIMIT, eventually, within};
use futures::future::try_join_all;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, limit: &str) {
    let error = outcome.err().expect("a refusal");
    assert!(
        error.kind() == ErrorKind::LimitExceeded && error.to_string().contains(limit),
        "{error:?}"
    );
}

fn row_with(id: u8, value: &[u8]) -> Value {
    let mut row = Vec::new();
    row.map(2).str("id").int(id).str("v").raw(value);
    Value::trusted(row)
}

fn row_of_size(id: u8, bytes: usize) -> Value {
    let row = row_with(id, Vec::new().token(Token::Bin(&vec![7; bytes - 12])));
    assert_eq!(row.as_msgpack().len(), bytes);
    row
}

#[tokio::test]
async fn keys_rows_and_nesting_stop_at_their_limits() {
    let names = || Space::memory("names").key("name", FieldType::String);
    let lab = Lab::builder().replicasets(1).each(move |member| member.space(names())).start().await;
    let named = |bytes| json!({"name": "n".repeat(bytes)});
    lab.router().space("names").insert(named(KEY_BYTES)).await.unwrap();
    assert_refused(
        lab.router().space("names").insert(named(KEY_BYTES + 1)).await,
        "key limit of 1 KiB",
    );
    let past_the_router =
        lab.router().call_rw::<bool>(1, "insert", ("names", named(KEY_BYTES + 1)));
    assert_refused(past_the_router.await, "key limit of 1 KiB");

    for space in ["kv", "docs"].map(|name| lab.router().space(name)) {
        space.insert(row_of_size(1, ROW_BYTES)).await.unwrap();
        assert_refused(space.insert(row_of_size(2, ROW_BYTES + 1)).await, "row limit of 16 MiB");
        assert_refused(space.update::<Value>(1, &Update::new().set("w", 1)).await, "row limit");
        assert!(space.get(1).await.unwrap() == Some(row_of_size(1, ROW_BYTES)));

        let nested = |id, depth| row_with(id, &[vec![0x91; depth - 1], vec![0]].concat());
        space.insert(nested(3, NESTING)).await.unwrap();
        assert_eq!(space.get(3).await.unwrap(), Some(nested(3, NESTING)));
        assert_refused(space.insert(nested(4, NESTING + 1)).await, "nesting limit of 64");
        assert_eq!(space.count().await.unwrap(), 2);
    }
}

#[tokio::test]
async fn an_oversized_transaction_frame_or_result_changes_nothing() {
    let lab = Lab::builder().replicasets(1).buckets(1).each(|member| {
        member.procedure("grow", |tx: Txn, (rows, result): (u8, usize)| async move {
            for id in 0..rows {
                tx.replace("kv", row_of_size(id, 1 << 20)).await?;
            }
            Ok("r".repeat(result))
        })
    });
    let lab = lab.start().await;
    let grow = |rows: u8, result: usize| lab.router().call_rw::<String>(1, "grow", (rows, result));
    assert_refused(grow(65, 0).await, "transaction limit of 64 MiB");
    assert_refused(grow(1, FRAME_BYTES).await, "result limit");
    let huge = lab.router().call_rw::<bool>(1, "insert", ("kv", "x".repeat(FRAME_BYTES)));
    assert_refused(huge.await, "frame limit of 64 MiB");
    assert_eq!(lab.router().space("kv").count().await.unwrap(), 0);
}

#[tokio::test]
async fn absurd_frames_and_depths_are_refused_by_members_and_gateways() {
    let lab = Lab::builder()
        .replicasets(1)
        .buckets(1)
        .each(|member| member.procedure("any", |_, (_,): (serde_json::Value,)| async { Ok(()) }));
    let lab = lab.start().await;
    let gateway = Gateway::builder(lab.router()).listen("127.0.0.1:0").start().await.unwrap();
    let dialer = Dialer::new(Link { always_socket: true, ..Link::default() }, None);
    let deep = [vec![0x91; 1 << 20], vec![0]].concat();
    let (mut on_member, mut own, mut on_gateway) = (Vec::new(), Vec::new(), Vec::new());
    on_member.array(4).int(1).str("write").str("any").raw(&deep);
    own.array(1).map(1).str("other").raw(&deep);
    on_gateway.array(2).str("kv").raw(row_with(1, &deep).as_msgpack());
    for (address, function, arguments) in [
        (&*lab.address("rs1", 0), "vshard.storage.call", on_member),
        (&*lab.address("rs1", 0), "bucketry._setup", own),
        (gateway.address(), "bucketry.insert", on_gateway),
    ] {
        let reply = dialer.peer(address).call(function, &arguments, deadline_in(TIME_LIMIT)).await;
        let error = bucketry_rpc::call::read_result(&reply.unwrap()).unwrap_err();
        assert_refused(Err::<(), _>(error), "nesting limit of 64");

        let (mut stream, mut said) = (TcpStream::connect(address).await.unwrap(), Vec::new());
        stream.write_all(&[0xce, 0xff, 0xff, 0xff, 0xff]).await.unwrap();
        within("a refusal", stream.read_to_end(&mut said)).await.unwrap();
        assert!(String::from_utf8_lossy(&said).contains("frame limit of 64 MiB"));
    }
    lab.router().space("kv").insert(Row::of(1)).await.unwrap();
}

#[tokio::test]
async fn an_overloaded_member_takes_only_its_limit_and_routers_wait() {
    let (gate, started) = (watch::Sender::new(false), Arc::new(watch::Sender::new(0)));
    let (opened, counter) = (gate.subscribe(), started.clone());
    let lab = Lab::builder().replicasets(1).each(move |member| {
        let (opened, counter) = (opened.clone(), counter.clone());
        member.limits(Limits::default().calls_in_flight(4)).procedure("wait", move |_, ()| {
            let mut opened = opened.clone();
            counter.send_modify(|count| *count += 1);
            async move { Ok(opened.wait_for(|open| *open).await.map(drop)?) }
        })
    });
    let lab = lab.start().await;
    let calls = try_join_all((0..40).map(|_| lab.router().call_ro::<()>(1, "wait", ())));
    let observe = async {
        eventually("four calls", async || (*started.borrow() >= 4).then_some(())).await;
        let peer = lab.router().inner().dialer().peer(&lab.address("rs1", 0));
        let refusal = peer.call("box.info", &[0x90], deadline_in(TIME_LIMIT)).await.unwrap_err();
        assert_eq!((refusal.kind(), *started.borrow()), (ErrorKind::Busy, 4));
        lab.new_router().await.space("kv").insert(Row::of(1)).await.unwrap();
        gate.send_replace(true);
    };
    assert_eq!(tokio::join!(calls, observe).0.unwrap().len(), 40);
}

#[tokio::test]
async fn a_full_gateway_closes_an_idle_connection_for_a_new_one_and_sends_it_nothing() {
    let lab = Lab::builder().replicasets(1).start().await;
    let gateway = Gateway::builder(lab.router()).listen("127.0.0.1:0");
    let gateway = gateway.limits(Limits::default().connections(1)).start().await.unwrap();
    let mut idle = TcpStream::connect(gateway.address()).await.unwrap();
    idle.read_exact(&mut [0; 128]).await.unwrap();
    let peer =
        Dialer::new(Link { always_socket: true, ..Link::default() }, None).peer(gateway.address());
    let count = || peer.call("vshard.router.bucket_count", &[0x90], deadline_in(TIME_LIMIT));
    count().await.unwrap();
    assert_eq!(within("the end", idle.read_to_end(&mut Vec::new())).await.unwrap(), 0);
}

#[tokio::test]
async fn a_member_whose_connections_are_all_busy_still_lets_an_admin_in() {
    let started = Arc::new(watch::Sender::new(false));
    let signal = started.clone();
    let lab = Lab::builder().replicasets(1).each(move |member| {
        let signal = signal.clone();
        member.limits(Limits::default().connections(1)).procedure("hang", move |_, ()| {
            signal.send_replace(true);
            std::future::pending::<Result<(), bucketry::Abort>>()
        })
    });
    // The lab's own routers then need no connection.
    let lab = lab.link(Link::default()).start().await;
    let admin = lab.storage("rs1", 0).router().await.unwrap().admin();
    for (name, role) in [("root", bucketry::Role::Admin), ("app", bucketry::Role::Write)] {
        admin.add_user(name, "password", role).await.unwrap();
    }
    let call = async |user: &str, function: &str, arguments: &[u8]| {
        let link = Link { always_socket: true, ..Link::default() };
        let dialer = Dialer::new(link, Some(bucketry::Credentials::new(user, "password")));
        dialer.peer(&lab.address("rs1", 0)).call(function, arguments, deadline_in(TIME_LIMIT)).await
    };
    let mut hang = Vec::new();
    hang.array(3).int(1).str("read").str("hang");
    let others = async {
        eventually("the call to start", async || started.borrow().then_some(())).await;
        assert_eq!(call("app", "box.info", &[0x90]).await.unwrap_err().kind(), ErrorKind::Busy);
        call("root", "box.info", &[0x90]).await.unwrap();
    };
    tokio::select! {
        ended = call("app", "vshard.storage.call", &hang) => panic!("{ended:?}"),
        () = others => {}
    }
}
