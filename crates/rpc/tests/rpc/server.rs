//! What a server does with clients of every sort. The clock is virtual.

use std::time::Duration;

use bucketry_core::msgpack::Write;
use bucketry_core::{Error, ErrorKind, limits};
use bucketry_rpc::wire::Limits;
use futures::future::join_all;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep, timeout};

use crate::mock::{Mocks, call, call_frame, frame};

const PING: u32 = 64;

#[tokio::test(start_paused = true)]
async fn a_stock_client_gets_through_its_opening() {
    let mocks = Mocks::default();
    let _server = mocks.serve("a:1", Limits::default()).await;
    let mut raw = mocks.raw("a:1").await;
    let first_line =
        format!("{:63}\n", "Tarantool 2.10.0 (Binary) 00000000-0000-0000-0000-000000000000");
    assert_eq!(raw.greeting[..64], *first_line.as_bytes());
    assert_ne!(raw.greeting, mocks.raw("a:1").await.greeting);
    assert_eq!(raw.ask(&frame(73, 1, &[0x80])).await.body[&0x54], 3.into());
    assert_eq!(raw.log_in("guest", "").await.code, 0);
    assert_eq!(raw.log_in("ann", "wrong").await.code, 47);
    assert_eq!(raw.log_in("ann", "open sesame").await.code, 0);
    let select = |space: u32| frame(1, 2, Vec::new().map(1).int(0x10).int(space));
    assert_eq!(raw.ask(&select(281)).await.body[&0x30], rmpv::Value::Array(vec![]));
    assert_eq!(raw.ask(&select(512)).await.code, 36);
    raw.send(&frame(74, 0, &[0x80])).await;
    assert_eq!(raw.ask(&frame(8, 3, &[0x80])).await.code, 48);
    assert_eq!(raw.ask(&frame(10, 4, &[0x81, 0x22, 7])).await.code, 20);
    assert_eq!(raw.ask(&call_frame(5, "absent", ())).await.code, 33);
    assert_eq!(raw.ask(&frame(PING, 6, &[])).await.sync, 6);
}

#[tokio::test(start_paused = true)]
async fn a_storage_that_cannot_serve_says_so_as_vshard_does() {
    let mocks = Mocks::default();
    let _server = mocks.serve("a:1", Limits::default()).await;
    let ask = call_frame(1, "vshard.storage.fail", (Error::unavailable("not yet"),));
    let reply = mocks.raw("a:1").await.ask(&ask).await;
    let error: serde_json::Value = serde_json::from_str(reply.message()).unwrap();
    assert_eq!((reply.code, &error["code"], &error["reason"]), (32, &33.into(), &"not yet".into()));
}

#[tokio::test(start_paused = true)]
async fn frames_are_small_until_login() {
    let mocks = Mocks::default();
    let (service, _server) = mocks.serve("a:1", Limits::default()).await;
    let (mut raw, large) = (mocks.raw("a:1").await, call_frame(9, "echo", ("x".repeat(5000),)));
    let refusal = raw.ask(&large).await;
    assert_eq!((refusal.code, refusal.sync), (42, 9));
    assert!(refusal.message().contains("4 KiB before login"), "{refusal:?}");
    assert!(service.seen.lock().is_empty());
    raw.log_in("ann", "open sesame").await;
    assert_eq!(raw.ask(&large).await.code, 0);
}

#[tokio::test(start_paused = true)]
async fn time_is_short_until_login() {
    let mocks = Mocks::default();
    let _server = mocks.serve("a:1", Limits::default()).await;
    let (mut guest, mut user, start) =
        (mocks.raw("a:1").await, mocks.raw("a:1").await, Instant::now());
    user.log_in("ann", "open sesame").await;
    assert!(guest.reply().await.unwrap().message().contains("log in"));
    assert!(guest.reply().await.is_none());
    assert_eq!(start.elapsed().as_secs(), 10);
    sleep(Duration::from_secs(3600)).await;
    assert_eq!(user.ask(&frame(PING, 2, &[])).await.code, 0);
}

#[tokio::test(start_paused = true)]
async fn a_connection_gets_five_attempts_to_log_in() {
    let mocks = Mocks::default();
    let _server = mocks.serve("a:1", Limits::default()).await;
    let (mut raw, start) = (mocks.raw("a:1").await, Instant::now());
    for _ in 0..5 {
        assert!(raw.log_in("ann", "guess").await.message().contains("wrong user name or password"));
    }
    assert!(raw.reply().await.is_none());
    assert_eq!(start.elapsed().as_secs(), 0);
}

#[tokio::test(start_paused = true)]
async fn an_oversized_frame_is_refused_before_its_body_arrives() {
    let mocks = Mocks::default();
    let _server = mocks.serve("a:1", Limits::default()).await;
    for (header, sync) in [(&[0x82, 0, 10, 1, 9][..], 9), (&[], 0)] {
        for length in [limits::FRAME_BYTES as u64 + 1, u64::MAX] {
            let mut raw = mocks.raw("a:1").await;
            raw.log_in("ann", "open sesame").await;
            let refusal = raw.ask(Vec::new().int(length).raw(header)).await;
            assert!(refusal.message().contains("frame limit of 64 MiB"), "{refusal:?}");
            assert_eq!(refusal.sync, sync);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn another_protocol_is_told_so_and_closed() {
    let mocks = Mocks::default();
    let _server = mocks.serve("a:1", Limits::default()).await;
    let mut raw = mocks.raw("a:1").await;
    assert!(raw.ask(&[0xa1, b'x']).await.message().contains("Tarantool's binary protocol"));
    assert!(raw.reply().await.is_none());
}

#[tokio::test(start_paused = true)]
async fn calls_over_the_limit_wait_their_turn() {
    let mocks = Mocks::default();
    let (service, _server) = mocks.serve("a:1", Limits::default().calls_in_flight(4)).await;
    let peer = mocks.peer("a:1");
    let release = async {
        for ended in 0..20 {
            sleep(Duration::from_millis(300)).await;
            assert_eq!(*service.started.borrow(), 20.min(ended + 4));
            service.gate.add_permits(1);
        }
    };
    let (replies, ()) = tokio::join!(join_all((0..20).map(|n| call(&peer, "wait", (n,)))), release);
    assert!(replies.iter().all(Result::is_ok), "{replies:?}");
}

#[tokio::test(start_paused = true)]
async fn calls_behind_stuck_ones_are_refused_as_busy() {
    let mocks = Mocks::default();
    let (service, _server) = mocks.serve("a:1", Limits::default().calls_in_flight(2)).await;
    let (peer, start) = (mocks.peer("a:1"), Instant::now());
    let late = async {
        for refusal in join_all((0..50).map(|_| call(&peer, "echo", ()))).await {
            assert_eq!(refusal.unwrap_err().kind(), ErrorKind::Busy);
        }
        assert_eq!((start.elapsed().as_secs(), *service.started.borrow()), (1, 2));
        call(&mocks.peer("a:1"), "echo", ()).await.unwrap();
        service.gate.add_permits(2);
    };
    let (first, second, ()) =
        tokio::join!(biased; call(&peer, "wait", ()), call(&peer, "wait", ()), late);
    first.and(second).and(call(&peer, "echo", ()).await).unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_client_that_stalls_or_never_reads_harms_no_other() {
    let mocks = Mocks::default();
    let (service, _server) = mocks.serve("a:1", Limits::default()).await;
    let (mut deaf, mut stalled) = (mocks.raw("a:1").await, mocks.raw("a:1").await);
    stalled.log_in("ann", "open sesame").await;
    stalled.send(&[0xce, 0x03, 0, 0, 0, 0x82]).await;
    deaf.log_in("ann", "open sesame").await;
    let flood = call_frame(1, "zeros", (1 << 20,)).repeat(10_000);
    assert!(timeout(Duration::from_secs(5), deaf.socket.write.write_all(&flood)).await.is_err());
    assert_eq!(*service.started.borrow(), 4);
    call(&mocks.peer("a:1"), "echo", ()).await.unwrap();
    let caller = service.callers.lock()[0].clone();
    timeout(Duration::from_secs(60), caller.closed.cancelled()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn large_calls_reach_the_limit_of_bytes_in_flight() {
    let mocks = Mocks::default();
    let (service, _server) = mocks.serve("a:1", Limits::default()).await;
    let mut raw = mocks.raw("a:1").await;
    raw.log_in("ann", "open sesame").await;
    raw.send(&call_frame(2, "wait", ("x".repeat(32 << 20),)).repeat(2)).await;
    let refusal = raw.ask(&call_frame(3, "echo", ())).await;
    assert!(refusal.message().contains("64 MiB, in flight"), "{refusal:?}");
    assert_eq!(*service.started.borrow(), 2);
}

#[tokio::test(start_paused = true)]
async fn calls_that_outlive_their_connections_are_bounded_too() {
    let mocks = Mocks::default();
    let (service, _server) = mocks.serve("a:1", Limits::default()).await;
    for left in 1..=16 {
        mocks.raw("a:1").await.send(&call_frame(2, "wait", ()).repeat(4096)).await;
        service.has_started(left * 4096).await;
    }
    let mut raw = mocks.raw("a:1").await;
    let refusal = raw.ask(&call_frame(2, "wait", ()).repeat(1025)).await;
    assert!(refusal.message().contains("limit of 66560 calls in flight"), "{refusal:?}");
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_does_not_read_is_served_only_a_little() {
    let mocks = Mocks::default();
    let (service, _server) = mocks.serve("a:1", Limits::default()).await;
    let (mut guest, flood) =
        (mocks.raw("a:1").await, call_frame(1, "zeros", (64 << 10,)).repeat(10_000));
    assert!(guest.socket.write.write_all(&flood).await.is_err());
    assert_eq!(*service.started.borrow(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_panic_is_answered_and_spares_the_connection() {
    let mocks = Mocks::default();
    let (service, _server) = mocks.serve("a:1", Limits::default()).await;
    let peer = mocks.peer("a:1");
    for function in ["panic", "panic_later"] {
        assert!(call(&peer, function, ()).await.unwrap_err().to_string().contains("panicked"));
    }
    call(&peer, "echo", ()).await.unwrap();
    let callers = service.callers.lock();
    assert_eq!(callers[0].connection, callers[2].connection);
}

#[tokio::test(start_paused = true)]
async fn a_call_runs_to_its_end_after_its_caller_left() {
    let mocks = Mocks::default();
    let (service, _server) = mocks.serve("a:1", Limits::default()).await;
    mocks.raw("a:1").await.send(&call_frame(1, "wait", ())).await;
    service.has_started(1).await;
    let caller = service.callers.lock()[0].clone();
    caller.closed.cancelled().await;
    sleep(Duration::from_secs(60)).await;
    service.gate.add_permits(1);
    let mut ended = service.ended.subscribe();
    timeout(Duration::from_secs(1), ended.wait_for(|ended| *ended == 1)).await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_answers_old_calls_and_refuses_new_ones() {
    let mocks = Mocks::default();
    let (service, server) = mocks.serve("a:1", Limits::default()).await;
    let peer = mocks.peer("a:1");
    let stop = async {
        service.has_started(1).await;
        let late = async {
            let refusal = call(&peer, "echo", ()).await.unwrap_err();
            service.gate.add_permits(1);
            refusal
        };
        tokio::join!(biased; server.shutdown(), late).1
    };
    let (old, new) = tokio::join!(call(&peer, "wait", ()), stop);
    assert_eq!(
        (old.is_ok(), new.kind(), *service.started.borrow()),
        (true, ErrorKind::Unavailable, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_call_that_crosses_a_shutdown_is_known_not_to_have_run() {
    let mocks = Mocks::default();
    let (_toy, server) = mocks.serve("a:1", Limits::default()).await;
    let peer = mocks.peer("a:1");
    call(&peer, "echo", ()).await.unwrap();
    let ((), crossed) = tokio::join!(biased; server.shutdown(), call(&peer, "echo", ()));
    assert_eq!(crossed.unwrap_err().kind(), ErrorKind::Unavailable);
}

#[tokio::test(start_paused = true)]
async fn a_stuck_call_delays_a_shutdown_for_five_seconds_at_most() {
    let mocks = Mocks::default();
    let (service, server) = mocks.serve("a:1", Limits::default()).await;
    let (peer, start) = (mocks.peer("a:1"), Instant::now());
    let stop = async {
        service.has_started(1).await;
        server.shutdown().await;
    };
    let (stuck, ()) = tokio::join!(call(&peer, "wait", ()), stop);
    assert_eq!(
        (stuck.unwrap_err().kind(), start.elapsed().as_secs()),
        (ErrorKind::UnknownOutcome, 5)
    );
}
